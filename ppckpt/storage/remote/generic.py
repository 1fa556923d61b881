"""Storage on any fsspec backend.

Backends differ where fsspec's specification is silent, and some fail without an error. So each
upload, move and ranged read is checked, and a writer first tries the backend on a file of its own.
"""

import collections
import contextlib
import datetime
import functools
import os
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ppckpt.errors import SaveError
from ppckpt.storage import trial
from ppckpt.storage.base import Entry, Location, Writable
from ppckpt.storage.remote import hidden_failures
from ppckpt.storage.remote.base import FOLDER, RemoteStorage, Tail, not_found
from ppckpt.storage.remote.retries import TransientError
from ppckpt.storage.remote.threads import LastingExecutor, send_in_time

T = TypeVar("T")

_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LASTING = (FileExistsError, ValueError, TypeError, NotImplementedError)
_LASTING_STATUSES = (400, 401, 403, 404)
# The names that backends give to a file's facts. HDFS's own time is in milliseconds.
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
_HDFS_TIME_FIELD = "modificationTime"
_ID_FIELDS = ("ETag", "etag", "generation", "ino", "fileId")
_ENDING_BYTES = 256
_READ_AHEAD_BYTES = 64 << 10


class _Version(NamedTuple):
    """Tells one content of a file from another."""

    size: int
    facts: object
    # Some backends give only a size and a time in whole seconds. Our files end in a checksum.
    ending: bytes | None


class _ListingsOfOneRequest(threading.local, collections.UserDict[str, Any]):
    """A listing cache for each thread. ossfs and bosfs fail on one that keeps nothing."""


