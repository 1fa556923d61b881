"""What the hooked trainers get from the loop that they share with `Loop`, as `fit` shows it."""

import signal

import numpy as np
import paddle
import pytest

from ppckpt.compat.hapi import Model

DATA = paddle.io.TensorDataset([np.ones([32, 1], "float32")] * 2)


class Killed(Exception):
    pass


class Rates(paddle.callbacks.Callback):
    def __init__(self, kill_at=None):
        super().__init__()
        self.seen, self.kill_at = (), kill_at

    def on_train_batch_begin(self, step, logs=None):
        self.seen += (self.model._optimizer.get_lr(),)
        if len(self.seen) == self.kill_at:
            raise Killed


def fit(kind, directory, batch_size, callback, schedule=None, **options):
    model = kind(paddle.nn.Linear(1, 1))
    rate = (schedule or paddle.optimizer.lr.CosineAnnealingDecay)(0.1, 3 * 32 // batch_size)
    model.prepare(
        paddle.optimizer.Momentum(rate, parameters=model.parameters()), paddle.nn.MSELoss()
    )
    options |= {"save_dir": str(directory), "verbose": 0, "callbacks": [callback]}
    model.fit(DATA, batch_size=batch_size, epochs=3, **options)


@pytest.mark.parametrize(
    ("first", "kill_at", "options", "schedule"),
    [
        (Model, 13, {"save_batch_step": 4}, None),
        (Model, 17, {"lr_on_resume": "config"}, paddle.optimizer.lr.OneCycleLR),
        (paddle.Model, 17, {}, None),
    ],
)
def test_twice_the_batch_goes_on_as_a_run_that_always_had_it(
    tmp_path, caplog, first, kill_at, options, schedule
):
    before, after = Rates(kill_at), Rates()
    with pytest.raises(Killed):
        fit(first, tmp_path, 4, before, schedule, **options)
    fit(Model, tmp_path, 8, after, schedule, auto_resume=True, **options)
    unbroken = Rates()
    fit(paddle.Model, tmp_path / "unbroken", 8, unbroken, schedule)
    assert after.seen == pytest.approx(unbroken.seen[kill_at // 2 :])
    assert caplog.text.count("schedule goes on from the same share") == 1
    assert "edited" not in caplog.text


def test_sigterm_during_the_last_evaluation_goes_to_the_earlier_handler(tmp_path):
    saved = []
    earlier = signal.signal(
        signal.SIGTERM, lambda *_: saved.extend(tmp_path.glob("final.pdparams"))
    )
    callback, evaluations = paddle.callbacks.Callback(), iter([False, False, True])
    callback.on_eval_begin = lambda _: next(evaluations) and signal.raise_signal(signal.SIGTERM)
    try:
        fit(Model, tmp_path, 16, callback, eval_data=DATA)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert len(saved) == 1
