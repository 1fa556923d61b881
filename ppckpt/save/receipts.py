"""How ranks report to rank 0, and learn the outcome, through files in the run directory.

No collective waits on a disk, so a slow rank cannot trip a collective's timeout, and a background
thread can take part. A rank waits by listing a folder, and opens only what it has seen listed: NFS
remembers for up to a minute that a name was absent.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ppckpt.concurrency import poll
from ppckpt.errors import CheckpointError, SaveError, some_of
from ppckpt.formats.checksums import digest
from ppckpt.formats.pickles.indexed import Fingerprint
from ppckpt.runs.fan_out import map_files
from ppckpt.save.draft import Draft, Sample, Samples
from ppckpt.storage import Location
from ppckpt.tensors.pieces import Piece

_FAILED = ".failed"
# What a rank wrote just before it ended may take a moment to show on another host.
_LAST_WORDS_SECONDS = 3.0
_DETAILS_AT_ONCE = 256

Stopped = Callable[[], Collection[int]]  # Gives the ranks whose process has ended.


class NoOutcomeError(SaveError):
    """Rank 0 has neither committed a save nor reported its failure."""


@dataclass(frozen=True)
class Receipt:
    """What a rank reports of each save. Its size does not depend on the model's."""

    names: list[str]
    step: int | None
    members: dict[str, Fingerprint] = field(default_factory=dict)
    pieces_hash: str | None = None  # None if it wrote no pieces.
    sample_hashes: dict[str, str] = field(default_factory=dict)  # By group of replicas.
    failure: str | None = None


@dataclass(frozen=True)
class Details:
    """What a receipt's hashes stand for, as JSON. Rank 0 reads it only for a hash that is new."""

    pieces_text: bytes
    samples_text: bytes

    def pieces(self) -> list[Piece]:
        return [Piece.from_json(fields) for fields in json.loads(self.pieces_text)]

    def samples(self) -> Samples:
        return {
            group: {key: Sample(*fields) for key, fields in samples.items()}
            for group, samples in json.loads(self.samples_text).items()
        }


Report = tuple[Receipt, Details]


def report_of(draft: Draft, members: dict[str, Fingerprint]) -> Report:
    """This rank's report of a draft whose files it has written."""
    details = Details(json.dumps(draft.pieces).encode(), json.dumps(draft.samples).encode())
    pieces_hash = digest(details.pieces_text) if draft.pieces else None
    sample_hashes = {
        group: digest(json.dumps(samples, sort_keys=True).encode())
        for group, samples in draft.samples.items()
    }
    return Receipt(draft.names, draft.step, members, pieces_hash, sample_hashes), details


class Reports:
    """All ranks' reports of one save, as rank 0 has them."""

    def __init__(self, staging: Location, own: Report, others: list[Receipt]) -> None:
        self.receipts = [own[0], *others]
        self._staging = staging
        self._own_details = own[1]

    def details(self, rank: int) -> Details:
        if rank == 0:
            return self._own_details
        receipt = self.receipts[rank]
        if not (receipt.pieces_hash or receipt.sample_hashes):
            return Details(b"[]", b"{}")
        file = (self._staging / _details_name(rank)).open()
        return Details(*bytes(file.read(0, file.size)).split(b"\n"))

    def pieces_by_rank(self) -> Iterator[list[Piece]]:
        """It holds only a few ranks' lists at a time."""
        ranks = range(len(self.receipts))
        for start in ranks[::_DETAILS_AT_ONCE]:
            some = ranks[start : start + _DETAILS_AT_ONCE]
            for details in map_files(self._staging, self.details, some):
                yield details.pieces()


def _this_process() -> list[Any]:
    return [socket.gethostname(), os.getpid()]


def _receipt_name(rank: int) -> str:
    return f".receipt-{rank}"


def _details_name(rank: int) -> str:
    return f".details-{rank}"


def _write(location: Location, value: Any) -> None:
    location.storage.replace(location.path, json.dumps(value).encode())


def _read(location: Location) -> Any:
    return json.loads(location.read_small() or b"null")


