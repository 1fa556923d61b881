"""The file that ppckpt adds to a Trainer's `checkpoint-N`: checksums, and the facts of the save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ppckpt.errors import CorruptCheckpointError
from ppckpt.formats.checksums import DIGEST_CHARS, CheckedFile, digest
from ppckpt.formats.manifest import dump_checksummed, parse_checksummed
from ppckpt.storage import File, Location, Storage

NAME = ".ppckpt-folder.json"

_VERSION = 1
_BLOCK_BYTES = 4 << 20


class Checksums(NamedTuple):
    size: int
    digests: str  # Of each block.


@dataclass(frozen=True)
class FolderManifest:
    """What was saved in one folder.

    Attributes:
        files: By each file's path in the folder.
        sequence: Its place among the run's saves.
        branch: Saves that went on from one another share it. Retention stays within one.
        passed_over: The folders with a later step that the run held already.
        ranking: The metric by which the run ranks, and "max" or "min".
        position: What the hook needs to go on exactly.
        best: The name of the folder that the Trainer held to be its best, which always stays.
    """

    files: Mapping[str, Checksums]
    step: int
    created: float
    sequence: int = 0
    branch: str = ""
    passed_over: Sequence[str] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranking: Sequence[str] | None = None
    position: Mapping[str, Any] = field(default_factory=dict)
    best: str | None = None

    def dump(self) -> bytes:
        return dump_checksummed({"version": _VERSION, **vars(self)})

    def guard(self, folder: Location) -> Location:
        """Return the folder in a form whose files give out no byte that was not checked."""
        return Location(cast(Storage, _CheckedStorage(folder, self.files)), folder.path)

    def check(self, folder: Location, *, every_byte: bool) -> None:
        """Raise if a file is missing or has another size, or with `every_byte`, has changed."""
        guarded = self.guard(folder)
        for path in self.files:
            if not (folder / path).is_file():
                raise CorruptCheckpointError(
                    f"{folder} is damaged: {path} is missing. Copy all of its files, or use "
                    f"another checkpoint. If you removed it on purpose, remove {NAME} too."
                )
            file = (guarded / path).open()
            if every_byte:
                file.prepare([(0, file.size)])


def checksums_of(file: File) -> Checksums:
    buffer, digests = memoryview(bytearray(min(file.size, _BLOCK_BYTES))), []
    for start in range(0, file.size, _BLOCK_BYTES):
        block = buffer[: file.size - start]
        file.read_into(start, block)
        digests.append(digest(block))
    return Checksums(file.size, "".join(digests))


def read(folder: Location) -> FolderManifest | None:
    """Return a folder's manifest, or None if the Trainer saved it without ppckpt."""
    location = folder / NAME
    data = location.read_small()
    if data is None:
        return None
    try:
        fields = parse_checksummed(data, location.path, _VERSION)
        fields["files"] = {path: _parsed(*pair) for path, pair in fields["files"].items()}
        known = fields.keys() & FolderManifest.__dataclass_fields__.keys()
        return FolderManifest(**{name: fields[name] for name in known})
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CorruptCheckpointError(
            f"{location} is damaged, so its folder cannot be verified. Use another checkpoint, or "
            "remove that file to use this one unverified."
        ) from error


def _parsed(size: int, digests: str) -> Checksums:
    if len(digests) != len(range(0, size, _BLOCK_BYTES)) * DIGEST_CHARS:
        raise ValueError("a file's checksums do not cover it")
    return Checksums(size, digests)


class _CheckedStorage:
    """A folder's storage, whose `open` puts the checksums round each file that has them."""

    def __init__(self, folder: Location, files: Mapping[str, Checksums]) -> None:
        self._storage = folder.storage
        self._by_path = {(folder / path).path: saved for path, saved in files.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def open(self, path: str) -> File:
        file, saved = self._storage.open(path), self._by_path.get(path)
        if saved is None:
            return file
        if file.size != saved.size:
            raise CorruptCheckpointError(
                f"{path} is damaged: it has {file.size:,} bytes, and was saved with "
                f"{saved.size:,}. Use another checkpoint. If you edited it on purpose, remove "
                f"{NAME} from its checkpoint's folder."
            )
        return CheckedFile(file, saved.size, _BLOCK_BYTES, saved.digests)
