"""A run knows its own saves, wherever it lies and whatever is copied into it."""

import shutil

import pytest
from rigs import flip_bit
from simulated_disk import SimulatedDisk
from stamped import Stamped, stamps

import ppckpt
from ppckpt import Keep
from ppckpt.cli import main
from ppckpt.formats.manifest import dump_checksummed, parse_checksummed
from ppckpt.runs.journal import LEDGER


def train(run, steps, name=None):
    """Resume the run with a new job, save these steps, and return the step that was resumed."""
    job = Stamped()
    with job.checkpointer(run, keep=Keep(last=2)) as checkpointer:
        resumed = checkpointer.restore()
        for step in steps:
            job.save(checkpointer, step, name)
    return resumed and resumed.step


def copy_by_hand(source, run):
    for file in source.parent.glob(f"{source.name}.*"):
        shutil.copy(file, run)


def steps_in(run):
    return list(stamps(run).values())


@pytest.mark.parametrize("how", ["rename", "cp", "lose the ledger"])
def test_a_copy_stays_one_when_the_run_moves(tmp_path, caplog, how):
    base, run, moved = tmp_path / "base", tmp_path / "run", tmp_path / "moved"
    train(base, [700, 800, 900])
    train(run, [1, 2])
    copy_by_hand(base / "step-900", run)
    if how == "cp":
        assert main(["cp", str(run), str(moved)]) == 0
    else:
        run.rename(moved)
    if how == "lose the ledger":
        (moved / LEDGER).unlink()
    assert train(moved, [3, 4, 5]) == 2
    assert "step-900 is at a later step (it was copied" in caplog.text
    assert steps_in(moved) == [900, 4, 5]


def test_a_save_of_the_run_that_used_to_lie_here_is_a_copy(tmp_path):
    run = tmp_path / "run"
    train(run, [700, 800, 900])
    run.rename(tmp_path / "old")
    train(run, [1, 2])
    copy_by_hand(tmp_path / "old" / "step-900", run)
    assert train(run, [3, 4]) == 2
    assert steps_in(run) == [900, 3, 4]


def test_a_save_of_a_fork_is_a_copy(tmp_path, caplog):
    run, fork = tmp_path / "run", tmp_path / "fork"
    train(run, [1, 2])
    shutil.copytree(run, fork)
    assert train(fork, [30, 40]) == 2
    copy_by_hand(fork / "step-40", run)
    assert train(run, [3, 4]) == 2
    assert "step-40 is at a later step" in caplog.text
    assert (steps_in(run), steps_in(fork)) == ([40, 3, 4], [30, 40])


@pytest.mark.parametrize("names_the_directory", [True, False])
def test_a_job_that_resumed_elsewhere_leaves_another_jobs_saves(
    tmp_path, caplog, names_the_directory
):
    job, out = Stamped(), tmp_path / "out"
    train(tmp_path / "base", [5000])
    train(out, [200, 300])
    config = {"checkpoints": tmp_path / "base/step-5000", "keep_checkpoint_max": 1}
    config["save_model_dir"] = out if names_the_directory else None
    ppckpt.init_model(config, job.model, job.optimizer)
    for step in (5001, 5002):
        job.stamp(step)
        ppckpt.save_model(job.model, job.optimizer, out, prefix=f"step-{step}", stamp=step)
    assert steps_in(out) == [200, 300, 5002]
    assert caplog.text.count("which this job did not resume from") == 1


def test_a_job_that_resumed_a_backup_of_the_run_goes_on_with_the_run(tmp_path, caplog):
    job, run = Stamped(), tmp_path / "run"
    train(run, [1, 2])
    assert main(["cp", str(run), str(tmp_path / "backup")]) == 0
    with job.checkpointer(run, keep=Keep(last=1)) as checkpointer:
        checkpointer.restore(tmp_path / "backup")
        job.save(checkpointer, 3)
    assert steps_in(run) == [3]
    assert not caplog.records


@pytest.mark.parametrize("how", ["cp", "by hand"])
def test_a_save_that_is_restored_from_a_backup_has_its_place_again(tmp_path, how):
    run, backup = tmp_path / "run", tmp_path / "backup"
    train(run, [1, 2])
    assert main(["cp", str(run), str(backup)]) == 0
    flip_bit(run / "step-1.manifest.json", 40)
    if how == "cp":
        assert main(["cp", "--force", str(backup / "step-1"), str(run / "step-1")]) == 0
    else:
        copy_by_hand(backup / "step-1", run)
    assert train(run, [3]) == 2
    assert steps_in(run) == [2, 3]


def test_a_backup_that_is_brought_up_to_date_has_the_runs_order(tmp_path):
    run, backup = tmp_path / "run", tmp_path / "backup"
    for steps in ([1, 2], [3]):
        train(run, steps)
        assert main(["cp", "--force", str(run), str(backup)]) == 0
    assert train(backup, [4]) == 3
    assert steps_in(backup) == [3, 4]


