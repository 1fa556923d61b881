"""Readers, scanners, paths and names. These run on every system."""

import contextlib
import os
import random
import shutil
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from portable_job import WINDOWS
from runs.stamped import Stamped, stamp_of, stamps

import ppckpt
from ppckpt.cli import main
from ppckpt.storage import locate, system

only_on_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows behaves so")


def save(run, *steps, name="latest"):
    job = Stamped()
    with job.checkpointer(run, keep=ppckpt.Keep(last=1)) as checkpointer:
        for step in steps:
            job.save(checkpointer, step, [name, f"step-{step}"])


def resumed_step(run):
    job = Stamped()
    assert job.checkpointer(run).restore().step == job.held()
    return job.held()


def names_in(run):
    return {name.split(".")[0] or name for name in os.listdir(run)}


def test_a_save_succeeds_while_our_readers_hold_the_old_checkpoint(tmp_path):
    save(tmp_path, 1)
    readers = [ppckpt.open_checkpoint(tmp_path / name) for name in ("latest", "step-1")]
    save(tmp_path, 2)
    readers.append(ppckpt.open_checkpoint(tmp_path / "latest"))
    save(tmp_path, 3)
    assert [stamp_of(reader) for reader in readers] == [1, 1, 2]
    assert stamps(tmp_path) == {"latest": 3, "step-3": 3}
    readers.clear()
    assert names_in(tmp_path) == {".ppckpt", ".ppckpt-run.json", "checkpoint", "latest", "step-3"}
    assert all(name.endswith(".lock") for name in os.listdir(tmp_path / ".ppckpt"))


def test_a_folder_goes_though_a_reader_holds_a_file_in_it(tmp_path):
    save(tmp_path / "outer/run", 1)
    reader, folder = ppckpt.open_checkpoint(tmp_path / "outer/run"), locate(tmp_path / "outer")
    folder.storage.remove_tree(folder.path)
    assert stamp_of(reader) == 1 and not folder.parent.list_dir()
    del reader
    assert not os.listdir(tmp_path)


def test_read_only_files_are_replaced_and_pruned(tmp_path):
    save(tmp_path, 1)
    for path in tmp_path.glob("*.pd*"):
        path.chmod(stat.S_IREAD)
    save(tmp_path, 2)
    assert stamps(tmp_path) == {"latest": 2, "step-2": 2}


@pytest.mark.parametrize("file", ["latest.pdparams", "latest.pdopt", "step-1.states", "checkpoint"])
def test_a_save_outwaits_a_scanner(tmp_path, file):
    save(tmp_path, 1)
    with open(tmp_path / file, "rb") as scanner:  # Python lets nobody delete what it has open.
        threading.Timer(0.3, scanner.close).start()
        save(tmp_path, 2)
    assert stamps(tmp_path) == {"latest": 2, "step-2": 2}


@only_on_windows
@pytest.mark.parametrize("file", ["latest.pdparams", "latest.pdopt", "step-1.states", "checkpoint"])
def test_a_scanner_that_stays_is_named_and_costs_no_checkpoint(tmp_path, monkeypatch, file):
    save(tmp_path, 1)
    pauses = []
    monkeypatch.setattr(system, "time", SimpleNamespace(sleep=pauses.append))
    with open(tmp_path / file, "rb"):
        with pytest.raises(ppckpt.SaveError, match=f"Another program has the file open.*/{file}"):
            save(tmp_path, 2)
        assert 10 < sum(pauses) < 30
        assert resumed_step(tmp_path) == stamps(tmp_path)["latest"]
    save(tmp_path, 3)
    assert stamps(tmp_path) == {"latest": 3, "step-3": 3}
    assert names_in(tmp_path) == {".ppckpt", ".ppckpt-run.json", "checkpoint", "latest", "step-3"}


