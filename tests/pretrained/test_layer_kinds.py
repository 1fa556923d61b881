"""PyTorch's weights into layers that are no plain Linear, and attention's fused projections."""

import numpy as np
import paddle
import pytest
import safetensors.numpy
from formats.foreign_files import assert_same, write_torch
from paddle import nn
from paddle.nn.quant.quant_layers import QuantizedLinear
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from pretrained.pretrained_models import Attention, Matmul, holding, random_array, values

import ppckpt
from ppckpt import MismatchError, load_pretrained

SQUARE = np.arange(16, dtype="float32").reshape(4, 4)


def quantisation_aware():
    quanter = FakeQuanterWithAbsMaxObserver()
    config = QuantConfig(activation=quanter, weight=quanter)
    return QAT(config).quantize(holding(fc=nn.Linear(4, 4)))


class Derived(nn.Linear):
    pass


@pytest.mark.parametrize(
    "build",
    [
        quantisation_aware,
        lambda: holding(fc=QuantizedLinear(nn.Linear(4, 4))),
        lambda: holding(fc=Derived(4, 4)),
    ],
)
def test_a_square_weight_is_transposed_for_every_kind_of_linear_layer(tmp_path, build):
    model = build()
    assert type(model.fc) is not nn.Linear
    report = load_pretrained(model, write_torch(tmp_path / "w", {"fc.weight": SQUARE}))
    assert model.fc.weight.numpy().tolist() == SQUARE.T.tolist()
    assert "unknown kind" not in str(report)


def test_a_square_weight_in_a_layer_of_an_unknown_kind_draws_a_warning(tmp_path, caplog):
    model = holding(own=Matmul(4, 4), table=nn.Embedding(4, 4), cell=nn.SimpleRNNCell(4, 4))
    state = {key: SQUARE if v.ndim == 2 else v for key, v in values(model).items()}
    load_pretrained(model, write_torch(tmp_path / "w", state), strict=True)
    assert_same(values(model), state)
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert "not transposed: own.weight (Matmul). " in record.getMessage()


@pytest.mark.parametrize("is_transposed", [True, False])
def test_the_shape_decides_for_an_unknown_layer_that_is_not_square(tmp_path, caplog, is_transposed):
    model, weight = Matmul(2, 3), random_array(2, 3)
    path = write_torch(tmp_path / "w", {"weight": weight.T.copy() if is_transposed else weight})
    assert bool(load_pretrained(model, path, strict=True).transposed) == is_transposed
    assert_same(values(model), {"weight": weight})
    assert "WARNING" not in caplog.text


def block():
    return holding(proj=nn.Linear(4, 4), mlp=holding(up=nn.Linear(4, 8)))


def test_conv1d_layers_are_told_by_their_biases(tmp_path):
    source, model = (holding(gpt=block(), head=block()) for _ in range(2))
    state = {
        key: value.T.copy() if key.startswith("head") else value
        for key, value in values(source).items()
    }
    report = load_pretrained(model, write_torch(tmp_path / "w", state), strict=True)
    assert_same(values(model), values(source))
    assert report.transposed == ["head.proj.weight", "head.mlp.up.weight"]


def test_a_square_matrix_between_both_kinds_draws_a_warning(tmp_path, caplog):
    model = holding(a=nn.Linear(4, 8), b=nn.Linear(4, 4), c=nn.Linear(4, 8))
    state = values(model) | {"a.weight": random_array(8, 4)}
    load_pretrained(model, write_torch(tmp_path / "w", state), strict=True)
    assert "mixes Linear and Conv1D" in caplog.text and "Linear's: b.weight" in caplog.text


def test_a_linear_layer_with_swapped_sizes_is_no_conv1d(tmp_path):
    model = holding(body=nn.Linear(4, 4), head=nn.Linear(4, 3))
    state = {"body.weight": SQUARE, "head.weight": random_array(4, 3), "head.bias": random_array(4)}
    report = load_pretrained(model, write_torch(tmp_path / "w", state))
    assert list(report.mismatched) == ["head.weight", "head.bias"]
    assert report.transposed == ["body.weight"]


def test_pytorchs_attention_is_split_for_paddles(tmp_path):
    weight, bias = random_array(12, 4), random_array(12)
    state = {"in_proj_weight": weight, "in_proj_bias": bias}
    state |= {"out_proj.weight": SQUARE, "out_proj.bias": random_array(4)}
    model = nn.MultiHeadAttention(4, 2)
    path = write_torch(tmp_path / "w", {f"module.{key}": value for key, value in state.items()})
    assert load_pretrained(model, path, strict=True).share == 1
    for index, layer in enumerate((model.q_proj, model.k_proj, model.v_proj)):
        assert layer.weight.numpy().tolist() == weight[4 * index : 4 * index + 4].T.tolist()
        assert layer.bias.numpy().tolist() == bias[4 * index : 4 * index + 4].tolist()


@pytest.mark.parametrize("is_fusing", [True, False])
@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(("name", "groups"), [("qkv", None), ("qkv_proj", 1), ("qkv_proj", 2)])
def test_fused_and_separate_projections_compute_the_same(is_fusing, framework, name, groups):
    source, model = Attention(), Attention(name, groups or 1)
    if not is_fusing:
        source, model = model, source
    state = {k: v.T if framework == "torch" else v for k, v in values(source).items()}
    load_pretrained(model, state, framework=framework, qkv_groups=groups, strict=True)
    x = paddle.rand([3, 8])
    np.testing.assert_allclose(model(x), source(x), atol=1e-6)


def test_a_fused_weight_of_an_unknown_order_is_not_guessed(caplog):
    source, model = Attention(), Attention("qkv_proj", 2)
    with pytest.raises(MismatchError, match="Set qkv_groups"):
        load_pretrained(model, source.state_dict(), strict=True)
    report = load_pretrained(model, source.state_dict())
    assert report.missing == ["qkv_proj.weight", "qkv_proj.bias"]
    assert "Set qkv_groups" in caplog.text


def test_an_ignored_projection_is_not_fused():
    source, model = Attention(), Attention("qkv")
    before = model.qkv.weight.numpy()
    load_pretrained(model, source.state_dict(), ignore="^qkv.weight")
    assert (model.qkv.weight.numpy() == before).all()


@pytest.mark.parametrize(
    ("code", "bits", "number"),
    [("F8_E8M0", 129, 4.0), ("F8_E4M3FNUZ", 0x48, 2.0), ("F8_E5M2FNUZ", 0xC4, -2.0)],
)
def test_every_float8_of_safetensors_is_read(tmp_path, code, bits, number):
    data = safetensors.numpy.save({"weight": np.full((1, 1), bits, "uint8")}, {"format": "pt"})
    length = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + length].replace(b'"U8"', f'"{code}"'.encode())
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + data[8 + length :])
    model = nn.Linear(1, 1, bias_attr=False)
    load_pretrained(model, tmp_path / "w", strict=True)
    assert model.weight.item() == number
    assert ppckpt.open_checkpoint(tmp_path / "w").weights()["weight"].view("uint8") == bits
