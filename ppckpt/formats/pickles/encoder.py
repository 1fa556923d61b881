"""Turns a value into pickle opcodes, leaving a gap for each tensor's bytes.

Python's pickler would copy each array, and under NumPy 2 it writes names that NumPy 1 cannot read.
"""

from __future__ import annotations

import functools
import itertools
import pickle as op
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ppckpt.errors import SaveError
from ppckpt.formats.checksums import BLOCK_BYTES
from ppckpt.formats.pickles import limits
from ppckpt.formats.pickles.allowed import FACTORIES
from ppckpt.tensors import ArrayTensor, Shape, Tensor, storage_dtype
from ppckpt.tensors import lazy_numpy as np

# Protocol 2 spells bytes as text, which takes several copies. Past this many, 4 takes over.
_PROTOCOL_2_BYTES = 256 << 10
# From this many on, strings are taken for a model's keys, which the next save will repeat.
_MANY_TEXTS = 64
_text_header = struct.Struct("<cI").pack


@dataclass(frozen=True)
class Encoded:
    """A pickle's opcodes, between PROTO and STOP. Tensor `i` stands after `opcodes[i]`."""

    protocol: int
    opcodes: list[bytes]
    tensors: list[Tensor]
    block_bytes: int = BLOCK_BYTES  # Smaller blocks suit a file that is read in parts.


def encode(
    value: Any, what: str, *, protocol: int = 4, convert: Callable[[Any], Any] | None = None
) -> Encoded:
    """Encode plain data, or raise `SaveError` for what the reader would refuse.

    `convert` gets each value of an unknown type, and returns it or something to store instead.
    `what` names the value in errors. A value with large arrays gets protocol 4 even if `protocol`
    is 2, so that they can be streamed.
    """
    encoder = _Encoder(protocol, convert)
    try:
        encoder.add(value, 0)
    except _RefusedError as error:
        where = "".join(f"[{key!r}]" for key in reversed(error.path[-8:]))
        raise SaveError(
            f"{what}{where} cannot be saved: {error}. Convert it to numbers, strings, arrays, "
            "lists or dicts."
        ) from None
    return Encoded(encoder.protocol, [*encoder.opcodes, bytes(encoder.out)], encoder.tensors)


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return _text_header(op.BINUNICODE, len(data)) + data


def _texts(values: Iterable[str]) -> list[bytes]:
    values = tuple(values)
    return _repeated_texts(values) if len(values) >= _MANY_TEXTS else list(map(text, values))


@functools.lru_cache(maxsize=16)
def _repeated_texts(values: tuple[str, ...]) -> list[bytes]:
    return list(map(text, values))


def _integer(value: int) -> bytes:
    if -(1 << 31) <= value < 1 << 31:
        return op.BININT + struct.pack("<i", value)
    size = value.bit_length() // 8 + 1
    if size > limits.MAX_INT_BYTES:
        raise _RefusedError(f"an integer has more than {limits.MAX_INT_BYTES} bytes")
    return op.LONG4 + struct.pack("<i", size) + value.to_bytes(size, "little", signed=True)


def _global(module: str, name: str) -> bytes:
    return op.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return op.MARK + b"".join(items) + op.TUPLE


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + op.REDUCE


def _bytes(value: bytes, protocol: int) -> bytes:
    if protocol > 2:
        return _bytes_header(len(value)) + value
    return _call("_codecs", "encode", text(value.decode("latin1")), text("latin1"))


def _bytes_header(size: int) -> bytes:
    if size < 1 << 32:
        return op.BINBYTES + struct.pack("<I", size)
    return op.BINBYTES8 + struct.pack("<Q", size)


def _dtype(dtype: np.dtype[Any]) -> bytes:
    sized = dtype.kind in "SU"
    layout = (dtype.itemsize, dtype.alignment, 8 * (dtype.kind == "U")) if sized else (-1, -1, 0)
    state = _tuple(_integer(3), text(dtype.str[0]), op.NONE * 3, *map(_integer, layout))
    return _call("numpy", "dtype", text(dtype.str[1:]), op.NEWFALSE, op.NEWTRUE) + state + op.BUILD


def _array_start(dtype: str, shape: Shape, protocol: int) -> bytes:
    empty = (_global("numpy", "ndarray"), _tuple(_integer(0)), _bytes(b"b", protocol))
    state = _integer(1) + _tuple(*map(_integer, shape)) + _dtype(storage_dtype(dtype))
    return _call("numpy.core.multiarray", "_reconstruct", *empty) + op.MARK + state + op.NEWFALSE


def array_header(dtype: str, shape: Shape, nbytes: int) -> bytes:
    """The opcodes that come before a tensor's bytes; `ARRAY_END` follows them."""
    return _array_start(dtype, shape, 4) + _bytes_header(nbytes)


ARRAY_END = op.TUPLE + op.BUILD


