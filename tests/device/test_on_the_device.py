"""AMP, generators and snapshots on the simulated accelerator."""

import gc
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from device import simulated
from paddle import nn
from rigs import Net, Rig, assert_same
from training.test_loop import train_last_rows

import ppckpt
from ppckpt import Checkpointer, init_model, save_model
from ppckpt.compat import paddleclas


@pytest.mark.slow
@pytest.mark.skipif(simulated.in_use(), reason="This process is on the device already")
def test_all_of_these_pass_in_a_process_on_the_device(device_env):
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", os.path.dirname(__file__)]
    environment = os.environ | device_env | {"PYTEST_ADDOPTS": ""}
    environment["FLAGS_gpu_allocator_retry_time"] = "100"  # In ms. By default it is ten seconds.
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:]


def real(model):
    return {key: value.numpy() for key, value in model.state_dict(use_hook=False).items()}


def decorated(save_dtype):
    model = Net()
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    model, optimizer = paddle.amp.decorate(model, optimizer, "O2", save_dtype=save_dtype)
    assert model.head.weight.dtype == paddle.float16
    model.norm.weight.set_value(np.random.rand(4).astype("float32"))
    return model, optimizer


def with_master_weights(model, optimizer):
    """The device has no float16 kernels, so a step's results are set by hand."""
    optimizer.helper = paddle.base.layer_helper.LayerHelper("AdamW")
    trained = [p for p in model.parameters() if not p.stop_gradient]
    optimizer._create_accumulators(paddle.base.default_main_program().global_block(), trained)
    for tensor in slots(model, optimizer, lambda tensor: tensor).values():
        tensor.set_value(np.random.rand(*tensor.shape).astype("float32"))
    return model, optimizer


def slots(model, optimizer, read=lambda tensor: tensor.numpy()):
    found = {}
    for key, parameter in model.named_parameters():
        master = optimizer._master_weights.get(parameter.name)
        if master is not None:
            found[key, "master"] = read(master)
        for slot, table in optimizer._accumulators.items():
            if (name := (parameter if master is None else master).name) in table:
                found[key, slot] = read(table[name])
    return found


@pytest.mark.parametrize("save_dtype", [None, "float32", "float16"])
@pytest.mark.parametrize("snapshot", [None, "host", "device"])
def test_an_amp_job_resumes_into_its_real_parameters(tmp_path, device, save_dtype, snapshot):
    first, second = with_master_weights(*decorated(save_dtype)), decorated(save_dtype)
    with Checkpointer(tmp_path, *first, snapshot=snapshot or "host") as checkpointer:
        saved = checkpointer.save_async(step=1).result() if snapshot else checkpointer.save(step=1)
    assert_same(
        saved.weights(), {k: v.astype(save_dtype or v.dtype) for k, v in real(first[0]).items()}
    )
    init_model({"checkpoints": tmp_path}, *second)
    assert_same(real(second[0]), real(first[0]))
    assert ("head.weight", "master") in slots(*first)
    assert_same(slots(*second), slots(*first))
    assert "sim:1" in str(second[0].head.weight.place)


LOADS = {
    "load_pretrained": ppckpt.load_pretrained,
    "init_model": lambda model, path: init_model({"pretrained_model": path}, model),
    "paddleclas": paddleclas.load_dygraph_pretrain,
}


@pytest.mark.parametrize("load", LOADS)
def test_pretrained_weights_reach_a_decorated_model(tmp_path, device, load):
    source, (model, _) = Net(), decorated("float32")
    LOADS[load](model, save_model(source, None, tmp_path).path)
    assert np.array_equal(real(model)["head.weight"], real(source)["head.weight"].astype("float16"))


def test_pretrained_weights_replace_the_master_weights_too(tmp_path, device):
    model, optimizer = with_master_weights(*decorated(None))
    init_model({"pretrained_model": save_model(Net(), None, tmp_path).path}, model, optimizer)
    master = slots(model, optimizer)["head.weight", "master"]
    assert np.array_equal(master.astype("float16"), real(model)["head.weight"])


def test_a_scaler_resumes_exactly(tmp_path, device):
    def build():
        return Rig(), paddle.amp.GradScaler(init_loss_scaling=4.0, incr_every_n_steps=3)

    def train(rig, scaler, steps):
        for _ in range(steps):
            scaler.scale(rig.net(paddle.eye(4)).square().mean()).backward()
            scaler.step(rig.optimizer)
            scaler.update()
            rig.optimizer.clear_grad()
        return rig.weights() | scaler.state_dict()

    with paddle.amp.auto_cast(dtype="float16"):  # A scaler is off until AMP has a type.
        first, second = build(), build()
    train(*first, 4)
    save_model(*first[0].parts, tmp_path, extras={"scaler": first[1]})
    init_model({"checkpoints": tmp_path}, *second[0].parts, extras={"scaler": second[1]})
    assert_same(train(*second, 2), train(*first, 2))
    assert second[1].state_dict()["scale"] == 16


def test_a_scaler_that_was_off_at_the_save_does_not_stop_the_resume(tmp_path, device):
    with paddle.amp.auto_cast(dtype="float16"):
        off, new = paddle.amp.GradScaler(enable=False), paddle.amp.GradScaler()
    assert new.is_enable()
    save_model(*Rig().parts, tmp_path, extras={"scaler": off}, global_step=3)
    resumed = init_model({"checkpoints": tmp_path}, *Rig().parts, extras={"scaler": new})
    assert resumed["global_step"] == 3


