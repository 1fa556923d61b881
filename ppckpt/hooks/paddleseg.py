"""PaddleSeg: `paddleseg.core.train`. It counts steps, and calls `paddle.save` itself."""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ppckpt.hooks import evaluation, keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.folders import local_folder
from ppckpt.hooks.frames import Variables, trainers_frame
from ppckpt.hooks.log import logged_by
from ppckpt.hooks.loop import Loop
from ppckpt.projects import known, layouts
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.runtime import trainers
from ppckpt.storage import locate

logger = logging.getLogger("ppckpt")

_NAME = "PaddleSeg"

TRAIN = Contract(
    arguments="model optimizer save_dir iters resume_model save_interval keep_checkpoint_max",
    variables="iter mean_iou acc best_mean_iou best_model_iter",
    optional={
        "scaler": "GradScaler",
        "ema_model": "use_ema",
        "best_ema_mean_iou": "use_ema",
        "best_ema_model_iter": "use_ema",
        "stop_count": "early_stop_intervals",
        "stop_status": "early_stop_intervals",
    },
    globals="paddle evaluate",
    attributes="io DataLoader save",
    tested="af131cd9 87129ac7",
)
EXPORT = Contract(arguments="args model", globals="SegBuilder")

_PROJECT = dataclasses.replace(known.PADDLE_SEG, states_suffix=layouts.CLAS_STATES)
_EVALUATING_FILES = ("val.py", "predict.py", "analyse.py")
_BEST = "best_model"
_BEST_AVERAGE = "ema_best_model"
_BEST_VARIABLES = (
    "best_mean_iou",
    "best_model_iter",
    "best_ema_mean_iou",
    "best_ema_model_iter",
    "stop_count",
    "stop_status",
)


class _Finished(Exception):
    """The trainer cannot end without having seen a batch."""


def hook_train(module: ModuleType) -> None:
    patching.wrap(module, "train", _train)


def hook_loading(module: ModuleType) -> None:
    patching.wrap(module, "load_entire_model", _load_entire_model)


def hook_export(module: ModuleType) -> None:
    patching.wrap(module, "export", _export)


def _export(export: Any, *args: Any, **kwargs: Any) -> Any:
    """Check the weights against the model that `export` builds for them."""
    if why := EXPORT.unmet(export):
        logger.warning("The export's weights are not checked: %s.", why)
        return export(*args, **kwargs)
    given = patching.arguments_of(export, *args, **kwargs).arguments
    if given["model"] is not None:  # The trainer exports what it has trained.
        return export(*args, **kwargs)

    def checked_builder(*args: Any, **kwargs: Any) -> Any:
        builder = EXPORT.global_of(export, "SegBuilder")(*args, **kwargs)
        evaluation.check_weights_fit(builder.model, getattr(given["args"], "model_path", None))
        return builder

    return EXPORT.copy(export, SegBuilder=checked_builder)(*args, **kwargs)


