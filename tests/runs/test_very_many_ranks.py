"""A checkpoint may have more ranks than a process may have open files."""

import contextlib
import io

import numpy as np
import pytest

import ppckpt
from ppckpt.cli import main
from ppckpt.concurrency import collector_paused
from ppckpt.formats.manifest import Manifest, dump_manifest
from ppckpt.formats.paddle_pickle import state_dict_layout
from ppckpt.formats.pickles.encoder import encode
from ppckpt.formats.pickles.indexed import write_indexed
from ppckpt.tensors.pieces import ShardedTensor
from ppckpt.tensors.regions import Region

resource = pytest.importorskip("resource")

RANKS = 1100
SAVE_ID = "0123456789abcdef-1"
WHOLE = np.arange(2 * RANKS, dtype="float32").reshape(RANKS, 2)


@pytest.fixture
def run(tmp_path):
    values = {".pdparams": state_dict_layout({}, {})}
    values |= {f".pdrank{rank}": {"shards": [WHOLE[rank : rank + 1]]} for rank in range(RANKS)}
    members = {}
    (tmp_path / "run").mkdir()
    for suffix, value in values.items():
        output = io.BytesIO()
        members[suffix] = write_indexed(output, encode(value, suffix), SAVE_ID, {"sharded": True})
        (tmp_path / "run" / f"latest{suffix}").write_bytes(output.getvalue())
    regions = tuple(Region((rank, 0), (1, 2), None) for rank in range(RANKS))
    ranks, positions = tuple(range(RANKS)), (0,) * RANKS
    tensor = ShardedTensor(("weights", "w"), "w", "float32", WHOLE.shape, ranks, positions, regions)
    manifest = Manifest(SAVE_ID, 1, 0.0, 1, {}, RANKS, members, (tensor,))
    (tmp_path / "run" / "latest.manifest.json").write_bytes(dump_manifest(manifest))
    return tmp_path / "run"


@contextlib.contextmanager
def usual_limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_it_is_read_under_the_usual_limit(run, tmp_path):
    with usual_limit():
        np.testing.assert_array_equal(ppckpt.open_checkpoint(run).weights()["w"], WHOLE)
        assert main(["verify", str(run)]) == 0
        assert main(["convert", str(run), str(tmp_path / "whole.pdparams")]) == 0


def test_a_checkpoint_that_is_dropped_closes_its_files_at_once(run):
    with usual_limit(), collector_paused():
        for _ in range(5):
            np.testing.assert_array_equal(ppckpt.open_checkpoint(run).weights()["w"], WHOLE)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_late_ranks_file_that_changes_after_its_check_is_not_read(run, change):
    checkpoint, last = ppckpt.open_checkpoint(run), run / f"latest.pdrank{RANKS - 1}"
    checkpoint.weights()
    last.unlink()
    if change == "replaced":
        (run / "latest.pdrank5").rename(last)
    with pytest.raises(ppckpt.CorruptCheckpointError, match=last.name):
        checkpoint.weights()
