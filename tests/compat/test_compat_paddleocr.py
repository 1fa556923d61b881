import logging
import os
import pickle
from types import SimpleNamespace

import numpy as np
import originals
import paddle
import pytest
from rigs import Net, Rig, adam, assert_same

import ppckpt
from ppckpt.compat import paddleocr

LOGGER = logging.getLogger("ppocr")
STATES = {"best_model_dict": {"acc": 0.75, "best_epoch": 2}, "epoch": 3, "global_step": 40}
PROGRESS = {"acc": 0.75, "best_epoch": 2, "start_epoch": 4, "global_step": 40}


def decay():
    return paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)


def config(**settings):
    return {"Global": settings, "Architecture": {"model_type": "rec", "algorithm": "CRNN"}}


def save(rig, folder, **states):
    paddleocr.save_model(*rig.parts, folder, LOGGER, prefix="latest", **states)
    return config(checkpoints=f"{folder}/latest")


SAVES = {
    "2020": lambda m, o, to: paddleocr.save_model(m, o, to, LOGGER, True, "latest", **STATES),
    "2020 by keyword": lambda m, o, to: paddleocr.save_model(
        net=m, optimizer=o, model_path=to, logger=LOGGER, is_best=False, prefix="latest", **STATES
    ),
    "today": lambda m, o, to: paddleocr.save_model(
        m, o, to, LOGGER, config(), True, "latest", **STATES
    ),
    "today by keyword": lambda m, o, to: paddleocr.save_model(
        model=m, optimizer=o, model_path=to, logger=None, config=config(), prefix="latest", **STATES
    ),
}
RESUMES = {
    "2020": lambda c, r: paddleocr.init_model(c, r.model, LOGGER, r.optimizer, r.scheduler),
    "2021": lambda c, r: paddleocr.init_model(c, r.model, r.optimizer, r.scheduler),
    "2021 without scheduler": lambda c, r: paddleocr.init_model(c, r.model, r.optimizer),
    "2021 mixed": lambda c, r: paddleocr.init_model(c, *r.parts, lr_scheduler=r.scheduler),
    "by keyword": lambda c, r: paddleocr.init_model(config=c, model=r.model, optimizer=r.optimizer),
    "today": lambda c, r: paddleocr.load_model(c, r.model, r.optimizer, "rec"),
}


@pytest.mark.parametrize("form", SAVES)
def test_each_form_of_save_writes_what_paddleocr_reads(tmp_path, form):
    with paddle.utils.unique_name.guard():  # Paddle's own loader needs a new process's names.
        rig = Rig(rate=decay()).train(0, 1)
    SAVES[form](*rig.parts, str(tmp_path))
    assert pickle.loads((tmp_path / "latest.states").read_bytes()) == STATES
    resumed = Rig(rate=decay(), fresh_names=True)
    resumed.model.set_state_dict(paddle.load(f"{tmp_path}/latest.pdparams"))
    resumed.optimizer.set_state_dict(paddle.load(f"{tmp_path}/latest.pdopt"))
    with paddle.utils.unique_name.guard():
        resumed.train(2)
    assert_same(resumed.weights(), rig.train(2).weights())


@pytest.mark.parametrize("form", RESUMES)
def test_a_resume_returns_the_best_accuracy_and_the_global_step(tmp_path, form):
    rig, resumed = Rig(rate=decay()).train(0, 1), Rig(rate=decay())
    originals.paddleocr(rig, tmp_path, "latest", **STATES)
    both = config(checkpoints=f"{tmp_path}/latest", pretrained_model="outranked")
    extra = {"is_float16": False} if form == "today" else {}
    assert RESUMES[form](both, resumed) == PROGRESS | extra
    assert_same(resumed.train(2, 3).weights(), rig.train(2, 3).weights())


def test_a_pretrained_start_returns_no_best_model_dict(tmp_path):
    rig, tuned = Rig().train(0), Rig(classes=5)
    save(rig, tmp_path, **STATES)
    start = config(pretrained_model=[f"{tmp_path}/latest"], load_static_weights=[False])
    assert paddleocr.init_model(start, tuned.model, LOGGER, tuned.optimizer) == {}
    assert paddleocr.load_model(start, *tuned.parts) == {"is_float16": False}
    assert np.array_equal(tuned.weights()["first.weight"], rig.weights()["first.weight"])


@pytest.mark.parametrize("logger", [(), (LOGGER,)], ids=["2021", "2020"])
def test_a_scheduler_is_restored_without_its_optimizer(tmp_path, logger):
    rig, scheduler = Rig(rate=decay()).train(0, 1, 2), decay()
    paddleocr.init_model(save(rig, tmp_path), Net(), *logger, None, scheduler)
    assert scheduler.state_dict() == rig.scheduler.state_dict()


def test_a_scheduler_that_was_never_saved_is_reported(tmp_path, caplog):
    paddleocr.init_model(save(Rig().train(0), tmp_path), *Rig().parts, decay())
    assert "lr_scheduler stays at step 0" in caplog.text


def test_a_save_never_writes_into_the_old_files(tmp_path):
    rig = Rig().train(0)
    save(rig, tmp_path, epoch=1)
    os.link(tmp_path / "latest.pdparams", tmp_path / "link")
    before = (tmp_path / "link").read_bytes()
    with pytest.raises(ppckpt.SaveError):
        save(rig.train(1), tmp_path, epoch=lambda: 2)
    assert ppckpt.open_checkpoint(tmp_path).states() == {"epoch": 1}
    save(rig, tmp_path, epoch=2)
    assert (tmp_path / "link").read_bytes() == before != (tmp_path / "latest.pdparams").read_bytes()


