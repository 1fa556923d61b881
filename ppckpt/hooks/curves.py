"""Keeps a trainer's VisualDL curves whole across a resume.

A trainer begins a new file at each start, and VisualDL shows only the newest file of a folder.
So the new file is given the points that the old one had when the checkpoint was saved.
"""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_LENGTH = struct.Struct("<Q")  # Before each record.


def writers_among(objects: Iterable[Any]) -> list[Any]:
    """Return VisualDL's writers among these objects, their attributes and lists of them."""
    level, writers = list(objects), {}
    for _ in range(3):  # PaddleDetection's is an attribute of an item of a list.
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind.__name__ == "LogWriter" and kind.__module__.startswith("visualdl."):
                writers[id(value)] = value
            elif isinstance(value, list):
                below += value[:100]
            elif not callable(value):
                below += getattr(value, "__dict__", {}).values()
        level = below
    return [writer for writer in writers.values() if writer.logdir and "://" not in writer.logdir]


class Curves:
    """One writer's curves. Their state is the name and the length of its file."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._file = Path(writer.file_name)
        self._saved: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        self._writer.flush()
        size = self._file.stat().st_size if self._file.exists() else 0
        return {"file": self._file.name, "size": size}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state

    def continue_from(self, step: int, *, is_same_run: bool) -> None:
        """Give the writer the points up to the checkpoint that was resumed."""
        folder = self._file.parent
        earlier = sorted(file for file in folder.glob("*vdlrecords*") if file != self._file)
        points = b""
        if self._saved is not None:
            for file in earlier:
                if file.name == self._saved["file"]:
                    points = file.read_bytes()[: self._saved["size"]]
        elif earlier and is_same_run:  # The trainer saved it without ppckpt.
            points = _points_until(earlier[-1].read_bytes(), step)
        if points:
            # The writer empties its file at its first write, so this must be that write.
            self._writer._file_writer._general_file_writer.write(points)


def _points_until(data: bytes, step: int) -> bytes:
    """Return the whole records of a file that are not past this step."""
    from visualdl.proto.record_pb2 import Record

    kept, start = [], 0
    while start + _LENGTH.size <= len(data):
        end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
        if end > len(data):
            break
        record = Record.FromString(data[start + _LENGTH.size : end])
        if all(point.id <= step for point in record.values):
            kept.append(data[start:end])
        start = end
    return b"".join(kept)
