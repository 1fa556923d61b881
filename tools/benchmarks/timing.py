"""Clocks, the page cache and the memory high-water mark."""

import ctypes
import gc
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

Results = dict[str, list[float]]  # Samples by label. A label's unit is ms unless it ends in "MB".
Action = Callable[[], object]


class Setup(NamedTuple):
    section: str
    folder: Path
    rounds: int
    torch_python: str


class Trial(NamedTuple):
    timed: Action
    before: Action = lambda: None
    after: Action = lambda: None
    clock: Callable[[], float] = time.perf_counter


def interleaved(trials: Mapping[str, Trial], rounds: int) -> Results:
    return in_rounds({label: partial(_time, trial) for label, trial in trials.items()}, rounds)


def in_rounds(samplers: Mapping[str, Callable[[], float]], rounds: int) -> Results:
    """Each round samples them all, in a new order. A first round warms up and is dropped."""
    results: Results = {label: [] for label in samplers}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for label in shuffler.sample(list(samplers), len(samplers)):
            results[label].append(samplers[label]())
    return {label: samples[1:] for label, samples in results.items()}


def _time(trial: Trial) -> float:
    trial.before()
    os.sync()  # No trial pays for the one before it.
    gc.collect()
    start = trial.clock()
    trial.timed()
    milliseconds = (trial.clock() - start) * 1000
    trial.after()
    return milliseconds


def emptied(folder: Path) -> Path:
    """Every contender writes into space that was just freed: fresh space can be far slower."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.is_file():
            path.unlink()
    return folder


def _each_file(folder: Path, use: Callable[[int], object]) -> None:
    for path in [*folder.iterdir(), folder]:
        fd = os.open(path, os.O_RDONLY)
        use(fd)
        os.close(fd)


def make_durable(folder: Path) -> None:
    _each_file(folder, os.fsync)


def drop_from_cache(folder: Path) -> None:
    _each_file(folder, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def read_through(folder: Path) -> None:
    scratch = bytearray(8 << 20)
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(scratch):
                pass


def memory_mb(field: str = "VmRSS") -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3
    )


def extra_memory_mb(action: Action) -> float:
    """How far the resident size rises during an action. Freed heap is returned first."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mb()
    action()
    return memory_mb("VmHWM") - before
