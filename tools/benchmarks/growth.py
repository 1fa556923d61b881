"""How the cost grows with the checkpoints in the directory."""

import contextlib
import io
import itertools
import os
import shutil
from functools import partial
from pathlib import Path

import ppckpt
from benchmarks.timing import Results, Setup, Trial, interleaved


def with_checkpoints(setup: Setup) -> Results:
    from benchmarks.workloads import small

    job, steps, trials = small(2), itertools.count(), {}

    def save_next(checkpointer: ppckpt.Checkpointer) -> None:
        checkpointer.save(step=next(steps))

    for count in (1, 1000):
        folder = setup.folder / str(count)
        checkpointer = job.checkpointer(folder, keep=ppckpt.Keep(last=count))
        for step in itertools.islice(steps, count):
            checkpointer.save(step=step)
        trials[f"save and prune among {count:,}"] = Trial(partial(save_next, checkpointer))
        trials[f"save_model among {count:,}"] = Trial(
            partial(ppckpt.save_model, job.model, None, folder)
        )
        trials[f"restore among {count:,}"] = Trial(checkpointer.restore)
    return interleaved(trials, setup.rounds * 3)


def with_thousands(setup: Setup) -> Results:
    """Each call is a new job's first, so that nothing is cached."""
    from benchmarks.workloads import small
    from ppckpt.cli import main

    job, trials = small(2), {}

    def save(folder: Path, count: int) -> None:
        with job.checkpointer(folder, keep=ppckpt.Keep(last=count)) as checkpointer:
            checkpointer.save(step=count + 1)

    def resume(folder: Path) -> None:
        job.checkpointer(folder).restore()

    def prune(folder: Path, count: int) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["prune", str(folder), "--keep-last", str(count // 2)]) == 0

    def renew(full: Path, folder: Path) -> None:
        """Links will do, since no call writes into a file that exists."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(full, folder, copy_function=os.link)

    for count in (500, 5000):
        full, folder = setup.folder / f"full-{count}", setup.folder / str(count)
        with job.checkpointer(full) as checkpointer:
            for first in range(0, count, 250):  # One commit for many names spares the setup.
                checkpointer.save([f"step-{first + n + 1}" for n in range(250)], step=first)
        before = partial(renew, full, folder)
        trials[f"save and prune one among {count:,}"] = Trial(partial(save, folder, count), before)
        trials[f"resume among {count:,}"] = Trial(partial(resume, full))
        trials[f"prune half of {count:,}"] = Trial(partial(prune, folder, count), before)
    return interleaved(trials, min(setup.rounds, 3))
