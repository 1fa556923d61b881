"""Fleet's sharded optimizers. Weights are whole on every rank of the sharding group."""

import functools
from typing import Any

from paddle.distributed import fleet

from ppckpt.errors import ConfigError
from ppckpt.runtime.parallel.shares import (
    FusedBuffer,
    Trained,
    constant,
    flat_parameter,
    hybrid_groups,
    peers_across,
)
from ppckpt.runtime.ranks import current

FUSED_BUFFER = "fused buffer "  # Begins the key of a buffer's slots.


def by_parameter(wrapper: Any) -> list[Trained]:
    """V1 gives all of a parameter's slots to one rank."""
    groups = wrapper._hcg
    replicas = peers_across(groups.get_sharding_parallel_group().ranks)
    if wrapper.tensor_fusion and wrapper.fuse_optimizer:
        return _by_buffer(wrapper, replicas)
    owners = wrapper._param2rank
    return [
        Trained(p, replicas, constant(p) if owners[p.name] == wrapper._sharding_rank else None)
        for p in wrapper._origin_parameter_list
    ]


def _by_buffer(wrapper: Any, replicas: tuple[int, ...]) -> list[Trained]:
    """With `tensor_fusion`, slots belong to buffers, whose content follows from the degrees."""
    grid = wrapper._hcg.topology()
    axes = ("pipe", "model", "sharding")
    place = [getattr(grid.get_coord(current().rank), axis) for axis in axes]
    for axis, index in zip(axes, place):
        replicas = tuple(sorted(set(replicas) & set(grid.get_axis_list(axis, index))))
    stages, parts, shards = map(grid.get_dim, axes)
    layout = (
        f"in the fused buffers of sharding's tensor_fusion, with sharding_degree {shards}, "
        f"mp_degree {parts} and pp_degree {stages}"
    )
    found = []
    for index, values in enumerate(wrapper._rank2fused[wrapper._sharding_rank]):
        buffer = FusedBuffer(f"{FUSED_BUFFER}{[*place, index]}", layout)
        found.append(Trained(values, replicas, constant(values), buffer=buffer))
    return found


def by_range(wrapper: Any) -> list[Trained]:
    """V2 lays the padded parameters end to end in buffers, and cuts each into equal ranges."""
    parameters = wrapper._parameter_list
    # Where a pipeline makes the buffers, the optimizer collects them only at its first step.
    buffers = wrapper._comm_buffer_list or [
        p.comm_buffer_ref() for p in parameters if hasattr(p, "comm_buffer_ref")
    ]
    if not buffers:
        raise ConfigError(
            "The sharded optimizer has no buffers yet. Call fleet.distributed_model first."
        )
    views = {
        name: (view, peers_across(buffer._comm_group.ranks))
        for buffer in dict.fromkeys(buffers)
        for name, view in buffer._sharding_param_grad_view.items()
    }
    found = []
    for parameter in (p for p in parameters if p.name in views):
        view, replicas = views[parameter.name]
        start, stop = view._param_begin - view._index, view._param_end - view._index
        stepped = functools.partial(_slice_of, parameter.name, view) if start < stop else None
        found.append(Trained(parameter, replicas, stepped, (start, stop) if stepped else (0, 0)))
    return found


def _slice_of(name: str, view: Any) -> Any:
    """This rank's range as a parameter. The optimizer's own has no shape until its first step."""
    return flat_parameter(name, view._param_buffer._slice(view._param_begin, view._param_end))


def gathers_late(wrapper: Any) -> bool:
    """Whether a rank gets the others' updates only during the next forward pass."""
    own = vars(wrapper)
    return bool(own.get("_all_gather_overlap_forward") or own.get("_broadcast_overlap"))


def refuse_inner(optimizer: Any) -> None:
    """Raise for the optimizer inside Fleet's, since only the wrapper knows who has which slots."""
    given = getattr(fleet.fleet, "user_defined_optimizer", None)
    is_sharded = hybrid_groups() and hybrid_groups().get_sharding_parallel_world_size() > 1
    if is_sharded and optimizer in (given, getattr(given, "_inner_opt", None)):
        raise ConfigError(
            f"Fleet shards this {type(optimizer).__name__} across the ranks. Pass the optimizer "
            "that fleet.distributed_optimizer returned."
        )
