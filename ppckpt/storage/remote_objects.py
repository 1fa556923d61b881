"""The requests that remote storage is made of, and their plainest form on any fsspec backend."""

import contextlib
import datetime
import errno
import posixpath
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from ppckpt.storage.base import Entry, Writable
from ppckpt.storage.remote_connection import Connection, TransientError

T = TypeVar("T")

FOLDER = Entry(True, 0, 0.0, None)

_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LASTING = (PermissionError, FileExistsError, ValueError, TypeError, NotImplementedError)
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "ino", *_TIME_FIELDS)


class ChangedError(OSError):
    """The object is no longer the version that the request named."""


class Tail(NamedTuple):
    data: bytes
    size: int  # Of the whole object.
    version: object


class Objects(ABC):
    """Each call retries what is transient. Only a missing object is a `FileNotFoundError`."""

    @abstractmethod
    def key(self, url: str) -> str: ...

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def list_dir(self, key: str) -> dict[str, Entry]: ...

    @abstractmethod
    def tail(self, key: str, size: int) -> Tail:
        """Up to `size` of the last bytes."""

    @abstractmethod
    def read(self, key: str, version: object, start: int, stop: int) -> bytes:
        """Raises `ChangedError` or `FileNotFoundError` if that version is gone."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def put_if(self, key: str, data: bytes, version: object) -> bool:
        """Write unless the object has changed from `version` (None: absent). False if it has."""

    @abstractmethod
    def upload(self, key: str) -> AbstractContextManager[Writable]:
        """The object appears whole when the block ends, or not at all."""

    @abstractmethod
    def move(self, source: str, target: str) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def delete_tree(self, key: str) -> None: ...

    @abstractmethod
    def make_dirs(self, key: str) -> None: ...


class FsspecObjects(Objects):
    """Some backends show a file while it is written, so each is moved into place."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def key(self, url: str) -> str:
        return self._connection.strip_protocol(url)

    def stat(self, key: str) -> Entry | None:
        try:
            return _entry(self._call(lambda fs: fs.info(key)))
        except _MISSING:
            self._check_bucket(key)
            return None

    def list_dir(self, key: str) -> dict[str, Entry]:
        try:
            found = self._call(lambda fs: fs.ls(key, detail=True))
        except _MISSING:
            self._check_bucket(key)
            return {}
        return {
            posixpath.basename(info["name"].rstrip("/")): _entry(info)
            for info in found
            if info["name"].strip("/") != key.strip("/")
        }

    def tail(self, key: str, size: int) -> Tail:
        def attempt() -> Tail:
            entry = self.stat(key)
            if entry is None or entry.is_dir:
                raise FileNotFoundError(errno.ENOENT, "No such file", key)
            try:
                data = self.read(key, entry.version, max(entry.size - size, 0), entry.size)
            except ChangedError as error:
                raise TransientError(f"{key} changes while it is read") from error
            return Tail(data, entry.size, entry.version)

        return self._connection.retried(attempt)

    def read(self, key: str, version: object, start: int, stop: int) -> bytes:
        def attempt(fs: Any) -> bytes | None:
            data = fs.cat_file(key, start=start, end=stop) if start < stop else b""
            if _entry(fs.info(key)).version != version:
                return None
            if len(data) != stop - start:
                raise ConnectionError("the answer was cut short")
            return data

        if (data := self._call(attempt)) is None:
            raise ChangedError(key)
        return data

    def put(self, key: str, data: bytes) -> None:
        self._publish(key, lambda fs, draft: fs.pipe_file(draft, data))

    def put_if(self, key: str, data: bytes, version: object) -> bool:
        entry = self.stat(key)
        if (entry and entry.version) != version:
            return False
        self.put(key, data)
        return True

    @contextlib.contextmanager
    def upload(self, key: str) -> Iterator[Writable]:
        # A stream could not be sent again after a transient error.
        with tempfile.NamedTemporaryFile(prefix="ppckpt-") as spool:
            yield spool
            spool.flush()
            self._publish(key, lambda fs, draft: fs.put_file(spool.name, draft))

    def move(self, source: str, target: str) -> None:
        from fsspec import AbstractFileSystem

        if self._call(lambda fs: type(fs).mv is AbstractFileSystem.mv):
            # fsspec's own `mv` would take brackets in a name for a pattern.
            self._call(lambda fs: fs.cp_file(source, target))
            self.delete(source)
        else:
            self._call(lambda fs: fs.mv(source, target))

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda fs: fs.rm_file(key))

    def delete_tree(self, key: str) -> None:
        for name, entry in self.list_dir(key).items():
            (self.delete_tree if entry.is_dir else self.delete)(f"{key}/{name}")
        if self.stat(key):  # Where folders are real.
            self._call(lambda fs: fs.rmdir(key))

    def make_dirs(self, key: str) -> None:
        if not self._connection.has_buckets:
            self._call(lambda fs: fs.makedirs(key, exist_ok=True))

    def _publish(self, key: str, write: Callable[[Any, str], object]) -> None:
        folder, name = posixpath.split(key)
        draft = posixpath.join(folder, f".{name}.{secrets.token_hex(4)}.draft")
        try:
            self._call(lambda fs: write(fs, draft))
            self.move(draft, key)
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(draft)
            raise

    def _check_bucket(self, key: str) -> None:
        """A mistyped bucket must not pass for a run that has not started."""
        if self._connection.has_buckets:
            bucket = key.partition("/")[0]
            try:
                self._call(lambda fs: fs.info(bucket))
            except FileNotFoundError:
                raise OSError(f"the bucket {bucket} does not exist") from None

    def _call(self, request: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                return request(self._connection.fs)
            except _MISSING:
                raise
            except Exception as error:  # Each backend has error classes of its own.
                kind = OSError if isinstance(error, _LASTING) else TransientError
                raise kind(f"{type(error).__name__}: {error}") from error

        return self._connection.retried(attempt)


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    times = (info.get(name) for name in _TIME_FIELDS)
    seconds = (t.timestamp() if isinstance(t, datetime.datetime) else t for t in times)
    modified = next((float(t) for t in seconds if isinstance(t, int | float)), 0.0)
    return Entry(False, info["size"], modified, tuple(info.get(name) for name in _VERSION_FIELDS))
