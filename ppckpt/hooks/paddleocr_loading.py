"""PaddleOCR: `load_model`, which its tools call before they train, evaluate or export."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ppckpt.compat import _calls, paddleocr
from ppckpt.errors import ConfigError
from ppckpt.hooks import evaluation, keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.frames import trainers_frame
from ppckpt.projects import layouts

NAME = "PaddleOCR"
_THEIR_KEYS = ("save_model_dir", "save_epoch_step", "epoch_num", "use_visualdl", "seed")

_LOAD_MODEL = Contract(arguments="config model optimizer")


@dataclass
class Load:
    """One call of `load_model`, which can be made later and with other keys."""

    function: Callable[[Any], Any]  # It takes the config.
    config: Any
    objects: tuple[Any, ...] = ()  # What the call was given besides.

    def run(self, **changed_keys: Any) -> Any:
        return self.function(_with_keys(self.config, changed_keys))

    def takes(self, value: Any) -> bool:
        return value is not None and any(value is each for each in self.objects)


# For each optimizer, the call that was left for `train` to make up for.
_postponed: weakref.WeakKeyDictionary[Any, Load] = weakref.WeakKeyDictionary()


def hook_loading(module: ModuleType) -> None:
    if not _LOAD_MODEL.unmet(getattr(module, "load_model", None)):
        patching.wrap(module, "load_model", _load_model)


def our_keys(config: Any) -> dict[str, Any]:
    return paddleocr.labels_of(config) | keys.our_keys(config["Global"], _THEIR_KEYS)


def postpone(load: Load, optimizer: Any) -> bool:
    """Leave a resume to `train`, which has the scaler and the loader, if the caller goes there."""
    caller_trains = {"program", "train"} <= set(trainers_frame().f_code.co_names)
    train = getattr(sys.modules.get("tools.program"), "train", None)
    if optimizer is None or not caller_trains or not patching.is_hooked(train):
        return False
    if not keys.will_resume(our_keys(load.config), load.config["Global"]["save_model_dir"]):
        return False
    _postponed[optimizer] = load
    return True


def take_postponed(optimizer: Any) -> Load | None:
    return _postponed.pop(optimizer, None)


def load_without_hooks(why: str, arguments: Mapping[str, Any]) -> None:
    """Make up for a postponed resume when `train` cannot be hooked, and say that it cannot.

    The trainer's own `load_model` can still go on from the last finished epoch.
    """
    values = arguments.values()
    configs = (value for value in values if isinstance(value, Mapping) and "Global" in value)
    config: Any = next(configs, {"Global": {}})
    folder = config["Global"].get("save_model_dir")
    load = next((load for key, load in _postponed.items() if any(key is v for v in values)), None)
    ours = keys.after_restart(our_keys(config), folder) if folder else our_keys(config)
    path = (ours.get("checkpoints") or _latest_in(folder)) if load else None
    if load and path and "pre_best_model_dict" in arguments:
        arguments["pre_best_model_dict"].update(load.run(checkpoints=path))
        folder = None  # The run goes on, so there is nothing to refuse.
    elif load and ours.get("checkpoints"):
        raise ConfigError(f"Cannot resume from {path}, because {why}. Run it without ppckpt.")
    keys.say_hooks_are_off(NAME, why, ours, folder)


def _latest_in(folder: Any) -> str | None:
    for prefix in (Path(folder, "latest"), Path(folder, "latest", "latest")):
        if prefix.with_suffix(layouts.WEIGHTS).exists():
            return str(prefix)
    return None


def _load_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = patching.arguments_of(original, *args, **kwargs)
    config, model, optimizer = (call.arguments[name] for name in ("config", "model", "optimizer"))

    def their_load(config: Any) -> Any:
        call.arguments["config"] = config
        return original(*call.args, **call.kwargs)

    if paddleocr.is_paddlenlp(config):
        return their_load(config)
    if postpone(Load(their_load, config, (*args, *kwargs.values())), optimizer):
        return {}
    ours = our_keys(config)
    checkpoint = ours.get("checkpoints")
    if checkpoint and not os.path.exists(layouts.without_suffix(checkpoint) + layouts.WEIGHTS):
        return paddleocr.load_model(config, model, optimizer)  # A run, or a URL.
    if optimizer is None:
        _check_for_evaluation(config, model, ours)
        ours = keys.for_evaluation(ours)
    if not checkpoint and keys.loads_pretrained(ours):
        config = _with_keys(config, ours | {"auto_resume": False})
        return paddleocr.load_model(config, model, optimizer)
    return their_load(config)


def _check_for_evaluation(config: Any, model: Any, ours: Mapping[str, Any]) -> None:
    section = config["Global"]
    with _calls.logging_to(_calls.trainers_logger("ppocr")):
        keys.warn_of_misplaced(config)
        if path := section.get("checkpoints") or section.get("pretrained_model"):
            evaluation.check_weights_fit(model, path, ours.get("labels"))
        else:
            evaluation.warn_of_random_weights("Global.pretrained_model or Global.checkpoints")


def _with_keys(config: Any, changed: Mapping[str, Any]) -> Any:
    return {**config, "Global": {**config["Global"], **changed}}
