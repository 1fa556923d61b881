"""A rank's share of a tensor, in terms that all engines have in common."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppckpt.errors import ConfigError
from ppckpt.runtime import ranks
from ppckpt.storage import Span
from ppckpt.tensors import (
    ArrayTensor,
    JoinedTensor,
    Shape,
    Tensor,
    concatenated,
    cut,
    on_axis,
    reshaped,
    resized,
    storage_dtype,
)
from ppckpt.tensors.interleaving import Interleaving
from ppckpt.tensors.pieces import StoredPieces
from ppckpt.tensors.regions import Region, parts_to_write

RankSet = tuple[int, ...]  # In ascending order.

# On more ranks than this the pieces are small already, and strips would multiply their number.
_MAX_RANKS_WITH_STRIPS = 128

_classes: dict[type, tuple[str, ...]] = {}


@dataclass(frozen=True)
class Share:
    """Which values of a whole tensor this rank holds.

    Attributes:
        writers: The ranks that hold the same values and write them. This one may not be among them.
        fixed_layout: The layout, in words, if the ranks' shares fit no other.
        current: The only flat range that is up to date between two steps, if not all of it is.
        is_declared: Whether it comes from a `Shard` of the user's.
        interleaving: For a fused weight, the order of the tensor that `region` lies in.
    """

    whole: Shape
    region: Region
    writers: RankSet
    fixed_layout: str | None = None
    current: Span | None = None
    is_declared: bool = False
    interleaving: Interleaving | None = None

    @classmethod
    def of_all(cls, shape: Shape) -> "Share":
        return cls(shape, Region.all_of(shape), everyone())

    @property
    def is_everywhere(self) -> bool:
        """Whether every rank holds all of the tensor, so that it goes into Paddle's own files."""
        if self.fixed_layout or self.current or self.region.flat:  # A flat range may be padded.
            return False
        is_whole = self.region.shape == self.whole
        return is_whole and not self.is_declared and len(self.writers) == len(everyone())

    def among(self, others: RankSet) -> "Share":
        """The same share, written only by those of its writers that are among `others`."""
        return replace(self, writers=_common(self.writers, others))

    def on_axis(self, axis: int, offset: int, length: int) -> "Share":
        """The same values as a slice, at `offset`, of a tensor with `length` on that axis."""
        axis %= len(self.whole)
        region = Region(on_axis(len(self.whole), axis, offset), self.region.shape)
        return replace(self, whole=resized(self.whole, axis, length), region=region)

    def flattened(self, span: Span) -> "Share":
        """A range of these values in C order. What lies past their end is padding."""
        size = math.prod(self.region.shape)
        flat = min(int(span[0]), size), min(int(span[1]), size)
        return replace(self, region=self.region._replace(flat=flat), current=None)

    def read_from(self, stored: Tensor, shape: Shape) -> Tensor:
        """The values for a live tensor of this shape, padded with zeros."""
        order = self.fixed_layout, self.interleaving
        if isinstance(stored, StoredPieces) and (stored.fixed_layout, stored.interleaving) == order:
            stored = stored.as_stored()
        elif self.interleaving:
            stored = self.interleaving.stacked(stored)
        part = self.region.read_from(stored)
        if padding := math.prod(shape) - part.size:
            zeros = ArrayTensor(np.zeros(padding, storage_dtype(part.dtype)), part.dtype)
            return concatenated([part, zeros], 0)
        return part

    def in_whole(self, source: Tensor) -> Tensor:
        """A live tensor's values in their place in the whole. The rest must not be read."""
        placed = JoinedTensor(source.dtype, self.whole, self.region.placed(self._unpadded(source)))
        return self.interleaving.whole(placed) if self.interleaving else placed

    def to_write(self, itemsize: int, turn: int) -> Iterator[Region]:
        """The parts that this rank stores. `turn` says which replica goes first."""
        rank = ranks.current().rank
        if rank in self.writers:
            region = self.flattened(self.current).region if self.current else self.region
            turn += self.writers.index(rank)
            in_strips = len(everyone()) <= _MAX_RANKS_WITH_STRIPS
            yield from parts_to_write(
                self.whole, region, itemsize, turn, len(self.writers), in_strips=in_strips
            )

    def values_of(self, part: Region, source: Tensor) -> Tensor:
        """The values of one of the parts `to_write`, cut out of the live tensor's."""
        if self.current:
            flat = self.flattened(self.current).region
            assert flat.flat
            return flat.part(cut(reshaped(source, (source.size,)), (flat.flat,)), part)
        return self.region.part(self._unpadded(source), part)

    def _unpadded(self, source: Tensor) -> Tensor:
        return cut(source, ((0, self.region.size),)) if self.region.flat else source


