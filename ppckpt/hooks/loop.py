"""The loop that saves, stops and resumes another project's trainer.

A trainer's module passes the batches through it. To `BaseLoop` it adds the trainer's folder, with
the files there that are no checkpoints, the state that the hook did not expect, and the line that
opens the log.
"""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ppckpt import run_events
from ppckpt.compat import _calls
from ppckpt.data.loaders import is_repeatable
from ppckpt.data.orders import length_of
from ppckpt.errors import CheckpointError, some_of
from ppckpt.hooks import curves, log
from ppckpt.hooks.folders import Folder
from ppckpt.hooks.keys import after_restart
from ppckpt.load.start import how_to_train_another_model
from ppckpt.loop_base import BaseLoop, with_fresh_extras
from ppckpt.projects import layouts
from ppckpt.projects.project import Project
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.runtime.discovery import EXTRA_PREFIX, Discovery, Found
from ppckpt.storage import locate
from ppckpt.weights.labels import read_labels

logger = logging.getLogger("ppckpt")

_running: "weakref.WeakSet[Loop]" = weakref.WeakSet()


class Loop(BaseLoop):
    """One run of a hooked trainer.

    Args:
        trainer: The trainer's name, for the log.
        keys: The `Global` keys in force.
        folder: Where the trainer writes.
        project: How its checkpoints are named and laid out.
        all_ranks: Whether every rank gets to each save. If not, rank 0 saves alone.
        is_tested: Whether ppckpt was tested with this version of the trainer.
        no_steps: Why the trainer's steps cannot be followed, if they cannot.

    Attributes:
        found: The state among `other_objects`, once the loop has started.
        is_same_run: Whether it resumed from a checkpoint in the folder that it writes to.
    """

    # Extras that a checkpoint may lack: it may be the trainer's own, or from before AMP was on.
    may_be_new: tuple[str, ...] = ("trainer", "scaler", f"{EXTRA_PREFIX}.*")
    warns_if_finished = False  # A trainer's module knows better, and calls `warn_finished`.

    def __init__(
        self,
        trainer: str,
        keys: Mapping[str, Any],
        folder: Any,
        project: Project,
        *,
        all_ranks: bool,
        is_tested: bool,
        no_steps: str | None = None,
    ) -> None:
        self.folder = Folder(folder)
        keys = {
            "lr_on_resume": "config",  # The trainers take an edited schedule.
            **after_restart(keys, folder),
            "save_model_dir": self.folder.run,
            "fresh_state": with_fresh_extras(keys.get("fresh_state"), self.may_be_new),
        }
        super().__init__(keys, project, all_ranks=all_ranks, by_step=no_steps is None)
        self.found = Found()
        self.is_same_run = False
        self._trainer = trainer
        self._is_tested = is_tested
        self._no_steps = no_steps
        self._copies: list[str] = []
        self._restored_parts: set[str] = set()
        self._saved_results: dict[str, bytes] = {}
        run_events.report("hooked")

    def other_objects(self) -> Mapping[str, Any]:
        """Return the trainer's objects, by name, that its contract does not mention."""
        return {}

    # Starting and resuming.

    def start_trainer(
        self,
        model: Any,
        optimizer: Any,
        extras: Mapping[str, Any],
        loader: Any,
        known: Iterable[Any] = (),
    ) -> Checkpoint | None:
        """Resume if the keys say so, and return the checkpoint.

        Any state among `other_objects` is saved too, apart from that in `known`.
        """
        others = self.other_objects()
        self._discovery = Discovery([model, optimizer, *extras.values(), *known])
        self.found = self._discovery.find(others)
        self.parts |= {EXTRA_PREFIX + name: part for name, part in self.found.parts.items()}
        writers = curves.writers_among([*others.values(), *known])
        all_curves = [curves.Curves(writer) for writer in writers if self.ranks.rank == 0]
        self.parts |= {f"curves {index}": each for index, each in enumerate(all_curves)}
        self._announce_features(loader)
        _running.add(self)
        self.callback(_running.discard, self)
        resumed = self.start(model, optimizer, {**extras, **self.found.extras})
        if resumed is None:
            return None
        places = layouts.places_of(locate(resumed.path))
        self.is_same_run = any(run == locate(self.folder.run) for run, _ in places)
        if not self.exact:
            self.take_position(resumed, length_of(loader) or 0)
        if self.is_same_run and self.ranks.rank == 0:
            self.folder.restore_results(self._saved_results)
        for each in all_curves:
            each.continue_from(self.step, is_same_run=self.is_same_run)
        if missing := self._parts_not_restored():
            self.restore_missing(resumed, missing)
        return resumed

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        """Work out the position of a checkpoint that the trainer saved without ppckpt."""
        self.step = self.epoch * length

    def restore_missing(self, resumed: Checkpoint, names: list[str]) -> None:
        """Deal with objects that were found, and of which the checkpoint has no state of ours."""
        logger.warning("%s has no state for %s, which starts afresh.", resumed.path, some_of(names))

    def restore(self, path: str | None = None) -> Checkpoint | None:
        with _calls.missing_as_value_error():
            return super().restore(path)

    def _parts_not_restored(self) -> list[str]:
        """Return the names of the stateful objects that were found, and not in the checkpoint."""
        names = (name for name in self.found.stateful if name in self.found.parts)
        return [name for name in names if EXTRA_PREFIX + name not in self._restored_parts]

    def best_in_folder(self, name: str) -> Checkpoint | None:
        """Return the trainer's best checkpoint in this run, which a worse one must not replace."""
        prefix = locate(self.folder.run) / self._project.place(name)
        with contextlib.suppress(CheckpointError):
            if (prefix + layouts.WEIGHTS).is_file():
                return open_checkpoint(prefix + layouts.WEIGHTS)
        return None

    def warn_finished(self, reason: str, way_on: str) -> None:
        if self.ranks.rank == 0:
            logger.warning(
                "This run has already finished, so nothing will be trained: the run in %s %s. To "
                "train on, %s. %s",
                self.folder.run,
                reason,
                way_on,
                how_to_train_another_model(self.settings),
            )

    def warn_if_no_epoch_is_left(self, epochs: int, key: str) -> None:
        if self.epoch >= epochs and self.step:
            self.warn_finished(f"is at epoch {self.epoch} of {epochs}", f"raise {key}")

    def _announce_features(self, loader: Any) -> None:
        limits = self._limits(loader)
        if not self.by_step:
            resume = "resume at the end of an epoch"
        elif limits or not self._is_tested:
            resume = "resume in mid-epoch"
        else:
            resume = "exact resume in mid-epoch"
        features = log.features_in_force(self.settings, resume, self.by_step, self.catches_signals)
        line = f"ppckpt is in force for {self._trainer}: {features}."
        if self.found.stateful:
            line += f" It also saves {', '.join(self.found.stateful)}."
        if not self._is_tested:
            line += (
                " This version of the trainer was not tested with ppckpt. To measure whether it "
                "resumes exactly, use ppckpt check."
            )
        self.announce(line)
        if not self.by_step:
            logger.warning(
                "Saves by step, by time and on SIGTERM, and a resume in mid-epoch, are off: %s.",
                self._no_steps,
            )
        for limit in limits:
            logger.warning("A resumed run may differ from an unbroken one: %s.", limit)

    def _limits(self, loader: Any) -> list[str]:
        """Return the known reasons why a resume may not be exact."""
        limits = []
        if self.found.unsaved:
            limits.append(f"ppckpt cannot save the trainer's {some_of(self.found.unsaved)}")
        if self.by_step and not is_repeatable(loader):
            limits.append("the loader is no DataLoader over a dataset with indices")
        if _running:
            limits.append("another trainer in this process draws from the same random generators")
        return limits

    def on_started(self) -> None:
        if self._copies and self.ranks.rank == 0:
            self.folder.publish(self._copies)
        self._copies = []

    def on_closed(self) -> None:
        if self.ranks.rank:
            return
        if self._last_saved:
            self.folder.update_results()
            self.folder.publish([])
            self.folder.drop_copies()
        else:  # Another job may own the folder.
            self.folder.drop_copies(self._copies)

    # Saves.

    def is_in_run(self, prefix: Any, name: str) -> bool:
        """Say whether the trainer wants a checkpoint at the place where this loop would save it."""
        try:
            own = self.folder.path / self._project.place(name)
        except CheckpointError:
            return False
        return os.path.abspath(prefix) == os.path.abspath(own)

    def write_copy(self, path: str | Path, value: Any) -> None:
        """Write a file that is no checkpoint, such as the best weights alone, with the next one."""
        if self.ranks.rank == 0:
            labels = read_labels(self.settings.labels)
            self._copies.append(self.folder.prepare_copy(path, value, self.step, labels))

    def write_checkpoint(self, names: list[str], states: Mapping[str, Any]) -> None:
        self._warn_of_new_objects()
        super().write_checkpoint(names, states)
        self._copies = []
        if self.ranks.rank == 0:
            self.folder.update_results()

    def _warn_of_new_objects(self) -> None:
        # By now, dicts and lists of tensors are the step's batch and outputs.
        others = self.other_objects().items()
        objects = {k: v for k, v in others if not isinstance(v, Mapping | list | tuple)}
        new = self._discovery.find(objects)
        if names := new.stateful + new.unsaved:
            logger.warning(
                "The trainer made %s after its loop had begun. That state is not saved, so a "
                "resumed run may differ from an unbroken one.",
                some_of(names),
            )

    def when_saved(self) -> Callable[[Checkpoint], None]:
        copies = self._copies

        def publish(checkpoint: Checkpoint) -> None:
            if self.ranks.rank == 0:
                self.folder.publish(copies)

        return publish

    # The loop as an extra.

    def state_dict(self) -> dict[str, Any]:
        results = self.folder.results() if self.ranks.rank == 0 else {}
        return {**super().state_dict(), "copies": list(self._copies), "results": results}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        super().set_state_dict(state)
        self._restored_parts = set(state["parts"])
        if not self.settings.checkpoints:  # These belong to the run that it was saved in.
            self._copies = list(state["copies"])
        self._saved_results = state["results"]
