"""The position of an `IterableDataset`, counted in the batches that training has been given.

A `DataLoader` reads ahead, so the dataset's own state is always some batches too far on. Each batch
therefore carries a mark from the thread or worker that made it, and the position follows the marks.
"""

import contextlib
import copy
import functools
import gc
import logging
import random
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from paddle.io import DataLoader, IterableDataset, get_worker_info
from paddle.io.dataloader import collate, dataloader_iter

from ppckpt.data import loader_threads, thread_generators
from ppckpt.data.loaders import objects_in
from ppckpt.data.sampler import warn_of_other_epoch
from ppckpt.data.thread_generators import ThreadGenerators
from ppckpt.errors import ConfigError, MismatchError
from ppckpt.runtime import ranks
from ppckpt.tensors.trees import leaves

logger = logging.getLogger("ppckpt")

# By the id of the dataset or loader that is an extra, for as long as that object lives.
_followed: dict[int, "Stream"] = {}
_END = object()


def is_stream(value: Any) -> bool:
    return isinstance(value, IterableDataset)


def resumable(extra: Any) -> Any:
    """Return the object that saves and restores this extra, and count a stream from now on."""
    if is_stream(extra):
        _intercept_dataset(extra.__class__)
    elif not isinstance(extra, DataLoader) or hasattr(extra, "state_dict"):
        return extra
    elif hasattr(extra.batch_sampler, "state_dict"):
        return extra.batch_sampler
    elif not is_stream(extra.dataset):
        raise ConfigError(
            "A DataLoader among the extras cannot resume with Paddle's batch sampler. Give it "
            "batch_sampler=ppckpt.ResumableBatchSampler(...), and loop over sampler.track()."
        )
    if id(extra) not in _followed:
        _intercept_loaders()
        _followed[id(extra)] = stream = Stream(dataset_of(extra))
        weakref.finalize(extra, _followed.pop, id(extra))
        stream.missed_start = _is_being_read(stream.dataset)
    return _followed[id(extra)]


def followed(source: Any) -> "Stream | None":
    """Return the position of a dataset or a loader, if either is an extra."""
    return _followed.get(id(source)) or _followed.get(id(dataset_of(source)))


