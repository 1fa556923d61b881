"""Which thread calls, which device is current, what is waited for, and how much is pinned."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle import nn
from rigs import assert_same

import ppckpt
from ppckpt import Checkpointer, init_model, save_model
from ppckpt.runtime import accelerators
from ppckpt.runtime.accelerators import MemoryUse
from ppckpt.runtime.devices import write_into
from ppckpt.runtime.live import LiveTensor
from ppckpt.save.writer import Writer

LONG_STEP = 20  # Seconds. A test that passes ends the step itself.
STATE_BYTES = 4 * (64 * 64 + 64) * 4


def small_model():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))


def values(model):
    return {key: value.numpy() for key, value in model.state_dict().items()}


def in_a_new_thread(call, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result()


def save(directory, model, snapshot, optimizer=None):
    with Checkpointer(directory, model, optimizer, snapshot=snapshot or "host") as saver:
        return saver.save_async(step=1).result() if snapshot else saver.save(step=1)


def test_the_simulator_refuses_what_cuda_refuses(device):
    tensor, event = paddle.ones([4]), paddle.device.Event()
    with pytest.raises(RuntimeError, match="context place"):
        in_a_new_thread(tensor.cpu)
    event.record(paddle.device.current_stream("sim:0"))
    assert device.broken_rules == 1
    device.broken_rules = 0


@pytest.mark.parametrize("snapshot", [None, "host", "device"])
@pytest.mark.parametrize("how", ["another device is current", "a new thread", "two devices"])
def test_a_save_and_a_load_select_each_tensors_device(tmp_path, device, snapshot, how):
    first, second = small_model(), small_model()
    if how != "a new thread":
        paddle.set_device("sim:0")
    if how == "two devices":
        first.add_sublayer("last", nn.Linear(2, 2))
        second.add_sublayer("last", nn.Linear(2, 2))
    call = in_a_new_thread if how == "a new thread" else lambda call, *args: call(*args)
    current = paddle.get_device()
    saved = call(save, tmp_path, first, snapshot)
    call(init_model, {"checkpoints": tmp_path}, second)
    assert paddle.get_device() == current
    assert_same(saved.weights(), values(first))
    assert_same(values(second), values(first))
    assert "sim:1" in str(second[0].weight.place)


def test_the_reading_thread_may_fetch_from_the_device(device, monkeypatch):
    """Master weights are filled so, from the weights on the device."""
    monkeypatch.setattr("ppckpt.runtime.devices._UPLOAD_BYTES", 1)
    first, second = small_model(), small_model()
    pairs = zip(first.parameters(), second.parameters())
    write_into([(LiveTensor(source).source(), LiveTensor(target)) for source, target in pairs])
    assert_same(values(second), values(first))


@pytest.mark.parametrize("snapshot", [None, "host", "device"])
def test_a_write_that_is_still_queued_is_saved(tmp_path, device, snapshot):
    model, other = small_model(), small_model()
    expected = values(other)
    device.queue_step(0.3)
    for ours, theirs in zip(model.parameters(), other.parameters()):
        ours.copy_(theirs, False)
    assert_same(save(tmp_path, model, snapshot).weights(), expected)


@pytest.mark.parametrize("snapshot", [None, "host", "device"])
def test_pinned_state_is_read_after_the_copy_into_it(tmp_path, device, snapshot, monkeypatch):
    """The simulator has no pinned memory, so a tensor on the CPU passes for that."""
    monkeypatch.setattr(accelerators, "is_pinned", lambda place: place.is_cpu_place())
    monkeypatch.setattr(LiveTensor, "_address", lambda self: None)
    model, ones = small_model(), paddle.ones([8])
    model.register_buffer("offloaded", paddle.zeros([8]).cpu())
    device.queue_step(0.3)
    model.offloaded.copy_(ones, False)
    assert save(tmp_path, model, snapshot).weights()["offloaded"].tolist() == [1] * 8


def test_a_load_is_not_overwritten_by_the_queued_step(tmp_path, device):
    saved, model, other = small_model(), small_model(), small_model()
    save_model(saved, None, tmp_path)
    device.queue_step(0.5)
    model[0].weight.copy_(other[0].weight, False)
    init_model({"checkpoints": tmp_path}, model)
    assert_same(values(model), values(saved))


def test_a_device_snapshot_does_not_wait_for_the_queued_step(tmp_path, device):
    model = small_model()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([1, 64])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    with Checkpointer(tmp_path, model, optimizer, snapshot="device") as saver:
        saver.save_async(step=1).result()  # Paddle waits for the device when it grows its cache.
        device.queue_step(LONG_STEP)
        pending = saver.save_async(step=2)
        assert device.step_is_queued
        device.step_is_queued = 0
    assert_same(pending.result().weights(), values(model))


def test_other_threads_run_while_a_host_snapshot_waits(tmp_path, device):
    model = small_model()
    real_wait, is_waiting = accelerators.Device.wait, threading.Event()

    def end_the_step():
        is_waiting.wait()
        time.sleep(0.2)
        was_queued, device.step_is_queued = device.step_is_queued, 0
        return was_queued

    def wait(self):
        is_waiting.set()
        real_wait(self)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(accelerators.Device, "wait", wait)
        device.queue_step(LONG_STEP)
        ended = pool.submit(end_the_step)
        try:
            save(tmp_path, model, "host")
        finally:
            is_waiting.set()
        assert ended.result()


@pytest.mark.parametrize("failing", ["_with_copies", "record_event"])
def test_the_copies_of_a_failed_snapshot_do_not_reach_the_next_save(
    tmp_path, device, failing, monkeypatch
):
    model, other = small_model(), small_model()
    expected, real_write = values(other), Writer.write

    def fail(*args):
        raise MemoryError

    def write_late(*args):
        paddle.device.synchronize("sim:1")  # Any copy that is left lands now.
        return real_write(*args)

    with Checkpointer(tmp_path, model, snapshot="device") as saver:
        saver.save_async(step=1).result()
        device.link_bytes_per_second = STATE_BYTES
        with monkeypatch.context() as patch, pytest.raises(ppckpt.SaveError):
            holder = (
                "ppckpt.save.snapshot.Snapshot" if failing[0] == "_" else "paddle.device.Stream"
            )
            patch.setattr(f"{holder}.{failing}", fail)
            saver.save_async(step=2)
        device.link_bytes_per_second = 0
        for ours, theirs in zip(model.parameters(), other.parameters()):
            ours.copy_(theirs, False)
        monkeypatch.setattr(Writer, "write", write_late)
        assert_same(saver.save(step=3).weights(), expected)


def test_closed_checkpointers_leave_no_streams_or_memory(tmp_path, device):
    model = small_model()
    save(tmp_path / "first", model, "device")
    before = device.streams, device.allocated_bytes
    for number in range(20):
        save(tmp_path / str(number), model, "device")
    assert (device.streams, device.allocated_bytes) == before
    assert not accelerators._in_flight


def test_a_device_without_streams_says_so(tmp_path, device, caplog, monkeypatch):
    monkeypatch.setattr(accelerators.current(), "has_streams", False)
    monkeypatch.setattr(paddle.device, "current_stream", None)
    model = small_model()
    assert_same(save(tmp_path, model, "device").weights(), values(model))
    assert "no second stream on sim:1" in caplog.text and "no room" not in caplog.text


def test_a_failed_allocation_is_tried_again_only_much_later(tmp_path, device, monkeypatch):
    monkeypatch.setattr("ppckpt.runtime.devices._SAVES_BEFORE_RETRY", 2)
    model, failed_steps = small_model(), []

    def fail(self, tensor):
        failed_steps.append(step)
        raise MemoryError

    monkeypatch.setattr(accelerators.Device, "clone", fail)
    with Checkpointer(tmp_path, model, snapshot="device") as saver:
        for step in range(1, 6):
            assert_same(saver.save_async(step=step).result().weights(), values(model))
    assert failed_steps == [1, 4]


@pytest.fixture
def pinned(device, monkeypatch):
    """Treat the device as one that needs pinned memory. Gives the sizes that were asked for."""
    sizes = []

    def allocate(size):
        sizes.append(size)
        tensor = paddle.base.Tensor()
        tensor._set_dims([size // 4 + 1])
        tensor._alloc_float(paddle.CPUPlace())
        return tensor

    monkeypatch.setattr(accelerators.Device, "needs_pinned_memory", True)
    monkeypatch.setattr(accelerators, "_allocate_pinned", allocate)
    return sizes


def test_only_background_saves_pin_and_only_once(tmp_path, pinned):
    model = small_model()
    save_model(model, None, tmp_path / "plain")
    assert not pinned
    with Checkpointer(tmp_path / "run", model) as saver:
        for step in (1, 2):
            assert_same(saver.save_async(step=step).result().weights(), values(model))
        saver.save(step=3)
    gc.collect()
    assert pinned == [STATE_BYTES] and not accelerators._pinned_blocks


@pytest.mark.parametrize("snapshot", ["host", "device"])
@pytest.mark.parametrize("cause", ["the cap", "a null pointer"])
def test_without_pinned_memory_a_save_uses_pageable(
    tmp_path, pinned, snapshot, cause, monkeypatch, caplog
):
    freed = []

    class Null:
        def _ptr(self):
            return 0

        def __del__(self):
            freed.append(True)

    if cause == "the cap":
        monkeypatch.setattr(accelerators, "_pinned_limit", lambda: STATE_BYTES - 1)
    else:
        monkeypatch.setattr(accelerators, "_allocate_pinned", lambda size: Null())
    model = small_model()
    assert_same(save(tmp_path, model, snapshot).weights(), values(model))
    assert not pinned and not freed
    assert ("cannot pin" in caplog.text) == (snapshot == "device")


@pytest.mark.parametrize(
    "use, earlier_copies, room",
    [
        (MemoryUse(700, 100, 250, 300, 300), 0, 630),
        (MemoryUse(600, 100, 350, 400, 400), 100, 630),  # Our own copies are in the cache now.
        (MemoryUse(900, 100, 250, 100, 300), 0, 630),  # The cache was emptied.
        (MemoryUse(900, 100, 100, 100, 100), 0, 0),  # Before the first step.
        (MemoryUse(50, 100, 250, 100, 300), 0, 0),  # Another process has taken memory.
    ],
)
def test_a_gpus_room_is_what_training_has_never_needed(use, earlier_copies, room):
    assert use.room(earlier_copies) == room


def test_fleets_generators_follow_a_rank_to_another_device(tmp_path, device, monkeypatch):
    from ppckpt.runtime.parallel import tensor_parallel

    class Tracker:
        """Fleet's own switches generators by index, which Paddle 2.6 cannot on this device."""

        def __init__(self, states):
            self.states_ = {"dropout": states}

        def get_states_tracker(self):
            return self.states_

        def set_states_tracker(self, states):
            self.states_ = states

    for number, seed in enumerate([111, 222]):
        place = paddle.CustomPlace("sim", number)
        paddle.base.core.default_custom_device_generator(place).manual_seed(seed)
    tracker = Tracker(paddle.get_rng_state())
    monkeypatch.setattr(tensor_parallel, "get_rng_state_tracker", lambda: tracker)
    save_model(nn.Linear(1, 1), None, tmp_path)
    paddle.seed(5)
    tracker = Tracker(paddle.get_rng_state())
    paddle.set_device("sim:0")
    init_model({"checkpoints": tmp_path}, nn.Linear(1, 1))
    assert tracker.states_["dropout"][0].current_seed() == 222
