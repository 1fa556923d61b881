"""Downloads a URL into a cache that only whole, checked files enter, or a model from the hub."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
)

logger = logging.getLogger("ppckpt")

_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.5
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# Object stores answer 403 for a missing key when listing is not allowed.
_ABSENT_STATUSES = (403, 404, 410)
_WEIGHTS_SUFFIX = re.compile(r"\.(pd[a-z]+|pth?|bin|safetensors|tar|zip|gz)$")
_PAGE = re.compile(rb"\s*(<(!doctype|html|head|body|\?xml)|version https://git-lfs|\Z)", re.I)
# The scheme is required, so that a mistyped path never fetches a stranger's model.
_MODEL_ID = re.compile(r"hf://(?P<name>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[\w.-]+))?/?")
_INDEX = ".index.json"
_HUB_FILES = ("model.safetensors", "model_state.pdparams", "pytorch_model.bin")


def is_url(path: object) -> bool:
    """Whether it names something that `fetch` downloads."""
    if not isinstance(path, str):
        return False
    path = path.strip()
    return path.lower().startswith(("http://", "https://")) or bool(_MODEL_ID.fullmatch(path))


def fetch(url: str, sha256: str | None = None) -> str:
    """Return the path of the URL's content in the cache, downloading it if need be."""
    url = url.strip()
    if sha256 is not None:
        sha256 = sha256.lower()
    model = _MODEL_ID.fullmatch(url)
    if model is None:
        return _fetch_file(url, sha256)
    path = _fetch_from_hub(url, model["name"], model["revision"])
    _check_sha256(url, path, sha256)
    return path


def _fetch_file(url: str, sha256: str | None) -> str:
    from urllib.parse import unquote, urlsplit

    from filelock import FileLock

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
            f"{without_secrets(url)} cannot be stored in {folder}: {error}. Set PPCKPT_CACHE to a "
            "writable folder with room."
        ) from error
    return path


def _cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(os.path.expanduser(os.environ.get("PPCKPT_CACHE") or f"{home}/ppckpt"))


def without_secrets(url: str) -> str:
    """Drop the password, and the query, which may be a signature."""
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
        _check_is_no_page(without_secrets(urls[0]), draft)
        _check_sha256(without_secrets(urls[0]), draft, sha256)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def _check_is_no_page(url: str, draft: str) -> None:
    with open(draft, "rb") as file:
        page = _PAGE.match(file.read(512))
    if page is None:
        return
    kind = "an HTML page" if page[1] else "nothing"
    if b"lfs" in page[0]:
        kind = "a Git LFS pointer"
    raise CorruptCheckpointError(f"{url} gave {kind}, not weights. Use the file's direct link.")


def _check_sha256(url: str, path: str, sha256: str | None) -> None:
    if sha256 is not None and (found := _digest(path)) != sha256:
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
                    f"{without_secrets(url)} could not be downloaded in {_ATTEMPTS} attempts: "
                    f"{error}. Check the network, or download it yourself and give its path."
                ) from error
            logger.warning("Downloading %s failed (%s). Trying again.", without_secrets(url), error)
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))


def _transfer(url: str, draft: str) -> None:
    from http.client import HTTPException

    from tqdm import tqdm

    with _request(url) as response, open(draft, "wb") as output:
        size = response.length
        logger.info("Downloading %s", without_secrets(url))
        title = without_secrets(url).rpartition("/")[2]
        with tqdm(desc=title, total=size, unit="B", unit_scale=True, disable=None) as bar:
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
        raise kind(f"{without_secrets(url)} answered with {error}. Check the URL.") from error
    except (InvalidURL, ValueError) as error:
        raise ConfigError(f"{without_secrets(url)!r} is not a valid URL.") from error
    except (OSError, HTTPException) as error:
        raise _TransientError(error) from error


def _fetch_from_hub(model_id: str, name: str, revision: str | None) -> str:
    """Download `hf://OWNER/NAME[@REVISION]`, and return the path of its weights or their index.

    Only one format of the weights is downloaded, with the config beside it.
    """
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError as error:
        raise ConfigError(
            f"{model_id} needs huggingface_hub. Run: pip install 'ppckpt[hub]'"
        ) from error

    def download(file: str) -> str | None:
        try:
            return huggingface_hub.hf_hub_download(name, file, revision=revision)
        except errors.EntryNotFoundError as error:
            reasons.append(error)
            return None

    reasons: list[Exception] = []
    try:
        path = _download_model(download)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise CheckpointNotFoundError(
            f"The hub has no model {model_id}, or you may not read it. Check the name, and for a "
            "gated model log in."
        ) from error
    except Exception as error:  # The library passes on its HTTP client's errors.
        raise CheckpointError(f"{model_id} could not be downloaded: {error}") from error
    if path is None:
        raise CheckpointNotFoundError(
            f"No weights of {model_id} could be downloaded ({reasons[-1]}). Check that it has "
            f"one of {', '.join(_HUB_FILES)}, or download it yourself and give the path."
        )
    return path


def _download_model(download: Callable[[str], str | None]) -> str | None:
    names = [name + suffix for name in _HUB_FILES for suffix in ("", _INDEX)]
    path = next(filter(None, map(download, names)), None)
    if path is None:
        return None
    download("config.json")
    if path.endswith(_INDEX):
        with open(path, encoding="utf-8") as index:
            shards = set(json.load(index)["weight_map"].values())
        if not all(map(download, sorted(shards))):
            return None
    return path
