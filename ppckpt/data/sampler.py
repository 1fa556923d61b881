"""A batch sampler that resumes in the middle of an epoch."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ppckpt.data.arguments import whole_number
from ppckpt.errors import ConfigError, MismatchError

logger = logging.getLogger("ppckpt")

Batch = TypeVar("Batch")

# The samplers that are in mid-epoch, and that no save or restore has dealt with yet.
_never_saved: "weakref.WeakSet[ResumableBatchSampler]" = weakref.WeakSet()


def _keeping_seed(operation: Callable[[int, Any], Any]) -> Any:
    def apply(index: "SeededIndex", other: Any) -> Any:
        result = operation(index, int(other) if isinstance(other, np.integer) else other)
        return _seeded(result, index.seed) if isinstance(result, int) else result

    return apply


class SeededIndex(int):
    """A sample's index, with a seed for that sample in this epoch.

    The seed travels with the index, so it is the same in whichever worker loads the sample.
    """

    seed: int

    # ConcatDataset, and wrappers that repeat or offset a dataset, compute the inner index.
    __add__ = __radd__ = _keeping_seed(int.__add__)
    __sub__ = _keeping_seed(int.__sub__)
    __mod__ = _keeping_seed(int.__mod__)
    __floordiv__ = _keeping_seed(int.__floordiv__)


class ResumableBatchSampler:
    """A `batch_sampler` for `paddle.io.DataLoader` whose position belongs in `extras`.

    Loop over `sampler.track(loader, epoch)`. Each rank gets `batch_size` samples a step. Without
    `drop_last`, an epoch's last step repeats a few samples if the ranks cannot share it evenly.
    The indices that the dataset receives have a `seed` attribute for random augmentation.
    By default, the ranks of one pipeline or tensor-parallel group count as one.

    An `IterableDataset` decides its own order and each rank's share, so the sampler only keeps its
    position. Give that loader the same `batch_size`, and no `batch_sampler`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self._given_rank, self._given_world_size = rank, world_size
        world_size = self._place()[1]
        self._seed = whole_number("seed", seed, least=0)
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._dataset = dataset
        self._epoch = 0
        # In samples over all ranks, so that it keeps its meaning for another number of ranks.
        self._consumed = 0
        self._tracking = self._is_saved = self._just_restored = self._left_early = False
        self._stream = None
        if "paddle" in sys.modules:  # A dataset of Paddle's cannot exist otherwise.
            from ppckpt.data import loader_threads, streams

            loader_threads.wait_at_forks()
            _pass_seeds_through_subsets()
            if streams.is_stream(dataset):
                self._stream = streams.followed(dataset) or streams.Stream(dataset)
                return
        self._size = len(dataset)
        if not len(self):
            raise ConfigError(
                f"{self._size} samples make no batch of {batch_size} on {world_size} rank(s). "
                "Check the dataset, lower batch_size or turn drop_last off."
            )

    def __len__(self) -> int:
        """The number of steps in a whole epoch, wherever the sampler is."""
        if self._stream:
            raise TypeError("The length of an IterableDataset is not known.")
        return len(self._step_starts(0))

    def __iter__(self) -> Iterator[list[int]]:
        if self._stream or not self._tracking:
            raise ConfigError(
                "A ResumableBatchSampler cannot tell which batches were used. "
                "Loop over sampler.track(loader, epoch), not over the loader itself."
            )
        return self._batches(self._epoch, self._consumed)

    def track(self, loader: Iterable[Batch], epoch: int) -> Iterator[Batch]:
        """Yield the batches of this epoch that are still to come, counting each as it is given.

        The loader fetches ahead, so only here is it known how far training has come.
        """
        epoch = whole_number("epoch", epoch, least=0)
        batches = self._track_stream if self._stream else self._track_indices
        if not self._is_saved:
            _never_saved.add(self)
        try:
            yield from batches(loader, epoch)
        finally:
            _never_saved.discard(self)

    def state_dict(self) -> dict[str, Any]:
        self._note_saved()
        if self._stream:
            return self._stream.state_dict()
        state: dict[str, Any] = {
            "epoch": self._epoch,
            "consumed": self._consumed,
            "seed": self._seed,
            "size": self._size,
        }
        if self._left_early:
            state["left_early"] = True
        return state

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._note_saved()
        if self._stream and "stream_position" in state:
            self._stream.set_state_dict(state)
            return
        counts = [state.get(key) for key in ("epoch", "consumed", "seed", "size")]
        if self._stream or not all(type(count) is int and count >= 0 for count in counts):
            raise MismatchError(
                f"The saved state, with keys {list(state)}, is not a ResumableBatchSampler's. "
                "To start the sampler afresh, name it in Global.fresh_state."
            )
        if state["seed"] != self._seed:
            logger.warning(
                "The sampler keeps its saved seed %d in place of %d.", state["seed"], self._seed
            )
        self._epoch, self._consumed, self._seed = state["epoch"], state["consumed"], state["seed"]
        self._just_restored, self._left_early = True, bool(state.get("left_early"))
        if state["size"] not in (0, self._size):
            self._consumed = self._consumed * self._size // state["size"]
            logger.warning(
                "The dataset had %d samples and now has %d: the rest of this epoch, from the same "
                "share of it, may repeat some and miss others.",
                state["size"],
                self._size,
            )

    def _note_saved(self) -> None:
        self._is_saved = True
        _never_saved.discard(self)

    def _place(self) -> tuple[int, int]:
        """Return the rank and the world size. Fleet may have been started since the last call."""
        rank, world_size = self._given_rank, self._given_world_size
        if rank is None or world_size is None:
            from ppckpt.data.replicas import data_rank

            rank = data_rank().rank if rank is None else rank
            world_size = data_rank().world_size if world_size is None else world_size
        rank = whole_number("rank", rank, least=0)
        return rank, whole_number("world_size", world_size, least=rank + 1)

    def _track_indices(self, loader: Iterable[Batch], epoch: int) -> Iterator[Batch]:
        if getattr(loader, "batch_sampler", self) is not self:
            raise ConfigError("This loader has another sampler. Pass it batch_sampler=sampler.")
        self._enter_epoch(epoch)
        starts = self._step_starts(self._consumed)
        if not starts:
            return
        self._tracking, self._left_early = True, False
        try:
            for batch in loader:
                self._consumed = min(self._consumed + starts.step, self._size)
                position = self._epoch, self._consumed
                yield batch
                if position != (self._epoch, self._consumed):
                    raise ConfigError(
                        "The sampler was restored inside the loop over it, whose batches come from "
                        "the old position. Leave the loop after a restore and call track() again, "
                        "or use ppckpt.Loop and its roll_back()."
                    )
                self._just_restored = False
        finally:
            self._tracking = False
            if not self._just_restored:
                self._left_early = bool(self._step_starts(self._consumed))

    def _enter_epoch(self, epoch: int) -> None:
        if self._just_restored and self._consumed:
            is_unfinished = bool(self._step_starts(self._consumed)) and not self._left_early
            warn_of_other_epoch("The sampler", self._epoch, is_unfinished, epoch)
        self._just_restored = False
        if epoch != self._epoch:
            self._epoch, self._consumed = epoch, 0

    def _track_stream(self, loader: Any, epoch: int) -> Iterator[Any]:
        from ppckpt.data import streams

        if loader is not self._dataset:
            if getattr(loader, "dataset", None) is not self._dataset:
                raise ConfigError("Pass track() a DataLoader of the sampler's own dataset.")
            # With batch_size=None, the dataset makes the batches.
            size_differs = loader.batch_size not in (None, self.batch_size)
            if size_differs or (self._drop_last and not loader.drop_last):
                raise ConfigError(
                    "The loader batches an IterableDataset itself. Give it the sampler's "
                    f"batch_size={self.batch_size} and drop_last={self._drop_last}."
                )
        # If the loader or the dataset is an extra too, there must still be one position.
        if followed := streams.followed(loader):
            self._stream = followed
            self._note_saved()
        assert self._stream
        sequence = np.random.SeedSequence(self._seed, spawn_key=(epoch, self._place()[0]))
        return self._stream.read(loader, epoch, int(sequence.generate_state(1)[0]))

    def _step_starts(self, consumed: int) -> range:
        """Return where in the epoch's order each step that is left begins."""
        samples_per_step = self.batch_size * self._place()[1]
        shortest_step = samples_per_step if self._drop_last else 1
        return range(consumed, self._size - shortest_step + 1, samples_per_step)

    def _batches(self, epoch: int, consumed: int) -> Iterator[list[int]]:
        # RandomState, unlike Generator, promises the same numbers in every NumPy version.
        entropy = np.random.SeedSequence(self._seed, spawn_key=(epoch,)).generate_state(4)
        generator = np.random.RandomState(entropy)
        seeds = generator.randint(2**32, size=self._size, dtype=np.uint32)
        order = generator.permutation(self._size) if self._shuffle else np.arange(self._size)
        rank, world_size = self._place()
        starts = self._step_starts(consumed)
        for start in starts:
            length = min(starts.step, self._size - start)
            padded_length = length + -length % world_size
            places = np.arange(start + rank, start + padded_length, world_size)
            yield [_seeded(index, seeds[index]) for index in order[places % self._size]]


