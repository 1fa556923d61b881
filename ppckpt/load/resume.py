"""Picks the checkpoint to resume from, the same one on every rank, and restores it."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ppckpt.errors import (
    CheckpointError,
    ConfigError,
    CorruptCheckpointError,
    MismatchError,
    ReplacedError,
    some_of,
)
from ppckpt.formats.checksums import digest
from ppckpt.formats.errors import UnsupportedError
from ppckpt.load.request import ResumeOptions
from ppckpt.load.restore import Restore
from ppckpt.runs import lookup
from ppckpt.runs.checkpoint import Checkpoint, readable, resumed
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import History, lies_in
from ppckpt.runs.lookup import Candidate, Resolved
from ppckpt.runs.position import describe
from ppckpt.runs.run import list_run
from ppckpt.runtime.agreement import are_equal, together
from ppckpt.runtime.ranks import Ranks
from ppckpt.runtime.state import Job, State
from ppckpt.storage import Location, PathLike

logger = logging.getLogger("ppckpt")

_MAX_MODELS = 8  # In one directory, as far as a resume looks for them.


@dataclass
class Resumed:
    checkpoint: Checkpoint
    entry: Entry
    run_facts: dict[str, Any]  # What the job that saved it noted about itself.


@dataclass(frozen=True)
class Resume:
    """Resumes a job on each of `ranks`, and notes in its `history` where from."""

    job: Job
    ranks: Ranks
    options: ResumeOptions
    history: History
    timeout: float  # For which a rank waits for the others.

    def from_path(self, path: PathLike, run: Location | None) -> Resumed:
        """Resume what a path means. An older checkpoint of the job's `run` rolls that run back."""
        location = lookup.fetch(path)

        def resolve() -> Resolved:
            resolved = lookup.resolve(location, self.options.allow, whole=True)
            if self.job.ranks.rank or run is None or not lies_in(location, run):
                return resolved._replace(listed=None)
            return resolved._replace(listed=list_run(run, self.history.manifests).found)

        resumed = self._resume(location, resolve, run)
        assert resumed is not None  # A path that means no checkpoint has raised.
        return resumed

    def from_run(self, run: Location, pretrained: list[str]) -> Resumed | None:
        """Resume the newest sound checkpoint. None only if `run` holds nothing like one."""

        def resolve() -> Resolved:
            return lookup.resolve_run(run, self.options.allow, self.history.manifests, pretrained)

        return self._resume(run, resolve, run)

    def _resume(
        self, location: Location, resolve: Callable[[], Resolved], run: Location | None
    ) -> Resumed | None:
        def look() -> tuple[State, Resolved]:
            with readable(location):
                return self.job.state(), resolve()

        def attempt() -> Resumed | None:
            (state, resolved), see_the_same = together(
                self.ranks, look, lambda seen: _view(seen[1]), self.timeout, are_equal
            )
            if not see_the_same:
                raise ConfigError(
                    f"The ranks see different checkpoints in {location}. Use one directory that "
                    "all ranks share, and that no other job is writing to."
                )
            if not resolved.candidates:
                self.history.on_fresh_start(resolved.listed)
                return None
            resumed = self._first_sound(state, resolved, run)
            self.history.on_resume(resumed.entry, resolved.listed)
            return resumed

        return lookup.until_settled(location, attempt)

    def _first_sound(self, state: State, resolved: Resolved, run: Location | None) -> Resumed:
        damage: dict[str, str] = {}
        weights_only: list[MismatchError] = []
        listed = {entry.prefix.path: entry for entry in resolved.listed or () if entry.manifest}

        def note_verdict(candidate: Candidate, is_sound: bool) -> None:
            """Retention then need not read it again."""
            if run and candidate.path in listed and state.ranks.rank == 0:
                self.history.verdicts.note(run, listed[candidate.path], is_sound)

        for candidate in resolved.candidates:
            try:
                restore = self._plan_on_all_ranks(state, candidate)
            except CorruptCheckpointError as error:
                # What merely needs `allow`, or a newer reader, is no reason to lose its progress.
                if resolved.run is None or isinstance(error, UnsupportedError):
                    raise
                logger.warning("Passing over a damaged checkpoint. %s", error)
                damage[_relative_path(resolved, candidate)] = str(error)
                note_verdict(candidate, False)
            except MismatchError as error:
                if not (resolved.run and state.optimizers and _has_weights_only(candidate)):
                    raise
                logger.warning("Passing over %s, which has no optimizer state.", candidate.path)
                weights_only.append(error)
            else:
                if state.optimizers:  # Without one, not all of its files were read.
                    note_verdict(candidate, True)
                resumed = self._apply(restore, state, list(damage))
                if resolved.run and state.ranks.rank == 0:
                    _warn_of_another_model(state, restore, resumed.entry, list(listed.values()))
                return resumed
        if not damage:
            raise weights_only[0]
        reasons = some_of(damage.values(), 5, "\n  ")
        raise CorruptCheckpointError(
            f"No checkpoint in {resolved.run} is sound.\n  {reasons}\n"
            "Restore them from a copy, or start afresh in another directory."
        )

    def _plan_on_all_ranks(self, state: State, candidate: Candidate) -> Restore:
        def prepare() -> Restore:
            with readable(candidate.path):
                contents = candidate.open()
            with contents.reading():
                return Restore(state, contents, self.options)

        def summary(restore: Restore) -> tuple[str | None, str]:
            manifest = restore.contents.manifest
            return manifest.save_id if manifest else None, hex(restore.left_to_others)

        def join(summaries: list[Any]) -> tuple[bool, str]:
            save_ids, masks = zip(*summaries)
            left_by_all = functools.reduce(operator.and_, (int(mask, 16) for mask in masks))
            return are_equal(list(save_ids)), hex(left_by_all)

        restore, (is_one_save, left_by_all) = together(
            self.ranks, prepare, summary, self.timeout, join
        )
        if not is_one_save:
            raise ReplacedError.of(candidate.path)
        if self.ranks.world_size == state.ranks.world_size:
            restore.refuse_unclaimed(int(left_by_all, 16))
        return restore

    def _apply(self, restore: Restore, state: State, damaged: list[str]) -> Resumed:
        with restore.contents.reading():
            entry = describe(restore.contents)
            checkpoint = resumed(restore.contents, restore.states, self.options.allow)
        restore.plan.apply(lambda step: together(self.ranks, step, timeout=self.timeout, join=len))
        if state.ranks.rank == 0:
            for warning in restore.plan.warnings:
                logger.warning("%s", warning)
        if damaged:
            logger.warning(
                "Fell back to %s, past the damaged %s: any progress since then is lost.",
                checkpoint.path,
                some_of(damaged),
            )
        result = Resumed(checkpoint, entry, restore.run_facts)
        _announce(result, state)
        return result