@pytest.mark.parametrize(
    ("folder", "name"),
    [("训练 输出/模型（一）", "最佳模型"), ("/".join(["a long name " + "x" * 60] * 6), "y" * 150)],
    ids=["Chinese", "long"],
)
def test_any_folder_holds_a_run(tmp_path, capsys, folder, name):
    run = tmp_path / folder
    save(run, 1, name=name)
    reader = ppckpt.open_checkpoint(run / name)
    save(run, 2, name=name)
    assert (stamp_of(reader), resumed_step(run)) == (1, 2)
    assert main(["cp", str(run), str(run / "copy")]) == main(["verify", str(run / "copy")]) == 0
    assert stamps(run / "copy") == {name: 2, "step-2": 2}
    locate(run).storage.remove_tree(locate(tmp_path / folder.partition("/")[0]).path)


@only_on_windows
def test_every_spelling_of_a_path_is_one_place(tmp_path, monkeypatch):
    save(tmp_path / "run", 1)
    monkeypatch.chdir(tmp_path)
    usual, forward = str(tmp_path / "run"), (tmp_path / "run").as_posix()
    spellings = [usual + "\\", forward, usual[0].lower() + usual[1:], "\\\\?\\" + usual, usual[2:]]
    spellings += [".\\run", "run/..\\run", f"{usual[:2]}run", f"file:///{forward}"]
    assert {locate(spelling).path for spelling in spellings} == {forward}
    assert ppckpt.open_checkpoint(f"{usual}\\latest.pdparams").path == f"{forward}/latest"
    job = Stamped()
    with job.checkpointer(usual) as first, job.checkpointer(usual.upper()) as second:
        job.save(first, 2)
        job.save(second, 3)
    assert resumed_step(usual.lower()) == 3


@only_on_windows
@pytest.mark.parametrize("root", ["C:/", "//server/share/"])
def test_a_drive_and_a_share_are_roots(root):
    top = locate(root + "a/b").parent.parent
    assert top == top.parent == locate(root.replace("/", "\\")) == locate(root + "..")
    assert (top.path, (top / "a").path) == (root, root + "a")


@pytest.mark.skipif("PPCKPT_SHARE" not in os.environ, reason="PPCKPT_SHARE names no share")
@pytest.mark.parametrize("inside", ["run", "\\".join(["x" * 100] * 3)], ids=["short", "long"])
def test_a_run_lives_on_a_share(inside):
    folder = f"{os.environ['PPCKPT_SHARE']}\\ppckpt-test-{os.getpid()}"
    try:
        save(f"{folder}\\{inside}", 1, 2)
        assert resumed_step(f"{folder}\\{inside}".replace("\\", "/")) == 2
    finally:
        locate(folder).storage.remove_tree(locate(folder).path)


@only_on_windows
def test_a_drive_that_is_not_there_is_an_error():
    drive = next(f"{letter}:" for letter in "QRSTUVW" if not os.path.exists(f"{letter}:/"))
    with pytest.raises(ppckpt.SaveError, match="no such drive"):
        save(f"{drive}\\run", 1)
    with pytest.raises(ppckpt.CheckpointNotFoundError, match=f"{drive}/run"):
        ppckpt.open_checkpoint(f"{drive}\\run\\latest")


@only_on_windows
@pytest.mark.parametrize("name", ["aux", "NUL", "com1.best", "acc:0.9", "what?", 'a"b', "v1."])
def test_a_name_that_windows_cannot_hold_is_refused(tmp_path, name):
    with pytest.raises(ppckpt.ConfigError, match="Windows"):
        save(f"{tmp_path}\\{name}\\run", 1)
    with pytest.raises(ppckpt.ConfigError, match="Windows"):
        save(tmp_path, 1, name=name)
    assert names_in(tmp_path) <= {".ppckpt"}


@pytest.mark.skipif(WINDOWS, reason="Windows separates folders so")
def test_a_windows_path_elsewhere_gets_one_warning_and_still_opens(tmp_path, caplog):
    run = f"{tmp_path}/output\\run"
    save(run, 1, 2)
    assert resumed_step(run) == 2
    assert caplog.text.count("holds a backslash") == 1


