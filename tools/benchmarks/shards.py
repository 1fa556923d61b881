"""Fleet's engines from 4 ranks to 3 and 2, beside Paddle's distributed checkpoint.

    python -m benchmarks.shards 1    # in tools/: a quick run, with one block of the six

The ranks run on the CPU, with the stand-ins and the private network of tests/ranks.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ppckpt
from benchmarks import report
from benchmarks.timing import (
    Results,
    Setup,
    Trial,
    emptied,
    extra_memory_mb,
    interleaved,
    make_durable,
    read_through,
)
from ppckpt.storage.local import LocalFile

# Six blocks have 85 million weights, which make 1.02 GB with AdamW's two moments.
WIDTH, HIDDEN, BLOCKS = 1536, 4608, 6
ENGINES = {"tensor": "tensor parallel", "v2": "sharding V2"}


def reshard(setup: Setup, blocks: int = BLOCKS) -> Results:
    sys.path[:0] = [str(Path(__file__).parents[2] / "tests")]
    from ranks.forked import Forker  # type: ignore[import-not-found]

    from benchmarks.shards import one_rank  # By its name, even if this file is the program.

    results: Results = {}
    with closing(Forker(Path(__file__).parents[1], seconds=1800)) as on_ranks:
        for engine, title in ENGINES.items():
            for ranks in (4, 3, 2):
                each = on_ranks(ranks, one_rank, engine, blocks, setup.folder, setup.rounds)
                action = f"{title}, {'save' if ranks == 4 else 'restore'} on {ranks}"
                for label in each[0]:  # The slowest or the hungriest rank counts.
                    results[f"{action}: {label}"] = list(map(max, zip(*(r[label] for r in each))))
    return results


def one_rank(engine: str, blocks: int, folder: Path, rounds: int) -> Results:
    import paddle.distributed as dist

    from ppckpt.runtime.ranks import current

    model, optimizer = _build(engine, blocks)
    ranks, ours, theirs = current(), folder / "ppckpt", folder / "paddle"
    saves = ranks.world_size == 4

    def for_paddle() -> dict[str, Any]:
        weights = model.sharded_state_dict()
        return weights | optimizer.sharded_state_dict(weights)

    def save_with_ppckpt() -> None:
        with ppckpt.Checkpointer(ours, model, optimizer) as checkpointer:
            checkpointer.save(step=1)

    def save_with_paddle() -> None:
        dist.save_state_dict(for_paddle(), str(theirs))
        make_durable(theirs)

    def restore_with_ppckpt() -> None:
        ppckpt.Checkpointer(ours, model, optimizer).restore()

    def trial(act: Callable[[], object], place: Path) -> Trial:
        def before() -> None:
            if ranks.rank == 0:
                (emptied if saves else read_through)(place)
                os.sync()
            ranks.gather(None)

        return Trial(lambda: (act(), ranks.gather(None)), before)

    trials = {"ppckpt": trial(save_with_ppckpt if saves else restore_with_ppckpt, ours)}
    if hasattr(model, "sharded_state_dict"):  # Paddle 2.6 does not know Fleet's engines.
        load = lambda: dist.load_state_dict(for_paddle(), str(theirs))  # noqa: E731
        trials["Paddle"] = trial(save_with_paddle if saves else load, theirs)
    results = interleaved(trials, rounds)
    for name, each in trials.items():
        each.before()
        results[f"{name}'s extra memory, MB"] = [extra_memory_mb(each.timed)]
    if not saves:
        slots = [t for table in optimizer._accumulators.values() for t in table.values()]
        share = 4 * sum(int(tensor.size) for tensor in (*model.parameters(), *slots))
        with _bytes_read() as read:
            restore_with_ppckpt()
        results["ppckpt reads, % of the rank's share"] = [100 * read() / share]
    return results


def _build(engine: str, blocks: int) -> tuple[Any, Any]:
    """After one step, since Paddle's load needs the slots to exist."""
    import paddle
    from paddle.distributed import fleet
    from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
    from ranks import cpu_shims, layouts  # type: ignore[import-not-found]

    cpu_shims.groups()
    cpu_shims.distributed_checkpoint()
    ranks = paddle.distributed.get_world_size()
    layouts.init_fleet({engine: ranks})
    layers = []
    for _ in range(blocks):
        layers += [
            ColumnParallelLinear(WIDTH, HIDDEN, has_bias=True, gather_output=False),
            RowParallelLinear(HIDDEN, WIDTH, has_bias=True, input_is_parallel=True),
        ]
    model = paddle.nn.Sequential(*layers)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(parameters=model.parameters()))
    model = fleet.distributed_model(model)
    model(paddle.ones([1, WIDTH])).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    return model, optimizer


@contextmanager
def _bytes_read() -> Iterator[Callable[[], int]]:
    """Counts each byte of a file once. A restore passes over it twice: to verify, and to copy."""
    spans, real = [], LocalFile.read_into

    def read_into(file: LocalFile, offset: int, buffer: memoryview) -> None:
        spans.append((file.name, offset, offset + len(buffer)))
        real(file, offset, buffer)

    def total() -> int:
        count, ends = 0, dict[str, int]()
        for name, start, stop in sorted(spans):
            count += max(stop - max(start, ends.get(name, 0)), 0)
            ends[name] = max(stop, ends.get(name, 0))
        return count

    with mock.patch.object(LocalFile, "read_into", read_into):
        yield total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        quick = Setup("reshard", Path(temporary), 1, sys.executable)
        print(report.table("reshard", reshard(quick, int(sys.argv[1]))))
