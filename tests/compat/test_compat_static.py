"""PaddleClas's static trainer and NVIDIA's ResNet-50."""

import struct
import sys
from argparse import Namespace

import numpy as np
import originals
import paddle
import pytest
from rigs import Rig, assert_same

import ppckpt
from ppckpt.compat import nvidia, paddleclas_static


def static(**options):
    return Rig("static", fresh_names=True, **options)


def decay():
    return paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)


def arguments(checkpoint=None, pretrained=None, start_epoch=0):
    return Namespace(
        from_checkpoint=checkpoint, from_pretrained_params=pretrained, start_epoch=start_epoch
    )


def same_keys(rig, weights):
    return {key for key, value in rig.weights().items() if np.array_equal(value, weights[key])}


RESUMES = {
    "paddleclas": lambda r, at: paddleclas_static.init_model(
        {"checkpoints": at}, r.model, r.executor
    ),
    "init_ckpt": lambda r, at: nvidia.init_ckpt(at, r.model, r.executor),
    "init_program": lambda r, at: nvidia.init_program(arguments(at, "outranked", 4), r.model, None),
}
LOADS = {
    "paddleclas": lambda r, *rest: paddleclas_static.load_params(r.executor, r.model, *rest),
    "nvidia": lambda r, *rest: nvidia.load_params(r.model, *rest),
}


@pytest.mark.parametrize("call", RESUMES)
def test_a_resume_is_exact_with_its_schedule(tmp_path, call, caplog):
    rig = static(rate=decay()).train(0, 1)
    paddleclas_static.save_model(rig.model, tmp_path, 3)
    unbroken = rig.train(2, 3).weights()
    resumed = static(rate=decay())
    RESUMES[call](resumed, f"{tmp_path}/3/ppcls")
    assert_same(resumed.train(2, 3).weights(), unbroken)
    assert "start_epoch" not in caplog.text


@pytest.mark.parametrize("epoch", [3, "best_model"])
def test_paddles_own_static_load_reads_the_files(tmp_path, epoch):
    rig = static().train(0)
    nvidia.save_model(rig.model, tmp_path, epoch, "resnet")
    unbroken = rig.train(1).weights()
    resumed = static()
    paddle.static.load(resumed.model, f"{tmp_path}/{epoch}/resnet", resumed.executor)
    assert_same(resumed.train(1).weights(), unbroken)


def test_the_newest_is_the_highest_folder_with_both_files(tmp_path, caplog):
    rig, weights = static(), {}
    for epoch in (9, 10, 11):
        originals.static(rig.train(epoch), tmp_path, epoch, "resnet")
        weights[epoch] = rig.weights()
    (tmp_path / "11" / "resnet.pdopt").unlink()
    resumed = static()
    nvidia.init_program(arguments(tmp_path, start_epoch=12), resumed.model, resumed.executor)
    assert_same(resumed.weights(), weights[10])
    assert "goes on at epoch 11" in caplog.text


@pytest.mark.parametrize("call", LOADS)
def test_load_params_skips_wrong_shapes_and_names_that_start_with_a_match(tmp_path, call):
    rig = static().train(0)
    weights = rig.weights()
    originals.static(rig, tmp_path, 0, "resnet")
    (tmp_path / "0" / "resnet.pdopt").write_bytes(b"never read")
    tuned = static(classes=5)
    LOADS[call](tuned, f"{tmp_path}/0/resnet", ["(?i)LINEAR_0", "w_0|b_0"])
    skipped = {"first.weight", "first.bias", "head.weight", "head.bias"}
    assert same_keys(tuned, weights) == weights.keys() - skipped


def test_a_list_of_pretrained_weights_is_applied_in_order(tmp_path):
    first = static().train(0)
    head = first.weights()["head.weight"]
    originals.static(first, tmp_path, 0, "first")
    second = static(classes=5).train(1)
    weights = second.weights()
    originals.static(second, tmp_path, 0, "second")
    paths = [f"{tmp_path}/0/first", f"{tmp_path}/0/second"]
    for load in (
        lambda rig: nvidia.init_program(arguments(pretrained=paths), rig.model, rig.executor),
        lambda rig: paddleclas_static.init_model({"pretrained_model": paths}, rig.model, None),
    ):
        load(tuned := static())
        assert same_keys(tuned, weights) == weights.keys() - {"head.weight", "head.bias"}
        assert np.array_equal(tuned.weights()["head.weight"], head)


def test_a_load_copies_no_file(tmp_path):
    originals.static(static(), tmp_path, 0, "resnet")
    rig, events, watching = static(), [], [True]
    nvidia.load_params(rig.model, tmp_path / "0")

    def watch(event, details):
        if watching and event.startswith(("tempfile.", "shutil.", "os.mkdir")):
            events.append(event)

    sys.addaudithook(watch)
    nvidia.load_params(rig.model, tmp_path / "0")
    watching.clear()
    assert events == []


def test_a_dygraph_file_loads_or_says_why_not(tmp_path):
    source = Rig(fresh_names=True).train(0)
    weights = source.weights()
    paddle.save(source.model.state_dict(), f"{tmp_path}/named.pdparams")
    paddle.save(weights, f"{tmp_path}/nameless.pdparams")
    rig = static()
    with pytest.raises(ppckpt.MismatchError, match="nothing would be loaded"):
        nvidia.init_pretrained(tmp_path / "nameless", rig.model)
    nvidia.init_pretrained(tmp_path / "named", rig.model)
    assert_same(rig.weights(), weights)


def write_each_variable(rig, folder):
    """As Paddle 1.x did. PIR can no longer write such a folder."""
    for variable in rig.model.list_vars():
        if variable.persistable:
            array = np.array(paddle.static.global_scope().find_var(variable.name).get_tensor())
            description = b"\x08\x05" + b"".join(bytes([16, length]) for length in array.shape)
            header = struct.pack("<IQII", 0, 0, 0, len(description)) + description
            (folder / variable.name).write_bytes(header + array.tobytes())


def test_a_folder_with_one_file_for_each_variable_loads_and_resumes(tmp_path):
    rig = static().train(0)
    write_each_variable(rig, tmp_path)
    weights, unbroken = rig.weights(), rig.train(1).weights()
    nvidia.load_params((tuned := static()).model, tmp_path)
    assert_same(tuned.weights(), weights)
    nvidia.init_ckpt(tmp_path, (resumed := static()).model, None)
    assert_same(resumed.train(1).weights(), unbroken)


@pytest.mark.parametrize("call", [*RESUMES.values(), *LOADS.values()])
def test_a_missing_path_is_a_value_error(tmp_path, call):
    with pytest.raises(ValueError, match="absent"):
        call(static(), f"{tmp_path}/absent")
