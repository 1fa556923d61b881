"""The arguments of a load, checked before any file is opened."""

import functools
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ppckpt.config import values
from ppckpt.errors import ConfigError
from ppckpt.storage import Location, PathLike
from ppckpt.weights.labels import Labels, read_labels

Pattern = str | re.Pattern[str]
Source = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class ResumeOptions:
    lr_on_resume: str = "saved"
    fresh_state: Collection[str] | bool = ()
    allow: Collection[str] = ()
    # For the drop-in modules, whose callers have no config key to excuse a layer that never had a
    # gradient, and who expect another program's checkpoint to hold every Layer that they pass.
    drop_in: bool = False

    def may_start_fresh(self, key: str) -> bool:
        return any(pattern.search(key) for pattern in self._patterns)

    @functools.cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        given = [""] if self.fresh_state is True else self.fresh_state or None
        return [_compiled(pattern, "fresh_state") for pattern in one_or_several(given)]


@dataclass(frozen=True)
class Request:
    """One source, and how to match it. `load_pretrained` describes the fields."""

    path: Source
    exact: bool = False  # For a resume: each key is taken as it stands.
    extra: str | None = None
    into: str = ""  # A key prefix with its dot, or nothing.
    by_name: bool | None = None
    sha256: str | None = None
    framework: str | None = None
    ignore: tuple[re.Pattern[str], ...] = ()
    rename: tuple[tuple[re.Pattern[str], str], ...] = ()
    labels: Labels | None = None
    pretrained_labels: Labels | None = None
    qkv_groups: int | None = None

    def ignores(self, *names: str) -> bool:
        if not self.ignore:
            return False
        return any(pattern.search(name) for pattern in self.ignore for name in names)

    def renamed(self, key: str) -> str:
        for pattern, replacement in self.rename:
            key = pattern.sub(replacement, key)
        return key


def _boolean(value: object) -> bool:
    """Unlike a config, a call has no reason to spell a flag as a word."""
    if not isinstance(value, bool):
        raise values.Expected("True, False or None")
    return value


_READERS_FOR_EACH_SOURCE: dict[str, values.Reader] = {
    "into": values.name,
    "by_name": _boolean,
    "sha256": values.sha256,
    "framework": values.one_of("paddle", "torch"),
    "extra": values.name,
}


def requests(
    path: Any,
    *,
    ignore: Any = None,
    rename: Any = None,
    labels: Any = None,
    pretrained_labels: Any = None,
    qkv_groups: Any = None,
    **for_each_source: Any,
) -> list[Request]:
    """Check the arguments of `load_pretrained`, and return a Request for each source."""
    paths = _sources(path)
    if pretrained_labels is not None and labels is None:
        raise ConfigError(
            "pretrained_labels names the labels of the pretrained weights, and nothing names "
            "this model's. Give those as labels (Global.labels)."
        )
    shared: dict[str, Any] = {
        "ignore": tuple(_compiled(pattern, "ignore") for pattern in one_or_several(ignore)),
        "rename": _renames(rename),
        "labels": read_labels(labels),
        "pretrained_labels": read_labels(pretrained_labels),
        "qkv_groups": _read("qkv_groups", qkv_groups, values.count) or None,
    }
    columns = {
        argument: _for_each(argument, for_each_source.get(argument), len(paths))
        for argument in _READERS_FOR_EACH_SOURCE
    }
    columns["into"] = [into.removesuffix(".") + "." if into else "" for into in columns["into"]]
    return [
        Request(source, **shared, **{name: column[index] for name, column in columns.items()})
        for index, source in enumerate(paths)
    ]


def one_or_several(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def _sources(path: Any) -> list[Source]:
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if paths and all(isinstance(item, str | os.PathLike | Location | Mapping) for item in paths):
        return paths
    raise ConfigError(
        "Pretrained weights need a path, a URL, a state dict or a list of them, not "
        f"{reprlib.repr(path)}."
    )


def _read(argument: str, value: Any, reader: values.Reader) -> Any:
    try:
        return None if value is None else reader(value)
    except values.Expected as expected:
        raise ConfigError(
            f"{argument} is {reprlib.repr(value)}, but it must be {expected}."
        ) from None


def _for_each(argument: str, value: Any, count: int) -> list[Any]:
    given = value if isinstance(value, list | tuple) else [value] * count
    if len(given) != count:
        raise ConfigError(
            f"{argument} has {len(given)} entries for {count} sources. Give one for each source, "
            "or a single value for all."
        )
    return [_read(argument, item, _READERS_FOR_EACH_SOURCE[argument]) for item in given]


def _renames(rename: Any) -> tuple[tuple[re.Pattern[str], str], ...]:
    """Unlike a config, a call may give compiled patterns, and functions to replace with."""
    if not isinstance(rename, Mapping):
        _read("rename", rename, values.renames)
        return ()
    texts = {_text_of(old): new for old, new in rename.items() if not callable(new)}
    _read("rename", texts, values.renames)
    return tuple((_compiled(old, "rename"), new or "") for old, new in rename.items())


def _compiled(pattern: Any, argument: str) -> re.Pattern[str]:
    if _read(argument, _text_of(pattern), values.pattern) is None:
        raise ConfigError(f"{argument} has None in the place of a regular expression.")
    return re.compile(pattern)


def _text_of(pattern: Any) -> Any:
    return pattern.pattern if isinstance(pattern, re.Pattern) else pattern
