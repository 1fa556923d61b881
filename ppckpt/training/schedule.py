"""When to save: by step, by epoch, by the clock, and when the job is told to stop."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from ppckpt import run_events
from ppckpt.config import Settings
from ppckpt.data.arguments import whole_number
from ppckpt.errors import ConfigError
from ppckpt.training.signals import StopSignals

logger = logging.getLogger("ppckpt")

_PREEMPTED_EXIT_STATUS = 75  # EX_TEMPFAIL in sysexits.h: "try again later".

_TIME_IS_UP = 1
_SIGNALLED = 2


class SaveSchedule:
    """Says when a save is due. What to keep is `Keep`'s business.

    Inside `with schedule:`, SIGTERM, Ctrl-C and Ctrl-Break no longer end the process. They make a
    save due after the current step, and `exit_if_preempted` then exits with status 75. A signal
    that is still unanswered at the end of the block goes to the earlier handler.
    """

    # Until a program makes one, `save_model` warns that nothing follows the config's schedule.
    _is_used = False

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
    ) -> None:
        for name, count in (("every_steps", every_steps), ("every_epochs", every_epochs)):
            if count is not None:
                whole_number(name, count, least=1)
        if every_seconds is not None and not (
            isinstance(every_seconds, int | float) and every_seconds > 0
        ):
            raise ConfigError(f"every_seconds is {every_seconds!r}, but it must be above 0.")
        SaveSchedule._is_used = True
        self._every_steps = every_steps
        self._every_epochs = every_epochs
        self._every_seconds = every_seconds
        self._last_due = time.monotonic()
        self._signals = StopSignals()
        self._preempted_at: int | None = None
        self._has_stopped = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "SaveSchedule":
        """Follow `save_batch_step`, `save_epoch_step` and `save_seconds`."""
        settings = Settings.from_config(config)
        return cls(
            every_steps=settings.save_batch_step,
            every_epochs=settings.save_epoch_step,
            every_seconds=settings.save_seconds,
        )

    def __enter__(self) -> "SaveSchedule":
        self._signals.catch()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_stopped:
            from ppckpt.runtime import ranks

            self._signals.release_after_stop(expect_repeats=ranks.current().world_size > 1)
        else:
            self._signals.release()
        self._preempted_at, self._has_stopped = None, False

    def due_after_step(self, step: int) -> bool:
        """Say whether to save now that `step` steps are done. Every rank must ask at each step."""
        events = self._events_on_any_rank()
        if events & _SIGNALLED:
            self._preempted_at, self._signals.is_saving = step, True
        due = bool(events) or _is_multiple(step, self._every_steps)
        if due:
            self._last_due = time.monotonic()
        return due

    def due_after_epoch(self, epoch: int) -> bool:
        """Say whether to save now that `epoch` epochs are done."""
        return _is_multiple(epoch, self._every_epochs)

    def stop_is_due(self, step: int) -> bool:
        """Say whether a signal has come, as one may during an evaluation. Every rank must ask."""
        if self._events_on_any_rank() & _SIGNALLED:
            self._preempted_at, self._signals.is_saving = step, True
        return self._preempted_at is not None

    def exit_if_preempted(self) -> None:
        """Raise `SystemExit(75)` if a signal made the last save due. Call it after that save."""
        if self._preempted_at is not None:
            self._has_stopped = True
            logger.warning("Stopping after step %d, as a signal asked.", self._preempted_at)
            run_events.report("stopped")
            raise SystemExit(_PREEMPTED_EXIT_STATUS)

    def _events_on_any_rank(self) -> int:
        """Return the events of all ranks. Their clocks and signals differ, but not their saves."""
        if self._every_seconds is None and not self._signals.catching:
            return 0
        from ppckpt.runtime import ranks

        events = _SIGNALLED if self._signals.received else 0
        if self._every_seconds and time.monotonic() - self._last_due >= self._every_seconds:
            events |= _TIME_IS_UP
        return ranks.current().union(events)


def _is_multiple(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
