"""Storage on whatever fsspec reaches. Each request is durable once it is answered."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from ppckpt.errors import ConfigError
from ppckpt.storage.base import Entry, File, Location, Lock, Storage, Writable
from ppckpt.storage.remote_connection import Connection
from ppckpt.storage.remote_file import RemoteFile
from ppckpt.storage.remote_lease import Lease
from ppckpt.storage.remote_objects import FsspecObjects, Objects
from ppckpt.storage.remote_s3 import S3Objects


def locate_url(text: str) -> Location:
    scheme, _, rest = text.partition("://")
    scheme, rest = scheme.lower(), re.sub("/+", "/", rest).rstrip("/")
    if scheme in ("http", "https"):
        raise ConfigError(
            "An http(s) URL names one file to download. A run needs a directory, or a storage "
            "URL such as s3://bucket/run."
        )
    if {".", ".."} & set(rest.split("/")):
        raise ConfigError(f"{text} has a . or .. in it, which a URL takes literally. Spell it out.")
    url = f"{scheme}://{rest}"
    connection = Connection.to(url)
    bucket = rest.partition("/")[0] if connection.has_buckets else None
    if bucket == "" or not rest:
        raise ConfigError(f"{text} names no place. Write {scheme}://bucket/run.")
    objects = S3Objects(connection, bucket or "") if connection.is_s3 else FsspecObjects(connection)
    return Location(RemoteStorage(connection.server, bucket, objects), url)


@dataclass(frozen=True)
class RemoteStorage(Storage):
    """One bucket, or one whole file system where there are no buckets."""

    server: str
    bucket: str | None
    objects: Objects = field(compare=False)

    def open(self, path: str) -> File:
        return RemoteFile(self.objects, path, self._key)

    def stat(self, path: str) -> Entry | None:
        return self.objects.stat(self._key(path)) if self._holds(path) else None

    def list_dir(self, path: str) -> Mapping[str, Entry]:
        return self.objects.list_dir(self._key(path)) if self._holds(path) else {}

    def create(self, path: str) -> AbstractContextManager[Writable]:
        return self.objects.upload(self._key(path))

    def replace(self, path: str, data: bytes) -> None:
        self.objects.put(self._key(path), data)

    def move(self, source: str, target: str) -> None:
        self.objects.move(self._key(source), self._key(target))

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.objects.delete(self._key(path))

    def remove_tree(self, path: str) -> None:
        self.objects.delete_tree(self._key(path))

    def make_dirs(self, path: str) -> None:
        self.objects.make_dirs(self._key(path))

    def sync_dir(self, path: str) -> None:
        return

    def lock(self, path: str) -> Lock:
        return Lease(self.objects, self._key(path))

    def canonical(self, path: str) -> str:
        return f"{self.server}/{self.bucket}/{self._key(path)}" if self._holds(path) else path

    def _holds(self, path: str) -> bool:
        """A look for `s3://run.pdparams`, beside `s3://run`, must not reach a stranger's bucket."""
        return self.bucket is None or next(_parts(path), None) == self.bucket

    def _key(self, path: str) -> str:
        if not self._holds(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self.objects.key(f"{path.partition(':')[0]}://{'/'.join(_parts(path))}")


def _parts(url: str) -> Iterator[str]:
    return filter(None, url.partition(":")[2].split("/"))
