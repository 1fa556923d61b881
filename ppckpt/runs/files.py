"""Reads the files of one checkpoint, such as `P.pdparams`, while a writer may replace them."""

import contextlib
import copy
import functools
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ReplacedError,
)
from ppckpt.formats import paddle_pickle
from ppckpt.formats.checksums import WatchedFile
from ppckpt.formats.contents import AVERAGED, Contents, Weights
from ppckpt.formats.errors import UnsupportedError, parsing
from ppckpt.formats.foreign import is_paddle_pickle, read_foreign
from ppckpt.formats.foreign.lone_pickle import LonePickle
from ppckpt.formats.foreign.parsing import read_json
from ppckpt.formats.manifest import Manifest, parse_manifest
from ppckpt.formats.paddle_pickle import is_tagged
from ppckpt.formats.pickles.indexed import Fingerprint, PickleFile, is_marked
from ppckpt.projects import layouts
from ppckpt.projects.trainer_folders import TrainerFolder, is_trainer_folder, walk
from ppckpt.runs.entry import entry_from
from ppckpt.runs.journal import Pending, pending_in
from ppckpt.storage import Entry as FileStatus
from ppckpt.storage import File, Location
from ppckpt.tensors import Tensor
from ppckpt.tensors.generated_names import MASTER_SLOT
from ppckpt.tensors.pieces import ShardedTensor
from ppckpt.tensors.trees import map_leaves, tensors_in

logger = logging.getLogger("ppckpt")

_USUAL_FILES = (
    layouts.WEIGHTS,
    layouts.OPTIMIZER,
    *layouts.STATES_FILES,
    layouts.TRAINED_WEIGHTS,
    layouts.rank_suffix(0),
    *layouts.EXTRA_FILES,
)
# With more ranks, holding every file open could run into the limit on open files.
MAX_PINNED_FILES = 128
_MAX_OPEN_FILES = 256


def read_manifest(prefix: Location) -> Manifest | None:
    """The committed manifest, if there is one. Raises if a pending commit deletes it."""
    return manifest_at(prefix, pending_in(prefix.parent).get(prefix.name))


def manifest_at(prefix: Location, pending: Pending | None) -> Manifest | None:
    """`read_manifest`, for a caller that has already looked for a pending commit."""
    if pending and not pending.suffixes:
        raise ReplacedError.of(prefix)
    flat = prefix + layouts.MANIFEST
    data = (pending.staged + layouts.MANIFEST).read_small() if pending else None
    data = flat.read_small() if data is None else data
    return None if data is None else parse_manifest(data, flat.path)


def is_checkpoint(prefix: Location) -> bool:
    """Whether there are files with this prefix, and the path does not mean a folder instead."""
    if _means_the_folder(prefix):
        return False
    pending = pending_in(prefix.parent).get(prefix.name)
    if pending and (layouts.MANIFEST in pending.suffixes or not pending.suffixes):
        return bool(pending.suffixes)
    return (prefix + layouts.WEIGHTS).is_file() or (prefix + layouts.MANIFEST).is_file()


def _means_the_folder(location: Location) -> bool:
    return location.is_written_as_folder and location.is_dir()


def is_trainer_checkpoint(folder: Location) -> bool:
    return is_trainer_folder(folder.name, folder.list_dir())


def open_prefix(prefix: Location, allow: Collection[str] = (), named: str = "") -> Contents:
    """Open a checkpoint of a run, whatever its layout."""
    if _means_the_folder(prefix) and is_trainer_checkpoint(prefix):
        return TrainerFolder(prefix, allow)
    try:
        contents = CheckpointFiles(prefix, allow, named)
    except ReplacedError:
        if is_trainer_checkpoint(prefix):
            return TrainerFolder(prefix, allow)
        raise
    file = contents.file(layouts.WEIGHTS)
    if contents.manifest or file is None or is_marked(file) or is_paddle_pickle(file):
        return contents
    return read_foreign(prefix + layouts.WEIGHTS, allow) or contents


