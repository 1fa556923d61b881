"""Turns the paths and URLs that users give into locations."""

import dataclasses
import functools
import logging
import os
import re
import reprlib

from ppckpt.errors import ConfigError
from ppckpt.storage.base import Location
from ppckpt.storage.local import LocalStorage
from ppckpt.storage.system import calls

logger = logging.getLogger("ppckpt")

PathLike = str | os.PathLike[str] | Location

_LOCAL = LocalStorage()
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_MANGLED_URL = re.compile(r"(s3a?|gc?s|abfss?|az|oss|bos|hdfs|sftp|https?):[/\\](.+)", re.I)
# What \b, \t, \L, \P and the like become in Python's strings and YAML's double quotes.
_ESCAPED = re.compile(r"[\x01-\x1f\x85\xa0\u2028\u2029]")


def locate(path: PathLike) -> Location:
    """Turn a path, as a person typed it, into a location that survives a change of directory."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A path must be a string or os.PathLike, not {reprlib.repr(path)}.")
    text = os.fsdecode(path).strip().removeprefix("file://")
    if not text or "\0" in text:
        raise ConfigError(f"{os.fsdecode(path)!r} is not a path. Give a file or a directory.")
    if _URL.match(text):
        from ppckpt.storage.remote.urls import locate_url

        location = locate_url(text)
    else:
        location = _locate_on_disk(text, as_written=os.fsdecode(path).strip())
    last_part = re.split(r"[/\\]", text)[-1]
    return dataclasses.replace(location, is_written_as_folder=last_part in ("", ".", ".."))


def _locate_on_disk(text: str, as_written: str) -> Location:
    if url := _MANGLED_URL.fullmatch(text):
        raise ConfigError(
            f"{text} looks like a URL that pathlib has taken a slash from. Pass the string "
            f"{url[1]}://{url[2].replace(os.sep, '/')}, or for a local folder its absolute path."
        )
    _warn_if_misspelt(as_written)
    try:
        return Location(_LOCAL, calls.absolute(os.path.expanduser(text)))
    except OSError as error:
        raise ConfigError(f"{text!r} cannot be used as a path: {error.strerror}.") from error


@functools.lru_cache  # Once for a path, and not at every save.
def _warn_if_misspelt(path: str) -> None:
    """Warn of a path that probably names another folder than is meant, where a run starts over."""
    if found := _ESCAPED.search(path):
        cause = f"holds {found[0]!r}, which a backslash between quotes may have made"
    elif "\\" in path and os.sep != "\\":
        cause = "holds a backslash, which on this system is part of a name"
    elif found := re.match(r"file://.*?(%[0-9A-Fa-f]{2})", path):
        cause = f"holds {found[1]!r}, which is not decoded"
    else:
        return
    logger.warning("The path %r %s. Write a plain path with forward slashes.", path, cause)


def name_fault(name: str) -> str | None:
    """Why this system cannot give a file that name, if it cannot."""
    return calls.name_fault(name)
