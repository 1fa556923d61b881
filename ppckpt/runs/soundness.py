"""Checks that the checkpoints which are to stay are sound, before a save deletes any other."""

import logging
from collections.abc import Iterable

from ppckpt.errors import CheckpointError, CorruptCheckpointError
from ppckpt.projects import layouts
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import CheckpointFiles
from ppckpt.runs.run import Listing
from ppckpt.storage import Entry as FileStatus
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")

# A save reads the best in any case, and of the others so many. Beyond that, it looks only for
# missing files.
_CHECKED_COUNT = 16
_CHECKED_BYTES = 256 << 20


class Verdicts:
    """Which checkpoints and shared files a job has found sound, or damaged.

    A verdict holds for as long as the files keep the versions that they had.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[list[object], bool]] = {}

    def get(self, name: str, files: Iterable[FileStatus | None]) -> bool | None:
        versions, is_sound = self._by_name.get(name, (None, None))
        return is_sound if versions == _versions(files) else None

    def set(self, name: str, files: Iterable[FileStatus | None], is_sound: bool) -> None:
        self._by_name[name] = _versions(files), is_sound

    def note(self, directory: Location, entry: Entry, is_sound: bool) -> None:
        """Record a verdict on a checkpoint as its files are now."""
        files = [layouts.file_of(entry.prefix, suffix) for suffix in entry.fingerprints]
        if entry.manifest and entry.manifest.frozen:
            files.append(directory / layouts.frozen_file(entry.manifest.frozen.digest))
        self.set(entry.relative_path, [file.stat() for file in files], is_sound)

    def forget(self, name: str) -> None:
        self._by_name.pop(name, None)

    def clear(self) -> None:
        self._by_name.clear()


def _versions(files: Iterable[FileStatus | None]) -> list[object]:
    return [file and file.version for file in files]


class SoundnessCheck:
    """Judges the checkpoints of one listing, and reads no more than a save can afford."""

    def __init__(self, listing: Listing, verdicts: Verdicts) -> None:
        self._listing = listing
        self._verdicts = verdicts
        self._count = 0
        self._bytes = 0

    def is_sound(self, entry: Entry, as_best: bool) -> bool:
        if not self._listing.has_every_file(entry):
            return False
        if not as_best:
            self._count += 1
            if self._count > _CHECKED_COUNT:
                return True
        files = self._files_and_sizes(entry)
        verdict = self._verdicts.get(entry.relative_path, [file for file, _ in files])
        if verdict is not None:
            return verdict
        if any(file and file.size != size for file, size in files):
            return False
        if not as_best:
            self._bytes += entry.size or 0
            if self._bytes > _CHECKED_BYTES:
                return True
        return self._verify(entry)

    def _files_and_sizes(self, entry: Entry) -> list[tuple[FileStatus | None, int]]:
        """Each file that the checkpoint needs, with the size that it was saved at."""
        listing = self._listing
        files = [(listing.status(entry, s), saved.size) for s, saved in entry.fingerprints.items()]
        if entry.manifest and (frozen := entry.manifest.frozen):
            files.append((listing.folders[""].get(layouts.frozen_file(frozen.digest)), frozen.size))
        return files

    def _verify(self, entry: Entry) -> bool:
        try:
            CheckpointFiles(entry.prefix).verify()
        except CheckpointError as error:
            logger.warning("Retention does not count %s. %s", entry.relative_path, error)
            if isinstance(error, CorruptCheckpointError):
                self._verdicts.note(self._listing.directory, entry, False)
            return False
        self._verdicts.note(self._listing.directory, entry, True)
        return True
