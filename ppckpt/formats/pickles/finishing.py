"""Turns what the reader built into plain values, within the limits on depth and size."""

import copy
from collections import deque
from typing import Any

from ppckpt.formats.pickles import limits
from ppckpt.formats.pickles.allowed import Blob, Named, Unfinished, UserObject
from ppckpt.tensors import Tensor

_PLAIN = frozenset({str, int, float, bool, type(None), complex})
# A smaller container is quicker to rebuild than to remember.
_REMEMBERED_VALUES = 16


class Budget:
    """How many more values and bytes a pickle may expand to through shared references."""

    def __init__(self, file_size: int) -> None:
        self.values = limits.MAX_VALUES
        self.bytes = limits.MAX_EXPANSION * file_size + limits.FREE_BYTES

    def spend(self, values: int, size: int) -> None:
        self.values -= values
        self.bytes -= size
        if self.values < 0 or self.bytes < 0:
            raise ValueError(
                f"it expands to more than {limits.MAX_VALUES:,} values, "
                f"or to more than {limits.MAX_EXPANSION} times its size"
            )


def finished(root: Any, budget: Budget) -> Any:
    """Replace the reader's placeholders. A shared value is charged for each time it occurs."""
    remembered: dict[tuple[int, int], tuple[Any, int, int]] = {}

    def finish(value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Tensor):
            budget.spend(0, value.nbytes)
            return value
        if depth > limits.MAX_DEPTH + 1:
            raise ValueError(f"it holds itself, or is nested more than {limits.MAX_DEPTH} deep")
        if isinstance(value, Unfinished):
            if value.value is None:
                raise ValueError("an object is never given its content")
            return finish(value.value, depth + 1)
        if isinstance(value, dict) or kind in (list, tuple, deque):
            return container(value, depth)
        if kind is Blob:
            budget.spend(0, value.size)
            return value.load()
        if kind is Named:
            raise NotImplementedError(f"it holds the class {value.name} as a value")
        return value.value if kind is UserObject else value

    def container(value: Any, depth: int) -> Any:
        rebuilt: Any
        if known := remembered.get((id(value), depth)):
            budget.spend(known[1], known[2])
            return known[0]
        values, size = budget.values, budget.bytes
        budget.spend(len(value), 0)
        if isinstance(value, dict):
            rebuilt = copy.copy(value)
            for key, item in value.items():
                rebuilt[key] = finish(item, depth + 1)
        else:
            items = [finish(item, depth + 1) for item in value]
            rebuilt = deque(items, value.maxlen) if type(value) is deque else type(value)(items)
        if values - budget.values >= _REMEMBERED_VALUES:
            remembered[id(value), depth] = rebuilt, values - budget.values, size - budget.bytes
        return rebuilt

    try:
        return finish(root, 0)
    finally:
        remembered.clear()  # The closures are a cycle, which would keep the tensors' file open.
