"""Runs a part of the doctor in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppckpt.text import decode

# Paddle's first use of a new GPU may compile its kernels.
_TIMEOUT_SECONDS = 120
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The working directory must not shadow Paddle, and this very ppckpt must be found.
_PRELUDE = (
    "import runpy, sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv.pop(1)]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class Outcome(NamedTuple):
    messages: list[Any]
    crash: str | None  # How the child ended, if it did not end well.


def run_child(module: str, arguments: Sequence[str]) -> Outcome:
    """Run a module of this package, and return what it has passed to `send`."""
    with tempfile.TemporaryDirectory(prefix="ppckpt-") as folder:
        channel = os.path.join(folder, "messages")
        open(channel, "wb").close()
        command = [sys.executable, "-c", _PRELUDE, _PACKAGE_PARENT, f"{__package__}.{module}"]
        try:
            done = subprocess.run(
                [*command, channel, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
            crash = _how_it_ended(done) if done.returncode else None
        except subprocess.TimeoutExpired:
            crash = f"it had not finished after {_TIMEOUT_SECONDS} seconds"
        with open(channel, "rb") as lines:
            return Outcome([json.loads(line) for line in lines if line.endswith(b"\n")], crash)


def send(message: Any) -> None:
    """In a child, report to the parent. Paddle and its plug-ins print to both standard streams."""
    with open(sys.argv[1], "ab") as channel:
        channel.write(json.dumps(message).encode() + b"\n")


def child_arguments() -> list[str]:
    return sys.argv[2:]


def _how_it_ended(done: subprocess.CompletedProcess[bytes]) -> str:
    with contextlib.suppress(ValueError):
        return f"the process was killed by {signal.Signals(-done.returncode).name}"
    last_line = decode(done.stderr).strip().rpartition("\n")[2]
    return f"the process ended with status {done.returncode}: {last_line[:300]}"
