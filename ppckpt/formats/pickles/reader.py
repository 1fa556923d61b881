"""The one pickle reader. It walks the opcodes, steps over tensor data and runs no code."""

import codecs
import functools
import pickle as op
import re
import struct
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ppckpt.errors import CheckpointError
from ppckpt.formats.errors import UnsupportedError, unsupported
from ppckpt.formats.pickles import allowed, limits
from ppckpt.formats.pickles.allowed import Blob, Named, Unfinished, UserObject
from ppckpt.formats.pickles.finishing import Budget, finished
from ppckpt.storage import File
from ppckpt.tensors.trees import materialize

_WINDOW = 8 << 10
_LONG_BYTES = 256
_LONG_TEXT = 4 << 10
_SET_COST = 4  # An empty set takes the memory of four dicts.
_BYTES = frozenset({str, bytes})
_COLLECTIONS = (list, tuple, dict, set)

_MEMOIZE, _BINGET, _BININT1, _BINUNICODE = op.MEMOIZE + op.BINGET + op.BININT1 + op.BINUNICODE
_CONSTANTS = {op.NONE: None, op.NEWTRUE: True, op.NEWFALSE: False, op.EMPTY_TUPLE: ()}
_NUMBERS = {op.BININT: "<i", op.BININT2: "<H", op.BINFLOAT: ">d"}
_STRINGS = {  # The format of the length, and the encoding of what follows.
    op.SHORT_BINUNICODE: ("<B", "utf-8"),
    op.BINUNICODE: ("<I", "utf-8"),
    op.BINUNICODE8: ("<Q", "utf-8"),
    op.SHORT_BINSTRING: ("<B", "latin1"),
    op.BINSTRING: ("<I", "latin1"),
    op.SHORT_BINBYTES: ("<B", None),
    op.BINBYTES: ("<I", None),
    op.BINBYTES8: ("<Q", None),
    op.BYTEARRAY8: ("<Q", None),
}

_RECONSTRUCT: Any = allowed.built_in("numpy.core.multiarray._reconstruct")
_LENGTH = re.compile(rb"K.|M..|J...[\0-\x7f]", re.DOTALL)
# How protocol 4 starts each array after a file's first. This is most of a state dict.
_ARRAY_START = re.compile(
    rb"h.h(.)K\0\x85\x94h(.)\x87\x94R\x94"  # _reconstruct(ndarray, (0,), b"b")
    rb"\(K\x01((?:%b)\x85|(?:%b){2}\x86|(?:%b){3}\x87|\((?:%b){4,8}t)\x94"  # (1, shape,
    rb"(h.|j....)\x89" % ((_LENGTH.pattern,) * 4),  # dtype, False,
    re.DOTALL,
)


def read_pickle(
    file: File,
    *,
    allow: Collection[str] = (),
    stand_ins: Mapping[str, Callable[..., Any] | str] | None = None,
    persistent: Callable[[Any], Any] | None = None,
    data_size: int | None = None,
) -> Any:
    """Return a pickle's value, with a lazy `Tensor` in place of each array.

    `allow` names classes that the user trusts: these are imported and run. `stand_ins` adds a
    format's own globals; an `Unfinished` that one returns is given the object's state, and a string
    takes the place of a global that is only a constant. `persistent` resolves persistent ids.
    `data_size` is the size of the tensor data, if that lies outside `file`.
    """
    machine = _Machine(file, allow, stand_ins or {}, persistent, data_size or 0)
    try:
        return finished(machine.run(), machine.budget)
    except (CheckpointError, MemoryError):
        raise
    except NotImplementedError as error:
        raise unsupported(file.name, error) from error
    except Exception as error:
        cause = error if type(error) is ValueError else "the pickle is malformed"
        raise file.damaged(f"{cause} (near byte {machine.offset:,})") from error


