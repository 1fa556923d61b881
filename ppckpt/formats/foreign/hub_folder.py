"""Weights as model hubs keep them: one file, or several and an index of their keys."""

from collections.abc import Collection

from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import parsing
from ppckpt.formats.foreign import lone_pickle, pytorch, safetensors
from ppckpt.formats.foreign.parsing import MAX_HEADER_BYTES, read_json
from ppckpt.formats.foreign.sniffing import unreadable
from ppckpt.storage import Location

_INDEX = ".index.json"
# In order of preference: a hub often has the same weights in several formats.
_SUFFIXES = (
    f".pdparams{_INDEX}",
    f".safetensors{_INDEX}",
    ".safetensors",
    f".bin{_INDEX}",
    "pytorch_model.bin",
    ".pth",
)
# PaddleNLP's trainer indexes these beside the model.
_NOT_THE_MODEL = ("optimizer", "master_weights", ".")


def read(location: Location, allow: Collection[str]) -> Contents | None:
    file = _weights_in(location) if location.is_dir() else location
    if file is None or not file.is_file():
        return None
    if file.name.endswith(_INDEX):
        return _read_indexed(file, allow)
    return _read_file(file, allow)


def _weights_in(folder: Location) -> Location | None:
    """Return the folder's file of the best format, unless it has several of those."""
    names = [name for name in folder.list_dir() if not name.startswith(_NOT_THE_MODEL)]
    for suffix in _SUFFIXES:
        if found := [name for name in names if name.endswith(suffix)]:
            return folder / found[0] if len(found) == 1 else None
    return None


def _read_indexed(index: Location, allow: Collection[str]) -> Contents:
    with parsing(index, "its weight_map"):
        file_of_key = read_json(index.read_small(MAX_HEADER_BYTES) or b"")["weight_map"]
        names = index.parent.list_dir()
        if absent := [name for name in file_of_key.values() if name not in names]:
            raise ValueError(f"it lists {absent[0]!r}, which is not in its folder")
        parts = {name: _read_file(index.parent / name, allow) for name in set(file_of_key.values())}
        weights = Weights({})
        for key, name in file_of_key.items():
            part = parts[name].weights
            if key not in part.tensors:
                raise ValueError(f"it lists {key!r} in {name}, which lacks it")
            weights.tensors[key] = part.tensors[key]
            if key in part.names:
                weights.names[key] = part.names[key]
    frameworks = {part.weights.framework for part in parts.values()} - {"unknown"}
    weights.framework = frameworks.pop() if len(frameworks) == 1 else "unknown"
    return ParsedContents(index.path, sum(part.size for part in parts.values()), weights)


def _read_file(location: Location, allow: Collection[str]) -> Contents:
    for read_format in (safetensors.read, pytorch.read, lone_pickle.read):
        if contents := read_format(location, allow):
            return contents
    raise unreadable(location.open())
