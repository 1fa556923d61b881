"""Locks, kills, signals and consoles, with real processes. These run on every system."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import portable_job
import pytest
from portable_job import KEYS, WINDOWS, heard, press, running, started
from runs.stamped import Stamped, assert_plain_readers_see_one_save, stamp_of, stamps

import ppckpt
from ppckpt import processes
from ppckpt.concurrency import poll

pytestmark = pytest.mark.slow


def assert_a_rival_is_refused(run):
    with running("hold_the_lock", run) as rival:
        output = rival.communicate(timeout=60)[0]
    assert "Another job is writing" in output and f"process {os.getpid()}" in output


def test_the_lock_names_its_holder_and_ends_with_it(tmp_path):
    job = Stamped()
    with running("hold_the_lock", tmp_path) as holder, job.checkpointer(tmp_path) as checkpointer:
        pid = int(heard(holder))
        with pytest.raises(ppckpt.SaveError, match=f"Another job is writing.*process {pid}"):
            job.save(checkpointer, 1)
        assert processes.is_running(pid)
        holder.kill()
        assert poll(lambda: not processes.is_running(pid) or None, 60)
        job.save(checkpointer, 2)
    assert stamps(tmp_path) == {"step-2": 2}


def test_the_lock_outlasts_a_copy_of_the_run_by_its_own_job(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path / "run") as checkpointer:
        job.save(checkpointer, 1)
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        assert_a_rival_is_refused(tmp_path / "run")
        with running("hold_the_lock", tmp_path / "backup") as other:
            assert heard(other)


@pytest.mark.skipif(WINDOWS, reason="Windows renames no folder that holds an open file")
def test_a_job_that_renames_its_run_is_not_its_own_rival(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path / "old") as old, job.checkpointer(tmp_path / "new") as new:
        job.save(old, 1)
        (tmp_path / "old").rename(tmp_path / "new")
        job.save(new, 2)
        old.close()
        assert_a_rival_is_refused(tmp_path / "new")


@pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
def test_a_forked_worker_neither_keeps_nor_ends_the_lock(tmp_path):
    with running("hold_the_lock_and_fork", tmp_path) as holder:
        worker, job = int(heard(holder)), Stamped()
        with job.checkpointer(tmp_path) as checkpointer:
            with pytest.raises(ppckpt.SaveError, match="Another job"):
                job.save(checkpointer, 1)
            holder.kill()
            holder.wait()
            job.save(checkpointer, 2)
        assert processes.is_running(worker)


def test_a_job_of_the_first_release_and_ours_exclude_each_other(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the first release ran on Linux only")
    job, lock = Stamped(), tmp_path / ".ppckpt/writer.lock"
    as_it_locked = (
        "import fcntl, sys; file = open(sys.argv[1], 'a'); "
        "fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB); print('said ok', flush=True); input()"
    )
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1)
        with started("-c", as_it_locked, lock) as old:
            assert "BlockingIOError" in old.communicate(timeout=60)[0]
    with started("-c", as_it_locked, lock) as old, job.checkpointer(tmp_path) as checkpointer:
        heard(old)
        with pytest.raises(ppckpt.SaveError, match="Another job"):
            job.save(checkpointer, 2)


def kill_soon(writer, rng):
    """Kill a writer within its next few commits, and return the last thing that it said."""
    heard(writer)
    begun = time.monotonic()
    said = [heard(writer)]
    time.sleep(rng.uniform(0, 2 * (time.monotonic() - begun)))
    writer.kill()
    writer.wait()
    later = (line for line in writer.stdout if line.startswith("said ") and line.endswith("\n"))
    return [*said, *(line.split()[1] for line in later)][-1]


def assert_sound_for_other_programs(run):
    files = [file for file in run.iterdir() if not file.name.startswith(".")]
    assert_plain_readers_see_one_save({file.name: file.read_bytes() for file in files})


@pytest.mark.skipif(not WINDOWS, reason="tests/runs does this many more times, with fork")
def test_a_job_that_is_killed_at_random_moments_loses_nothing(tmp_path):
    rng = random.Random(0)
    for _ in range(int(os.environ.get("PPCKPT_KILLS", "30")) // 10):
        with running("save_forever", tmp_path) as writer:
            confirmed = int(kill_soon(writer, rng))
        found = stamps(tmp_path)
        assert found["latest"] in (confirmed, confirmed + 1)
        assert found[f"step-{found['latest']}"] == found["latest"]
        assert_sound_for_other_programs(tmp_path)


def test_a_commit_that_is_killed_beside_a_reader_leaves_one_whole_save(tmp_path):
    job, rng, run, interrupted = Stamped(), random.Random(0), tmp_path / "run", 0
    sources = [tmp_path / str(step) / "latest" for step in (1, 2)]
    for step, source in enumerate([*sources, run / "latest"], start=1):
        with job.checkpointer(source.parent) as checkpointer:
            job.save(checkpointer, step, "latest")
    for _ in range(int(os.environ.get("PPCKPT_KILLS", "30" if WINDOWS else "10"))):
        with running("copy_forever", run / "latest", *sources) as writer:
            heard(writer)
            reader = ppckpt.open_checkpoint(run / "latest")
            kill_soon(writer, rng)
        interrupted += any(not name.endswith(".lock") for name in os.listdir(run / ".ppckpt"))
        assert {stamp_of(reader), stamps(run)["latest"]} <= {1, 2}
        del reader
        assert_sound_for_other_programs(run)
    assert interrupted
    with job.checkpointer(run) as checkpointer:
        job.save(checkpointer, 4, "latest")
    assert {name.split(".")[0] or name for name in os.listdir(run)} == {
        ".ppckpt",
        ".ppckpt-run.json",
        "latest",
    }


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("wrapper", [[], ["-m", "ppckpt", "run", sys.executable]], ids=["", "run"])
def test_a_key_asks_the_job_to_stop(key, wrapper):
    with started(*wrapper, portable_job.__file__, "wait_for_a_signal") as job:
        heard(job)
        press(key, job)
        assert job.wait(60) == 75, job.stdout.read()


def test_a_command_does_not_outlive_ppckpt_run():
    command = [sys.executable, portable_job.__file__, "wait_for_a_signal"]
    with started("-m", "ppckpt", "run", *command) as wrapper:
        pid = int(heard(wrapper))
        wrapper.kill()
        assert poll(lambda: not processes.is_running(pid) or None, 60)


def test_a_process_knows_who_started_it():
    ask = "from ppckpt.processes import ancestors; print('said', ','.join(map(str, ancestors())))"
    relay = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    with started("-c", relay, ask) as child:
        assert {child.pid, os.getpid()} <= set(map(int, heard(child).split(",")))


def test_a_gbk_console_shows_chinese_and_survives_the_rest(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1, ["最佳", "한글🙂"])

    def output(*arguments, status=0):
        command = [sys.executable, "-m", "ppckpt", *arguments]
        variables = os.environ | {"PYTHONIOENCODING": "gbk"}
        done = subprocess.run(command, env=variables, capture_output=True, input=b"", timeout=60)
        assert done.returncode == status, done.stderr
        return (done.stdout + done.stderr).decode("gbk")

    assert "最佳" in output("ls", tmp_path)
    assert "最佳" in output("inspect", tmp_path / "最好🙂", status=2)
    rows = json.loads(output("ls", tmp_path, "--json"))["checkpoints"]
    assert {row["name"] for row in rows} == {"最佳", "한글🙂"}


def test_a_closed_pipe_ends_a_report_quietly(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "ppckpt", "ls", tmp_path]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, input=b"", timeout=60)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
