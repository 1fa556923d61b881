"""Tensors that belong to a running job, read and written in place."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import ConfigError, MismatchError, SaveError
from ppckpt.runtime import accelerators
from ppckpt.runtime.accelerators import dygraph as dygraph
from ppckpt.runtime.parallel import auto_parallel
from ppckpt.runtime.parallel.shares import Share
from ppckpt.tensors import (
    Array,
    ArrayTensor,
    Box,
    BytesTensor,
    ComputedTensor,
    Shape,
    Tensor,
    storage_dtype,
)
from ppckpt.tensors.lazy import item_size

PaddleTensor = paddle.base.core.eager.Tensor
_Parameter = paddle.base.framework.EagerParamBase
_SHORT_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
_HAS_ONLY_THE_HOST = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.is_compiled_with_ipu()
    or paddle.device.get_all_custom_device_type()
)
# All of the process's memory, by address. A slice of it is the cheapest view of a tensor.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
# Paddle's enums are slow to hash, compare and print, and most tensors have one of these objects.
_USUAL_DTYPES = {name: getattr(paddle, name) for name in ("float32", "float16", "bfloat16")}
_USUAL_NAMES = {id(dtype): name for name, dtype in _USUAL_DTYPES.items()}
_dtype_names: dict[tuple[type, int], str] = {}


def paddle_dtype_name(dtype: Any) -> str:
    if usual := _USUAL_NAMES.get(id(dtype)):
        return usual
    key = (type(dtype), dtype.value)
    if key not in _dtype_names:
        name = dtype.name.lower()
        _dtype_names[key] = _SHORT_NAMES.get(name, name.replace("fp8", "float8"))
    return _dtype_names[key]


def is_on_host(tensor: Any) -> bool:
    """Tell whether a tensor is on the CPU. Asking is slow, and needless on a CPU-only build."""
    return _HAS_ONLY_THE_HOST or tensor.place.is_cpu_place()


@functools.lru_cache(maxsize=4096)
def _buffer_type(dtype: str, shape: Shape) -> tuple[Any, np.dtype[Any]]:
    stored = storage_dtype(dtype)
    size = math.prod(shape) * stored.itemsize
    fields = {"_type_": ctypes.c_char, "_length_": size, "__slots__": ("owner",)}
    return type("Memory", (ctypes.Array,), fields), stored


def host_view(owner: Any, address: int, dtype: str, shape: Shape) -> Array:
    """View a CPU tensor's memory as an array. The tensor lives for as long as the view does."""
    kind, stored = _buffer_type(dtype, shape)
    buffer = kind.from_address(address)
    buffer.owner = owner
    return np.ndarray(shape, stored, buffer)


