"""Nested dicts, lists and tuples, with tensors among their leaves."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ppckpt.tensors import Tensor, verify

Path = tuple[Any, ...]


def map_leaves(
    tree: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Rebuild a tree with each leaf changed. The tree itself is left alone."""
    if is_leaf and is_leaf(tree):
        return change(tree)
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        for key, value in tree.items():
            rebuilt[key] = map_leaves(value, change, is_leaf)
        return rebuilt
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, change, is_leaf) for value in tree)
    if type(tree) is deque:
        return deque((map_leaves(value, change, is_leaf) for value in tree), tree.maxlen)
    return change(tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys and indices that lead to it."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from leaves(value, (*path, key))
    elif type(tree) in (list, tuple, deque):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index))
    else:
        yield path, tree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]


def materialize(tree: Any) -> Any:
    """The tree with each tensor verified and read into a NumPy array."""
    verify(tensors_in(tree))
    return map_leaves(tree, lambda leaf: leaf.copy() if isinstance(leaf, Tensor) else leaf)
