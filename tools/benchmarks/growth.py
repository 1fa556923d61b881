"""How the cost grows with tensors, with bytes and with checkpoints in the directory."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import ppckpt
from benchmarks.timing import Results, Setup, Trial, emptied, interleaved, read_through


def _save_and_restore(jobs: dict[str, Any], setup: Setup) -> Results:
    def save(job: Any, folder: Path) -> None:
        with job.checkpointer(folder) as checkpointer:
            checkpointer.save(step=1)

    saves, restores = {}, {}
    for size, job in jobs.items():
        folder = setup.folder / size
        saves[f"save: {size}"] = Trial(partial(save, job, folder), partial(emptied, folder))
        restores[f"restore: {size}"] = Trial(
            job.checkpointer(folder).restore, partial(read_through, folder)
        )
    rounds = min(setup.rounds, 3)
    return interleaved(saves, rounds) | interleaved(restores, rounds)


def with_tensors(setup: Setup) -> Results:
    from benchmarks.workloads import small

    return _save_and_restore({f"{n:,} tensors": small(n) for n in (10_000, 100_000)}, setup)


def with_bytes(setup: Setup) -> Results:
    from benchmarks.workloads import one_tensor

    jobs = {f"one tensor of {gb} GB": one_tensor(int(gb * 1e9 / 512)) for gb in (0.5, 5)}
    return _save_and_restore(jobs, setup)


def with_checkpoints(setup: Setup) -> Results:
    from benchmarks.workloads import small

    job, steps, trials = small(2), itertools.count(), {}
    for count in (1, 1000):
        folder = setup.folder / str(count)
        checkpointer = job.checkpointer(folder, keep=ppckpt.Keep(last=count))
        for step in itertools.islice(steps, count):
            checkpointer.save(step=step)
        trials[f"save and prune among {count:,}"] = Trial(
            lambda c=checkpointer: c.save(step=next(steps))
        )
        trials[f"save_model among {count:,}"] = Trial(
            partial(ppckpt.save_model, job.model, None, folder)
        )
        trials[f"restore among {count:,}"] = Trial(checkpointer.restore)
    return interleaved(trials, setup.rounds * 3)
