"""What a hook needs of a trainer's function, and the only ways in which it reaches that."""

import dis
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import wrapt

from ppckpt.hooks.frames import Variables

# Takes the function's variables and the arguments of `range` or `enumerate`, and gives the items.
LoopItems = Callable[..., Any]


@dataclass(frozen=True)
class Contract:
    """The names in one function of a trainer on which a hook depends. Each field lists words.

    A hook asks `unmet` first, and stays off if anything is missing. It then reaches the function
    through the other methods, which refuse a name that is not declared here.

    Attributes:
        arguments: Parameters that the hook reads or replaces.
        variables: Other local variables that it reads or writes.
        optional: Variables that only some versions have. Each maps to another name, whose use
            shows that this version must have the variable.
        globals: Globals of the function's module that the hook reads or replaces.
        attributes: Attributes of the trainer's object that it reads or writes.
        loops: For each `for target in builtin(...)` that it takes over, the builtin.
        tested: The fingerprints of the versions of the function that ppckpt was tested with.
    """

    arguments: str = ""
    variables: str = ""
    optional: Mapping[str, str] = field(default_factory=dict)
    globals: str = ""
    attributes: str = ""
    loops: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    tested: str = ""

    def unmet(self, function: Any, owner: Any = None) -> str | None:
        """Say why the hook cannot work with a function (or code), if it cannot."""
        if not isinstance(function, CodeType) and not _can_copy(function):
            return f"{getattr(function, '__name__', function)} is not a plain function"
        code = _code_of(function)
        where = f"{code.co_name}() in {code.co_filename}"
        if missing := self._missing_names(code, owner):
            return f"{where} has no {', '.join(missing)}"
        for target, builtin in self.loops.items():
            if _loop_line(code, builtin, target) is None:
                return f"{where} has no `for {target} in {builtin.__name__}`"
        if assigned := _names_used_by(code, "STORE_GLOBAL") - set(self.globals.split()):
            return f"{where} keeps state in the global {', '.join(sorted(assigned))}"
        return None

    def is_tested(self, function: Any) -> bool:
        return fingerprint(function) in self.tested.split()

    def variables_in(self, frame: FrameType) -> Variables:
        declared = [*self.arguments.split(), *self.variables.split(), *self.optional, *self.loops]
        return Variables(frame, declared)

    def attributes_of(self, owner: Any) -> Any:
        """Return a view of the trainer's object that has only the declared attributes."""
        return _Attributes(owner, self.attributes.split())

    def other_attributes(self, owner: Any) -> dict[str, Any]:
        """Return the attributes that are not declared, to look for state in them."""
        declared = self.attributes.split()
        return {name: value for name, value in vars(owner).items() if name not in declared}

    def global_of(self, function: Any, name: str) -> Any:
        self._check_global(name)
        return inspect.unwrap(function).__globals__[name]

    def copy(
        self,
        function: Any,
        loops: Mapping[str, LoopItems] | None = None,
        builtins: Mapping[str, Any] | None = None,
        **replaced: Any,
    ) -> Any:
        """Return a copy of the function with globals of its own, some of them `replaced`.

        The function's module stays as it is, so other callers and other threads see no change.
        `loops` gives the items for each loop's target, and `builtins` are another contract's
        `loop_builtins`.
        """
        for name in replaced:
            self._check_global(name)
        builtins = {**(builtins or {}), **self.loop_builtins(function, loops or {})}
        return _copy(function, replaced | builtins)

    def loop_builtins(self, function: Any, loops: Mapping[str, LoopItems]) -> dict[str, Any]:
        """Return a `range` or an `enumerate` for each target, that gives that loop other items."""
        code = _code_of(function)
        return {
            self.loops[target].__name__: self._loop_builtin(code, target, items)
            for target, items in loops.items()
        }

    def _loop_builtin(self, code: CodeType, target: str, items: LoopItems) -> Callable[..., Any]:
        builtin = self.loops[target]
        line = _loop_line(code, builtin, target)

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe(1)
            if frame.f_code is code and frame.f_lineno == line:
                return items(self.variables_in(frame), *args, **kwargs)
            return builtin(*args, **kwargs)

        return stand_in

    def _missing_names(self, code: CodeType, owner: Any) -> list[str]:
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        variables = {*code.co_varnames, *code.co_cellvars}
        mentioned = {*variables, *code.co_names}
        needed = self.variables.split()
        needed += [name for name, sign in self.optional.items() if sign in mentioned]
        global_names = _names_used_by(code, "LOAD_GLOBAL")
        attributes = _names_used_by(code, "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        attributes |= set(getattr(owner, "__dict__", ()))
        return [
            *(name for name in self.arguments.split() if name not in parameters),
            *(name for name in needed if name not in variables),
            *(name for name in self.globals.split() if name not in global_names),
            *(name for name in self.attributes.split() if name not in attributes),
        ]

    def _check_global(self, name: str) -> None:
        if name not in self.globals.split():
            raise LookupError(f"The hook's contract does not declare the global {name}.")


def fingerprint(function: Any) -> str | None:
    """Return a digest of a function's source, apart from its spacing. None if it has no source."""
    code = _code_of(function)
    # inspect.getsource would take a second to search all modules for the code's.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if not lines:
        return None
    source = "".join(inspect.getblock(lines))
    return hashlib.sha256("".join(source.split()).encode()).hexdigest()[:8]


class _Attributes:
    def __init__(self, owner: Any, names: list[str]) -> None:
        vars(self).update(_owner=owner, _names=names)

    def __getattr__(self, name: str) -> Any:
        self._check(name)
        return getattr(self._owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check(name)
        setattr(self._owner, name, value)

    def _check(self, name: str) -> None:
        if name not in self._names:
            raise LookupError(f"The hook's contract does not declare the attribute {name}.")


class _Globals(dict[str, Any]):
    """A copy of a module's globals, apart from its plain values, which may change later."""

    def __init__(self, module_globals: dict[str, Any], replaced: Mapping[str, Any]) -> None:
        super().__init__()
        self._module_globals = module_globals
        for name, value in list(module_globals.items()):
            if name.startswith("__") or callable(value) or isinstance(value, ModuleType):
                self[name] = value
        self.update(replaced)

    def __missing__(self, name: str) -> Any:
        return self._module_globals[name]


def _without_hooks(function: Any) -> Any:
    while isinstance(function, wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper):
        function = function.__wrapped__
    return function


def _can_copy(function: Any) -> bool:
    """A decorated function can be copied if the decorator holds it in a closure, as most do."""
    function = _without_hooks(function)
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return True
    return any(_holds(cell, inner) for cell in function.__closure__ or ()) and _can_copy(inner)


def _copy(function: Any, replaced: Mapping[str, Any]) -> Any:
    function = _without_hooks(function)
    namespace, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        inner_copy = CellType(_copy(inner, replaced))
        closure = tuple(inner_copy if _holds(cell, inner) else cell for cell in closure)
    else:
        namespace = _Globals(namespace, replaced)
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False


def _code_of(function: Any) -> CodeType:
    return function if isinstance(function, CodeType) else inspect.unwrap(function).__code__


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _names_used_by(code: CodeType, *operations: str) -> set[str]:
    return {each.argval for each in _instructions(code) if each.opname in operations}


def _loop_line(code: CodeType, builtin: Callable[..., Any], target: str) -> int | None:
    """Return the line of the first `for target[, ...] in builtin(...)`, if there is one."""
    lines = (line for name, line in _loops_over(code, builtin) if name == target)
    return next(lines, None)


def _loops_over(code: CodeType, builtin: Callable[..., Any]) -> Iterator[tuple[str, int]]:
    """Yield the first target and the line of each `for` that begins with a call of the builtin."""
    line = call_line = None
    in_loop_head = False
    line_starts = dict(dis.findlinestarts(code))
    for instruction in _instructions(code):
        line = line_starts.get(instruction.offset, line)
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == builtin.__name__:
            call_line, in_loop_head = line, False
        elif instruction.opname == "FOR_ITER":
            in_loop_head = True
        elif instruction.opname.startswith("STORE_"):
            names = instruction.argval  # Newer Pythons fuse two stores.
            if in_loop_head and call_line:
                yield (names[0] if isinstance(names, tuple) else names), call_line
            call_line, in_loop_head = None, False
