"""The allow-list: our own stand-ins for the few callables that real checkpoints name."""

from __future__ import annotations

import functools
import importlib
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ppckpt.formats.pickles import limits
from ppckpt.storage import File
from ppckpt.tensors import Array, ArrayTensor, ComputedTensor, FileTensor, Tensor, dtype_name
from ppckpt.tensors import lazy_numpy as np


@dataclass
class Blob:
    """A long run of bytes that was stepped over: `size` of them at `offset`."""

    file: File
    offset: int
    size: int
    encoding: str | None = None  # Set for a string.
    as_latin1: bool = False  # Protocol 2 spells bytes as a string.

    def load(self) -> bytes | str:
        data = self.file.read(self.offset, self.size)
        if self.encoding is None:
            return data
        text = data.decode(self.encoding, "surrogatepass")
        return text.encode("latin1") if self.as_latin1 else text

    @functools.cached_property
    def as_key(self) -> bytes | str:
        """Loaded once, however many dicts refer to it."""
        return self.load()


class Unfinished:
    """An object that a later BUILD completes."""

    value: Any = None

    def build(self, state: Any) -> None:
        self.value = state


class Record(Unfinished):
    """Stands in for a dataclass. As a value it becomes a dict of its fields; as a key it stays."""


@dataclass
class UserObject:
    """A class that the user allowed, or an instance of one."""

    value: Any


@dataclass(frozen=True)
class Named:
    """A global that a pickle named, and what calling it means here."""

    name: str
    call: Callable[..., Any] | None = None


class _Dtype(Unfinished):
    def __init__(self, code: Any, align: Any = False, copy: Any = True) -> None:
        if re.fullmatch(r"[OVMm]\d{1,7}", code):
            raise NotImplementedError(f"it holds an array of objects, records or dates ({code})")
        if not re.fullmatch(rf"[{limits.ARRAY_KINDS}]\d{{1,7}}", code):
            raise ValueError(f"an array has the unknown type {code[:20]!r}")
        self.value = np.dtype(code)

    def build(self, state: Any) -> None:
        if state[1] == ">":
            self.value = self.value.newbyteorder(">")


class _Array(Unfinished):
    def __init__(self, *_placeholder: Any) -> None:
        pass

    def build(self, state: Any) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _tensor(data, dtype, shape, "F" if fortran else "C")


def checked_shape(shape: Any) -> tuple[int, ...]:
    if (
        type(shape) not in (tuple, list)
        or len(shape) > limits.MAX_AXES
        or not set(map(type, shape)) <= {int}
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) >= 1 << 48
    ):
        raise ValueError("an array has an impossible shape")
    return tuple(shape)


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, _Dtype):
        raise ValueError("an array has no type")
    return dtype.value


def _raw(data: Any) -> bytes:
    data = data.load() if isinstance(data, Blob) else data
    if not isinstance(data, str | bytes):
        raise ValueError("a value that should be bytes is not")
    return data.encode("latin1") if isinstance(data, str) else data  # Python 2 had only str.


def _tensor(data: Any, dtype: Any, shape: Any, order: Any) -> Tensor:
    stored, shape = _numpy_dtype(dtype), checked_shape(shape)
    name, nbytes = dtype_name(stored), math.prod(shape) * stored.itemsize
    if not stored.itemsize:
        raise ValueError("an array has items of no size")

    def decode() -> Array:
        return np.frombuffer(_raw(data), stored).reshape(shape, order=order)

    if not isinstance(data, Blob):
        return ArrayTensor(decode(), name)
    is_raw = data.encoding in (None, "latin1")
    if not nbytes <= data.size <= nbytes * (1 if is_raw else 2):
        raise ValueError(f"an array of shape {list(shape)} has {data.size:,} bytes")
    if is_raw and order == "C" and stored.isnative:
        return FileTensor(data.file, data.offset, name, shape)

    def decode_late() -> Array:
        try:
            return decode()
        except (ValueError, TypeError) as error:
            raise data.file.damaged(f"the array at byte {data.offset:,} is malformed") from error

    source = FileTensor(data.file, data.offset, "uint8", (data.size,))
    return ComputedTensor(name, shape, decode_late, [source], may_fail=True)


def _scalar(dtype: Any, data: Any) -> Any:
    stored = _numpy_dtype(dtype)
    return np.frombuffer(_raw(data), stored)[0] if stored.itemsize else stored.type()


def _encode(text: Any, encoding: Any) -> bytes | Blob:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are spelled in an unknown encoding")
    if isinstance(text, Blob):
        return Blob(text.file, text.offset, text.size, text.encoding, as_latin1=True)
    return _raw(text)


def _static_tensor(expression: Any, scope: Any) -> Any:
    """Paddle stores a static tensor as `eval('data', {'data': array})`. Nothing is evaluated."""
    if expression != "data" or list(scope) != ["data"] or not isinstance(scope["data"], _Array):
        raise NotImplementedError("it calls eval, which ppckpt never runs")
    return scope["data"]


def checked_keys(keys: Iterable[Any]) -> list[Any]:
    keys = [key.as_key if type(key) is Blob else key for key in keys]
    if not all(type(key) in (str, Record) or limits.is_plain_key(key) for key in keys):
        raise ValueError("a key is neither a scalar nor a small tuple")
    return keys


def _items(items: Any) -> Any:
    if type(items) not in (list, tuple, set):
        raise ValueError("a container is made from something other than a list")
    return items


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    keys = checked_keys(key for key, _ in _items(pairs))
    return OrderedDict(zip(keys, (value for _, value in pairs)))


FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}


def _defaultdict(factory: Any = None) -> defaultdict[Any, Any]:
    return defaultdict(factory and FACTORIES[factory.name.removeprefix("builtins.")])


_CALLS: dict[str, Callable[..., Any] | None] = {
    "numpy.ndarray": None,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _tensor,
    "_codecs.encode": _encode,
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda counts: Counter(dict.copy(counts)),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda items=(), maxlen=None: deque(_items(items), maxlen),
    "builtins.tuple": lambda items=(): tuple(_items(items)),
    "builtins.set": lambda items=(): set(checked_keys(_items(items))),
    "builtins.frozenset": lambda items=(): frozenset(checked_keys(_items(items))),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.bytes": lambda: b"",
    "builtins.eval": _static_tensor,
    **{f"builtins.{name}": None for name in ("list", "dict", "int", "float")},
}


def canonical_name(module: str, name: str) -> str:
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    name = "int" if (module, name) == ("builtins", "long") else name
    return f"{module.replace('numpy._core.', 'numpy.core.')}.{name}"


_BUILT_IN = {name: Named(name, call) for name, call in _CALLS.items()}


def built_in(name: str) -> Named | None:
    return _BUILT_IN.get(name)


def import_class(module: str, name: str) -> Any:
    """The real class, for a name that the user has allowed."""
    found: Any = importlib.import_module(module.replace("__builtin__", "builtins"))
    for part in name.split("."):
        found = getattr(found, part)
    return found
