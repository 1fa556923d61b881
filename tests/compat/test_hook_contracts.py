"""Contracts, and the search for state that a hook does not know. tests/suites has the trainers."""

import errno
import functools
import logging
import threading

import numpy as np
import paddle
import pytest
from paddle.callbacks import Callback, EarlyStopping
from test_compat_hapi import eval_data, fit, steps_of

import ppckpt
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.loop import Loop
from ppckpt.projects import known

CONTRACT = Contract(arguments="count", variables="total", globals="double", loops={"number": range})
offset = 0


def double(number):
    return 2 * number


def add_up(count):
    total = sum(range(2))
    for number in range(count):
        total += double(number) + offset
    return total


def test_a_copy_has_its_own_globals_and_still_sees_the_modules_values(monkeypatch):
    def numbers(variables, count):
        variables.set_state_dict({"total": variables.get("total") + 1000})
        with pytest.raises(LookupError, match="does not declare"):
            variables.get("offset")
        monkeypatch.setitem(globals(), "offset", 100)
        return [count]

    assert CONTRACT.unmet(add_up) is None
    assert CONTRACT.copy(add_up, {"number": numbers}, double=abs)(3) == 1104
    assert add_up(1) == 101 and "range" not in globals()


def test_a_decorator_is_kept_or_the_hook_is_off():
    @functools.wraps(add_up)
    def negated(count, inner=add_up):
        return -inner(count)

    def negating(function):
        return functools.wraps(function)(lambda count: -function(count))

    assert "not a plain function" in CONTRACT.unmet(negated)
    assert CONTRACT.copy(negating(add_up), double=abs)(3) == -4


def test_a_function_that_assigns_a_global_is_not_copied():
    def count():
        global offset
        offset += 1

    assert "keeps state in the global offset" in Contract().unmet(count)


class Average:
    def __init__(self, model):
        self.decay, self.module = 0.5, paddle.nn.Linear(2, 1)
        self.sums = [paddle.zeros_like(each) for each in model.parameters()]


class Schedule:
    def __init__(self, total):
        self.total, self.count, self.noise = total, 0, np.random.RandomState()

    def step(self):
        self.count += 1


class TrainerLoop(Loop):
    def __init__(self, folder, total=9):
        keys, project = {"auto_resume": True}, known.PADDLE_OCR
        super().__init__("a test", keys, folder, project, all_ranks=True, is_tested=True)
        self.net, critic = paddle.nn.Linear(2, 1), paddle.nn.Linear(2, 1)
        rate = paddle.optimizer.lr.StepDecay(0.1, 1)
        self.objects = {
            "wrapper": paddle.nn.Sequential(self.net),
            "critics": [critic],
            "rate": rate,
            "second": paddle.optimizer.Adam(rate, parameters=critic.parameters()),
            "ema": Average(self.net),
            "schedule": Schedule(total),
            "config": {"epochs": 3},
        }
        self.start_trainer(self.net, None, {}, paddle.io.DataLoader(eval_data()))

    def other_objects(self):
        return self.objects

    def train_step(self):
        critic, optimizer, ema = (self.objects[name] for name in ("critics", "second", "ema"))
        critic[0](paddle.ones([1, 2])).sum().backward()
        for each in (optimizer, self.objects["rate"], self.objects["schedule"]):
            each.step()
        optimizer.clear_grad()
        ema.sums = [each + 1 for each in ema.sums]
        layers = [critic[0], ema.module]
        return [each.tolist() for layer in layers for each in (*layer.parameters(), *ema.sums)]


def test_state_that_the_hook_does_not_hold_is_saved_or_named(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "ppckpt"), TrainerLoop(tmp_path) as loop:
        loop.train_step()
        loop.objects["late"] = paddle.nn.Linear(1, 1)
        loop.ask("latest")
        loop.commit()
        unbroken = loop.train_step()
    assert "It also saves second, critics[0], ema.module, ema, schedule." in caplog.text
    assert "cannot save the trainer's schedule.noise" in caplog.text
    assert "made late after its loop had begun" in caplog.text
    assert "exact resume" not in caplog.text
    with TrainerLoop(tmp_path, total=20) as loop:
        assert loop.train_step() == unbroken
        assert (loop.objects["schedule"].count, loop.objects["schedule"].total) == (2, 20)


def test_a_disk_that_fills_in_a_copy_fails_as_a_save_does(tmp_path):
    class Full:
        def __reduce__(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ppckpt.SaveError, match="No space left"), TrainerLoop(tmp_path) as loop:
        loop.write_copy(tmp_path / "best_model/model.pdparams", loop.net.state_dict())
        loop.write_copy(tmp_path / "best_model/model.pdopt", {"state": Full()})
    assert not (tmp_path / ".copies").exists()


def test_two_fits_run_in_two_threads(tmp_path, caplog):
    both_train, steps = threading.Barrier(2, timeout=120), {}

    def run(name):
        meeting = Callback()
        meeting.on_epoch_begin = lambda *_: both_train.wait()
        steps[name] = len(steps_of(tmp_path / name, meeting, save_batch_step=5)[1])

    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert steps == {"a": 12, "b": 12}
    assert [ppckpt.open_checkpoint(tmp_path / name).step for name in "ab"] == [12, 12]
    assert "another trainer in this process" in caplog.text


@pytest.mark.parametrize("end", ["epochs", "num_iters", "early stop"])
def test_a_finished_fit_warns_that_nothing_will_be_trained(tmp_path, caplog, end):
    def fold():
        if end == "early stop":
            stopping = EarlyStopping("acc", patience=1, min_delta=1, verbose=0)
            return steps_of(tmp_path, stopping, eval_data=eval_data(), epochs=9, auto_resume=True)
        return steps_of(tmp_path, auto_resume=True, **{end: 2})

    weights, _ = fold()
    assert "already finished" not in caplog.text
    assert fold() == (weights, [])
    assert caplog.text.count("already finished, so nothing will be trained") == 1


def test_paddles_own_fit_is_left_as_it_is(tmp_path):
    during, watcher = [], Callback()
    watcher.on_epoch_begin = lambda *_: during.extend(vars(paddle.hapi.model))
    fit(tmp_path, watcher, epochs=1)
    assert "Model" in during and not {"range", "enumerate"} & set(during)
