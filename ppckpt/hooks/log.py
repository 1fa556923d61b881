"""What the hooks say in a trainer's log, and how their lines get there."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from ppckpt.config import Settings

logger = logging.getLogger("ppckpt")


def features_in_force(settings: Settings, resume: str, by_step: bool, on_signal: bool) -> str:
    """Return the list for the line that opens a run."""
    features = [
        f"{'background' if settings.async_save else 'atomic'} saves in {settings.save_model_dir}",
        f"auto_resume {'on' if settings.auto_resume else 'off'}",
        resume,
    ]
    if by_step and settings.save_batch_step:
        features.append(f"a save every {settings.save_batch_step} steps")
    if by_step and settings.save_seconds:
        features.append(f"a save every {settings.save_seconds:g} s")
    if settings.mirror_dir:
        features.append("a mirror")
    if on_signal:
        features.append("a save and status 75 on SIGTERM")
    retention = {
        "the last {}": settings.keep_checkpoint_max,
        "the best {}": settings.keep_best,
        "every {} steps": settings.keep_every,
    }
    if kept := [rule.format(count) for rule, count in retention.items() if count]:
        features.append(f"keeping {' and '.join(kept)}")
    if settings.check_finite:
        features.append("check_finite")
    return ", ".join(features)


@contextlib.contextmanager
def logged_by(trainers_logger: Any) -> Iterator[None]:
    """Put ppckpt's lines in the trainer's log, those of background saves too."""
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Forward(trainers_logger)], False
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


class _Forward(logging.Handler):
    """Hands each message to an object that has `info`, and each warning only once."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno == logging.WARNING:
            if message in self._warned:  # A resume may read its checkpoint twice.
                return
            self._warned.add(message)
        getattr(self._target, record.levelname.lower(), self._target.info)(message)
