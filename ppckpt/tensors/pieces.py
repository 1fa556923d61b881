"""Tensors that are split across ranks, and the pieces in which they are stored."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppckpt.concurrency import collector_paused
from ppckpt.errors import ConfigError, MismatchError, SaveError
from ppckpt.storage import File, Span
from ppckpt.tensors import Array, Box, JoinedTensor, Shape, Tensor, whole
from ppckpt.tensors.interleaving import Interleaving
from ppckpt.tensors.regions import Region, cover_flaw, overlapping

# ("weights", key), ("extras", name, key) or ("optimizer", index, parameter key, slot).
TensorKey = tuple[Any, ...]


@dataclass(frozen=True)
class Shard:
    """This rank's tensor starts at `offset` on `axis`, where the whole has `global_size`."""

    axis: int
    offset: int
    global_size: int

    def __post_init__(self) -> None:
        try:
            for name in ("axis", "offset", "global_size"):
                object.__setattr__(self, name, operator.index(getattr(self, name)))
        except TypeError:
            raise ConfigError(f"{self} needs whole numbers.") from None
        if not 0 <= self.offset <= self.global_size:
            raise ConfigError(f"{self} needs an offset from 0 to its global size.")


def check_shard(shard: Shard, shape: Shape, key: str) -> None:
    if not -len(shape) <= shard.axis < len(shape):
        raise ConfigError(f"{shard} names an axis that {key}, of shape {list(shape)}, lacks.")
    if shard.offset + shape[shard.axis] > shard.global_size:
        raise ConfigError(
            f"{key}, of shape {list(shape)}, reaches past the end of {shard}. Check the offset."
        )


class Piece(NamedTuple):
    """One rank's description of one piece that it wrote."""

    key: TensorKey
    name: str  # Paddle's name for it.
    dtype: str
    shape: Shape  # Of the whole tensor.
    region: Region  # With an `interleaving`, it is a region of the stacked tensor.
    fixed_layout: str | None = None  # The layout, in words, if the pieces fit no other.
    # For a declared shard: where it starts, and a hash that all its replicas must share.
    sample: tuple[int, str] | None = None
    interleaving: Interleaving | None = None

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Piece":
        key, name, dtype, shape, (offset, size, flat), fixed_layout, sample, interleaving = fields
        region = Region(tuple(offset), tuple(size), flat and tuple(flat))
        if sample:
            sample = tuple(sample)
        if interleaving:
            interleaving = Interleaving(interleaving[0], tuple(map(tuple, interleaving[1])))
        return cls(
            tuple(key), name, dtype, tuple(shape), region, fixed_layout, sample, interleaving
        )


# Takes a rank, a position among the pieces in that rank's file, a type and a shape.
Finder = Callable[[int, int, str, Shape], Tensor]


@dataclass(frozen=True)
class ShardedTensor:
    """A tensor that is stored in pieces. The three sequences have an item for each piece."""

    key: TensorKey
    name: str
    dtype: str
    shape: Shape
    ranks: Sequence[int]
    positions: Sequence[int]
    regions: Sequence[Region]  # Hashable. Tensors that are cut alike share one.
    fixed_layout: str | None = None
    interleaving: Interleaving | None = None

    def joined(self, find: Finder) -> Tensor:
        """The whole tensor. A rank's file is opened only when one of its pieces is used."""
        return StoredPieces(self, find, self.fixed_layout, self.interleaving)


class StoredPieces(Tensor):
    """The tensor that stored pieces make up. With a `fixed_layout`, only `as_stored` is read."""

    __slots__ = ("_entry", "_find", "fixed_layout", "interleaving")

    def __init__(
        self,
        entry: ShardedTensor,
        find: Finder,
        fixed_layout: str | None = None,
        interleaving: Interleaving | None = None,
    ) -> None:
        self.dtype = entry.dtype
        self.shape = entry.shape
        self.fixed_layout = fixed_layout
        self.interleaving = interleaving
        self._entry = entry
        self._find = find

    def as_stored(self) -> Tensor:
        """The pieces, each at its region, whatever the result means."""
        return StoredPieces(self._entry, self._find)

    def interleaved_as(self, interleaving: Interleaving) -> Tensor:
        """The whole tensor, if the pieces were interleaved so and their save did not record it."""
        return StoredPieces(self._entry, self._find, self.fixed_layout, interleaving)

    def is_cut_on(self, axis: int) -> bool:
        return any(region.shape[axis] < self.shape[axis] for region in self._entry.regions)

    def written_by(self, rank: int) -> list[Region]:
        entry = self._entry
        return [region for writer, region in zip(entry.ranks, entry.regions) if writer == rank]

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        self._readable_in(box).copy_to(out, box)

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return self._readable_in(box).spans(box)

    def _readable_in(self, box: Box | None) -> Tensor:
        """A tensor of the whole shape that has at least the values in the box."""
        if self.fixed_layout:
            raise MismatchError(
                f"{describe_key(self._entry.key)} was saved {self.fixed_layout}, so it cannot be "
                "joined or split anew. Load it on the layout that saved it."
            )
        if self.interleaving:
            return self.interleaving.whole(self.as_stored())
        entry, pieces = self._entry, []
        for index in overlapping(entry.regions, box or whole(self.shape)):
            region = entry.regions[index]
            rank, position = entry.ranks[index], entry.positions[index]
            pieces += region.placed(self._find(rank, position, self.dtype, region.held_shape))
        return JoinedTensor(self.dtype, self.shape, pieces)


