"""The rules for calling a GPU or another accelerator. Every copy to or from one follows them.

1. The current device belongs to the thread, and a new thread starts on the first GPU. So calls
   are made inside `Device.selected`, by one thread at a time. Only `Arrival` works without it,
   since it runs beside training, and it only asks whether an event has passed.
2. A blocking copy need not wait for Paddle's streams, and pinned memory may have a copy into it
   still queued. So `Device.wait` comes before a read or a write, and after the last write.
3. Memory that a queued copy reads or writes is neither reused nor freed until it has arrived.
4. A failed pinned allocation is a null pointer, and a failed one on a GPU takes ten seconds. So
   neither is tried in order to find out how much there is.
"""

import contextlib
import ctypes
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppckpt.concurrency import poll
from ppckpt.tensors import Array

OUT_OF_MEMORY = (MemoryError, OSError, RuntimeError, SystemError)  # It differs with the device.

_POLL_SECONDS = 0.0005
_SHARE_OF_FREE_MEMORY = 0.9
_SHARE_OF_PINNED_CAP = 0.5  # The rest is for data loaders and offloaded optimizers.

# Paddle has one expected place, one current stream per device and one default Program per process.
_lock = threading.RLock()
_this_thread = threading.local()


def dygraph() -> contextlib.AbstractContextManager[object]:
    """Enter dygraph mode. In static mode, making an eager tensor would crash the process."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


class MemoryUse(NamedTuple):
    """A GPU's memory, in bytes. What Paddle has reserved is allocated, or else in its cache."""

    free: int
    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int

    def room(self, earlier_copies: int) -> int:
        """Return how much a snapshot may take. The peaks include `earlier_copies` bytes of ours."""
        if self.peak_allocated <= self.allocated * 1.01:
            return 0  # No step has run yet, so nothing says how much one needs.
        training = self.peak_reserved - earlier_copies
        return max(0, int((self.free + self.reserved - training) * _SHARE_OF_FREE_MEMORY))


class Device:
    """One device, such as "gpu:1", or the CPU. Get it from `current` or `device_of`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kind = name.partition(":")[0]
        self.is_accelerator = self.kind not in ("cpu", "ipus")
        self.has_streams = self.is_accelerator and self.kind != "xpu"  # Paddle 2.6 has none there.
        self.largest_snapshot = 0  # In bytes, of those that were kept within the device.

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Make it this thread's device, in dygraph mode, and go back to the job's afterwards."""
        outer = getattr(_this_thread, "device", None)
        if outer is self or not self.is_accelerator:
            with dygraph():
                yield
            return
        with _lock, dygraph():
            before = current()
            try:
                _this_thread.device = self
                with paddle.base.framework._dygraph_place_guard(self._place):
                    paddle.empty([0])  # Only an operation hands the place on to the driver.
                    yield
            finally:
                _this_thread.device = outer
                if before is not self and before.is_accelerator:
                    paddle.empty([0])

    def is_busy(self) -> bool:
        """Tell whether work is queued, so that even a small blocking copy would wait for it."""
        if not self.has_streams:
            return False
        with self.selected():
            return not self._stream().query()

    def wait(self) -> None:
        """Block until all that is queued has run, and let other threads run meanwhile."""
        if not self.is_accelerator:
            return
        with self.selected():
            if self.has_streams:
                event = self._stream().record_event()
                while not event.query():  # `synchronize` holds the GIL, so leave it little to do.
                    time.sleep(_POLL_SECONDS)
            paddle.device.synchronize(self.name)

    def copy_now(self, pairs: list[tuple[Any, Any]]) -> None:
        """Copy each (source, host) pair, behind all queued work, and return once they are there."""
        with self.selected():
            self.wait()
            try:
                for source, host in pairs:
                    host.copy_(source, not self.has_streams)
            finally:
                self.wait()

    def clone(self, tensor: Any) -> Any:
        """Queue a copy within the device, behind the step. It may raise one of OUT_OF_MEMORY."""
        with self.selected():
            # In Paddle 3.3, `__init__` runs an operation that takes longer than queuing the copy.
            clone = paddle.Tensor.__new__(paddle.Tensor)
            clone.copy_(tensor, False)
        return clone

    def copy_later(self, pairs: list[tuple[Any, Any]]) -> "Arrival":
        """Queue each (clone, host) pair's copy on a second stream, so that training can go on."""
        with self.selected():
            try:
                # `wait_stream` frees its event at once, and a plug-in's device then waits for it.
                cloned = self._stream().record_event()
                self._side_stream.wait_event(cloned)
                # The guard holds for the whole process, so the writer's thread cannot do this.
                with paddle.device.stream_guard(self._side_stream):
                    for clone, host in pairs:
                        host.copy_(clone, False)
                return Arrival(self._side_stream.record_event(), (pairs, cloned))
            except BaseException:
                paddle.device.synchronize(self.name)
                raise

    def room(self) -> float:
        """Return the bytes that a snapshot may take within the device. Only a GPU tells."""
        if self.kind != "gpu":
            return math.inf
        cuda = paddle.device.cuda
        with self.selected():
            use = MemoryUse(
                paddle.base.core.gpu_memory_available(),
                cuda.memory_allocated(self.name),
                cuda.max_memory_allocated(self.name),
                cuda.memory_reserved(self.name),
                cuda.max_memory_reserved(self.name),
            )
        return use.room(self.largest_snapshot)

    @property
    def needs_pinned_memory(self) -> bool:
        """Whether a copy to pageable memory blocks, even if it is only queued."""
        return self.kind == "gpu"

    @functools.cached_property
    def _place(self) -> Any:
        return paddle.device._convert_to_place(self.name)

    @functools.cached_property
    def _side_stream(self) -> Any:
        """One serves the whole process, since Paddle keeps memory for each that it has seen."""
        return paddle.device.Stream(self.name)

    def _stream(self) -> Any:
        return paddle.device.current_stream(self.name)


