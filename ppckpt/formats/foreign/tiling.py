"""Joins other programs' shards, once it is sure that they fit. Call these inside `parsing`."""

from collections.abc import Mapping, Sequence

from ppckpt.tensors import JoinedTensor, Shape, Tensor, concatenated, resized
from ppckpt.tensors.regions import Region, cover_flaw


def joined(parts: Sequence[Tensor], axis: int, key: str) -> Tensor:
    """Concatenate shards along an axis. They must agree in type and on the other axes."""
    if not all(isinstance(part, Tensor) and part.shape for part in parts):
        raise ValueError(f"a shard of {key!r} is not an array")
    axis %= len(parts[0].shape)
    if len({(part.dtype, len(part.shape), resized(part.shape, axis, 0)) for part in parts}) > 1:
        raise ValueError(f"the shards of {key!r} differ in type or shape")
    return concatenated(parts, axis)


def tiled(pieces: Mapping[Region, Tensor], shape: Shape, key: str) -> Tensor:
    """Put pieces into their regions, which must cover `shape` exactly once."""
    dtypes = {piece.dtype for piece in pieces.values()}
    if len(dtypes) != 1:
        raise ValueError(f"the shards of {key!r} differ in type, or there are none")
    if flaw := cover_flaw(shape, tuple(pieces)):
        raise ValueError(f"the shards of {key!r} leave a gap or overlap: {flaw}")
    placed = [part for region, piece in pieces.items() for part in region.placed(piece)]
    return JoinedTensor(dtypes.pop(), shape, placed)