@pytest.mark.parametrize("letter", "abtnvfreN_LP")
def test_a_path_that_double_quotes_changed_gets_a_warning(tmp_path, caplog, letter):
    config = tmp_path / "config.yml"
    config.write_text(f'Global:\n  save_model_dir: "{tmp_path.as_posix()}/a\\{letter}z"', "utf-8")
    with contextlib.suppress(ppckpt.ConfigError):  # Windows refuses most of them as well.
        save(ppckpt.load_config(config)["Global"]["save_model_dir"], 1)
    assert caplog.text.count("a backslash between quotes") == 1


def test_an_encoded_file_url_gets_a_warning(tmp_path, caplog):
    save((tmp_path / "my run").as_uri(), 1)
    assert "'%20', which is not decoded" in caplog.text


@only_on_windows
@pytest.mark.parametrize("name", ["aux", "nul", "com9"])
def test_a_checkpoint_from_elsewhere_with_a_devices_name_is_read(tmp_path, monkeypatch, name):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(system.calls, "name_fault", lambda name: None)
        job = Stamped()
        with job.checkpointer(tmp_path) as checkpointer:
            job.save(checkpointer, 1, name)
    assert main(["verify", str(tmp_path)]) == 0
    assert resumed_step(tmp_path) == 1


def test_a_path_in_this_systems_spelling_gets_no_warning(tmp_path, caplog):
    save(tmp_path / "训练 1" / "run", 1)
    assert "forward slashes" not in caplog.text


@pytest.mark.parametrize("names", [["Best"], ["other", "OTHER"]])
def test_names_that_differ_only_in_case_never_overwrite_each_other(tmp_path, names):
    job = Stamped()
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1, "best")
        if (tmp_path / "BEST.pdparams").exists():
            with pytest.raises(ppckpt.CheckpointError, match="ignores case"):
                job.save(checkpointer, 2, names)
            names = []
        else:
            job.save(checkpointer, 2, names)
    assert stamps(tmp_path) == {"best": 1} | dict.fromkeys(names, 2)


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (9 << 20) + 4097])
def test_a_copy_has_the_same_bytes_and_a_life_of_its_own(tmp_path, size):
    data, folder = random.Random(size).randbytes(size), locate(tmp_path)
    folder.storage.write((folder / "a").path, lambda output: output.write(data))
    folder.storage.copy((folder / "a").path, (folder / "b").path)
    assert (tmp_path / "a").read_bytes() == data
    (tmp_path / "a").write_bytes(b"overwritten in place")
    assert (tmp_path / "b").read_bytes() == data


def test_a_file_that_is_cut_while_open_is_an_error(tmp_path):
    job = Stamped(width=1500)
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1)
    reader = ppckpt.open_checkpoint(tmp_path)
    os.truncate(tmp_path / "step-1.pdparams", 3 << 20)
    with pytest.raises(ppckpt.CheckpointError, match="step-1.pdparams"):
        reader.verify()


def test_a_file_that_is_overwritten_after_its_check_is_an_error(tmp_path):
    save(tmp_path / "a", 1)
    save(tmp_path / "b", 2)
    os.utime(tmp_path / "a/latest.pdparams", (1e9, 1e9))  # However coarse the disk's clock is.
    reader = ppckpt.open_checkpoint(tmp_path / "a/latest")
    reader.verify()
    shutil.copyfile(tmp_path / "b/latest.pdparams", tmp_path / "a/latest.pdparams")
    with pytest.raises(ppckpt.CheckpointError, match="latest"):
        stamp_of(reader)


def test_only_the_code_for_files_processes_and_sockets_asks_which_system_this_is():
    package = Path(ppckpt.__file__).parent
    asking = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for word in ("sys.platform", "os.name", "platform.system", "import fcntl")
        if word in path.read_text(encoding="utf-8")
    }
    assert {name for name in asking if not name.startswith("storage/")} == {
        "processes.py",
        "cli/command.py",  # It supervises the command of `ppckpt run`.
        "check/process.py",
        "runtime/rendezvous.py",
    }
