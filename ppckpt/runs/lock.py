"""One job writes to a directory at a time. Readers never come here."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from ppckpt.concurrency import signals_deferred
from ppckpt.errors import SaveError
from ppckpt.formats.manifest import SAVE_ID
from ppckpt.processes import ancestors, at_fork
from ppckpt.projects import layouts
from ppckpt.runs.checkpoint import writing
from ppckpt.storage import Location, Lock, LockHeldError

WRITER_LOCK = "writer.lock"
# Held between saves by jobs that save through plain functions, and so never say that they are done.
CLAIM_LOCK = "claim.lock"


@dataclass
class _Held:
    lock: Lock
    users: int = 0
    turn: threading.RLock = field(default_factory=threading.RLock)
    in_turn: bool = False
    # What earlier jobs left in the work folder. All that comes later is this job's own.
    leftovers: list[str] | None = None


_held: dict[tuple[int, object, str], _Held] = {}
_guard = threading.RLock()  # Re-entrant, because the garbage collector can release at any point.


def _after_fork() -> None:
    global _guard
    _guard = threading.RLock()


at_fork(after_in_child=_after_fork)


class _Share:
    """One user's share of a lock that the whole process holds. It ends when it is dropped."""

    def __init__(self, location: Location) -> None:
        key = (os.getpid(), location.storage, location.storage.canonical(location.path))
        with _guard:
            self.held = _held.get(key) or _Held(location.storage.lock(location.path))
            self.held.users += 1
            _held[key] = self.held
        self.release = weakref.finalize(self, _release, key)


def _release(key: tuple[int, object, str]) -> None:
    with _guard:
        held = _held[key]
        held.users -= 1
        if not held.users and key[0] == os.getpid():
            del _held[key]
            with contextlib.suppress(OSError):
                held.lock.release()


class RunLock:
    """The right to change a directory, until `release` or the end of the process."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._work = layouts.work_folder(directory)
        with self._with_clear_errors():
            directory.storage.make_dirs(self._work.path)
            self._share = _Share(self._work / WRITER_LOCK)
            try:
                if self._share.held.leftovers is None:
                    self._share.held.leftovers = list(filter(SAVE_ID.match, self._work.list_dir()))
                if (self._work / CLAIM_LOCK).is_file():
                    self.claim()
            except BaseException:
                self.release()
                raise

    def claim(self) -> object:
        """Keep other jobs out for as long as the result lives, even after `release`."""
        with self._with_clear_errors():
            try:
                return _Share(self._work / CLAIM_LOCK)
            except LockHeldError as error:
                # A script that saves first weights and then starts training is one job.
                if error.host == socket.gethostname() and error.pid in set(ancestors()):
                    return None
                raise

    @contextlib.contextmanager
    def turn(self, *, defer_signals: bool = True) -> Iterator[None]:
        """Writers within one process take turns. A signal handler's save gets the next one."""
        held = self._share.held
        with signals_deferred() if defer_signals else contextlib.nullcontext(), held.turn:
            if held.in_turn:
                raise SaveError(f"a commit to {self.directory} is under way in this very thread")
            try:
                held.in_turn = True
                self.check()
                yield
            finally:
                held.in_turn = False

    def take_leftovers(self) -> list[str]:
        held = self._share.held
        names, held.leftovers = held.leftovers or [], []
        return names

    def check(self) -> None:
        with self._with_clear_errors():
            self.directory.storage.make_dirs(self._work.path)
            self._share.held.lock.check()

    def take_back(self) -> None:
        """Take the lock again if it was lost and is free. Call it before anything is staged."""
        with self._with_clear_errors():
            self._share.held.lock.take_back()

    def release(self) -> None:
        self._share.release()

    @contextlib.contextmanager
    def _with_clear_errors(self) -> Iterator[None]:
        try:
            with writing(self.directory):
                yield
        except LockHeldError as error:
            raise SaveError(
                f"Another job is writing to {self.directory} ({error}). Stop that job, or give "
                "this one its own directory."
            ) from None
