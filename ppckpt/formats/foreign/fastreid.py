"""fast-reid's PartialFC: each rank's classes in a PyTorch file that does not name the others."""

import logging
import math
import re
from collections.abc import Collection
from typing import Any

from ppckpt import text
from ppckpt.errors import some_of
from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import damaged, parsing
from ppckpt.formats.foreign import pytorch
from ppckpt.formats.foreign.parsing import Folder
from ppckpt.formats.foreign.sniffing import head, unreadable
from ppckpt.formats.foreign.tiling import joined
from ppckpt.storage import Location

logger = logging.getLogger("ppckpt")
_SHARD = re.compile(r"softmax_weight_(?:(\d{1,9})_rank_)?(\d{1,6})\.pth")
_LAST_EPOCH = math.inf  # Its files carry no number.


def read(location: Location, allow: Collection[str]) -> Contents | None:
    named = _parse_name(location.name) if location.is_file() else None
    if named is None and not location.is_dir():
        return None
    run = _ShardFiles(Folder(location.parent if named else location), allow)
    if not run.files:
        return None
    if named:
        epoch, rank = named
        ranks = run.ranks({other: epoch for other in run.files if epoch in run.files[other]})
        if rank not in ranks:
            raise damaged(location, "it is left over from a run on more ranks")
    else:
        rank, pointed = 0, {other: run.pointed_epoch(other) for other in run.files}
        ranks = run.ranks(pointed)
        epoch = run.newest_common_epoch({other: pointed[other] for other in ranks})
    values = [run.value(other, epoch) for other in ranks]
    with parsing(location, "a rank's file"):
        tensors = {
            key: joined([value["model"][key] for value in values], 0, key)
            for key in values[0]["model"]
        }
    states = {key: item for key, item in values[rank].items() if key != "model"}
    size = sum(run.folder.entries[run.files[other][epoch]].size for other in ranks)
    # The layout is PyTorch's, but a Paddle port keeps it, so nothing is to be transposed.
    return ParsedContents(location.path, size, Weights(tensors), None, states)


def _parse_name(name: str) -> tuple[float, int] | None:
    """The epoch and the rank in a file's name, if it is a shard's."""
    match = _SHARD.fullmatch(name)
    if match is None:
        return None
    return int(match[1]) if match[1] else _LAST_EPOCH, int(match[2])


class _ShardFiles:
    """The files of every rank and epoch in one folder."""

    def __init__(self, folder: Folder, allow: Collection[str]) -> None:
        self.folder = folder
        self.files: dict[int, dict[float, str]] = {}  # By rank, then by epoch.
        self._allow = allow
        self._values: dict[str, dict[Any, Any]] = {}
        for name in folder.entries:
            if parsed := _parse_name(name):
                self.files.setdefault(parsed[1], {})[parsed[0]] = name

    def value(self, rank: int, epoch: float) -> dict[Any, Any]:
        name = self.files.get(rank, {}).get(epoch)
        if name is None:
            raise damaged(
                self.folder.location, f"rank {rank} has no file for {_epoch_in_words(epoch)}"
            )
        if name not in self._values:
            file = self.folder.open(name)
            value = pytorch.read_value(file, self._allow)
            if value is None:
                raise unreadable(file)
            self._values[name] = value
        return self._values[name]

    def pointed_epoch(self, rank: int) -> float:
        """The epoch that a rank's `last_weight_NN` file names, or else its newest."""
        pointer = f"last_weight_{rank:02d}"
        if pointer not in self.folder.entries:
            return max(self.files[rank])
        file = self.folder.open(pointer)
        parsed = _parse_name(text.decode(head(file)).strip())
        if parsed is None or parsed[1] != rank:
            raise file.damaged(f"it does not name a file of rank {rank} in its own folder")
        return parsed[0]

    def ranks(self, epochs: dict[int, float]) -> range:
        """The ranks whose class counts fit one split. Any beyond are from a larger run."""
        counts: list[int] = []
        for rank in range(max(self.files) + 1):
            if rank not in self.files:
                raise damaged(self.folder.location, f"the files of rank {rank} are missing")
            value = self.value(rank, epochs[rank] if rank in epochs else self.pointed_epoch(rank))
            with parsing(self.folder.location, f"the file of rank {rank}"):
                count = value["model"]["weight"].shape[0]
            if counts and not counts[0] - 1 <= count <= counts[-1]:
                logger.warning(
                    "%s: ignoring rank %d and above, whose classes belong to another run.",
                    self.folder.location,
                    rank,
                )
                return range(rank)
            counts.append(count)
        if f"last_weight_{len(counts):02d}" in self.folder.entries:
            raise damaged(self.folder.location, f"the files of rank {len(counts)} are missing")
        return range(len(counts))

    def newest_common_epoch(self, pointed: dict[int, float]) -> float:
        if len(set(pointed.values())) == 1:
            return pointed[0]
        common = set.intersection(*(set(self.files[rank]) for rank in pointed))
        common = {epoch for epoch in common if epoch <= min(pointed.values())}
        pointers = some_of(
            f"rank {rank}: {_epoch_in_words(epoch)}" for rank, epoch in pointed.items()
        )
        if not common:
            raise damaged(self.folder.location, f"its ranks share no epoch ({pointers})")
        logger.warning(
            "%s: the ranks disagree (%s). Using %s, the newest that all of them finished.",
            self.folder.location,
            pointers,
            _epoch_in_words(max(common)),
        )
        return max(common)


def _epoch_in_words(epoch: float) -> str:
    return "the last epoch" if epoch == _LAST_EPOCH else f"epoch {epoch}"
