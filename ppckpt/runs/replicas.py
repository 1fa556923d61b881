"""Brings a second directory up to date with a run. It serves a mirror in both directions."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from ppckpt.errors import CorruptCheckpointError, ReplacedError
from ppckpt.projects import layouts
from ppckpt.runs import copying, order
from ppckpt.runs.entry import Entry, entry_from
from ppckpt.runs.files import CheckpointFiles
from ppckpt.runs.history import History
from ppckpt.runs.progress import Progress
from ppckpt.runs.retention import Keep
from ppckpt.runs.run import list_run
from ppckpt.storage import Location


class Listed(NamedTuple):
    """One listing of a directory."""

    own: list[Entry]  # The saves that ppckpt made in this run, oldest first.
    has_every_file: Callable[[Entry], bool]
    is_empty: bool  # It holds no checkpoint of any origin.


class Replicator(Protocol):
    """Lists, verifies and copies one kind of checkpoint: this module, or `trainer_replicas`."""

    def list_saves(self, directory: Location, history: History | None = None) -> Listed: ...

    def is_sound(self, entry: Entry) -> bool: ...

    def replicate(
        self,
        entry: Entry,
        target: Location,
        keep: Keep,
        history: History,
        progress: Progress,
        *,
        is_newest: bool,
    ) -> None: ...


def worth_copying(saves: Sequence[Entry], keep: Keep) -> list[Entry]:
    """The saves that a replica must not skip, with the newest first and the best next.

    The others are the last of each kind of name, and those that `keep.every` keeps.
    """
    own = [entry for entry in saves if not entry.damage]
    by = order.ranking(own, keep.metric, keep.mode)
    best = order.ranked(own, *by)[: max(keep.best, 1)] if by else []
    if declared := order.declared_best(own):
        best.append(declared)
    last_of_each_kind = {entry.series or entry.relative_path: entry for entry in own}
    milestones = [e for e in own if keep.every and e.step is not None and e.step % keep.every == 0]
    chosen = [*own[-1:], *best, *last_of_each_kind.values(), *milestones]
    return list({entry.relative_path: entry for entry in chosen}.values())


def is_newer(entry: Entry, other: Entry) -> bool:
    """Whether a save in one directory comes after a save in the other."""
    if entry.digest == other.digest:
        return False
    was_saved_later = entry.modified > other.modified
    if was_saved_later == (entry.sequence > other.sequence):
        return was_saved_later
    # The two have gone separate ways, or a clock is wrong. Lose as little training as possible.
    lead = order.lead(entry, other)
    return lead > 0 if lead else was_saved_later


def holds(saves: Collection[Entry], entry: Entry) -> bool:
    return any((e.relative_path, e.digest) == (entry.relative_path, entry.digest) for e in saves)


def list_saves(directory: Location, history: History | None = None) -> Listed:
    run = list_run(directory, history.manifests if history else None)
    return Listed(run.own, run.listing.has_every_file, is_empty=not run.found)


def is_sound(entry: Entry) -> bool:
    try:
        CheckpointFiles(entry.prefix).verify()
    except CorruptCheckpointError:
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
    """Commit a verified copy of a save to `target`, as that run's own, and apply `keep` there.

    Raises `CheckpointNotFoundError` if the save has meanwhile been replaced or pruned, and
    `CorruptCheckpointError` if it is damaged.
    """
    contents, path = CheckpointFiles(entry.prefix), entry.relative_path
    if (
        contents.manifest is None
        or entry_from(entry.prefix, contents.manifest).digest != entry.digest
    ):
        raise ReplacedError.of(entry.prefix)
    contents.pin()  # The job may prune it from now on.
    with copying.changing(target, history) as change:
        with contents.reading():
            copying.stage_files(contents, path, change, progress)
        for suffix, fingerprint in entry.fingerprints.items():
            if not copying.is_sound_copy(
                layouts.file_of(change.staging / path, suffix), fingerprint
            ):
                raise OSError(f"the copy of {path} reads back with other bytes than were written")
        copying.remove_replaced(contents, path, change)
        added = change.add_replica(path, contents.manifest, contents.files(), keep, is_newest)
    history.verdicts.note(target, added, True)