def dataset_of(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


@dataclass
class _Mark:
    """Says where a batch came from. Paddle's loader passes an object of this kind on untouched."""

    worker: int
    checksum: int | None = None  # If a resume must read up to this batch again.
    after: dict[str, Any] | None = None  # If the worker can go on from here.


class Stream:
    """The position of one dataset.

    A pass is one loop over the dataset. Between passes, the dataset's own state is the position.

    Attributes:
        missed_start: Whether a loader was reading the dataset before this object existed.
        opening: Whether this object is itself calling the dataset's `__iter__`.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = weakref.ref(dataset)
        self._name = type(dataset).__name__
        self.has_state = hasattr(dataset, "state_dict")
        if self.has_state and not _loader_of(dataset):
            raise ConfigError(
                f"{self._name} has state_dict(), so it needs set_state_dict() or load_state_dict()."
            )
        self.missed_start = False
        self.opening = self._has_warned = False
        self._thread = threading.current_thread()
        self._epoch: int | None = None
        self._epoch_is_over = False
        # An unfinished pass. For each worker: a state to start from, and batches to drop after it.
        self._pass: dict[str, Any] | None = None
        self._reader: Any = None
        self._restored = self._saved_since_left = self._left_early = False
        self._only_looked = False  # The loop that resumed took one batch, and nothing was saved.
        loader_threads.wait_at_forks()

    @property
    def dataset(self) -> Any:
        return self._dataset()

    def state_dict(self) -> dict[str, Any]:
        if self.missed_start:
            logger.warning(
                "A loader was already reading %s when it became an extra, so its position in this "
                "epoch is not saved. Pass it to init_model or the Checkpointer before the loop.",
                self._name,
            )
        self._saved_since_left, self._only_looked = self._reader is None, False
        if self._pass and not self._pass["workers"]:
            own = (self._pass["starts"][0] or {}).get("dataset")
        else:
            own = self.dataset.state_dict() if self.has_state else None
        position = {"epoch": self._epoch, "epoch_is_over": self._epoch_is_over, "pass": self._pass}
        position["left_early"] = self._left_early
        return copy.deepcopy({"stream_position": position, "dataset": own})

    def set_state_dict(self, state: Any) -> None:
        if not (isinstance(state, Mapping) and "stream_position" in state):
            # Version 1.0 stored the dataset's state alone.
            position = {"epoch": None, "epoch_is_over": False, "pass": None}
            state = {"stream_position": position, "dataset": state}
        position, own = copy.deepcopy((state["stream_position"], state["dataset"]))
        if (own is not None) != self.has_state:
            raise MismatchError(
                f"{self._name} has {'a' if self.has_state else 'no'} state_dict(), unlike what "
                "was saved in its place."
            )
        if position["pass"] and position["pass"]["ranks"] != ranks.current().world_size:
            raise MismatchError(
                f"{self._name} was in mid-epoch on {position['pass']['ranks']} rank(s), and each "
                "has its own position. Resume on as many, or from the end of an epoch."
            )
        self._leave()
        if self.has_state:
            _loader_of(self.dataset)(own)
        self._epoch, self._epoch_is_over = position["epoch"], position["epoch_is_over"]
        self._pass, self._restored = position["pass"], True
        self._left_early = position.get("left_early", False)

    def read(
        self,
        source: Any,
        epoch: int | None = None,
        seed: int | None = None,
        generators: ThreadGenerators | None = None,
    ) -> Generator[Any, None, None]:
        """Yield what is left of the pass, from a loader or from the dataset itself.

        A loader without workers draws from `generators`, if given, and their state is saved too.
        """
        if self.is_read_ahead() and source is self.dataset and epoch is None:
            self.warn_of_reading_ahead()  # Its iterator was handed on to a loader's thread.
        self._leave()
        if not self._begin_pass(epoch):
            return
        reader = self._reader = self._open(_as_loader(source), seed, generators)
        try:
            for batch in self._counted(reader):
                yield batch
                self._only_looked = False
                if self._reader is not reader:
                    raise ConfigError(
                        f"{self._name} was restored or read again inside a loop over it. Leave "
                        "the loop after a restore, and give an inner loop a dataset of its own."
                    )
            self._reader, self._pass, self._epoch_is_over = None, None, epoch is not None
            self._only_looked = False
        finally:
            if self._reader is reader:
                self._left_early = True
                self._leave()

    def _begin_pass(self, epoch: int | None) -> bool:
        """Keep or drop the unfinished pass. Return False if nothing is left of this epoch."""
        if epoch is None:
            if not self._restored:
                self._warn_of_lost_position()
                self._pass = None
        elif self._epoch in (epoch, None):
            if self._epoch_is_over:
                return False
        else:
            if self._restored and self._epoch is not None:
                is_unfinished = not (self._epoch_is_over or self._left_early)
                warn_of_other_epoch(self._name, self._epoch, is_unfinished, epoch)
            self._pass = None
        self._only_looked = self._restored and epoch is None and bool(self._pass or self.has_state)
        self._epoch, self._epoch_is_over = epoch, False
        self._restored = self.missed_start = self._saved_since_left = self._left_early = False
        return True

    def _warn_of_lost_position(self) -> None:
        if self._pass and self._saved_since_left:
            logger.warning(
                "This loop over %s starts from the beginning, but a resume from the last "
                "checkpoint would go on where the loop before it was left. For an exact "
                "resume, loop over ResumableBatchSampler.track(loader, epoch).",
                self._name,
            )
        elif self._only_looked:
            logger.warning(
                "The loop over %s that resumed was left after one batch, so this one does not "
                "go on from the saved position. To look at a batch, do so before the resume.",
                self._name,
            )

    def is_read_ahead(self) -> bool:
        return threading.current_thread() is not self._thread or get_worker_info() is not None

    def warn_of_reading_ahead(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s is read ahead of training, so its saved position will be wrong. Among the "
                "extras, put the dataset that the DataLoader was given, or that loader.",
                self._name,
            )

    def _open(self, loader: Any, seed: int | None, generators: ThreadGenerators | None) -> Any:
        setup = {
            "ranks": ranks.current().world_size,
            "workers": loader.num_workers if loader is not None else 0,
            "batch_size": loader.batch_size if loader is not None else None,
        }
        if self._pass:
            self._check_setup(self._pass, setup)
        else:
            count = setup["workers"] or 1
            if seed is None and setup["workers"]:
                seed = int(np.random.randint(2**31))
            starts = [None] * count if setup["workers"] else [_state_of(self.dataset)]
            self._pass = {"seed": seed, "starts": starts}
            self._pass.update(drops=[0] * count, checksums=[None] * count)
        self._pass.update(setup)
        if not setup["workers"]:
            with generators.in_force() if generators else contextlib.nullcontext():
                _put_back(self.dataset, self._pass["starts"][0])
        self.opening = True
        try:
            if loader is not None:
                return _open_loader(loader, self._pass["starts"], self._pass["seed"], generators)
            if self.has_state:  # Nothing reads ahead, so its state is always the position.
                self._pass = None
            return _marked_samples(iter(self.dataset), summed=not self.has_state)
        finally:
            self.opening = False

    def _check_setup(self, saved: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
        for key, argument in (("workers", "num_workers"), ("batch_size", "batch_size")):
            matters = saved["workers"] or setup["workers"] or any(saved["drops"])
            if matters and saved[key] != setup[key]:
                raise MismatchError(
                    f"{self._name} was in mid-epoch with {argument}={saved[key]}, and cannot go on "
                    f"with {setup[key]}. Change it back until the end of this epoch."
                )

    def _counted(self, reader: Any) -> Iterator[Any]:
        """Yield the reader's batches but those that a resume drops, and keep the position."""
        position = self._pass
        if position is None:
            yield from (batch for batch, _ in reader)
            return
        starts, pending, checksums = (list(position[k]) for k in ("starts", "drops", "checksums"))
        drops, previous = [0] * len(starts), -1
        newest: dict[int, Any] = {}

        def end_round() -> None:
            # A loader asks its workers in turn, from the first, so it can only resume at a round.
            while newest:
                worker, after = newest.popitem()
                starts[worker], drops[worker] = after, 0

        for batch, mark in reader:
            worker = mark.worker
            if worker <= previous:
                end_round()
            previous = worker
            drops[worker] += 1
            if mark.after is not None:
                newest[worker] = mark.after
            if worker == len(starts) - 1:
                end_round()
            if pending[worker]:
                pending[worker] -= 1
                if not pending[worker] and mark.checksum != checksums[worker]:
                    self._warn_of_other_data()
                continue
            checksums[worker] = mark.checksum
            owed = [dropped + more for dropped, more in zip(drops, pending)]
            position.update(starts=list(starts), drops=owed, checksums=list(checksums))
            yield batch
        if any(pending):
            self._warn_of_other_data()

    def _warn_of_other_data(self) -> None:
        logger.warning(
            "%s did not give the same data as before it was saved, so the rest of this epoch may "
            "repeat some samples and miss others. Seed its order and augmentation by the epoch, or "
            "give it state_dict() and set_state_dict().",
            self._name,
        )

    def _leave(self) -> None:
        """Stop a loop that was left early, and take back what its loader had read ahead."""
        reader, self._reader = self._reader, None
        if not isinstance(reader, dataloader_iter._DataLoaderIterBase) or sys.is_finalizing():
            return
        if reader._num_workers:
            reader._try_shutdown_all(timeout=1)
            return
        reader._exit_thread_expectedly()
        if self.has_state and self._pass:
            if reader._thread:
                reader._thread.join()
            start = self._pass["starts"][0]
            _put_back(self.dataset, start)
            if not any(self._pass["drops"]) and "python" not in start:
                self._pass = None


def _open_loader(
    loader: Any, starts: list[Any], seed: int | None, generators: ThreadGenerators | None
) -> Any:
    if loader._persistent_workers and loader.num_workers:
        raise ConfigError("A stream cannot resume in persistent workers. Turn that option off.")
    if not loader.return_list or len(loader.places) > 1:
        raise ConfigError("To resume a stream, give its loader return_list=True and one place.")
    default = collate.default_collate_fn if loader.auto_collate_batch else None
    marking = copy.copy(loader)
    marking.collate_fn = functools.partial(
        _collate_and_mark,
        loader.collate_fn or default or collate.default_convert_fn,
        loader.dataset,
        loader.batch_size,
    )
    marking.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn, starts)
    if not loader.num_workers:
        if generators:
            marking.dataset = _DrawingFrom(generators, loader.dataset)
        return iter(marking)
    # Paddle draws the workers' seeds from NumPy's global generator.
    outer = np.random.get_state()
    np.random.seed(seed)
    try:
        return iter(marking)
    finally:
        np.random.set_state(outer)


