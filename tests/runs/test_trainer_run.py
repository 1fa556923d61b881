"""The commit, the order and the retention of a Trainer's folders, without any Trainer."""

import itertools
import json
import os
import pickle

import numpy as np
import pytest
from runs.simulated_disk import Crash

import ppckpt
from ppckpt.cli.cp import Copier
from ppckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, SaveError
from ppckpt.projects import folder_manifest
from ppckpt.projects.trainer_folders import walk
from ppckpt.runs import copying, upkeep
from ppckpt.runs.retention import Keep
from ppckpt.runs.run import list_run
from ppckpt.runs.survey import survey
from ppckpt.runs.trainer_run import TrainerRun, seal
from ppckpt.storage import locate
from ppckpt.storage.local import LocalStorage
from ppckpt.storage.system import calls


def write_as_a_trainer(folder, step, value):
    os.makedirs(f"{folder}/more")
    files = {
        "model_state.pdparams": pickle.dumps({"w": np.full(999, value, "float32")}, 4),
        "optimizer.pdopt": pickle.dumps({}, 4),
        "scheduler.pdparams": pickle.dumps({"last_epoch": step}, 4),
        "trainer_state.json": json.dumps({"global_step": step, "epoch": 0.5, "max_steps": 99}),
        "more/empty": b"",
    }
    for name, data in files.items():
        with open(f"{folder}/{name}", "w" if isinstance(data, str) else "wb") as file:
            file.write(data)


def save(run, step, value=0.0, loss=None, best=None):
    name = f"checkpoint-{step}"
    with copying.changing(run.directory) as change:
        folder = change.staging / name
        write_as_a_trainer(folder.path, step, value)
        files = {path: seal(folder / path) for path, _ in walk(folder)}
        run.add_folder(change, name, files, {} if loss is None else {"eval_loss": loss}, {}, best)
    run.note_committed(name)


@pytest.fixture
def job(tmp_path):
    """Starts a job in the run, which ends the one before it."""
    runs = []

    def start(**keep):
        for run in runs:
            run.close()
        runs.append(TrainerRun(locate(tmp_path), Keep(**keep)))
        return runs[-1]

    yield start
    runs[-1].close()


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def crash_after(patch, count):
    operations = itertools.count()

    def counted(original):
        def operation(*args, **kwargs):
            if next(operations) >= count:
                raise Crash
            return original(*args, **kwargs)

        return operation

    for name in ("write", "move", "remove", "remove_tree", "sync_dir"):
        patch.setattr(LocalStorage, name, counted(getattr(LocalStorage, name)))


def skip_syncs(patch):
    """A process that dies loses no write, and syncs take long."""
    for name in ("sync", "sync_dir"):
        patch.setattr(calls, name, lambda _: None)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3], ids=["replaces", "adds"])
def test_a_crash_at_any_operation_leaves_the_old_or_the_new(tmp_path, monkeypatch, step):
    skip_syncs(monkeypatch)
    seen = []
    for operations in range(200):
        folder = tmp_path / str(operations)
        run = TrainerRun(locate(folder), Keep(last=1))
        save(run, 2, value=1.0)
        try:
            with monkeypatch.context() as patch:
                crash_after(patch, operations)
                save(run, step, value=2.0)
            break
        except Crash:
            pass
        finally:
            run.close()
        if step == 3:  # What the Trainer would take without ppckpt is whole too.
            ppckpt.open_checkpoint(folder / f"checkpoint-{steps_in(folder)[-1]}").verify()
        run = TrainerRun(locate(folder), Keep())
        resumed = run.choose(None, True)
        run.close()
        assert folder_manifest.read(resumed)
        seen.append(ppckpt.open_checkpoint(resumed.path).weights()["w"][0])
        assert len(steps_in(folder)) == 1
    assert seen == sorted(seen)
    assert set(seen) == {1.0, 2.0}


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "model_state.pdparams"),
        lambda folder: flip_a_bit(folder / folder_manifest.NAME),
        lambda folder: (folder / "more/empty").unlink(),
        lambda folder: (folder / "trainer_state.json").write_text("{}"),
    ],
)
def test_damage_is_found_and_passed_over(tmp_path, job, caplog, damage):
    run = job()
    save(run, 1)
    save(run, 2)
    damage(tmp_path / "checkpoint-2")
    found = {each.listed.name: each for each in survey(locate(tmp_path), thorough=True)}
    assert found["checkpoint-2"].damage
    assert found["checkpoint-1"].has_checksums
    assert not found["checkpoint-1"].damage
    with pytest.raises(CorruptCheckpointError):
        job().choose(locate(tmp_path / "checkpoint-2"), False)
    assert job().choose(None, True).name == "checkpoint-1"
    assert "Passing over checkpoint-2" in caplog.text


