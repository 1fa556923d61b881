"""Starts the checked command once, follows what it records, and ends all of its processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from ppckpt.check.records import VARIABLE, EventReader, Plan, Trace
from ppckpt.cli.run import cannot_run

_POLL_SECONDS = 0.05
_RANK_GRACE_SECONDS = 60  # For the other ranks to record the update at which rank 0 has halted.
_LOG_LINES, _LOG_BYTES = 15, 4096


def run_once(
    words: Sequence[str],
    environment: Mapping[str, str],
    plan: Plan,
    timeout: float | None,
    on_progress: Callable[[Trace], None],
) -> Trace:
    """Run the command until the plan is fulfilled or it ends."""
    launcher_logs = str(plan.folder / "log")
    environment = {**environment, VARIABLE: str(plan.write()), "PADDLE_LOG_DIR": launcher_logs}
    log, reader = plan.folder / "output.log", EventReader(plan)
    with log.open("wb") as output:
        child = _start(words, environment, output)
    family = _Family(child, plan)
    try:
        _follow(child, family, reader, timeout, on_progress)
    finally:
        family.end()
        reader.read()
    reader.trace.log = plan.as_given(_end_of(log))
    return reader.trace


def _start(
    words: Sequence[str], environment: Mapping[str, str], output: IO[bytes]
) -> subprocess.Popen[bytes]:
    # Windows itself would look beside this Python first, and so miss a virtual environment's.
    program = shutil.which(words[0]) or words[0]
    try:
        # In a session of its own, it gets no Ctrl-C, and a trainer that kills its group spares us.
        return subprocess.Popen(
            [program, *words[1:]],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise cannot_run(words[0], error) from None


def _follow(
    child: subprocess.Popen[bytes],
    family: "_Family",
    reader: EventReader,
    timeout: float | None,
    on_progress: Callable[[Trace], None],
) -> None:
    trace, started, halted = reader.trace, time.monotonic(), None
    while True:
        family.look()
        status = child.poll()
        reader.read()
        on_progress(trace)
        now = time.monotonic()
        if trace.is_complete:
            halted = halted or now
            behind = any(len(each) < len(trace.updates[0]) for each in trace.updates.values())
            missing = len(trace.updates) < trace.world_size
            if not (behind or missing) or status is not None or now > halted + _RANK_GRACE_SECONDS:
                return
        elif trace.probe_error or status is not None:
            trace.status = status
            return
        elif timeout and now > started + timeout:
            trace.timed_out = True
            return
        time.sleep(_POLL_SECONDS)


class _Family:
    """The command's processes, including those that outlive their parent or leave its session."""

    def __init__(self, child: subprocess.Popen[bytes], plan: Plan) -> None:
        self._child, self._plan = child, plan
        # A `Process` knows when it was created, so it never stands for a later one of the same id.
        self._members: dict[int, psutil.Process] = {}
        self._looked = 0.0
        self._add(child.pid)

    def look(self) -> None:
        for path in self._plan.folder.glob("*.pid"):  # Each Python leaves one as it starts.
            self._add(int(path.stem), started_before=path.stat().st_mtime)
        if time.monotonic() > self._looked + 1:
            self._add_descendants()

    def end(self) -> None:
        """Kill them all. A gentler signal would only make the job save once more."""
        self.look()
        self._add_descendants()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in self._members.values():
                with contextlib.suppress(psutil.Error):
                    action(process)
            self._add_descendants()
        _kill_process_group(self._child.pid)
        self._child.wait()
        deadline = time.monotonic() + 10  # The next start may need their ports and GPU memory.
        while any(map(_is_alive, self._members.values())) and time.monotonic() < deadline:
            time.sleep(0.01)
        for pid in self._members:  # The batches that a killed loader's workers had ready.
            for batch in Path("/dev/shm").glob(f"paddle_{pid}_*"):
                batch.unlink(missing_ok=True)

    def _add(self, pid: int, started_before: float = float("inf")) -> None:
        with contextlib.suppress(psutil.Error):
            if pid not in self._members:
                process = psutil.Process(pid)
                if process.create_time() <= started_before + 1:
                    self._members[pid] = process

    def _add_descendants(self) -> None:
        self._looked = time.monotonic()
        for process in list(self._members.values()):
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in self._members:
                    self._members |= {each.pid: each for each in process.children(recursive=True)}


def _kill_process_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return "\n".join(lines[-_LOG_LINES:])
