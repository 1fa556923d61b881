"""Jobs that run on every system, with no fork: portable_job.py SCENARIO ARGUMENT..."""

import contextlib
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

WINDOWS = sys.platform == "win32"
KEYS = ["Ctrl-C", "Ctrl-Break" if WINDOWS else "SIGTERM"]


@contextlib.contextmanager
def started(*arguments):
    """A Python with a console or a process group of its own, as if in another terminal."""
    alone = (
        {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, text=True, errors="replace", **pipes, **alone) as process:
        try:
            yield process
        finally:
            process.kill()


def running(scenario, *arguments):
    return started(__file__, scenario, *arguments)


def press(key, process):
    if WINDOWS:
        command = [sys.executable, __file__, "press_in_console", str(process.pid)]
        subprocess.run([*command, str(KEYS.index(key))], check=True, timeout=60)
    else:
        os.killpg(process.pid, signal.SIGINT if key == "Ctrl-C" else signal.SIGTERM)


def say(word):
    print("said", word, flush=True)


def heard(process):
    lines = []
    for line in process.stdout:
        if line.startswith("said "):
            return line.split()[1]
        lines.append(line)
    raise AssertionError("".join(lines))


def save_forever(directory):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from runs.stamped import Stamped

    import ppckpt

    job = Stamped(width=400)
    with job.checkpointer(directory, keep=ppckpt.Keep(last=2)) as checkpointer:
        restored = checkpointer.restore()
        for step in itertools.count(restored.step + 1 if restored else 1):
            job.save(checkpointer, step, ["latest", f"step-{step}"])
            say(step)


def copy_forever(target, *sources):
    """The same commit as a save, in a process that starts fast because it needs no Paddle."""
    from ppckpt.cli import main

    for source in itertools.cycle(sources):
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["cp", "--force", source, target]) == 0
        say("copied")


def save_fixed(directory):
    """With the id and the clock held still, so that two systems' files can be compared."""
    import secrets

    import numpy as np

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from runs.stamped import Stamped

    job = Stamped(width=600)
    secrets.token_hex, time.time = lambda size: "0" * 2 * size, lambda: 1e9
    states = {"text": "最佳\n\r\n\x1a", "numbers": np.arange(300), "best": np.float32(0.5)}
    job.stamp(np.frombuffer(b"\n\r\x1a?", "float32")[0])  # What text mode would change.
    with job.checkpointer(directory) as checkpointer:
        checkpointer.save(["step-1", "最佳"], step=1, states=states, metrics={"acc": 0.1})


def hold_the_lock(directory):
    from ppckpt.runs.lock import RunLock
    from ppckpt.storage import locate

    ownership = RunLock(locate(directory))
    say(os.getpid())
    sys.stdin.read()
    ownership.release()


def hold_the_lock_and_fork(directory):
    from ppckpt.runs.lock import RunLock
    from ppckpt.storage import locate

    ownership = RunLock(locate(directory))
    if not os.fork():
        ownership.release()  # As the collector or an exit hook might.
        os._exit(0)
    os.wait()
    if not os.fork():
        say(os.getpid())
    sys.stdin.read()


def wait_for_a_signal():
    from ppckpt.training.signals import StopSignals

    signals = StopSignals()
    signals.catch()
    say(os.getpid())
    while not signals.received:
        time.sleep(0.01)
    sys.exit(75)


def press_in_console(pid, event):
    """Ctrl-C (0) or Ctrl-Break (1), in the console of a process on Windows."""
    import ctypes
    from ctypes.wintypes import HANDLE, LPVOID

    kernel = ctypes.windll.kernel32
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, signal.SIG_IGN)
    kernel.FreeConsole()
    assert kernel.AttachConsole(int(pid))
    if not kernel.GenerateConsoleCtrlEvent(int(event), 0):
        # Wine 8 sends no Ctrl-Break. Do what a console does: start this routine in each process.
        routine = ctypes.cast(ctypes.windll.kernelbase.CtrlRoutine, LPVOID)
        attached = (ctypes.c_uint32 * 16)()
        count = kernel.GetConsoleProcessList(attached, len(attached))
        for other in set(attached[:count]) - {os.getpid()}:
            handle = HANDLE(kernel.OpenProcess(0x43A, False, other))
            assert kernel.CreateRemoteThread(handle, None, 0, routine, int(event), 0, None)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
