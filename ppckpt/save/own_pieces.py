"""The pieces of split tensors that this rank writes into its own file."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ppckpt.formats.checksums import BLOCK_BYTES, digest
from ppckpt.formats.pickles.encoder import Encoded
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.parallel.shares import Share
from ppckpt.tensors import Array, ArrayTensor, Box, Tensor, pieces_of, storage_dtype, whole
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import Piece, TensorKey
from ppckpt.tensors.regions import Region

# A reader verifies whole blocks, so a block should be a small part of a tensor.
_BLOCKS_PER_TENSOR = 32
_LEAST_BLOCK_BYTES = 16 << 10
_SAMPLED_VALUES = 4096


class OwnPieces:
    """This rank's pieces, in the order of its file. `tensors` has their values."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._pieces: list[Piece] = []
        # For each declared shard that has replicas, by the index of a piece: its offset and tensor.
        self._sampled: dict[int, tuple[int, LiveTensor]] = {}
        self._sizes: list[int] = []

    def add(
        self, key: TensorKey, name: str, live: LiveTensor, share: Share, source: Tensor
    ) -> list[Tensor]:
        """Add the parts of a tensor that this rank writes, and return their values."""
        key = tuple(without_rank(part) if isinstance(part, str) else part for part in key)
        is_trained = live.is_parameter and not getattr(live.outer, "stop_gradient", False)
        if key[0] != "optimizer" and not is_trained:  # Replicas' statistics differ.
            share = replace(share, writers=share.writers[:1])
        stored_dtype = storage_dtype(source.dtype)
        turn = zlib.crc32(repr(key).encode())  # So that the replicas take turns at going first.
        parts = list(share.to_write(stored_dtype.itemsize, turn))
        tensors = [_part(source, functools.partial(share.values_of, part)) for part in parts]
        self._sizes.append(sum(tensor.nbytes for tensor in tensors))
        if share.is_declared and parts and len(share.writers) > 1:
            self._sampled[len(self._pieces)] = sum(share.region.offset), live
        if (share.is_declared and not parts) or 0 in share.whole:
            # An empty piece tells the commit of the tensor, and of its size as this rank has it.
            parts = [Region.all_of((0,) * len(share.whole))]
            tensors = [ArrayTensor(np.empty(parts[0].shape, stored_dtype), source.dtype)]
        for part in parts:
            piece = Piece(key, name, source.dtype, share.whole, part, share.fixed_layout)
            self._pieces.append(piece._replace(interleaving=share.interleaving))
        self.tensors += tensors
        return tensors

    def described(self) -> list[Piece]:
        """The pieces as rank 0 needs them, with fresh samples of the declared replicas."""
        pieces = list(self._pieces)
        for index, (offset, live) in self._sampled.items():
            box, _ = next(pieces_of(whole(live.shape), _SAMPLED_VALUES))
            sample = offset, digest(live.source().copy(box).tobytes())
            pieces[index] = pieces[index]._replace(sample=sample)
        return pieces

    def in_blocks(self, encoded: Encoded) -> Encoded:
        """The rank's file, with checksums for blocks of a size that suits its pieces."""
        if not (total := sum(self._sizes)):
            return encoded
        typical = sum(size * size for size in self._sizes) // total  # That of the average byte.
        wanted = max(typical // _BLOCKS_PER_TENSOR, _LEAST_BLOCK_BYTES)
        power_of_two = 1 << (wanted.bit_length() - 1)
        return replace(encoded, block_bytes=min(power_of_two, BLOCK_BYTES))


def _part(source: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """In the host's memory, a part is a view. A device's tensor is fetched once for all parts."""
    return pick(source) if isinstance(source, ArrayTensor) else _Part(source, pick)


class _Part(Tensor):
    """A part of a device's tensor. A snapshot replaces `source` with its copy on the host."""

    __slots__ = ("_pick", "_values", "source")

    def __init__(self, source: Tensor, pick: Callable[[Tensor], Tensor]) -> None:
        self.source = source
        self._pick = pick
        self._values = pick(source)
        self.dtype = source.dtype
        self.shape = self._values.shape

    def with_source(self, source: Tensor) -> Tensor:
        return _part(source, self._pick)

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        self._values.copy_to(out, box)
