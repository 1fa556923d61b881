"""The `Trainer` of PaddleNLP, and that of PaddleFormers, which descends from it.

The Trainer still writes and reads its own files. `paddlenlp_saves` commits them, `paddlenlp_loop`
keeps the place in the data, and `paddlenlp_callbacks` the state of the callbacks.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ppckpt import run_events
from ppckpt.config import Settings
from ppckpt.errors import CheckpointNotFoundError, ConfigError
from ppckpt.hooks import folders, keys, patching
from ppckpt.hooks.log import logged_by
from ppckpt.hooks.paddlenlp_loop import LOOP, TrainerLoop
from ppckpt.hooks.paddlenlp_saves import Saves, attributes_replaced

logger = logging.getLogger("ppckpt")

_NAMES = {"paddlenlp": "PaddleNLP's Trainer", "paddleformers": "PaddleFormers' Trainer"}
_SUPPORTED_KEYS = (
    "checkpoints",
    "auto_resume",
    "mirror_dir",
    "mirror_timeout",
    "save_batch_step",
    "save_seconds",
    "keep_checkpoint_max",
    "keep_best",
    "keep_every",
    "keep_hours",
    "main_indicator",
    "main_indicator_mode",
    "rank_timeout",
)
# Options with which the Trainer takes only weights from the folder that it is given.
_WEIGHTS_ONLY = {"ignore_load_lr_and_optim": False, "load_from_hf": False}


def hook_trainer(module: ModuleType) -> None:
    patching.wrap(module, "Trainer.train", functools.partial(_train, module))


def _train(module: ModuleType, train: Any, *args: Any, **kwargs: Any) -> Any:
    call = patching.arguments_of(train, *args, **kwargs)
    trainer, name = call.arguments["self"], _NAMES[module.__name__.partition(".")[0]]
    with logged_by(module.logger), contextlib.ExitStack() as stack:
        ours = _supported(keys.our_keys({}), name)
        if why := _why_hooks_are_off(trainer):
            keys.say_hooks_are_off(name, why, ours, trainer.args.output_dir)
            return train(*args, **kwargs)
        run_events.report("hooked")
        _refuse_what_cannot_resume(trainer, module)
        given = call.arguments["resume_from_checkpoint"]
        settings = _settings(trainer.args, ours, given)
        trainer.args.output_dir = folders.local_folder(trainer.args.output_dir)
        saves = stack.enter_context(Saves(trainer, module, settings))
        folder, loads_only_weights = _start_of(trainer.args, settings, saves)
        if folder is None and given is True and not ours.get("auto_resume"):
            raise CheckpointNotFoundError(
                f"There is no checkpoint in {saves.directory} to resume from. To start afresh in "
                "that case, use --auto-resume."
            )
        if folder and not loads_only_weights:
            stack.enter_context(attributes_replaced(trainer.args, _WEIGHTS_ONLY))
        call.arguments["resume_from_checkpoint"] = folder
        resumed = None if loads_only_weights else folder
        loop = stack.enter_context(TrainerLoop(name, trainer, module, settings, saves, resumed))
        methods = {**loop.methods(), **_flex_load_without_fleet(trainer, module)}
        stack.enter_context(attributes_replaced(trainer, methods))
        return train(*call.args, **call.kwargs)


def _supported(given: Mapping[str, Any], trainer: str) -> dict[str, Any]:
    for key in given:
        if key not in _SUPPORTED_KEYS and given[key]:
            logger.warning("%s has no effect in %s.", key, trainer)
    return {key: value for key, value in given.items() if key in _SUPPORTED_KEYS}


def _why_hooks_are_off(trainer: Any) -> str | None:
    if getattr(trainer.args, "enable_auto_parallel", False):
        return "enable_auto_parallel has a loop and a format of its own"
    return LOOP.unmet(getattr(type(trainer), "_inner_training_loop", None), trainer)


def _refuse_what_cannot_resume(trainer: Any, module: ModuleType) -> None:
    args = trainer.args
    is_pickled = getattr(args, "save_checkpoint_format", None) == "sharding_io"
    if is_pickled and args.save_to_hf and isinstance(trainer.model, module.PretrainedModel):
        raise ConfigError(
            "The Trainer cannot resume what it writes with save_checkpoint_format=sharding_io and "
            "save_to_hf. Turn save_to_hf off, or choose another format."
        )
    if getattr(args, "enable_zero_cost_checkpoint", False):
        raise ConfigError(
            "With enable_zero_cost_checkpoint, other processes write the checkpoints, and ppckpt "
            "cannot tell when one is whole. Turn it off, or train without ppckpt run."
        )
    if "://" in os.fspath(args.output_dir):
        raise ConfigError(
            f"The Trainer cannot write to {args.output_dir}. Give it a local output_dir, and name "
            "this URL as mirror_dir."
        )


def _settings(args: Any, ours: Mapping[str, Any], given: Any) -> Settings:
    """Return what the Trainer's own arguments ask for, with our keys over it."""
    theirs: dict[str, Any] = {"keep_checkpoint_max": max(args.save_total_limit or 0, 0)}
    if metric := args.metric_for_best_model:
        metric = metric if metric.startswith("eval_") else f"eval_{metric}"
        if ours.get("main_indicator", metric) == metric:
            mode = "max" if args.greater_is_better else "min"
            theirs |= {"main_indicator": metric, "main_indicator_mode": mode}
    if given is True:
        theirs["auto_resume"] = True
    elif given:
        theirs["checkpoints"] = os.fspath(given)
    merged = keys.after_restart(theirs | dict(ours), args.output_dir)
    settings = Settings.from_config({"Global": merged})
    return dataclasses.replace(settings, save_model_dir=os.path.abspath(args.output_dir))


def _start_of(args: Any, settings: Settings, saves: Saves) -> tuple[str | None, bool]:
    """Return the folder to hand to the Trainer, and whether it takes only weights from it."""
    if settings.checkpoints and getattr(args, "ignore_load_lr_and_optim", False):
        # These are pretrained weights, so the run's own checkpoints come first.
        newest = saves.choose(None, settings.auto_resume)
        return newest or settings.checkpoints, newest is None
    return saves.choose(settings.checkpoints, settings.auto_resume), False


def _flex_load_without_fleet(trainer: Any, module: ModuleType) -> dict[str, Any]:
    """PaddleFormers asks Fleet for its groups, which raises in a job that has none."""
    if not hasattr(trainer, "_load_flex_checkpoint") or trainer.args.use_hybrid_parallel:
        return {}
    load = trainer._load_flex_checkpoint

    def load_flex_checkpoint(*args: Any, **kwargs: Any) -> Any:
        with attributes_replaced(module.dist.fleet, {"get_hybrid_communicate_group": lambda: None}):
            return load(*args, **kwargs)

    return {"_load_flex_checkpoint": load_flex_checkpoint}
