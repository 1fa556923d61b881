"""A `paddle.Model` whose `fit` survives any kill."""

import inspect
import logging
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppckpt.config import flags
from ppckpt.errors import ConfigError
from ppckpt.hooks import keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.folders import local_folder
from ppckpt.hooks.frames import Entries, Variables
from ppckpt.hooks.loop import Loop
from ppckpt.projects import known
from ppckpt.runtime import trainers
from ppckpt.runtime.trainers import callbacks

__all__ = ["Model"]

logger = logging.getLogger("ppckpt")

_NAME = "paddle.Model.fit"
_fit, _run_epoch = trainers.Model.fit, trainers.Model._run_one_epoch
_FIT = Contract(
    arguments="save_dir epochs callbacks verbose accumulate_grad_batches",
    variables="cbks logs train_loader",
    loops={"epoch": range},
    tested="ff92f5ba c6a4ffed f22d8e96",
)
_RUN_EPOCH = Contract(arguments="mode logs", loops={"step": enumerate})
_FIT_ARGUMENTS = inspect.signature(_fit).parameters
# `Global` keys for which `fit` has a name of its own.
_FIT_NAMES = {"save_model_dir": "save_dir", "save_epoch_step": "save_freq", "epoch_num": "epochs"}
_CALLBACK_STATE = {
    callbacks.EarlyStopping: ("wait_epoch", "best_value", "stopped_epoch"),
    callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter", "epoch"),
    callbacks.VisualDL: ("train_step",),
    callbacks.ProgBarLogger: ("train_step",),
}


class Model(trainers.Model):  # type: ignore[misc]
    """`fit` also takes the `Global` keys as keywords. docs/switching.md has an example."""

    _loop: "_FitLoop | None" = None

    def fit(self, *args: Any, **kwargs: Any) -> None:
        ours, kwargs = _split_keywords(kwargs)
        call = patching.arguments_of(_fit, self, *args, **kwargs)
        given = call.arguments
        folder = given["save_dir"] or _callbacks_folder(given["callbacks"])
        if why := _why_off(folder):
            if any(ours.values()):
                raise ConfigError(f"fit cannot honour {', '.join(ours)}, because {why}.")
            return _fit(*call.args, **call.kwargs)
        folder = local_folder(os.fspath(folder))
        if given["save_dir"]:
            given["save_dir"] = folder
        with _FitLoop(self, ours, folder, given) as loop:
            self._loop = loop
            loop.callback(setattr, self, "_loop", None)
            _FIT.copy(_fit, {"epoch": loop.epochs})(*call.args, **call.kwargs)
            loop.commit()

    def _run_one_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if self._loop is None:
            return super()._run_one_epoch(*args, **kwargs)
        return self._loop.run_epoch(self, *args, **kwargs)

    def save(self, path: str, training: bool = True) -> None:
        if not (training and self._loop and self._loop.take_save(path)):
            super().save(path, training)


def _split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return our keys, and the keywords for Paddle's `fit`."""
    paddles = {key: value for key, value in keywords.items() if key in _FIT_ARGUMENTS}
    ours = flags.checked_keys({k: value for k, value in keywords.items() if k not in paddles})
    for key, fits_name in _FIT_NAMES.items():
        if ours.get(key):
            paddles[fits_name] = ours.pop(key)
    return keys.our_keys(ours), paddles


def _callbacks_folder(given: Any) -> Any:
    for callback in given if isinstance(given, list | tuple) else [given]:
        if isinstance(callback, callbacks.ModelCheckpoint):
            return callback.save_dir
    return None


def _why_off(folder: Any) -> str | None:
    if not folder:
        return "it has no save_dir. Name a directory for the run"
    if not trainers.in_dynamic_mode():
        return "Paddle is in static mode. Call paddle.disable_static(), or use a Checkpointer"
    return _FIT.unmet(_fit) or _RUN_EPOCH.unmet(_run_epoch)


