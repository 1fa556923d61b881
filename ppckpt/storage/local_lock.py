"""A lock on a local file that ends with the process that took it."""

import contextlib
import errno
import fcntl
import logging
import os
import socket

from ppckpt.storage.base import Lock, LockHeldError

logger = logging.getLogger("ppckpt")


class LocalLock(Lock):
    """A POSIX record lock. Unlike `flock`, it does not pass to forked loader workers."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._supported = True
        self._fd = self._open_and_take()

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                # Closing any other handle on the file, as a copy of the run does, drops the lock.
                return self._take(self._fd)
        stale, self._fd = self._fd, self._open_and_take()
        os.close(stale)

    def release(self) -> None:
        os.close(self._fd)

    def _open_and_take(self) -> int:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take(fd)
        except BaseException:
            os.close(fd)
            raise
        # The name only improves an error, and a full disk must not stop a prune.
        with contextlib.suppress(OSError):
            os.pwrite(fd, f"{os.getpid()} {socket.gethostname()}".ljust(300).encode(), 0)
        return fd

    def _take(self, fd: int) -> None:
        try:
            if self._supported:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                pid, _, host = os.pread(fd, 300, 0).decode(errors="replace").partition(" ")
                raise LockHeldError(host.strip(), int(pid) if pid.isdecimal() else None) from None
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            self._supported = False
            logger.warning(
                "%s is on a file system without locks, so a second job that writes there "
                "will not be noticed.",
                self._path,
            )