class _Machine:
    """The stack machine that pickle opcodes drive. It reads the file through a small window."""

    def __init__(
        self,
        file: File,
        allow: Collection[str],
        stand_ins: Mapping[str, Callable[..., Any] | str],
        persistent: Callable[[Any], Any] | None,
        data_size: int,
    ) -> None:
        self.file = file
        self.allow = allow
        self.stand_ins = stand_ins
        self.persistent = persistent
        self.window, self.window_start, self.at = b"", 0, 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.copies_left = 2 * limits.MAX_VALUES
        self.containers_left = limits.MAX_CONTAINERS
        self.budget = Budget(file.size + data_size)

    @property
    def offset(self) -> int:
        return self.window_start + self.at

    def run(self) -> Any:
        stack, memo, window, at, safe_end = self.stack, self.memo, b"", 0, 0
        for _ in range(limits.MAX_STEPS):
            if at >= safe_end:
                self.at = at
                self.refill(1)
                window, at, safe_end = self.window, 0, len(self.window) - 1
            code = window[at]
            # Most opcodes of a state dict are one of four, which are too short to pay for a call.
            if code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
                at += 1
            elif code == _BINGET:
                value = memo[window[at + 1]]
                if value is _RECONSTRUCT and (match := _ARRAY_START.match(window, at)):
                    self.start_array(match)
                    at = match.end()
                else:
                    stack.append(value)
                    at += 2
            elif code == _BININT1:
                stack.append(window[at + 1])
                at += 2
            elif code == _BINUNICODE and (end := _short_text_end(window, at)):
                stack.append(window[at + 5 : end].decode("utf-8", "surrogatepass"))
                at = end
            elif action := _ACTIONS[code]:
                self.at = at + 1
                action(self)
                window, at, safe_end = self.window, self.at, len(self.window) - 1
            elif code == op.STOP[0] and len(stack) == 1 and not self.marks:
                return stack[0]
            else:
                raise ValueError(f"the pickle has a stray opcode {code:#04x}")
        raise ValueError(f"it has more than {limits.MAX_STEPS:,} opcodes")

    def start_array(self, match: re.Match[bytes]) -> None:
        """Run the opcodes that start an array in one step, rather than one at a time."""
        memo = self.memo
        arguments = (memo[match[1][0]], (0,), memo[match[2][0]])
        array, shape = _RECONSTRUCT.call(*arguments), _shape(match[3])
        for value in (arguments[1], arguments, array, shape):
            memo[len(memo)] = value
        self.marks.append(len(self.stack) + 1)
        self.stack += (array, 1, shape, memo[int.from_bytes(match[4][1:], "little")], False)

    def refill(self, needed: int) -> None:
        if len(self.marks) > 10 * limits.MAX_DEPTH:
            raise ValueError(f"it is nested more than {limits.MAX_DEPTH} deep")
        if max(len(self.stack), len(self.memo)) > limits.MAX_VALUES:
            raise ValueError(f"it has more than {limits.MAX_VALUES:,} values")
        start = self.offset
        self.window = self.file.read(start, max(needed, min(_WINDOW, self.file.size - start)))
        self.window_start, self.at = start, 0

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.window):
            self.refill(size)
        self.at += size
        return self.window[self.at - size : self.at]

    def number(self, layout: str) -> Any:
        if layout == "<B":
            return self.take(1)[0]
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def line(self) -> bytes:
        while (end := self.window.find(b"\n", self.at)) < 0:
            searched, rest = len(self.window) - self.at, self.file.size - self.offset
            if searched >= rest:
                raise ValueError("a line of the pickle has no end")
            self.refill(min(2 * searched + 1, rest))
        return self.take(end + 1 - self.at)[:-1]

    def push_string(self, layout: str, encoding: str | None) -> None:
        size = self.number(layout)
        if size <= (_LONG_TEXT if encoding else _LONG_BYTES):
            data = self.take(size)
            self.stack.append(data.decode(encoding, "surrogatepass") if encoding else data)
            return
        if self.offset + size > self.file.size:
            raise self.file.cut_short(self.offset + size)
        self.stack.append(Blob(self.file, self.offset, size, encoding))
        self.at += size

    def push_long(self, layout: str) -> None:
        size = self.number(layout)
        if size > limits.MAX_INT_BYTES:
            raise ValueError(f"an integer has more than {limits.MAX_INT_BYTES} bytes")
        self.stack.append(int.from_bytes(self.take(size), "little", signed=True))

    def push_container(self, container: Any, cost: int = 1) -> None:
        self.containers_left -= cost
        if self.containers_left < 0:
            raise ValueError(f"it has more than {limits.MAX_CONTAINERS:,} containers")
        self.stack.append(container)

    def pop(self, count: int | None = None) -> list[Any]:
        """The last `count` values, or those since the mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise ValueError("the pickle uses a value that it never made")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def remember(self, index: int) -> None:
        if index >> 32:
            raise ValueError("the pickle is malformed")
        self.memo[index] = self.stack[-1]

    def fill(self, method: str, kinds: Any, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, UserObject):
            target, items = target.value, [self.real(item) for item in items]
        elif not isinstance(target, kinds):
            raise ValueError("the pickle adds to something that is not a container")
        if method == "setitems":
            for key, value in zip(allowed.checked_keys(items[::2]), items[1::2], strict=True):
                target[key] = value
        else:
            getattr(target, method)(allowed.checked_keys(items) if kinds is set else items)

    def push_dict(self, items: list[Any]) -> None:
        self.push_container({})
        self.fill("setitems", dict, items)

    def push_global(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 500:
            raise ValueError("the name of a class is not a short string")
        full = allowed.canonical_name(module, name)
        found: Any = allowed.built_in(full)
        if full in self.stand_ins:
            stand_in = self.stand_ins[full]
            found = stand_in if isinstance(stand_in, str) else Named(full, stand_in)
        elif found is None and full.startswith("torch.nn.modules."):
            raise UnsupportedError(
                f"{self.file.name} holds a whole PyTorch module ({full}). In PyTorch, save its "
                "weights instead: torch.save(model.state_dict(), path)."
            )
        elif found is None and full in self.allow:
            try:
                found = UserObject(allowed.import_class(module, name))
            except (ImportError, AttributeError) as error:
                raise UnsupportedError(
                    f"{self.file.name} needs {full}, which cannot be imported: {error}. "
                    "Install or define it first."
                ) from error
        if found is None:
            raise UnsupportedError(
                f"{self.file.name} names {full!r}, which is not on the allow-list: building it "
                f"could run code. If you trust the file, pass allow=[{full!r}] (--allow on the "
                "command line) or add the name to Global.allow_classes."
            )
        self.stack.append(found)

    def charge(self, arguments: tuple[Any, ...]) -> None:
        """Count a call's arguments against the limits, since a stand-in may copy them."""
        self.copies_left -= len(arguments)
        for argument in arguments:
            if type(argument) is Blob:
                self.budget.bytes -= argument.size
            elif type(argument) in _BYTES:
                self.budget.bytes -= len(argument)
            elif isinstance(argument, _COLLECTIONS):
                self.copies_left -= len(argument)
        if self.copies_left < 0 or self.budget.bytes < 0:
            raise ValueError("it repeats its values far beyond its own size")

    def call(self, *, new: bool) -> None:
        function, arguments = self.pop(2)
        if type(arguments) is not tuple:
            raise ValueError("the arguments of a call are not a tuple")
        self.charge(arguments)
        if isinstance(function, UserObject):
            kind, arguments = function.value, self.real(arguments)
            made = kind.__new__(kind, *arguments) if new else kind(*arguments)
            self.push_container(UserObject(made))
        elif isinstance(function, Named) and function.call is not None:
            self.push_container(function.call(*arguments))
        else:
            raise ValueError("the pickle calls something that is not callable")

    def build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, Unfinished):
            self.charge(state if type(state) is tuple else (state,))
            target.build(state)
        elif isinstance(target, UserObject):
            _set_state(target.value, self.real(state))
        elif not isinstance(target, dict):  # PyTorch hangs version numbers on its OrderedDicts.
            raise ValueError("the pickle sets the state of a plain value")

    def push_persistent(self) -> None:
        if self.persistent is None:
            raise ValueError("the pickle refers to data outside itself")
        self.stack[-1] = self.persistent(self.stack[-1])

    def real(self, value: Any) -> Any:
        """The value with real arrays and no placeholders, as an allowed class expects it."""
        return materialize(finished(value, self.budget))


