"""What `Loop` saves and when: the `BaseLoop` of a program that writes its own training step."""

import contextlib
import dataclasses
import logging
import math
import numbers
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

from ppckpt.config import Settings, flags
from ppckpt.config.settings import global_section
from ppckpt.data.loaders import Batches
from ppckpt.data.orders import length_of
from ppckpt.data.positions import DataPosition
from ppckpt.data.replicas import data_rank
from ppckpt.data.sampler import ResumableBatchSampler
from ppckpt.data.seeds import seed_globals, seed_of, seed_step_on_rank
from ppckpt.data.streams import Stream
from ppckpt.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from ppckpt.load.start import how_to_start_a_new_run
from ppckpt.loop_base import STATISTICS, BaseLoop, with_fresh_extras
from ppckpt.projects.project import Project
from ppckpt.runs import order
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.runs.run import list_run
from ppckpt.runtime import rates
from ppckpt.runtime.gradients import Gradients
from ppckpt.runtime.model import is_layer
from ppckpt.runtime.trainers import Freezing, RankStatistics
from ppckpt.runtime.wrappers import is_optimizer
from ppckpt.storage import Location, PathLike, locate
from ppckpt.tensors.trees import leaves
from ppckpt.training import VisualDLLog

logger = logging.getLogger("ppckpt")

_LATEST, _BEST = "latest", "best_accuracy"


