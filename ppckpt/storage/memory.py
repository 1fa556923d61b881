"""Bytes in memory, read as a file."""

from ppckpt.storage.base import File


class MemoryFile(File):
    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.size = len(data)
        self._data = memoryview(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise self.cut_short(offset + len(buffer))
        buffer[:] = self._data[offset : offset + len(buffer)]
