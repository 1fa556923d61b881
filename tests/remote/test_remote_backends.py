"""What every store must do, beside the tests of other files that take a `url`."""

import os
import time

import pytest
from cli.command_line import run
from remote.conftest import STORES, left_in_work_folder
from remote.s3_server import key_of
from runs.stamped import Stamped, stamps

import ppckpt
from ppckpt.storage import locate, trial


def test_a_name_that_is_saved_again_holds_the_last_save(url):
    job = Stamped(width=300)
    with job.checkpointer(url, keep=ppckpt.Keep(last=2)) as checkpointer:
        for step in (1, 2, 3):
            job.save(checkpointer, step, ["latest", f"step-{step}"])
    job.stamp(0)
    with job.checkpointer(url) as checkpointer:
        assert checkpointer.restore().step == job.held() == 3
    assert stamps(url) == {"latest": 3, "step-2": 2, "step-3": 3}
    assert not left_in_work_folder(url)


def test_a_store_passes_the_trial_and_nothing_is_left(url):
    folder = locate(url)
    folder.storage.make_dirs(folder.path)
    assert trial.find_fault(folder) is None
    assert folder.list_dir() == {}


def test_a_listing_shows_every_file_of_another_writer_with_its_time(url, monkeypatch):
    folder, names = locate(url), {f"note {n}#?" for n in range(12)}
    assert folder.list_dir() == {}
    monkeypatch.setattr("ppckpt.storage.remote.urls._storages", {})
    other = locate(url)
    for name in ("a", "z"):
        other.storage.make_dirs((other / name).path)
    for name in (*names, "a/x", "z/x"):
        other.storage.replace((other / name).path, b"x")
    listing = folder.list_dir()
    assert listing.keys() == {*names, "a", "z"}
    assert all(abs(listing[name].modified - time.time()) < 600 for name in names)


def test_moving_a_missing_file_is_an_error_and_spares_the_target(url):
    folder = locate(url)
    folder.storage.make_dirs(folder.path)
    folder.storage.replace((folder / "target").path, b"kept")
    with pytest.raises(FileNotFoundError):
        folder.storage.move((folder / "absent").path, (folder / "target").path)
    assert (folder / "target").read_small() == b"kept"


@pytest.mark.parametrize("store", sorted({"oss", "bos", "gs"}.intersection(STORES)))
def test_a_missing_bucket_is_not_a_new_run(request, job, store):
    url = request.getfixturevalue(store).replace("//runs/", "//mistyped/")
    with pytest.raises(ppckpt.CheckpointError, match="does not exist|NoSuchBucket"):
        job.checkpointer(url).restore()


@pytest.mark.skipif("oss" not in STORES, reason="PPCKPT_STORES does not name oss")
def test_a_listing_that_oss_denies_is_not_a_new_run(oss, oss_server, job):
    with job.checkpointer(oss) as checkpointer:
        job.save(checkpointer, 1)
    denied = oss_server.error(403, "AccessDenied")
    oss_server.before = lambda method, path, query: denied if "prefix" in query else None
    with pytest.raises(ppckpt.CheckpointError, match="AccessDenied"):
        job.checkpointer(oss).restore()


@pytest.mark.skipif("hdfs" not in STORES, reason="PPCKPT_STORES does not name hdfs")
def test_a_name_node_that_is_down_is_not_a_new_run(hdfs, job, impatient, monkeypatch):
    with job.checkpointer(hdfs) as checkpointer:
        job.save(checkpointer, 1)
    monkeypatch.setenv("MOCK_HDFS_ROOT", os.environ["MOCK_HDFS_ROOT"] + "-down")
    with pytest.raises(OSError, match="keeps failing"):
        locate(hdfs).stat()
    with pytest.raises(ppckpt.CheckpointError, match="keeps failing"):
        job.checkpointer(hdfs).restore()


def test_the_doctor_tries_a_bucket_and_leaves_nothing(s3, s3_server, monkeypatch):
    monkeypatch.setattr("ppckpt.doctor.directory._MOST_SPEED_BLOCKS", 1)
    monkeypatch.setattr("ppckpt.doctor.command._try_devices", lambda *arguments: [])
    checks = run("doctor", s3, "--json").json["checks"]
    assert [check["status"] for check in checks] == ["ok"] * 5
    assert s3_server.keys(key_of(s3)) == []
