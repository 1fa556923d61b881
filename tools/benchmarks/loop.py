"""What `Loop` adds to a step, and how well loading overlaps the step when there are no workers."""

import random
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

import ppckpt
from benchmarks.timing import Results, Setup, emptied

STEPS, BATCH = 1000, 8
SLOW_STEPS, SLOW_SECONDS = 40, 0.02


def measure(setup: Setup) -> Results:
    """A network with almost no work shows the Loop's own cost."""
    import paddle

    samples = np.random.rand(STEPS * BATCH, 4).astype("float32")
    data = paddle.io.TensorDataset([samples])
    loaders = {
        "a list": [[paddle.to_tensor(batch)] for batch in np.split(samples, STEPS)],
        "0 workers": paddle.io.DataLoader(data, batch_size=BATCH, shuffle=True),
        "1 worker": paddle.io.DataLoader(data, batch_size=BATCH, shuffle=True, num_workers=1),
    }
    results: Results = {}
    for _ in range(setup.rounds):
        for name, loader in loaders.items():
            plain, ours = (_mean_step(setup, loader, use_loop) for use_loop in (False, True))
            for label, step in {"plain": plain, "Loop": ours, "added": ours - plain}.items():
                results.setdefault(f"{STEPS} steps from {name}: {label}", []).append(STEPS * step)
    return results


def _mean_step(setup: Setup, loader: Any, use_loop: bool) -> float:
    import paddle

    model = paddle.nn.Linear(4, 10)
    optimizer = paddle.optimizer.Momentum(0.001, parameters=model.parameters())

    def train(batches: Iterable[Any]) -> float:
        ends = []
        for (batch,) in batches:
            model(batch).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            ends.append(time.perf_counter())
        return float(np.mean(np.diff(ends))) * 1000

    if not use_loop:
        return train(loader)
    config = {"save_model_dir": str(emptied(setup.folder / "run"))}
    with ppckpt.Loop(config, model, optimizer) as loop:
        return train(loop.batches(loader))


class _SlowData:
    """Loading a batch takes as long as a step, and frees the GIL as decoding an image does."""

    def __len__(self) -> int:
        return SLOW_STEPS

    def __getitem__(self, index: int) -> Any:
        time.sleep(SLOW_SECONDS)
        return np.array([np.random.rand(), random.random()], "float32"), np.ones(1, "float32")


def overlap(setup: Setup) -> Results:
    """`fit` has the same loop as the suites' trainers. Both the data and the step draw numbers."""
    import paddle

    from ppckpt.compat.hapi import Model

    results: Results = {}
    for _ in range(setup.rounds):
        plain, ours = (_slow_fit(kind, setup) for kind in (paddle.Model, Model))
        figures = {"Paddle": plain, "ppckpt": ours, "ppckpt, % of Paddle's": 100 * ours / plain}
        for label, figure in figures.items():
            results.setdefault(f"{SLOW_STEPS} steps, no workers: {label}", []).append(figure)
    return results


def _slow_fit(kind: Any, setup: Setup) -> float:
    """Return the ms from the epoch's start to its last step's end."""
    import paddle

    times = []

    def end_step(*_: object) -> None:
        time.sleep(SLOW_SECONDS * np.random.uniform(0.99, 1.01))
        times.append(time.perf_counter())

    clock = paddle.callbacks.Callback()
    clock.on_epoch_begin = lambda *_: times.append(time.perf_counter())
    clock.on_train_batch_end = end_step
    model = kind(paddle.nn.Sequential(paddle.nn.Linear(2, 1), paddle.nn.Dropout()))
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), paddle.nn.MSELoss())
    loader = paddle.io.DataLoader(_SlowData(), shuffle=True)
    model.fit(loader, save_dir=str(emptied(setup.folder / "run")), verbose=0, callbacks=[clock])
    return (times[-1] - times[0]) * 1000
