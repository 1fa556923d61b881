"""In a child process: tries to take a lock that the doctor holds."""

from ppckpt.doctor.children import child_arguments, send
from ppckpt.storage import LockHeldError, locate

REFUSED, TAKEN, UNSEEN = "refused", "taken", "unseen"


def _try_lock(path: str) -> str:
    location = locate(path)
    if not location.is_file():
        return UNSEEN
    try:
        location.storage.lock(location.path).release()
    except LockHeldError:
        return REFUSED
    return TAKEN


if __name__ == "__main__":
    send(_try_lock(*child_arguments()))
