"""Looks over the checkpoints at a path for damage, without changing anything."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ppckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ReplacedError,
)
from ppckpt.formats.contents import Contents, readable
from ppckpt.formats.errors import UnsupportedError
from ppckpt.runs import lookup
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import (
    is_checkpoint,
    is_trainer_checkpoint,
)
from ppckpt.runs.position import describe
from ppckpt.runs.progress import Progress, silent, verify_in_steps
from ppckpt.runs.run import list_run
from ppckpt.storage import Location


@dataclass(frozen=True)
class Finding:
    """One checkpoint, and what is wrong with it, if anything."""

    listed: Entry
    size: int | None
    damage: str | None = None
    has_checksums: bool = False
    unsupported: bool = False  # `damage` then says why a sound file is not read.


def run_directory(location: Location, allow: Collection[str] = ()) -> Location | None:
    """The run that a path names, or None if it names one checkpoint. Raises if it names nothing."""

    def find() -> Location | None:
        # A run whose checkpoints have no order is still a run, though it has no newest.
        is_folder = not is_checkpoint(location) and location.is_dir()
        if is_folder and not is_trainer_checkpoint(location) and list_run(location).found:
            return location
        return lookup.resolve(location, allow).run

    return lookup.until_settled(location, find)


def survey(
    location: Location, *, thorough: bool, allow: Collection[str] = (), progress: Progress = silent
) -> list[Finding]:
    """Every checkpoint of a run, oldest first, or the one that the path names.

    Unless `thorough`, it reads no tensor data, and so finds only missing, cut and mixed files.
    """

    def attempt() -> list[Finding]:
        try:
            run = run_directory(location, allow)
        except CorruptCheckpointError as error:
            unsupported = isinstance(error, UnsupportedError)
            return [Finding(Entry(location, 0.0), None, str(error), unsupported=unsupported)]
        entries = list_run(run).entries if run else [Entry(location, 0.0)]
        # The newest first, before a job that is writing has pruned them all.
        findings = [examine(entry, thorough, allow, progress) for entry in reversed(entries)]
        if entries and not any(findings):
            raise ReplacedError.of(location)
        return [finding for finding in reversed(findings) if finding]

    return lookup.until_settled(location, attempt)


def examine(
    entry: Entry, thorough: bool, allow: Collection[str] = (), progress: Progress = silent
) -> Finding | None:
    """Check one checkpoint. Returns None if a writer has pruned it since it was listed."""

    def check_contents(contents: Contents) -> Finding:
        check(contents, thorough, progress)
        contents.check_complete()
        listed = replace(describe(contents), folder=entry.folder, is_copy=entry.is_copy)
        if not listed.manifest:
            listed = replace(listed, modified=entry.modified or contents.modified())
        return Finding(listed, contents.total_size(), None, contents.has_checksums())

    try:
        return lookup.read_contents(entry.prefix, check_contents, allow)
    except CorruptCheckpointError as error:
        is_ours, unsupported = entry.manifest is not None, isinstance(error, UnsupportedError)
        return Finding(entry, entry.size, str(error), is_ours, unsupported)
    except CheckpointNotFoundError:
        with readable(entry.prefix):
            if entry.modified and not (is_checkpoint(entry.prefix) or entry.prefix.is_dir()):
                return None
        raise


def check(contents: Contents, thorough: bool, progress: Progress = silent) -> None:
    """Raise `CorruptCheckpointError` for damage. Call it inside `read_contents`."""
    tensors = contents.check_structure(with_tensors=thorough)
    if thorough:
        verify_in_steps(tensors, contents.path.rpartition("/")[2], progress)
        contents.verify()
