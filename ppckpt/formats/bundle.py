"""Takes apart a dict in which a training script saved its models, optimizers and position."""

from dataclasses import dataclass, field
from typing import Any

from ppckpt.formats.paddle_pickle import MASTER_WEIGHTS, NAME_TABLE, SCHEDULER
from ppckpt.tensors.generated_names import is_slot_variable
from ppckpt.tensors.trees import tensors_in

# Keys under which training scripts commonly nest a model's state.
_MODEL_KEYS = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "net",
    "module",
    "train_state",
)
_OPTIMIZER_NAMES = ("opt", "optim", "optimizer")


@dataclass
class Bundle:
    """The parts of a saved dict. Each is as the file stores it."""

    weights: dict[Any, Any]  # One state dict, or several by their models' names.
    model_name: str | None = None  # The name of the only model, where the file gives it one.
    optimizer: Any = None  # One optimizer's state, or several by their names.
    extras: dict[Any, Any] = field(default_factory=dict)
    states: dict[Any, Any] = field(default_factory=dict)


def take_apart(saved: dict[Any, Any]) -> Bundle:
    """Sort a saved dict's entries by what they hold. A plain state dict is all weights."""
    if is_optimizer_state(saved):
        return Bundle({}, optimizer=saved)
    optimizers = {key: item for key, item in saved.items() if _holds_optimizer(key, item)}
    model_key = next((key for key in _MODEL_KEYS if isinstance(saved.get(key), dict)), None)
    if model_key is None and not optimizers:
        return Bundle(saved)

    rest = {key: item for key, item in saved.items() if key not in (*optimizers, NAME_TABLE)}
    nested = {key: item for key, item in rest.items() if _is_state_dict(item)}
    if model_key is not None:
        models = {model_key: saved[model_key]}
    else:
        models = {key: item for key, item in nested.items() if "scaler" not in str(key)}
    if not models:  # The weights, if there are any, lie at the top.
        top = {key: item for key, item in saved.items() if key not in optimizers}
        states = {key: item for key, item in rest.items() if not tensors_in(item)}
        return Bundle(top, optimizer=_one_or_named(optimizers), states=states)

    bundle = Bundle(
        {_without_role(key): state for key, state in models.items()},
        optimizer=_one_or_named(optimizers),
        extras={str(key): item for key, item in nested.items() if key not in models},
        states={key: item for key, item in rest.items() if key not in {**models, **nested}},
    )
    if len(bundle.weights) == 1:
        bundle.model_name, bundle.weights = bundle.weights.popitem()
    return bundle


def is_optimizer_state(value: Any) -> bool:
    """Whether the entries are those of an optimizer's `state_dict()`, Paddle's or PyTorch's."""
    if not isinstance(value, dict):
        return False
    if SCHEDULER in value or ("state" in value and "param_groups" in value):
        return True
    names = (key for key in value if key not in (NAME_TABLE, MASTER_WEIGHTS))
    first = next(names, None)
    return first is not None and is_slot_variable(str(first)) and all(map(_is_slot, names))


def _is_slot(name: Any) -> bool:
    return is_slot_variable(str(name).replace("_moment2_max_", "_moment2_"))


def _holds_optimizer(key: Any, item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and all(_holds_optimizer(key, each) for each in item)
    if not isinstance(item, dict) or key == NAME_TABLE:
        return False
    if is_optimizer_state(item):
        return True
    # Only its name tells plain SGD, which has no state, or an optimizer with unusual slots.
    name = str(key).lower()
    is_named_so = name.startswith("optim") or name.rpartition("_")[2] in _OPTIMIZER_NAMES
    return is_named_so and (not item or _is_state_dict(item))


def _is_state_dict(item: Any) -> bool:
    return isinstance(item, dict) and bool(tensors_in(item))


def _one_or_named(optimizers: dict[Any, Any]) -> Any:
    if len(optimizers) > 1:
        return {_without_role(key): state for key, state in optimizers.items()}
    return next(iter(optimizers.values()), None)


def _without_role(key: Any) -> str:
    """PaddleSpeech stores its `generator` as `generator_params` and `generator_optimizer`."""
    return str(key).removesuffix("_params").removesuffix("_optimizer")