class _FitLoop(Loop):
    """An epoch's checkpoint waits until its evaluation and all callbacks are done."""

    may_be_new = (*Loop.may_be_new, "callbacks")

    def __init__(self, model: Any, ours: dict[str, Any], folder: str, given: Any) -> None:
        pretrained = keys.only_pretrained(ours)
        ours = keys.supported(keys.without_pretrained(ours), _NAME) | pretrained
        # A callback may have lowered the rate, so the saved one holds.
        ours = {"lr_on_resume": "saved", "epoch_num": given["epochs"], **ours}
        super().__init__(
            _NAME, ours, folder, known.PADDLE_MODEL, all_ranks=True, is_tested=_FIT.is_tested(_fit)
        )
        self.run_epoch = _RUN_EPOCH.copy(_run_epoch, {"step": self._numbered_batches})
        self.run_epoch.__defaults__ = ({},)  # Paddle's one default for `logs` serves all Models.
        self._model, self._accumulate = model, given["accumulate_grad_batches"]
        self._logs: dict[str, Any] = {}
        self._begun: int | None = None  # The epoch that has begun and is not yet saved.
        self._is_first_epoch = True
        self._verbose = given["verbose"] and self.ranks.rank == 0

    def announce(self, line: str) -> None:
        """`fit` prints, and its users have seldom set up logging."""
        if self._verbose and not logger.isEnabledFor(logging.INFO):
            print(line)
        super().announce(line)

    def epochs(self, variables: Variables, count: int) -> Iterator[int]:
        model, listed = self._model, variables.get("cbks").callbacks
        self.parts["stop"] = _Stopping(model)
        self.parts["logs"] = _Numbers(self._logs)
        for index, metric in enumerate(model._metrics):
            self.parts[f"metric {index}"] = _Numbers(vars(metric))
        if self.ranks.world_size > 1:
            self.parts["statistics"] = trainers.RankStatistics(model.network)
        extras = {"scaler": trainers.scaler_of(model), "callbacks": _Callbacks(listed)}
        loader = variables.get("train_loader")
        if self.start_trainer(model.network, model._optimizer, extras, loader):
            self._remark_on_resume(count)
        self.commit()
        listed.insert(0, _ScoreCallback(self))
        variables.set_state_dict({"logs": dict(self._logs)})  # If no epoch is left.
        for epoch in range(self.epoch, 0 if model.stop_training else count):
            self._begun = epoch
            yield epoch
            self.finish_epoch()

    def other_objects(self) -> Mapping[str, Any]:
        return {"loss": self._model._loss}

    def _remark_on_resume(self, epochs: int) -> None:
        steps_left = self._model.num_iters
        if steps_left is not None and steps_left <= 0:
            self.warn_finished(f"has made all its {self.step} steps", "raise num_iters")
        elif self._model.stop_training:
            self.warn_finished(
                f"was stopped early at epoch {self.epoch}", "start from it as pretrained_model"
            )
        elif self.epoch >= epochs:
            self.warn_if_no_epoch_is_left(epochs, "epochs")
        else:
            self.announce(f"Going on after step {self.step}, and {self.epoch} whole epochs.")

    def finish_epoch(self) -> None:
        if self._begun is not None:
            self.end_epoch(self._begun + 1)
            self._begun = None
            self.commit()

    def _numbered_batches(self, variables: Variables, loader: Any) -> Iterator[tuple[int, Any]]:
        if variables.get("mode") != "train" or self._begun is None:
            yield from enumerate(loader)
            return
        if self._is_first_epoch and self.batch:
            self.restore()  # on_epoch_begin has now run twice for this epoch.
        self._is_first_epoch = False
        logs = variables.get("logs")
        logs.update(self._logs)
        batches = self.batches(loader, self._begun, accumulate=self._accumulate)
        for numbered in enumerate(batches, self.batch):
            yield numbered
            self._logs.update(logs)

    def take_save(self, path: Any) -> bool:
        """Queue a save if it is a checkpoint that `fit` writes, and say whether it is."""
        name = os.path.basename(path)
        if (name.isdecimal() or name in ("final", "best_model")) and self.is_in_run(path, name):
            self.ask(name)
            return True
        return False


class _ScoreCallback(callbacks.Callback):  # type: ignore[misc]
    """Tells the loop of each evaluation's result, and of the end of training."""

    def __init__(self, loop: _FitLoop) -> None:
        super().__init__()
        self._loop = loop

    def on_eval_end(self, logs: Any = None) -> None:
        scores = {k: np.ravel(v)[0] for k, v in logs.items() if k not in ("step", "batch_size")}
        self._loop.score(scores)

    def on_train_end(self, logs: Any = None) -> None:
        self._loop.finish_epoch()  # The loop may have been left by a `break`.


class _Stopping:
    """Whether `fit` has stopped. A higher `num_iters` lets it go on, but an early stop stays."""

    def __init__(self, model: Any) -> None:
        self._model, self._limit = model, model.num_iters

    def state_dict(self) -> dict[str, Any]:
        left = getattr(self._model, "num_iters", 0)  # `fit` deletes it at 0.
        used = 0 if left is None else self._limit - left
        return {"used": used, "early": bool(self._model.stop_training) and left != 0}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        left = self._limit and self._limit - state["used"]
        self._model.num_iters = left
        self._model.stop_training = state["early"] or (left is not None and left <= 0)


class _Numbers(Entries):
    """The entries of a dict that are plain numbers, as a metric's running sums are."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._holder.items() if _is_numbers(value)}


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numbers, value))
    return isinstance(value, numbers.Real | np.ndarray | np.generic)


class _Callbacks:
    """Paddle's own callbacks, and those that have `state_dict` and `set_state_dict`."""

    def __init__(self, listed: list[Any]) -> None:
        self._parts: dict[str, Any] = {}
        self._others: dict[Any, str] = {}
        for callback in listed:
            name = type(callback).__name__
            name += "'" * sum(other.rstrip("'") == name for other in self._parts)
            known = [v for kind, v in _CALLBACK_STATE.items() if isinstance(callback, kind)]
            if hasattr(callback, "state_dict") and hasattr(callback, "set_state_dict"):
                self._parts[name] = callback
            elif known:
                self._parts[name] = Entries(vars(callback), *known[0])
            elif type(callback).__module__ != callbacks.Callback.__module__:
                self._others[callback] = repr(_Numbers(vars(callback)).state_dict())

    def state_dict(self) -> dict[str, Any]:
        for callback, at_start in list(self._others.items()):
            if repr(_Numbers(vars(callback)).state_dict()) != at_start:
                del self._others[callback]
                logger.warning(
                    "The callback %s keeps numbers that a resume will not restore. If training "
                    "depends on them, give it state_dict() and set_state_dict(state).",
                    type(callback).__name__,
                )
        return {name: part.state_dict() for name, part in self._parts.items()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._parts.keys() & state.keys():
            self._parts[name].set_state_dict(state[name])
