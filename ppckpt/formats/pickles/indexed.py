"""Our own pickles: an ordinary one, with a mark and an index that other readers pop and ignore.

    PROTO  "ppckpt" POP  <the value>  "<index><footer>" POP  STOP

docs/format.md describes the index.
"""

import base64
import functools
import io
import json
import math
import pickle as op
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ppckpt.errors import CheckpointError
from ppckpt.formats import checksums
from ppckpt.formats.errors import parsing
from ppckpt.formats.pickles import limits
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.formats.pickles.encoder import ARRAY_END, Encoded, array_header, text
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.storage import File, Writable
from ppckpt.storage.memory import MemoryFile
from ppckpt.tensors import FileTensor, Shape, bytes_of, storage_dtype, verify
from ppckpt.tensors.lazy import ITEM_SIZES, item_size
from ppckpt.tensors.trees import tensors_in

FORMAT_VERSION = 1

# One mark at each end: no single fault makes our file look like another program's.
_HEAD = text("ppckpt") + op.POP
_TAIL = b"ppckpt-index" + op.POP + op.STOP
_FOOTER = re.compile(rb"([0-9a-f]{16})([0-9a-f]{16})" + re.escape(_TAIL))
_FOOTER_BYTES = 32 + len(_TAIL)
_MAX_INDEX_BYTES = 256 << 20
_MAX_BLOCK_BYTES = 64 << 20
_TENSOR_REFERENCE = op.NONE + op.BINPERSID
_MANY_TENSORS = 128  # Fewer do not pay for compiling `_plain_outline`.
_MAX_PLAIN_BYTES = 32 << 20
_GATHER_BYTES = 64 << 10  # A smaller tensor costs less to copy than to write by itself.


class Fingerprint(NamedTuple):
    """What a manifest records of a file. The digest covers the index, which covers the rest."""

    size: int
    digest: str


def check_version(version: Any, name: str, newest: int = FORMAT_VERSION) -> None:
    if type(version) is int and version > newest:
        raise CheckpointError(
            f"{name} has format version {version}, and this ppckpt reads up to "
            f"{newest}. Upgrade ppckpt."
        )


def write_indexed(
    output: Writable, encoded: Encoded, save_id: str, meta: Any = None
) -> Fingerprint:
    """Write a pickle without copying large tensors. `meta` is JSON, seen only by ppckpt."""
    writer = checksums.HashingWriter(output, encoded.block_bytes)
    gathered = bytearray(op.PROTO + bytes([encoded.protocol]) + _HEAD)
    written, rows = 0, []
    for opcodes, tensor in zip(encoded.opcodes, encoded.tensors):
        header, nbytes, row = _header_and_index_row(tensor.dtype, tensor.shape)
        gathered += opcodes
        gathered += header
        rows.append(f"[{written + len(gathered)},{row}]")
        if nbytes >= _GATHER_BYTES or len(gathered) >= checksums.BLOCK_BYTES:
            writer.write(memoryview(gathered))
            for chunk in tensor.chunks():
                writer.write(bytes_of(chunk))
            written, gathered = written + len(gathered) + nbytes, bytearray()
        elif tensor.data is not None:
            gathered += tensor.data
        else:
            for chunk in tensor.chunks():
                gathered.extend(chunk)
        gathered += ARRAY_END
    gathered += encoded.opcodes[-1]
    writer.write(memoryview(gathered))
    written += len(gathered)
    outline = _TENSOR_REFERENCE.join(encoded.opcodes) + op.STOP if rows else b""
    index = (  # By hand, because `json` would take longer over the rows than all the rest does.
        f'{{"version":{FORMAT_VERSION},"save":{json.dumps(save_id)},'
        f'"block_bytes":{encoded.block_bytes},"blocks":"{writer.digests()}",'
        f'"tensors":[{",".join(rows)}],"outline":"{base64.b64encode(outline).decode()}",'
        f'"meta":{_compact(meta or {})}}}'
    ).encode()
    if len(index) > _MAX_INDEX_BYTES:
        raise ValueError("the values beside the tensors take too much room; store them as arrays")
    index = op.BINUNICODE + (len(index) + _FOOTER_BYTES - 2).to_bytes(4, "little") + index
    digest = checksums.digest(index)
    output.write(index + f"{written:016x}{digest}".encode() + _TAIL)
    return Fingerprint(written + len(index) + _FOOTER_BYTES, digest)


@functools.lru_cache(maxsize=4096)
def _header_and_index_row(dtype: str, shape: Shape) -> tuple[bytes, int, str]:
    """A tensor's opening opcodes, its size, and its row in the index but for the offset."""
    nbytes = storage_dtype(dtype).itemsize * math.prod(shape)
    return array_header(dtype, shape, nbytes), nbytes, _compact([dtype, shape])[1:-1]


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _footer(file: File) -> re.Match[bytes] | None:
    size = min(file.size, _FOOTER_BYTES)
    return _FOOTER.fullmatch(file.read(file.size - size, size))


def is_marked(file: File) -> bool:
    """Whether ppckpt wrote this file, be it whole or not."""
    return file.read(0, min(file.size, 2 + len(_HEAD)))[2:] == _HEAD or bool(_footer(file))


