"""Looks for state that a save would miss. What it would lose for certain is refused."""

import heapq
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import SaveError, some_of
from ppckpt.runtime.attributes import own_attributes
from ppckpt.runtime.fingerprints import SCALARS
from ppckpt.runtime.gradients import dense_gradient
from ppckpt.runtime.live import LiveTensor, is_paddle_tensor
from ppckpt.runtime.model import Layer, is_layer
from ppckpt.runtime.optimizers import DygraphOptimizer
from ppckpt.runtime.parallel.shares import everyone, static_engine
from ppckpt.runtime.state import State
from ppckpt.runtime.wrappers import overrides, refusals, unknown_wrappers
from ppckpt.tensors.trees import leaves

logger = logging.getLogger("ppckpt")

# An RNN keeps in `_flat_weight` the one buffer that cuDNN wants its saved weights to share.
_NOT_WEIGHTS = "_flat_weight"
_NOT_STATE = {"_learning_rate_map", "_auxiliary_vars", "_accumulators_holder", "state"}
_CONTAINERS = (dict, list, tuple, set, deque)
_SAMPLED_GRADIENTS = 4
_SAMPLED_VALUES = 4096


class Audit:
    """The checks of one job's saves. It gives each warning once."""

    def __init__(self) -> None:
        self.gradients_are_spent = False  # For a loop that is known to clear them after its save.
        self._given_warnings: set[str] = set()
        self._buffers: dict[str, tuple[str, int]] = {}  # The name and version of each.

    def warn(self, message: str) -> None:
        if message not in self._given_warnings:
            self._given_warnings.add(message)
            logger.warning("%s", message)

    def check_structure(self, state: State) -> None:
        """Raise SaveError or warn of all that a save of this State would lack."""
        around = [wrapper for model in state.models.values() for wrapper in model.wrappers]
        for cause in itertools.chain(refusals(around, state.wrapped), _split_refusals(state)):
            raise SaveError(cause)
        for model in state.models.values():
            if model.unloadable:
                raise SaveError(
                    f"state_dict() computes {some_of(model.unloadable)}, and nothing could load "
                    "that back. Give the Layer a set_state_dict() that does, or register a buffer"
                )
            if model.left_out:
                self.warn(
                    f"state_dict() leaves out the frozen {some_of(model.left_out)}, so the "
                    "checkpoint lacks them. Load them from elsewhere before each resume."
                )
        held = _saved_tensor_ids(state)
        for name, model in state.models.items():
            for prefix, layer in model.layers:
                self._check_layer(f"{name}.{prefix}" if name else prefix, layer, held)
        for optimizer in state.optimizers:
            if isinstance(optimizer, DygraphOptimizer):
                self._check_optimizer(optimizer, state, held)

    def _check_layer(self, prefix: str, layer: Any, held: set[int]) -> None:
        names, values = own_attributes(layer)
        if not SCALARS.issuperset(map(type, values)):
            self._check_containers(prefix, dict(zip(names, values)), held)
        # Paddle calls a `state_dict()` only on the outermost Layer.
        if (
            type(layer).state_dict is not Layer.state_dict
            and prefix
            and not _has_paddles_state_dict(layer)
        ):
            values = layer.state_dict()
            added = values.keys() - Layer.state_dict(layer).keys()
            if missed := [key for key in sorted(added) if id(values[key]) not in held]:
                self.warn(
                    f"Paddle does not call the state_dict() of {prefix[:-1]}, a sub-layer, so its "
                    f"{some_of(missed)} is not saved. Register a buffer, or pass that Layer "
                    "through `extras` too."
                )

    def _check_containers(self, prefix: str, attributes: dict[str, Any], held: set[int]) -> None:
        for name, value in attributes.items():
            if name == _NOT_WEIGHTS or not isinstance(value, _CONTAINERS):
                continue
            if any(id(parameter) not in held for parameter in _parameters_in(value)):
                self.warn(
                    f"{prefix}{name} is a plain {type(value).__name__}, so Paddle does not "
                    "see the weights in it, and they are not saved. Make it a LayerDict, a "
                    "LayerList or a ParameterList."
                )

    def _check_optimizer(self, optimizer: DygraphOptimizer, state: State, held: set[int]) -> None:
        fused = {name for name, each in optimizer.trained.items() if each.buffer}
        trainable = (name for name in optimizer.trainable if name not in fused)
        if strays := [name for name in trainable if id(optimizer.tensors[name]) not in held]:
            self.warn(
                f"The optimizer trains {some_of(strays)}, which neither the model nor an extra "
                "holds, so the checkpoint lacks their values. Pass their Layer through `extras`."
            )
        own = optimizer.own_state()
        if own and not optimizer.own_loader():
            raise SaveError(
                f"the state_dict() of {optimizer.kind} holds {some_of(own)}, and nothing could "
                "load that back. Give it a set_state_dict() that does"
            )
        shows_own_state = overrides(optimizer.real, "state_dict", paddle.optimizer.Optimizer)
        if optimizer.is_custom and not shows_own_state:
            self._check_optimizer_attributes(optimizer, held)

    def _check_optimizer_attributes(self, optimizer: DygraphOptimizer, held: set[int]) -> None:
        known = held | {id(slot) for table in optimizer.tables() for slot in table.values()}
        known |= set(map(id, optimizer.tensors.values()))
        attributes = vars(optimizer.real)
        for name in attributes.keys() - _NOT_STATE:
            tensors = (leaf for _, leaf in leaves(attributes[name]) if is_paddle_tensor(leaf))
            if any(id(tensor) not in known for tensor in tensors):
                self.warn(
                    f"{optimizer.kind} keeps tensors in {name}, which are not saved. Make them "
                    "with _add_accumulator, or put them in its state_dict()."
                )

    def check_buffers(self, layers: Iterable[tuple[str, Any]]) -> None:
        """Warn of a buffer that is not persistable, and was written to since an earlier save."""
        for prefix, layer in layers:
            for name in layer._non_persistable_buffer_names_set:
                tensor = layer._buffers.get(name)
                if is_paddle_tensor(tensor) and tensor.stop_gradient:
                    now = tensor.name, tensor.inplace_version
                    before = self._buffers.get(prefix + name, now)
                    self._buffers[prefix + name] = now
                    # One that was replaced is saved as an attribute.
                    if now[0] == before[0] and now != before:
                        self.warn(
                            f"{prefix}{name} changes, and is not saved because it is not "
                            "persistable. If training depends on it, use register_buffer."
                        )

    def check_gradients(self, parameters: Iterable[Any], *, may_wait: bool = True) -> None:
        """Warn of pending gradients. Without `may_wait`, a busy device's are not looked at."""
        if not may_wait:
            parameters = [each for each in parameters if not LiveTensor(each).device().is_busy()]
        if not self.gradients_are_spent and any(map(_seems_to_have_gradient, parameters)):
            self.warn(
                "Gradients are pending, and a checkpoint does not hold them. If they are still to "
                "be applied, a resume will differ: save after optimizer.step() and clear_grad()."
            )


