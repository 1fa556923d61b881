"""Tells whether a Python value has changed, and whether a checkpoint can hold it."""

import functools
import itertools
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from ppckpt.formats.pickles.allowed import FACTORIES
from ppckpt.runtime.live import is_paddle_tensor

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
MAX_VALUES = 4096  # In one attribute that is stored.

_SEQUENCES = (list, tuple, set, frozenset, deque)
_DICTS = (dict, OrderedDict, Counter, defaultdict)
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type)
_MAX_DEPTH = 8
# A value that cannot be stored is looked at only this far, so that a save stays cheap.
_SAMPLED_DEPTH = 3
_SAMPLED_ITEMS = 64
_HASHED_ITEMS = 1 << 16


def is_storable(value: Any) -> bool:
    """Whether it is a number, a string, a small array, or a small container of those."""
    return _count_values(value, MAX_VALUES, _MAX_DEPTH) <= MAX_VALUES


def _count_values(value: Any, limit: int, depth: int) -> int:
    """Stops once the count is over `limit`. What cannot be stored counts as over."""
    kind = type(value)
    if kind in SCALARS:
        return 1
    if kind is np.ndarray or isinstance(value, np.generic):
        return value.size if value.dtype.kind in "biuf" else limit + 1
    if not (depth and _is_plain_container(value)):
        return limit + 1
    count = 1
    for item in itertools.chain(value, value.values()) if kind in _DICTS else value:
        count += _count_values(item, limit - count, depth - 1)
        if count > limit:
            break
    return count


def _is_plain_container(value: Any) -> bool:
    if type(value) is defaultdict:
        return value.default_factory in FACTORIES.values()
    return type(value) in _SEQUENCES or type(value) in _DICTS


def are_same(first: Any, second: Any) -> bool:
    """Whether two storable values have the same types and contents."""
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is np.ndarray:
        same_form = (first.shape, first.dtype) == (second.shape, second.dtype)
        return same_form and first.tobytes() == second.tobytes()
    if kind in _DICTS:
        return are_same(list(first.items()), list(second.items()))
    if kind in (list, tuple, deque):
        return len(first) == len(second) and all(map(are_same, first, second))
    return bool(first == second or (first != first and second != second))  # NaN is NaN here.


def is_machinery(value: Any) -> bool:
    """Whether it is code, or an object of Paddle's or Python's own, such as a logger."""
    if isinstance(value, _CODE):
        return True
    if type(value) in SCALARS or is_paddle_tensor(value):
        return False
    if isinstance(value, (*_SEQUENCES, dict, random.Random, types.SimpleNamespace)):
        return False
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    is_inert_builtin = packages[0] in sys.stdlib_module_names and packages[0] != "enum"
    return "paddle" in packages or "ppckpt" in packages or is_inert_builtin


def fingerprint(value: Any, known: dict[int, Any]) -> Any:
    """A summary of any value, which refers to none of its objects. Large values are sampled.

    `known` has the summaries made so far by id, since many Layers may share one config.
    """
    if id(value) not in known:
        known[id(value)] = _summary(value, _SAMPLED_DEPTH)
    return known[id(value)]


def _summary(value: Any, depth: int) -> Any:
    if type(value) in SCALARS or isinstance(value, np.generic):
        return repr(value)
    if is_paddle_tensor(value):
        return None if value.persistable else (value.name, value.inplace_version)
    if isinstance(value, np.ndarray):
        stride = value.size // _HASHED_ITEMS + 1
        return value.shape, hash(value.flat[::stride].tobytes())
    if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        return _generator_summary(value)
    if is_machinery(value) or not depth:
        return getattr(value, "__qualname__", None) if isinstance(value, _CODE) else type(value)
    if isinstance(value, dict):
        return _items_summary(value.keys(), depth), _items_summary(value.values(), depth)
    if isinstance(value, _SEQUENCES):
        return _items_summary(value, depth)
    if hasattr(value, "_name_"):  # A member of an Enum.
        return type(value), value._name_
    return type(value), _items_summary(getattr(value, "__dict__", {}).values(), depth)


def _items_summary(items: Any, depth: int) -> Any:
    if len(items) <= _HASHED_ITEMS and SCALARS.issuperset(map(type, items)):
        return len(items), hash(tuple(items))
    sample = list(itertools.islice(items, _SAMPLED_ITEMS))
    if len(items) > _SAMPLED_ITEMS and hasattr(items, "__reversed__"):
        sample += itertools.islice(reversed(items), _SAMPLED_ITEMS)
    return len(items), [_summary(item, depth - 1) for item in sample]


def _generator_summary(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return None
    if isinstance(generator, random.Random):
        return hash(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return _summary(generator.get_state(legacy=False), _SAMPLED_DEPTH)
    return _summary(generator.bit_generator.state, _SAMPLED_DEPTH)
