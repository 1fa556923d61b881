"""Copies many tensors at once: the large ones on threads, and small neighbours in one read."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable

from ppckpt.concurrency import Job, run_jobs
from ppckpt.storage import File
from ppckpt.tensors import (
    READ_BYTES,
    BytesTensor,
    ComputedTensor,
    FileTensor,
    JoinedTensor,
    Tensor,
    check_unchanged,
    pieces_of,
    whole,
)

_GAP_BYTES = 4 << 10
_READS_AT_ONCE = 512
# Smaller copies are bound by the interpreter, and threads would only fight for it.
_THREADED_BYTES = 64 << 10
_JOB_BYTES = 128 << 20


def copy_all(pairs: Iterable[tuple[Tensor, BytesTensor]]) -> None:
    """Copy verified tensors into writable ones of the same shape, on several threads."""
    small: dict[File, list[tuple[int, memoryview]]] = defaultdict(list)
    serial, large = [], []
    for tensor, target in pairs:
        if len(target.data) >= _THREADED_BYTES and not isinstance(tensor, ComputedTensor):
            large.append((tensor, target.array))
        elif type(tensor) is FileTensor:
            small[tensor.file].append((tensor.offset, target.data))
        else:
            serial.append((tensor, target.array))

    for file in small:
        file.prepare(())
    check_unchanged(tensor for tensor, _ in (*serial, *large))

    def copy_serially() -> None:
        for file, reads in small.items():
            _read_together(file, reads)
        for tensor, out in serial:
            tensor.copy_to(out)

    # The calling thread usually takes the first job. One computed tensor exists at a time.
    jobs: list[Job] = [copy_serially]
    # The largest go first, so that the threads finish together.
    for tensor, out in sorted(large, key=lambda pair: -pair[1].nbytes):
        if out.nbytes <= _JOB_BYTES or isinstance(tensor, JoinedTensor):
            jobs.append(functools.partial(tensor.copy_to, out))
        else:
            for box, index in pieces_of(whole(tensor.shape), _JOB_BYTES // out.itemsize):
                jobs.append(functools.partial(tensor.copy_to, out[index], box))
    run_jobs(jobs)


def _read_together(file: File, reads: list[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset, with one read for those that lie close together."""
    reads.sort(key=operator.itemgetter(0))
    first = 0
    while first < len(reads):
        start = stop = reads[first][0]
        last = first
        for offset, out in reads[first : first + _READS_AT_ONCE]:
            if offset > stop + _GAP_BYTES or offset > start + READ_BYTES:
                break
            if (end := offset + len(out)) > stop:
                stop = end
            last += 1
        data = memoryview(bytearray(stop - start))
        file.read_into(start, data)
        for offset, out in reads[first:last]:
            out[:] = data[offset - start : offset - start + len(out)]
        first = last
