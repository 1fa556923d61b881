"""Storage on a disk or a mount, where any call may fail once and then work."""

import contextlib
import errno
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ppckpt.errors import CheckpointError, ReplacedError, SaveError
from ppckpt.storage.base import Entry, File, Lock, Storage, Writable
from ppckpt.storage.local_lock import LocalLock
from ppckpt.storage.system import calls, patiently

T = TypeVar("T")

_WRITE_BACK_BYTES = 8 << 20
_MAX_CALL_BYTES = 1 << 30  # macOS and Windows refuse a read of 2 GiB or more.
_REWRITE_PAUSE = 0.5  # So long that a large file is written four times at most.


class LocalFile(File):
    """Keeps reading the same content after the file was replaced or removed."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.name = path
        self._paths = [path]
        self.fd = patiently(calls.open_to_read, path)
        self._opened = patiently(os.fstat, self.fd)
        if stat.S_ISDIR(self._opened.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self.size = self._opened.st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done, size = 0, len(buffer)
        while done < size:
            is_whole = done == 0 and size <= _MAX_CALL_BYTES  # Most reads need no slice.
            part = buffer if is_whole else buffer[done : done + _MAX_CALL_BYTES]
            try:
                count = calls.read_at(self.fd, part, offset + done)
            except OSError:
                count = self._retry(calls.read_at, part, offset + done)
            if not count:
                raise self.cut_short(offset + size)
            done += count

    def stat(self) -> Entry | None:
        try:
            return _entry(os.fstat(self.fd))
        except FileNotFoundError:  # Some FUSE mounts forget a file that was removed while open.
            return _entry(self._opened)
        except OSError:
            return _entry(self._retry(os.fstat))

    def may_move_to(self, path: str) -> None:
        self._paths.append(path)

    def _retry(self, call: Callable[..., T], *arguments: object) -> T:
        """Repeat a call that has failed, and turn a lasting failure into our own error."""

        def attempt() -> T:
            try:
                return call(self.fd, *arguments)
            except OSError as error:
                error.filename = self.name
                if error.errno not in (errno.ESTALE, errno.ENOENT):
                    raise
            self._reopen()
            return call(self.fd, *arguments)

        try:
            return patiently(attempt)
        except OSError as error:
            if error.errno == errno.EIO:
                raise self.damaged("the disk cannot read it") from error
            raise CheckpointError(f"{self.name} cannot be read: {error.strerror}.") from error

    def _reopen(self) -> None:
        """Replace a stale handle, if one of the file's names still means the same file."""
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                fd = calls.open_to_read(path)
                try:
                    if _identity(os.fstat(fd)) == _identity(self._opened):
                        os.dup2(fd, self.fd, inheritable=False)  # Other threads use this number.
                        return
                finally:
                    os.close(fd)
        raise ReplacedError.of(self.name)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may go first.
        try:
            if self.fd >= 0:
                close(self.fd)
        except OSError:  # Nothing was written, so nothing is lost.
            pass


