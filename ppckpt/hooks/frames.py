"""Reads and writes the variables of a trainer's running function."""

import contextlib
import copy
import ctypes
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any


def trainers_frame() -> FrameType:
    """Return the frame of the trainer's code that called a hook."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ppckpt.", "wrapt.")):
        frame = frame.f_back
    return frame


class Variables:
    """Some local variables of a running function. Trainers keep their best metric nowhere else.

    Only the given names can be read or written, so a hook cannot come to depend on a variable
    that its contract does not check.
    """

    def __init__(self, frame: FrameType, names: Collection[str]) -> None:
        self._frame = frame
        self._names = names

    def get(self, name: str, default: Any = None) -> Any:
        """Return a variable's value, or `default` while it has none."""
        self._check([name])
        with self._locals() as variables:
            return variables.get(name, default)

    def only(self, *names: str) -> "Variables":
        """Return a view of fewer variables, to save and restore them."""
        self._check(names)
        return Variables(self._frame, names)

    def others(self) -> dict[str, Any]:
        """Return the variables that are not among the names, to look for state in them."""
        with self._locals() as variables:
            return {name: value for name, value in variables.items() if name not in self._names}

    def state_dict(self) -> dict[str, Any]:
        with self._locals() as variables:
            return {name: copy.copy(variables[name]) for name in self._names if name in variables}

    def set_state_dict(self, values: Mapping[str, Any]) -> None:
        self._check(values)
        with self._locals() as variables:
            variables.update(values)
            if sys.version_info < (3, 13):  # Until then, f_locals is a copy. Debuggers do this too.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)

    def _check(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._names:
                raise LookupError(f"The hook's contract does not declare the variable {name}.")

    @contextlib.contextmanager
    def _locals(self) -> Iterator[Any]:
        variables = self._frame.f_locals
        yield variables
        is_copy = isinstance(variables, dict) and variables is not self._frame.f_globals
        if is_copy and sys.gettrace() is None:
            variables.clear()  # It would keep this step's tensors alive.


class Entries:
    """Some entries of a dict, or all of them, as something to save and restore."""

    def __init__(self, holder: dict[str, Any], *names: str) -> None:
        self._holder = holder
        self._names = names or tuple(holder)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._holder[name] for name in self._names if name in self._holder}

    def set_state_dict(self, values: Mapping[str, Any]) -> None:
        self._holder.update(values)
