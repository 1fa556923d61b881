"""One version of a remote file, downloaded piece by piece into a sparse temporary file."""

from __future__ import annotations

import functools
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ppckpt.concurrency import run_jobs
from ppckpt.errors import CheckpointError, ReplacedError
from ppckpt.storage.base import File, Span, blocks_in

if TYPE_CHECKING:
    from ppckpt.storage.remote.base import RemoteStorage

# Opening fetches this much of the tail: all of a manifest, or the index of one of our pickles.
_BLOCK_BYTES = 128 << 10
_BLOCKS_PER_REQUEST = 64


class RemoteFile(File):
    """No byte is downloaded twice, and what was prepared no longer depends on the network."""

    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self.name = self._path = self._next_path = path
        self._storage = storage
        self._tail, self.size, self._version = storage.tail(path, _BLOCK_BYTES)
        self._body_size = self.size - len(self._tail)
        self._present: set[int] = set()
        self._spool: Any = None
        self._downloading, self._seeking = threading.Lock(), threading.Lock()

    def may_move_to(self, path: str) -> None:
        self._next_path = path

    def read_into(self, offset: int, buffer: memoryview) -> None:
        stop = offset + len(buffer)
        if stop > self.size:
            raise self.cut_short(stop)
        self.prepare([(offset, stop)])
        in_body = max(min(stop, self._body_size) - offset, 0)  # The rest is in the tail.
        if in_body:
            with self._seeking:
                self._spool.seek(offset)
                self._spool.readinto(buffer[:in_body])
        start = max(offset - self._body_size, 0)
        buffer[in_body:] = memoryview(self._tail)[start : start + len(buffer) - in_body]

    def prepare(self, spans: Iterable[Span]) -> None:
        in_body = ((start, min(stop, self._body_size)) for start, stop in spans)
        needed = blocks_in(in_body, _BLOCK_BYTES)
        if needed <= self._present:
            return
        with self._downloading:
            runs = _runs_of(sorted(needed - self._present))
            try:
                if self._spool is None:
                    self._spool = tempfile.TemporaryFile(prefix="ppckpt-")  # noqa: SIM115
                    # A background save may still read it while the interpreter exits.
                    weakref.finalize(self, self._spool.close).atexit = False
                run_jobs([functools.partial(self._download, blocks) for blocks in runs])
            except OSError as error:
                raise CheckpointError(
                    f"{self.name} cannot be downloaded to a temporary file: {error}. Set TMPDIR "
                    "to a folder with room for it."
                ) from error

    def _download(self, blocks: list[int]) -> None:
        span = blocks[0] * _BLOCK_BYTES, min((blocks[-1] + 1) * _BLOCK_BYTES, self._body_size)
        try:
            data = self._storage.read(self._path, self._version, *span) or self._read_moved(span)
        except FileNotFoundError:
            data = None
        except OSError as error:
            raise CheckpointError(
                f"{self.name} cannot be read: {error}. Check the connection, and try again."
            ) from error
        if not data:
            raise ReplacedError.of(self.name)
        with self._seeking:
            self._spool.seek(span[0])
            self._spool.write(data)
            self._spool.flush()
        self._present.update(blocks)

    def _read_moved(self, span: Span) -> bytes | None:
        """Read from where the file was to move, if it is there.

        A copy gets a new version, but the tail of our files holds the checksum of all of it.
        """
        if self._next_path == self.name:
            return None
        tail, size, version = self._storage.tail(self._next_path, _BLOCK_BYTES)
        if (tail, size) != (self._tail, self.size):
            return None
        self._path, self._version = self._next_path, version
        return self._storage.read(self._next_path, version, *span)


def _runs_of(blocks: list[int]) -> list[list[int]]:
    """Group sorted block numbers, so that neighbours share a request."""
    runs: list[list[int]] = []
    for block in blocks:
        if runs and runs[-1][-1] == block - 1 and block % _BLOCKS_PER_REQUEST:
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs
