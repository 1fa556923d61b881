"""How long operations say how far they have come."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from ppckpt.storage import Span, Writable
from ppckpt.tensors import Tensor, spans_by_file, verify

Advance = Callable[[int], object]
# Takes a title and a number of bytes.
Progress = Callable[[str, int], AbstractContextManager[Advance]]

_STEP_BYTES = 64 << 20


def silent(title: str, total: int) -> AbstractContextManager[Advance]:
    return contextlib.nullcontext(lambda count: None)


class CountedOutput:
    def __init__(self, output: Writable, advance: Advance) -> None:
        self._output = output
        self._advance = advance

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._output.write(data)
        self._advance(len(data))


def verify_in_steps(tensors: Iterable[Tensor], title: str, progress: Progress) -> None:
    """`verify`, with progress even inside one large tensor."""
    tensors = list(tensors)
    spans = spans_by_file(tensors)
    with progress(f"Checking {title}", sum(map(_size, spans.values()))) as advance:
        for file, needed in spans.items():
            for step in _steps(needed):
                file.prepare(step)
                advance(_size(step))
    verify(tensors)


def _size(spans: list[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _steps(spans: list[Span]) -> Iterator[list[Span]]:
    step, size = [], 0
    for first, last in spans:
        for start in range(first, last, _STEP_BYTES):
            stop = min(start + _STEP_BYTES, last)
            step.append((start, stop))
            size += stop - start
            if size >= _STEP_BYTES:
                yield step
                step, size = [], 0
    yield step
