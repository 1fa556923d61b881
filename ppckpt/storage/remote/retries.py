"""The one place where a request is tried again."""

import contextlib
import itertools
import logging
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ppckpt.errors import ConfigError

T = TypeVar("T")

logger = logging.getLogger("ppckpt")

FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_LEAST_ATTEMPTS = 3
# Cleaning up after a failed save takes several requests, which need not each wait out the outage.
_OUTAGE_SECONDS = 2.0
_jitter = random.SystemRandom()  # A save must not draw from the generators that training uses.


class TransientError(OSError):
    """The request failed, and may not next time. It may also be on its way still."""


class OutageError(OSError):
    """Every attempt failed."""


class Retries:
    """Calls a request until it passes. Just after an outage, it gives up at the first failure."""

    _outage_until = 0.0

    def __call__(self, request: Callable[[], T]) -> T:
        started, patience, pause = time.monotonic(), _patience(), FIRST_PAUSE_SECONDS
        attempts = itertools.count(1)
        while True:
            try:
                result = request()
            except TransientError as error:
                has_tried_enough = next(attempts) >= _LEAST_ATTEMPTS
                has_waited_enough = time.monotonic() >= started + patience
                if (has_tried_enough and has_waited_enough) or started < self._outage_until:
                    self._outage_until = time.monotonic() + min(_OUTAGE_SECONDS, patience)
                    raise OutageError(
                        f"the storage keeps failing ({error}). If its server is only away for a "
                        "while, raise PPCKPT_RETRY_SECONDS"
                    ) from error
                logger.debug("A request failed (%s). Trying again.", error)
                time.sleep(pause * _jitter.uniform(0.75, 1.25))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._outage_until = 0.0
                return result


def _patience() -> float:
    text = os.environ.get("PPCKPT_RETRY_SECONDS") or "20"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ConfigError(f"PPCKPT_RETRY_SECONDS must be a number of seconds, not {text!r}.")
