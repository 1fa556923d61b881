"""A second directory follows the run, and a job moves between machines through it."""

import contextlib
import itertools
import shutil
import threading

import forked_python
import paddle
import pytest
from rigs import flip_bit
from simulated_disk import Crash
from stamped import Stamped, stamps

import ppckpt
from ppckpt import CheckpointError, ConfigError, Keep, SaveError
from ppckpt.cli import main
from ppckpt.concurrency import poll
from ppckpt.projects.project import Project
from ppckpt.storage.local import LocalStorage

KEEP = Keep(last=2, best=1, metric="acc")


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def gate(monkeypatch):
    """Lets a test hold up, or fail, whatever is written into a folder named `mirror`."""

    class Gate:
        is_open, is_reached, fault = threading.Event(), threading.Event(), None

    def guarded(real):
        def call(storage, path, *arguments):
            if "/mirror/" in f"{path}/":
                if Gate.fault:
                    Gate.fault()
                if real.__name__ == "write":
                    Gate.is_reached.set()
                    assert Gate.is_open.wait(120)
            return real(storage, path, *arguments)

        return call

    for name in ("write", "replace", "move", "remove", "list_dir"):
        monkeypatch.setattr(LocalStorage, name, guarded(getattr(LocalStorage, name)))
    Gate.is_open.set()
    yield Gate
    Gate.is_open.set()


def is_down():
    raise OSError("the host is down")


def train(run, mirror, scores, name=None, **options):
    """Resume with a new job, save each step with its score, and return the step it resumed."""
    job = Stamped().add_frozen_weight()
    with job.checkpointer(run, keep=KEEP, mirror=mirror, **options) as checkpointer:
        resumed = checkpointer.restore()
        assert not resumed or (job.held(), resumed.path.startswith(run.as_posix())) == (
            resumed.step,
            True,
        )
        for step, score in scores.items():
            job.save(checkpointer, step, name, metrics={"acc": score})
            checkpointer._session.wait_for_mirror()
    return resumed and resumed.step


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize(
    "options", [{}, {"save_frozen": "once", "_layout": Project().in_folders()}]
)
def test_the_mirror_holds_what_the_run_keeps(tmp_path, mirror, name, options):
    train(tmp_path / "run", mirror, {1: 0.1, 2: 0.9, 3: 0.3, 4: 0.4, 5: 0.5}, name, **options)
    assert list(stamps(mirror).items()) == list(stamps(tmp_path / "run").items())
    assert ppckpt.open_checkpoint(mirror).step == 5
    assert ppckpt.open_checkpoint(mirror / "best").step == 2


def test_training_goes_on_while_the_mirror_hangs_which_skips_all_but_the_best(
    tmp_path, mirror, gate
):
    job = Stamped()
    gate.is_open.clear()
    with job.checkpointer(tmp_path / "run", keep=Keep(metric="acc"), mirror=mirror) as checkpointer:
        for step, score in enumerate([0.1, 0.2, 0.9, 0.4, 0.5, 0.6], 1):
            job.save(checkpointer, step, metrics={"acc": score})
            assert gate.is_reached.wait(120)
        gate.is_open.set()
    assert list(stamps(mirror).values()) == [1, 3, 6]


def test_a_mirror_that_was_down_is_said_once_and_caught_up(tmp_path, mirror, gate, caplog):
    job = Stamped()
    with job.checkpointer(tmp_path / "run", mirror=mirror) as checkpointer:
        gate.fault = is_down
        job.save(checkpointer, 1)
        assert poll(lambda: "falling behind" in caplog.text or None, 120)
        job.save(checkpointer, 2)
        gate.fault = None
    assert caplog.text.count("the host is down") == 1
    assert stamps(mirror) == {"step-2": 2}


def test_close_fails_if_the_last_checkpoint_did_not_arrive_and_the_next_start_copies_it(
    tmp_path, mirror, gate
):
    job = Stamped().add_frozen_weight()
    checkpointer = job.checkpointer(tmp_path / "run", mirror=mirror, mirror_timeout=0.2)
    gate.fault = is_down
    job.save(checkpointer, 1)
    with pytest.raises(SaveError, match="did not reach the mirror .* ppckpt cp"):
        checkpointer.close()
    gate.fault = None
    assert train(tmp_path / "run", mirror, {}) == 1
    assert stamps(mirror) == {"step-1": 1}


def test_a_job_moves_to_a_fresh_machine_and_back_to_a_stale_one(tmp_path, mirror, caplog):
    first, second = tmp_path / "first", tmp_path / "second"
    assert train(first, mirror, {1: 0.9, 2: 0.2, 3: 0.3}) is None
    assert train(second, mirror, {4: 0.4, 5: 0.5, 6: 0.6}) == 3
    assert train(first, mirror, {7: 0.7, 8: 0.8}) == 6
    assert list(stamps(first).values()) == list(stamps(mirror).values()) == [1, 7, 8]
    assert list(stamps(second).values()) == [1, 5, 6]
    assert "another" not in caplog.text and "did not resume" not in caplog.text


