"""A pass over any DataLoader gives the same batches from wherever it is begun."""

import contextlib
import functools
import itertools
import random
import sys
import threading
import time
import types
from random import uniform

import numpy as np
import paddle
import pytest
from numpy.random import standard_normal

from ppckpt.data.loaders import Passes
from ppckpt.data.seeds import seed_globals


class Noise(paddle.io.Dataset):
    def __init__(self, draw=lambda: np.random.random(), size=12):
        self.draw, self.size = draw, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.float64([index, self.draw()])


def read(loader, number=0, skip=0):
    return [batch.tolist() for batch in Passes(loader).batches(number, skip, seed=7)]


def lazy_library(function):
    """As imgaug does, it makes its generator at the first call, from NumPy's global one."""
    library = types.SimpleNamespace(generator=None)

    def seed(value):
        if library.generator is None:
            library.generator = np.random.RandomState(np.random.randint(2**31))
        library.generator.seed(value)

    setattr(library, function, seed)
    return library


def test_a_library_that_draws_while_it_is_seeded_changes_no_batch(monkeypatch):
    def read_in_a_new_process(skip):
        imgaug, cv2 = lazy_library("seed"), lazy_library("setRNGSeed")
        monkeypatch.setitem(sys.modules, "imgaug", imgaug)
        monkeypatch.setitem(sys.modules, "cv2", cv2)
        data = Noise(lambda: np.random.random() + imgaug.generator.rand() + cv2.generator.rand())
        return read(paddle.io.DataLoader(data, batch_size=3, shuffle=True), skip=skip)

    assert read_in_a_new_process(2) == read_in_a_new_process(0)[2:]


def train(loader, draw_in_step, skip=0):
    """Return each batch with what its step drew. Steps are seeded, as in every loop of ours."""
    seen = []
    for step, batch in enumerate(Passes(loader).batches(0, skip, seed=7), skip):
        seed_globals(step + 1)
        time.sleep(0.002)  # The loader's thread gets on meanwhile.
        seen.append((batch.tolist(), draw_in_step(), draw_in_step()))
    return seen


def from_all_generators():
    return np.random.normal() + random.gauss(0, 1) + paddle.rand([1]).item()


def rarely(draw):
    return lambda: draw() if random.random() < 0.1 else 0.0


held_method = functools.partial(np.random.uniform, 0, 1)
DRAWS = {
    "global": lambda: np.random.normal() + random.gauss(0, 1),
    "imported by name": rarely(lambda: uniform(0, 1) + standard_normal()),
    "seeding": lambda: np.random.seed(random.randrange(99)) or np.random.rand(),
    "Paddle's": lambda: paddle.rand([1]).item(),
    "Paddle's, rarely": rarely(lambda: paddle.randn([1]).item()),
    "a held method": held_method,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_loading_during_the_step_gives_what_taking_turns_does(draw, monkeypatch):
    loader = paddle.io.DataLoader(Noise(draw, size=60), batch_size=2, shuffle=True)
    overlapped, resumed = train(loader, from_all_generators), train(loader, from_all_generators, 9)
    monkeypatch.setattr(Passes, "_may_overlap", property(lambda _: False, lambda *_: 0), False)
    assert overlapped == train(loader, from_all_generators)
    assert resumed == overlapped[9:]
    assert type(random) is type(np.random) is types.ModuleType and uniform == random.uniform


def test_a_rare_draw_that_cannot_be_redirected_is_noticed():
    loader = paddle.io.DataLoader(Noise(rarely(held_method), size=60), batch_size=2)
    whole = train(loader, int)
    assert any(batch[0][1] for batch, *_ in whole[2:])
    assert all(train(loader, int, skip) == whole[skip:] for skip in (1, 5, 20))


def test_without_workers_the_next_batch_is_loaded_during_the_step():
    loaded = threading.Semaphore(0)
    data = Noise(lambda: loaded.release() or np.random.random() + uniform(0, 1), size=5)
    for step, _ in enumerate(Passes(paddle.io.DataLoader(data)).batches(0, 0, seed=7)):
        seed_globals(step + 1)
        from_all_generators()
        assert step or loaded.acquire(timeout=60)  # The first batch itself.
        assert step == 4 or loaded.acquire(timeout=60)


class Reshuffling:
    """Each pass depends on those before it."""

    def __init__(self):
        self.indices, self.generator = list(range(12)), np.random.default_rng(1)

    def __iter__(self):
        random.shuffle(self.indices)
        self.generator.shuffle(self.indices)
        return iter([self.indices[at : at + 3] for at in range(0, 12, 3)])


class Endless:
    def __iter__(self):
        while True:
            yield np.random.choice(12, 3).tolist()


SAMPLERS = {
    "shuffled": lambda data: {"batch_size": 3, "shuffle": True},
    "no batches": lambda data: {"batch_size": None},
    "distributed": lambda data: {
        "batch_sampler": paddle.io.DistributedBatchSampler(data, 3, shuffle=True)
    },
    "in place": lambda data: {"batch_sampler": Reshuffling()},
    "endless": lambda data: {"batch_sampler": Endless()},
}


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_any_pass_can_be_reached_from_the_start_and_from_a_later_one(options):
    def new_passes():
        return Passes(paddle.io.DataLoader(Noise(), **options(Noise())))

    def batches(passes, number, skip=0):
        with contextlib.closing(passes.batches(number, skip, seed=7)) as source:
            return [batch.tolist() for batch in itertools.islice(source, 30 - skip)]

    passes = new_passes()
    whole = [batches(passes, number) for number in range(4)]
    assert whole[1] != whole[2]
    assert batches(new_passes(), 2, skip=2) == whole[2][2:]
    assert [batches(passes, 1, skip=1), batches(passes, 2)] == [whole[1][1:], whole[2]]
