"""Whole checkpoints in one file, PyTorch's trainers, and paths that may mean a file or a folder."""

import argparse
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import paddle
import projects
import pytest
from formats.foreign_files import assert_same, write_torch
from project_runs import run_script, write_run, writers

import ppckpt
from ppckpt.cli import main


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def assert_resumed(job, state):
    np.testing.assert_equal(job.state() | {"ema": state["ema"]}, state)


@pytest.mark.parametrize("writer", writers("like_speech", "speech"))
@pytest.mark.parametrize("by_name", [False, True])
def test_a_speech_snapshot_resumes(tmp_path, capsys, writer, by_name):
    run, state = write_run(writer, tmp_path)
    job, path = projects.Job(), run / "snapshot_iter_6.pdz"
    given = (
        ({"main": job.model}, {"main": job.optimizer}) if by_name else (job.model, job.optimizer)
    )
    progress = ppckpt.init_model({"checkpoints": path}, *given)
    assert progress == {"start_epoch": 4, "global_step": 6}
    assert_resumed(job, state)
    report = command(capsys, "inspect", path)
    assert [row["name"] for row in report["tensors"]] == list(state["weights"])
    assert len(report["optimizer"]) >= 8


@pytest.mark.parametrize("writer", writers("like_gan", "gan"))
def test_a_gan_run_resumes_both_its_networks(tmp_path, writer):
    run, state = write_run(writer, tmp_path)
    job, config = projects.Job(), {"save_model_dir": run, "auto_resume": True}
    nets = {"netG": job.model, "netD": job.ema}
    progress = ppckpt.init_model(config, nets, {"optimG": job.optimizer})
    assert progress == {"start_epoch": 4, "global_step": 6}
    np.testing.assert_equal(job.state(), state)


@pytest.mark.parametrize("suffix", [".pdparams", ".pkl"])
@pytest.mark.parametrize(("model", "optimizer"), [("model", "opt"), ("cnn", "adam")])
def test_a_scripts_own_dict_resumes_whatever_its_keys(tmp_path, suffix, model, optimizer):
    job, other, path = projects.Job(), projects.Job(), tmp_path / f"saved{suffix}"
    list(job.epochs())
    parts = {model: job.model.state_dict(), optimizer: job.optimizer.state_dict()}
    paddle.save({**parts, "epoch": 3}, str(path))
    assert (
        ppckpt.init_model({"checkpoints": path}, other.model, other.optimizer)["start_epoch"] == 4
    )
    assert_resumed(other, job.state())


@pytest.mark.parametrize("as_list", [False, True])
def test_several_optimizers_in_one_file_each_get_their_state(tmp_path, as_list):
    saved, fresh = ({"generator": projects.Job(), "critic": projects.Job()} for _ in range(2))
    parts = {"epoch": 3, "iteration": 6}
    for name, job in saved.items():
        list(job.epochs())
        parts[f"{name}_params"] = job.model.state_dict()
        parts[f"{name}_optimizer"] = job.optimizer.state_dict()
    paddle.save(parts, str(tmp_path / "gan.pdz"))
    optimizers = {name: job.optimizer for name, job in fresh.items()}
    ppckpt.init_model(
        {"checkpoints": tmp_path / "gan.pdz"},
        {name: job.model for name, job in fresh.items()},
        list(optimizers.values()) if as_list else dict(reversed(optimizers.items())),
    )
    for name, job in saved.items():
        assert_resumed(fresh[name], job.state())


def test_an_optimizers_file_holds_no_weights(tmp_path):
    job = projects.Job()
    list(job.epochs())
    paddle.save(job.optimizer.state_dict(), str(tmp_path / "adam.pkl"))
    momentum = {0: {"momentum_buffer": np.ones(2, "float32")}}
    write_torch(tmp_path / "optimizer.pth", {"state": momentum, "param_groups": [{"lr": 0.1}]})
    for name, key in (("adam.pkl", "LR_Scheduler"), ("optimizer.pth", "param_groups")):
        checkpoint = ppckpt.open_checkpoint(tmp_path / name)
        assert checkpoint.weights() == {} and key in checkpoint.optimizer()
        with pytest.raises(ppckpt.MismatchError, match=name):
            ppckpt.load_pretrained(job.model, tmp_path / name)


