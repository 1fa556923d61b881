"""The first call that a new process makes, on 10,000 small tensors.

Each sample is a process of its own, which builds the model, imports what its call needs, and then
times that call. The imports are timed apart, since a process pays for them once whatever it calls.
"""

import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ppckpt
from benchmarks.timing import Results, Setup, emptied, in_rounds

Call = Callable[[], object]


def _init_model(job: Any, folder: Path) -> Call:
    return partial(ppckpt.init_model, {"checkpoints": str(folder / "latest")}, job.model)


def _save_model(job: Any, folder: Path) -> Call:
    return partial(ppckpt.save_model, job.model, None, emptied(folder))


def _save_async(job: Any, folder: Path) -> Call:
    return partial(job.checkpointer(emptied(folder)).save_async, "latest", step=1)


def _safetensors_save(job: Any, folder: Path) -> Call:
    return partial(job.safetensors_save, emptied(folder))


def _safetensors_load(job: Any, folder: Path) -> Call:
    return partial(job.safetensors_load, folder)


# What makes each call, and the name of its folder.
CALLS = {
    "save: save_model": (_save_model, "ppckpt"),
    "save: the stall of save_async": (_save_async, "background"),
    "save: safetensors": (_safetensors_save, "safetensors"),
    "load: init_model": (_init_model, "ppckpt"),
    "load: safetensors": (_safetensors_load, "safetensors"),
}


def measure(setup: Setup) -> Results:
    imports = []

    def in_a_new_process(label: str) -> float:
        command = [sys.executable, "-m", __name__, label, str(setup.folder)]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True
        )
        import_ms, call_ms = map(float, done.stdout.split()[-2:])
        imports.append(import_ms)
        return call_ms

    for label in ("save: save_model", "save: safetensors"):  # The loads need their files.
        in_a_new_process(label)
    results = in_rounds({label: partial(in_a_new_process, label) for label in CALLS}, setup.rounds)
    return results | {"importing ppckpt's engine": imports}


def _milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def _time_one_call(label: str, root: Path) -> None:
    from benchmarks.workloads import small

    job, (make_call, folder) = small(), CALLS[label]
    import_ms = _milliseconds(partial(importlib.import_module, "ppckpt.sessions"))
    print(import_ms, _milliseconds(make_call(job, root / folder)))


if __name__ == "__main__":
    _time_one_call(sys.argv[1], Path(sys.argv[2]))
