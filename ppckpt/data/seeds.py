"""Seeds that depend only on where a run is, and never on how it got there.

There are two formulas: `seed_step` for a loop of one's own, and `seed_of` for the hooked trainers
and for batches. Runs that are under way depend on both, so neither may change.
"""

import random

import numpy as np
import xxhash

from ppckpt.data.arguments import whole_number

# Some of Paddle's kernels keep the seed in a C int, and take 0 to mean "any".
_PADDLE_SEEDS = 2**31 - 1


def seed_step(seed: int, step: int) -> None:
    """Seed Paddle's, NumPy's and Python's global generators for one step on this rank.

    Call it before each step. Paddle 2.6 cannot restore its CPU generator, so there this is the
    only way to get the same dropout after a resume. Ranks that share one copy of the model get the
    same seeds.
    """
    from ppckpt.data.replicas import data_rank

    seed, step = whole_number("seed", seed, least=0), whole_number("step", step, least=0)
    seed_step_on_rank(seed, step, data_rank().rank)


def seed_step_on_rank(seed: int, step: int, rank: int) -> None:
    from ppckpt.runtime.generators import seed_paddle

    sequence = np.random.SeedSequence(seed, spawn_key=(step, rank))
    for_paddle, for_numpy, for_python = sequence.generate_state(3).tolist()
    seed_paddle(for_paddle % _PADDLE_SEEDS + 1)
    np.random.seed(for_numpy)
    random.seed(for_python)


def seed_of(*place: object) -> int:
    """Return a seed for one place in a run."""
    return xxhash.xxh32_intdigest(repr(place).encode()) % _PADDLE_SEEDS + 1


def seed_globals(seed: int) -> None:
    from ppckpt.runtime.generators import seed_paddle

    seed_paddle(seed)
    np.random.seed(seed)
    random.seed(seed)


def paddle_seed() -> int:
    """Return what the program gave `paddle.seed`, or else the seed that Paddle drew."""
    import paddle

    return int(paddle.base.core.default_cpu_generator().initial_seed())
