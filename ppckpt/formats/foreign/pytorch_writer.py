"""Writes a state dict as `torch.save` does, in a form that `weights_only=True` accepts."""

import io
import math
import pickle as op
import zipfile
from collections.abc import Mapping
from typing import Any

from ppckpt.errors import SaveError
from ppckpt.formats.foreign.pytorch import STORAGES
from ppckpt.formats.pickles.encoder import text
from ppckpt.storage import Writable
from ppckpt.tensors import Tensor, bytes_of

_ROOT = "archive"
_STORAGE_CLASSES = {dtype: f"{name}Storage" for name, dtype in STORAGES.items()}


def write_torch(output: Writable, tensors: Mapping[str, Tensor]) -> None:
    """Stream verified tensors. Each gets a storage of its own, named by its position."""
    items = [
        text(key) + _rebuild_call(key, tensor, str(position))
        for position, (key, tensor) in enumerate(tensors.items())
    ]
    pickle = op.PROTO + b"\x02" + op.EMPTY_DICT + op.MARK + b"".join(items) + op.SETITEMS + op.STOP
    with zipfile.ZipFile(_Stream(output), "w") as archive:
        for name, data in (("data.pkl", pickle), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"{_ROOT}/{name}"), data)
        for position, tensor in enumerate(tensors.values()):
            member = zipfile.ZipInfo(f"{_ROOT}/data/{position}")
            member.file_size = tensor.nbytes  # Tells zipfile whether it needs 64 bits.
            with archive.open(member, "w") as file:
                for chunk in tensor.chunks():
                    file.write(bytes_of(chunk))


def _rebuild_call(key: str, tensor: Tensor, storage_name: str) -> bytes:
    """Return the opcodes with which PyTorch pickles a contiguous tensor on the CPU."""
    if tensor.dtype in _STORAGE_CLASSES:
        function, dtype = "_rebuild_tensor_v2", b""
        storage_class, length = _global("torch", _STORAGE_CLASSES[tensor.dtype]), tensor.size
    elif tensor.dtype.startswith(("float8", "uint")):  # Newer types have no class of storage.
        function, dtype = "_rebuild_tensor_v3", _global("torch", tensor.dtype)
        storage_class, length = _global("torch.storage", "UntypedStorage"), tensor.nbytes
    else:
        raise SaveError(f"PyTorch cannot hold {key!r} ({tensor.dtype}). Leave it out.")
    shape = tensor.shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    arguments = _tuple(
        _tuple(text("storage"), storage_class, text(storage_name), text("cpu"), _integer(length)),
        op.BINPERSID,
        _integer(0),  # The offset.
        _tuple(*map(_integer, shape)),
        _tuple(*map(_integer, strides)),
        op.NEWFALSE,  # requires_grad
        _global("collections", "OrderedDict") + op.EMPTY_TUPLE + op.REDUCE,  # The hooks.
        dtype,
    )
    return _global("torch._utils", function) + arguments + op.REDUCE


def _global(module: str, name: str) -> bytes:
    return op.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return op.MARK + b"".join(items) + op.TUPLE


def _integer(value: int) -> bytes:
    return op.LONG1 + b"\x08" + value.to_bytes(8, "little")


class _Stream(io.RawIOBase):
    """What `zipfile` needs to write to an output that cannot seek."""

    def __init__(self, output: Writable) -> None:
        self._output = output

    def write(self, data: Any) -> int:
        self._output.write(data)
        return len(data)
