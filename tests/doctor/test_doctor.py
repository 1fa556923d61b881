import importlib.util
import shutil
from types import SimpleNamespace

import paddle
import pytest
from cli.command_line import run
from remote.test_unsound_backends import NeverOverwrites, url_on

from ppckpt.doctor import children, directory
from ppckpt.storage import locate
from ppckpt.storage.local import LocalStorage

pytestmark = pytest.mark.slow

ON_DIRECTORY = ["renames", "syncs", "locks", "free space", "speed"]


@pytest.fixture(autouse=True)
def little_data(monkeypatch):
    monkeypatch.setattr(directory, "_MOST_SPEED_BLOCKS", 2)


@pytest.fixture
def no_paddle(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "paddle" else find(name)
    )


def checks_of(path, status=0):
    report = run("doctor", path, "--json", status=status).json
    assert report["ok"] == (status == 0)
    return {check["subject"]: (check["status"], check["detail"]) for check in report["checks"]}


def in_children(monkeypatch, code):
    monkeypatch.setattr(children, "_PRELUDE", f"{code}\n{children._PRELUDE}")


def test_a_sound_machine_passes_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    lines = run("doctor", tmp_path / "new" / "run").out.splitlines()
    assert f"Paddle {paddle.__version__}" in lines[0]
    for subject in ("renames", "locks", "speed", "checkpoint", "cpu"):
        assert any(line.split()[:2] == [subject, "ok"] for line in lines), lines
    assert any("does not exist, so this tries the disk of " in line for line in lines)
    assert not list(tmp_path.iterdir())


def test_a_crash_and_wrong_values_are_reported_for_their_own_trial(tmp_path, monkeypatch):
    in_children(
        monkeypatch,
        "import os, sys, ppckpt.checkpointer as c\n"
        "c.Checkpointer.restore = lambda self: None if 'checkpoint' in sys.argv else os._exit(9)",
    )
    checks = checks_of(tmp_path, status=1)
    assert checks["checkpoint"][0] == "failed"
    assert (
        "in a plain save and its restore, the process ended with status 9"
        in checks["checkpoint"][1]
    )
    assert checks["cpu"] == ("failed", "after a plain save, the restore gave other values")
    assert not list(tmp_path.iterdir())


def test_a_directory_is_tried_without_paddle_and_keeps_its_files(tmp_path, no_paddle):
    (tmp_path / "notes").write_text("kept")
    checks = checks_of(tmp_path)
    assert list(checks) == [*ON_DIRECTORY, "devices"]
    assert checks["devices"][0] == "warning"
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
    assert "is a file" in run("doctor", tmp_path / "notes", status=2).err


def test_missing_locks_and_little_space_draw_warnings(tmp_path, no_paddle, monkeypatch):
    unlocked = SimpleNamespace(release=lambda: None)
    monkeypatch.setattr(
        LocalStorage, "lock", lambda self, path: self.replace(path, b"") or unlocked
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1, free=5_000_000))
    checks = checks_of(tmp_path)
    assert checks["locks"] == ("warning", "a second job that writes here will not be noticed")
    assert checks["free space"] == ("warning", "only 5.0 MB")
    assert checks["speed"][1].startswith("1.0 MB written")


def test_a_store_that_would_lose_a_save_fails(no_paddle, monkeypatch):
    url = url_on(NeverOverwrites, monkeypatch)
    checks = checks_of(url, status=1)
    assert checks["renames"][0] == "failed" and "did not replace" in checks["renames"][1]
    assert locate(url).list_dir() == {}


def test_a_directory_that_cannot_be_made_fails_without_its_secrets(
    tmp_path, no_paddle, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-for-bug-reports")
    (tmp_path / "file").touch()
    report = run("doctor", tmp_path / "file" / "not-for-bug-reports", status=1).out
    assert "directory  failed" in report and "devices" in report
    assert "not-for-bug-reports" not in report
