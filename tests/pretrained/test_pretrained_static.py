"""Weights that carry only variable names: static programs, exports and Paddle 1.x folders."""

import copy
import shutil

import numpy as np
import paddle
import pytest
from formats.foreign_files import assert_same, dump, raw_tensor, write_torch
from paddle import nn
from pretrained.pretrained_models import (
    Net,
    StaticNet,
    holding,
    randomized,
    saved,
    static_mode,
    values,
)

import ppckpt
from ppckpt import CheckpointNotFoundError, MismatchError, load_pretrained

# Paddle 3 fails on them under the legacy IR.
CAN_EXPORT_RNNS = paddle.__version__ < "3" or paddle.framework.use_pir_api()


@pytest.mark.parametrize("writer", ["paddle", "ppckpt"])
def test_static_weights_load_into_a_layer_with_a_word_on_generated_names(tmp_path, writer, caplog):
    with static_mode():
        source = StaticNet()
        expected = source.values()
        if writer == "paddle":
            paddle.static.save(source.program, str(tmp_path / "latest"))
        else:
            ppckpt.save_model(source.program, None, tmp_path)
    model = Net()
    report = load_pretrained(model, tmp_path / "latest", strict=True)
    assert_same(values(model), expected)
    assert "generated names" in str(report) and "generated names" in caplog.text


def test_a_layers_weights_load_into_a_program(tmp_path):
    source = randomized(Net())
    path = saved(source, tmp_path / "w.pdparams")
    with static_mode():
        same, wider = StaticNet(), StaticNet(5)
        assert "generated names" in str(load_pretrained(same.program, path, strict=True))
        assert_same(same.values(), values(source))
        report = load_pretrained(wider.program, path, ignore=r"^square\.")
        assert set(report.mismatched) == {wider.names["head.weight"], wider.names["head.bias"]}
        assert set(report.ignored) == {wider.names["square.weight"], wider.names["square.bias"]}
        np.testing.assert_array_equal(wider.values()["norm._mean"], source.norm._mean)


def test_our_static_weights_follow_the_forward_pass_and_not_the_order_of_building(tmp_path, caplog):
    def build(order):
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup):
            layers = {name: nn.Linear(2, 2) for name in order}
            y = layers["b"](layers["a"](paddle.static.data("x", [1, 2])))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        return program, lambda: executor.run(program, {"x": np.ones((1, 2), "float32")}, [y])

    with static_mode():
        (source, run_source), (swapped, run_swapped) = build("ab"), build("ba")
        load_pretrained(swapped, ppckpt.save_model(source, None, tmp_path).path, strict=True)
        np.testing.assert_array_equal(run_swapped(), run_source())
    assert "generated names" not in caplog.text


def test_ignoring_an_extra_layer_lets_shifted_counters_pair_up(tmp_path):
    source = randomized(Net())
    path = dump(tmp_path / "w", {t.name: t.numpy() for t in source.state_dict().values()})
    model = holding(net=Net(), extra=nn.Linear(3, 3))
    report = load_pretrained(model, path)
    assert "net.head.bias" in report.missing and "2 and 3 of linear" in str(report)
    load_pretrained(model, path, ignore="extra", strict=True)
    assert_same(values(model["net"]), values(source))


def test_a_deep_copy_matches_the_names_of_its_original(tmp_path):
    source, model = randomized(Net()), copy.deepcopy(Net())
    path = dump(tmp_path / "w", {t.name: t.numpy() for t in source.state_dict().values()})
    load_pretrained(model, path, strict=True)
    assert_same(values(model), values(source))


def test_other_keys_are_matched_by_generated_names_only_on_request(tmp_path):
    source, model = holding(old=randomized(nn.Linear(2, 2))), holding(new=nn.Linear(2, 2))
    path = saved(source, tmp_path / "w.pdparams")
    with pytest.raises(MismatchError, match="by_name"):
        load_pretrained(model, path)
    load_pretrained(model, path, by_name=True)
    assert_same(values(model["new"]), values(source["old"]))


def test_pytorch_weights_are_refused_for_a_program(tmp_path):
    path = write_torch(tmp_path / "w.pth", values(Net()))
    with static_mode(), pytest.raises(MismatchError, match="Linear"):
        load_pretrained(StaticNet().program, path)


