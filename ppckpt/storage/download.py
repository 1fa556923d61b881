"""Downloads into a cache that only whole, checked files enter."""

import hashlib
import logging
import os
import re
import time
from typing import Any

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
)

_log = logging.getLogger("ppckpt")

_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.5
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# Object stores answer 403 for a missing key when listing is not allowed.
_ABSENT_STATUSES = (403, 404, 410)
_WEIGHTS_SUFFIX = re.compile(r"\.(pd[a-z]+|pth?|bin|safetensors|tar|zip|gz)$")
_PAGE = re.compile(rb"\s*(<(!doctype|html|head|body|\?xml)|version https://git-lfs|\Z)", re.I)


def is_url(path: object) -> bool:
    return isinstance(path, str) and path.strip().lower().startswith(("http://", "https://"))


def fetch(url: str, sha256: str | None = None) -> str:
    """Return the path of the URL's content in the cache, downloading it if need be."""
    from urllib.parse import unquote, urlsplit

    from filelock import FileLock

    url, sha256 = url.strip(), None if sha256 is None else checked_sha256(sha256)
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise ConfigError(f"{url!r} is not a valid URL: {error}.") from error
    name = re.sub(r"[^\w.@+-]", "_", unquote(parts.path).rpartition("/")[2])[-60:].lstrip(".")
    folder = os.path.join(_cache_dir(), hashlib.sha256(os.fsencode(url)).hexdigest()[:24])
    path = os.path.join(folder, name or "download")
    # PaddleClas names its weights without their suffix.
    urls = [url]
    if name and not _WEIGHTS_SUFFIX.search(name):
        urls.append(parts._replace(path=parts.path + ".pdparams").geturl())
    try:
        if not _is_cached(path, sha256):
            os.makedirs(folder, exist_ok=True)
            with FileLock(os.path.join(folder, ".lock")):
                if not _is_cached(path, sha256):
                    _download(urls, path, sha256)
    except OSError as error:
        raise CheckpointError(
            f"{shown(url)} cannot be stored in {folder}: {error}. Set PPCKPT_CACHE to a "
            "writable folder with room."
        ) from error
    return path


def checked_sha256(sha256: object) -> str:
    if not isinstance(sha256, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", sha256.strip()):
        raise ConfigError(f"A SHA-256 is a string of 64 hexadecimal digits, not {sha256!r}.")
    return sha256.strip().lower()


def _cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(os.path.expanduser(os.environ.get("PPCKPT_CACHE") or f"{home}/ppckpt"))


def shown(url: str) -> str:
    """Without the password and the query, which may be a signature."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def _is_cached(path: str, sha256: str | None) -> bool:
    return os.path.isfile(path) and (sha256 is None or _digest(path) == sha256)


def _digest(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()


class _TransientError(Exception):
    """The network failed, and may not next time."""


def _download(urls: list[str], path: str, sha256: str | None) -> None:
    # The lock makes one name enough, and the next attempt overwrites what a killed one left.
    draft = os.path.join(os.path.dirname(path), ".partial")
    try:
        try:
            _retry(urls[0], draft)
        except CheckpointNotFoundError:
            if len(urls) == 1:
                raise
            _retry(urls[1], draft)
        _check(shown(urls[0]), draft, sha256)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def _check(url: str, draft: str, sha256: str | None) -> None:
    with open(draft, "rb") as file:
        page = _PAGE.match(file.read(512))
    if page:
        kind = (
            "a Git LFS pointer" if b"lfs" in page[0] else "an HTML page" if page[1] else "nothing"
        )
        raise CorruptCheckpointError(f"{url} gave {kind}, not weights. Use the file's direct link.")
    if sha256 is not None and (found := _digest(draft)) != sha256:
        raise CorruptCheckpointError(
            f"{url} has the SHA-256 {found}, not {sha256}. Check the URL and the checksum."
        )


def _retry(url: str, draft: str) -> None:
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return _transfer(url, draft)
        except _TransientError as error:
            if attempt == _ATTEMPTS:
                raise CheckpointError(
                    f"{shown(url)} could not be downloaded in {_ATTEMPTS} attempts: {error}. "
                    "Check the network, or download it yourself and give its path."
                ) from error
            _log.warning("Downloading %s failed (%s). Trying again.", shown(url), error)
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))


def _transfer(url: str, draft: str) -> None:
    from http.client import HTTPException

    from tqdm import tqdm

    with _request(url) as response, open(draft, "wb") as output:
        size = response.length
        _log.info("Downloading %s", shown(url))
        label = shown(url).rpartition("/")[2]
        with tqdm(desc=label, total=size, unit="B", unit_scale=True, disable=None) as bar:
            while True:
                try:
                    chunk = response.read(_CHUNK_BYTES)
                except (OSError, HTTPException) as error:
                    raise _TransientError(f"the connection broke: {error!r}") from error
                if not chunk:
                    break
                bar.update(output.write(chunk))
        if size is not None and output.tell() != size:
            raise _TransientError(f"it was cut after {output.tell():,} of {size:,} bytes")
        output.flush()
        os.fsync(output.fileno())


def _request(url: str) -> Any:
    import urllib.request
    from http.client import HTTPException, InvalidURL
    from urllib.error import HTTPError
    from urllib.parse import quote

    escaped = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    try:
        request = urllib.request.Request(escaped, headers={"User-Agent": "ppckpt"})
        return urllib.request.build_opener().open(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code in _TRANSIENT_STATUSES:
            raise _TransientError(error) from error
        kind = CheckpointNotFoundError if error.code in _ABSENT_STATUSES else CheckpointError
        raise kind(f"{shown(url)} answered with {error}. Check the URL.") from error
    except (InvalidURL, ValueError) as error:
        raise ConfigError(f"{shown(url)!r} is not a valid URL.") from error
    except (OSError, HTTPException) as error:
        raise _TransientError(error) from error
