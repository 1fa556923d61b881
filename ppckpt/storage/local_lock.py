"""A lock on a local file that ends with the process that took it."""

import contextlib
import errno
import logging
import os
import threading

from ppckpt.processes import at_fork
from ppckpt.storage.base import Lock, LockHeldError
from ppckpt.storage.system import calls, patiently
from ppckpt.text import decode

logger = logging.getLogger("ppckpt")

_HOLDER_BYTES = 300

# Each lock's descriptor, with its file's device and inode.
_descriptors: dict[int, tuple[int, int]] = {}
_guard = threading.RLock()  # Re-entrant, because the garbage collector can release at any point.


def _drop_in_child() -> None:
    """A loader worker that kept these would hold the locks after its trainer was killed."""
    global _guard
    _guard = threading.RLock()
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.popitem()[0])


at_fork(
    before=lambda: _guard.acquire(),
    after_in_parent=lambda: _guard.release(),
    after_in_child=_drop_in_child,
)


class LocalLock(Lock):
    def __init__(self, path: str) -> None:
        self._path = path
        self._supported = True
        self._fd, self._pid = patiently(self._open_and_take), os.getpid()

    def check(self) -> None:
        with contextlib.suppress(OSError):  # The file was removed, or its handle is stale.
            if self._pid == os.getpid() and patiently(self._is_still_held):
                return
        self.release()
        self._fd, self._pid = patiently(self._open_and_take), os.getpid()

    def release(self) -> None:
        with _guard:
            if self._pid != os.getpid():
                return
            file = _descriptors.pop(self._fd)
            if file not in _descriptors.values():
                # A child that was just forked may not have closed its copy yet.
                with contextlib.suppress(OSError):
                    calls.unlock(self._fd)
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._pid = 0

    def _is_still_held(self) -> bool:
        if is_same := os.path.samestat(os.stat(calls.native(self._path)), os.fstat(self._fd)):
            self._take(self._fd, is_held=True)
        return is_same

    def _open_and_take(self) -> int:
        with _guard:
            fd = calls.open_to_lock(self._path)
            try:
                status = os.fstat(fd)
                file = (status.st_dev, status.st_ino)
                # This process holds the file already if, say, it has renamed its run.
                holding = [other for other, held in list(_descriptors.items()) if held == file]
                if holding:
                    os.dup2(holding[0], fd, inheritable=False)
                self._take(fd, is_held=bool(holding))
            except BaseException:
                os.close(fd)
                raise
            _descriptors[fd] = file
        import socket  # Only a writer needs it, and it is slow to import.

        # The name only improves an error, and a full disk must not stop a prune.
        with contextlib.suppress(OSError):
            os.lseek(fd, 0, os.SEEK_SET)
            os.write(fd, f"{os.getpid()} {socket.gethostname()}".encode().ljust(_HOLDER_BYTES))
        return fd

    def _take(self, fd: int, *, is_held: bool) -> None:
        try:
            if self._supported:
                (calls.confirm_lock if is_held else calls.lock)(fd)
        except (BlockingIOError, PermissionError):
            os.lseek(fd, 0, os.SEEK_SET)
            pid, _, host = decode(os.read(fd, _HOLDER_BYTES)).partition(" ")
            raise LockHeldError(host.strip(), int(pid) if pid.isdecimal() else None) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL):
                raise
            self._supported = False
            logger.warning(
                "%s is on a file system without locks, so a second job that writes there "
                "will not be noticed.",
                self._path,
            )