class HostTensor(BytesTensor):
    """The memory of a CPU tensor. Its `data` is valid only while this object lives."""

    __slots__ = ("_address", "_owner")

    def __init__(self, owner: Any, address: int, dtype: str, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.data = _MEMORY[address : address + math.prod(shape) * item_size(dtype)]
        self._owner = owner
        self._address = address

    @property
    def array(self) -> Array:  # type: ignore[override]
        return host_view(self._owner, self._address, self.dtype, self.shape)


def _download(get: Callable[[], Any], dtype: str, shape: Shape) -> Array:
    return accelerators.download(get).view(storage_dtype(dtype)).reshape(shape)


class DeviceTensor(Tensor):
    """Values off the CPU. A save fetches all of them at once, through `devices.Transfers`."""

    __slots__ = ("get",)

    def __init__(self, dtype: str, shape: Shape, get: Callable[[], Any]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.get = get

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        ArrayTensor(_download(self.get, self.dtype, self.shape)).copy_to(out, box)

    def chunks(self) -> Iterable[Array]:
        return (self.copy(),)


class LiveTensor:
    """A dygraph tensor, and its place in the job. Tied keys share one.

    Attributes:
        share: This rank's part of the whole tensor, and who writes it. With None, every rank has
            all of it, and rank 0 writes it.
        outer: The tensor as Paddle lists it. An engine may keep its values in another, `tensor`.
        saved_dtype: Its type in the file, which `amp.decorate(save_dtype=...)` changes.
        is_computed: A `state_dict()` made it anew, so writing to it would change nothing.
    """

    __slots__ = ("_source", "dtype", "is_computed", "is_parameter", "name", "outer", "saved_dtype", "shape", "share", "tensor")  # fmt: skip  # noqa: E501

    def __init__(self, tensor: Any) -> None:
        self._describe(tensor, tensor.name, tensor.dtype, tensor.shape)
        self.is_parameter = isinstance(tensor, _Parameter)
        if tensor.is_dist():
            self.tensor, share = auto_parallel.local(tensor)
            self.shape: Shape = tuple(self.tensor.shape)
            self.share: Share | None = None if share.is_everywhere else share

    def _describe(self, tensor: Any, name: str, dtype: Any, shape: Any) -> None:
        self.tensor = self.outer = tensor
        self.name = name
        self.dtype = self.saved_dtype = paddle_dtype_name(dtype)
        self.shape = tuple(shape)
        self.share = None
        self.is_computed = False
        self._source: Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole_shape(self) -> Shape:
        return self.share.whole if self.share else self.shape

    def source(self) -> Tensor:
        """Return its values, for saving. They follow the tensor until they are copied."""
        if self._source is None:
            self._source = self.memory() or self._indirect_source()
        return self._source

    def memory(self) -> BytesTensor | None:
        """Return a writable view of it, if it is contiguous and on the CPU."""
        if 0 in self.shape:
            return BytesTensor(self.dtype, self.shape, memoryview(bytearray()))
        address = self._address()
        return HostTensor(self.tensor, address, self.dtype, self.shape) if address else None

    def known_memory(self) -> BytesTensor | None:
        """Return the view that `source` made. It is valid until the job's own code runs again."""
        return self._source if type(self._source) is HostTensor else self.memory()

    def _address(self) -> int | None:
        tensor = self.tensor
        if tensor._is_initialized() and tensor.is_contiguous() and is_on_host(tensor):
            return tensor.data_ptr()  # None unless it is dense.
        return None

    def _is_contiguous(self) -> bool:
        tensor = self.tensor
        return tensor.is_dense() and tensor._is_initialized() and tensor.is_contiguous()

    def _indirect_source(self) -> Tensor:
        tensor, dtype, shape = self.tensor, self.dtype, self.shape
        if not tensor._is_initialized():
            raise MismatchError(
                f"{self.name} has no values to save. Initialise or load the model first."
            )
        if self._is_contiguous():
            return DeviceTensor(dtype, shape, lambda: tensor)
        if not is_on_host(tensor):
            return ComputedTensor(dtype, shape, lambda: _download(lambda: tensor, dtype, shape))
        return ComputedTensor(
            dtype, shape, lambda: tensor.numpy().view(storage_dtype(dtype)).reshape(shape)
        )

    def device(self) -> accelerators.Device:
        """Return the device that holds it, or that will once it has values."""
        if not self.tensor._is_initialized():
            return accelerators.current()
        return accelerators.device_of(self._place())

    def _place(self) -> Any:
        return self.tensor.place

    def assign(self, values: Array) -> None:
        """Overwrite its values. For many tensors, `devices.write_into` waits less often."""
        device = self.device()
        with device.selected():
            device.wait()
            self.upload(values)
            device.wait()

    def upload(self, values: Array) -> None:
        """Overwrite its values. Its device must be selected, and have no work queued."""
        tensor = self.tensor
        if not tensor._is_initialized():  # Built under LazyGuard.
            tensor.get_tensor().set(values, paddle.framework._current_expected_place())
        elif self._is_contiguous() or self.dtype.startswith("float8"):
            # Unlike `set_value`, this leaves it on its device, and inside its fused buffer.
            tensor.copy_(on_host(values, self.dtype), True)
        else:
            tensor.set_value(values)

    def mark_changed(self) -> None:
        """Let autograd notice, as it would after any other write in place."""
        self.tensor._bump_inplace_version()


class ScopeTensor(LiveTensor):
    """A static graph's variable, in the global scope."""

    __slots__ = ("_scope",)

    def __init__(self, name: str, is_parameter: bool) -> None:
        self._scope = paddle.static.global_scope()  # It owns the tensor.
        variable = self._scope.find_var(name)
        tensor = variable.get_tensor() if variable else None
        # A tensor that was never set has the shape [0].
        if tensor is None or not (
            tensor._is_initialized() or (len(tensor.shape()) > 1 and 0 in tensor.shape())
        ):
            raise ConfigError(
                f"The variable {name} has no value in the current scope. Run the startup "
                "program before saving or loading."
            )
        self._describe(tensor, name, tensor._dtype(), tensor.shape())
        self.is_parameter = is_parameter

    def _address(self) -> int | None:
        return self.tensor._ptr() if self._place().is_cpu_place() else None

    def _place(self) -> Any:
        return self.tensor._place()

    def _indirect_source(self) -> Tensor:
        return DeviceTensor(self.dtype, self.shape, self._shared)

    def _shared(self) -> Any:
        with dygraph():
            shared = PaddleTensor()
        shared.get_tensor()._share_data_with(self.tensor)
        return shared

    def upload(self, values: Array) -> None:
        if (memory := self.memory()) is not None:
            memory.array[...] = values
        else:
            self._shared().copy_(on_host(values, self.dtype), True)

    def mark_changed(self) -> None:
        pass


def is_paddle_tensor(value: Any) -> bool:
    return isinstance(value, PaddleTensor)


def on_host(values: Array, dtype: str) -> Any:
    """Make a dygraph tensor on the CPU, whichever mode is on. It may share the array's memory."""
    return _tensor(values, dtype, paddle.CPUPlace(), shares=True)


def to_paddle(values: Array, dtype: str) -> Any:
    """Make a dygraph tensor on the current device, whichever mode is on."""
    with accelerators.current().selected():
        return _tensor(values, dtype, paddle.framework._current_expected_place(), shares=False)


def _tensor(values: Array, dtype: str, place: Any, *, shares: bool) -> Any:
    with dygraph():
        if not dtype.startswith("float8"):
            return PaddleTensor(value=values, place=place, zero_copy=shares)
        # NumPy has only its bits, and Paddle would take those for int8.
        zeros = PaddleTensor(value=np.zeros(values.shape, "float32"), place=paddle.CPUPlace())
        tensor = zeros.astype(getattr(paddle, dtype))
        if values.size:
            host_view(tensor, tensor.data_ptr(), dtype, values.shape)[...] = values
        return tensor._copy_to(place, True)


def plain_value(value: Any) -> Any:
    """Turn a Paddle tensor into one that the encoder stores as an array. Leave other values."""
    if not is_paddle_tensor(value):
        return value
    live = LiveTensor(value)
    if live.share:
        raise SaveError(
            f"{live.name}, in the states or in an extra, is split across the ranks. Keep it in a "
            "Layer among the extras, or reshard it to Replicate"
        )
    return live.source()
