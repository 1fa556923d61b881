"""Each command covers every file of a checkpoint, in each project's layout."""

import json
import os
import shutil

import numpy as np
import pytest
from cli.command_line import dump, fail_to_move, files_in, listed, run
from formats.foreign_files import write_distcp

import ppckpt
from ppckpt.projects import known

# For each project: a checkpoint's path, its files, and the step and the epoch of number 2.
LAYOUTS = {
    "paddlex": (
        "epoch_#",
        "epoch_#/epoch_#.pdparams epoch_#/epoch_#.pdopt epoch_#/epoch_#.pdstates "
        "epoch_#/epoch_#.info.json epoch_#/config.yaml epoch_#/inference/inference.yml",
        (None, 2),
    ),
    "seg": (
        "iter_#",
        "iter_#/model.pdparams iter_#/model.pdopt iter_#/ema_model.pdparams",
        (2, None),
    ),
    "seg with scores": (
        "iter_#",
        "iter_#/model.pdparams iter_#/model.pdopt iter_#/model.pdstates iter_#/ema_model.pdparams "
        "iter_#/ema_model.pdstates",
        (2, None),
    ),
    "detection": ("#", "#.pdparams #.pdopt #.pdema", (None, 3)),
    "model": ("#", "#.pdparams #.pdopt #.pdscaler", (None, 3)),
    "science": (
        "epoch_#",
        "epoch_#.pdparams epoch_#.pdopt epoch_#.pdstates epoch_#.pdscaler epoch_#.pdeqn "
        "epoch_#.pdagg epoch_#_ema.pdparams",
        (None, 2),
    ),
    "static": ("#", "#/ppcls.pdparams #/ppcls.pdopt #/ppcls.pdmodel", (None, 2)),
    "nlp": (
        "checkpoint-#",
        "checkpoint-#/model_state.pdparams checkpoint-#/optimizer.pdopt checkpoint-#/config.json "
        "checkpoint-#/scheduler.pdparams checkpoint-#/trainer_state.json",
        (2, None),
    ),
    "formers": (
        "checkpoint-#",
        "checkpoint-#/model_state/0_0.distcp checkpoint-#/optimizer_state/0_0.distcp "
        "checkpoint-#/scheduler.pdparams checkpoint-#/trainer_state.bin",
        (2, None),
    ),
}


def write(file, number):
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix in (".json", ".yaml", ".yml", ".pdmodel"):
        file.write_text(json.dumps({"global_step": number}))
    elif file.suffix == ".distcp":
        write_distcp(file.parent, [((0,), np.full(99, number, "float32"))])
    elif file.suffix == ".bin":
        dump(file, {"global_step": number})
    elif file.suffix in (".pdstates", ".pdscaler") or file.stem == "scheduler":
        dump(file, {"metric": 0.5, "last_lr": 0.1})
    else:
        dump(file, {"w": np.full(99, number, "float32")})


class Run:
    def __init__(self, folder, layout):
        self.folder = folder
        self._path, self._files, self.position = LAYOUTS[layout]
        self.own_files = {}
        for number in (1, 2, 3):
            before = files_in(folder)
            for name in self._files.replace("#", str(number)).split():
                write(folder / name, number)
            self.own_files[number] = {k: v for k, v in files_in(folder).items() if k not in before}

    def __getitem__(self, number):
        return self.folder / self._path.replace("#", str(number))


@pytest.fixture(params=LAYOUTS)
def theirs(request, tmp_path):
    return Run(tmp_path / "run", request.param)


def test_ls_shows_each_checkpoint_once_with_its_position_and_whole_size(theirs):
    _, second, third = listed(theirs.folder).values()
    assert (second["step"], second["epoch"]) == theirs.position
    assert second["size"] == sum(map(len, theirs.own_files[2].values()))
    assert third["newest"]


def test_inspect_names_every_file(theirs):
    shown = run("inspect", theirs[2], "--json").json["files"]
    assert sorted(map(os.path.basename, shown)) == sorted(
        map(os.path.basename, theirs.own_files[2])
    )


