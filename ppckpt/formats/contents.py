"""What a checkpoint holds, whichever program wrote it."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ppckpt.errors import CheckpointError, ConfigError, MismatchError, some_of
from ppckpt.formats.checksums import WatchedFile
from ppckpt.formats.manifest import Manifest
from ppckpt.storage import File, Location, locate
from ppckpt.tensors import Tensor, verify
from ppckpt.tensors.pieces import ShardedTensor
from ppckpt.tensors.trees import leaves, tensors_in

AVERAGED = "ema"  # The extra that holds the weights, where those are an average.


@dataclass
class Weights:
    """A model's stored tensors by key, sharded ones whole. Nothing is read until one is used."""

    tensors: dict[str, Tensor]
    # Each key's Paddle variable name, where the file tells it.
    names: dict[str, str] = field(default_factory=dict)
    # True if the keys are variable names (`linear_0.w_0`), not paths (`fc.weight`).
    by_variable: bool = False
    # Or "torch", with other names for statistics and transposed linear layers; or "unknown".
    framework: str = "paddle"
    # Our static files list their variables in the order in which the program uses them.
    use_order: list[str] | None = None
    # The name under which the file nests its only model. The keys do not start with it.
    model_name: str | None = None
    # What ppckpt recorded of them: the layers' kinds, their origins and the labels.
    record: dict[str, Any] = field(default_factory=dict)


def framework_of(keys: Iterable[str]) -> str | None:
    """The framework, if the names of statistics or variables give it away."""
    last_parts = {key.rpartition(".")[2] for key in keys}
    if last_parts & {"running_mean", "running_var", "num_batches_tracked"}:
        return "torch"
    return "paddle" if last_parts & {"_mean", "_variance", "w_0", "b_0"} else None


