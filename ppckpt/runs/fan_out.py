"""Does the same to many files, of which a checkpoint has one or more for each rank."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ppckpt.storage import Location

T = TypeVar("T")
R = TypeVar("R")

_FEW = 16
_REQUESTS_AT_ONCE = 64


def map_files(place: Location, act: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`act`'s result for each item. On an object store, where a request is slow, they overlap.

    None is still running when this returns or raises.
    """
    if len(items) <= _FEW or "://" not in place.path:
        return list(map(act, items))
    from ppckpt.storage.remote.threads import LastingExecutor

    with LastingExecutor(_REQUESTS_AT_ONCE, "ppckpt-request") as pool:
        return list(pool.map(act, items))