def test_verify_finds_a_cut_in_any_file_that_holds_state(theirs):
    run("verify", theirs.folder)
    for name, content in theirs.own_files[2].items():
        if not name.endswith((".yaml", ".yml", ".pdmodel", "config.json")):
            (theirs.folder / name).write_bytes(content[:12])
            assert "damaged" in run("verify", theirs[2], status=1).out, name
            rows = listed(theirs.folder, status=1).values()
            assert [row["damaged"] for row in rows] == [False, True, False]
            (theirs.folder / name).write_bytes(content)


def test_cp_takes_every_file(theirs, tmp_path):
    run("cp", theirs.folder, tmp_path / "all")
    assert files_in(tmp_path / "all") == files_in(theirs.folder)
    run("cp", theirs[2], f"{tmp_path}/one/")
    assert files_in(tmp_path / "one") == theirs.own_files[2]
    run("cp", theirs[2], tmp_path / "one", status=2)


def test_cp_with_force_leaves_no_file_of_what_it_replaces(theirs, tmp_path):
    shutil.copytree(theirs.folder, tmp_path / "copy")
    spare = next(name for name in theirs.own_files[2] if "pdopt" in name or "scheduler" in name)
    (theirs.folder / spare).unlink()
    run("cp", theirs.folder, tmp_path / "copy", "--force")
    assert files_in(tmp_path / "copy") == files_in(theirs.folder)


def test_a_forced_cp_that_is_cut_short_is_finished_by_repair(theirs, tmp_path, monkeypatch):
    run("cp", theirs[2], f"{tmp_path}/copy/")
    for name, content in theirs.own_files[2].items():
        (tmp_path / "copy" / name).write_bytes(content.replace(b"\0\0\0\x40", bytes(4)))
    with monkeypatch.context() as patch:
        fail_to_move(patch, ".pdparams")
        run("cp", theirs[2], tmp_path / "copy", "--force", status=1)
    run("repair", tmp_path / "copy")
    assert files_in(tmp_path / "copy") == theirs.own_files[2]


def test_rm_takes_every_file_and_no_other(theirs):
    before = files_in(theirs.folder)
    assert len(run("rm", theirs[1], theirs[2], "--dry-run", "--json").json["deleted"]) == 2
    assert files_in(theirs.folder) == before
    run("rm", theirs[1], theirs[2])
    assert files_in(theirs.folder) == theirs.own_files[3]


def test_prune_touches_another_programs_run_only_when_asked(theirs):
    before = files_in(theirs.folder)
    assert "--foreign" in run("prune", theirs.folder, "--keep-last", 1).err
    assert files_in(theirs.folder) == before
    run("prune", theirs.folder, "--keep-last", 1, "--foreign")
    assert files_in(theirs.folder) == theirs.own_files[3]


def test_average_takes_the_last_of_any_run(theirs, tmp_path):
    run("average", theirs.folder, "--last", 2, "-o", tmp_path / "mean.pdparams")
    assert set(ppckpt.open_checkpoint(tmp_path / "mean.pdparams").weights()["w"]) == {2.5}


def test_cp_under_a_new_name_renames_what_the_layout_names(theirs):
    run("cp", theirs[2], theirs[7])
    renamed = {name.replace("2", "7", 2): data for name, data in theirs.own_files[2].items()}
    assert {name: data for name, data in files_in(theirs.folder).items() if "7" in name} == renamed


def test_each_layout_goes_to_an_object_store_and_back(theirs, tmp_path):
    store = pytest.importorskip("fsspec").filesystem("memory")
    try:
        run("cp", theirs.folder, "memory://bucket/run")
        assert listed("memory://bucket/run").keys() == listed(theirs.folder).keys()
        run("cp", "memory://bucket/run", tmp_path / "back")
    finally:
        store.rm("/bucket", recursive=True)
    assert files_in(tmp_path / "back") == files_in(theirs.folder)


@pytest.mark.parametrize("layout", [known.PADDLE_SEG, known.PADDLE_OCR.in_folders()])
def test_our_own_saves_in_folders_are_copied_as_a_working_run(tmp_path, job, layout):
    with job.checkpointer(tmp_path / "run", _layout=layout) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step, f"iter_{step}")
    run("cp", tmp_path / "run", tmp_path / "all")
    run("cp", tmp_path / "run" / "iter_1", tmp_path / "all" / "iter_9")
    run("verify", tmp_path / "all")
    job.stamp(0)
    assert job.checkpointer(tmp_path / "all").restore().step == job.held() == 2
