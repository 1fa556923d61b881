"""PaddleOCR: `tools.program.train`. Rank 0 alone evaluates and saves, also in mid-epoch."""

import dataclasses
import inspect
import io
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ppckpt.compat import paddleocr
from ppckpt.hooks import keys, patching
from ppckpt.hooks import paddleocr_loading as loading
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.folders import local_folder
from ppckpt.hooks.frames import Variables
from ppckpt.hooks.log import logged_by
from ppckpt.hooks.loop import Loop
from ppckpt.load.start import progress
from ppckpt.projects import known, layouts
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runtime import trainers

logger = logging.getLogger("ppckpt")

TRAIN = Contract(
    arguments="config model optimizer train_dataloader eval_class pre_best_model_dict logger",
    variables="best_model_dict global_step start_epoch",
    optional={"scaler": "minimize", "log_writer": "log_model"},
    globals="save_model eval",
    loops={"epoch": range},
    tested="889963c5 ffb4c477",
)
STEPS = Contract(variables="max_iter", loops={"idx": enumerate})
_PREPROCESS = Contract(arguments="is_train", globals="merge_config")
_SAVE_MODEL = Contract(globals="paddle open")

# The keywords of `save_model` that are not states.
_OPTIONS = ("is_best", "prefix")
_POSITION = ("start_epoch", "global_step")


def hook_program(module: ModuleType) -> None:
    patching.wrap(module, "preprocess", _preprocess)
    patching.wrap(module, "train", _train)


def _preprocess(preprocess: Any, *args: Any, **kwargs: Any) -> Any:
    """Give the trainer a local folder in the place of a URL, before it opens its log."""
    given = patching.arguments_of(preprocess, *args, **kwargs).arguments
    if _PREPROCESS.unmet(preprocess) or not given["is_train"]:
        return preprocess(*args, **kwargs)

    def merge_config(*args: Any) -> Any:
        config = _PREPROCESS.global_of(preprocess, "merge_config")(*args)
        section = config["Global"]
        section["save_model_dir"] = local_folder(section["save_model_dir"], "train.log")
        return config

    return _PREPROCESS.copy(preprocess, merge_config=merge_config)(*args, **kwargs)


def _train(train: Any, *args: Any, **kwargs: Any) -> Any:
    given = patching.arguments_of(train, *args, **kwargs).arguments
    with logged_by(given.get("logger") or logging.getLogger("ppocr")):
        why_off = TRAIN.unmet(train)
        if not why_off and paddleocr.is_paddlenlp(given["config"]):
            why_off = "PaddleNLP saves its kie models"
        if why_off:
            loading.load_without_hooks(why_off, given)
            return train(*args, **kwargs)
        with _OcrLoop(train, given["config"], given["eval_class"]) as loop:
            return loop.hooked_train(*args, **kwargs)


