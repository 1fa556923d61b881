"""Decides what one commit adds, sets aside and deletes. Use these only in a `RunLock.turn`."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from ppckpt.errors import CorruptCheckpointError, SaveError, some_of
from ppckpt.formats.manifest import SAVE_ID, Manifest, dump_manifest
from ppckpt.formats.pickles.indexed import Fingerprint
from ppckpt.projects import layouts
from ppckpt.runs import inference, journal, order, retention
from ppckpt.runs.entry import Entry, Notes, Ranking, entry_from
from ppckpt.runs.files import is_foreign, neighbours, open_prefix, read_manifest
from ppckpt.runs.history import History, new_run_id
from ppckpt.runs.ledger import Ledger
from ppckpt.runs.position import with_position
from ppckpt.runs.retention import Keep
from ppckpt.runs.run import list_run
from ppckpt.runs.soundness import SoundnessCheck
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")

_SHARED_SAVES_NOTED = 4


class Change:
    """Checkpoints to add and to delete, which take effect together or not at all.

    Each is named by its path in the run, such as `step-3` or `iter_10/model`.
    """

    def __init__(
        self, directory: Location, save_id: str | None = None, history: History | None = None
    ) -> None:
        self.directory = directory
        self.save_id = save_id or f"{new_run_id()}-0"
        self.staging = layouts.staging_folder(directory, self.save_id)
        self.deleted: list[Entry] = []
        self.history = history or History()
        self.run = list_run(directory, self.history.manifests)
        self.before = {entry.relative_path: entry for entry in self.run.found}
        self._after = dict(self.before)
        self._own = {entry.relative_path: entry for entry in self.run.own}  # Oldest first.
        self._adds_own = False
        self._staged: dict[str, list[str]] = {}
        self._obsolete: dict[str, list[str]] = {}
        self._check = SoundnessCheck(self.run.listing, self.history.verdicts)

    @property
    def own(self) -> list[Entry]:
        """The run's own readable saves as they will be after the commit, oldest first."""
        return [entry for entry in self._own.values() if entry.manifest]

    def add_save(
        self, paths: Sequence[str], manifest: Manifest, epoch: int | None, keep: Keep
    ) -> dict[str, Entry]:
        """Add a job's save under each path, and delete what `keep` then lets go."""
        earlier = self.own
        by = self._ranking(earlier, keep)
        notes = self._notes_for(paths, manifest, epoch, by)
        members = {s: found for s, found in manifest.members.items() if s not in notes.files}
        manifest = replace(manifest, members=members, created=time.time())
        first_sequence = max((entry.sequence for entry in earlier), default=0) + 1
        # Of several names, `latest` counts as the newest.
        by_age = sorted(paths, key=lambda path: path.partition("/")[0] == "latest")
        added = {}
        for sequence, path in enumerate(by_age, first_sequence):
            own_notes = notes._replace(label=path).dump()
            added[path] = self._add(path, replace(manifest, sequence=sequence, notes=own_notes))
            self._make_own(path)
        self._protect_best(list(added.values()), keep, by, self.history.builds_on)
        deletes = self._prune(keep, by)
        if keep.best and (warning := retention.lack_of_scores(self.own, keep, deletes=deletes)):
            self.history.log_once(logging.WARNING, f"{self.directory}: {warning}")
        return added

    def add_copy(
        self, path: str, manifest: Manifest, source: Location, more: Collection[str] = ()
    ) -> None:
        """Add a staged copy. As one made by hand, it is the run's own only if it restores one."""
        notes = Notes.parse(manifest.notes, source)
        if not notes.label and path.rpartition("/")[2] != source.name:
            notes = notes._replace(label=source.name)
        # Readers find staged files by the manifest's id.
        entry = self._add(path, replace(manifest, save_id=self.save_id, notes=notes.dump()), more)
        if self.run.ledger and self.run.ledger.lists(entry):
            self._own[path] = entry
            places = {listed: place for place, listed in enumerate(self.run.ledger.saves)}
            by_place = sorted(self._own, key=lambda own: places.get(own, len(places)))
            self._own = {own: self._own[own] for own in by_place}

    def add_replica(
        self, path: str, manifest: Manifest, suffixes: Collection[str], keep: Keep, is_newest: bool
    ) -> Entry:
        """Add a staged copy of a save that this run has made in its other directory."""
        earlier = self.own
        added = self._add(path, replace(manifest, save_id=self.save_id), suffixes)
        later = [e for e in self.own if e.sequence > added.sequence or e is earlier[-1]]
        self._make_own(path)
        if not is_newest:
            for entry in later:
                self._make_own(entry.relative_path)

        def builds_on(old: Entry) -> bool:
            return old.notes.branch == added.notes.branch and not order.is_ahead(old, added)

        by = order.ranking(self.own, keep.metric, keep.mode)
        self._protect_best([added], keep, by, builds_on)
        self._prune(keep, by)
        return added

    def adopt(self, originals: Sequence[Entry]) -> None:
        """Make the added copies of another directory's own saves this one's, in their order.

        If this directory holds a different run, they stay copies.
        """
        runs = {entry.notes.run for entry in originals}
        if not self.run.own or any(entry.notes.run in runs for entry in self.run.own):
            # Training may have gone on in this directory, and its later saves stay the newest.
            last = max((entry.modified for entry in originals), default=math.inf)
            later = [entry for entry in self.own if entry.modified > last]
            for entry in (*originals, *later):
                if entry.manifest and entry.relative_path in self._after:
                    self._make_own(entry.relative_path)

    def add_files(self, path: str, suffixes: Collection[str]) -> None:
        """Add staged files. With no manifest among them, they are another program's checkpoint."""
        self._staged[path] = list(suffixes)
        kept = set(suffixes)
        self._obsolete[path] = [s for s in self._old_suffixes(path) if s not in kept]
        self._after.pop(path, None)
        self._own.pop(path, None)

    def add_frozen(self, frozen: Fingerprint) -> None:
        """Put the shared file in place, if it is staged. Until the commit, nothing refers to it."""
        staged, storage = self.staging / layouts.FROZEN, self.directory.storage
        shared = self.directory / layouts.frozen_file(frozen.digest)
        if staged.is_file():
            storage.move(staged.path, shared.path)
            storage.sync_dir(self.directory.path)
        elif not shared.is_file():
            raise SaveError(f"{shared.name} was removed during the save. Save again")

    def is_sound(self, entry: Entry) -> bool:
        """Check a checkpoint that was there before, as far as retention would."""
        return self._check.is_sound(entry, False)

    def deletes(self, entry: Entry) -> bool:
        return self._staged.get(entry.relative_path) == []

    def delete(self, entry: Entry, suffixes: Iterable[str]) -> None:
        path = entry.relative_path
        self.deleted.append(entry)
        self._staged[path] = []
        self._obsolete[path] = [*dict.fromkeys([*suffixes, layouts.MANIFEST])]
        self._after.pop(path, None)
        self._own.pop(path, None)

    def delete_expired(self, entry: Entry) -> None:
        """Delete one of ours, with what its suite added, unless another program wrote to it."""
        own = [suffix for suffix in entry.fingerprints if not layouts.is_rank_suffix(suffix)]
        files = (layouts.file_of(entry.prefix, suffix).open_if_present() for suffix in own)
        if any(file and is_foreign(file) for file in files):
            return
        if entry.folder:
            added = neighbours(entry.prefix, entry.fingerprints)
        else:
            beside = (layouts.CLAS_STATES, layouts.TRAINED_WEIGHTS)
            added = [suffix for suffix in beside if self.run.listing.status(entry, suffix)]
        self.delete(entry, [*entry.fingerprints, *filter(layouts.SUITE_FILES.fullmatch, added)])

    def commit(self) -> None:
        """If this raises, the commit may have landed all the same: ask `is_committed`."""
        saved = [path for path, suffixes in self._staged.items() if suffixes]
        layouts.check_distinct(self.directory, saved, self.before)
        if self._adds_own and saved:
            ledger = Ledger.of(list(self._own.values()), self.run.ledger)
            self._stage_file(self.staging / journal.LEDGER, ledger.dump())
        record = self._new_record()
        if self._staged or record is not None:
            changes = journal.Journal(self.save_id, self._staged, self._obsolete, record)
            journal.commit(self.directory, changes)
        for path in self._staged:
            self.history.verdicts.forget(path)
        self._remove_unused_frozen()

    def commit_making_room(self) -> None:
        """Commit deletions. If the disk has no room for the journal, their data goes first.

        The manifests stay until the commit, so after a crash the next prune still finds them.
        """
        storage = self.directory.storage
        for entry in self.deleted:
            try:
                return self.commit()
            except OSError as error:
                if not journal.is_out_of_space(error):
                    raise
            suffixes = [s for s in self._obsolete[entry.relative_path] if s != layouts.MANIFEST]
            for suffix in sorted(suffixes, key=lambda s: s != layouts.WEIGHTS):
                storage.remove(layouts.file_of(entry.prefix, suffix).path)
                storage.sync_dir(self.directory.path)
        self.commit()

    def _ranking(self, earlier: Sequence[Entry], keep: Keep) -> Ranking | None:
        """Settle how the run ranks from now on, and say so."""
        by = order.ranking(earlier, keep.metric, keep.mode)
        if by and keep.metric:
            rule = f"{'lower' if by.mode == 'min' else 'higher'} is better"
            message = f"{self.directory} ranks its checkpoints by {by.metric}: {rule}."
            recorded = order.ranking(earlier, by.metric)
            is_recorded = any(entry.notes.ranking == recorded for entry in earlier)
            if is_recorded and recorded != by:
                logger.warning("%s Until this save, it ranked them the other way.", message)
            elif not (is_recorded or keep.mode or order.name_tells_mode(by.metric)):
                logger.warning(
                    "%s That is only a default, so set Keep's mode or Global.main_indicator_mode.",
                    message,
                )
            else:
                self.history.log_once(logging.INFO, message)
        return by

    def _notes_for(
        self, paths: Sequence[str], manifest: Manifest, epoch: int | None, by: Ranking | None
    ) -> Notes:
        earlier = self.own
        if earlier and manifest.step is None and not earlier[-1].notes.label:
            earlier[-1] = with_position(earlier[-1])  # The first release noted no epoch.
        new = [
            Entry(self.directory / path, 0.0, step=manifest.step, epoch=epoch, folder=_folder(path))
            for path in paths
        ]
        shared = list(earlier[-1].notes.shared) if earlier else []
        if manifest.world_size > 1:
            shared.append(self.save_id)
        return Notes(
            branch=self.history.branch_for(self.directory, self.save_id, new, earlier),
            home=inference.home_of(self.directory),
            epoch=epoch,
            ranking=by,
            files={s: found for s, found in manifest.members.items() if s in layouts.EXTRA_FILES},
            shared=tuple(shared[-_SHARED_SAVES_NOTED:]),
            in_ledger=True,
        )

    def _add(self, path: str, manifest: Manifest, more: Collection[str] = ()) -> Entry:
        """Add a checkpoint whose files, and those with the suffixes in `more`, are staged."""
        self._stage_file(self.staging / path + layouts.MANIFEST, dump_manifest(manifest))
        entry = entry_from(self.directory / path, manifest, _folder(path))
        self.add_files(path, [*dict.fromkeys([*entry.fingerprints, *more]), layouts.MANIFEST])
        self._after[path] = entry
        return entry

    def _make_own(self, path: str) -> None:
        """Enter an added checkpoint in the run's ledger, as its newest save."""
        self._own.pop(path, None)
        self._own[path] = self._after[path]
        self._adds_own = True

    def _stage_file(self, file: Location, data: bytes) -> None:
        file.storage.write(file.path, lambda output: output.write(data))

    def _old_suffixes(self, path: str) -> list[str]:
        """The files that are there under this name now, of a whole checkpoint or of its remains."""
        folder, _, name = path.rpartition("/")
        old, listing = self.before.get(path), self.run.listing
        suffixes = [*(old.fingerprints if old else ()), *self._obsolete.get(path, ())]
        files = listing.folders.get(folder, {})
        if old or name + layouts.OPTIMIZER in files or name + layouts.rank_suffix(0) in files:
            for file in listing.names_starting_with(folder, f"{name}."):
                owner, suffix = layouts.split_suffix(file) or ("", "")
                if owner == name and layouts.is_core_suffix(suffix):
                    suffixes.append(suffix)
        return list(dict.fromkeys(suffixes))

    def _will_be_sound(self, entry: Entry, as_best: bool) -> bool:
        path = entry.relative_path
        is_new = path in self._staged and entry is self._after.get(path)
        return is_new or self._check.is_sound(entry, as_best)

    def _protect_best(
        self, added: list[Entry], keep: Keep, by: Ranking | None, builds_on: Callable[[Entry], bool]
    ) -> None:
        """Set aside the run's best, if the `added` checkpoints would replace it with a worse."""
        replaced = []
        for new in added:
            if (old := self.before.get(new.relative_path)) and not old.damage:
                replaced.append(old if old.manifest else with_position(old))
        best = retention.best_to_set_aside(
            replaced, added[0], self.own, keep, by, builds_on, self._will_be_sound
        )
        for old in replaced:
            if any(old is entry for entry in best):
                self._set_aside(old, by, is_routine=builds_on(old) and not old.series)
            elif old.is_copy:
                logger.warning("This save replaces %s, which was a copy.", old.prefix)

    def _set_aside(self, old: Entry, by: Ranking | None, *, is_routine: bool) -> None:
        """Add a checkpoint that is about to be replaced once more, under a free name."""
        path, storage = self._free_path_for(old), self.directory.storage
        suffixes = list(old.fingerprints)
        if not old.manifest:
            suffixes = [s for s in open_prefix(old.prefix).files() if not s.startswith("./")]
        storage.make_dirs((self.staging / path).parent.path)
        for suffix in suffixes:
            source, copy = (layouts.file_of(p, suffix) for p in (old.prefix, self.staging / path))
            storage.copy(source.path, copy.path)
        if old.manifest:
            notes = old.notes._replace(label=path, ranking=by, in_ledger=True, set_aside=True)
            entry = self._add(path, replace(old.manifest, save_id=self.save_id, notes=notes.dump()))
            if old.is_committed_here and not old.is_copy:
                self._own = {path: entry} | self._own  # First, so that it is never the newest.
        else:
            self.add_files(path, suffixes)
        logger.log(
            logging.INFO if is_routine else logging.WARNING,
            "%s held a best checkpoint, and this save takes its name. It is kept as %s.",
            old.prefix,
            path,
        )

    def _free_path_for(self, old: Entry) -> str:
        """Such as `best-step-3`, in the layout that the old checkpoint has."""
        taken = {name.partition(".")[0] for name in self.run.listing.folders[""]}
        taken |= {path.partition("/")[0] for path in self._staged}
        position = old.position.replace(" ", "-") or "earlier"
        names = (f"best{n if n > 1 else ''}-{position}" for n in itertools.count(1))
        name = next(name for name in names if name not in taken)
        if not old.folder:
            return name
        return f"{name}/{name if old.name == old.folder else old.name}"

    def _prune(self, keep: Keep, by: Ranking | None) -> bool:
        """Delete what `keep` lets go, and return whether there was any."""
        keep = replace(keep, mode=by.mode) if by else keep
        expired = retention.expired(self.own, keep, self._will_be_sound)
        for entry in expired:
            if entry.relative_path not in self._staged:
                self.delete_expired(entry)
        return bool(expired)

    def _remove_unused_frozen(self) -> None:
        names = self.run.listing.names_starting_with("", "frozen-")
        unused = set(filter(layouts.is_frozen_file, names))
        # A manifest that cannot be read may refer to any of them.
        if not unused or any(entry.damage for entry in self._after.values()):
            return
        for entry in self._after.values():
            if entry.manifest and entry.manifest.frozen:
                unused.discard(layouts.frozen_file(entry.manifest.frozen.digest))
        for name in unused:
            with contextlib.suppress(OSError):  # The next commit tries again.
                self.directory.storage.remove((self.directory / name).path)

    def _new_record(self) -> list[str] | None:
        """The lines of the `checkpoint` record, or None if it is to stay as it is."""
        is_step = layouts.STEP_NAME.fullmatch
        lines = [entry.relative_path for entry in self.own if is_step(entry.relative_path)]
        if not lines and not any(map(is_step, self._staged)):
            return None
        current = journal.own_record(self.directory)
        if current is None:
            return None
        lines = self._foreign_lines() + lines
        return None if journal.dump_record(lines) == current else lines

    def _foreign_lines(self) -> list[str]:
        """The record's lines for other programs' checkpoints that stay."""
        foreign = {path for path, entry in self._after.items() if not entry.manifest}
        for path, suffixes in self._staged.items():
            if suffixes and layouts.MANIFEST not in suffixes:
                foreign.add(path)
        if foreign:
            with contextlib.suppress(CorruptCheckpointError):
                return [line for line in journal.read_record(self.directory) if line in foreign]
        return []


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def is_committed(directory: Location, save_id: str, path: str) -> bool:
    pending = journal.read_journal(directory)
    if pending and pending.save_id == save_id:
        return True
    try:
        manifest = read_manifest(directory / path)
    except CorruptCheckpointError:
        return False
    return manifest is not None and manifest.save_id == save_id


def recover(
    directory: Location, leftovers: Iterable[str] | None = None, *, must_record: bool = True
) -> list[str]:
    """Finish an interrupted commit, and clear what crashed saves left. Returns what it did.

    `leftovers` are names in the work folder. By default, they are all of its saves.
    """
    done, storage, work = [], directory.storage, layouts.work_folder(directory)
    if pending := journal.read_journal(directory):
        journal.redo(directory, pending, must_record=must_record)
        changed = some_of(pending.staged) or "the record"
        done.append(f"finished the interrupted commit of {changed}")
    for name in filter(SAVE_ID.match, work.list_dir() if leftovers is None else leftovers):
        if status := (work / name).stat():
            remove = storage.remove_tree if status.is_dir else storage.remove
            remove((work / name).path)
            done.append(f"removed the unfinished save {name}")
    for action in done:
        logger.info("%s: %s.", directory, action)
    return done