def neighbours(prefix: Location, suffixes: Iterable[str]) -> list[str]:
    """The suffixes of all else in a checkpoint's folder, if the folder is this checkpoint's own."""
    folder = prefix.parent.name
    # `7/latest` is in a run that happens to have a number for its name.
    is_in_a_run = prefix.name != folder and layouts.is_checkpoint_folder(prefix.name)
    if is_in_a_run or not layouts.is_checkpoint_folder(folder):
        return []
    own = {layouts.file_name(prefix.name, suffix) for suffix in (*suffixes, layouts.MANIFEST)}
    names = prefix.parent.list_dir().keys() - own
    if any(
        name.endswith((layouts.WEIGHTS, layouts.MANIFEST, layouts.WORK_FOLDER)) for name in names
    ):
        return []
    rest = [path for path, _ in walk(prefix.parent) if path not in own]
    named = {path: path.removeprefix(prefix.name) for path in rest if "/" not in path}
    return [named[p] if layouts.is_suffix(named.get(p, "")) else f"./{p}" for p in rest]


def _check_companion(location: Location, suffix: str, allow: Collection[str]) -> None:
    """Parse a file that goes with a checkpoint, if its format is known."""
    file = location.open_if_present()
    if file is None:
        return
    if suffix in (*layouts.EXTRA_FILES, layouts.STUDENT, f"./{layouts.SEG_EMA_STATES}"):
        tensors_in(PickleFile(file, allow).value)
    elif suffix in (layouts.SCORES_FILE, ".json"):
        with parsing(location, "its JSON"):
            read_json(file.read(0, file.size))
    elif suffix.endswith(".pdiparams"):
        with contextlib.suppress(UnsupportedError):
            read_foreign(location, allow)


def is_foreign(file: File) -> bool:
    """Whether another program wrote this pickle."""
    return not is_marked(file) and is_paddle_pickle(file)


class _ReopenedFile(File):
    """A file that is opened anew for each use, at the first of its places where it is found."""

    def __init__(self, file: File, places: list[Location]) -> None:
        self.name = file.name
        self.size = file.size
        self._places = places

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._open().read_into(offset, buffer)

    def stat(self) -> FileStatus | None:
        return self._open().stat()

    def _open(self) -> File:
        file = _open_first(self._places)
        if file is None:
            raise self.damaged("it was deleted while it was being read")
        return file


def _open_first(places: list[Location]) -> File | None:
    """Open a file at its final place, the last of these, or at one from which it moves there."""
    *earlier, final = places
    for place in earlier:
        with contextlib.suppress(PermissionError):  # Somebody else's folder.
            if file := place.open_if_present():
                file.may_move_to(final.path)
                return file
    return final.open_if_present()


