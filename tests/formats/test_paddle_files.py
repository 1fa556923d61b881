"""Every layout that Paddle itself writes."""

import math
import pickle

import numpy as np
import paddle
import pytest
from formats.foreign_files import assert_same, dump

from ppckpt import MismatchError, open_checkpoint

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
VALUES = np.arange(600, dtype="float32").reshape(20, 30) % 100


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_every_dtype_reads_as_paddle_reads_it(tmp_path, protocol):
    dtypes = DTYPES.split() + [n for n in ("float8_e4m3fn", "float8_e5m2") if hasattr(paddle, n)]
    state = {dtype: paddle.to_tensor(VALUES).astype(dtype) for dtype in dtypes}
    state |= {"0-d": paddle.to_tensor(1.5), "empty": paddle.zeros([0, 3])}
    state |= {"transposed": paddle.to_tensor(VALUES).T, "fortran": np.asfortranarray(VALUES)}
    path = str(tmp_path / "w.pdparams")
    paddle.save(state, path, protocol=protocol)
    assert_same(open_checkpoint(path).weights(), paddle.load(path, return_numpy=True))


def test_nested_state_dicts_and_single_tensors_are_read(tmp_path):
    layer = paddle.nn.Linear(20, 30)
    expected = {key: value.numpy() for key, value in layer.state_dict().items()}
    paddle.save({"model": layer.state_dict(), "epoch": 3}, str(tmp_path / "nested"))
    assert_same(open_checkpoint(tmp_path / "nested").weights(), expected)
    paddle.save({"generator": layer.state_dict()}, str(tmp_path / "gan"))
    assert open_checkpoint(tmp_path / "gan").weights().keys() == {
        "generator.weight",
        "generator.bias",
    }
    paddle.save(layer.weight, str(tmp_path / "one"))
    assert_same(
        open_checkpoint(tmp_path / "one").weights(), {layer.weight.name: expected["weight"]}
    )


def test_a_static_tensor_is_read_without_eval(tmp_path):
    tensor = paddle.to_tensor(VALUES)
    paddle.save({"nested": {"w": tensor.value().get_tensor()}}, str(tmp_path / "w"))
    assert b"eval" in (tmp_path / "w").read_bytes()
    assert_same(open_checkpoint(tmp_path / "w").weights(), {"nested.w": VALUES})


def test_master_weights_and_the_scheduler_are_read(tmp_path):
    layer = paddle.nn.Linear(20, 30)
    paddle.save(layer.state_dict(), str(tmp_path / "w.pdparams"))
    state = {
        "m_0": layer.bias,
        "master_weights": {"w": layer.weight},
        "LR_Scheduler": {"last_lr": 1},
    }
    paddle.save(state, str(tmp_path / "w.pdopt"))
    found = open_checkpoint(tmp_path / "w").optimizer()
    assert_same(found["master_weights"], {"w": layer.weight.numpy()})
    assert found["m_0"].shape == (30,) and found["LR_Scheduler"] == {"last_lr": 1}


def test_the_slices_of_a_large_tensor_are_joined(tmp_path):
    flat = VALUES.ravel()
    table = {"a": {"OriginShape": VALUES.shape, "slices": ["a@@.0", "a@@.1"]}}
    state = {"a@@.0": flat[:400], "a@@.1": flat[400:], "UnpackBigParamInfor@@": table}
    path = str(dump(tmp_path / "w.pdparams", state, 2))
    assert_same(open_checkpoint(path).weights(), paddle.load(path, return_numpy=True))


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_both_numpy_spellings_are_read(tmp_path, module):
    data = pickle.dumps({"w": VALUES}, 3).replace(b"numpy._core.", b"numpy.core.")
    (tmp_path / "w").write_bytes(data.replace(b"numpy.core.", module))
    assert_same(open_checkpoint(tmp_path / "w").weights(), {"w": VALUES})


def test_a_pickle_of_something_else_says_what_it_holds(tmp_path):
    with pytest.raises(MismatchError, match="holds a list"):
        open_checkpoint(dump(tmp_path / "w.pdparams", [VALUES])).weights()


def test_published_checkpoints_read_as_paddle_reads_them(samples):
    paths = sorted((samples / "public").rglob("*.pdparams"))
    assert len(paths) >= 5
    for path in paths:
        checkpoint = open_checkpoint(path)
        checkpoint.verify()
        assert_same(checkpoint.weights(), paddle.load(str(path), return_numpy=True))
        if path.with_suffix(".pdopt").exists():
            expected = paddle.load(str(path.with_suffix(".pdopt")), return_numpy=True)
            np.testing.assert_equal(checkpoint.optimizer(), expected)
        if path.with_suffix(".pdstates").exists():
            assert math.isinf(checkpoint.states()["metric"])


def test_other_published_members_open_by_their_own_name(samples):
    for path in (samples / "public").rglob("*.pdeqn"):
        np.testing.assert_equal(open_checkpoint(path).weights(), {})
