"""Asks each engine in turn, and so finds this rank's share of every weight and slot."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ppckpt.errors import ConfigError
from ppckpt.runtime.live import LiveTensor, PaddleTensor
from ppckpt.runtime.model import Model
from ppckpt.runtime.parallel import (
    auto_parallel,
    experts,
    group_sharded,
    pipeline,
    sharding,
    tensor_parallel,
)
from ppckpt.runtime.parallel.shares import RankSet, Share, Trained, everyone, is_a
from ppckpt.runtime.wrappers import Wrapped, flatten, in_groups, shards_slots
from ppckpt.tensors import Shape
from ppckpt.tensors.pieces import Shard
from ppckpt.tensors.regions import Region


class Placing:
    """Sets the `share` of the models' tensors. It asks nothing of any other rank."""

    def __init__(
        self,
        models: list[Model],
        optimizers: list[Wrapped],
        declared: Mapping[LiveTensor, tuple[Shard, RankSet]],
    ) -> None:
        self._wrappers = [wrapper for model in models for wrapper in model.wrappers]
        self._stage3 = [
            wrapper for wrapper in self._wrappers if is_a(wrapper, "GroupShardedStage3")
        ]
        self._stage3 += filter(None, (_stage3_of(each.optimizer) for each in optimizers))
        # Each tensor's share before any sharded optimizer flattens it, by the id of the tensor.
        self._local: dict[int, Share] = {}
        self._lives = {
            id(live.outer): live
            for model in models
            for live in (*model.weights.values(), *model.unlisted.values())
        }
        # A later stage's own values of a tied layer, with the index of the layer that uses them.
        self.copies: dict[LiveTensor, tuple[int, Share]] = {}
        for live, (shard, replicas) in declared.items():
            share = Share.of_all(live.shape).on_axis(shard.axis, shard.offset, shard.global_size)
            live.share = replace(share, writers=replicas, is_declared=True)
        for model in models if len(everyone()) > 1 else ():
            self._place(model)
        for key, live in self._lives.items():
            if live.share:
                self._local.setdefault(key, live.share)
        # Level p_g_os moves a weight's values at each forward pass.
        self.moves_weights = bool(self._stage3)
        self.splits_weights = any(model.is_partial for model in models) or any(
            live.share and not live.share.is_declared for live in self._lives.values()
        )

    def _place(self, model: Model) -> None:
        model.stages = [
            pipeline.Stage(prefix, layer)
            for prefix, layer in model.layers
            if is_a(layer, "PipelineLayer") and layer._num_stages > 1
        ]
        model.experts = experts.find(model.layers)
        for prefix, layer in model.layers:
            stage = next((each for each in model.stages if prefix.startswith(each.prefix)), None)
            own_experts = next((x for x in model.experts if prefix.startswith(x.prefix)), None)
            for tensor in (*layer._parameters.values(), *layer._buffers.values()):
                live = self._lives.get(id(tensor))
                if live and id(tensor) not in self._local and live.outer is live.tensor:
                    share = _local_share(model, live, layer, stage, own_experts)
                    self._place_tensor(live, share, stage)

    def _place_tensor(self, live: LiveTensor, share: Share, stage: pipeline.Stage | None) -> None:
        tensor = live.outer
        self._local[id(tensor)] = share
        if (values := group_sharded.slice_of(tensor)) is not None:
            trained = self._sliced(tensor)
            assert trained.flat
            share = share.flattened(trained.flat).among(trained.replicas)
            live.tensor, live.shape = values, tuple(values.shape)
        if stage and id(tensor) in stage.copies:
            self.copies[live] = stage.copies[id(tensor)], share
            share = share.among(())
        live.share = None if share.is_everywhere else share

    def _sliced(self, parameter: Any) -> Trained:
        for model in self._stage3:
            if group_sharded.range_of(model, parameter):
                return group_sharded.by_range(model, [parameter])[0]
        raise ConfigError(
            f"{parameter.name} is sliced across the ranks. Pass the model that "
            "group_sharded_parallel returned, not the Layer inside it."
        )

    def attached_optimizers(self) -> Iterator[Wrapped]:
        """Those that the model's wrappers hold, whether the user passed them or not."""
        for wrapper in self._wrappers:
            if is_a(wrapper, "GroupShardedStage2"):
                yield from flatten(wrapper._sharding_optimizers)
            elif is_a(wrapper, "GroupShardedStage3"):
                yield from flatten(wrapper._optim)

    def outermost(self, given: Wrapped) -> Wrapped:
        """The optimizer with the wrapper that shards it, even if the user passed the inner one."""
        if len(everyone()) == 1 or any(map(shards_slots, given.wrappers)):
            return given
        sharding.refuse_inner(given.optimizer)
        known = self.attached_optimizers()
        return next((each for each in known if each.optimizer is given.optimizer), given)

    def trained(self, wrapped: Wrapped) -> dict[str, Trained] | None:
        """By each parameter's name, or None if no engine shards this optimizer."""
        found = None
        for wrapper in wrapped.wrappers:
            if is_a(wrapper, "DygraphShardingOptimizer"):
                found = sharding.by_parameter(wrapper)
            elif is_a(wrapper, "DygraphShardingOptimizerV2"):
                found = sharding.by_range(wrapper)
            elif is_a(wrapper, "GroupShardedOptimizerStage2"):
                found = group_sharded.by_parameter(wrapper)
            if found and sharding.gathers_late(wrapper):
                self._write_only_own_updates(found)
        for layer in (wrapped.optimizer, *wrapped.wrappers):
            if model := _stage3_of(layer):
                found = group_sharded.by_range(model, in_groups(model._ori_parameter_list))
        return None if found is None else {each.parameter.name: each for each in found}

    def _write_only_own_updates(self, found: list[Trained]) -> None:
        """Between two steps, a weight is then up to date only on the ranks that step it."""
        for each in found:
            if (live := self._lives.get(id(each.parameter))) and not each.parameter.stop_gradient:
                share = self._unflattened_share(each.parameter).among(
                    each.replicas if each.stepped else ()
                )
                live.share = replace(share, current=each.flat)

    def _unflattened_share(self, parameter: Any) -> Share:
        return self._local.get(id(parameter)) or Share.of_all(tuple(parameter.shape))

    def slot_share(
        self, parameter: Any, trained: Trained | None, slot: str, live: LiveTensor
    ) -> Share | None:
        """A slot is split like its parameter, unless it is one number for the whole of it."""
        if live.outer is not live.tensor:  # It has placements of its own.
            return live.share
        if trained and trained.buffer:
            return replace(
                Share.of_all(live.shape),
                writers=trained.replicas,
                fixed_layout=trained.buffer.layout,
            )
        if trained is None and id(parameter) not in self._local:
            return None
        share = self._unflattened_share(parameter)
        held = share.region.shape
        if isinstance(parameter, PaddleTensor) and parameter.is_dist():
            # Until a step places it, the slot is whole.
            share = Share.of_all(live.shape).among(auto_parallel.members(parameter))
            return None if share.is_everywhere else share
        if trained:
            share = share.among(trained.replicas if trained.stepped else ())
            if trained.flat:
                share, held = share.flattened(trained.flat), (trained.flat[1] - trained.flat[0],)
        share = _of_slot(share, held, slot, live.shape, live.name)
        return None if share.is_everywhere else share