class _Output:
    """Starts write-back as it goes, so that the disk works while later bytes are copied."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._written = self._handed_over = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = os.write(self.fd, rest)
            self._written += count
            rest = rest[count:]
        ready = self._written - self._written % _WRITE_BACK_BYTES - self._handed_over
        if ready:
            calls.start_write_back(self.fd, self._handed_over, ready)
            self._handed_over += ready


class _Listing(Mapping[str, Entry]):
    """Looks at a file only when asked: most callers need just the names."""

    def __init__(self, folder: str) -> None:
        self._folder = folder.removesuffix("/")
        self._entries: dict[str, Entry | None] = dict.fromkeys(patiently(calls.list_names, folder))

    def __getitem__(self, name: str) -> Entry:
        if (entry := self._entries[name]) is None:
            try:
                entry = _entry(patiently(os.stat, calls.native(f"{self._folder}/{name}")))
            except OSError as error:
                if error.errno in (errno.EIO, errno.ESTALE):
                    raise
                entry = Entry(False, 0, 0.0, object())  # Removed since, or a broken link.
            self._entries[name] = entry
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entry(status: os.stat_result) -> Entry:
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Entry(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime, version)


class LocalStorage(Storage):
    def open(self, path: str) -> File:
        return LocalFile(path)

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(patiently(os.stat, calls.native(path)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list_dir(self, path: str) -> Mapping[str, Entry]:
        try:
            return _Listing(path)
        except (FileNotFoundError, NotADirectoryError):
            self._refuse_broken_link(path)
            return {}

    def _refuse_broken_link(self, path: str) -> None:
        """A folder behind a link to a disk that is not mounted must not pass for an empty one."""
        while self.stat(path) is None and self.parent(path) != path:
            if os.path.lexists(calls.native(path)) and self.stat(path) is None:
                raise OSError(
                    f"{path} is a link to {os.path.realpath(path)}, which is not there. Mount "
                    "that disk, or create that folder"
                )
            path = self.parent(path)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[_Output]:
        fd = patiently(calls.open_to_write, path)
        try:
            try:
                yield _Output(fd)
                calls.sync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = path
            raise

    def write(self, path: str, fill: Callable[[Writable], T]) -> T:
        # A failed write or sync may have dropped earlier bytes, and a second one would not say so.
        return patiently(super().write, path, fill, pause=_REWRITE_PAUSE)

    def copy(self, source: str, target: str) -> None:
        file = LocalFile(source)

        def attempt() -> None:
            with self.create(target) as output:
                file.copy_to(output, calls.copy_cheaply(file.fd, output.fd, file.size))

        patiently(attempt, pause=_REWRITE_PAUSE)

    def replace(self, path: str, data: bytes) -> None:
        draft = _hidden_beside(path, "draft")
        try:
            self.write(draft, lambda output: output.write(data))
            self.move(draft, path)
        except OSError:
            self.remove(draft)
            raise

    def move(self, source: str, target: str) -> None:
        try:
            # No journal covers a move within a folder, so that one tries longer to be one step.
            is_within_folder = self.parent(source) == self.parent(target)
            self._rename(source, target, wait_for_target=is_within_folder)
            return
        except OSError as error:
            if not calls.may_be_in_the_way(error):
                raise
        entry = self.stat(target)
        if entry is None or entry.is_dir:
            return self._rename(source, target)
        # A bucket mount replaces no file, and Windows none that is open. The old file steps
        # aside, into the folder that is cleared after a crash, until the new one is in place.
        aside = _hidden_beside(source, "old")
        self.remove(aside)
        self._rename(target, aside)
        try:
            self._rename(source, target)
        except BaseException:
            if self.stat(target) is None:
                self._rename(aside, target)
            raise
        with contextlib.suppress(FileNotFoundError):
            patiently(calls.unlink, aside, target)

    def _rename(self, source: str, target: str, *, wait_for_target: bool = True) -> None:
        moving = self.stat(source)

        def has_arrived() -> bool:
            found = None if self.stat(source) else self.stat(target)
            if moving is None or found is None:
                return False
            return moving._replace(version=None) == found._replace(version=None)

        def attempt() -> OSError | None:
            try:
                calls.rename(source, target)
            except OSError as error:
                if has_arrived():  # The server did it, and its answer was lost.
                    return None
                if wait_for_target or not calls.may_be_in_the_way(error):
                    raise
                return error
            return None

        if error := patiently(attempt):
            raise error

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            patiently(calls.unlink, path, path)

    def remove_tree(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            patiently(calls.remove_tree, path)

    def make_dirs(self, path: str) -> None:
        entry, parent = self.stat(path), self.parent(path)
        if entry is not None and entry.is_dir:
            return
        if parent == path:
            raise FileNotFoundError(errno.ENOENT, "There is no such drive or share", path)
        self.make_dirs(parent)
        try:
            patiently(os.mkdir, calls.native(path))
        except FileExistsError:
            self._refuse_broken_link(path)
            if (entry := self.stat(path)) is None or not entry.is_dir:
                raise
        self.sync_dir(parent)

    def sync_dir(self, path: str) -> None:
        patiently(calls.sync_dir, path)

    def lock(self, path: str) -> Lock:
        self.check_can_commit(self.parent(path))
        return LocalLock(path)

    @functools.lru_cache(maxsize=64)  # noqa: B019  There is one local storage, and it never goes.
    def check_can_commit(self, path: str) -> None:
        path = self._nearest_existing(path)
        probe = f"{path.removesuffix('/')}/.probe-{os.urandom(8).hex()}"
        try:
            os.close(calls.open_to_write(probe))
        except OSError:
            return  # A full or read-only disk is for the write itself to report.
        try:
            self._rename(probe, f"{probe}-moved")
            probe += "-moved"
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
                raise SaveError(
                    f"{path} is on a file system that cannot rename a file ({error.strerror}), so "
                    "a save there could not be atomic. If it is a mounted bucket, give the "
                    "bucket's URL, such as s3://bucket/run, in place of the path. Otherwise save "
                    "to another disk."
                ) from error
        finally:
            with contextlib.suppress(OSError):
                self.remove(probe)

    def free_bytes(self, path: str) -> int | None:
        usage = shutil.disk_usage(calls.native(self._nearest_existing(path)))
        return usage.free if usage.total else None  # Many FUSE mounts give no sizes.

    def _nearest_existing(self, path: str) -> str:
        while self.stat(path) is None and self.parent(path) != path:
            path = self.parent(path)
        return path

    def parent(self, path: str) -> str:
        return os.path.dirname(path)

    def canonical(self, path: str) -> str:
        return calls.canonical(path)


def _hidden_beside(path: str, suffix: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.{suffix}"