def test_damaged_weights_are_never_read_and_never_a_fresh_start(tmp_path, job):
    save(job(), 1)
    flip_a_bit(tmp_path / "checkpoint-1/model_state.pdparams")
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        ppckpt.open_checkpoint(tmp_path / "checkpoint-1").weights()
    with pytest.raises(CorruptCheckpointError, match="Every checkpoint"):
        job().choose(None, True)
    with pytest.raises(CheckpointNotFoundError):
        job().choose(locate(tmp_path / "absent"), True)


def test_retention_goes_on_after_a_resume_and_keeps_the_best(tmp_path, job):
    keep = {"last": 1, "best": 1, "metric": "eval_loss"}
    run = job(**keep)
    for step, loss in {1: 0.5, 2: 0.1, 3: 0.7}.items():
        save(run, step, loss=loss)
    run = job(**keep)
    run.choose(None, True)
    save(run, 4, best="checkpoint-3")
    assert steps_in(tmp_path) == [2, 3, 4]
    save(run, 5)
    assert steps_in(tmp_path) == [2, 5]
    assert ppckpt.open_checkpoint(tmp_path / "best").step == 2


def test_a_damaged_checkpoint_takes_no_sound_ones_place(tmp_path, job):
    run = job(last=2)
    save(run, 1)
    save(run, 2)
    flip_a_bit(tmp_path / "checkpoint-2/model_state.pdparams")
    os.utime(tmp_path / "checkpoint-2/model_state.pdparams", (1, 1))
    save(run, 3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_fresh_start_keeps_the_other_jobs_folders_and_is_the_newest(tmp_path, job, caplog):
    write_as_a_trainer(tmp_path / "checkpoint-9", 9, 0.0)
    write_as_a_trainer(tmp_path / "checkpoint-2", 2, 0.0)
    save(job(), 8)
    run = job(last=1)
    assert run.choose(None, False) is None
    assert "already holds a run" in caplog.text
    save(run, 1)
    save(run, 2)
    assert "which another job had left" in caplog.text
    assert steps_in(tmp_path) == [2, 8, 9]
    assert job().choose(None, True).name == "checkpoint-2"
    assert list_run(locate(tmp_path)).newest().name == "checkpoint-2"
    write_as_a_trainer(tmp_path / "checkpoint-3", 3, 0.0)  # It went on without ppckpt.
    assert job().choose(None, True).name == "checkpoint-3"


def test_a_copy_keeps_its_checksums_and_prune_goes_by_the_scores(tmp_path, job):
    run = job(metric="eval_loss")
    for step, loss in {1: 0.5, 2: 0.1, 3: 0.7}.items():
        save(run, step, loss=loss)
    copy = locate(tmp_path / "copy")
    assert len(Copier().copy(run.directory, copy).paths) == 3
    found = survey(copy, thorough=True)
    assert [(each.has_checksums, each.damage) for each in found] == [(True, None)] * 3
    upkeep.prune(copy, Keep(last=1, best=1, metric="eval_loss"), dry_run=False, foreign=True)
    assert steps_in(tmp_path / "copy") == [2, 3]


def test_a_failed_save_leaves_nothing(tmp_path, job):
    run = job(last=1)
    save(run, 1)
    with pytest.raises(SaveError), copying.changing(run.directory) as change:
        write_as_a_trainer((change.staging / "checkpoint-2").path, 2, 0.0)
        raise OSError(28, "No space left on device")
    assert steps_in(tmp_path) == [1]
    assert not [path for path in (tmp_path / ".ppckpt").iterdir() if path.is_dir()]
