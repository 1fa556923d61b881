"""The real trainer, stopped in every way, ends where an unbroken run does."""

import os
import random
import signal
import time

import pytest
from trainer_runs import (
    STEPS_PER_EPOCH,
    WORKERS,
    assert_same_run,
    bits,
    finish,
    read_until_step,
    run,
    start,
    steps_in,
)
from visualdl_server import served_curves

import ppckpt

pytestmark = pytest.mark.slow

LAST_STEP = 2 * STEPS_PER_EPOCH
AMP = "AMP.level=O1", "AMP.use_dynamic_loss_scaling=True"


@pytest.fixture(scope="module", params=["resnet_static", "resnet_dygraph"])
def config(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    """It saves only at epoch ends and has no workers: neither may change the result."""
    directory = tmp_path_factory.mktemp("unbroken")
    saving = f"Global.save_batch_step={STEPS_PER_EPOCH}"
    run("train", config, directory, saving, "Global.use_visualdl=true")
    return directory


def test_five_kills_and_a_preemption_change_no_bit_and_no_curve(config, unbroken, tmp_path):
    chance = random.Random(config)
    call = ("train", config, tmp_path, WORKERS, "Global.use_visualdl=true")
    call += ("Global.keep_checkpoint_max=2",)

    stopped_at = preempt(call, signal.SIGTERM if config == "resnet_static" else signal.SIGINT)
    assert ppckpt.list_checkpoints(tmp_path)[-1].name == f"step-{stopped_at}"

    # One kill is at an epoch's end, around the evaluation and the save of several names.
    moments = sorted([STEPS_PER_EPOCH, *chance.sample(range(5, LAST_STEP - 10), 4)])
    for attempt, step in enumerate(moments):
        saving = f"Global.save_batch_step={1 + attempt % 3}", f"Global.async_save={attempt % 2}"
        trainer = start(*call, *saving)
        assert steps_in(read_until_step(trainer, step))[0] > stopped_at
        time.sleep(chance.uniform(0, 0.04))
        trainer.kill()
        # The output ends only once the orphaned loader workers have gone too.
        finish(trainer, -signal.SIGKILL)

    assert steps_in(run(*call))[0] > STEPS_PER_EPOCH / 2
    assert_same_run(tmp_path, unbroken)
    if config == "resnet_static":
        assert_same_curves(tmp_path, unbroken)


def preempt(call, number):
    """Signal the whole process group, workers too, again and again. Return the last step."""
    trainer = start(*call, "Global.async_save=true", start_new_session=True)
    output = read_until_step(trainer, 2)
    for _ in range(6000):
        if trainer.poll() is not None:
            break
        os.killpg(trainer.pid, number)
        time.sleep(0.02)
    trainer.kill()
    output += trainer.stdout.read()
    assert trainer.returncode == 75 and "Traceback" not in output, output
    return steps_in(output)[-1]


def assert_same_curves(directory, reference):
    with served_curves(directory / "vdl", reference / "vdl") as (curve, reference_curve):
        assert [step for step, _ in curve("train/loss")] == list(range(1, LAST_STEP + 1))
        for tag in ("train/loss", "train/lr", "eval/acc", "eval/loss"):
            assert curve(tag) == reference_curve(tag)
        for tag in ("save/seconds", "save/megabytes"):
            steps, values = zip(*curve(tag))
            assert list(steps) == sorted(set(steps)) and min(values) > 0


def test_a_step_saved_on_an_epochs_last_batch_still_gets_its_end(config, unbroken, tmp_path):
    resumed = f"Global.checkpoints={unbroken}/step-{STEPS_PER_EPOCH}"
    assert steps_in(run("train", config, tmp_path, resumed))[0] == STEPS_PER_EPOCH + 1
    assert ppckpt.open_checkpoint(tmp_path / "iter_epoch_1").step == STEPS_PER_EPOCH
    assert_same_run(tmp_path, unbroken)


def killed_and_resumed(call, directory, launcher=start, **options):
    """Train unbroken, and again with a kill. Return the checkpoint that the second resumed from."""
    tool, config, *overrides = call
    finish(launcher(tool, config, directory / "unbroken", *overrides, **options))
    call = (tool, config, directory / "run", *overrides, "Global.save_batch_step=3")
    trainer = launcher(*call, **options)
    read_until_step(trainer, 4)
    trainer.kill()
    finish(trainer, -signal.SIGKILL)
    resumed = ppckpt.list_checkpoints(directory / "run")[-1]
    assert steps_in(finish(launcher(*call, **options)))[0] == resumed.step + 1
    assert_same_run(directory / "run", directory / "unbroken")
    return resumed


def test_a_static_programs_loss_scale_is_resumed(tmp_path):
    call = "train", "resnet_static", *AMP, "AMP.scale_loss=3e38", "Global.epoch_num=1"
    resumed = killed_and_resumed(call, tmp_path)
    assert resumed.optimizer()["loss_scaling_0"] < 2e38, "no overflow lowered it"
    assert "acc: " in run("eval", "resnet_static", tmp_path / "run", *AMP)


def test_on_a_device_with_amp_a_kill_changes_no_bit(tmp_path, device_env):
    # The simulated device has no float16 kernels. The scaler, and the steps it skips, are real.
    float32 = "AMP.custom_black_list=[conv2d,matmul,matmul_v2,linear_v2]"
    short = "Global.epoch_num=1", "DataLoader.Train.sampler.batch_size=128"
    call = "train", "resnet_dygraph", *AMP, "AMP.scale_loss=1e38", float32, *short
    resumed = killed_and_resumed(call, tmp_path, start, env={**os.environ, **device_env})
    assert resumed.extras()["scaler"]["scale"] < 9e37, "no overflow lowered it"
    velocities = ppckpt.open_checkpoint(tmp_path / "run/latest").optimizer()
    assert any(value.any() for key, value in velocities.items() if "velocity" in key)


def test_scaling_the_loss_by_a_power_of_two_changes_no_weight(config, unbroken, tmp_path):
    output = run("train", config, tmp_path, "AMP.level=O2", "AMP.scale_loss=128.0")
    assert "AMP stays in float32" in output
    ours, plain = (ppckpt.open_checkpoint(run / "latest") for run in (tmp_path, unbroken))
    assert bits(ours.weights()) == bits(plain.weights())
