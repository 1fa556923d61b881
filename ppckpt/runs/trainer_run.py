"""The `output_dir` of a Trainer as a run: which folder to resume, and the commit of a new one."""

import contextlib
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from ppckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from ppckpt.formats.contents import readable
from ppckpt.formats.errors import UnsupportedError
from ppckpt.projects import folder_manifest
from ppckpt.projects.folder_manifest import Checksums, FolderManifest
from ppckpt.projects.saved import as_scores
from ppckpt.projects.trainer_folders import TrainerFolder, step_in_name, walk
from ppckpt.runs import commit, order, retention
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import new_run_id
from ppckpt.runs.lock import RunLock
from ppckpt.runs.retention import Keep
from ppckpt.runs.soundness import Verdicts
from ppckpt.runs.trainer_order import folder_entries, in_order_of_saving, manifest_if_sound
from ppckpt.storage import Location
from ppckpt.storage.system import calls

logger = logging.getLogger("ppckpt")


class TrainerRun:
    """One job's hold on a Trainer's directory. Only rank 0 has one."""

    def __init__(self, directory: Location, keep: Keep) -> None:
        self.directory = directory
        self._keep = keep
        self._branch = new_run_id()
        self._verdicts = Verdicts()
        self._lock = RunLock(directory)

    def close(self) -> None:
        self._lock.release()

    # Resuming.

    def choose(self, given: Location | None, auto_resume: bool) -> Location | None:
        """Finish an interrupted commit, and return the verified folder to resume, if any."""
        # Scripts pass the result of `get_last_checkpoint`, which goes by the folders' names alone.
        means_newest = given is not None and self.is_highest_step(given)
        before = _steps_in(self.directory)
        with self._lock.turn(defer_signals=False):
            commit.recover(self.directory, self._lock.take_leftovers())
        names = in_order_of_saving(manifests_in(self.directory))
        if auto_resume and (given is None or means_newest):
            return self._newest_sound(names)
        if given is None:
            self._warn_of_used_directory(names)
            return None
        if means_newest and _steps_in(self.directory) != before:
            given = self.directory / names[-1]
        verify(given)
        if names and self._holds(given) and given.name == names[-1]:
            self._go_on_from(given)
        elif names:
            logger.warning(
                "Resuming from %s, though the newest checkpoint in %s is %s. Saves will replace "
                "the folders that have their steps. To go on from the newest, pass no path, and "
                "use --auto-resume.",
                given,
                self.directory,
                names[-1],
            )
        return given

    def is_highest_step(self, folder: Location) -> bool:
        steps = _steps_in(self.directory)
        return self._holds(folder) and steps.get(folder.name) == max(steps.values(), default=-1)

    def find_best(self, candidates: list[Location], score: Any) -> str | None:
        """A folder of the right name may be another run's, so its own state must have the score."""
        wanted = as_scores({"best_metric": score}).get("best_metric")
        for folder in candidates:
            if folder.is_dir() and _is_sound(folder, self._verdicts):
                saved = as_scores(TrainerFolder(folder).states())
                if saved.get("best_metric") == wanted:
                    return folder.path
        return None

    def _newest_sound(self, names: list[str]) -> Location | None:
        for name in reversed(names):
            try:
                verify(self.directory / name)
            except CorruptCheckpointError as error:
                logger.warning("Passing over %s. %s", name, error)
            else:
                self._go_on_from(self.directory / name)
                return self.directory / name
        if names:
            raise CorruptCheckpointError(
                f"Every checkpoint in {self.directory} is damaged or unfinished. To train from "
                "scratch, remove them or use another output_dir."
            )
        return None

    def _go_on_from(self, folder: Location) -> None:
        if manifest := folder_manifest.read(folder):
            self._branch = manifest.branch
            note_sound(folder, self._verdicts)

    def _warn_of_used_directory(self, names: list[str]) -> None:
        if names:
            logger.warning(
                "Starting from scratch, but %s already holds a run (its newest checkpoint is %s), "
                "which saves will overwrite. To go on with it, use --auto-resume.",
                self.directory,
                names[-1],
            )

    def _holds(self, folder: Location) -> bool:
        canonical = self.directory.storage.canonical
        return canonical(folder.parent.path) == canonical(self.directory.path)

    # Saving.

    def add_folder(
        self,
        change: commit.Change,
        name: str,
        files: Mapping[str, Checksums],
        metrics: Mapping[str, float],
        position: Mapping[str, Any],
        best: str | None,
    ) -> None:
        """Add a staged folder as this job's newest save. `best` is the Trainer's own choice."""
        step, keep = step_in_name(name) or 0, self._keep
        manifest = FolderManifest(
            files,
            step,
            time.time(),
            sequence=last_sequence(self.directory) + 1,
            branch=self._branch,
            passed_over=[other for other, at in _steps_in(self.directory).items() if at > step],
            metrics=metrics,
            ranking=order.ranking([], keep.metric, keep.mode),
            position=position,
            best=best,
        )
        add_folder(change, name, manifest, keep, self._verdicts)

    def note_committed(self, name: str) -> None:
        note_sound(self.directory / name, self._verdicts)