def test_paddleocrs_static_weights_load_with_their_quirks(tmp_path):
    def linear(name):
        return nn.Linear(2, 2, f"{name}_w", f"{name}_b")

    model = holding(binarize=linear("quirk_binarize"), encoder_rnn=linear("quirk_lstm"))
    matrix, row = np.arange(4, dtype="float32").reshape(2, 2), np.ones((1, 2), "float32")
    state = {"quirk__w": matrix, "quirk__b": row[0], "quirk_lstm_w": matrix, "quirk_lstm_b": row}
    section = {"pretrained_model": dump(tmp_path / "w.pdparams", state), "pretrained_strict": True}
    ppckpt.init_model({**section, "load_static_weights": True}, model)
    assert_same(values(model["binarize"]), {"weight": matrix, "bias": row[0]})
    assert_same(values(model["encoder_rnn"]), {"weight": matrix.T, "bias": row[0]})


def test_a_folder_of_raw_tensors_loads_without_its_training_state(tmp_path):
    source, model = randomized(Net()), Net()
    for tensor in source.state_dict().values():
        paddle.save(
            tensor.value().get_tensor(), str(tmp_path / tensor.name), use_binary_format=True
        )
    for name in ("learning_rate_0", f"{source.head.bias.name}_velocity_0"):
        (tmp_path / name).write_bytes(raw_tensor(np.ones(1, "float32")))
    load_pretrained(model, tmp_path, strict=True)
    assert_same(values(model), values(source))


class Deep(nn.Layer):
    """Its names sort in another order than their counters."""

    def __init__(self):
        super().__init__()
        self.net = Net(2)
        # An LSTM has tied weights, and a state that is not exported.
        self.rnn = nn.LSTM(2, 2) if CAN_EXPORT_RNNS else lambda x: (x,)
        self.tail = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))

    def forward(self, x):
        return self.tail(self.rnn(self.net(x).unsqueeze(1))[0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with paddle.utils.unique_name.guard():
        source = randomized(Deep())
    source.eval()
    paddle.jit.save(source, str(folder / "inference"), [paddle.static.InputSpec([None, 1, 2, 2])])
    return folder, values(source)


@pytest.fixture
def export(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "export")


def test_an_export_loads_by_any_of_its_names(exported):
    folder, expected = exported
    for path in (folder, folder / "inference", *folder.iterdir()):
        model = Deep()
        load_pretrained(model, path, strict=True)
        assert_same(values(model), expected)


def test_any_one_companion_is_enough_to_name_an_exports_tensors(exported, tmp_path):
    folder, expected = exported
    for companion in set(folder.iterdir()) - {folder / "inference.pdiparams"}:
        (alone := tmp_path / companion.suffix[1:]).mkdir()
        shutil.copy(companion, alone)
        shutil.copy(folder / "inference.pdiparams", alone)
        model = Deep()
        load_pretrained(model, alone, strict=True)
        assert_same(values(model), expected)


def test_an_export_under_the_names_of_paddle_1_loads(export, exported):
    if not (export / "inference.pdmodel").exists():
        pytest.skip("this Paddle exports JSON programs")
    (export / "inference.pdmodel").rename(export / "__model__")
    (export / "inference.pdiparams").rename(export / "__params__")
    for path in (export, export / "__model__", export / "__params__"):
        model = Deep()
        load_pretrained(model, path, strict=True)
        assert_same(values(model), exported[1])


def test_an_export_without_names_says_what_it_needs(export, tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="inference.json or inference.pdmodel"):
        load_pretrained(Deep(), shutil.copy(export / "inference.pdiparams", tmp_path))


def test_tensors_from_another_export_are_not_given_its_names(export):
    (export / "inference.pdiparams").write_bytes(raw_tensor(np.ones(4, "float32")))
    with pytest.raises(MismatchError, match="different exports"):
        load_pretrained(Deep(), export)


def test_a_static_export_loads_into_a_program_and_a_layer(tmp_path):
    with static_mode():
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup):
            x, layer = paddle.static.data("x", [None, 1, 2, 2]), Net()
            layer.eval()
            y = layer(x)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        images = np.random.rand(2, 1, 2, 2).astype("float32")
        (expected,) = executor.run(program, {"x": images}, [y])
        paddle.static.save_inference_model(str(tmp_path / "m"), [x], [y], executor, program=program)
        other = StaticNet()
        load_pretrained(other.program, tmp_path / "m.pdiparams", strict=True)
        in_program = other.values()
    model = randomized(Net())
    model.eval()
    load_pretrained(model, tmp_path / "m", strict=True)
    assert_same(values(model), in_program)
    np.testing.assert_allclose(model(paddle.to_tensor(images)), expected, atol=1e-5)
