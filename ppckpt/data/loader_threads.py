"""Makes a fork wait for the threads of finished loaders, so that no worker inherits their lock.

A thread that ends takes the lock of Paddle's memory statistics, after Python already counts it as
ended. A worker that is forked at that moment waits for the lock for ever, and training with it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from paddle.io.dataloader import dataloader_iter

from ppckpt.concurrency import poll
from ppckpt.processes import at_fork, is_linux_thread

# A thread needs microseconds to end, unless it waits for something that the forking thread holds.
_TIMEOUT = 2.0

# The system's ids of the threads that have loaded their last batch.
_ending: set[int] = set()


@functools.cache  # Once for the process: fork hooks cannot be removed.
def wait_at_forks() -> None:
    """From now on, record each loader's thread as it ends, and let every fork wait for those."""
    for kind in (
        dataloader_iter._DataLoaderIterSingleProcess,
        dataloader_iter._DataLoaderIterMultiProcess,
    ):
        kind._thread_loop = _recording_its_end(kind._thread_loop)
    at_fork(before=_wait)


def _recording_its_end(thread_loop: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(thread_loop)
    def run(*arguments: Any) -> None:
        try:
            thread_loop(*arguments)
        finally:
            _forget_ended()  # A job that never forks must not collect ids for ever.
            _ending.add(threading.get_native_id())

    return run


def _wait() -> None:
    def all_have_ended() -> bool | None:
        _forget_ended()
        return None if _ending else True

    if not poll(all_have_ended, _TIMEOUT):
        _ending.clear()  # Do not hold up the next fork too.


def _forget_ended() -> None:
    for thread_id in _ending.copy():
        if not is_linux_thread(thread_id):  # On other systems, Paddle forks no workers.
            _ending.discard(thread_id)
