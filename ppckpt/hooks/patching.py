"""Routes a suite's calls to our hooks, without changing its source."""

import inspect
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

logger = logging.getLogger("ppckpt")


def wrap(module: ModuleType, path: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of a function or method to `wrapper(original, *args, **kwargs)`."""
    try:
        owner, name, original = wrapt.resolve_path(module, path)
    except AttributeError:
        logger.warning("ppckpt: %s has no %s, so the hook on it is off.", module.__name__, path)
        return

    def call(bound: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if instance is not None:
            args = (instance, *args)
        return wrapper(original, *args, **kwargs)

    wrapped = wrapt.FunctionWrapper(original, call)
    setattr(owner, name, wrapped)
    # A notebook or the module's package may have imported the function by name already.
    for importer in ("__main__", module.__package__ or ""):
        namespace = getattr(sys.modules.get(importer), "__dict__", {})
        namespace.update({name: wrapped for name, value in namespace.items() if value is original})


def is_hooked(function: Any) -> bool:
    return isinstance(function, wrapt.FunctionWrapper)


def arguments_of(function: Any, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Return a call's arguments by name, with the defaults filled in."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def first_arguments(args: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """Return a call's first positional arguments, with None for those that it lacks."""
    return (args + (None,) * count)[:count]


class Overlay:
    """An object, such as a module, with some attributes replaced."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