def test_a_start_reads_no_checkpoint_from_a_mirror_that_is_not_ahead(tmp_path, mirror, caplog):
    train(tmp_path / "run", mirror, {1: 0.1, 2: 0.2})
    flip_bit(mirror / "step-2.pdparams", 60)
    assert train(tmp_path / "run", mirror, {}) == 2
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("file", ["step-2.pdopt", "step-2.manifest.json"])
def test_a_start_takes_the_newest_sound_checkpoint_of_either(tmp_path, mirror, caplog, file):
    train(tmp_path / "run", mirror, {1: 0.1, 2: 0.2})
    flip_bit(tmp_path / "run" / file, 60)
    assert train(tmp_path / "run", mirror, {}) == 2
    flip_bit(mirror / file, 60)
    assert train(tmp_path / "fresh", mirror, {}) == 1
    assert "Passing over a damaged checkpoint" in caplog.text


def test_an_empty_disk_is_no_fresh_start_while_the_mirror_may_hold_a_run(tmp_path, mirror, gate):
    train(tmp_path / "run", mirror, {1: 0.1})
    gate.fault = is_down
    with pytest.raises(CheckpointError, match="out of reach"):
        train(tmp_path / "fresh", mirror, {})
    gate.fault = None
    flip_bit(mirror / "step-1.pdopt", 60)
    with pytest.raises(CheckpointError, match="no sound one"):
        train(tmp_path / "fresh", mirror, {})


def test_a_stale_job_that_could_not_see_the_mirror_does_not_undo_its_progress(
    tmp_path, mirror, gate, caplog
):
    train(tmp_path / "stale", mirror, {1: 0.1}, "latest")
    train(tmp_path / "other", mirror, {900: 0.2}, "latest")
    job = Stamped().add_frozen_weight()
    checkpointer = job.checkpointer(tmp_path / "stale", mirror=mirror, mirror_timeout=1)
    gate.fault = is_down
    assert checkpointer.restore().step == 1
    assert "Resuming without the mirror" in caplog.text
    gate.fault = None
    job.save(checkpointer, 2, "latest")
    assert poll(lambda: "latest at step 900" in caplog.text or None, 120)
    with pytest.raises(SaveError, match="did not resume from"):
        checkpointer.close()
    assert stamps(mirror) == {"latest": 900}


def test_a_job_that_forgot_to_resume_does_not_overwrite_the_mirror(tmp_path, mirror, caplog):
    train(tmp_path / "first", mirror, {5: 0.1}, "latest")
    job = Stamped()
    config = {"save_model_dir": tmp_path / "fresh", "mirror_dir": mirror, "mirror_timeout": 0}
    checkpointer = ppckpt.Checkpointer.from_config(config, job.model, job.optimizer)
    checkpointer.start()
    job.save(checkpointer, 1, "latest")
    assert poll(lambda: "latest at step 5" in caplog.text or None, 120)
    with pytest.raises(SaveError, match="auto_resume"):
        checkpointer.close()
    assert stamps(mirror) == {"latest": 5}


def test_a_rollback_reaches_the_mirror_and_the_next_machine(tmp_path, mirror):
    job, run = Stamped().add_frozen_weight(), tmp_path / "run"
    train(run, mirror, {10: 0.1, 20: 0.2})
    with job.checkpointer(run, keep=KEEP, mirror=mirror) as checkpointer:
        checkpointer.restore(run / "step-10")
        job.save(checkpointer, 11, metrics={"acc": 0.1})
    assert train(tmp_path / "fresh", mirror, {}) == 11


def test_a_copy_that_reads_back_wrongly_is_not_committed(tmp_path, mirror, monkeypatch, caplog):
    real = LocalStorage.write

    def spoiling(storage, path, fill):
        result = real(storage, path, fill)
        if "/mirror/" in path and path.endswith(".pdopt"):
            flip_bit(type(mirror)(path), 60)
        return result

    monkeypatch.setattr(LocalStorage, "write", spoiling)
    job = Stamped()
    checkpointer = job.checkpointer(tmp_path / "run", mirror=mirror, mirror_timeout=0)
    job.save(checkpointer, 1)
    assert poll(lambda: "reads back with other bytes" in caplog.text or None, 120)
    with pytest.raises(SaveError):
        checkpointer.close()
    assert stamps(mirror) == {}


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_copy_leaves_the_mirror_sound_with_its_best(tmp_path, gate):
    from ppckpt.runs import replicas
    from ppckpt.runs.history import History
    from ppckpt.runs.progress import silent
    from ppckpt.runs.run import list_run
    from ppckpt.storage import locate

    run, before = tmp_path / "run", tmp_path / "before"
    train(run, before, {1: 0.9}, "latest")
    train(run, None, {2: 0.1}, "latest")
    newest, seen = list_run(locate(run)).own[-1], set()
    for crash_at in itertools.count(1):
        mirror, calls = (
            shutil.copytree(before, tmp_path / str(crash_at) / "mirror"),
            itertools.count(1),
        )

        def crash(calls=calls, crash_at=crash_at):
            if next(calls) >= crash_at:
                raise Crash

        gate.fault, is_done = crash, False
        with contextlib.suppress(Crash):
            replicas.replicate(newest, locate(mirror), KEEP, History(), silent, is_newest=True)
            is_done = True
        gate.fault = None
        seen.add(tuple(stamps(mirror).items()))
        if is_done:
            break
    assert seen == {(("latest", 1),), (("best-step-1", 1), ("latest", 2))}


