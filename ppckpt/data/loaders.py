"""Makes any pass over an ordinary `DataLoader` repeatable from any of its batches.

The loader's sampler still decides the order. Each batch is loaded under a seed of its own, so it
is the same in whichever worker, and whatever was loaded before it.
"""

import collections
import copy
import functools
import itertools
import logging
import sys
import threading
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_convert_fn

from ppckpt.data import loader_threads, thread_generators
from ppckpt.data.orders import GENERATOR_TYPES, Order, Orders
from ppckpt.data.seeds import seed_globals, seed_of
from ppckpt.data.thread_generators import ThreadGenerators

logger = logging.getLogger("ppckpt")

Batches = Generator[Any, None, None]

# How far to look in a dataset for the objects that it holds.
_DEPTH, _WIDTH = 10, 200
_OPAQUE = (type, types.ModuleType, logging.Logger, str, bytes, np.ndarray)
# Libraries with a global generator of their own, and the function that seeds it.
_LIBRARY_SEEDERS = {"imgaug": "seed", "cv2": "setRNGSeed"}
_END = object()


def is_repeatable(loader: Any) -> bool:
    """Say whether `Passes` can go on from any batch of this loader, without reading up to it."""
    is_paddles = isinstance(loader, paddle.io.DataLoader)
    return is_paddles and not isinstance(loader.dataset, paddle.io.IterableDataset)


class Passes:
    """The passes over one loader, numbered from `first`.

    Attributes:
        before_batch: Called with the pass's and the batch's number, where the batch is loaded.
    """

    def __init__(self, loader: Any, first: int = 0) -> None:
        self.loader = loader
        self.orders = Orders(loader, first) if is_repeatable(loader) else None
        self.before_batch: Callable[[int, int], None] | None = None
        self._may_overlap = True
        loader_threads.wait_at_forks()

    def batches(self, number: int, skip: int, seed: int) -> Batches:
        """Yield pass `number` without its first `skip` batches."""
        if self.orders is None:
            yield from self._read_through(number, skip, seed)
        else:
            yield from self.load_after(self.orders.draw(number, seed), number, skip, seed)

    def load_after(self, order: Order, number: int, skip: int, seed: int) -> Batches:
        """Yield the batches of a whole pass's `order`, without the first `skip`."""
        if not isinstance(order, list):
            with thread_generators.redirected():  # The sampler goes on drawing during the steps.
                yield from self.load(itertools.islice(order, skip, None), number, skip, seed)
        elif skip < len(order):
            yield from self.load(order[skip:], number, skip, seed)

    def load(self, order: Order, number: int, skip: int, seed: int) -> Batches:
        """Yield the batches of `order`, which is what follows `skip` batches of pass `number`."""
        indices = _with_seeds(order, number, skip, seed)
        if self.loader.num_workers:
            yield from self._loader_for(indices)
            return
        if self._may_overlap:
            with thread_generators.redirected():
                indices = yield from self._load_ahead(indices, seed_of(seed, "probe"))
        if not self._may_overlap:
            yield from self._load_in_turns(indices)

    def _load_ahead(
        self, indices: Iterator[list[Any]], seed: int
    ) -> Generator[Any, None, Iterator[list[Any]]]:
        """Load in Paddle's thread while the step runs, with generators of the thread's own.

        If the dataset turns out to draw from the step's generators all the same, drop what was
        loaded ahead, and return the indices that are left.
        """
        paddle_was_drawn, step_is_over = threading.Event(), threading.Event()

        def wait_for_the_step() -> None:
            paddle_was_drawn.set()
            step_is_over.wait()

        ahead: collections.deque[list[Any]] = collections.deque()
        loader = self._loader_for(_noted_in(ahead, indices), ThreadGenerators(wait_for_the_step))
        # Until the first batch, no step runs, so any change in the generators is the dataset's.
        first_draw: int | None = _seed_and_peek(seed)
        thread_generators.forget_seen_draws()
        batches = iter(loader)
        try:
            while True:
                step_is_over.set()
                batch = next(batches, _END)
                step_is_over.clear()
                if batch is _END:
                    return iter(())
                if first_draw is not None and _draw_from_paddle() != first_draw:
                    break
                if paddle_was_drawn.is_set() or thread_generators.shared_were_drawn_unseen():
                    break
                first_draw = None
                ahead.popleft()
                yield batch
        finally:
            step_is_over.set()
            _stop_thread(batches)
        logger.info(
            "The dataset draws from a generator that it must share with the training step, such as "
            "Paddle's, so the two now take turns. To load during the step, set num_workers."
        )
        self._may_overlap = False
        return itertools.chain(ahead, indices)

    def _load_in_turns(self, indices: Iterator[list[Any]]) -> Batches:
        """Let Paddle's thread load each batch only while the main thread waits for it."""
        turns, stopped = threading.Semaphore(0), threading.Event()

        def in_turns() -> Iterator[list[Any]]:
            while turns.acquire() and not stopped.is_set() and (batch := next(indices, None)):
                yield batch

        batches = iter(self._loader_for(in_turns()))
        try:
            turns.release()
            for batch in batches:
                yield batch
                turns.release()
        finally:
            stopped.set()
            turns.release()
            _stop_thread(batches)

    def _loader_for(self, indices: Order, generators: ThreadGenerators | None = None) -> Any:
        loader = copy.copy(self.loader)
        loader.dataset = _SeededDataset(self.loader, self.before_batch, generators)
        loader.batch_sampler = indices
        loader._persistent_workers, loader._iterator = False, None
        if not loader.auto_collate_batch:
            convert = loader.collate_fn or default_convert_fn
            loader.auto_collate_batch = True
            loader.collate_fn = functools.partial(_convert_only_sample, convert)
        return loader

    def _read_through(self, number: int, skip: int, seed: int) -> Iterator[Any]:
        if skip:
            warn_of_reading_again(skip)
        seed_globals(seed_of(seed, "order", number))
        return itertools.islice(self.loader, skip, None)