class CheckpointFiles(Contents):
    """A checkpoint that is a set of pickles with a common prefix.

    A file is opened when first needed, or by `pin`, and stays open from then on.
    `named` is the suffix by which it was asked for. With `.pdema`, that file gives the weights;
    with `.states` or `.pdopt`, the weights need not be there.
    """

    is_run_member = True

    def __init__(self, prefix: Location, allow: Collection[str] = (), named: str = "") -> None:
        self.prefix = prefix
        self.path = prefix.path
        self.allow = allow
        self._weights_suffix = named if named == layouts.TRAINED_WEIGHTS else layouts.WEIGHTS
        self._files: dict[str, File | None] = {}
        self._pickles: dict[str, PickleFile] = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self.manifest = self._committed = read_manifest(prefix)
        with self.reading():
            weights = self.file(layouts.WEIGHTS)
            if weights is None and self.manifest is None and not (named and self.file(named)):
                raise ReplacedError.of(prefix)
            if self.manifest and weights and is_foreign(weights):
                self.manifest = None
                logger.warning(
                    "%s was overwritten by another program, so it cannot be verified.", weights.name
                )
            if self.manifest:
                self._fingerprints = entry_from(prefix, self.manifest).fingerprints
                sizes = {suffix: found.size for suffix, found in self._fingerprints.items()}
            else:
                sizes = self._sizes_found()
        self.suffixes = list(sizes)  # The files that hold the job's state.
        self.size = sum(sizes.values())
        if self.manifest and self.manifest.frozen:
            self.suffixes.insert(1, layouts.FROZEN)
            self._fingerprints = {**self._fingerprints, layouts.FROZEN: self.manifest.frozen}

    def _sizes_found(self) -> dict[str, int]:
        """The size of each file by its suffix, where no manifest lists them."""
        sizes = {suffix: file.size for suffix in _USUAL_FILES if (file := self._own_file(suffix))}
        if self._committed:  # The program that overwrote it knew nothing of this file.
            sizes.pop(layouts.rank_suffix(0), None)
        return sizes

    @functools.cached_property
    def companions(self) -> list[str]:
        """The suffixes of further files that go with it, and that no checksum covers."""
        known = (*layouts.EXTRA_FILES, layouts.STUDENT, *layouts.PROGRAMS, layouts.SCORES_FILE)
        found = [
            suffix for suffix in known if suffix not in self.suffixes and self._own_file(suffix)
        ]
        return found + neighbours(self.prefix, [*self.suffixes, *found])

    @functools.cached_property
    def _only_file(self) -> LonePickle | None:
        """Another program's lone `.pdparams`, which may hold more than weights."""
        if self.manifest or self.suffixes != [layouts.WEIGHTS]:
            return None
        return LonePickle(self.path, self.member(layouts.WEIGHTS))

    def files(self) -> dict[str, Location]:
        suffixes = [s for s in (*self.suffixes, *self.companions) if s != layouts.FROZEN]
        return {suffix: layouts.file_of(self.prefix, suffix) for suffix in suffixes}

    def open_file(self, suffix: str) -> File:
        if suffix in self.suffixes:
            return self.member(suffix).file
        return WatchedFile(self.file(suffix) or layouts.file_of(self.prefix, suffix).open())

    def total_size(self) -> int:
        statuses = (layouts.file_of(self.prefix, suffix).stat() for suffix in self.companions)
        return self.size + sum(status.size for status in statuses if status)

    def modified(self) -> float:
        status = layouts.file_of(self.prefix, self.suffixes[0]).stat()
        return status.modified if status else 0.0

    def has_checksums(self) -> bool:
        return bool(self.manifest) or all(self.member(s).fingerprint for s in self.suffixes)

    def _own_file(self, suffix: str) -> File | None:
        """The file with this suffix, unless it only happens to have that name."""
        file = self.file(suffix)
        if file and suffix == ".json":
            return file if b'"base_code"' in file.read(0, min(file.size, 64)) else None
        if file and suffix != layouts.WEIGHTS and suffix.endswith(layouts.WEIGHTS):
            name = layouts.file_name(self.prefix.name, suffix).removesuffix(layouts.WEIGHTS)
            if any((self.prefix.parent / own).is_file() for own in layouts.own_files(name)):
                return None
        return file

    def pin(self) -> None:
        for suffix in self.suffixes[:MAX_PINNED_FILES]:
            with contextlib.suppress(CorruptCheckpointError):  # Reported when it is used.
                self.member(suffix)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report a failed read as a replacement if the checkpoint changed since it was opened."""
        try:
            yield
        except ReplacedError:
            raise
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            if read_manifest(self.prefix) != self._committed:
                raise ReplacedError.of(self.prefix) from error
            raise
        except OSError as error:
            raise CheckpointError(f"{self.prefix} cannot be read: {error}.") from error

    def file(self, suffix: str) -> File | None:
        if suffix not in self._files:
            file = self._open(suffix)
            # A remote file holds no descriptor, and would lose what it has fetched ahead.
            is_one_too_many = len(self._files) >= _MAX_OPEN_FILES and "://" not in self.path
            if file and is_one_too_many and layouts.is_rank_suffix(suffix):
                file = _ReopenedFile(file, self._places(suffix))
            self._files[suffix] = file
        return self._files[suffix]

    def _open(self, suffix: str) -> File | None:
        if suffix == layouts.FROZEN:
            runs = (run for run, _ in layouts.places_of(self.prefix))
            files = ((run / self._file_name(suffix)).open_if_present() for run in runs)
            return next(filter(None, files), None)
        return _open_first(self._places(suffix))

    def _places(self, suffix: str) -> list[Location]:
        """Where a file may be. It only ever moves out of staging, so this order cannot miss it."""
        prefixes = []
        if self._committed:
            for run, relative_path in layouts.places_of(self.prefix):
                prefixes.append(
                    layouts.staging_folder(run, self._committed.save_id) / relative_path
                )
        return [layouts.file_of(prefix, suffix) for prefix in (*prefixes, self.prefix)]

    def _file_name(self, suffix: str) -> str:
        if suffix == layouts.FROZEN and suffix in self._fingerprints:
            return layouts.frozen_file(self._fingerprints[suffix].digest)
        return layouts.file_name(self.prefix.name, suffix)

    def member(self, suffix: str) -> PickleFile:
        """One of the state's files, checked to be from the same save as the others."""
        if suffix not in self._pickles:
            with self.reading():
                self._pickles[suffix] = self._checked_pickle(suffix, self.file(suffix))
        return self._pickles[suffix]

    def _checked_pickle(self, suffix: str, file: File | None) -> PickleFile:
        if file is None or suffix not in self.suffixes:
            raise CorruptCheckpointError(
                f"{self.prefix} is damaged: {self._file_name(suffix)} is "
                "missing. Copy all of its files, or use another checkpoint."
            )
        if suffix == layouts.WEIGHTS and not self.manifest and not is_paddle_pickle(file):
            read_foreign(self.prefix + suffix, self.allow)  # It says what the file is instead.
        pickle = PickleFile(file, self.allow)
        if not self._is_of_this_save(suffix, pickle):
            if not pickle.fingerprint and not is_foreign(file):
                raise file.damaged("it is not the file that was saved")
            raise CorruptCheckpointError(
                f"{file.name} is not from the same save as the other files of {self.prefix.name}: "
                f"one of them was overwritten. Use another checkpoint, or load its weights as "
                f"pretrained weights. If you edited a file on purpose, remove "
                f"{self.prefix.name}{layouts.MANIFEST}."
            )
        if (pickle.meta.get("sharded") or pickle.meta.get("frozen")) and not self.manifest:
            kind = "is sharded" if pickle.meta.get("sharded") else "shares its frozen weights"
            raise CorruptCheckpointError(
                f"{self.prefix} {kind}, and {self.prefix.name}{layouts.MANIFEST} is missing. "
                "Copy all of its files."
            )
        return pickle

    def _is_of_this_save(self, suffix: str, pickle: PickleFile) -> bool:
        if self.manifest:
            return pickle.fingerprint == self._fingerprints[suffix]
        if suffix == self.suffixes[0] or not pickle.fingerprint:
            return True
        weights_id = self.member(self.suffixes[0]).save_id
        return weights_id == pickle.save_id or not (weights_id or self._committed)

    def read_weights(self, suffix: str = "") -> Weights:
        pickle = self.member(suffix or self._weights_suffix)
        weights = LonePickle(self.path, pickle).weights
        if pickle.meta.get("frozen"):
            self._add_frozen(weights, pickle.meta["frozen"])
        for entry, tensor in self.sharded("weights"):
            weights.tensors[entry.key[1]] = tensor
            if not weights.by_variable:
                weights.names[entry.key[1]] = entry.name
        return weights

    def _add_frozen(self, weights: Weights, frozen: Any) -> None:
        """Put the tensors of the run's shared file back at their places among the weights."""
        shared, items = self.member(layouts.FROZEN), list(weights.tensors.items())
        try:
            for place, key, name in frozen:
                items.insert(place, (key, shared.value[key]))
                if not weights.by_variable:
                    weights.names[key] = name
        except (LookupError, TypeError, ValueError) as error:
            raise shared.file.damaged(f"it lacks weights of {self.prefix.name}") from error
        weights.tensors = dict(items)

    def optimizer(self) -> Any:
        if layouts.OPTIMIZER not in self.suffixes:
            return self._only_file.optimizer() if self._only_file else None
        pickle = self.member(layouts.OPTIMIZER)
        value = paddle_pickle.without_layout(pickle.value, pickle.file)
        if isinstance(value, dict):
            value.pop(layouts.EPOCH_IN_OPTIMIZER, None)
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

    def epoch_in_optimizer(self) -> Any:
        value = self.member(layouts.OPTIMIZER).value if layouts.OPTIMIZER in self.suffixes else None
        return value.get(layouts.EPOCH_IN_OPTIMIZER) if isinstance(value, dict) else None

    def states(self) -> dict[str, Any]:
        for suffix in layouts.STATES_FILES:
            if suffix in self.suffixes:
                pickle = self.member(suffix)
                if not isinstance(pickle.value, dict):
                    raise pickle.file.damaged("it does not hold a dict")
                if pickle.fingerprint:
                    return pickle.value
                return paddle_pickle.without_layout(pickle.value, pickle.file)
        return self._only_file.states() if self._only_file else {}

    def rank_state(self, rank: int) -> dict[str, Any]:
        """A rank's shards, extras and generators. Other programs store none."""
        suffix = layouts.rank_suffix(rank)
        if suffix not in self._pickles and suffix not in self.suffixes:  # The list may be long.
            return {}
        pickle = self.member(suffix)
        if not isinstance(pickle.value, dict):
            raise pickle.file.damaged("it does not hold a dict")
        return pickle.value

    def extras(self) -> dict[str, Any]:
        if self._only_file:
            return self._only_file.extras()
        stored = self.rank_state(0).get("extras", {})
        extras = map_leaves(stored, lambda leaf: leaf[1] if is_tagged(leaf) else leaf, is_tagged)
        for suffix, name in layouts.EXTRA_FILES.items():
            if suffix in self.suffixes and name not in extras:
                pickle = self.member(suffix)
                extras[name] = paddle_pickle.without_layout(pickle.value, pickle.file)
        for entry, tensor in self.sharded("extras"):
            extras.setdefault(entry.key[1], {})[entry.key[2]] = tensor
        if layouts.TRAINED_WEIGHTS in self.suffixes:
            extras.setdefault(AVERAGED, self.read_weights(layouts.WEIGHTS).tensors)
        return extras

    def trained_weights(self) -> Weights | None:
        if layouts.TRAINED_WEIGHTS not in self.suffixes:
            return None
        trained = self.read_weights(layouts.TRAINED_WEIGHTS)
        # A trainer may have saved a deep copy of them, while its optimizer knows the originals.
        for key, name in self.weights.names.items():
            if trained.names.get(key, "").startswith(f"{name}_deepcopy_"):
                trained.names[key] = name
        return trained

    def described_optimizers(self) -> list[dict[str, Any]] | None:
        if layouts.OPTIMIZER not in self.suffixes:
            return None
        return self.member(layouts.OPTIMIZER).meta.get("optimizers")

    def verify_for_resume(self, rank: int, *, optimizer: bool) -> None:
        sharded = self.manifest is not None and bool(self.manifest.sharded)
        own_file = None if sharded else layouts.rank_suffix(rank)
        for suffix in self.suffixes:
            is_unneeded = suffix == layouts.OPTIMIZER and not optimizer
            if is_unneeded and (self.file(suffix) is None or not self.manifest):
                continue
            if suffix == own_file or not layouts.is_rank_suffix(suffix):
                member = self.member(suffix)
                if member.fingerprint:
                    member.verify()

    def sharded(self, part: str) -> list[tuple[ShardedTensor, Tensor]]:
        """The whole tensors of "weights", "optimizer" or "extras". No rank's file is opened yet."""
        entries = self.manifest.sharded if self.manifest else ()
        # This object caches the tensors. If they referred back to it, only a garbage collection
        # would close its files. A shallow copy shares them, and makes no cycle.
        find = copy.copy(self)._shard
        return [(entry, entry.joined(find)) for entry in entries if entry.key[0] == part]

    def _shard(self, rank: int, position: int, dtype: str, shape: tuple[int, ...]) -> Tensor:
        pickle = self.member(layouts.rank_suffix(rank))
        shards = self.rank_state(rank).get("shards")
        found = shards[position] if isinstance(shards, list) and position < len(shards) else None
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
            raise pickle.file.damaged("it lacks a shard that the manifest names")
        return found

    def check_structure(self, *, with_tensors: bool) -> list[Tensor]:
        self.pin()
        pickles = [self.member(suffix) for suffix in self.suffixes[:MAX_PINNED_FILES]]
        # Only a walk through another program's pickle tells whether it is whole.
        tensors = tensors_in([p.value for p in pickles if with_tensors or not p.fingerprint])
        for suffix in self.companions:
            _check_companion(layouts.file_of(self.prefix, suffix), suffix, self.allow)
        return tensors

    def verify(self) -> None:
        with self.reading():
            for suffix in self.suffixes:
                was_open = suffix in self._files
                self.member(suffix).verify()
                if not was_open:  # There may be more ranks than a process can have open files.
                    del self._files[suffix], self._pickles[suffix]
