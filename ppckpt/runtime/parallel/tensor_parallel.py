"""Fleet's tensor parallelism: a parameter is marked `is_distributed`, and has its local shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppckpt.runtime import generators
from ppckpt.runtime.parallel.fused import FusedWeights
from ppckpt.runtime.parallel.shares import (
    Share,
    everyone,
    hybrid_groups,
    is_a,
    peers_across,
)
from ppckpt.runtime.ranks import current


def split(share: Share, tensor: Any, layer: Any, fused: FusedWeights) -> Share:
    """Narrow the share of one of the layer's tensors to this rank's slice, if it is split."""
    if not (getattr(tensor, "is_distributed", False) and share.whole):
        return share
    axis = _axis(tensor, layer)
    if axis is None and getattr(tensor, "is_gate", False):
        return share  # DeepSeek marks its gate's bias so, and every rank has all of it.
    group = getattr(layer, "model_parallel_group", None)
    if group is None and hybrid_groups():
        group = hybrid_groups().get_model_parallel_group()
    if group is None or (group.nranks < 2 and axis is None):
        return of_this_rank_alone(share)
    share = _slice_among(share, axis, group.ranks).among(peers_across(group.ranks))
    if axis is None or group.nranks < 2:
        return share
    interleaving = fused.interleaving(tensor, share.whole, group.nranks)
    if interleaving is None or interleaving.axis != axis % len(share.whole):
        return share
    return replace(share, interleaving=interleaving)


def of_this_rank_alone(share: Share) -> Share:
    """The share of a tensor that nothing keeps equal on any two ranks."""
    if not share.whole:
        return share
    members = share.writers or everyone()
    return _slice_among(share, None, members).among((current().rank,))


def _slice_among(share: Share, axis: int | None, members: Sequence[int]) -> Share:
    """With no axis, the members' tensors are stored end to end, and fit only the same layout."""
    if axis is None and len(members) > 1:
        layout = (
            f"as a part on each of {len(members)} ranks, with no split_axis or Shard to say how "
            "the parts fit together"
        )
        share = replace(share, fixed_layout=layout)
    length = share.whole[axis or 0]
    return share.on_axis(axis or 0, length * members.index(current().rank), length * len(members))


def _axis(tensor: Any, layer: Any) -> int | None:
    if hasattr(tensor, "split_axis"):
        return tensor.split_axis
    if is_a(layer, "ColumnSequenceParallelLinear"):  # Paddle 2.6 does not mark these two.
        return -1
    return 0 if is_a(layer, "RowSequenceParallelLinear") else None


def capture_tracker() -> dict[str, Any]:
    """The generators that dropout uses between split layers. They differ by rank."""
    tracker = get_rng_state_tracker()
    states = tracker.get_states_tracker() if tracker.states_ else {}
    return {name: list(map(generators.packed, each)) for name, each in states.items()}


def prepare_tracker(
    saved: Mapping[str, Any], saved_device: int | None = None
) -> tuple[Callable[[], None], list[str]]:
    """The call that puts a captured state in force, and the generators that it cannot restore."""
    tracker = get_rng_state_tracker()
    now = tracker.get_states_tracker() if tracker.states_ else {}
    fields = len(generators.packed(paddle.get_rng_state()[0])) if now else None
    # Paddle does not tell this kind of generator's position, and `generators` warns of that.
    if fields == 0 or (fields == 3 and paddle.get_device() == "cpu"):
        return lambda: None, []
    fitting = {
        name: generators.restored_states(saved[name], states, saved_device)
        for name, states in now.items()
        if set(map(len, saved.get(name, ()))) == {fields}
    }

    def apply() -> None:
        if fitting:
            tracker.set_states_tracker(now | fitting)

    return apply, sorted({*saved, *now} - fitting.keys())
