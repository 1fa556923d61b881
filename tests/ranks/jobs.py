"""What the ranks of test_engines.py run. Each call has fresh processes."""

import contextlib
import copy
import logging
import os
import signal
import socket
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet import meta_parallel
from ranks import cpu_shims
from ranks.layouts import Job

import ppckpt
from ppckpt import Checkpointer, Shard

_COLLECTIVES = ("all_gather", "all_reduce", "barrier", "broadcast", "recv", "reduce", "send")


def without_collectives():
    refuse = mock.Mock(side_effect=AssertionError("a collective was called"))
    return mock.patch.multiple(cpu_shims.Gloo, **dict.fromkeys(_COLLECTIVES, refuse))


@contextlib.contextmanager
def warnings():
    """Yields a list that fills with them. Paddle 2.6 always warns of its generator."""
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    handler.addFilter(lambda record: "CPU generator" not in record.getMessage())
    logging.getLogger("ppckpt").addHandler(handler)
    yield found
    logging.getLogger("ppckpt").removeHandler(handler)


def saver(job, run, **options):
    return Checkpointer(run, job.model, job.optimizer, rank_timeout=120, **options)


def steps(job, first, count=2):
    return [job.step(number) for number in range(first, first + count)]


def train_and_save(layout, run, seed=1, background=False, first=2, **options):
    """The losses of the two steps after the save."""
    job = Job(layout, seed, **options)
    steps(job, 0, first)
    with saver(job, run, check_finite=True) as checkpointer:
        with without_collectives(), warnings() as said:
            (checkpointer.save_async if background else checkpointer.save)(step=first)
        assert not said
        return steps(job, first)


def resume(layout, runs, copy_to=None, train=True, **options):
    """Restore each run in turn, the first before any step. Returns the losses and the warnings."""
    job, results = Job(layout, 9, **options), []
    for run in runs:
        with saver(job, run) as checkpointer, without_collectives(), warnings() as said:
            step = checkpointer.restore().step
        if copy_to:
            with saver(job, copy_to / run.name) as checkpointer:
                checkpointer.save(step=step)
        results.append((steps(job, step) if train else None, said))
    return results


def plain_state(run, **options):
    """Every weight and slot that an unwrapped model has after a restore."""
    job = Job("plain", 9, **options)
    saver(job, run).restore()
    state, masters = {}, job.inner._master_weights
    for key, p in job.net.state_dict().items():
        state[key] = p.numpy()
        if p.name in masters:
            state[f"{key}'s master"] = masters[p.name].numpy()
        for slot, table in job.inner._accumulators.items():
            state[f"{key}'s {slot}"] = table[masters.get(p.name, p).name].numpy()
    return state


def refusal(layout, run, **options):
    """The message with which a restore is refused."""
    job = Job(layout, 9, **options)
    with pytest.raises(ppckpt.MismatchError) as caught:
        saver(job, run).restore()
    return str(caught.value)


def front_door(layout, folder, **options):
    """Fine-tunes, or resumes if it can. Returns the step it began at, and two losses."""
    job = Job(layout, 9, **options)
    config = {"save_model_dir": folder / "run", "auto_resume": True, "pretrained_strict": True}
    config["pretrained_model"] = folder / "whole"
    first = ppckpt.init_model(config, job.model, job.optimizer).get("global_step", 0)
    losses = steps(job, first)
    ppckpt.save_model(job.model, job.optimizer, folder / "run", global_step=first + 2)
    return first, losses


def save_plain_weights(path, **options):
    """As Paddle itself does. Returns the losses of training on from them."""
    job = Job("plain", 1, **options)
    paddle.save(job.net.state_dict(), f"{path}.pdparams")
    return steps(job, 0, 4)


def save_with_masters(run):
    """The CPU cannot step in bfloat16, so the slots are made, and filled with noise."""
    job = Job("plain", 1, masters=True)
    block = paddle.base.framework.default_main_program().global_block()
    job.inner.helper = paddle.base.layer_helper.LayerHelper("AdamW")
    job.inner._create_accumulators(block, job.net.parameters())
    for table in (job.inner._master_weights, *job.inner._accumulators.values()):
        for tensor in table.values():
            tensor.set_value(paddle.rand(tensor.shape))
    saver(job, run).save(step=2)


def load_weights_over_masters(layout, source, weights, run):
    job = Job(layout, 9, masters=True)
    saver(job, source).restore()
    if "os" in layout:  # The model's wrapper knows the optimizer.
        ppckpt.load_pretrained(job.model, weights)
    else:
        ppckpt.init_model({"pretrained_model": weights}, job.model, job.optimizer)
    saver(job, run).save(step=2)


