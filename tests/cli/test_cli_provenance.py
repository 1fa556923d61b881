"""What made a checkpoint, and `diff --all`."""

import logging
import platform
import sys

import numpy as np
import paddle
import pytest
from cli.command_line import dump, run

import ppckpt
from ppckpt.runs import provenance


@pytest.fixture
def trained():
    model = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    return model, optimizer


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-c", "a b.yml", "--token", "hunter2"])
    provenance._this_process.cache_clear()
    yield
    provenance._this_process.cache_clear()


def config_for(run_dir, **more):
    return {"Global": {"save_model_dir": str(run_dir), "auto_resume": True}, **more}


def test_inspect_shows_what_made_a_checkpoint_and_no_file_has_a_secret(tmp_path, trained, command):
    config = config_for(tmp_path, Data={"url": "https://me:hunter2@example.org/a", "size": 8})
    ppckpt.init_model(config, *trained)
    ppckpt.save_model(*trained, tmp_path, epoch=1)
    made_by = run("inspect", tmp_path, "--json").json["made_by"]
    assert made_by["config"]["Data"] == {"url": "https://example.org/a", "size": 8}
    assert made_by["ranks"] == 1
    assert made_by["versions"] == {
        "paddle": paddle.__version__,
        "ppckpt": ppckpt.__version__,
        "python": platform.python_version(),
    }
    shown = run("inspect", tmp_path).out
    assert "train.py -c 'a b.yml' --token '<hidden>'" in shown
    assert "Data.size" in shown
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert not any(b"hunter2" in path.read_bytes() for path in files if path.suffix != ".lock")


def test_a_resume_lists_the_values_that_have_changed(tmp_path, trained, caplog):
    with ppckpt.Checkpointer.from_config(config_for(tmp_path, Data={"size": 8}), *trained) as saver:
        saver.save(step=1)
    with caplog.at_level(logging.INFO, "ppckpt"):
        ppckpt.init_model(config_for(tmp_path, Data={"size": 16}), *trained)
    assert "was saved: Data.size was 8 and is now 16." in caplog.text


def test_another_programs_file_does_not_say_what_made_it(tmp_path):
    path = dump(tmp_path / "w.pdparams", {"w": np.ones(1)})
    assert run("inspect", path, "--json").json["made_by"] is None
    run("diff", path, path, "--all")


def test_diff_says_what_it_compared_and_can_compare_everything(tmp_path, trained):
    extras = {"counts": {"seen": 1, "mean": paddle.zeros([2])}}
    with ppckpt.Checkpointer(tmp_path, *trained, extras=extras) as saver:
        saver.save("a", step=1, states={"best": float("nan"), "only": 1})
        trained[1].set_lr(0.5)
        trained[1]._accumulators["velocity"][trained[0].bias.name].set_value(paddle.zeros([2]))
        extras["counts"] |= {"seen": 2, "mean": paddle.ones([2])}
        np.random.random()
        saver.save("b", step=2, states={"best": float("nan")})
    a, b = tmp_path / "a", tmp_path / "b"
    assert "Only the weights were compared" in run("diff", a, b).out
    assert run("diff", a, b, "--json").json["parts"] == ["weights"]

    report = run("diff", a, b, "--all", "--json", status=1).json
    assert report["only_in_a"] == ["states: only"]
    assert report["settings"]["position: step"] == [1, 2]
    assert report["settings"]["extras: counts.seen"] == [1, 2]
    differing = {key.partition(":")[0] for key in [*report["values"], *report["settings"]]}
    assert differing == {"optimizer", "extras", "position", "rates", "generators"}
    assert [0.1, 0.5] in report["settings"].values()
    assert "The checkpoints differ" in run("diff", a, b, "--all", status=1).out
    assert "The checkpoints are the same" in run("diff", a, a, "--all").out
    assert "Leave --extra out" in run("diff", a, b, "--all", "--extra", "counts", status=2).err


def test_another_config_is_shown_and_is_no_difference(tmp_path, trained):
    for name in "ab":
        with ppckpt.Checkpointer.from_config(config_for(tmp_path / name), *trained) as saver:
            saver.save(step=1)
    shown = run("diff", tmp_path / "a", tmp_path / "b", "--all").out
    assert "config.Global.save_model_dir" in shown
