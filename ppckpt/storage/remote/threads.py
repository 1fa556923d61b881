"""Threads for requests: a pool that outlasts Python's own, and a limit on the wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ppckpt.storage.remote.retries import TransientError

T = TypeVar("T")

_limit = threading.local()


class LastingExecutor(ThreadPoolExecutor):
    """Runs jobs inline once Python has stopped its pools, as it does before a last save ends."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        _run_into(future, lambda: fn(*args, **kwargs))
        return future


@contextlib.contextmanager
def answers_within(seconds: float) -> Iterator[None]:
    """Limit how long this thread waits for each request, whatever the client's own timeout is."""
    _limit.seconds = seconds
    try:
        yield
    finally:
        _limit.seconds = None


def send_in_time(request: Callable[[], T]) -> T:
    """Make a request, and raise `TransientError` if it outlasts this thread's limit.

    It then goes on in a thread of its own, and may land late as any unanswered request may.
    """
    seconds = getattr(_limit, "seconds", None)
    if seconds is None:
        return request()
    future: Future[T] = Future()
    thread = threading.Thread(
        target=_run_into, args=(future, request), name="ppckpt-request", daemon=True
    )
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting.
        return request()
    if not wait([future], seconds).done:
        _limit.seconds = 2 * seconds  # A store that is merely slow must get through in the end.
        raise TransientError(f"there was no answer within {seconds:g} seconds")
    return future.result()


def _run_into(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
