"""PaddleClas: `Engine.train`. It evaluates and saves after an epoch, on every rank."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ppckpt import api
from ppckpt.compat.paddleclas import best_until, extras_of, start_average_if_new
from ppckpt.data.orders import length_of
from ppckpt.errors import CheckpointError, ConfigError
from ppckpt.hooks import evaluation, keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.folders import local_folder
from ppckpt.hooks.frames import Entries, Variables
from ppckpt.hooks.log import logged_by
from ppckpt.hooks.loop import Loop
from ppckpt.projects import known
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.runtime.trainers import RankStatistics
from ppckpt.weights.labels import read_labels

_NAME = "PaddleClas"
_THEIR_KEYS = ("output_dir", "save_interval", "epochs", "use_visualdl", "seed")

TRAIN = Contract(
    variables="best_metric acc",
    optional={"best_metric_ema": "model_ema", "acc_ema": "model_ema"},
    globals="init_model save_load",
    attributes=(
        "config model optimizer train_loss_func scaler ema model_ema train_dataloader use_dali "
        "train_mode train_epoch_func iter_per_epoch update_freq global_step save_model"
    ),
    loops={"epoch_id": range},
    tested="b03808fa",
)
STEPS = Contract(attributes="train_dataloader_iter", loops={"iter_id": range}, tested="775fa3d9")
_BUILD = Contract(globals="load_dygraph_pretrain", attributes="model")

_BEST = ("best_metric", "best_metric_ema", "acc_ema")


def hook_config(module: ModuleType) -> None:
    def override_config(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(config, *args, **kwargs)
        section = config.get("Global") or {}
        if "output_dir" in section:
            section["output_dir"] = local_folder(section["output_dir"], "train.log")
        return result

    patching.wrap(module, "override_config", override_config)


def hook_engine(module: ModuleType) -> None:
    patching.wrap(module, "Engine.__init__", _build)
    patching.wrap(module, "Engine.train", _train)


def our_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return _labels_of(config) | keys.our_keys(config["Global"], _THEIR_KEYS)


def _labels_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the key `labels` if the config's list of class names is this model's.

    Many configs leave ImageNet's list in place.
    """
    path = ((config.get("Infer") or {}).get("PostProcess") or {}).get("class_id_map_file")
    with contextlib.suppress(CheckpointError):
        labels = read_labels(path) if isinstance(path, str) else None
        if labels and len(labels) == (config.get("Arch") or {}).get("class_num"):
            return {"labels": labels}
    return {}


def loop_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    ours = keys.supported(keys.without_pretrained(our_keys(config)), _NAME)
    return {**keys.ranked_by("metric", ours), **ours, "epoch_num": config["Global"]["epochs"]}


def in_trainers_log() -> Any:
    return logged_by(logging.getLogger("ppcls"))


def _build(build: Any, engine: Any, config: Any, mode: str = "train", **kwargs: Any) -> None:
    section = config["Global"]
    section["output_dir"] = local_folder(section["output_dir"], "train.log")
    ours = our_keys(config) if mode == "train" else keys.for_evaluation(our_keys(config))

    def load_pretrained(models: Any, *args: Any, **kwargs: Any) -> None:
        with in_trainers_log():
            api.init_model(keys.only_pretrained(ours), models[0])

    if why := _BUILD.unmet(build):
        if keys.loads_pretrained(ours):
            raise ConfigError(
                f"ppckpt cannot load the pretrained weights, because {why}. Leave out its keys "
                "for them, such as ignore_params."
            )
        build(engine, config, mode, **kwargs)
        return
    if keys.loads_pretrained(ours):
        build = _BUILD.copy(build, load_dygraph_pretrain=load_pretrained)
    build(engine, config, mode, **kwargs)
    if mode != "train":
        with in_trainers_log():
            _prepare_evaluation(config, _BUILD.attributes_of(engine).model)


