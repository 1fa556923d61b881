"""Chooses the storage for a URL."""

import os
import re
from typing import Any

from ppckpt.errors import ConfigError
from ppckpt.storage.base import Location
from ppckpt.storage.remote.base import RemoteStorage
from ppckpt.storage.remote.generic import FsspecStorage
from ppckpt.storage.remote.s3 import S3Storage

_S3_SCHEMES = ("s3", "s3a")
_PACKAGES = {
    "abfs": "adlfs",
    "az": "adlfs",
    "bos": "bosfs",
    "gcs": "gcsfs",
    "gs": "gcsfs",
    "hdfs": "pyarrow",
    "oss": "ossfs",
    "webhdfs": "requests",
}
_SETTING_VARIABLES = ("AWS_", "BCE_", "BOS_", "OSS_")

_storages: dict[str, RemoteStorage] = {}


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
    backend, options = _backend(scheme, text)
    root = rest.partition("/")[0]
    if not rest or not (root or backend.root_marker or "host" in options):
        raise ConfigError(f"{text} names no place. Write {scheme}://bucket/run.")
    # URLs share a storage, and its connections, for as long as the settings stay the same.
    variables = sorted(i for i in os.environ.items() if i[0].startswith(_SETTING_VARIABLES))
    kind = S3Storage if scheme in _S3_SCHEMES else FsspecStorage
    storage = kind(backend, scheme, root, options)
    settings = repr((backend, root, options, variables))
    shared, url = _storages.setdefault(settings, storage), f"{scheme}://{rest}"
    shared.named_urls.add(url)
    return Location(shared, url)


def _backend(scheme: str, url: str) -> tuple[Any, dict[str, Any]]:
    """fsspec's class for a scheme, and the options that the user has configured for it."""
    try:
        import fsspec.config

        if scheme == "bos" and scheme not in fsspec.available_protocols():
            # bosfs does not register itself.
            fsspec.register_implementation("bos", "bosfs.BOSFileSystem", errtxt="no module bosfs")
        backend = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        packages = f"'ppckpt[remote]' {_PACKAGES.get(scheme, '')}".strip()
        raise ConfigError(
            f"{url} needs a package that is missing ({error}). Run: pip install "
            + ("'ppckpt[s3]'" if scheme in _S3_SCHEMES else packages)
        ) from error
    except ValueError as error:
        raise ConfigError(
            f"fsspec knows no storage called {scheme}://. Check {url}, or install the package "
            "that provides it."
        ) from error
    return backend, fsspec.config.apply_config(backend, {})
