"""The `extras` argument, as a flat table of objects that each save and load themselves."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ppckpt.data import streams
from ppckpt.errors import ConfigError
from ppckpt.runtime.live import dygraph, is_paddle_tensor
from ppckpt.runtime.wrappers import is_optimizer


def flatten_extras(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each extra with its name. An object with state inside a dict is named `dict.key`."""
    for name, extra in given.items():
        if extra is None:
            continue
        extra = streams.resumable(extra)
        is_named = isinstance(name, str) or bool(prefix)
        if is_named and (_is_stateful(extra) or is_optimizer(extra)):
            yield f"{prefix}{name}", extra
        elif is_named and isinstance(extra, MutableMapping):
            stateful = {key: value for key, value in extra.items() if _is_stateful(value)}
            yield from flatten_extras(stateful, f"{prefix}{name}.")
            yield f"{prefix}{name}", PlainDict(extra)
        else:
            raise ConfigError(
                f"extras[{name!r}] is of type {type(extra).__name__}. An extra needs a string for "
                "a name, and is a dict or has state_dict(), and set_state_dict() or "
                "load_state_dict(). Put plain values into a dict, and pass that."
            )


def loader_of(extra: Any) -> Any:
    """The method that takes an extra's `state_dict()` back, or None."""
    return getattr(extra, "set_state_dict", None) or getattr(extra, "load_state_dict", None)


def as_given(extra: Any) -> Any:
    """The user's own object behind an extra."""
    return extra.values if isinstance(extra, PlainDict) else extra


class PlainDict:
    """A dict as an extra. It is changed in place, since the loop goes on using it."""

    def __init__(self, values: MutableMapping[Any, Any]) -> None:
        self.values = values

    def state_dict(self) -> dict[Any, Any]:
        return {key: value for key, value in self.values.items() if not _is_stateful(value)}

    def set_state_dict(self, saved: Mapping[Any, Any]) -> None:
        for key in self.state_dict().keys() - saved.keys():
            del self.values[key]
        for key, value in saved.items():
            old: Any = self.values.get(key)
            if isinstance(old, dict) and isinstance(value, dict):
                PlainDict(old).set_state_dict(value)
            elif _can_copy_into(old, value):
                with dygraph():
                    old.copy_(value, True)
            else:
                self.values[key] = value


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and bool(loader_of(value))


def _can_copy_into(old: Any, new: Any) -> bool:
    are_tensors = is_paddle_tensor(old) and is_paddle_tensor(new)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)
