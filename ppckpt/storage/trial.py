"""Tries, on a file of its own, each thing that a commit needs of a storage."""

import contextlib
import os
import secrets

from ppckpt.errors import ReplacedError
from ppckpt.storage.base import Location

# More than a remote file fetches when it is opened, so that ranges are asked for.
_FILE_BYTES = 400_000
_SPANS = ((_FILE_BYTES - 1000, 1000), (140_000, 1000), (0, 1000))


class BrokenPromiseError(OSError):
    """The storage reported success, and did something else."""


def find_fault(folder: Location) -> str | None:
    """Say why a commit in this existing folder could be lost, if it could.

    A request that fails openly raises its `OSError`.
    """
    # Named as drafts are, so that the next writer clears what a killed trial leaves.
    source, target = (folder / f".trial.{secrets.token_hex(4)}.draft" for _ in range(2))
    try:
        _try_all(source, target)
    except BrokenPromiseError as error:
        return str(error)
    except (FileNotFoundError, ReplacedError):
        return "a file that was just written cannot be read"
    finally:
        for file in (source, target):
            with contextlib.suppress(OSError):
                folder.storage.remove(file.path)
    return None


def _try_all(source: Location, target: Location) -> None:
    storage, folder, content = source.storage, source.parent, os.urandom(_FILE_BYTES)
    storage.replace(target.path, b"old")
    _expect(target.name in folder.list_dir(), "a listing lacks a file that was just written")
    storage.write(source.path, lambda output: output.write(content))
    _expect(source.name in folder.list_dir(), "a listing lacks a file that was just written")
    storage.move(source.path, target.path)
    file = target.open()
    _expect(file.size == _FILE_BYTES, "a move does not replace its target")
    for start, size in _SPANS:
        is_right = file.read(start, size) == content[start : start + size]
        _expect(is_right, "a read of part of a file gives other bytes")
    storage.remove(target.path)
    left = {source.name, target.name} & folder.list_dir().keys()
    _expect(not left, "a listing shows a file that was just deleted")


def _expect(is_true: bool, fault: str) -> None:
    if not is_true:
        raise BrokenPromiseError(fault)