def _view(resolved: Resolved) -> str:
    """A hash of the candidates, which is the same on each rank that sees the same ones."""
    paths = [_relative_path(resolved, candidate) for candidate in resolved.candidates]
    return digest(repr(paths).encode())


def _relative_path(resolved: Resolved, candidate: Candidate) -> str:
    """The same on every rank, wherever each has mounted the directory."""
    if resolved.run is None:
        return candidate.path.rpartition("/")[2]
    return candidate.path.removeprefix(f"{resolved.run}/")


def _announce(result: Resumed, state: State) -> None:
    checkpoint = result.checkpoint
    if checkpoint.step is not None:
        logger.info("Resumed from %s at step %s.", checkpoint.path, checkpoint.step)
    elif checkpoint.epoch is not None:
        logger.info("Resumed from %s after epoch %s.", checkpoint.path, checkpoint.epoch)
    elif state.trains and not result.entry.manifest and state.ranks.rank == 0:
        logger.warning(
            "Resumed from %s, but nothing in it tells its epoch or step, so its position is "
            "unknown. Both count from the beginning again, unless the program sets them.",
            checkpoint.path,
        )
    else:
        logger.info("Resumed from %s.", checkpoint.path)


def _warn_of_another_model(
    state: State, restore: Restore, resumed: Entry, listed: list[Entry]
) -> None:
    """Two models of one class fit each other's checkpoints. Only Paddle's names tell them apart."""
    key, live = next(iter(state.model.weights.items()), ("", None))
    if live is None or restore.contents.weights.names.get(key, live.name) == live.name:
        return
    position = resumed.step, resumed.epoch
    for entry in [each for each in listed if (each.step, each.epoch) == position][-_MAX_MODELS:]:
        with contextlib.suppress(CheckpointError):
            if lookup.read_contents(entry.prefix, lambda c: c.weights.names.get(key)) == live.name:
                logger.warning(
                    "%s, the newest, seems to be another model's checkpoint, and %s to be this "
                    "one's. Resume that by its path. From now on, pass both models in one dict, "
                    "or give each a directory.",
                    resumed.prefix,
                    entry.prefix,
                )
                return


def _has_weights_only(candidate: Candidate) -> bool:
    contents = candidate.open()
    with contents.reading():
        return contents.optimizer() is None
