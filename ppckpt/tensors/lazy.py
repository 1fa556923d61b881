"""Tensors whose values stay where they are (a file, a model, a device) until they are needed."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ppckpt.storage import File, Span
from ppckpt.tensors import lazy_numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any
Shape = tuple[int, ...]
Box = tuple[Span, ...]  # A start and a stop on each axis.

CHUNK_BYTES = 8 << 20
# If less than this is wanted of each row, reading whole rows is quicker than seeking.
_SHORT_ROW_BYTES = 1 << 10
# What passes through a scratch array stays in the processor's cache.
READ_BYTES = 1 << 20

# NumPy lacks these types, so Paddle keeps their bits in integers.
_FLOAT8_FORMS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
_STORED_AS = {"bfloat16": "uint16"} | {f"float8_{form}": "int8" for form in _FLOAT8_FORMS}
# Of the usual types, so that listing a run need not import NumPy.
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8, "bool": 1} | {
    f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)
}


def item_size(dtype: str) -> int:
    return ITEM_SIZES.get(dtype) or storage_dtype(dtype).itemsize


@functools.lru_cache(maxsize=256)
def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(_STORED_AS.get(dtype, dtype))


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.newbyteorder("=").str if dtype.kind in "SU" else dtype.name


def same_dtype(stored: str, wanted: str) -> bool:
    """Whether the types agree, given that Paddle's files cannot tell bfloat16 from uint16."""
    return stored == wanted or _STORED_AS.get(wanted) == stored


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.data.cast("B") if array.size and array.ndim else array.reshape(-1).view("B").data


def whole(shape: Shape) -> Box:
    """The box that covers all of a shape."""
    return tuple((0, length) for length in shape)


def _index(box: Box) -> Any:
    return (*(slice(start, stop) for start, stop in box), ...)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


class Tensor:  # Not an ABC, whose `isinstance` is several times slower.
    """`dtype` is NumPy's name, or bfloat16, or that of a float8 such as float8_e4m3fn."""

    __slots__ = ("dtype", "shape")
    dtype: str
    shape: Shape
    data: memoryview | None = None  # Its bytes, if it is a `BytesTensor`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    @abstractmethod
    def copy_to(self, out: Array, box: Box | None = None) -> None:
        """Write the values, or those in `box`, into `out`. Call `verify` first."""

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        """The bytes that `copy_to` reads."""
        return ()

    def check_values(self) -> None:
        """Raise now if `copy_to` would fail for a reason that no checksum shows."""
        return

    def values(self) -> Array:
        """The values, unverified. They may be a view: do not write to them."""
        return self.copy()

    def read(self) -> Array:
        """A verified copy of the values."""
        verify([self])
        return self.copy()

    def chunks(self) -> Iterable[Array]:
        """The values in C order, unverified, as contiguous arrays of bounded size."""
        for box in _split(whole(self.shape), storage_dtype(self.dtype).itemsize, CHUNK_BYTES):
            yield self.copy(box)

    def copy(self, box: Box | None = None) -> Array:
        """A new array of the values, unverified."""
        out = np.empty(self.shape if box is None else shape_of(box), storage_dtype(self.dtype))
        self.copy_to(out, box)
        return out

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor {list(self.shape)}>"


class ArrayTensor(Tensor):
    """Values that are in memory already."""

    __slots__ = ("array",)

    def __init__(self, array: Array, dtype: str | None = None) -> None:
        self.array = array
        self.dtype = dtype or dtype_name(array.dtype)
        self.shape = array.shape

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        out[...] = self.array if box is None else self.array[_index(box)]

    def values(self) -> Array:
        return self.array

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def chunks(self) -> Iterable[Array]:
        if self.array.flags.c_contiguous and self.array.dtype.isnative:
            return (self.array,)
        return super().chunks()


class BytesTensor(ArrayTensor):
    """Native bytes in C order, in memory. A small tensor costs less to copy than to view."""

    __slots__ = ("data",)
    data: memoryview

    def __init__(self, dtype: str, shape: Shape, data: memoryview) -> None:
        self.dtype = dtype
        self.shape = shape
        self.data = data

    @property
    def array(self) -> Array:  # type: ignore[override]
        return np.ndarray(self.shape, storage_dtype(self.dtype), self.data)

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def chunks(self) -> Iterable[Array]:
        return (self.array,)


