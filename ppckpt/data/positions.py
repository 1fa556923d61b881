"""The data position of a `Loop`, for whatever kind of loader it is given."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle
import xxhash

from ppckpt.data import streams, thread_generators
from ppckpt.data.loaders import Batches, Passes, is_repeatable, warn_of_reading_again
from ppckpt.data.sampler import ResumableBatchSampler, batches_done
from ppckpt.data.seeds import seed_globals, seed_of
from ppckpt.errors import ConfigError

logger = logging.getLogger("ppckpt")

_END = object()


class DataPosition:
    """What a resume needs of the data, beyond the number of batches that are done.

    A loop resumes before it has seen its loader. So the saved state waits here until `reader_for`.
    """

    def __init__(self) -> None:
        self._reader: Reader | None = None
        self._epoch = 0
        self._waiting: Mapping[str, Any] | None = None

    def reader_for(self, loader: Any, epoch: int) -> "Reader":
        """Return the reader of this loader, for the pass after `epoch` finished ones."""
        if self._reader is None or self._reader.loader is not loader:
            is_first = self._reader is None
            self._reader = _kind_of_reader(loader)(loader, 0 if is_first else epoch)
        saved, self._waiting = self._waiting, None
        if saved and saved["kind"] == self._reader.kind:
            self._reader.set_state_dict(saved["state"], epoch)
        elif saved and saved["epoch"] == epoch:
            logger.warning(
                "The data came from a %s and now come from a %s, so the rest of this epoch may "
                "repeat some samples and miss others.",
                saved["kind"],
                self._reader.kind,
            )
        self._epoch = epoch
        return self._reader

    def state_dict(self) -> dict[str, Any]:
        if self._waiting is not None or self._reader is None:
            return dict(self._waiting or {})
        return {"kind": self._reader.kind, "epoch": self._epoch, "state": self._reader.state_dict()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state


class Reader:
    """Reads any iterable, such as a list. A resume reads it again, up to the saved batch."""

    kind = "plain iterable"

    def __init__(self, loader: Any, first_epoch: int) -> None:
        self.loader = loader

    def batches_done(self, epoch: int, counted: int) -> int:
        """Return how many of this epoch's batches are done. The loop has `counted` them."""
        return counted

    def batches(self, epoch: int, done: int, seed: int) -> Batches:
        """Yield what follows `done` batches of the pass after `epoch` finished ones."""
        if type(self.loader) in (list, tuple, range):  # Nothing is loaded, so nothing is drawn.
            yield from self.loader[done:]
            return
        if done and not streams.is_stream(self.loader):
            warn_of_reading_again(done)
        yield from itertools.islice(_seeded(self.loader, epoch, 0, seed), done, None)

    def state_dict(self) -> Any:
        return None

    def set_state_dict(self, state: Any, epoch: int) -> None:
        """Take the saved state, for the pass after `epoch` finished ones."""


class _LoaderReader(Reader):
    """Reads a `DataLoader` whose sampler knows nothing of resuming."""

    kind = "DataLoader"

    def __init__(self, loader: Any, first_epoch: int) -> None:
        super().__init__(loader, first_epoch)
        self._passes: Passes | None = None
        self._state: dict[str, Any] = {
            "first": first_epoch,  # The pass for which this loader was built.
            "sampler_epoch": _plain(getattr(loader.batch_sampler, "epoch", None)),  # At that time.
            "pass": None,
            "order": None,
        }

    def batches(self, epoch: int, done: int, seed: int) -> Batches:
        is_new = self._passes is None
        passes = self._passes = self._passes or Passes(self.loader, self._state["first"])
        assert passes.orders
        if is_new and self._state["sampler_epoch"] is not None:
            # If it differs now, the program calls `set_epoch`, and no pass is to be drawn again.
            passes.orders.expected_epoch = self._state["sampler_epoch"]
        order = passes.orders.draw(epoch, seed)
        if isinstance(order, list):
            self._check_order(order, epoch, done, seed)
        yield from passes.load_after(order, epoch, done, seed)

    def _check_order(self, order: list[Any], epoch: int, done: int, seed: int) -> None:
        """Note the order's first and last batch, and warn if they were others before a resume."""
        described = [len(order), seed]
        checksum = xxhash.xxh32_intdigest(repr([order[:1], order[-1:]]).encode())
        saved = self._state["order"] if self._state["pass"] == epoch else None
        if done and saved and saved[:2] == described and saved[2] != checksum:
            logger.warning(
                "The sampler did not give this epoch the order that it had before the resume, so "
                "the rest may repeat some samples and miss others. Let it draw from NumPy's or "
                "Python's global generator, or give its own generator a fixed seed."
            )
        self._state |= {"pass": epoch, "order": [*described, checksum]}

    def state_dict(self) -> Any:
        return dict(self._state)

    def set_state_dict(self, state: Any, epoch: int) -> None:
        if self._passes:  # After a rollback, it knows its own past.
            return
        self._state = dict(state)
        is_built_for_each_pass = state["first"] == state["pass"] and state["first"] > 0
        if is_built_for_each_pass or epoch < state["first"]:
            self._state["first"] = epoch


