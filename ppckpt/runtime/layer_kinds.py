"""What only a Layer's structure tells: which weights are tied, and how PyTorch has them."""

from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from ppckpt.runtime.model import unwrap

_INSTANCE_NORMS = (nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)
_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}


@dataclass
class LayerKinds:
    """By state-dict key. A static Program has no layers, so it has no entries."""

    first_key: dict[str, str] = field(default_factory=dict)  # Tied keys share theirs.
    torch_key: dict[str, str] = field(default_factory=dict)
    linear: set[str] = field(default_factory=set)


def layer_kinds(model: Any) -> LayerKinds:
    kinds = LayerKinds()
    if not isinstance(model, nn.Layer):
        return kinds
    model = unwrap(model)
    layers = model.sublayers(include_self=True)
    linear = _weights_of(layers, _linear_types(), "weight")
    called_weight = _weights_of(layers, _INSTANCE_NORMS, "scale")
    called_weight |= _weights_of(layers, (nn.PReLU,), "_weight")
    first_keys: dict[int, str] = {}
    state = model.state_dict()
    for key, tensor in state.items():
        kinds.first_key[key] = first_keys.setdefault(id(tensor), key)
        layer, dot, name = key.rpartition(".")
        torch_name = "weight" if id(tensor) in called_weight else _TORCH_NAMES.get(name, name)
        kinds.torch_key[key] = layer + dot + torch_name
        if id(tensor) in linear:
            kinds.linear.add(key)
    return kinds


def _linear_types() -> tuple[type, ...]:
    parallel = paddle.distributed.fleet.meta_parallel
    fused = paddle.incubate.nn.FusedLinear
    return (nn.Linear, fused, parallel.ColumnParallelLinear, parallel.RowParallelLinear)


def _weights_of(layers: list[Any], types: tuple[type, ...], attribute: str) -> set[int]:
    return {
        id(getattr(layer, attribute, None))
        for layer in layers
        # A FusedLinear can be told to keep PyTorch's layout.
        if isinstance(layer, types) and not getattr(layer, "transpose_weight", False)
    }