def _load_entire_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Models load their pretrained weights through this too, and those need not fit."""
    if Path(trainers_frame().f_code.co_filename).name in _EVALUATING_FILES and len(args) == 2:
        evaluation.check_weights_fit(*args)
    return original(*args, **kwargs)


def _train(train: Any, *args: Any, **kwargs: Any) -> Any:
    call = patching.arguments_of(train, *args, **kwargs)
    given = call.arguments
    # `train` gets no config, but tools/train.py, which calls it, has one.
    config = getattr(Variables(trainers_frame(), ["cfg"]).get("cfg"), "dic", {})
    config = {**config, **(config.get("Global") or {})}
    their_logger = given.get("logger") or inspect.unwrap(train).__globals__.get("logger")
    with logged_by(their_logger or logging.root):
        ours = keys.our_keys(config)
        if why := TRAIN.unmet(train):
            keys.say_hooks_are_off(_NAME, why, ours, given.get("save_dir"))
            return train(*args, **kwargs)
        given["save_dir"] = local_folder(given["save_dir"])
        with _SegLoop(train, given, ours) as loop, contextlib.suppress(_Finished):
            loop.settings = dataclasses.replace(loop.settings, config=config)
            given.update(resume_model=None, keep_checkpoint_max=0)  # The loop does both.
            result = loop.hooked_train(*call.args, **call.kwargs)
            loop.commit()  # What an early stop has asked for.
            return result


class _SegLoop(Loop):
    """This loop also stands in for the trainer's loader."""

    may_be_new = (*Loop.may_be_new, "ema")
    counts_epochs = False

    def __init__(self, train: Any, given: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        from_arguments = {
            "checkpoints": given["resume_model"],
            "keep_checkpoint_max": max(given["keep_checkpoint_max"], 0),
            **keys.ranked_by("mIoU", ours),
        }
        super().__init__(
            _NAME,
            from_arguments | keys.supported(ours, _NAME),
            given["save_dir"],
            _PROJECT,
            all_ranks=True,
            is_tested=TRAIN.is_tested(train),
        )
        self._model = given["model"]
        self._iters, self._save_interval = given["iters"], given["save_interval"]
        self._paddle = TRAIN.global_of(train, "paddle")
        self._their_evaluate = TRAIN.global_of(train, "evaluate")
        self._has_started = False
        # For each variable that holds a best score: the run's best weights, which record none.
        self._unscored: dict[str, Checkpoint] = {}
        io = patching.Overlay(self._paddle.io, DataLoader=self._data_loader)
        paddle = patching.Overlay(self._paddle, io=io, save=self._save)
        self.hooked_train = TRAIN.copy(train, paddle=paddle, evaluate=self._evaluate)

    def other_objects(self) -> Mapping[str, Any]:
        return self._variables.others()

    def step_name(self) -> str:
        return f"iter_{self.step}"

    def states(self) -> dict[str, Any]:
        return {**self.scores, "iter": self.step}

    # The loader.

    def _data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = self._paddle.io.DataLoader(*args, **kwargs)
        if hasattr(self, "_loader"):  # Only the first is the one to train on.
            return loader
        self._variables, self._loader = TRAIN.variables_in(trainers_frame()), loader
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if not self._has_started:
            self._has_started = True
            self._resume()
        if self.enter(self.epoch, len(self)) >= len(self):
            self.end_epoch(self.epoch + 1)
        limit = self.batch + self._iters - self.step
        for batch in self.batches(self._loader, self.epoch, limit=limit):
            yield batch
            if self._trainer_saves_now:
                self.commit()

    @property
    def _trainer_saves_now(self) -> bool:
        return self.step % self._save_interval == 0 or self.step == self._iters

    # Resuming.

    def _resume(self) -> None:
        variables = self._variables
        ema = self._ema = variables.get("ema_model")
        best = self.parts["best"] = variables.only(*_BEST_VARIABLES)
        no_best_yet = best.state_dict()
        if self.ranks.world_size > 1:
            self.parts["statistics"] = trainers.RankStatistics(self._model, ema)
        extras = {"ema": ema, "scaler": variables.get("scaler")}
        optimizer = variables.get("optimizer")
        resumed = self.start_trainer(self._model, optimizer, extras, self._loader, [self])
        if ema is not None and self.settings.mirror_dir and self.ranks.rank == 0:
            logger.warning(
                "%s is no checkpoint, so the mirror does not get it. Copy it yourself.",
                self.folder.path / _BEST_AVERAGE,
            )
        if resumed is None:
            return
        if ema is not None and not (locate(resumed.path).parent / "ema_model.pdparams").is_file():
            ema.set_state_dict(self._model.state_dict())
        if not self.is_same_run:
            best.set_state_dict(no_best_yet)
        self._keep_best(self.best_in_folder(_BEST), "best_mean_iou", "best_model_iter")
        if ema is not None:
            self._keep_best_average()
        variables.set_state_dict({"iter": self.step})
        if variables.get("stop_status"):
            self.warn_finished(f"stopped early at step {self.step}", "resume into another save_dir")
            raise _Finished
        if self.step >= self._iters:
            self.warn_finished(f"is at step {self.step} of {self._iters}", "raise iters")
            raise _Finished

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        self.epoch, self.batch = divmod(self.step, length)

    def _keep_best(self, best: Checkpoint | None, score_name: str, step_name: str) -> None:
        if best is None:
            return
        score = best.metrics.get("mIoU")
        if score is None:
            self._unscored[score_name] = best
        elif score > self._variables.get(score_name):
            self._variables.set_state_dict({score_name: score, step_name: best.step or -1})

    def _keep_best_average(self) -> None:
        """Make the best average that is on disk the one to beat."""
        score_name, step_name = "best_ema_mean_iou", "best_ema_model_iter"
        file = self.folder.path / _BEST_AVERAGE / "ema_model.pdparams"
        # Only rank 0 keeps the best scores, but every rank takes part in an evaluation.
        has_score = bool(self._variables.get(score_name) >= 0)
        facts = [file.exists(), has_score, self._folder_has_later_steps()]
        exists, has_score, is_rolled_back = self.ranks.gather(facts)[0]
        if exists and (is_rolled_back or not has_score):
            self._keep_best(open_checkpoint(file), score_name, step_name)
        elif has_score and not exists:
            if self.ranks.rank == 0:
                logger.warning("%s is gone. The next evaluation saves a new one.", file.parent)
            self._variables.set_state_dict({score_name: -1, step_name: -1})

    def _folder_has_later_steps(self) -> bool:
        files = self.folder.path.glob("iter_*/model.pdparams")
        return any((layouts.counted_in(file.parent.name)[1] or 0) > self.step for file in files)

    def _evaluate(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """At the first evaluation, find the scores of best models that were saved without one."""
        while self._unscored:
            score_name, best = self._unscored.popitem()
            self.announce(f"{best.path} records no score, so it is evaluated first.")
            with trainers.with_weights(model, best.weights()):
                score = self._their_evaluate(model, *args, **kwargs)[0]
            if score > self._variables.get(score_name):
                self._variables.set_state_dict({score_name: score})
                if score_name == "best_ema_mean_iou":  # The trainer's log needs one.
                    self._variables.set_state_dict({"best_ema_model_iter": -1})
        return self._their_evaluate(model, *args, **kwargs)

    # Saving.

    def _save(self, value: Any, path: Any, **options: Any) -> None:
        """Stand in for `paddle.save`. What will not be in a checkpoint is written as it is."""
        if options or not self._has_started or not self._trainer_saves_now:
            self._paddle.save(value, path, **options)
        elif not self.folder.holds(path):
            self._paddle.save(value, path)
        elif not self._take_into_checkpoint(value, Path(path)):
            if self._queued:
                self.write_copy(path, value)
            else:
                self._paddle.save(value, path)

    def _take_into_checkpoint(self, value: Any, path: Path) -> bool:
        name = path.parent.name
        if name not in (self.step_name(), _BEST) or not self.is_in_run(path.parent / "model", name):
            return False
        if path.name == "model.pdparams" and trainers.is_state_dict_of(self._model, value):
            evaluated = self._variables.only("mean_iou", "acc").state_dict()
            self.score({"mIoU": evaluated.get("mean_iou"), "Acc": evaluated.get("acc")})
            self.ask(name)
            return True
        if name not in self._queued:
            return False
        if path.name == "model.pdstates" and isinstance(value, Mapping):
            self.ask(name, dict(value))
            return True
        if path.name == "ema_model.pdparams":
            return self._ema is not None and trainers.is_state_dict_of(self._ema, value)
        return path.name == "model.pdopt"
