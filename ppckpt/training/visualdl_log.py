"""VisualDL curves that go on unbroken after a kill and a resume."""

import logging
import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from ppckpt.data.arguments import whole_number
from ppckpt.errors import ConfigError, SaveError

logger = logging.getLogger("ppckpt")

# The server shows one file for each folder: of those with "vdlrecords", the last by name.
_FILE_NAME = "vdlrecords.ppckpt.log"
_LENGTH = struct.Struct("<Q")


class VisualDLLog:
    """Scalars for `visualdl --logdir DIRECTORY`, for a run that has done `step` steps.

    Points past `step` belong to an attempt that was lost, and are dropped. With no directory,
    and on every rank but 0, nothing is written.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, *, step: int = 0) -> None:
        from ppckpt.runtime import ranks

        self._path: Path | None = None
        self._last_steps: dict[str, int] = {}
        self._failing = False
        if directory is None:
            return
        if "://" in os.fspath(directory):
            raise ConfigError(f"VisualDL cannot log to {directory}. Give it a local directory.")
        self._record_type = _record_type()
        if ranks.current().rank == 0:
            self._path = Path(directory).expanduser() / _FILE_NAME
            try:
                self._rewind(self._path, whole_number("step", step, least=0))
            except OSError as error:
                raise SaveError(f"Cannot write the VisualDL log {self._path}: {error}") from error

    def add(self, step: int, scalars: Mapping[str, SupportsFloat]) -> None:
        """Add a point to each named curve, unless the curve has already reached `step`."""
        if self._path is None:
            return
        now = round(time.time() * 1000)
        records = []
        for tag, value in scalars.items():
            if "%" in tag:
                raise ConfigError(f"VisualDL cannot show {tag!r}. Name the curve without '%'.")
            if step > self._last_steps.get(tag, -1):
                self._last_steps[tag] = step
                point = self._record_type.Value(id=step, tag=tag, timestamp=now, value=float(value))
                records.append(self._record_type(values=[point]))
        self._append(self._path, b"".join(map(_framed, records)))

    def _append(self, path: Path, data: bytes) -> None:
        # VisualDL's own writer buffers, so a kill would lose points from before the last save.
        try:
            with path.open("ab", buffering=0) as file:
                start = file.tell()
                if file.write(data) != len(data):
                    file.truncate(start)
                    raise OSError("the disk is full")
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Training goes on, but %s is losing points: %s", path, error)
            self._failing = True

    def _rewind(self, path: Path, step: int) -> None:
        """Write the log again without the points past `step`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        rewound = path.with_name(".rewound")
        with rewound.open("wb") as file:
            for record in self._whole_records(path.read_bytes() if path.exists() else b""):
                point = record.values[0]
                # Nothing is kept for a run that starts over, not even points at step 0.
                if step and point.id <= step:
                    self._last_steps[point.tag] = point.id
                    file.write(_framed(record))
            file.flush()
            os.fsync(file.fileno())
        rewound.replace(path)

    def _whole_records(self, data: bytes) -> Iterator[Any]:
        """Yield the records up to the first torn one, which would break VisualDL's reader."""
        from google.protobuf.message import DecodeError

        end = 0
        while end + _LENGTH.size <= len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            try:
                record = self._record_type.FromString(data[start:end])
            except DecodeError:
                return
            if end > len(data) or not record.values:
                return
            yield record


def _framed(record: Any) -> bytes:
    data: bytes = record.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def _record_type() -> Any:
    try:
        from visualdl.proto.record_pb2 import Record
    except ImportError as error:
        raise ConfigError(
            f"VisualDL cannot be imported ({error}). Run `pip install visualdl`, "
            "or turn Global.use_visualdl off."
        ) from error
    return Record
