"""A plain dict as an extra, and which of its values a resume must write in place.

The loop may have a second name for a list in the dict, so a resume must refill that list. But a
list that the loop has since replaced may be someone else's, such as the data set's. So a save
records which values are still the originals: the objects that the job started with.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ppckpt.runtime.live import dygraph, is_paddle_tensor
from ppckpt.tensors.trees import Path, refilled

IN_PLACE = "changed in place"  # In a rank's file: the paths of each dict's originals.

_SEQUENCES = (list, tuple, deque)


def loader_of(extra: Any) -> Any:
    """The method that takes an extra's `state_dict()` back, or None."""
    return getattr(extra, "set_state_dict", None) or getattr(extra, "load_state_dict", None)


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and bool(loader_of(value))


class PlainDict:
    """A dict as an extra. It is changed in place, since the loop goes on using it."""

    def __init__(self, values: MutableMapping[Any, Any]) -> None:
        self.values = values

    def state_dict(self) -> dict[Any, Any]:
        return {key: value for key, value in self.values.items() if not is_stateful(value)}

    def set_state_dict(
        self, saved: Mapping[Any, Any], in_place: Mapping[Path, Any] | None = None
    ) -> None:
        """Take the saved values. `in_place` has the objects to write them into, by path."""
        _Restorer({**(in_place or {}), (): self.values}).restored({**saved})

    def replaced_by(self, saved: Mapping[Any, Any]) -> list[Path]:
        """The lists, sets and arrays that `saved` would replace if none were written in place."""
        now = dict(_mutable_values(self.state_dict()))
        return [
            path
            for path, _ in _mutable_values(saved)
            if isinstance(now.get(path), list | deque | set | np.ndarray)
        ]


class Originals:
    """The containers, arrays and tensors that a PlainDict held when the job started."""

    def __init__(self, extra: PlainDict) -> None:
        found = _mutable_values(extra.state_dict())
        self._references = {path: _reference_to(value) for path, value in found}

    def still_in(self, extra: PlainDict) -> dict[Path, Any]:
        """Those that the dict still has at the same path. The others are forgotten."""
        values = extra.state_dict()
        found = {
            path: original
            for path, reference in self._references.items()
            if (original := reference()) is not None and _value_at(values, path) is original
        }
        self._references = {path: self._references[path] for path in found}
        return found

    def at(self, extra: PlainDict, paths: Collection[Path]) -> dict[Path, Any]:
        """Those of `still_in` that a checkpoint has recorded."""
        found = self.still_in(extra)
        return {path: found[path] for path in paths if path in found}


class _Restorer:
    """Writes saved values into the objects that `in_place` has for their paths."""

    def __init__(self, in_place: Mapping[Path, Any]) -> None:
        self._in_place = in_place
        # After `dict.fromkeys`, several keys start with one object, which only one can keep.
        self._taken = {id(each) for each in in_place.values()}

    def restored(self, saved: Any, path: Path = ()) -> Any:
        """The object that belongs at `path`, with the saved contents."""
        items = {key: self.restored(value, (*path, key)) for key, value in _items(saved)}
        value = _with_items(saved, items)
        if path not in self._in_place:
            return value
        original = self._in_place[path]
        if isinstance(original, MutableMapping) and isinstance(value, dict):
            return self._update(original, value)
        return _refilled(original, value)

    def _update(self, live: MutableMapping[Any, Any], saved: dict[Any, Any]) -> Any:
        for key in PlainDict(live).state_dict().keys() - saved.keys():
            del live[key]
        for key, value in saved.items():
            live[key] = self._reused(live.get(key), value)
        if [key for key in live if key in saved] != list(saved):
            for key in saved:
                live[key] = live.pop(key)
        return live

    def _reused(self, old: Any, value: Any) -> Any:
        """A dict or a tensor in a dict is reused even without a record, so it keeps its device."""
        are_dicts = isinstance(old, dict) and isinstance(value, dict)
        if not (are_dicts or _can_copy_into(old, value)) or {id(old), id(value)} & self._taken:
            return value
        self._taken.add(id(old))
        return self._update(old, value) if are_dicts else _refilled(old, value)


def _reference_to(value: Any) -> Callable[[], Any]:
    """An array or a tensor may be large, so it must be freed when the loop replaces it."""
    if isinstance(value, np.ndarray) or is_paddle_tensor(value):
        return weakref.ref(value)
    return lambda: value


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif type(value) in _SEQUENCES:
        yield from enumerate(value)


def _with_items(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind with other `_items`. Any other value is returned as it is."""
    if isinstance(like, dict):
        rebuilt = copy.copy(like)
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    if type(like) is deque:
        return deque(items.values(), like.maxlen)
    return type(like)(items.values()) if type(like) in _SEQUENCES else like


def _mutable_values(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in _items(tree):
        if isinstance(value, dict | list | deque | set | np.ndarray) or is_paddle_tensor(value):
            yield (*path, key), value
        yield from _mutable_values(value, (*path, key))


def _value_at(tree: Any, path: Path) -> Any:
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif type(tree) in _SEQUENCES and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def _refilled(original: Any, value: Any) -> Any:
    if not _can_copy_into(original, value):
        return refilled(original, value)
    with dygraph():
        original.copy_(value, True)
    return original


def _can_copy_into(old: Any, new: Any) -> bool:
    are_tensors = is_paddle_tensor(old) and is_paddle_tensor(new)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)