class _OcrLoop(Loop):
    def __init__(self, train: Any, config: Any, metric: Any) -> None:
        self._config, section = config, config["Global"]
        keys.warn_of_misplaced(config)
        ours = keys.supported(keys.without_pretrained(loading.our_keys(config)), loading.NAME)
        self._indicator = metric.main_indicator
        project = known.PADDLE_OCR
        super().__init__(
            loading.NAME,
            {**keys.ranked_by(self._indicator, ours), **ours, "epoch_num": section["epoch_num"]},
            section["save_model_dir"],
            project.in_folders() if section.get("uniform_output_enabled") else project,
            all_ranks=False,
            is_tested=TRAIN.is_tested(train),
            no_steps=STEPS.unmet(train),
        )
        self.settings = dataclasses.replace(self.settings, config=config)
        self._their_eval = TRAIN.global_of(train, "eval")
        self._their_save_model = TRAIN.global_of(train, "save_model")
        self._trained = _TrainedWeights()
        self._sample_at_save: bytes | None = None
        steps = STEPS.loop_builtins(train, {"idx": self._numbered_batches}) if self.by_step else {}
        self.hooked_train = TRAIN.copy(
            train, {"epoch": self._epochs}, steps, save_model=self._save_model, eval=self._eval
        )

    def other_objects(self) -> Mapping[str, Any]:
        others = self._variables.others()
        others.pop("Model_Average", None)  # SRN makes one for each evaluation, and drops it.
        return others

    def states(self) -> dict[str, Any]:
        best = _without_position(self._variables.get("best_model_dict"))
        return {"best_model_dict": best, **super().states()}

    # Resuming.

    def _epochs(self, variables: Variables, first: int, end: int) -> Iterator[int]:
        self._variables = variables
        model, optimizer = variables.get("model"), variables.get("optimizer")
        loader = self._first_loader = variables.get("train_dataloader")
        self._their_load = loading.take_postponed(optimizer)
        self.parts["trained weights"] = self._trained
        self.epoch, self.step = first - 1, variables.get("global_step")
        extras = {"scaler": variables.get("scaler")}
        if resumed := self.start_trainer(model, optimizer, extras, loader):
            self._go_on_from(resumed)
        if trainers.advance_sampler(loader, self.epoch):  # The trainer may then set its own epoch.
            self.passes(loader, first=self.epoch)
        self.warn_if_no_epoch_is_left(end - 1, "Global.epoch_num")
        for epoch in range(self.epoch + 1, end):
            self._training_epoch = epoch
            yield epoch
            if self._queued:  # `latest` waited for an iter_epoch_N that did not come.
                self.end_epoch(epoch)
                self._commit_trainers_saves()

    def _go_on_from(self, resumed: Checkpoint) -> None:
        best = self._variables.get("best_model_dict")
        if self.is_same_run:
            best.update(_without_position(progress(resumed)))
        if in_folder := self.best_in_folder("best_accuracy"):
            theirs = _without_position(progress(in_folder))
            if theirs.get(self._indicator, 0) > best[self._indicator]:
                best.update(theirs)
        trained = self._trained.weights
        self._commit_trainers_saves()  # Those that the checkpoint still owed.
        if trained:
            self._variables.get("model").set_state_dict(trained)
        if not self.by_step:  # The epoch begins again.
            self.step -= self.batch
        self._variables.set_state_dict({"start_epoch": self.epoch + 1, "global_step": self.step})

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        """The trainer's own best_accuracy counts the epoch that it was saved in as finished."""
        saved = progress(resumed)
        self.step = saved["global_step"]
        batches_left = self.epoch * length - self.step
        if saved.get("best_epoch") == self.epoch and 0 < batches_left < length:
            self.epoch, self.batch = self.epoch - 1, length - batches_left

    def restore_missing(self, resumed: Checkpoint, names: list[str]) -> None:
        """The trainer's own `load_model` restores what it was given, such as its EMA."""
        load = self._their_load
        if load and not self.exact and os.path.exists(resumed.path + layouts.WEIGHTS):
            others = self.other_objects()
            if given := [name for name in names if load.takes(others.get(name))]:
                load.run(checkpoints=resumed.path)
                names = [name for name in names if name not in given]
        if names:
            super().restore_missing(resumed, names)

    # Training and saving.

    def _numbered_batches(self, variables: Variables, loader: Any) -> Iterator[tuple[int, Any]]:
        epoch = self._training_epoch - 1
        # A loader that was built for this epoch has made no passes before it.
        self.passes(loader, first=0 if loader is self._first_loader else epoch)
        batches = self.batches(loader, epoch, limit=variables.get("max_iter"))
        return enumerate(batches, self.batch)

    def seed_step(self) -> None:
        super().seed_step()
        sample, self._sample_at_save = self._sample_at_save, None
        if sample and sample != trainers.sample_of_weights(self._variables.get("model")):
            logger.warning(
                "The trainer saves while its model holds other weights, such as their average, and "
                "does not give the trained ones to save_model. Only a resume from a step-N "
                "checkpoint goes on from the trained weights."
            )

    def _eval(self, *args: Any, **kwargs: Any) -> Any:
        metrics = self._their_eval(*args, **kwargs)
        self.score(metrics)
        return metrics

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        model, optimizer, folder = patching.first_arguments(args, 3)
        prefix = kwargs.get("prefix", "")
        is_checkpoint = (
            model is self._variables.get("model")
            and {"best_model_dict", "epoch", "global_step"} <= kwargs.keys()
            and self.is_in_run(Path(folder or "", prefix), prefix)
        )
        if not is_checkpoint:
            self._their_save_model(*args, **kwargs)
            return
        parameters = inspect.signature(self._their_save_model).parameters
        states = {k: v for k, v in kwargs.items() if k not in parameters and k not in _OPTIONS}
        options = {k: v for k, v in kwargs.items() if k not in states and k not in _OPTIONS}
        states["best_model_dict"] = _without_position(states["best_model_dict"])
        paddleocr.write_model_info(self._config, folder, prefix, states)
        self.step = states["global_step"]
        self.ask(prefix, states)
        self._trained.take_from(options.values(), model)
        if self.found.stateful and not self._trained.weights:
            self._sample_at_save = trainers.sample_of_weights(model)
        if any(value is not None for value in options.values()):
            self._write_their_other_files(Path(folder, prefix), args, options)
        elif prefix == "best_accuracy":
            self.write_copy(Path(folder, "best_model", "model.pdparams"), model.state_dict())
            self.write_copy(Path(folder, "best_model", "model.pdopt"), optimizer.state_dict())
        self._commit_unless_more_follow(prefix, states["epoch"])

    def _write_their_other_files(self, prefix: Path, args: Any, options: Mapping[str, Any]) -> None:
        """Let the trainer's `save_model` write what its newer options ask for, such as `.pdema`."""
        save_model = self._their_save_model
        if why := _SAVE_MODEL.unmet(save_model):
            logger.warning("ppckpt's saves do not act on %s, because %s.", ", ".join(options), why)
            return
        in_checkpoint = (Path(f"{prefix}{layouts.WEIGHTS}"), Path(f"{prefix}{layouts.OPTIMIZER}"))

        def save(value: Any, path: str) -> None:
            if Path(path) not in in_checkpoint:
                self.write_copy(path, value)

        def open_file(path: str, *args: Any, **kwargs: Any) -> Any:
            is_states = Path(path) == Path(f"{prefix}{layouts.STATES}")
            return io.BytesIO() if is_states else open(path, *args, **kwargs)

        paddle = patching.Overlay(_SAVE_MODEL.global_of(save_model, "paddle"), save=save)
        hooked = _SAVE_MODEL.copy(save_model, paddle=paddle, open=open_file)
        hooked(*args, prefix=prefix.name, **options)

    def _commit_unless_more_follow(self, prefix: str, epoch: int) -> None:
        is_uploaded = self._variables.get("log_writer") is not None  # It reads each file at once.
        if prefix == "latest" and epoch % self._config["Global"]["save_epoch_step"] == 0:
            if not is_uploaded:
                return  # iter_epoch_N comes next, and the two become one save.
        elif prefix == "latest" or prefix == f"iter_epoch_{epoch}":
            self.end_epoch(epoch)
        elif not self.by_step:  # This save is in mid-epoch, and no batch was counted.
            length = len(self._variables.get("train_dataloader"))
            self.epoch, self.batch = epoch - 1, max(self.step - (epoch - 1) * length, 0)
        self._commit_trainers_saves()
        if is_uploaded:
            self.wait()

    def _commit_trainers_saves(self) -> None:
        self.commit()
        self._trained.weights = {}


class _TrainedWeights:
    """The weights that training goes on with, while the trainer has put their average in the model.

    They are empty at any other time.
    """

    def __init__(self) -> None:
        self.weights: Mapping[str, Any] = {}

    def take_from(self, arguments: Any, model: Any) -> None:
        """The trainer passes them to `save_model`."""
        for value in arguments:
            if isinstance(value, Mapping) and value.keys() == model.state_dict().keys():
                self.weights = value

    def state_dict(self) -> dict[str, Any]:
        return dict(self.weights)

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weights = state


def _without_position(best: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer would take a stale position from its dict of best metrics at its next resume."""
    return {key: value for key, value in best.items() if key not in _POSITION}
