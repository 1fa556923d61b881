"""Crash-safe, exact and fast checkpoints for PaddlePaddle, in Paddle's own files."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from ppckpt.runtime import zlib_clash  # noqa: F401  Before all that needs zlib.

if TYPE_CHECKING:
    from ppckpt.api import declare_fused, init_model, load_pretrained, save_model
    from ppckpt.checkpointer import Checkpointer
    from ppckpt.config import load_config
    from ppckpt.errors import (
        CheckpointError,
        CheckpointNotFoundError,
        ConfigError,
        CorruptCheckpointError,
        MismatchError,
        SaveError,
    )
    from ppckpt.hooks.install import hook_trainers
    from ppckpt.load.report import LoadReport
    from ppckpt.loop import Loop
    from ppckpt.runs.checkpoint import Checkpoint
    from ppckpt.runs.lookup import list_checkpoints, open_checkpoint
    from ppckpt.runs.retention import Keep
    from ppckpt.tensors.pieces import Shard
    from ppckpt.training import ResumableBatchSampler, SaveSchedule, VisualDLLog, seed_step

__version__ = "1.2.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "Checkpointer",
    "ConfigError",
    "CorruptCheckpointError",
    "Keep",
    "LoadReport",
    "Loop",
    "MismatchError",
    "ResumableBatchSampler",
    "SaveError",
    "SaveSchedule",
    "Shard",
    "VisualDLLog",
    "declare_fused",
    "hook_trainers",
    "init_model",
    "list_checkpoints",
    "load_config",
    "load_pretrained",
    "open_checkpoint",
    "save_model",
    "seed_step",
]

# Each is imported at its first use, so that `ppckpt run` starts its command without NumPy.
_HOMES = {
    "api": "declare_fused init_model load_pretrained save_model",
    "checkpointer": "Checkpointer",
    "hooks.install": "hook_trainers",
    "config": "load_config",
    "load.report": "LoadReport",
    "loop": "Loop",
    "runs.checkpoint": "Checkpoint",
    "runs.lookup": "list_checkpoints open_checkpoint",
    "runs.retention": "Keep",
    "tensors.pieces": "Shard",
    "training": "ResumableBatchSampler SaveSchedule VisualDLLog seed_step",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        # The first release imported its submodules at once, so `ppckpt.errors` needed no import.
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"ppckpt.{name}"):
            return importlib.import_module(f"ppckpt.{name}")
        raise AttributeError(f"module 'ppckpt' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), "errors")
    globals()[name] = value = getattr(importlib.import_module(f"ppckpt.{home}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
