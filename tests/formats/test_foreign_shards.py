"""insightface's, fast-reid's and Paddle's own sharded layouts open whole."""

import numpy as np
import pytest
from formats.foreign_files import dump, write_distcp, write_fastreid, write_insightface

from ppckpt import CorruptCheckpointError, open_checkpoint

CLASSES_LAST = np.arange(40, dtype="float32").reshape(4, 10)
CLASSES_FIRST = CLASSES_LAST.T.copy()
HEAD = "dist@fc@rank@00000.w"


def test_insightface_weights_and_velocities_are_joined(tmp_path):
    checkpoint = open_checkpoint(write_insightface(tmp_path, CLASSES_LAST, [4, 4, 2]))
    assert checkpoint.weights().keys() == {"linear_0.w_0", HEAD}
    np.testing.assert_array_equal(checkpoint.weights()[HEAD], CLASSES_LAST)
    np.testing.assert_array_equal(checkpoint.optimizer()[f"{HEAD}_velocity_0"], -CLASSES_LAST)
    assert checkpoint.optimizer()["LR_Scheduler"] == {"last_epoch": 7}
    assert checkpoint.states()["epoch"] == 3


def test_insightface_shards_of_a_larger_run_are_not_picked_up(tmp_path):
    write_insightface(tmp_path, CLASSES_LAST + 100, [4, 4, 2])
    write_insightface(tmp_path, CLASSES_LAST, [5, 5])
    np.testing.assert_array_equal(open_checkpoint(tmp_path).weights()[HEAD], CLASSES_LAST)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_insightface_shard_is_an_error(tmp_path, rank):
    write_insightface(tmp_path, CLASSES_LAST, [4, 4, 2])
    (tmp_path / f"dist@fc@rank@0000{rank}.w.pdparam").unlink()
    with pytest.raises(CorruptCheckpointError, match=f"rank@0000{rank}"):
        open_checkpoint(tmp_path)


def test_insightface_shards_must_add_up_to_the_class_count(tmp_path):
    write_insightface(tmp_path, CLASSES_LAST, [4, 4, 2])
    dump(tmp_path / "dist@fc@rank@00002.w.pdparam", CLASSES_LAST[:, :3].copy())
    with pytest.raises(CorruptCheckpointError, match="11 classes, not 10"):
        open_checkpoint(tmp_path)


def test_an_insightface_run_means_its_newest_finished_epoch(tmp_path, caplog):
    for epoch in (9, 10, 11):
        write_insightface(tmp_path / str(epoch), CLASSES_LAST + epoch, [5, 5], meta=epoch < 11)
    np.testing.assert_array_equal(open_checkpoint(tmp_path).weights()[HEAD], CLASSES_LAST + 10)
    assert "unfinished" in caplog.text


def test_any_fastreid_rank_names_the_whole_classifier_of_its_epoch(tmp_path):
    for epoch in (0, 1):
        write_fastreid(tmp_path, CLASSES_FIRST + epoch, [4, 3, 3], epoch)
    newest = open_checkpoint(tmp_path)
    np.testing.assert_array_equal(newest.weights()["weight"], CLASSES_FIRST + 1)
    assert newest.states() == {"lr_sched": {"epoch": 1}}
    first = open_checkpoint(tmp_path / "softmax_weight_0000_rank_02.pth")
    np.testing.assert_array_equal(first.weights()["momentum"], -CLASSES_FIRST)


def test_fastreid_ranks_that_disagree_give_the_epoch_that_all_finished(tmp_path, caplog):
    write_fastreid(tmp_path, CLASSES_FIRST, [4, 3, 3], 0)
    write_fastreid(tmp_path, CLASSES_FIRST + 1, [4, 3, 3], 1, ranks=[0, 1])
    np.testing.assert_array_equal(open_checkpoint(tmp_path).weights()["weight"], CLASSES_FIRST)
    assert "disagree" in caplog.text
    with pytest.raises(CorruptCheckpointError, match="rank 2 has no file for epoch 1"):
        open_checkpoint(tmp_path / "softmax_weight_0001_rank_00.pth")


