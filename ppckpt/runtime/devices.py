"""Moves many tensors between the host and devices, through the calls of `accelerators`."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ppckpt.runtime import accelerators
from ppckpt.runtime.accelerators import Arrival, Device, dygraph
from ppckpt.runtime.live import DeviceTensor, LiveTensor, host_view, on_host
from ppckpt.tensors import Array, ArrayTensor, Tensor, check_unchanged, storage_dtype
from ppckpt.tensors.copying import copy_all

logger = logging.getLogger("ppckpt")

_UPLOAD_BYTES = 16 << 20
_ALIGNMENT = 64
_SAVES_BEFORE_RETRY = 20  # After a failed allocation, which is slow.

_Batch = list[tuple[Tensor, LiveTensor]]


class Transfers:
    """Fetches tensors into host memory that is reused from one save to the next."""

    def __init__(self) -> None:
        self._fetchers: dict[Device, _Fetcher] = {}

    def fetch(
        self, tensors: Sequence[DeviceTensor], *, pinned: bool, within_device: bool
    ) -> tuple[list[Tensor], Callable[[], None]]:
        """Return copies that no later write can change, and a call that waits for their values.

        That call may come from any thread. The copies are valid until the next `fetch`.

        Args:
            tensors: What to copy.
            pinned: Whether to pin the host's memory, which pays only if it is used again.
            within_device: Whether to copy within the device first, and return at once.
        """
        if not tensors:
            return [], lambda: None
        by_device: dict[Device, dict[DeviceTensor, Any]] = defaultdict(dict)
        copies: dict[DeviceTensor, Tensor] = {}
        with dygraph():
            for tensor in tensors:
                source = tensor.get().detach()
                by_device[accelerators.device_of(source.place)][tensor] = source
            if any(_has_pinned(sources.values()) for sources in by_device.values()):
                for device in by_device:  # Any of them may still be copying into that memory.
                    device.wait()
            for device, sources in by_device.items():
                fetcher = self._fetchers.setdefault(device, _Fetcher(device))
                with device.selected():
                    copies |= fetcher.fetch(sources, pinned, within_device)
        return [copies[tensor] for tensor in tensors], self._wait

    def _wait(self) -> None:
        for fetcher in self._fetchers.values():
            fetcher.wait()


def _has_pinned(sources: Iterable[Any]) -> bool:
    return any(accelerators.is_pinned(source.place) for source in sources)


class _Fetcher:
    """Fetches the tensors of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arrival: Arrival | None = None
        self._hosts: list[Any] = []
        self._forms: list[tuple[str, tuple[int, ...]]] = []  # The dtype and shape of each host.
        self._tried_pinning = self._is_pinned = False
        self._limit = math.inf  # In bytes, for the copies within the device.
        self._saves_under_limit = 0
        self._given_warnings: set[str] = set()

    def wait(self) -> None:
        if self._arrival:
            self._arrival.wait()

    def fetch(
        self, sources: dict[DeviceTensor, Any], pinned: bool, within_device: bool
    ) -> dict[DeviceTensor, Tensor]:
        self.wait()  # A save that failed may have left copies on their way to the same memory.
        hosts = dict(zip(sources, self._hosts_for(list(sources), pinned)))
        clones = self._clone(sources) if within_device and self._can_copy_later() else {}
        if rest := [(sources[t], hosts[t]) for t in sources if t not in clones]:
            self._device.copy_now(rest)
        if clones:
            self._arrival = self._device.copy_later([(clones[t], hosts[t]) for t in clones])
        return {
            tensor: ArrayTensor(
                host_view(host, host.data_ptr(), tensor.dtype, tensor.shape), tensor.dtype
            )
            for tensor, host in hosts.items()
        }

    def _hosts_for(self, tensors: list[DeviceTensor], pinned: bool) -> list[Any]:
        """Return a CPU tensor for each, in one block of memory. Pageable, if none can be pinned."""
        forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
        pinned = pinned and self._device.needs_pinned_memory
        if forms == self._forms and (self._tried_pinning or not pinned):
            return self._hosts
        self._hosts, self._forms = [], []  # Free the old block first.
        sizes = (tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)
        *offsets, size = itertools.accumulate(sizes, initial=0)
        block = accelerators.pinned_bytes(self._device, size) if pinned else None
        self._tried_pinning, self._is_pinned = pinned, block is not None
        if block is None:
            block = np.empty(size, np.uint8)
        self._hosts = [
            on_host(np.ndarray(shape, storage_dtype(dtype), block, offset), dtype)
            for (dtype, shape), offset in zip(forms, offsets)
        ]
        self._forms = forms
        return self._hosts

    def _can_copy_later(self) -> bool:
        if not self._device.has_streams:
            self._warn(f"ppckpt uses no second stream on {self._device.name}")
            return False
        if self._device.needs_pinned_memory and not self._is_pinned:
            self._warn("The host cannot pin enough memory for a snapshot")
            return False
        return True

    def _clone(self, sources: dict[DeviceTensor, Any]) -> dict[DeviceTensor, Any]:
        """Copy as many as fit within the device, and leave room for the next training step."""
        device = self._device
        self._saves_under_limit += 1
        if self._saves_under_limit > _SAVES_BEFORE_RETRY:
            self._limit = math.inf
        room = min(device.room(), self._limit)
        wanted = [t for t, source in sources.items() if not accelerators.is_pinned(source.place)]
        clones, taken = {}, 0
        try:
            for tensor in wanted:
                size = tensor.nbytes
                if taken + size <= room:
                    clones[tensor] = device.clone(sources[tensor])
                    taken += size
        except accelerators.OUT_OF_MEMORY:
            device.wait()
            self._limit, self._saves_under_limit = taken // 2, 0
            while taken > self._limit:  # The device is full now, so give half back.
                taken -= clones.popitem()[0].nbytes
        if len(clones) < len(wanted):
            self._warn(f"{device.name} has no room for a whole snapshot beside a training step")
        device.largest_snapshot = max(device.largest_snapshot, taken)
        return clones

    def _warn(self, cause: str) -> None:
        if cause not in self._given_warnings:
            self._given_warnings.add(cause)
            logger.warning("%s, so training waits for copies, as with snapshot='host'.", cause)


