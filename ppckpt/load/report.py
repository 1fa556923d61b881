"""What a pretrained load did, as data and as one summary."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ppckpt.errors import some_of

_MAX_GROUPS = 8


@dataclass
class LoadReport:
    """What was loaded, and what was not. Print it for a summary.

    `unexpected` lists the file's keys. The other fields list the model's.
    """

    sources: list[str] = field(default_factory=list)
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # The shape, or else the type, as text: in the file, and in the model.
    mismatched: dict[str, tuple[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # The key that the file has.
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)  # From and to.
    transposed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    share: float = 0.0  # Of the values in the model's parameters, from 0 to 1.
    relabelled: list[str] = field(default_factory=list)  # Their rows moved to other labels.
    new_labels: list[str] = field(default_factory=list)  # Labels, whose rows start afresh.

    def __str__(self) -> str:
        # Rounding must not make a partial load look whole.
        percent = math.floor(self.share * 1000 + 1e-9) / 10
        title = (
            f"Loaded {len(self.loaded)} tensors, {percent:g}% of the model's parameters, "
            f"from {', '.join(self.sources)}"
        )
        return "\n  ".join(map(_printable, [title, *gaps(self), *_changes(self), *self.notes]))


def gaps(report: LoadReport) -> list[str]:
    """Return a line for each kind of thing that `strict` refuses."""
    shapes = [
        f"{key} {stored} in the file, {wanted} in the model"
        for key, (stored, wanted) in report.mismatched.items()
    ]
    lines = [f"mismatched ({len(shapes)}): {some_of(shapes, _MAX_GROUPS, '; ')}"] if shapes else []
    lines += _line("missing", report.missing) + _line("unexpected", report.unexpected)
    return [_printable(line) for line in lines]


def _changes(report: LoadReport) -> Iterator[str]:
    yield from _line("ignored", report.ignored)
    if report.renamed:
        examples = (f"{old} -> {new}" for new, old in report.renamed.items())
        yield f"renamed ({len(report.renamed)}): {some_of(examples, 2)}"
    for types in dict.fromkeys(report.cast.values()):
        keys = [key for key, pair in report.cast.items() if pair == types]
        yield from _line(f"cast from {types[0]} to {types[1]}", keys)
    yield from _line("transposed", report.transposed)
    yield from _line("relabelled", report.relabelled)


def _line(title: str, keys: Collection[str]) -> list[str]:
    return [f"{title} ({len(keys)}): {_by_layer(keys)}"] if keys else []


def _by_layer(keys: Collection[str]) -> str:
    """List the keys if they are few. Otherwise count them by layer, as finely as stays short."""
    paths = [key.split(".", _MAX_GROUPS) for key in keys]
    for depth in range(_MAX_GROUPS + 1, 0, -1):
        groups = Counter(".".join(path[:depth]) for path in paths)
        if len(groups) <= _MAX_GROUPS:
            break
    whole = set(keys)
    texts = (name if name in whole else f"{name}.* ({count})" for name, count in groups.items())
    return some_of(texts, _MAX_GROUPS)


def _printable(line: str) -> str:
    """Escape control characters: names come from files, and must not steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line[:2000])
