"""In place of PaddleOCR's `ppocr.utils.save_load`, as it was in 2020 and 2021 and as it is now.

Importing this also hooks PaddleOCR's trainer, as `ppckpt run` does.
"""

import contextlib
import dataclasses
import importlib
import json
import os
from collections.abc import Mapping
from typing import Any

from ppckpt import api
from ppckpt.api import load_pretrained
from ppckpt.compat import _calls
from ppckpt.config import Settings
from ppckpt.errors import CheckpointError, ConfigError
from ppckpt.formats.contents import Contents
from ppckpt.formats.paddle_pickle import SCHEDULER
from ppckpt.hooks.install import hook_suite
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint, read_contents
from ppckpt.storage import PathLike, locate
from ppckpt.tensors.trees import materialize
from ppckpt.weights.labels import read_dictionary

__all__ = [
    "init_model",
    "load_dygraph_pretrain",
    "load_model",
    "load_pretrained_params",
    "save_model",
]


def init_model(
    config: Mapping[str, Any],
    model: Any,
    logger: Any = None,
    optimizer: Any = None,
    lr_scheduler: Any = None,
) -> dict[str, Any]:
    """Resume or load pretrained weights. `logger` may be left out, as it was from 2021.

    Returns the saved `best_model_dict` with `start_epoch` and `global_step`, or `{}`.
    """
    from ppckpt.runtime import adapters, rates

    is_logger_left_out = logger is not None or rates.is_scheduler(optimizer)
    if is_logger_left_out and not _calls.is_logger(logger):
        logger, optimizer, lr_scheduler = None, logger, optimizer or lr_scheduler
    with _calls.logging_to(logger):
        checkpoint = _calls.start(_settings_of(config), model, optimizer)
        if checkpoint is None:
            return {}
        attached = any(lr_scheduler is each for each in adapters.schedulers_of(optimizer))
        if rates.is_scheduler(lr_scheduler) and not attached:
            _restore_scheduler(lr_scheduler, checkpoint)
        return _calls.progress(checkpoint)


def load_model(
    config: Mapping[str, Any],
    model: Any,
    optimizer: Any = None,
    model_type: str = "det",
    ema: Any = None,
) -> dict[str, Any]:
    """Like `init_model`. The result also has `is_float16`: whether the stored weights were.

    Only PaddleOCR's own trainer resumes an `ema`.
    """
    from ppckpt.hooks.paddleocr_loading import Load, postpone

    _refuse_paddlenlp(config, model_type)
    if postpone(Load(lambda config: _load_model(config, model, optimizer), config), optimizer):
        return {}
    with _calls.logging_to(_calls.trainers_logger("ppocr")):
        resumed = _load_model(config, model, optimizer)
        if ema is not None and "start_epoch" in resumed:
            _calls.log.warning("load_model does not restore ema, which starts afresh.")
        return resumed


def _load_model(config: Mapping[str, Any], model: Any, optimizer: Any) -> dict[str, Any]:
    settings = _settings_of(config)
    if optimizer is None and not settings.checkpoints:  # No training would fill new labels' rows.
        settings = dataclasses.replace(settings, labels=None, pretrained_labels=None)
    if optimizer is None and settings.checkpoints and _is_float16(settings.checkpoints):
        # Export and evaluation put such weights into a float32 model, and a resume never casts.
        load_pretrained(model, settings.checkpoints, strict=True)
        return {**_calls.progress(open_checkpoint(settings.checkpoints)), "is_float16": True}
    checkpoint = _calls.start(settings, model, optimizer)
    if checkpoint is None:
        return {"is_float16": any(map(_is_float16, settings.pretrained_model))}
    return {**_calls.progress(checkpoint), "is_float16": _is_float16(checkpoint.path)}


def load_dygraph_pretrain(
    model: Any, logger: Any = None, path: PathLike | None = None, load_static_weights: bool = False
) -> dict[str, Any]:
    """Load whatever fits, and return a copy of those weights."""
    if path is None and isinstance(logger, str | os.PathLike):
        logger, path = None, logger
    if path is None:
        raise ConfigError("load_dygraph_pretrain has no path. Name the pretrained weights.")
    with _calls.logging_to(logger), _calls.missing_as_value_error():
        report = load_pretrained(model, path, by_name=bool(load_static_weights) or None)
    weights = model.state_dict()
    return {key: weights[key].detach().clone() for key in report.loaded}


def load_pretrained_params(model: Any, path: PathLike) -> bool:
    """Load whatever fits, and return whether the stored weights were float16."""
    with _calls.missing_as_value_error():
        load_pretrained(model, path)
    return _is_float16(path)


