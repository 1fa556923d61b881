import os
import signal
import subprocess
import sys
import tempfile
import time

import forked_python
import psutil
import pytest
from check.checking import JOBS, check
from cli.command_line import run

import ppckpt

pytestmark = pytest.mark.slow

QUICK = ("--json", "--epoch-within", 0, "--steps", 4)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield
    assert not list((tmp_path / "temporary").glob("ppckpt-check-*"))


def files_here():
    paths = [os.path.join(at, name) for at, _, names in os.walk(".") for name in names]
    return {path: (os.stat(path).st_mtime_ns, os.stat(path).st_size) for path in paths}


@pytest.mark.parametrize(
    ("job", "resumed_at"),
    [
        ("loop dropout global_augmentation mirror", [3, 6]),
        ("by_hand evaluation async dropout own_adamw", [3, 6]),
        ("by_epoch own_files", [6, 12]),
        ("fit accumulation dropout global_augmentation", [4, 6]),
        ("gan", [3]),
        ("static", [4]),
    ],
)
def test_a_sound_job_raises_no_alarm_and_leaves_no_file(job, resumed_at):
    report = check(*job.split(), status=0)
    assert (report["verdict"], report["difference"]) == ("exact", None)
    assert [resume["step"] for resume in report["resumes"]] == resumed_at
    assert all(resume["steps_compared"] >= 5 for resume in report["resumes"])
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("job", "step", "what", "cause", "named"),
    [
        ("by_hand no_sampler", 4, "batch", "data", "3 steps earlier"),
        ("by_hand epoch_off_by_one", 4, "batch", "data", "3 steps later"),
        ("by_hand unseeded_augmentation", 4, "batch", "data", "nothing seeds it"),
        ("by_hand own_augmentation", 4, "batch", "generator", "loader.dataset.generator"),
        ("by_hand own_generator", 4, "weights", "generator", "2.generator"),
        ("by_hand unseeded_generator", 4, "weights", "generator", "2.generator"),
        ("by_hand dropout seeded_at_start", 4, "weights", "generator", "Paddle's"),
        ("by_hand late_attribute", 6, "weights", "attribute", "2.counter.calls is not restored"),
        ("by_hand variable", 4, "weights", "variable", "warmth"),
        ("by_hand loose_scheduler", 4, "rate", "schedule", "scheduler.last_epoch"),
        ("by_hand no_optimizer", 4, "optimizer", "optimizer", "velocity of 0.weight"),
        ("by_hand initialised_late", 4, "weights", "weights", "update: 4.weight"),
        ("by_hand no_ema", 4, "copy", "extra", "ema"),
        ("by_hand no_ema teacher", 4, "weights", "extra", "does not restore: ema"),
        ("by_hand random_loss_weights", 4, "weights", "extra", "does not restore: loss_weights"),
        ("by_hand crash", 4, "failure", "failure", "KeyError"),
        ("gan no_optimizer", 4, "optimizer", "optimizer", "moment1 of g.weight"),
        ("static data_restarts", 5, "batch", "data", "4 steps earlier"),
        ("by_epoch never_resumes", 7, "weights", "no_resume", "starts over"),
    ],
)
def test_a_planted_fault_is_found_and_named(job, step, what, cause, named):
    difference = check(*job.split(), status=1, flags=QUICK)["difference"]
    assert (difference["step"], difference["what"], difference["cause"]) == (step, what, cause)
    assert named in " ".join(difference[key] for key in ("description", "explanation", "way_out"))


@pytest.mark.parametrize(
    ("job", "cause"),
    [("by_epoch epochs_restart", "position"), ("by_epoch accumulation", "gradients")],
)
def test_faults_of_a_job_that_saves_by_epoch(job, cause):
    assert check(*job.split(), status=1)["difference"]["cause"] == cause


