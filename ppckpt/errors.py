"""The errors that ppckpt raises. Each message names the file, the cause and the way out."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """The base of every error from ppckpt."""


class CheckpointNotFoundError(CheckpointError):
    """A path names no checkpoint, or several with no order among them."""


class ReplacedError(CheckpointNotFoundError):
    """A writer replaced or pruned the checkpoint. Readers that know a path resolve it again."""

    @classmethod
    def of(cls, prefix: object) -> "ReplacedError":
        return cls(
            f"{prefix} was replaced or pruned after it was opened. Open it, or its run, again."
        )


class CorruptCheckpointError(CheckpointError):
    """A file is damaged, or is not what its name says."""


class MismatchError(CheckpointError):
    """A sound checkpoint does not fit the model, the optimizer or the extras."""


class SaveError(CheckpointError):
    """A save failed. What was committed before is whole."""


class ConfigError(CheckpointError, ValueError):
    """A config value or an argument is wrong."""


def some_of(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f"{separator}(and {len(texts) - limit} more)" if len(texts) > limit else ""
    return separator.join(texts[:limit]) + rest
