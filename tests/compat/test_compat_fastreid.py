"""In one process. test_compat_ranks.py has the real ranks."""

import shutil

import numpy as np
import paddle
import pytest
from heads import Reid
from rigs import flip_bit

import ppckpt
from ppckpt.compat.fastreid import PfcCheckpointer, PfcPeriodicCheckpointer


def checkpointer_of(reid, folder):
    return PfcCheckpointer(reid.head, str(folder), **reid.checkpointables)


def saved_epochs(folder, count, period=1):
    """Epoch N's weights are the known matrix times N + 1."""
    reid = Reid(10)
    periodic = PfcPeriodicCheckpointer(checkpointer_of(reid, folder), period, 6)
    for epoch in range(count):
        reid.train().fill(epoch + 1)
        periodic.step(epoch)
    return reid


@pytest.fixture
def original(samples, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    for file in (samples / "sharded" / "fastreid-3ranks").iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def test_periodic_saves_resume_with_the_optimizer_and_the_schedule(tmp_path):
    resumed = Reid(10)
    checkpointer = checkpointer_of(resumed, tmp_path)
    assert (checkpointer.has_checkpoint(), checkpointer.get_checkpoint_file()) == (False, "")
    assert checkpointer.resume_or_load("") == {}
    reid = saved_epochs(tmp_path, 6, period=2)
    names = [each.name for each in ppckpt.list_checkpoints(tmp_path)]
    assert names == ["softmax_weight_0001", "softmax_weight_0003", "softmax_weight"]
    assert checkpointer.get_checkpoint_file() == f"{tmp_path}/softmax_weight.pdparams"
    assert checkpointer.resume_or_load("outranked") == {"epoch": 5}
    assert resumed.holds(6) and resumed.scheduler.last_epoch == 6
    assert np.array_equal(resumed.velocity(), reid.velocity())


@pytest.mark.parametrize(
    "name", ["softmax_weight_0001_rank_00.pth", "softmax_weight_0001.pdparams"]
)
def test_without_resume_only_the_model_loads(tmp_path, name):
    saved_epochs(tmp_path, 3)
    reid = Reid(10)
    checkpointer_of(reid, tmp_path).resume_or_load(tmp_path / name, resume=False)
    assert reid.holds(2) and reid.scheduler.last_epoch == 0


def test_a_tag_holds_until_the_next_save(tmp_path):
    saved_epochs(tmp_path, 3)
    reid = Reid(10)
    checkpointer = checkpointer_of(reid, tmp_path)
    with pytest.raises(ppckpt.CheckpointNotFoundError):
        checkpointer.tag_last_checkpoint("absent.pth")
    checkpointer.tag_last_checkpoint("softmax_weight_0000_rank_00.pth")
    assert checkpointer.load(checkpointer.get_checkpoint_file()) == {"epoch": 0}
    checkpointer.save("softmax_weight_00", note="last")
    assert checkpointer_of(reid, tmp_path).resume_or_load("") == {"note": "last"}


def test_a_resume_falls_back_past_damage(tmp_path):
    saved_epochs(tmp_path, 3)
    flip_bit(tmp_path / "softmax_weight_0002.pdparams", 250)
    assert checkpointer_of(Reid(10), tmp_path).resume_or_load("") == {"epoch": 1}


def test_save_to_disk_false_writes_nothing(tmp_path):
    PfcCheckpointer(Reid(10).head, tmp_path, save_to_disk=False).save("name")
    assert list(tmp_path.iterdir()) == []


def test_another_number_of_classes_is_an_error(tmp_path):
    saved_epochs(tmp_path, 1)
    reid = Reid(4).fill(9)
    with pytest.raises(ppckpt.MismatchError, match=r"\[10, 4\] in the file"):
        checkpointer_of(reid, tmp_path).resume_or_load("")
    assert reid.holds(9)


def test_a_rank_that_is_not_the_launchers_cannot_save_or_guess_its_classes(tmp_path):
    saved_epochs(tmp_path, 1)
    checkpointer = checkpointer_of(Reid(10, (1, 3), rank=1, world_size=3), tmp_path)
    with pytest.raises(ppckpt.ConfigError, match="Cannot save as rank 1 of 3"):
        checkpointer.save("name")
    with pytest.raises(ppckpt.ConfigError, match="num_classes"):
        checkpointer.resume_or_load("")


@pytest.mark.parametrize("rows", [10, 3], ids=["whole", "sampled"])
def test_an_optimizer_may_train_sub_weight(tmp_path, rows):
    def job():
        reid = Reid(10, sub_weight=paddle.create_parameter([rows, 4], "float32"))
        reid.optimizer = paddle.optimizer.Momentum(reid.scheduler, 0.9, [reid.head.sub_weight])
        return reid, PfcCheckpointer(reid.head, tmp_path, optimizer=reid.optimizer)

    reid, checkpointer = job()
    reid.head.sub_weight.sum().backward()
    reid.optimizer.step()
    reid.scheduler.step()
    reid.fill(2)
    checkpointer.save("name")
    resumed, checkpointer = job()
    checkpointer.resume_or_load("")
    assert resumed.holds(2) and resumed.scheduler.last_epoch == 1
    assert len(resumed.optimizer.state_dict()) == (2 if rows == 10 else 1)
    checkpointer.resume_or_load(tmp_path / "name", resume=False)


@pytest.mark.parametrize("place", [(0, 1), (1, 2), (0, 3), (2, 3), (3, 4)])
def test_files_from_fastreids_own_code_resume_on_any_number_of_ranks(original, place, caplog):
    reid = Reid(10, place, rank=place[0], world_size=place[1], num_classes=10)
    reid.scheduler.step(9)
    states = checkpointer_of(reid, original).resume_or_load("")
    expected = np.load(original / "expected.npz")
    assert np.array_equal(reid.head.weight.numpy(), expected["weight"][reid.span])
    assert np.array_equal(reid.head.weight_mom.numpy(), expected["momentum"][reid.span])
    assert np.array_equal(reid.velocity(), expected["momentum"][reid.span])
    assert (reid.scheduler.last_epoch, list(states)) == (0, ["warmup_sched"])
    assert not caplog.records


def test_pointers_that_disagree_resume_one_epoch(original):
    reid = Reid(10)
    checkpointer = checkpointer_of(reid, original)
    assert checkpointer.get_checkpoint_file() == f"{original}/softmax_weight_00.pth"
    (original / "last_weight_01").write_text("softmax_weight_0001_rank_01.pth")
    checkpointer.load(checkpointer.get_checkpoint_file())
    older = ppckpt.open_checkpoint(original / "softmax_weight_0001_rank_00.pth").weights()
    assert np.array_equal(reid.head.weight.numpy(), older["weight"])


def test_a_save_beside_the_originals_files_becomes_the_newest(original):
    reid, resumed = Reid(10), Reid(10)
    checkpointer = checkpointer_of(reid, original)
    checkpointer.resume_or_load("")
    reid.train()
    checkpointer.save("softmax_weight_0003_rank_00")
    checkpointer_of(resumed, original).resume_or_load("")
    assert resumed.holds(-1)
