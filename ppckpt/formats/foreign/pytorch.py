"""PyTorch's zip format: a pickle whose tensors are views of the archive's other members."""

import functools
import io
import math
import struct
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ppckpt.errors import MismatchError
from ppckpt.formats.bundle import take_apart
from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import unsupported
from ppckpt.formats.foreign.parsing import open_file
from ppckpt.formats.foreign.sniffing import head
from ppckpt.formats.paddle_pickle import collect
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.storage import File, Location, Span
from ppckpt.tensors import Array, ComputedTensor, FileTensor, Shape, Tensor, storage_dtype
from ppckpt.tensors import lazy_numpy as np

STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_DTYPES = {
    *STORAGES.values(),
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "uint16",
    "uint32",
    "uint64",
}
_MAX_MEMBERS = 500_000
_MAX_DIRECTORY_BYTES = 48 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHECK_BYTES = 1 << 20


@dataclass(frozen=True)
class _Storage:
    file: File
    dtype: str


def read(location: Location, allow: Collection[str]) -> Contents | None:
    file = open_file(location)
    value = None if file is None else read_value(file, allow)
    if file is None or value is None:
        return None
    bundle = take_apart(value)
    weights = Weights({}, framework="torch")
    collect(bundle.weights, weights, file)
    # The states are all that lies beside the weights, as `torch.load` shows it.
    beside = {key: item for key, item in value.items() if item is not bundle.weights}
    states = beside if bundle.model_name else bundle.states
    return ParsedContents(
        location.path, file.size, weights, bundle.optimizer, states, bundle.extras
    )


def check_archive(file: File) -> bool:
    """Whether the file is a zip archive, as PyTorch's are. Raises for one that is cut."""
    return head(file, 4) == b"PK\x03\x04" and bool(_Archive(file).infos)


def read_value(file: File, allow: Collection[str]) -> dict[Any, Any] | None:
    """What `torch.load` would return, with lazy tensors. None if PyTorch did not write the file."""
    if head(file, 4) != b"PK\x03\x04":
        return None
    archive = _Archive(file)
    root, _, _ = next(iter(archive.infos), "").partition("/")
    if f"{root}/data.pkl" not in archive.infos:
        return None
    if f"{root}/constants.pkl" in archive.infos:
        advice = "Save its state_dict() with torch.save."
        raise unsupported(file.name, "it is a TorchScript program", advice)
    order = f"{root}/byteorder"
    if order in archive.infos and head(archive.open(order)) != b"little":
        raise unsupported(file.name, "its byte order is not little-endian")

    def storage(identity: Any) -> _Storage:
        _, dtype, key, _device, _length = identity
        if type(key) is not str:
            raise ValueError("a storage has no name")
        return _Storage(archive.open(f"{root}/data/{key}"), dtype)

    pickle = archive.open(f"{root}/data.pkl")
    pickle.prepare([(0, pickle.size)])
    value = read_pickle(
        pickle, allow=allow, stand_ins=_STAND_INS, persistent=storage, data_size=file.size
    )
    if not isinstance(value, dict):
        kind = "single tensor" if isinstance(value, Tensor) else type(value).__name__
        raise MismatchError(
            f"{file.name} holds a {kind}, not named weights. Save a state_dict() instead."
        )
    return value


def _view(file: File, dtype: Any, offset: Any, shape: Any, strides: Any, flags: Any) -> Tensor:
    shape, strides, (offset,) = checked_shape(shape), _strides(strides), checked_shape([offset])
    if dtype not in _DTYPES or len(strides) != len(shape):
        raise ValueError("a tensor has an unknown type or layout")
    if flags:
        raise NotImplementedError("a tensor is a lazily negated or conjugated view")
    if 0 in shape:
        return FileTensor(file, 0, dtype, shape)
    itemsize = storage_dtype(dtype).itemsize
    extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    if (offset + extent) * itemsize > file.size:
        raise ValueError("a tensor reaches beyond its storage")
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides))
    if all(
        stride == math.prod(shape[axis + 1 :]) or shape[axis] == 1
        for axis, stride in enumerate(strides)
    ):
        return FileTensor(file, offset * itemsize, dtype, shape)
    flat = FileTensor(file, offset * itemsize, dtype, (extent,))
    return ComputedTensor(dtype, shape, functools.partial(_strided, flat, shape, strides), [flat])


