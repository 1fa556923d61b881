"""A model's real tensors, for a Layer, a dict of Layers and a static Program alike."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import ConfigError
from ppckpt.runtime import programs
from ppckpt.runtime.live import (
    LiveTensor,
    PaddleTensor,
    ScopeTensor,
    is_paddle_tensor,
    on_host,
)
from ppckpt.runtime.parallel import pipeline
from ppckpt.runtime.parallel.experts import Experts, renumbered
from ppckpt.runtime.parallel.fused import FusedWeights
from ppckpt.runtime.wrappers import is_fleets_wrapper, overrides, unwrap
from ppckpt.tensors import dtype_name
from ppckpt.tensors.generated_names import is_rate_variable

Layer = paddle.nn.Layer


@dataclass
class Model:
    """The tensors that a model's `state_dict()` stands for, and what is unusual about them."""

    weights: dict[str, LiveTensor] = field(default_factory=dict)  # By their keys in the file.
    # Real tensors that `weights` would not bring back: hidden, transformed or saved less exactly.
    unlisted: dict[str, LiveTensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # Frozen, and hidden by `state_dict()`.
    unloadable: list[str] = field(default_factory=list)  # Computed, with no way to load them.
    layers: list[tuple[str, Any]] = field(default_factory=list)  # Each with its key prefix.
    loaders: list[tuple[str, Any]] = field(default_factory=list)  # With their own set_state_dict.
    is_plain: bool = True  # Only Paddle's code made its `state_dict()`.
    wrappers: list[Any] = field(default_factory=list)
    stages: list[pipeline.Stage] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    # The rest is for a Program, whose keys are variable names.
    by_variable: bool = False
    use_order: list[str] | None = None
    optimizer_variables: list[str] = field(default_factory=list)
    rates: dict[str, LiveTensor] = field(default_factory=dict)
    # Under PIR, `paddle.static.load` looks for a scheduled rate among the weights.
    rates_among_weights: list[str] = field(default_factory=list)

    @property
    def is_partial(self) -> bool:
        """Whether other ranks have layers that this one lacks."""
        return bool(self.stages or self.experts)

    @functools.cached_property
    def fused(self) -> FusedWeights:
        return FusedWeights(self.layers, {key: live.outer for key, live in self.weights.items()})


def is_layer(value: Any) -> bool:
    return isinstance(value, Layer)


def is_program(model: Any) -> bool:
    return programs.is_program(unwrap(model))


def is_training_program(model: Any) -> bool:
    """Whether it is a Program with an optimizer in it, as a variable for a rate shows."""
    if not is_program(model):
        return False
    variables = programs.variables(unwrap(model))
    return any(map(is_rate_variable, variables.parameters + variables.others))


def check_model(model: Any) -> None:
    """Raise ConfigError for anything that ppckpt does not take as a model."""
    if isinstance(model, Mapping) and model:
        for name, part in model.items():
            if not (isinstance(name, str) and is_layer(unwrap(part))):
                raise ConfigError(
                    f"A dict of models maps names to Layers, and has a {type(part).__name__} "
                    f"under {name!r}. Pass the Layer itself, not its state_dict()."
                )
    elif not (is_layer(unwrap(model)) or is_program(model)):
        raise ConfigError(
            "The model must be a paddle.nn.Layer, a dict of them, a paddle.Model or a "
            f"paddle.static.Program, not a {type(model).__name__}. Check the order of the "
            "arguments."
        )


def describe_model(given: Any) -> Model:
    check_model(given)
    if is_program(given):
        return _of_program(unwrap(given))
    model = Model()
    known: dict[object, LiveTensor] = {}  # So that the keys of a tied weight share a LiveTensor.
    if isinstance(given, Mapping):
        for name, part in given.items():
            _add_layer(model, f"{name}.", unwrap(part, model.wrappers), known)
    else:
        _add_layer(model, "", unwrap(given, model.wrappers), known)
    for key, live in model.weights.items():
        if live.saved_dtype != live.dtype and not _is_saved_wider(live):
            model.unlisted[key] = live
    return model


def _is_saved_wider(live: LiveTensor) -> bool:
    return live.saved_dtype in ("float32", "float64") and live.dtype != "float64"


def _of_program(program: Any) -> Model:
    variables = programs.variables(program)
    rates = filter(is_rate_variable, [*variables.parameters, *variables.others])
    return Model(
        {n: ScopeTensor(n, True) for n in variables.parameters if not is_rate_variable(n)},
        by_variable=True,
        use_order=variables.use_order,
        optimizer_variables=[name for name in variables.others if not is_rate_variable(name)],
        rates={name: ScopeTensor(name, False) for name in sorted(rates, key=lambda n: (len(n), n))},
        rates_among_weights=list(filter(is_rate_variable, variables.parameters)),
    )


def _add_layer(model: Model, prefix: str, root: Any, known: dict[object, LiveTensor]) -> None:
    real, is_plain = _walk(model, prefix, root, known)
    has_loader = overrides(root, "set_state_dict", Layer)
    if has_loader:
        model.loaders.append((prefix, root))
    if is_plain:
        model.weights.update(real)
    else:
        model.is_plain = False
        _add_own_state_dict(model, prefix, root, real, known, has_loader)
        _add_hidden_tensors(model, real)


def _walk(
    model: Model, root_prefix: str, root: Any, known: dict[object, LiveTensor]
) -> tuple[dict[str, LiveTensor], bool]:
    """Find the real tensors, and whether only Paddle's code makes the Layer's `state_dict()`.

    It reads the Layers' own tables, since `state_dict()` may give copies and takes quadratic time.
    """
    real: dict[str, LiveTensor] = {}
    is_plain = not overrides(root, "state_dict", Layer)
    waiting: list[tuple[str, Any, str | None]] = [(root_prefix, root, None)]
    while waiting:
        prefix, layer, saved_dtype = waiting.pop()
        model.layers.append((prefix, layer))
        attributes = vars(layer)
        for hook in dict.values(attributes["_state_dict_hooks"]):
            if _is_amp_hook(hook):
                saved_dtype = hook._save_dtype
            else:
                is_plain = False
        if type(layer)._state_dict_impl is not Layer._state_dict_impl:
            is_plain = False
        if attributes["_parameters"] or attributes["_buffers"]:
            _add_tensors(real, prefix, attributes, saved_dtype, known)
        if attributes["_sub_layers"]:
            for name, child in reversed(renumbered(layer, pipeline.sublayers(layer))):
                if is_fleets_wrapper(child):
                    child = unwrap(child, model.wrappers)
                if child is not None:
                    waiting.append((f"{prefix}{name}.", child, saved_dtype))
    return real, is_plain


def _add_tensors(
    real: dict[str, LiveTensor],
    prefix: str,
    attributes: dict[str, Any],
    saved_dtype: str | None,
    known: dict[object, LiveTensor],
) -> None:
    """Add one Layer's parameters and persistable buffers."""
    transient = attributes["_non_persistable_buffer_names_set"]
    tensors = attributes["_parameters"].items()
    if attributes["_buffers"]:
        tensors = (*tensors, *attributes["_buffers"].items())
    for name, tensor in tensors:
        if tensor is None or name in transient:
            continue
        key, identity = prefix + name, id(tensor)
        if identity not in known and isinstance(tensor, PaddleTensor):  # The usual case.
            live = known[identity] = LiveTensor(tensor)
        else:
            live = _live(key, tensor, known)
        if saved_dtype and "float" in live.dtype:
            live.saved_dtype = saved_dtype
        real[key] = live


def _add_own_state_dict(
    model: Model,
    prefix: str,
    root: Any,
    real: dict[str, LiveTensor],
    known: dict[object, LiveTensor],
    has_loader: bool,
) -> None:
    """Find the real tensor behind each value of a `state_dict()` that the user wrote."""
    # A value that is another object at each call is a copy, or was computed.
    first_call, second_call = own_state_dict(root), own_state_dict(root)
    by_name = {live.name: live for live in real.values()}
    for name, value in first_call.items():
        key = f"{prefix}{name}"
        is_array = isinstance(value, np.ndarray)
        is_new = is_array or value is not second_call.get(name)
        if isinstance(value, LiveTensor):
            live = value
        elif is_array:
            live = LiveTensor(on_host(value.copy(), dtype_name(value.dtype)))
        else:
            live = _live(key, value, {} if is_new else known)
        if is_new and type(live) is LiveTensor:
            original = real.get(key) or by_name.get(live.name.removesuffix("@detached"))
            # Zeros look like a copy under any transform, so a loader is never passed over.
            if original and not has_loader and _is_copy(live, original):
                original.saved_dtype = live.dtype
                live = original
            else:
                live.is_computed = True
                if not (has_loader or original):
                    model.unloadable.append(key)
        model.weights[key] = live


def _add_hidden_tensors(model: Model, real: dict[str, LiveTensor]) -> None:
    """Note the real tensors that the user's `state_dict()` does not show."""
    listed = set(model.weights.values())
    for key, live in real.items():
        if live in listed:
            continue
        is_frozen = live.is_parameter and getattr(live.tensor, "stop_gradient", False)
        # BatchNorm's statistics are frozen parameters to Paddle, and change all the same.
        if is_frozen and key not in model.weights and not key.endswith(("_mean", "_variance")):
            model.left_out.append(key)
        else:
            model.unlisted[key] = live


def own_state_dict(root: Any) -> Mapping[str, Any]:
    """The Layer's `state_dict()` without the casts of `amp.decorate`, which copy every tensor."""
    with _amp_hooks_off(root):
        return root.state_dict()


@contextlib.contextmanager
def _amp_hooks_off(root: Any) -> Iterator[None]:
    tables = [layer._state_dict_hooks for layer in root.sublayers(include_self=True)]
    kept = [(table, dict(table)) for table in tables if table]
    try:
        for table, hooks in kept:
            for handle in [handle for handle, hook in hooks.items() if _is_amp_hook(hook)]:
                del table[handle]
        yield
    finally:
        for table, hooks in kept:
            table.clear()
            table.update(hooks)


def _is_amp_hook(hook: Any) -> bool:
    return type(hook).__name__ == "StateDictHook" and type(hook).__module__.startswith("paddle.")


def _is_copy(shown: LiveTensor, real: LiveTensor) -> bool:
    """Whether `shown` has the values of `real`, cast or not."""
    if shown.shape != real.shape or not real.tensor._is_initialized():
        return False
    with paddle.no_grad():
        same_type = real.tensor.astype(shown.tensor.dtype)
    return shown.source().copy().tobytes() == LiveTensor(same_type).source().copy().tobytes()


def _live(key: str, value: Any, known: dict[object, LiveTensor]) -> LiveTensor:
    if is_paddle_tensor(value):
        return known.get(id(value)) or known.setdefault(id(value), LiveTensor(value))
    if hasattr(value, "persistable"):  # The Layer was built in static mode.
        return known.setdefault(value.name, ScopeTensor(value.name, bool(value.is_parameter)))
    raise ConfigError(
        f"The model's state_dict() holds a {type(value).__name__} under {key!r}. Keep only "
        "tensors there, and pass other state through `extras`."
    )
