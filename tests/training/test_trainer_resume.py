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
    finish,
    read_until_step,
    run,
    start,
    steps_in,
)
from visualdl_server import served_curves

import ppckpt

LAST_STEP = 2 * STEPS_PER_EPOCH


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
