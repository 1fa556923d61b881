"""One listing of a run: which checkpoints it holds, which are its own, and their order."""

import bisect
import contextlib
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ppckpt.concurrency import collector_paused
from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ReplacedError,
    some_of,
)
from ppckpt.projects import layouts
from ppckpt.projects.trainer_folders import is_trainer_folder
from ppckpt.runs import inference, order, trainer_order
from ppckpt.runs.entry import Entry, entry_from
from ppckpt.runs.files import is_foreign, manifest_at
from ppckpt.runs.journal import Pending, pending_in, read_record
from ppckpt.runs.ledger import Ledger, read_ledger
from ppckpt.runs.position import with_position
from ppckpt.storage import Entry as FileStatus
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")

ATTEMPTS = 50  # How often a reader starts again when a writer overtakes it.

_PART_OF_A_MODEL = re.compile(r"(.+)-\d{5}-of-\d{5}")

# By a checkpoint's path in the run: its manifest's version on disk, and what that manifest said.
ManifestCache = dict[str, tuple[object, Entry]]


@collector_paused()
def list_run(directory: Location, cache: ManifestCache | None = None) -> "Run":
    """List a directory, and again if a writer gets in the way."""
    for _ in range(ATTEMPTS):
        with contextlib.suppress(ReplacedError):
            run = Run(read_ledger(directory), Listing(directory, cache))
            # A save that was committed after the ledger was read would look like a copy.
            has_copies = any(entry.is_copy for entry in run.others)
            if not (run.ledger and has_copies) or read_ledger(directory) == run.ledger:
                return run
    raise CheckpointError(f"{directory} keeps changing faster than it can be listed. Try again.")


class Run:
    """The checkpoints of a directory at one moment, in any project's layout.

    Attributes:
        own: The saves that ppckpt made in this run, oldest first.
        others: Copies, other programs' checkpoints, and damaged ones whose place is unknown.
        found: Both together, in no order. Unlike `entries`, it opens no file but the manifests.
    """

    def __init__(self, ledger: Ledger | None, listing: "Listing") -> None:
        self.directory = listing.directory
        self.ledger = ledger
        self.listing = listing
        self.own = self._own_saves()
        own_paths = {entry.relative_path for entry in self.own}
        self.others = [
            replace(entry, is_copy=True) if entry.is_committed_here else entry
            for entry in listing.found
            if entry.relative_path not in own_paths
        ]
        self.found = [*self.others, *self.own]

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """Every checkpoint with its position, oldest first."""
        if self.listing.half_copied:
            logger.warning(
                "A copy of %s into %s is unfinished. Unless it is still going on, run "
                "`ppckpt repair`.",
                some_of(self.listing.half_copied),
                self.directory,
            )
        with collector_paused():
            own = [self._completed(entry) for entry in self.own]
            others = [self._completed(entry) for entry in self.others]
            ordered = trainer_order.as_recorded(order.in_order(own, others, self._record))
        has_foreign = any(not entry.manifest or entry.overwritten for entry in ordered)
        if has_foreign and not ordered[-1].notes.label:
            # The first release noted no epoch, and the others may have nothing else to compare.
            ordered[-1] = with_position(ordered[-1])
        return ordered

    def find(self, relative_path: str) -> Entry | None:
        return next((e for e in self.entries if e.relative_path == relative_path), None)

    def newest(self) -> Entry | None:
        return self.entries[-1] if self.entries else None

    def newest_first(self) -> list[Entry]:
        """The checkpoints for a resume to try. Raises if nothing says which is the newest."""
        entries = list(self.entries)
        if len(entries) > 1 and not order.has_a_place(entries[-1], self._record):
            # A folder such as `best_model/model` only repeats the weights of a checkpoint.
            entries.sort(key=lambda entry: not entry.folder)
            self._check_only_candidate(entries)
        if entries and entries[-1].relative_path not in self._record:
            _warn_of_maybe_newer(entries)
        return entries[::-1]

    def best_first(self) -> list[Entry]:
        """The candidates for the best, by the metric that the run recorded. None is verified."""
        return order.best_first(self.entries, order.ranking(self.entries))

    def _own_saves(self) -> list[Entry]:
        found, ledger = self.listing.found, self.ledger
        committed = [entry for entry in found if entry.is_committed_here]
        if ledger is None:
            return inference.own_saves(committed, self._home()) if committed else []
        by_path = {entry.relative_path: entry for entry in found if ledger.lists(entry)}
        own = [by_path[path] for path in ledger.saves if path in by_path]
        if unlisted := [entry for entry in committed if entry.relative_path not in by_path]:
            own += inference.later_saves(unlisted, ledger, self._home())
        return own

    def _home(self) -> str:
        return inference.home_of(self.directory)

    def _completed(self, entry: Entry) -> Entry:
        """Read the position from the checkpoint's files, if no manifest speaks for them."""
        if entry.manifest is None:
            return with_position(entry)
        weights = self.listing.status(entry, layouts.WEIGHTS)
        saved = entry.fingerprints.get(layouts.WEIGHTS)
        if weights and saved and weights.size != saved.size:
            file = (entry.prefix + layouts.WEIGHTS).open_if_present()
            if file and is_foreign(file):
                unknown = replace(entry, step=None, epoch=None, metrics={}, overwritten=True)
                return with_position(replace(unknown, modified=weights.modified))
        return entry

    @functools.cached_property
    def _record(self) -> order.Record:
        """What the `checkpoint` record says of other programs' checkpoints."""
        foreign = {e.relative_path for e in self.others if not e.manifest and not e.damage}
        if not foreign:
            return {}
        record_decides = len(foreign) == len(self.found)
        try:
            lines = read_record(self.directory)
        except CorruptCheckpointError:
            if record_decides:
                raise
            return {}
        names = [f"step-{n}" if n.isdecimal() and n not in foreign else n for n in lines]
        if record_decides and names and names[-1] not in foreign:
            logger.warning(
                "The record in %s ends with %s, which is not there. Passing over it.",
                self.directory,
                names[-1],
            )
        return {name: place for place, name in enumerate(names) if name in foreign}

    def _check_only_candidate(self, entries: list[Entry]) -> None:
        in_a_folder = bool(entries[-1].folder)
        candidates = [e.relative_path for e in entries if bool(e.folder) == in_a_folder]
        if len(candidates) > 1:
            raise CheckpointNotFoundError(
                f"{self.directory} holds several checkpoints, and nothing says which is the "
                f"newest: {some_of(sorted(candidates), 12)}. Give the path of one."
            )


