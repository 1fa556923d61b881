import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import forked_python
import pytest
from stamped import Stamped, assert_plain_readers_see_one_save, stamp_of, stamps

import ppckpt
from ppckpt import SaveError

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("saving_job.py")


@contextlib.contextmanager
def running(scenario, directory):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with forked_python.Popen(
        [JOB, scenario, directory], start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def flat_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


def test_sigkill_at_random_moments_never_loses_a_checkpoint(tmp_path):
    rng, interrupted = random.Random(0), 0
    with running("fork_a_saver_per_line", tmp_path) as parent:
        for _ in range(int(os.environ.get("PPCKPT_KILLS", "40"))):
            parent.stdin.write("\n")
            victim, confirmed = int(parent.stdout.readline()), int(parent.stdout.readline())
            time.sleep(rng.uniform(0, 0.1))
            os.kill(victim, signal.SIGKILL)
            while not (line := parent.stdout.readline()).startswith("ended"):
                confirmed = int(line)
            assert line.split() == ["ended", "9"]
            interrupted += len(list((tmp_path / ".ppckpt").iterdir())) > 1
            found = stamps(tmp_path)
            assert found["latest"] in (confirmed, confirmed + 1)
            assert found[f"step-{found['latest']}"] == found["latest"]
            assert_plain_readers_see_one_save(flat_files(tmp_path))
    assert interrupted >= 10


def test_a_reader_keeps_working_while_a_writer_overwrites_and_prunes(tmp_path):
    job, seen = Stamped(width=400), set()
    with running("save_forever", tmp_path) as writer:
        writer.stdout.readline()
        early = ppckpt.open_checkpoint(tmp_path / "step-1")
        while len(seen) < 25:
            assert writer.poll() is None
            seen.add(stamp_of(ppckpt.open_checkpoint(tmp_path / "latest")))
            assert all(stamp_of(c) == c.step for c in ppckpt.list_checkpoints(tmp_path))
            assert job.checkpointer(tmp_path).restore().step == job.held()
            assert ppckpt.load_pretrained(job.model, tmp_path, strict=True).loaded
    assert not (tmp_path / "step-1.pdparams").exists()
    assert stamp_of(early) == 1


def test_a_second_job_is_refused_and_a_killed_one_never_blocks_its_restart(tmp_path):
    job = Stamped(width=400)
    with running("hold_with_a_worker", tmp_path) as first:
        worker = int(first.stdout.readline())
        checkpointer = job.checkpointer(tmp_path)
        assert checkpointer.restore().step == 1
        for background in (False, True):
            with pytest.raises(SaveError, match=f"Another job is writing.*process {first.pid}"):
                job.save(checkpointer, 2, background=background)
        first.kill()
        first.wait()
        os.kill(worker, 0)  # It lives on.
        job.save(checkpointer, 2)
    assert stamps(tmp_path) == {"step-1": 1, "step-2": 2}


def test_a_job_on_save_model_keeps_its_directory_between_saves(tmp_path):
    job = Stamped(width=400)
    ppckpt.save_model(job.model, None, tmp_path / "own")
    with running("hold_through_save_model", tmp_path / "own") as child:
        assert child.stdout.readline() == "saved\n"  # A job's own child is no rival.
    with running("hold_through_save_model", tmp_path / "theirs") as other:
        other.stdout.readline()
        with pytest.raises(SaveError, match="Another job"):
            ppckpt.save_model(job.model, None, tmp_path / "theirs")
        other.communicate()
        assert ppckpt.save_model(job.model, None, tmp_path / "theirs").name == "latest"


def test_a_pending_save_finishes_at_exit(tmp_path):
    forked_python.run([JOB, "exit_with_a_save_pending", tmp_path], check=True)
    assert stamps(tmp_path) == {"step-7": 7}


def test_a_write_that_the_kernel_refuses_is_reported_even_at_exit(tmp_path):
    job = Stamped(width=400)
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1, "latest")
    before = sorted(tmp_path.rglob("*"))
    command = [JOB, "exceed_the_file_size_limit", tmp_path]
    assert "File too large" in forked_python.run(command, capture_output=True, text=True).stderr
    assert (stamps(tmp_path), sorted(tmp_path.rglob("*"))) == ({"latest": 1}, before)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_at_any_point_leaves_the_previous_checkpoint_whole(small_disk):
    job, run, outcomes = Stamped(width=100), small_disk / "run", set()
    with job.checkpointer(run) as checkpointer:
        job.save(checkpointer, 0, "latest")
        before, current = sorted(run.rglob("*")), 0
        for pages in range(60):
            (small_disk / "filler").write_bytes(b"")
            (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(run).free - pages * 4096))
            try:
                current = job.save(checkpointer, pages + 1, "latest").step
                outcomes.add("saved")
            except SaveError as error:
                assert "was not saved" in str(error) and "No space left" in str(error)
                outcomes.add("refused")
            assert (stamps(run), sorted(run.rglob("*"))) == ({"latest": current}, before)
    assert outcomes == {"saved", "refused"}


@pytest.mark.parametrize("free_pages", [0, 1, 2, 3])
def test_prune_frees_a_disk_that_has_no_space_left(small_disk, free_pages):
    job, run = Stamped(width=100), small_disk / "run"
    with job.checkpointer(run) as checkpointer:
        for step in (1, 2, 3):
            job.save(checkpointer, step)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(run).free - free_pages * 4096))
    subprocess.run([sys.executable, "-m", "ppckpt", "prune", run, "--keep-last", "1"], check=True)
    assert stamps(run) == {"step-3": 3}
    assert {path.name.split(".")[0] for path in run.iterdir()} == {"", "checkpoint", "step-3"}
    assert (run / "checkpoint").read_text().split() == ["model_checkpoint_path:step-3"]


def test_prune_frees_a_full_disk_on_which_a_commit_is_unfinished(small_disk):
    job, run = Stamped(width=100), small_disk / "run"
    with job.checkpointer(run) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step)
        (run / ".checkpoint.draft").mkdir()  # The record cannot be written, so the journal stays.
        with pytest.raises(SaveError, match="is saved, but"):
            job.save(checkpointer, 3)
    (run / ".checkpoint.draft").rmdir()
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(run).free))
    subprocess.run([sys.executable, "-m", "ppckpt", "prune", run, "--keep-last", "1"], check=True)
    assert stamps(run) == {"step-3": 3}
    assert (run / "checkpoint").read_text().split() == ["model_checkpoint_path:step-3"]