def _set_state(target: Any, state: Any) -> None:
    if hasattr(target, "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, value in {**(attributes or {}), **(slots or {})}.items():
        object.__setattr__(target, name, value)


@functools.lru_cache(maxsize=1024)
def _shape(opcodes: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(length[1:], "little") for length in _LENGTH.findall(opcodes))


def _short_text_end(window: bytes, at: int) -> int:
    """Where a BINUNICODE ends, or 0 if it is long or leaves the window."""
    size = int.from_bytes(window[at + 1 : at + 5], "little")
    return at + 5 + size if size <= _LONG_TEXT and at + 5 + size <= len(window) else 0


def _text_int(line: bytes) -> int:
    return {b"00": False, b"01": True}[line] if line in (b"00", b"01") else int(line.rstrip(b"L"))


def _actions() -> list[Callable[[_Machine], object] | None]:
    table: dict[bytes, Callable[..., object]] = {
        op.PROTO: lambda m: m.take(1),
        op.FRAME: lambda m: m.take(8),
        op.MARK: lambda m: m.marks.append(len(m.stack)),
        op.POP: lambda m: m.stack.pop(),
        op.POP_MARK: lambda m: m.pop(),
        op.DUP: lambda m: m.stack.append(m.stack[-1]),
        op.LONG1: lambda m: m.push_long("<B"),
        op.LONG4: lambda m: m.push_long("<I"),
        op.EMPTY_LIST: lambda m: m.push_container([]),
        op.EMPTY_DICT: lambda m: m.push_container({}),
        op.EMPTY_SET: lambda m: m.push_container(set(), _SET_COST),
        op.FROZENSET: lambda m: m.push_container(
            frozenset(allowed.checked_keys(m.pop())), _SET_COST
        ),
        op.LIST: lambda m: m.push_container(m.pop()),
        op.DICT: lambda m: m.push_dict(m.pop()),
        op.TUPLE: lambda m: m.push_container(tuple(m.pop())),
        op.TUPLE1: lambda m: m.push_container(tuple(m.pop(1))),
        op.TUPLE2: lambda m: m.push_container(tuple(m.pop(2))),
        op.TUPLE3: lambda m: m.push_container(tuple(m.pop(3))),
        op.APPEND: lambda m: m.fill("extend", list | deque, m.pop(1)),
        op.APPENDS: lambda m: m.fill("extend", list | deque, m.pop()),
        op.ADDITEMS: lambda m: m.fill("update", set, m.pop()),
        op.SETITEM: lambda m: m.fill("setitems", dict, m.pop(2)),
        op.SETITEMS: lambda m: m.fill("setitems", dict, m.pop()),
        op.BINPUT: lambda m: m.remember(m.number("<B")),
        op.LONG_BINPUT: lambda m: m.remember(m.number("<I")),
        op.LONG_BINGET: lambda m: m.stack.append(m.memo[m.number("<I")]),
        op.GLOBAL: lambda m: m.push_global(m.line().decode(), m.line().decode()),
        op.STACK_GLOBAL: lambda m: m.push_global(*m.pop(2)),
        op.REDUCE: lambda m: m.call(new=False),
        op.NEWOBJ: lambda m: m.call(new=True),
        op.BUILD: _Machine.build,
        op.BINPERSID: _Machine.push_persistent,
        # Protocols 0 and 1 spell these as text.
        op.PUT: lambda m: m.remember(int(m.line())),
        op.GET: lambda m: m.stack.append(m.memo[int(m.line())]),
        op.INT: lambda m: m.stack.append(_text_int(m.line())),
        op.LONG: lambda m: m.stack.append(_text_int(m.line())),
        op.FLOAT: lambda m: m.stack.append(float(m.line())),
        op.UNICODE: lambda m: m.stack.append(m.line().decode("raw-unicode-escape")),
        op.STRING: lambda m: m.stack.append(codecs.decode(m.line()[1:-1], "unicode-escape")),
    }
    for code, constant in _CONSTANTS.items():
        table[code] = lambda m, constant=constant: m.stack.append(constant)
    for code, layout in _NUMBERS.items():
        table[code] = lambda m, layout=layout: m.stack.append(m.number(layout))
    for code, (layout, encoding) in _STRINGS.items():
        table[code] = lambda m, layout=layout, encoding=encoding: m.push_string(layout, encoding)
    return [table.get(bytes([code])) for code in range(256)]


_ACTIONS = _actions()
