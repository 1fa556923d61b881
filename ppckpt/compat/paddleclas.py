"""In place of PaddleClas's `ppcls.utils.save_load`.

Importing this also hooks PaddleClas's engine, as `ppckpt run` does.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ppckpt import api
from ppckpt.api import load_pretrained
from ppckpt.compat import _calls, _ranks
from ppckpt.config.settings import global_section
from ppckpt.errors import CheckpointError, ConfigError, MismatchError, some_of
from ppckpt.hooks.install import hook_suite
from ppckpt.projects import known, layouts
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.storage import PathLike, locate

__all__ = ["init_model", "load_dygraph_pretrain", "save_model", "save_model_info"]

_STUDENT = "Student."


def init_model(
    global_config: Mapping[str, Any],
    net: Any,
    optimizer: Any = None,
    loss: Any = None,
    ema: Any = None,
) -> dict[str, Any] | None:
    """Resume or load pretrained weights. Returns the saved `metric_info` if it resumed."""
    settings = _calls.settings_of(global_config)
    section = global_section(global_config)
    if section.get("use_distillation") and settings.pretrained_model and not settings.checkpoints:
        sources = section.get("pretrained_model")
        count = len(sources) if isinstance(sources, list | tuple) else 1
        roles = ["teacher", "student"][:count]
        into = section.get("pretrained_into") or [_sublayer(net, role) for role in roles]
        settings = _calls.settings_of(global_config, pretrained_into=into)
    with _calls.logging_to(_calls.trainers_logger("ppcls")):
        checkpoint = _calls.start(settings, net, optimizer, extras_of(loss, ema))
    if checkpoint is None:
        return None
    start_average_if_new(checkpoint, net, extras_of(None, ema)["ema"])
    states = checkpoint.states()
    if "metric" in states:
        states["metric"] = best_until(checkpoint)["metric"]
    return states


def start_average_if_new(checkpoint: Checkpoint, net: Any, ema: Any) -> None:
    """Start an EMA from the resumed weights, if the checkpoint was saved without one."""
    if ema is not None and not (locate(checkpoint.path) + layouts.TRAINED_WEIGHTS).is_file():
        ema.set_state_dict(net.state_dict())


def best_until(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the best metric up to a checkpoint, and its epoch. `latest` holds only its own."""
    found = [{"metric": -1.0, "epoch": 0} | checkpoint.states()]
    for run, _ in layouts.places_of(locate(checkpoint.path)):
        for prefix in (run / "best_model", run / "best_model" / "best_model"):
            with contextlib.suppress(CheckpointError):
                if (prefix + layouts.CLAS_STATES).is_file():
                    found.append(found[0] | open_checkpoint(prefix + layouts.WEIGHTS).states())
    earlier = (states for states in found if states["epoch"] <= found[0]["epoch"])
    return max(earlier, key=lambda states: states["metric"])


def load_dygraph_pretrain(model: Any, pretrained_path: PathLike) -> None:
    """Load whatever fits from a path or a URL, into a Layer or into each of a list."""
    first, *others = model if isinstance(model, list) else [model]
    with _calls.missing_as_value_error(), _calls.logging_to(_calls.trainers_logger("ppcls")):
        load_pretrained(first, pretrained_path)
        for layer in filter(_has_weights, others):
            try:
                load_pretrained(layer, pretrained_path)
            except MismatchError:
                name = type(layer).__name__
                _calls.log.warning(
                    "%s has nothing for %s, which starts afresh.", pretrained_path, name
                )


def save_model(
    net: Any,
    optimizer: Any,
    metric_info: Mapping[str, Any],
    model_path: PathLike,
    ema: Any = None,
    model_name: str = "",
    prefix: str = "ppcls",
    loss: Any = None,
    save_student_model: bool = False,
) -> None:
    """Save `model_path/prefix.*`. As in PaddleClas 2.6, `model_name` is no part of the path."""
    from ppckpt.runtime.adapters import TensorView
    from ppckpt.runtime.model import check_model

    check_model(net)
    if not isinstance(metric_info, Mapping):
        raise ConfigError(f"metric_info must be a dict with metric and epoch, not {metric_info!r}.")
    layout = known.PADDLE_CLAS
    optimizers = optimizer if isinstance(optimizer, list | tuple | None) else [optimizer]

    def save(model: Any, optimizers: Any, folder: PathLike, name: str, extras: Any) -> None:
        with _calls.logging_to(_calls.trainers_logger("ppcls")):
            api.save_with_session(
                model, optimizers, folder, [name], metric_info, extras=extras, project=layout
            )

    # The student goes first, so that the newest checkpoint of the run is one to resume from.
    if save_student_model and (student := _student_weights(net)):
        save(TensorView(student), None, model_path, f"{prefix}_student", None)
    save(net, optimizers, model_path, prefix, extras_of(loss, ema))
    if prefix == "best_model":
        save(net, None, locate(model_path) / "best_model", "model", extras_of(loss, None))


def save_model_info(model_info: Mapping[str, Any], save_path: PathLike, prefix: str) -> None:
    """Write `save_path/prefix/prefix.info.json`, for PaddleX."""
    if _ranks.this_process().rank == 0:
        _calls.write_file(
            locate(save_path) / prefix / f"{prefix}.info.json", json.dumps(model_info)
        )


def extras_of(loss: Any, ema: Any) -> dict[str, Any]:
    # PaddleClas's ExponentialMovingAverage keeps its Layer in `module`.
    ema = ema if hasattr(ema, "state_dict") else getattr(ema, "module", ema)
    return {"loss": loss if _has_weights(loss) else None, "ema": ema}


def _has_weights(layer: Any) -> bool:
    return bool(hasattr(layer, "state_dict") and layer.state_dict())


def _student_weights(net: Any) -> dict[str, Any]:
    from ppckpt.runtime.model import describe_model

    weights = describe_model(net).weights
    return {k.removeprefix(_STUDENT): v for k, v in weights.items() if k.startswith(_STUDENT)}


def _sublayer(net: Any, role: str) -> str:
    """Older models call theirs `teacher`, and newer ones `Teacher`."""
    present = dict.fromkeys(key.partition(".")[0] for key in net.state_dict())
    for name in present:
        if name.lower() == role:
            return name
    raise ConfigError(
        f"Global.use_distillation needs a sub-layer named {role}, and the model has "
        f"{some_of(present, 10)}. Name each source's sub-layer in Global.pretrained_into."
    )


hook_suite("paddleclas")
