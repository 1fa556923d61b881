import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import forked_python
import pytest
from cli.command_line import run
from remote.flaky_proxy import FAULTS, refusal
from remote.s3_server import environment, free_ports, key_of
from runs.stamped import Stamped, assert_plain_readers_see_one_save, stamp_of, stamps

import ppckpt
from ppckpt.storage.remote import lease as remote_lease

SAVING_JOB = [Path(__file__).parents[1] / "runs" / "saving_job.py"]
WIDE = 1200  # Each member then takes a multipart upload.


def assert_neither_damage_nor_absence(error):
    assert not isinstance(error, ppckpt.CorruptCheckpointError | ppckpt.CheckpointNotFoundError)


def test_each_request_survives_a_transient_error(s3, s3_server, proxy, no_pauses):
    faults, spoilt = itertools.cycle(FAULTS), set()

    def every_other_try(request):
        spoilt.symmetric_difference_update([key := request.purpose])
        if key in spoilt:
            return (
                "drop the answer"
                if request.method == "POST" and "Id=" in request.path
                else next(faults)
            )

    proxy.fault, job = every_other_try, Stamped(WIDE)
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1, "latest")
        job.stamp(0)
        assert checkpointer.restore().step == job.held() == 1
    assert s3_server.unfinished_uploads(key_of(s3)) == []


def test_an_outage_makes_resume_neither_fall_back_nor_start_afresh(s3, proxy, job, impatient):
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1)
        job.save(checkpointer, 2)
    job.stamp(0)
    for failing in ("step-2.manifest", "step-2.pdopt", "journal", "list-type"):
        proxy.fault = lambda request, part=failing: "503" if part in request.path else None
        with pytest.raises(ppckpt.CheckpointError, match="keeps failing") as raised:
            job.checkpointer(s3).restore()
        assert_neither_damage_nor_absence(raised.value)
    assert job.held() == 0


def test_a_download_that_fails_leaves_the_model_as_it_was(s3, proxy, job, impatient):
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1)
    job.stamp(0)
    proxy.fault = lambda r: "cut the answer" if ".pdopt" in r.path and r.reads_body else None
    with pytest.raises(ppckpt.CheckpointError, match="cannot be read") as raised:
        job.checkpointer(s3).restore()
    assert_neither_damage_nor_absence(raised.value)
    assert job.held() == 0


@pytest.mark.parametrize("fault", ["bucket", "credentials", "key", "server"])
def test_a_wrong_setting_is_not_taken_for_a_new_run(
    s3, s3_server, proxy, job, monkeypatch, impatient, fault
):
    if fault in ("credentials", "key") and not s3_server.is_real:
        proxy.fault = lambda request: refusal(403, "SignatureDoesNotMatch")
    if fault == "credentials":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    elif fault == "key":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    elif fault == "server":
        for name, value in environment(f"http://127.0.0.1:{free_ports(1)[0]}").items():
            monkeypatch.setenv(name, value)
    directory = "s3://no-such-bucket/run" if fault == "bucket" else s3
    message = {"bucket": "bucket no-such-bucket does not", "server": "connect"}.get(
        fault, "credent"
    )
    with pytest.raises(ppckpt.CheckpointError, match=message) as raised:
        ppckpt.init_model({"save_model_dir": directory, "auto_resume": True}, job.model)
    assert_neither_damage_nor_absence(raised.value)
    with pytest.raises(ppckpt.SaveError, match=message):
        ppckpt.save_model(job.model, None, directory)


