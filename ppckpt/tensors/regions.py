"""Where a piece lies in its tensor, and the arithmetic of reading, sharing and covering."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ppckpt.storage import File, Span
from ppckpt.tensors import Array, Box, Shape, Tensor, cut, reshaped, shape_of, whole
from ppckpt.tensors import lazy_numpy as np

# A piece of an inner axis is stored in strips, so that a rank which needs some of its columns
# reads few others. Twelve divide evenly among the usual numbers of ranks.
_STRIPS = 12
_LEAST_STRIP_BYTES = 32 << 10
_LEAST_ROW_BYTES = 64
# Replicas share any piece in up to four parts, and a large one in parts of at least this size.
_FEW_PARTS = 4
_LEAST_SHARE_BYTES = 1 << 20
# Paddle's tensors have no more. The cost of checking a box doubles with each axis that is cut.
_MAX_CUT_AXES = 9


class Region(NamedTuple):
    """A box in a tensor. With `flat`, only that range of the box's values in C order."""

    offset: Shape
    shape: Shape
    flat: Span | None = None

    @classmethod
    def all_of(cls, shape: Shape) -> Region:
        return cls((0,) * len(shape), shape)

    @classmethod
    def of_box(cls, box: Box) -> Region:
        return cls(tuple(start for start, _ in box), shape_of(box))

    @property
    def box(self) -> Box:
        return tuple((at, at + length) for at, length in zip(self.offset, self.shape))

    @property
    def held_shape(self) -> Shape:
        """The shape of the array that holds its values."""
        return (self.flat[1] - self.flat[0],) if self.flat else self.shape

    @property
    def size(self) -> int:
        return math.prod(self.held_shape)

    def boxes(self) -> Iterator[tuple[Box, Span]]:
        """Boxes that make it up, each with its range among the region's values."""
        if self.flat is None:
            yield self.box, (0, self.size)
            return
        done = 0
        for inner in _flat_boxes(self.shape, *self.flat):
            size = math.prod(shape_of(inner))
            box = tuple((a + at, b + at) for (a, b), at in zip(inner, self.offset))
            yield box, (done, done + size)
            done += size

    def read_from(self, tensor: Tensor) -> Tensor:
        """These values of a whole tensor. Only they are read."""
        return _FlatRange(tensor, self) if self.flat else cut(tensor, self.box)

    def placed(self, held: Tensor) -> list[tuple[Shape, Tensor]]:
        """The region's values as pieces for a `JoinedTensor`."""
        if self.flat is None:
            return [(self.offset, held)]
        return [
            (Region.of_box(box).offset, reshaped(cut(held, (span,)), shape_of(box)))
            for box, span in self.boxes()
        ]

    def part(self, held: Tensor, part: Region) -> Tensor:
        """The values of one of `parts_to_write`, cut out of the region's values, `held`."""
        if self.flat and part.flat:
            return cut(held, ((part.flat[0] - self.flat[0], part.flat[1] - self.flat[0]),))
        for offset, values in self.placed(held):
            box = tuple((a - at, b - at) for (a, b), at in zip(part.box, offset))
            if all(start >= 0 and stop <= n for (start, stop), n in zip(box, values.shape)):
                return cut(values, box)
        raise ValueError(f"{part} is no part of {self}")


def _flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover a flat range with boxes: the end of a row, whole rows, and the start of a row."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield ((index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - index * row)
            yield from (((index, index + 1), *box) for box in _flat_boxes(shape[1:], within, end))
            start += end - within


class _FlatRange(Tensor):
    """The values of a region with a flat range, as a tensor with one axis."""

    __slots__ = ("_region", "_tensor")

    def __init__(self, tensor: Tensor, region: Region) -> None:
        self.dtype = tensor.dtype
        self.shape = region.held_shape
        self._tensor = tensor
        self._region = region

    def _boxes(self, box: Box | None) -> Iterator[tuple[Box, Span]]:
        assert self._region.flat
        first, (start, stop) = self._region.flat[0], (box or whole(self.shape))[0]
        return self._region._replace(flat=(first + start, first + stop)).boxes()

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        for source, (start, stop) in self._boxes(box):
            self._tensor.copy_to(out[start:stop].reshape(shape_of(source)), source)

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return [span for source, _ in self._boxes(box) for span in self._tensor.spans(source)]

    def check_values(self) -> None:
        self._tensor.check_values()