def test_the_device_in_use_gets_the_generator_of_the_one_that_was(tmp_path, device):
    def generator(number):
        place = paddle.CustomPlace("sim", number)
        return paddle.base.core.default_custom_device_generator(place)

    paddle.set_device("sim:0")
    generator(0).manual_seed(111)
    generator(1).manual_seed(222)
    save_model(nn.Linear(1, 1), None, tmp_path)
    paddle.seed(5)
    paddle.set_device("sim:1")
    init_model({"checkpoints": tmp_path}, nn.Linear(1, 1))
    assert generator(1).initial_seed() == 111


def wide(fused=False):
    model = nn.Sequential(*(nn.Linear(256, 256, bias_attr=False) for _ in range(8)))
    if fused:
        buffer = paddle.to_tensor(np.random.rand(8 * 256, 256).astype("float32"))
        for at, parameter in enumerate(model.parameters()):
            buffer._slice(256 * at, 256 * at + 256)._share_buffer_to(parameter)
        return model, buffer
    return model, None


STATE_BYTES = 8 * 256 * 256 * 4


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("snapshot", [None, "host", "device"])
def test_each_byte_crosses_the_link_once(tmp_path, device, snapshot, fused):
    model, _ = wide(fused)
    model.tied = model[0]
    expected, before = real(model), device.bytes_to_host
    with Checkpointer(tmp_path, model, check_finite=True, snapshot=snapshot or "host") as saver:
        (saver.save_async if snapshot else saver.save)(["latest", "best", "step-1"], step=1)
    assert device.bytes_to_host - before == STATE_BYTES
    assert_same(ppckpt.open_checkpoint(tmp_path / "best").weights(), expected)


def test_a_restore_writes_into_a_fused_buffer(tmp_path, device):
    (source, expected), (model, buffer) = wide(fused=True), wide(fused=True)
    init_model({"checkpoints": save_model(source, None, tmp_path).path}, model)
    assert np.array_equal(buffer.numpy(), expected.numpy())


@pytest.mark.parametrize("snapshot", ["host", "device"])
def test_writes_in_place_right_after_the_call_do_not_reach_the_save(tmp_path, device, snapshot):
    model, others = wide()[0], [wide()[0], wide()[0]]
    expected = [real(model), *map(real, others)]
    device.link_bytes_per_second = STATE_BYTES * 10
    with Checkpointer(tmp_path, model, snapshot=snapshot) as checkpointer:
        for step, other in enumerate(others):
            checkpointer.save_async(step=step)
            for ours, theirs in zip(model.parameters(), other.parameters()):
                ours.copy_(theirs, False)
    for saved, weights in zip(ppckpt.list_checkpoints(tmp_path), expected):
        assert_same(saved.weights(), weights)


def test_a_device_snapshot_returns_before_the_bytes_have_crossed(tmp_path, device):
    model = wide()[0]
    device.link_bytes_per_second = STATE_BYTES
    with Checkpointer(tmp_path, model, snapshot="device") as checkpointer:
        before = device.bytes_to_host
        checkpointer.save_async(step=1)
        assert device.bytes_to_host - before < STATE_BYTES
    assert device.bytes_to_host - before == STATE_BYTES


def test_a_full_device_falls_back_on_the_host_and_says_so_once(tmp_path, device, caplog):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias_attr=False) for _ in range(8)))
    expected = real(model)
    gc.collect()
    device.capacity_bytes = device.allocated_bytes + (40 << 20)
    with Checkpointer(tmp_path, model, snapshot="device") as checkpointer:
        for step in range(3):
            pending = checkpointer.save_async(step=step)
            paddle.Tensor().copy_(model[0].weight.detach(), False)  # Training has room to go on.
            assert_same(pending.result().weights(), expected)
    assert caplog.text.count("no room") == 1


@pytest.mark.parametrize("snapshot", ["host", "device"])
def test_a_program_on_the_device_is_saved_and_restored(tmp_path, device, snapshot):
    def build():
        program, startup = paddle.static.Program(), paddle.static.Program()
        start = nn.initializer.Assign(weight := np.random.rand(4, 2).astype("float32"))
        with paddle.static.program_guard(program, startup):
            layer = nn.Linear(4, 2, start)
            layer(paddle.static.data("x", [1, 4]))
        paddle.static.Executor().run(startup)
        tensor = paddle.static.global_scope().find_var(layer.weight.name).get_tensor()
        tensor.set(weight, paddle.CustomPlace("sim", 0))
        return program, tensor, weight

    paddle.enable_static()
    first, second = build(), build()
    Checkpointer(tmp_path, first[0], snapshot=snapshot).save_async(step=1).result()
    init_model({"checkpoints": tmp_path}, second[0])
    assert np.array_equal(np.array(second[1]), first[2]) and second[1]._place().is_custom_place()


@pytest.mark.parametrize("kill_at", [2, 4])
def test_a_loop_finds_the_pending_gradients_of_a_large_weight(tmp_path, device, kill_at):
    whole = train_last_rows(tmp_path / "whole")
    train_last_rows(tmp_path / "run", kill_at=kill_at)
    assert np.array_equal(train_last_rows(tmp_path / "run"), whole)
