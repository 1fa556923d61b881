"""PaddleDetection: `Trainer.train`. After an epoch, rank 0 alone saves, and then evaluates.

So a checkpoint stands before that evaluation, and a resume from it evaluates again.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ppckpt.hooks import evaluation, keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.folders import local_folder
from ppckpt.hooks.frames import Entries, Variables
from ppckpt.hooks.log import logged_by
from ppckpt.hooks.loop import Loop
from ppckpt.projects import known, layouts
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runtime import attributes, trainers
from ppckpt.runtime.adapters import TensorView
from ppckpt.storage import locate

_NAME = "PaddleDetection"
_THEIR_KEYS = ("epoch", "pretrain_weights", "output_dir", "seed")
_log = logging.getLogger("ppdet.engine")

TRAIN = Contract(
    optional={"scaler": "GradScaler"},
    attributes=(
        "cfg model optimizer loader start_epoch use_ema ema status _callbacks _metrics "
        "_eval_with_loader"
    ),
    loops={"epoch_id": range, "step_id": enumerate},
    tested="c5ee74f6 82b50402",
)
# `on_epoch_end` of the callback that saves.
SAVER = Contract(
    globals="save_model", attributes="save_dir weight best_ap", tested="6616f042 146887fb"
)
# Since 2.8, it also writes each evaluation's score itself.
_SAVER_WITH_STATES = dataclasses.replace(SAVER, globals="save_model paddle")
_READER = Contract(attributes="dataloader dataset batch_size")
_STARTS_LOADING = Contract(globals="iter")
_AVERAGE = Contract(attributes="state_dict step epoch cycle_epoch ema_black_list _decay")

_BEST = "best_model"
# Attributes in which its Layers keep one step's batch and outputs.
_OF_THE_STEP = (
    "inputs",
    "distill_pairs",
    "refined_rois",
    *(f"assigned_{name}" for name in ("rois", "targets", "labels", "bboxes", "scores")),
)
# The results by which the trainer chooses its best model, in its order of preference.
_RESULT_KINDS = ("pose3d", "bbox", "keypoint", "mask")


def hook_reader(module: ModuleType) -> None:
    """A reader starts to load when it is built, which would use up the sampler's first pass."""

    def when_asked(loader: Any) -> Iterator[Any]:
        yield from loader

    reader = getattr(module, "BaseDataLoader", None)
    for name in ("__call__", "__next__"):
        method = getattr(reader, "__dict__", {}).get(name)
        if not _STARTS_LOADING.unmet(method):
            setattr(reader, name, _STARTS_LOADING.copy(method, iter=when_asked))


def hook_trainer(module: ModuleType) -> None:
    patching.wrap(module, "Trainer.__init__", _build)
    patching.wrap(module, "Trainer.load_weights", _load_weights)
    patching.wrap(module, "Trainer.resume_weights", _resume_weights)
    patching.wrap(module, "Trainer.train", _train)


def hook_other_trainers(module: ModuleType) -> None:
    """Make the semi-supervised trainers say that they train without ppckpt."""
    for name, kind in list(vars(module).items()):
        if name.startswith("Trainer_") and "train" in vars(kind):
            patching.wrap(module, f"{name}.train", _train)


