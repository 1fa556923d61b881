"""A command and all the processes that it starts, on Linux, macOS and Windows.

The command gets a session of its own, so each signal reaches it only through `send`. Its processes
are known by a mark in their environment, which they keep when their parent dies.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import psutil

from ppckpt import run_events
from ppckpt.processes import STOP_SIGNALS

_OTHER_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGTSTP", "SIGCONT")
FORWARDED_SIGNALS = (
    *STOP_SIGNALS,
    *(getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)),
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")


class Command:
    """A running command. `mark` is the file of events that its environment names."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], mark: str) -> None:
        self._mark = mark
        sys.stdout.flush()
        sys.stderr.flush()
        if sys.platform == "win32":
            # Windows itself would look beside this Python first, and miss a virtual environment's.
            program = shutil.which(words[0], path=environment.get("PATH")) or words[0]
            self._process = subprocess.Popen([program, *words[1:]], env=environment)
            _end_with_this_process(self._process.pid)
        else:
            self._process = subprocess.Popen(
                words, env=environment, start_new_session=True, close_fds=False
            )

    def wait(self, seconds: float) -> int | None:
        """Return the command's status, or None if it still runs after so long."""
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def send(self, number: int) -> None:
        """Pass a signal on: a terminal's to the command's whole group, as a terminal does."""
        if sys.platform == "win32":
            return  # The console has sent it to every process.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if number == signal.SIGTSTP:
                # A group without a terminal ignores SIGTSTP.
                os.killpg(self._process.pid, signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
            elif number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                self._process.send_signal(number)
            else:
                os.killpg(self._process.pid, number)

    def stop_shells_above(self, pids: Iterable[int]) -> None:
        """End the scripts that started these processes, or they would go on to their next line."""
        own = self.processes()
        shells = set()
        for pid in pids:
            while (pid := own.get(pid, 0)) in own:
                with contextlib.suppress(psutil.Error):
                    if os.path.basename(psutil.Process(pid).cmdline()[0]) in _SHELLS:
                        shells.add(pid)
        for pid in shells:
            send_signal(pid, signal.SIGTERM)

    def processes(self) -> dict[int, int]:
        """Return the parent of each of the command's processes that still runs."""
        return {pid: each.info["ppid"] for pid, each in _marked(self._mark).items()}

    def kill_all(self) -> None:
        _kill_marked(self._mark)


def send_signal(pid: int, number: int) -> None:
    if sys.platform != "win32":  # There, any signal would kill.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


@contextlib.contextmanager
def guarded(mark: str, clean_up: Callable[[], None]) -> Iterator[None]:
    """Kill the marked processes and clean up when this block ends, even if that is by SIGKILL."""
    if sys.platform == "win32":  # A job object does the killing.
        try:
            yield
        finally:
            clean_up()
        return
    reading, writing = os.pipe()
    guard = os.fork()
    if guard == 0:
        try:
            os.setsid()  # A signal to our group must not reach it.
            for number in FORWARDED_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            os.close(writing)
            os.read(reading, 1)  # This returns when the other end closes.
            _kill_marked(mark)
            clean_up()
        finally:
            os._exit(0)
    os.close(reading)
    try:
        yield
    finally:
        os.close(writing)
        os.waitpid(guard, 0)


def end_by_signal(number: int) -> None:
    """End this process as the command ended, so that a shell reports the same."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Only the command's core is of use.
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _marked(mark: str) -> dict[int, psutil.Process]:
    """Return the running processes that have the mark, or are below one that has it."""
    running = {
        each.pid: each
        for each in psutil.process_iter(["ppid", "status", "environ"])
        if each.info["status"] != psutil.STATUS_ZOMBIE
    }
    found = {}
    for pid, process in running.items():
        files = (process.info["environ"] or {}).get(run_events.FILES_VARIABLE, "")
        if mark in files.split(os.pathsep):
            found[pid] = process
    below = list(found)
    while below:
        below = [pid for pid in running.keys() - found.keys() if running[pid].info["ppid"] in below]
        found |= {pid: running[pid] for pid in below}
    return found


def _kill_marked(mark: str) -> None:
    killed: set[int] = set()
    # A process may start another before it dies.
    while new := [each for pid, each in _marked(mark).items() if pid not in killed]:
        for process in new:
            killed.add(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()


if sys.platform == "win32":

    def _end_with_this_process(pid: int) -> None:
        """Put a process in a job object, whose only handle closes when this process ends."""
        import ctypes
        from ctypes.wintypes import HANDLE

        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = HANDLE
        job = HANDLE(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000 | 0x1000  # LimitFlags: KILL_ON_JOB_CLOSE, SILENT_BREAKAWAY_OK
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        process = HANDLE(kernel.OpenProcess(0x100 | 0x1, False, pid))  # SET_QUOTA, TERMINATE
        kernel.AssignProcessToJobObject(job, process)
        kernel.CloseHandle(process)
