"""Runs the suites' own trainers, on drawn images, with ppckpt and without."""

import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import forked_python
import numpy as np
import pytest
from ranks_launcher import GLOO, private_network

import ppckpt

HERE = Path(__file__).parent
ROOT = Path(ppckpt.__file__).parent.parent
KILLED, PREEMPTED = -signal.SIGKILL if hasattr(signal, "SIGKILL") else None, 75


def source_of(variable, package=None):
    """The checkout that an environment variable names, or else the wheel's folder."""
    if os.getenv(variable):
        return Path(os.environ[variable])
    if package and (spec := importlib.util.find_spec(package)):
        return Path(spec.origin).parent
    missing = f"{package} is not installed and " if package else ""
    pytest.skip(f"{missing}{variable} names no checkout", allow_module_level=True)


class Ended(NamedTuple):
    status: int
    steps: int
    log: str


def python(
    *words, cwd, flags=(), hooks=True, stop="", ranks=1, path=(), env=None, status=0, offline=False
):
    """Run Python in a process group of its own, since PaddleOCR may kill its whole group.

    With flags, on several ranks or `offline`, that is through `ppckpt run` itself. Any other run
    is forked from a process that has imported Paddle, and then starts as it would under that.
    """
    scratch = Path(tempfile.mkdtemp(dir=cwd))
    launcher = ["-m", "paddle.distributed.launch", f"--nproc_per_node={ranks}", "--host=127.0.0.1"]
    command = [sys.executable, *([*launcher, f"--log_dir={scratch}"] if ranks > 1 else []), *words]
    if hooks:
        command = [sys.executable, "-m", "ppckpt", "run", *flags, *command]
    is_forked = not (flags or ranks > 1 or offline)
    if ranks > 1 or offline:
        command = [*private_network(), *command]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "faults", ROOT, *path])),
        "STOP": stop,
        "STEPS": str(scratch / "steps"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "MPLCONFIGDIR": str(Path(cwd) / "matplotlib"),
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "OMP_NUM_THREADS": "1",
        **(GLOO if ranks > 1 else {}),
        **(env or {}),
    }
    (scratch / "steps").touch()
    with open(scratch / "log", "w") as log:
        if is_forked:
            command = [HERE / "as_started.py", "hooks" if hooks else "plain", *words]
        process = (forked_python if is_forked else subprocess).Popen(
            list(map(str, command)),
            cwd=cwd,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        process.wait(600)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The workers of a killed trainer.
    logs = [scratch / "log", *scratch.glob("workerlog.[1-9]")]
    text = "".join(file.read_text(errors="replace") for file in logs)
    assert status is None or process.returncode == status, text[-3000:]
    return Ended(process.returncode, (scratch / "steps").stat().st_size, text)


def load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def arrays_in(path):
    """Beside other entries, Paddle stores a tensor as its name and its array."""
    entries = ((k, v[1] if isinstance(v, tuple) else v) for k, v in load(path).items())
    return {key: value for key, value in entries if isinstance(value, np.ndarray)}


def assert_same_weights(first, second):
    first, second = arrays_in(first), arrays_in(second)
    assert first and first.keys() == second.keys()
    assert all(np.isfinite(values).all() for values in first.values())
    assert [key for key in first if first[key].tobytes() != second[key].tobytes()] == []


def files_in(run):
    return {file.relative_to(run).as_posix() for file in Path(run).rglob("*") if file.is_file()}


def draw(path, size, seed, boxes=(), text=None):
    import cv2

    image = np.random.RandomState(seed).randint(150, 255, (*size, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] //= 4
    if text:
        cv2.putText(image, text, (2, size[0] - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 2)
    cv2.imwrite(str(path), image)


def steps_in_curve(folder, tag):
    """The steps of the points in the file that VisualDL shows."""
    from visualdl import LogReader

    reader = LogReader(file_path=str(max(Path(folder).glob("vdlrecords*"))))
    return [point.id for point in reader.get_data("scalar", tag)]
