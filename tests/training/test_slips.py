"""The slips of a hand-written loop that would otherwise spoil a resume in silence."""

import numpy as np
import paddle
import pytest

import ppckpt


def train(
    directory, *, stop_at=None, states=lambda epoch: {"epoch": epoch - 1}, extras=None, limit=100
):
    """The manual's loop, of 2 epochs of 8 steps. It returns the number of its last step."""
    model, data = paddle.nn.Linear(1, 1), list(range(8))
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    sampler = ppckpt.ResumableBatchSampler(data, 1)
    extras = {"sampler": sampler} if extras is None else extras
    with ppckpt.Checkpointer(directory, model, optimizer, extras=extras) as saver:
        resumed = saver.start()
        step = resumed.get("global_step", 0)
        for epoch in range(resumed.get("start_epoch", 1), 3):
            for _ in sampler.track(sampler, epoch):
                step += 1
                if step == stop_at:
                    saver.save(step=step, states=states(epoch))
                    return step
                if step % limit == 0:
                    break
            saver.save("latest", step=step, states={"epoch": epoch})
            if stop_at == "epoch":
                break
    return step


@pytest.mark.parametrize(
    ("slip", "stop_at", "steps", "warning"),
    [
        ({}, 5, 16, None),
        ({}, 8, 16, None),
        ({"limit": 3}, "epoch", 6, None),
        ({"states": lambda epoch: {"epoch": epoch}}, 5, 13, "batches will be left out"),
        ({"states": lambda epoch: None}, 10, 26, "batches will be trained on again"),
    ],
)
def test_a_resume_in_another_epoch_draws_a_warning(tmp_path, caplog, slip, stop_at, steps, warning):
    train(tmp_path, stop_at=stop_at, **slip)
    assert train(tmp_path, **slip) == steps
    assert warning in caplog.text if warning else not caplog.text


def test_a_sampler_that_is_left_out_of_the_extras_draws_a_warning(tmp_path, caplog):
    train(tmp_path, stop_at=5, extras={})
    assert caplog.text.count("its position is not in this checkpoint") == 1


def test_a_restore_inside_the_loop_is_an_error_at_the_next_batch(tmp_path):
    sampler = ppckpt.ResumableBatchSampler(range(8), 1, shuffle=False)
    with ppckpt.Checkpointer(tmp_path, paddle.nn.Linear(1, 1), extras={"data": sampler}) as saver:
        with pytest.raises(ppckpt.ConfigError, match="restored inside the loop"):
            for (index,) in sampler.track(sampler, 1):
                if index == 1:
                    saver.save(step=1)
                if index == 4:
                    saver.restore()
        assert next(sampler.track(sampler, 1)) == [2]


class Counting(paddle.io.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield np.int64([self.position])

    def state_dict(self):
        return {"position": self.position}

    def set_state_dict(self, state):
        self.position = state["position"]


class Thin(paddle.io.IterableDataset):
    def __init__(self, get_inner):
        self.get_inner = get_inner

    def __iter__(self):
        return iter(self.get_inner())


@pytest.mark.parametrize("hidden", [False, True])
def test_a_stream_behind_a_thin_dataset_draws_one_warning(tmp_path, caplog, hidden):
    stream = Counting()
    thin = Thin(lambda: stream)
    if not hidden:
        thin.inner = stream
    with ppckpt.Checkpointer(tmp_path, paddle.nn.Linear(1, 1), extras={"data": stream}):
        assert sum(1 for _ in paddle.io.DataLoader(thin, batch_size=5)) == 4
    assert caplog.text.count("Counting is read ahead of training") == 1