def with_keys_of_its_own(layout, run, **options):
    """As PaddleNLP's pipelines do, the model gives its weights other names."""
    job = Job(layout, 1 + run.exists(), family="stages", **options)
    named = {f"model.{key}": value for key, value in job.net.state_dict().items()}
    job.net.state_dict = lambda *_, **__: dict(named)
    with saver(job, run) as checkpointer:
        try:
            checkpointer.restore() or (steps(job, 0), checkpointer.save(step=2))
        except ppckpt.MismatchError as error:
            return str(error)
    return steps(job, 2)


def after_gathering_all_weights(run):
    job = Job("p_g_os2", 1)
    steps(job, 0)
    job.model.get_all_parameters()
    saver(job, run).save(step=2)


def load_own_part(folder):
    """From the files that `paddle.save` writes on each rank."""
    job, path = Job("tensor2", 1), f"{folder}/rank-{dist.get_rank()}.pdparams"
    paddle.save(job.model.state_dict(), path)
    expected = job.net.up.weight.tolist()
    job.net.up.weight.set_value(job.net.up.weight * 0)
    ppckpt.load_pretrained(job.model, path, strict=True)
    return job.net.up.weight.tolist() == expected


def with_dropout(layout, run):
    job = Job(layout, 1)
    meta_parallel.model_parallel_random_seed(7)
    job.net.noisy = True
    with saver(job, run) as checkpointer, warnings() as said:
        if not checkpointer.restore():
            steps(job, 0)
            checkpointer.save(step=2)
    return steps(job, 2), said


def with_an_unplaced_weight(layout, run):
    """As in Paddle's fused attention, a weight is split, and nothing says along which axis."""
    job = Job(layout, 1 + run.exists())
    del job.net.up.weight.split_axis
    with saver(job, run) as checkpointer:
        if not checkpointer.restore():
            steps(job, 0)
            checkpointer.save(step=2)
    return steps(job, 2)


class Average:
    def __init__(self, net):
        self.values = {key: p.detach() * 2 for key, p in net.state_dict().items()}

    def state_dict(self):
        return self.values

    def set_state_dict(self, values):
        self.values = values


def with_averages(layout, run):
    """One is a copy of the split Layer, and one keeps this rank's tensors in its own way."""
    job = Job(layout, 1 + run.exists())
    twin = type(job.net)(split=True)
    twin.set_state_dict(job.net.state_dict())
    extras = {"twin": twin, "average": Average(job.net)}
    with saver(job, run, extras=extras) as checkpointer:
        try:
            checkpointer.restore() or checkpointer.save(step=2)
        except ppckpt.MismatchError as error:
            return str(error)
    return [extra.state_dict()["up.weight"].tolist() for extra in extras.values()]


def with_unmarked_parts(layout, run):
    """The user's own code gives each rank other values, and does not say so."""
    job = Job(layout, 1)
    own = job.net.up.weight.numpy()
    job.net.register_buffer("shadow", paddle.zeros(own.shape))
    with saver(job, run, extras={"arrays": {"up": own}}) as checkpointer, warnings() as said:
        checkpointer.save(step=1)
        quiet = list(said)
        job.net.shadow.set_value(own)
        checkpointer.save(step=2)
    return quiet, said


def save_on_one_rank_only(run):
    from ppckpt.runtime import ranks

    dist.init_parallel_env()
    with mock.patch.object(ranks, "_PATIENCE_SECONDS", 0.2), warnings() as said:
        if dist.get_rank() == 0:
            with pytest.raises(ppckpt.CheckpointError):
                Checkpointer(run, paddle.nn.Linear(1, 1), rank_timeout=0.6)
    return said


def by_hand(run, parts, differ=False):
    """A Linear layer in `parts` column shards. Further ranks are replicas."""
    rank, whole = dist.get_rank(), np.arange(96, dtype="float32").reshape(8, 12)
    width, part = 12 // parts, rank % parts
    own = whole[:, part * width : (part + 1) * width]
    model = paddle.nn.Linear(8, width, bias_attr=False)
    optimizer = paddle.optimizer.Adam(0.0, parameters=model.parameters())
    shards = {"weight": Shard(1, part * width, 12)}
    with Checkpointer(run, model, optimizer, shards=shards) as checkpointer:
        if checkpointer.restore():
            return np.array_equal(model.weight.numpy(), own)
        model.weight.set_value(own + differ * rank)
        model.weight.sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        try:
            checkpointer.save(step=1)
        except ppckpt.SaveError as error:
            return str(error)