def test_a_writer_killed_in_mid_save_loses_nothing(s3, s3_server, proxy, job):
    """The first victim finishes a save. Each of the others dies later in its own first one."""
    prefix, pipes = f"{key_of(s3)}/", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [*SAVING_JOB, "fork_a_saver_per_line", s3]
    with forked_python.Popen(command, text=True, bufsize=1, **pipes) as parent:
        newest, known = 0, threading.Event()
        for survived in (70, 15, 35, 50):
            changes, victim = itertools.count(), None

            def kill_in_time(request, changes=changes, survived=survived):
                is_change = request.method in ("PUT", "DELETE") and ".lock" not in request.path
                if is_change and next(changes) == survived:
                    known.wait()
                    os.kill(victim, signal.SIGKILL)  # noqa: B023
                    return "drop the request"

            known.clear()
            proxy.fault = kill_in_time
            parent.stdin.write("\n")
            victim = int(parent.stdout.readline())
            known.set()
            while not (line := parent.stdout.readline()).startswith("ended"):
                newest = int(line)
            assert line.split()[1] == str(int(signal.SIGKILL))
            assert stamps(s3)["latest"] >= newest > 0
            flat = [name for name in s3_server.keys(prefix) if "/" not in name]
            assert_plain_readers_see_one_save({name: s3_server.get(prefix + name) for name in flat})
        parent.stdin.close()
    proxy.fault = lambda request: None
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 99)
    assert s3_server.keys(f"{prefix}.ppckpt/") == []


def test_the_upload_of_a_killed_writer_is_cleared_by_the_next_save(s3, s3_server, job):
    code = (
        "import os, sys; from ppckpt.storage import locate\n"
        "file = locate(sys.argv[1])\n"
        "with file.storage.create(file.path) as output:\n"
        "    output.write(bytes(26 << 20)); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code, f"{s3}/.ppckpt/0123456789abcdef-1/x.pdparams"])
    assert len(s3_server.unfinished_uploads(key_of(s3))) == 1
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1)
    assert s3_server.unfinished_uploads(key_of(s3)) == []


def test_a_server_that_goes_away_in_mid_save_loses_nothing_committed(s3, proxy, impatient):
    gone = threading.Event()

    def go_away(request):
        if request.method == "PUT" and request.path.endswith(f"{key_of(s3)}/latest.pdparams"):
            gone.set()
        return "drop the request" if gone.is_set() else None

    job = Stamped()
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1, ["latest", "step-1"])
        proxy.fault = go_away
        try:
            with pytest.raises(ppckpt.SaveError, match="may not be saved"):
                job.save(checkpointer, 2, "latest")
        finally:
            proxy.fault = lambda request: None
        # The journal was written before the first file moved.
        assert stamps(s3) == {"step-1": 1, "latest": 2}
        job.save(checkpointer, 3)
    assert stamps(s3) == {"step-1": 1, "latest": 2, "step-3": 3}


def test_a_copy_is_one_save_even_if_the_job_replaces_it_half_way(s3, proxy, job, tmp_path):
    steps = [3, 2]

    def save_again(request):
        is_download = "latest.pdopt" in request.path and request.reads_body
        if is_download and steps:
            job.save(checkpointer, steps.pop(), "latest")

    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1, "latest")
        proxy.fault = save_again
        run("cp", s3, tmp_path / "copy")
    assert stamps(tmp_path / "copy") == {"latest": 3}


def test_a_pending_save_finishes_at_exit_and_frees_the_run(s3, s3_server):
    # Python has stopped its thread pools by then, and a client may need one for a host name.
    env = {**os.environ, **environment(f"http://localhost:{s3_server.port}")}
    command = [*SAVING_JOB, "exit_with_a_save_pending", s3]
    done = forked_python.run(command, env=env, capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
    assert stamp_of(ppckpt.open_checkpoint(s3)) == 7
    assert s3_server.keys(f"{key_of(s3)}/.ppckpt/") == []


def test_a_live_job_keeps_others_out_and_its_orphaned_worker_does_not(s3, job, monkeypatch):
    command = [*SAVING_JOB, "hold_with_a_worker", s3]
    with forked_python.Popen(command, stdout=subprocess.PIPE) as holder:
        worker = int(holder.stdout.readline())
        try:
            with pytest.raises(ppckpt.SaveError, match=f"Another job .*process {holder.pid}"):
                job.save(job.checkpointer(s3), 2)
            holder.kill()
            monkeypatch.setattr(remote_lease, "WATCH_SECONDS", 1e6)  # Waiting it out would hang.
            with job.checkpointer(s3) as checkpointer:
                job.save(checkpointer, 2)
        finally:
            holder.kill()
            os.kill(worker, signal.SIGKILL)
    assert stamps(s3) == {"step-1": 1, "step-2": 2}
