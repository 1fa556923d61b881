"""Copies checkpoints into a run, byte for byte and through its journal, from any storage."""

import contextlib
from collections.abc import Iterator

from ppckpt.errors import ConfigError, CorruptCheckpointError
from ppckpt.formats.contents import Contents, readable
from ppckpt.formats.pickles.indexed import Fingerprint, PickleFile
from ppckpt.projects import layouts
from ppckpt.runs import commit
from ppckpt.runs.checkpoint import writing
from ppckpt.runs.history import History
from ppckpt.runs.journal import read_journal
from ppckpt.runs.progress import Advance, CountedOutput, Progress
from ppckpt.runs.survey import check
from ppckpt.runs.upkeep import every_suffix, owned
from ppckpt.storage import File, Location, Writable


@contextlib.contextmanager
def changing(directory: Location, history: History | None = None) -> Iterator[commit.Change]:
    """Lock a directory. What the block stages is committed at its end, like a save."""
    with readable(directory):
        if directory.is_file():
            raise ConfigError(f"{directory} is a file. Name a directory for the copy.")
    with owned(directory) as lock:
        commit.recover(directory, lock.take_leftovers())
        change = commit.Change(directory, history=history)
        try:
            yield change
            lock.check()
            change.commit()
        finally:
            # After a commit that was cut short, the journal needs what is staged.
            with contextlib.suppress(OSError):
                if read_journal(directory) is None:
                    directory.storage.remove_tree(change.staging.path)


def stage_files(contents: Contents, path: str, change: commit.Change, progress: Progress) -> None:
    """Verify a checkpoint, and copy its files into the change's staging folder under `path`."""
    # What is checked is what is copied: each file stays open in between.
    check(contents, True, progress)
    with progress(f"Copying {path}", contents.size) as advance:
        for suffix in contents.files():
            target = layouts.file_of(change.staging / path, suffix)
            copy_file(contents.open_file(suffix), target, advance)
    if contents.manifest and contents.manifest.frozen:
        _copy_frozen(contents, contents.manifest.frozen, change, progress)


def remove_replaced(contents: Contents, path: str, change: commit.Change) -> None:
    """Delete the files of the checkpoint at `path` that the copy of `contents` does not bring."""
    if old := change.before.get(path):
        new_files = {layouts.file_of(old.prefix, suffix) for suffix in contents.files()}
        suffixes = every_suffix(old)
        change.delete(old, [s for s in suffixes if layouts.file_of(old.prefix, s) not in new_files])


def copy_file(file: File, target: Location, advance: Advance) -> None:
    def fill(output: Writable) -> None:
        file.copy_to(CountedOutput(output, advance))

    with writing(target):
        target.storage.make_dirs(target.parent.path)
        target.storage.write(target.path, fill)


def is_sound_copy(location: Location, original: Fingerprint) -> bool:
    """Read a file that ppckpt wrote, and tell whether it has each byte of the original."""
    try:
        file = PickleFile(location.open())
        file.verify()
    except (CorruptCheckpointError, FileNotFoundError):
        return False
    return file.fingerprint == original


def _copy_frozen(
    contents: Contents, frozen: Fingerprint, change: commit.Change, progress: Progress
) -> None:
    """Copy the file that a run's checkpoints share, unless the target has a sound one already."""
    name, verdicts = layouts.frozen_file(frozen.digest), change.history.verdicts
    shared, staged = change.directory / name, change.staging / layouts.FROZEN
    if not (verdicts.get(name, [shared.stat()]) or is_sound_copy(shared, frozen)):
        with progress(f"Copying {name}", frozen.size) as advance:
            copy_file(contents.open_file(layouts.FROZEN), staged, advance)
        with writing(change.directory):
            if not is_sound_copy(staged, frozen):
                raise OSError(f"{name} reads back with other bytes than were written")
            change.add_frozen(frozen)
    verdicts.set(name, [shared.stat()], True)
