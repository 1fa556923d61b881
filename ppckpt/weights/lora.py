"""Adds LoRA's low-rank updates to the weights that they adapt."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppckpt.errors import ConfigError, MismatchError, some_of
from ppckpt.formats.errors import parsing
from ppckpt.storage import Location
from ppckpt.tensors import Array, ArrayTensor, ComputedTensor, Tensor
from ppckpt.tensors.casts import as_numbers, cast, is_float
from ppckpt.weights.keys import expected_keys, find_prefix
from ppckpt.weights.origins import transposed
from ppckpt.weights.record import Described
from ppckpt.weights.torch_layout import TorchLayout

# A parameter, as in PaddleNLP, or a Linear, which PEFT may keep under an adapter's name.
_FIRST_FACTOR = re.compile(r"(?P<layer>(.*\.)?)lora_A(?P<rest>(\.\w+)?\.weight|)")
_CONFIGS = ("lora_config.json", "adapter_config.json")  # PaddleNLP's and PEFT's.
# With these, the update is more than one scale times A times B, or is for a changed base.
_VARIANTS = ("pissa", "loraga", "use_mora", "lora_use_mixer", "use_dora", "alpha_pattern")


class _Update(NamedTuple):
    layer: str  # With its final dot.
    first: str  # The keys of A and B.
    second: str


def has_lora(keys: Mapping[str, Any]) -> bool:
    return any(map(_FIRST_FACTOR.fullmatch, keys))


def merge_lora(
    adapter: Described,
    base: Described | None,
    folder: Location,
    scale: float | None,
    dtype: str | None,
) -> Described:
    """Return the base model with the adapter's updates added, and without LoRA's tensors.

    Args:
        base: None if the adapter's file has the base weights too.
        folder: Where the adapter's config may be.
        scale: Overrides what the record or the config says.
        dtype: The type of the merged weights. By default, each keeps its own.
    """
    updates = _find_updates(adapter)
    factors = {key for update in updates for key in (update.first, update.second)}
    own = {key: t for key, t in adapter.weights.tensors.items() if key not in factors}
    if strange := [key for key in own if "lora_" in key]:
        raise MismatchError(
            f"{adapter.path} has more than plain LoRA: {some_of(strange, 3)}. Merge it with the "
            "library that trained it."
        )
    if base is None:
        merged = _unwrap_layers(adapter, own, updates)
        targets = {update: update.layer + "weight" for update in updates}
    else:
        merged, targets = _put_on_base(adapter, own, updates, base)
    tensors = merged.weights.tensors
    layout = TorchLayout(dict(tensors))
    for update, key in targets.items():
        if key not in tensors:
            advice = "Check --base." if base else "Name the base model with --base."
            raise MismatchError(f"{merged.path} has no {key} to add {update.first} to. {advice}")
        recorded = adapter.record.lora.get(update.first)
        if base is None and recorded and recorded.is_merged:
            continue
        first, second = _factors_for(key, merged, layout, update, adapter)
        chosen = recorded.scale if scale is None and recorded else scale
        if chosen is None:
            chosen = _configured_scale(folder, first.shape[1], adapter.path)
        tensors[key] = _add(tensors[key], first, second, chosen, dtype, key)
    return merged


def _find_updates(adapter: Described) -> list[_Update]:
    tensors = adapter.weights.tensors
    updates: dict[str, _Update] = {}
    for parts in filter(None, map(_FIRST_FACTOR.fullmatch, tensors)):
        update = _Update(parts["layer"], parts[0], f"{parts['layer']}lora_B{parts['rest']}")
        if update.second not in tensors:
            raise MismatchError(f"{adapter.path} has {update.first}, but no {update.second}.")
        if updates.setdefault(update.layer, update) != update:
            raise MismatchError(
                f"{adapter.path} has several adapters for {update.layer[:-1]}. Convert it with "
                "--exclude first, so that one is left."
            )
    if not updates:
        raise ConfigError(
            f"{adapter.path} has no lora_A and lora_B, so there is nothing to merge. Its keys "
            f"are: {some_of(tensors)}."
        )
    return list(updates.values())


def _unwrap_layers(
    adapter: Described, tensors: dict[str, Tensor], updates: list[_Update]
) -> Described:
    """Where LoRA wraps a Linear, as in `q.base.weight`, give that the wrapper's keys."""
    inner_layers: dict[str, list[str]] = {}  # By the layer round them.
    for key, tensor in tensors.items():
        if key.endswith(".weight") and len(tensor.shape) == 2:
            inner = key.removesuffix("weight")
            inner_layers.setdefault(_outer_layer(inner), []).append(inner)
    wrapped = {
        inner_layers[update.layer][0]: update.layer
        for update in updates
        if update.layer + "weight" not in tensors and len(inner_layers.get(update.layer, ())) == 1
    }
    new_keys = {}
    for key in tensors:
        layer, dot, name = key.rpartition(".")
        new_keys[key] = wrapped.get(layer + dot, layer + dot) + name
    return adapter.renamed(new_keys)


