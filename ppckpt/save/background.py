"""Saves in the background: one write in flight, which the process does not leave behind."""

import atexit
import concurrent.futures
import logging
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from ppckpt.concurrency import signals_deferred
from ppckpt.errors import SaveError
from ppckpt.runs.checkpoint import Checkpoint

logger = logging.getLogger("ppckpt")

_WAKE_SECONDS = 0.5  # On Windows, a wait without a limit does not see Ctrl-C.


class _Save:
    def __init__(self, write: Callable[[], Checkpoint]) -> None:
        self.future: Future[Checkpoint] = Future()
        self.pid = os.getpid()
        self.thread = threading.Thread(target=self.run, name="ppckpt-save", daemon=False)
        # `Thread.join` is no proof: once interrupted, it reports a running thread as ended.
        self.ended = threading.Event()
        self._write = [write]

    def run(self) -> None:
        """Whoever calls this first does the write."""
        try:
            write = self._write.pop()
        except IndexError:
            return
        self.thread = threading.current_thread()
        try:
            checkpoint = write()
        except BaseException as error:
            # Logged at once, since the program may end without asking again.
            logger.error("A background save failed: %s", error)
            self.future.set_exception(error)
        else:
            _unreported.discard(self)
            self.future.set_result(checkpoint)
        finally:
            self.ended.set()

    def wait(self) -> None:
        if self.thread.ident is None:  # An interrupt came before the thread could start.
            self.run()
        # The future's callbacks run on the writing thread, and may call back in here.
        while self.thread is not threading.current_thread() and not self.ended.wait(_WAKE_SECONDS):
            pass
        concurrent.futures.wait([self.future])


# Those in flight, and those that failed without the program having heard of it.
_unreported: set[_Save] = set()
_watched: set[int] = set()


class Background:
    def __init__(self) -> None:
        self._pending: list[_Save] = []  # At most one, in a list so that one waiter can take it.

    def start(self, write: Callable[[], Checkpoint]) -> Future[Checkpoint]:
        save = _Save(write)
        save.future.set_running_or_notify_cancel()
        _watch_exit()
        self._pending = [save]
        _unreported.add(save)
        try:
            if threading.main_thread().is_alive():
                save.thread.start()
            else:  # Python is exiting, and no longer waits for threads.
                save.run()
        except RuntimeError:  # Out of threads.
            save.run()
        return save.future

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, once."""
        while save := self._in_flight():
            save.wait()
            try:
                self._pending.remove(save)
            except ValueError:  # Another thread, or a signal handler, has waited for it too.
                continue
            _unreported.discard(save)
            save.future.result()

    @property
    def is_idle(self) -> bool:
        return self._in_flight() is None

    def _in_flight(self) -> _Save | None:
        """A forked child inherits the list, but not the thread that writes."""
        return next((save for save in self._pending[:] if save.pid == os.getpid()), None)


class Follower(Protocol):
    """Work that goes on after saves, as a mirror's does."""

    def wait(self) -> None: ...


_followers: dict[int, weakref.WeakSet[Follower]] = defaultdict(weakref.WeakSet)  # By process.
_failed_processes: set[int] = set()


def wait_at_exit(follower: Follower) -> None:
    """Wait for it before the process ends. If it raises `SaveError`, the exit status is 1."""
    _watch_exit()
    _followers[os.getpid()].add(follower)


def _any_failed() -> bool:
    """Wait for all of this process's background work, and tell whether any has failed."""
    own = [save for save in list(_unreported) if save.pid == os.getpid()]
    with signals_deferred():
        for save in own:
            save.wait()
        for follower in list(_followers[os.getpid()]):
            try:
                follower.wait()
            except SaveError as error:
                logger.error("%s", error)
                _failed_processes.add(os.getpid())
        return os.getpid() in _failed_processes or any(save.future.exception() for save in own)


class _FailingExit:
    """No exit handler can set the status, and `os._exit` in one would skip all the others."""

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)


@atexit.register
def _at_exit() -> None:
    try:
        _any_failed()
    finally:
        is_unreported = any(save.pid == os.getpid() for save in list(_unreported))
        if is_unreported or os.getpid() in _failed_processes:
            vars(sys)["_ppckpt_exit"] = _FailingExit()  # `sys` is the last module to go.


def _watch_exit() -> None:
    if os.getpid() in _watched:
        return
    _watched.add(os.getpid())
    atexit.register(_any_failed)  # Registered after `weakref`'s, so it runs before locks are freed.
    # A process that `multiprocessing` forked ends without calling exit handlers.
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _any_failed() and os._exit(1), exitpriority=-100)
