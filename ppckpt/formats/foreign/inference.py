"""Paddle's binary tensors, which have no names of their own.

An inference export has them all in one file, sorted by name, and a program or a table names them.
A folder of Paddle 1.x has a file for each.
"""

import re
import struct
from collections.abc import Collection, Iterator
from typing import Any

from ppckpt import text
from ppckpt.errors import CheckpointNotFoundError, MismatchError, some_of
from ppckpt.formats.checksums import WatchedFile
from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import parsing
from ppckpt.formats.foreign.parsing import MAX_HEADER_BYTES, Folder, read_json
from ppckpt.formats.foreign.sniffing import head, unreadable
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.formats.pickles.limits import MAX_CONTAINERS
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.storage import File, Location
from ppckpt.tensors import FileTensor, Shape, Tensor
from ppckpt.tensors.generated_names import is_slot_variable

_PARAMS = ".pdiparams"
_SUFFIXES = (".pdiparams.info", _PARAMS, ".pdmodel", ".json")
_OLD_PAIRS = {"__params__": "__model__", "params": "model"}
_DENSE_TENSOR = 7
_DTYPES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), 20)),
    **dict(enumerate(("float8_e4m3fn", "float8_e5m2"), 32)),
}
# A version of 0, then either no sequence offsets and a description, or a few levels of offsets.
_START = re.compile(rb"\0{16}[^\0]\0{3}\x08|\0{4}[\x01-\x08]\0{7}[^\0]")
_VARIABLE = re.compile(r".*(\.[wb]_\d+|_(weights|offset|scale|mean|variance))")
_MAX_LEVELS = 8
_MAX_DESCRIPTION_BYTES = 512
# Protobuf's wire types.
_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

Declared = dict[str, Shape | None]  # Each variable's shape, where it is known.


def read(location: Location, allow: Collection[str]) -> Contents | None:
    params = _find_params(location)
    if params is None:
        return _read_variables(location) if location.is_dir() else None
    file = WatchedFile(params.open())
    stored = _read_tensors(file)
    info = _read_info(params + ".info", allow)
    tensors = _with_names(stored, params, info)
    if not any(info.values()):
        weights = Weights(tensors, {name: name for name in tensors}, by_variable=True)
    else:
        names = {info.get(name) or name: name for name in tensors}
        weights = Weights({key: tensors[name] for key, name in names.items()}, names)
    return ParsedContents(params.path, file.size, weights)


def _read_variables(location: Location) -> Contents | None:
    """Read a folder that has a file for each variable."""
    folder = Folder(location)
    tensors: dict[str, Tensor] = {}
    size, broken = 0, []
    for name in folder.files():
        if not _is_raw_tensor((location / name).open()):
            # Notes and programs may lie beside the variables, but a variable is never skipped.
            if _VARIABLE.fullmatch(name):
                broken.append(name)
            continue
        file = folder.open(name)
        tensors[name] = tensor = _read_tensor(file, 0)
        if tensor.offset + tensor.nbytes != file.size:
            raise file.damaged("it holds more than one tensor, and no model file names them")
        size += file.size
    if not tensors:
        return None
    if broken:
        raise folder.open(broken[0]).damaged("it does not start as a tensor does")
    slots = {name: tensors.pop(name) for name in list(tensors) if is_slot_variable(name)}
    weights = Weights(tensors, {name: name for name in tensors}, by_variable=True)
    return ParsedContents(location.path, size, weights, slots or None)


def _is_raw_tensor(file: File) -> bool:
    return _START.match(head(file, 21)) is not None


def _read_tensor(file: File, at: int) -> FileTensor:
    """The tensor whose header starts at `at`."""
    with parsing(file.name, f"the tensor at byte {at:,}"):
        version, levels = struct.unpack("<IQ", file.read(at, 12))
        if version or levels > _MAX_LEVELS:
            raise ValueError(f"no tensor starts at byte {at:,}")
        at += 12
        for _ in range(levels):
            at += 8 + int.from_bytes(file.read(at, 8), "little")
        version, length = struct.unpack("<II", file.read(at, 8))
        if version or length > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"no tensor is described at byte {at:,}")
        description = memoryview(file.read(at + 8, length))
        dtype = _DTYPES[_field(description, 1)]
        shape = checked_shape(list(_repeated(description, 2)))
    tensor = FileTensor(file, at + 8 + length, dtype, shape)
    if tensor.offset + tensor.nbytes > file.size:
        raise file.cut_short(tensor.offset + tensor.nbytes)
    return tensor


def _find_params(location: Location) -> Location | None:
    """An export's file of tensors, given its prefix, its folder or any of its files."""
    entry, name = location.stat(), location.name
    if entry is None:
        candidates = [location + _PARAMS]
    elif entry.is_dir:
        names = [n for n in location.list_dir() if n.endswith(_PARAMS) or n in _OLD_PAIRS]
        candidates = [location / name for name in sorted(names)]
    elif _is_raw_tensor(location.open()):
        return location
    else:
        stems = [
            name.removesuffix(end) for end in _SUFFIXES if end != _PARAMS and name.endswith(end)
        ]
        names = [stem + _PARAMS for stem in stems]
        names += [params for params, model in _OLD_PAIRS.items() if model == name]
        candidates = [location.parent / name for name in names]
    found = [candidate for candidate in candidates if candidate.is_file()]
    if len(found) > 1:
        raise CheckpointNotFoundError(
            f"{location} holds several exports: {some_of(path.name for path in found)}. Name one."
        )
    return found[0] if found else None


