"""All output passes through here, so that no name from a file can steer the terminal."""

import contextlib
import io
import json
import math
import os
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TextIO

from ppckpt.text import size_text as size_text

_MIN_BYTES_FOR_BAR = 16 << 20
# One very long name must not push every other row out as far.
_MAX_PADDED_CHARS = 80
_MAX_SHOWN_CHARS = 200


def prepare_streams() -> None:
    """Make the standard streams safe to write to, whatever the caller did with them."""
    # In this order, each gets its own descriptor back, which a checkpoint's file would else take.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def discard_output(stream: TextIO) -> None:
    """Point a stream that has failed at the null device, since Python flushes it again at exit."""
    with contextlib.suppress(io.UnsupportedOperation), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def plain(text: str) -> str:
    """Spell out the control, direction and other invisible characters of a text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(plain(line))


def complain(message: str) -> None:
    """Print a message on the standard error. If nobody can read it, the command goes on."""
    # Indented, so that a line break in a name cannot pass for a message of its own.
    lines = "\n  ".join(plain(line.strip()) for line in message.split("\n"))
    try:
        print(f"ppckpt: {lines}", file=sys.stderr, flush=True)
    except OSError:
        discard_output(sys.stderr)


def print_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Print rows in aligned columns. `right` has the numbers of the right-aligned ones."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(_width, column)), _MAX_PADDED_CHARS) for column in zip(*cells)]
    for row in cells:
        padded = []
        for column, cell in enumerate(row):
            gap = " " * (widths[column] - _width(cell))
            padded.append(gap + cell if column in right else cell + gap)
        print("  ".join(padded).rstrip())


def _width(text: str) -> int:
    """Count the columns that a text takes. A Chinese character takes two."""
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide


def print_json(report: Any) -> None:
    print(json.dumps(_with_finite_numbers(report), allow_nan=False))


def _with_finite_numbers(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def brief_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[:_MAX_SHOWN_CHARS]}..."


def age_text(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def metrics_text(metrics: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.6g}" for name, value in metrics.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], object]]:
    if total < _MIN_BYTES_FOR_BAR or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=plain(title), total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update
