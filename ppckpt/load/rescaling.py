"""Moves a learning-rate schedule to the same share of training, when an epoch's length changes.

A schedule that counts steps is usually built from the number of steps in an epoch. With twice the
batch it is half as long, and the saved position would lie far ahead in it, or past its end.
"""

from typing import Any, NamedTuple

from ppckpt.load.rates import ScheduleEdit
from ppckpt.runtime import rates


class Progress(NamedTuple):
    epoch: int  # How many are finished.
    batch: int
    length: int | None  # Of an epoch. Another program's checkpoint does not say.

    @property
    def batches(self) -> int:
        return self.epoch * (self.length or 0) + self.batch


def move_to_same_share(edit: ScheduleEdit, saved: Progress, now: Progress) -> str | None:
    """Put the schedule in force as it was built, at the saved share, and return a line for the log.

    Returns None, and changes nothing, if the length of an epoch does not explain the edit.
    """
    counts_steps = edit.saved_position > saved.epoch + 1
    if edit.only_base_rate or not counts_steps or now.length in (None, saved.length):
        return None
    if hasattr(edit.scheduler, "num_bad_epochs"):  # ReduceOnPlateau has no length.
        return None
    if saved.length is None:
        position = now.batches
        if not _was_saved_at(edit, position):
            return None
    else:
        position = round(edit.saved_position * now.batches / max(saved.batches, 1))
    verbose = edit.scheduler.verbose
    vars(edit.scheduler).update(vars(_built_at(edit, position)), verbose=verbose)
    return (
        f"An epoch now has {now.length} batches, so the learning-rate schedule goes on from the "
        f"same share of training: from its step {position} in place of {edit.saved_position}. "
        f"The rate was {edit.saved_rate:g}, and is {edit.scheduler():g}."
    )


def unnoticed_edit(scheduler: Any, as_built: Any) -> ScheduleEdit:
    """Describe a scheduler that was just restored from another program's file, with no warning.

    Such a file lacks the settings, and a new schedule may give the old rate by chance: a cosine of
    half the length does so on its way back up.
    """
    return ScheduleEdit(scheduler, as_built, scheduler(), scheduler.last_epoch, False, warning="")


def _was_saved_at(edit: ScheduleEdit, position: int) -> bool:
    """Say whether the saved rate shows that this position of the new schedule is the right one."""
    there, a_step_later = (_built_at(edit, at)() for at in (position, position + 1))
    if position == edit.saved_position:
        return False
    if not edit.warning:  # On a flat stretch, equal rates would show nothing.
        return rates.same_rate(there, edit.saved_rate) and there != a_step_later
    unmoved = _built_at(edit, edit.saved_position)()
    return abs(there - edit.saved_rate) < 0.1 * abs(unmoved - edit.saved_rate)


def _built_at(edit: ScheduleEdit, position: int) -> Any:
    scheduler = rates.copy_scheduler(edit.as_built)
    rates.move_to(scheduler, {"last_epoch": position})
    return scheduler
