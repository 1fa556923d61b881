"""Gives a loader's thread generators of its own, in the place of NumPy's and Python's global ones.

Without workers, Paddle loads in a thread while the main thread trains. If both drew from the global
generators, each would get numbers that depend on timing. So inside `redirected()`, a thread that
has `ThreadGenerators` in force finds their methods under `random.X` and `np.random.X`. Every other
thread finds what it always did.
"""

import contextlib
import ctypes
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import paddle

# Paddle's generator is in C++, and cannot be redirected. These operations draw from it.
_PADDLE_DRAWS = (
    "bernoulli binomial dirichlet dropout exponential_ gaussian gaussian_inplace_ multinomial "
    "poisson randint random_ randperm standard_gamma uniform uniform_inplace_"
)
_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state")
_WORDS = 624  # In a Mersenne Twister. Its position is at their end until its first draw.

SHARED_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"])


class _Thread(threading.local):
    generators: "ThreadGenerators | None" = None


_thread = _Thread()
_draw_was_seen = False


class ThreadGenerators:
    """A generator of Python's and one of NumPy's, which give what the global ones would.

    Args:
        before_paddle_draw: Called in the thread before it draws from Paddle's generator.
    """

    def __init__(self, before_paddle_draw: Callable[[], object] = lambda: None) -> None:
        self.python, self.numpy = random.Random(0), np.random.RandomState(0)
        self.before_paddle_draw = before_paddle_draw

    def seed(self, seed: int) -> None:
        self.python.seed(seed)
        self.numpy.seed(seed)

    def adopt_thread(self) -> None:
        """Put them in force for the rest of this thread's life."""
        _thread.generators = self

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        earlier, _thread.generators = _thread.generators, self
        try:
            yield
        finally:
            _thread.generators = earlier


def are_in_force() -> bool:
    return _thread.generators is not None


def shared_were_drawn_unseen() -> bool:
    """Say whether something has drawn from the global generators in a way that is not redirected.

    SciPy does, since it holds NumPy's generator itself. The answer covers the time since they were
    last seeded. After a draw that was seen, as a step's own is, it cannot be told and is False.
    """
    global _draw_was_seen
    if _draw_was_seen:
        _draw_was_seen = False
        return False
    python, numpy = SHARED_GENERATORS
    return python.getstate()[1][-1] != _WORDS or _position_of(numpy._bit_generator) != _WORDS


def _position_of(generator: Any) -> int | None:
    """Read the counter that follows the words. `get_state` would take longer than the seeding."""
    if not isinstance(generator, np.random.MT19937):
        return None
    return ctypes.c_int.from_address(generator.ctypes.state_address + 4 * _WORDS).value


def forget_seen_draws() -> None:
    global _draw_was_seen
    _draw_was_seen = False


class _Redirection:
    """Redirects for as long as any loader needs it. Libraries cannot pickle such a module."""

    def __init__(self) -> None:
        self._users = 0
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._install()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _install(self) -> None:
        for module, name, source, function in _imported_functions(len(sys.modules)):
            if vars(module).get(name) is vars(source)[function]:
                self._undo.callback(setattr, module, name, vars(module)[name])
                setattr(module, name, functools.partial(_call_by_name, source, function))
        for module, kind in _module_classes().items():
            self._undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = kind


redirected = _Redirection()


def _call_by_name(module: ModuleType, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def _functions_of(module: ModuleType) -> list[str]:
    """List the functions of `random` or `np.random` that stand for a generator's methods."""
    kind = random.Random if module is random else np.random.RandomState
    return [name for name in module.__all__ if hasattr(kind, name)]


@functools.lru_cache(maxsize=1)
def _imported_functions(module_count: int) -> list[tuple[ModuleType, str, ModuleType, str]]:
    """Find each `from random import shuffle`, as the module, its name for it, and the origin.

    The search is made again only when more modules have been imported.
    """
    origins = {
        id(vars(source)[name]): (source, name)
        for source in (random, np.random)
        for name in _functions_of(source)
    }
    found = []
    for module_name, module in list(sys.modules.items()):
        is_origin = module is random or module_name.startswith("numpy.random")
        if type(module) is ModuleType and not is_origin:
            for name, value in list(vars(module).items()):
                if id(value) in origins:
                    found.append((module, name, *origins[id(value)]))
    return found


@functools.cache
def _module_classes() -> dict[ModuleType, type[ModuleType]]:
    """Make a class for each module, whose properties look a function up by thread."""
    operations = paddle._C_ops
    lookups = {
        random: (_functions_of(random), functools.partial(_look_up_method, "python")),
        np.random: (_functions_of(np.random), functools.partial(_look_up_method, "numpy")),
        operations: (vars(operations).keys() & _PADDLE_DRAWS.split(), _look_up_operation),
    }
    return {
        module: type("module", (ModuleType,), {name: _property(look_up, name) for name in names})
        for module, (names, look_up) in lookups.items()
    }


def _property(look_up: Any, name: str) -> property:
    def assign(module: ModuleType, value: Any) -> None:
        vars(module)[name] = value

    return property(functools.partial(look_up, name), assign)


def _look_up_method(generator: str, name: str, module: ModuleType) -> Any:
    global _draw_was_seen
    if _thread.generators is not None:
        return getattr(getattr(_thread.generators, generator), name)
    if name not in _NOT_DRAWS:
        _draw_was_seen = True
    return vars(module)[name]


def _look_up_operation(name: str, module: ModuleType) -> Any:
    if _thread.generators is not None:
        _thread.generators.before_paddle_draw()
    return vars(module)[name]
