"""The part of a training loop that saves, stops and resumes.

`ppckpt.Loop` and the hooks for other projects' trainers both pass their batches through `steps`.
Between two batches the job's state is whole, so that is where it saves by step, by time and on a
signal. Every step and every batch is seeded by its place in the run, so a position is all that a
resume needs.
"""

import contextlib
import logging
import numbers
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from ppckpt import sessions
from ppckpt.config import Settings
from ppckpt.data.loaders import Passes
from ppckpt.data.orders import length_of
from ppckpt.data.replicas import data_rank
from ppckpt.data.seeds import paddle_seed, seed_globals, seed_of
from ppckpt.load.rates import ScheduleEdit, edits_held
from ppckpt.load.rescaling import Progress, move_to_same_share, unnoticed_edit
from ppckpt.projects.project import Project
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runtime import agreement, ranks, rates
from ppckpt.runtime.state import Job
from ppckpt.training import SaveSchedule

logger = logging.getLogger("ppckpt")

STATISTICS = "statistics"  # The part that holds this rank's own batch norm statistics.
_END = object()


class BaseLoop(contextlib.ExitStack):
    """One training run. It is itself an extra, whose state is the position and the `parts`.

    Args:
        config: The config, or its `Global` keys.
        project: How the checkpoints are named and laid out.
        all_ranks: Whether every rank gets to each save. If not, rank 0 saves alone.
        by_step: Whether the batches pass through `steps`. If not, signals are left alone.

    Attributes:
        epoch: How many epochs are finished.
        batch: How many batches have been begun since then.
        step: How many batches have been begun in all.
        parts: Small objects with `state_dict` and `set_state_dict`, saved with the position.
        exact: Whether the checkpoint that was resumed had a position.
    """

    extra_name = "trainer"
    counts_epochs = True  # If the run ends at a step, an epoch's length has no bearing on the rate.
    warns_if_finished = True  # By `Global.epoch_num`. A subclass may know better.
    drop_in = True  # Whether the program stands in for another project's, and reads its files.

    def __init__(
        self, config: Mapping[str, Any], project: Project, *, all_ranks: bool, by_step: bool = True
    ) -> None:
        super().__init__()
        self.epoch = self.batch = self.step = 0
        self.parts: dict[str, Any] = {}
        self.exact = False
        self.ranks = ranks.current()
        self.settings = Settings.from_config(config)
        self.schedule = SaveSchedule.from_config(config)
        self.by_step = by_step
        self._project, self._all_ranks = project, all_ranks
        self._source: Generator[Any, None, None] | None = None
        self._passes: Passes | None = None
        self._length: int | None = None  # Of an epoch, in batches.
        self._schedule_edits: dict[int, ScheduleEdit] = {}  # From a resume to its first epoch.
        self._just_resumed = False
        self._save_is_due = False
        self._queued: dict[str, Mapping[str, Any] | None] = {}
        self._scores: tuple[int, dict[str, float]] = (-1, {})  # With the step that they are for.
        self._last_saved: set[tuple[int, str]] = set()  # The step and names of the last save.

    # What a subclass may change.

    def announce(self, line: str) -> None:
        logger.info("%s", line)

    def step_name(self) -> str:
        return f"step-{self.step}"

    def states(self) -> dict[str, Any]:
        """Return the states for a save that was queued with none."""
        return {"epoch": self.epoch, "global_step": self.step}

    def main_indicator(self) -> str | None:
        """Return the metric by which the loop itself chooses its best, for the run to record."""
        return None

    def seed_step(self) -> None:
        """Seed the global generators for the step that is about to begin."""
        seed_globals(seed_of(self._seed_of_pass, self.step))

    def gradients_are_pending(self, accumulate: int) -> bool:
        """Say whether a save that is due must wait for the optimizer's next step."""
        return self.batch % accumulate != 0 and self.batch != self._length

    def when_saved(self) -> Callable[[Checkpoint], None]:
        """Return what to call, perhaps from another thread, once the next save is durable."""
        return lambda checkpoint: None

    def first_seed(self) -> int:
        """Return the seed for a new run. A resumed one keeps its own."""
        return paddle_seed()

    def on_started(self) -> None:
        """Act after the resume, and before any rank can save."""

    def on_closed(self) -> None:
        """Act after the last save is durable, and before the signals are released."""

    # Starting and resuming.

    @property
    def catches_signals(self) -> bool:
        return self.by_step and threading.current_thread() is threading.main_thread()

    def start(
        self, model: Any, optimizer: Any, extras: Mapping[str, Any], shards: Any = None
    ) -> Checkpoint | None:
        """Resume if the keys say so, and return the checkpoint."""
        if self.catches_signals:
            self.enter_context(self.schedule)
        self.callback(self.on_closed)
        self._seed = self.ranks.gather(self.first_seed())[0]
        group = self.ranks if self._all_ranks else ranks.ALONE
        self._job = Job(model, optimizer, {**extras, self.extra_name: self}, shards, group)
        self._session = self.enter_context(
            sessions.new_session(model, self.settings, project=self._project)
        )
        self._session.check_shared(self._job)
        self.callback(self._job.forget)
        self.callback(self.stop_loading)
        self.callback(self._settle_schedule_edits)
        resumed = self.restore()
        if resumed and not self.exact:
            self.epoch, self.step = resumed.epoch or 0, resumed.step or 0
        self.on_started()
        # No rank may save, and so change what is newest, before all have resumed.
        self.ranks.gather(None)
        return resumed

    def restore(self, path: str | None = None) -> Checkpoint | None:
        """Restore the checkpoint at `path`, or else the one that the keys choose.

        Call it again after a trainer has reset something for the epoch that it resumes.
        """
        session, job = self._session, self._job
        resumed: Checkpoint | None
        all_rates = (rates.optimizer_rate(each.optimizer) for each in job.optimizers)
        schedulers = [rate.scheduler for rate in all_rates if rate.scheduler]
        as_built = rates.copy_scheduler(schedulers)
        self._own_statistics: Any = None
        with edits_held() as edits:
            if path is not None:
                resumed = session.resume_from(job, path, drop_in=self.drop_in)
            else:
                options = {"drop_in": self.drop_in, "warns_if_finished": self.warns_if_finished}
                resumed = session.start(job, self.settings, **options)
                sessions.remember_settings(job.model, self.settings, job.shards)
        if STATISTICS in self.parts and self._own_statistics is not None:
            # Extras load first, so the weights have since put rank 0's in their place.
            self.parts[STATISTICS].set_state_dict(self._own_statistics)
        if resumed and not self.exact and self.settings.lr_on_resume != "restart":
            edits += map(unnoticed_edit, schedulers, as_built)
        for edit in edits:  # The first for each scheduler has it as it was built.
            self._schedule_edits.setdefault(id(edit.scheduler), edit)
        self._just_resumed = resumed is not None
        if not self.by_step:  # No epoch's length will be known.
            self._settle_schedule_edits()
        return resumed

    def _settle_schedule_edits(self, change: tuple[Progress, Progress] | None = None) -> None:
        """Move the schedules that a change in an epoch's length explains, and warn of the rest."""
        edits, self._schedule_edits = self._schedule_edits, {}
        for edit in edits.values():
            line = move_to_same_share(edit, *change) if change else None
            if self.ranks.rank == 0 and (line or edit.warning):
                logger.warning("%s", line or edit.warning)

    # Steps.

    @property
    def seed(self) -> int:
        """The seed of this rank's data and steps."""
        return seed_of(self._seed, data_rank().rank)

    def batches(self, loader: Any, epoch: int, **options: Any) -> Iterator[Any]:
        """Return the steps of one pass over a loader, in the epoch after `epoch` finished ones."""
        skip = self.enter(epoch, length_of(loader))
        return self.steps(self.passes(loader).batches(epoch, skip, self.seed), **options)

    def passes(self, loader: Any, first: int = 0) -> Passes:
        if self._passes is None or self._passes.loader is not loader:
            self._passes = Passes(loader, first)
        return self._passes

    def enter(self, epoch: int, length: int | None) -> int:
        """Begin or go on with an epoch of `length` batches, and return how many are done."""
        if epoch != self.epoch:
            self.epoch, self.batch = epoch, 0
        saved = Progress(epoch, self.batch, self._length)
        if length and saved.length and length != saved.length:
            self.batch = self.batch * length // saved.length
            if self.ranks.rank == 0 and (saved.batch or self._just_resumed):
                _log_new_length(saved, length)
        now = Progress(epoch, self.batch, length)
        self._settle_schedule_edits((saved, now) if self.counts_epochs else None)
        self._length, self._just_resumed = length, False
        return self.batch

    def steps(
        self, source: Generator[Any, None, None], limit: int | None = None, accumulate: int = 1
    ) -> Generator[Any, None, None]:
        """Yield each batch, up to `limit` in this epoch. After each, save and stop if it is time.

        A save waits until the gradients of `accumulate` batches have been applied.
        """
        self._source, self._seed_of_pass = source, self.seed
        with contextlib.closing(source):
            while limit is None or self.batch < limit:
                batch = next(source, _END)
                if batch is _END:
                    break
                self.batch += 1
                self.step += 1
                self.seed_step()
                yield batch
                self.end_step(accumulate)
        seed_globals(seed_of(self.seed, self.step, "after"))

    def end_step(self, accumulate: int = 1) -> None:
        """Save if it is time, and stop if a signal has asked for that."""
        self._save_is_due |= self.schedule.due_after_step(self.step)
        if not self._save_is_due or self.gradients_are_pending(accumulate):
            return
        self._save_is_due = False
        name = self.step_name()
        if (self.step, name) not in self._last_saved:
            self.ask(name)
            self.commit()
        self.exit_if_preempted()

    def exit_if_preempted(self) -> None:
        try:
            self.schedule.exit_if_preempted()
        except SystemExit:
            # The launcher kills the other ranks soon after one has ended.
            self.wait()
            timeout = self.settings.mirror_timeout + self.settings.rank_timeout
            agreement.together(self.ranks, self._session.wait_for_mirror, timeout=timeout)
            raise

    def end_epoch(self, epoch: int) -> None:
        """Say that nothing is left of this many epochs, their evaluation included."""
        self.epoch, self.batch = epoch, 0

    def stop_loading(self) -> None:
        if self._source:
            self._source.close()

    # Saves.

    def score(self, metrics: Mapping[str, Any]) -> None:
        """Give the saves of this step the result of an evaluation, for `keep_best`."""
        scores = {k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)}
        self._scores = self.step, scores

    @property
    def scores(self) -> dict[str, float]:
        return self._scores[1] if self._scores[0] == self.step else {}

    def ask(self, name: str, states: Mapping[str, Any] | None = None) -> None:
        """Queue a save. `commit` writes the saves that rank 0 queued."""
        self._queued[name] = states

    def commit(self) -> None:
        """Write the queued saves. Those with the same states become one save."""
        if self._all_ranks:
            names = self.ranks.gather(list(self._queued))[0]
            self._queued = {name: self._queued.get(name) for name in names}
        elif self.ranks.rank:
            self._queued.clear()
        while self._queued:
            states = next(iter(self._queued.values()))
            names = [name for name, others in self._queued.items() if others == states]
            if self._all_ranks:
                names = self.ranks.gather(names)[0]
            # What is left goes into this checkpoint, so a resume from it still owes those saves.
            self._queued = {name: s for name, s in self._queued.items() if name not in names}
            self.write_checkpoint(names, self.states() if states is None else states)

    def write_checkpoint(self, names: list[str], states: Mapping[str, Any]) -> None:
        """Write one checkpoint under these names, in the background if the keys say so."""
        arguments: Any = {"step": self.step, "metrics": self.scores, "states": states}
        arguments["main_indicator"] = self.main_indicator()
        on_saved = self.when_saved()
        if self.settings.async_save:
            saving = self._session.save_async(self._job, names, **arguments)
            # If it fails, the next save or the end of the loop raises.
            saving.add_done_callback(lambda f: None if f.exception() else on_saved(f.result()))
        else:
            on_saved(self._session.save(self._job, names, **arguments))
        self._last_saved = {(self.step, name) for name in names}

    def wait(self) -> None:
        self._session.wait()

    # The loop as an extra.

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": [self.epoch, self.batch, self.step, self._length, self._seed],
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "asked": dict(self._queued),
            "scores": self._scores,
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.batch, self.step, self._length, self._seed = state["position"]
        self._scores = state["scores"]
        for name, part in self.parts.items():
            if name in state["parts"]:
                part.set_state_dict(state["parts"][name])
        self._own_statistics = state["parts"].get(STATISTICS)
        if not self.settings.checkpoints:  # These belong to the run that it was saved in.
            self._queued = dict(state["asked"])
        self.exact = True


def _log_new_length(saved: Progress, length: int) -> None:
    line = (
        f"An epoch had {saved.length} batches and now has {length}, so the data go on from the "
        "same share of training."
    )
    if saved.batch:
        logger.warning("%s The rest of this epoch may repeat some samples and miss others.", line)
    else:
        logger.info("%s", line)


def with_fresh_extras(fresh_state: Any, names: tuple[str, ...]) -> Any:
    """Return a value for `fresh_state` that also lets a checkpoint lack these extras."""
    if fresh_state is True:
        return True
    given = [fresh_state] if isinstance(fresh_state, str) else list(fresh_state or [])
    return [*given, f"^({'|'.join(names)})$"]