class OwnLoop(BaseLoop):
    """It writes `latest`, `best_accuracy`, `iter_epoch_N` and `step-N`, as PaddleOCR names them."""

    extra_name = "loop"
    is_optional = True  # As an extra: a hand-written loop's checkpoint lacks it.
    drop_in = warns_if_finished = False

    def __init__(
        self,
        config: Mapping[str, Any],
        model: Any,
        optimizer: Any,
        extras: Mapping[str, Any] | None,
        shards: Any,
    ) -> None:
        super().__init__(_with_defaults(config), Project(), all_ranks=True)
        self.settings = dataclasses.replace(self.settings, config=config)
        if self.settings.save_model_dir is None:
            raise ConfigError("Global.save_model_dir is not set. Name a directory for the run.")
        if not isinstance(extras, Mapping | None) or self.extra_name in (extras or ()):
            raise ConfigError(
                "extras must map names to objects, as in extras={'ema': ema}. The name 'loop' is "
                "the Loop's own."
            )
        self._directory = locate(self.settings.save_model_dir)
        self._curves_directory = None
        if self.settings.use_visualdl:
            given = global_section(config).get("visualdl_dir")
            self._curves_directory = given or f"{self.settings.save_model_dir}/vdl"
        self._objects = model, optimizer, extras or {}, shards
        self._data = DataPosition()
        self._gradients = Gradients([optimizer, *filter(is_optimizer, (extras or {}).values())])
        models = model.values() if isinstance(model, Mapping) else [model]
        self._layers = list(filter(is_layer, [*models, *(extras or {}).values()]))
        self.parts |= {"data": self._data, "gradients": self._gradients}
        # Rank 0's statistics are in the weights.
        if self.ranks.rank and data_rank().world_size == self.ranks.world_size:
            self.parts[STATISTICS] = RankStatistics(*self._layers)
        self.best = Best(self.settings)
        self.curves = VisualDLLog(None)
        self._to_skip = self._data_rank = 0
        self._score_is_unsaved = False
        self._last_checkpoint: str | None = None
        self.rollback_has_failed = False  # The loader is then stopped, in mid-epoch.
        self._last_saved_step = 0
        self._resumed_path: str | None = None  # Until a loop has begun.
        self._before_epoch: list[Any] | None = None  # `_settings_of_epoch` as the epoch began.
        self._epoch_sets_something = False

    def begin(self) -> None:
        # It is restored first, since only a parameter that trains takes a gradient.
        self.parts = {"freezing": Freezing(*self._layers), **self.parts}
        resumed = self.start(*self._objects)
        self._session.audit.gradients_are_spent = True  # Those that are not, this loop saves.
        self.enter_context(self._gradients.watched())
        if resumed:
            self._resumed_path = self._last_checkpoint = resumed.path
        if resumed and not self.exact and self.ranks.rank == 0:
            has_position = any(map(_is_data_position, self._job.extras.values()))
            logger.log(
                logging.INFO if has_position else logging.WARNING,
                "%s was not saved by a Loop. Training goes on after epoch %d, counting from step "
                "%d. Only a sampler or a stream among the extras keeps its place in mid-epoch.",
                resumed.path,
                self.epoch,
                self.step,
            )
        self._last_saved_step = self.step
        self.curves = VisualDLLog(self._curves_directory, step=self.step)

    def on_started(self) -> None:
        if self.ranks.rank == 0 and self.step + self.epoch:
            self.best.read_from(self._directory)
        self.best.scores = self.ranks.gather(self.best.scores)[0]

    def warn(self, message: str) -> None:
        """Give a warning once, on rank 0."""
        if self.ranks.rank == 0:
            self._session.audit.warn(message)

    def warn_if_finished(self, is_finished: bool, position: str) -> None:
        path, self._resumed_path = self._resumed_path, None
        if path and is_finished and self.ranks.rank == 0:
            logger.warning(
                "This run has already finished, and nothing will be trained: %s is at %s. To train "
                "on, raise that number. For a new run, %s.",
                path,
                position,
                how_to_start_a_new_run(self.settings),
            )

    # Epochs and steps.

    def begin_epoch(self) -> None:
        self._before_epoch = self._settings_of_epoch()
        seed_globals(seed_of(self.seed, self.epoch, "before"))

    def pass_over(self, loader: Any, in_epochs: bool) -> Generator[Any, None, None]:
        """Return the steps that are left of this epoch."""
        self.stop_loading()
        self.counts_epochs, self._data_rank = in_epochs, data_rank().rank
        before, self._before_epoch = self._before_epoch, None
        if before is not None:
            self._epoch_sets_something = before != self._settings_of_epoch()
            if self.batch and self._epoch_sets_something and self.step == self._last_saved_step:
                self.return_to_last_checkpoint()  # The checkpoint has the effect of that already.
        reader = self._data.reader_for(loader, self.epoch)
        self.batch = reader.batches_done(self.epoch, self.enter(self.epoch, length_of(loader)))
        return self.steps(self._without_skipped(reader.batches(self.epoch, self.batch, self.seed)))

    def _settings_of_epoch(self) -> list[Any]:
        """Describe what the code at the head of an epoch often changes: rates and running sums."""
        state = self._job.state()
        described: list[Any] = [rate.describe() for rate in state.rates()]
        for name, extra in state.extras.items():
            if name != self.extra_name and not _is_data_position(extra):
                values = (leaf for _, leaf in leaves(extra.state_dict()))
                described.append([value for value in values if isinstance(value, numbers.Real)])
        return [repr(each) for each in described]

    def _without_skipped(self, batches: Batches) -> Batches:
        with contextlib.closing(batches):
            for batch in batches:
                if self._to_skip:
                    self._to_skip -= 1
                    self.batch += 1
                else:
                    yield batch

    def first_seed(self) -> int:
        return super().first_seed() if self.settings.seed is None else self.settings.seed

    def seed_step(self) -> None:
        seed_step_on_rank(self._seed, self.step - 1, self._data_rank)
        self._gradients.begin_batch()
        if self._curves_directory and self._job.optimizers:
            rate = rates.optimizer_rate(self._job.optimizers[0].optimizer)
            value = rate.scheduler() if rate.value is None else rate.value
            self.curves.add(self.step, {"train/lr": value})

    def gradients_are_pending(self, accumulate: int) -> bool:
        return bool(self.ranks.union(self._gradients.are_pending))

    def batch_is_untrained(self) -> bool:
        return bool(self.ranks.union(self._gradients.batch_is_untrained))

    def end_step(self, accumulate: int = 1) -> None:
        if self._score_is_unsaved and self.scores:
            self._queue_latest(self.epoch + 1)
            super().end_step()
            self.commit()
        else:
            super().end_step()

    def finish_epoch(self, *, after_break: bool, may_stop: bool) -> None:
        """Save the epoch's end. With `may_stop`, obey a signal that came during its evaluation."""
        self.stop_loading()
        self.end_epoch(self.epoch + 1)
        self._queue_latest(self.epoch)
        if self.schedule.due_after_epoch(self.epoch):
            self.ask(f"iter_epoch_{self.epoch}")
        self._queue_step_if_due(after_break)
        self.commit()
        if may_stop:
            self.stop_if_signalled()

    def stop_if_signalled(self) -> None:
        """Exit with status 75 if a signal has come. Call it when nothing is left to save."""
        if self.schedule.stop_is_due(self.step):
            self.exit_if_preempted()

    def save_latest(self, *, has_trained: bool, after_break: bool = False) -> None:
        """Save `latest` in mid-epoch, if there are steps or scores that it lacks."""
        lacks_steps = has_trained and (self.step, _LATEST) not in self._last_saved
        if self.ranks.gather(lacks_steps or self._score_is_unsaved)[0]:
            self._queue_latest(self.epoch + bool(self.batch))
            self._queue_step_if_due(after_break)
            self.commit()

    # Saves.

    def score(self, metrics: Mapping[str, Any]) -> None:
        try:
            scores = {str(name): float(np.array(value).item()) for name, value in metrics.items()}
        except (TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"score() takes names with single numbers, as in {{'acc': 0.9}}, not {metrics!r}."
            ) from None
        super().score(self.scores | scores)
        self._score_is_unsaved = True
        self.curves.add(self.step, {f"eval/{name}": value for name, value in scores.items()})

    def _queue_latest(self, epoch: int) -> None:
        # The ranks must agree to the last bit on whether this is the best.
        super().score(self.ranks.gather(self.scores)[0])
        self._score_is_unsaved = False
        self.ask(_LATEST)
        if self.best.is_beaten_by(self.scores):
            self.best.scores = {**self.scores, "best_epoch": epoch}
            self.ask(_BEST)

    def _queue_step_if_due(self, after_break: bool) -> None:
        """Add the save by step that a `break` has passed by, or that waited for gradients."""
        if after_break:
            self._save_is_due |= self.schedule.due_after_step(self.step)
        if self._save_is_due:
            self._save_is_due = False
            self.ask(self.step_name())

    def main_indicator(self) -> str | None:
        return self.best.metric

    def states(self) -> dict[str, Any]:
        return {**super().states(), "best_model_dict": self.best.scores}

    def write_checkpoint(self, names: list[str], states: Mapping[str, Any]) -> None:
        super().write_checkpoint(names, states)
        self._last_checkpoint, self._last_saved_step = str(self._directory / names[0]), self.step

    def when_saved(self) -> Callable[[Checkpoint], None]:
        def plot(saved: Checkpoint) -> None:
            cost = {"save/seconds": saved.save_seconds or 0, "save/megabytes": saved.size / 1e6}
            self.curves.add(saved.step or 0, cost)

        return plot if self._curves_directory else super().when_saved()

    # Rolling back.

    def roll_back(self, checkpoint: PathLike | None, skip: int) -> Checkpoint:
        if checkpoint is None and self._last_checkpoint is None:
            raise CheckpointNotFoundError(
                f"There is no checkpoint to roll back to: this job has saved none in "
                f"{self._directory}. Set Global.save_batch_step to save earlier."
            )
        path = self._last_checkpoint if checkpoint is None else str(checkpoint)
        assert path is not None
        if not {"/", "\\"} & set(path):
            path = str(self._directory / path)
        failed_step = self.step
        restored = self._restore_in_place(path)
        self._to_skip += skip
        self.write_checkpoint([_LATEST], self.states())
        self.wait()
        self.curves = VisualDLLog(self._curves_directory, step=self.step)
        logger.warning(
            "Rolled back from step %d to %s at step %d. The next %d batches are left out.",
            failed_step,
            restored.path,
            self.step,
            self._to_skip,
        )
        return restored

    def return_to_last_checkpoint(self) -> None:
        assert self._last_checkpoint is not None
        self._restore_in_place(self._last_checkpoint)

    def can_go_on_in(self, epoch: int) -> bool:
        """Say whether a rollback can do without the code at the head of an epoch."""
        return self.epoch == epoch and bool(self.batch or not self._epoch_sets_something)

    def _restore_in_place(self, path: str) -> Checkpoint:
        self.wait()
        # A wrong path must fail while the loop can still go on.
        open_checkpoint(path, allow=self.settings.allow_classes)
        self.stop_loading()
        self.exact = False
        self.rollback_has_failed = True
        restored = self.restore(path)
        self.rollback_has_failed = False
        assert restored is not None
        if not self.exact:  # A hand-written loop saved it.
            self.epoch, self.batch, self.step = restored.epoch or 0, 0, restored.step or 0
            self._gradients.set_state_dict({})
        self._save_is_due = self._score_is_unsaved = False
        self._last_saved = set()
        self._last_saved_step = self.step
        self.ranks.gather(None)  # No rank may replace the checkpoint while another reads it.
        return restored

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "to_skip": self._to_skip}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        super().set_state_dict(state)
        self._to_skip = state["to_skip"]


