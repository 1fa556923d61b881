"""Makes `ppckpt check` fork its jobs from processes that have imported the large libraries.

Importing them takes longer than a shrunken config's steps do. The unbroken job is forked from this
process and the resumed ones from a server, so that they share neither seeds nor string hashes.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from unittest import mock

_LIBRARIES = ["paddle", "cv2", "scipy.stats", "sklearn.metrics", "skimage.morphology"]
_LIBRARIES += ["matplotlib.pyplot", "pandas", "imgaug", "albumentations", "visualdl", "numba"]


@contextlib.contextmanager
def forked_jobs() -> Iterator[None]:
    multiprocessing.set_forkserver_preload(_LIBRARIES)
    for name in _LIBRARIES:
        with contextlib.suppress(ImportError):  # Each suite needs only some.
            importlib.import_module(name)
    with mock.patch("ppckpt.check.process._start", _ForkedJob):
        yield


class _ForkedJob:
    """Runs `python SCRIPT ...`, and has as much of `subprocess.Popen` as the check uses."""

    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], output: IO[bytes]
    ) -> None:
        is_resume = Path(output.name).parent.name != "unbroken"
        context: Any = multiprocessing.get_context("forkserver" if is_resume else "fork")
        self._process = context.Process(
            target=_run_script, args=(list(words[1:]), dict(environment), output.name)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> None:
        self._process.join()


def _run_script(arguments: list[str], environment: dict[str, str], log: str) -> None:
    """Give this process what a new Python would have, and run a script in it."""
    gc.freeze()  # A collection would copy all of the libraries' memory.
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # For the loader's workers.
    for name in list(sys.modules):
        if name.partition(".")[0] in ("ppckpt", "sitecustomize"):
            del sys.modules[name]
    sys.argv = arguments
    sys.path[:1] = [os.path.dirname(arguments[0]), *environment["PYTHONPATH"].split(os.pathsep)]
    importlib.import_module("sitecustomize")
    runpy.run_path(arguments[0], run_name="__main__")
