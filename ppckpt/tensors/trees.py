"""Nested dicts, lists and tuples, with tensors among their leaves."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ppckpt.tensors import Tensor, verify

Path = tuple[Any, ...]

_SEQUENCES = (list, tuple, deque)


def is_branch(tree: Any) -> bool:
    return isinstance(tree, dict) or type(tree) in _SEQUENCES


def children(branch: Any) -> Iterable[tuple[Any, Any]]:
    """Each value directly inside a branch, with its key or index."""
    return branch.items() if isinstance(branch, dict) else enumerate(branch)


def map_children(branch: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Rebuild a branch with `change(key, child)` for each child. The branch is left alone."""
    if isinstance(branch, dict):
        rebuilt = copy.copy(branch)
        for key, child in branch.items():
            rebuilt[key] = change(key, child)
        return rebuilt
    changed = (change(index, child) for index, child in enumerate(branch))
    return deque(changed, branch.maxlen) if type(branch) is deque else type(branch)(changed)


def map_leaves(
    tree: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Rebuild a tree with each leaf changed. The tree itself is left alone."""
    if (is_leaf and is_leaf(tree)) or not is_branch(tree):
        return change(tree)
    return map_children(tree, lambda _, child: map_leaves(child, change, is_leaf))


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys and indices that lead to it."""
    if is_branch(tree):
        for key, child in children(tree):
            yield from leaves(child, (*path, key))
    else:
        yield path, tree


def value_at(tree: Any, path: Path) -> Any:
    """The value at the end of a path, or None if the tree has no such path."""
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif is_branch(tree) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]


def materialize(tree: Any) -> Any:
    """The tree with each tensor verified and read into a NumPy array."""
    verify(tensors_in(tree))
    return map_leaves(tree, lambda leaf: leaf.copy() if isinstance(leaf, Tensor) else leaf)
