"""Keeps loader workers alive through signals to the process group, and ends them with the trainer.

Ctrl-C, Slurm and Paddle's launcher signal the whole group, and a worker that dies takes the
trainer with it. Paddle replaces a worker's handlers, so the signals are blocked there instead.
"""

import atexit
import functools
import mmap
import os
import signal
import threading

from ppckpt.processes import STOP_SIGNALS

_CHECK_SECONDS = 0.2


class WorkerShield:
    """Blocks the stop signals in the loader workers that this process forks."""

    def __init__(self) -> None:
        self._forking = threading.local()
        self._trainer_id = os.getpid()
        # At exit, multiprocessing sends each worker one SIGTERM and waits for ever. That signal is
        # lost if another is pending, so say it in shared memory too. Later hooks run earlier.
        self._trainer_is_exiting = mmap.mmap(-1, 1)
        atexit.register(self._announce_exit)
        # Paddle 2.6 starts a thread in the child during the fork, and it must not take signals.
        os.register_at_fork(
            before=self._block, after_in_parent=self._restore, after_in_child=self._restore
        )

    def protect(self, parent_id: int | None) -> None:
        """Make this worker, which was just forked, obey only its parent's signals."""
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=self._exit_with_parent, args=(parent_id,), daemon=True).start()

    def _exit_with_parent(self, parent_id: int | None) -> None:
        while os.getppid() == parent_id and not self._trainer_is_exiting[0]:
            sent = signal.sigtimedwait(STOP_SIGNALS, _CHECK_SECONDS)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent_id:
                break
        os._exit(0)

    def _announce_exit(self) -> None:
        if os.getpid() == self._trainer_id:
            self._trainer_is_exiting[0] = 1

    def _block(self) -> None:
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def _restore(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)


@functools.cache  # One for the process: fork hooks cannot be removed.
def worker_shield() -> WorkerShield | None:
    """Return the shield, or None on macOS and Windows, where Paddle has no loader workers."""
    return WorkerShield() if hasattr(signal, "sigtimedwait") else None
