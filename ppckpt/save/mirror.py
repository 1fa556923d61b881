"""Keeps a second, slower directory up to date with a run, on a thread of its own."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator

from ppckpt.cli.terminal import progress_bar
from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    SaveError,
)
from ppckpt.formats.contents import readable
from ppckpt.runs import lookup, order, replicas
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import History, lies_in
from ppckpt.runs.progress import Advance
from ppckpt.runs.replicas import Listed, Replicator
from ppckpt.runs.retention import Keep
from ppckpt.save import background
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")

_FIRST_PAUSE_SECONDS = 0.5  # After a failure. It doubles with each further one.
_LONGEST_PAUSE_SECONDS = 30.0
_POLL_SECONDS = 0.05

# A job may have several Sessions for one run, and they share one thread.
_mirrors: weakref.WeakValueDictionary[tuple[object, ...], "Mirror"] = weakref.WeakValueDictionary()


def mirror_of(
    run: Location, target: Location, keep: Keep, timeout: float, replicator: Replicator = replicas
) -> "Mirror":
    if lies_in(run, target) or lies_in(target, run):
        raise ConfigError(
            f"The mirror {target} and the run {run} lie in one another. Name a directory on "
            "another disk, or a URL, for the mirror."
        )
    mirror = _mirrors.setdefault(
        (os.getpid(), run, target, replicator), Mirror(run, target, replicator)
    )
    mirror.keep, mirror.timeout = keep, timeout
    return mirror


class Mirror:
    """Follows the run on the local disk. Only rank 0 uses it.

    Attributes:
        keep: The retention for the mirror.
        timeout: For how many seconds `wait` waits.
    """

    def __init__(self, run: Location, target: Location, replicator: Replicator) -> None:
        self.run = run
        self.target = target
        self.keep = Keep()
        self.timeout = 0.0
        self._replicator = replicator
        self._history = History()  # Of the target.
        self._known: set[str] = set()  # The digests of the saves that this job has seen.
        self._should_hold_saves = False  # If so, an empty target may be an unmounted volume.
        self._guard = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        # The mirror is up to date when it has caught up with as many requests as were made.
        self._requests = self._caught_up_with = 0
        self._failure: Exception | None = None
        self._copied_bytes = self._bytes_to_copy = 0

    def fetch(self) -> bool:
        """Bring the mirror's newest sound checkpoint here if it is the newer, and say if it was."""
        with readable(self.run):
            local = self._replicator.list_saves(self.run)
        try:
            with readable(self.target):
                remote = self._replicator.list_saves(self.target, self._history)
        except CheckpointError as error:
            if local.is_empty:
                raise CheckpointError(
                    f"{self.run} is empty and its mirror is out of reach, so nothing tells whether "
                    f"there is a run to resume. {error}"
                ) from error
            logger.warning("Resuming without the mirror, which may be further on. %s", error)
            return False
        self._known.update(entry.digest for entry in remote.own)
        if self._fetch_newest(remote, local):
            return True
        if local.is_empty:
            self._check_holds_no_run()
            self._warn_if_unmounted()
        elif local.own:
            self._should_hold_saves = True
            self.request()  # The last job may have ended before the mirror had caught up.
        return False

    def note_start(self, *, is_fresh: bool) -> None:
        """For a job that does not resume the newest. If it names another, it rolls both back."""
        with contextlib.suppress(CheckpointError), readable(self.target):  # A copy reports it.
            remote = self._replicator.list_saves(self.target, self._history)
            if not is_fresh:
                self._known.update(entry.digest for entry in remote.own)
            elif remote.own:
                logger.warning(
                    "Starting from scratch, but the mirror %s already holds a run, and gets no "
                    "copy until this job has overtaken it. To go on with that run, set "
                    "Global.auto_resume to true.",
                    self.target,
                )

    def holds_a_run(self) -> bool:
        """Say whether the mirror has saves. One that is out of reach has none that can be seen."""
        with contextlib.suppress(CheckpointError), readable(self.target):
            return bool(self._replicator.list_saves(self.target, self._history).own)
        return False

    def request(self) -> None:
        """Have the mirror catch up with what is committed now. It returns at once."""
        background.wait_at_exit(self)
        with self._guard:
            self._requests += 1
            self._start_thread()

    @property
    def is_behind(self) -> bool:
        return self._caught_up_with < self._requests

    def wait(self) -> None:
        """Block until the mirror has caught up. Raises `SaveError` if that takes too long."""
        if self.is_behind:
            self._wake.set()
            self._wait_with_progress_bar()
        with self._guard:
            has_failed, self._caught_up_with = self.is_behind, self._requests
        if has_failed:
            cause = self._failure or "The copy is still going on."
            raise SaveError(
                f"The last checkpoint did not reach the mirror {self.target} within "
                f"{self.timeout:g} s, and is only in {self.run}. {cause} To copy it, run: ppckpt "
                f"cp {self.run} {self.target}"
            )

    def _fetch_newest(self, remote: Listed, local: Listed) -> bool:
        """Copy what the local run lacks, if the mirror is ahead. Returns whether it was."""
        if not remote.own:
            return False
        local_newest = next(filter(self._replicator.is_sound, reversed(local.own)), None)
        for entry in reversed(remote.own):
            if entry.damage:
                logger.warning("Passing over a damaged checkpoint. %s", entry.damage)
            elif local_newest and not replicas.is_newer(entry, local_newest):
                return False
            elif self._copy_here(entry, is_newest=True):
                logger.info("Fetched %s from the mirror %s.", entry.relative_path, self.target)
                # The best comes too, so that retention here knows what it has to beat.
                for other in replicas.worth_copying(remote.own, self.keep)[1:]:
                    if other is not entry and not replicas.holds(local.own, other):
                        self._copy_here(other, is_newest=False)
                return True
        return False

    def _copy_here(self, entry: Entry, *, is_newest: bool) -> bool:
        """Returns False for a damaged one. Nothing is pruned before the job has resumed."""
        keep = Keep(metric=self.keep.metric, mode=self.keep.mode)
        try:
            with readable(entry.prefix):
                self._replicator.replicate(
                    entry, self.run, keep, History(), progress_bar, is_newest=is_newest
                )
        except CorruptCheckpointError as error:
            logger.warning("Passing over a damaged checkpoint. %s", error)
            return False
        return True

    def _check_holds_no_run(self) -> None:
        with readable(self.target):
            traces = lookup.traces(self.target)
        if traces:
            raise CorruptCheckpointError(
                f"{self.run} is empty, and its mirror {self.target} holds what look like "
                f"checkpoints (such as {traces[0]}), but no sound one that ppckpt saved. Name one "
                "in Global.checkpoints, or give this job another mirror."
            )

    def _warn_if_unmounted(self) -> None:
        """A volume that is not mounted looks like a mirror that has no run yet."""
        if "://" in self.target.path:
            return
        mount_point = self.target if self.target.is_dir() else self.target.parent
        if not lies_in(self.run, mount_point) and not mount_point.list_dir():
            logger.warning(
                "Starting a new run, since the mirror %s has none. %s is missing or empty. If it "
                "belongs on another volume, stop this job and mount that.",
                self.target,
                mount_point,
            )

    def _start_thread(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._follow, name="ppckpt-mirror", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python is exiting. `wait` then copies.
                thread.start()
                self._thread = thread

    def _follow(self) -> None:
        """Copy until the mirror has caught up, however often it fails."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            with self._guard:
                if not self.is_behind:
                    self._thread = None
                    return
            self._wake.clear()
            if self._try_to_catch_up():
                pause = _FIRST_PAUSE_SECONDS
            else:
                self._wake.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _try_to_catch_up(self) -> bool:
        requests = self._requests
        try:
            is_complete = self._copy_what_is_new()
        except Exception as error:
            if self._failure is None:
                logger.warning(
                    "The mirror %s is falling behind. Training goes on, and it will be tried "
                    "again. %s",
                    self.target,
                    error,
                )
            self._failure = error
            return False
        if self._failure:
            logger.warning("The mirror %s works again.", self.target)
        self._failure = None
        if is_complete:
            with self._guard:
                self._caught_up_with = max(self._caught_up_with, requests)
        return True

    def _copy_what_is_new(self) -> bool:
        """Returns False if a later save got in the way, so that it has to look again."""
        local = self._replicator.list_saves(self.run)
        remote = self._replicator.list_saves(self.target, self._history)
        self._known.update(entry.digest for entry in local.own)
        if remote.is_empty and self._should_hold_saves:
            logger.warning(
                "The mirror %s has none of this run's earlier checkpoints, and is being filled "
                "afresh. If it belongs on another volume, check that that is mounted.",
                self.target,
            )
        self._should_hold_saves = not remote.is_empty
        wanted = replicas.worth_copying(local.own, self.keep)
        if wanted and remote.own:
            self._check_not_overtaken(wanted[0], remote.own[-1])
        whole = list(filter(remote.has_every_file, remote.own))
        lacking = [entry for entry in wanted if not replicas.holds(whole, entry)]
        self._copied_bytes, self._bytes_to_copy = 0, sum(entry.size or 0 for entry in lacking)
        is_complete = True
        for entry in lacking:
            is_newest = entry is wanted[0]
            try:
                self._replicator.replicate(
                    entry, self.target, self.keep, self._history, self._count, is_newest=is_newest
                )
                self._should_hold_saves = True
            except CheckpointNotFoundError:
                is_complete = False
            except CorruptCheckpointError as error:
                if is_newest:
                    raise
                self._history.log_once(logging.WARNING, f"The mirror leaves this out. {error}")
        return is_complete

    def _check_not_overtaken(self, ours: Entry, theirs: Entry) -> None:
        if theirs.digest not in self._known and order.is_ahead(theirs, ours):
            raise SaveError(
                f"It holds {theirs.relative_path} at {theirs.position}, which this job did not "
                f"resume from, and this job is only at {ours.position}. Start it again with "
                "auto_resume to go on from there, or give it a mirror of its own."
            )

    @contextlib.contextmanager
    def _count(self, title: str, total: int) -> Iterator[Advance]:
        def advance(count: int) -> None:
            if title.startswith("Copying"):
                self._copied_bytes += count

        yield advance

    def _wait_with_progress_bar(self) -> None:
        deadline, shown = time.monotonic() + self.timeout, 0
        logger.info("Waiting for the last checkpoint to reach the mirror %s.", self.target)
        with progress_bar(f"Mirroring to {self.target}", self._bytes_to_copy) as advance:
            while self.is_behind and time.monotonic() < deadline:
                if self._thread is None:
                    self._try_to_catch_up()
                elif self._failure:
                    self._wake.set()  # The end is near, so it should not pause for long.
                time.sleep(_FIRST_PAUSE_SECONDS if self._failure else _POLL_SECONDS)
                copied = self._copied_bytes
                advance(copied - shown)
                shown = copied