def test_fastreid_shards_of_a_larger_run_are_not_picked_up(tmp_path):
    write_fastreid(tmp_path, CLASSES_FIRST + 100, [4, 3, 3], 0)
    write_fastreid(tmp_path, CLASSES_FIRST, [5, 5], 0)
    np.testing.assert_array_equal(open_checkpoint(tmp_path).weights()["weight"], CLASSES_FIRST)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_fastreid_rank_is_an_error(tmp_path, rank):
    write_fastreid(tmp_path, CLASSES_FIRST, [4, 3, 3], 0)
    (tmp_path / f"softmax_weight_0000_rank_0{rank}.pth").unlink()
    with pytest.raises(CorruptCheckpointError, match=f"rank {rank}"):
        open_checkpoint(tmp_path)


def test_a_fastreid_pointer_cannot_leave_its_folder(tmp_path):
    write_fastreid(tmp_path, CLASSES_FIRST, [10], 0)
    (tmp_path / "last_weight_00").write_text("../softmax_weight_0000_rank_00.pth")
    with pytest.raises(CorruptCheckpointError, match="own folder"):
        open_checkpoint(tmp_path)


def test_distcp_pieces_on_two_axes_are_joined(tmp_path):
    pieces = [((r, c), CLASSES_LAST[r : r + 2, c : c + 6]) for r in (0, 2) for c in (0, 6)]
    write_distcp(tmp_path, pieces)
    for path in (tmp_path, tmp_path / "0.metadata", tmp_path / "1_0.distcp"):
        np.testing.assert_array_equal(open_checkpoint(path).weights()["w"], CLASSES_LAST)


@pytest.mark.parametrize("second", [4, 6])
def test_distcp_gaps_and_overlaps_are_errors(tmp_path, second):
    write_distcp(tmp_path, [((0, 0), CLASSES_LAST[:, :5]), ((0, second), CLASSES_LAST[:, 5:])])
    with pytest.raises(CorruptCheckpointError, match="gap or overlap"):
        open_checkpoint(tmp_path)


def test_distcp_metadata_cannot_point_outside_its_folder(tmp_path):
    dump(tmp_path / "outside", {"w": CLASSES_LAST})
    write_distcp(tmp_path / "run", [((0, 0), CLASSES_LAST)], home="../outside")
    with pytest.raises(CorruptCheckpointError, match="no file '../outside'"):
        open_checkpoint(tmp_path / "run")


@pytest.mark.parametrize("run", ["dygraph-1rank", "dygraph-3ranks", "static-2ranks"])
def test_insightfaces_own_files_open_whole(samples, run):
    folder = samples / "sharded" / f"arcface-{run}"
    expected, checkpoint = np.load(folder / "expected.npz"), open_checkpoint(folder)
    (head,) = (key for key in checkpoint.weights() if key.startswith("dist@"))
    np.testing.assert_array_equal(checkpoint.weights()[head], expected["weight"])
    velocity = checkpoint.optimizer()[f"{head}_velocity_0"]
    assert velocity.shape == expected["weight"].shape
    if "velocity" in expected:
        np.testing.assert_array_equal(velocity, expected["velocity"])


def test_fastreids_own_files_open_whole(samples):
    folder = samples / "sharded" / "fastreid-3ranks"
    weights = open_checkpoint(folder).weights()
    for key, array in np.load(folder / "expected.npz").items():
        np.testing.assert_array_equal(weights[key], array)


@pytest.mark.parametrize(("version", "classes"), [(2, 12), (3, 11)])
def test_paddles_own_distcp_opens_whole(samples, version, classes):
    weights = open_checkpoint(samples / "sharded" / f"paddle{version}-distcp-2ranks").weights()
    np.testing.assert_array_equal(weights["w"], np.arange(4 * classes).reshape(4, classes))
    assert weights["b"].tolist() == [1, 1, 1]
