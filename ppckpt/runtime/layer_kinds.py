"""Tells each weight's kind from the layer that holds it."""

import functools
from typing import Any

from ppckpt.runtime.live import LiveTensor, PaddleTensor
from ppckpt.runtime.model import Model
from ppckpt.weights import kinds

_RECURRENT = "recurrent"
# By the names of Paddle's classes, since not every version of Paddle has them all.
_LAYERS = {
    **dict.fromkeys(["Linear", "FusedLinear", "_Linear"], kinds.LINEAR),
    **dict.fromkeys(["ColumnParallelLinear", "RowParallelLinear"], kinds.LINEAR),
    **dict.fromkeys(["ColumnSequenceParallelLinear", "RowSequenceParallelLinear"], kinds.LINEAR),
    **dict.fromkeys(["QuantedLinear", "QuantizedLinear"], kinds.LINEAR),
    **dict.fromkeys(["QuantizedColumnParallelLinear", "QuantizedRowParallelLinear"], kinds.LINEAR),
    **dict.fromkeys(["Embedding", "VocabParallelEmbedding"], kinds.EMBEDDING),
    **dict.fromkeys(["SimpleRNNCell", "LSTMCell", "GRUCell", "LayerNorm"], kinds.PLAIN),
    **dict.fromkeys(["InstanceNorm1D", "InstanceNorm2D", "InstanceNorm3D", "PReLU"], kinds.SCALE),
    "Bilinear": kinds.PLAIN,
    "RNNBase": _RECURRENT,
}
# Modules whose layers imitate PyTorch's.
_IN_TORCH_LAYOUT = ("paddle.compat.", "paddleformers.nn.lm_head")
_MATRICES = ("weight", "weight_orig", "weight_v")
_SCALES = ("scale", "_weight")


def kinds_of(model: Model) -> dict[str, str]:
    """Return the kinds by the model's keys. A static Program has no layers, and so no kinds."""
    if model.by_variable:
        return {}
    by_tensor: dict[object, str] = {}
    cell_prefixes = []
    for prefix, layer in model.layers:
        own = vars(layer)
        parameters = own["_parameters"]
        if "weight" in own["_buffers"]:  # A frozen layer may keep it so.
            parameters = parameters | {"weight": own["_buffers"]["weight"]}
        if not parameters:
            continue
        layer_kind = _kind_of_class(type(layer))  # type: ignore[arg-type]
        if layer_kind == _RECURRENT:
            cell_prefixes += [f"{prefix}{name}." for name in layer._sub_layers]
        for name, tensor in parameters.items():
            # Most weights are biases and the like, and a first save must not dwell on them.
            if name == "bias" or tensor is None:
                continue
            kind = _kind_of_weight(layer, layer_kind, name)
            identity = id(tensor) if isinstance(tensor, PaddleTensor) else tensor.name
            # Of the layers that share a weight, one of a known kind decides, and Linear first.
            if kind == kinds.LINEAR or not kinds.is_known(by_tensor.get(identity)):
                by_tensor[identity] = kind
    found = _by_key(model, by_tensor)
    if cell_prefixes and model.is_plain:
        in_cells = tuple(cell_prefixes)
        found.update((key, kinds.CELL) for key in model.weights if key.startswith(in_cells))
    return found


def _by_key(model: Model, by_tensor: dict[object, str]) -> dict[str, str]:
    found = {}
    for key, live in model.weights.items():
        kind = by_tensor.get(id(live.outer) if type(live) is LiveTensor else live.name)
        if len(live.share.whole if live.share else live.shape) == 2:
            # A buffer is a table or a mask. Nothing is known of what a `state_dict()` computes.
            found[key] = kind or (kinds.UNKNOWN if live.is_computed else kinds.PLAIN)
        elif kind and kind.startswith((kinds.SCALE, kinds.GAIN)):
            found[key] = kind
    return found


@functools.lru_cache(maxsize=1024)
def _kind_of_class(layer_class: type) -> str | None:
    for base in layer_class.__mro__:
        if base.__module__.startswith(_IN_TORCH_LAYOUT):
            return kinds.PLAIN
        if base.__module__.startswith("paddle.") and base.__name__ in _LAYERS:
            return _LAYERS[base.__name__]
    return None


def _kind_of_weight(layer: Any, layer_kind: str | None, name: str) -> str:
    own = vars(layer)
    if layer_kind is None and "transpose_y" in own:  # As the heads of language models have it.
        layer_kind = kinds.PLAIN if own["transpose_y"] else kinds.LINEAR
    elif own.get("transpose_weight"):  # A FusedLinear can be told to keep PyTorch's layout.
        layer_kind = kinds.PLAIN
    if own["_forward_pre_hooks"] and (axis := _weight_norm_axis(layer, name)) is not None:
        is_turned = layer_kind == kinds.LINEAR and axis >= 0
        return f"{kinds.GAIN}{1 - axis if is_turned else axis}"
    if layer_kind in (kinds.LINEAR, kinds.EMBEDDING) and name in _MATRICES:
        return layer_kind
    if layer_kind == kinds.SCALE and name in _SCALES:
        return kinds.SCALE
    if layer_kind in (kinds.PLAIN, _RECURRENT):
        return kinds.PLAIN
    return kinds.UNKNOWN + type(layer).__name__


def _weight_norm_axis(layer: Any, name: str) -> int | None:
    for hook in layer._forward_pre_hooks.values():
        if type(hook).__name__ == "WeightNorm" and name == f"{hook.name}_g":
            return hook.dim
    return None
