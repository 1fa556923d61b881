"""A pause of the garbage collector ends, whatever threads and forks do meanwhile."""

import contextlib
import gc
import os
import threading

import pytest

from ppckpt.concurrency import collector_paused

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")


@pytest.fixture(autouse=True)
def _collector_on_afterwards():
    yield
    gc.enable()


@contextlib.contextmanager
def paused_by_another_thread():
    has_begun, may_end = threading.Event(), threading.Event()

    def pause():
        with collector_paused():
            has_begun.set()
            may_end.wait()

    thread = threading.Thread(target=pause)
    thread.start()
    has_begun.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def states_in_a_forked_child():
    """Whether the collector is on at the child's start, in a pause of its own, and after that."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            at_start = gc.isenabled()
            with collector_paused():
                in_pause = gc.isenabled()
            os.write(writer, bytes([at_start, in_pause, gc.isenabled()]))
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as states:
        return [bool(state) for state in states.read()]


def test_the_collector_stays_off_until_the_last_of_two_threads_is_done():
    with contextlib.ExitStack() as first:
        first.enter_context(paused_by_another_thread())
        with collector_paused():
            first.close()
            assert not gc.isenabled()
    assert gc.isenabled()


def test_an_error_ends_the_pause():
    with pytest.raises(ZeroDivisionError), collector_paused():
        raise ZeroDivisionError
    assert gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off():
    with collector_paused():
        pass
    gc.disable()
    with collector_paused(), paused_by_another_thread():
        pass
    assert not gc.isenabled()


@needs_fork
def test_a_worker_forked_during_another_threads_pause_collects_garbage():
    with paused_by_another_thread():
        assert states_in_a_forked_child() == [True, False, True]
        assert not gc.isenabled()


@needs_fork
def test_a_worker_keeps_the_users_choice_to_collect_no_garbage():
    gc.disable()
    with paused_by_another_thread():
        assert states_in_a_forked_child() == [False, False, False]
