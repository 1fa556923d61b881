"""Draws the order of any pass from a loader's own batch sampler, the same in every process."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle

from ppckpt.data.seeds import seed_globals, seed_of
from ppckpt.data.thread_generators import ThreadGenerators

Order = Iterable[list[Any]]  # The indices of each batch. It is a list unless it may never end.

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class Orders:
    """The orders of one loader's passes, numbered from `first`.

    Samplers shuffle in place and count their passes. So to reach a pass, those before it are
    drawn again, each under its own seed.

    Attributes:
        expected_epoch: What the sampler's `epoch` is, unless the program has called `set_epoch`.
    """

    def __init__(self, loader: Any, first: int) -> None:
        self._loader, self._sampler = loader, loader.batch_sampler
        self._first = self._next = first
        self.expected_epoch = getattr(self._sampler, "epoch", None)
        inner = getattr(self._sampler, "sampler", None)
        self._at_start = [(each, _changing_attributes(each)) for each in (self._sampler, inner)]
        self._last: tuple[int, int, Order] | None = None

    def draw(self, number: int, seed: int) -> Order:
        if self._sampler is None:  # With `batch_size=None`, each sample is a batch.
            return [[index] for index in range(len(self._loader.dataset))]
        if self._last and self._last[:2] == (number, seed):
            order = self._last[2]
        else:
            if getattr(self._sampler, "epoch", None) == self.expected_epoch:
                self._advance_to(number, seed)
            order = self._draw_next(number, seed)
            self._next = number + 1
            self._last = (number, seed, order) if isinstance(order, list) else None
        self.expected_epoch = getattr(self._sampler, "epoch", None)
        return order

    def _advance_to(self, number: int, seed: int) -> None:
        sampler = self._sampler
        if type(sampler) is paddle.io.DistributedBatchSampler:
            sampler.set_epoch(max(sampler.epoch + number - self._next, 0))
            return
        if _has_no_memory(sampler):
            return
        if number < self._next:  # The loop has rolled back.
            for each, attributes in self._at_start:
                for name, value in attributes.items():
                    setattr(each, name, _copied(value))
            self._next = self._first
        for earlier in range(self._next, number):
            self._draw_next(earlier, seed)

    def _draw_next(self, number: int, seed: int) -> Order:
        seed_globals(seed_of(seed, "order", number))
        most_samples = 2 * len(self._loader.dataset)
        most_batches = 2 * (length_of(self._loader) or 0)
        order, samples, batches = [], 0, map(list, self._sampler)
        for batch in batches:
            order.append(batch)
            samples += len(batch)
            if samples > most_samples and len(order) > most_batches:
                generators = ThreadGenerators()
                generators.python.setstate(random.getstate())
                generators.numpy.set_state(np.random.get_state())
                return itertools.chain(order, _drawn_with(generators, batches))
        return order


def length_of(loader: Any) -> int | None:
    """Return the number of batches in a pass, or None if that is not known."""
    try:
        return len(loader)
    except (TypeError, ValueError, RuntimeError):  # Paddle raises each of these.
        return None


def _drawn_with(generators: ThreadGenerators, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Yield the rest of an endless order, whatever is drawn between its batches."""
    while True:
        with generators.in_force():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _has_no_memory(sampler: Any) -> bool:
    """Say whether this is what `DataLoader(shuffle=...)` makes, which needs only the seed."""
    if type(sampler) is not paddle.io.BatchSampler:
        return False
    inner = sampler.sampler
    is_plain = type(inner) in (paddle.io.RandomSampler, paddle.io.SequenceSampler)
    return is_plain and getattr(inner, "generator", None) is None


def _changing_attributes(sampler: Any) -> dict[str, Any]:
    """Copy what drawing a pass may change: counters, lists of indices and generators."""
    kinds = (int, list, np.ndarray, *GENERATOR_TYPES)
    attributes = getattr(sampler, "__dict__", {})
    return {
        name: _copied(value)
        for name, value in attributes.items()
        if isinstance(value, kinds) and name not in ("dataset", "data_source")
    }


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, GENERATOR_TYPES) else copy.copy(value)
