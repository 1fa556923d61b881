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

from ppckpt.runtime.attributes import refilled
from ppckpt.runtime.live import dygraph, is_paddle_tensor
from ppckpt.tensors.trees import Path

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
        """Take the saved values. `in_place` has the objects to write them into, by path.

        Without it, the dicts and tensors that are reached through dicts are written in place.
        """
        before = self.state_dict()
        if in_place is None:
            # After `dict.fromkeys`, several keys have one object, which only one can keep.
            once_each = {id(value): (path, value) for path, value in _dicts_and_tensors(before)}
            in_place = dict(once_each.values())
        _restored({**saved}, (), {**in_place, (): self.values}, before)

    def mutable_keys(self, saved: Mapping[Any, Any]) -> list[Any]:
        """The keys for which it matters whether `saved` is written in place or assigned."""
        now = self.state_dict()
        found = (path for path, _ in _mutable_values(saved) if _is_mutable(_value_at(now, path)))
        return list(dict.fromkeys(path[0] for path in found))


class Originals:
    """The containers, arrays and tensors that a PlainDict held when the job started."""

    def __init__(self, extra: PlainDict) -> None:
        values = extra.state_dict()
        self._references = {path: _reference_to(value) for path, value in _mutable_values(values)}
        self._known_paths = set(self._references)
        # `save_model` may be given a new dict each time, with new views of the same tensors. The
        # first one keeps the originals alive, unless it might keep the model alive too.
        self._first_dict = extra.values if len(values) == len(extra.values) else None

    def still_in(self, extra: PlainDict) -> dict[Path, Any]:
        """Those that the dict still has at the same path. The others are forgotten."""
        values = extra.state_dict()
        found = {}
        for path, reference in self._references.items():
            if _is_same_object(reference(), value := _value_at(values, path)):
                found[path] = value
        self._references = {path: self._references[path] for path in found}
        return found

    def record(self, extra: PlainDict) -> list[Path]:
        """The paths that a save stores. New dicts and tensors join them, for a rollback."""
        for path, value in _dicts_and_tensors(extra.state_dict()):
            if path not in self._known_paths:
                self._known_paths.add(path)
                self._references[path] = _reference_to(value)
        return list(self.still_in(extra))

    def at(self, extra: PlainDict, paths: Collection[Path]) -> dict[Path, Any]:
        """Those of `still_in` that a checkpoint has recorded."""
        found = self.still_in(extra)
        return {path: found[path] for path in paths if path in found}


def _restored(saved: Any, path: Path, in_place: Mapping[Path, Any], before: Any) -> Any:
    """The object that belongs at `path`, with the saved contents. `before` is the whole dict."""
    items = {key: _restored(item, (*path, key), in_place, before) for key, item in _items(saved)}
    value = _with_items(saved, items)
    if path in in_place:
        return _refilled(in_place[path], value)
    if is_paddle_tensor(value) and _can_copy_into(old := _value_at(before, path), value):
        with dygraph():  # A new tensor, on the old one's device.
            return _refilled(old.detach().clone(), value)
    return value


def _refilled(original: Any, value: Any) -> Any:
    """As `refilled`, and also for a tensor, and for a dict with objects that load themselves."""
    if _can_copy_into(original, value):
        with dygraph():
            original.copy_(value, True)
        return original
    if isinstance(original, MutableMapping) and isinstance(value, dict):
        _update(original, value)
        return original
    return refilled(original, value)


def _update(live: MutableMapping[Any, Any], saved: dict[Any, Any]) -> None:
    for key in PlainDict(live).state_dict().keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        live[key] = value
    if [key for key in live if key in saved] != list(saved):
        for key in saved:
            live[key] = live.pop(key)


def _is_same_object(original: Any, value: Any) -> bool:
    """Two views of the same memory count as one tensor."""
    if original is None or original is value:
        return original is not None
    return _can_copy_into(original, value) and original.data_ptr() == value.data_ptr()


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


def _is_mutable(value: Any) -> bool:
    return isinstance(value, dict | list | deque | set | np.ndarray) or is_paddle_tensor(value)


def _mutable_values(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in _items(tree):
        if _is_mutable(value):
            yield (*path, key), value
        yield from _mutable_values(value, (*path, key))


def _dicts_and_tensors(tree: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) or is_paddle_tensor(value):
            yield (*path, key), value
        if isinstance(value, dict):
            yield from _dicts_and_tensors(value, (*path, key))


def _value_at(tree: Any, path: Path) -> Any:
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif type(tree) in _SEQUENCES and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def _can_copy_into(old: Any, new: Any) -> bool:
    are_tensors = is_paddle_tensor(old) and is_paddle_tensor(new)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)