def _read_tensors(file: File) -> list[Tensor]:
    if not _is_raw_tensor(file):
        raise unreadable(file)
    tensors: list[Tensor] = []
    at = 0
    while at < file.size:
        if len(tensors) >= MAX_CONTAINERS:
            raise file.damaged(f"it has more than {MAX_CONTAINERS:,} tensors")
        tensor = _read_tensor(file, at)
        tensors.append(tensor)
        at = tensor.offset + tensor.nbytes
    return tensors


def _read_info(location: Location, allow: Collection[str]) -> dict[str, str | None]:
    """`paddle.jit.save` before PIR lists each variable with its key in the state dict."""
    file = location.open_if_present()
    if file is None:
        return {}
    with parsing(file.name, "its table of names"):
        table = read_pickle(file, allow=allow)
        keys = {name: entry.get("structured_name") for name, entry in table.items()}
        if not all(type(name) is str and isinstance(key, str | None) for name, key in keys.items()):
            raise ValueError("a name is not a string")
    return keys


def _with_names(stored: list[Tensor], params: Location, info: Collection[str]) -> dict[str, Tensor]:
    """Name the tensors after the variables of the program beside them, or else after `info`."""
    stem = params.name.rpartition(".")[0] or params.name
    programs = [f"{stem}.json", f"{stem}.pdmodel"]
    programs = [_OLD_PAIRS[params.name]] if params.name in _OLD_PAIRS else programs
    present = [params.parent / name for name in programs if (params.parent / name).is_file()]
    if not present and not info:
        raise CheckpointNotFoundError(
            f"{params} holds {len(stored)} tensors without names. Put the "
            f"{' or '.join(programs)} that was exported with it in the same folder."
        )
    declarations = map(_read_program, present) if present else [dict.fromkeys(info)]
    for declared in declarations:
        tensors = dict(zip(sorted(declared), stored))
        if len(declared) == len(stored) and all(
            _fits(declared[name], tensor.shape) for name, tensor in tensors.items()
        ):
            return tensors
    raise MismatchError(
        f"{params} holds {len(stored)} tensors that do not fit the {len(declared)} variables of "
        f"{present[-1] if present else params + '.info'}. It is cut short, or they are from "
        "different exports. Export or copy them again."
    )


def _fits(declared: Shape | None, shape: Shape) -> bool:
    # A length of -1, which protobuf spells as 2**64 - 1, is left open; so is a scalar's rank.
    is_open = declared is None or not all(0 <= length < 1 << 63 for length in declared)
    return is_open or declared == shape or {declared, shape} == {(), (1,)}


def _read_program(location: Location) -> Declared:
    file = location.open()
    with parsing(file.name, "the program"):
        if file.size > MAX_HEADER_BYTES:
            raise ValueError(f"it has more than {MAX_HEADER_BYTES:,} bytes")
        data = file.read(0, file.size)
        if text.decode(data[:4]).startswith("{"):
            return dict(_pir_variables(read_json(data)))
        return dict(_legacy_variables(memoryview(data)))


def _pir_variables(model: Any) -> Iterator[tuple[str, Shape | None]]:
    for op in model["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p" and op.get("OA", [True])[0]:  # A parameter, and a persistable one.
            name, result = op["A"][3], op["O"]
        elif op["#"].endswith(".data") and _is_persistable(op):
            name, result = _attribute(op["A"], "name"), op["O"][0]
        else:
            continue
        yield str(name), tuple(map(int, result["TT"]["D"][1]))


def _attribute(attributes: Any, name: str) -> Any:
    return next((item["AT"]["D"] for item in attributes if item["N"] == name), None)


def _is_persistable(op: Any) -> bool:
    return any(flag["D"] for flag in _attribute(op.get("OA", ()), "persistable") or ())


def _legacy_variables(program: memoryview) -> Iterator[tuple[str, Shape | None]]:
    """The numbers are those of the fields in Paddle's framework.proto."""
    for block in _repeated(program, 1):
        for variable in _repeated(block, 3):
            kind = _field(variable, 2)
            if _field(variable, 3) and _field(kind, 1) == _DENSE_TENSOR:
                description = _field(_field(kind, 3), 1)
                shape = tuple(map(int, _repeated(description, 2)))
                yield text.decode(bytes(_field(variable, 1))), shape


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")


def _repeated(message: memoryview, number: int) -> Iterator[Any]:
    """Each value of a protobuf field: an integer, or a view of its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value: Any
        if tag & 7 == _VARINT:
            value, at = _varint(message, at)
        else:
            size, at = _varint(message, at) if tag & 7 == _LENGTH else (_FIXED_BYTES[tag & 7], at)
            value, at = message[at : at + size], at + size
            if at > len(message):
                raise ValueError("it is cut short")
        if tag >> 3 == number:
            yield value


def _field(message: memoryview, number: int) -> Any:
    return next(_repeated(message, number), None)
