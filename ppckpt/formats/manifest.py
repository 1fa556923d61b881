"""The manifest: which files make up a checkpoint, and where it stands in its run."""

import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ppckpt.concurrency import collector_paused
from ppckpt.errors import CorruptCheckpointError, SaveError
from ppckpt.formats import packed
from ppckpt.formats.checksums import digest
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.formats.pickles.indexed import FORMAT_VERSION, Fingerprint, check_version, checked_dtype
from ppckpt.tensors import Shape, on_axis, resized
from ppckpt.tensors.interleaving import Interleaving
from ppckpt.tensors.pieces import ShardedTensor
from ppckpt.tensors.regions import Region, cover_flaw

NEWEST_VERSION = 3
MAX_BYTES = 256 << 20  # No release reads a larger one.
# Up to this many pieces are listed one by one, as older releases need. That takes a few MB.
_MAX_LISTED_PIECES = 100_000
SAVE_ID = re.compile(r"[0-9a-f]{16}-\d{1,12}")
MEMBER_SUFFIX = re.compile(r"\.(pdparams|pdopt|states|pdstates|pdema|pdrank\d{1,9})")
_KEY_TYPES = {"weights": [str], "extras": [str, str], "optimizer": [int, str, str]}


@dataclass(frozen=True)
class Manifest:
    """The content of `NAME.manifest.json`. docs/format.md describes each field."""

    save_id: str
    sequence: int  # Its place in the directory's commit order.
    created: float
    step: int | None
    metrics: dict[str, float] = field(compare=False)  # NaN would make it differ from itself.
    world_size: int
    members: dict[str, Fingerprint]  # By suffix, so that a renamed set still verifies.
    sharded: tuple[ShardedTensor, ...] = ()
    frozen: Fingerprint | None = None  # Of the run's file that has the rest of the weights.
    # What runs/ records about the save's place in its run. The first release ignores it.
    notes: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def version(self) -> int:
        """The oldest format that can hold this manifest, so that the most releases read it."""
        if any(tensor.interleaving or _is_packed(tensor) for tensor in self.sharded):
            return 3
        return 2 if self.frozen or any(_only_axis(tensor) is None for tensor in self.sharded) else 1

    @property
    def size(self) -> int:
        return sum(fingerprint.size for fingerprint in self.members.values())


def dump_checksummed(fields: dict[str, Any]) -> bytes:
    """A JSON object, one field a line, whose first line is the checksum of the others."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    body = (",\n".join(lines) + "\n}\n").encode()
    return _checksum_line(body) + body


def parse_checksummed(data: bytes, name: str, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Raises `ValueError` for any damage."""
    data = data.replace(b"\r\n", b"\n")  # Git and FTP clients do this to text files.
    _, _, body = data.partition(b"\n")
    if data != _checksum_line(body) + body:
        raise ValueError("it does not match its checksum")
    fields = json.loads(data)
    check_version(fields["version"], name, newest)
    return fields


def _checksum_line(body: bytes) -> bytes:
    return f'{{"checksum": "{digest(body)}",\n'.encode()


@collector_paused()
def dump_manifest(manifest: Manifest) -> bytes:
    version = manifest.version
    dump_shards = _dump_format_1_shards if version == 1 else _dump_splits_and_shards
    data = dump_checksummed(
        {
            "version": version,
            "save": manifest.save_id,
            "sequence": manifest.sequence,
            "created": manifest.created,
            "step": manifest.step,
            # JSON has no NaN or infinity.
            "metrics": {k: v if math.isfinite(v) else str(v) for k, v in manifest.metrics.items()},
            "world_size": manifest.world_size,
            "members": {
                suffix: fingerprint._asdict() for suffix, fingerprint in manifest.members.items()
            },
            "notes": manifest.notes,
            **({"frozen": manifest.frozen._asdict()} if manifest.frozen else {}),
            **dump_shards(manifest.sharded),
        }
    )
    if len(data) > MAX_BYTES:
        raise SaveError(
            f"its manifest would have {len(data):,} bytes, and a reader takes only {MAX_BYTES:,}. "
            "Split the state into fewer pieces, or save it as several checkpoints"
        )
    return data