class _DeathWatch:
    """Tells when a rank's process has been gone for so long that nothing more will come from it."""

    def __init__(self, stopped: Stopped) -> None:
        self._stopped = stopped
        self._since: dict[int, float] = {}

    def cause_among(self, ranks: list[int]) -> str | None:
        """The cause to give up, if one of these ranks is dead."""
        now, stopped = time.monotonic(), self._stopped() if ranks else ()
        gone = (rank for rank in ranks if rank in stopped)
        dead = [r for r in gone if now - self._since.setdefault(r, now) >= _LAST_WORDS_SECONDS]
        return f"rank {some_of(dead)} died. Its log says why; restart the job" if dead else None


def send_receipt(
    staging: Location, rank: int, receipt: Receipt, details: Details | None = None
) -> None:
    staging.storage.make_dirs(staging.path)
    if details and (receipt.pieces_hash or receipt.sample_hashes):
        text = details.pieces_text + b"\n" + details.samples_text
        staging.storage.replace((staging / _details_name(rank)).path, text)
    _write(staging / _receipt_name(rank), vars(receipt))


def collect_receipts(
    staging: Location, world_size: int, timeout: float, stopped: Stopped
) -> list[Receipt]:
    """The receipts of ranks 1 and up. Raises as soon as one of them has failed or died."""
    arrived: dict[int, Receipt] = {}
    missing, deaths = list(range(1, world_size)), _DeathWatch(stopped)

    def read(rank: int) -> None:
        fields = _read(staging / _receipt_name(rank))
        members = {suffix: Fingerprint(*pair) for suffix, pair in fields["members"].items()}
        arrived[rank] = Receipt(**fields | {"members": members})
        if failure := arrived[rank].failure:
            raise SaveError(f"on rank {rank}, {failure}")

    def all_arrived() -> bool | None:
        listing = staging.list_dir() if missing else {}
        map_files(staging, read, [rank for rank in missing if _receipt_name(rank) in listing])
        missing[:] = [rank for rank in missing if rank not in arrived]
        if cause := deaths.cause_among(missing):
            raise SaveError(cause)
        return None if missing else True

    if not poll(all_arrived, timeout):
        raise SaveError(
            f"rank {some_of(missing)} did not report within {timeout:g} s. Every rank must make "
            "every save; if the disk is that slow, raise rank_timeout"
        )
    return [arrived[rank] for rank in range(1, world_size)]


def announce_failure(staging: Location, message: str, *, abandoned: bool) -> bool:
    """With `abandoned`, nothing needs the staged files. False if the note cannot be written."""
    with contextlib.suppress(OSError, CheckpointError):
        _write(staging + _FAILED, [message, abandoned, _this_process()])
        return True
    return False


def is_own_announcement(location: Location) -> bool:
    """Whether it is this process's note of a failure, which a slow rank may not have seen yet."""
    with contextlib.suppress(ValueError, LookupError, TypeError):  # Then it is not ours.
        return location.name.endswith(_FAILED) and _read(location)[2] == _this_process()
    return False


def raise_if_announced(staging: Location, work: Mapping[str, object]) -> None:
    """Raise rank 0's error, if `work`, the listing of the work folder, has it."""
    if staging.name + _FAILED in work and (note := _read(staging + _FAILED)):
        message, is_abandoned, _ = note
        if is_abandoned:
            with contextlib.suppress(OSError):  # What this rank wrote after rank 0 had cleared up.
                staging.storage.remove_tree(staging.path)
        raise SaveError(message)


def await_outcome(staging: Location, timeout: float, stopped: Stopped) -> None:
    """Wait until rank 0 is done with the save. Raises `NoOutcomeError` if it never will be."""
    deaths = _DeathWatch(stopped)

    def is_done() -> bool | None:
        work = staging.parent.list_dir()  # The staging folder's own listing grows with the ranks.
        raise_if_announced(staging, work)
        if staging.name not in work:
            return True
        if cause := deaths.cause_among([0]):
            raise NoOutcomeError(cause)
        return None

    if not poll(is_done, timeout):
        raise NoOutcomeError(
            f"rank 0 did not commit it within {timeout:g} s. Every rank must make every save; if "
            "the disk is that slow, raise rank_timeout"
        )


def names_in_work_folder(staging: Location) -> list[str]:
    return [staging.name, staging.name + _FAILED]
