"""A `checkpoint-N` folder of the `Trainer` of PaddleNLP, PaddleFormers or Transformers."""

import functools
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from ppckpt.errors import CorruptCheckpointError, some_of
from ppckpt.formats.checksums import WatchedFile
from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.errors import UnsupportedError, damaged, parsing
from ppckpt.formats.foreign import pytorch, read_foreign
from ppckpt.formats.foreign.parsing import MAX_HEADER_BYTES, read_json
from ppckpt.formats.foreign.sniffing import is_safetensors, unreadable
from ppckpt.formats.paddle_pickle import MASTER_WEIGHTS, SCHEDULER, without_layout
from ppckpt.formats.pickles.allowed import Record
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.projects import folder_manifest, layouts
from ppckpt.storage import Entry as FileStatus
from ppckpt.storage import File, Location
from ppckpt.tensors import ComputedTensor, Tensor, verify
from ppckpt.tensors.trees import tensors_in

PREFIXES = ("model_state", "optimizer")  # A path to one of these means the whole folder.
_INDEX = ".index.json"
# For each part, the files or folders that may hold it. An index may stand for a file.
_WEIGHTS = (
    "model_state.pdparams",
    "model.safetensors",
    "model_state",
    "lora_model_state.pdparams",
    "prefix_model_state.pdparams",
    "peft_model.safetensors",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
)
_OPTIMIZER = "optimizer.pdopt"
_TORCH_OPTIMIZER = "optimizer.pt"
_SLOTS_BY_KEY = ("optimizer.safetensors", "optimizer_state")
_MASTERS_BY_KEY = ("master_weights.safetensors", "master_weight")
_AVERAGE = ("ema_state",)
_SCHEDULER = "scheduler.pdparams"
_TORCH_SCHEDULER = "scheduler.pt"
_SCALER = "scaler.pdparams"
_STATE_JSON = "trainer_state.json"
_STATE_PICKLE = "trainer_state.bin"
_ARGUMENTS = "training_args.bin"
# Either option, then a memo opcode and True. The file pickles classes that cannot be built here.
_WEIGHTS_ONLY_OPTION = re.compile(
    rb"(ignore_save_lr_and_optim|save_only_model)(\x94|q.|r....)\x88", re.DOTALL
)
_STATE_CLASSES = {
    f"{project}.trainer.trainer_callback.TrainerState": Record
    for project in ("paddlenlp", "paddleformers")
}
_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
_OTHER_PICKLES = re.compile(r"rng_state\w*\.pth|training_args\.bin|.+\.(distcp|pt)")
_SLOT_KEY = re.compile(r"(.+)[./]([^./]+)")
_SPEED_OR_MEMORY = re.compile(r"(_runtime|_per_second|_memory(_allocated|_reserved)?)$")


def measures_the_machine(metric: object) -> bool:
    """Say whether one of a Trainer's metrics is a speed or a use of memory, and so no score."""
    return _SPEED_OR_MEMORY.search(str(metric)) is not None


def is_trainer_folder(name: str, listing: Mapping[str, FileStatus]) -> bool:
    if any(map(_FOLDER_NAME.fullmatch, listing)) or layouts.WORK_FOLDER in listing:
        return False  # A trainer also leaves its final weights and state in the run itself.
    signs = (_STATE_JSON, _STATE_PICKLE, "optimizer_state", folder_manifest.NAME)
    if any(file in listing for file in signs):
        return True
    if _OPTIMIZER in listing and _SCHEDULER in listing:
        return True
    return bool(_FOLDER_NAME.fullmatch(name) and _find(_WEIGHTS, listing))


def step_in_name(name: str) -> int | None:
    """The step of a folder such as `checkpoint-500`, or None for any other name."""
    match = _FOLDER_NAME.fullmatch(name)
    return int(match[1]) if match else None


def _find(names: Collection[str], listing: Mapping[str, FileStatus]) -> str | None:
    return next((n for name in names for n in (name, name + _INDEX) if n in listing), None)


