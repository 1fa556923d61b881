"""An optimizer's hyperparameters, so that a resume can name those that were edited."""

import functools
import inspect
from typing import Any

_PLAIN_TYPES = (bool, int, float, str)
_HANDLED_APART = {"self", "learning_rate", "parameters", "params", "name", "weight_decay"}


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """The plain values among its constructor's arguments and its groups, but for the rate."""
    attributes = vars(optimizer)
    groups = [group for group in attributes.get("_param_groups") or () if isinstance(group, dict)]
    # A step leaves the last group's values in the attributes.
    defaults = attributes.get("_default_dict", {}) if groups else {}
    found = {}
    for name in _argument_names(optimizer.__class__):
        found[name] = defaults.get(name, attributes.get(f"_{name}", attributes.get(name)))

    decay = defaults.get("weight_decay") if groups else _weight_decay(attributes)
    found["weight_decay"] = _coefficient(decay) or 0.0
    clip = getattr(found.pop("grad_clip", None), "__dict__", {})
    for name in ("clip_norm", "min", "max"):
        if name in clip:
            found[f"grad_clip's {name}"] = clip[name]
    for number, group in enumerate(groups):
        for name, value in group.items():
            found[f"group {number}'s {name}"] = _coefficient(value)
    return {name: value for name, value in found.items() if type(value) in _PLAIN_TYPES}


@functools.cache
def _argument_names(kind: type) -> list[str]:
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    names = (name for each in constructors for name in inspect.signature(each).parameters)
    return [name for name in dict.fromkeys(names) if name not in _HANDLED_APART]


def _weight_decay(attributes: dict[str, Any]) -> Any:
    """Paddle's optimizers keep it under one of three names."""
    if attributes.get("regularization"):
        return attributes["regularization"]
    return attributes.get("_weight_decay", attributes.get("_regularization_coeff"))


def _coefficient(value: Any) -> Any:
    """The number inside a regularizer such as L2Decay. Any other value is left as it is."""
    return getattr(value, "_coeff", value)
