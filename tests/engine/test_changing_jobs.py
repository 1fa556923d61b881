"""Jobs whose objects change after ppckpt has met them, or whose code was edited before a resume."""

import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr
from rigs import Rig, assert_same

from ppckpt import Checkpointer, init_model, save_model


def adamw(parameters):
    return paddle.optimizer.AdamW(0.01, parameters=parameters)


def test_adamw_takes_its_first_step_after_a_resume(tmp_path):
    first, second = Rig(optimizer=adamw).train(0), Rig(optimizer=adamw)
    save_model(*first.parts, tmp_path)
    init_model({"checkpoints": tmp_path}, *second.parts)
    assert_same(second.train(1).weights(), first.train(1).weights())


@pytest.mark.parametrize("prepared_before", [False, True])
def test_a_paddle_model_brings_its_present_optimizer(tmp_path, prepared_before):
    def checkpointer(rig):
        model = paddle.Model(rig.net)
        if prepared_before:
            model.prepare(paddle.optimizer.SGD(parameters=rig.net.parameters()), nn.MSELoss())
        result = Checkpointer(tmp_path, model)
        model.prepare(rig.optimizer, nn.MSELoss())
        return result

    first, second = Rig().train(0), Rig()
    with checkpointer(first) as saver:
        saver.save(step=1)
    with checkpointer(second) as loader:
        loader.restore()
    assert_same(second.train(1).weights(), first.train(1).weights())


@pytest.mark.parametrize("persistable", [True, False])
def test_a_buffer_that_is_registered_again_is_saved_as_it_now_is(tmp_path, persistable):
    net, queue = nn.Linear(1, 1), paddle.ones([2])
    net.register_buffer("queue", queue, persistable=not persistable)
    with Checkpointer(tmp_path, net) as checkpointer:
        for step in range(3):
            checkpointer.save(step=step)
        net.register_buffer("queue", queue, persistable=persistable)
        assert ("queue" in checkpointer.save(step=3).weights()) == persistable


@pytest.mark.parametrize("other", [lambda: paddle.ones([4, 3]), lambda: nn.Linear(4, 3).weight])
@pytest.mark.parametrize("steps_before_the_save", [(), (1,)])
def test_a_job_resumes_after_a_weights_data_was_replaced(tmp_path, other, steps_before_the_save):
    rig = Rig().train(0)
    rig.net.head.weight.data = other()
    with Checkpointer(tmp_path, *rig.train(*steps_before_the_save).parts) as checkpointer:
        checkpointer.save(step=1)
        expected = rig.train(2, 3).weights()
        checkpointer.restore()
    assert_same(rig.train(2, 3).weights(), expected)


class Warmup(lr.LambdaDecay):
    """Its settings are only in a closure, as those of PaddleNLP's schedules are."""

    def __init__(self, steps):
        super().__init__(0.1, lambda step: min(1, step / steps))


class Halving(lr.LRScheduler):
    def get_lr(self):
        return max(self.last_lr / 2, 1e-9)


WITH_CODE = {
    "a function": lambda n: lr.LambdaDecay(0.1, lambda step: min(1, step / n)),
    "a subclass": Warmup,
    "a factor": lambda n: lr.MultiplicativeDecay(0.1, lambda step: 1 - 1 / n),
    "an inner schedule": lambda n: lr.LinearWarmup(Warmup(n), 1, 0, 0.1),
}


def save(rig, directory, writer):
    if writer == "ppckpt":
        save_model(*rig.parts, directory)
    else:
        paddle.save(rig.net.state_dict(), f"{directory}/latest.pdparams")
        paddle.save(rig.optimizer.state_dict(), f"{directory}/latest.pdopt")


@pytest.mark.parametrize("writer", ["ppckpt", "paddle"])
@pytest.mark.parametrize("steps", [10, 20])
@pytest.mark.parametrize("kind", WITH_CODE)
def test_an_edited_function_of_a_schedule_draws_a_warning(tmp_path, caplog, kind, steps, writer):
    save(Rig(rate=WITH_CODE[kind](10)).train(0, 1, 2), tmp_path, writer)
    rig, unbroken = Rig(rate=WITH_CODE[kind](steps)), Rig(rate=WITH_CODE[kind](steps))
    init_model({"checkpoints": tmp_path}, *rig.parts)
    assert ("The learning rate was edited" in caplog.text) == (steps == 20)
    assert rig.scheduler() == unbroken.train(0, 1, 2).scheduler()


@pytest.mark.parametrize("writer", ["ppckpt", "paddle"])
def test_a_rate_that_follows_from_the_last_one_is_not_taken_for_an_edit(tmp_path, caplog, writer):
    first, second = Rig(rate=Halving(0.1)).train(0, 1), Rig(rate=Halving(0.1))
    save(first, tmp_path, writer)
    init_model({"checkpoints": tmp_path}, *second.parts)
    assert "edited" not in caplog.text
    assert second.scheduler() == first.scheduler()