class _DrawingFrom:
    """Stands for a dataset, and gives the thread that reads it these generators."""

    def __init__(self, generators: ThreadGenerators, dataset: Any) -> None:
        self._generators, self._dataset = generators, dataset

    def __iter__(self) -> Iterator[Any]:
        with self._generators.in_force():  # Paddle makes this call in the main thread.
            return self._samples(iter(self._dataset))

    def _samples(self, samples: Iterator[Any]) -> Iterator[Any]:
        self._generators.adopt_thread()
        while (sample := next(samples, _END)) is not _END:
            yield sample


def _collate_and_mark(
    collate_fn: Callable[[Any], Any], dataset: Any, batch_size: int | None, samples: Any
) -> list[Any]:
    # A short batch ran into the dataset's end, where its state may have gone back to the start.
    is_short = batch_size is not None and len(samples) < batch_size
    batch, info = collate_fn(samples), get_worker_info()
    after = None if is_short else _state_of(dataset)
    return [batch, _Mark(info.id if info else 0, None if after else _checksum(batch), after)]


def _start_worker(init: Callable[[int], None] | None, starts: list[Any], worker: int) -> None:
    if init:
        init(worker)
    _put_back(get_worker_info().dataset, starts[worker])


def _state_of(dataset: Any) -> dict[str, Any] | None:
    if not hasattr(dataset, "state_dict"):
        return None
    state = {"dataset": copy.deepcopy(dataset.state_dict())}
    if _has_own_generators():
        state.update(python=random.getstate(), numpy=np.random.get_state())
    return state


