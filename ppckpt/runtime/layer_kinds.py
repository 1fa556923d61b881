"""What only a Layer's structure tells: which weights are tied, and how PyTorch has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from ppckpt.runtime.live import LiveTensor, ScopeTensor

_INSTANCE_NORMS = (nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)
_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}


@dataclass
class LayerKinds:
    """By state-dict key. A static Program has no layers, so it has no entries."""

    first_key: dict[str, str] = field(default_factory=dict)  # Tied keys share theirs.
    torch_key: dict[str, str] = field(default_factory=dict)
    linear: set[str] = field(default_factory=set)


def layer_kinds(model: Any, weights: Mapping[str, LiveTensor]) -> LayerKinds:
    kinds = LayerKinds()
    if not isinstance(model, nn.Layer):
        return kinds
    layers = [model]
    seen = {id(model)}
    for parent in layers:  # Paddle 2.6's own `sublayers` takes quadratic time.
        children = [child for child in parent.children() if id(child) not in seen]
        seen.update(map(id, children))
        layers += children
    linear = _weights_of(layers, _linear_types(), "weight")
    called_weight = _weights_of(layers, _INSTANCE_NORMS, "scale")
    called_weight |= _weights_of(layers, (nn.PReLU,), "_weight")
    first_keys: dict[object, str] = {}
    for key, live in weights.items():
        identity = live.name if isinstance(live, ScopeTensor) else id(live.tensor)
        kinds.first_key[key] = first_keys.setdefault(identity, key)
        layer, dot, name = key.rpartition(".")
        torch_name = "weight" if identity in called_weight else _TORCH_NAMES.get(name, name)
        kinds.torch_key[key] = layer + dot + torch_name
        if identity in linear:
            kinds.linear.add(key)
    return kinds


def _linear_types() -> tuple[type, ...]:
    parallel = paddle.distributed.fleet.meta_parallel
    fused = paddle.incubate.nn.FusedLinear
    return (nn.Linear, fused, parallel.ColumnParallelLinear, parallel.RowParallelLinear)


def _weights_of(layers: list[Any], types: tuple[type, ...], attribute: str) -> set[object]:
    """A dygraph tensor is known by its identity, and a static variable by its name."""
    weights = [
        getattr(layer, attribute, None)
        for layer in layers
        # A FusedLinear can be told to keep PyTorch's layout.
        if isinstance(layer, types) and not getattr(layer, "transpose_weight", False)
    ]
    return {
        id(w) if isinstance(w, paddle.base.core.eager.Tensor) else w.name
        for w in weights
        if w is not None
    }
