"""Reads and writes safetensors: a JSON header, and then each tensor's bytes."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ppckpt.errors import SaveError
from ppckpt.formats.contents import Contents, ParsedContents, Weights, framework_of
from ppckpt.formats.errors import parsing
from ppckpt.formats.foreign.parsing import MAX_HEADER_BYTES, open_file, read_json
from ppckpt.formats.foreign.sniffing import is_safetensors
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.storage import File, Location, Writable
from ppckpt.tensors import FileTensor, Tensor, bytes_of, storage_dtype

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_FRAMEWORKS = {"pt": "torch", "torch": "torch", "pd": "paddle", "paddle": "paddle"}
# PaddleNLP takes only `format: np`, which tells no framework, so our files name it separately.
_OUR_FRAMEWORK = "ppckpt_framework"
_OUR_RECORD = "ppckpt_record."  # Before the name of each part of `Weights.record`.


def read(location: Location, allow: Collection[str]) -> Contents | None:
    file = open_file(location)
    if file is None or not is_safetensors(file):
        return None
    return ParsedContents(location.path, file.size, _read_weights(file))


def read_tensors(file: File) -> dict[str, Tensor]:
    return _read_weights(file).tensors


def _read_weights(file: File) -> Weights:
    with parsing(file.name, "its header"):
        length = int.from_bytes(file.read(0, 8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, over {MAX_HEADER_BYTES:,}")
        header = read_json(file.read(8, length))
        metadata = header.pop(_METADATA, None) or {}
        tensors = _tensors(file, 8 + length, header)
        # Names outrank `format`, which converters copy or set without changing any layout.
        framework = (
            _FRAMEWORKS.get(metadata.get(_OUR_FRAMEWORK, ""))
            or framework_of(tensors)
            or _FRAMEWORKS.get(metadata.get("format", ""), "unknown")
        )
        record = {
            name.removeprefix(_OUR_RECORD): part
            for name, part in metadata.items()
            if name.startswith(_OUR_RECORD)
        }
    if framework != "torch":
        for tensor in tensors.values():
            # Paddle hands out bfloat16 as uint16, and its users store that.
            if tensor.dtype == "uint16":
                tensor.dtype = "bfloat16"
    return Weights(tensors, framework=framework, record=record)


def _tensors(file: File, base: int, header: dict[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    end = 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise NotImplementedError(f"{key!r} has the type {entry['dtype']!r}")
        tensor = FileTensor(
            file, base + end, _DTYPES[entry["dtype"]], checked_shape(entry["shape"])
        )
        if entry["data_offsets"] != [end, end + tensor.nbytes]:
            raise ValueError(f"the bytes of {key!r} do not fit its shape, or overlap another's")
        tensors[key] = tensor
        end += tensor.nbytes
    if base + end > file.size:
        raise file.cut_short(base + end)
    if base + end < file.size:
        raise ValueError("it has bytes that belong to no tensor")
    return {key: tensors[key] for key in header}


def write_safetensors(
    output: Writable,
    tensors: Mapping[str, Tensor],
    framework: str = "paddle",
    record: Mapping[str, str] | None = None,
) -> None:
    """Stream verified tensors."""
    # With the widest first, every tensor is aligned for readers that map the file.
    order = sorted(tensors, key=lambda key: -storage_dtype(tensors[key].dtype).itemsize)
    entries, end = {}, 0
    for key in order:
        tensor = tensors[key]
        if tensor.dtype not in _CODES or key == _METADATA:
            raise SaveError(
                f"safetensors cannot hold {key!r} ({tensor.dtype}). Leave it out, or write a "
                ".pdparams instead."
            )
        entries[key] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    metadata = {"format": "pt" if framework == "torch" else "np", _OUR_FRAMEWORK: framework}
    metadata |= {_OUR_RECORD + name: part for name, part in (record or {}).items()}
    header = {_METADATA: metadata, **{key: entries[key] for key in tensors}}
    text = json.dumps(header, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    output.write(len(text).to_bytes(8, "little") + text.encode())
    for key in order:
        for chunk in tensors[key].chunks():
            output.write(bytes_of(chunk))
