"""Follows a job from inside: counts its steps, chooses its checkpoints and says when to stop."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any, NoReturn

from ppckpt.check.records import Plan, Saved, Update, write_event
from ppckpt.processes import is_running

_RUNNING_STATISTIC = re.compile(r"\b_(mean|variance)$|batch_norm\w*\.w_[12]$")


class Recorder:
    """One process's part in a check. Rank 0 makes all decisions, and the others only record."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rank = int(os.getenv("PADDLE_TRAINER_ID", "0"))
        self._limits = plan.limits
        self._updates: Counter[Hashable] = Counter()  # By optimizer.
        self._scheduled_steps: set[int] = set()
        self._updates_when_asked = 0
        self._forced_step = plan.forced_step
        self._epoch_length: int | None = None
        self._length_is_certain = False
        self._last_save: tuple[Saved, Hashable] | None = None  # Since the last update.
        self._checkpoints: list[Saved] = []
        self._saves: dict[str, str] = {}  # Since the last update.
        self._kind_of_first: Hashable = None
        # Other ranks may take no part in a save, so a file tells them of it.
        self._saved_marker = plan.folder / "saved"

    def note(self, kind: str, value: Any = True) -> None:
        write_event(self.plan, self.rank, kind, value)

    @property
    def updates(self) -> int:
        return self._updates.total()

    @property
    def step(self) -> int:
        """The finished steps. Where gradients accumulate, only a SaveSchedule sees them all."""
        return max(len(self._scheduled_steps), *self._updates.values(), 0)

    @property
    def wants_details(self) -> bool:
        is_early = self.step <= self._limits.at + self._limits.epoch_within
        return is_early or self.plan.resumes or self._saved_marker.exists()

    def on_epoch(self, length: int | None, *, is_certain: bool = False) -> None:
        """Take an epoch's length from ppckpt's loop, or else from the loader that began last."""
        if not (self.updates or self._length_is_certain):
            self._epoch_length, self._length_is_certain = length or None, is_certain
            self.note("epoch_length", length)

    def forces_save(self, job_step: int) -> bool:
        """Say whether a SaveSchedule should make a save due after this step."""
        if job_step > 0:
            self._scheduled_steps.add(job_step)
        # A save between two updates would lack the gradients that have accumulated.
        has_updated = self.updates > self._updates_when_asked
        self._updates_when_asked = self.updates
        is_time = has_updated and self.step >= self._target_step
        if is_time and self._forced_step is None and not self.plan.resumes:
            self._forced_step = job_step
            self.note("forced_step", job_step)
        return job_step == self._forced_step

    def on_save(self, directory: str, name: str, job_step: int | None, epoch: object) -> None:
        self.note("has_saved")
        series = re.sub(r"\d+", "", name)
        position = {"step": job_step, "epoch": epoch}
        self._saves[series] = " and ".join(f"{k} {v}" for k, v in position.items() if v is not None)
        if self.plan.resumes or self.rank or not self.updates:
            return
        length = self._epoch_length
        ends_epoch = self.step % length == 0 if length else None
        saved = Saved(self.updates, self.step, job_step, name, directory, ends_epoch)
        # Saves of one kind come from one place in the job's code, and resume alike.
        kind = series, ends_epoch if length else repr(epoch)
        self._last_save = saved, kind
        self._saved_marker.touch()

    def before_update(self) -> None:
        """Keep the job's files as a kill would leave them now, if the last save is one to try."""
        if self._last_save is None:
            return
        (saved, kind), self._last_save = self._last_save, None
        if not self._checkpoints or saved.step <= self._target_step:
            for earlier in self._checkpoints:
                shutil.rmtree(self.plan.snapshot(earlier.updates))
            self._checkpoints, self._kind_of_first = [saved], kind
        elif self._is_worth_a_second_resume(saved, kind):
            self._checkpoints.append(saved)
        else:
            return
        _copy_folder(self.plan.files, self.plan.snapshot(saved.updates))
        self.note("checkpoints", self._checkpoints)

    def after_update(self, optimizer: Hashable, update: Update) -> None:
        """Record an update. If it is the last that the plan needs, never return."""
        update.saves, self._saves = self._saves, {}
        self._updates[optimizer] += 1
        update.step = max(self.step, len(self._scheduled_steps) + 1)
        if self.rank:
            _drop_running_statistics(update)
        self.note("update", update)
        if self.rank == 0 and self._has_enough(update.step):
            self.note("world_size", int(os.getenv("PADDLE_TRAINERS_NUM", "1")))
            self.note("is_complete")
            self.halt()

    def halt(self) -> NoReturn:
        """Wait for the driver to end this process. Other ranks may need it until then."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        while is_running(self.plan.driver_pid):
            time.sleep(0.2)
        os._exit(1)

    @property
    def _target_step(self) -> int:
        """Where the first checkpoint should lie: inside the first epoch."""
        if self._epoch_length is None:
            return self._limits.at
        return max(1, min(self._limits.at, self._epoch_length - 1))

    def _is_worth_a_second_resume(self, saved: Saved, kind: Hashable) -> bool:
        first, *others = self._checkpoints
        is_near = saved.step <= first.step + self._limits.epoch_within
        both_end_epochs = first.ends_epoch and saved.ends_epoch
        return is_near and not others and not both_end_epochs and kind != self._kind_of_first

    def _has_enough(self, step: int) -> bool:
        limits, length = self._limits, self._epoch_length
        if self.plan.updates is not None:
            return self.updates >= self.plan.updates
        if not self._checkpoints:
            return step > limits.max_steps
        first, last = self._checkpoints[0].step, self._checkpoints[-1].step
        end = last + limits.steps
        if length is None and len(self._checkpoints) == 1:
            end = max(end, first + limits.epoch_within)  # Only going on shows what is near.
        elif length is not None:
            epoch_end = (first // length + 1) * length
            if epoch_end <= first + limits.epoch_within:
                end = max(end, epoch_end + limits.steps)
        return step >= end


def _drop_running_statistics(update: Update) -> None:
    """Each replica has its own BatchNorm statistics, and training reads none of them."""
    for digests in (update.weights_before, update.weights, update.extras):
        for key in list(filter(_RUNNING_STATISTIC.search, digests)):
            del digests[key]


def _copy_folder(source: os.PathLike[str], target: os.PathLike[str]) -> None:
    def copy(file: str, to: str) -> None:
        # Another rank may be staging its next save, and Windows lets nobody read a held lock.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            shutil.copy2(file, to)

    shutil.copytree(source, target, symlinks=True, copy_function=copy)
