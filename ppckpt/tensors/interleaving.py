"""How the ranks' slices of a fused weight make up the whole.

Under tensor parallelism, each rank may hold its slice of several projections side by side. The
ranks' tensors, end to end, are then `[gate0 up0 gate1 up1]`, and the whole weight is
`[gate0 gate1 up0 up1]`. The first order is called stacked.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ppckpt.tensors import JoinedTensor, Tensor, concatenated, on_axis, sliced


class Interleaving(NamedTuple):
    """The stacked tensor consists of these runs of the whole on `axis`, each a start and length."""

    axis: int
    runs: tuple[tuple[int, int], ...]

    def stacked(self, whole: Tensor) -> Tensor:
        """The whole tensor in the ranks' order. Nothing is copied."""
        return concatenated([sliced(whole, self.axis, *run) for run in self.runs], self.axis)

    def whole(self, stacked: Tensor) -> Tensor:
        """The inverse of `stacked`."""
        pieces, position = [], 0
        for start, length in self.runs:
            origin = on_axis(len(stacked.shape), self.axis, start)
            pieces.append((origin, sliced(stacked, self.axis, position, length)))
            position += length
        return JoinedTensor(stacked.dtype, stacked.shape, pieces)

    def covers(self, length: int) -> bool:
        """Whether the runs hold each index below `length` exactly once."""
        end = 0
        for start, count in sorted(self.runs):
            if start != end or count < 1:
                return False
            end += count
        return end == length


def from_runs(axis: int, runs: Iterable[tuple[int, int]]) -> Interleaving | None:
    """Join the runs that follow one another. Returns None if the two orders are the same."""
    joined: list[tuple[int, int]] = []
    for start, length in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        else:
            joined.append((start, length))
    return Interleaving(axis, tuple(joined)) if len(joined) > 1 else None


def of_parts(axis: int, widths: Sequence[int], degree: int) -> Interleaving | None:
    """The interleaving in which each of `degree` ranks has an equal slice of every part."""
    starts = list(itertools.accumulate(widths, initial=0))
    runs = [
        (start + width // degree * rank, width // degree)
        for rank in range(degree)
        for start, width in zip(starts, widths)
    ]
    return from_runs(axis, runs)
