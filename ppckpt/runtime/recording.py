"""Makes the record that a save stores with its weights, and keeps what loads add to it."""

import functools
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ppckpt.formats.contents import Contents, Weights
from ppckpt.runtime.layer_kinds import kinds_of
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.runtime.state import State
from ppckpt.weights.labels import Labels
from ppckpt.weights.origins import Origin
from ppckpt.weights.record import LoraLayer, Record, read_record


class _Noted(NamedTuple):
    origin: Origin
    config: str | None
    watcher: weakref.ref[Any]  # Removes this entry when its tensor goes.


class _Cached(NamedTuple):
    origin_changes: int
    labels: Labels | None
    encoded: dict[str, str]
    lora_layers: dict[str, Any]


# By the tensor's id, so that an origin follows it into LoRA layers and larger models. A
# WeakKeyDictionary would compare tensors by their values.
_origins: dict[int, _Noted] = {}
_origin_changes = 0
_cache: weakref.WeakKeyDictionary[State, _Cached] = weakref.WeakKeyDictionary()


def record_of(state: State, labels: Labels | None) -> dict[str, str]:
    """Return the encoded record of a job's model. Only a State's first save pays for it."""
    cached = _cache.get(state)
    if cached is None or cached.origin_changes != _origin_changes or cached.labels != labels:
        record = Record(kinds_of(state.model), labels=labels)
        _add_origins(record, state.model)
        cached = _Cached(_origin_changes, labels, record.encode(), _lora_layers(state.model))
        _cache[state] = cached
    # Some LoRA layers merge themselves for an evaluation, so each save looks again.
    lora = {key: _describe_lora(layer) for key, layer in cached.lora_layers.items()}
    return cached.encoded | Record(lora=lora).encode()


def set_origins(origins: Mapping[LiveTensor, Origin | None], config: str | None) -> None:
    """Note where a load took these weights from. None says that it was not PyTorch."""
    global _origin_changes
    for live, origin in origins.items():
        identity = id(live.outer)
        if origin is None:
            _origins.pop(identity, None)
        elif type(live) is LiveTensor:  # A static graph's keys have no names in PyTorch.
            forget = functools.partial(_origins.pop, identity)
            _origins[identity] = _Noted(origin, config, weakref.ref(live.outer, forget))
    _origin_changes += 1


def plan_origins(
    model: Model, contents: Contents, saved: Weights, pairs: Mapping[str, str]
) -> Callable[[], None]:
    """Return the action that hands a checkpoint's origins on to the weights loaded from it.

    `pairs` maps the model's keys to those of `saved`.
    """
    if "origins" not in saved.record:
        return lambda: None
    record = read_record(contents, saved, set(pairs.values()))
    origins = {model.weights[key]: record.origins.get(stored) for key, stored in pairs.items()}
    return lambda: set_origins(origins, record.config)


def _add_origins(record: Record, model: Model) -> None:
    if not _origins:
        return
    for key, live in model.weights.items():
        if noted := _origins.get(id(live.outer)):
            record.origins[key] = noted.origin
            record.config = record.config or noted.config


def _lora_layers(model: Model) -> dict[str, Any]:
    """Return the layers that have a `lora_A`, by its key."""
    keys = {id(live.outer): key for key, live in model.weights.items() if "lora_A" in key}
    if not keys:
        return {}
    found: dict[str, Any] = {}
    for _, layer in model.layers:
        if "lora_A" in layer._parameters:
            tensors = [layer.lora_A]
        else:
            tensors = layer.lora_A.parameters() if "lora_A" in layer._sub_layers else []
        found.update((keys[id(tensor)], layer) for tensor in tensors if id(tensor) in keys)
    return found


def _describe_lora(layer: Any) -> LoraLayer:
    own = vars(layer)
    scale = own.get("scaling", own.get("scale"))
    is_number = isinstance(scale, numbers.Real)
    return LoraLayer(float(scale) if is_number else None, own.get("merged") is True)
