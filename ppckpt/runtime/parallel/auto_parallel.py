"""Auto-parallel: each tensor has the whole shape, and says how a mesh of ranks splits it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import ConfigError
from ppckpt.runtime.parallel.shares import RankSet, Share, is_a
from ppckpt.runtime.ranks import current
from ppckpt.tensors import Shape
from ppckpt.tensors.regions import Region

_REST_GOES_TO_THE_FIRST = int(paddle.__version__.partition(".")[0]) == 2


def members(tensor: Any) -> RankSet:
    return tuple(sorted(tensor.process_mesh.process_ids))


def off_this_rank(tensors: Mapping[str, Any]) -> set[str]:
    rank = current().rank
    return {name for name, t in tensors.items() if t.is_dist() and rank not in members(t)}


def local(tensor: Any) -> tuple[Any, Share]:
    """The dense tensor with this rank's values, which has none on a rank outside the mesh."""
    whole, mesh, placements = tuple(tensor.shape), tensor.process_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ConfigError(
            f"{tensor.name} is Partial: each rank holds a term of a sum. Reshard it first."
        )
    cuts = sorted(
        (getattr(placement, "get_co_shard_order", int)(), mesh_axis, placement.get_dim())
        for mesh_axis, placement in enumerate(placements)
        if placement.is_shard()
    )
    cutting_axes = tuple(mesh_axis for _, mesh_axis, _ in cuts)
    place, replicas = _place(
        tuple(mesh.process_ids), tuple(mesh.shape), cutting_axes, current().rank
    )
    offset, shape = [0] * len(whole), list(whole)
    if place is not None:
        for _, mesh_axis, axis in cuts:
            lengths = _lengths(shape[axis], mesh.shape[mesh_axis])
            offset[axis] += sum(lengths[: place[mesh_axis]])
            shape[axis] = lengths[place[mesh_axis]]
    if place is None or 0 in shape:
        return paddle.empty([0], tensor.dtype), Share.of_all(whole).flattened((0, 0))
    values = tensor._local_value() if tensor._is_initialized() else None
    if values is None or list(values.shape) != shape:
        raise ConfigError(
            f"{tensor.name} should have {shape} values on this rank, going by its placements, and "
            f"has {'none' if values is None else list(values.shape)}. Initialise it first, and "
            "split it with shard_tensor."
        )
    layout = None
    if any(getattr(each, "get_split_factor", int)() > 1 for each in placements):
        layout = f"interleaved by a split_factor, as {placements} on a mesh of {list(mesh.shape)}"
    return values, Share(whole, Region(tuple(offset), tuple(shape)), replicas, layout)


@functools.cache
def _place(
    members: RankSet, shape: Shape, cutting: tuple[int, ...], rank: int
) -> tuple[Shape | None, RankSet]:
    """This rank's coordinates, and the ranks that share them on the axes that cut."""
    if rank not in members:
        return None, ()
    place = tuple(map(int, np.unravel_index(members.index(rank), shape)))
    index = tuple(at if axis in cutting else slice(None) for axis, at in enumerate(place))
    return place, tuple(sorted(np.ravel(np.reshape(members, shape)[index]).tolist()))


def _lengths(length: int, count: int) -> list[int]:
    """The length of each of `count` slices of an axis, as this version of Paddle cuts them."""
    if _REST_GOES_TO_THE_FIRST:
        return [length // count + (index < length % count) for index in range(count)]
    most = -(-length // count)
    return [max(min(most, length - most * index), 0) for index in range(count)]


def splits_slots(wrapper: Any) -> bool:
    """Whether the wrapper of `shard_optimizer` may split slots further than their parameters."""
    if wrapper is None:
        return False
    if getattr(wrapper, "enable_tensor_fusion", False):
        raise ConfigError(
            "With enable_tensor_fusion, shard_optimizer's slots are ranges of buffers that exist "
            "only after a step, where ppckpt does not save or load them. Turn it off."
        )
    return wrapper._shard_fn is not None and not is_a(wrapper._shard_fn, "_ShardingStage0")


def as_placed(wrapper: Any, table: str, parameter: Any, slot: Any) -> Any:
    """A new slot as the first step would place it. Its table is "" for a master weight."""
    if not parameter.is_dist() or slot.shape != parameter.shape:
        return slot
    if table and (wrapper is None or slot.shape[:1] == [1]):
        return slot
    place = wrapper._shard_fn if splits_slots(wrapper) else None
    if table and place:
        return place(table, parameter, slot)
    slot = paddle.distributed.shard_tensor(slot, parameter.process_mesh, parameter.placements)
    if is_a(place, "ShardingStage1") or is_a(place, "ShardingStage2"):
        return place.shard_master_weight(parameter, slot)  # type: ignore[union-attr]
    return slot