class FusedBuffer(NamedTuple):
    """A buffer of several parameters that an optimizer steps as one."""

    key: str  # That of its slots in a checkpoint.
    layout: str  # In words. Its slots fit no other.


class Trained(NamedTuple):
    """What a sharded optimizer on this rank does with one parameter."""

    parameter: Any
    replicas: RankSet  # The ranks that do the same.
    # Makes the tensor that the inner optimizer steps. None if other ranks have all the slots.
    stepped: Callable[[], Any] | None
    flat: Span | None = None  # That tensor's range in the flattened and padded parameter.
    buffer: FusedBuffer | None = None  # Set if `parameter` is such a buffer.


def constant(parameter: Any) -> Callable[[], Any]:
    """The `stepped` of a parameter that the optimizer steps whole."""
    return lambda: parameter


def flat_parameter(name: str, values: Any) -> Any:
    """A parameter of this name over the memory of a flat tensor."""
    with paddle.utils.unique_name.guard():  # It would draw a name, even though it is given one.
        parameter = paddle.base.framework.EagerParamBase(values.shape, values.dtype, name=name)
    values._share_buffer_to(parameter)
    return parameter


def everyone() -> RankSet:
    """All ranks of the job."""
    return _up_to(ranks.current().world_size)


@functools.cache
def _up_to(count: int) -> RankSet:
    return tuple(range(count))


@functools.lru_cache(maxsize=256)
def _common(some: RankSet, others: RankSet) -> RankSet:
    return tuple(sorted(set(some) & set(others)))


def peers_across(group: Sequence[int]) -> RankSet:
    """The ranks that have the same place in their group as this rank has in this one."""
    return _peers(tuple(group), ranks.current().rank, ranks.current().world_size)


@functools.cache
def _peers(group: RankSet, rank: int, world_size: int) -> RankSet:
    # Ranks form a grid, and a group is one line of it, so no rank has to be asked.
    size, stride = len(group), (group[1] - group[0] if len(group) > 1 else 1)
    is_line_of_grid = (
        stride > 0
        and world_size % (size * stride) == 0
        and [member // stride % size for member in group] == list(range(size))
        and group == tuple(range(group[0], group[-1] + 1, stride))
    )
    if not is_line_of_grid:
        raise ConfigError(
            f"The state is split over the ranks {list(group)}, which are no row or column of a "
            f"grid of all {world_size}, so its replicas are not known. Use Fleet's own groups."
        )
    place = rank // stride % size
    return tuple(other for other in range(world_size) if other // stride % size == place)


def hybrid_groups() -> Any:
    """Fleet's topology. None before `fleet.init`, and in static mode, which has no such grid."""
    groups = getattr(paddle.distributed.fleet.fleet, "_hcg", None)
    return groups if is_a(groups, "HybridCommunicateGroup") else None


def degrees() -> dict[str, int]:
    """The degrees that decide which ranks draw the same numbers and read the same batches."""
    groups = hybrid_groups()
    return {
        "tensor": groups.get_model_parallel_world_size() if groups else 1,
        "pipeline": groups.get_pipe_parallel_world_size() if groups else 1,
    }


def static_engine() -> str | None:
    """The option with which Fleet splits a static Program, if one is on."""
    strategy = getattr(paddle.distributed.fleet.fleet, "_user_defined_strategy", None)
    names = ("sharding", "pipeline", "tensor_parallel", "semi_auto")
    found = (name for name in names if getattr(strategy, name, False))
    return next(found, None) if len(everyone()) > 1 else None


def is_a(value: Any, name: str) -> bool:
    """Whether it is of Paddle's class of this name, which lies elsewhere in each version."""
    return name in paddles_classes(value)


def paddles_classes(value: object) -> tuple[str, ...]:
    """The names of the classes of Paddle's that it is an instance of, the nearest first."""
    if (kind := type(value)) not in _classes:
        _classes[kind] = tuple(
            c.__name__ for c in kind.__mro__ if c.__module__.startswith("paddle.")
        )
    return _classes[kind]
