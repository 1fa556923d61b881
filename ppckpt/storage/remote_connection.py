"""An fsspec file system that caches nothing, retries in one place, and outlasts forks and exit."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ppckpt.errors import ConfigError

T = TypeVar("T")

logger = logging.getLogger("ppckpt")

_RETRY_SECONDS = 20.0
_LEAST_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
# Cleaning up after a failed save takes several requests, which need not each wait out the outage.
_OUTAGE_SECONDS = 2.0
_S3_SCHEMES = ("s3", "s3a")
_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "az": "adlfs", "oss": "ossfs"}

_connections: dict[str, Connection] = {}


class TransientError(OSError):
    """The request failed, and may not next time."""


class Connection:
    @classmethod
    def to(cls, url: str) -> Connection:
        """Shared between URLs for as long as the settings stay the same."""
        scheme = url.partition(":")[0]
        kind = _file_system_class(scheme, url)
        options = _options(kind, scheme, url)
        credentials = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        settings = repr((kind, options, credentials))
        if settings not in _connections:
            _connections[settings] = cls(kind, scheme, options)
        return _connections[settings]

    def __init__(self, kind: Any, scheme: str, options: dict[str, Any]) -> None:
        self.is_s3 = scheme in _S3_SCHEMES
        self.has_buckets = not kind.root_marker and "host" not in options
        place = [options.get(name) for name in ("endpoint_url", "host", "port", "account_name")]
        self.server = f"{kind.__name__}{place}"
        self.strip_protocol: Callable[[str], str] = kind._strip_protocol
        self._kind = kind
        self._options = options
        self._by_process: dict[int, Any] = {}
        self._outage_until = 0.0

    @property
    def fs(self) -> Any:
        """A forked child needs its own, and must not close its parent's by dropping it."""
        if os.getpid() not in self._by_process:
            fs = self._kind(**self._options)
            if self.is_s3:
                fs.retries = 1
            if fs.async_impl:
                fs.loop.set_default_executor(LastingExecutor())
            self._by_process.setdefault(os.getpid(), fs)
        return self._by_process[os.getpid()]

    def retried(self, request: Callable[[], T]) -> T:
        """Repeat a request that is safe to repeat, while it raises `TransientError`."""
        started, patience = time.monotonic(), _patience()
        for attempt in itertools.count(1):
            try:
                result = request()
            except TransientError as error:
                waited = time.monotonic() - started
                if started < self._outage_until or (
                    attempt >= _LEAST_ATTEMPTS and waited >= patience
                ):
                    self._outage_until = time.monotonic() + min(_OUTAGE_SECONDS, patience)
                    raise OSError(f"the storage keeps failing ({error})") from error
                logger.debug("A request failed (%s). Trying again.", error)
                time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 9), _LONGEST_PAUSE_SECONDS))
            else:
                self._outage_until = 0.0
                return result
        raise AssertionError("unreachable")


def _patience() -> float:
    text = os.environ.get("PPCKPT_RETRY_SECONDS") or _RETRY_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ConfigError(f"PPCKPT_RETRY_SECONDS must be a number of seconds, not {text!r}.")


def _file_system_class(scheme: str, url: str) -> Any:
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        if scheme in _S3_SCHEMES:
            advice = "Run: pip install 'ppckpt[s3]'"
        else:
            advice = f"Run: pip install 'ppckpt[remote]' {_PACKAGES.get(scheme, '')}".strip()
        raise ConfigError(f"{url} needs a package that is missing ({error}). {advice}") from error
    except ValueError as error:
        raise ConfigError(
            f"fsspec knows no storage called {scheme}://. Check {url}, or install the package "
            "that provides it."
        ) from error


def _options(kind: Any, scheme: str, url: str) -> dict[str, Any]:
    from fsspec.config import apply_config

    options = apply_config(kind, kind._get_kwargs_from_urls(url))
    # Other processes write here too, so a cached listing would hide their commits.
    options.update(use_listings_cache=False, skip_instance_cache=True)
    if scheme in _S3_SCHEMES:
        # Fixed now, so that a later change of the environment cannot redirect a running job.
        options["endpoint_url"] = (
            options.get("endpoint_url")
            or options.get("client_kwargs", {}).get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        options["config_kwargs"] = {
            "retries": {"total_max_attempts": 1},
            "read_timeout": 60,
            **options.get("config_kwargs", {}),
        }
    return options


class LastingExecutor(ThreadPoolExecutor):
    """Runs jobs inline once Python has stopped its pools, as it does before a last save ends."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
