"""No process is forked while the thread of a finished loader is still ending."""

import ctypes
import os
import sys
import threading

import numpy as np
import paddle
import pytest

from ppckpt import ResumableBatchSampler
from ppckpt.data import loader_threads

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Paddle forks only on Linux"),
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python may join the held thread"),
]


class SlowToEnd(paddle.io.Dataset):
    """Its loader's thread outlives its Python code until `release`, as in a native destructor."""

    def __init__(self):
        self.libc = ctypes.CDLL(None)
        self.semaphore, self.key = ctypes.create_string_buffer(64), ctypes.c_uint()
        assert self.libc.sem_init(self.semaphore, 0, 0) == 0
        assert self.libc.pthread_key_create(ctypes.byref(self.key), self.libc.sem_wait) == 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.libc.pthread_setspecific(self.key, self.semaphore)
        self.thread_id = threading.get_native_id()
        return np.float64([index])

    def thread_exists(self):
        return os.path.exists(f"/proc/self/task/{self.thread_id}")

    def release(self):
        self.libc.sem_post(self.semaphore)


@pytest.fixture(scope="module")
def dataset():
    return SlowToEnd()


@pytest.fixture
def evaluated(dataset):
    """A job with a resumable sampler, which has just finished a pass over a plain loader."""
    ResumableBatchSampler(range(4), 2)
    assert len(list(paddle.io.DataLoader(dataset))) == 1
    assert dataset.thread_exists()
    return dataset


def fork():
    child = os.fork()
    if not child:
        os._exit(0)
    return child


def test_a_fork_waits_until_the_thread_has_ended(evaluated, monkeypatch):
    monkeypatch.setattr(loader_threads, "_TIMEOUT", 60)
    threading.Timer(0.5, evaluated.release).start()
    child = fork()
    thread_existed = evaluated.thread_exists()
    os.waitpid(child, 0)
    assert not thread_existed


def test_a_thread_that_never_ends_does_not_stop_the_fork(evaluated, monkeypatch):
    monkeypatch.setattr(loader_threads, "_TIMEOUT", 0.01)
    os.waitpid(fork(), 0)
    assert evaluated.thread_exists()
    evaluated.release()
