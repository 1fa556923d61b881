"""Finds training state among a trainer's objects that its hook knows nothing about."""

import copy
import logging
import numbers
import random
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ppckpt.runtime.adapters import TensorView, schedulers_of

# The start of the name of each extra that was found.
EXTRA_PREFIX = "found_"

_LONGEST_LIST = 64  # A longer one holds data, and not optimizers or callbacks.
_NOT_STATE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
    paddle.Tensor,
    paddle.io.DataLoader,
    paddle.io.Dataset,
    paddle.io.Sampler,
    paddle.static.Program,
    paddle.static.CompiledProgram,
    paddle.static.Executor,
)
_CANNOT_BE_SAVED = (Iterator, random.Random, np.random.RandomState, np.random.Generator)
_LAYER_FLAGS = ("training", "_built")
_ABSENT = object()


@dataclass
class Found:
    """The state in some objects, by the objects' names.

    Attributes:
        extras: Those that a Checkpointer takes as they are, such as Layers and optimizers.
        parts: The others, each with a `state_dict` made for it.
        stateful: The names of those that certainly change during training.
        unsaved: The names of state that cannot be saved.
    """

    extras: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, "ChangingAttributes"] = field(default_factory=dict)
    stateful: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)


class Discovery:
    """Looks through objects for state outside the `held` ones. It reports each object once."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._known: dict[int, Any] = {}  # The values keep their ids from being used again.
        for value in held:
            for _, item in _members("", value):
                self._hold(item)

    def find(self, objects: Mapping[str, Any]) -> Found:
        found = Found()
        members = [member for name, value in objects.items() for member in _members(name, value)]
        # An optimizer goes first, since it brings its scheduler along.
        members.sort(key=lambda member: not isinstance(member[1], paddle.optimizer.Optimizer))
        for name, value in members:
            self._classify(name, value, found)
        return found

    def _hold(self, value: Any) -> None:
        owned = [value]
        if isinstance(value, paddle.nn.Layer):
            owned += [*value.sublayers(), *value.parameters(), *value.buffers()]
        elif hasattr(value, "_accumulators"):  # An optimizer, or a wrapper round one.
            owned += schedulers_of(value)
            owned += [inner for inner in vars(value).values() if _has_state_dict(inner)]
        self._known.update({id(each): each for each in owned})

    def _classify(self, name: str, value: Any, found: Found) -> None:
        if id(value) in self._known or isinstance(value, _NOT_STATE):
            return
        if isinstance(value, paddle.nn.Layer):
            self._classify_layer(name, value, found)
        elif isinstance(value, Mapping):
            if value and all(map(self._is_unknown_tensor, value.values())):
                self._add_part(name, types.SimpleNamespace(tensors=value), found)
        elif _has_state_dict(value):
            self._add_extra(name, value, found)
        elif self._is_stateful(value):
            self._hold(value)
            for attribute, inner in getattr(value, "__dict__", {}).items():
                for inner_name, member in _members(f"{name}.{attribute}", inner):
                    if _has_state_dict(member):
                        self._classify(inner_name, member, found)
            self._add_part(name, value, found)

    def _classify_layer(self, name: str, layer: Any, found: Found) -> None:
        parameters = dict(layer.named_parameters())
        unknown = {key: each for key, each in parameters.items() if id(each) not in self._known}
        if len(unknown) < len(parameters):  # It wraps a Layer that is held.
            if unknown:
                self._add_extra(name, TensorView(unknown), found)
        elif layer.state_dict():
            self._add_extra(name, layer, found)
        else:  # A loss without weights may still count its calls.
            found.parts[name] = ChangingAttributes(layer)
        self._hold(layer)

    def _add_extra(self, name: str, value: Any, found: Found) -> None:
        found.extras[EXTRA_PREFIX + re.sub(r"\W+", "_", name).strip("_")] = value
        found.stateful.append(name)
        self._hold(value)

    def _add_part(self, name: str, value: Any, found: Found) -> None:
        if not hasattr(value, "__dict__"):
            found.unsaved.append(name)
            return
        found.parts[name] = ChangingAttributes(value)
        found.stateful.append(name)
        for attribute, inner in vars(value).items():
            if isinstance(inner, _CANNOT_BE_SAVED):
                found.unsaved.append(f"{name}.{attribute}")

    def _is_stateful(self, value: Any) -> bool:
        """Say whether an object steps, as a scheduler does, or keeps weights, as an EMA does."""
        if callable(getattr(type(value), "step", None)):
            return True
        for inner in getattr(value, "__dict__", {}).values():
            items = inner.values() if isinstance(inner, Mapping) else [inner]
            for _, item in (member for each in items for member in _members("", each)):
                is_unknown_layer = isinstance(item, paddle.nn.Layer) and id(item) not in self._known
                if self._is_unknown_tensor(item) or (is_unknown_layer and item.parameters()):
                    return True
        return False

    def _is_unknown_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) and id(value) not in self._known


class ChangingAttributes:
    """The state of an object that has no `state_dict`: its tensors, and what has changed in it.

    An attribute that still has its first value is a setting, which a resume takes from the config.
    """

    def __init__(self, target: Any) -> None:
        self._target = target
        self._first_values = {
            path: copy.deepcopy(value)
            for path, value in self._attributes()
            if not _holds_arrays(value)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            path: copy.copy(value) if isinstance(value, dict | list) else value
            for path, value in self._attributes()
            if _holds_arrays(value) or value != self._first_values.get(path, _ABSENT)
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        holders = dict(self._holders())
        for path, value in state.items():
            prefix, _, name = path.rpartition(".")
            if prefix not in holders:
                continue
            present = getattr(holders[prefix], name, None)
            if isinstance(present, dict) and _holds_arrays(present):
                present.update(value)  # The trainer may hold this dict itself.
            else:
                setattr(holders[prefix], name, value)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, holder in self._holders():
            is_plain_target = holder is self._target and not isinstance(holder, paddle.nn.Layer)
            for name, value in vars(holder).items():
                is_number = isinstance(value, numbers.Real) and name not in _LAYER_FLAGS
                if is_number or (is_plain_target and _is_data(value)):
                    yield f"{prefix}.{name}" if prefix else name, value

    def _holders(self) -> Iterator[tuple[str, Any]]:
        """Yield the objects whose attributes count, each with its path from the target."""
        yield "", self._target
        if isinstance(self._target, paddle.nn.Layer):
            yield from self._target.named_sublayers()
            return
        for name, value in vars(self._target).items():
            if isinstance(value, paddle.optimizer.Optimizer):
                # A scheduler of the weight decay or the momentum writes these.
                yield name, value
                for part in ("regularization", "_grad_clip"):
                    if hasattr(getattr(value, part, None), "__dict__"):
                        yield f"{name}.{part}", getattr(value, part)
            elif isinstance(value, paddle.regularizer.WeightDecayRegularizer):
                yield name, value


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the items of a short list, the Layers and the like in a dict, or else the value.

    A dict may hold them in lists and beside settings, as PaddleSeg's `losses` does.
    """
    if not isinstance(value, dict):
        return _items(name, value)
    items = (item for key, each in value.items() for item in _items(f"{name}[{key}]", each))
    return [(key, item) for key, item in items if _has_state_dict(item)] or [(name, value)]


def _items(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return [(name, value)]


def _has_state_dict(value: Any) -> bool:
    # The type is asked, since a config answers for any attribute.
    kind = type(value)
    can_load = hasattr(kind, "set_state_dict") or hasattr(kind, "load_state_dict")
    return can_load and callable(getattr(kind, "state_dict", None))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value)) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | deque):
        return all(map(_is_data, value))
    return isinstance(value, numbers.Real | str | np.ndarray | paddle.Tensor | None)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | deque):
        return any(map(_holds_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | paddle.Tensor)
