"""The few operations that the commit protocol and the readers need from a storage."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from ppckpt.errors import CorruptCheckpointError

Span = tuple[int, int]  # Bytes from start to stop.
T = TypeVar("T")

_COPY_BYTES = 1 << 20


def blocks_in(spans: Iterable[Span], block_bytes: int) -> set[int]:
    """The numbers of the blocks that these spans touch."""
    blocks: set[int] = set()
    for start, stop in spans:
        if start < stop:
            blocks.update(range(start // block_bytes, -(-stop // block_bytes)))
    return blocks


class Entry(NamedTuple):
    is_dir: bool
    size: int
    modified: float
    version: object  # Differs whenever the file was replaced.


class Writable(Protocol):
    def write(self, data: bytes | bytearray | memoryview, /) -> object: ...


class File(ABC):
    """A file open for reading by offset, from any thread. It closes when it is dropped.

    Reads raise `CheckpointError`: `CorruptCheckpointError` only if the file is at fault.
    """

    name: str
    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer`, a flat view of bytes."""

    def prepare(self, spans: Iterable[Span]) -> None:
        """Do now whatever could make a later read of these spans fail or mislead."""
        return

    def stat(self) -> Entry | None:
        """The open file as it is now. None where an open file cannot change."""
        return None

    def may_move_to(self, path: str) -> None:
        """Say where the file is going. Only a file that is read by name needs to know."""
        return

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.cut_short(offset + size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def copy_to(self, output: Writable, start: int = 0) -> None:
        buffer = memoryview(bytearray(min(_COPY_BYTES, self.size)))
        for offset in range(start, self.size, _COPY_BYTES):
            part = buffer[: self.size - offset]
            self.read_into(offset, part)
            output.write(part)

    def damaged(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.name} is damaged: {cause}. Copy it again, or use another checkpoint."
        )

    def cut_short(self, needed: int) -> CorruptCheckpointError:
        return self.damaged(f"it is cut short, and ends before byte {needed:,}")


class LockHeldError(Exception):
    """Another live process holds the lock."""

    def __init__(self, host: str | None, pid: int | None) -> None:
        super().__init__(f"process {pid} on {host}" if pid else "another process")
        self.host = host
        self.pid = pid


class Lock(ABC):
    """Held by one process. It ends with that process, whatever its children do."""

    @abstractmethod
    def check(self) -> None:
        """Raise `LockHeldError` if the lock has passed to another process."""

    def take_back(self) -> None:
        """Take the lock again if it was lost and is free. Call it only while nothing is staged."""
        return

    @abstractmethod
    def release(self) -> None: ...


class Storage(ABC):
    """Failures are `OSError`s. A change to a folder is durable only after `sync_dir`."""

    @abstractmethod
    def open(self, path: str) -> File: ...

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def list_dir(self, path: str) -> Mapping[str, Entry]:
        """Map each name in a folder to its entry. A missing folder is empty."""

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[Writable]:
        """Write a new file, whose content is durable when the block ends."""

    def write(self, path: str, fill: Callable[[Writable], T]) -> T:
        """As `create`, but after a passing fault the file may be filled again from its start."""
        with self.create(path) as output:
            return fill(output)

    def copy(self, source: str, target: str) -> None:
        """Write a new, durable file with the content of another."""
        self.write(target, self.open(source).copy_to)

    @abstractmethod
    def replace(self, path: str, data: bytes) -> None:
        """Give a small file durable content, atomically."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Make `target` appear whole. The source goes no earlier than that."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, if it is there."""

    def withdraw(self, path: str, placeholder: bytes = b"") -> None:
        """Remove a file whose name is about to be used again.

        Where a removal might land after that, the file's content becomes `placeholder` instead.
        """
        self.remove(path)

    @abstractmethod
    def remove_tree(self, path: str) -> None:
        """Remove a folder and its content, if it is there."""

    @abstractmethod
    def make_dirs(self, path: str) -> None:
        """Create a folder and its parents, durably."""

    @abstractmethod
    def sync_dir(self, path: str) -> None: ...

    @abstractmethod
    def lock(self, path: str) -> Lock:
        """Take the lock at `path`, or raise `LockHeldError`. A process takes it only once."""

    def check_can_commit(self, path: str) -> None:
        """Raise `SaveError` if no save could ever work in this folder, which need not exist."""
        return

    def free_bytes(self, path: str) -> int | None:
        """The room in this folder, which need not exist. None if the storage does not say."""
        return None

    def parent(self, path: str) -> str:
        return posixpath.dirname(path)

    def canonical(self, path: str) -> str:
        """One spelling for all paths to the same place."""
        return path


@dataclass(frozen=True)
class Location:
    """An absolute path or URL, with forward slashes on every system, and its storage."""

    storage: Storage
    path: str
    # It was written as `run/` or `.`, so it never means files such as `run.pdparams`.
    is_written_as_folder: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Location:
        return Location(self.storage, f"{self.path.removesuffix('/')}/{name}")

    def __add__(self, suffix: str) -> Location:
        return Location(self.storage, self.path + suffix)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(self.storage, self.storage.parent(self.path))

    def open(self) -> File:
        return self.storage.open(self.path)

    def stat(self) -> Entry | None:
        return self.storage.stat(self.path)

    def list_dir(self) -> Mapping[str, Entry]:
        return self.storage.list_dir(self.path)

    def is_file(self) -> bool:
        entry = self.stat()
        return entry is not None and not entry.is_dir

    def is_dir(self) -> bool:
        entry = self.stat()
        return entry is not None and entry.is_dir

    def open_if_present(self) -> File | None:
        try:
            return self.open()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_small(self, limit: int = 256 << 20) -> bytes | None:
        """The content of a manifest, a record or the like; None if there is no such file."""
        file = self.open_if_present()
        if file is None:
            return None
        if file.size > limit:
            raise file.damaged(f"it has {file.size:,} bytes, and the limit is {limit:,}")
        return file.read(0, file.size)
