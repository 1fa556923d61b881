"""Readers for single config values.

Each takes a value as YAML or a caller gave it and returns its plain form, or raises `Expected`.
"""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

Reader = Callable[[Any], Any]

_FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Expected(Exception):
    """A value is of the wrong kind. The message completes "it must be ..."."""


def is_unset(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in ("", "none", "null", "~")
    return value is None


def flag(value: object) -> bool:
    if isinstance(value, str) and value.strip().lower() in _FLAG_WORDS:
        return _FLAG_WORDS[value.strip().lower()]
    if isinstance(value, numbers.Integral) and int(value) in (0, 1):
        return bool(value)
    raise Expected("true or false")


def seconds(value: object, unit: str = "seconds") -> float:
    number = _number(value)
    if number is None or number < 0:
        raise Expected(f"a number of {unit}, 0 or more")
    return float(number)


def hours(value: object) -> float:
    return seconds(value, "hours")


def count(value: object) -> int:
    number = _number(value)
    if number is None or number < 0 or number != int(number):
        raise Expected("a whole number, 0 or more")
    return int(number)


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(value) if isinstance(value, numbers.Integral) else number


def path(value: object) -> str:
    if isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value):
        return os.fsdecode(value).strip()
    raise Expected("a path")


def name(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    raise Expected("a name")


def labels(value: object) -> str | tuple[str, ...]:
    """A file of labels, or the labels themselves. A label may be a space, or the word none."""
    if isinstance(value, list | tuple) and all(isinstance(label, str) for label in value):
        return tuple(value)
    try:
        return path(value)
    except Expected:
        raise Expected("the path of a dictionary or a label list, or a list of texts") from None


def class_name(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value.strip()):
        return value.strip()
    raise Expected("a class with its module, such as argparse.Namespace")


def sha256(value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value.strip()):
        return value.strip().lower()
    raise Expected("a SHA-256 of 64 hexadecimal digits")


def pattern(value: object) -> Any:
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        return value
    if not isinstance(value, str):
        raise Expected("a regular expression")
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise Expected(f"a regular expression ({error})") from None
    return value


def renames(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(
        isinstance(new, str | None) for new in value.values()
    ):
        raise Expected("a mapping of regular expressions to their replacements")
    replacements = {pattern(old): new or "" for old, new in value.items()}
    for old, new in replacements.items():
        try:
            re.sub(old, new, "")
        except (re.error, IndexError) as error:
            raise Expected(f"a mapping with valid replacements ({error})") from None
    return replacements


def one_of(*choices: str) -> Reader:
    def read(value: object) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        raise Expected(" or ".join(choices))

    return read


def one_or_list(read_item: Reader) -> Reader:
    """Keep the shape: one value stays one, and a list keeps its unset places as None."""

    def read(value: object) -> Any:
        try:
            if isinstance(value, list | tuple):
                return [None if is_unset(item) else read_item(item) for item in value]
            return read_item(value)
        except Expected as expected:
            raise Expected(f"{expected}, or a list of them") from None

    return read


def flag_or_patterns(value: object) -> Any:
    try:
        return flag(value)
    except Expected:
        return one_or_list(pattern)(value)
