"""Copies a draft's tensors into reused host memory, so that training can go on."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ppckpt.concurrency import Job, run_jobs
from ppckpt.runtime.devices import Transfers
from ppckpt.runtime.live import DeviceTensor, HostTensor
from ppckpt.save.draft import Draft, Member
from ppckpt.tensors import Array, ArrayTensor, BytesTensor, Tensor, bytes_of

_ALIGNMENT = 64
_JOB_BYTES = 8 << 20
_SMALL_BYTES = 16 << 10
_JOINED_BYTES = 128 << 10
_SLACK_BYTES = 1 << 20  # Never touched unless the state grows a little, as generators' do.
_IN_MEMORY = frozenset({ArrayTensor, BytesTensor, HostTensor})


class _FileCopy:
    """How the tensors of one file are copied. It serves for as long as they are the same ones."""

    def __init__(self, tensors: list[Tensor], with_host: bool, buffer: Array | None) -> None:
        self.tensors = tensors
        self.with_host = with_host
        self.jobs: list[Job] = []
        self.computed: list[tuple[Tensor, Array]] = []
        self.copies: dict[Tensor, Tensor] = {}
        sources = dict.fromkeys(map(_innermost, tensors))
        self.on_device = [tensor for tensor in sources if isinstance(tensor, DeviceTensor)]
        on_host = [t for t in sources if not isinstance(t, DeviceTensor)] if with_host else []
        size = sum(tensor.nbytes + _ALIGNMENT for tensor in on_host)
        if buffer is None or buffer.size < size:
            buffer = np.empty(size + _SLACK_BYTES, np.uint8)
        self.buffer: Array = buffer
        self._plan(on_host)
        self.result = None if self.on_device else self.replaced(self.copies)

    def _plan(self, tensors: list[Tensor]) -> None:
        """Make the jobs that copy. Small neighbours share one, and a large tensor has several."""
        memory = self.buffer.data
        small: list[memoryview] = []
        start = offset = 0

        def end_small() -> None:
            if small:
                self.jobs.append(functools.partial(_join, small.copy(), memory[start:offset]))
                small.clear()

        for tensor in tensors:
            data = _bytes_in_memory(tensor) if tensor.data is None else tensor.data
            size = tensor.nbytes if data is None else len(data)
            if data is None or size > _SMALL_BYTES or offset - start > _JOINED_BYTES:
                end_small()
                start = offset = offset + -offset % _ALIGNMENT
            out = memory[offset : offset + size]
            copy = self.copies[tensor] = BytesTensor(tensor.dtype, tensor.shape, out)
            offset += size
            if data is None:
                self.computed.append((tensor, copy.array))
                start = offset
            elif size > _SMALL_BYTES:
                self.jobs += _copy_in_parts(data, out)
                start = offset
            else:
                small.append(data)
        end_small()

    def replaced(self, copies: dict[Tensor, Tensor]) -> list[Tensor]:
        return [copies.get(tensor) or _with_copy(tensor, copies) for tensor in self.tensors]


def _bytes_in_memory(tensor: Tensor) -> memoryview | None:
    if not isinstance(tensor, ArrayTensor):
        return None
    array = tensor.array
    return bytes_of(array) if array.flags.c_contiguous and array.dtype.isnative else None


def _join(parts: list[memoryview], out: memoryview) -> None:
    out[:] = b"".join(parts)


def _copy_in_parts(data: memoryview, out: memoryview) -> list[Job]:
    """The copies go through NumPy, which lets other threads run meanwhile."""
    source, target = np.asarray(data), np.asarray(out)
    parts = (slice(at, at + _JOB_BYTES) for at in range(0, len(data), _JOB_BYTES))
    return [functools.partial(np.copyto, target[part], source[part]) for part in parts]


def _innermost(tensor: Any) -> Tensor:
    """Return the live tensor under a cast or a slice, which is later worked out from its copy."""
    return _innermost(tensor.source) if hasattr(tensor, "with_source") else tensor


def _with_copy(tensor: Any, copies: dict[Tensor, Tensor]) -> Tensor:
    if hasattr(tensor, "with_source"):
        return tensor.with_source(_with_copy(tensor.source, copies))
    return copies.get(tensor, tensor)


class Snapshot:
    """The memory that one job's saves copy their tensors into."""

    def __init__(self) -> None:
        self._files: dict[str, _FileCopy] = {}
        self._transfers = Transfers()

    def take(
        self, draft: Draft, *, with_host: bool, within_device: bool = False
    ) -> tuple[Draft, Callable[[], None]]:
        """Return the draft with copies of its tensors, and a call to make before they are read.

        Without `with_host`, only what is on a device is copied. The copies are valid until the next
        `take`.
        """
        listed = (member.encoded.tensors for member in draft.members.values())
        if not with_host and all(_IN_MEMORY.issuperset(map(type, each)) for each in listed):
            return draft, lambda: None
        files = {}
        for suffix, member in draft.members.items():
            known, tensors = self._files.get(suffix), member.encoded.tensors
            if known is None or known.with_host != with_host or known.tensors != tensors:
                known = _FileCopy(tensors, with_host, known.buffer if known else None)
            files[suffix] = known
        self._files = files
        on_device = list(dict.fromkeys(t for file in files.values() for t in file.on_device))
        for file in files.values():
            for tensor, out in file.computed:  # These may call Paddle, so they get no threads.
                tensor.copy_to(out)
        run_jobs([job for file in files.values() for job in file.jobs])
        fetched, await_copies = self._transfers.fetch(
            on_device, pinned=with_host, within_device=within_device
        )
        return self._with_copies(draft, dict(zip(on_device, fetched))), await_copies

    def _with_copies(self, draft: Draft, copies: dict[Tensor, Tensor]) -> Draft:
        """Put the copies in the tensors' places. `copies` has those of the devices' tensors."""
        members = {}
        for suffix, (encoded, meta) in draft.members.items():
            file = self._files[suffix]
            if file.result is None or draft.must_be_finite:
                copies.update(file.copies)
            tensors = file.replaced(copies) if file.result is None else file.result
            members[suffix] = Member(replace(encoded, tensors=tensors), meta)
        finite = {key: _with_copy(tensor, copies) for key, tensor in draft.must_be_finite.items()}
        return replace(draft, members=members, must_be_finite=finite)
