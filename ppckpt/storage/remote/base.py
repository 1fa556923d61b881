"""What all remote storages share. Each request is durable once it is answered.

A request that got no answer may land at any later time, and must then change nothing. So a file is
written as a draft, under a name that is never used again, and copied into place: a late write only
leaves a draft behind, and a late copy finds its source gone. For late deletes, see `remove`.
"""

import contextlib
import errno
import os
import posixpath
import re
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from ppckpt.storage.base import Entry, File, Lock, Storage
from ppckpt.storage.remote.file import RemoteFile
from ppckpt.storage.remote.lease import Lease
from ppckpt.storage.remote.retries import OutageError, Retries, TransientError
from ppckpt.storage.remote.threads import LastingExecutor

Tail = tuple[bytes, int, object]  # The last bytes, the size of the whole, and its version.

FOLDER = Entry(True, 0, 0.0, None)
DRAFT = re.compile(r"\..+\.([0-9a-f]{8}\.draft|uploading)")
DELETES_AT_ONCE = 32
_LATE_SECONDS = 900  # Stores refuse a request whose signature is older.
_SERVER_OPTIONS = ("endpoint_url", "endpoint", "host", "port", "account_name")


class RemoteStorage(Storage):
    """The bucket or the host called `root`. Only a missing file is a `FileNotFoundError`."""

    def __init__(self, backend: Any, scheme: str, root: str, options: dict[str, Any]) -> None:
        self._backend, self._scheme, self._root, self._options = backend, scheme, root, options
        self._server = f"{backend.__name__}{[options.get(name) for name in _SERVER_OPTIONS]}"
        self.named_urls: set[str] = set()  # What users gave, unlike where we look by ourselves.
        self._retried = Retries()
        self._client_by_process: dict[int, Any] = {}
        self._work_folders: dict[str, str] = {}  # By run, where its lease is.
        self._abandoned: set[str] = set()  # Drafts that an outage kept us from deleting.
        self._unsafe_until: dict[str, float] = {}  # Files that a late delete may still hit.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStorage) and other._server == self._server

    def __hash__(self) -> int:
        return hash(self._server)

    @property
    @abstractmethod
    def has_buckets(self) -> bool:
        """True of an object store, and false of a file server, which has real folders."""

    def canonical(self, path: str) -> str:
        root, *names = url_parts(path) or [""]
        return "/".join([self._server, root.rpartition("@")[2], *names])

    def open(self, path: str) -> File:
        return RemoteFile(self, path)

    def tail(self, path: str, size: int) -> Tail:
        if self._abandoned and not self._discard():  # A late copy of ours could overtake the read.
            raise OutageError("the storage keeps failing")
        return self._retried(lambda: self._tail_once(path, size))

    @abstractmethod
    def read(self, path: str, version: Any, start: int, stop: int) -> bytes | None:
        """These bytes, or None if the file is no longer the version that `tail` gave."""

    def replace(self, path: str, data: bytes) -> None:
        self._publish(path, lambda key: self._put_once(key, data))

    @abstractmethod
    def replace_if(self, path: str, data: bytes, version: Any) -> bool:
        """Write unless the file has changed from `version` (None: absent). False if it has."""

    def move(self, source: str, target: str) -> None:
        if (wait := self._unsafe_until.get(self._key(target), 0) - time.monotonic()) > 0:
            raise OSError(
                f"an earlier request to delete {target} got no answer, and this store would still "
                f"carry it out. Save again in {wait / 60 + 1:.0f} minutes"
            )
        self._move(source, target)

    def remove(self, path: str) -> None:
        """Where a late delete cannot be tied to one version, its name is avoided for a while."""

        def attempt() -> None:
            try:
                self._delete_once(self._key(path))
            except TransientError:
                self._unsafe_until[self._key(path)] = time.monotonic() + _LATE_SECONDS
                raise

        with contextlib.suppress(FileNotFoundError):
            self._retried(attempt)

    def withdraw(self, path: str, placeholder: bytes = b"") -> None:
        if not self.has_buckets:  # A file server takes one connection's requests in order.
            self._delete(path)
        elif self.stat(path):
            self.replace(path, placeholder)

    def remove_tree(self, path: str) -> None:
        files = []
        for name, entry in sorted(self.list_dir(path).items()):
            if entry.is_dir:
                self.remove_tree(f"{path}/{name}")
            else:
                files.append(f"{path}/{name}")
        if self.has_buckets and len(files) > DELETES_AT_ONCE:  # Each rank stages files of its own.
            with LastingExecutor(DELETES_AT_ONCE, "ppckpt-delete") as pool:
                list(pool.map(self._delete, files))
        else:
            for file in files:
                self._delete(file)
        self._remove_folder(path)

    def make_dirs(self, path: str) -> None:
        return

    def sync_dir(self, path: str) -> None:
        return

    def lock(self, path: str) -> Lock:
        work = posixpath.dirname(path)
        if self.has_buckets:
            self._work_folders[f"{posixpath.dirname(work)}/"] = work
        self.check_can_commit(work)
        return Lease(self, path)

    def is_being_replaced(self, path: str) -> bool:
        """Whether a file that was just found absent may be between two versions.

        A file server may delete the old file before it renames the draft.
        """
        if self.has_buckets:
            return False
        folder, name = posixpath.split(path)
        return any(
            found == name or (found.startswith(f".{name}.") and DRAFT.fullmatch(found))
            for found in self.list_dir(folder)
        )

    def clear_drafts(self, folder: str) -> None:
        for name in filter(DRAFT.fullmatch, self.list_dir(folder)):
            self._delete(f"{folder}/{name}")

    def _publish(self, path: str, put: Callable[[str], object]) -> None:
        """Have `put` write a draft, and move that into place."""
        drafts: list[str] = []

        def attempt() -> None:
            # A name for each attempt, or a late one would bring back the source of a late copy.
            drafts.append(self._new_draft(path))
            put(self._key(drafts[-1]))

        try:
            self._retried(attempt)
            self._move(drafts[-1], path)
            drafts.pop()
        finally:
            self._discard(*drafts)

    def _new_draft(self, path: str) -> str:
        """Name a draft. Those of a run's files go beside its lease, where the next writer looks."""
        for run, work in sorted(self._work_folders.items(), reverse=True):
            if path.startswith(run) and not path.startswith(f"{work}/"):
                path = f"{work}/{posixpath.basename(path)}"
                break
        return hidden_beside(path, f"{secrets.token_hex(4)}.draft")

    def _discard(self, *drafts: str) -> bool:
        """Delete these drafts and any from before. False if an outage puts that off."""
        for draft in (*drafts, *self._abandoned):
            try:
                self._delete(draft)
            except OutageError:
                self._abandoned.update(drafts)
                return False
            except OSError:  # It was refused, and would be again.
                pass
            self._abandoned.discard(draft)
        return True

    def _delete(self, path: str) -> None:
        """Delete a file whose name is never used again."""
        with contextlib.suppress(FileNotFoundError):
            self._retried(lambda: self._delete_once(self._key(path)))

    def _parts_inside_root(self, path: str) -> list[str]:
        """A look for `s3://run.pdparams`, beside `s3://run`, must not reach a stranger's bucket."""
        if url_parts(path)[:1] != [self._root] and self.has_buckets:
            raise not_found(path)
        return url_parts(path)

    @property
    def _client(self) -> Any:
        """A forked child needs its own, and must not close its parent's by dropping it."""
        if os.getpid() not in self._client_by_process:
            self._client_by_process.setdefault(os.getpid(), self._connect())
        return self._client_by_process[os.getpid()]

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _key(self, path: str) -> str:
        """What the client calls this URL."""

    @abstractmethod
    def _tail_once(self, path: str, size: int) -> Tail: ...

    @abstractmethod
    def _put_once(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def _delete_once(self, key: str) -> None: ...

    @abstractmethod
    def _move(self, source: str, target: str) -> None: ...

    @abstractmethod
    def _remove_folder(self, path: str) -> None:
        """Remove an empty folder, if the server keeps one."""


def not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def hidden_beside(path: str, suffix: str) -> str:
    folder, name = posixpath.split(path)
    return f"{folder}/.{name}.{suffix}"


def url_parts(url: str) -> list[str]:
    return [part for part in url.partition(":")[2].split("/") if part]