class FileTensor(Tensor):
    """Native bytes in C order, at an offset in a file."""

    __slots__ = ("file", "offset")

    def __init__(self, file: File, offset: int, dtype: str, shape: Shape) -> None:
        self.file = file
        self.offset = offset
        self.dtype = dtype
        self.shape = shape

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        if box is None and out.flags.c_contiguous:
            return self.file.read_into(self.offset, bytes_of(out))
        for offset, read_shape, source, target in self._reads(self.offset, self.shape, box):
            part = out[(*target, ...)]
            if part.shape == read_shape and part.flags.c_contiguous:
                self.file.read_into(offset, bytes_of(part))
            else:
                rows = np.empty(read_shape, storage_dtype(self.dtype))
                self.file.read_into(offset, bytes_of(rows))
                part[...] = rows[_index(source)]

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        if box is None:
            return ((self.file, (self.offset, self.offset + self.nbytes)),)
        itemsize = storage_dtype(self.dtype).itemsize
        return [
            (self.file, (offset, offset + math.prod(read_shape) * itemsize))
            for offset, read_shape, _, _ in self._reads(self.offset, self.shape, box)
        ]

    def _reads(
        self, offset: int, shape: Shape, box: Box | None
    ) -> Iterator[tuple[int, Shape, Box, tuple[int | slice, ...]]]:
        """Cover a box with reads: each one's offset, shape, wanted part and place in the output."""
        box = whole(shape) if box is None else box
        if not shape:
            yield offset, (), (), ()
        if not shape or 0 in shape_of(box):
            return
        (start, stop), row = box[0], math.prod(shape[1:]) * storage_dtype(self.dtype).itemsize
        wanted = row // math.prod(shape[1:]) * math.prod(shape_of(box[1:]))
        if row <= READ_BYTES and (wanted == row or wanted < _SHORT_ROW_BYTES):
            step = READ_BYTES // row
            for first in range(start, stop, step):
                count = min(step, stop - first)
                target = slice(first - start, first - start + count)
                yield offset + first * row, (count, *shape[1:]), ((0, count), *box[1:]), (target,)
        else:
            in_a_row = list(self._reads(offset, shape[1:], box[1:]))
            for index in range(start, stop):
                for at, read_shape, source, inner in in_a_row:
                    yield at + index * row, read_shape, source, (index - start, *inner)


