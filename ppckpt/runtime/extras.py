"""The `extras` argument, as a flat table of objects that each save and load themselves."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ppckpt.data import streams
from ppckpt.errors import ConfigError
from ppckpt.runtime.plain_dicts import PlainDict, is_stateful
from ppckpt.runtime.wrappers import is_optimizer


def flatten_extras(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each extra with its name. An object with state inside a dict is named `dict.key`."""
    for name, extra in given.items():
        if extra is None:
            continue
        extra = streams.resumable(extra)
        is_named = isinstance(name, str) or bool(prefix)
        if is_named and (is_stateful(extra) or is_optimizer(extra)):
            yield f"{prefix}{name}", extra
        elif is_named and isinstance(extra, MutableMapping):
            stateful = {key: value for key, value in extra.items() if is_stateful(value)}
            yield from flatten_extras(stateful, f"{prefix}{name}.")
            yield f"{prefix}{name}", PlainDict(extra)
        else:
            raise ConfigError(
                f"extras[{name!r}] is of type {type(extra).__name__}. An extra needs a string for "
                "a name, and is a dict or has state_dict(), and set_state_dict() or "
                "load_state_dict(). Put plain values into a dict, and pass that."
            )


def as_given(extra: Any) -> Any:
    """The user's own object behind an extra."""
    return extra.values if isinstance(extra, PlainDict) else extra
