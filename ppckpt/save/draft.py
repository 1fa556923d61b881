"""One rank's share of a save, described but not yet written."""

import pickle
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppckpt.errors import SaveError, some_of
from ppckpt.formats.pickles.encoder import Encoded
from ppckpt.tensors import Array, Box, Tensor
from ppckpt.tensors.casts import as_numbers, cast
from ppckpt.tensors.pieces import Piece

_SCAN_ITEMS = 1 << 18


class SavedAs(Tensor):
    """A tensor that is cast as it is written, after any snapshot."""

    __slots__ = ("key", "source")

    def __init__(self, source: Tensor, dtype: str, key: str) -> None:
        self.dtype = dtype
        self.shape = source.shape
        self.source = source
        self.key = key

    def with_source(self, source: Tensor) -> Tensor:
        return SavedAs(source, self.dtype, self.key)

    def copy_to(self, out: Array, box: Box | None = None) -> None:
        cast(self.source, self.dtype, self.key).copy_to(out, box)


def with_entries(first: Encoded, second: Encoded) -> Encoded:
    """Join two encoded dicts into one, so that the first need not be encoded again."""
    entries = [second.opcodes[0].removeprefix(pickle.EMPTY_DICT), *second.opcodes[1:]]
    return _joined([first, replace(second, opcodes=entries)])


def list_of(items: list[Encoded]) -> Encoded:
    """Join encoded values into an encoded list."""
    start = Encoded(4, [pickle.EMPTY_LIST + pickle.MARK], [])
    end = Encoded(4, [pickle.APPENDS], [])
    return _joined([start, *items, end])


def _joined(parts: list[Encoded]) -> Encoded:
    opcodes, tensors = [b""], []
    for part in parts:
        opcodes[-1] += part.opcodes[0]
        opcodes += part.opcodes[1:]
        tensors += part.tensors
    return Encoded(4, opcodes, tensors)


class Member(NamedTuple):
    """One file of a checkpoint, and the plain facts that go into its index."""

    encoded: Encoded
    meta: dict[str, Any]


class Frozen(NamedTuple):
    """What `save_frozen="once"` needs to know of the file of weights."""

    suffix: str
    names: dict[str, str]  # Paddle's name for each key, in the order of the file's tensors.
    keys: list[str]  # Those that nothing trains.
    by_variable: bool


class Sample(NamedTuple):
    """A few values of a tensor that several ranks should hold alike."""

    role: str
    dtype: str
    values: str  # Their bytes in hex. Empty if they are not compared.


Samples = dict[str, dict[str, Sample]]  # By the group of ranks, and then by the tensor's key.


@dataclass(frozen=True)
class Draft:
    """One rank's part of a save. Only its tensors still refer to the live job."""

    names: list[str]
    step: int | None
    metrics: dict[str, float] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)  # By suffix.
    pieces: list[Piece] = field(default_factory=list)
    must_be_finite: dict[str, Tensor] = field(default_factory=dict)
    # Keys of `shards` that this rank has no tensor for. Some other rank must write each.
    declared_shards: list[str] = field(default_factory=list)
    samples: Samples = field(default_factory=dict)
    frozen: Frozen | None = None
    # Why this rank has nothing to write. It still reports, so that no other rank waits for it.
    failure: Exception | None = None
    epoch: int | None = None  # How many are finished.
    main_indicator: str | None = None  # The metric by which the caller chose its best.

    def check_finite(self) -> None:
        diverged = [key for key, tensor in self.must_be_finite.items() if not _is_finite(tensor)]
        if diverged:
            raise SaveError(
                f"there are NaN or infinite values in {some_of(diverged)}, so the run has "
                "diverged. Resume with a lower rate, or turn check_finite off to save them"
            )


def _is_finite(tensor: Tensor) -> bool:
    if "float" not in tensor.dtype and "complex" not in tensor.dtype:
        return True
    for chunk in tensor.chunks():
        flat = chunk.reshape(-1)
        for start in range(0, flat.size, _SCAN_ITEMS):
            if not np.isfinite(as_numbers(flat[start : start + _SCAN_ITEMS], tensor.dtype)).all():
                return False
    return True
