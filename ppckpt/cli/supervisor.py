"""Looks after the command of `ppckpt run`: its signals, its exit status and its restarts."""

import contextlib
import json
import logging
import os
import shutil
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppckpt import run_events
from ppckpt.cli.command import FORWARDED_SIGNALS, Command, guarded, send_signal
from ppckpt.processes import STOP_SIGNALS, is_running

logger = logging.getLogger("ppckpt")

PREEMPTED = 75

_POLL_SECONDS = 0.05
# How long a launcher or PaddleX gets to end by itself, once its trainers have stopped.
_PARENTS_SECONDS = 5.0
# How long what outlives the command gets between SIGTERM and SIGKILL. After a request to stop, it
# may be a script that is saving. A trainer that reports to us gets all the time that it needs.
_LEFTOVER_SECONDS = 1.0
_LEFTOVER_SECONDS_ON_STOP = 30.0
_DYING_SECONDS = 60.0  # A killed process may hang in a driver, or belong to another user.


def supervise(
    words: Sequence[str], environment: Mapping[str, str], restarts: int, has_keys: bool
) -> int:
    """Run a command, up to `restarts` times more if it crashes, and return its last status.

    A negative status is the signal that ended it. Raises `OSError` if it cannot start.
    """
    folder = Path(tempfile.mkdtemp(prefix="ppckpt-run-"))
    events = _Events(folder / "events")
    files = filter(None, [environment.get(run_events.FILES_VARIABLE), str(events.path)])
    environment = {**environment, run_events.FILES_VARIABLE: os.pathsep.join(files)}

    def clean_up() -> None:
        events.read()
        events.delete_unfinished_files()
        shutil.rmtree(folder, ignore_errors=True)

    with guarded(str(events.path), clean_up), _signals_queued() as signals:
        status = _run_with_restarts(words, environment, restarts, events, signals)
        # A command that failed may not have come to its trainer, and its own error matters more.
        if status <= 0 and (has_keys or restarts or events.imports_paddle):
            events.warn_if_nothing_is_hooked()
        return status


def _run_with_restarts(
    words: Sequence[str],
    environment: Mapping[str, str],
    restarts: int,
    events: "_Events",
    signals: deque[int],
) -> int:
    restarted = 0
    while True:
        saves_before = len(events.saves)
        attempt = _Attempt(Command(words, environment, str(events.path)), events, signals)
        status = attempt.wait()
        events.delete_unfinished_files()
        if status in (0, PREEMPTED) or attempt.was_asked_to_stop or not restarts:
            return status
        ended = f"The command ended with {_describe(status)}"
        if restarted and len(events.saves) == saves_before:
            logger.warning("%s, and saved nothing new since its restart. Giving up.", ended)
            return status
        if restarted == restarts:
            logger.warning("%s, and all %d restarts are used up.", ended, restarts)
            return status
        restarted += 1
        logger.warning("%s. Starting it again (restart %d of %d).", ended, restarted, restarts)
        environment = {**environment, run_events.RUNS_VARIABLE: json.dumps(sorted(events.runs))}


def _describe(status: int) -> str:
    return f"status {status}" if status > 0 else f"signal {-status}"