def _put_back(dataset: Any, state: Mapping[str, Any] | None) -> None:
    if state is None:
        return
    _loader_of(dataset)(copy.deepcopy(state["dataset"]))
    if "python" in state and _has_own_generators():
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])


def _has_own_generators() -> bool:
    """Say whether the global generators, as this thread sees them, are the dataset's alone."""
    return get_worker_info() is not None or thread_generators.are_in_force()


def _marked_samples(samples: Iterator[Any], summed: bool) -> Iterator[tuple[Any, _Mark]]:
    # Not a for loop, which would start a dataset that is its own iterator a second time.
    while (sample := next(samples, _END)) is not _END:
        yield sample, _Mark(0, _checksum(sample) if summed else None)


def _checksum(batch: Any) -> int:
    digest = xxhash.xxh32()
    for _, leaf in leaves(batch):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            digest.update(ascii(leaf).encode())
    return digest.intdigest()


def _loader_of(dataset: Any) -> Any:
    return getattr(dataset, "set_state_dict", None) or getattr(dataset, "load_state_dict", None)


def _as_loader(source: Any) -> Any:
    return source if isinstance(source, DataLoader) else None


def _is_being_read(dataset: Any) -> bool:
    kinds = dataloader_iter._DataLoaderIterBase.__subclasses__()
    readers = (found for found in gc.get_referrers(*kinds) if type(found) in kinds)
    return any(reader._dataset is dataset and not reader._shutdown for reader in readers)


def _warn_of_inner_streams(dataset: Any) -> None:
    """Warn of an extra inside a loader's dataset. Only the outermost one's batches have marks."""
    for inner in objects_in([dataset]):
        if inner is not dataset and id(inner) in _followed:
            _followed[id(inner)].warn_of_reading_ahead()


# Python looks `__iter__` up on the class, so these two go there. They change nothing for an object
# that is not an extra.


@functools.cache
def _intercept_loaders() -> None:
    plain = DataLoader.__iter__

    @functools.wraps(plain)
    def counting(loader: Any) -> Any:
        is_marking = getattr(loader.collate_fn, "func", None) is _collate_and_mark
        stream = None if is_marking else followed(loader)
        if stream:
            return stream.read(loader)
        if is_stream(loader.dataset):
            _warn_of_inner_streams(loader.dataset)
        return plain(loader)

    DataLoader.__iter__ = counting


@functools.cache
def _intercept_dataset(kind: Any) -> None:
    plain = kind.__iter__

    @functools.wraps(plain)
    def counting(dataset: Any) -> Any:
        stream = followed(dataset) if type(dataset) is kind else None
        if stream is None or stream.opening:
            return plain(dataset)
        if stream.is_read_ahead():
            stream.warn_of_reading_ahead()
            return plain(dataset)
        return stream.read(dataset)

    kind.__iter__ = counting
