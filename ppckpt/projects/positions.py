"""Where each project keeps a checkpoint's position and scores.

Each function returns None for a checkpoint that is not its project's. `known.py` puts them into
the projects' records.
"""

import re
from collections.abc import Mapping
from typing import Any

from ppckpt.formats.paddle_pickle import SCHEDULER
from ppckpt.projects import layouts
from ppckpt.projects.saved import Position, Saved, whole_number
from ppckpt.projects.trainer_folders import TrainerFolder
from ppckpt.storage import File
from ppckpt.tensors import CHUNK_BYTES

_GAN_NAME = re.compile(r"(epoch|iter)_(\d{1,18})_(checkpoint|weight)")
_LIGHTNING_VERSION = "pytorch-lightning_version"
_MODEL_YML = "model.yml"
_MAX_YML_BYTES = 16 << 20


def lightning_position(saved: Saved) -> Position | None:
    """Lightning's `epoch` is the index of the running epoch, finished or not."""
    epoch, step = saved.stated
    if _LIGHTNING_VERSION not in saved.states or epoch is None:
        return None
    loop = _inside(saved.states, "loops", "fit_loop")
    if not loop:
        # Before 1.6, which began to store the loops' progress, it stored the next index.
        is_old = re.match(r"0\.|1\.[0-5]\.", str(saved.states[_LIGHTNING_VERSION]))
        return Position(epoch if is_old else epoch + 1, step)
    epochs = _inside(loop, "epoch_progress", "current")
    is_at_end = _inside(loop, "epoch_loop.batch_progress").get("is_last_batch") is True
    return Position(whole_number(epochs.get("started" if is_at_end else "completed"), epoch), step)


def lightning_scores(saved: Saved) -> Mapping[Any, Any] | None:
    if _LIGHTNING_VERSION not in saved.states:
        return None
    callbacks = _inside(saved.states, "callbacks")
    states = (_inside(callbacks, name) for name in callbacks)
    return {str(s["monitor"]): s.get("current_score") for s in states if s.get("monitor")}


def trainer_position(saved: Saved) -> Position | None:
    """A `Trainer` counts epochs in fractions."""
    epoch = saved.states.get("epoch")
    if not isinstance(epoch, float) or "max_steps" not in saved.states:
        return None
    finished = int(epoch + 1e-6) if 0 <= epoch < 1e18 else None
    return Position(finished, saved.stated.step).or_else(saved.named)


def trainer_scores(saved: Saved) -> Mapping[Any, Any] | None:
    """A `Trainer` stores no score with a checkpoint, but ppckpt does for one that it has hooked."""
    manifest = saved.contents.saved if isinstance(saved.contents, TrainerFolder) else None
    return manifest.metrics if manifest else None


def trainer_best(saved: Saved) -> str | None:
    """A `Trainer` stores the path that its best checkpoint had, so only the last part holds."""
    path = saved.states.get("best_model_checkpoint")
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] if isinstance(path, str) else None


def gan_position(saved: Saved) -> Position | None:
    """PaddleGAN stores its count of steps under the key `epoch`."""
    match = _GAN_NAME.fullmatch(saved.prefix.name)
    if match is None or saved.contents is None:
        return None
    if match[1] == "iter":
        return Position(step=int(match[2]))
    return Position(int(match[2]), saved.stated.epoch)


def speech_position(saved: Saved) -> Position | None:
    step = whole_number(saved.states.get("iteration"))
    if step is None or saved.contents is None:
        return None
    return saved.stated.or_else(Position(step=step))


def model_yml_position(saved: Saved) -> Position | None:
    """PaddleX 2 describes the checkpoint in a `model.yml` beside it."""
    epochs = str(_model_yml(saved).get("completed_epochs"))
    return Position(int(epochs)) if re.fullmatch(r"[0-9]{1,18}", epochs) else None


def model_yml_scores(saved: Saved) -> Mapping[Any, Any] | None:
    scores = _inside(_model_yml(saved), "_Attributes", "eval_metrics")
    try:
        return {name: float(text) for name, text in scores.items()} or None
    except (TypeError, ValueError):
        return None


