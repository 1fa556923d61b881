import contextlib
import itertools
import random
import re
from pathlib import PurePosixPath

import pytest
from simulated_disk import Crash, SimulatedDisk
from stamped import Stamped, assert_plain_readers_see_one_save, stamp_of, stamps

import ppckpt
from ppckpt import Keep, SaveError
from ppckpt.projects.project import Project as Layout
from ppckpt.runs.commit import recover

IN_FOLDERS = Layout().in_folders()
OLD = {"latest": 1, "step-1": 1}
# What is saved at step 2, whether with an optimizer, and what the directory then holds.
SAVES = {
    "overwrite": ("latest", True, {"step-1": 1, "latest": 2}),
    "drop a member": ("latest", False, {"step-1": 1, "latest": 2}),
    "prune": ("step-2", True, {"latest": 1, "step-2": 2}),
    "several names": (["latest", "step-2"], True, {"latest": 2, "step-2": 2}),
}


def old_files(job, layout=None):
    disk = SimulatedDisk()
    job.save(job.checkpointer(disk.run, _layout=layout), 1, list(OLD))
    return disk.files


def save_step_2(job, disk, case, layout=None):
    name, with_optimizer, _ = SAVES[case]
    optimizer = job.optimizer if with_optimizer else None
    job.save(
        ppckpt.Checkpointer(disk.run, job.model, optimizer, keep=Keep(last=1), _layout=layout),
        2,
        name,
    )


def outcomes(disk, rng):
    """What may be on the disk afterwards: after a kill, and after several power cuts."""
    fates = [lambda: True, lambda: False, *[lambda: rng.random() < 0.5] * 4]
    distinct = {frozenset(disk.after_power_cut(fate).items()) for fate in fates}
    return [dict(files) for files in distinct]


def seen_without_writing(files):
    assert_plain_readers_see_one_save(SimulatedDisk(files).flat_files())
    return stamps(SimulatedDisk(files, fail_at=0).run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [*((case, None) for case in SAVES), ("overwrite", IN_FOLDERS), ("prune", IN_FOLDERS)],
)
def test_a_crash_at_any_operation_leaves_the_old_or_the_new_state(case, layout):
    job, rng, new = Stamped(), random.Random(0), SAVES[case][2]
    start, seen, recovered = old_files(job, layout), [], set()
    for fail_at in itertools.count(1):
        disk = SimulatedDisk(start, fail_at=fail_at)
        with contextlib.suppress(Crash):
            save_step_2(job, disk, case, layout)
            break
        for files in outcomes(disk, rng):
            seen.append(seen_without_writing(files))
            assert seen[-1] in (OLD, new)
            # Most crashes leave the same files as the one before, in all that recovery looks at.
            if (shape := shape_of(files)) not in recovered:
                recovered.add(shape)
                assert_recovery_keeps(files, seen[-1], rng)
    assert OLD in seen and new in seen
    assert seen_without_writing(disk.after_power_cut(lambda: False)) == new


def shape_of(files):
    has_journal = "/run/.ppckpt/journal.json" in files
    paths = (re.sub(r"[0-9a-f]{16}", "", path) for path in files)
    return frozenset(
        path for path in paths if has_journal or not path.startswith("/run/.ppckpt/-1/")
    )


def assert_recovery_keeps(files, expected, rng):
    """Recovery may crash at any operation too."""
    for fail_at in itertools.count(1):
        disk = SimulatedDisk(files, fail_at=fail_at)
        with contextlib.suppress(Crash):
            recover(disk.run)
            break
        assert seen_without_writing(disk.after_power_cut(lambda: rng.random() < 0.5)) == expected
    flat = disk.flat_files()
    assert {PurePosixPath(name).stem for name in flat if ".pdparams" in name} == set(expected)
    (recorded,) = [name for name in expected if name.startswith("step")]
    if f"{recorded}.pdparams" in flat:
        assert flat["checkpoint"] == f"model_checkpoint_path:{recorded}\n".encode()
    assert disk.list_dir("/run/.ppckpt").keys() <= {".draft"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["error", "late error"])
@pytest.mark.parametrize("case", ["overwrite", "prune"])
def test_a_failure_at_any_operation_is_told_truthfully(case, fault):
    job, rng, new = Stamped(), random.Random(0), SAVES[case][2]
    start = old_files(job)
    for fail_at in itertools.count(1):
        disk = SimulatedDisk(start, fail_at=fail_at, fault=fault)
        try:
            save_step_2(job, disk, case)
        except SaveError as error:
            assert "No space left" in str(error)
            assert stamps(disk.run) == (OLD if "was not saved" in str(error) else new)
            if "was not saved" in str(error):
                assert {path for path in disk.files if ".draft" not in path} == set(start)
            assert all(seen_without_writing(files) in (OLD, new) for files in outcomes(disk, rng))
            save_step_2(job, disk, case)
            assert stamps(disk.run) == new
        else:
            assert fail_at > 20
            break


@pytest.mark.slow
def test_a_reader_overtaken_at_any_point_of_a_save_sees_one_whole_save():
    """The writer makes its `jump` next changes between any two looks of the reader."""
    job = Stamped()
    writer = SimulatedDisk(old_files(job))
    history = [dict(writer.files)]
    writer.after_each = lambda: history.append(dict(writer.files))
    save_step_2(job, writer, "several names")
    history = history[
        next(i for i, files in enumerate(history) if "/run/.ppckpt/.draft" in files) :
    ]

    class Overtaken(SimulatedDisk):
        def __init__(self, start, at, jump):
            super().__init__()
            self.looks = itertools.chain([history[start]] * at, itertools.repeat(history[jump]))

        def open(self, path):
            self.files = next(self.looks)
            return super().open(path)

    for start, at in itertools.product(range(0, len(history), 2), range(1, 14)):
        for jump in {min(start + 3, len(history) - 1), min(start + 12, len(history) - 1), -1}:
            assert stamp_of(ppckpt.open_checkpoint(Overtaken(start, at, jump).run / "latest")) in (
                1,
                2,
            )
            assert stamp_of(ppckpt.open_checkpoint(Overtaken(start, at, jump).run)) in (1, 2)
