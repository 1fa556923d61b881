"""Crash-safe, exact and fast checkpoints for PaddlePaddle, in Paddle's own files."""

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    MismatchError,
    SaveError,
)

__version__ = "1.0.0"

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "ConfigError",
    "CorruptCheckpointError",
    "MismatchError",
    "SaveError",
]
