"""Which share of the data a rank reads."""

from typing import NamedTuple

from ppckpt.runtime import ranks
from ppckpt.runtime.parallel.shares import hybrid_groups


class DataRank(NamedTuple):
    rank: int
    world_size: int


def data_rank() -> DataRank:
    """Return this rank's place among those that read different batches.

    The ranks of one pipeline or one tensor-parallel group hold one model, and need the same batch.
    """
    launched = ranks.current()
    groups = hybrid_groups() if launched.world_size > 1 else None
    if groups is None:
        return DataRank(launched.rank, launched.world_size)
    shards = groups.get_sharding_parallel_world_size()
    replicas = groups.get_data_parallel_world_size() * shards
    if replicas == launched.world_size:
        return DataRank(launched.rank, replicas)
    rank = groups.get_data_parallel_rank() * shards + groups.get_sharding_parallel_rank()
    return DataRank(rank, replicas)
