"""Finds the real model and optimizers inside their wrappers, and refuses what would lose state."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppckpt.errors import ConfigError
from ppckpt.runtime.parallel.shares import is_a, paddles_classes

# The attributes in which wrappers keep the optimizer inside them.
_INNER = (
    "_inner_opt",
    "_optimizer",
    "inner_opt",
    "user_defined_optimizer",
    "_optim",
    "inner_optimizer",
)
# Paddle's wrappers round a Layer, each with the attribute that holds it.
_AROUND_LAYERS = {
    **dict.fromkeys(["DataParallel", "MixPrecisionLayer", "NoPipelineParallel"], "_layers"),
    **{f"{kind}Parallel": "_layers" for kind in ("Tensor", "Sharding", "Segment", "Pipeline")},
    **{f"GroupShardedStage{stage}": "_layer" for stage in (2, 3)},
}
_SHARDING_OPTIMIZERS = (
    "DygraphShardingOptimizer",
    "DygraphShardingOptimizerV2",
    "GroupShardedOptimizerStage2",
)
_AROUND_OPTIMIZERS = (
    *_SHARDING_OPTIMIZERS,
    "_ShardOptimizer",
    "HybridParallelOptimizer",
    "HeterParallelOptimizer",
    "MixPrecisionOptimizer",
)
# An attribute of one of these types may hold state.
_STATE_TYPES = (paddle.Tensor, np.ndarray, dict, list, set)


class Wrapped(NamedTuple):
    """A real optimizer, and the wrappers round it."""

    optimizer: Any
    wrappers: tuple[Any, ...]  # The outermost first.


def unwrap(model: Any, wrappers: list[Any] | None = None) -> Any:
    """The Layer or the Program itself. What was round it is added to `wrappers`."""
    if isinstance(model, paddle.Model):
        model = model.network
    while attribute := _inner_attribute(model):
        if wrappers is not None:
            wrappers.append(model)
        model = getattr(model, attribute)
    return model._program if isinstance(model, paddle.static.CompiledProgram) else model


def _inner_attribute(layer: Any) -> str | None:
    """The attribute that holds the wrapped Layer, if this is one of Paddle's wrappers."""
    for name in paddles_classes(layer):
        if name in _AROUND_LAYERS:
            return _AROUND_LAYERS[name]
    return None


def without_wrappers(key: str) -> str:
    """The key without the `_layers.` that Fleet's wrappers put before the keys inside them."""
    return re.sub(r"(?<![^.])_layers\.", "", key)


def is_fleets_wrapper(layer: Any) -> bool:
    return _inner_attribute(layer) is not None and not isinstance(layer, paddle.DataParallel)


def parameters_of(optimizer: Any) -> list[Any]:
    return in_groups(optimizer._parameter_list or ())


def in_groups(groups: Iterable[Any]) -> list[Any]:
    """The parameters in a list of parameters or of parameter groups."""
    return [p for g in groups for p in (g["params"] if isinstance(g, dict) else (g,))]


def overrides(value: Any, method: str, base: type) -> bool:
    """Whether calling this method runs other code than that of Paddle's class."""
    return getattr(getattr(value, method, None), "__func__", None) is not getattr(base, method)


def is_optimizer(value: Any) -> bool:
    try:
        return not isinstance(value, Mapping | paddle.nn.Layer) and bool(flatten(value))
    except ConfigError:
        return False


def flatten(given: Any, wrappers: tuple[Any, ...] = ()) -> list[Wrapped]:
    """The real optimizers in an argument: None, one, a wrapper, a list, or a dict by name."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        given = [given[name] for name in sorted(given, key=str)]
    if isinstance(given, list | tuple):
        return [inner for item in given for inner in flatten(item, wrappers)]
    # Wrappers forward unknown attributes inward, so only their own are looked at.
    own = getattr(given, "__dict__", {})
    if "_accumulators" in own and "inner_optimizer" in own:  # LookAhead has slots of its own.
        sharding = tuple(filter(shards_slots, wrappers))
        return [*flatten(own["inner_optimizer"], sharding), Wrapped(given, wrappers)]
    for name in _INNER:
        inner = own.get(name) or (getattr(given, name) if hasattr(type(given), name) else None)
        if inner is not None and inner is not given:
            return flatten(inner, (*wrappers, given))
    if "_accumulators" in own:
        return [Wrapped(given, wrappers)]
    held = [value for value in own.values() if isinstance(value, paddle.optimizer.Optimizer)]
    if len(held) == 1 and hasattr(given, "_accumulators"):
        return flatten(held[0], (*wrappers, given))
    raise ConfigError(
        f"The optimizer must be one of Paddle's, or a list or a dict of them, not a "
        f"{type(given).__name__}. Pass other objects through `extras`."
    )


def shards_slots(wrapper: Any) -> bool:
    return any(is_a(wrapper, name) for name in _SHARDING_OPTIMIZERS)


def unknown_wrappers(root: Any, layers: list[Any], optimizers: list[Wrapped]) -> Iterator[Any]:
    """The wrappers that are not known here, and so may split a job's state across its ranks."""
    yield from (layer for layer in layers if is_a(layer, "MetaParallelBase"))
    if _looks_like_a_wrapper(root):
        yield root
    for wrapper in (wrapper for each in optimizers for wrapper in each.wrappers):
        module = type(wrapper).__module__
        is_local = module.startswith("paddle.") and not module.startswith("paddle.distributed")
        if not (is_local or any(is_a(wrapper, name) for name in _AROUND_OPTIMIZERS)):
            yield wrapper


def _looks_like_a_wrapper(layer: Any) -> bool:
    """Whether it has the form of Paddle's wrappers: one Layer under their name for it, alone."""
    inner = layer._sub_layers.get("_layers", layer._sub_layers.get("_layer"))
    if inner is None or len(layer._sub_layers) > 1 or layer._parameters:
        return False
    return not any(is_a(inner, name) for name in ("LayerList", "LayerDict", "Sequential"))


def refusals(around: list[Any], optimizers: list[Wrapped]) -> Iterator[str]:
    """Why a save would lose state, given the wrappers round the model and these optimizers."""
    for wrapper in around:
        inner = set(map(id, getattr(wrapper, _inner_attribute(wrapper) or "").parameters()))
        if set(map(id, paddle.nn.Layer.parameters(wrapper))) - inner:
            yield f"{type(wrapper).__name__} has weights of its own. Move them into what it wraps"
    wrappers = [wrapper for each in optimizers for wrapper in each.wrappers]
    for wrapper in wrappers:
        kind = type(wrapper)
        if kind.__module__.startswith("paddle."):
            continue
        own = vars(wrapper)
        held = [name for name in own if name not in _INNER and isinstance(own[name], _STATE_TYPES)]
        if held and not hasattr(kind, "state_dict"):
            yield (
                f"the optimizer's wrapper, {kind.__name__}, is not known, and nothing would save "
                f"its {held[0]}. Give it state_dict() and set_state_dict(), or pass the optimizer "
                "that it wraps"
            )