def save_model(*args: Any, **kwargs: Any) -> None:
    """Save `model_path/prefix.*`, with the other keywords as its states. Takes either form:

    save_model(model, optimizer, model_path, logger, config, is_best=False, prefix="ppocr", ...)
    save_model(net, optimizer, model_path, logger, is_best=False, prefix="ppocr", ...)
    """
    has_config = "config" in kwargs or (len(args) > 4 and isinstance(args[4], Mapping | None))
    if not args and "model" in kwargs:
        kwargs["net"] = kwargs.pop("model")
    if has_config:
        _save_with_config(*args, **kwargs)
    else:
        _save(*args, **kwargs)


def _save(
    net: Any,
    optimizer: Any,
    model_path: PathLike,
    logger: Any = None,
    is_best: bool = False,
    prefix: str = "ppocr",
    **states: Any,
) -> None:
    with _calls.logging_to(logger):
        checkpoint = api.save_with_session(net, optimizer, model_path, [prefix], states)
        if is_best and checkpoint.save_seconds is not None:
            _calls.log.info("%s is the best model so far.", checkpoint.path)


def _save_with_config(
    net: Any,
    optimizer: Any,
    model_path: PathLike,
    logger: Any = None,
    config: Mapping[str, Any] | None = None,
    is_best: bool = False,
    prefix: str = "ppocr",
    **states: Any,
) -> None:
    from ppckpt import sessions

    _refuse_paddlenlp(config or {})
    if config and not sessions.was_started(net):
        sessions.remember_settings(net, _settings_of(config))
    write_model_info(config, model_path, prefix, states)
    _save(net, optimizer, model_path, logger, is_best, prefix, **states)
    if prefix == "best_accuracy":
        _save(net, optimizer, locate(model_path) / "best_model", logger, False, "model", **states)


def write_model_info(config: Any, folder: PathLike, prefix: str, states: dict[str, Any]) -> None:
    """Write PaddleX's two JSON files, and take what was meant for them out of `states`."""
    if not (info := states.pop("save_model_info", None)):
        return
    _calls.write_file(locate(folder) / f"{prefix}.info.json", json.dumps(states))
    if prefix != "latest":
        update = importlib.import_module("ppocr.utils.save_load").update_train_results
        update(config, prefix, info, done_flag=states.pop("done_flag", False))


def labels_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the key `labels` for a recognition model with a dictionary, and otherwise no key."""
    section = config.get("Global") or {}
    path = section.get("character_dict_path")
    is_recognition = (config.get("Architecture") or {}).get("model_type") == "rec"
    if is_recognition and path and not section.get("labels"):
        with contextlib.suppress(CheckpointError):  # PaddleOCR has its own error for a bad path.
            return {"labels": read_dictionary(path, space=bool(section.get("use_space_char")))}
    return {}


def _settings_of(config: Mapping[str, Any]) -> Settings:
    return _calls.settings_of(config, **(labels_of(config) if isinstance(config, Mapping) else {}))


def _is_float16(path: PathLike) -> bool:
    return "float16" in _calls.stored_dtypes(path).values()


def is_paddlenlp(config: Mapping[str, Any], model_type: str | None = None) -> bool:
    architecture = (config.get("Architecture") if isinstance(config, Mapping) else None) or {}
    is_kie = "kie" in (model_type, architecture.get("model_type"))
    return is_kie and architecture.get("algorithm") != "SDMGR"  # The one that is a plain Layer.


def _refuse_paddlenlp(config: Mapping[str, Any], model_type: str | None = None) -> None:
    if is_paddlenlp(config, model_type):
        raise ConfigError(
            "PaddleOCR's kie models are saved and loaded by PaddleNLP, which ppckpt does not "
            "support. Keep ppocr.utils.save_load for this model."
        )


def _restore_scheduler(scheduler: Any, checkpoint: Checkpoint) -> None:
    """Restore a scheduler that belongs to no optimizer, from the saved optimizer's state."""
    from ppckpt.runtime import rates

    def read(contents: Contents) -> Any:
        saved = contents.optimizer()
        first = saved[0] if isinstance(saved, list) and saved else saved
        return materialize(first.get(SCHEDULER)) if isinstance(first, dict) else None

    state = read_contents(checkpoint.path, read)
    if rates.fits(scheduler, state):
        rates.restore_bare(scheduler, state)
    else:
        _calls.log.warning(
            "%s holds no state for a %s, so lr_scheduler stays at step %s. To have it saved, make "
            "it the optimizer's learning_rate.",
            checkpoint.path,
            type(scheduler).__name__,
            scheduler.last_epoch,
        )


hook_suite("paddleocr")
hook_suite("paddleocr_loading")
