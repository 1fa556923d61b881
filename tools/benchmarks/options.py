"""What a save costs with frozen weights, and under several names."""

import time
from functools import partial
from pathlib import Path

from benchmarks.timing import Results, Setup, Trial, emptied, interleaved


def frozen(setup: Setup) -> Results:
    """A model of 1 GB that is 99% frozen."""
    from benchmarks.workloads import mostly_frozen

    job, trials, sizes = mostly_frozen(), {}, {}
    for choice in ("always", "once"):
        folder = setup.folder / choice
        save = partial(job.checkpointer(folder, save_frozen=choice).save, "latest", step=1)
        save()

        def free(folder: Path = folder) -> None:
            for file in folder.glob("latest.*"):
                file.unlink()

        sizes[f"a later save: {choice}, MB"] = [save().size / 1e6]
        trials[f"a later save: {choice}"] = Trial(save, free)
    return sizes | interleaved(trials, setup.rounds)


def names(setup: Setup) -> Results:
    from benchmarks.workloads import linear

    checkpointer, trials = linear().checkpointer(setup.folder), {}
    for label, some in (("one name", ["latest"]), ("three names", ["latest", "best", "epoch_1"])):
        save = partial(checkpointer.save, some, step=1)
        for kind, clock in (("CPU time", time.process_time), ("time", time.perf_counter)):
            trials[f"{kind}: {label}"] = Trial(save, partial(emptied, setup.folder), clock=clock)
    return interleaved(trials, setup.rounds)
