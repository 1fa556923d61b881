"""The lists of a manifest with very many pieces, stored by the rule that they follow.

A list is stored as the steps from each item to the next, deflated. The steps of a regular split
repeat, so its size hardly depends on the number of ranks. It is unpacked when first used.
"""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from ppckpt.errors import CorruptCheckpointError, SaveError
from ppckpt.tensors import Shape
from ppckpt.tensors import lazy_numpy as np
from ppckpt.tensors.regions import Region, cover_flaw

T = TypeVar("T")

_NUMBER, _NUMBER_BYTES = "<i8", 8
_MAX_NUMBERS = 1 << 25  # A short text must not unpack to more than memory holds.


class Packed(Sequence[T], Generic[T]):
    """A list of `length` items. `unpack` makes them from the text, or raises ValueError."""

    def __init__(
        self, text: str, length: int, unpack: Callable[[], tuple[T, ...]], file_name: str
    ) -> None:
        self.text = text
        self._length = length
        self._unpack = unpack
        self._file_name = file_name

    @functools.cached_property
    def _items(self) -> tuple[T, ...]:
        try:
            return self._unpack()
        except (ValueError, zlib.error) as error:
            raise CorruptCheckpointError(
                f"{self._file_name} is damaged: {error}. Use another checkpoint."
            ) from error

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def pack_counts(counts: Sequence[int]) -> Packed[int]:
    return counts_in(_deflate([counts]), len(counts), "The manifest")


def counts_in(text: str, length: int, file_name: str) -> Packed[int]:
    return Packed(text, length, lambda: tuple(_inflate(text, 1, length)[0].tolist()), file_name)


def pack_regions(regions: Sequence[Region], shape: Shape) -> Packed[Region]:
    """The columns are the offsets, the lengths and the flat range, which is 0 to 0 if absent."""
    rows = [(*region.offset, *region.shape, *(region.flat or (0, 0))) for region in regions]
    return regions_in(_deflate(list(zip(*rows))), len(regions), shape, "The manifest")


def regions_in(text: str, length: int, shape: Shape, file_name: str) -> Packed[Region]:
    def unpack() -> tuple[Region, ...]:
        axes = len(shape)
        rows = map(tuple, _inflate(text, 2 * axes + 2, length).T.tolist())
        regions = tuple(
            Region(row[:axes], row[axes:-2], (row[-2], row[-1]) if row[-1] else None)
            for row in rows
        )
        if flaw := cover_flaw(shape, regions):
            raise ValueError(f"the shards of a tensor of shape {list(shape)} do not fit: {flaw}")
        return regions

    return Packed(text, length, unpack, file_name)


def _deflate(columns: Sequence[Sequence[int]]) -> str:
    if len(columns) * len(columns[0]) > _MAX_NUMBERS:
        raise SaveError(f"a tensor has {len(columns[0]):,} pieces, more than a reader takes")
    steps = np.diff(np.array(columns, _NUMBER), prepend=0)
    return base64.b64encode(zlib.compress(steps.astype(_NUMBER).tobytes())).decode()


def _inflate(text: str, columns: int, length: int) -> Any:
    if columns * length > _MAX_NUMBERS:
        raise ValueError("a tensor has too many pieces")
    size = columns * length * _NUMBER_BYTES
    data = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), size + 1)
    if len(data) != size:
        raise ValueError("a packed list has another length than it should")
    numbers = np.frombuffer(data, _NUMBER).reshape(columns, length).cumsum(axis=1)
    if (numbers < 0).any():
        raise ValueError("the place of a shard is not a list of counts")
    return numbers