def batches_done(sampler: ResumableBatchSampler, epoch: int) -> int:
    """Return how many of this epoch's batches the sampler has given."""
    consumed = sampler._consumed if epoch == sampler._epoch else 0
    return len(sampler) - len(sampler._step_starts(consumed))


def warn_of_unsaved_samplers() -> None:
    """Warn of a sampler whose position a save has left out. Call it once the extras are read."""
    if _never_saved:
        for sampler in list(_never_saved):
            sampler._note_saved()
        logger.warning(
            "A ResumableBatchSampler is in mid-epoch, and its position is not in this checkpoint, "
            "so a resume will train on this epoch's batches again. Pass it in the extras, as in "
            "extras={'sampler': sampler}, or use ppckpt.Loop."
        )


def warn_of_other_epoch(name: str, saved: int, is_unfinished: bool, epoch: int) -> None:
    """Warn if the first loop after a resume is not for the epoch that comes next."""
    if epoch == saved or (epoch == saved + 1 and not is_unfinished):
        return
    logger.warning(
        "%s was saved %s epoch %d, but the loop goes on with epoch %d, so batches will be %s. Save "
        "with states={'epoch': N, 'global_step': step}, where N is the last epoch that was "
        "finished, and begin at start_epoch. ppckpt.Loop does both.",
        name,
        "in the middle of" if is_unfinished else "after",
        saved,
        epoch,
        "left out" if epoch > saved else "trained on again",
    )


def _seeded(index: int, seed: int) -> int:
    seeded = SeededIndex(index)
    seeded.seed = int(seed)
    return seeded


@functools.cache
def _pass_seeds_through_subsets() -> None:
    """Patch `paddle.io.Subset`, which looks the inner index up in a list and so drops the seed."""
    from paddle.io import Subset

    def look_up(subset: Any, idx: Any) -> Any:
        inner = subset.indices[idx]
        if isinstance(idx, SeededIndex) and hasattr(inner, "__index__") and not np.ndim(inner):
            inner = _seeded(int(inner), idx.seed)
        return subset.dataset[inner]

    Subset.__getitem__ = look_up
