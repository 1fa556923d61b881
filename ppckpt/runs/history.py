"""What one job knows of its directory: where it began, what it has seen there, and what is sound.

Saves that went on from one another share a branch, and retention stays within one. So a job that
did not go on from a directory's checkpoints saves on a new branch, and leaves them alone.
"""

import enum
import logging
import secrets
from collections.abc import Sequence

from ppckpt.errors import SaveError, some_of
from ppckpt.runs import order
from ppckpt.runs.entry import Entry
from ppckpt.runs.run import ManifestCache
from ppckpt.runs.soundness import Verdicts
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")


def new_run_id() -> str:
    """From the operating system: a save must not draw from the generators that training uses."""
    return secrets.token_hex(8)


def lies_in(location: Location, directory: Location) -> bool:
    """Whether a path is the directory or is below it, however either is spelt."""
    inner, outer = (f"{place.storage.canonical(place.path)}/" for place in (location, directory))
    return inner.startswith(outer)


class _Origin(enum.Enum):
    UNKNOWN = enum.auto()  # The job saves without having said how it began.
    SCRATCH = enum.auto()
    CHECKPOINT = enum.auto()


class History:
    def __init__(self) -> None:
        self.manifests: ManifestCache = {}
        self.verdicts = Verdicts()
        self.frozen_hashes: dict[str, str] = {}  # Of the frozen weights, at the last save.
        self._origin = _Origin.UNKNOWN
        self._resumed: Entry | None = None
        self._branch: str | None = None  # None until the first save after a start.
        self._seen: set[str] | None = None  # The ids of saves. None if the job has never looked.
        self._saved: set[str] = set()  # The ids of the job's own saves since its start.
        self._has_held_lock = False  # Without a break, since its last save.
        self._said: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return self._origin is _Origin.UNKNOWN and self._seen is None

    @property
    def resumed(self) -> Entry | None:
        """The checkpoint that the job last went on from."""
        return self._resumed

    def on_fresh_start(self, found: Sequence[Entry] | None) -> None:
        """Note that the job trains from the beginning, and what it `found`, if it looked."""
        self._begin(_Origin.SCRATCH, None, found)

    def on_resume(self, resumed: Entry, found: Sequence[Entry] | None) -> None:
        """Note where the job goes on from, and what it `found` in its directory, if it looked."""
        self._begin(_Origin.CHECKPOINT, resumed, found)

    def on_lock_released(self) -> None:
        self._has_held_lock = False

    def for_another_directory(self) -> "History":
        """A history that knows how the job began, and nothing of any directory."""
        other = History()
        other._begin(self._origin, self._resumed, None)
        return other

    def log_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)

    def branch_for(
        self, directory: Location, save_id: str, new: Sequence[Entry], own: Sequence[Entry]
    ) -> str:
        """Choose the branch for the `new` checkpoints of a save, in a run that holds `own`.

        Raises `SaveError` if the save would undo progress that another job has made meanwhile.
        """
        passed_over = self._passed_over(directory, new, own)
        if passed_over:
            logger.warning(
                "%s holds %s, which this job did not resume from. Retention leaves that job's "
                "checkpoints alone, but a save under the same name replaces any but the best.",
                directory,
                some_of(map(_with_position, reversed(passed_over)), 3),
            )
        starts_afresh = self._branch is None and self._origin is _Origin.SCRATCH
        if own and (passed_over or starts_afresh):
            self._branch = f"{own[-1].notes.run}.{new_run_id()}"
        elif self._branch is None:
            self._branch = self._continued_branch(own)
        self._seen = {save_id, *map(_save_id, own)}
        self._saved.add(save_id)
        self._has_held_lock = True
        return self._branch

    def builds_on(self, entry: Entry) -> bool:
        """Whether the job made this checkpoint, or went on from a point at or after it."""
        if _save_id(entry) in self._saved:
            return True
        if entry.is_copy or (entry.manifest and entry.notes.branch != self._branch):
            return False
        if self._resumed is None:
            return self._origin is _Origin.UNKNOWN
        return not order.is_ahead(entry, self._resumed)

    def _begin(self, origin: _Origin, resumed: Entry | None, found: Sequence[Entry] | None) -> None:
        self._origin, self._resumed = origin, resumed
        self._seen = None if found is None else set(map(_save_id, found))
        self._saved = set()
        self._branch = None
        self._has_held_lock = False

    def _continued_branch(self, own: Sequence[Entry]) -> str:
        resumed = self._resumed
        if resumed and resumed.manifest and _is_on_a_branch_of(resumed, own):
            return resumed.notes.branch
        return own[-1].notes.branch if own else new_run_id()

    def _passed_over(
        self, directory: Location, new: Sequence[Entry], own: Sequence[Entry]
    ) -> list[Entry]:
        """The checkpoints of other jobs that this one is about to save beside, unwarned."""
        meanwhile = [] if self._seen is None else self._saved_meanwhile(new, own)
        if self._branch is None and self._came_from_elsewhere(directory, own):
            return list(own)
        if self._seen is not None:
            return meanwhile
        if self._origin is _Origin.SCRATCH:
            return list(own)
        # The job has never looked. It is taken to go on from the newest, unless that is ahead.
        for entry in reversed(own):
            if order.lead(entry, new[0]) is not None:
                return [entry] if order.is_ahead(entry, new[0]) else []
        return []

    def _came_from_elsewhere(self, directory: Location, own: Sequence[Entry]) -> bool:
        """Whether the job resumed a checkpoint that is no part of this run's training."""
        resumed = self._resumed
        if resumed is None or any(entry.digest == resumed.digest for entry in own):
            return False
        if not lies_in(resumed.prefix, directory):
            return True
        # It lies in the run: another program's checkpoint, a copy, or a save that is gone by now.
        return bool(resumed.manifest) and not _is_on_a_branch_of(resumed, own)

    def _saved_meanwhile(self, new: Sequence[Entry], own: Sequence[Entry]) -> list[Entry]:
        assert self._seen is not None
        unseen = [entry for entry in own if _save_id(entry) not in self._seen]
        # A job may save `best_model` through one object and its steps through another.
        kinds = {entry.series or entry.relative_path for entry in new}
        same_kind = [entry for entry in unseen if (entry.series or entry.relative_path) in kinds]
        if ahead := [entry for entry in same_kind if order.is_ahead(entry, new[0])]:
            raise SaveError(
                f"this job is at {new[0].position}, and another has meanwhile saved "
                f"{_with_position(ahead[-1])} there. Resume from that, or give this job its own "
                "directory"
            )
        if self._has_held_lock:  # Then this process made them.
            return []
        return [e for e in unseen if e.series in kinds or order.is_ahead(e, new[0])]


def _is_on_a_branch_of(entry: Entry, others: Sequence[Entry]) -> bool:
    return any(other.notes.branch == entry.notes.branch for other in others)


def _save_id(entry: Entry) -> str:
    return entry.manifest.save_id if entry.manifest else ""


def _with_position(entry: Entry) -> str:
    return f"{entry.relative_path} ({entry.position})" if entry.position else entry.relative_path