def write_into(pairs: Iterable[tuple[Tensor, LiveTensor]], *, may_have_moved: bool = True) -> None:
    """Copy each verified source into its live tensor.

    Without `may_have_moved`, the caller knows that none of the job's code has run since the live
    tensors were listed.
    """
    direct, uploads = [], []
    for source, target in pairs:
        memory = target.memory() if may_have_moved else target.known_memory()
        if memory is None:
            uploads.append((source, target))
        else:
            direct.append((source, memory))
            target.mark_changed()
    check_unchanged(source for source, _ in uploads)
    copy_all(direct)
    by_device: dict[Device, _Batch] = defaultdict(list)
    for source, target in uploads:
        by_device[target.device()].append((source, target))
    for device in by_device:
        device.wait()
    for device, its_pairs in by_device.items():
        _upload(device, _in_batches(its_pairs))


def _in_batches(pairs: _Batch) -> list[_Batch]:
    batches: list[_Batch] = []
    room = 0
    for source, target in pairs:
        if room <= 0:
            batches.append([])
            room = _UPLOAD_BYTES
        batches[-1].append((source, target))
        room -= source.nbytes
    return batches


def _upload(device: Device, batches: list[_Batch]) -> None:
    """Upload each batch while another thread reads the next."""

    def read(batch: _Batch) -> list[Array]:
        return [source.copy().view(storage_dtype(target.dtype)) for source, target in batch]

    with ThreadPoolExecutor(1, "ppckpt-reader") as reader:
        arrays = read(batches[0])
        for batch, following in zip(batches, [*batches[1:], []]):
            upcoming = reader.submit(read, following)
            with device.selected():  # Not for longer: the reader may need a device too.
                for (_, target), values in zip(batch, arrays):
                    target.upload(values)
            arrays = upcoming.result()
    device.wait()
