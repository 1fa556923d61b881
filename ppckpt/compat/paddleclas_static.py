"""In place of PaddleClas's `ppcls.static.save_load`. No call needs the executor that it takes.

Importing this also hooks PaddleClas's static trainer, as `ppckpt run` does.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ppckpt.compat import _calls, _programs
from ppckpt.hooks.install import hook_suite
from ppckpt.storage import PathLike

__all__ = ["init_model", "load_params", "save_model"]


def init_model(global_config: Mapping[str, Any], program: Any, exe: Any) -> None:
    """Resume from `checkpoints`, or else load each of `pretrained_model`."""
    with _calls.logging_to(_calls.trainers_logger("ppcls")):
        _calls.start(_calls.settings_of(global_config), program)


def load_params(
    exe: Any, prog: Any, path: PathLike, ignore_params: Iterable[str] | None = None
) -> None:
    """Load the weights that fit, except those whose names start with a match of a pattern."""
    _programs.load_weights(prog, path, ignore_params)


def save_model(
    program: Any, model_path: PathLike, epoch_id: int | str, prefix: str = "ppcls"
) -> None:
    """Save `model_path/epoch_id/prefix.*`. Only rank 0 writes."""
    _programs.save_epoch(program, model_path, epoch_id, prefix)


hook_suite("paddleclas")
hook_suite("paddleclas_static")
