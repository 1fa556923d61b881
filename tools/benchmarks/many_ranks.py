"""What grows with the number of ranks, simulated in one process with Llama-70B's shapes.

    python -m benchmarks.many_ranks 128    # in tools/: the degree of sharding, here for 8,192 ranks

Rank 0 is a real Writer on a real directory. The other ranks' receipts are real too, but no file
holds any weights, so a rank's plan of a restore does not include opening the files that it reads.
The times are those of the processor.
"""

import functools
import math
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import report
from benchmarks.timing import Results, Setup, Trial, extra_memory_mb, interleaved
from ppckpt.concurrency import collector_paused
from ppckpt.formats.manifest import parse_manifest
from ppckpt.formats.pickles.encoder import encode
from ppckpt.formats.pickles.indexed import Fingerprint
from ppckpt.projects import layouts
from ppckpt.runs.retention import Keep
from ppckpt.save import receipts
from ppckpt.save.draft import Draft, Member
from ppckpt.save.writer import Writer
from ppckpt.storage import locate
from ppckpt.storage.local import LocalStorage
from ppckpt.storage.memory import MemoryFile
from ppckpt.tensors import FileTensor, Shape, on_axis, regions, resized, storage_dtype
from ppckpt.tensors.pieces import Piece, TensorKey
from ppckpt.tensors.regions import Region, parts_to_write

TENSOR, PIPELINE, SHARDING = 8, 8, 128
BLOCKS, WIDTH, HIDDEN, KEYS, WORDS = 80, 8192, 28672, 1024, 128256
# Each weight of a block, with its shape and the axis that tensor parallelism splits.
BLOCK: dict[str, tuple[Shape, int | None]] = {
    "input_layernorm": ((WIDTH,), None),
    "q_proj": ((WIDTH, WIDTH), 1),
    "k_proj": ((WIDTH, KEYS), 1),
    "v_proj": ((WIDTH, KEYS), 1),
    "o_proj": ((WIDTH, WIDTH), 0),
    "post_attention_layernorm": ((WIDTH,), None),
    "gate_proj": ((WIDTH, HIDDEN), 1),
    "up_proj": ((WIDTH, HIDDEN), 1),
    "down_proj": ((HIDDEN, WIDTH), 0),
}
SLOTS = ("master", "moment1", "moment2")
COUNTERS = ("beta1_pow_acc", "beta2_pow_acc")
BUFFER_VALUES = 128 << 20  # Sharding V2's buffers have 256 MB of bfloat16.


class Held(NamedTuple):
    """A rank's part of a tensor, and its place among the ranks that hold the same."""

    key: TensorKey
    dtype: str
    shape: Shape
    region: Region
    turn: int
    replicas: int


