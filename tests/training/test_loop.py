"""`ppckpt.Loop`: a job that is stopped anywhere and resumed ends as an unbroken one does."""

import contextlib
import itertools
import logging
import random
import signal

import numpy as np
import paddle
import pytest
from paddle.io import DataLoader

import ppckpt
from ppckpt.cli import main


class Killed(Exception):
    pass


def sample(index):
    noise = np.random.normal(0, 0.1) + random.gauss(0, 0.1)
    return np.float32([index, noise, 1]) / np.float32([20, 1, 1])


class Points(paddle.io.Dataset):
    def __init__(self, size=20):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


class Stateless(paddle.io.IterableDataset):
    def __iter__(self):
        return map(sample, np.random.permutation(20))


class Stateful(paddle.io.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield sample(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def set_state_dict(self, state):
        self.position = state["position"]


class InBatches(Stateful):
    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield np.stack([sample(self.position)] * 4)
        self.position = 0


def sampled_by(kind, **options):
    return lambda: DataLoader(Points(), batch_sampler=kind(Points(), 4, **options))


LOADERS = {
    "shuffled": lambda: DataLoader(Points(), batch_size=4, shuffle=True),
    "workers": lambda: DataLoader(Points(), batch_size=4, shuffle=True, num_workers=2),
    "distributed": sampled_by(paddle.io.DistributedBatchSampler, shuffle=True),
    "resumable": sampled_by(ppckpt.ResumableBatchSampler),
    "stateless stream": lambda: DataLoader(Stateless(), batch_size=4),
    "stateful stream": lambda: DataLoader(Stateful(), batch_size=4),
    "stream in a worker": lambda: DataLoader(Stateful(), batch_size=4, num_workers=1),
    "bare stream": lambda: InBatches(),
    "list": lambda: [np.float32([[index, 1, 2]]) / 5 for index in range(5)],
}


class Job:
    """Epochs of 5 steps, with dropout, a schedule, and draws from every generator."""

    def __init__(self, directory, loader="shuffled", rate=None, extras=None, **keys):
        paddle.seed(1)
        np.random.seed(None)
        self.model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Dropout(0.3))
        self.rate = rate or paddle.optimizer.lr.ExponentialDecay(0.05, 0.9)
        self.optimizer = paddle.optimizer.Adam(self.rate, parameters=self.model.parameters())
        self.loader = LOADERS[loader]() if isinstance(loader, str) else loader
        config = {"Global": {"save_model_dir": str(directory), "save_batch_step": 2, **keys}}
        self.loop = ppckpt.Loop(config, self.model, self.optimizer, extras=extras)
        self.seen = {}

    def backward(self, batch):
        batch = paddle.to_tensor(np.array(batch))
        self.seen[self.loop.step] = batch.tolist()
        (self.model(batch) - np.random.rand() - random.random()).square().mean().backward()

    def step(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.rate.step()

    def train(self, kill_at=None, epochs=3, step=None, before_epoch=None, scores=(0.5, 0.7, 0.6)):
        try:
            with self.loop as loop:
                for epoch in loop.epochs(epochs):
                    if before_epoch:
                        before_epoch(self, epoch)
                    for batch in loop.batches(self.loader):
                        if loop.step == kill_at:
                            raise Killed
                        (step or Job.step)(self, batch)
                    loop.score({"acc": paddle.to_tensor(scores[epoch - 1], "float64")})
        except Killed:
            pass
        return self

    @property
    def result(self):
        return [each.tolist() for each in self.model.parameters()], self.rate(), self.loop.step


def names_in(directory):
    return {checkpoint.name: checkpoint.step for checkpoint in ppckpt.list_checkpoints(directory)}


@pytest.fixture
def warnings(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.parametrize("loader", LOADERS)
def test_kills_in_mid_epoch_and_at_its_ends_change_no_bit(tmp_path, loader, warnings):
    unbroken = Job(tmp_path / "unbroken", loader, save_batch_step=0).train()
    for kill_at in (4, 6, 9, 11, None):
        resumed = Job(tmp_path / "run", loader).train(kill_at)
        assert resumed.seen.items() <= unbroken.seen.items()
    assert resumed.result == unbroken.result and min(resumed.seen) == 11
    assert not warnings()


def test_a_stream_may_be_among_the_extras_too(tmp_path, warnings):
    def job(directory):
        stream = Stateful()
        return Job(tmp_path / directory, DataLoader(stream, batch_size=4), extras={"data": stream})

    job("run").train(kill_at=8)
    assert job("run").train().result == job("unbroken").train().result and not warnings()


def test_a_static_program_rolls_back_and_resumes(tmp_path):
    def train(directory, roll_back_at=None, last_step=9):
        paddle.enable_static()
        paddle.seed(1)
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            outputs = paddle.nn.Linear(3, 4)(paddle.static.data("x", [None, 3]))
            loss = paddle.nn.functional.dropout(outputs).square().mean()
            paddle.optimizer.Adam(0.1).minimize(loss)
        executor, loader = paddle.static.Executor(), LOADERS["shuffled"]()
        executor.run(startup)
        config = {"save_model_dir": str(tmp_path / directory), "save_batch_step": 2}
        with ppckpt.Loop(config, main) as loop:
            for batch in loop.batches(loader, steps=last_step):
                (value,) = executor.run(main, {"x": batch}, [loss])
                if loop.step == roll_back_at:
                    roll_back_at = None
                    loop.roll_back()
        return value.item()

    train("run", roll_back_at=6, last_step=7)
    assert train("run") == train("unbroken")


def test_it_writes_the_usual_names_and_states(tmp_path):
    job = Job(tmp_path, save_batch_step=4, save_epoch_step=2, async_save=True).train()
    steps = {f"step-{step}": step for step in (4, 8, 12)}
    assert names_in(tmp_path) == {"latest": 15, "best_accuracy": 10, "iter_epoch_2": 10, **steps}
    best = {"acc": 0.7, "best_epoch": 2}
    states = {"epoch": 2, "global_step": 12, "best_model_dict": best}
    assert ppckpt.open_checkpoint(tmp_path / "step-12").states() == states
    assert job.loop.best == best


def test_a_loss_is_best_when_low_and_nan_never_is(tmp_path):
    with Job(tmp_path).loop as loop:
        for epoch in loop.epochs(4):
            loop.score({"val_loss": [float("nan"), 0.9, 0.2, 0.5][epoch - 1]})
    assert ppckpt.open_checkpoint(tmp_path / "best_accuracy").metrics == {"val_loss": 0.2}


@pytest.mark.parametrize("frozen_at_first", [True, False])
@pytest.mark.parametrize("kill_at", [3, 6, 8, 11, 14])
@pytest.mark.parametrize(("accumulate", "keys"), [(1, {"save_frozen": "once"}), (3, {})])
def test_a_layer_that_training_freezes_or_unfreezes_stays_so(
    tmp_path, frozen_at_first, kill_at, accumulate, keys
):
    def switch(job, epoch):
        if epoch == 2:
            job.model[0].weight.stop_gradient = not frozen_at_first

    def step(job, batch):
        (job.backward if job.loop.step % accumulate else job.step)(batch)

    def train(run, kill_at=None):
        job = Job(tmp_path / run, **keys)
        job.model[0].weight.stop_gradient = frozen_at_first
        return job.train(kill_at, step=step, before_epoch=switch).result

    train("run", kill_at)
    assert train("run") == train("unbroken")


def test_a_layer_that_the_code_now_freezes_is_not_unfrozen_by_a_resume(tmp_path):
    before = Job(tmp_path).train(epochs=1).model[0].weight.tolist()
    job = Job(tmp_path)
    job.model[0].weight.stop_gradient = True
    assert job.train().model[0].weight.tolist() == before


def score_each_epoch(run, metric, scores, **keys):
    with Job(run, **keys).loop as loop:
        for epoch in loop.epochs(len(scores)):
            list(loop.batches([[0]]))
            loop.score({metric: scores[epoch - 1], "other": epoch})
    return ppckpt.open_checkpoint(run / "best").metrics[metric]


@pytest.mark.parametrize("in_background", [False, True])
def test_the_run_records_how_the_loop_ranks(tmp_path, warnings, in_background):
    keys = {"save_epoch_step": 1, "async_save": in_background}
    assert score_each_epoch(tmp_path, "gap", [0.9, 0.2], main_indicator_mode="min", **keys) == 0.2
    assert score_each_epoch(tmp_path, "gap", [0.9, 0.2, 0.5, 0.6], **keys) == 0.2
    assert not warnings()
    assert main(["prune", str(tmp_path), "--keep-last", "1", "--keep-best", "1"]) == 0
    assert ppckpt.open_checkpoint(tmp_path / "best").epoch == 2
    assert not {"iter_epoch_1", "iter_epoch_3"} & names_in(tmp_path).keys()


@pytest.mark.parametrize(
    ("metric", "keys", "best", "warning"),
    [
        ("损失", {}, 0.2, None),
        ("gap", {}, 0.9, "That is only a default"),
        ("gap", {"main_indicator": "gap"}, 0.9, "That is only a default"),
    ],
)
def test_a_ranking_in_doubt_draws_one_warning(tmp_path, warnings, metric, keys, best, warning):
    assert score_each_epoch(tmp_path, metric, [0.9, 0.2, 0.5], **keys) == best
    assert [warning in line for line in warnings()] == [True] * bool(warning)


def test_the_best_is_the_one_in_the_folder_that_is_saved_to(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    Job(run).train()
    Job(other, checkpoints=f"{run}/step-12").train()
    assert names_in(other)["best_accuracy"] == 15
    Job(run, checkpoints=f"{run}/step-2").train(scores=(0.6, 0.1, 0.1))
    assert ppckpt.open_checkpoint(run / "best_accuracy").metrics == {"acc": 0.7}


def test_a_finished_run_says_so_once(tmp_path, warnings):
    Job(tmp_path, epoch_num=1).train(epochs=None)
    assert not Job(tmp_path, epoch_num=1).train(epochs=None).seen
    assert ["nothing will be trained" in line for line in warnings()] == [True]


def test_nan_is_not_saved_unless_the_config_allows_it(tmp_path):
    def spoil(job, batch):
        job.step(np.array(batch) * (np.nan if job.loop.step == 3 else 1))

    with pytest.raises(ppckpt.SaveError):
        Job(tmp_path).train(step=spoil)
    assert names_in(tmp_path) == {"step-2": 2}
    assert Job(tmp_path, check_finite=False).train(step=spoil).loop.step == 15


def accumulate(job, batch):
    job.backward(batch)
    if job.loop.step % 3 == 0:
        job.optimizer.step()
        job.optimizer.clear_grad()


def clear_first(job, batch):
    job.optimizer.clear_grad()
    job.backward(batch)
    job.optimizer.step()


def without_the_bias(job, batch):
    """After the first steps, Adam's momentum alone moves it."""
    if job.loop.step <= 2:
        return job.step(batch)
    job.model[0].weight.square().mean().backward()
    job.optimizer.step()
    job.optimizer.clear_grad()


@pytest.mark.parametrize(
    ("step", "saved"),
    [(accumulate, "step-3"), (clear_first, "step-2"), (without_the_bias, "step-2")],
)
def test_gradients_are_waited_for_or_saved(tmp_path, step, saved, warnings):
    unbroken = Job(tmp_path / "unbroken", save_batch_step=0).train(step=step)
    Job(tmp_path / "run").train(4, step=step)
    assert list(names_in(tmp_path / "run")) == [saved]
    for kill_at in (6, 11, None):  # The epochs end between two of the optimizer's steps.
        resumed = Job(tmp_path / "run").train(kill_at, step=step)
    assert resumed.result == unbroken.result and not warnings()
    assert "step" not in vars(resumed.optimizer)


def decay_first(job, epoch):
    job.rate.step()


def set_epoch(job, epoch):
    job.loader.batch_sampler.set_epoch(10 * epoch)


def new_loader(job, epoch):
    job.loader = LOADERS["distributed"]()


@pytest.mark.parametrize("head", [decay_first, set_epoch, new_loader])
def test_the_code_at_the_head_of_an_epoch_counts_once(tmp_path, head):
    unbroken = Job(tmp_path / "unbroken", "distributed").train(before_epoch=head)
    for kill_at in (4, 9, 11, 14, None):
        resumed = Job(tmp_path / "run", "distributed").train(kill_at, before_epoch=head)
    assert resumed.result == unbroken.result


def test_a_sampler_with_an_unseeded_generator_draws_a_warning(tmp_path, warnings):
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(20).reshape(5, 4).tolist())

    for kill_at in (3, 4):
        Job(tmp_path, DataLoader(Points(), batch_sampler=Unseeded())).train(kill_at)
    assert "did not give this epoch the order" in warnings()[0]


def by_argument(job):
    return job.loop.batches(job.loader, steps=13)


def by_break(job):
    while job.loop.step < 13:
        for batch in job.loop.batches(job.loader):
            yield batch
            if job.loop.step == 13:
                break


def in_threes(job):
    while job.loop.step < 13:
        yield from itertools.islice(job.loop.batches(job.loader), min(3, 13 - job.loop.step))


@pytest.mark.parametrize("loader", ["shuffled", "stateful stream"])
def test_training_by_steps(tmp_path, loader):
    def train(directory, batches, kill_at=None):
        job = Job(tmp_path / directory, loader)
        with job.loop as loop:
            for batch in batches(job):
                if loop.step == kill_at:
                    raise Killed
                job.step(batch)
                if loop.step % 4 == 0:
                    loop.score({"acc": -abs(loop.step - 8)})
        return job

    unbroken = train("unbroken", by_argument)
    for batches in (by_argument, by_break, in_threes):
        with pytest.raises(Killed):
            train(batches.__name__, batches, kill_at=8)
        assert train(batches.__name__, batches).result == unbroken.result
        names = names_in(tmp_path / batches.__name__)
        assert (names["latest"], names["best_accuracy"]) == (13, 8)


def test_a_batch_that_was_never_trained_on_is_not_saved_as_done(tmp_path, warnings):
    job = Job(tmp_path)
    with job.loop as loop:
        for batch in loop.batches(job.loader):
            if loop.step > 3:
                break
            job.step(batch)
    assert names_in(tmp_path) == {"step-2": 2} and "Break after the step" in warnings()[0]


def test_leaving_the_epochs_early_saves_the_last_one(tmp_path):
    job = Job(tmp_path, save_batch_step=0)
    with job.loop as loop:
        for _ in loop.epochs(3):
            for batch in loop.batches(job.loader):
                job.step(batch)
            loop.score({"acc": 1})
            break
    assert names_in(tmp_path) == {"latest": 5, "best_accuracy": 5}
    assert ppckpt.open_checkpoint(tmp_path / "latest").epoch == 1


@pytest.mark.parametrize("during", ["step", "evaluation"])
def test_a_signal_saves_and_stops(tmp_path, during):
    job = Job(tmp_path, save_batch_step=0)
    with pytest.raises(SystemExit) as stop, job.loop as loop:
        for _ in loop.epochs(3):
            for batch in loop.batches(job.loader):
                job.step(batch)
                if during == "step" and loop.step == 3:
                    signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
    assert stop.value.code == 75
    assert names_in(tmp_path) == ({"step-3": 3} if during == "step" else {"latest": 5})


def test_a_signal_in_the_last_epochs_evaluation_also_gives_status_75(tmp_path):
    job = Job(tmp_path, save_batch_step=0)
    with pytest.raises(SystemExit) as stop, job.loop as loop:
        for _ in loop.epochs(1):
            for batch in loop.batches(job.loader):
                job.step(batch)
            signal.raise_signal(signal.SIGTERM)
    assert (stop.value.code, names_in(tmp_path)) == (75, {"latest": 5})


def test_an_error_after_a_resumed_epoch_with_no_batch_left_is_explained(tmp_path, caplog):
    def train(kill):
        job = Job(tmp_path, save_batch_step=5)
        with job.loop as loop:
            for _ in loop.epochs(1):
                steps = [job.step(batch) for batch in loop.batches(job.loader)]
                if kill:
                    raise Killed
                loop.score({"loss": 1 / len(steps)})

    with pytest.raises(Killed):
        train(kill=True)
    with pytest.raises(ZeroDivisionError):
        train(kill=False)
    assert "resumed after its epoch's last batch" in caplog.text


def rolling_back(at, **arguments):
    """A step that spoils the weights once, rolls back, and then runs on to its end."""
    left = [at]

    def step(job, batch):
        if job.loop.step in left:
            left.clear()
            job.step(np.array(batch) * np.nan)
            job.loop.roll_back(**arguments)
        job.step(batch)

    return step


@pytest.mark.parametrize("loader", ["distributed", "resumable", "stateful stream"])
@pytest.mark.parametrize(("at", "checkpoint"), [(8, None), (6, None), (13, "step-4")])
def test_a_rollback_without_a_skip_changes_no_bit(tmp_path, loader, at, checkpoint):
    unbroken = Job(tmp_path / "unbroken", loader, save_batch_step=0).train(before_epoch=decay_first)
    step = rolling_back(at, checkpoint=checkpoint)
    job = Job(tmp_path / "run", loader).train(step=step, before_epoch=decay_first)
    assert job.result == unbroken.result


def test_a_rollback_that_fails_and_is_caught_drops_no_batch_in_silence(tmp_path):
    def trying(name):
        def step(job, batch):
            job.step(batch)
            if job.loop.step == 3:
                with pytest.raises(ppckpt.CheckpointError):
                    job.loop.roll_back(name)

        return step

    unbroken = Job(tmp_path / "unbroken").train()
    assert Job(tmp_path / "run").train(step=trying("step-99")).result == unbroken.result
    unfit = ppckpt.save_model(paddle.nn.Linear(9, 9), None, tmp_path / "other").path
    with pytest.raises(ppckpt.ConfigError, match="roll_back failed"):
        Job(tmp_path / "second").train(step=trying(unfit))


def test_skipped_batches_stay_skipped_after_a_restart(tmp_path):
    plain = Job(tmp_path / "plain").train()
    skipping = Job(tmp_path / "skipping").train(step=rolling_back(4, skip=4))
    assert list(skipping.seen.values())[2:] == list(plain.seen.values())[6:]

    def roll_back_and_die(job, batch):
        job.step(batch)
        if job.loop.step == 4:
            job.loop.roll_back(skip=4)
            raise Killed

    Job(tmp_path / "run").train(step=roll_back_and_die)
    assert Job(tmp_path / "run").train().result == skipping.result


@pytest.mark.parametrize("loader", ["shuffled", "resumable"])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_another_batch_size_goes_on_from_the_same_share(tmp_path, loader, batch_size, warnings):
    def job(batch_size):
        data, steps = Points(32), 32 // batch_size
        options = {"batch_size": batch_size, "shuffle": True}
        if loader == "resumable":
            options = {"batch_sampler": ppckpt.ResumableBatchSampler(data, batch_size)}
        cosine = paddle.optimizer.lr.CosineAnnealingDecay(0.1, 2 * steps)
        rate = paddle.optimizer.lr.LinearWarmup(cosine, steps, 0, 0.1)
        return Job(tmp_path, DataLoader(data, **options), rate)

    def note_rate(job, batch):
        rates.append(job.rate())
        job.step(batch)

    first, rates = job(4).train(kill_at=13), []
    second = job(batch_size).train(step=note_rate)
    assert rates[0] == pytest.approx(first.rate()) and rates == sorted(rates, reverse=True)
    assert second.rate() == pytest.approx(0, abs=1e-9)
    second_epoch = [*list(first.seen.values())[8:], *list(second.seen.values())[: 16 // batch_size]]
    assert sorted(round(row[0] * 20) for rows in second_epoch for row in rows) == list(range(32))
    assert "schedule goes on from the same share" in warnings()[-1]
    assert not any("edited" in line for line in warnings())


def test_an_edit_that_no_new_length_explains_is_still_reported(tmp_path, warnings):
    Job(tmp_path).train(kill_at=3)
    job = Job(tmp_path, rate=paddle.optimizer.lr.ExponentialDecay(0.05, 0.5)).train()
    assert job.rate.gamma == 0.9 and ["edited" in line for line in warnings()] == [True]


def test_misuse_is_an_error_that_names_the_way_out(tmp_path):
    job = Job(tmp_path, save_batch_step=0)
    with pytest.raises(ppckpt.ConfigError, match="inside `with"):
        job.loop.epochs(1)
    with pytest.raises(ppckpt.ConfigError, match="save_model_dir"):
        ppckpt.Loop({}, job.model)
    with job.loop as loop:
        with pytest.raises(ppckpt.ConfigError, match="epoch_num"):
            loop.epochs()
        with pytest.raises(ppckpt.ConfigError, match="single numbers"):
            loop.score({"acc": [1, 2]})
        with pytest.raises(ppckpt.ConfigError, match="another iterable, not a int"):
            next(loop.batches(3))
        with pytest.raises(ppckpt.CheckpointNotFoundError, match="save_batch_step"):
            loop.roll_back()
        with pytest.raises(ppckpt.ConfigError, match="gives no batch"):
            next(loop.batches([], steps=1))
        for _ in loop.epochs(2):
            list(loop.batches(job.loader))
            with pytest.raises(ppckpt.ConfigError, match="training loader only"):
                next(loop.batches(job.loader))


def test_a_hand_written_loops_run_goes_on_bit_for_bit(tmp_path):
    def job_with_sampler(directory):
        data = np.float32(np.arange(60).reshape(20, 3) / 60)
        sampler = ppckpt.ResumableBatchSampler(data, 4)
        loader = DataLoader(data, batch_sampler=sampler)
        return Job(tmp_path / directory, loader, extras={"sampler": sampler}, seed=5), sampler

    job, sampler = job_with_sampler("run")
    steps = ((epoch, batch) for epoch in (1, 2) for batch in sampler.track(job.loader, epoch))
    extras = {"sampler": sampler}
    with ppckpt.Checkpointer(tmp_path / "run", job.model, job.optimizer, extras=extras) as saver:
        for step, (epoch, batch) in enumerate(steps):
            ppckpt.seed_step(5, step)
            job.step(batch)
            if step == 6:
                saver.save(step=7, states={"epoch": epoch - 1, "global_step": 7})
    resumed = job_with_sampler("run")[0].train()
    assert min(resumed.seen) == 8
    assert resumed.result == job_with_sampler("unbroken")[0].train().result


def test_a_program_that_counts_its_own_epochs_is_warned(tmp_path, warnings):
    job = Job(tmp_path)
    with job.loop as loop:
        for epoch in range(3):
            for batch in loop.batches(job.loader):
                job.step(batch)
            assert len(warnings()) == min(epoch, 1)
    assert "trains N epochs more" in warnings()[0]


def test_an_epoch_that_goes_round_the_loops_batches_is_warned(tmp_path, warnings):
    job = Job(tmp_path)
    with job.loop as loop:
        for _ in loop.epochs(2):
            for batch in job.loader:
                job.step(batch)
    assert len(warnings()) == 1 and "did not take its batches from the Loop" in warnings()[0]


def train_last_rows(directory, *, kill_at=None, sparse=False):
    """Accumulate in a large embedding, whose gradient is zero but for its last rows."""
    paddle.seed(1)
    model = paddle.nn.Embedding(2000, 4, sparse=sparse)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    config = {"save_model_dir": str(directory), "save_batch_step": 1}
    with contextlib.suppress(Killed), ppckpt.Loop(config, model, optimizer) as loop:
        for _ in loop.epochs(2):
            for row in loop.batches([1997, 1998, 1999]):
                if loop.step == kill_at:
                    raise Killed
                model(paddle.to_tensor([row])).square().sum().backward()
                if loop.step % 2 == 0:
                    optimizer.step()
                    optimizer.clear_grad()
    return model.weight.numpy()


@pytest.mark.parametrize("kill_at", [2, 4])
def test_pending_gradients_are_found_anywhere_in_a_large_weight(tmp_path, kill_at):
    whole = train_last_rows(tmp_path / "whole")
    train_last_rows(tmp_path / "run", kill_at=kill_at)
    assert np.array_equal(train_last_rows(tmp_path / "run"), whole)


def test_a_save_waits_for_sparse_gradients_or_says_that_it_lacks_them(tmp_path, caplog):
    train_last_rows(tmp_path, kill_at=3, sparse=True)
    assert (names_in(tmp_path), caplog.text.count("does not hold")) == ({"step-2": 2}, 0)
    train_last_rows(tmp_path, kill_at=4, sparse=True)
    assert "does not hold" in caplog.text