class _RefusedError(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.path: list[Any] = []


class _Encoder:
    def __init__(self, protocol: int, convert: Callable[[Any], Any] | None) -> None:
        self.protocol = protocol
        self.convert = convert
        self.out = bytearray()
        self.opcodes: list[bytes] = []
        self.tensors: list[Tensor] = []
        # Room is left for the several values that the reader counts for one of ours.
        self.budget = limits.MAX_VALUES // 2
        self.inline_bytes = 0

    def add(self, value: Any, depth: int) -> None:
        self.spend(1)
        kind = type(value)
        if kind is str:
            self.out += text(value)
        elif isinstance(value, Tensor):
            self.add_tensor(value)
        elif value is None:
            self.out += op.NONE
        elif kind is bool:
            self.out += op.NEWTRUE if value else op.NEWFALSE
        elif kind is int:
            self.out += _integer(value)
        elif kind is float:
            self.out += op.BINFLOAT + struct.pack(">d", value)
        elif kind is bytes:
            self.spend(2)
            self.out += _bytes(value, self.protocol_for(len(value)))
        elif kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            self.add_numpy(value)
        elif depth >= limits.MAX_DEPTH:
            raise _RefusedError(f"it contains itself, or is nested over {limits.MAX_DEPTH} deep")
        elif not self.add_container(value, depth + 1):
            converted = self.convert(value) if self.convert else value
            if converted is value:
                if kind is defaultdict:
                    raise _RefusedError(
                        f"a defaultdict's factory must be one of {', '.join(FACTORIES)}, since any "
                        "other would run code when it is read back"
                    )
                name = f"{kind.__module__}.{kind.__qualname__}"
                raise _RefusedError(f"reading a {name} back would run code")
            self.add(converted, depth)

    def spend(self, values: int) -> None:
        self.budget -= values
        if self.budget < 0:
            raise _RefusedError("there are too many separate values; an array holds any number")

    def protocol_for(self, nbytes: int) -> int:
        self.inline_bytes += nbytes
        if self.inline_bytes > _PROTOCOL_2_BYTES:
            self.protocol = 4  # What is encoded already means the same in it.
        return self.protocol

    def add_numpy(self, value: Any) -> None:
        if value.dtype.kind not in limits.ARRAY_KINDS or value.dtype.isbuiltin == 2:
            raise _RefusedError(f"NumPy values of type {value.dtype} are not supported")
        if isinstance(value, np.ndarray):
            return self.add_tensor(ArrayTensor(value))
        self.spend(8)
        data = _bytes(value.tobytes()[: value.dtype.itemsize], self.protocol)
        self.out += _call("numpy.core.multiarray", "scalar", _dtype(value.dtype), data)

    def add_tensor(self, tensor: Tensor) -> None:
        if self.protocol == 2 and self.protocol_for(tensor.nbytes) == 2:
            self.spend(16)
            data = b"".join(chunk.tobytes() for chunk in tensor.chunks())
            self.out += _array_start(tensor.dtype, tensor.shape, 2) + _bytes(data, 2) + ARRAY_END
        else:
            self.opcodes.append(bytes(self.out))
            self.out.clear()
            self.tensors.append(tensor)

    def add_container(self, value: Any, depth: int) -> bool:
        """Encode a container of a known type. Returns False for any other value."""
        kind = type(value)
        self.spend(3)
        if kind is dict:
            self.add_pairs(op.EMPTY_DICT, value, depth)
        elif kind is OrderedDict:
            self.add_pairs(_call("collections", "OrderedDict"), value, depth)
        elif kind is Counter:
            self.add_pairs(_call("collections", "Counter", op.EMPTY_DICT), value, depth)
        elif kind is defaultdict and value.default_factory in FACTORIES.values():
            factory = _global("builtins", value.default_factory.__name__)
            self.add_pairs(_call("collections", "defaultdict", factory), value, depth)
        elif kind is list:
            self.add_items(op.EMPTY_LIST, value, op.APPENDS, depth)
        elif kind is tuple:
            self.add_items(b"", value, op.TUPLE, depth)
        elif kind is deque:
            maxlen = op.NONE if value.maxlen is None else _integer(value.maxlen)
            start = _call("collections", "deque", op.EMPTY_TUPLE, maxlen)
            self.add_items(start, value, op.APPENDS, depth)
        elif kind in (set, frozenset):
            self.check_keys(value)
            start = _global("builtins", kind.__name__)
            self.add_items(start, value, op.TUPLE + op.TUPLE1 + op.REDUCE, depth)
        elif kind is complex:
            start = _global("builtins", "complex")
            self.add_items(start, (value.real, value.imag), op.TUPLE + op.REDUCE, depth)
        else:
            return False
        return True

    def check_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(key) is not str and not limits.is_plain_key(key):
                raise _RefusedError(f"the key {key!r} is neither a scalar nor a small tuple")

    def add_pairs(self, start: bytes, pairs: dict[Any, Any], depth: int) -> None:
        self.out += start + op.MARK
        self.spend(len(pairs))
        if set(map(type, pairs)) != {str}:
            self.check_keys(pairs)
            for key, value in pairs.items():
                self.add(key, depth)
                self.add_at(key, value, depth)
        elif set(map(type, pairs.values())) == {str}:  # A name table.
            both = zip(_texts(pairs), _texts(pairs.values()))
            self.out += b"".join(itertools.chain.from_iterable(both))
        else:
            out, opcodes, tensors = self.out, self.opcodes, self.tensors
            for encoded_key, (key, value) in zip(_texts(pairs), pairs.items()):
                if not out and isinstance(value, Tensor):  # Straight after a streamed tensor.
                    opcodes.append(encoded_key)
                    tensors.append(value)
                else:
                    out += encoded_key
                    self.add_at(key, value, depth)
        self.out += op.SETITEMS

    def add_items(self, start: bytes, items: Iterable[Any], end: bytes, depth: int) -> None:
        self.out += start + op.MARK
        for index, value in enumerate(items):
            self.add_at(index, value, depth)
        self.out += end

    def add_at(self, key: Any, value: Any, depth: int) -> None:
        try:
            self.add(value, depth)
        except _RefusedError as error:
            error.path.append(key)
            raise