@pytest.mark.parametrize("writer", writers("like_paddlex2", "paddlex2"))
def test_paddlex_2_keeps_its_position_and_score_in_model_yml(tmp_path, writer):
    run, state = write_run(writer, tmp_path)
    job, config = projects.Job(), {"checkpoints": run / "best_model"}
    assert ppckpt.init_model(config, job.model, job.optimizer)["start_epoch"] == 4
    assert_resumed(job, state)
    assert ppckpt.open_checkpoint(run / "best_model").metrics == {"acc1": 0.5}
    (run / "best_model" / "model.yml").write_text("completed_epochs: [")
    assert ppckpt.open_checkpoint(run / "best_model").epoch is None


def test_a_path_that_is_written_as_a_folder_means_the_folder(tmp_path, monkeypatch, capsys, caplog):
    layer = paddle.nn.Linear(1, 1)
    ppckpt.save_model(layer, None, tmp_path / "model", prefix="latest", global_step=7)
    paddle.save(layer.state_dict(), str(tmp_path / "model.pdparams"))
    monkeypatch.chdir(tmp_path / "model")
    for path in ("../model/", ".", "./", f"{tmp_path}/model/.", Path()):
        assert ppckpt.open_checkpoint(path).step == 7
        assert ppckpt.init_model({"checkpoints": path}, layer)["global_step"] == 7
        assert command(capsys, "ls", path)["checkpoints"][0]["step"] == 7
    assert "means the files" not in caplog.text
    assert ppckpt.open_checkpoint("../model").step is None
    assert "end the path with a slash" in caplog.text


@pytest.mark.parametrize(("version", "epoch"), [("2.2.0", 3), ("1.5.10", 2)])
def test_lightnings_epoch_without_its_loops_goes_by_its_version(tmp_path, version, epoch):
    saved = {"state_dict": {"w": np.ones(2, "float32")}, "epoch": 2, "global_step": 6}
    write_torch(tmp_path / "last.ckpt", saved | {"pytorch-lightning_version": version})
    assert ppckpt.open_checkpoint(tmp_path / "last.ckpt").epoch == epoch


@pytest.mark.parametrize(
    ("removed", "missing"),
    [
        (["optimizer.pdopt"], "optimizer's state"),
        (["scheduler.pdparams"], "scheduler's state"),
        (["optimizer.pdopt", "scheduler.pdparams", "trainer_state.json"], "and trainer_state.json"),
    ],
)
def test_verify_names_what_a_half_written_checkpoint_lacks(tmp_path, capsys, removed, missing):
    run, state = write_run("like_nlp", tmp_path)
    for name in removed:
        (run / "checkpoint-6" / name).unlink()
    assert missing in str(command(capsys, "verify", run, status=1))
    checkpoint = ppckpt.open_checkpoint(run / "checkpoint-6")
    with pytest.raises(ppckpt.CorruptCheckpointError, match=missing):
        checkpoint.verify()
    assert_same(checkpoint.weights(), state["weights"])
    command(capsys, "cp", run / "checkpoint-6", tmp_path / "checkpoint-6")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("option", ["ignore_save_lr_and_optim", "save_only_model"])
def test_a_trainer_may_be_told_to_save_no_optimizer(tmp_path, capsys, option, protocol):
    folder = write_run("like_nlp", tmp_path)[0] / "checkpoint-6"
    (folder / "optimizer.pdopt").unlink()
    (folder / "scheduler.pdparams").unlink()
    for is_set in (True, False):
        arguments = argparse.Namespace(**{option: is_set, "do_train": True})
        (folder / "training_args.bin").write_bytes(pickle.dumps(arguments, protocol))
        assert command(capsys, "verify", folder, status=int(not is_set))["ok"] == is_set


