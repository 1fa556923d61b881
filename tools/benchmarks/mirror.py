"""What a mirror that is ten times as slow as the disk adds to a save."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import timing
from benchmarks.timing import Results, Setup, Trial

_SLOWDOWN = 10


def measure(setup: Setup) -> Results:
    from benchmarks.workloads import resnet50
    from ppckpt.storage.local import LocalStorage

    job, target = resnet50(), setup.folder / "mirror"
    write_at_disk_speed = LocalStorage.write

    def write(storage: LocalStorage, path: str, fill: Callable[..., Any]) -> Any:
        started = time.perf_counter()
        result = write_at_disk_speed(storage, path, fill)
        if target in Path(path).parents:
            time.sleep((_SLOWDOWN - 1) * (time.perf_counter() - started))
        return result

    with (
        mock.patch.object(LocalStorage, "write", write),
        job.checkpointer(setup.folder / "plain") as plain,
        job.checkpointer(setup.folder / "mirrored", mirror=target) as mirrored,
    ):
        save_plain = partial(plain.save, "latest", step=1)
        save_mirrored = partial(mirrored.save, "latest", step=1)

        def begin_a_copy() -> None:
            save_mirrored()
            time.sleep(0.3)

        # Closing waits for the mirror, so that no trial pays for the one before it.
        trials = {
            "save: no mirror": Trial(save_plain, after=plain.close),
            "save: the mirror has caught up": Trial(save_mirrored, after=mirrored.close),
            "save: the mirror is copying": Trial(save_mirrored, begin_a_copy, mirrored.close),
        }
        return timing.interleaved(trials, setup.rounds)
