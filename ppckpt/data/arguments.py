"""Checks of arguments, so that a wrong one fails before the first step."""

import numbers

from ppckpt.errors import ConfigError


def whole_number(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}, but it must be a whole number, {least} or more.")
    return int(value)
