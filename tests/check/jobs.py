"""Small training jobs: `jobs.py KIND TRAIT...`. Each trait plants a fault or adds a habit."""

import json
import os
import random
import sys
import time

import numpy as np
import paddle

import ppckpt

KIND, *TRAITS = sys.argv[1:]
CONFIG = {"save_model_dir": "run", "auto_resume": "no_auto_resume" not in TRAITS}
if "mirror" in TRAITS:
    CONFIG |= {"save_model_dir": "output/run", "mirror_dir": "mirror", "use_visualdl": True}
EPOCHS, BATCH = 3, 4
X = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
Y = X.sum(1, keepdims=True)


class Points(paddle.io.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = 0
        if "own_augmentation" in TRAITS:
            noise = self.generator.normal()
        elif "global_augmentation" in TRAITS:
            noise = np.random.normal() + random.random()
        elif "unseeded_augmentation" in TRAITS:
            noise = np.random.default_rng().normal()
        return X[index] + np.float32(noise), Y[index]


class Counter:
    """A Layer's attribute that a checkpoint cannot hold."""

    def __init__(self):
        self.calls = 0


class Gate(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.counter = Counter()
        self.generator = np.random.default_rng(None if "unseeded_generator" in TRAITS else 1)

    def forward(self, x):
        self.last_call = time.time()
        if "attribute" in TRAITS or "late_attribute" in TRAITS:
            self.counter.calls += 1
            if "attribute" in TRAITS or self.counter.calls >= 6:
                x = x * (1 + 0.1 * self.counter.calls)
        if "own_generator" in TRAITS or "unseeded_generator" in TRAITS:
            x = x * float(self.generator.uniform(0.1, 2))
        return x


class RandomWeights(paddle.nn.Layer):
    """Part of a loss. It is another at each start, by so little that it looks like rounding."""

    def __init__(self):
        super().__init__()
        start = paddle.nn.initializer.Assign(np.random.default_rng().normal(1, 1e-4, [BATCH, 1]))
        self.weight = self.create_parameter([BATCH, 1], default_initializer=start)

    def forward(self, y):
        return y * self.weight.detach()


def network():
    nn = paddle.nn
    dropout = 0.3 if "dropout" in TRAITS else 0.0
    layers = [nn.Linear(4, 8), nn.BatchNorm1D(8), Gate(), nn.Dropout(dropout), nn.Linear(8, 1)]
    return nn.Sequential(*layers)


def backward(model, x, y, scale=1.0):
    loss = paddle.nn.functional.mse_loss(model(x), y) * scale
    loss.backward()
    if "noisy_kernels" in TRAITS:
        for parameter in model.parameters():
            if parameter.grad is not None:
                noise = np.random.default_rng().normal(1, 1e-5, parameter.shape).astype("float32")
                parameter.grad.set_value(parameter.grad.numpy() * noise)


def momentum(model):
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.02, 0.9)
    rate = 0.02 if "loose_scheduler" in TRAITS else 0.0 if "rate_0" in TRAITS else scheduler
    if "own_adamw" in TRAITS:

        class OwnAdamW(paddle.optimizer.AdamW):
            def step(self):
                super().step()

        return OwnAdamW(rate, parameters=model.parameters()), scheduler
    return paddle.optimizer.Momentum(rate, parameters=model.parameters()), scheduler


def by_hand():
    """The manual's loop on a Checkpointer."""
    model, ema = network(), network()
    optimizer, scheduler = momentum(model)
    sampler = ppckpt.ResumableBatchSampler(Points(), BATCH, seed=1)
    loader = paddle.io.DataLoader(Points(), batch_sampler=sampler)
    extras = {"sampler": sampler, "ema": ema}
    extras = {name: extra for name, extra in extras.items() if f"no_{name}" not in TRAITS}
    given = None if "no_optimizer" in TRAITS else optimizer
    saver = ppckpt.Checkpointer.from_config(CONFIG, model, given, extras=extras)
    save = saver.save_async if "async" in TRAITS else saver.save
    loss_weights = RandomWeights() if "random_loss_weights" in TRAITS else None
    warmth = 0
    with ppckpt.SaveSchedule() as schedule, saver:
        resumed = saver.start()
        if resumed and "crash" in TRAITS:
            raise KeyError("best_accuracy")
        if "initialised_late" in TRAITS:
            model[4].weight.set_value(np.full([8, 1], 0.1, "float32"))
        step = resumed.get("global_step", 0)
        for epoch in range(resumed.get("start_epoch", 1), EPOCHS + 1):
            for x, y in sampler.track(loader, epoch):
                if "seeded_at_start" not in TRAITS:
                    ppckpt.seed_step(1, step)
                elif not warmth:
                    paddle.seed(2)
                warmth += 1
                if "teacher" in TRAITS:
                    y = ema(x).detach()
                if loss_weights is not None:
                    y = loss_weights(y)
                backward(model, x, y, min(warmth / 10, 1) if "variable" in TRAITS else 1)
                if "loose_scheduler" in TRAITS:
                    optimizer.set_lr(scheduler())
                optimizer.step()
                optimizer.clear_grad()
                scheduler.step()
                for mean, weight in zip(ema.parameters(), model.parameters()):
                    mean.set_value(0.9 * mean.numpy() + 0.1 * weight.numpy())
                step += 1
                if schedule.due_after_step(step):
                    finished = epoch if "epoch_off_by_one" in TRAITS else epoch - 1
                    save(step=step, states={"epoch": finished, "global_step": step})
            save("latest", step=step, states={"epoch": epoch, "global_step": step})
            if "after_the_save" in TRAITS:
                scheduler.step()
            if "evaluation" in TRAITS:  # With gradients enabled, and only in the unbroken run.
                model.eval()
                model(paddle.to_tensor(X))
                model.train()


def by_epoch():
    """init_model and save_model, in PaddleOCR's manner."""
    if "own_files" in TRAITS:
        os.makedirs("run", exist_ok=True)
        with open("run/train.log", "w") as log:
            log.write("started\n")
    model = network()
    optimizer, _ = momentum(model)
    resumed = {} if "never_resumes" in TRAITS else ppckpt.init_model(CONFIG, model, optimizer)
    scale = 1.0
    if "own_files" in TRAITS and resumed:
        with open("run/scale.json") as file:
            scale = json.load(file)
    first = 1 if "epochs_restart" in TRAITS else resumed.get("start_epoch", 1)
    for epoch in range(first, 2 if "one_epoch" in TRAITS else EPOCHS + 1):
        for start in range(0, len(X), BATCH):
            batch = [paddle.to_tensor(each[start : start + BATCH]) for each in (X, Y)]
            backward(model, *batch, scale)
            if "accumulation" not in TRAITS or (epoch * 6 + start // BATCH) % 4 == 2:
                optimizer.step()
                optimizer.clear_grad()
        if "without_ppckpt" in TRAITS:
            paddle.save(model.state_dict(), "plain/latest.pdparams")
        else:
            ppckpt.save_model(model, optimizer, "run", epoch=epoch)
        if "own_files" in TRAITS:
            scale *= 0.5
            with open("run/scale.json", "w") as file:
                json.dump(scale, file)


def gan():
    models = {"g": paddle.nn.Linear(2, 4), "d": paddle.nn.Linear(4, 1)}
    optimizers = {k: paddle.optimizer.AdamW(0.01, parameters=models[k].parameters()) for k in "gd"}
    given = optimizers["d"] if "no_optimizer" in TRAITS else optimizers
    with ppckpt.Checkpointer("run", models, given) as saver:
        for step in range(saver.start().get("global_step", 0) + 1, 13):
            ppckpt.seed_step(1, step)
            for name, sign in (("d", 1), ("g", -1)):
                optimizers[name].clear_grad()
                (sign * models["d"](models["g"](paddle.randn([4, 2]))).mean()).backward()
                optimizers[name].step()
            for optimizer in optimizers.values():
                optimizer.clear_grad()
            saver.save(step=step)


def static():
    paddle.enable_static()
    x, y = (paddle.static.data(name, [None, size]) for name, size in (("x", 4), ("y", 1)))
    loss = paddle.nn.functional.mse_loss(paddle.nn.Linear(4, 1)(x), y)
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.02, 0.9)
    paddle.optimizer.Adam(scheduler).minimize(loss)
    executor, program = paddle.static.Executor(), paddle.static.default_main_program()
    executor.run(paddle.static.default_startup_program())
    done = ppckpt.init_model(CONFIG, program).get("global_step", 0)
    for count, step in enumerate(range(done, 12)):
        start = (count if "data_restarts" in TRAITS else step) % 6 * BATCH
        executor.run(
            program, {"x": X[start : start + BATCH], "y": Y[start : start + BATCH]}, [loss]
        )
        scheduler.step()
        if step % 4 == 3:
            ppckpt.save_model(program, None, "run", global_step=step + 1)


def fit():
    from ppckpt.compat.hapi import Model

    model = Model(network())
    model.prepare(momentum(model.network)[0], paddle.nn.MSELoss())
    options = {"accumulate_grad_batches": 2} if "accumulation" in TRAITS else {}
    model.fit(Points(), Points(), BATCH, EPOCHS, save_dir="run", verbose=0, **options)


def loop():
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.init_parallel_env()
    model = network()
    optimizer, scheduler = momentum(model)
    sampler = paddle.io.DistributedBatchSampler(Points(), BATCH, shuffle=True)
    workers = 1 if "workers" in TRAITS else 0
    loader = paddle.io.DataLoader(Points(), batch_sampler=sampler, num_workers=workers)
    trained = paddle.DataParallel(model) if paddle.distributed.get_world_size() > 1 else model
    warmth = 0
    with ppckpt.Loop(CONFIG, model, optimizer) as loop:
        for _ in loop.epochs(EPOCHS):
            for x, y in loop.batches(loader):
                warmth += "rank_1_counts" in TRAITS and paddle.distributed.get_rank() == 1
                backward(trained, x + warmth, y)
                optimizer.step()
                optimizer.clear_grad()
                scheduler.step()
            loop.score({"acc": 0.5})


if __name__ == "__main__":
    paddle.seed(1)
    globals()[KIND]()
