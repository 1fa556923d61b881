"""A rank and a world size as a caller gives them, which need not be the launcher's."""

import numbers
from typing import Any, NamedTuple

from ppckpt.errors import ConfigError


class Place(NamedTuple):
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


def checked_place(rank: Any, world_size: Any) -> Place:
    whole = isinstance(rank, numbers.Integral) and isinstance(world_size, numbers.Integral)
    if not (whole and 0 <= rank < world_size):
        raise ConfigError(
            f"rank is {rank!r} and world_size is {world_size!r}. Give whole numbers, with the "
            "rank from 0 to world_size - 1."
        )
    return Place(int(rank), int(world_size))


def launched() -> Place:
    from ppckpt.runtime import ranks

    group = ranks.current()
    return Place(group.rank, group.world_size)


def check_may_save(place: Place) -> None:
    """Shards are committed together, so each must be a real rank's. A whole tensor needs one."""
    if place != launched() and (place.world_size, launched().rank) != (1, 0):
        raise _disagreement("save", place)


def check_may_resume(place: Place) -> None:
    """A lone process may read any rank's slice. Launched ranks resume together."""
    if place != launched() and launched().world_size > 1:
        raise _disagreement("resume", place)


def _disagreement(action: str, place: Place) -> ConfigError:
    return ConfigError(
        f"Cannot {action} as {place}: this process is {launched()}. Start every rank with "
        "paddle.distributed.launch, and use paddle.distributed.get_rank() and get_world_size()."
    )
