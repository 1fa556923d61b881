"""Describes the plain state that a job's code can reach, so that a lost piece can be named."""

import json
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from ppckpt.check.records import Digests

GENERATOR, WEIGHTS = "generator ", "weights "  # How the descriptions of these two kinds begin.

_MAX_DEPTH, _MAX_ITEMS, _MAX_VALUES, _MAX_ARRAY_SIZE = 6, 64, 5000, 100_000
_OPAQUE = (types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, bytes)

Named = Iterable[tuple[str, Any]]


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def describe_all(roots: Named, describe_own: Callable[[Any], str | None]) -> Digests:
    """Describe each value that lies near the roots, under the expression that leads to it.

    None of the job's code runs. `describe_own` gives the description of one of Paddle's objects,
    "" to leave it out, or None to have it treated as any other.
    """
    found: Digests = {}
    seen: dict[int, Any] = {}
    waiting = deque((path, value, 0) for path, value in roots)
    while waiting and len(found) < _MAX_VALUES:
        path, value, depth = waiting.popleft()
        description = describe_plain(value)
        if description is None and id(value) not in seen:
            seen[id(value)] = value
            description = describe_own(value)
            if description is None and depth < _MAX_DEPTH:
                waiting.extend((path + step, part, depth + 1) for step, part in _parts(value))
        if description:
            found.setdefault(path, description)
    return found


def describe_plain(value: Any) -> str | None:
    """Describe a number, a string, an array or a random generator, and return None for others."""
    kind = type(value)
    if kind in (bool, int, float, type(None)):
        return repr(value) if kind is not int or value.bit_length() < 256 else ""
    if kind is str:
        return repr(value) if len(value) <= 40 else f"text {digest(ascii(value).encode())}"
    if issubclass(kind, np.ndarray | np.generic):
        if value.size > _MAX_ARRAY_SIZE or value.dtype.hasobject:
            return ""
        return repr(value.item()) if value.size == 1 else f"array {digest(value.tobytes())}"
    if issubclass(kind, np.random.Generator):
        return _describe_generator(value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return _describe_generator(value.get_state(legacy=False))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _describe_generator(value.getstate())
    return None


def global_generators() -> Digests:
    return {
        "Python's": _describe_generator(random.getstate()),
        "NumPy's": _describe_generator(np.random.get_state(legacy=False)),
    }


def variables_on_stack() -> Iterator[tuple[str, Any]]:
    """Yield the local and global variables of the job's own functions that are running."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if _is_the_jobs(frame.f_globals):
            for name, value in sorted((frame.f_globals | dict(frame.f_locals)).items()):
                if not name.startswith("__"):
                    yield (type(value).__name__ if name == "self" else name), value
        frame = frame.f_back


def _describe_generator(state: Any) -> str:
    return GENERATOR + digest(json.dumps(state, default=np.ndarray.tolist).encode())


def _is_the_jobs(namespace: Mapping[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    return package not in ("paddle", "ppckpt", "wrapt") and package not in sys.stdlib_module_names


def _parts(value: Any) -> Named:
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return ()
    if issubclass(kind, dict | list | tuple | deque | set):
        return _items(value)
    if kind is types.GeneratorType:
        names = dict(value.gi_frame.f_locals) if value.gi_frame else {}
    elif issubclass(kind, type):
        names = dict(vars(value)) if _is_the_jobs({"__name__": value.__module__}) else {}
    elif kind.__module__.partition(".")[0] == "ppckpt":
        return ()
    else:
        names = own_attributes(value)
    return [(f".{name}", part) for name, part in names.items() if not str(name).startswith("__")]


def _items(container: Any) -> Named:
    size = [(".__len__()", len(container))]
    if len(container) > _MAX_ITEMS or isinstance(container, set):
        return size
    if isinstance(container, dict):
        items = [item for item in list(dict.items(container)) if type(item[0]) in (str, int)]
    else:
        items = list(enumerate(container))
    return [*size, *((f"[{key!r}]", item) for key, item in items)]


def own_attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
