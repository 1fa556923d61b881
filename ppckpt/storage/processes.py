"""What locks need to know of this machine's processes."""

import contextlib
import os
from collections.abc import Iterator


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    with open(f"/proc/{pid}/stat", "rb") as status:
        # The command's name comes first, and may hold spaces and brackets.
        state, parent = status.read().rpartition(b")")[2].split()[:2]
    return state, int(parent)


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _state_and_parent(pid)[0] != b"Z"
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 1:
        yield pid
        try:
            pid = _state_and_parent(pid)[1]
        except OSError:
            return
