"""A Layer's plain attributes: what training changed is restored, and all else follows the code."""

import gc
import logging
import random
import weakref
from collections import Counter, deque

import numpy as np
import paddle
import pytest
from paddle import nn
from rigs import assert_same

from ppckpt import Checkpointer, init_model, save_model
from ppckpt.runtime import attributes
from ppckpt.runtime.fingerprints import are_same


class Holder(nn.Layer):
    def __init__(self, **values):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        for name, value in values.items():
            setattr(self, name, value)


class MultiScale(nn.Layer):
    """It counts its steps and keeps a size between them, as YOLOX does."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self._step, self._scale = 0, paddle.to_tensor([1.0])

    def forward(self, x):
        if self._step % 3 == 0:
            self._scale = paddle.to_tensor([2.0 + self._step])
        self._step += 1
        return self.fc(x * self._scale)


class Meter:
    def __init__(self):
        self.count = 0


def resumed(first, second, train, directory):
    """`second`, after it has taken up a save of the trained `first`."""
    config = {"save_model_dir": directory, "auto_resume": True}
    init_model(config, first)
    train(first)
    save_model(first, None, directory)
    init_model(config, second)
    return second


def warnings_in(caplog):
    messages = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    return [message for message in messages if "generator" not in message]


@pytest.mark.parametrize("background", [False, True])
def test_a_layer_that_counts_its_steps_resumes_exactly_twice(tmp_path, caplog, background):
    def job(directory, *sessions):
        for steps in sessions:
            paddle.seed(0)
            net = nn.Sequential(MultiScale())
            optimizer = paddle.optimizer.SGD(0.01, parameters=net.parameters())
            with Checkpointer(directory, net, optimizer) as checkpointer:
                checkpointer.restore()
                for step in steps:
                    net(paddle.ones([1, 2])).square().mean().backward()
                    optimizer.step()
                    optimizer.clear_grad()
                    (checkpointer.save_async if background else checkpointer.save)(step=step)
        return {key: value.numpy() for key, value in net.state_dict().items()}

    unbroken = job(tmp_path / "unbroken", range(7))
    assert_same(job(tmp_path / "broken", range(4), range(4, 5), range(5, 7)), unbroken)
    assert not warnings_in(caplog)


VALUES = {
    "a number": (lambda: 1, lambda net: setattr(net, "x", 2.5)),
    "another type": (lambda: 1, lambda net: setattr(net, "x", True)),
    "NaN": (lambda: 0.0, lambda net: setattr(net, "x", float("nan"))),
    "a string": (lambda: None, lambda net: setattr(net, "x", "late")),
    "None": (lambda: Meter(), lambda net: setattr(net, "x", None)),
    "NumPy's number": (lambda: 0, lambda net: setattr(net, "x", np.float32(0.5))),
    "a list": (lambda: [1], lambda net: net.x.append([2, (3, "4")])),
    "a set": (lambda: {1}, lambda net: net.x.add(2)),
    "a deque": (lambda: deque([1], 2), lambda net: net.x.extend([2, 3])),
    "a Counter": (lambda: Counter(a=1), lambda net: net.x.update("ab")),
    "a dict": (lambda: {"a": {"b": 1}}, lambda net: net.x["a"].update(b=2, c=[3])),
    "a smaller dict": (lambda: {"a": 1, "b": 2}, lambda net: net.x.pop("a")),
    "an array": (lambda: np.zeros(3), lambda net: net.x.fill(2)),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_changed_value_comes_back(tmp_path, caplog, kind):
    make, change = VALUES[kind]
    first = Holder(x=make())
    assert are_same(resumed(first, Holder(x=make()), change, tmp_path).x, first.x)
    assert not are_same(first.x, make()) and not warnings_in(caplog)


def test_attributes_come_and_go_as_they_did_in_training(tmp_path):
    def train(net):
        del net.gone
        net.new, net.total = 1, net.total + paddle.ones([1])

    second = resumed(Holder(gone=1, total=0), Holder(gone=1, total=0), train, tmp_path)
    assert (hasattr(second, "gone"), second.new, second.total.tolist()) == (False, 1, [1])
    assert "total" not in second.state_dict()


def test_what_training_left_alone_follows_the_code(tmp_path):
    def build(rate):
        return Holder(drop=nn.Dropout(rate), steps=0, config={"rate": rate, "seen": 0})

    def train(net):
        net.steps = net.config["seen"] = 5
        net.eval()

    config = (second := build(0.3)).config
    resumed(build(0.1), second, train, tmp_path)
    assert (second.drop.p, second.steps, second.training) == (0.3, 5, True)
    assert second.config is config and config == {"rate": 0.3, "seen": 5}


def test_the_layers_of_a_dict_and_of_the_extras_keep_their_own(tmp_path):
    def build():
        layers = [nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1)) for _ in range(3)]
        model, extras = {"g": layers[0], "d": layers[1]}, {"ema": layers[2]}
        return layers, Checkpointer(tmp_path, model, extras=extras)

    layers, checkpointer = build()
    for layer, rate in zip(layers, (0.1, 0.2, 0.3)):
        layer[0].p = rate
    with checkpointer:
        checkpointer.save(step=1)
    layers, checkpointer = build()
    checkpointer.restore()
    assert [layer[0].p for layer in layers] == [0.1, 0.2, 0.3]


def test_a_rollback_undoes_what_changed_after_the_save(tmp_path):
    net = Holder(steps=0, sizes=[1], scale=paddle.ones([1]))
    with Checkpointer(tmp_path, net) as checkpointer:
        checkpointer.save(step=0)
        net.steps, net.scale, net.new = 3, net.scale * 2, 1
        net.sizes.append(2)
        checkpointer.restore()
    assert (net.steps, net.sizes, net.scale.tolist(), hasattr(net, "new")) == (0, [1], [1], False)


def test_the_first_restore_keeps_what_the_code_set_before_it(tmp_path):
    save_model(Holder(rate=0.1), None, tmp_path)
    checkpointer = Checkpointer(tmp_path, net := Holder(rate=0.1))
    net.rate = 0.3
    checkpointer.restore()
    assert net.rate == 0.3


UNSTORABLE = {
    "an object": (lambda: Meter(), lambda net: setattr(net.x, "count", 1)),
    "a new object": (lambda: None, lambda net: setattr(net, "x", Meter())),
    "a long list": (lambda: [0] * 9000, lambda net: net.x.__setitem__(4000, 1)),
    "a large array": (lambda: np.zeros(9000), lambda net: net.x.put(4000, 1)),
    "a large tensor": (lambda: paddle.zeros([9000]), lambda net: setattr(net, "x", net.x + 1)),
    "a list of tensors": (lambda: [], lambda net: net.x.append(paddle.ones([1]))),
    "a function": (lambda: np.sin.__call__, lambda net: setattr(net, "x", warnings_in)),
    "Python's generator": (lambda: random.Random(0), lambda net: net.x.random()),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda net: net.x.random()),
    "NumPy's old generator": (lambda: np.random.RandomState(0), lambda net: net.x.rand()),
}


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_a_change_that_cannot_be_stored_draws_one_warning(tmp_path, caplog, kind):
    make, change = UNSTORABLE[kind]
    net = nn.Sequential(Holder(x=make(), steps=0))
    with Checkpointer(tmp_path, net) as checkpointer:
        checkpointer.save(step=0)
        assert not warnings_in(caplog)
        change(net[0])
        net[0].steps = 1
        checkpointer.save(step=1)
        checkpointer.save(step=2)
    assert [text[:29] for text in warnings_in(caplog)] == ["0.x changes, and is not saved"]
    init_model({"checkpoints": tmp_path}, second := nn.Sequential(Holder(x=make(), steps=0)))
    assert second[0].steps == 1


def test_an_attribute_that_is_declared_not_to_be_state_is_passed_over(tmp_path, caplog):
    def train(net):
        attributes.ignore(net, "inputs", "size")
        net.inputs, net.size = {"image": paddle.ones([1])}, 2

    assert resumed(Holder(inputs={}, size=1), Holder(inputs={}, size=1), train, tmp_path).size == 1
    assert not warnings_in(caplog)


def test_a_buffer_that_is_written_to_and_not_persistable_draws_a_warning(tmp_path, caplog):
    with Checkpointer(tmp_path, net := Holder(x=paddle.zeros([2]))) as checkpointer:
        checkpointer.save(step=0)
        net.x.add_(paddle.ones([2]))
        checkpointer.save(step=1)
    assert "x changes, and is not saved" in caplog.text


def test_the_length_of_a_cache_does_not_come_back_without_the_cache(tmp_path, caplog):
    def train(net):
        net.length, net.cache = 9000, paddle.ones([9000])

    second = resumed(Holder(length=0, cache=None), Holder(length=0, cache=None), train, tmp_path)
    assert (second.length, second.cache) == (0, None)
    assert "length is not saved either" in caplog.text


def test_an_attribute_that_is_a_layer_now_is_left_with_a_warning(tmp_path, caplog):
    def start(net):
        optimizer = paddle.optimizer.SGD(parameters=net.parameters())
        init_model({"save_model_dir": tmp_path, "auto_resume": True}, net, optimizer)
        return net, optimizer

    first, optimizer = start(Holder(act=None))
    first.act = "relu"
    save_model(first, optimizer, tmp_path)
    assert isinstance(start(Holder(act=nn.ReLU()))[0].act, nn.ReLU)
    assert "changed attribute act," in caplog.text


def test_a_baseline_does_not_keep_its_layer_alive(tmp_path):
    net = Holder(steps=0)
    net.owner, net.method = [net], net.forward
    init_model({"save_model_dir": tmp_path / "run"}, net)
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 2)


def with_a_logger():
    net = nn.Sequential(nn.Linear(8, 8))
    net.holder = Holder(log=logging.getLogger("model"), weights=[net[0].weight])
    net.holder.forward = lambda x: net.holder.log.debug("step") or x
    return net


REAL_MODELS = {
    "MobileNetV3": (lambda: paddle.vision.models.mobilenet_v3_small(scale=0.35), [2, 3, 32, 32]),
    "LeNet": (paddle.vision.models.LeNet, [2, 1, 28, 28]),
    "LSTM": (lambda: nn.LSTM(8, 8, 2, dropout=0.1, direction="bidirect"), [2, 3, 8]),
    "GRU cell": (lambda: nn.RNN(nn.GRUCell(8, 8)), [2, 3, 8]),
    "Transformer": (transformer, [2, 3, 8]),
    "weight norm": (lambda: nn.utils.weight_norm(nn.Linear(80, 80)), [2, 80]),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), [2, 8]),
    "a logger": (with_a_logger, [2, 8]),
}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_raise_no_alarm(tmp_path, caplog, name):
    make, shape = REAL_MODELS[name]
    net = make()
    with Checkpointer(tmp_path, net) as checkpointer:
        for step, mode in enumerate((net.train, net.eval)):
            mode()
            with paddle.set_grad_enabled(net.training):
                net(paddle.ones(shape))
            checkpointer.save(step=step)
        checkpointer.restore()
    assert not warnings_in(caplog)
