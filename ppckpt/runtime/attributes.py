"""The plain attributes of Layers that training has changed, such as a count of steps.

An attribute is compared with its baseline: the value that it had when ppckpt first met the Layer.
Only what differs is stored, so that all else follows the code.
"""

import copy
import functools
import marshal
import math
import operator
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppckpt.runtime.fingerprints import (
    MAX_VALUES,
    SCALARS,
    are_same,
    fingerprint,
    is_machinery,
    is_storable,
)
from ppckpt.runtime.live import is_paddle_tensor
from ppckpt.tensors.trees import map_children

with paddle.utils.unique_name.guard():  # The job's next Layer must get the name that it would have.
    PADDLES_ATTRIBUTES = frozenset(vars(paddle.nn.Layer()))

# How an attribute differs from its baseline, in one of four forms. Checkpoints hold these.
#   {"value": V}      It was assigned V, which may be a Paddle tensor.
#   {"contents": V}   The same container or array now has the contents of V.
#   {"items": {...}}  The same dict has changed under these keys, each with a Change of its own.
#   {"deleted": True}
Change = dict[str, Any]
_Getter = Callable[[Mapping[str, Any]], tuple[Any, ...]]

_ABSENT: Any = object()
_NO_NAMES: frozenset[str] = frozenset()
_MARSHAL_VERSION = 2  # Later ones depend on reference counts.


@dataclass
class Changes:
    """How one Layer differs from its baseline."""

    stored: dict[str, Change] = field(default_factory=dict)
    lost: dict[str, Any] = field(default_factory=dict)  # The new values that cannot be stored.
    has_new_cache: bool = False  # Among `lost` is a tensor that appeared or changed its shape.


class _Others(NamedTuple):
    """The baseline of a Layer's attributes that are not scalars or lists of them, by name."""

    originals: dict[str, Any]  # The storable values themselves.
    copies: dict[str, Any]
    fingerprints: dict[str, Any]  # For all other values.
    tensor_forms: dict[str, tuple[str, list[int]]]  # The name and shape of each tensor.
    small_tensors: dict[str, Any]


_NO_OTHERS = _Others({}, {}, {}, {}, {})


def _others_of(layer: Any, known_fingerprints: dict[int, Any]) -> _Others:
    found = _Others({}, {}, {}, {}, {})
    for name, value in zip(*own_attributes(layer)):
        if _is_flat(value):
            continue
        if is_storable(value):
            found.originals[name], found.copies[name] = value, copy.deepcopy(value)
        else:
            found.fingerprints[name] = fingerprint(value, known_fingerprints)
    # A tensor that is assigned to an attribute becomes a buffer that is not persistable.
    for name, tensor in _transient_buffers(vars(layer)).items():
        found.tensor_forms[name] = tensor.name, tensor.shape
        if _is_small_constant(tensor):
            found.small_tensors[name] = tensor
    return found


