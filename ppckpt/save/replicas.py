"""Checks that the ranks which should hold the same tensors do, since a save keeps only one copy.

Each rank samples a few values of every such tensor, and reports a hash for each group of ranks
that it belongs to. Rank 0 reads the samples themselves only where the hashes differ.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppckpt.errors import SaveError, some_of
from ppckpt.runtime.live import DeviceTensor, LiveTensor
from ppckpt.runtime.parallel.shares import RankSet, Share, hybrid_groups, peers_across
from ppckpt.runtime.state import State, display_key
from ppckpt.save.draft import Sample, Samples
from ppckpt.tensors import Array, storage_dtype
from ppckpt.tensors.casts import as_numbers
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import TensorKey

_SAMPLED_VALUES = 16
_MAX_COMPARISONS = 8  # Of each kind of group. Thousands of ranks would only repeat the finding.
_DRIFT = 0.01  # Rounding on a device does not take replicas further apart than this.
_DATA, _TENSOR = "data", "tensor"

# What a sample's tensor is, which says how grave a difference is.
_SYNCHRONIZED = "synchronized"  # It is trained under a wrapper, which takes it to be a replica.
_PARAMETER = "parameter"
_BUFFER = "buffer"


class _Watched(NamedTuple):
    group: str
    key: str
    role: str
    live: LiveTensor | None  # None if each rank may have its own values, as of statistics.


class ReplicaSampler:
    """Samples one rank's replicated tensors, for as long as the job's structure stays the same."""

    def __init__(self, state: State) -> None:
        self._watched = list(_watched_tensors(state)) if state.ranks.world_size > 1 else []
        self._count = 0

    def take(self) -> Samples:
        self._count += 1
        # A device's tensors are fetched once more for this, so only at saves 1, 2, 4, 8 and so on.
        reads_devices = self._count.bit_count() == 1
        values_of = functools.cache(functools.partial(_values_of, reads_devices=reads_devices))
        samples: Samples = {}
        for group, key, role, live in self._watched:
            dtype, values = (live.dtype, values_of(live)) if live else ("", "")
            samples.setdefault(group, {})[key] = Sample(role, dtype, values)
        return samples


def _values_of(live: LiveTensor, *, reads_devices: bool) -> str:
    source = live.source()
    if isinstance(source, DeviceTensor) and not reads_devices:
        return ""
    step = live.size // _SAMPLED_VALUES | 1  # An odd step does not stay in one column.
    return source.values().reshape(-1)[::step].tobytes().hex()


def _watched_tensors(state: State) -> Iterator[_Watched]:
    groups, rank = hybrid_groups(), state.ranks.rank
    tensor_group = tuple(groups.get_model_parallel_group().ranks) if groups else (rank,)
    frozen = {("weights", key) for key in state.frozen_keys()}
    for key, live in state.tensors.items():
        share = live.share or Share.of_all(live.shape)
        if share.is_declared or share.current or not share.region.size or rank not in share.writers:
            continue
        name, role = without_rank(display_key(key)), _role(state, key, live, key in frozen)
        data_group = share.among(peers_across(tensor_group)).writers
        if len(data_group) > 1:
            yield _Watched(_name(_DATA, data_group), name, role, None if role == _BUFFER else live)
        if len(same_data := share.among(tensor_group).writers) > 1:
            is_float = "float" in live.dtype
            yield _Watched(_name(_TENSOR, same_data), name, role, live if is_float else None)


def _role(state: State, key: TensorKey, live: LiveTensor, is_frozen: bool) -> str:
    # BatchNorm's statistics are frozen parameters to Paddle, and in a Program nothing marks them.
    if not live.is_parameter or key[-1].endswith(("_mean", "_variance")):
        return _BUFFER
    if state.program is not None:
        return _BUFFER if is_frozen else _PARAMETER
    is_trained = key[0] == "weights" and not is_frozen
    return _SYNCHRONIZED if is_trained and state.model.wrappers else _PARAMETER


def _name(kind: str, ranks: RankSet) -> str:
    return f"{kind} {ranks[0]} {ranks[1]} {ranks[-1]} {len(ranks)}"


def compare(
    hashes_by_rank: Sequence[Mapping[str, str]], samples_of: Callable[[int], Samples]
) -> list[str]:
    """Return warnings of replicas that differ. Raise SaveError if the save would lose weights."""
    samples_of = functools.cache(samples_of)
    warnings = []
    for kind in (_DATA, _TENSOR):
        differing: dict[str, None] = {}
        for group, first, rank in itertools.islice(_pairs(hashes_by_rank, kind), _MAX_COMPARISONS):
            kept = samples_of(first).get(group, {})
            keys = _differing_keys(kept, samples_of(rank)[group], kind, (first, rank))
            differing |= dict.fromkeys(keys)
        if differing:
            warnings.append(
                f"{some_of(differing)} differs between {kind}-parallel ranks, and nothing says "
                "that it is split, so the checkpoint holds one copy and a resume will not be "
                f"exact. {_ADVICE[kind]}"
            )
    return warnings


_ADVICE = {
    _DATA: "Keep it equal on the ranks. If each has its own, set its no_sync or declare its Shard.",
    _TENSOR: "Keep it equal on the ranks. If it is split, set its is_distributed and split_axis.",
}


def _pairs(
    hashes_by_rank: Sequence[Mapping[str, str]], kind: str
) -> Iterator[tuple[str, int, int]]:
    """Each group with its first rank, and a rank whose hash is a new one in that group."""
    seen: set[tuple[str, str]] = set()
    for rank, hashes in enumerate(hashes_by_rank):
        for group, checksum in hashes.items():
            if group.startswith(kind) and (group, checksum) not in seen:
                seen.add((group, checksum))
                first = int(group.split()[1])
                if rank != first:
                    yield group, first, rank


def _differing_keys(
    kept: Mapping[str, Sample], other: Mapping[str, Sample], kind: str, ranks: tuple[int, int]
) -> list[str]:
    """The keys of `other` that `kept` does not stand for. Raises for those that must not differ."""
    missing = [key for key in other if key not in kept]
    if lost := [key for key in missing if other[key].role != _BUFFER]:
        raise SaveError(
            f"rank {ranks[1]} has {some_of(lost)} and rank {ranks[0]} does not, and nothing says "
            "that the model is split, so it would be lost. Build the same model on every rank, or "
            "declare a Shard for it"
        )
    changed = [
        key
        for key, sample in other.items()
        if key in kept and sample.values and kept[key].values not in ("", sample.values)
    ]
    unrelated = [key for key in changed if kind == _DATA and _are_unrelated(kept[key], other[key])]
    if unrelated:
        raise SaveError(
            f"ranks {ranks[0]} and {ranks[1]} should be replicas, and have different values of "
            f"{some_of(unrelated)}, so one copy would lose what the other has learned. "
            f"{_ADVICE[_DATA]}"
        )
    return missing + changed


def _are_unrelated(kept: Sample, other: Sample) -> bool:
    if other.role != _SYNCHRONIZED:
        return False
    ours, theirs = _numbers(kept), _numbers(other)
    if ours.shape != theirs.shape:
        return True
    return bool(np.linalg.norm(ours - theirs) > _DRIFT * np.linalg.norm(ours) + 1e-4)


def _numbers(sample: Sample) -> Array:
    stored = np.frombuffer(bytes.fromhex(sample.values), storage_dtype(sample.dtype))
    return as_numbers(stored, sample.dtype).astype(np.complex128)
