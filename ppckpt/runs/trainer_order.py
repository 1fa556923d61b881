"""The order and the scores of a Trainer's folders, as their manifests record them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ppckpt.errors import CorruptCheckpointError
from ppckpt.projects import folder_manifest
from ppckpt.projects.folder_manifest import FolderManifest
from ppckpt.projects.trainer_folders import step_in_name
from ppckpt.runs.entry import Entry, Notes, Ranking
from ppckpt.storage import Location


@dataclass(frozen=True)
class FolderEntry(Entry):
    """A Trainer's folder that was saved under ppckpt."""

    saved: FolderManifest = field(kw_only=True)

    @functools.cached_property
    def digest(self) -> str:
        return f"{self.saved.branch} {self.saved.step} {self.saved.created!r}"

    @functools.cached_property
    def sequence(self) -> int:
        return self.saved.sequence


def manifest_if_sound(folder: Location) -> FolderManifest | None:
    with contextlib.suppress(CorruptCheckpointError):  # It shows when the folder is verified.
        return folder_manifest.read(folder)
    return None


def in_order_of_saving(manifests: Mapping[str, FolderManifest | None]) -> list[str]:
    """Return the folders' names, oldest first.

    A folder without a manifest is newer than the last save only if it is further on, and was not
    there at that save. The Trainer has then gone on without ppckpt.
    """
    saved = {name: manifest for name, manifest in manifests.items() if manifest}
    last = max(saved.values(), key=lambda manifest: manifest.sequence, default=None)

    def place(name: str) -> tuple[int, int]:
        step = step_in_name(name) or 0
        if name in saved:
            return 1, saved[name].sequence
        is_later = last is not None and step > last.step and name not in last.passed_over
        return 2 if is_later else 0, step

    return sorted(manifests, key=place)


def folder_entries(
    directory: Location, manifests: Mapping[str, FolderManifest | None]
) -> list[FolderEntry]:
    """Describe the folders that have a manifest, oldest first."""
    entries, best = [], None
    for name in in_order_of_saving(manifests):
        if manifest := manifests[name]:
            # In a mirror, the earlier best counts until the new one has arrived.
            if manifest.best is None or manifest.best in manifests:
                best = manifest.best
            entries.append(_entry(directory / name, manifest))
    if entries:
        entries[-1] = replace(entries[-1], declared_best=best)
    return entries


def _entry(folder: Location, manifest: FolderManifest) -> FolderEntry:
    ranking = Ranking(*manifest.ranking) if manifest.ranking else None
    return FolderEntry(
        folder,
        manifest.created,
        step=manifest.step,
        metrics=dict(manifest.metrics),
        notes=Notes(ranking=ranking, in_ledger=True),
        size=sum(file.size for file in manifest.files.values()),
        saved=manifest,
    )


def as_recorded(ordered: Sequence[Entry]) -> list[Entry]:
    """Put the Trainer's folders among a run's entries in the order of saving, with their notes."""
    folders = {
        entry.name: entry
        for entry in ordered
        if not (entry.manifest or entry.folder) and step_in_name(entry.name) is not None
    }
    manifests = {name: manifest_if_sound(entry.prefix) for name, entry in folders.items()}
    if not any(manifests.values()):
        return list(ordered)
    for name, manifest in manifests.items():
        if manifest:
            saved = _entry(folders[name].prefix, manifest)
            folders[name] = replace(folders[name], modified=saved.modified, notes=saved.notes)
    names = iter(in_order_of_saving(manifests))
    return [folders[next(names)] if e.relative_path in folders else e for e in ordered]
