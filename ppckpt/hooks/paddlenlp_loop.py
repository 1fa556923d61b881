"""Takes a Trainer through its epochs and batches so that a resume goes on exactly.

Each batch and each step is seeded by its place in the run. A resume begins at the batch after the
last update. If an epoch's batches do not divide into updates, the Trainer adds the gradients of
the last few to the next epoch's first update, so a resume computes those again.
"""

import contextlib
import copy
import functools
import itertools
import logging
import os
import threading
from collections.abc import Generator, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from ppckpt.config import Settings
from ppckpt.data.loaders import Passes, is_repeatable
from ppckpt.data.seeds import seed_globals, seed_of
from ppckpt.hooks import log, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.frames import Variables
from ppckpt.hooks.paddlenlp_callbacks import Callbacks
from ppckpt.hooks.paddlenlp_saves import Saves, attributes_replaced
from ppckpt.projects import folder_manifest
from ppckpt.projects.trainer_folders import measures_the_machine
from ppckpt.storage import locate
from ppckpt.training import SaveSchedule

logger = logging.getLogger("ppckpt")

LOOP = Contract(
    arguments="train_dataloader len_dataloader num_update_steps_per_epoch",
    variables="inputs tr_loss step_control steps_trained_in_current_epoch",
    attributes="_load_rng_state _maybe_log_save_evaluate _total_loss_scalar "
    "_globalstep_last_logged",
    loops={"epoch": range, "step": enumerate},
    tested="4a38cf6c 1152a356 09880079",
)

# These take the number of samples that are done, and go on from there.
_SELF_POSITIONING_SAMPLERS = (
    "NlpDistributedBatchSampler",
    "MappingBatchSampler",
    "MappingDistributedBatchSampler",
)


class Position(NamedTuple):
    """What a checkpoint records of its place, beyond the Trainer's own count of steps."""

    seed: int
    epoch_has_ended: bool  # With its callbacks and its evaluation.
    # The batches in an epoch, the batches in an update, and the ranks that read different ones.
    data: list[int | None]