class PickleFile:
    """A pickle from ppckpt or from any other program. Only ours have a `fingerprint`."""

    def __init__(self, file: File, allow: Collection[str] = ()) -> None:
        self.file: File = checksums.WatchedFile(file)
        self.fingerprint: Fingerprint | None = None
        self.save_id: str | None = None
        self.meta: dict[str, Any] = {}
        self._allow = allow
        self._index_start = 0
        self._index: dict[str, Any] = {}
        if not file.size:
            raise file.damaged("it is empty (0 bytes)")
        if footer := _footer(file):
            self._read_index(file, int(footer[1], 16), footer[2].decode())
        elif is_marked(file):
            raise file.damaged("its end is cut off or changed")

    @functools.cached_property
    def value(self) -> Any:
        """The content, with a lazy `Tensor` in place of each array."""
        if not self._index.get("tensors"):
            self.file.prepare([(0, self._index_start)])
            return read_pickle(self.file, allow=self._allow)
        with parsing(self.file.name, "its index"):
            outline = base64.b64decode(self._index["outline"])
            tensors = iter(self._tensors())
            if len(self._index["tensors"]) >= _MANY_TENSORS and _is_plain(outline):
                return _OutlineUnpickler(outline, tensors).load()
        file = MemoryFile(self.file.name, outline)
        return read_pickle(file, persistent=lambda _: next(tensors), data_size=self.file.size)

    def verify(self) -> None:
        """Check every byte. Another program's file has no checksums, so it only has to parse."""
        if self.fingerprint:
            self.file.prepare([(0, self._index_start)])
        else:
            verify(tensors_in(self.value))

    def _read_index(self, file: File, start: int, digest: str) -> None:
        size = file.size - _FOOTER_BYTES - start
        content = file.read(start, size) if 0 < size <= _MAX_INDEX_BYTES + 5 else b""
        if checksums.digest(content) != digest:
            raise file.damaged("its index does not match its checksum")
        with parsing(self.file.name, "its index"):
            index = json.loads(content[5:])
            check_version(index["version"], self.file.name)
            block_bytes, blocks = index["block_bytes"], index["blocks"]
            if not (
                type(block_bytes) is int
                and 0 < block_bytes <= _MAX_BLOCK_BYTES
                and type(blocks) is str
                and len(blocks) == -(-start // block_bytes) * checksums.DIGEST_CHARS
            ):
                raise ValueError("the blocks do not cover the file")
            self.file = checksums.CheckedFile(file, start, block_bytes, blocks)
            self.save_id, self.meta = str(index["save"]), dict(index["meta"])
        self.fingerprint = Fingerprint(file.size, digest)
        self._index, self._index_start = index, start

    def _tensors(self) -> list[FileTensor]:
        tensors, end, file = [], 0, self.file
        for offset, dtype, lengths in self._index["tensors"]:
            shape, nbytes = _checked_shape_and_size(dtype, *lengths)
            if type(offset) is not int or offset < end:
                raise ValueError("two tensors overlap")
            end = offset + nbytes
            tensors.append(FileTensor(file, offset, dtype, shape))
        if end > self._index_start:
            raise ValueError("a tensor lies outside the file")
        return tensors


def checked_dtype(dtype: Any) -> str:
    if dtype in ITEM_SIZES:
        return dtype
    if re.fullmatch(r"[a-z]+\d*(_e\dm\d(fn|fnuz|fnu)?)?|[<|][SU][1-9]\d*", dtype):
        stored = storage_dtype(dtype)
        if stored.kind in limits.ARRAY_KINDS and stored.itemsize:
            return dtype
    raise ValueError("a tensor has an unknown type")


@functools.lru_cache(maxsize=4096)
def _checked_shape_and_size(dtype: str, *lengths: int) -> tuple[Shape, int]:
    shape = checked_shape(lengths)
    return shape, item_size(checked_dtype(dtype)) * math.prod(shape)


class _OutlineUnpickler(op.Unpickler):
    """Ten times as fast as our reader, and safe only for an outline that `_is_plain`."""

    def __init__(self, outline: bytes, tensors: Iterator[FileTensor]) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(outline)))  # Else a call for each opcode.
        self._tensors = tensors

    def persistent_load(self, _: Any) -> FileTensor:
        return next(self._tensors)


def _is_plain(outline: bytes) -> bool:
    """Whether it has only short strings, numbers, tensors and a few dicts and lists.

    Such a pickle names no class, repeats no value and cannot be deep. State dicts are like this.
    """
    return len(outline) <= _MAX_PLAIN_BYTES and _plain_outline().fullmatch(outline) is not None


@functools.cache
def _plain_outline() -> re.Pattern[bytes]:
    lengths = b"|".join(b"\\x%02x\0\0\0.{%d}" % (length, length) for length in range(160))
    # A string, a tensor with its name, a tensor, None, an integer, a float or a boolean.
    leaf = rb"X(?:%b)|\(X(?:%b)NQt|NQ|N|J.{4}|G.{8}|[\x88\x89]" % (lengths, lengths)
    return re.compile(rb"(?:(?:%b)*(?:[}\]]\(|[ue])){1,%d}\." % (leaf, limits.MAX_DEPTH), re.DOTALL)
