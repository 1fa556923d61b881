"""Writes drafts into a run directory and commits them, alone or as one of several ranks."""

import contextlib
import functools
import logging
import time
from dataclasses import replace

from ppckpt.concurrency import RANK_TIMEOUT, poll, run_jobs
from ppckpt.errors import CheckpointError, SaveError, some_of
from ppckpt.formats.checksums import digest
from ppckpt.formats.manifest import Manifest, packed_if_large
from ppckpt.formats.pickles.indexed import Fingerprint, write_indexed
from ppckpt.projects import layouts
from ppckpt.runs import commit
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.entry import Entry, entry_from
from ppckpt.runs.files import read_manifest
from ppckpt.runs.history import History
from ppckpt.runs.lock import RunLock
from ppckpt.runs.retention import Keep, has_rules
from ppckpt.runs.run import list_run
from ppckpt.save import frozen, receipts, replicas
from ppckpt.save.draft import Draft, Member
from ppckpt.save.receipts import Receipt, Report, Reports
from ppckpt.storage import Location, Writable
from ppckpt.tensors import pieces
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import ShardedTensor

logger = logging.getLogger("ppckpt")

_VISIBLE_SECONDS = 10.0  # How long a commit may take to show on another host.

# The split tensors of this process's last save, by the hash of all ranks' pieces.
_last_assembled: dict[str, tuple[ShardedTensor, ...]] = {}


