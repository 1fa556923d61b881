"""How the processes under `ppckpt run` tell it what they do. Anywhere else, this does nothing.

Each event is one line of JSON, appended to a file whose path is in the environment. So it gets
through any number of shells and launchers. The kinds are:

    imports_paddle
    hooked            A hook has taken effect, or has said why it cannot.
    catches_signals   Until `released_signals`, a stop signal makes this process save and stop.
    released_signals
    stopped           It has saved for that reason, and is about to exit.
    saved             A checkpoint is committed. With `run` and `step`.
    writing           `paddle.save` has begun the temporary `file`.
    wrote             `paddle.save` has put it in place.
"""

import contextlib
import json
import os
from typing import Any

# One file for each `ppckpt run` above this process.
FILES_VARIABLE = "PPCKPT_EVENTS"
# After a restart: the runs that the command had saved to before it crashed.
RUNS_VARIABLE = "PPCKPT_RESTARTED_RUNS"


def report(kind: str, **details: Any) -> None:
    """Tell each `ppckpt run` above this process of an event."""
    for path in filter(None, os.getenv(FILES_VARIABLE, "").split(os.pathsep)):
        line = json.dumps({"kind": kind, "pid": os.getpid(), **details}) + "\n"
        # The file is absent on another machine of the job, and training must go on there.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(line.encode())


def is_restart_of(run: str) -> bool:
    """Say whether `ppckpt run` started the command again after it had saved to this run."""
    return run in json.loads(os.getenv(RUNS_VARIABLE, "[]"))
