import json
import threading
import time
from types import SimpleNamespace

import pytest
from remote.conftest import left_in_work_folder
from remote.s3_server import key_of
from runs.stamped import stamps

import ppckpt
from ppckpt.concurrency import poll
from ppckpt.storage import LockHeldError, locate
from ppckpt.storage.remote import lease as remote_lease


@pytest.fixture
def lease(url):
    location = locate(url) / ".ppckpt" / "writer.lock"
    location.storage.make_dirs(location.parent.path)
    return location


def hand_to_another_host(lease):
    lease.storage.replace(lease.path, json.dumps({"host": "far", "pid": 7, "token": "t"}).encode())


def test_the_lease_of_a_job_that_died_elsewhere_runs_out(url, lease, job, monkeypatch):
    monkeypatch.setattr(remote_lease, "WATCH_SECONDS", 0.3)
    hand_to_another_host(lease)
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 1)
        assert b"far" not in lease.read_small()
    assert not left_in_work_folder(url)


def test_a_heartbeat_keeps_out_a_job_on_another_host(lease, monkeypatch):
    monkeypatch.setattr(remote_lease, "BEAT_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "far")
        held = lease.storage.lock(lease.path)
    with pytest.raises(LockHeldError, match="on far"):
        lease.storage.lock(lease.path)
    held.check()
    held.release()


def test_a_writer_that_lost_its_lease_commits_nothing(url, lease, job, monkeypatch):
    monkeypatch.setattr(remote_lease, "BEAT_SECONDS", 1000)
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 1, "latest")
        hand_to_another_host(lease)
        with pytest.raises(ppckpt.SaveError, match="process 7 on far"):
            job.save(checkpointer, 2, "latest")
    assert stamps(url) == {"latest": 1}
    assert b"far" in lease.read_small()


def test_a_job_saves_again_once_the_winner_of_its_lease_has_gone(memory, job, monkeypatch):
    monkeypatch.setattr(remote_lease, "BEAT_SECONDS", 1000)
    lease = locate(memory) / ".ppckpt" / "writer.lock"
    with job.checkpointer(memory) as checkpointer:
        job.save(checkpointer, 1)
        hand_to_another_host(lease)
        with pytest.raises(ppckpt.SaveError, match="on far"):
            job.save(checkpointer, 2)
        lease.storage.remove(lease.path)
        job.save(checkpointer, 3)
    assert stamps(memory) == {"step-1": 1, "step-3": 3}


def test_of_two_jobs_that_start_together_only_one_gets_the_lease(s3, proxy, s3_server):
    def let_a_rival_in_first(request):
        if request.method == "PUT":
            s3_server.put(f"{key_of(s3)}/writer.lock", b'{"host": "far", "pid": 7}')

    proxy.fault = let_a_rival_in_first
    with pytest.raises(LockHeldError, match="on far"):
        locate(s3).storage.lock(f"{s3}/writer.lock")


@pytest.mark.parametrize("store", ["s3", "webhdfs"])
def test_a_heartbeat_that_hangs_does_not_stop_the_next(request, monkeypatch, store):
    monkeypatch.setattr(remote_lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(remote_lease, "ANSWER_SECONDS", 0.2)
    server = request.getfixturevalue("proxy" if store == "s3" else "name_node")
    lease = locate(request.getfixturevalue(store)) / "writer.lock"
    lease.storage.make_dirs(lease.parent.path)
    held, first, ended = lease.storage.lock(lease.path), threading.Lock(), threading.Event()

    def hang_once(method, *_):
        if getattr(method, "method", method) == "PUT" and first.acquire(blocking=False):
            ended.wait()

    def beats():
        return json.loads(lease.read_small() or "{}").get("beat", 0)

    server.fault = server.before = hang_once
    try:
        poll(lambda: first.locked() or None, 30)
        at_the_hang = beats()
        assert poll(lambda: beats() > at_the_hang + 1 or None, 30)  # Clients wait 60 s or more.
    finally:
        ended.set()
        held.release()


@pytest.mark.parametrize("ending", ["released", "ran out"])
def test_a_lost_lease_is_taken_back_once_it_is_free(memory, monkeypatch, caplog, ending):
    monkeypatch.setattr(remote_lease, "BEAT_SECONDS", 1000)
    lease = locate(memory) / "writer.lock"
    held = lease.storage.lock(lease.path)
    hand_to_another_host(lease)
    held.take_back()
    assert b"far" in lease.read_small()
    if ending == "released":
        lease.storage.remove(lease.path)
    else:
        monkeypatch.setattr(remote_lease, "WATCH_SECONDS", 0)
    with pytest.raises(LockHeldError):  # A save that is under way may have lost its files.
        held.check()
    held.take_back()
    held.check()
    assert "taken it back" in caplog.text
    held.release()


def test_a_lease_that_is_between_two_versions_is_not_free(webhdfs, monkeypatch):
    """HDFS deletes the old one before it renames the draft."""
    lease = locate(webhdfs) / "writer.lock"
    lease.storage.make_dirs(lease.parent.path)
    lease.storage.replace(f"{webhdfs}/.writer.lock.01234567.draft", b"{}")
    rename = SimpleNamespace(sleep=lambda _: hand_to_another_host(lease), monotonic=time.monotonic)
    monkeypatch.setattr(remote_lease, "time", rename)
    with pytest.raises(LockHeldError, match="on far"):
        lease.storage.lock(lease.path)