def warn_of_reading_again(count: int) -> None:
    logger.warning(
        "The loader has no batch sampler, so %d batches are read again and dropped. If it "
        "shuffles or augments, the rest may differ from an unbroken run's.",
        count,
    )


class _FirstIndex(NamedTuple):
    """Stands for a batch's first index, and takes the seed to whoever loads the batch."""

    sample: Any
    seed: int
    place: tuple[int, int]


def _with_seeds(order: Order, number: int, skip: int, seed: int) -> Iterator[list[Any]]:
    for position, (first, *rest) in enumerate(order, skip):
        place = number, position
        yield [_FirstIndex(first, seed_of(seed, "batch", place), place), *rest]


def _noted_in(given: collections.deque[list[Any]], indices: Order) -> Iterator[list[Any]]:
    for batch in indices:
        given.append(batch)
        yield batch


def _convert_only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])


def _seed_and_peek(seed: int) -> int:
    """Seed the global generators, and return what Paddle's will give first."""
    seed_globals(seed)
    first = _draw_from_paddle()
    seed_globals(seed)
    return first


def _draw_from_paddle() -> int:
    return paddle.base.core.default_cpu_generator().random()


def _stop_thread(batches: Any) -> None:
    """End the thread of a loader without workers. Left to itself, Paddle sleeps for a second."""
    batches._exit_thread_expectedly()
    if batches._thread and not sys.is_finalizing():
        batches._thread.join()


class _SeededDataset:
    """Seeds every generator at a batch's first sample."""

    def __init__(
        self,
        loader: Any,
        before_batch: Callable[[int, int], None] | None,
        thread_generators: ThreadGenerators | None,
    ) -> None:
        self._dataset, self._before_batch = loader.dataset, before_batch
        self._thread_generators = thread_generators
        # Global seeds do not reach a transform's own generator, such as those of albumentations.
        held = objects_in([loader.dataset, loader.collate_fn])
        self._held_generators = [each for each in held if isinstance(each, GENERATOR_TYPES)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # A spawned worker gets a pickle of this, not of the dataset.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not _FirstIndex:
            return self._dataset[index]
        if self._thread_generators:
            self._thread_generators.adopt_thread()
        for name, function in _LIBRARY_SEEDERS.items():
            if seed_library := getattr(sys.modules.get(name), function, None):
                seed_library(index.seed)
        for offset, generator in enumerate(self._held_generators):
            _seed_held_generator(generator, seed_of(index.seed, offset))
        if self._before_batch:
            self._before_batch(*index.place)
        # Last, since the calls above may draw from them: `imgaug.seed` does, the first time only.
        if self._thread_generators:
            self._thread_generators.seed(index.seed)
        else:
            seed_globals(index.seed)
        return self._dataset[index.sample]


def _seed_held_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif generator not in thread_generators.SHARED_GENERATORS:
        generator.seed(seed)


def objects_in(level: list[Any]) -> Iterator[Any]:
    """Yield these objects and those that they hold, the nearest first, in a fixed order."""
    seen = set()
    for _ in range(_DEPTH):
        below: list[Any] = []
        for item in level:
            if id(item) in seen or isinstance(item, _OPAQUE):
                continue
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple | dict):
                if len(item) <= _WIDTH:
                    below.extend(item.values() if isinstance(item, dict) else item)
            elif not isinstance(item, GENERATOR_TYPES):
                below.extend(getattr(item, "__dict__", {}).values())
        level = below