class Best:
    """The scores of the run's `best_accuracy`, and the rule by which others beat them."""

    def __init__(self, settings: Settings) -> None:
        self.scores: dict[str, Any] = {}
        self.metric: str | None = settings.main_indicator
        self._mode: str | None = settings.main_indicator_mode
        self._has_warned = False

    def read_from(self, run: Location) -> None:
        """Take what is on disk. The resumed checkpoint may be older, or another run's."""
        with contextlib.suppress(CheckpointError):
            if ranking := order.ranking(list_run(run).entries, self.metric, self._mode):
                self.metric, self._mode = ranking
            best = open_checkpoint(str(run / _BEST))
            saved = {**best.metrics, **best.states().get("best_model_dict", {})}
            self.scores = {k: v for k, v in saved.items() if isinstance(v, int | float)}

    def is_beaten_by(self, scores: Mapping[str, float]) -> bool:
        if not scores:
            return False
        if self.metric is None:
            self.metric = "acc" if "acc" in scores else next(iter(scores))
        metric = self.metric
        if metric not in scores and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "best_accuracy goes by %r, and these scores have only %s. To rank by another, set "
                "Global.main_indicator.",
                metric,
                ", ".join(scores),
            )
        score, best = scores.get(metric, math.nan), self.scores.get(metric, math.nan)
        if math.isnan(score) or math.isnan(best):
            return not math.isnan(score)
        lower_is_better = (self._mode or order.mode_by_name(metric)) == "min"
        return score < best if lower_is_better else score > best


def _is_data_position(extra: Any) -> bool:
    return isinstance(extra, ResumableBatchSampler | Stream)


def _with_defaults(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config with the Loop's defaults under it, and `ppckpt run`'s flags over it."""
    section = {**global_section(config), **flags.keys_in_force()}
    for key in ("auto_resume", "check_finite"):
        if section.get(key) is None:
            section[key] = True
    section["fresh_state"] = with_fresh_extras(section.get("fresh_state"), (OwnLoop.extra_name,))
    return {**config, "Global": section} if "Global" in config else section
