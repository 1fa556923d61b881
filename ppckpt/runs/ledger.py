"""The ledger: a run's own list of the saves that were made in it, in the order of their commits.

It moves with the run, and a checkpoint that is copied in is not on it. So nothing has to be guessed
about either. The journal replaces it in the same commit as the checkpoints that it lists.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ppckpt.errors import CorruptCheckpointError
from ppckpt.formats.manifest import dump_checksummed, parse_checksummed
from ppckpt.projects import layouts
from ppckpt.runs.entry import Entry
from ppckpt.runs.journal import LEDGER, read_journal
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")

_VERSION = 1


@dataclass(frozen=True)
class Ledger:
    saves: dict[str, str]  # Each checkpoint's path in the run and its digest, oldest first.
    # The highest of each among those saves. An older release may add saves beyond them.
    sequence: int
    created: float

    @classmethod
    def of(cls, own: Sequence[Entry], previous: "Ledger | None") -> "Ledger":
        """List these checkpoints. One whose manifest is damaged keeps its `previous` line."""
        known = previous.saves if previous else {}
        saves = {e.relative_path: e.digest or known[e.relative_path] for e in own}
        manifests = [entry.manifest for entry in own if entry.manifest]
        sequence = max((manifest.sequence for manifest in manifests), default=0)
        created = max((manifest.created for manifest in manifests), default=0.0)
        return cls(saves, sequence, created)

    def lists(self, entry: Entry) -> bool:
        if entry.damage:  # Its digest cannot be read, so its path has to do.
            return entry.relative_path in self.saves
        return self.saves.get(entry.relative_path) == entry.digest

    def dump(self) -> bytes:
        return dump_checksummed({"version": _VERSION, **vars(self)})


def read_ledger(directory: Location) -> Ledger | None:
    """The run's ledger as of the last commit. None if it has none, or a damaged one."""
    location, data = directory / LEDGER, None
    if journal := read_journal(directory):
        # A file only ever moves from the staging folder to the run, so this order cannot miss it.
        data = (layouts.staging_folder(directory, journal.save_id) / LEDGER).read_small()
    if data is None:
        data = location.read_small()
    if data is None:
        return None
    try:
        fields = parse_checksummed(data, location.path, _VERSION)
        return Ledger(dict(fields["saves"]), int(fields["sequence"]), float(fields["created"]))
    except (CorruptCheckpointError, ValueError, TypeError, LookupError):
        logger.warning(
            "%s cannot be read, so the manifests have to tell which checkpoints are the run's own. "
            "The next save writes it anew.",
            location,
        )
        return None
