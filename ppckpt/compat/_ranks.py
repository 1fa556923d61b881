"""A rank and a world size as a caller gives them, which need not be the launcher's."""

import numbers
from typing import Any, NamedTuple

from ppckpt.errors import ConfigError


class Rank(NamedTuple):
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


def checked_rank(rank: Any, world_size: Any) -> Rank:
    whole = isinstance(rank, numbers.Integral) and isinstance(world_size, numbers.Integral)
    if not (whole and 0 <= rank < world_size):
        raise ConfigError(
            f"rank is {rank!r} and world_size is {world_size!r}. Give whole numbers, with the "
            "rank from 0 to world_size - 1."
        )
    return Rank(int(rank), int(world_size))


def this_process() -> Rank:
    from ppckpt.runtime import ranks

    group = ranks.current()
    return Rank(group.rank, group.world_size)


def check_may_save(given: Rank) -> None:
    """Refuse to save as another rank than this process's, since shards are committed together."""
    rank_0_saves_all = given.world_size == 1 and this_process().rank == 0
    if given != this_process() and not rank_0_saves_all:
        raise _disagreement("save", given)


def check_may_resume(given: Rank) -> None:
    """Refuse to resume as another rank, unless this process is alone and may read any slice."""
    if given != this_process() and this_process().world_size > 1:
        raise _disagreement("resume", given)


def _disagreement(action: str, given: Rank) -> ConfigError:
    return ConfigError(
        f"Cannot {action} as {given}: this process is {this_process()}. Start every rank with "
        "paddle.distributed.launch, and use paddle.distributed.get_rank() and get_world_size()."
    )
