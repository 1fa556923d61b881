"""What `replicas` does for ppckpt's own checkpoints, done for a Trainer's folders."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ppckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, ReplacedError
from ppckpt.projects import folder_manifest
from ppckpt.projects.trainer_folders import walk
from ppckpt.runs import copying, journal, trainer_run
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import History
from ppckpt.runs.progress import Progress
from ppckpt.runs.replicas import Listed
from ppckpt.runs.retention import Keep
from ppckpt.runs.trainer_order import FolderEntry, folder_entries, manifest_if_sound
from ppckpt.storage import Location


def list_saves(directory: Location, history: History | None = None) -> Listed:
    manifests = trainer_run.manifests_in(directory)
    own = folder_entries(directory, manifests)
    return Listed(list(own), _has_every_file, is_empty=not manifests)


def is_sound(entry: Entry) -> bool:
    try:
        trainer_run.verify(entry.prefix)
    except (CorruptCheckpointError, CheckpointNotFoundError):
        return False
    return True


def replicate(
    entry: Entry,
    target: Location,
    keep: Keep,
    history: History,
    progress: Progress,
    *,
    is_newest: bool,
) -> None:
    """Commit a verified copy of a folder to `target`, and apply `keep` there."""
    assert isinstance(entry, FolderEntry)
    manifest, checked = entry.saved, entry.saved.guard(entry.prefix)
    with _telling_replaced_from_damaged(entry):
        manifest.check(entry.prefix, every_byte=False)
        # All are opened first, since the job may prune the folder while it is being copied.
        files = {path: (checked / path).open() for path in manifest.files}
        with copying.changing(target, history) as change:
            staged = change.staging / entry.name
            with progress(f"Copying {entry.name}", entry.size or 0) as advance:
                for path, file in files.items():
                    copying.copy_file(file, staged / path, advance)
            _check_copy(manifest, staged)
            placed = replace(manifest, sequence=_sequence_in(target, entry, is_newest))
            trainer_run.add_folder(change, entry.name, placed, keep, history.verdicts)
    trainer_run.note_sound(target / entry.name, history.verdicts)


def _sequence_in(target: Location, entry: Entry, is_newest: bool) -> int:
    """Place a copy after the target's newest save or before it. The two may count differently."""
    last = trainer_run.last_sequence(target)
    return max(entry.sequence, last + 1) if is_newest else min(entry.sequence, last - 1)


def _has_every_file(entry: Entry) -> bool:
    assert isinstance(entry, FolderEntry)
    return entry.saved.files.keys() <= {path for path, _ in walk(entry.prefix)}


def _check_copy(manifest: folder_manifest.FolderManifest, staged: Location) -> None:
    try:
        manifest.check(staged, every_byte=True)
    except CorruptCheckpointError as error:
        raise OSError(
            f"the copy of {staged.name} reads back with other bytes than were written"
        ) from error


@contextlib.contextmanager
def _telling_replaced_from_damaged(entry: FolderEntry) -> Iterator[None]:
    """A file that is missing or has changed is no damage if the job has moved on from this save."""
    try:
        yield
    except (CorruptCheckpointError, FileNotFoundError) as error:
        is_changing = entry.name in journal.pending_in(entry.prefix.parent)
        if is_changing or manifest_if_sound(entry.prefix) != entry.saved:
            raise ReplacedError.of(entry.prefix) from error
        raise
