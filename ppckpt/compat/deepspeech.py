"""In place of `utils.checkpoint` in DeepSpeech, Parakeet and early PaddleSpeech."""

import numbers
import re
from typing import Any

from ppckpt import api
from ppckpt.compat import _calls
from ppckpt.config import Settings
from ppckpt.errors import ConfigError
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import list_checkpoints
from ppckpt.storage import PathLike, locate

__all__ = ["load_parameters", "save_parameters"]

_NUMBERED = re.compile(r"(?:.*-)?(\d{1,18})")


def load_parameters(
    model: Any,
    optimizer: Any = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_path: PathLike | None = None,
) -> int:
    """Resume from the path, or else from the directory's newest checkpoint.

    Returns its iteration: 0 if the directory has no checkpoint, or if it records none.
    """
    if checkpoint_path:
        return _iteration(_calls.resume(checkpoint_path, model, optimizer))
    if not checkpoint_dir:
        raise ConfigError("load_parameters has no path. Give checkpoint_dir or checkpoint_path.")
    # Evaluation may run on one rank, and auto_resume would wait for the others.
    if optimizer is None and list_checkpoints(checkpoint_dir):
        return _iteration(_calls.resume(checkpoint_dir, model))
    settings = Settings(auto_resume=True, save_model_dir=str(locate(checkpoint_dir)))
    checkpoint = _calls.start(settings, model, optimizer)
    return _iteration(checkpoint) if checkpoint else 0


def save_parameters(
    checkpoint_dir: PathLike, iteration: int, model: Any, optimizer: Any = None
) -> None:
    """Save `step-N.*`, and make it the last line of the record. Only rank 0 writes."""
    if not isinstance(iteration, numbers.Integral) or iteration < 0:
        raise ConfigError(f"iteration must be a whole number from 0, not {iteration!r}.")
    api.save_with_session(model, optimizer, checkpoint_dir, [f"step-{int(iteration)}"], {})


def _iteration(checkpoint: Checkpoint) -> int:
    if checkpoint.step is not None:
        return checkpoint.step
    numbered = _NUMBERED.fullmatch(checkpoint.name)
    return int(numbered[1]) if numbered else 0
