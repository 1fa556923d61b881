"""Runs a function on several ranks within a second, by forking a process that has loaded Paddle.

The tests' own process will not do: it has threads, a past, and the machine's network.
"""

import contextlib
import importlib
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

from ranks_launcher import GLOO, acknowledge_at_once, private_network

DIED = "this rank died"


class Forker:
    def __init__(self, *folders, seconds=180):
        """Functions to run may also come from modules in these folders."""
        self._seconds = seconds
        path = [
            *map(str, [Path(__file__).parents[1], *folders]),
            *filter(None, [os.getenv("PYTHONPATH")]),
        ]
        network = private_network()
        self._server = subprocess.Popen(
            [*network, sys.executable, "-m", "ranks.forked", *["private"] * bool(network)],
            env={**os.environ, **GLOO, "PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __call__(self, ranks, work, *arguments, **keywords):
        """What `work` returns on each rank, or DIED. Fails if it raises on one."""
        job = pickle.dumps((work, arguments, keywords))
        pickle.dump((ranks, self._seconds, job), self._server.stdin)
        self._server.stdin.flush()
        results, failure = pickle.load(self._server.stdout)
        assert not failure, failure
        return results

    def close(self):
        # Loader workers that a test left behind may hold the pipe open, so its end is no signal.
        with self._server as server:
            server.kill()


def prepare_for_fleet():
    """Call it before Paddle is imported."""
    importlib.import_module("numpy.random")  # Paddle 2.6's own zlib crashes a later import.
    if version("paddlepaddle") < "3" and version("protobuf").startswith("7"):
        # Fleet 2.6 reads FieldDescriptor.label, which protobuf 7 dropped.
        os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
        descriptor = importlib.import_module("google.protobuf.descriptor")
        descriptor.FieldDescriptor.label = property(lambda field: field._label)


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.argv[1:] == ["private"]:
        acknowledge_at_once()
    prepare_for_fleet()
    shims = importlib.import_module("ranks.cpu_shims")
    for name in ("api", "load.start", "save.capture", "save.snapshot"):  # Once, for all ranks.
        importlib.import_module(f"ppckpt.{name}")
    with contextlib.suppress(EOFError):
        while True:
            ranks, seconds, job = pickle.load(sys.stdin.buffer)
            with tempfile.TemporaryDirectory() as folder:
                reply = _run(ranks, seconds, pickle.loads(job), Path(folder), shims.free_port())
            pickle.dump(reply, replies)
            replies.flush()


def _run(ranks, seconds, job, folder, port):
    ends, pids, waiting = [f"127.0.0.1:{port + rank}" for rank in range(ranks)], [], {}
    for rank in range(ranks):
        reader, writer = multiprocessing.Pipe(duplex=False)
        pids.append(os.fork() or _be_rank(rank, ends, folder, job, writer, seconds))
        writer.close()
        waiting[reader] = rank
    results, failure, deadline = [DIED] * ranks, None, time.monotonic() + seconds
    while waiting and not failure:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            failure = f"ranks {list(waiting.values())} are still running"
        for reader in ready:
            rank = waiting.pop(reader)
            with contextlib.suppress(EOFError):
                results[rank], error = reader.recv()
                failure = failure or (error and f"On rank {rank}: {error}")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if failure or any(result is DIED for result in results):
        for log in sorted(folder.glob("*.log")):
            print(log.name, log.read_text(errors="replace")[-1500:], file=sys.stderr)
    return results, failure


def _be_rank(rank, ends, folder, job, results, seconds):
    try:
        signal.alarm(seconds + 5)
        os.chdir(folder)
        log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(len(ends)),
            PADDLE_MASTER=ends[0],
            PADDLE_TRAINER_ENDPOINTS=",".join(ends),
            PADDLE_CURRENT_ENDPOINT=ends[rank],
        )
        work, arguments, keywords = job
        try:
            results.send((work(*arguments, **keywords), None))
        except BaseException:
            results.send((None, traceback.format_exc()))
        time.sleep(seconds)  # Rank 0 hosts the store, so nobody leaves early.
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve()
