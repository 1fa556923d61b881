"""Turns SIGTERM and SIGINT into a flag, and keeps loader workers alive through them."""

import functools
import os
import signal
import threading
from typing import Any

from ppckpt.errors import ConfigError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ORPHAN_CHECK_SECONDS = 0.5


class StopSignals:
    def __init__(self) -> None:
        self.received = False
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    @property
    def catching(self) -> bool:
        return bool(self._earlier_handlers)

    def catch(self) -> None:
        from multiprocessing.util import register_after_fork

        if self.catching or threading.current_thread() is not threading.main_thread():
            raise ConfigError("Enter a SaveSchedule once at a time, and on the main thread.")
        for number in _SIGNALS:
            self._earlier_handlers[number] = signal.signal(number, self._note)
            if hasattr(signal, "siginterrupt"):
                # Native code, such as a collective, may not retry an interrupted call.
                signal.siginterrupt(number, False)
        if hasattr(signal, "sigtimedwait"):
            _block_signals_during_forks()
        register_after_fork(self, StopSignals._shield_worker)

    def release(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def ignore_for_good(self) -> None:
        """For a process on its way out. Python drops its own handlers before it has exited."""
        for number in self._earlier_handlers:
            signal.signal(number, signal.SIG_IGN)
        self._earlier_handlers.clear()

    def _note(self, number: int, frame: object) -> None:
        self.received = True

    def _shield_worker(self) -> None:
        """Run in each child that multiprocessing forks.

        Ctrl-C, Slurm and Paddle's launcher signal the whole process group, and a worker that dies
        takes the trainer with it. Paddle replaces a worker's handlers, so block the signals.
        """
        import multiprocessing

        parent = multiprocessing.parent_process()
        if not self.catching or parent is None:
            return
        if not (multiprocessing.current_process().daemon and hasattr(signal, "sigtimedwait")):
            self.release()
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_exit_with_parent, args=(parent.pid,), daemon=True).start()


@functools.cache  # Once: fork hooks cannot be removed.
def _block_signals_during_forks() -> None:
    """Paddle 2.6 starts a thread in the child during the fork, and it must not take signals."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def restore() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    os.register_at_fork(before=block, after_in_parent=restore, after_in_child=restore)


def _exit_with_parent(parent_id: int) -> None:
    """End this worker when its parent asks for that, or is gone and no longer can."""
    while os.getppid() == parent_id:
        sent = signal.sigtimedwait(_SIGNALS, _ORPHAN_CHECK_SECONDS)
        if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent_id:
            break
    os._exit(0)