class Baseline:
    """One Layer's attributes as ppckpt first met them. It does not keep the Layer alive.

    Attributes:
        is_in_use: The Layer has been saved or restored, so what changes now is training's doing.
        is_late: It was taken in a save, so training may have changed the Layer before.
        ignored: The attributes that are known not to be state.
    """

    __slots__ = (
        "_flat_bytes",
        "_flat_names",
        "_flat_values",
        "_others",
        "_size",
        "_watcher",
        "ignored",
        "is_in_use",
        "is_late",
    )

    def __init__(self, layer: Any, fingerprints: dict[int, Any]) -> None:
        self.is_in_use = False
        self.is_late = True
        self.ignored: frozenset[str] = _NO_NAMES
        attributes = vars(layer)
        self._size = len(attributes)
        self._watcher = weakref.ref(layer, functools.partial(_baselines.pop, id(layer)))
        names, values = own_attributes(layer)
        self._others = _NO_OTHERS
        is_simple = SCALARS.issuperset(map(type, values)) or all(map(_is_flat, values))
        if not is_simple or attributes["_non_persistable_buffer_names_set"]:
            self._others = _others_of(layer, fingerprints)
            names = tuple(name for name in names if _is_flat(attributes[name]))
            values = _getter(names)(attributes)
        # Most Layers have only scalars and lists of them, which are copied and compared at once.
        self._flat_names, self._flat_values = names, values
        self._flat_bytes = marshal.dumps(values, _MARSHAL_VERSION)

    def _originals(self) -> dict[str, Any]:
        """The storable values themselves, which may have been changed in place since."""
        return dict(zip(self._flat_names, self._flat_values)) | self._others.originals

    def _copies(self) -> dict[str, Any]:
        """The storable values as they were."""
        return dict(zip(self._flat_names, marshal.loads(self._flat_bytes))) | self._others.copies

    def changes(self, layer: Any, fingerprints: dict[int, Any]) -> Changes | None:
        """None if nothing has changed. Every save calls this for every Layer."""
        attributes, others = vars(layer), self._others
        try:
            flat_bytes = marshal.dumps(_getter(self._flat_names)(attributes), _MARSHAL_VERSION)
        except (KeyError, ValueError):  # One is gone, or is no longer plain.
            flat_bytes = None
        if flat_bytes == self._flat_bytes and len(attributes) == self._size:
            if others is _NO_OTHERS and not attributes["_non_persistable_buffer_names_set"]:
                return None
            copies = others.copies
            names = [*copies, *others.fingerprints]
        else:
            copies = self._copies()
            names = sorted({*attributes, *copies, *others.fingerprints} - PADDLES_ATTRIBUTES)
        found = Changes()
        for name in names:
            if name not in self.ignored:
                self._compare(attributes, name, copies.get(name, _ABSENT), found, fingerprints)
        for name, tensor in _transient_buffers(attributes).items():
            self._compare_tensor(name, tensor, found)
        return found if found.stored or found.lost else None

    def _compare(
        self,
        attributes: dict[str, Any],
        name: str,
        before: Any,
        found: Changes,
        fingerprints: dict[int, Any],
    ) -> None:
        value = attributes.get(name, _ABSENT)
        if value is _ABSENT:
            if not _is_in_a_table(attributes, name):
                found.stored[name] = {"deleted": True}
        elif before is not _ABSENT and are_same(before, value):
            return
        elif is_storable(value):
            is_same_object = value is self._originals().get(name, _ABSENT)
            change = _change_in_place(before, value) if is_same_object else {"value": value}
            found.stored[name] = copy.deepcopy(change)
        elif name in self._others.fingerprints:
            if fingerprint(value, fingerprints) != self._others.fingerprints[name]:
                found.lost[name] = value
        elif before is not _ABSENT or not is_machinery(value):  # `to_static` adds a `forward`.
            found.lost[name] = value

    def _compare_tensor(self, name: str, tensor: Any, found: Changes) -> None:
        old_name, old_shape = self._others.tensor_forms.get(name, (None, None))
        if tensor.name == old_name or name in self.ignored:
            return
        if _is_small_constant(tensor):
            found.stored[name] = {"value": tensor}
        # A tensor with a gradient is an activation, unless it took the place of a number.
        elif tensor.stop_gradient or self._copies().get(name) is not None:
            found.lost[name] = tensor
            found.has_new_cache |= tensor.stop_gradient and tensor.shape != old_shape

    def apply(self, layer: Any, name: str, change: Change) -> None:
        """Give an attribute its baseline with this change."""
        original = self._originals().get(name, _ABSENT)
        if "deleted" in change:
            _assign(layer, name, _ABSENT)
        elif "value" in change:
            _assign(layer, name, change["value"])
        else:
            # Others may hold the same container, as they did in the job that was saved.
            value = _changed(copy.deepcopy(self._copies().get(name)), change)
            _assign(layer, name, _refilled(original, value))

    def revert(self, layer: Any, name: str) -> None:
        """Give an attribute its baseline, if that could be kept."""
        copies, others = self._copies(), self._others
        if name in copies:
            _assign(layer, name, _refilled(self._originals()[name], copy.deepcopy(copies[name])))
        elif name in others.small_tensors:
            _assign(layer, name, others.small_tensors[name])
        elif name not in others.fingerprints and name not in others.tensor_forms:
            _assign(layer, name, _ABSENT)


# By id, since a Layer may define `__eq__`. A Baseline's `_watcher` removes it when its Layer goes.
_baselines: dict[int, Baseline] = {}


def baseline_of(layer: Any, fingerprints: dict[int, Any]) -> Baseline:
    """The Layer's baseline, which is taken now if it has none."""
    baseline = _baselines.get(id(layer))
    if baseline is None:
        baseline = _baselines[id(layer)] = Baseline(layer, fingerprints)
    return baseline


def take_baselines(root: Any) -> None:
    """Take the baselines of a Layer and of all inside it, unless it has one."""
    if id(root) in _baselines:
        return
    fingerprints: dict[int, Any] = {}
    waiting, seen = [root], set()
    while waiting:
        layer = waiting.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            baseline_of(layer, fingerprints).is_late = False
            waiting += dict.values(layer._sub_layers)