def parts_to_write(
    shape: Shape,
    region: Region,
    itemsize: int,
    turn: int = 0,
    replicas: int = 1,
    *,
    in_strips: bool = True,
) -> Iterator[Region]:
    """The parts of a region that one of its replicas stores. Each replica has another `turn`."""
    nbytes = region.size * itemsize
    if not nbytes:
        return
    if not shape:
        if turn % replicas == 0:
            yield Region((), ())
        return
    cut_axes = [axis for axis, length in enumerate(shape) if region.shape[axis] < length]
    is_cut_inside_rows = bool(cut_axes) and math.prod(region.shape[: cut_axes[-1]]) > 1
    strips = min(_STRIPS, nbytes // _LEAST_STRIP_BYTES) if in_strips and is_cut_inside_rows else 0
    is_one_box = len(shape) == 1 or region.size == math.prod(region.shape)
    if region.flat and (strips > 1 or is_one_box):
        for box, _ in region.boxes():
            inner = Region.of_box(box)
            yield from parts_to_write(shape, inner, itemsize, turn, replicas, in_strips=in_strips)
        return

    axis = cut_axes[-1] if cut_axes and not region.flat else 0
    length = region.held_shape[axis]
    count = _part_count(region.held_shape, axis, nbytes, replicas, strips)
    for index in range(turn % replicas, count, replicas):
        start, stop = length * index // count, length * (index + 1) // count
        if region.flat:
            yield region._replace(flat=(region.flat[0] + start, region.flat[0] + stop))
        else:
            yield Region.of_box(_narrowed(region.box, axis, start, stop))


def _part_count(shape: Shape, axis: int, nbytes: int, replicas: int, strips: int) -> int:
    """Into how many parts an array is cut on an axis: as many for each replica that writes."""
    writers = min(replicas, max(_FEW_PARTS, nbytes // _LEAST_SHARE_BYTES))
    parts_for_each = max(math.ceil(strips / writers), 1)
    row_bytes = nbytes // math.prod(shape[:axis])
    most = min(shape[axis], max(_FEW_PARTS, row_bytes // _LEAST_ROW_BYTES))
    return min(most, writers * parts_for_each)


def _narrowed(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (box[axis][0] + start, box[axis][0] + stop), *box[axis + 1 :])


@functools.lru_cache(maxsize=256)
def overlapping(regions: Sequence[Region], box: Box) -> list[int]:
    """The indices of the regions that have a value in the box."""
    if not box:
        return list(range(len(regions)))
    bounds, wanted = _bounds(regions, len(box)), np.array(box)
    starts = np.maximum(bounds[..., 0], wanted[:, 0])
    stops = np.minimum(bounds[..., 1], wanted[:, 1])
    nearby = np.flatnonzero((starts < stops).all(axis=1)).tolist()
    return [index for index in nearby if _has_value_in(regions[index], box)]


@functools.lru_cache(maxsize=256)
def _bounds(regions: Sequence[Region], axes: int) -> Array:
    """A box round each region, as an array of starts and stops by region and axis."""
    rows = [(*region.offset, *region.shape, *(region.flat or (0, 0))) for region in regions]
    table = np.array(rows, np.int64).reshape(len(regions), 2 * axes + 2)
    starts, lengths, flat = table[:, :axes], table[:, axes:-2], table[:, -2:]
    bounds = np.stack([starts, starts + lengths], axis=-1)
    # A flat range reaches only some rows of its box.
    is_flat, row = flat[:, 1] > 0, np.maximum(lengths[:, 1:].prod(axis=1), 1)
    bounds[is_flat, 0, 0] = (starts[:, 0] + flat[:, 0] // row)[is_flat]
    bounds[is_flat, 0, 1] = (starts[:, 0] + (flat[:, 1] - 1) // row + 1)[is_flat]
    return bounds


def _has_value_in(region: Region, box: Box) -> bool:
    return any(
        all(max(ours[0], theirs[0]) < min(ours[1], theirs[1]) for ours, theirs in zip(own, box))
        for own, _ in region.boxes()
    )


def _with_ranges_joined(regions: Iterable[Region]) -> list[Region]:
    """Make one region of flat ranges that follow one another in the same box."""
    joined: list[Region] = []
    ranges: dict[tuple[Shape, Shape], list[Span]] = defaultdict(list)
    for region in regions:
        if region.flat:
            ranges[region.offset, region.shape].append(region.flat)
        else:
            joined.append(region)
    for (offset, shape), spans in ranges.items():
        (start, stop), *later = sorted(spans)
        for next_start, next_stop in later:
            if next_start != stop or not start <= stop <= next_stop:
                joined.append(Region(offset, shape, (start, stop)))
                start = next_start
            stop = next_stop
        joined.append(Region(offset, shape, (start, stop)))
    return joined


@functools.lru_cache(maxsize=64)  # A weight and its slots, and most layers, are cut alike.
def cover_flaw(shape: Shape, regions: tuple[Region, ...]) -> str | None:
    """Why the regions do not hold each value of a tensor exactly once. None if they do.

    A box is a signed sum of the quadrants that begin at its corners. So the boxes add up to the
    whole exactly if their corners cancel, and the first corner that does not is a faulty value.
    """
    corners: dict[Shape, int] = defaultdict(int)
    corners[(0,) * len(shape)] = -1 if math.prod(shape) else 0
    for region in _with_ranges_joined(regions):
        if not _lies_within(region, shape):
            return f"a piece at {list(region.offset)} overlaps the edge, or has other axes"
        for box, _ in region.boxes() if region.size else ():
            ends = [
                ((start, 1), (stop, -1)) if stop < length else ((start, 1),)
                for (start, stop), length in zip(box, shape)
            ]
            if sum(map(len, ends)) > len(shape) + _MAX_CUT_AXES:
                return f"a piece is cut on more than {_MAX_CUT_AXES} axes"
            for corner in itertools.product(*ends):
                corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None:
        return None
    if corners[first] < 0:
        return f"there is a gap: no rank holds the value at {list(first)}"
    return f"one piece overlaps another at {list(first)}"


def _lies_within(region: Region, shape: Shape) -> bool:
    start, stop = region.flat or (0, 0)
    return (
        len(region.offset) == len(region.shape) == len(shape)
        and all(0 <= first <= last <= length for (first, last), length in zip(region.box, shape))
        and 0 <= start <= stop <= math.prod(region.shape)
    )