def _build(build: Any, trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    if "save_dir" in cfg:
        cfg["save_dir"] = local_folder(cfg["save_dir"])
    build(trainer, cfg, *args, **kwargs)


def _load_weights(original: Any, trainer: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(trainer, "mode", None) in ("eval", "test") and hasattr(trainer, "model"):
        with logged_by(_log):
            evaluation.check_weights_fit(trainer.model, weights)
    return original(trainer, weights, *args, **kwargs)


def _resume_weights(original: Any, trainer: Any, weights: str) -> None:
    if getattr(trainer, "mode", None) != "train" or _why_off(type(trainer).train, trainer):
        original(trainer, weights)
    else:
        trainer.cfg["checkpoints"] = weights  # `train` resumes, once it has made the scaler.


def _train(train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with logged_by(_log):
        if why := _why_off(train, trainer):
            cfg = getattr(trainer, "cfg", {})
            folder = getattr(_saver(trainer), "save_dir", cfg.get("save_dir"))
            keys.say_hooks_are_off(_NAME, why, _our_keys(cfg), folder)
            return train(trainer, *args, **kwargs)
        with _DetLoop(train, trainer) as loop:
            return loop.hooked_train(trainer, *args, **kwargs)


def _saver(trainer: Any) -> Any:
    """Return the trainer's own checkpoint callback."""
    callbacks = getattr(trainer, "_callbacks", ())
    return next((each for each in callbacks if hasattr(each, "best_ap")), None)


def _why_off(train: Any, trainer: Any) -> str | None:
    if train.__module__ != "ppdet.engine.trainer":
        return f"{type(trainer).__name__} has a loop of its own"
    if why := TRAIN.unmet(train, trainer):
        return why
    if trainer.cfg.get("unstructured_prune"):
        return "the state of its pruner is unknown"
    saver = _saver(trainer)
    if saver is None:
        return "none of its callbacks has a best_ap, as its Checkpointer should"
    if trainer.use_ema and (why := _AVERAGE.unmet(type(trainer.ema).apply, trainer.ema)):
        return why
    reader = trainer.loader
    return SAVER.unmet(type(saver).on_epoch_end, saver) or _READER.unmet(
        type(reader).__call__, reader
    )


def _our_keys(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Its config has no `Global`, but people who know the other suites will try one."""
    return keys.our_keys({**cfg, **(cfg.get("Global") or {})}, _THEIR_KEYS)


class _DetLoop(Loop):
    may_be_new = (*Loop.may_be_new, "ema", "ema_state", "distiller")

    def __init__(self, train: Any, trainer: Any) -> None:
        self._owner, self._callback = trainer, _saver(trainer)
        self._det, self._saver = TRAIN.attributes_of(trainer), SAVER.attributes_of(self._callback)
        cfg, project = self._det.cfg, known.PADDLE_DETECTION
        on_epoch_end = type(self._callback).on_epoch_end
        has_folders = getattr(self._callback, "uniform_output_enabled", False)
        ours = keys.supported(_our_keys(cfg), _NAME)
        super().__init__(
            _NAME,
            {**keys.ranked_by("metric", ours), **ours, "epoch_num": cfg["epoch"]},
            self._saver.save_dir,
            project.in_folders() if has_folders else project,
            all_ranks=False,
            is_tested=TRAIN.is_tested(train) and SAVER.is_tested(on_epoch_end),
        )
        self.settings = dataclasses.replace(self.settings, config=cfg)
        self._model = self._saver.weight  # As the trainer does, a distillation saves its student.
        self._ema = self._averaged = None
        if self._det.use_ema:
            self._ema = trainers.RunningAverage(self._det.ema)
            self._averaged = TensorView(trainers.cloned(self._model.state_dict()))
        self._epochs_save: tuple[str, int] | None = None  # Its name, and the finished epochs.
        self._unscored_best: Checkpoint | None = None
        self._hook_callback(on_epoch_end)
        loops: Any = {"epoch_id": self._epochs, "step_id": self._numbered_batches}
        self.hooked_train = TRAIN.copy(train, loops)

    def _hook_callback(self, on_epoch_end: Any) -> None:
        self._their_save_model = SAVER.global_of(on_epoch_end, "save_model")
        if _SAVER_WITH_STATES.unmet(on_epoch_end, self._callback):
            self._their_on_epoch_end = SAVER.copy(on_epoch_end, save_model=self._save_model)
        else:
            paddle = _SAVER_WITH_STATES.global_of(on_epoch_end, "paddle")
            self._their_on_epoch_end = _SAVER_WITH_STATES.copy(
                on_epoch_end,
                save_model=self._save_model,
                paddle=patching.Overlay(paddle, save=self._save_states),
            )
        self._callback.on_epoch_end = self._on_epoch_end
        self.callback(delattr, self._callback, "on_epoch_end")

    def other_objects(self) -> Mapping[str, Any]:
        others = self._variables.others() | TRAIN.other_attributes(self._owner)
        return {**others, "callbacks": self._det._callbacks}

    # Resuming.

    def _epochs(self, variables: Variables, first: int, end: int) -> Iterator[int]:
        self._variables, trainer = variables, self._det
        extras = {"scaler": variables.get("scaler"), "ema": self._averaged, "ema_state": self._ema}
        if self._model is not trainer.model:
            extras["distiller"] = TensorView(_beside_student(trainer.model, self._model))
        best = self.parts["best"] = Entries(vars(self._callback), "best_ap")
        no_best_yet = best.state_dict()
        self._plotters = [each for each in trainer._callbacks if hasattr(each, "vdl_loss_step")]
        for index, plotter in enumerate(self._plotters):
            self.parts[f"plotter {index}"] = Entries(vars(plotter), "vdl_mAP_step")
        for layer in trainer.model.sublayers(include_self=True):
            attributes.ignore(layer, *_OF_THE_STEP)
        self.epoch = first
        loader = _READER.attributes_of(trainer.loader).dataloader
        known_objects = [self._owner, trainer.model, trainer.ema if trainer.use_ema else None]
        if self.start_trainer(self._model, trainer.optimizer, extras, loader, known_objects):
            if not self.is_same_run:
                best.set_state_dict(no_best_yet)
            self._keep_best_in_folder()
            for plotter in self._plotters:
                plotter.vdl_loss_step = self.step
        trainer.start_epoch = self.epoch
        batches_done = self.epoch * len(loader) + self.batch
        if self.step and batches_done >= end * len(loader):
            self.warn_finished(f"has trained for {end} epochs", "raise epoch")
        return iter(range(self.epoch, end))

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        self.step = self.epoch * length
        if self._averaged and (locate(resumed.path) + layouts.TRAINED_WEIGHTS).is_file():
            self._det.ema.resume(trainers.cloned(self._averaged.state_dict()), self.step)
        for plotter in self._plotters:
            plotter.vdl_mAP_step = self.epoch // self._det.cfg["snapshot_epoch"]

    def _keep_best_in_folder(self) -> None:
        best = self.best_in_folder(_BEST)
        if best is None:
            return
        score = best.metrics.get("metric")
        if score is not None and self._det.cfg.get("metric") != "Pose3DEval":  # It drops the sign.
            self._saver.best_ap = max(self._saver.best_ap, score)
        elif self.ranks.rank == 0:
            self._unscored_best = best
            self._det._eval_with_loader = self._evaluate_best_first

    def _evaluate_best_first(self, loader: Any) -> None:
        """Find the score of a best model that was saved without one, at the first evaluation."""
        assert self._unscored_best
        del self._owner._eval_with_loader
        self.announce(f"{self._unscored_best.path} records no score, so it is evaluated first.")
        with trainers.with_weights(self._model, self._unscored_best.weights()):
            self._det._eval_with_loader(loader)
        self._unscored_best = None
        self._det._eval_with_loader(loader)

    # Training and saving.

    def _numbered_batches(self, variables: Variables, reader: Any) -> Iterator[tuple[int, Any]]:
        reader = _READER.attributes_of(reader)
        loader = reader.dataloader
        self.passes(loader).before_batch = partial(  # A closure could not reach a spawned worker.
            _count_samples, reader.dataset, loader.num_workers, len(loader), reader.batch_size
        )
        batches = self.batches(loader, variables.get("epoch_id"))
        yield from enumerate(batches, self.batch)
        if self._ema:  # The trainer is about to apply the average, which may also reset it.
            self._ema_before_applying = self._ema.state_dict()

    def step_name(self) -> str:
        """A save by step also has the average in `.pdparams`."""
        if self._averaged and self.ranks.rank == 0:
            ema = copy.copy(self._det.ema)
            ema.state_dict = dict(ema.state_dict)
            ema.cycle_epoch = -1
            self._set_averaged(ema.apply())
        return super().step_name()

    def _on_epoch_end(self, status: Any) -> None:
        score = self._evaluation_score() if status["mode"] == "eval" else None
        if self._unscored_best and status["mode"] == "eval":
            if score is not None:
                self._saver.best_ap = max(self._saver.best_ap, score)
            return
        if score is not None:
            self.score({"metric": score})
            if self.settings.keep_best and self._epochs_save:
                # Retention needs the score, and the epoch was saved before it had one.
                name, epoch = self._epochs_save
                self.ask(name, {"epoch": epoch})
        self._their_on_epoch_end(self._callback, status)
        if self._queued:
            self._commit_while_averaged(status.get("weight"))

    def _evaluation_score(self) -> float | None:
        for metric in self._det._metrics:
            results = metric.get_results()
            kind = next((kind for kind in _RESULT_KINDS if kind in results), None)
            if (kind := self._det.cfg.get("target_metrics", kind)) in results:
                return float(results[kind][0])
        return None

    def _save_states(self, value: Any, path: str) -> None:
        """A save would delete the `.pdstates` of its name, so that file waits for the save."""
        name = Path(path).stem
        if self.folder.holds(path) and (name == _BEST or name in self._queued):
            self.write_copy(path, value)
        else:
            self.wait()
            trainers.save(value, path)

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        weights, _, folder, name, epoch = patching.first_arguments(args, 5)
        if not self.is_in_run(Path(folder or "", name or ""), name) or kwargs.keys() - {
            "ema_model"
        }:
            self._their_save_model(*args, **kwargs)
            return
        averaged = kwargs.get("ema_model")
        if name == _BEST:
            self.write_copy(Path(folder, _BEST, "model.pdparams"), averaged or weights)
        else:
            self._epochs_save = name, epoch
        self.ask(name, {"epoch": epoch})
        self._commit_while_averaged(weights)

    def _commit_while_averaged(self, trained: Any) -> None:
        """Save the trained weights, although with an EMA the model now holds their average."""
        if not self._ema:
            self.commit()
            return
        ema_after_applying = self._ema.state_dict()
        self._set_averaged(self._model.state_dict())
        self._ema.set_state_dict(self._ema_before_applying)
        with trainers.with_weights(self._det.model, trained):
            self.commit()
        self._ema.set_state_dict(ema_after_applying)

    def _set_averaged(self, weights: Mapping[str, Any]) -> None:
        assert self._averaged
        prefix = "" if self._model is self._det.model else "student_model."
        own = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
        trainers.assign(self._averaged.state_dict(), own)


def _count_samples(
    dataset: Any, workers: int, batches: int, batch_size: int, epoch: int, batch: int
) -> None:
    """GridMask goes by the samples that this process has loaded."""
    loaded_batches = batch // workers if workers else epoch * batches + batch
    dataset._curr_iter = loaded_batches * batch_size


def _beside_student(distiller: Any, student: Any) -> dict[str, Any]:
    """Return the trained tensors that are not the student's, such as those of a feature loss."""
    students = {id(tensor) for tensor in student.state_dict().values()}
    return {
        key: tensor
        for key, tensor in distiller.state_dict().items()
        if id(tensor) not in students and not key.startswith("teacher_model.")
    }
