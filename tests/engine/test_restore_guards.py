"""The checks that keep a resume all-or-nothing, and a save whole."""

import numpy as np
import paddle
import pytest
from paddle import nn
from rigs import Rig, assert_same, flip_bit

from ppckpt import (
    Checkpointer,
    CheckpointError,
    CorruptCheckpointError,
    MismatchError,
    SaveError,
    Shard,
    init_model,
    save_model,
)


def save_as_paddle(net, optimizer_state, prefix):
    paddle.save(net.state_dict(), f"{prefix}.pdparams")
    paddle.save(optimizer_state, f"{prefix}.pdopt")


def flip_in(path, values):
    flip_bit(path, path.read_bytes().index(values.tobytes()))


def test_a_slot_of_another_shape_is_refused(tmp_path):
    first, second = Rig().train(0), Rig()
    wrong = {f"{first.net.head.bias.name}_moment1_0": paddle.zeros([5])}
    save_as_paddle(first.net, first.optimizer.state_dict() | wrong, tmp_path / "old")
    before = second.weights()
    with pytest.raises(MismatchError, match=r"head.bias's moment1  \[5\] in the file"):
        init_model({"checkpoints": tmp_path / "old"}, *second.parts)
    assert_same(second.weights(), before)


def test_another_kind_of_optimizer_with_the_same_slots_is_refused(tmp_path):
    save_model(*Rig().train(0).parts, tmp_path)
    rig = Rig(optimizer=lambda parameters: paddle.optimizer.AdamW(0.01, parameters=parameters))
    with pytest.raises(MismatchError, match="Adam in the file, AdamW here"):
        init_model({"checkpoints": tmp_path}, *rig.parts)


def test_one_more_optimizer_than_was_saved_is_refused(tmp_path):
    save_model(*Rig().train(0).parts, tmp_path)
    rig = Rig()
    optimizers = [rig.optimizer, paddle.optimizer.SGD(parameters=[rig.net.head.bias])]
    with pytest.raises(MismatchError, match="1 optimizers in the file, 2 here"):
        init_model({"checkpoints": tmp_path}, rig.net, optimizers)


def test_fresh_state_does_not_excuse_a_file_of_which_nothing_fits(tmp_path):
    save_model(nn.Linear(2, 2), None, tmp_path)
    with pytest.raises(MismatchError, match="no weight fits"):
        init_model({"checkpoints": tmp_path, "fresh_state": True}, nn.Linear(3, 3))


def test_a_damaged_checkpoint_that_also_does_not_fit_counts_as_damaged(tmp_path):
    rig = Rig()
    save_model(rig.net, None, tmp_path)
    flip_in(tmp_path / "latest.pdparams", rig.net.head.weight.numpy())
    with pytest.raises(CorruptCheckpointError):
        init_model({"checkpoints": tmp_path / "latest"}, Rig(classes=5).net)


def test_damage_is_found_also_in_weights_that_the_resume_leaves_out(tmp_path):
    net, large = Rig().net, np.arange(1 << 20, dtype="float32")
    net.register_buffer("large", paddle.to_tensor(large))
    save_model(net, None, tmp_path)
    flip_in(tmp_path / "latest.pdparams", large[600_000:600_004])
    with pytest.raises(CorruptCheckpointError):
        init_model({"checkpoints": tmp_path / "latest", "fresh_state": ["large"]}, Rig().net)


@pytest.mark.parametrize("part", ["weights", "extra"])
def test_a_sharded_job_verifies_what_it_reads_before_anything_changes(tmp_path, part):
    """Its ranks do not verify whole files."""

    def checkpointer(rig, extra):
        shards = {"head.weight": Shard(1, 0, 3)}
        return Checkpointer(tmp_path, rig.net, extras={"mine": extra}, shards=shards)

    # Large enough to lie in blocks of its own.
    large = np.arange(1 << 20, dtype="float32")
    first, second = Rig(), Rig()
    for rig, values in ((first, large), (second, 0 * large)):
        rig.net.register_buffer("large", paddle.to_tensor(values))
    with checkpointer(first, {"large": large}) as saver:
        saver.save("latest", step=1)
    (path,) = tmp_path.glob("latest.pdparams" if part == "weights" else "latest*rank*")
    flip_in(path, large[600_000:600_004])
    before, extra = second.weights(), {}
    with pytest.raises(CorruptCheckpointError):
        checkpointer(second, extra).restore()
    assert_same(second.weights(), before)
    assert not extra


def test_a_file_that_is_cut_while_an_extra_loads_changes_nothing(tmp_path):
    class Extra:
        value = "old"

        def state_dict(self):
            return {"value": self.value}

        def set_state_dict(self, state):
            self.value = state["value"]
            with open(tmp_path / "latest.pdparams", "r+b") as file:
                file.truncate(100)

    save_model(Rig().net, None, tmp_path, extras={"extra": {"value": "new"}})
    rig, extra = Rig(), Extra()
    before = rig.weights()
    with pytest.raises(CheckpointError):
        init_model({"checkpoints": tmp_path / "latest"}, rig.net, extras={"extra": extra})
    assert_same(rig.weights(), before)
    assert extra.value == "old"


def test_a_master_weight_follows_a_restored_weight_whose_slots_are_not_in_the_file(tmp_path):
    net = nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(parameters=net.parameters(), multi_precision=True)
    with Checkpointer(tmp_path, net, optimizer) as checkpointer:
        checkpointer.save(step=0)
        optimizer._master_weights[net.weight.name] = master = paddle.full([2, 2], 7.0)
        checkpointer.restore()
    assert master.tolist() == net.weight.tolist()


def test_check_finite_looks_at_the_slots(tmp_path):
    rig = Rig().train(0)
    slot = rig.optimizer._accumulators["moment2"][rig.net.head.bias.name]
    slot.set_value(np.full(3, np.inf, "float32"))
    with pytest.raises(SaveError, match="NaN or infinite values in .*head.bias"):
        Checkpointer(tmp_path, *rig.parts, check_finite=True).save(step=1)


def test_slots_of_one_name_do_not_replace_each_other(tmp_path):
    first, second = Rig().train(0), Rig()
    bias = first.net.head.bias.name
    for table in first.optimizer._accumulators.values():
        table[bias].name = f"{bias}_slot_0"
    save_model(*first.parts, tmp_path)
    init_model({"checkpoints": tmp_path}, *second.parts)
    assert_same(second.train(1).weights(), first.train(1).weights())