class _SamplerReader(Reader):
    """Reads a `DataLoader` with a `ResumableBatchSampler`, which counts in samples."""

    kind = "ResumableBatchSampler"

    def __init__(self, loader: Any, first_epoch: int) -> None:
        super().__init__(loader, first_epoch)
        self._sampler, self._passes = loader.batch_sampler, Passes(loader)

    def batches_done(self, epoch: int, counted: int) -> int:
        return batches_done(self._sampler, epoch + 1)

    def batches(self, epoch: int, done: int, seed: int) -> Batches:
        def load() -> Iterator[Any]:  # The sampler gives its indices only once it is tracking.
            yield from self._passes.load(iter(self._sampler), epoch, done, seed)

        yield from self._sampler.track(load(), epoch + 1)

    def state_dict(self) -> Any:
        return self._sampler.state_dict()

    def set_state_dict(self, state: Any, epoch: int) -> None:
        self._sampler.set_state_dict(state)


class _StreamReader(Reader):
    """Reads a `DataLoader` of an `IterableDataset`, or any iterable with a `state_dict`."""

    kind = "stream"

    def __init__(self, loader: Any, first_epoch: int) -> None:
        super().__init__(loader, first_epoch)
        self._stream = streams.followed(loader) or streams.Stream(streams.dataset_of(loader))
        self._has_warned = False

    def batches(self, epoch: int, done: int, seed: int) -> Batches:
        pass_seed = seed_of(seed, "order", epoch)
        if not isinstance(self.loader, paddle.io.DataLoader):
            yield from _seeded(self._stream.read(self.loader, epoch + 1), epoch, done, seed)
        elif self.loader.num_workers:
            yield from self._stream.read(self.loader, epoch + 1, pass_seed)
        else:
            generators = thread_generators.ThreadGenerators(self._warn_of_paddles_generator)
            generators.seed(pass_seed)
            with thread_generators.redirected():
                yield from self._stream.read(self.loader, epoch + 1, pass_seed, generators)

    def _warn_of_paddles_generator(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The stream draws from Paddle's generator while the step runs, so a resume will "
                "not be exact. Let it draw from NumPy's or Python's."
            )

    def state_dict(self) -> Any:
        return self._stream.state_dict()

    def set_state_dict(self, state: Any, epoch: int) -> None:
        self._stream.set_state_dict(state)


def _kind_of_reader(loader: Any) -> type[Reader]:
    if is_repeatable(loader):
        has_position = isinstance(loader.batch_sampler, ResumableBatchSampler)
        return _SamplerReader if has_position else _LoaderReader
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise ConfigError(
            f"batches() takes a DataLoader or another iterable, not a {type(loader).__name__}."
        )
    is_loader = isinstance(loader, paddle.io.DataLoader)
    return _StreamReader if is_loader or hasattr(loader, "state_dict") else Reader


def _seeded(batches: Iterable[Any], epoch: int, first: int, seed: int) -> Batches:
    """Yield what the main thread loads itself, each batch under a seed of its own."""
    seed_globals(seed_of(seed, "order", epoch))
    iterator = iter(batches)
    for position in itertools.count(first):
        seed_globals(seed_of(seed, "batch", (epoch, position)))
        batch = next(iterator, _END)
        if batch is _END:
            return
        yield batch


def _plain(value: Any) -> int | None:
    return value if isinstance(value, int) else None
