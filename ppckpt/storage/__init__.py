"""Where bytes live: the local disk, or anything that fsspec reaches."""

from ppckpt.storage.base import Entry, File, Location, Lock, LockHeldError, Span, Storage, Writable
from ppckpt.storage.paths import PathLike, locate, name_fault

__all__ = [
    "Entry",
    "File",
    "Location",
    "Lock",
    "LockHeldError",
    "PathLike",
    "Span",
    "Storage",
    "Writable",
    "locate",
    "name_fault",
]
