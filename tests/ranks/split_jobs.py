"""What the ranks of test_split_models.py run."""

import contextlib
import socket
import sys
import time
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.incubate.distributed.models.moe import moe_layer
from ranks import cpu_shims, layouts
from ranks.jobs import saver, steps, warnings

import ppckpt
from ppckpt.formats import manifest
from ppckpt.runtime import rendezvous
from ppckpt.runtime.parallel import experts
from ppckpt.save import receipts

PARTS = (24, 6, 6)


class FusedNet(nn.Layer):
    """Three projections of unequal widths in one. Each rank has its slices side by side."""

    def __init__(self, degree):
        super().__init__()
        self.widths = [width // degree for width in PARTS]
        if degree > 1:
            self.fused = meta_parallel.ColumnParallelLinear(
                10, sum(PARTS), has_bias=True, gather_output=False
            )
            self.out = meta_parallel.RowParallelLinear(6, 10, has_bias=True, input_is_parallel=True)
        else:
            self.fused, self.out = nn.Linear(10, sum(PARTS)), nn.Linear(6, 10)

    def forward(self, x):
        queries, keys, values = paddle.split(self.fused(x), self.widths, -1)
        return self.out(queries.reshape([len(x), -1, 4]).mean(-1) * paddle.tanh(keys) + values)


class FusedJob:
    def __init__(self, layout, seed, declares=True):
        degrees = layouts.degrees(layout)
        if degrees:
            cpu_shims.groups()
            layouts.init_fleet(degrees)
            meta_parallel.model_parallel_random_seed(seed)
        paddle.seed(seed)
        self.net = self.model = FusedNet(degrees.get("tensor", 1))
        if declares:
            ppckpt.declare_fused(self.net.fused, PARTS)
        self.optimizer = paddle.optimizer.AdamW(0.05, parameters=self.net.parameters())
        if degrees:
            self.optimizer = fleet.distributed_optimizer(self.optimizer)
            self.model = fleet.distributed_model(self.net)

    def step(self, number):
        x = paddle.to_tensor(np.random.default_rng(number).normal(size=[8, 10]), "float32")
        loss = ((self.net(x) - x) ** 2).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()


def save_fused(layout, run, declares=True, packs=False):
    """Without `declares`, it writes what older releases wrote."""
    job, sys.argv = FusedJob(layout, 1, declares), ["train.py"]  # A save records the command.
    steps(job, 0)
    packing = mock.patch.object(manifest, "_MAX_LISTED_PIECES", 0)
    with packing if packs else contextlib.nullcontext():
        saver(job, run).save(step=2)
    return steps(job, 2)


def resume_fused(layout, runs, declares=True):
    """For each run: the losses after a resume, the loss with only its weights, and the warnings."""
    job, results = FusedJob(layout, 2, declares), []
    for run in runs:
        with saver(job, run) as checkpointer, warnings() as said:
            checkpointer.restore()
        losses = steps(job, 2)
        ppckpt.load_pretrained(job.model, run, strict=True)
        results.append((losses, job.step(2), said))
    return results


def with_experts(run, no_sync=False, as_older_release=False):
    """Saves or resumes four experts. Returns the value and the momentum of each of this rank's."""
    count, rank, group = 4 // dist.get_world_size(), dist.get_rank(), None
    if dist.get_world_size() > 1:
        cpu_shims.groups()
        group = dist.init_parallel_env()
    layers = nn.LayerList([nn.Linear(3, 2) for _ in range(count)])
    with mock.patch.object(moe_layer, "check_nccl_version_for_p2p", create=True):
        layer = moe_layer.MoELayer(3, layers, {"type": "naive", "top_k": 1}, moe_group=group)
    for parameter in layer.gate.parameters():
        parameter.set_value(paddle.ones(parameter.shape))
    for parameter in layers.parameters() if no_sync else ():
        parameter.no_sync = True
    optimizer = paddle.optimizer.Momentum(1.0, parameters=layers.parameters())
    unknown = mock.patch.object(experts, "_group_of", lambda layer: None)
    with (
        unknown if as_older_release else contextlib.nullcontext(),
        ppckpt.Checkpointer(run, layer, optimizer) as checkpointer,
    ):
        if not checkpointer.restore():  # The layer's own forward pass needs a GPU.
            for number, expert in enumerate(layers, rank * count + 1):
                expert.weight.set_value(paddle.zeros([3, 2]))
                (number * (expert.weight.sum() + expert.bias.sum())).backward()
            optimizer.step()
            optimizer.clear_grad()
            checkpointer.save(step=1)
    velocities = optimizer._accumulators["velocity"]
    return [(x.weight.mean().item(), velocities[x.weight.name].mean().item()) for x in layers]


def with_unlike_replicas(layout, run):
    """What a save says after each of three ways in which rank 1 comes to differ."""
    job, results = layouts.Job(layout, 1), []
    bias = job.net.down.bias

    def add_a_layer():
        job.net.extra = nn.Linear(1, 1)

    changes = [lambda: None, lambda: bias.set_value(bias * 1.001), lambda: bias.set_value(-bias)]
    with saver(job, run) as checkpointer:
        for step, change in enumerate([*changes, add_a_layer]):
            if dist.get_rank() == 1:
                change()
            with warnings() as said:
                try:
                    checkpointer.save(step=step)
                except ppckpt.SaveError as error:
                    said.append(f"refused: {error}")
            results.append(said)
    return results


def with_a_color_group_of_one(run):
    cpu_shims.groups()
    layouts.init_fleet({"v2": 2})
    job = layouts.Job("plain", 1)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for parameter in job.net.up.parameters():
        parameter.color = {"color": "own", "group": alone}
    job.optimizer, job.model = (
        fleet.distributed_optimizer(job.inner),
        fleet.distributed_model(job.net),
    )
    steps(job, 0)
    saver(job, run).save(step=2)


def count_reads_of_details(layout, run):
    job, counts = layouts.Job(layout, 1), []
    real = receipts.Reports.details
    with saver(job, run) as checkpointer:
        for step in range(3):
            job.step(step)
            with mock.patch.object(receipts.Reports, "details", autospec=True) as details:
                details.side_effect = real
                checkpointer.save(step=step)
            counts.append(details.call_count)
    return counts


def restore_on_one_rank_only(run):
    checkpointer = ppckpt.Checkpointer(run, nn.Linear(1, 1), rank_timeout=3)
    if dist.get_rank() == 0:
        with pytest.raises(ppckpt.CheckpointError) as caught:
            checkpointer.restore()
        return str(caught.value)


def before_any_store(run, absent=None):
    """Nobody has called `init_parallel_env`. Returns the error, or a sum over the ranks."""
    if dist.get_rank() == absent:
        return None
    try:
        ppckpt.Checkpointer(run, nn.Linear(1, 1), rank_timeout=60 if absent is None else 1)
    except ppckpt.CheckpointError as error:
        return str(error)
    dist.init_parallel_env()
    total = paddle.ones([1])
    dist.all_reduce(total)
    return total.item()


def with_the_port_taken(run):
    """A server that never answers has the store's port."""
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            stack.enter_context(socket.create_server(rendezvous.store_address()))
        else:
            time.sleep(0.2)
        with pytest.raises(ppckpt.CheckpointError) as caught:
            ppckpt.Checkpointer(run, nn.Linear(1, 1), rank_timeout=1)
    return str(caught.value)
