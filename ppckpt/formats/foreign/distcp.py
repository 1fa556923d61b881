"""`paddle.distributed.save_state_dict`: a file for each rank, and one that places their pieces."""

import functools
import operator
import re
from collections.abc import Collection
from typing import Any

from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import damaged, parsing
from ppckpt.formats.foreign import safetensors
from ppckpt.formats.foreign.parsing import Folder
from ppckpt.formats.foreign.sniffing import is_safetensors
from ppckpt.formats.foreign.tiling import tiled
from ppckpt.formats.paddle_pickle import as_paddle_means, without_layout
from ppckpt.formats.pickles.allowed import Record, checked_shape
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.storage import Location
from ppckpt.tensors import Tensor
from ppckpt.tensors.regions import Region

_FILE = re.compile(r"(\d+)\.metadata|\d+_(\d+)\.(?:distcp|safetensors)")
_STAND_INS = {
    f"paddle.distributed.{module}.metadata.{name}": Record
    for module in ("checkpoint", "flex_checkpoint.dcp")
    for name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
}


def read(location: Location, allow: Collection[str]) -> Contents | None:
    named = _FILE.fullmatch(location.name) if location.is_file() else None
    if named is None and not location.is_dir():
        return None
    folder = Folder(location.parent if named else location)
    files = [match for name in folder.entries if (match := _FILE.fullmatch(name))]
    # Without a .metadata file, such a name may be anyone's.
    if all(match[0].endswith(".safetensors") for match in files):
        return None
    # Each save into one folder takes the next number.
    finished = [int(match[1]) for match in files if match[1]]
    if not finished:
        raise damaged(location, "its .metadata file, which places the shards, is missing")
    number = int(named[1] or named[2]) if named else max(finished)
    file = folder.open(f"{number}.metadata")
    metadata = read_pickle(file, allow=allow, stand_ins=_STAND_INS)
    with parsing(file.name, "its content"):
        tensors = _tensors(folder, metadata, allow)
    return ParsedContents(location.path, folder.bytes_opened, Weights(tensors))


def _tensors(folder: Folder, metadata: Any, allow: Collection[str]) -> dict[str, Tensor]:
    @functools.cache
    def shards_in(name: str) -> Any:
        file = folder.open(name)
        if is_safetensors(file):
            return safetensors.read_tensors(file)
        return without_layout(read_pickle(file, allow=allow), file)

    file_of_piece: dict[tuple[Any, ...], str] = {}
    for index, name in metadata["storage_metadata"].items():
        place = (
            index.value["tensor_key"],
            tuple(index.value["global_offset"]),
            _flat_range(index.value),
        )
        if 0 not in (index.value.get("local_shape") or ()) or place not in file_of_piece:
            file_of_piece[place] = name
    tensors = {}
    for key, entries in metadata["state_dict_metadata"].items():
        pieces = {}  # Replicas share a region.
        for entry in entries:
            offset, shape = map(checked_shape, (entry["global_offset"], entry["local_shape"]))
            region = Region(offset, shape, _flat_range(entry))
            if not region.size and len(entries) > 1:  # It may share its offset with another.
                continue
            file_name = file_of_piece[key, offset, region.flat]
            piece = shards_in(file_name).get(key)
            if not isinstance(piece, Tensor) or piece.shape != region.held_shape:
                raise ValueError(f"{file_name} lacks the shard of {key!r} that it lists")
            pieces[region] = as_paddle_means(piece)
        ends = [[stop for _, stop in region.box] for region in pieces]
        whole = entries[0].get("global_shape") or [max(axis) for axis in zip(*ends)]
        tensors[str(key)] = tiled(pieces, checked_shape(whole), key)
    return tensors


def _flat_range(entry: Any) -> tuple[int, int] | None:
    if not entry.get("is_flattened") or entry.get("flattened_range") is None:
        return None
    start, stop = map(operator.index, entry["flattened_range"])  # They may be NumPy's.
    return start, stop