class TrainerLoop(contextlib.ExitStack):
    """One call of `Trainer.train`. `resumed` is the folder that the Trainer goes on from."""

    def __init__(
        self,
        name: str,
        trainer: Any,
        module: ModuleType,
        settings: Settings,
        saves: Saves,
        resumed: str | None,
    ) -> None:
        super().__init__()
        self.trainer, self.saves, self.resumed = trainer, saves, resumed
        self._name, self._module, self._settings = name, module, settings
        self._args = trainer.args
        self._schedule = SaveSchedule(
            every_steps=settings.save_batch_step, every_seconds=settings.save_seconds
        )
        self._catches_signals = threading.current_thread() is threading.main_thread()
        manifest = folder_manifest.read(locate(resumed)) if resumed else None
        self._saved = Position(**manifest.position) if manifest else None
        self._seed = self._saved.seed if self._saved else int(self._args.seed)
        self._epoch = self._skip = 0
        self._epoch_has_ended = self._epoch_had_begun = self._is_finished = False
        self._last_saved_step: int | None = None
        self._saved_states: Mapping[str, Any] = {}
        self._after_last_update: Any = None  # The rank's state, if the epoch has batches after it.
        self._source: Generator[Any, None, None] | None = None
        self._their_save = trainer._save_checkpoint
        self._their_log_save_evaluate = trainer._maybe_log_save_evaluate
        self._their_load_generators = trainer._load_rng_state

    def methods(self) -> dict[str, Any]:
        """Return the stand-ins for the Trainer's methods."""
        return {
            "_inner_training_loop": self._training_loop,
            "_save_checkpoint": self.save,
            "_maybe_log_save_evaluate": self._log_save_evaluate,
            "_load_rng_state": lambda folder: None,  # It would undo a step's seed.
        }

    def _training_loop(self, *args: Any, **kwargs: Any) -> Any:
        function = type(self.trainer)._inner_training_loop
        given = patching.arguments_of(function, self.trainer, *args, **kwargs).arguments
        self._loader, self._length = given["train_dataloader"], given["len_dataloader"]
        self.updates_in_epoch = given["num_update_steps_per_epoch"]
        is_plain = type(self._loader) is self._module.DataLoader and is_repeatable(self._loader)
        # Otherwise the Trainer finds its place in the data itself.
        self._passes = Passes(self._loader) if is_plain else None
        if self._args.ignore_data_skip:
            self._passes = None
        if self._catches_signals:
            self.enter_context(self._schedule)
        self.callback(self._stop_loading)
        handler = self.trainer.callback_handler
        on_epoch_end = functools.partial(self._on_epoch_end, handler.on_epoch_end)
        self.enter_context(attributes_replaced(handler, {"on_epoch_end": on_epoch_end}))
        self._announce(LOOP.is_tested(function))
        hooked = LOOP.copy(function, loops={"epoch": self.epochs, "step": self._batches})
        return hooked(self.trainer, *args, **kwargs)

    def _stop_loading(self) -> None:
        if self._source:
            self._source.close()

    def _announce(self, is_tested: bool) -> None:
        limits = []
        if self._args.ignore_data_skip:
            limits.append("ignore_data_skip is on")
        elif self._passes is None:
            limits.append("the loader is no plain DataLoader over a dataset with indices")
        if self._args.ignore_save_lr_and_optim:
            limits.append("ignore_save_lr_and_optim leaves the optimizer out of the checkpoints")
        is_exact = is_tested and not limits and not self._args.use_hybrid_parallel
        resume = "exact resume in mid-epoch" if is_exact else "resume in mid-epoch"
        features = log.features_in_force(self._settings, resume, True, self._catches_signals)
        line = f"ppckpt is in force for {self._name}: {features}."
        if not is_tested:
            line += " This version of the trainer was not tested with ppckpt."
        if not is_exact:
            line += " To measure whether this job resumes exactly, use ppckpt check."
        logger.info("%s", line)
        for limit in limits:
            logger.warning("A resumed run may differ from an unbroken one: %s.", limit)

    # Epochs and batches.

    def epochs(self, variables: Variables, first: int, stop: int) -> Iterator[int]:
        """Stand in for the Trainer's range of epochs. By now it has loaded its checkpoint."""
        library = self._module.__name__.partition(".")[0]
        self._variables = variables
        trainer = self.trainer
        self._callbacks = Callbacks(trainer.callback_handler.callbacks, library, trainer.model)
        if self.resumed:
            first = self._resume(self.resumed, first)
            if self._is_finished:
                stop = first + 1 if self._epoch_had_begun else first
        return self._each_epoch(first, stop)

    def _each_epoch(self, first: int, stop: int) -> Iterator[int]:
        for epoch in range(first, stop):
            self._epoch = epoch
            yield epoch

    def _batches(self, variables: Variables, loader: Any) -> Iterator[tuple[int, Any]]:
        """Stand in for the Trainer's enumeration of one epoch's batches."""
        skip, self._skip = self._skip, 0
        self._epoch_has_ended, self._after_last_update = False, None
        if self._epoch_had_begun:
            # The callbacks have now seen this epoch begin twice.
            saved = self._saved_states
            self._restore_rank_state(saved.get("after last update") or saved.get("at save"))
            # With no batch left, the Trainer would take the dataset for empty, and stop.
            variables.set_state_dict({"step": max(skip - 1, 0), "inputs": None})
        if self._is_finished:
            self.trainer.control.should_training_stop = True
            return
        self._source = self._load(loader, skip)
        with contextlib.closing(self._source):
            for index, batch in enumerate(self._source, skip):
                if self._passes and index == self._batches_in_updates:
                    self._after_last_update = copy.deepcopy(self._rank_state())
                place = self._epoch, self.trainer.state.global_step, variables.get("step_control")
                seed_globals(seed_of(self._seed_of_rank, *place))
                yield index, batch

    def _load(self, loader: Any, skip: int) -> Generator[Any, None, None]:
        epoch, seed = self._epoch, self._seed_of_rank
        kinds = tuple(getattr(self._module, name, ()) for name in _SELF_POSITIONING_SAMPLERS)
        if self._passes and not isinstance(loader.batch_sampler, kinds):
            yield from self._passes.batches(epoch, skip, seed)
            return
        seed_globals(seed_of(seed, "order", epoch))
        if self._passes is None:
            yield from loader
            return
        samples = skip * self._args.train_batch_size * self._args.dataset_world_size
        loader.batch_sampler.set_epoch(epoch, samples)
        order = iter(loader.batch_sampler)
        # It shuffles with Paddle's generator at its first batch, which must not race with a step.
        if skip < self._length and (first := next(order, None)):
            yield from self._passes.load(itertools.chain([first], order), epoch, skip, seed)

    @property
    def _batches_in_updates(self) -> int:
        """How many of an epoch's batches come before its last update."""
        return self.updates_in_epoch * self._args.gradient_accumulation_steps

    @property
    def _seed_of_rank(self) -> int:
        return seed_of(self._seed, self._args.dataset_rank)

    def _on_epoch_end(self, on_epoch_end: Any, args: Any, state: Any, control: Any) -> Any:
        is_repeat = self._epoch_had_begun and self._repeats_end_of_epoch()
        self._epoch_has_ended = True
        self._epoch_had_begun = is_repeat and self._trainer_is_skipping()
        if is_repeat:
            self._restore_rank_state(self._saved_states.get("at save"))
            return control
        seed_globals(seed_of(self._seed_of_rank, state.global_step, "after"))
        return on_epoch_end(args, state, control)

    # Resuming.

    def _resume(self, folder: str, epoch: int) -> int:
        """Restore what the Trainer has not, and return the epoch to go on with."""
        state, saved = self.trainer.state, self._saved
        self._step_at_resume = state.global_step
        self._find_best(folder)
        if self._args.use_hybrid_parallel:
            self._their_load_generators(folder)  # No seed reaches those in Fleet's tracker.
        if saved:
            self._saved_states = self.saves.rank_state_in(locate(folder))
            self._restore_rank_state(self._saved_states["at save"])
        self._is_finished = state.global_step >= state.max_steps
        self._is_finished |= self._callbacks.have_stopped_early
        self._report_resume(folder)
        if self._passes is None:
            self._epoch_had_begun = self._trainer_is_skipping()
            return epoch
        self._variables.set_state_dict({"steps_trained_in_current_epoch": 0})
        updates = state.global_step % self.updates_in_epoch
        if not updates and epoch and saved and saved.data == self._data():
            has_batches_left = self._batches_in_updates < self._length
            if has_batches_left or not saved.epoch_has_ended:
                epoch, updates = epoch - 1, self.updates_in_epoch
        self._skip = updates * self._args.gradient_accumulation_steps
        self._epoch_had_begun = bool(updates)
        return epoch

    def _trainer_is_skipping(self) -> bool:
        """Whether it still reads and drops batches, which in a stream may take many epochs."""
        return bool(self._variables.get("steps_trained_in_current_epoch"))

    def _repeats_end_of_epoch(self) -> bool:
        """Whether the checkpoint was saved after the end that this epoch now comes to."""
        if self.trainer.state.global_step != self._step_at_resume:
            return False
        return self._trainer_is_skipping() or bool(self._saved and self._saved.epoch_has_ended)

    def _report_resume(self, folder: str) -> None:
        state, saved = self.trainer.state, self._saved
        logger.info("Resumed from %s, at step %d.", folder, state.global_step)
        if saved is None:
            logger.warning(
                "%s was saved without ppckpt. It has no checksums, and the order of the data and "
                "the dropout may differ from an unbroken run's.",
                folder,
            )
        elif saved.data != self._data():
            logger.warning(
                "The batches in an epoch, the batches in an update and the ranks that read data "
                "were %s, and are now %s. The Trainer goes on from the same step, so it may "
                "repeat some samples and miss others.",
                saved.data,
                self._data(),
            )
        if self._is_finished:
            is_at_end = state.global_step >= state.max_steps
            logger.warning(
                "This run has already finished, so nothing will be trained: it %s at step %d. To "
                "train on, raise %s.",
                "ended" if is_at_end else "stopped early",
                state.global_step,
                "max_steps or num_train_epochs" if is_at_end else "early_stopping_patience",
            )

    def _find_best(self, folder: str) -> None:
        """The Trainer has stored the path that its best had, and the run may have moved since."""
        state = self.trainer.state
        if not (stored := state.best_model_checkpoint):
            return
        beside = locate(folder).parent / os.path.basename(stored)
        found = self.saves.find_best([beside, locate(stored)], state.best_metric)
        if found is None:
            logger.warning(
                "The run's best, %s with the score %s, is missing, damaged or replaced. The next "
                "evaluation becomes the best. If you have a copy of it, put that at %s and start "
                "again.",
                beside.name,
                state.best_metric,
                beside,
            )
        if found != locate(stored).path:  # Otherwise the path keeps the Trainer's spelling.
            state.best_model_checkpoint = found

    def _rank_state(self) -> dict[str, Any]:
        """Return the callbacks' state, and the sums behind the logged loss."""
        trainer, loss = self.trainer, self._variables.get("tr_loss")
        return {
            "callbacks": self._callbacks.state_dict(),
            "loss": [loss, trainer._total_loss_scalar, trainer._globalstep_last_logged],
        }

    def _restore_rank_state(self, state: Any) -> None:
        if state:
            state = copy.deepcopy(state)
            self._callbacks.set_state_dict(state["callbacks"])
            loss, self.trainer._total_loss_scalar, logged_at = state["loss"]
            self.trainer._globalstep_last_logged = logged_at
            self._variables.set_state_dict({"tr_loss": loss})

    # Saving.

    def _data(self) -> list[int | None]:
        args = self._args
        return [self._length, args.gradient_accumulation_steps, args.dataset_world_size]

    def save(self, *args: Any, **kwargs: Any) -> str:
        """Stand in for `_save_checkpoint`. Returns the name of the folder."""
        step = self.trainer.state.global_step
        metrics = kwargs.get("metrics") or patching.first_arguments(args, 2)[1] or {}
        scores = {
            name: value
            for name, value in metrics.items()
            if name == self._settings.main_indicator
            or (name.startswith("eval_") and not measures_the_machine(name))
        }
        position = Position(self._seed, self._epoch_has_ended, self._data())
        states = {"at save": self._rank_state(), "after last update": self._after_last_update}
        write = functools.partial(self._their_save, *args, **kwargs)
        name = self.saves.save(step, write, scores, position._asdict(), states)
        self._last_saved_step = step
        return name

    def _log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """After an update or an epoch, and what the Trainer does then, save if it is time."""
        self._their_log_save_evaluate(*args, **kwargs)
        step = self.trainer.state.global_step
        if self._epoch_has_ended:
            is_due = self._schedule.stop_is_due(step)
        else:
            is_due = self._schedule.due_after_step(step)
        if not is_due:
            return
        if self._last_saved_step != step:
            # In a call of its own, it gets no score, and so cannot change the Trainer's best.
            control = self.trainer.control
            control.should_save, control.should_log, control.should_evaluate = True, False, False
            self._their_log_save_evaluate(*args, **kwargs)
        self._schedule.exit_if_preempted()