def _warn_of_maybe_newer(ordered: list[Entry]) -> None:
    newest = ordered[-1]
    if passed_over := order.maybe_newer(ordered):
        logger.warning(
            "Taking %s as the newest, though %s. To use another, give its path.",
            newest.prefix,
            some_of((_why_passed_over(entry, newest) for entry in reversed(passed_over)), 3, "; "),
        )


def _why_passed_over(entry: Entry, newest: Entry) -> str:
    unit = "epoch" if None in (entry.step, newest.step) else "step"
    claim = f"is at a later {unit}" if order.is_ahead(entry, newest) else "may be newer"
    if entry.damage:
        reason = "its manifest is damaged"
    elif entry.is_copy:
        reason = "it was copied or renamed"
    elif entry.is_committed_here and not entry.overwritten:
        reason = "another job saved it"
    else:
        reason = "no manifest gives it a place in the order of saves"
    return f"{entry.relative_path} {claim} ({reason})"


class Listing:
    """The files in a run's folders, and the checkpoints that those make up.

    Attributes:
        folders: The files of the run itself, under "", and of each folder that is one checkpoint.
        half_copied: Other programs' checkpoints that an unfinished `ppckpt cp` was moving in.
    """

    def __init__(self, directory: Location, cache: ManifestCache | None = None) -> None:
        self.directory = directory
        self.folders = {"": directory.list_dir()}
        self.half_copied: list[str] = []
        self._cached = cache or {}
        self._manifests: ManifestCache = {}
        self._sorted_names: dict[str, list[str]] = {}
        self._pending = self._read_pending()
        self.found = list(self._checkpoints_in("", self._pending[""]))
        is_flat = bool(self.found)
        for folder in self._checkpoint_folders():
            self.found += self._checkpoints_in_folder(folder, is_flat)
        if cache is not None:
            cache.clear()
            cache.update(self._manifests)

    def status(self, entry: Entry, suffix: str) -> FileStatus | None:
        return self.folders.get(entry.folder, {}).get(layouts.file_name(entry.name, suffix))

    def has_every_file(self, entry: Entry) -> bool:
        frozen = entry.manifest and entry.manifest.frozen
        if frozen and layouts.frozen_file(frozen.digest) not in self.folders[""]:
            return False
        files = self.folders[entry.folder]
        return all(name in files for name in entry.file_names)

    def names_starting_with(self, folder: str, start: str) -> list[str]:
        names = self._sorted_names.get(folder, [])
        return names[bisect.bisect_left(names, start) : bisect.bisect(names, f"{start}\U0010ffff")]

    def _read_pending(self) -> dict[str, dict[str, Pending]]:
        """What an unfinished commit is changing, by folder and name."""
        by_folder: dict[str, dict[str, Pending]] = {"": {}}
        for path, change in pending_in(self.directory).items():
            if change.suffixes and layouts.MANIFEST not in change.suffixes:
                self.half_copied.append(path)
            folder, _, name = path.rpartition("/")
            by_folder.setdefault(folder, {})[name] = change
        return by_folder

    def _checkpoint_folders(self) -> set[str]:
        top = self.folders[""]
        # A checkpoint's files have a dot in their names, and its folder has none.
        named = (name for name in top if "." not in name and layouts.is_checkpoint_folder(name))
        return {name for name in named if top[name].is_dir} | self._pending.keys() - {""}

    def _checkpoints_in_folder(self, folder: str, run_is_flat: bool) -> Iterator[Entry]:
        location = self.directory / folder
        files = self.folders[folder] = location.list_dir()
        if is_trainer_folder(folder, files):
            change = self._pending[""].get(folder)
            if change is None or change.suffixes:
                yield Entry(location, self.folders[""][folder].modified)
            return
        pending = pending_in(location) if layouts.WORK_FOLDER in files else {}
        for entry in self._checkpoints_in(folder, pending | self._pending.get(folder, {})):
            # A folder that was saved to as a run stays one, unless it stands for an epoch.
            is_of_another_run = entry.manifest and not entry.is_committed_here
            if not is_of_another_run or (folder.isdecimal() and not run_is_flat):
                yield entry

    def _checkpoints_in(self, folder: str, pending: Mapping[str, Pending]) -> Iterator[Entry]:
        files = self.folders[folder]
        self._sorted_names[folder] = file_names = sorted(files)
        names = dict.fromkeys(n for n in pending if layouts.MANIFEST in pending[n].suffixes)
        for suffix in (layouts.MANIFEST, layouts.WEIGHTS):
            names |= {file[: -len(suffix)]: None for file in file_names if file.endswith(suffix)}
        for name in names:
            is_side_file = name[:1] in ("", ".")  # Of macOS, or of a download tool.
            is_being_deleted = name in pending and not pending[name].suffixes
            if is_side_file or is_being_deleted:
                continue
            if entry := self._with_manifest(folder, name, pending.get(name)):
                yield entry
                continue
            weights = files.get(name + layouts.WEIGHTS)
            has_owner = any(owner in names or owner in pending for owner in layouts.owners_of(name))
            if weights and not weights.is_dir and _stands_alone(name, files, has_owner):
                was_ours = name + layouts.rank_suffix(0) in files
                prefix = self._prefix(folder, name)
                yield Entry(prefix, weights.modified, folder=folder, was_ours=was_ours)

    def _prefix(self, folder: str, name: str) -> Location:
        return self.directory / (f"{folder}/{name}" if folder else name)

    def _with_manifest(self, folder: str, name: str, pending: Pending | None) -> Entry | None:
        """The checkpoint of this name, if it has a manifest of ours, be that sound or damaged."""
        files, path = self.folders[folder], f"{folder}/{name}"
        status = files.get(name + layouts.MANIFEST)
        if not status and not pending:
            return None
        cached = self._cached.get(path)
        if status and not pending and cached and cached[0] == status.version:
            self._manifests[path] = cached
            return cached[1]
        prefix = self._prefix(folder, name)
        try:
            manifest = manifest_at(prefix, pending)
            entry = entry_from(prefix, manifest, folder) if manifest else None
        except CorruptCheckpointError as damage:
            our_files = (name + layouts.WEIGHTS, name + layouts.rank_suffix(0))
            if not pending and not any(file in files for file in our_files):
                return None  # Some other program's manifest.
            return Entry(prefix, status.modified if status else 0.0, damage=damage, folder=folder)
        if entry and status and not pending:
            self._manifests[path] = status.version, entry
        has_vanished = not entry and status and not status.is_dir
        if has_vanished and name + layouts.MANIFEST not in prefix.parent.list_dir():
            raise ReplacedError.of(prefix)
        return entry


def _stands_alone(name: str, files: Mapping[str, FileStatus], has_owner: bool) -> bool:
    """Whether `name.pdparams` is a checkpoint, and not a further file or a part of another one."""
    if any(file in files for file in layouts.own_files(name)):
        return True
    part = _PART_OF_A_MODEL.fullmatch(name)
    return not has_owner and not (part and f"{part[1]}{layouts.WEIGHTS}.index.json" in files)