class Writer:
    """Rank 0 owns the directory and commits. The others write their own file and report."""

    def __init__(
        self,
        directory: Location,
        keep: Keep | None = None,
        *,
        history: History | None = None,
        rank: int = 0,
        world_size: int = 1,
        timeout: float = RANK_TIMEOUT,
        stopped: receipts.Stopped = tuple,
    ) -> None:
        self.directory = directory
        self.history = history or History()
        self._keep = keep or Keep()
        self._rank = rank
        self._world_size = world_size
        self._timeout = timeout
        self._lock: RunLock | None = None
        self._stopped = stopped
        self._to_clear: list[str] = []  # What failed saves may have left in the work folder.

    def take_lock(self) -> RunLock:
        if self._lock is None:
            self._lock = RunLock(self.directory)
        return self._lock

    def release(self) -> None:
        if self._lock is not None:
            self.history.on_lock_released()
            self._lock.release()
            self._lock = None

    def write(self, draft: Draft, save_id: str, started: float) -> Checkpoint:
        """Returns the checkpoint of the draft's first name, once it is durable."""
        saved = (
            self._write_as_follower(draft, save_id)
            if self._rank
            else self._write_as_leader(draft, save_id)
        )
        checkpoint = Checkpoint(saved, save_seconds=time.perf_counter() - started)
        if not self._rank:
            logger.info(
                "Saved %s to %s (%.1f MB, %.2f s).",
                ", ".join(draft.names),
                self.directory,
                checkpoint.size / 1e6,
                checkpoint.save_seconds,
            )
        return checkpoint

    def _write_as_leader(self, draft: Draft, save_id: str) -> Entry:
        staging = layouts.staging_folder(self.directory, save_id)
        lock = self.take_lock()
        try:
            lock.take_back()
            with lock.turn():
                self._clear(lock.take_leftovers(), save_id)
            draft, shared = frozen.split_off(draft, self.directory, self.history, staging)
            own = self._stage(draft, save_id)
            others = receipts.collect_receipts(
                staging, self._world_size, self._timeout, self._stopped
            )
            manifest = self._manifest(draft, save_id, Reports(staging, own, others))
            return self._commit(draft, replace(manifest, frozen=shared))
        except BaseException as error:
            failure = self._give_up(draft, staging, error)
            if isinstance(error, Exception):
                raise failure from error
            raise

    def _clear(self, leftovers: list[str], save_id: str) -> None:
        """Remove what earlier jobs left. This job's other ranks may be staging the next save."""
        work, run_id = layouts.work_folder(self.directory), save_id.partition("-")[0]
        names = [name for name in leftovers if not name.startswith(run_id)]
        if self._world_size == 1:
            names = [name for name in names if not receipts.is_own_announcement(work / name)]
        commit.recover(self.directory, names)

    def _write_as_follower(self, draft: Draft, save_id: str) -> Entry:
        staging = layouts.staging_folder(self.directory, save_id)
        prefix = self.directory / draft.names[0]
        try:
            receipts.send_receipt(staging, self._rank, *self._stage(draft, save_id))
        except BaseException as error:
            with contextlib.suppress(OSError):
                for name in draft.names:  # Makes room for the receipt on a full disk.
                    own = staging / name + layouts.rank_suffix(self._rank)
                    staging.storage.remove(own.path)
                receipt = Receipt(draft.names, draft.step, failure=_cause(error))
                receipts.send_receipt(staging, self._rank, receipt)
            if not isinstance(error, Exception):
                raise
            with contextlib.suppress(OSError):  # Rank 0's failure may be the cause of this one.
                receipts.raise_if_announced(staging, staging.parent.list_dir())
            raise failed_save(
                prefix, SaveError(f"on rank {self._rank}, {_cause(error)}")
            ) from error
        try:
            return self._await_commit(draft, staging)
        except OSError as error:
            raise failed_save(prefix, error, "may not be saved") from error

    def _await_commit(self, draft: Draft, staging: Location) -> Entry:
        prefix, save_id = self.directory / draft.names[0], staging.name

        def committed_entry() -> Entry | None:
            # Files change under this look, and the old checkpoint may be damaged.
            with contextlib.suppress(CheckpointError):
                manifest = read_manifest(prefix)
                if manifest and manifest.save_id == save_id:
                    return entry_from(prefix, manifest)
            found = list_run(self.directory, self.history.manifests).found
            if any(save_id in item.notes.shared for item in found):  # Rank 0 has replaced it since.
                return Entry(prefix, time.time(), None, None, draft.step, draft.metrics, size=0)
            receipts.raise_if_announced(staging, staging.parent.list_dir())
            return None

        # Rank 0 may itself wait a whole timeout for a third rank.
        try:
            receipts.await_outcome(staging, 2 * self._timeout, self._stopped)
        except receipts.NoOutcomeError as error:
            raise failed_save(prefix, error, "may not be saved") from None
        saved = poll(committed_entry, min(_VISIBLE_SECONDS, self._timeout))
        if saved is None:
            cause = SaveError("its staged files were removed, and rank 0's log says why")
            raise failed_save(prefix, cause, "may not be saved")
        return saved

    def _stage(self, draft: Draft, save_id: str) -> Report:
        """Write this rank's files into the staging folder."""
        staging = layouts.staging_folder(self.directory, save_id)
        if draft.failure:
            raise draft.failure
        draft.check_finite()
        storage, fingerprints = staging.storage, {}
        first, *further = prefixes = [staging / name for name in draft.names]
        for folder in {prefix.parent for prefix in prefixes}:
            storage.make_dirs(folder.path)
        layouts.check_distinct(self.directory, draft.names, ())
        for suffix, member in draft.members.items():

            def fill(output: Writable, member: Member = member) -> Fingerprint:
                return write_indexed(output, member.encoded, save_id, member.meta)

            path = layouts.file_of(first, suffix).path
            fingerprints[suffix] = storage.write(path, fill)
            copies = (layouts.file_of(prefix, suffix).path for prefix in further)
            run_jobs([functools.partial(storage.copy, path, copy) for copy in copies])
        return receipts.report_of(draft, fingerprints)

    def _manifest(self, draft: Draft, save_id: str, reports: Reports) -> Manifest:
        """Check the ranks' reports, and make the manifest. The commit gives it its place."""
        all_receipts = reports.receipts
        for rank, receipt in enumerate(all_receipts):
            if (receipt.names, receipt.step) != (draft.names, draft.step):
                raise SaveError(
                    f"rank {rank} is saving {', '.join(receipt.names)} at step {receipt.step}, and "
                    f"rank 0 is at step {draft.step}. Every rank must make the same saves"
                )
        sharded = assemble(reports)
        written = {".".join(t.key[1:]) for t in sharded if t.key[0] != "optimizer"}
        if unknown := [key for key in draft.declared_shards if without_rank(key) not in written]:
            raise SaveError(f"shards names {some_of(unknown)}, which no rank's model has")
        hashes = [receipt.sample_hashes for receipt in all_receipts]
        for warning in replicas.compare(hashes, lambda rank: reports.details(rank).samples()):
            self.history.log_once(logging.WARNING, warning)
        members = {suffix: found for each in all_receipts for suffix, found in each.members.items()}
        world_size = len(all_receipts)
        return Manifest(save_id, 0, 0.0, draft.step, draft.metrics, world_size, members, sharded)

    def _commit(self, draft: Draft, manifest: Manifest) -> Entry:
        lock = self.take_lock()
        with lock.turn():
            # Every rank has reported, so each is done with the saves that failed before.
            commit.recover(self.directory, self._to_clear)
            self._to_clear = []
            change = commit.Change(self.directory, manifest.save_id, self.history)
            if manifest.frozen:
                change.add_frozen(manifest.frozen)
            keep = replace(self._keep, metric=self._keep.metric or draft.main_indicator)
            added = change.add_save(draft.names, manifest, draft.epoch, keep)
            lock.check()
            change.commit()
            if has_rules(self._keep) or manifest.metrics:
                with contextlib.suppress(OSError):  # Retention would then read it again.
                    for entry in added.values():
                        self.history.verdicts.note(self.directory, entry, True)
        return added[draft.names[0]]

    def _give_up(self, draft: Draft, staging: Location, error: BaseException) -> SaveError:
        """Tell the other ranks, and clear what was staged unless a journal needs it."""
        storage, outcome, abandoned = staging.storage, "may not be saved", False
        with contextlib.suppress(OSError, CheckpointError):
            if commit.is_committed(self.directory, staging.name, draft.names[0]):
                outcome = "is saved, but its files are not all in place until the next save"
            else:
                outcome = "was not saved"
                # Were a failed journal write to surface after a crash, it would need the files.
                storage.sync_dir(staging.parent.path)
                abandoned = True
        failure = failed_save(self.directory / draft.names[0], error, outcome)
        announce = functools.partial(receipts.announce_failure, staging, str(failure))
        is_announced = self._world_size == 1 or announce(abandoned=abandoned)
        if abandoned:
            with contextlib.suppress(OSError):
                storage.remove_tree(staging.path)
        if not is_announced:  # There may be room now.
            announce(abandoned=abandoned)
        self._to_clear += receipts.names_in_work_folder(staging)
        return failure


def assemble(reports: Reports) -> tuple[ShardedTensor, ...]:
    """Join the ranks' pieces. They are read and checked only when they have changed."""
    hashes = [receipt.pieces_hash for receipt in reports.receipts]
    if not any(hashes):
        return ()
    key = digest(repr(hashes).encode())
    tensors = _last_assembled.get(key)
    if tensors is None:
        tensors = packed_if_large(pieces.assemble(reports.pieces_by_rank()))
        _last_assembled.clear()
        _last_assembled[key] = tensors
    return tensors


def failed_save(
    prefix: Location, error: BaseException, outcome: str = "was not saved"
) -> SaveError:
    return SaveError(f"{prefix} {outcome}: {_cause(error)}. No checkpoint was lost.")


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error).removesuffix(".")
    if isinstance(error, MemoryError):
        return "out of memory. Free some, and save again"
    if isinstance(error, OSError):
        return f"{error}. Check the free space and the permissions, and save again"
    if not isinstance(error, Exception):
        return f"it was interrupted ({type(error).__name__})"
    return f"{type(error).__name__}: {error}"
