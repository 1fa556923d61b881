"""What the drop-in modules share: their callers' configs, loggers and errors."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ppckpt import api
from ppckpt.config import Settings
from ppckpt.config.settings import global_section
from ppckpt.errors import CheckpointNotFoundError
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import read_contents
from ppckpt.storage import Location, PathLike, locate
from ppckpt.tensors.pieces import Shard

log = logging.getLogger("ppckpt")

# The project's own trainer reads these, and takes values that ours would not, such as -1.
_TRAINER_KEYS = {"save_epoch_step", "save_interval", "seed", "use_visualdl"}


class MissingPathError(CheckpointNotFoundError, ValueError):
    """The projects raise `ValueError` for a missing path, and their callers catch that."""


@contextlib.contextmanager
def missing_as_value_error() -> Iterator[None]:
    try:
        yield
    except CheckpointNotFoundError as error:
        raise MissingPathError(*error.args) from None


def settings_of(config: Mapping[str, Any], **overrides: Any) -> Settings:
    section = {k: v for k, v in global_section(config).items() if k not in _TRAINER_KEYS}
    return Settings.from_config({"Global": section | overrides})


def start(
    settings: Settings,
    model: Any,
    optimizer: Any = None,
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
) -> Checkpoint | None:
    """Resume, or else load pretrained weights. Returns the checkpoint if it resumed."""
    with missing_as_value_error():
        return api.start_with_session(
            settings, model, optimizer, extras=extras, shards=shards, drop_in=True
        )


def progress(checkpoint: Checkpoint) -> dict[str, Any]:
    from ppckpt.load import start

    return start.progress(checkpoint)


def last_epoch(checkpoint: Checkpoint) -> int:
    return progress(checkpoint)["start_epoch"] - 1


def resume(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
) -> Checkpoint:
    settings = Settings(checkpoints=path if isinstance(path, str) and path else str(locate(path)))
    checkpoint = start(settings, model, optimizer, extras, shards)
    assert checkpoint is not None  # A path that names no checkpoint has raised.
    return checkpoint


def stored_dtypes(path: PathLike) -> dict[str, str]:
    """The type of each weight at a path. No tensor is read."""
    with missing_as_value_error():
        return read_contents(path, lambda c: {k: t.dtype for k, t in c.weights.tensors.items()})


def write_file(file: Location, text: str) -> None:
    file.storage.make_dirs(file.parent.path)
    file.storage.replace(file.path, text.encode())


def trainers_logger(name: str) -> logging.Logger | None:
    """The suite's logger, if it has set one up."""
    return logger if (logger := logging.getLogger(name)).handlers else None


def is_logger(value: Any) -> bool:
    return callable(getattr(value, "info", None))


@contextlib.contextmanager
def logging_to(logger: Any) -> Iterator[None]:
    """Hand this thread's messages to the caller's logger, which needs no more than `info`."""
    if not is_logger(logger) or getattr(logger, "logger", logger) is log:
        yield
        return
    thread, level, threshold = threading.get_ident(), log.level, log.getEffectiveLevel()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return record.levelno >= threshold
        getattr(logger, record.levelname.lower(), logger.info)(record.getMessage())
        return False

    log.addFilter(divert)
    log.setLevel(min(threshold, logging.INFO))
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeFilter(divert)
