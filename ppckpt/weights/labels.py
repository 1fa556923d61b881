"""Dictionaries and label lists: reading them, comparing them, and moving their rows."""

import os
import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppckpt.errors import ConfigError, some_of
from ppckpt.storage import Location, PathLike, locate
from ppckpt.tensors import Array, ComputedTensor, Tensor

Labels = tuple[str, ...]  # In the order of their rows. An empty one is a row without a name.
GivenLabels = PathLike | Iterable[str] | None

_NUMBERED = re.compile(r"([0-9]{1,9})\s*[\s,;:]\s*(\S.*)", re.DOTALL)


def read_labels(given: GivenLabels) -> Labels | None:
    """Return the labels of a list, or of a file with one on each line.

    If every line of the file starts with a number, as in `0 tench`, those give the order.
    """
    if given is None:
        return None
    if isinstance(given, str | os.PathLike | Location):
        lines = _read_lines(given)
        return _in_numbered_order(lines, given) or lines
    is_ordered = isinstance(given, Iterable) and not isinstance(given, dict | set | frozenset)
    labels: tuple[Any, ...] = tuple(given) if is_ordered else ()
    if not labels or not all(isinstance(label, str) for label in labels):
        raise ConfigError(
            f"Labels are a file or a list of strings in order, not {reprlib.repr(given)}."
        )
    return tuple(map(str, labels))


def read_dictionary(path: PathLike, *, space: bool) -> Labels:
    """Return the characters of an OCR dictionary. `space` adds one, as `use_space_char` does."""
    return _read_lines(path) + ((" ",) if space else ())


def _read_lines(path: PathLike) -> Labels:
    try:
        data = locate(path).read_small()
    except OSError as error:
        raise ConfigError(f"The labels in {path} cannot be read: {error}.") from error
    if data is None:
        raise ConfigError(f"There is no file {path}. Name one with a label on each line.")
    try:
        # As bytes, because `str.splitlines` also splits at characters that dictionaries hold.
        lines = [line.decode("utf-8-sig") for line in data.splitlines()]
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if not any(lines):
        raise ConfigError(f"{path} holds no labels. Name a file with a label on each line.")
    return tuple(map(_tidy, lines))


def _tidy(line: str) -> str:
    """Spell a name's spaces and accents in one way. A character, even a space, stays as it is."""
    return line if len(line) == 1 else " ".join(unicodedata.normalize("NFC", line).split())


def _in_numbered_order(lines: Labels, path: PathLike) -> Labels | None:
    numbered: list[tuple[int, str]] = []
    for line in filter(str.strip, lines):
        if (parts := _NUMBERED.fullmatch(line)) is None:
            return None
        numbered.append((int(parts[1]), parts[2]))
    names = dict(numbered)
    if absent := sorted(set(range(len(numbered))) - names.keys()):
        raise ConfigError(
            f"{path} numbers its {len(numbered)} labels, and has no number {some_of(absent)}. "
            "Give each of the model's classes one line, counting from 0."
        )
    return tuple(names[number] for number in range(len(names)))


def describe_difference(old: Labels, new: Labels) -> str | None:
    """Say how the new labels differ from the old, or return None if they do not."""
    old, new = without_final_blanks(old), without_final_blanks(new)
    if old == new:
        return None
    if sorted(old) == sorted(new):
        index = next(index for index, label in enumerate(old) if label != new[index])
        return f"the order differs: label {index} was {old[index]!r}, and is now {new[index]!r}"
    changes = [f"there were {len(old)} labels, and there are now {len(new)}"]
    for word, ours, others in (("new", new, set(old)), ("gone", old, set(new))):
        if only_here := [repr(label) for label in ours if label not in others]:
            changes.append(f"{word}: {some_of(only_here)}")
    return "; ".join(changes)


def without_final_blanks(labels: Labels) -> Labels:
    end = len(labels)
    while end and not labels[end - 1]:
        end -= 1
    return labels[:end]


def old_places(old: Labels, new: Labels) -> list[int | None]:
    """Return where each new label was among the old, or None.

    A label that is listed twice pairs up from the end, since PaddleOCR trains only the last.
    """
    places = defaultdict(list)
    for place, label in enumerate(old):
        places[label].append(place)
    found = [places[label].pop() if places[label] else None for label in reversed(new)]
    return found[::-1]


class Rows(NamedTuple):
    """Where a tensor has one row for each label, and how many other rows stand round those."""

    axis: int
    before: int = 0
    after: int = 0

    def count_in(self, shape: Sequence[int]) -> int:
        return shape[self.axis] - self.before - self.after


def move_rows(stored: Tensor, fresh: Array, rows: Rows, places: Sequence[int | None]) -> Tensor:
    """Return `fresh` with the stored rows of the labels that stay, and of all that is no label."""
    old_length = stored.shape[rows.axis]
    sources = [
        *range(rows.before),
        *(None if place is None else rows.before + place for place in places),
        *range(old_length - rows.after, old_length),
    ]
    targets = [row for row, source in enumerate(sources) if source is not None]
    kept = [source for source in sources if source is not None]

    def compute() -> Array:
        values = fresh.copy()
        np.moveaxis(values, rows.axis, 0)[targets] = np.moveaxis(stored.values(), rows.axis, 0)[
            kept
        ]
        return values

    return ComputedTensor(stored.dtype, fresh.shape, compute, [stored])