class Arrival:
    """Copies on their way to the host. It keeps their memory alive, even if nobody waits for it."""

    def __init__(self, event: Any, in_use: object) -> None:
        self._event = event
        for earlier in list(_in_flight):
            if earlier._event.query():
                _in_flight.pop(earlier, None)
        _in_flight[self] = in_use

    def wait(self) -> None:
        """Block until they have arrived. Any thread may call this, any number of times."""
        if self in _in_flight:
            poll(lambda: self._event.query() or None, math.inf)
            _in_flight.pop(self, None)


_in_flight: dict[Arrival, object] = {}
_device_named = functools.cache(Device)


def current() -> Device:
    """Return the device on which the job makes its tensors."""
    return _device_named(paddle.get_device())


def device_of(place: Any) -> Device:
    """Return the device that serves a tensor's place. For pinned memory that is the job's."""
    if is_pinned(place):
        return current()
    return _device_named(str(place).removeprefix("Place(").removesuffix(")"))


def is_pinned(place: Any) -> bool:
    return "pinned" in str(place)


def download(get: Callable[[], Any]) -> Array:
    """Return the values of the tensor that `get` gives, on whichever thread this is called."""
    with _lock, dygraph():
        tensor = get().detach()
        device = device_of(tensor.place)
        with device.selected():
            device.wait()
            # Without `cpu`, `numpy` fetches the whole of a fused buffer.
            if tensor.is_dense() and tensor.is_contiguous():
                tensor = tensor.cpu()
            return tensor.numpy()


class _PinnedBlock:
    """Pinned memory that NumPy can view. It is freed with the last view."""

    def __init__(self, tensor: Any, size: int) -> None:
        self.tensor = tensor
        self.size = size
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (tensor._ptr(), False),
        }


_pinned_blocks: weakref.WeakSet[_PinnedBlock] = weakref.WeakSet()


def pinned_bytes(device: Device, size: int) -> Array | None:
    """Return that many bytes of pinned memory, or None if they cannot be had."""
    with device.selected():
        if size + sum(block.size for block in _pinned_blocks) > _pinned_limit():
            return None
        try:
            tensor = _allocate_pinned(size)
        except OUT_OF_MEMORY:
            return None
        if not tensor._ptr():  # The driver has refused, although Paddle's cap allows it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))  # Freeing it would segfault.
            return None
        block = _PinnedBlock(tensor, size)
        _pinned_blocks.add(block)
    return np.asarray(block)


def _pinned_limit() -> float:
    if not hasattr(os, "sysconf"):  # Windows, where the driver has a lower cap of its own.
        return 0
    flag = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return physical * paddle.get_flags(flag)[flag] * _SHARE_OF_PINNED_CAP


def _allocate_pinned(size: int) -> Any:
    """Allocate without writing, so that the address can be checked before it is used."""
    tensor = paddle.base.Tensor()
    tensor._set_dims([size // 4 + 1])
    tensor._alloc_float(paddle.CUDAPinnedPlace())
    return tensor