def ignore(root: Any, *names: str) -> None:
    """Declare attributes of a Layer not to be state, such as one that holds the last batch."""
    take_baselines(root)
    baseline_of(root, {}).ignored |= set(names)


def can_be_set(layer: Any, name: str) -> bool:
    """False if the code has since made it a parameter, a sub-layer or a persistable buffer."""
    attributes = vars(layer)
    if name in attributes["_non_persistable_buffer_names_set"]:
        return True
    return name not in PADDLES_ATTRIBUTES and not _is_in_a_table(attributes, name)


def own_attributes(layer: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names and the values of the attributes that a Layer has beyond Paddle's own."""
    attributes = vars(layer)
    names, get = _own_names(*attributes)
    return names, get(attributes)


# Layers of one class have the same names, so these two run once for thousands of them.
@functools.lru_cache(maxsize=1024)
def _own_names(*names: str) -> tuple[tuple[str, ...], _Getter]:
    own = tuple(name for name in names if name not in PADDLES_ATTRIBUTES)
    return own, _getter(own)


@functools.lru_cache(maxsize=1024)
def _getter(names: tuple[str, ...]) -> _Getter:
    if len(names) < 2:  # `itemgetter` would not return a tuple.
        return lambda attributes: tuple(attributes[name] for name in names)
    return operator.itemgetter(*names)


def _is_in_a_table(attributes: Mapping[str, Any], name: str) -> bool:
    return any(name in attributes[table] for table in ("_parameters", "_buffers", "_sub_layers"))


def _is_flat(value: Any) -> bool:
    """Whether it is a scalar, or a short list or tuple of them."""
    if type(value) not in (list, tuple):
        return type(value) in SCALARS
    return len(value) < MAX_VALUES and SCALARS.issuperset(map(type, value))


def _transient_buffers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    buffers, names = attributes["_buffers"], attributes["_non_persistable_buffer_names_set"]
    if not names:
        return {}
    return {name: buffers[name] for name in sorted(names) if is_paddle_tensor(buffers.get(name))}


def _is_small_constant(tensor: Any) -> bool:
    is_plain = tensor.stop_gradient and tensor.is_dense() and tensor._is_initialized()
    return is_plain and math.prod(tensor.shape) <= MAX_VALUES


def _change_in_place(before: Any, now: Any) -> Change:
    """Of a dict, only the keys that changed are stored, since it may be the job's config."""
    if not (type(before) is type(now) is dict and list(now)[: len(before)] == list(before)):
        return {"contents": now}
    changed = [key for key in now if key not in before or not are_same(before[key], now[key])]
    return {"items": {key: _change_in_place(before.get(key), now[key]) for key in changed}}


def _changed(before: Any, change: Change) -> Any:
    if "contents" in change:
        return change["contents"]
    result = before if type(before) is dict else {}
    for key, inner in change["items"].items():
        result[key] = _changed(result.get(key), inner)
    return result


def refill_container(original: Any, value: Any) -> Any:
    """Put the items of `value` into `original` and return it, or return `value` if it cannot."""
    if type(original) is not type(value) or original is value:
        return value
    if isinstance(original, np.ndarray):
        is_alike = (original.shape, original.dtype) == (value.shape, value.dtype)
        if not (is_alike and original.flags.writeable):
            return value
        original[...] = value
    elif isinstance(original, dict):
        original.clear()
        for key, item in value.items():  # A Counter's `update` would add.
            original[key] = item
    elif isinstance(original, set):
        original.clear()
        original.update(value)
    elif hasattr(original, "extend"):
        original.clear()
        original.extend(value)
    else:
        return value
    return original


def _refilled(original: Any, value: Any) -> Any:
    """Refill an attribute's container, and those under the same keys if it is a dict."""
    if isinstance(original, dict) and type(original) is type(value):
        value = map_children(value, lambda key, item: _refilled(original.get(key), item))
    return refill_container(original, value)


def _assign(layer: Any, name: str, value: Any) -> None:
    """Set or delete an attribute. A Layer's `__setattr__` would not let a buffer become plain."""
    attributes = vars(layer)
    transient = attributes["_non_persistable_buffer_names_set"]
    if is_paddle_tensor(value):
        attributes.pop(name, None)
        attributes["_buffers"][name] = value
        transient.add(name)
        return
    if name in transient:
        attributes["_buffers"].pop(name, None)
        transient.discard(name)
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
