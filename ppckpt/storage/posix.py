"""The calls that local storage makes on Linux and macOS. `windows.py` has the same names."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import struct
import sys

assert sys.platform != "win32"

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOSYS)
# `fcntl` has only the names that its build's headers had, and conda builds against old ones.
_F_OFD_SETLK = 37
_F_FULLFSYNC = 51
_FICLONE = 0x40049409
_SYNC_FILE_RANGE_WRITE = 2
_DIRECT_BYTES = 8 << 20  # Mapped at once, and counted as resident meanwhile.
_DIRECT_ALIGNMENT = 1 << 20
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


def absolute(path: str) -> str:
    return os.path.abspath(path)


def canonical(path: str) -> str:
    return os.path.realpath(path)


def native(path: str) -> str:
    return path


def name_fault(name: str) -> str | None:
    return None


def patience(error: OSError) -> float:
    """For how many seconds a call that failed so is worth repeating."""
    return 2.0 if error.errno in (errno.ESTALE, errno.EIO) else 0.0


def list_names(path: str) -> list[str]:
    return os.listdir(path)


def open_to_read(path: str) -> int:
    # Without O_NONBLOCK, a named pipe in a checkpoint's place would hang the reader.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def open_to_write(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)


def open_to_lock(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def read_at(fd: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(fd, [buffer], offset)


def start_write_back(fd: int, offset: int, size: int) -> None:
    """Ask the disk to begin writing. It is only a hint, and `sync` reports any failure."""
    if _sync_file_range is not None:
        _sync_file_range(fd, offset, size, _SYNC_FILE_RANGE_WRITE)


def copy_cheaply(source: int, target: int, size: int) -> int:
    """Copy what can go without passing through the processor. Returns how many bytes that was."""
    done = 0
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return os.lseek(target, size, os.SEEK_SET)
        flags = fcntl.fcntl(target, fcntl.F_GETFL)
        try:
            fcntl.fcntl(target, fcntl.F_SETFL, flags | os.O_DIRECT)
            direct_size = size - size % _DIRECT_ALIGNMENT
            while done < direct_size:
                count = min(direct_size - done, _DIRECT_BYTES)
                # Only the kernel touches the mapping, so a file that is cut cannot raise SIGBUS.
                with mmap.mmap(source, count, prot=mmap.PROT_READ, offset=done) as mapping:
                    done += os.write(target, mapping)
        except ValueError:  # The source was cut, which the plain copy of the rest will report.
            pass
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENODEV, errno.EFAULT):
                raise
        fcntl.fcntl(target, fcntl.F_SETFL, flags)
    return done


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        # There `fsync` leaves the data in the drive's cache. Some mounts have nothing better.
        try:
            fcntl.fcntl(fd, _F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


def sync_dir(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Some network and FUSE mounts have no such call.
            raise
    finally:
        os.close(fd)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def may_be_in_the_way(error: OSError) -> bool:
    """Whether `rename` may have failed only because its target exists."""
    return error.errno in (errno.EEXIST, errno.EPERM, errno.EACCES, *_UNSUPPORTED)


def unlink(path: str, beside: str) -> None:
    os.unlink(path)


def remove_tree(path: str) -> None:
    try:
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
            raise
        # NFS and FUSE keep a file that a reader holds under another name, until it is closed.
        shutil.rmtree(path, ignore_errors=True)
        left = [name for _, _, files in os.walk(path) for name in files]
        if not all(name.startswith((".nfs", ".fuse_hidden")) for name in left):
            raise


def lock(fd: int) -> None:
    """Lock an open file, or raise `BlockingIOError` or `PermissionError`.

    The lock belongs to the open file. One that belongs to the process would end when any other
    handle on the file is closed, as it is when a job copies its own run.
    """
    if sys.platform == "linux":
        _lock_record(fd, fcntl.F_WRLCK, fcntl.LOCK_EX)
    else:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def confirm_lock(fd: int) -> None:
    """Take the lock again, which does no harm. A server that restarts can forget it."""
    lock(fd)


def unlock(fd: int) -> None:
    if sys.platform == "linux":
        _lock_record(fd, fcntl.F_UNLCK, fcntl.LOCK_UN)
    else:
        fcntl.flock(fd, fcntl.LOCK_UN)


if sys.platform == "linux":

    def _lock_record(fd: int, kind: int, operation: int) -> None:
        """Unlike `flock`, this excludes the `lockf` that earlier versions of ppckpt take."""
        try:
            fcntl.fcntl(fd, _F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.lockf(fd, operation | fcntl.LOCK_NB)  # Linux before 3.15, and some sandboxes.
