"""Repairs, prunes and deletes from a run directory that no job is writing to."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    SaveError,
    some_of,
)
from ppckpt.projects import layouts
from ppckpt.runs import commit, journal, lookup, order
from ppckpt.runs.checkpoint import readable
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import (
    CheckpointFiles,
    is_checkpoint,
    is_trainer_checkpoint,
    open_prefix,
)
from ppckpt.runs.lock import RunLock
from ppckpt.runs.progress import Progress, silent
from ppckpt.runs.retention import Keep, expired
from ppckpt.runs.run import list_run
from ppckpt.runs.survey import Finding, examine, run_directory
from ppckpt.storage import Location

_WORTH_A_PROGRESS_BAR = 64 << 20
_STATE_FILES = (re.compile(r"\.pdopt$|optimizer"), re.compile(r"\.(pd)?states$|trainer_state"))


@contextlib.contextmanager
def owned(directory: Location) -> Iterator[RunLock]:
    ownership = RunLock(directory)
    try:
        with ownership.turn(defer_signals=False):  # A copy may take long, and Ctrl-C is safe.
            yield ownership
    except OSError as error:
        raise SaveError(
            f"{directory} cannot be changed: {error}. No checkpoint was lost. Check the free "
            "space and the permissions, and try again."
        ) from error
    finally:
        ownership.release()


def existing_run(location: Location) -> Location:
    with readable(location):
        # A run whose first save crashed holds no checkpoint yet.
        if layouts.work_folder(location).is_dir():
            return location
    run = run_directory(location)
    if run is None:
        raise ConfigError(f"{location} is one checkpoint. Give the directory of a run.")
    return run


def repair(directory: Location) -> list[str]:
    """Finish an interrupted commit, clear staging and rebuild the record. Returns what it did."""
    with owned(directory) as ownership:
        done = commit.recover(directory, ownership.take_leftovers())
        before = journal.own_record(directory)
        commit.Change(directory).commit()
        return done if journal.own_record(directory) == before else [*done, "rebuilt the record"]


def prune(
    directory: Location,
    keep: Keep,
    *,
    dry_run: bool,
    progress: Progress = silent,
    foreign: bool = False,
) -> tuple[list[Entry], list[Entry], list[Finding]]:
    """Returns what is deleted, what stays, and the damaged ones among those that stay.

    With `foreign`, the rules also apply to other programs' and other jobs' checkpoints.
    """
    findings: dict[str, Finding | None] = {}

    def is_sound(item: Entry, as_best: bool) -> bool:
        if item.relative_path not in findings:
            is_small = item.manifest and (item.size or 0) < _WORTH_A_PROGRESS_BAR
            quick = Finding(item, item.size) if is_small and _verifies(item) else None
            findings[item.relative_path] = quick or examine(item, True, progress=progress)
        finding = findings[item.relative_path]
        is_whole = item.relative_path not in half_saved
        return is_whole and finding is not None and (finding.unsupported or not finding.damage)

    with _deleting(directory, dry_run) as change:
        found = list_run(directory).newest_first()[::-1] if foreign else change.own
        half_saved = _half_saved(found)
        by = order.ranking(found, keep.metric, keep.mode)
        if keep.best and not (by and order.ranked(found, *by)):
            known = sorted({metric for item in found for metric in item.metrics})
            raise CheckpointNotFoundError(
                f"No checkpoint in {directory} has the metric {keep.metric!r}, so nothing was "
                f"deleted. They have: {some_of(known, 12) or 'none'}."
            )
        for item in expired(found, keep, is_sound, foreign=foreign):
            if item.is_committed_here and not item.overwritten:
                change.delete_expired(item)
            else:
                change.delete(item, _to_delete(item))
    damaged = [f for f in findings.values() if f and f.damage and not f.unsupported]
    return change.deleted, [item for item in found if not change.deletes(item)], damaged


def _half_saved(ordered: Sequence[Entry]) -> set[str]:
    """Other programs' checkpoints that lack state that an earlier one of their series has."""
    usual: dict[str | None, set[object]] = defaultdict(set)
    found = set()
    for item in ordered:
        if item.series and not item.is_committed_here and not item.damage:
            files = every_suffix(item)
            own = {kind for kind in _STATE_FILES if any(map(kind.search, files))}
            found |= {item.relative_path} if usual[item.series] - own else set()
            usual[item.series] |= own
    return found


def _verifies(item: Entry) -> bool:
    """Checksums alone tell that, and nothing has to be parsed."""
    with contextlib.suppress(CheckpointError):
        CheckpointFiles(item.prefix).verify()
        return True
    return False


def remove(paths: Sequence[Location], *, dry_run: bool = False) -> list[Entry]:
    """Delete checkpoints, sound or not and whoever wrote them. Those of one run go together."""
    by_run: dict[Location, list[str]] = {}
    for path in paths:
        with readable(path):
            run, label = _place_of(path)
        by_run.setdefault(run, []).append(label)
    deleted = []
    for run, labels in by_run.items():
        with _deleting(run, dry_run) as change:
            found = {item.relative_path: item for item in list_run(run).entries}
            for item in (found[label] for label in dict.fromkeys(labels) if label in found):
                change.delete(item, _to_delete(item))
        deleted += change.deleted
    return deleted


def _place_of(path: Location) -> tuple[Location, str]:
    """The run and the label of the one checkpoint that a path names, be it sound or not."""
    prefix = path if path.is_written_as_folder else path.parent / layouts.without_suffix(path.name)
    if not is_checkpoint(prefix) and path.is_dir():
        inside = [path] if is_trainer_checkpoint(path) else list_run(path).found
        if len(inside) != 1 or not layouts.is_checkpoint_folder(path.name):
            raise ConfigError(f"{path} is a directory. Name each checkpoint that is to be deleted.")
        prefix = inside[0].prefix if isinstance(inside[0], Entry) else path
    elif not is_checkpoint(prefix):
        prefix = lookup.resolve(path).candidates[0].open().prefix
        if path.name in (layouts.RECORD, lookup.BEST):
            raise ConfigError(f"{path} only stands for {prefix}. To delete that, give its name.")
    for run, label in reversed(layouts.places_of(prefix)):
        if any(item.relative_path == label for item in list_run(run).found):
            return run, label
    raise ConfigError(f"{path} is not a checkpoint of a run. Delete it as you would any file.")


def _to_delete(item: Entry) -> list[str]:
    """Without the files that someone has put into the checkpoint's folder."""
    suffixes = every_suffix(item)
    return [s for s in suffixes if not s.startswith("./") or layouts.SUITE_FILES.fullmatch(s)]


def every_suffix(item: Entry) -> list[str]:
    if item.damage:  # Its manifest cannot say which files it has.
        splits = map(layouts.split_suffix, item.prefix.parent.list_dir())
        return [split[1] for split in splits if split and split[0] == item.name]
    with contextlib.suppress(CorruptCheckpointError):
        return [*item.fingerprints, *open_prefix(item.prefix).files()] or [layouts.WEIGHTS]
    return [*item.fingerprints, *CheckpointFiles(item.prefix).files()]


@contextlib.contextmanager
def _deleting(directory: Location, dry_run: bool) -> Iterator[commit.Change]:
    if dry_run:  # It takes no lock, so it also works beside a running job.
        with readable(directory):
            yield commit.Change(directory)
        return
    with owned(directory) as ownership:
        # On a full disk, the record can wait for the room that is about to be made.
        commit.recover(directory, ownership.take_leftovers(), must_record=False)
        change = commit.Change(directory)
        yield change
        ownership.check()
        change.commit_making_room()
