"""What the caller asked for, checked before any file is opened."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ppckpt.errors import ConfigError
from ppckpt.storage import Location, PathLike
from ppckpt.storage.download import checked_sha256

Pattern = str | re.Pattern[str]


@dataclass(frozen=True)
class Request:
    """One source, and how to match it."""

    path: PathLike
    into: str = ""  # A key prefix with its dot, or nothing.
    by_name: bool | None = None
    sha256: str | None = None
    framework: str | None = None
    ignore: tuple[re.Pattern[str], ...] = ()
    rename: tuple[tuple[re.Pattern[str], str], ...] = ()

    def ignores(self, *names: str) -> bool:
        return any(pattern.search(name) for pattern in self.ignore for name in names)

    def renamed(self, key: str) -> str:
        for pattern, replacement in self.rename:
            key = pattern.sub(replacement, key)
        return key


def requests(
    path: Any, *, ignore: Any, rename: Any, into: Any, by_name: Any, sha256: Any, framework: Any
) -> list[Request]:
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(item, str | os.PathLike | Location) for item in paths):
        raise ConfigError(f"Pretrained weights need a path, a URL or a list of them, not {path!r}.")
    ignored = tuple(_compiled(pattern, "ignore") for pattern in one_or_several(ignore))
    renames = _renames(rename)
    columns = zip(
        paths,
        _for_each("into", into, len(paths)),
        _for_each("by_name", by_name, len(paths)),
        _for_each("sha256", sha256, len(paths)),
        _for_each("framework", framework, len(paths)),
    )
    return [_request(*column, ignored, renames) for column in columns]


def one_or_several(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def _request(
    path: PathLike, into: Any, by_name: Any, sha256: Any, framework: Any, ignore: Any, rename: Any
) -> Request:
    if not isinstance(into, str | None):
        raise ConfigError(f"into is the name of a sub-layer, such as 'backbone', not {into!r}.")
    if not isinstance(by_name, bool | None):
        raise ConfigError(f"by_name is True, False or None, not {by_name!r}.")
    if framework not in (None, "paddle", "torch"):
        raise ConfigError(f"framework is 'paddle', 'torch' or None, not {framework!r}.")
    prefix = into.removesuffix(".") + "." if into else ""
    digest = None if sha256 is None else checked_sha256(sha256)
    return Request(path, prefix, by_name, digest, framework, ignore, rename)


def _for_each(argument: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(
            f"{argument} has {len(value)} entries for {count} sources. Give one for each source, "
            "or a single value for all."
        )
    return list(value)


def _renames(rename: Any) -> tuple[tuple[re.Pattern[str], str], ...]:
    if not isinstance(rename, Mapping | None):
        raise ConfigError(
            f"rename maps regular expressions to replacements, and is not {rename!r}."
        )
    renames = tuple((_compiled(old, "rename"), new) for old, new in (rename or {}).items())
    for pattern, replacement in renames:
        try:
            pattern.sub(replacement, "")
        except (re.error, IndexError, TypeError) as error:
            raise ConfigError(
                f"rename has the bad replacement {replacement!r}: {error}."
            ) from error
    return renames


def _compiled(pattern: Any, argument: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.search("")
    except (re.error, TypeError) as error:
        raise ConfigError(
            f"{argument} has {pattern!r}, which is not a regular expression: {error}."
        ) from error
    return compiled
