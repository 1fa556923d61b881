"""Turns the signals that ask a job to stop into a flag, without making the job hard to stop."""

import _thread
import atexit
import contextlib
import functools
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ppckpt import run_events
from ppckpt.concurrency import only_sets_a_flag
from ppckpt.errors import ConfigError
from ppckpt.processes import STOP_SIGNALS, at_fork
from ppckpt.training.workers import worker_shield

logger = logging.getLogger("ppckpt")

# How long the job still gets after a second Ctrl-C: to end its step, and then to save.
_STEP_SECONDS, _SAVE_SECONDS = 3.0, 10.0
_UNWIND_SECONDS = 3.0  # For KeyboardInterrupt to get out of the loop.
_REPEAT_SECONDS = 2.0  # For how long after a stop a sender's repeats are dropped.
_INTERRUPTED_STATUS = 130  # What a shell reports for SIGINT.


class StopSignals:
    """Catches the stop signals from `catch` until `release`.

    Attributes:
        is_saving: Set by the job once it has seen `received`, and is saving in order to stop.
    """

    def __init__(self) -> None:
        self.is_saving = False
        self._received: list[int] = []
        self._earlier_handlers: dict[int, Any] = {}
        self._watcher: _Watcher | None = None
        self._interrupting = False

    @property
    def catching(self) -> bool:
        return bool(self._earlier_handlers)

    @property
    def received(self) -> bool:
        return bool(self._received)

    def catch(self) -> None:
        from multiprocessing.util import register_after_fork

        if self.catching or threading.current_thread() is not threading.main_thread():
            raise ConfigError("Enter a SaveSchedule once at a time, and on the main thread.")
        self._received, self.is_saving, self._interrupting = [], False, False
        for number in STOP_SIGNALS:
            self._earlier_handlers[number] = signal.signal(number, self._note)
            if hasattr(signal, "siginterrupt"):
                # Native code, such as a collective, may not retry an interrupted call.
                signal.siginterrupt(number, False)
        self._watcher = _Watcher(lambda: self.is_saving, self._interrupt)
        worker_shield()  # Its hooks must be in place before the first fork.
        register_after_fork(self, StopSignals._enter_child)
        run_events.report("catches_signals")

    def release(self) -> None:
        """Put the earlier handlers back, and pass them the signals that the job did not obey."""
        self._put_handlers_back()
        unanswered, self._received = dict.fromkeys(self._received), []
        if self._interrupting:  # KeyboardInterrupt is on its way already.
            unanswered.pop(signal.SIGINT, None)
        for number in unanswered:
            signal.raise_signal(number)

    def release_after_stop(self, *, expect_repeats: bool) -> None:
        """Put the earlier handlers back, for a job that has obeyed and raised `SystemExit`.

        A notebook catches that and lives on. Any other process must get to exit with its status,
        though some senders repeat their signal, as Paddle's launcher does.
        """
        _ignore_signals_at_exit()
        if expect_repeats or len(self._received) > 1:
            deadline = time.monotonic() + _REPEAT_SECONDS
            for number, earlier in self._earlier_handlers.items():
                self._earlier_handlers[number] = functools.partial(_drop_until, deadline, earlier)
        self._put_handlers_back()
        self._received = []

    def _put_handlers_back(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None
            run_events.report("released_signals")
        while self._earlier_handlers:
            _set_handler(*self._earlier_handlers.popitem())

    @only_sets_a_flag
    def _note(self, number: int, frame: object) -> None:
        self._received.append(number)
        if self._interrupting and number == signal.SIGINT:
            raise KeyboardInterrupt

    def _interrupt(self) -> None:
        """Raise KeyboardInterrupt in the main thread, and wake it if it sleeps."""
        self._interrupting = True
        if hasattr(signal, "pthread_kill"):
            signal.siginterrupt(signal.SIGINT, True)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            _thread.interrupt_main()

    def _enter_child(self) -> None:
        """Run in each child that multiprocessing forks. Loader workers are the daemons."""
        import multiprocessing

        parent, shield = multiprocessing.parent_process(), worker_shield()
        self._watcher = None  # Its thread is the parent's.
        if self.catching and parent and shield and multiprocessing.current_process().daemon:
            shield.protect(parent.pid)
        else:
            self._put_handlers_back()


class _Watcher:
    """A thread that says what a signal waits for, and ends the job at a repeated Ctrl-C.

    A handler cannot do that: Python runs none while the main thread hangs in native code. But it
    writes each signal's number to the wake-up socket at once.
    """

    def __init__(self, is_saving: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        self._is_saving, self._interrupt = is_saving, interrupt
        self._closed = threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        _keep_children_off_the_socket()
        self._earlier_socket = signal.set_wakeup_fd(
            self._writer.fileno(), warn_on_full_buffer=False
        )
        threading.Thread(target=self._watch, name="ppckpt-signals", daemon=True).start()

    def close(self) -> None:
        signal.set_wakeup_fd(self._earlier_socket)
        self._closed.set()
        with self._writer, contextlib.suppress(OSError):
            self._writer.send(b"\0")  # Children hold it open, so closing would not wake the thread.

    def _watch(self) -> None:
        stops: list[int] = []
        with self._reader:
            while stops.count(signal.SIGINT) < 2:
                message = self._reader.recv(1)
                if self._closed.is_set():
                    return
                if message[0] not in STOP_SIGNALS:
                    self._pass_on(message)
                    continue
                if not stops:
                    logger.warning(
                        "Received %s. Waiting for the current step or evaluation to end, to save "
                        "and stop. To stop without a save, press Ctrl-C twice.",
                        signal.Signals(message[0]).name,
                    )
                stops.append(message[0])
            self._end_the_job()

    def _pass_on(self, message: bytes) -> None:
        """An event loop learns of its own signals through the socket that ours has replaced."""
        if self._earlier_socket != -1:
            with contextlib.suppress(OSError):
                os.write(self._earlier_socket, message)

    def _end_the_job(self) -> None:
        if self._closed.wait(_STEP_SECONDS):
            return
        if self._is_saving() and self._closed.wait(_SAVE_SECONDS):
            return
        logger.warning("Stopping without a save, as Ctrl-C asked. The last checkpoint is whole.")
        self._interrupt()
        if not self._closed.wait(_UNWIND_SECONDS):
            os._exit(_INTERRUPTED_STATUS)


def _set_handler(number: int, handler: Any) -> None:
    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _drop_until(deadline: float, earlier: Any, number: int, frame: object) -> None:
    if time.monotonic() >= deadline:
        _set_handler(number, earlier)
        signal.raise_signal(number)


@functools.cache
def _ignore_signals_at_exit() -> None:
    """Python drops its own handlers a while before the process has exited."""
    for number in STOP_SIGNALS:
        atexit.register(signal.signal, number, signal.SIG_IGN)


@functools.cache
def _keep_children_off_the_socket() -> None:
    """A child's signals would pass for the parent's."""
    at_fork(after_in_child=functools.partial(signal.set_wakeup_fd, -1))