SCRIPT = """
import sys, paddle, ppckpt

def main(run, mirror):
    model = paddle.nn.Linear(2, 2)
    config = {"save_model_dir": run, "mirror_dir": mirror, "mirror_timeout": float(sys.argv[3])}
    ppckpt.init_model(config, model)
    for step in (1, 2, 3):
        ppckpt.save_model(model, None, run, global_step=step)
    ppckpt.save_model(model, None, f"{run}-exports", prefix="export")

main(*sys.argv[1:3])
"""


@pytest.mark.slow
@pytest.mark.parametrize("works", [True, False])
def test_a_job_on_save_model_waits_for_the_mirror_at_its_exit(tmp_path, mirror, works):
    if not works:
        mirror.write_text("not a directory")
    arguments = [str(tmp_path / "run"), str(mirror), "300" if works else "0.2"]
    done = forked_python.run(["-c", SCRIPT, *arguments], capture_output=True, text=True)
    assert done.returncode == (0 if works else 1), done.stderr
    if works:
        assert [(c.name, c.step) for c in ppckpt.list_checkpoints(mirror)] == [("latest", 3)]
    else:
        assert "did not reach the mirror" in done.stderr


def test_a_loop_goes_on_from_the_mirror_on_another_machine(tmp_path, mirror):
    def epochs_trained(run, count):
        job = Stamped()
        config = {"save_model_dir": tmp_path / run, "mirror_dir": mirror}
        with ppckpt.Loop(config, job.model, job.optimizer) as loop:
            trained = []
            for epoch in loop.epochs(count):
                trained += [epoch for _ in loop.batches([[0], [1]])]
        return trained

    assert epochs_trained("first", 2) == [1, 1, 2, 2]
    assert epochs_trained("second", 3) == [3, 3]


def test_a_mirror_inside_the_run_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="lie in one another"):
        Stamped().checkpointer(tmp_path, mirror=tmp_path / "mirror")


def test_cp_of_a_run_can_be_repeated_and_copies_only_what_is_new(tmp_path, capsys):
    run, backup = tmp_path / "run", tmp_path / "backup"
    train(run, None, {1: 0.1})
    train(run, None, {2: 0.2}, "latest")
    assert main(["cp", str(run), str(backup)]) == 0
    train(run, None, {3: 0.3}, "latest")
    capsys.readouterr()
    assert main(["cp", str(run), str(backup)]) == 0
    assert capsys.readouterr().out.count("Copied to") == 1
    assert stamps(backup) == {"step-1": 1, "latest": 3}
    train(backup, None, {4: 0.4}, "latest")
    train(run, None, {5: 0.5, 6: 0.6}, "latest")
    assert main(["cp", str(run), str(backup)]) == 2  # It would replace a save that was made there.
    assert stamps(backup)["latest"] == 4


@pytest.mark.parametrize("there", ["nothing", "volume", "volume/mirror"])
def test_a_mirror_whose_volume_may_not_be_mounted_draws_a_warning(tmp_path, caplog, there):
    train(tmp_path / "first", tmp_path / "mirror", {1: 0.5})
    train(tmp_path / "fast/second", tmp_path / "beside_other_files", {1: 0.5})
    assert "mount" not in caplog.text.replace(str(tmp_path), "")
    (tmp_path / there).mkdir(parents=True)
    train(tmp_path / "third", tmp_path / "volume/mirror", {1: 0.5})
    assert "stop this job and mount that" in caplog.text


def test_a_job_that_wants_a_new_run_hears_that_the_mirror_must_change_too(tmp_path, mirror, caplog):
    def start(run, weights):
        job = Stamped()
        paddle.save(job.model.state_dict(), str(tmp_path / weights))
        config = {"save_model_dir": tmp_path / run, "mirror_dir": mirror}
        config["pretrained_model"] = str(tmp_path / weights)
        caplog.clear()
        with ppckpt.Loop(config, job.model, job.optimizer) as loop:
            list(loop.epochs(1))
        return [line.split(",")[0] for line in caplog.messages if "another Global.mirror" in line]

    finished = "This run has already finished"
    assert start("first", "a.pdparams") == []
    assert start("second", "a.pdparams") == [finished]
    assert start("third", "b.pdparams") == ["Global.pretrained_model has changed", finished]


def test_the_checkpointers_word_for_the_mirror_is_no_config_key(caplog):
    ppckpt.init_model({"Global": {"mirror": "elsewhere"}}, paddle.nn.Linear(1, 1))
    assert "Did you mean 'mirror_dir'?" in caplog.text
