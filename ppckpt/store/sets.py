"""Reads one set of files, `P.pdparams` and its kin, while a writer may be replacing it."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator
from typing import Any

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ReplacedError,
)
from ppckpt.formats import paddle_pickle
from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.manifest import Manifest, parse_manifest
from ppckpt.formats.pickles.indexed import PickleFile, is_marked
from ppckpt.formats.sources import is_paddle_pickle, read_foreign
from ppckpt.naming import MASTER_SLOT
from ppckpt.shards import ShardedTensor
from ppckpt.storage import File, Location
from ppckpt.store import names
from ppckpt.store.journal import Journal, read_journal
from ppckpt.tensors import DeferredTensor, JoinedTensor, Tensor, on_axis, resized

logger = logging.getLogger("ppckpt")

_USUAL_MEMBERS = (
    names.WEIGHTS,
    names.OPTIMIZER,
    names.STATES,
    names.CLAS_STATES,
    names.TRAINED_WEIGHTS,
    names.rank_suffix(0),
)
# With more ranks, holding every file open could run into the limit on open files.
MAX_PINNED_FILES = 300


def read_manifest(prefix: Location, journal: Journal | None) -> Manifest | None:
    """The committed manifest, if the set has one. Raises if a pending commit deletes the set."""
    data, flat = None, prefix + names.MANIFEST
    if journal and prefix.name in journal.staged:
        if not journal.staged[prefix.name]:
            raise ReplacedError.of(prefix)
        data = (names.staging_folder(prefix.parent, journal.save_id) / flat.name).read_small()
    data = flat.read_small() if data is None else data
    return None if data is None else parse_manifest(data, flat.path)


def is_set(prefix: Location) -> bool:
    journal = read_journal(prefix.parent)
    if journal and prefix.name in journal.staged:
        return bool(journal.staged[prefix.name])
    return (prefix + names.WEIGHTS).is_file() or (prefix + names.MANIFEST).is_file()


def is_foreign(file: File) -> bool:
    return not is_marked(file) and is_paddle_pickle(file)


class CheckpointSet(Contents):
    """A member is opened when first needed, or by `pin`, and stays open from then on."""

    def __init__(self, prefix: Location, allow: Collection[str] = ()) -> None:
        self.prefix = prefix
        self.path = prefix.path
        self._allow = allow
        self._files: dict[str, File | None] = {}
        self._pickles: dict[str, PickleFile] = {}
        self.manifest = self._committed = read_manifest(prefix, read_journal(prefix.parent))
        with self.unless_replaced():
            weights = self.file(names.WEIGHTS)
            if weights is None and self.manifest is None:
                raise ReplacedError.of(prefix)
            if self.manifest and weights and is_foreign(weights):
                self.manifest = None
                logger.warning(
                    "%s was overwritten by another program, so it cannot be verified.", weights.name
                )
            if self.manifest:
                self.suffixes = list(self.manifest.members)
                self.size = self.manifest.size
            else:
                files = {s: file for s in _USUAL_MEMBERS if (file := self.file(s))}
                if self._committed:  # The program that overwrote it knew nothing of this member.
                    files.pop(names.rank_suffix(0), None)
                self.suffixes = list(files)
                self.size = sum(file.size for file in files.values())

    def pin(self) -> None:
        """Open the members now, so that this save stays readable whatever a writer does."""
        for suffix in self.suffixes[:MAX_PINNED_FILES]:
            with contextlib.suppress(CorruptCheckpointError):  # Reported when it is used.
                self.member(suffix)

    @contextlib.contextmanager
    def unless_replaced(self) -> Iterator[None]:
        """What looks like damage is not, if the set has changed since it was opened."""
        try:
            yield
        except ReplacedError:
            raise
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            if read_manifest(self.prefix, read_journal(self.prefix.parent)) != self._committed:
                raise ReplacedError.of(self.prefix) from error
            raise
        except OSError as error:
            raise CheckpointError(f"{self.prefix} cannot be read: {error}.") from error

    def file(self, suffix: str) -> File | None:
        if suffix not in self._files:
            self._files[suffix] = self._open(suffix)
        return self._files[suffix]

    def _open(self, suffix: str) -> File | None:
        flat = self.prefix + suffix
        if self._committed:
            # A member only ever moves from staged to flat, so this order cannot miss it.
            staging = names.staging_folder(self.prefix.parent, self._committed.save_id)
            if staged := (staging / flat.name).open_if_present():
                staged.may_move_to(flat.path)
                return staged
        return flat.open_if_present()

    def member(self, suffix: str) -> PickleFile:
        if suffix not in self._pickles:
            with self.unless_replaced():
                self._pickles[suffix] = self._checked(suffix, self.file(suffix))
        return self._pickles[suffix]

    def _checked(self, suffix: str, file: File | None) -> PickleFile:
        if file is None or suffix not in self.suffixes:
            raise CorruptCheckpointError(
                f"{self.prefix} is damaged: {self.prefix.name}{suffix} is missing. Copy all of "
                "its files, or use another checkpoint."
            )
        if suffix == names.WEIGHTS and not self.manifest and not is_paddle_pickle(file):
            read_foreign(self.prefix + suffix, self._allow)  # It says what the file is instead.
        pickle = PickleFile(file, self._allow)
        if self.manifest:
            fits = pickle.seal == self.manifest.members[suffix]
        elif suffix == names.WEIGHTS or not pickle.seal:
            fits = True
        else:
            weights_id = self.member(names.WEIGHTS).save_id
            fits = weights_id == pickle.save_id or not (weights_id or self._committed)
        if not fits and not pickle.seal and not is_foreign(file):
            raise file.damaged("it is not the file that was saved")
        if not fits:
            raise CorruptCheckpointError(
                f"{file.name} is not from the same save as the other files of {self.prefix.name}: "
                f"one of them was overwritten. Use another checkpoint, or load {names.WEIGHTS} as "
                f"pretrained weights. If you edited a file on purpose, remove "
                f"{self.prefix.name}{names.MANIFEST}."
            )
        if pickle.meta.get("sharded") and not self.manifest:
            raise CorruptCheckpointError(
                f"{self.prefix} is sharded, and {self.prefix.name}{names.MANIFEST} is missing. "
                "Copy all of its files."
            )
        return pickle

    def read_weights(self, suffix: str = names.WEIGHTS) -> Weights:
        weights = paddle_pickle.read_weights(self.member(suffix))
        for entry, tensor in self.sharded("weights"):
            weights.tensors[entry.key[1]] = tensor
            if not weights.by_variable:
                weights.names[entry.key[1]] = entry.name
        return weights

    def optimizer(self) -> Any:
        if names.OPTIMIZER not in self.suffixes:
            return None
        pickle = self.member(names.OPTIMIZER)
        value = paddle_pickle.without_layout(pickle.value, pickle.file)
        states = value if isinstance(value, list) else [value]
        for entry, tensor in self.sharded("optimizer"):
            _, index, key, slot = entry.key
            if not 0 <= index < len(states) or not isinstance(states[index], dict):
                raise pickle.file.damaged("it lacks an optimizer that the manifest names")
            state = states[index]
            if slot == MASTER_SLOT and not pickle.meta.get("static"):
                state = state.setdefault(paddle_pickle.MASTER_WEIGHTS, {})
            # A rank that lacks an empty shard numbers its later parameters differently.
            state[f"{entry.name}@{key}" if entry.name in state else entry.name] = tensor
        return value

    def states(self) -> dict[str, Any]:
        for suffix in (names.STATES, names.CLAS_STATES):
            if suffix in self.suffixes:
                pickle = self.member(suffix)
                if not isinstance(pickle.value, dict):
                    raise pickle.file.damaged("it does not hold a dict")
                if pickle.seal:
                    return pickle.value
                return paddle_pickle.without_layout(pickle.value, pickle.file)
        return {}

    def rank_state(self, rank: int) -> dict[str, Any]:
        """A rank's shards, extras and generators. Other programs store none."""
        suffix = names.rank_suffix(rank)
        if suffix not in self.suffixes:
            return {}
        pickle = self.member(suffix)
        if not isinstance(pickle.value, dict):
            raise pickle.file.damaged("it does not hold a dict")
        return pickle.value

    def sharded(self, part: str) -> list[tuple[ShardedTensor, Tensor]]:
        """The whole tensors of "weights", "optimizer" or "extras". No rank's file is opened yet."""
        entries = self.manifest.sharded if self.manifest else ()
        return [(entry, self._joined(entry)) for entry in entries if entry.key[0] == part]

    def _joined(self, entry: ShardedTensor) -> Tensor:
        pieces = []
        for part in entry.parts:
            shape = resized(entry.shape, entry.axis, part.length)
            find = functools.partial(self._shard, part.rank, part.position, entry.dtype, shape)
            origin = on_axis(len(shape), entry.axis, part.offset)
            pieces.append((origin, DeferredTensor(entry.dtype, shape, find)))
        return JoinedTensor(entry.dtype, entry.shape, pieces)

    def _shard(self, rank: int, position: int, dtype: str, shape: tuple[int, ...]) -> Tensor:
        pickle = self.member(names.rank_suffix(rank))
        shards = self.rank_state(rank).get("shards")
        found = shards[position] if isinstance(shards, list) and position < len(shards) else None
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
            raise pickle.file.damaged("it lacks a shard that the manifest names")
        return found

    def verify(self) -> None:
        with self.unless_replaced():
            for suffix in self.suffixes:
                was_open = suffix in self._files
                self.member(suffix).verify()
                if not was_open:  # There may be more ranks than a process can have open files.
                    del self._files[suffix], self._pickles[suffix]