def with_gathers_put_off(layout, run):
    """With overlap, a rank's copy of what other ranks update is stale between two steps."""
    job = Job(layout, 1)
    steps(job, 0, 1)
    sharded = job.optimizer._inner_opt
    sharded._sharding_sync_parameters = lambda: None
    steps(job, 1, 1)
    sharded._all_gather_overlap_forward = sharded._broadcast_overlap = True
    saver(job, run).save(step=2)


class UnknownOptimizer:
    def __init__(self, optimizer):
        self._inner_opt = optimizer

    def __getattr__(self, name):
        return getattr(self._inner_opt, name)


class UnknownParallel(meta_parallel.meta_parallel_base.MetaParallelBase):
    pass


class UnknownLayer(paddle.nn.Layer):
    def __init__(self, layers):
        super().__init__()
        self._layers = layers


def unsupported(run):
    """The errors for what would lose state."""
    job, messages = Job("v1_2", 1), []
    for model, optimizer, options in [
        (job.model, UnknownOptimizer(job.optimizer), {}),
        (UnknownParallel(job.net, None, None), job.optimizer, {}),
        (UnknownLayer(job.net), job.optimizer, {}),
        (job.model, job.inner, {}),
        (job.model, job.optimizer, {"all_ranks": False}),
    ]:
        with pytest.raises(ppckpt.CheckpointError) as caught:
            own = run / str(dist.get_rank()) if options else run
            Checkpointer(own, model, optimizer, **options).save(step=1)
        messages.append(str(caught.value))
    return messages


def resume_given_the_inner_optimizer(layout, run):
    job = Job(layout, 9)
    Checkpointer(run, job.model, job.inner).restore()
    return steps(job, 2)


def on_two_meshes(run, resumes):
    """As in an auto-parallel pipeline, each layer is on some ranks only."""
    dist.init_parallel_env()
    model = paddle.nn.Sequential(
        paddle.nn.Linear(4, 7, bias_attr=False), paddle.nn.Linear(7, 4, bias_attr=False)
    )
    whole = [np.arange(28, dtype="float32").reshape(layer.weight.shape) for layer in model]
    ends = dist.get_world_size() - 1
    meshes = [dist.ProcessMesh(list(range(ends)), ["x"]), dist.ProcessMesh([ends], ["x"])]
    uneven = dist.Shard(int(cpu_shims.PADDLE3))  # Paddle 2.6 splits only evenly.
    for layer, values, mesh, placement in zip(model, whole, meshes, [uneven, dist.Replicate()]):
        layer.weight.set_value(values * (not resumes))
        layer.weight = dist.shard_tensor(layer.weight, mesh, [placement])
    optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(parameters=model.parameters()))
    with Checkpointer(run, model, optimizer) as checkpointer:
        restored = checkpointer.restore()
        checkpointer.save(step=2 if restored else 1)


def die_in_a_save(layout, run, dying):
    job = Job(layout, 1)
    steps(job, 0)
    with saver(job, run) as checkpointer:
        checkpointer.save("latest", step=2)
        steps(job, 2)
        if dist.get_rank() == dying:
            ppckpt.tensors.ArrayTensor.chunks = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            os.fsync = os.fdatasync = ppckpt.tensors.ArrayTensor.chunks
        with pytest.raises(ppckpt.CheckpointError) as caught:
            checkpointer.save("latest", step=4)
    return str(caught.value)


def with_a_default_socket_timeout(run):
    job, (bystander, _) = Job("tensor2", 1), socket.socketpair()
    socket.setdefaulttimeout(30)
    with saver(job, run) as checkpointer:
        checkpointer.save(step=0)
        checkpointer.restore()
    assert os.get_blocking(bystander.fileno())
    return steps(job, 0)


def leave_between_saves(run):
    checkpointer = Checkpointer(run, paddle.nn.Linear(2, 2))
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ppckpt.CheckpointError) as caught:
        checkpointer.restore()
    return str(caught.value)


def save_with_paddle(layout, folder, **options):
    job = Job(layout, 1)
    steps(job, 0)
    weights = job.model.sharded_state_dict()
    state = weights | job.optimizer.sharded_state_dict(weights)
    dist.save_state_dict(copy.copy(state), str(folder), **options)
