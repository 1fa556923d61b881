"""A hash for each block of a file, so that a reader checks only the blocks that it needs."""

import functools
import mmap
import threading
from collections.abc import Iterable

import xxhash

from ppckpt.concurrency import run_jobs
from ppckpt.storage import Entry, File, Span, Writable
from ppckpt.storage.base import blocks_in

BLOCK_BYTES = 1 << 20
DIGEST_CHARS = 16
_STEP_BYTES = 1 << 20  # This much stays in the processor's cache between copy and hash.
_STEPS_PER_JOB = 4
_READ_ATTEMPTS = 5
_CHANGED = "it was overwritten or cut while it was being read"


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class HashingWriter:
    """Hashes each block as it is written, while it is in the processor's cache."""

    def __init__(self, output: Writable, block_bytes: int) -> None:
        self._output = output
        self._hasher = xxhash.xxh3_64()
        self._block_bytes = self._room = block_bytes
        self._digests: list[str] = []

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), _STEP_BYTES):
            step = rest = data[start : start + _STEP_BYTES]
            while len(rest) >= self._room:
                self._hasher.update(rest[: self._room])
                self._digests.append(self._hasher.hexdigest())
                self._hasher.reset()
                rest, self._room = rest[self._room :], self._block_bytes
            self._hasher.update(rest)
            self._room -= len(rest)
            self._output.write(step)

    def digests(self) -> str:
        """The digests of all blocks written so far, as one string."""
        last = self._hasher.hexdigest() if self._room < self._block_bytes else ""
        return "".join(self._digests) + last


class CheckedFile(File):
    """A file whose first `covered` bytes have checksums. No read returns them unchecked.

    Each block is hashed once, and again if the file's status changes. So a file that was
    overwritten after its check is an error, and one that was only renamed is not.
    """

    def __init__(self, file: File, covered: int, block_bytes: int, digests: str) -> None:
        self.name = file.name
        self.size = file.size
        self._file = file
        self._covered = covered
        self._block_bytes = block_bytes
        self._digests = digests
        self._unchecked = set(range(len(digests) // DIGEST_CHARS))
        self._status = file.stat()
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        spans = [(offset, offset + len(buffer))]
        status = self._check(spans) if self._unchecked else self._status
        for _ in range(_READ_ATTEMPTS):
            self._file.read_into(offset, buffer)
            if self._file.stat() == status:
                return
            status = self._check(spans)
        raise self.damaged(_CHANGED)

    def prepare(self, spans: Iterable[Span]) -> None:
        self._check(spans)

    def _check(self, spans: Iterable[Span]) -> Entry | None:
        """Hash the spans' blocks as needed. Returns the file status that the result holds for."""
        status = self._file.stat()
        if self._unchecked or status != self._status:
            with self._lock:
                blocks = self._unchecked and self._unchecked & blocks_in(spans, self._block_bytes)
                if status != self._status:
                    every = set(range(len(self._digests) // DIGEST_CHARS))
                    blocks = blocks | (every - self._unchecked)
                if blocks:
                    self._hash(sorted(blocks))
                self._unchecked, self._status = self._unchecked - blocks, status
        return status

    def _hash(self, blocks: list[int]) -> None:
        # Mapping the file would spare a copy, but a cut meanwhile would end in SIGBUS.
        steps, size, per_thread = self._steps(blocks), self._block_bytes, threading.local()
        longest = max(stop - start for start, stop in steps)

        def compare(first: int) -> None:
            if not hasattr(per_thread, "scratch"):
                # On a page boundary: the kernel's copy can be three times slower just past one.
                per_thread.scratch = memoryview(mmap.mmap(-1, longest))
            for start, stop in steps[first : first + _STEPS_PER_JOB]:
                data = per_thread.scratch[: stop - start]
                self._file.read_into(start, data)
                for at in range(start, stop, size):
                    found = digest(data[at - start : at - start + size])
                    if not self._digests.startswith(found, at // size * DIGEST_CHARS):
                        where = f"bytes {at:,} to {min(at + size, stop):,}"
                        raise self.damaged(f"{where} do not match their checksum")

        self._file.prepare(steps)
        run_jobs([functools.partial(compare, at) for at in range(0, len(steps), _STEPS_PER_JOB)])

    def _steps(self, blocks: list[int]) -> list[Span]:
        """The reads that cover these blocks. Small neighbours share one."""
        steps: list[Span] = []
        for block in blocks:
            start = block * self._block_bytes
            stop = min(start + self._block_bytes, self._covered)
            if steps and steps[-1][1] == start and stop - steps[-1][0] <= _STEP_BYTES:
                start = steps.pop()[0]
            steps.append((start, stop))
        return steps


class WatchedFile(File):
    """Another program's file. It has no checksums, so a read fails once the file has changed."""

    def __init__(self, file: File) -> None:
        self.name = file.name
        self.size = file.size
        self._file = file
        self._status = file.stat()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.read_into(offset, buffer)
        self._check()

    def prepare(self, spans: Iterable[Span]) -> None:
        self._check()
        self._file.prepare(spans)

    def _check(self) -> None:
        then, now = self._status, self._file.stat()
        if then and now and (now.size, now.modified) != (self.size, then.modified):
            raise self.damaged(_CHANGED)
