"""Other projects' runs are read whole, and their layouts are written."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import paddle
import projects
import pytest
from project_runs import write_run, writers
from stamped import Stamped, stamp_of

import ppckpt
from ppckpt import CheckpointError, CheckpointNotFoundError, ConfigError, Keep
from ppckpt.cli import main
from ppckpt.projects import known

# The newest checkpoint, its epoch and step, how many the run has, and their extras.
DETECTION = ("yolo/model_final", 3, 6, 3, {"ema"})
SCIENCE = ("checkpoints/latest", 3, None, 4, {"ema", "scaler", "equation"})
EXPECTED = {
    "like_detection": DETECTION,
    "like_segmentation": ("iter_6/model", None, 6, 4, {"ema"}),
    "like_science": SCIENCE,
    "like_paddlex": ("latest/latest", 3, None, 4, set()),
    "like_nlp": ("checkpoint-6", 3, 6, 4, {"scaler"}),
    "like_unified": ("checkpoint-6", 3, 6, 4, {"scaler"}),
    "like_fit": ("final", 3, None, 4, set()),
    "detection": DETECTION,
    "segmentation": ("iter_6/model", None, 6, 3, set()),
    "science": SCIENCE,
    "nlp": ("checkpoint-6", 3, 6, 3, set()),
    "formers": ("checkpoint-6", 3, 6, 3, set()),
}


@pytest.fixture(scope="module", params=writers(*EXPECTED))
def written(request, tmp_path_factory):
    """A project's run, the state of its job at the end, and what is expected of it."""
    return *write_run(request.param, tmp_path_factory.mktemp("project")), EXPECTED[request.param]


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def files_in(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and ".ppckpt" not in p.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def run_of(top, newest):
    return top / newest.partition("/")[0] if newest.startswith(("yolo", "checkpoints")) else top


def test_auto_resume_goes_on_where_the_project_stopped(written, caplog):
    top, state, (_, epoch, step, _, extras) = written
    job = projects.Job()
    given = {"ema": job.ema} if "ema" in extras else {}
    config = {"save_model_dir": top, "auto_resume": True}
    progress = ppckpt.init_model(config, job.model, job.optimizer, extras=given)
    assert (progress["start_epoch"], progress["global_step"]) == ((epoch or 0) + 1, step or 0)
    np.testing.assert_equal(job.state() | ({} if given else {"ema": state["ema"]}), state)
    assert all(name in caplog.text for name in extras - {"ema"})
    assert "newest" not in caplog.text and "unknown" not in caplog.text


def test_the_newest_gives_its_position_weights_and_extras(written):
    top, state, (newest, epoch, step, _, extras) = written
    checkpoint = ppckpt.open_checkpoint(top)
    assert Path(checkpoint.path) == top / newest
    assert (checkpoint.epoch, checkpoint.step) == (epoch, step)
    assert checkpoint.extras().keys() == extras
    assert "last_epoch" not in checkpoint.optimizer()
    job = projects.Job()
    ppckpt.load_pretrained(job.model, top, strict=True)
    expected = state["ema" if "yolo" in newest else "weights"]
    np.testing.assert_equal({k: v.numpy() for k, v in job.model.state_dict().items()}, expected)


def test_ls_and_cp_cover_every_file(written, tmp_path, capsys):
    top, _, (newest, _, _, count, _) = written
    run = run_of(top, newest)
    rows, files = command(capsys, "ls", run)["checkpoints"], files_in(run)
    assert len(rows) == count and [Path(r["path"]) for r in rows if r["newest"]] == [top / newest]
    assert sum(row["size"] for row in rows) == sum(map(len, files.values()))
    command(capsys, "inspect", run)
    command(capsys, "cp", run, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files


def test_verify_finds_any_file_cut(written, tmp_path, capsys):
    top, _, (newest, *_) = written
    copy = shutil.copytree(top, tmp_path / "run") / newest
    files = copy.rglob("*") if copy.is_dir() else copy.parent.glob(f"*{copy.name}*")
    command(capsys, "verify", copy)
    for file in [file for file in files if file.is_file() and file.stat().st_size > 20]:
        content = file.read_bytes()
        file.write_bytes(content[:20])
        assert not command(capsys, "verify", copy, status=1)["ok"], file
        file.write_bytes(content)


def test_prune_touches_a_projects_run_only_when_asked(written, tmp_path, capsys):
    top, _, (newest, _, _, count, _) = written
    run = run_of(shutil.copytree(top, tmp_path / "run"), newest)
    assert command(capsys, "prune", run, "--keep-last", 1)["deleted"] == []
    deleted = command(capsys, "prune", run, "--keep-last", 1, "--foreign")["deleted"]
    assert len(deleted) == (1 if "yolo" in newest else 2)
    assert len(command(capsys, "verify", run)["checkpoints"]) == count - len(deleted)
    stems = tuple(name.partition("/")[0] + end for name in deleted for end in "._/")
    assert not [name for name in files_in(run) if name.startswith(stems)]


def resume(directory, job=None):
    job = job or Stamped()
    config = {"save_model_dir": directory, "auto_resume": True}
    return ppckpt.init_model(config, job.model, job.optimizer)


@pytest.mark.parametrize(
    "file",
    [
        "model.pth",
        "weights.safetensors",
        "latest.pdparams.bak",
        "a/b/c/latest.pdparams",
        "3/linear_0.w_0.pdparam",
        "7/conv1.w_0",
        "shards/0_0.distcp",
        "epoch=3.ckpt",
        "checkpoint-8/optimizer.pdopt",
    ],
)
def test_a_layout_that_is_not_known_is_never_a_fresh_start(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(b"state")
    with pytest.raises(CheckpointError, match=file.rpartition("/")[2]):
        resume(tmp_path)


def test_logs_and_configs_do_not_keep_a_run_from_starting(tmp_path):
    for file in ("train.log", "config.yml", "vdl/vdlrecords.1.log", "data/0.npz", "checkpoint"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("notes")
    assert resume(tmp_path) == {}


def test_a_parent_of_several_runs_is_not_resumed(tmp_path):
    job = Stamped()
    for run in ("first", "second"):
        ppckpt.save_model(job.model, job.optimizer, tmp_path / run)
    with pytest.raises(CheckpointError, match="not started afresh"):
        resume(tmp_path)
    with pytest.raises(CheckpointNotFoundError, match="first, second"):
        ppckpt.open_checkpoint(tmp_path)


def plain_save(job, prefix):
    paddle.save(job.model.state_dict(), f"{prefix}.pdparams")
    paddle.save(job.optimizer.state_dict(), f"{prefix}.pdopt")


@pytest.mark.parametrize(
    "path", ["20261225/warmup", "42/warmup", "run/20261225", "exp_step5/latest"]
)
@pytest.mark.parametrize("ours", [True, False])
def test_a_date_or_a_seed_in_the_path_is_no_position(tmp_path, caplog, path, ours):
    job, prefix = Stamped(), tmp_path / path
    if ours:
        ppckpt.save_model(job.model, job.optimizer, prefix.parent, prefix=prefix.name)
    else:
        plain_save(job, prefix)
    assert resume(prefix.parent) == {"start_epoch": 1, "global_step": 0}
    assert ("position is unknown" in caplog.text) != ours


def test_a_run_that_went_on_after_its_final_checkpoint_resumes_from_the_later_one(tmp_path):
    job = Stamped()
    for name, epoch in (("10", 11), ("model_final", 12), ("15", 16)):
        plain_save(job, tmp_path / name)
        paddle.save(job.optimizer.state_dict() | {"last_epoch": epoch}, f"{tmp_path / name}.pdopt")
        assert resume(tmp_path)["start_epoch"] == epoch + 1


def test_the_file_that_is_named_is_the_one_that_is_read(tmp_path):
    job = projects.Job()
    projects.like_detection(job, tmp_path)
    path, state = tmp_path / "yolo" / "model_final.pdema", job.state()
    np.testing.assert_equal(ppckpt.open_checkpoint(path).weights(), state["weights"])
    other = projects.Job()
    ppckpt.init_model(
        {"checkpoints": path}, other.model, other.optimizer, extras={"ema": other.ema}
    )
    np.testing.assert_equal(other.state(), state)


def test_lone_states_give_their_states(tmp_path):
    (tmp_path / "best.states").write_bytes(pickle.dumps({"epoch": 4, "acc": 0.5}, 2))
    checkpoint = ppckpt.open_checkpoint(tmp_path / "best.states")
    assert (checkpoint.states(), checkpoint.epoch) == ({"epoch": 4, "acc": 0.5}, 4)
    with pytest.raises(CheckpointError, match="best.pdparams is missing"):
        checkpoint.weights()


def test_an_indexed_folder_is_one_model(tmp_path):
    homes = {key: f"model_state-0000{n}-of-00002.pdparams" for n, key in enumerate("ab", 1)}
    for key, file in homes.items():
        paddle.save({key: paddle.ones([2])}, str(tmp_path / file))
    (tmp_path / "model_state.pdparams.index.json").write_text(json.dumps({"weight_map": homes}))
    assert list(ppckpt.open_checkpoint(tmp_path).weights()) == ["a", "b"]
    assert ppckpt.list_checkpoints(tmp_path) == []


@pytest.mark.parametrize(
    ("layout", "name", "prefix"),
    [
        (known.PADDLE_CLAS.in_folders(), "epoch_{}", "epoch_{0}/epoch_{0}"),
        (known.PADDLE_SEG, "iter_{}", "iter_{}/model"),
        (known.static_trainer("ppcls"), "{}", "{}/ppcls"),
    ],
)
def test_newest_and_retention_work_across_the_folders_of_a_run(tmp_path, layout, name, prefix):
    job = Stamped()
    for step in (8, 9, 10, 11):
        with job.checkpointer(tmp_path, keep=Keep(last=2), _layout=layout) as checkpointer:
            assert getattr(checkpointer.restore(), "step", 7) == step - 1
            folder = Path(job.save(checkpointer, step, name.format(step)).path).parent
        (folder / "inference").mkdir()
        (folder / "inference" / "inference.yml").write_text("the suite's")
        if step == 9:
            (folder / "notes.txt").write_text("mine")
    found = ppckpt.list_checkpoints(tmp_path)
    assert [Path(c.path) for c in found] == [tmp_path / prefix.format(step) for step in (10, 11)]
    assert [stamp_of(checkpoint) for checkpoint in found] == [10, 11]
    assert not (tmp_path / name.format(8)).exists()
    assert os.listdir(tmp_path / name.format(9)) == ["notes.txt"]
    with pytest.raises(ConfigError, match="folder"):
        job.save(job.checkpointer(tmp_path, _layout=layout), 12, "warmup")


@pytest.mark.parametrize(
    ("layout", "name", "ema", "scaler"),
    [
        (known.PADDLE_SEG, "iter_6", "iter_6/ema_model.pdparams", None),
        (known.PADDLE_SCIENCE, "latest", "latest_ema.pdparams", "latest.pdscaler"),
        (known.PADDLE_DETECTION, "2", "2.pdparams", None),
    ],
)
def test_extras_go_into_the_projects_own_files_and_come_back(tmp_path, layout, name, ema, scaler):
    def checkpointer(job, scale):
        extras = {"ema": job.ema, "scaler": scale}
        return ppckpt.Checkpointer(
            tmp_path, job.model, job.optimizer, extras=extras, _layout=layout
        )

    job, other, scale = projects.Job(), projects.Job(), {}
    list(job.epochs())
    checkpointer(job, {"scale": 8.0}).save(name, step=6, states={"epoch": 3})
    np.testing.assert_equal(paddle.load(str(tmp_path / ema), return_numpy=True), job.state()["ema"])
    assert scaler is None or paddle.load(str(tmp_path / scaler)) == {"scale": 8.0}
    assert len(ppckpt.list_checkpoints(tmp_path)) == 1
    assert checkpointer(other, scale).restore().epoch == 3
    np.testing.assert_equal((other.state(), scale), (job.state(), {"scale": 8.0}))
    os.truncate(tmp_path / ema, 100)
    with pytest.raises(ppckpt.CorruptCheckpointError):
        ppckpt.open_checkpoint(tmp_path).verify()