def _local_share(
    model: Model,
    live: LiveTensor,
    layer: Any,
    stage: pipeline.Stage | None,
    own_experts: experts.Experts | None,
) -> Share:
    """This rank's share of one of a layer's tensors, before any sharded optimizer flattens it."""
    tensor, share = live.outer, live.share or Share.of_all(live.shape)
    if stage:
        share = share.among(stage.ranks)
    if not share.is_declared:
        # A `state_dict()` of the user's own has the experts of Paddle's layer under local numbers.
        if own_experts and (model.is_plain or not own_experts.is_renumbered):
            share = share.among(own_experts.replicas)
            if hasattr(tensor, "split_axis"):
                share = tensor_parallel.split(share, tensor, layer, model.fused)
        elif own_experts or getattr(tensor, "no_sync", False):
            share = tensor_parallel.of_this_rank_alone(share)
        elif getattr(tensor, "is_distributed", False):
            share = tensor_parallel.split(share, tensor, layer, model.fused)
    if stage and id(tensor) in stage.tied:
        share = share.among(())
    return share


def _of_slot(share: Share, held: Shape, slot: str, shape: Shape, name: str) -> Share:
    """The share of a slot of `shape`, whose parameter has `share` and holds an array of `held`."""
    more = len(shape) - len(held)  # ASGD stacks several arrays of the parameter's shape.
    is_counter = slot.endswith("_pow_acc") or slot == "m"
    if shape[max(more, 0) :] == held and not is_counter and not (more and share.region.flat):
        offset, own, flat = share.region
        order = share.interleaving
        return replace(
            share,
            whole=shape[:more] + share.whole,
            region=Region((0,) * more + offset, shape[:more] + own, flat),
            is_declared=False,
            interleaving=order and order._replace(axis=order.axis + more),
        )
    if math.prod(shape) > 1 and share.region.size < math.prod(share.whole):
        raise ConfigError(
            f"{name}, of shape {list(shape)}, is a slot of a parameter that is split across the "
            "ranks, and has neither its shape nor one value, so nothing says how it is split. Use "
            "another optimizer for that parameter."
        )
    # It comes from the ranks that hold the parameter's first value.
    offset, _, flat = share.region
    is_first = share.region.size and not any(offset) and not (flat and flat[0])
    writers = share.writers if is_first else ()
    return Share.of_all(shape) if 0 in writers else replace(Share.of_all(shape), writers=writers)


def _stage3_of(optimizer: Any) -> Any:
    """Level p_g_os patches the user's optimizer with methods of the model's wrapper."""
    return getattr(vars(optimizer).get("update_slice"), "__self__", None)
