"""Runs jobs on threads, polls, and pauses garbage collection and signal handlers."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Job = Callable[[], object]

RANK_TIMEOUT = 1800.0
# Past this many threads, memory bandwidth is the limit.
_MAX_THREADS = 8
_SIGNALS = [int(number) for number in signal.Signals if number in signal.valid_signals()]
_NEVER_DEFERRED = "only_sets_a_flag"


class _CollectorPauses:
    """Counts the pauses of all threads, since a process has only one garbage collector."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may begin a pause inside `begin`.
        self._active: set[object] = set()
        self._must_enable = False

    def begin(self, pause: object) -> None:
        with self._lock:
            self._active.add(pause)
            if gc.isenabled():
                self._must_enable = True
                gc.disable()

    def end(self, pause: object) -> None:
        with self._lock:
            self._active.discard(pause)
            if self._must_enable and not self._active:
                gc.enable()
                self._must_enable = False

    def end_all_in_child(self) -> None:
        """A forked child has none of the threads that would end their pauses or free the lock."""
        self._lock = threading.RLock()
        self._active.clear()
        self.end(None)


_collector_pauses = _CollectorPauses()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collector_pauses.end_all_in_child)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn garbage collection off until the last thread leaves such a block.

    A few objects for each tensor would set off full collections of Paddle's large heap.
    """
    pause = object()
    try:
        _collector_pauses.begin(pause)
        yield
    finally:
        _collector_pauses.end(pause)


def thread_count() -> int:
    """Return how many threads `run_jobs` uses at most."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def run_jobs(jobs: Sequence[Job]) -> None:
    """Run the jobs on several threads, or raise the first failure. None is running on return.

    This helps only with work that releases the GIL, such as copying, hashing and writing.
    """
    waiting = iter(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            for job in waiting:
                if failures:
                    return
                job()
        except BaseException as error:
            failures.append(error)

    threads = []
    try:
        for _ in range(min(thread_count(), len(jobs)) - 1):
            thread = threading.Thread(target=work, name="ppckpt-worker")
            with contextlib.suppress(RuntimeError):  # Out of threads, or Python is exiting.
                thread.start()
                threads.append(thread)
        work()
    finally:
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


def poll(check: Callable[[], T | None], timeout: float) -> T | None:
    """Call `check` until it returns something other than None. Return None after `timeout`."""
    start = time.monotonic()
    while True:
        result = check()
        waited = time.monotonic() - start
        if result is not None or waited >= timeout:
            return result
        time.sleep(min(0.0002 + waited / 20, 0.25))  # The longer the wait, the fewer the checks.


def only_sets_a_flag(handler: T) -> T:
    """Mark a signal handler that may run at any moment, so that it is never deferred."""
    setattr(handler, _NEVER_DEFERRED, True)
    return handler


@contextlib.contextmanager
def signals_deferred(*, insisting: bool = True) -> Iterator[None]:
    """Run Python's signal handlers when the block ends, so that none can raise or save inside it.

    With `insisting`, a third Ctrl-C gets through, for a disk or a rank that hangs.
    """
    handlers: dict[int, Any] = {}
    received: list[int] = []
    deferring = True

    def defer(number: int, frame: Any) -> None:
        is_third_ctrl_c = number == signal.SIGINT and received.count(number) >= 2
        if deferring and not (insisting and is_third_ctrl_c):
            received.append(number)
            return
        received[:] = [other for other in received if other != number]
        handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler) and not getattr(handler, _NEVER_DEFERRED, False):
                    handlers[number] = handler
                    signal.signal(number, defer)
        yield
    finally:
        try:
            # A restored handler may raise at once. Ctrl-C's does, so it is among the last.
            for number, handler in reversed(handlers.items()):
                if signal.getsignal(number) is defer:
                    signal.signal(number, handler)
        finally:
            deferring = False  # Where `defer` was not replaced, it now calls the real handler.
            with contextlib.ExitStack() as calls:  # Each runs, even if one before it raises.
                for number in reversed(dict.fromkeys(received)):
                    calls.callback(handlers[number], number, sys._getframe())