@contextlib.contextmanager
def readable(path: str | Location) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that names the path and the way out."""
    try:
        yield
    except OSError as error:
        what = "permissions or credentials" if isinstance(error, PermissionError) else "path"
        raise CheckpointError(f"{path} cannot be read: {error}. Check the {what}.") from error


class Contents(ABC):
    """An open checkpoint. Each part is parsed when first asked for, and its tensors are lazy."""

    path: str
    size: int  # Bytes on disk.
    manifest: Manifest | None = None  # Only our own checkpoints have one.
    # Whether it is a prefix or a folder that a run lists, which its location can open again.
    is_run_member = False

    @functools.cached_property
    def prefix(self) -> Location:
        """Its files' common prefix, its folder or its only file."""
        return locate(self.path)

    @abstractmethod
    def read_weights(self) -> Weights: ...

    @functools.cached_property
    def weights(self) -> Weights:
        return self.read_weights()

    def optimizer(self) -> Any:
        """The state as `paddle.load` gives it: a dict by slot name, several such, or None."""
        return None

    def epoch_in_optimizer(self) -> Any:
        """The count of finished epochs that some trainers add to the optimizer's state."""
        return None

    def states(self) -> dict[str, Any]:
        """What the trainer stored beside the tensors, such as its position and scores."""
        return {}

    def portable_states(self) -> dict[str, Any]:
        """Its `states` without the run's path and the machine's speed, for comparing two runs."""
        return self.states()

    def extras(self) -> dict[str, Any]:
        """Each extra's state by its name, as rank 0 saved it, with sharded tensors whole."""
        return {}

    def split_extras(self) -> list[str]:
        """The names of the extras for which `extras` gives only rank 0's part."""
        return self.rank_state(0).get("layout", {}).get("split extras", [])

    def extra_weights(self, name: str) -> Weights:
        """An extra's tensors, such as an EMA's, in the form of a model's weights."""
        with_tensors = {key: state for key, state in self.extras().items() if tensors_in(state)}
        # PyTorch's trainers call it `state_dict_ema`, `model_ema` and the like.
        similar = [key for key in with_tensors if name in key.split("_")]
        if name not in with_tensors and len(similar) != 1:
            raise ConfigError(
                f"{self.path} has no extra {name!r} with tensors. It has: "
                f"{some_of(with_tensors, 12) or 'none'}."
            )
        name = name if name in with_tensors else similar[0]
        if name in self.split_extras():
            raise MismatchError(
                f"In {self.path}, each rank has its own part of {name}, and nothing says how they "
                "fit together. When you save, keep it in a Layer that is split like the model."
            )
        state = with_tensors[name]
        found = {path: leaf for path, leaf in leaves(state) if isinstance(leaf, Tensor)}
        # An EMA often nests its tensors beside its counters: {"step": 9, "shadow": {...}}.
        while len({path[:1] for path in found}) == 1 and min(map(len, found)) > 1:
            found = {path[1:]: tensor for path, tensor in found.items()}
        tensors = {".".join(map(str, path)) or name: tensor for path, tensor in found.items()}
        model = self.weights
        if tensors.keys() <= model.tensors.keys():
            names = {key: model.names[key] for key in tensors if key in model.names}
            return replace(model, tensors=tensors, names=names)
        by_variable = not tensors.keys().isdisjoint(model.names.values())
        return Weights(tensors, {}, by_variable, model.framework, record=model.record)

    def trained_weights(self) -> Weights | None:
        """The weights that training goes on from, if `weights` is their average."""
        return None

    def in_paddle_layout(self, layers: Iterable[Any]) -> Weights | None:
        """For a resume, the weights that a Paddle trainer stored in PyTorch's layout, turned back.

        `layers` are the job's, outermost first. Returns None if they do not tell how it was done.
        """
        return None

    def described_optimizers(self) -> list[dict[str, Any]] | None:
        """For each optimizer, the parameter that each slot belongs to. Only ppckpt records it."""
        return None

    def rank_state(self, rank: int) -> dict[str, Any]:
        """A rank's shards, extras and generators. Other programs store none."""
        return {}

    def sharded(self, part: str) -> list[tuple[ShardedTensor, Tensor]]:
        """The split tensors of "weights", "optimizer" or "extras", each made whole."""
        return []

    def verify_for_resume(self, rank: int, *, optimizer: bool) -> None:
        """Check the files that this rank needs whole. Tensors are checked as they are used."""
        return

    def verify(self) -> None:
        verify(tensors_in([self.weights.tensors, self.optimizer(), self.states(), self.extras()]))

    def check_structure(self, *, with_tensors: bool) -> list[Tensor]:
        """Raise if a file is missing or cut, without reading tensor data.

        Returns the tensors that it met. With `with_tensors` it seeks them even where an index
        has shown the file to be whole.
        """
        try:
            return list(self.weights.tensors.values())
        except MismatchError:  # A sound pickle of something else.
            return []

    def check_complete(self) -> None:
        """Raise if its trainer did not finish writing it, though what is there may be sound."""
        return

    def has_checksums(self) -> bool:
        """Whether ppckpt's checksums cover all of its state."""
        return False

    def files(self) -> dict[str, Location]:
        """Every file of a run's member but its manifest, by suffix. Empty for other formats."""
        return {}

    def open_file(self, suffix: str) -> File:
        """One of `files`, as it was when it was checked."""
        return WatchedFile(self.files()[suffix].open())

    def total_size(self) -> int:
        """Its bytes on disk, with the files that only go with it, such as an export."""
        return self.size

    def modified(self) -> float:
        """When its main file or its folder was last written."""
        status = self.prefix.stat()
        return status.modified if status else 0.0

    def pin(self) -> None:
        """Open the files now, so that this save stays readable whatever a writer does."""
        return

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Turn a failed read in the block into the error that names its true cause."""
        return readable(self.path)


@dataclass
class ParsedContents(Contents):
    """For a format that is parsed in one go."""

    path: str
    size: int
    parsed_weights: Weights
    parsed_optimizer: Any = None
    parsed_states: dict[str, Any] = field(default_factory=dict)
    parsed_extras: dict[str, Any] = field(default_factory=dict)

    def read_weights(self) -> Weights:
        return self.parsed_weights

    def optimizer(self) -> Any:
        return self.parsed_optimizer

    def states(self) -> dict[str, Any]:
        return self.parsed_states

    def extras(self) -> dict[str, Any]:
        return self.parsed_extras
