"""Guesses what a run's ledger would say. It serves older releases' runs, and a lost ledger.

The next save writes the outcome into a ledger, so each guess is made once.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence

from ppckpt.formats.checksums import digest
from ppckpt.projects import layouts
from ppckpt.runs.entry import Entry
from ppckpt.runs.ledger import Ledger
from ppckpt.storage import Location

_COMMIT_ORDER = operator.attrgetter("sequence", "modified", "relative_path")


def home_of(directory: Location) -> str:
    """The hash of the directory's path, which each save notes for the sake of these guesses."""
    return digest(directory.storage.canonical(directory.path).encode("utf-8", "surrogatepass"))


def own_saves(committed: Sequence[Entry], home: str) -> list[Entry]:
    """The checkpoints that do not look like copies, oldest first."""
    unrenamed = [entry for entry in committed if not _is_renamed(entry)]
    runs = _own_runs(unrenamed, home)
    own = [entry for entry in unrenamed if not entry.notes.run or entry.notes.run in runs]
    return sorted(_without_duplicates(own), key=_COMMIT_ORDER)


def later_saves(unlisted: Sequence[Entry], ledger: Ledger, home: str) -> list[Entry]:
    """The saves that an older release, which keeps no ledger, has added to this run since."""
    later = [
        entry
        for entry in unlisted
        if not entry.notes.in_ledger
        and entry.notes.home in ("", home)
        and entry.sequence > ledger.sequence
        and entry.modified > ledger.created
    ]
    return own_saves(later, home)


def may_be_copies(branch: Sequence[Entry]) -> set[str]:
    """The first release recorded no names, so only their looks tell its copies from its saves."""
    known_series = {entry.series for entry in branch if entry.notes.label or not entry.manifest}
    known_series.add(branch[-1].series)

    def looks_like_a_copy(entry: Entry) -> bool:
        if layouts.STEP_NAME.fullmatch(entry.name) and entry.step is not None:
            return layouts.counted_in(entry.name)[1] != entry.step
        return entry.series not in known_series and not layouts.is_checkpoint_folder(entry.name)

    unnamed = (entry for entry in branch if entry.manifest and not entry.notes.label)
    return {entry.relative_path for entry in unnamed if looks_like_a_copy(entry)}


def _is_renamed(entry: Entry) -> bool:
    return entry.notes.label not in ("", entry.relative_path)


def _own_runs(entries: Sequence[Entry], home: str) -> set[str]:
    """The ids of the runs that saved in this directory. After a move, that of the latest save."""
    if saved_here := {entry.notes.run for entry in entries if entry.notes.home == home}:
        return saved_here
    with_a_run = [entry for entry in entries if entry.notes.run]
    if not with_a_run:
        return set()
    return {max(with_a_run, key=operator.attrgetter("modified")).notes.run}


def _without_duplicates(entries: Sequence[Entry]) -> list[Entry]:
    """A copy of a first-release checkpoint shows only by having the same time as its original."""
    unnamed_by_time = defaultdict(list)
    for entry in entries:
        if not entry.notes.label:
            unnamed_by_time[entry.modified].append(entry)
    originals = [min(same, key=_unlike_an_original) for same in unnamed_by_time.values()]
    return originals + [entry for entry in entries if entry.notes.label]


def _unlike_an_original(entry: Entry) -> tuple[object, ...]:
    epoch, step = layouts.counted_in(entry.name)
    name_fits = epoch is not None or (step is not None and step == entry.step)
    is_latest = entry.name == "latest"
    return entry.sequence, not name_fits, not is_latest, not entry.is_named_best, len(entry.name)