def test_a_fault_of_the_epochs_end_alone_is_reported_in_words():
    result = check("by_hand", "after_the_save", status=1, flags=())
    assert result.out.splitlines()[:3] == [
        "Resumed step-3 (step 3, in mid-epoch): 8 steps compared, across an epoch's end.",
        "Resumed latest (step 6, at an epoch's end): differs.",
        "The job does not resume exactly.",
    ]
    assert "at step 7, the learning rate is" in result.out
    assert "Resuming from latest" in result.err


def test_noisy_kernels_are_told_from_lost_state():
    assert (
        check("by_hand", "noisy_kernels", status=0, flags=QUICK)["verdict"] == "not_deterministic"
    )
    for fault, cause in [("attribute", "attribute"), ("no_sampler", "data")]:
        report = check("by_hand", "noisy_kernels", fault, status=1, flags=QUICK)
        assert report["difference"]["cause"] == cause


def test_a_job_without_auto_resume_is_made_to_resume():
    assert check("by_epoch", "no_auto_resume", status=0, flags=QUICK)["needs_auto_resume"]


@pytest.mark.parametrize(
    ("job", "flags", "reason"),
    [
        ("by_epoch one_epoch", (), "no step after a checkpoint"),
        ("by_epoch", ("--max-steps", 2), "no checkpoint in 2 steps"),
        ("by_epoch never_resumes without_ppckpt", (), "without using ppckpt"),
        ("by_hand rate_0", (), "No weight changed"),
        ("network", (), "without a training step"),
        ("typo", (), "KeyError: 'typo'"),
    ],
)
def test_nothing_to_check(job, flags, reason):
    assert reason in check(*job.split(), status=2, flags=("--json", *flags))["error"]
    assert files_here() == {}


def test_a_wrong_call():
    assert "Name a command" in run("check", status=2).err
    assert "Cannot run no-such-program" in run("check", "no-such-program", status=2).err
    assert "whole number from 1" in run("check", "--steps", 0, "python", status=2).err


def test_a_finished_run_is_checked_afresh_and_stays_as_it_was():
    forked_python.run([JOBS, "by_epoch", "own_files"], check=True)
    before = files_here()
    assert check("by_epoch", "own_files", status=0, flags=QUICK)["resumes"][0]["step"] == 6
    assert files_here() == before
    assert ppckpt.open_checkpoint("run").epoch == 3


@pytest.mark.skipif(not forked_python.CAN_FORK, reason="The launcher's ranks need Linux")
def test_every_rank_is_compared_under_the_launcher():
    assert check("loop", "dropout", status=0, flags=QUICK, ranks=2)["verdict"] == "exact"
    difference = check("loop", "rank_1_counts", status=1, flags=QUICK, ranks=2)["difference"]
    assert (difference["rank"], difference["what"]) == (1, "batch")
    assert os.listdir() == []


def test_a_new_python_is_probed_from_its_start_and_its_workers_are_ended():
    me = psutil.Process()
    before = set(me.children(recursive=True))
    report = run("check", *QUICK, sys.executable, JOBS, "loop", "workers", "dropout").json
    assert report["verdict"] == "exact"
    assert set(me.children(recursive=True)) <= before  # Those of earlier tests may have gone.


STRAYS = """
import os, subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
stray = subprocess.Popen(sleep, start_new_session=True)
with open("pids.tmp", "w") as file:
    print(os.getpid(), stray.pid, file=file)
os.replace("pids.tmp", "pids")
time.sleep(600)
"""


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such signals")
def test_a_signal_ends_every_process_of_the_job(tmp_path):
    command = [sys.executable, "-m", "ppckpt", "check", sys.executable, "-c", STRAYS]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as checker:
        while not os.path.exists("pids"):
            assert checker.poll() is None
            time.sleep(0.05)
        with open("pids") as file:
            started = [psutil.Process(int(pid)) for pid in file.read().split()]
        checker.send_signal(signal.SIGTERM)
        assert b"Interrupted" in checker.communicate()[1]
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in started)


def test_a_job_that_hangs_runs_out_of_time():
    hang = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert "ran out of time" in run("check", "--timeout", 0.2, *hang, status=2).err