def test_todays_best_accuracy_is_copied_to_best_model(tmp_path):
    rig = Rig().train(0)
    paddleocr.save_model(*rig.parts, tmp_path, LOGGER, config(), True, "best_accuracy", **STATES)
    copy = paddle.load(f"{tmp_path}/best_model/model.pdparams", return_numpy=True)
    assert_same(copy, rig.weights())
    assert (tmp_path / "best_model" / "model.pdopt").exists()


def test_the_callers_logger_gets_the_messages(tmp_path, caplog):
    lines = []
    logger = SimpleNamespace(info=lines.append, warning=lambda line: lines.append(f"! {line}"))
    paddleocr.save_model(*Rig().parts, tmp_path, logger, is_best=True)
    paddleocr.load_dygraph_pretrain(Net(classes=5), logger, tmp_path / "ppocr")
    assert lines[0].startswith("Saved ppocr") and "best model" in lines[1]
    assert lines[2].startswith("! Loaded") and "head.weight" in lines[2]
    assert not caplog.records and logging.getLogger("ppckpt").level == logging.NOTSET


def test_static_weights_load_by_name_and_are_returned(tmp_path):
    model = paddle.nn.Layer()
    model.encoder_rnn = paddle.nn.Linear(2, 3, paddle.ParamAttr(name="lstm_w"), False)
    model.head = paddle.nn.Linear(2, 2, paddle.ParamAttr(name="binarizeconv_w"), False)
    stored = {"lstm_w": np.arange(6, dtype="f").reshape(1, 3, 2), "conv_w": np.eye(2, dtype="f")}
    (tmp_path / "old.pdparams").write_bytes(pickle.dumps(stored, 2))
    weights = paddleocr.load_dygraph_pretrain(model, LOGGER, f"{tmp_path}/old", True)
    expected = {"encoder_rnn.weight": stored["lstm_w"][0].T.copy(), "head.weight": stored["conv_w"]}
    for found in (weights, model.state_dict()):
        assert_same({key: value.numpy() for key, value in found.items()}, expected)


def test_float16_weights_are_cast_and_reported(tmp_path):
    halves = {key: value.astype("float16") for key, value in Rig().weights().items()}
    paddle.save(halves, f"{tmp_path}/half.pdparams")
    first, second, third = rigs = Rig(), Rig(), Rig()
    assert paddleocr.load_pretrained_params(first.model, f"{tmp_path}/half") is True
    assert paddleocr.load_model(config(checkpoints=tmp_path / "half"), second.model)["is_float16"]
    assert paddleocr.load_model(config(pretrained_model=tmp_path), *third.parts)["is_float16"]
    for rig in rigs:
        assert_same(rig.weights(), {key: value.astype("float32") for key, value in halves.items()})


def test_kie_models_are_refused_by_name(tmp_path):
    rig, kie = (
        Rig(),
        {"Global": {}, "Architecture": {"model_type": "kie", "algorithm": "LayoutXLM"}},
    )
    with pytest.raises(ppckpt.ConfigError, match="kie.*PaddleNLP"):
        paddleocr.load_model(config(), *rig.parts, "kie")
    with pytest.raises(ppckpt.ConfigError, match="kie.*PaddleNLP"):
        paddleocr.save_model(*rig.parts, tmp_path, LOGGER, kie)


def test_a_missing_path_is_still_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="absent") as caught:
        paddleocr.load_dygraph_pretrain(Net(), LOGGER, tmp_path / "absent")
    assert isinstance(caught.value, ppckpt.CheckpointNotFoundError)


def test_the_projects_own_configs_are_accepted(samples):
    files = sorted((samples / "configs").rglob("*.y*ml"))
    assert files
    for file in files:
        loaded = ppckpt.load_config(file)
        section = {**loaded.get("Global", loaded), "pretrained_model": None, "checkpoints": None}
        assert paddleocr.init_model({"Global": section}, Net()) == {}


def with_unused_layer():
    rig = Rig()
    rig.net.unused = paddle.nn.Linear(2, 2)
    rig.optimizer = adam(rig.net.parameters())
    return rig


def test_a_layer_that_never_had_a_gradient_does_not_stop_a_resume(tmp_path, caplog):
    rig, resumed = with_unused_layer().train(0), with_unused_layer()
    originals.paddleocr(rig, tmp_path, "latest", **STATES)
    paddleocr.load_model(config(checkpoints=tmp_path), *resumed.parts)
    assert "unused.weight" in caplog.text
    assert_same(resumed.train(1).weights(), rig.train(1).weights())


@pytest.mark.parametrize("wrong", ["empty", "another model's"])
def test_a_wrong_optimizer_state_stops_a_resume(tmp_path, wrong):
    originals.paddleocr(Rig().train(0), tmp_path, "latest", **STATES)
    state = {} if wrong == "empty" else Rig().train(0).optimizer.state_dict()
    paddle.save(state, f"{tmp_path}/latest.pdopt")
    resumed = Rig()
    before = resumed.weights()
    with pytest.raises(ppckpt.MismatchError):
        paddleocr.load_model(config(checkpoints=tmp_path), *resumed.parts)
    assert_same(resumed.weights(), before)
