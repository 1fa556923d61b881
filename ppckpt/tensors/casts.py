"""Changes a tensor's type, including those that NumPy lacks. No value is ever lost silently."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ppckpt.errors import MismatchError
from ppckpt.storage import File, Span
from ppckpt.tensors import (
    Array,
    ArrayTensor,
    Box,
    ComputedTensor,
    Tensor,
    pieces_of,
    storage_dtype,
    whole,
)

_VALUES_AT_ONCE = 1 << 18  # A cast makes several temporaries, each of up to eight bytes a value.


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def as_numbers(array: Array, dtype: str) -> Array:
    """The values that an array of `dtype` stands for: float32 if NumPy has only their bits."""
    return array.view(_real_dtype(dtype)).astype(np.float32) if _is_narrow(dtype) else array


def _is_narrow(dtype: str) -> bool:
    """Whether it is one of the short floating-point types that NumPy lacks."""
    return dtype.startswith(("bfloat", "float8"))


def _real_dtype(dtype: str) -> Any:
    import ml_dtypes  # Not at the top: most commands never need it.

    return getattr(ml_dtypes, dtype)


def cast(tensor: Tensor, dtype: str, key: str) -> Tensor:
    """A lazy cast. `verify` raises `MismatchError`, naming `key`, if a value does not fit."""
    if tensor.dtype == dtype:
        return tensor
    source, target = storage_dtype(tensor.dtype).kind, storage_dtype(dtype).kind
    if {source, target} & set("SU") or (source == "c" and target != "c"):
        raise MismatchError(f"{key} is {tensor.dtype}, which cannot be cast to {dtype}.")
    if isinstance(tensor, ComputedTensor):  # Each of its parts would cost as much as the whole.

        def compute() -> Array:
            return _CastTensor(ArrayTensor(tensor.values(), tensor.dtype), dtype, key).copy()

        return ComputedTensor(dtype, tensor.shape, compute, [tensor], may_fail=True)
    return _CastTensor(tensor, dtype, key)


class _CastTensor(Tensor):
    """Casts only the part that is asked for, so a slice never costs the whole."""

    __slots__ = ("_checked", "_key", "_source")

    def __init__(self, source: Tensor, dtype: str, key: str) -> None:
        self.dtype = dtype
        self.shape = source.shape
        self._source = source
        self._key = key
        self._checked = _always_fits(source.dtype, dtype)

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        for part, index in pieces_of(box or whole(self.shape), _VALUES_AT_ONCE):
            out[index] = self._converted(self._source.copy(part))

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return self._source.spans(box if self._checked else None)

    def check_values(self) -> None:
        self._source.check_values()
        if not self._checked:
            for part, _ in pieces_of(whole(self.shape), _VALUES_AT_ONCE):
                self._converted(self._source.copy(part))
            self._checked = True

    def _converted(self, stored: Array) -> Array:
        values = as_numbers(stored.reshape(-1), self._source.dtype)
        with np.errstate(all="ignore"):
            result = _encoded(values, self.dtype)
            if _always_fits(self._source.dtype, self.dtype):
                return result.reshape(stored.shape)
            numbers = as_numbers(result, self.dtype)
            if numbers.dtype.kind in "fc":
                lost = ~np.isfinite(numbers) & np.isfinite(values)
                lost |= np.isnan(numbers) & ~np.isnan(values)
            else:
                lost = (numbers != values) | (numbers.astype(values.dtype) != values)
        if lost.any():
            raise MismatchError(
                f"{self._key} holds {values[lost][0]}, which overflows or does not fit "
                f"{self.dtype}. Keep it as {self._source.dtype}, or leave it out."
            )
        return result.reshape(stored.shape)


@functools.cache
def _always_fits(source: str, target: str) -> bool:
    return not _is_narrow(target) and np.can_cast(
        "float32" if _is_narrow(source) else source, target
    )


def _encoded(values: Array, dtype: str) -> Array:
    """The values in the form in which `dtype` is stored, rounded to nearest with ties to even."""
    if not _is_narrow(dtype):
        return values.astype(dtype)
    if dtype != "bfloat16" and values.dtype == np.float64:
        # Rounding to float32 could make a tie, so its last bit stands for all that it drops.
        bits, dropped = values.view(np.int64), (1 << 29) - 1
        values = ((bits | ((bits & dropped) + dropped)) & ~dropped).view(np.float64)
    return values.astype(np.float32).astype(_real_dtype(dtype)).view(storage_dtype(dtype))