def walk(folder: Location, start: str = "") -> Iterator[tuple[str, FileStatus]]:
    """Each file below a folder, by its path there."""
    for name, entry in sorted(folder.list_dir().items()):
        if not entry.is_dir:
            yield start + name, entry
        elif name != layouts.WORK_FOLDER:
            yield from walk(folder / name, f"{start}{name}/")


class TrainerFolder(Contents):
    """A Trainer's checkpoint, which is a whole folder."""

    is_run_member = True

    def __init__(self, folder: Location, allow: Collection[str] = ()) -> None:
        self.prefix = folder
        self.path = folder.path
        self._allow = allow
        self._listing = folder.list_dir()
        self._files = dict(walk(folder))
        self.size = sum(entry.size for entry in self._files.values())

    @functools.cached_property
    def saved(self) -> folder_manifest.FolderManifest | None:
        """What ppckpt recorded, if the Trainer saved under it."""
        return folder_manifest.read(self.prefix)

    @functools.cached_property
    def folder(self) -> Location:
        """The folder to read from. Where it has checksums, each read is checked."""
        return self.saved.guard(self.prefix) if self.saved else self.prefix

    def has_checksums(self) -> bool:
        return self.saved is not None

    def read_weights(self) -> Weights:
        if weights := self._read(_WEIGHTS):
            if self._by_key:  # Its slots go by key, so the keys have to serve as names.
                weights.names, weights.by_variable = {key: key for key in weights.tensors}, False
            return weights
        if split := [name for name in self._files if name.startswith("model_state.")]:
            raise UnsupportedError(
                f"{self.path} holds one model in parts ({some_of(split)}), and nothing says how "
                "they fit together. Merge them with the trainer that wrote them."
            )
        raise damaged(self.path, "its weights are missing")

    def optimizer(self) -> Any:
        if _TORCH_OPTIMIZER in self._listing:
            return self._torch_value(_TORCH_OPTIMIZER)
        state = self._pickle(_OPTIMIZER)
        if self._by_key:
            state = {_slot_name(key): t for key, t in self._tensors(_SLOTS_BY_KEY).items()}
            if masters := self._tensors(_MASTERS_BY_KEY):
                state[MASTER_WEIGHTS] = {k.removesuffix(".w_0"): t for k, t in masters.items()}
        if isinstance(state, dict) and (scheduler := self._pickle(_SCHEDULER)):
            state[SCHEDULER] = scheduler
        return state

    def states(self) -> dict[str, Any]:
        with parsing(self.path, "the trainer's state"):
            data = (self.folder / _STATE_JSON).read_small(MAX_HEADER_BYTES)
            return dict(self._pickle(_STATE_PICKLE) or {} if data is None else read_json(data))

    def portable_states(self) -> dict[str, Any]:
        states = self.states()
        if isinstance(best := states.get("best_model_checkpoint"), str):
            states["best_model_checkpoint"] = PureWindowsPath(best).name  # It takes either slash.
        if isinstance(history := states.get("log_history"), list):
            states["log_history"] = [
                {name: value for name, value in line.items() if not measures_the_machine(name)}
                for line in history
                if isinstance(line, dict)
            ]
        return states

    def extras(self) -> dict[str, Any]:
        extras = {"scaler": self._pickle(_SCALER), "ema": self._tensors(_AVERAGE)}
        return {name: state for name, state in extras.items() if state}

    def files(self) -> dict[str, Location]:
        return {f"/{name}": self.prefix / name for name in self._files}

    def open_file(self, suffix: str) -> File:
        return WatchedFile((self.folder + suffix).open())

    def check_structure(self, *, with_tensors: bool) -> list[Tensor]:
        if self.saved:
            self.saved.check(self.prefix, every_byte=False)
            return []
        # Finding the tensors parses each file that a resume reads. The others only have to end.
        for name in filter(_OTHER_PICKLES.fullmatch, self._files):
            _check_end((self.folder / name).open())
        return tensors_in([self.weights.tensors, self.optimizer(), self.states(), self.extras()])

    def check_complete(self) -> None:
        if self.saved or not _FOLDER_NAME.fullmatch(self.folder.name):
            return
        missing = []
        has_optimizer = _find((_OPTIMIZER, _TORCH_OPTIMIZER, *_SLOTS_BY_KEY), self._listing)
        has_parts = any(name.startswith("optimizer.") for name in self._listing)  # One per rank.
        if not (has_optimizer or has_parts or self._is_saved_without_optimizer()):
            missing.append("the optimizer's state")
        if has_optimizer and not _find((_SCHEDULER, _TORCH_SCHEDULER), self._listing):
            missing.append("the scheduler's state")
        if not _find((_STATE_JSON, _STATE_PICKLE), self._listing):
            missing.append(_STATE_JSON)
        if missing:
            raise CorruptCheckpointError(
                f"{self.path} is incomplete: it lacks {' and '.join(missing)}. Resume from an "
                "earlier checkpoint, or load this one as pretrained weights."
            )

    def _is_saved_without_optimizer(self) -> bool:
        arguments = (self.folder / _ARGUMENTS).read_small(MAX_HEADER_BYTES)
        return _WEIGHTS_ONLY_OPTION.search(arguments or b"") is not None

    def in_paddle_layout(self, layers: Iterable[Any]) -> Weights | None:
        # PaddleFormers' models list the layers whose matrices `save_to_hf` transposes.
        model = next((each for each in layers if hasattr(each, "transpose_weight_keys")), None)
        if model is None or _SCHEDULER not in self._listing:
            return None
        names = "|".join(model.transpose_weight_keys or ())
        is_listed = re.compile(rf"(^|\.)({names})\.weight$").search
        tensors = dict(self.weights.tensors)
        for key, tensor in tensors.items():
            if is_listed(key) and "lora" not in key and len(tensor.shape) == 2:
                tensors[key] = _transposed(tensor)
        return replace(self.weights, tensors=tensors, framework="paddle")

    def verify(self) -> None:
        if self.saved:
            self.saved.check(self.prefix, every_byte=True)
        else:
            verify(self.check_structure(with_tensors=True))

    @functools.cached_property
    def _by_key(self) -> bool:
        return _OPTIMIZER not in self._listing and bool(_find(_SLOTS_BY_KEY, self._listing))

    def _read(self, names: Collection[str]) -> Weights | None:
        name = _find(names, self._listing)
        if name is None:
            return None
        contents = read_foreign(self.folder / name, self._allow)
        if contents is None and names is not _MASTERS_BY_KEY:  # Empty without mixed precision.
            raise damaged(self.folder / name, "its files are missing")
        return contents.weights if contents else None

    def _tensors(self, names: Collection[str]) -> dict[str, Tensor]:
        weights = self._read(names)
        return weights.tensors if weights else {}

    def _torch_value(self, name: str) -> Any:
        file = WatchedFile((self.folder / name).open())
        value = pytorch.read_value(file, self._allow)
        if value is None:
            raise unreadable(file)
        return value

    def _pickle(self, name: str) -> Any:
        file = (self.folder / name).open_if_present()
        if file is None:
            return None
        return without_layout(read_pickle(file, allow=self._allow, stand_ins=_STATE_CLASSES), file)


def _transposed(matrix: Tensor) -> Tensor:
    return ComputedTensor(matrix.dtype, matrix.shape[::-1], lambda: matrix.values().T, [matrix])


def _check_end(file: File) -> None:
    if is_safetensors(file) or pytorch.check_archive(file):
        return
    if file.read(max(file.size - 1, 0), 1) != pickle.STOP:
        raise file.damaged("its end is cut off")


def _slot_name(key: str) -> str:
    """`fc.weight/moment1_0` and `fc.weight.moment1_0`, as an optimizer would name the slot."""
    return _SLOT_KEY.sub(r"\1_\2", key)
