"""What differs between Linux, macOS and Windows about processes and signals."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable

# What asks a job to stop. On Windows, SIGBREAK is Ctrl-Break.
STOP_SIGNALS: tuple[signal.Signals, ...] = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGBREAK") if hasattr(signal, name)
)
BROKEN_PIPE_STATUS = 141  # What a shell reports for SIGPIPE.


def is_broken_pipe(error: BaseException) -> bool:
    """Whether a write to the standard output failed because its reader has gone."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.filename is None:
        return error.errno in (errno.EPIPE, errno.EINVAL)
    return isinstance(error, BrokenPipeError)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # Another user's process may be hidden.
        return psutil.pid_exists(pid)


def is_linux_thread(thread_id: int) -> bool:
    """Whether Linux still lists this thread in this process. It is False on other systems."""
    return sys.platform == "linux" and os.path.exists(f"/proc/self/task/{thread_id}")


def ancestors() -> list[int]:
    """The ids of this process's parent, of that one's parent, and so on."""
    import psutil

    found = [os.getppid()]
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(found[0])
        while (parent := process.parent()) and parent.pid not in found:
            found.append(parent.pid)
            process = parent
    return found
