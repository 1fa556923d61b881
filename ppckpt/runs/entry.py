"""One checkpoint in the listing of a run."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppckpt.errors import CorruptCheckpointError
from ppckpt.formats.manifest import Manifest
from ppckpt.formats.pickles.indexed import Fingerprint
from ppckpt.projects import layouts
from ppckpt.storage import Location

_NUMBER = re.compile(
    r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{4,}(?![^\W_]|\.\d)"  # A hash.
    r"|(?<![^\W_])-?\d+(\.\d+)?(e-?\d+)?"
    r"|(?<!top)(?<!\d)\d+(\.\d+)?"  # `top1` and `top5` name two metrics.
)


class Ranking(NamedTuple):
    metric: str
    mode: str  # "max" or "min".


class Notes(NamedTuple):
    """What a manifest says of a save's place in its run. The first release wrote none of it."""

    label: str = ""  # What it was saved as. Under any other name, it is a copy.
    # Saves that went on from one another share a branch. Retention stays within one. Its id starts
    # with that of the run, up to a dot.
    branch: str = ""
    home: str = ""  # A hash of the directory that it was saved in.
    epoch: int | None = None
    ranking: Ranking | None = None
    files: Mapping[str, Fingerprint] = {}  # Those whose suffix the first release would refuse.
    # The last few saves of several ranks, for a rank that looks only after its save was replaced.
    shared: Sequence[str] = ()
    in_ledger: bool = False  # False for the saves of releases that kept no ledger.
    set_aside: bool = False  # It was the best when another save took its name.

    @property
    def run(self) -> str:
        return self.branch.partition(".")[0]

    @classmethod
    def parse(cls, fields: Mapping[str, Any], name: object) -> "Notes":
        try:
            notes = cls(**{key: fields[key] for key in cls._fields if key in fields})
            files = {s: Fingerprint(*pair) for s, pair in notes.files.items()}
            by = notes.ranking and Ranking(*notes.ranking)
            texts = (notes.label, notes.branch, notes.home, *notes.shared, *(by or ()))
            if (
                all(isinstance(text, str) for text in texts)
                and isinstance(notes.epoch, int | None)
                and all(s in layouts.EXTRA_FILES and type(f.size) is int for s, f in files.items())
            ):
                return notes._replace(files=files, ranking=by or None)
        except (TypeError, AttributeError):
            pass
        raise CorruptCheckpointError(
            f"{name}{layouts.MANIFEST} is damaged: its notes are malformed. Copy it again, or use "
            "another checkpoint."
        )

    def dump(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value != defaults[key]}


@dataclass(frozen=True)
class Entry:
    """A checkpoint in a run. Another program's has neither a manifest nor `damage`."""

    prefix: Location
    modified: float
    manifest: Manifest | None = None
    damage: CorruptCheckpointError | None = None  # Why its manifest cannot be read.
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    epoch: int | None = None  # How many epochs were finished.
    notes: Notes = field(default_factory=Notes)
    folder: str = ""  # The folder of the run that it lies in, if any.
    size: int | None = None
    is_copy: bool = False  # ppckpt saved it, but not in this run or not under this name.
    overwritten: bool = False  # By another program, since the manifest was written.
    declared_best: str | None = None  # The best checkpoint, by the trainer that saved this one.
    was_ours: bool = False  # It has no manifest, but a rank's file, which only ppckpt writes.

    @functools.cached_property
    def name(self) -> str:
        return self.prefix.name

    @functools.cached_property
    def relative_path(self) -> str:
        """Its prefix inside the run."""
        return f"{self.folder}/{self.name}" if self.folder else self.name

    @functools.cached_property
    def series(self) -> str | None:
        """What its path shares with those that it rotates with. None if it has no number."""
        series, numbers = _NUMBER.subn("#", self.folder or self.name)
        return series if numbers else None

    @functools.cached_property
    def fingerprints(self) -> dict[str, Fingerprint]:
        return {**self.manifest.members, **self.notes.files} if self.manifest else {}

    @functools.cached_property
    def digest(self) -> str:
        """A hash that tells this save from every other, and that its copies keep. Or ""."""
        weights = self.fingerprints.get(layouts.WEIGHTS)
        return weights.digest if weights else ""

    @functools.cached_property
    def file_names(self) -> list[str]:
        return [layouts.file_name(self.name, suffix) for suffix in self.fingerprints]

    @functools.cached_property
    def sequence(self) -> int:
        return self.manifest.sequence if self.manifest else -1

    @functools.cached_property
    def is_committed_here(self) -> bool:
        """False if it has no manifest, or was saved with its own folder for the run."""
        return self.manifest is not None and (not self.folder or "/" in self.notes.label)

    @property
    def is_named_best(self) -> bool:
        return self.relative_path.startswith("best") or self.name.startswith("best")

    @property
    def position(self) -> str:
        """For a message: "step 100", "epoch 3", or "" if nothing tells."""
        if self.step is not None:
            return f"step {self.step}"
        return "" if self.epoch is None else f"epoch {self.epoch}"


def entry_from(prefix: Location, manifest: Manifest, folder: str = "") -> Entry:
    notes = Notes.parse(manifest.notes, prefix)
    size = manifest.size + sum(fingerprint.size for fingerprint in notes.files.values())
    return Entry(
        prefix,
        manifest.created,
        manifest,
        step=manifest.step,
        metrics=manifest.metrics,
        epoch=notes.epoch,
        notes=notes,
        folder=folder,
        size=size,
    )