class ComputedTensor(Tensor):
    """Made whole on each use, from `inputs`: decoded, transposed, cast or fetched from a device."""

    __slots__ = ("_compute", "_inputs", "_may_fail")

    def __init__(
        self,
        dtype: str,
        shape: Shape,
        compute: Callable[[], Array],
        inputs: Sequence[Tensor] = (),
        *,
        may_fail: bool = False,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._compute = compute
        self._inputs = inputs
        self._may_fail = may_fail

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        ArrayTensor(self._compute()).copy_to(out, box)

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return [span for tensor in self._inputs for span in tensor.spans()]

    def check_values(self) -> None:
        if self._may_fail:
            self._compute()
        else:
            for tensor in self._inputs:
                tensor.check_values()

    def values(self) -> Array:
        return self._compute()

    def chunks(self) -> Iterable[Array]:
        return ArrayTensor(self._compute()).chunks()


class JoinedTensor(Tensor):
    """Pieces at their offsets. A piece may reach past the edges, which makes this a slice of it."""

    __slots__ = ("pieces",)

    def __init__(self, dtype: str, shape: Shape, pieces: Sequence[tuple[Shape, Tensor]]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.pieces = pieces

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        for piece, source, target in self._overlaps(box):
            piece.copy_to(out[_index(target)], source)

    def spans(self, box: Box | None = None) -> Iterable[tuple[File, Span]]:
        return [span for piece, source, _ in self._overlaps(box) for span in piece.spans(source)]

    def check_values(self) -> None:
        for piece, _, _ in self._overlaps(None):
            piece.check_values()

    def _overlaps(self, box: Box | None) -> Iterator[tuple[Tensor, Box, Box]]:
        """Each piece that meets the box, with the shared part as the piece and the box see it."""
        box = whole(self.shape) if box is None else box
        for origin, piece in self.pieces:
            shared = [
                (max(start, at), min(stop, at + length))
                for (start, stop), at, length in zip(box, origin, piece.shape)
            ]
            if all(start < stop for start, stop in shared):
                source = tuple((a - at, b - at) for (a, b), at in zip(shared, origin))
                target = tuple((a - at, b - at) for (a, b), (at, _) in zip(shared, box))
                yield piece, source, target


def on_axis(ndim: int, axis: int, offset: int) -> Shape:
    """The position that is `offset` along one axis, and 0 along the others."""
    return tuple(offset if index == axis else 0 for index in range(ndim))


def resized(shape: Shape, axis: int, length: int) -> Shape:
    """The shape with another length on one axis."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def cut(tensor: Tensor, box: Box) -> Tensor:
    """The values in a box, without a copy."""
    shape = shape_of(box)
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, ArrayTensor):
        return ArrayTensor(tensor.array[_index(box)], tensor.dtype)
    if type(tensor) is FileTensor and shape[1:] == tensor.shape[1:]:
        offset = tensor.offset + box[0][0] * (tensor.nbytes // tensor.shape[0])
        return FileTensor(tensor.file, offset, tensor.dtype, shape)
    return JoinedTensor(tensor.dtype, shape, [(tuple(-start for start, _ in box), tensor)])


def sliced(tensor: Tensor, axis: int, offset: int, length: int) -> Tensor:
    box = whole(tensor.shape)
    return cut(tensor, (*box[:axis], (offset, offset + length), *box[axis + 1 :]))


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    if isinstance(tensor, FileTensor):
        return FileTensor(tensor.file, tensor.offset, tensor.dtype, shape)
    if isinstance(tensor, ArrayTensor):
        return ArrayTensor(tensor.array.reshape(shape), tensor.dtype)
    return ComputedTensor(tensor.dtype, shape, lambda: tensor.values().reshape(shape), [tensor])


def concatenated(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors that agree in dtype and on every other axis."""
    pieces, length = [], 0
    for tensor in tensors:
        pieces.append((on_axis(len(tensor.shape), axis, length), tensor))
        length += tensor.shape[axis]
    return JoinedTensor(tensors[0].dtype, resized(tensors[0].shape, axis, length), pieces)


def _split(box: Box, itemsize: int, limit: int) -> Iterator[Box]:
    """Cut a box, in C order, into boxes of at most `limit` bytes."""
    shape = shape_of(box)
    if not box or math.prod(shape) * itemsize <= limit:
        yield box
        return
    (start, stop), step = box[0], max(limit // (math.prod(shape[1:]) * itemsize), 1)
    for first in range(start, stop, step):
        for inner in _split(box[1:], itemsize, limit):
            yield ((first, min(first + step, stop)), *inner)


def pieces_of(box: Box, values: int) -> Iterator[tuple[Box, Any]]:
    """Cut `box` into boxes of at most `values` items. Each comes with its index within `box`."""
    for part in _split(box, 1, values):
        yield part, _index(tuple((a - at, b - at) for (a, b), (at, _) in zip(part, box)))


def spans_by_file(tensors: Iterable[Tensor]) -> dict[File, list[Span]]:
    spans: dict[File, list[Span]] = {}
    for tensor in tensors:
        for file, span in tensor.spans():
            spans.setdefault(file, []).append(span)
    return spans


def verify(tensors: Iterable[Tensor]) -> None:
    """Check every byte that these tensors would read. After this, copying them cannot fail."""
    plain, others = _by_file(tensors)
    spans = spans_by_file(others)
    for file in {**plain, **spans}:
        # A file that is checked already never asks for these.
        own = ((tensor.offset, tensor.offset + tensor.nbytes) for tensor in plain.get(file, ()))
        file.prepare(itertools.chain(own, spans.get(file, ())))
    for tensor in others:
        tensor.check_values()


def _by_file(tensors: Iterable[Tensor]) -> tuple[dict[File, list[FileTensor]], list[Tensor]]:
    """The plain file tensors by their file, and all other tensors."""
    plain: dict[File, list[FileTensor]] = defaultdict(list)
    others = []
    for tensor in tensors:
        if type(tensor) is FileTensor:
            plain[tensor.file].append(tensor)
        else:
            others.append(tensor)
    return plain, others


def check_unchanged(tensors: Iterable[Tensor]) -> None:
    """Raise if a file of these tensors was overwritten after they were verified."""
    plain, others = _by_file(tensors)
    for file in {**plain, **spans_by_file(others)}:
        file.prepare(())