def test_the_checkpoint_that_a_trainer_calls_its_best_is_the_best_and_stays(tmp_path, capsys):
    run, _ = write_run("like_nlp", tmp_path)
    for step, best in ((2, 2), (4, 4), (6, 4)):
        file = run / f"checkpoint-{step}" / "trainer_state.json"
        declared = {"best_model_checkpoint": f"elsewhere/checkpoint-{best}"}
        file.write_text(json.dumps(json.loads(file.read_text()) | declared))
    assert ppckpt.open_checkpoint(run / "best").name == "checkpoint-4"
    deleted = command(capsys, "prune", run, "--keep-last", 1, "--foreign")["deleted"]
    assert deleted == ["checkpoint-2"]


def test_trained_weights_that_are_nested_beside_their_average_resume(tmp_path):
    """PaddleOCR's `.pdema` holds both."""
    job, other = projects.Job(), projects.Job()
    list(job.epochs())
    trained, average = job.model.state_dict(), job.ema.state_dict()
    files = projects.both(job, "latest") | {"latest.pdparams": average}
    files["latest.pdema"] = {"train_state": trained, "ema_state": average, "step": 6}
    projects.save(tmp_path, files)
    config = {"checkpoints": tmp_path / "latest"}
    ppckpt.init_model(config, other.model, other.optimizer, extras={"ema": other.ema})
    np.testing.assert_equal(other.state(), job.state())


@pytest.mark.slow
def test_formers_own_code_writes_formats_that_all_resume(tmp_path):
    output = run_script("formers_formats.py", tmp_path)
    results = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]
    assert len(results) == 12
    assert [r for r in results if (r.get("step"), r.get("resumed")) != (2, r["saved"])] == []


@pytest.fixture(scope="module")
def torch_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    python = os.environ.get("PPCKPT_TORCH_PYTHON") or pytest.skip("PPCKPT_TORCH_PYTHON is not set")
    run_script("torch_projects.py", folder, python=python, variable="PPCKPT_TORCH_PROJECTS")
    return folder


def test_lightnings_own_code_has_its_finished_epochs_counted(torch_runs, capsys):
    files = list((torch_runs / "lightning").glob("*.ckpt"))
    assert len(files) == 13
    for file in files:
        checkpoint, step = ppckpt.open_checkpoint(file), int(file.stem[-1])
        assert (checkpoint.epoch, checkpoint.step) == (step // 2, step), file.name
        assert list(checkpoint.weights()) == ["fc.weight", "fc.bias"]
        assert checkpoint.optimizer()[0]["state"][0]["momentum_buffer"].shape == (1, 2)
    assert ppckpt.open_checkpoint(torch_runs / "lightning/end6.ckpt").metrics == {"loss": 0.25}
    report = command(capsys, "inspect", torch_runs / "lightning/optimizer.pth")
    assert report["tensors"] == [] and len(report["optimizer"]) == 2


@pytest.mark.parametrize("name", ["lora", "full"])
def test_transformers_own_code_writes_a_run_that_is_read(torch_runs, tmp_path, capsys, name):
    run = shutil.copytree(torch_runs / name, tmp_path / name)
    newest = ppckpt.open_checkpoint(run)
    assert (newest.name, newest.epoch, newest.step) == ("checkpoint-6", 3, 6)
    assert_same(newest.weights(), dict(np.load(f"{torch_runs / name}.npz")))
    assert ppckpt.open_checkpoint(run / "best").name == "checkpoint-4"
    assert "exp_avg" in newest.optimizer()["state"][0]
    assert len(command(capsys, "verify", run)["checkpoints"]) == 3
    for file in (run / "checkpoint-6").iterdir():
        if file.suffix in (".pt", ".pth", ".bin", ".safetensors"):
            content = file.read_bytes()
            file.write_bytes(content[:-30])
            assert not command(capsys, "verify", run, status=1)["ok"], file
            file.write_bytes(content)