def manifests_in(directory: Location) -> dict[str, FolderManifest | None]:
    """Return each `checkpoint-N` by its name, with its manifest if it has a sound one."""
    return {name: manifest_if_sound(directory / name) for name in _steps_in(directory)}


def last_sequence(directory: Location) -> int:
    manifests = filter(None, manifests_in(directory).values())
    return max((manifest.sequence for manifest in manifests), default=0)


def add_folder(
    change: commit.Change, name: str, manifest: FolderManifest, keep: Keep, verdicts: Verdicts
) -> None:
    """Add a staged folder with its manifest, and delete what retention then lets go."""
    directory, earlier = change.directory, manifests_in(change.directory)
    staged = change.staging / name / folder_manifest.NAME
    staged.storage.write(staged.path, lambda output: output.write(manifest.dump()))
    suffixes = [f"/{path}" for path in (*manifest.files, folder_manifest.NAME)]
    if name in earlier:
        old, present = earlier[name], _suffixes_in(directory / name)
        if present and not (old and old.branch == manifest.branch):
            logger.warning("This save replaces %s, which another job had left.", directory / name)
        change.delete(Entry(directory / name, 0.0), [s for s in present if s not in suffixes])
    change.add_files(name, suffixes)
    same_branch = {n: m for n, m in earlier.items() if m and m.branch == manifest.branch}
    entries = folder_entries(directory, same_branch | {name: manifest})

    def is_sound(entry: Entry, as_best: bool) -> bool:
        return entry.name == name or _is_sound(entry.prefix, verdicts)

    for entry in retention.expired(entries, keep, is_sound, foreign=True):
        if entry.name != name:
            change.delete(entry, _suffixes_in(entry.prefix))


def note_sound(folder: Location, verdicts: Verdicts) -> None:
    verdicts.set(folder.name, [status for _, status in walk(folder)], True)


def seal(location: Location) -> Checksums:
    """Make a file that the Trainer has written durable, and return its checksums."""
    checksums = folder_manifest.checksums_of(location.open())
    descriptor = calls.open_to_lock(location.path)
    try:
        calls.sync(descriptor)
    finally:
        os.close(descriptor)
    return checksums


def verify(folder: Location) -> None:
    with readable(folder):
        if not folder.is_dir():
            raise CheckpointNotFoundError(
                f"There is no folder {folder} to resume from. Name one of the Trainer's "
                "checkpoints, such as output/checkpoint-500."
            )
        contents = TrainerFolder(folder)
        contents.check_complete()
        # The Trainer may read what ppckpt cannot, such as a model in one file for each rank.
        with contextlib.suppress(UnsupportedError):
            contents.verify()


def _is_sound(folder: Location, verdicts: Verdicts) -> bool:
    """Read a folder once, and again only if its files change."""
    files = [status for _, status in walk(folder)]
    verdict = verdicts.get(folder.name, files)
    if verdict is None:
        try:
            verify(folder)
            verdict = True
        except CheckpointError as error:
            logger.warning("Retention does not count %s. %s", folder.name, error)
            verdict = False
        verdicts.set(folder.name, files, verdict)
    return verdict


def _steps_in(directory: Location) -> dict[str, int]:
    """Return the step of each `checkpoint-N`, whatever it holds."""
    folders = (name for name, status in directory.list_dir().items() if status.is_dir)
    return {name: step for name in folders if (step := step_in_name(name)) is not None}


def _suffixes_in(folder: Location) -> list[str]:
    return [f"/{path}" for path, _ in walk(folder)]