@dataclass
class _Collected:
    """The pieces of one tensor that the ranks have reported so far."""

    first: Piece
    first_rank: int
    ranks: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def check_agrees(self, piece: Piece, rank: int) -> None:
        first = self.first
        if (
            piece.shape != first.shape
            or piece.dtype != first.dtype
            or piece.fixed_layout != first.fixed_layout
        ):
            raise SaveError(
                f"The ranks disagree on the global size or type of {describe_key(piece.key)}: "
                f"{first.dtype} {list(first.shape)} on rank {self.first_rank}, "
                f"{piece.dtype} {list(piece.shape)} on rank {rank}. "
                "Give every rank a Shard for it, with the same axis and global size."
            )
        if piece.interleaving != first.interleaving:
            raise SaveError(
                f"Ranks {self.first_rank} and {rank} disagree on the parts of the fused "
                f"{describe_key(piece.key)}. Make the same call of declare_fused on every rank."
            )


def assemble(pieces_by_rank: Iterable[Iterable[Piece]]) -> tuple[ShardedTensor, ...]:
    """Join the ranks' pieces into tensors, or raise if they leave a gap, overlap or disagree."""
    found: dict[TensorKey, _Collected] = {}
    samples: dict[tuple[TensorKey, int], tuple[int, str]] = {}
    known_regions: dict[Region, Region] = {}  # Equal regions become one object, to save memory.
    with collector_paused():
        for rank, pieces in enumerate(pieces_by_rank):
            for position, piece in enumerate(pieces):
                collected = found.get(piece.key)
                if collected is None:
                    collected = found[piece.key] = _Collected(piece, rank)
                collected.check_agrees(piece, rank)
                if piece.sample:
                    _check_replica(piece.key, rank, piece.sample, samples)
                if piece.region.size:
                    collected.ranks.append(rank)
                    collected.positions.append(position)
                    collected.regions.append(known_regions.setdefault(piece.region, piece.region))
        return tuple(map(_checked_tensor, found.values()))


def _check_replica(
    key: TensorKey,
    rank: int,
    sample: tuple[int, str],
    seen: dict[tuple[TensorKey, int], tuple[int, str]],
) -> None:
    offset, checksum = sample
    other_rank, other_checksum = seen.setdefault((key, offset), (rank, checksum))
    if other_checksum != checksum:
        raise SaveError(
            f"Rank {rank}'s shard of {describe_key(key)} overlaps rank {other_rank}'s, and has "
            "other values, so the two are no replicas. Check each rank's Shard."
        )


def _checked_tensor(collected: _Collected) -> ShardedTensor:
    first, regions = collected.first, tuple(collected.regions)
    if flaw := cover_flaw(first.shape, regions):
        raise SaveError(
            f"The pieces of {describe_key(first.key)} do not cover it exactly once: {flaw}. Check "
            "each rank's Shard, and that all ranks pass the same wrapped model and optimizer."
        )
    order, sorted_regions = _sorted(regions)
    return ShardedTensor(
        first.key,
        first.name,
        first.dtype,
        first.shape,
        tuple(collected.ranks[index] for index in order),
        tuple(collected.positions[index] for index in order),
        sorted_regions,
        first.fixed_layout,
        first.interleaving,
    )


@functools.lru_cache(maxsize=64)
def _sorted(regions: tuple[Region, ...]) -> tuple[list[int], tuple[Region, ...]]:
    """The regions' indices in the order of their offsets, and the regions in that order."""
    order = sorted(range(len(regions)), key=regions.__getitem__)
    return order, tuple(regions[index] for index in order)


def describe_key(key: TensorKey) -> str:
    """A tensor's name in a message."""
    return f"{key[2]}'s {key[3]}" if key[0] == "optimizer" else ".".join(key[1:])