def _model_yml(saved: Saved) -> Mapping[Any, Any]:
    """The file's content with every scalar as text, so that its Python tags build nothing."""
    if saved.contents is None or saved.prefix.name != "model":
        return {}
    text = (saved.prefix.parent / _MODEL_YML).read_small(_MAX_YML_BYTES)
    if text is None:
        return {}
    import yaml  # Not at the top: most commands never need it.

    try:
        return _inside(yaml.load(text, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        return {}  # A resume then warns that the position is unknown.


def detection_position(saved: Saved) -> Position | None:
    """PaddleDetection keeps the epoch in the optimizer's state, and steps its rate each batch."""
    if saved.contents is None or not _is_unstated(saved):
        return None
    epoch = whole_number(saved.contents.epoch_in_optimizer())
    if epoch is None:
        return None
    scheduler = _inside(saved.contents.optimizer(), SCHEDULER)
    return Position(epoch, whole_number(scheduler.get("last_epoch")))


def fit_position(saved: Saved) -> Position | None:
    """`paddle.Model.fit` names a checkpoint for its epoch's index, or `final`."""
    index = layouts.epoch_number(saved.prefix.name)
    if index is not None:
        return saved.stated.or_else(Position(index + 1))
    if saved.prefix.name != "final" or saved.contents is None or not _is_unstated(saved):
        return None
    # `final` follows the last epoch's checkpoint at once, if that one was due.
    folder = saved.prefix.parent
    names = (name.removesuffix(layouts.WEIGHTS) for name in folder.list_dir())
    last = max((n for n in map(layouts.epoch_number, names) if n is not None), default=None)
    final = (saved.prefix + layouts.WEIGHTS).open_if_present()
    numbered = (folder / f"{last}{layouts.WEIGHTS}").open_if_present()
    if last is not None and final and numbered and _have_same_bytes(final, numbered):
        return Position(last + 1)
    return Position()


def static_position(saved: Saved) -> Position | None:
    """The static trainers name a folder for its epoch. Others name one for a seed or a trial."""
    number, name = layouts.epoch_number(saved.prefix.parent.name), saved.prefix.name
    if number is None or saved.contents is None or not _is_unstated(saved):
        return None
    if saved.named.epoch is not None or not saved.contents.is_run_member:
        return None
    is_static = name == "ppcls" or (name != "latest" and saved.contents.weights.by_variable)
    return Position(number) if is_static else None


def folder_position(saved: Saved) -> Position | None:
    """PaddleSeg, like many scripts, gives each checkpoint a folder such as `iter_100`."""
    name = saved.prefix.name
    if saved.folder_named == Position() or saved.named != Position():
        return None
    if name in ("model", "model_state"):
        return saved.stated.or_else(saved.folder_named)
    if name == "latest" or saved.contents is None or not saved.contents.is_run_member:
        return None
    optimizers = sum(file.endswith(layouts.OPTIMIZER) for file in saved.prefix.parent.list_dir())
    return saved.folder_named if optimizers <= 1 and _is_unstated(saved) else None


def ocr_scores(saved: Saved) -> Mapping[Any, Any] | None:
    """Every checkpoint has `best_model_dict`, but it describes only the best."""
    best = saved.states.get("best_model_dict")
    return best if isinstance(best, Mapping) and saved.prefix.name.startswith("best") else None


def top_level_scores(saved: Saved) -> Mapping[Any, Any] | None:
    """PaddleClas and PaddleScience call their score `metric`, and PaddleSeg `mIoU`."""
    return {key: saved.states[key] for key in ("metric", "mIoU") if key in saved.states} or None


def _is_unstated(saved: Saved) -> bool:
    """Whether the states give no epoch, and neither they nor the name give a step."""
    return "epoch" not in saved.states and saved.stated.or_else(saved.named).step is None


def _inside(tree: Any, *keys: Any) -> Mapping[Any, Any]:
    """The dict that these keys lead to, or an empty one."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree if isinstance(tree, Mapping) else {}


def _have_same_bytes(one: File, other: File) -> bool:
    if one.size != other.size:
        return False
    spans = ((at, min(CHUNK_BYTES, one.size - at)) for at in range(0, one.size, CHUNK_BYTES))
    return all(one.read(*span) == other.read(*span) for span in spans)
