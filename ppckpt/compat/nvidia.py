"""In place of `utils.save_load` in NVIDIA's ResNet-50. No call needs the executor that it takes."""

from collections.abc import Iterable, Sequence
from typing import Any

from ppckpt.compat import _calls, _programs
from ppckpt.storage import PathLike, locate

__all__ = ["init_ckpt", "init_pretrained", "init_program", "load_params", "save_model"]


def load_params(prog: Any, path: PathLike, ignore_params: Iterable[str] | None = None) -> None:
    """Load the weights that fit, except those whose names start with a match of a pattern."""
    _programs.load_weights(prog, path, ignore_params)


def init_ckpt(path_to_ckpt: PathLike | None, program: Any, exe: Any) -> None:
    """Resume from a prefix, an epoch's folder or a run's newest epoch. No path means no resume."""
    if path_to_ckpt:
        _calls.resume(path_to_ckpt, program)


def init_pretrained(path_to_pretrained: PathLike | Sequence[PathLike] | None, program: Any) -> None:
    """Load weights from a path, or from each of a list in turn."""
    if path_to_pretrained:
        _programs.load_weights(program, path_to_pretrained)


def init_program(args: Any, program: Any, exe: Any) -> None:
    """Resume from `args.from_checkpoint`, or else load `args.from_pretrained_params`."""
    if not getattr(args, "from_checkpoint", None):
        init_pretrained(getattr(args, "from_pretrained_params", None), program)
        return
    checkpoint = _calls.resume(args.from_checkpoint, program)
    start_epoch = getattr(args, "start_epoch", None)
    next_epoch = _calls.last_epoch(checkpoint) + 1
    in_epoch_folder = locate(checkpoint.path).parent.name.isdecimal()
    if in_epoch_folder and start_epoch not in (None, next_epoch):
        _calls.log.warning(
            "args.start_epoch is %s, but %s goes on at epoch %s. Set it to that, or training will "
            "repeat or skip epochs.",
            start_epoch,
            checkpoint.path,
            next_epoch,
        )


def save_model(program: Any, model_path: PathLike, epoch_id: int | str, prefix: str) -> None:
    """Save `model_path/epoch_id/prefix.*`. Only rank 0 writes."""
    _programs.save_epoch(program, model_path, epoch_id, prefix)
