import logging
import random
import shutil
import sys
import threading

import numpy as np
import paddle
import pytest
from rigs import MODES, Net, Rig, assert_same

import ppckpt
from ppckpt import Checkpointer, ConfigError, MismatchError, SaveError, init_model, save_model


@pytest.mark.parametrize("mode", MODES)
def test_a_resume_returns_the_best_metrics_and_the_place_in_the_run(tmp_path, mode):
    best = {"acc": 0.9, "best_epoch": 2}
    save_model(*Rig(mode).train(0).parts, tmp_path, epoch=3, global_step=60, best_model_dict=best)
    config = {"Global": {"checkpoints": f"{tmp_path}/latest"}}
    assert init_model(config, *Rig(mode).parts) == {**best, "start_epoch": 4, "global_step": 60}


def test_a_numbered_run_directory_is_not_taken_for_an_epoch(tmp_path):
    saved = Checkpointer(tmp_path / "20240101", *Rig().parts).save("final", step=5)
    assert init_model({"checkpoints": saved.path}, *Rig().parts)["start_epoch"] == 1


def test_weights_in_pytorchs_layout_are_never_resumed(tmp_path):
    from safetensors.numpy import save_file

    square = {"weight": np.eye(2, k=1, dtype="float32"), "bias": np.zeros(2, "float32")}
    save_file(square, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(MismatchError, match="(?s)PyTorch.*pretrained_model"):
        init_model({"checkpoints": tmp_path / "model.safetensors"}, paddle.nn.Linear(2, 2))


def test_nothing_to_resume_gives_an_empty_dict_and_creates_nothing(tmp_path):
    config = {"auto_resume": True, "save_model_dir": tmp_path / "run"}
    assert init_model(config, *Rig().parts) == {}
    assert Checkpointer(tmp_path / "run", *Rig().parts).restore() is None
    assert list(tmp_path.iterdir()) == []


def test_checkpoints_outranks_auto_resume_which_outranks_pretrained(tmp_path, caplog):
    rigs = {name: Rig() for name in ("released", "step-1", "step-2")}
    save_model(rigs["released"].model, None, tmp_path, prefix="released")
    config = {"pretrained_model": tmp_path / "released", "save_model_dir": tmp_path / "run"}
    config["auto_resume"], rig = True, Rig()
    assert init_model(config, *rig.parts) == {}
    assert_same(rig.weights(), rigs["released"].weights())
    for step in (1, 2):
        Checkpointer(tmp_path / "run", *rigs[f"step-{step}"].parts).save(step=step)
    assert init_model(config, *rig.parts)["global_step"] == 2
    assert_same(rig.weights(), rigs["step-2"].weights())
    assert "passes over" not in caplog.text
    init_model({**config, "checkpoints": tmp_path / "run/step-1"}, *rig.parts)
    assert_same(rig.weights(), rigs["step-1"].weights())
    assert "passes over the newer" in caplog.text


def test_starting_from_scratch_over_a_run_gives_a_warning(tmp_path, caplog):
    save_model(*Rig().parts, tmp_path)
    assert init_model({"save_model_dir": tmp_path}, *Rig().parts) == {}
    assert "already holds a run" in caplog.text


def test_a_finished_run_and_an_edited_length_are_said(tmp_path, caplog):
    config = {"save_model_dir": tmp_path, "auto_resume": True, "epoch_num": 3}
    Checkpointer.from_config(config, *Rig().parts).save("latest", step=9, states={"epoch": 3})
    init_model(config, *Rig().parts)
    assert "already finished" in caplog.text
    caplog.clear()
    init_model({**config, "epoch_num": 5}, *Rig().parts)
    assert "The new value, 5, is in force" in caplog.text
    assert "already finished" not in caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_a_released_model_resumes_evaluation_but_not_training(tmp_path, mode):
    released = Rig(mode, None)
    save_model(released.model, None, tmp_path)
    with pytest.raises(MismatchError, match="pretrained_model"):
        init_model({"checkpoints": tmp_path}, *Rig(mode).parts)
    rig = Rig(mode, None)
    init_model({"checkpoints": tmp_path}, rig.model)
    assert_same(rig.weights(), released.weights())


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_needs_no_optimizer_file(tmp_path, mode):
    trained = Rig(mode, rate=paddle.optimizer.lr.StepDecay(0.1, 2)).train(0)
    save_model(*trained.parts, tmp_path)
    (tmp_path / "latest.pdopt").unlink()
    rig = Rig(mode, None)
    init_model({"checkpoints": tmp_path / "latest"}, rig.model)
    assert_same(rig.weights(), trained.weights())


def test_a_run_resumes_from_its_newest_checkpoint_that_has_an_optimizer(tmp_path):
    rig = Rig().train(0)
    save_model(*rig.parts, tmp_path, global_step=1)
    save_model(rig.model, None, tmp_path, prefix="export")
    assert Checkpointer(tmp_path, *Rig().parts).restore().name == "latest"


@pytest.mark.parametrize("mode", MODES)
def test_another_architecture_gets_one_error_and_stays_untouched(tmp_path, mode):
    save_model(*Rig(mode).train(0).parts, tmp_path)
    rig = Rig(mode, classes=5)
    before = rig.weights()
    with pytest.raises(MismatchError, match=r"(?s)\[4, 3\] in the file, \[4, 5\].*pretrained"):
        init_model({"checkpoints": tmp_path}, *rig.parts)
    assert_same(rig.weights(), before)


def test_missing_unexpected_and_retyped_weights_are_all_listed(tmp_path):
    first, second = Net(), Net()
    first.gone, second.added = paddle.nn.Linear(1, 1), paddle.nn.Linear(1, 1)
    second.head.to(dtype="float64")
    save_model(first, None, tmp_path)
    with pytest.raises(MismatchError) as caught:
        init_model({"checkpoints": tmp_path}, second)
    for line in (
        "gone.bias  only in the file",
        "added.bias  only in the model",
        "float64 in the model",
    ):
        assert line in str(caught.value)


class Average:
    def __init__(self, net):
        self.shadow = {key: value.clone() for key, value in net.state_dict().items()}
        self.history = np.zeros(2)

    def state_dict(self):
        return {"shadow": self.shadow, "history": self.history}

    def load_state_dict(self, state):
        self.shadow, self.history = state["shadow"], state["history"]


class Refusing(Average):
    def load_state_dict(self, state):
        if state["history"].any():
            raise ValueError("not mine")


def test_extras_come_back_with_their_own_types(tmp_path):
    first = {"ema": Average(Net()), "teacher": Net(), "scaler": paddle.amp.GradScaler()}
    first["ema"].history += 7
    save_model(*Rig().parts, tmp_path, extras=first)
    second = {"ema": Average(Net()), "teacher": Net(), "scaler": paddle.amp.GradScaler()}
    init_model({"checkpoints": tmp_path}, *Rig().parts, extras=second)
    assert type(second["ema"].history) is np.ndarray and second["ema"].history.tolist() == [7, 7]
    assert paddle.equal_all(second["ema"].shadow["head.weight"], first["ema"].shadow["head.weight"])
    assert paddle.equal_all(second["teacher"].head.weight, first["teacher"].head.weight)


def test_an_extra_that_refuses_leaves_everything_as_it_was(tmp_path):
    saved = Average(Net())
    saved.history += 1
    save_model(*Rig().train(0).parts, tmp_path, extras={"a": saved, "b": saved})
    rig, extras = Rig(), {"a": Average(Net()), "b": Refusing(Net())}
    before = rig.weights()
    with pytest.raises(MismatchError, match="'b'.*not mine"):
        init_model({"checkpoints": tmp_path}, *rig.parts, extras=extras)
    assert_same(rig.weights(), before)
    assert not extras["a"].history.any() and rig.optimizer.state_dict() == {}


def test_an_extra_on_only_one_side_is_never_passed_over_silently(tmp_path, caplog):
    save_model(*Rig().parts, tmp_path, extras={"old": Average(Net())})
    config, extras = {"checkpoints": tmp_path}, {"new": Average(Net())}
    with pytest.raises(MismatchError, match="(?s)new  is not in the file.*fresh_state"):
        init_model(config, *Rig().parts, extras=extras)
    init_model({**config, "fresh_state": "new"}, *Rig().parts, extras=extras)
    assert "lacks new" in caplog.text and "also holds old" in caplog.text


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn(), float(paddle.rand([]))


def test_the_generators_resume_and_a_save_does_not_disturb_them(tmp_path, caplog):
    from ppckpt.runtime import generators

    generators._say_once.cache_clear()
    checkpointer = Checkpointer(tmp_path, *Rig().parts)

    def seed():
        ppckpt.seed_step(1, 0)
        paddle.seed(7)  # A loop that seeds each step would need no warning.

    seed()
    _, expected = draws(), draws()
    seed()
    draws()
    checkpointer.save(step=1)
    assert draws() == expected
    checkpointer.restore()
    checkpointer.restore()
    if paddle.__version__.startswith("2.") or sys.platform != "linux":
        assert draws()[:3] == expected[:3]
        assert caplog.text.count("cannot restore its") == 1
    else:
        assert draws() == expected
        assert not [r for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.parametrize("mode", MODES)
def test_dropout_resumes_exactly_with_per_step_seeding(tmp_path, mode):
    def train(rig, *steps):
        for step in steps:
            ppckpt.seed_step(5, step)
            rig.train(step)
        return rig

    first = train(Rig(mode, dropout=0.5), 0, 1)
    save_model(*first.parts, tmp_path)
    second = Rig(mode, dropout=0.5)
    init_model({"checkpoints": tmp_path}, *second.parts)
    assert_same(train(second, 2, 3).weights(), train(first, 2, 3).weights())


@pytest.mark.parametrize(
    "value",
    [threading.Lock(), Net, np.array([{}]), {object(): 1}, [[lambda: 0]], 1 << 20000],
    ids=type,
)
def test_a_value_that_could_not_be_read_back_is_refused_when_saved(tmp_path, value):
    with pytest.raises(SaveError, match=r"states\['odd'\]"):
        save_model(*Rig().parts, tmp_path, odd=value)
    assert ppckpt.list_checkpoints(tmp_path) == []


def test_a_save_mutates_no_argument(tmp_path):
    score = paddle.to_tensor(0.5)
    states = {"best_model_dict": {"acc": score}}
    saved = save_model(*Rig().parts, tmp_path, prefix="best_accuracy", **states)
    assert states["best_model_dict"]["acc"] is score
    assert saved.states()["best_model_dict"]["acc"] == saved.metrics["acc"] == 0.5


@pytest.mark.parametrize("name", ["", "../up", "a/b", "x.pdparams", ".hidden", "a\nb", 3, []])
def test_a_name_that_is_no_plain_name_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot name a checkpoint"):
        Checkpointer(tmp_path, *Rig().parts).save(name, step=1)


def test_wrong_arguments_are_refused_before_training(tmp_path):
    model, optimizer = Rig().parts
    for arguments, options, message in [
        ((optimizer, model), {}, "order of the arguments"),
        ((model, "adam"), {}, "one of Paddle's"),
        ((model,), {"extras": {"step": 3}}, "state_dict"),
        ((model,), {"keep": 3}, "Keep"),
        ((model,), {"lr_on_resume": "new"}, "restart"),
        ((model,), {"fresh_state": ["("]}, "regular expression"),
        ((model,), {"shards": {"head.weight": (1, 0, 3)}}, "Shard"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Checkpointer(tmp_path, *arguments, **options)


def test_a_program_before_its_startup_gets_a_clear_error(tmp_path):
    rig = Rig("static")
    with (
        paddle.static.scope_guard(paddle.static.Scope()),
        pytest.raises(ConfigError, match="startup"),
    ):
        save_model(*rig.parts, tmp_path)


def test_a_set_that_was_renamed_and_moved_still_resumes(tmp_path):
    first = Rig().train(0)
    save_model(*first.parts, tmp_path / "run")
    (tmp_path / "训练 输出").mkdir()
    for file in (tmp_path / "run").glob("latest.*"):
        shutil.move(file, tmp_path / "训练 输出" / file.name.replace("latest", "x0.5"))
    second = Rig()
    init_model({"checkpoints": tmp_path / "训练 输出/x0.5"}, *second.parts)
    assert_same(second.train(1).weights(), first.train(1).weights())


def test_the_three_usual_files_are_enough_to_resume(tmp_path):
    first = Rig(rate=paddle.optimizer.lr.StepDecay(0.1, 1)).train(0)
    save_model(*first.parts, tmp_path, epoch=1)
    (tmp_path / "latest.manifest.json").unlink()
    (tmp_path / "latest.pdrank0").unlink()
    second = Rig(rate=paddle.optimizer.lr.StepDecay(0.1, 1))
    assert init_model({"checkpoints": tmp_path}, *second.parts)["start_epoch"] == 2
    assert_same(second.train(1).weights(), first.train(1).weights())


def test_resuming_the_twin_models_checkpoint_gives_a_warning(tmp_path, caplog):
    config = {"save_model_dir": str(tmp_path), "auto_resume": True}
    first, second, rebuilt = (paddle.nn.Linear(2, 2) for _ in range(3))
    save_model(first, None, tmp_path, prefix="first", epoch=1)
    save_model(second, None, tmp_path, prefix="second", epoch=1)
    init_model(config, second)
    init_model(config, rebuilt)
    assert "another model" not in caplog.text
    init_model(config, first)
    assert "second, the newest, seems to be another model's checkpoint, and" in caplog.text
    assert "first to be this one's" in caplog.text


def test_fine_tuning_into_the_old_run_is_told_to_name_another_directory(tmp_path):
    saved = save_model(paddle.nn.Linear(2, 2), None, tmp_path)
    config = {"save_model_dir": str(tmp_path), "auto_resume": True, "pretrained_model": saved.path}
    with pytest.raises(MismatchError, match="holds a run.* name another Global.save_model_dir"):
        init_model(config, paddle.nn.Linear(2, 3))
