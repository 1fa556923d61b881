"""A signal, a KeyboardInterrupt or a nested save, at any line, loses nothing and mixes nothing."""

import contextlib
import itertools
import signal
import sys
import textwrap
import threading
from pathlib import Path

import forked_python
import pytest
from runs.stamped import Stamped, stamps

import ppckpt
from ppckpt.storage.local import LocalStorage

PACKAGE = str(Path(ppckpt.__file__).parent)


def at_line(number, interrupt, call):
    """Call `interrupt` at that line of ppckpt's code. Returns whether the call got so far."""
    lines = itertools.count()
    reached = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE) or reached:
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            interrupt()
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return bool(reached)


def lines_of(call, tries):
    """So many line numbers, spread over the call, and its last ones, where handlers go back."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return sorted({*range(0, count, max(count // tries, 1)), *range(count)[-tries:]})


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def handling(handler):
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_signal_at_any_line_of_a_save_loses_nothing(tmp_path, background, nested):
    job = Stamped()
    checkpointer = job.checkpointer(tmp_path)
    steps = itertools.count(1)

    def save():
        job.save(checkpointer, next(steps), "latest", background=background)

    def handler(*_):
        if nested:
            checkpointer.save("latest", step=job.held(), states={"stamp": job.held()})
        raise KeyboardInterrupt

    with handling(handler), checkpointer:
        save()
        checkpointer.wait()
        for line in lines_of(save, 40):
            checkpointer.wait()
            before = stamps(tmp_path)["latest"]
            at_line(line, ctrl_c, save)
            checkpointer.wait()
            assert stamps(tmp_path)["latest"] in ([job.held()] if nested else [before, job.held()])
            assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_a_restore_leaves_all_or_nothing(tmp_path):
    job = Stamped()
    checkpointer = job.checkpointer(tmp_path)
    job.save(checkpointer, 1)
    seen = set()
    with handling(signal.default_int_handler):
        for line in lines_of(checkpointer.restore, 150):
            job.stamp(2)
            at_line(line, ctrl_c, checkpointer.restore)
            seen.add(job.held())
    assert seen == {1, 2}


def test_a_save_inside_a_save_is_refused(tmp_path):
    job = Stamped()

    class Nosy:
        def state_dict(self):
            with pytest.raises(ppckpt.SaveError, match="inside another"):
                ppckpt.save_model(job.model, None, tmp_path)
            return {}

        set_state_dict = print

    job.save(job.checkpointer(tmp_path, extras={"nosy": Nosy()}), 1, "latest")
    assert stamps(tmp_path) == {"latest": 1}


@pytest.mark.slow
@pytest.mark.parametrize("waiting", ["wait", "close"])
def test_two_ctrl_cs_during_a_wait_do_not_mix_two_steps(tmp_path, monkeypatch, waiting):
    job, disk_is_free, make_dirs = Stamped(), threading.Event(), LocalStorage.make_dirs

    def slow(self, path):
        if threading.current_thread() is not threading.main_thread():
            assert disk_is_free.wait(60)
        make_dirs(self, path)

    monkeypatch.setattr(LocalStorage, "make_dirs", slow)
    with handling(signal.default_int_handler), job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1, background=True)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, ctrl_c).start()
                getattr(checkpointer, waiting)()
        threading.Timer(0.2, disk_is_free.set).start()
        job.save(checkpointer, 2, background=True)
    assert stamps(tmp_path) == {"step-1": 1, "step-2": 2}


SCRIPT = """
import atexit, signal, sys, threading, time
atexit.register(print, "the other exit handlers ran")
sys.path.insert(0, {tests!r})
from runs.stamped import Stamped
from ppckpt.storage.local import LocalStorage

make_dirs = LocalStorage.make_dirs
def slow(self, path):
    if threading.current_thread() is not threading.main_thread():
        LocalStorage.make_dirs = make_dirs
        for _ in range({signals}):
            time.sleep(0.3)
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.8)
    make_dirs(self, path)
LocalStorage.make_dirs = slow
signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
job = Stamped()
checkpointer = job.checkpointer("run", check_finite=True)
"""


def run_script(directory, ending, signals=0):
    script = SCRIPT.format(tests=str(Path(__file__).parents[1]), signals=signals)
    command = ["-c", script + textwrap.dedent(ending)]
    return forked_python.run(command, cwd=directory, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_a_pending_save_lands_though_handlers_exit_while_it_is_awaited(tmp_path):
    done = run_script(
        tmp_path, "job.save(checkpointer, 1, background=True); checkpointer.close()", 3
    )
    assert (done.returncode, stamps(tmp_path / "run")) == (0, {"step-1": 1}), done.stderr


@pytest.mark.slow
def test_the_directory_stays_locked_until_an_interrupted_exits_save_has_landed(tmp_path):
    ending = """
    from ppckpt.runs.lock import _held
    saving = job.save(checkpointer, 1, background=True)
    saving.add_done_callback(lambda _: print("locks:", len(_held)))
    """
    done = run_script(tmp_path, ending, 1)
    assert "locks: 1" in done.stdout and stamps(tmp_path / "run") == {"step-1": 1}, done.stderr


@pytest.mark.slow
def test_a_background_save_that_fails_at_exit_is_not_status_0(tmp_path):
    done = run_script(tmp_path, "job.stamp(float('nan')); checkpointer.save_async(step=1)")
    assert done.returncode == 1 and "NaN" in done.stderr
    assert "the other exit handlers ran" in done.stdout
