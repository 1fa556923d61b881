"""Ranges, differences and means of verified tensors of any size, a block at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ppckpt.runs.progress import Advance
from ppckpt.storage import File, Span
from ppckpt.tensors import Array, ArrayTensor, Box, Tensor, storage_dtype
from ppckpt.tensors.casts import as_numbers, cast

# The float64 temporaries of a block stay in the processor's cache.
_BLOCK_ITEMS = 1 << 16


def blocks(tensor: Tensor) -> Iterator[Array]:
    """Yield the values as flat blocks, cut at the same places for all tensors of one size."""
    rest = np.empty(0, storage_dtype(tensor.dtype))
    for chunk in tensor.chunks():
        flat = np.concatenate([rest, chunk.reshape(-1)]) if rest.size else chunk.reshape(-1)
        whole = flat.size - flat.size % _BLOCK_ITEMS
        for start in range(0, whole, _BLOCK_ITEMS):
            yield as_numbers(flat[start : start + _BLOCK_ITEMS], tensor.dtype)
        rest = flat[whole:]
    if rest.size:
        yield as_numbers(rest, tensor.dtype)


def is_text(tensor: Tensor) -> bool:
    return storage_dtype(tensor.dtype).kind in "SU"


def statistics(tensor: Tensor, advance: Advance) -> dict[str, Any]:
    """Return the range and the mean of the finite values, and count the others.

    Complex values count by their magnitudes.
    """
    if is_text(tensor):
        return {"min": None, "max": None, "mean": None, "nan": 0, "inf": 0}
    lows, highs = [], []
    total, count, nans, infinities = 0.0, 0, 0, 0
    for block in blocks(tensor):
        advance(block.size * storage_dtype(tensor.dtype).itemsize)
        values = np.abs(block) if block.dtype.kind == "c" else block
        if not (finite := np.isfinite(values)).all():
            nans += int(np.isnan(values).sum())
            infinities += int(np.isinf(values).sum())
            values = values[finite]
        if values.size:
            lows.append(_scalar(values.min()))
            highs.append(_scalar(values.max()))
            with np.errstate(over="ignore", invalid="ignore"):
                total += float(values.sum(dtype=np.float64))
            count += values.size
    return {
        "min": min(lows, default=None),
        "max": max(highs, default=None),
        "mean": total / count if count else None,
        "nan": nans,
        "inf": infinities,
    }


def _scalar(value: Any) -> float:
    return float(value) if value.dtype.kind == "f" else int(value)


def largest_difference(a: Tensor, b: Tensor, advance: Advance) -> float:
    """Return the largest gap between two values. NaN equals NaN, and is far from any number."""
    if is_text(a) != is_text(b):
        return math.inf
    largest = 0.0
    for left, right in zip(blocks(a), blocks(b)):
        advance(left.size * storage_dtype(a.dtype).itemsize)
        both_nan = (left != left) & (right != right)
        differs = (left != right) & ~both_nan
        if differs.any():
            largest = max(largest, _largest_gap(left[differs], right[differs]))
    return largest


def _largest_gap(left: Array, right: Array) -> float:
    if left.dtype.kind in "SU":
        return math.inf
    if np.result_type(left, right).kind in "iu":
        # float64 would merge neighbours above 2**53. Unsigned subtraction wraps to the true gap.
        high, low = np.maximum(left, right), np.minimum(left, right)
        return float((high.astype(np.uint64) - low.astype(np.uint64)).max())
    wide = np.result_type(left, right, np.float64)
    with np.errstate(all="ignore"):
        gap = float(np.abs(left.astype(wide) - right.astype(wide)).max())
    return math.inf if math.isnan(gap) else gap


class MeanTensor(Tensor):
    """The mean of several tensors, summed in double precision and rounded once."""

    __slots__ = ("_key", "_terms")

    def __init__(self, terms: Sequence[Tensor], dtype: str, key: str) -> None:
        self.dtype = dtype
        self.shape = terms[0].shape
        self._terms = terms
        self._key = key

    def chunks(self) -> Iterator[Array]:
        for first, *others in zip(*map(blocks, self._terms)):
            total = first.astype(np.result_type(first, *others, np.float64))
            with np.errstate(all="ignore"):
                for block in others:
                    total += block
                total /= len(self._terms)
            yield cast(ArrayTensor(total), self.dtype, self._key).values()

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        if self.size:
            ArrayTensor(np.concatenate(list(self.chunks())).reshape(self.shape)).copy_to(out, box)

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return [span for term in self._terms for span in term.spans()]

    def check_values(self) -> None:
        for term in self._terms:
            term.check_values()
