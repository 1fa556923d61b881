"""A job warns if the disk cannot hold what its retention will keep."""

import shutil
from types import SimpleNamespace

import paddle
import pytest
from rigs import MODES, Rig

import ppckpt

WEIGHTS = 4 * 200 * 200
SIZE = 3 * WEIGHTS  # With Adam's two slots.


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(total=10**12, free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return usage


def new_job():
    model = paddle.nn.Linear(200, 200, bias_attr=False)
    return model, paddle.optimizer.Adam(parameters=model.parameters())


def warnings_in(caplog):
    return [message for message in caplog.messages if "of free space" in message]


@pytest.mark.parametrize(("room", "count"), [(5.9, 1), (6.1, 0)])
def test_a_start_counts_the_slots_that_are_still_to_come(tmp_path, disk, caplog, room, count):
    disk.free, (model, optimizer) = int(room * SIZE), new_job()
    keep = ppckpt.Keep(last=3, best=2, metric="acc")
    with ppckpt.Checkpointer(tmp_path / "new", model, optimizer, keep=keep) as checkpointer:
        checkpointer.start()
        assert len(warnings_in(caplog)) == count and not optimizer._accumulators
        checkpointer.save(step=1, metrics={"acc": 1})
    assert len(warnings_in(caplog)) == count
    assert all("hold 5 of them" in message for message in warnings_in(caplog))


@pytest.mark.parametrize("mode", MODES)
def test_init_model_warns_in_either_mode(tmp_path, disk, caplog, mode):
    disk.free = 100
    ppckpt.init_model({"save_model_dir": str(tmp_path), "keep_checkpoint_max": 5}, *Rig(mode).parts)
    assert len(warnings_in(caplog)) == 1


def test_the_first_save_shows_what_the_start_could_not_count(tmp_path, disk, caplog):
    disk.free, extras = 3 * SIZE, {"table": {"values": paddle.ones([SIZE])}}
    with ppckpt.Checkpointer(tmp_path, *new_job(), extras=extras) as checkpointer:
        checkpointer.start()
        assert not warnings_in(caplog)
        for step in (1, 2):
            checkpointer.save(step=step)
    assert len(warnings_in(caplog)) == 1


def test_the_checkpoints_that_a_run_has_need_no_more_room(tmp_path, disk, caplog):
    model, optimizer = new_job()
    model.weight.sum().backward()
    optimizer.step()
    for start in (1, 4):
        with ppckpt.Checkpointer(tmp_path, model, optimizer, keep=ppckpt.Keep(3)) as checkpointer:
            checkpointer.start()
            for step in range(start, start + 3):
                checkpointer.save(step=step)
        disk.free = int(1.5 * SIZE)
    assert not warnings_in(caplog)


def test_frozen_weights_that_are_saved_once_are_not_counted_for_each_save(tmp_path, disk, caplog):
    disk.free, (model, optimizer) = 2 * WEIGHTS, new_job()
    model.weight.stop_gradient = True
    options = {"keep": ppckpt.Keep(last=9), "save_frozen": "once"}
    with ppckpt.Checkpointer(tmp_path, model, optimizer, **options) as checkpointer:
        checkpointer.start()
        checkpointer.save(step=1)
    assert not warnings_in(caplog)
