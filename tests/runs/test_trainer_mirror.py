"""The mirror of a Trainer's folders, without any Trainer."""

import contextlib
import shutil

import pytest
from runs.simulated_disk import Crash
from runs.test_trainer_run import crash_after, flip_a_bit, save, skip_syncs, steps_in

import ppckpt
from ppckpt.errors import CorruptCheckpointError, SaveError
from ppckpt.runs import copying, trainer_replicas
from ppckpt.runs.retention import Keep
from ppckpt.runs.trainer_run import TrainerRun
from ppckpt.save.mirror import Mirror
from ppckpt.storage import locate

KEEP = Keep(last=1)


@pytest.fixture(autouse=True)
def _copies_only_when_waited_for(monkeypatch):
    monkeypatch.setattr(Mirror, "_start_thread", lambda mirror: None)
    monkeypatch.setattr("ppckpt.save.mirror._POLL_SECONDS", 0)


@contextlib.contextmanager
def job(folder, target, keep=KEEP):
    mirror = Mirror(locate(folder), locate(target), trainer_replicas)
    mirror.keep, mirror.timeout = keep, 0.2
    with contextlib.closing(TrainerRun(locate(folder), keep)) as run:
        yield run, mirror


def catch_up(mirror):
    mirror.request()
    mirror.wait()


def resume(run, mirror):
    """Return the step and the value of the weights that a job would go on from."""
    mirror.fetch()
    checkpoint = ppckpt.open_checkpoint(run.choose(None, True).path)
    return checkpoint.step, checkpoint.weights()["w"][0]


def test_a_job_moves_to_a_fresh_machine_and_back_with_its_best(tmp_path):
    first, second, target = (tmp_path / name for name in ("first", "second", "mirror"))
    with job(first, target) as (run, mirror):
        for step in (1, 2, 3):
            save(run, step, value=step, best="checkpoint-1")
        catch_up(mirror)
    assert steps_in(target) == [1, 3]
    with job(second, target) as (run, mirror):
        assert resume(run, mirror) == (3, 3)
        assert steps_in(second) == [1, 3]
        for step in (4, 5):
            save(run, step, value=step, best="checkpoint-4")
            catch_up(mirror)
    assert steps_in(target) == [4, 5]
    with job(first, target) as (run, mirror):
        assert resume(run, mirror) == (5, 5)
        assert 4 in steps_in(first)


def test_the_earlier_best_stays_until_the_new_one_has_arrived(tmp_path, monkeypatch):
    target, copy_file = tmp_path / "mirror", copying.copy_file

    def fail_for_the_best(file, *arguments):
        if "checkpoint-2" in file.name:
            raise OSError("the host is down")
        copy_file(file, *arguments)

    with job(tmp_path / "run", target) as (run, mirror):
        save(run, 1, best="checkpoint-1")
        catch_up(mirror)
        for step in (2, 3):
            save(run, step, best="checkpoint-2")
        with monkeypatch.context() as patch:
            patch.setattr(copying, "copy_file", fail_for_the_best)
            with pytest.raises(SaveError, match="the host is down"):
                catch_up(mirror)
        assert steps_in(target) == [1, 3]
        catch_up(mirror)
    assert steps_in(target) == [2, 3]


def test_a_folder_that_is_pruned_while_it_is_copied_still_arrives(tmp_path, monkeypatch, caplog):
    copy_file, later = copying.copy_file, [2]
    with job(tmp_path / "run", tmp_path / "mirror") as (run, mirror):

        def copy_after_a_save(*arguments):
            if later:
                save(run, later.pop())
            copy_file(*arguments)

        save(run, 1)
        monkeypatch.setattr(copying, "copy_file", copy_after_a_save)
        catch_up(mirror)
    assert (steps_in(tmp_path / "run"), steps_in(tmp_path / "mirror")) == ([2], [1])
    assert "falling behind" not in caplog.text


def test_a_rollback_on_a_fresh_machine_becomes_the_mirrors_newest(tmp_path):
    target, keep = tmp_path / "mirror", Keep()
    with job(tmp_path / "first", target, keep) as (run, mirror):
        for step in (10, 20, 30):
            save(run, step, value=1)
            catch_up(mirror)
    with job(tmp_path / "second", target, keep) as (run, mirror):
        mirror.note_start(is_fresh=False)
        run.choose(locate(target / "checkpoint-10"), False)
        save(run, 20, value=2)
        catch_up(mirror)
    with job(tmp_path / "third", target, keep) as (run, mirror):
        assert resume(run, mirror) == (20, 2)


def test_a_start_from_scratch_does_not_overwrite_the_mirror(tmp_path):
    with job(tmp_path / "first", tmp_path / "mirror") as (run, mirror):
        save(run, 10)
        catch_up(mirror)
    with job(tmp_path / "second", tmp_path / "mirror") as (run, mirror):
        mirror.note_start(is_fresh=True)
        save(run, 1)
        with pytest.raises(SaveError, match="did not resume from"):
            catch_up(mirror)
    assert steps_in(tmp_path / "mirror") == [10]


def test_a_mirror_that_has_vanished_draws_a_warning(tmp_path, caplog):
    with job(tmp_path / "run", tmp_path / "mirror") as (run, mirror):
        for step in (1, 2, 3):
            if step == 2:
                shutil.rmtree(tmp_path / "mirror")
            save(run, step)
            catch_up(mirror)
    assert caplog.text.count("check that that is mounted") == 1


def test_damage_neither_reaches_the_mirror_nor_comes_from_it(tmp_path):
    folder, target = tmp_path / "run", tmp_path / "mirror"
    with job(folder, target, Keep()) as (run, mirror):
        for step in (1, 2):
            save(run, step, value=step)
            catch_up(mirror)
        save(run, 3)
        flip_a_bit(folder / "checkpoint-3/model_state.pdparams")
        with pytest.raises(SaveError, match="checksum"):
            catch_up(mirror)
    assert steps_in(target) == [1, 2]
    flip_a_bit(target / "checkpoint-2/model_state.pdparams")
    with job(tmp_path / "fresh", target) as (run, mirror):
        assert resume(run, mirror) == (1, 1)
    (target / "checkpoint-1/optimizer.pdopt").unlink()
    with (
        job(tmp_path / "another", target) as (run, mirror),
        pytest.raises(CorruptCheckpointError, match="no sound one"),
    ):
        mirror.fetch()


@pytest.mark.slow
def test_a_crash_at_any_operation_of_a_copy_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    skip_syncs(monkeypatch)
    # As on a store that renames no folder, where the files arrive one by one.
    monkeypatch.setattr("ppckpt.runs.journal._move_whole_folder", lambda staged, target: None)
    seen, has_finished = [], False
    while not has_finished:
        shutil.rmtree(tmp_path)
        with job(tmp_path / "lost", tmp_path / "mirror") as (run, mirror):
            save(run, 1, value=1)
            catch_up(mirror)
            save(run, 2, value=2)
            with monkeypatch.context() as patch, contextlib.suppress(Crash):
                crash_after(patch, len(seen))
                mirror._copy_what_is_new()
                has_finished = True
        with job(tmp_path / "fresh", tmp_path / "mirror") as (run, mirror):
            seen.append(resume(run, mirror))
    assert seen == sorted(seen)
    assert set(seen) == {(1, 1), (2, 2)}
