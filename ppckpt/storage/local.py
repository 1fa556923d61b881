"""Storage on a POSIX file system."""

import contextlib
import ctypes
import errno
import mmap
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Mapping

from ppckpt.errors import CheckpointError
from ppckpt.storage.base import Entry, File, Lock, Span, Storage, Writable
from ppckpt.storage.local_lock import LocalLock

_WRITE_BACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_READ = 22
_libc = ctypes.CDLL(None)
_sync_file_range = getattr(_libc, "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class LocalFile(File):
    """Keeps reading the same content after the file was replaced or removed."""

    _fd = -1

    def __init__(self, path: str) -> None:
        self.name = path
        # Without O_NONBLOCK, a named pipe in a checkpoint's place would hang the reader.
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self._fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self.size = status.st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done, size = 0, len(buffer)
        try:
            while done < size:
                count = os.preadv(self._fd, [buffer[done:] if done else buffer], offset + done)
                if not count:
                    raise self.cut_short(offset + size)
                done += count
        except OSError as error:
            if error.errno == errno.EIO:
                raise self.damaged("the disk cannot read it") from error
            raise CheckpointError(f"{self.name} cannot be read: {error}.") from error

    @contextlib.contextmanager
    def mapped(self, span: Span) -> Iterator[memoryview | None]:
        start, stop = span
        try:
            # Private, because only a writable buffer tells its address. Nothing writes to it.
            mapping = mmap.mmap(self._fd, stop - start, access=mmap.ACCESS_COPY, offset=start)
        except (OSError, ValueError):
            yield None
            return
        with mapping, memoryview(mapping) as view:
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
            # Faulting the pages in first turns a bad sector into an error, and not into SIGBUS.
            failed = sys.platform != "linux" or _libc.madvise(
                ctypes.c_void_p(address), ctypes.c_size_t(len(view)), _MADV_POPULATE_READ
            )
            yield None if failed else view

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may go first.
        if self._fd >= 0:
            close(self._fd)


class _Output:
    """Starts write-back as it goes, so that the disk works while later bytes are copied."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._written = self._handed_over = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = os.write(self._fd, rest)
            self._written += count
            rest = rest[count:]
        ready = self._written - self._written % _WRITE_BACK_BYTES - self._handed_over
        if ready and _sync_file_range is not None:
            # Only a hint: fsync reports any failure.
            _sync_file_range(self._fd, self._handed_over, ready, _SYNC_FILE_RANGE_WRITE)
            self._handed_over += ready


class _Listing(Mapping[str, Entry]):
    """Looks at a file only when asked: most callers need just the names."""

    def __init__(self, entries: dict[str, os.DirEntry[str]]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Entry:
        entry = self._entries[name]
        try:
            return _entry(entry.stat())
        except OSError:  # Removed since the listing, or a broken link.
            return Entry(False, 0, 0.0, object())

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _entry(status: os.stat_result) -> Entry:
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Entry(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime, version)


class LocalStorage(Storage):
    def open(self, path: str) -> File:
        return LocalFile(path)

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list_dir(self, path: str) -> Mapping[str, Entry]:
        try:
            with os.scandir(path) as entries:
                return _Listing({entry.name: entry for entry in entries})
        except (FileNotFoundError, NotADirectoryError):
            return {}

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Writable]:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            yield _Output(fd)
            os.fsync(fd)
        finally:
            os.close(fd)

    def replace(self, path: str, data: bytes) -> None:
        folder, name = os.path.split(path)
        draft = os.path.join(folder, f".{name}.draft")
        try:
            with self.create(draft) as output:
                output.write(data)
            self.move(draft, path)
        except OSError:
            self.remove(draft)
            raise

    def move(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def remove_tree(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path)

    def make_dirs(self, path: str) -> None:
        if os.path.isdir(path):
            return
        parent = os.path.dirname(path)
        self.make_dirs(parent)
        os.makedirs(path, exist_ok=True)
        self.sync_dir(parent)

    def sync_dir(self, path: str) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            # Some network and FUSE mounts have no such call.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(fd)

    def lock(self, path: str) -> Lock:
        return LocalLock(path)

    def canonical(self, path: str) -> str:
        return os.path.realpath(path)