class FsspecStorage(RemoteStorage):
    _has_passed_trial = False
    _has_seen_bucket = False

    @functools.cached_property
    def has_buckets(self) -> bool:
        if self._backend.root_marker:
            return False
        return "host" not in self._ask(lambda fs: fs.storage_options)

    def check_can_commit(self, path: str) -> None:
        if self._has_passed_trial:
            return
        if fault := trial.find_fault(Location(self, path)):
            raise SaveError(
                f"A save to {self._scheme}:// could be lost, because {fault}. Update the package "
                f"of {self._backend.__name__}, use the store's S3 interface if it has one, or save "
                "to a disk."
            )
        self._has_passed_trial = True

    def stat(self, path: str) -> Entry | None:
        info = self._info(path)
        return _entry(info) if info else None

    def list_dir(self, path: str) -> dict[str, Entry]:
        def request(fs: Any) -> list[dict[str, Any]]:
            try:
                return fs.ls(key, detail=True) or hidden_failures.confirm_empty(fs, key)
            except OSError:
                if fs.isfile(key):  # Arrow's HDFS refuses to list a file.
                    return []
                raise

        with contextlib.suppress(*_MISSING):
            key = self._key(path)
            inside = [i for i in self._ask(request) if i["name"].strip("/") != key.strip("/")]
            if inside:
                return {posixpath.basename(i["name"].rstrip("/")): _entry(i) for i in inside}
        self._check_root()
        return {}

    def read(self, path: str, version: _Version, start: int, stop: int) -> bytes | None:
        def attempt() -> bytes | None:
            data = self._read_range(path, start, stop)
            # The ending is read last, so that it vouches for the data.
            if version != self._version_of(path):
                return None
            return _exactly(data, stop - start)

        with contextlib.suppress(FileNotFoundError):
            return self._retried(attempt)
        return None

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Writable]:
        # A stream could not be sent again after a transient error.
        with tempfile.TemporaryDirectory(prefix="ppckpt-") as folder:
            with open(os.path.join(folder, "spool"), "wb") as spool:
                yield spool

            def put(key: str) -> None:
                self._send(lambda fs: fs.put_file(spool.name, key))
                self._check_upload(key, os.path.getsize(spool.name))

            self._publish(path, put)

    def replace_if(self, path: str, data: bytes, version: _Version | None) -> bool:
        try:
            current = self._retried(lambda: self._version_of(path))
        except FileNotFoundError:
            current = None
        if current == version:
            self.replace(path, data)
        return current == version

    def make_dirs(self, path: str) -> None:
        if not self.has_buckets:
            self._ask(lambda fs: fs.makedirs(self._key(path), exist_ok=True))

    def _connect(self) -> Any:
        from fsspec.core import url_to_fs

        # Other processes write here too, so a cached listing would hide their commits.
        uncached = {"use_listings_cache": False, "skip_instance_cache": True}
        fs, _ = url_to_fs(f"{self._scheme}://{self._root}", **uncached)
        if fs.async_impl:
            fs.loop.set_default_executor(LastingExecutor())
        else:
            fs.dircache = _ListingsOfOneRequest()
        return fs

    def _key(self, path: str) -> str:
        """Only the root is parsed as a URL. In the rest, some backends drop all after a `#`."""
        names = self._parts_inside_root(path)
        root = names.pop(0) if self._root and names else ""
        start = self._backend._strip_protocol(f"{self._scheme}://{root}/x").removesuffix("x")
        return (start + "/".join(names)).rstrip("/") or "/"

    def _info(self, path: str) -> dict[str, Any] | None:
        with contextlib.suppress(*_MISSING):
            return self._ask(lambda fs: fs.info(self._key(path)))
        self._check_root()
        return None

    def _file_info(self, path: str) -> dict[str, Any]:
        info = self._info(path)
        if info is None or info["type"] == "directory":
            raise not_found(path)
        return info

    def _version_of(self, path: str) -> _Version:
        info = self._file_info(path)
        size, ending = info["size"], None
        if not _has_id(info):
            start = max(size - _ENDING_BYTES, 0)
            ending = self._read_range(path, start, size)[: size - start]
        return _Version(size, _entry(info).version, ending)

    def _tail_once(self, path: str, size: int) -> Tail:
        info = self._file_info(path)
        start = max(info["size"] - size, 0)
        data = self._read_range(path, start, info["size"])
        if _entry(self._file_info(path)) != _entry(info):
            raise TransientError(f"{path} changes while it is read")
        data = _exactly(data, info["size"] - start)
        ending = None if _has_id(info) else data[-_ENDING_BYTES:]
        return data, info["size"], _Version(info["size"], _entry(info).version, ending)

    def _read_range(self, path: str, start: int, stop: int) -> bytes:
        """Read through the call that the backend is built on.

        In ossfs, bosfs and Arrow's wrapper, `cat_file` gets ranges wrong and `open` does not.
        """
        from fsspec.implementations.memory import MemoryFileSystem

        def request(fs: Any) -> bytes:
            # The readers of a file in memory would share one position.
            if fs.async_impl or isinstance(fs, MemoryFileSystem):
                return fs.cat_file(self._key(path), start=start, end=stop)
            with fs.open(self._key(path), "rb", block_size=_READ_AHEAD_BYTES) as file:
                file.seek(start)
                return file.read(stop - start)

        try:
            return self._send(request) if start < stop else b""
        except TransientError:
            self._file_info(path)  # Some backends have no error of their own for a missing file.
            raise

    def _put_once(self, key: str, data: bytes) -> None:
        self._send(lambda fs: fs.pipe_file(key, data))
        self._check_upload(key, len(data))

    def _check_upload(self, key: str, size: int) -> None:
        arrived = self._send(lambda fs: fs.info(key))["size"]
        if arrived != size:
            raise TransientError(f"{arrived:,} bytes of {key} arrived, and {size:,} were sent")

    def _move(self, source: str, target: str) -> None:
        from fsspec import AbstractFileSystem

        size = self._file_info(source)["size"]
        # In buckets, and in fsspec's own `mv`, brackets in a name are taken for a pattern.
        if self.has_buckets or self._backend.mv is AbstractFileSystem.mv:
            self._copy(source, target)
            self._delete(source)
        else:
            self._retried(lambda: self._rename_once(source, target))
        arrived = self.stat(target)
        if arrived is None or arrived.size != size:
            raise trial.BrokenPromiseError(f"a file that was moved to {target} did not arrive")

    def _copy(self, source: str, target: str) -> None:
        """Copy on the server, and make sure that an old file has not stayed in the copy's place."""
        before = self.stat(target)
        self._ask(lambda fs: fs.cp_file(self._key(source), self._key(target)))
        if self.stat(target) == before:  # Or both are from the same second.
            endings = [self.tail(path, _ENDING_BYTES)[:2] for path in (source, target)]
            if endings[0] != endings[1]:
                raise trial.BrokenPromiseError(f"a copy did not replace {target}")

    def _rename_once(self, source: str, target: str) -> None:
        """Rename, unless an attempt whose answer was lost has done so."""

        def has_left() -> bool:
            try:
                self._send(lambda fs: fs.mv(self._key(source), self._key(target)))
            except OSError:
                if self.stat(source):
                    raise
            return self.stat(source) is None

        if has_left():
            return
        # HDFS renames no file onto another, and through WebHDFS that is not even an error.
        with contextlib.suppress(FileNotFoundError):
            self._delete_once(self._key(target))
        if not has_left():
            raise trial.BrokenPromiseError(f"the server did not rename a file to {target}")

    def _delete_once(self, key: str) -> None:
        try:
            self._send(lambda fs: fs.rm_file(key))
        except TransientError:
            if not self.has_buckets:
                # For a missing file, Arrow's HDFS says only that the delete failed.
                self._check_root()
                self._send(lambda fs: fs.info(key))
            raise

    def _remove_folder(self, path: str) -> None:
        if self.stat(path):
            self._ask(lambda fs: fs.rmdir(self._key(path)))
        if not self.has_buckets and self.stat(path):  # WebHDFS's `rmdir` does nothing.
            self._delete(path)

    def _check_root(self) -> None:
        """A mistyped bucket or a dead server must not pass for a run that has not started."""
        if not self.has_buckets:
            self._ask(hidden_failures.raise_if_unreachable)
        elif not self._has_seen_bucket:
            if not self._ask(lambda fs: hidden_failures.has_bucket(fs, self._root)):
                raise OSError(f"the bucket {self._root} does not exist")
            self._has_seen_bucket = True

    def _ask(self, request: Callable[[Any], T]) -> T:
        return self._retried(lambda: self._send(request))

    def _send(self, request: Callable[[Any], T]) -> T:
        """Make a request once. Each backend has errors of its own, which become `OSError`s."""

        def with_fresh_listings() -> T:
            self._client.dircache.clear()
            return request(self._client)

        try:
            return send_in_time(with_fresh_listings)
        except (*_MISSING, TransientError):
            raise
        except Exception as error:
            raise _kind_of(error)(f"{type(error).__name__}: {error}") from error


def _kind_of(error: Exception) -> type[OSError]:
    if isinstance(error, PermissionError):
        return PermissionError
    is_lasting = isinstance(error, _LASTING) or getattr(error, "status", None) in _LASTING_STATUSES
    return OSError if is_lasting else TransientError


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise TransientError("the answer was cut short")
    if len(data) > size:
        raise trial.BrokenPromiseError(f"a request for {size:,} bytes gave {len(data):,}")
    return data


def _has_id(info: dict[str, Any]) -> bool:
    return any(info.get(name) for name in _ID_FIELDS)


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    facts = tuple(info.get(name) for name in ("size", *_ID_FIELDS, *_TIME_FIELDS, _HDFS_TIME_FIELD))
    return Entry(False, info["size"], _modified(info), facts)


def _modified(info: dict[str, Any]) -> float:
    for name in _TIME_FIELDS:
        time = info.get(name)
        if isinstance(time, str):
            with contextlib.suppress(ValueError):
                time = datetime.datetime.fromisoformat(time.replace("Z", "+00:00"))
        if isinstance(time, datetime.datetime):
            return time.timestamp()
        if isinstance(time, int | float):
            return float(time)
    return info.get(_HDFS_TIME_FIELD, 0) / 1000