def _outer_layer(layer: str) -> str:
    outer, dot, _ = layer[:-1].rpartition(".")
    return outer + dot


def _put_on_base(
    adapter: Described, trained: dict[str, Tensor], updates: list[_Update], base: Described
) -> tuple[Described, dict[_Update, str]]:
    """Return the base with the adapter's other tensors, such as a head, and each update's key."""
    tensors = dict(base.weights.tensors)
    wanted = {update.layer + "weight" for update in updates}
    prefix = find_prefix(tensors, wanted, base.path)
    keys = expected_keys({key: key for key in (*wanted, *trained)}, tensors, prefix)
    if trained and (adapter.weights.framework == "torch") != (base.weights.framework == "torch"):
        raise MismatchError(
            f"{adapter.path} also has {some_of(trained, 3)}, and {base.path} is another "
            "framework's. Load both into the model, save that, and merge the checkpoint."
        )
    tensors |= {keys.get(key, key): tensor for key, tensor in trained.items()}
    targets = {each: keys.get(each.layer + "weight", each.layer + "weight") for each in updates}
    return base.with_tensors(tensors), targets


def _factors_for(
    key: str, base: Described, layout: TorchLayout, update: _Update, adapter: Described
) -> tuple[Tensor, Tensor]:
    """Return two matrices whose product is laid out as the base's weight is."""
    weight = base.weights.tensors[key]
    first, second = (adapter.weights.tensors[name] for name in (update.first, update.second))
    if not all(len(each.shape) == 2 and is_float(each.dtype) for each in (weight, first, second)):
        raise MismatchError(
            f"{key} is {weight!r}, and {update.first} is {first!r}. Only matrices of floats can "
            "be merged."
        )
    # In Paddle, A is [inputs, rank] and B is [rank, outputs]. Some ports keep PyTorch's order.
    is_full_rank = len({*first.shape, *second.shape}) == 1
    has_rank_first = first.shape[0] == second.shape[1] and first.shape[0] < first.shape[1]
    if has_rank_first or (is_full_rank and adapter.weights.framework == "torch"):
        first, second = transposed(first), transposed(second)
    product = (first.shape[0], second.shape[1])
    if first.shape[1] != second.shape[0] or weight.shape not in (product, product[::-1]):
        raise MismatchError(
            f"{update.first} and {update.second} of {adapter.path} do not multiply to the shape "
            f"of {key}, {list(weight.shape)}. Check that the adapter is for this base."
        )
    if product != product[::-1]:
        has_outputs_first = weight.shape != product
    elif base.weights.framework == "unknown":
        raise MismatchError(
            f"{base.path} does not say which framework wrote it, so the layout of the square "
            f"{key} is unknown. Load it into the model, save that, and merge the checkpoint."
        )
    else:
        has_outputs_first = base.weights.framework == "torch" and layout.has_outputs_first(key)
    return (transposed(second), transposed(first)) if has_outputs_first else (first, second)


def _configured_scale(folder: Location, rank: int, path: str) -> float:
    for name in _CONFIGS:
        data = (folder / name).read_small()
        if data is None:
            continue
        with parsing(folder / name, "its lora_alpha"):
            config = json.loads(data)
            variants = [option for option in _VARIANTS if config.get(option)]
            start = config.get("init_lora_weights")
            if isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal"):
                variants.append(start)
            if variants:
                raise MismatchError(
                    f"{folder / name} sets {variants[0]}, which is more than plain LoRA. Merge "
                    "it with the library that trained it."
                )
            is_stabilised = config.get("rslora") or config.get("use_rslora")
            return float(config["lora_alpha"]) / (math.sqrt(rank) if is_stabilised else rank)
    raise ConfigError(
        f"{path} does not record the scale of its LoRA layers, and has no {_CONFIGS[0]} or "
        f"{_CONFIGS[1]} beside it. Pass --lora-scale with alpha divided by the rank, {rank}."
    )


def _add(
    weight: Tensor, first: Tensor, second: Tensor, scale: float, dtype: str | None, key: str
) -> Tensor:
    precision = np.float64 if weight.dtype == "float64" else np.float32
    result_dtype = dtype or weight.dtype

    def numbers(tensor: Tensor) -> Array:
        return as_numbers(tensor.values(), tensor.dtype).astype(precision, copy=False)

    def compute() -> Array:
        total = numbers(first) @ numbers(second)
        total *= scale
        total += numbers(weight)
        return cast(ArrayTensor(total), result_dtype, key).values()

    return ComputedTensor(result_dtype, weight.shape, compute, [weight, first, second])
