"""Puts each suite's hooks in place at the moment when that suite is imported."""

import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import wrapt

from ppckpt import run_events
from ppckpt.hooks import atomic_save

# For each of our modules: the suite's modules that it patches, and the function that does it.
_HOOKS = {
    "paddleocr": {"tools.program": "hook_program"},
    "paddleocr_loading": {"ppocr.utils.save_load": "hook_loading"},
    "paddleclas": {"ppcls.utils.config": "hook_config", "ppcls.engine.engine": "hook_engine"},
    "paddleclas_static": {"ppcls.static.program": "hook_program"},
    "paddledet": {
        "ppdet.data.reader": "hook_reader",
        "ppdet.engine.trainer": "hook_trainer",
        "ppdet.engine.trainer_ssod": "hook_other_trainers",
    },
    "paddleseg": {
        "paddleseg.core.train": "hook_train",
        "paddleseg.core.export": "hook_export",
        "paddleseg.utils.utils": "hook_loading",
    },
    "paddlenlp": {
        "paddlenlp.trainer.trainer": "hook_trainer",
        "paddleformers.trainer.trainer": "hook_trainer",
    },
    "paddlex": {"paddlex.utils.config": "hook_config"},
}


def hook_trainers(**keys: Any) -> None:
    """Hook the suites' trainers in this process. Call it before importing a suite.

    `keys` are `Global` keys, such as `auto_resume=True`. They outrank the trainer's config.
    """
    from ppckpt.config import flags

    flags.put_in_force(keys)
    for suite in _HOOKS:
        hook_suite(suite)


@functools.cache
def hook_suite(suite: str) -> None:
    """Hook each of a suite's modules, now or when it is imported."""
    for module_name, function_name in _HOOKS[suite].items():
        patch = functools.partial(_patch, suite, function_name)
        wrapt.register_post_import_hook(functools.partial(_when_complete, patch), module_name)


@functools.cache
def hook_paddle() -> None:
    """Hook Paddle itself, just before a process under `ppckpt run` imports it."""
    run_events.report("imports_paddle")
    wrapt.register_post_import_hook(atomic_save.hook_io, "paddle.framework.io")
    if "PPCKPT_KEYS" in os.environ:
        _warn_of_plain_fit()


def _warn_of_plain_fit() -> None:
    """Make Paddle's own `Model.fit` say that the flags of `ppckpt run` do not reach it."""

    def fit(original: Any, model: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(model, "_loop"):
            logging.getLogger("ppckpt").warning(
                "The flags of ppckpt run have no effect on paddle.Model.fit. In the place of "
                "paddle.Model, use ppckpt.compat.hapi.Model."
            )
        return original(*args, **kwargs)

    def hook(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, "Model.fit", fit)

    wrapt.register_post_import_hook(hook, "paddle.hapi.model")


def _patch(suite: str, function_name: str, module: ModuleType) -> None:
    if suite == "paddleocr" and "ppocr" not in sys.modules:
        return  # Another project's tools/program.py.
    hooks = importlib.import_module(f"ppckpt.hooks.{suite}")
    getattr(hooks, function_name)(module)


def _when_complete(patch: Callable[[ModuleType], None], module: ModuleType) -> None:
    """Patch a module once it has defined its functions.

    It has not done so yet if one of its own import lines, of `ppckpt.compat`, brought us here.
    """
    if not _is_being_imported(module):
        patch(module)
        return
    package = sys.modules[module.__name__.rpartition(".")[0]]
    plain_class = type(package)

    # Python binds a module in its package as soon as it has run.
    def bind(self: ModuleType, name: str, value: Any) -> None:
        plain_class.__setattr__(self, name, value)
        if value is module:
            self.__class__ = plain_class
            patch(module)

    package.__class__ = type(plain_class.__name__, (plain_class,), {"__setattr__": bind})


def _is_being_imported(module: ModuleType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