def test_copying_a_backup_again_does_not_wind_back_a_run_that_has_gone_on(tmp_path):
    backup, run = tmp_path / "backup", tmp_path / "run"
    train(backup, [2, 3])
    for steps in ([4, 5], []):
        assert main(["cp", str(backup), str(run)]) == 0
        train(run, steps)
    assert steps_in(run) == [2, 3, 4, 5]


def test_a_run_that_is_copied_into_another_stays_copies(tmp_path):
    train(tmp_path / "theirs", [800, 900])
    train(tmp_path / "ours", [1])
    assert main(["cp", str(tmp_path / "theirs"), str(tmp_path / "ours")]) == 0
    assert train(tmp_path / "ours", [2, 3]) == 1
    assert steps_in(tmp_path / "ours") == [800, 900, 2, 3]


def test_replacing_a_copy_is_said(tmp_path, caplog):
    train(tmp_path / "theirs", [2])
    train(tmp_path / "ours", [1])
    copy_by_hand(tmp_path / "theirs" / "step-2", tmp_path / "ours")
    train(tmp_path / "ours", [2])
    assert "step-2, which was a copy" in caplog.text


def test_a_damaged_ledger_is_said_and_written_anew(tmp_path, caplog):
    train(tmp_path, [1, 2])
    flip_bit(tmp_path / LEDGER, 60)
    assert train(tmp_path, [3]) == 2
    assert f"{LEDGER} cannot be read" in caplog.text
    caplog.clear()
    assert steps_in(tmp_path) == [2, 3]
    assert not caplog.records


@pytest.mark.parametrize(
    ("notes", "fields", "is_own"),
    [
        ({}, {}, True),
        ({"in_ledger": True}, {}, False),
        ({"home": "elsewhere"}, {}, False),
        ({}, {"created": 1e9}, False),
        ({}, {"sequence": 1}, False),
    ],
)
def test_only_what_an_older_release_has_saved_here_since_is_the_runs_own(
    tmp_path, notes, fields, is_own
):
    train(tmp_path, [1])
    ledger = (tmp_path / LEDGER).read_bytes()
    train(tmp_path, [3])
    (tmp_path / LEDGER).write_bytes(ledger)
    manifest = tmp_path / "step-3.manifest.json"
    stored = parse_checksummed(manifest.read_bytes(), "") | fields
    del stored["checksum"], stored["notes"]["in_ledger"]
    stored["notes"] |= notes
    manifest.write_bytes(dump_checksummed(stored))
    assert train(tmp_path, [4, 5]) == (3 if is_own else 1)
    assert steps_in(tmp_path) == ([4, 5] if is_own else [3, 4, 5])


@pytest.mark.parametrize("source", ["a fork", "a copy inside the run"])
def test_a_job_that_resumed_another_line_of_training_leaves_the_runs_saves(tmp_path, source):
    job, run, other = Stamped(), tmp_path / "run", tmp_path / "other"
    train(run, [1, 2])
    if source == "a fork":
        shutil.copytree(run, other)
    train(other, [30])
    if source != "a fork":
        copy_by_hand(other / "step-30", run)
    with job.checkpointer(run, keep=Keep(last=1)) as checkpointer:
        checkpointer.restore((other if source == "a fork" else run) / "step-30")
        job.save(checkpointer, 31)
    assert steps_in(run)[-3:] == [1, 2, 31]


@pytest.mark.parametrize("names_the_directory", [True, False])
def test_a_job_that_began_from_scratch_leaves_even_the_steps_that_it_has_passed(
    tmp_path, caplog, names_the_directory
):
    job = Stamped()
    train(tmp_path, [1, 2])
    config = {"keep_checkpoint_max": 1, "save_model_dir": tmp_path if names_the_directory else None}
    ppckpt.init_model(config, job.model, job.optimizer)
    job.stamp(50)
    ppckpt.save_model(job.model, job.optimizer, tmp_path, prefix="step-50", stamp=50)
    assert steps_in(tmp_path) == [1, 2, 50]
    assert "step-2" in caplog.text


def test_retention_deletes_no_name_of_the_save_that_it_follows(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path, keep=Keep(last=0)) as checkpointer:
        job.save(checkpointer, 1, ["iter_epoch_1", "step-1"])
    assert stamps(tmp_path) == {"iter_epoch_1": 1, "step-1": 1}


def test_at_each_moment_of_a_save_and_after_a_power_cut_the_newest_is_the_last_committed():
    disk, moments = SimulatedDisk(), []
    train(disk.run, [1], "latest")
    train(disk.run, [2])
    disk.after_each = lambda: moments.extend([dict(disk.files), disk.after_power_cut(bool)])
    train(disk.run, [3], "latest")
    for files in moments:
        run = SimulatedDisk(files).run
        assert ppckpt.open_checkpoint(run).step == max(steps_in(run))


def test_a_reader_whose_ledger_is_out_of_date_lists_again():
    disk = SimulatedDisk()
    train(disk.run, [1])
    before = dict(disk.files)
    train(disk.run, [2])

    class Overtaken(SimulatedDisk):
        def open(self, path):
            file = super().open(path)
            if path.endswith(LEDGER):
                self.files = disk.files
            return file

    assert ppckpt.open_checkpoint(Overtaken(before).run).step == 2