def _strides(strides: Any) -> Shape:
    if type(strides) is not tuple or not all(type(step) is int and step >= 0 for step in strides):
        raise ValueError("a tensor has impossible strides")
    return strides


def _strided(flat: Tensor, shape: Shape, strides: Shape) -> Array:
    data = flat.copy()
    return np.ndarray(shape, data.dtype, data, strides=[step * data.itemsize for step in strides])


def _tensor_v2(
    storage: _Storage,
    offset: Any,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    flags: Any = None,
) -> Tensor:
    return _view(storage.file, storage.dtype, offset, shape, strides, flags)


def _tensor_v3(
    storage: _Storage,
    offset: Any,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    dtype: Any,
    flags: Any = None,
) -> Tensor:
    return _view(storage.file, dtype, offset, shape, strides, flags)


def _device(kind: str, index: int | None = None) -> str:
    return kind[:32] if index is None else f"{kind[:32]}:{index:d}"


_STAND_INS: dict[str, Callable[..., Any] | str] = {
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch.Size": checked_shape,
    "torch.device": _device,
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch.{name}Storage": dtype for name, dtype in STORAGES.items()},
    **{f"torch.{dtype}": dtype for dtype in _DTYPES},
}


class _Archive:
    """The members of an uncompressed zip archive, as files that are read by offset."""

    def __init__(self, file: File) -> None:
        import zipfile

        self.file = file
        try:
            infos = zipfile.ZipFile(_Stream(file)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise file.damaged("it is a zip archive that is cut short or malformed") from error
        if len(infos) > _MAX_MEMBERS:
            raise file.damaged(f"it has more than {_MAX_MEMBERS:,} members")
        self.infos = {info.filename: info for info in infos}
        self._opened: dict[str, File] = {}

    def open(self, name: str) -> File:
        if name not in self._opened:
            self._opened[name] = self._find(name)
        return self._opened[name]

    def _find(self, name: str) -> File:
        info = self.infos.get(name)
        if info is None:
            raise self.file.damaged(f"it has no member {name[:100]!r}")
        if info.compress_type or info.flag_bits & 1:
            cause = f"its member {name!r} is compressed or encrypted, which torch.save never does"
            raise unsupported(self.file.name, cause, "Use the original file.")
        header = self.file.read(info.header_offset, _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if magic != b"PK\x03\x04" or start + info.file_size > self.file.size:
            raise self.file.damaged(f"its member {name!r} is not where its directory says")
        return _Member(self.file, name, start, info.file_size, info.CRC)


class _Member(File):
    def __init__(self, file: File, member: str, start: int, size: int, crc: int) -> None:
        self.name = file.name
        self.size = size
        self._file = file
        self._member = member
        self._start = start
        self._unchecked_crc = crc  # PyTorch writes 0 when it is told to skip checksums.

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.read_into(self._start + offset, buffer)

    def prepare(self, spans: Iterable[Span]) -> None:
        import zlib

        if not self._unchecked_crc:
            return self._file.prepare((self._start + a, self._start + b) for a, b in spans)
        self._file.prepare([(self._start, self._start + self.size)])
        crc, scratch = 0, memoryview(bytearray(min(_CHECK_BYTES, self.size)))
        for offset in range(0, self.size, _CHECK_BYTES):
            part = scratch[: self.size - offset]
            self.read_into(offset, part)
            crc = zlib.crc32(part, crc)
        if crc != self._unchecked_crc:
            raise self.damaged(f"its member {self._member!r} does not match its checksum")
        self._unchecked_crc = 0


class _Stream(io.RawIOBase):
    """What `zipfile` needs to read the directory."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._at = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + (0, self._at, self._file.size)[whence]
        if target < 0:
            raise OSError("a seek leads before the start")
        self._at = target
        return target

    def read(self, size: int = -1) -> Any:
        rest = max(self._file.size - self._at, 0)
        size = rest if size < 0 else min(size, rest)
        if size > _MAX_DIRECTORY_BYTES:
            raise self._file.damaged(f"its directory has more than {_MAX_DIRECTORY_BYTES:,} bytes")
        self._at += size
        return self._file.read(self._at - size, size) if size else b""