def _prepare_evaluation(config: Any, model: Any) -> None:
    """The engine has loaded `pretrained_model`, if there is one. It never reads `checkpoints`."""
    section, architecture = config["Global"], config["Arch"]
    keys.warn_of_misplaced(config)
    ours, pretrained = our_keys(config), section.get("pretrained_model")
    path = pretrained or ours.get("checkpoints")
    if not path:
        if not architecture.get("pretrained"):
            evaluation.warn_of_random_weights("Global.pretrained_model")
        return
    # Retrieval uses the features alone, and its head is for the classes of the training set.
    uses_head = section.get("eval_mode", "classification") == "classification"
    if pretrained:
        evaluation.check_weights_fit(model, pretrained, ours.get("labels"), refuse=uses_head)
    else:
        weights = open_checkpoint(path).path
        evaluation.check_weights_fit(model, weights, ours.get("labels"), refuse=uses_head)
        api.load_pretrained(model, weights)


def _train(train: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    with in_trainers_log():
        if why := TRAIN.unmet(train, engine):
            config = getattr(engine, "config", {"Global": {}})
            keys.say_hooks_are_off(_NAME, why, our_keys(config), config["Global"].get("output_dir"))
            return train(engine, *args, **kwargs)
        with _ClasLoop(train, engine) as loop:
            return loop.hooked_train(engine, *args, **kwargs)


class _ClasLoop(Loop):
    def __init__(self, train: Any, engine: Any) -> None:
        self._owner = engine
        self._engine = engine = TRAIN.attributes_of(engine)
        keys.warn_of_misplaced(engine.config)
        section, train_epoch = engine.config["Global"], engine.train_epoch_func
        uses_dali = engine.use_dali and not hasattr(engine.train_dataloader, "places")
        if engine.train_mode or uses_dali:
            no_steps: str | None = f"{engine.train_mode or 'DALI'} reads its data in its own way"
        else:
            no_steps = STEPS.unmet(train_epoch)
        project = known.PADDLE_CLAS
        super().__init__(
            _NAME,
            loop_keys(engine.config),
            section["output_dir"],
            project.in_folders() if section.get("uniform_output_enabled") else project,
            all_ranks=True,
            is_tested=TRAIN.is_tested(train) and bool(no_steps or STEPS.is_tested(train_epoch)),
            no_steps=no_steps,
        )
        self.settings = dataclasses.replace(self.settings, config=engine.config)
        # One stream of batches runs through all epochs, which need not be passes over the data.
        self._stream: dict[str, Any] = {"pass": 0, "batch": 0, "length": None}
        self._their_save_load = TRAIN.global_of(train, "save_load")
        self.hooked_train = TRAIN.copy(
            train,
            {"epoch_id": self._epochs},
            init_model=lambda *args, **kwargs: None,  # The loop resumes.
            save_load=patching.Overlay(self._their_save_load, save_model=self._save_model),
        )

    def other_objects(self) -> Mapping[str, Any]:
        return self._variables.others() | TRAIN.other_attributes(self._owner)

    def states(self) -> dict[str, Any]:
        return {"metric": self._best["metric"], "epoch": self.epoch}

    @property
    def _best(self) -> dict[str, Any]:
        return self._variables.get("best_metric")

    def _epochs(self, variables: Variables, first: int, end: int) -> Iterator[int]:
        self._variables, engine = variables, self._engine
        self._resume()
        self.warn_if_no_epoch_is_left(end - 1, "Global.epochs")
        engine.global_step = self.step
        if self.by_step:
            self._batches = self._all_batches()
            self.callback(self._batches.close)
            self.callback(setattr, engine, "train_epoch_func", engine.train_epoch_func)
            engine.train_epoch_func = STEPS.copy(engine.train_epoch_func, {"iter_id": self._steps})
            STEPS.attributes_of(self._owner).train_dataloader_iter = None
        elif hasattr(sampler := getattr(engine.train_dataloader, "batch_sampler", None), "epoch"):
            sampler.epoch = self.epoch  # type: ignore[union-attr]
        for epoch in range(self.epoch + 1, end):
            self._training_epoch = epoch
            yield epoch
            self.step = engine.global_step
            if self._was_evaluated(epoch):
                self.score({"metric": variables.get("acc")})
            self.end_epoch(epoch)
            self.commit()

    def _resume(self) -> None:
        engine = self._engine
        average = engine.model_ema if engine.ema else None
        ema = average.module if average else None
        best = self.parts["best"] = self._variables.only(*_BEST)
        no_best_yet = best.state_dict()
        self.parts["stream"] = Entries(self._stream)
        if self.ranks.world_size > 1:
            self.parts["statistics"] = RankStatistics(engine.model, ema)
        scaler = engine.scaler if hasattr(engine.scaler, "state_dict") else None
        extras = {**extras_of(engine.train_loss_func, ema), "scaler": scaler}
        known_objects = [self._owner, average]
        resumed = self.start_trainer(
            engine.model, engine.optimizer, extras, engine.train_dataloader, known_objects
        )
        if resumed is None:
            return
        start_average_if_new(resumed, engine.model, ema)
        self.commit()  # The saves that the checkpoint still owed.
        if not self.is_same_run:
            best.set_state_dict(no_best_yet)
        in_folder = self.best_in_folder("best_model")
        states = in_folder.states() if in_folder else {}
        if states.get("metric", -1) > max(self._best["metric"], self._best_of_average):
            self._best.update(states)

    @property
    def _best_of_average(self) -> float:
        return self._variables.get("best_metric_ema", -1)

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        self.step = self.epoch * self._engine.iter_per_epoch
        self._stream["pass"] = self.epoch
        self._best.update(best_until(resumed))

    def _was_evaluated(self, epoch: int) -> bool:
        section = self._engine.config["Global"]
        if not section["eval_during_train"] or epoch < section.get("start_eval_epoch", 0):
            return False
        return epoch % section["eval_interval"] == 0

    def _steps(self, variables: Variables, length: int) -> Iterator[int]:
        engine = STEPS.attributes_of(self._owner)
        self.enter(self._training_epoch - 1, length)
        batches = (batch for batch in self._batches)  # Closing this leaves the stream open.
        for batch in self.steps(batches, length, self._engine.update_freq):
            engine.train_dataloader_iter = iter([batch])
            yield self.batch - 1

    def _all_batches(self) -> Generator[Any, None, None]:
        place, passes = self._stream, self.passes(self._engine.train_dataloader)
        length = length_of(self._engine.train_dataloader)
        if length and place["length"]:  # The batch size or the data may have changed.
            place["batch"] = place["batch"] * length // place["length"]
        place["length"] = length
        for number in itertools.count(place["pass"]):
            for batch in passes.batches(number, place["batch"], self.seed):
                place["batch"] += 1
                yield batch
            if not place["batch"]:
                raise ConfigError("The training data make no batch. Lower the batch size.")
            place.update({"pass": number + 1, "batch": 0})

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        """Queue a save. It waits for the end of the epoch, to be one with that epoch's others."""
        net, _, metric_info, folder = patching.first_arguments(args, 4)
        prefix = kwargs.get("prefix", "")
        if net is not self._engine.model or not self.is_in_run(Path(folder or "", prefix), prefix):
            self._their_save_load.save_model(*args, **kwargs)
            return
        self.ask(prefix, dict(metric_info))
        if kwargs.get("save_student_model"):
            weights = net.state_dict().items()
            if student := {k.removeprefix("Student."): v for k, v in weights if "Student." in k}:
                self.write_copy(Path(folder, f"{prefix}_student.pdparams"), student)
        if prefix == "best_model":
            loss = kwargs.get("loss")
            of_loss = {} if loss is None else loss.state_dict()
            self.write_copy(Path(folder, "best_model/model.pdparams"), net.state_dict() | of_loss)
