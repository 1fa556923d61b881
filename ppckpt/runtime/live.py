"""Tensors that belong to a running model, read and written in place where possible."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import ConfigError, MismatchError
from ppckpt.tensors import (
    Array,
    ArrayTensor,
    ComputedTensor,
    Shape,
    Tensor,
    copy_all,
    storage_dtype,
    verify,
)

_Parameter = paddle.base.framework.EagerParamBase
_SHORT_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
_dtype_names: dict[tuple[type, int], str] = {}


def paddle_dtype_name(dtype: Any) -> str:
    key = (type(dtype), dtype.__index__())  # Paddle's enums hash and print slowly.
    if key not in _dtype_names:
        name = dtype.name.lower()
        _dtype_names[key] = _SHORT_NAMES.get(name, name.replace("fp8", "float8"))
    return _dtype_names[key]


def in_cpu_memory(place: Any) -> bool:
    return place.is_cpu_place()


@functools.cache
def _type_string(dtype: str) -> str:
    return storage_dtype(dtype).str


class _Memory:
    """Shows NumPy a tensor's memory, and keeps the tensor alive for as long as the view lives."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, address: int, dtype: str, shape: Shape) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": _type_string(dtype),
            "shape": shape,
        }


class LiveTensor:
    """A dygraph tensor. Off the CPU, or strided, it goes through Paddle's own copy calls."""

    __slots__ = ("dtype", "is_parameter", "name", "shape", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.name: str = tensor.name
        self.dtype = paddle_dtype_name(tensor.dtype)
        self.shape: Shape = tuple(tensor.shape)
        self.is_parameter = isinstance(tensor, _Parameter)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def source(self) -> Tensor:
        """Its values, for saving. They follow the tensor until they are copied."""
        memory = self.memory()
        if memory is not None:
            return ArrayTensor(memory, self.dtype)
        if not self.tensor._is_initialized():
            raise MismatchError(
                f"{self.name} has no values to save. Initialise or load the model first."
            )
        return ComputedTensor(self.dtype, self.shape, self._fetch)

    def memory(self) -> Array | None:
        if 0 in self.shape:
            return np.empty(self.shape, storage_dtype(self.dtype))
        address = self._address()
        if not address:
            return None
        return np.asarray(_Memory(self.tensor, address, self.dtype, self.shape))

    def _address(self) -> int | None:
        tensor = self.tensor
        if not (tensor.is_dense() and tensor._is_initialized() and tensor.is_contiguous()):
            return None
        return tensor.data_ptr() if in_cpu_memory(tensor.place) else None

    def _fetch(self) -> Array:
        return self.tensor.numpy().view(storage_dtype(self.dtype)).reshape(self.shape)

    def assign(self, values: Array) -> None:
        if not self.tensor._is_initialized():  # Built under LazyGuard.
            self.tensor.get_tensor().set(values, paddle.framework._current_expected_place())
        elif self.dtype.startswith("float8"):
            self.tensor.copy_(to_paddle(values, self.dtype), True)
        else:
            self.tensor.set_value(values)

    def mark_changed(self) -> None:
        """Lets autograd notice, as it would after any other write in place."""
        self.tensor._bump_inplace_version()


class ScopeTensor(LiveTensor):
    """A static graph's variable, in the global scope."""

    __slots__ = ("_scope",)

    def __init__(self, name: str, is_parameter: bool) -> None:
        self._scope = paddle.static.global_scope()  # It owns the tensor.
        variable = self._scope.find_var(name)
        self.tensor = variable.get_tensor() if variable else None
        if self.tensor is None or not (self.tensor._is_initialized() or self._is_empty()):
            raise ConfigError(
                f"The variable {name} has no value in the current scope. Run the startup "
                "program before saving or loading."
            )
        self.name = name
        self.dtype = paddle_dtype_name(self.tensor._dtype())
        self.shape = tuple(self.tensor.shape())
        self.is_parameter = is_parameter

    def _is_empty(self) -> bool:
        shape = self.tensor.shape()
        return len(shape) > 1 and 0 in shape  # A tensor that was never set has shape [0].

    def _address(self) -> int | None:
        return self.tensor._ptr() if in_cpu_memory(self.tensor._place()) else None

    def _fetch(self) -> Array:
        return np.array(self.tensor).view(storage_dtype(self.dtype)).reshape(self.shape)

    def assign(self, values: Array) -> None:
        self.tensor.set(values, _specific_place(self.tensor._place()))

    def mark_changed(self) -> None:
        pass


def _specific_place(place: Any) -> Any:
    if place.is_gpu_place():
        return paddle.CUDAPlace(place.gpu_device_id())
    return paddle.CPUPlace() if place.is_cpu_place() else paddle.framework._current_expected_place()


def is_paddle_tensor(value: Any) -> bool:
    return isinstance(value, paddle.Tensor)


def to_paddle(values: Array, dtype: str) -> Any:
    """A dygraph tensor, whichever mode is on."""
    with paddle.base.dygraph.guard():
        if dtype.startswith("float8"):
            return paddle.to_tensor(values).view(getattr(paddle, dtype))
        return paddle.to_tensor(values)


def plain_value(value: Any) -> Any:
    """For the encoder: a Paddle tensor is stored as an array."""
    return LiveTensor(value).source() if is_paddle_tensor(value) else value


def load_into(pairs: Iterable[tuple[Tensor, LiveTensor]]) -> None:
    """Verify every source, and only then change the targets."""
    pairs = list(pairs)
    verify(source for source, _ in pairs)
    write_into(pairs)


def write_into(pairs: Iterable[tuple[Tensor, LiveTensor]]) -> None:
    """Copy verified sources. Where several go to one tensor, as tied weights do, the last wins."""
    direct, indirect = [], []
    for source, target in {
        id(target.tensor): (source, target) for source, target in pairs
    }.values():
        memory = target.memory()
        if memory is None:
            indirect.append((source, target))
        else:
            direct.append((source, memory))
            target.mark_changed()
    copy_all(direct)
    for source, target in indirect:
        target.assign(source.copy().view(storage_dtype(target.dtype)))