@collector_paused()
def parse_manifest(data: bytes, name: str) -> Manifest:
    try:
        fields = parse_checksummed(data, name, NEWEST_VERSION)
        for suffix in fields["members"]:
            if not MEMBER_SUFFIX.fullmatch(suffix):
                raise ValueError(f"it names {suffix!r}, which is not a file of this checkpoint")
        if not SAVE_ID.fullmatch(fields["save"]):
            raise ValueError("its save id is not one, and may point outside its directory")
        return Manifest(
            fields["save"],
            _count(fields["sequence"]),
            float(fields["created"]),
            None if fields["step"] is None else _count(fields["step"]),
            {key: float(value) for key, value in fields["metrics"].items()},
            _count(fields["world_size"]),
            {
                suffix: Fingerprint(_count(fingerprint["size"]), str(fingerprint["digest"]))
                for suffix, fingerprint in fields["members"].items()
            },
            tuple(_parse_shards(fields, name)),
            frozen=_parse_frozen(**fields["frozen"]) if "frozen" in fields else None,
            notes=dict(fields.get("notes", {})),
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        cause = e if type(e) is ValueError else "it is malformed"
        raise CorruptCheckpointError(
            f"{name} is damaged: {cause}. Copy it again or use another checkpoint. An unsharded "
            "checkpoint also opens with its manifest removed."
        ) from e


def _parse_frozen(size: Any, digest: Any) -> Fingerprint:
    if not re.fullmatch(r"[0-9a-f]{16}", digest):
        raise ValueError("the hash of its frozen weights is not one")
    return Fingerprint(_count(size), digest)


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _only_axis(tensor: ShardedTensor) -> int | None:
    """The axis by which format 1 can describe the pieces, if there is one."""
    return None if tensor.fixed_layout else _cut_axis(tensor.shape, tensor.regions)


@functools.lru_cache(maxsize=64)
def _cut_axis(shape: Shape, regions: Sequence[Region]) -> int | None:
    if not shape or any(region.flat for region in regions):
        return None
    if not regions:
        return shape.index(0)
    axes = [a for a, length in enumerate(shape) if any(r.shape[a] < length for r in regions)]
    if len(axes) > 1:
        return None
    return axes[0] if axes else 0


def _common_fields(tensor: ShardedTensor) -> dict[str, Any]:
    return {"key": tensor.key, "name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape}


def _dump_format_1_shards(tensors: tuple[ShardedTensor, ...]) -> dict[str, Any]:
    entries = []
    for tensor in tensors:
        axis = _only_axis(tensor) or 0
        parts = [
            (rank, position, region.offset[axis], region.shape[axis])
            for rank, position, region in zip(tensor.ranks, tensor.positions, tensor.regions)
        ]
        entries.append(_common_fields(tensor) | {"axis": axis, "parts": parts})
    return {"sharded": entries}


def _is_packed(tensor: ShardedTensor) -> bool:
    return isinstance(tensor.regions, packed.Packed)


def packed_if_large(tensors: tuple[ShardedTensor, ...]) -> tuple[ShardedTensor, ...]:
    """Pack the tensors' lists of pieces, if listing them would make a large manifest."""
    if sum(len(tensor.regions) for tensor in tensors) <= _MAX_LISTED_PIECES:
        return tensors
    pack_regions = functools.cache(packed.pack_regions)

    def pack(tensor: ShardedTensor) -> ShardedTensor:
        return replace(
            tensor,
            ranks=packed.pack_counts(tensor.ranks),
            positions=packed.pack_counts(tensor.positions),
            regions=pack_regions(tensor.regions, tensor.shape),
        )

    return tuple(pack(tensor) if len(tensor.regions) > 1 else tensor for tensor in tensors)


def _dump_splits_and_shards(tensors: tuple[ShardedTensor, ...]) -> dict[str, Any]:
    """The fields of formats 2 and 3. Tensors that are cut alike share one entry of `splits`."""
    splits: dict[Sequence[Region], int] = {}
    entries = []
    for tensor in tensors:
        entry = _common_fields(tensor)
        entry["split"] = splits.setdefault(tensor.regions, len(splits))
        entry["ranks"], entry["positions"] = _dump_list(tensor.ranks), _dump_list(tensor.positions)
        if tensor.fixed_layout:
            entry["fused"] = tensor.fixed_layout
        if tensor.interleaving:
            entry["interleaving"] = tensor.interleaving._asdict()
        entries.append(entry)
    return {"splits": list(map(_dump_list, splits)), "sharded": entries}


def _dump_list(items: Sequence[Any]) -> Any:
    if isinstance(items, packed.Packed):
        return {"length": len(items), "steps": items.text}
    return items


def _parse_shards(fields: dict[str, Any], file_name: str) -> Iterator[ShardedTensor]:
    @functools.cache
    def split(index: int, shape: Shape) -> Sequence[Region]:
        stored = fields["splits"][index]
        if isinstance(stored, dict):
            length = _count(stored["length"])
            return packed.regions_in(str(stored["steps"]), length, shape, file_name)
        return _covering(shape, tuple(_region(*region) for region in stored))

    def counts(stored: Any) -> Sequence[int]:
        if isinstance(stored, dict):
            return packed.counts_in(str(stored["steps"]), _count(stored["length"]), file_name)
        return _counts(stored)

    ranks: Sequence[int]
    positions: Sequence[int]
    regions: Sequence[Region]
    for entry in fields["sharded"]:
        key, name, shape = entry["key"], str(entry["name"]), checked_shape(entry["shape"])
        if [type(item) for item in key[1:]] != _KEY_TYPES[key[0]]:
            raise ValueError("a sharded tensor has a malformed key")
        if fields["version"] == 1:
            columns = zip(*entry["parts"], strict=True) if entry["parts"] else [()] * 4
            ranks, positions, offsets, lengths = map(_counts, columns)
            regions = _regions_along(shape, _count(entry["axis"]), offsets, lengths)
        else:
            ranks, positions = counts(entry["ranks"]), counts(entry["positions"])
            regions = split(_count(entry["split"]), shape)
        is_listed = isinstance(ranks, tuple)
        has_repeats = is_listed and len(set(zip(ranks, positions))) < len(ranks)
        if has_repeats or not len(ranks) == len(positions) == len(regions):
            raise ValueError(f"a shard of {name} is listed twice, or not at all")
        yield ShardedTensor(
            tuple(key),
            name,
            checked_dtype(entry["dtype"]),
            shape,
            ranks,
            positions,
            regions,
            str(entry.get("fused", "")) or None,
            _interleaving(shape, **entry["interleaving"]) if "interleaving" in entry else None,
        )


def _covering(shape: Shape, regions: tuple[Region, ...]) -> tuple[Region, ...]:
    if flaw := cover_flaw(shape, regions):
        raise ValueError(f"the shards of a tensor of shape {list(shape)} do not fit: {flaw}")
    return regions


def _interleaving(shape: Shape, axis: Any, runs: Any) -> Interleaving:
    found = Interleaving(_count(axis), tuple((_count(start), _count(n)) for start, n in runs))
    if not found.covers(shape[axis]):
        raise ValueError("the parts of a fused weight do not fit")
    return found


def _counts(values: Any) -> tuple[int, ...]:
    if set(map(type, values)) - {int} or min(values, default=0) < 0:
        raise ValueError("the place of a shard is not a list of counts")
    return tuple(values)


def _region(offset: Any, shape: Any, flat: Any) -> Region:
    start, stop = _counts(flat or (0, 0))
    return Region(_counts(offset), _counts(shape), None if flat is None else (start, stop))


@functools.lru_cache(maxsize=64)
def _regions_along(shape: Shape, axis: int, offsets: Shape, lengths: Shape) -> tuple[Region, ...]:
    if axis >= len(shape):
        raise ValueError("a tensor is split on an axis that it lacks")
    regions = tuple(
        Region(on_axis(len(shape), axis, offset), resized(shape, axis, length))
        for offset, length in zip(offsets, lengths)
    )
    return _covering(shape, regions)