def with_transient_buffers(state: State) -> list[tuple[str, Any]]:
    """The Layers that have buffers which are not persistable, each with its prefix."""
    layers = (each for model in state.models.values() for each in model.layers)
    return [(prefix, layer) for prefix, layer in layers if layer._non_persistable_buffer_names_set]


def sampled_parameters(state: State) -> list[Any]:
    """The few parameters whose gradients a save looks at. All would cost as much as a snapshot."""
    sample = []
    for optimizer in state.optimizers:
        if isinstance(optimizer, DygraphOptimizer):
            trained = [optimizer.tensors[name] for name in optimizer.trainable]
            smallest = heapq.nsmallest(_SAMPLED_GRADIENTS, trained, lambda p: sum(p.shape))
            sample += [*smallest, *trained[:1], *trained[-2:]]
    return sample


def _seems_to_have_gradient(parameter: Any) -> bool:
    """Whether a parameter's gradient is other than zero, as far as a cheap look shows."""
    gradient = dense_gradient(parameter)
    if gradient is None:
        return False
    live = LiveTensor(gradient)
    memory = live.memory()
    if memory is None and live.size > _SAMPLED_VALUES:
        return False
    values = live.source().copy() if memory is None else memory.array.reshape(-1)[:_SAMPLED_VALUES]
    return bool(np.any(values))


def _split_refusals(state: State) -> Iterator[str]:
    """Why a save would lose state that is split across the ranks."""
    if state.program is not None and (engine := static_engine()):
        yield f"Fleet's {engine} splits a static Program in a way that is not supported"
    if len(everyone()) > 1:
        for wrapper in _unknown_wrappers(state):
            yield (
                f"the wrapper {type(wrapper).__name__} is not known, so nothing says what each "
                "rank holds. If it splits no state, pass what it wraps instead"
            )
    if not (state.splits_weights or state.splits_slots):
        return
    if state.ranks.world_size < len(everyone()):
        yield "the state is split across the ranks, so all must save. Leave all_ranks=False out"
    for each in state.optimizers:
        if each.own_state() or getattr(getattr(each, "real", None), "state", None):
            yield (
                f"{each.kind} keeps state outside its slots, and nothing says how that is split "
                "across the ranks. Use another optimizer"
            )


def _unknown_wrappers(state: State) -> Iterator[Any]:
    for model in state.models.values():
        if layers := [layer for _, layer in model.layers]:
            yield from unknown_wrappers(layers[0], layers, state.wrapped)


def _saved_tensor_ids(state: State) -> set[int]:
    """The ids of the tensors that a save holds, or that another warning is about."""
    ids = {id(live.outer) for live in state.tensors.values()}
    for extra in state.extras.values():
        if is_layer(extra):
            ids.update(map(id, extra.parameters()))
        ids.update(id(leaf) for _, leaf in leaves(extra.state_dict()) if is_paddle_tensor(leaf))
    for model in state.models.values():
        if not model.is_plain:
            for _, layer in model.layers:
                ids.update(map(id, layer._parameters.values()))
    return ids


def _has_paddles_state_dict(value: Any) -> bool:
    return type(value).state_dict.__module__.startswith("paddle.")


def _parameters_in(value: Any, depth: int = 3) -> Iterator[Any]:
    if is_layer(value):
        yield from value.parameters()
    elif isinstance(value, paddle.base.framework.EagerParamBase):
        yield value
    elif isinstance(value, _CONTAINERS) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int | float):
                yield from _parameters_in(item, depth - 1)
