import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest

from ppckpt import ConfigError, SaveSchedule, seed_step


@pytest.fixture(autouse=True)
def restore_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def test_saves_fall_on_the_configured_steps_and_epochs():
    schedule = SaveSchedule.from_config({"Global": {"save_batch_step": 4, "save_interval": 3}})
    assert [step for step in range(1, 10) if schedule.due_after_step(step)] == [4, 8]
    assert [epoch for epoch in range(1, 8) if schedule.due_after_epoch(epoch)] == [3, 6]


def test_the_clock_starts_again_at_each_save(monkeypatch):
    step = 0
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 * step)
    schedule, due = SaveSchedule(every_seconds=25, every_steps=7), []
    for step in range(1, 14):
        due += [step] * schedule.due_after_step(step)
    assert due == [3, 6, 7, 10, 13]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_exits_only_after_it_has_made_a_save_due(number):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop, SaveSchedule() as schedule:
        assert not schedule.due_after_step(1)
        signal.raise_signal(number)
        schedule.exit_if_preempted()
        due = schedule.due_after_step(2)
        schedule.exit_if_preempted()
    assert due and stop.value.code == 75
    assert signal.getsignal(number) is before


def test_signals_are_caught_only_inside_the_with_block():
    before = signal.getsignal(signal.SIGINT)
    schedule = SaveSchedule(every_steps=1)
    assert signal.getsignal(signal.SIGINT) is before
    with schedule:
        assert signal.getsignal(signal.SIGINT) is not before
    assert signal.getsignal(signal.SIGINT) is before


def test_a_signal_that_no_step_answered_goes_to_the_earlier_handler():
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    with SaveSchedule():
        signal.raise_signal(signal.SIGTERM)
        assert not received
    assert received == [signal.SIGTERM]
    with pytest.raises(KeyboardInterrupt), SaveSchedule():
        signal.raise_signal(signal.SIGINT)


def test_a_repeated_signal_is_dropped_only_just_after_the_stop(monkeypatch):
    with pytest.raises(SystemExit), SaveSchedule() as schedule:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert schedule.due_after_step(1)
        schedule.exit_if_preempted()
    signal.raise_signal(signal.SIGINT)
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


HUNG_JOB = """
import ctypes, signal, sys, threading, ppckpt
from ppckpt.training import signals

signal.signal(signal.SIGINT, signal.default_int_handler)
signals._STEP_SECONDS = 0.1
signals._UNWIND_SECONDS = 0.1 if sys.argv[1] == "native" else 60
with ppckpt.SaveSchedule():
    print("hanging", file=sys.stderr, flush=True)
    if sys.argv[1] == "native":
        mutex = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
    threading.Event().wait()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it hangs in glibc")
@pytest.mark.parametrize(("where", "status"), [("python", -signal.SIGTERM), ("native", 130)])
def test_a_hung_job_says_what_it_waits_for_and_ends_at_the_second_ctrl_c(where, status):
    command = [sys.executable, "-c", HUNG_JOB, where]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stderr.readline() == "hanging\n"
            time.sleep(0.3)
            job.terminate()
            assert "Received SIGTERM. Waiting for the current step" in job.stderr.readline()
            for _ in range(2):
                time.sleep(0.3)
                assert job.poll() is None
                job.send_signal(signal.SIGINT)
            assert job.wait(60) == status
            assert "Stopping without a save" in job.stderr.read()
        finally:
            job.kill()


def signal_self_then_wait(survived):
    os.kill(os.getpid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGINT)
    while signal.sigpending():
        time.sleep(0.01)
    survived.set()
    time.sleep(600)


@pytest.mark.slow
def test_a_worker_obeys_only_its_parents_sigterm():
    forking = multiprocessing.get_context("fork")
    survived = forking.Event()
    with SaveSchedule():
        worker = forking.Process(target=signal_self_then_wait, args=(survived,), daemon=True)
        worker.start()
        try:
            assert survived.wait(60) and worker.is_alive()
            worker.terminate()
            worker.join(60)
            assert worker.exitcode == 0
        finally:
            worker.kill()


FLOODED_WORKER = """
import multiprocessing, os, signal, ppckpt

def flood(started):
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        started.set()

forking = multiprocessing.get_context("fork")
with ppckpt.SaveSchedule():
    for started in [forking.Event() for _ in range(3)]:
        forking.Process(target=flood, args=(started,), daemon=True).start()
        started.wait()
"""


@pytest.mark.slow
def test_a_process_exits_though_other_signals_hide_its_sigterm_from_its_workers():
    assert subprocess.run([sys.executable, "-c", FLOODED_WORKER], timeout=120).returncode == 0


@pytest.mark.parametrize("wrong", [{"every_steps": 0}, {"every_epochs": 1.5}, {"every_seconds": 0}])
def test_a_wrong_interval_fails_at_construction(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        SaveSchedule(**wrong)


def test_each_generator_depends_on_the_seed_and_the_step_alone():
    def draws(seed, step):
        seed_step(seed, step)
        return paddle.rand([1]).item(), np.random.random(), random.random()

    first, *others = draws(1, 2), draws(2, 1), draws(1, 3), draws(0, 0)
    assert draws(1, 2) == first
    assert all(len(set(column)) == 4 for column in zip(first, *others))
