"""Data and seeds follow Fleet's data-parallel rank."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from ranks import cpu_shims, layouts
from ranks.forked import Forker

import ppckpt

pytestmark = pytest.mark.slow


def batches_and_draws(layout, run):
    sampler = ppckpt.ResumableBatchSampler(range(16), 2)  # Before Fleet has been started.
    cpu_shims.groups()
    groups = layouts.init_fleet(layouts.degrees(layout))
    ppckpt.seed_step(1, 1)
    by_hand = paddle.rand([1]).item(), np.random.rand(), list(sampler.track(sampler, 1))
    loader = paddle.io.DataLoader(np.arange(16).reshape(16, 1), batch_size=8, shuffle=True)
    paddle.seed(1)
    with ppckpt.Loop({"save_model_dir": run}, paddle.nn.Linear(1, 1)) as loop:
        in_loop = [(batch.tolist(), paddle.rand([1]).item()) for batch in loop.batches(loader)]
    replica = groups.get_data_parallel_rank() + groups.get_sharding_parallel_rank()
    return replica, (by_hand, in_loop)


@pytest.fixture(scope="module")
def on_ranks():
    forker = Forker(Path(__file__).parent)
    yield forker
    forker.close()


@pytest.mark.parametrize("layout", ["data2+tensor2", "v1_2+pipeline2"])
def test_the_ranks_of_one_model_get_the_same_batches_and_draws(on_ranks, tmp_path, layout):
    results = on_ranks(4, batches_and_draws, layout, str(tmp_path))
    first, second = ([seen for replica, seen in results if replica == n] for n in (0, 1))
    assert first[0] == first[1] and second[0] == second[1]
    (by_hand, in_loop), (other_by_hand, other_in_loop) = first[0], second[0]
    assert all(ours != theirs for ours, theirs in zip(by_hand, other_by_hand))
    assert in_loop[0][1] != other_in_loop[0][1]
    assert sorted(np.ravel([by_hand[2], other_by_hand[2]])) == list(range(16))


def statistics_after(run, last_step):
    norm = paddle.nn.BatchNorm1D(2)
    paddle.seed(1)
    with ppckpt.Loop({"save_model_dir": run}, norm) as loop:
        for _ in loop.batches(range(9), steps=last_step):
            norm(paddle.rand([4, 2]))
    return norm._mean.tolist()


def test_each_replica_resumes_with_its_own_batch_norm_statistics(on_ranks, tmp_path):
    saved = on_ranks(2, statistics_after, str(tmp_path), 3)
    assert saved[0] != saved[1]
    assert on_ranks(2, statistics_after, str(tmp_path), 3) == saved
