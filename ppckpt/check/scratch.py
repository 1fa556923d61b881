"""Keeps a checked job from changing its run: what it writes there goes to a scratch folder.

ppckpt's own saves are simply given the scratch folder. This module is for what the job's code
writes beside them, such as a log, a copy of its config or a file of its own state.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from ppckpt.check.records import Plan

_SIGNS_OF_A_RUN = (".ppckpt", ".ppckpt-run.json")
# A job that saves without ppckpt must not overwrite its checkpoints either.
_CHECKPOINT_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".states")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_lstat, _open = os.lstat, io.open  # As they are before `Scratch.install`.


class Scratch:
    """Maps the paths of a job's runs into the scratch folder, copying a file when it is written.

    A run is a directory that the job has given to ppckpt, or that ppckpt has saved in before.
    """

    def __init__(self, plan: Plan, note: Callable[[str, str], None]) -> None:
        self._root, self._files = os.path.join(plan.scratch, ""), str(plan.files)
        self._claims = os.path.join(plan.scratch, "runs")  # Shared by all processes and starts.
        self._note = note  # Tells the driver of an event.

    def claim(self, directory: Any) -> str:
        """Take a directory or a URL as one of the job's runs, and return its stand-in."""
        path = _absolute(directory)
        if "://" in path or path.startswith(self._root):
            return self._stand_in(path)
        if path not in self._claimed():
            with _open(self._claims, "ab") as file:
                file.write(os.fsencode(path) + b"\0")
            self._note("claimed", path)
        return self._stand_in(path)

    def own_checkpoint(self, given: Any) -> str | None:
        """Return the stand-in of a checkpoint's path or URL, if the job has saved one there."""
        stand_in = self._stand_in(_absolute(given))
        return stand_in if _exists(stand_in) or _exists(f"{stand_in}.pdparams") else None

    def to_read(self, given: Any) -> Any:
        """Return the job's own version of a path if it has written one, and else the path."""
        path = self._outside(given)
        if path is None or not _exists(stand_in := self._stand_in(path)):
            return given
        # Folders above a run have stand-ins too, which hold nothing else.
        if _exists(path) and not self._is_protected(path):
            return given
        return stand_in

    def to_write(self, given: Any, *, keeps_content: bool = False) -> Any:
        path = self._outside(given)
        if path is None:
            return given
        stand_in, parent = self._stand_in(path), os.path.dirname(path)
        only_in_scratch = not _exists(parent) and _exists(self._stand_in(parent))
        if not (only_in_scratch or self._is_protected(path)):
            return given
        if _exists(parent):
            os.makedirs(os.path.dirname(stand_in), exist_ok=True)
        if keeps_content and not _exists(stand_in) and os.path.isfile(path):
            with _open(path, "rb") as source, _open(stand_in, "wb") as target:
                shutil.copyfileobj(source, target)
        return stand_in

    def install(self) -> None:
        """Wrap Python's file functions. Native code and other programs bypass them."""
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (io, "open", self._open_file),
            (os, "open", self._open_descriptor),
            (os, "mkdir", self._make_folder),
            (os, "listdir", self._list),
            (os, "scandir", self._scan),
            (shutil, "rmtree", self._remove_tree),
            *((os, name, self._read) for name in ("stat", "lstat", "readlink")),
            *((os, name, self._change) for name in ("chmod", "utime", "truncate")),
            *((os, name, self._remove) for name in ("remove", "unlink", "rmdir")),
            *((os, name, self._move) for name in ("rename", "replace", "link")),
            (os, "symlink", self._symlink),
        ]
        for module, name, wrapper in wrappers:
            original = getattr(module, name)
            # Unlike a function, this does not become a method where a class keeps it.
            wrapped = functools.update_wrapper(_Wrapped(wrapper, original), original)
            setattr(module, name, wrapped)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supported:
                    supported.add(wrapped)
        builtins.open = io.open

    def _open_file(self, call: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if set(mode) & set("wax+"):
            file = self.to_write(file, keeps_content=not set(mode) & set("wx"))
        else:
            file = self.to_read(file)
        return call(file, mode, *args, **options)

    def _open_descriptor(self, call: Any, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        if flags & _WRITE_FLAGS:
            path = self.to_write(path, keeps_content=not flags & (os.O_TRUNC | os.O_EXCL))
        else:
            path = self.to_read(path)
        return call(path, flags, *args, **options)

    def _make_folder(self, call: Any, path: Any, *args: Any, **options: Any) -> None:
        target = self.to_write(path)
        call(target, *args, **options)
        if created := self._outside(target):  # It may turn out to be the run.
            self._note("created", created)

    def _list(self, call: Any, path: Any = ".") -> list[Any]:
        own = self.to_read(path)
        if own is path or not _exists(path):
            return call(own)
        return list({*call(own), *call(path)})

    def _scan(self, call: Any, path: Any = ".") -> Any:
        own = self.to_read(path)
        if own is path or not _exists(path):
            return call(own)
        with call(path) as real, call(own) as written:
            return _Entries({entry.name: entry for entry in (*real, *written)}.values())

    def _read(self, call: Any, path: Any = ".", *args: Any, **options: Any) -> Any:
        return call(self.to_read(path), *args, **options)

    def _change(self, call: Any, path: Any, *args: Any, **options: Any) -> Any:
        return call(self.to_write(path, keeps_content=True), *args, **options)

    def _remove(self, call: Any, path: Any, *args: Any, **options: Any) -> None:
        target = self.to_write(path)
        if target is path or _exists(target) or not _exists(path):
            call(target, *args, **options)

    def _remove_tree(self, call: Any, path: Any, *args: Any, **options: Any) -> None:
        real = self._outside(path)
        if real is None or not self._holds_a_run(real):
            self._remove(call, path, *args, **options)
        elif _exists(self._stand_in(real)):
            call(self._stand_in(real), *args, **options)

    def _move(self, call: Any, src: Any, dst: Any, **options: Any) -> None:
        real = self._outside(src)
        if real is not None and self._holds_a_run(real):
            return  # The job sets an earlier run aside, and its own run does not hold that one.
        source, target = self.to_write(src, keeps_content=True), self.to_write(dst)
        if source is src and target is not dst and os.path.isfile(src):
            shutil.copy2(src, target)  # The scratch folder may be on another disk.
            if call.__name__ != "link":
                os.unlink(src)
        else:
            call(source, target, **options)

    def _symlink(self, call: Any, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        call(self.to_read(src) if os.path.isabs(src) else src, self.to_write(dst), *args, **options)

    def _outside(self, given: Any) -> str | None:
        """Return the absolute path, or None for a descriptor or a path in the scratch folder."""
        if not isinstance(given, str | os.PathLike) or not isinstance(os.fspath(given), str):
            return None
        path = os.path.abspath(given)
        return None if path.startswith(self._root) else path

    def _stand_in(self, path: str) -> str:
        if path.startswith(self._root):
            return path
        if "://" in path:
            scheme, _, rest = path.partition("://")
            return os.path.join(self._files, f"{quote(scheme)}-url", quote(rest.strip("/")))
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._files, drive.replace(":", "").strip(os.sep), rest.lstrip(os.sep))

    def _claimed(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), _open(self._claims, "rb") as file:
            return [os.fsdecode(path) for path in file.read().split(b"\0") if path]
        return []

    def _holds_a_run(self, folder: str) -> bool:
        """Say whether a real folder is, or lies above, one that ppckpt has saved in."""
        return _exists(folder) and any(_is_run(each) for each, _, _ in os.walk(folder))

    def _is_protected(self, path: str) -> bool:
        if path.endswith(_CHECKPOINT_SUFFIXES):
            return True
        if any(_is_within(path, run) for run in self._claimed()):
            return True
        while not _is_run(path):
            if path == (path := os.path.dirname(path)):
                return False
        return True


class _Wrapped:
    """A file function with its wrapper. Calls relative to an open folder are left alone."""

    def __init__(self, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._wrapper, self._original = wrapper, original

    def __call__(self, *args: Any, **options: Any) -> Any:
        if any(name.endswith("dir_fd") and value is not None for name, value in options.items()):
            return self._original(*args, **options)
        return self._wrapper(self._original, *args, **options)


class _Entries:
    """What `os.scandir` returns, for entries that have been read already."""

    def __init__(self, entries: Iterable[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _absolute(place: Any) -> str:
    """Spell a path, a URL or a `Location` in one way."""
    text = os.fspath(place) if isinstance(place, os.PathLike) else str(place)
    text = text.removeprefix("file://")
    return text.strip() if "://" in text else os.path.abspath(os.path.expanduser(text))


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_run(folder: str) -> bool:
    return any(_exists(os.path.join(folder, name)) for name in _SIGNS_OF_A_RUN)


def _is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