class _Attempt:
    """One start of the command, until nothing of it is left."""

    def __init__(self, command: Command, events: "_Events", signals: deque[int]) -> None:
        self._command = command
        self._events = events
        self._signals = signals
        self._stopping: set[int] = set()  # The trainers that have been asked to save and stop.
        self.was_asked_to_stop = False

    def wait(self) -> int:
        status = self._wait_for_command()
        self._end_leftovers()
        self._events.read()
        return PREEMPTED if self._events.has_stopped else status

    def _wait_for_command(self) -> int:
        deadline = None
        while (status := self._command.wait(_POLL_SECONDS)) is None:
            self._forward_signals()
            if self._events.has_plain_saves:  # The user should not have to wait for the end.
                self._events.warn_if_nothing_is_hooked()
            if not self._stopping or any(map(is_running, self._stopping)):
                continue
            deadline = deadline or time.monotonic() + _PARENTS_SECONDS
            if time.monotonic() > deadline:
                self._stopping, deadline = set(), None
                self._command.send(signal.SIGTERM)
        return status

    def _end_leftovers(self) -> None:
        """Ask what is left to end, each process once its parent has gone, and then kill it."""
        patience = _LEFTOVER_SECONDS_ON_STOP if self.was_asked_to_stop else _LEFTOVER_SECONDS
        deadline = time.monotonic() + patience
        asked = set(self._stopping)
        while parents := self._command.processes():
            self._forward_signals()
            trainers = self._events.trainers()
            orphans = {pid for pid, parent in parents.items() if parent not in parents}
            for pid in (trainers or orphans) - asked:
                send_signal(pid, signal.SIGTERM)
                asked.add(pid)
            if trainers:
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                self._command.kill_all()
                if time.monotonic() > deadline + _DYING_SECONDS:
                    logger.warning("The processes %s cannot be ended.", sorted(parents))
                    return
            time.sleep(_POLL_SECONDS)

    def _forward_signals(self) -> None:
        self._events.read()
        while self._signals:
            number = self._signals.popleft()
            if number not in STOP_SIGNALS:
                self._command.send(number)
                continue
            self.was_asked_to_stop = True
            if trainers := self._events.trainers():
                # A launcher or PaddleX would kill its trainers before they had saved.
                self._stopping |= trainers
                self._command.stop_shells_above(trainers)
                for pid in trainers:
                    send_signal(pid, number)
            else:
                self._command.send(number)


class _Events:
    """What the command's processes have reported so far.

    Attributes:
        has_stopped: Whether the last trainer to start has saved and stopped for a signal.
        has_plain_saves: Whether `paddle.save` has written a file.
        saves: One item for each save that was no repetition of an earlier one.
        runs: The directories that checkpoints were saved to.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self.imports_paddle = self.has_plain_saves = False
        self.has_stopped = False
        self.saves: set[object] = set()
        self.runs: set[str] = set()
        self._read_bytes = 0
        self._is_hooked = self._has_warned = False
        self._catching_signals: set[int] = set()
        self._unfinished_files: set[str] = set()

    def read(self) -> None:
        # A cleaner of old temporary files must not end a long job.
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if line.endswith(b"\n"):
                    self._read_bytes += len(line)
                    with contextlib.suppress(ValueError):  # A full disk has cut it.
                        self._take(json.loads(line))

    def _take(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "imports_paddle":
                self.imports_paddle = True
            case "hooked":
                self._is_hooked = True
            case "catches_signals":
                self._is_hooked = True
                self.has_stopped = False
                self._catching_signals.add(event["pid"])
            case "released_signals":
                self._catching_signals.discard(event["pid"])
            case "stopped":
                self.has_stopped = True
            case "saved":
                self._is_hooked = True
                self.runs.add(event["run"])
                step = event["step"]
                self.saves.add(object() if step is None else (event["run"], step))
            case "writing":
                self._unfinished_files.add(event["file"])
            case "wrote":
                self._unfinished_files.discard(event["file"])
                if not self.runs:  # Beside checkpoints, these are only their copies.
                    self.saves.add(object())
                self.has_plain_saves = True

    def trainers(self) -> set[int]:
        """Return the processes that save and stop on a signal."""
        self._catching_signals = set(filter(is_running, self._catching_signals))
        return set(self._catching_signals)

    def warn_if_nothing_is_hooked(self) -> None:
        if not (self._is_hooked or self._has_warned):
            self._has_warned = True
            logger.warning(
                "No trainer was hooked, so ppckpt does not resume this command, and Global keys "
                "have no effect. It makes each paddle.save atomic and durable. In a loop of your "
                "own, use ppckpt.Loop."
            )

    def delete_unfinished_files(self) -> None:
        while self._unfinished_files:
            with contextlib.suppress(OSError):
                os.unlink(self._unfinished_files.pop())


@contextlib.contextmanager
def _signals_queued() -> Iterator[deque[int]]:
    """Queue the signals to forward. One that is ignored, as under nohup, stays so."""
    received: deque[int] = deque()
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in FORWARDED_SIGNALS
        if number in STOP_SIGNALS or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
