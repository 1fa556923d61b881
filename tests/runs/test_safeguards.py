"""Lines that matter only when several things go wrong at once."""

import argparse
import contextlib
import itertools
import pickle
import random

import paddle
import pytest
from rigs import flip_bit
from simulated_disk import Crash, SimulatedDisk
from stamped import Stamped, stamps

import ppckpt
from ppckpt import CheckpointError, ConfigError, Keep, SaveError
from ppckpt.config import Settings
from ppckpt.formats.manifest import dump_checksummed, parse_checksummed
from ppckpt.runtime import ranks
from ppckpt.runtime.state import Job
from ppckpt.session import Session
from ppckpt.storage import locate


def test_a_resume_does_not_fall_back_past_a_checkpoint_of_a_later_release(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step)
    manifest = tmp_path / "step-2.manifest.json"
    fields = parse_checksummed(manifest.read_bytes(), "")
    del fields["checksum"]
    manifest.write_bytes(dump_checksummed(fields | {"version": 99}))
    job.stamp(-1)
    with pytest.raises(CheckpointError, match="step-2"):
        job.checkpointer(tmp_path).restore()
    assert job.held() == -1


def test_a_resume_does_not_fall_back_past_a_checkpoint_that_only_needs_allow(tmp_path):
    job = Stamped()
    for epoch, options in ((1, None), (2, argparse.Namespace())):
        job.stamp(epoch)
        paddle.save(job.model.state_dict(), f"{tmp_path}/epoch_{epoch}.pdparams")
        states = pickle.dumps({"epoch": epoch, "options": options}, 2)
        (tmp_path / f"epoch_{epoch}.states").write_bytes(states)
    job.stamp(-1)
    with pytest.raises(CheckpointError, match="argparse.Namespace"):
        ppckpt.Checkpointer(tmp_path, job.model).restore()
    assert job.held() == -1


def test_a_save_whose_frozen_weights_were_removed_meanwhile_is_not_committed():
    job, disk = Stamped().add_frozen_weight(), SimulatedDisk()
    checkpointer = job.checkpointer(disk.run, save_frozen="once")
    job.save(checkpointer, 1)

    def remove_the_shared_file():
        if any(path.endswith("step-2.pdopt") for path in disk.files):
            disk.files = {p: f for p, f in disk.files.items() if not p.endswith(".pdfrozen")}

    disk.after_each = remove_the_shared_file
    with pytest.raises(SaveError, match="removed during the save"):
        job.save(checkpointer, 2)


def test_frozen_weights_stay_while_a_damaged_manifest_may_need_them(tmp_path):
    job, manifest = Stamped().add_frozen_weight(), tmp_path / "step-1.manifest.json"
    with job.checkpointer(tmp_path, save_frozen="once") as checkpointer:
        job.save(checkpointer, 1)
    backup = manifest.read_bytes()
    flip_bit(manifest, 40)
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 2)
    manifest.write_bytes(backup)
    assert stamps(tmp_path) == {"step-1": 1, "step-2": 2}


@pytest.mark.parametrize("case", ["frozen weights", "a best to set aside"])
def test_a_power_cut_at_any_operation_leaves_the_old_or_the_new_state(case):
    job, rng, start = Stamped().add_frozen_weight(), random.Random(0), SimulatedDisk()
    job.save(job.checkpointer(start.run), 1, "latest", metrics={"acc": 0.9})
    if case == "frozen weights":
        options, new = {"save_frozen": "once"}, {"latest": 2}
    else:
        options, new = {"keep": Keep(metric="acc")}, {"best-step-1": 1, "latest": 2}
    for fail_at in itertools.count(1):
        disk = SimulatedDisk(start.files, fail_at=fail_at)
        with contextlib.suppress(Crash):
            job.save(job.checkpointer(disk.run, **options), 2, "latest", metrics={"acc": 0.1})
            break
        for survives in (lambda: False, lambda: rng.random() < 0.5):
            assert stamps(SimulatedDisk(disk.after_power_cut(survives)).run) in ({"latest": 1}, new)
    assert stamps(SimulatedDisk(disk.after_power_cut(lambda: False)).run) == new


def test_a_save_whose_staged_file_is_gone_is_not_committed():
    job, disk = Stamped(), SimulatedDisk()
    checkpointer = job.checkpointer(disk.run, keep=Keep(last=1))
    job.save(checkpointer, 1)

    def lose_the_staged_optimizer():
        if any(path.endswith("step-2.manifest.json") for path in disk.files):
            disk.files = {p: f for p, f in disk.files.items() if not p.endswith("step-2.pdopt")}

    disk.after_each = lose_the_staged_optimizer
    with pytest.raises(SaveError, match="was not saved"):
        job.save(checkpointer, 2)
    assert stamps(disk.run) == {"step-1": 1}


class WithASecondRank:
    """This process, and a rank whose answers `change` makes from this one's."""

    def __init__(self, change):
        self.change, self.alone = change, ranks.current()

    def __getattr__(self, name):
        return getattr(self.alone, name)

    def combine(self, value, join, *_):
        summary = value.get("summary") if isinstance(value, dict) else None
        return join([value, value if summary is None else {"summary": self.change(summary)}])


def resume_beside(directory, change):
    job = Stamped()
    settings = Settings(auto_resume=True, save_model_dir=str(directory))
    live = Job(job.model, job.optimizer, None, None, WithASecondRank(change))
    try:
        Session(locate(directory), settings).start(live, settings)
    finally:
        assert job.held() == -1


@pytest.fixture
def run(tmp_path):
    job = Stamped()
    ppckpt.save_model(job.model, job.optimizer, tmp_path, global_step=5)
    return tmp_path


def test_ranks_that_list_different_checkpoints_do_not_resume(run):
    with pytest.raises(ConfigError, match="see different checkpoints"):
        resume_beside(run, lambda summary: "another" if isinstance(summary, str) else summary)


def test_ranks_that_open_different_saves_of_one_name_do_not_resume(run):
    def another_save(summary):
        return summary if isinstance(summary, str) else ["another save", *summary[1:]]

    with pytest.raises(CheckpointError, match="replaced faster than it can be read"):
        resume_beside(run, another_save)


def test_beyond_those_that_a_save_reads_one_with_a_missing_file_still_takes_no_place(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("ppckpt.runs.soundness._CHECKED_COUNT", 0)
    job = Stamped()
    with job.checkpointer(tmp_path, keep=Keep(last=2)) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step)
        (tmp_path / "step-2.pdopt").unlink()
        job.save(checkpointer, 3)
    assert [checkpoint.step for checkpoint in ppckpt.list_checkpoints(tmp_path)] == [1, 2, 3]


def test_beyond_the_bytes_that_a_save_reads_a_cut_one_still_takes_no_place(tmp_path, monkeypatch):
    monkeypatch.setattr("ppckpt.runs.soundness._CHECKED_BYTES", 0)
    job = Stamped()
    with job.checkpointer(tmp_path, keep=Keep(last=2)) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step)
        (tmp_path / "step-2.pdopt").write_bytes(b"cut")
        job.save(checkpointer, 3)
    assert [checkpoint.step for checkpoint in ppckpt.list_checkpoints(tmp_path)] == [1, 2, 3]