def _weights(stage: int) -> Iterator[tuple[str, Shape, int | None]]:
    if stage == 0:
        yield "embed_tokens.weight", (WORDS, WIDTH), 0
    for block in range(BLOCKS * stage // PIPELINE, BLOCKS * (stage + 1) // PIPELINE):
        for name, (shape, axis) in BLOCK.items():
            yield f"layers.{block}.{name}.weight", shape, axis
    if stage == PIPELINE - 1:
        yield "norm.weight", (WIDTH,), None
        yield "lm_head.weight", (WIDTH, WORDS), 1


@functools.cache
def _buffers(stage: int, part: int) -> list[list[tuple[str, Shape, Region]]]:
    """A tensor-parallel rank's slices of the weights, grouped as sharding V2 groups them."""
    buffers: list[list[tuple[str, Shape, Region]]] = [[]]
    for key, shape, axis in _weights(stage):
        region = Region.all_of(shape)
        if axis is not None:
            length = shape[axis] // TENSOR
            region = Region(on_axis(len(shape), axis, part * length), resized(shape, axis, length))
        if sum(each.size for _, _, each in buffers[-1]) >= BUFFER_VALUES:
            buffers.append([])
        buffers[-1].append((key, shape, region))
    return buffers


def held_by(rank: int, sharding: int) -> Iterator[Held]:
    stage, shard, part = rank // TENSOR // sharding, rank // TENSOR % sharding, rank % TENSOR
    for buffer in _buffers(stage, part):
        length = math.ceil(sum(region.size for _, _, region in buffer) / sharding)
        start = shard * length
        for key, shape, region in buffer:
            turn, copies = (part, TENSOR) if region.shape == shape else (0, 1)
            replicas = sharding * copies
            yield Held(("weights", key), "bfloat16", shape, region, shard * copies + turn, replicas)
            first, last = max(start, 0), min(start + length, region.size)
            start -= region.size
            if first >= last:
                continue
            flat = region._replace(flat=(first, last))
            for slot in SLOTS:
                yield Held(("optimizer", 0, key, slot), "float32", shape, flat, turn, copies)
            for slot in COUNTERS if first == 0 and not any(region.offset) else ():
                one = Region.all_of((1,))
                yield Held(("optimizer", 0, key, slot), "float32", (1,), one, turn, copies)


def _pieces(rank: int, sharding: int) -> Iterator[Piece]:
    for key, dtype, shape, region, turn, replicas in held_by(rank, sharding):
        turn += zlib.crc32(repr(key).encode())
        itemsize = storage_dtype(dtype).itemsize
        for part in parts_to_write(shape, region, itemsize, turn, replicas, in_strips=False):
            yield Piece(key, "w", dtype, shape, part)


def _write_unsynced(_: LocalStorage, path: str, data: bytes) -> None:
    """Real ranks sync at the same time. One process would take minutes to do it for each."""
    Path(path).write_bytes(data)


class SimulatedJob:
    """`stage` does what the other ranks do for the next save, and `save` what rank 0 does."""

    def __init__(self, run: Path, sharding: int) -> None:
        self.run, self.sharding, self.ranks = run, sharding, TENSOR * PIPELINE * sharding
        self.writer = Writer(locate(run), Keep(last=2), world_size=self.ranks)
        self._step = 0
        members = dict.fromkeys([".pdparams", ".pdrank0"], Member(encode({}, "nothing"), {}))
        self._draft = Draft([], 0, members=members, pieces=list(_pieces(0, sharding)))
        self._reports = [
            receipts.report_of(
                Draft([], 0, pieces=list(_pieces(rank, sharding))),
                {layouts.rank_suffix(rank): Fingerprint(0, f"{rank:016x}")},
            )
            for rank in range(1, self.ranks)
        ]

    @property
    def _save_id(self) -> str:
        return f"{0:016x}-{self._step}"

    def stage(self) -> None:
        self._step += 1
        name = f"step-{self._step}"
        self._draft = replace(self._draft, names=[name], step=self._step)
        staging = layouts.staging_folder(self.writer.directory, self._save_id)
        Path(staging.path).mkdir(parents=True)
        with mock.patch.multiple(LocalStorage, replace=_write_unsynced, make_dirs=lambda *_: None):
            for rank, (receipt, details) in enumerate(self._reports, 1):
                receipt = replace(receipt, names=[name], step=self._step)
                receipts.send_receipt(staging, rank, receipt, details)
                Path(staging.path, name + layouts.rank_suffix(rank)).touch()

    def save(self) -> None:
        with collector_paused():
            self.writer.write(self._draft, self._save_id, time.perf_counter())

    def manifest(self) -> bytes:
        return (self.run / f"step-{self._step}{layouts.MANIFEST}").read_bytes()

    def plan_restore(self, rank: int) -> int:
        """Find the bytes that a rank would read, and return how many they are."""
        file, total = MemoryFile("rank", b""), 0
        with collector_paused():
            stored = {t.key: t for t in parse_manifest(self.manifest(), "manifest").sharded}
            for held in held_by(rank, self.sharding):
                whole = stored[held.key].joined(lambda _, __, *form: FileTensor(file, 0, *form))
                spans = held.region.read_from(whole).spans()
                total += sum(stop - start for _, (start, stop) in spans)
        return total


def _forget_regions() -> None:
    """A rank that restores is another process."""
    for value in vars(regions).values():
        getattr(value, "cache_clear", int)()


def many_ranks(setup: Setup, sharding: int = SHARDING) -> Results:
    job, clock = SimulatedJob(setup.folder / "many_ranks", sharding), time.process_time
    job.stage()
    started = clock()
    first_mb = extra_memory_mb(job.save)
    first = (clock() - started) * 1000
    plan = functools.partial(job.plan_restore, job.ranks - 1)
    trials = {
        "a later save, on rank 0": Trial(job.save, job.stage, clock=clock),
        "a rank's plan of a restore": Trial(plan, _forget_regions, clock=clock),
    }
    results = interleaved(trials, setup.rounds)
    job.stage()
    results["a later save's extra memory, MB"] = [extra_memory_mb(job.save)]
    results["the first save, on rank 0"] = [first]
    results["the first save's extra memory, MB"] = [first_mb]
    results["the manifest, MB"] = [len(job.manifest()) / 1e6]
    job.writer.release()
    return {f"{job.ranks:,} ranks: {label}": samples for label, samples in results.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        quick = Setup("ranks", Path(temporary), 1, sys.executable)
        print(report.table("ranks", many_ranks(quick, int(sys.argv[1]))))
