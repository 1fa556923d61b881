"""A plain dict as an extra, and which of its values a resume must write in place.

The loop may have a second name for a list in the dict, so a resume must refill that list. But a
list that the loop has since replaced may be someone else's, such as the data set's. So a save
records which values are still the originals: the objects that the job started with. It also
records which paths lead to one object, since the file holds a copy for each.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ppckpt.runtime.attributes import refill_container
from ppckpt.runtime.live import dygraph, is_paddle_tensor
from ppckpt.tensors.trees import Path, children, is_branch, map_children, value_at

IN_PLACE = "changed in place"  # In a rank's file: the paths of each dict's originals.
SHARED = "shared objects"  # In a rank's file: the paths of each object that has several.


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
            in_place = _one_path_each(_dicts_and_tensors(before))
        _restore({**saved}, (), {**in_place, (): self.values}, before)

    def mutable_keys(self, saved: Mapping[Any, Any]) -> list[Any]:
        """The keys for which it matters whether `saved` is written in place or assigned."""
        now = self.state_dict()
        paths = [path for path, _ in _mutable_values(saved) if _is_mutable(value_at(now, path))]
        return list(dict.fromkeys(path[0] for path in paths))


class Originals:
    """The containers, arrays and tensors that a PlainDict held when the job started."""

    def __init__(self, extra: PlainDict) -> None:
        values = extra.state_dict()
        self._references = {path: _reference_to(value) for path, value in _mutable_values(values)}
        self._known_paths = set(self._references)
        # `save_model` may be given a new dict each time, with new views of the same tensors, so
        # the first dict must keep the originals alive. One with a Layer might keep the model too.
        may_hold_model = any(map(is_stateful, extra.values.values()))
        self._first_dict = None if may_hold_model else extra.values

    def still_in(self, extra: PlainDict) -> dict[Path, Any]:
        """The originals that the dict still has at the same path. The others are forgotten."""
        values = extra.state_dict()
        found = {}
        for path, reference in self._references.items():
            original, value = reference(), value_at(values, path)
            if original is not None and _is_same_object(original, value):
                found[path] = value
        self._references = {path: self._references[path] for path in found}
        return found

    def record(self, extra: PlainDict) -> list[Path]:
        """The paths of the originals, for a save to store.

        A dict or a tensor under a new key becomes an original, so that a rollback writes into it.
        """
        for path, value in _dicts_and_tensors(extra.state_dict()):
            if path not in self._known_paths:
                self._known_paths.add(path)
                self._references[path] = _reference_to(value)
        return list(self.still_in(extra))

    def matching(self, extra: PlainDict, recorded: Collection[Path]) -> dict[Path, Any]:
        """The originals that the dict still has, and that the saved job still had too."""
        found = self.still_in(extra)
        return {path: found[path] for path in recorded if path in found}


def shared_paths(dicts: Mapping[str, PlainDict]) -> list[list[Path]]:
    """The paths of each mutable object that has several. A path begins with the extra's name."""
    by_object = defaultdict(list)
    for name, extra in dicts.items():
        for path, value in _mutable_values(extra.state_dict(), (name,)):
            by_object[id(value)].append(path)
    return [paths for paths in by_object.values() if len(paths) > 1]


def share_again(
    dicts: Mapping[str, PlainDict], shared: list[list[Path]], original_paths: Collection[Path]
) -> None:
    """Make each group of paths in the restored dicts lead to one object again.

    That is the group's original if it has one, and otherwise the object at its first path.
    """
    trees = {name: extra.state_dict() for name, extra in dicts.items()}
    for group in shared:
        paths = [path for path in group if _is_mutable(value_at(trees, path))]
        if not paths:  # Its dicts were not restored.
            continue
        kept_path = next((path for path in paths if path in original_paths), paths[0])
        kept = value_at(trees, kept_path)
        for path in paths:
            if path not in original_paths:
                _set_at(trees, path, kept)
    for name, extra in dicts.items():
        _set_plain_items(extra.values, trees[name])


def _set_at(tree: Any, path: Path, value: Any) -> Any:
    """Put `value` at `path` and return the tree. A tuple on the way is replaced by a new one."""
    if not path:
        return value
    key = path[0]
    child = _set_at(tree[key], path[1:], value)
    if child is tree[key]:
        return tree
    if isinstance(tree, tuple):
        return (*tree[:key], child, *tree[key + 1 :])
    tree[key] = child
    return tree


def _restore(saved: Any, path: Path, in_place: Mapping[Path, Any], before: Any) -> Any:
    """Return the object that belongs at `path`, with the saved contents.

    `before` is the whole dict as it was before the restore.
    """
    value = saved
    if is_branch(saved):
        value = map_children(saved, lambda key, x: _restore(x, (*path, key), in_place, before))
    if path in in_place:
        return _write_into(in_place[path], value)
    if is_paddle_tensor(value) and _can_copy_into(old := value_at(before, path), value):
        with dygraph():  # A new tensor, on the old one's device.
            return _write_into(old.detach().clone(), value)
    return value


def _write_into(original: Any, value: Any) -> Any:
    """Give `original` the contents of `value` and return it, or return `value` if it cannot."""
    if _can_copy_into(original, value):
        with dygraph():
            original.copy_(value, True)
        return original
    if isinstance(original, MutableMapping) and isinstance(value, dict):
        _set_plain_items(original, value)
        return original
    return refill_container(original, value)


def _set_plain_items(live: MutableMapping[Any, Any], saved: dict[Any, Any]) -> None:
    """Give a dict the saved items in the saved order. Objects that load themselves stay."""
    for key in PlainDict(live).state_dict().keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        live[key] = value
    if [key for key in live if key in saved] != list(saved):
        for key in saved:
            live[key] = live.pop(key)


def _one_path_each(found: Iterator[tuple[Path, Any]]) -> dict[Path, Any]:
    """Keep each object's last path. After `dict.fromkeys`, several keys have the same object."""
    by_object = {id(value): (path, value) for path, value in found}
    return dict(by_object.values())


def _is_same_object(original: Any, value: Any) -> bool:
    """Two views of the same memory count as one tensor."""
    if original is value:
        return True
    return _can_copy_into(original, value) and original.data_ptr() == value.data_ptr()


def _reference_to(value: Any) -> Callable[[], Any]:
    """An array or a tensor may be large, so it must be freed when the loop replaces it."""
    if isinstance(value, np.ndarray) or is_paddle_tensor(value):
        return weakref.ref(value)
    return lambda: value


def _is_mutable(value: Any) -> bool:
    return isinstance(value, dict | list | deque | set | np.ndarray) or is_paddle_tensor(value)


def _mutable_values(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_branch(tree):
        return
    for key, value in children(tree):
        if _is_mutable(value):
            yield (*path, key), value
        yield from _mutable_values(value, (*path, key))


def _dicts_and_tensors(tree: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) or is_paddle_tensor(value):
            yield (*path, key), value
        if isinstance(value, dict):
            yield from _dicts_and_tensors(value, (*path, key))


def _can_copy_into(old: Any, new: Any) -> bool:
    are_tensors = is_paddle_tensor(old) and is_paddle_tensor(new)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)
