"""Runs Python in a child that is forked from a server which has already imported Paddle.

    done = forked_python.run(["-c", code], capture_output=True, text=True, cwd=tmp_path)
    with forked_python.Popen([script, "--flag"], stdout=subprocess.PIPE) as job: ...

Both are `subprocess`'s own, without `sys.executable` at the start of the command. The child takes
signals, runs `atexit` and has an exit status as any process does. It has not imported ppckpt.

Use plain `subprocess` to test start-up itself: what gets imported, `.pth` files, `sitecustomize`,
the interpreter's flags, or string hashes that differ between processes. On systems other than
Linux these functions start a plain process too.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import multiprocessing.connection
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import types
from typing import NamedTuple

CAN_FORK = sys.platform == "linux"
# Python or Paddle reads these while it starts, so each set of their values gets its own server.
_READ_AT_START = ("FLAGS_", "CUSTOM_DEVICE_", "GLOG_", "OMP_", "PROTOCOL_BUFFERS_", "LC_", "LANG")
_READ_AT_START += ("PYTHONHASHSEED", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONWARNINGS")
# With these, the server itself would start under `ppckpt run`, and so would every later child.
_FOR_THE_CHILD = ("PYTHONPATH", "PPCKPT_RUN")
_servers = {}


class Request(NamedTuple):
    """What a child is to run. Its standard streams travel apart, as file descriptors."""

    arguments: list
    cwd: str
    env: dict
    new_session: bool


class Popen(subprocess.Popen):
    """Starts `python *arguments`, which are a script, `-c CODE` or `-m MODULE`, and its words."""

    def __init__(self, arguments, **options):
        unsupported = options.keys() & {"preexec_fn", "pass_fds", "shell", "process_group"}
        assert not unsupported, f"{unsupported} needs plain subprocess"
        self._options = options
        super().__init__([sys.executable, *map(str, arguments)], **options)

    if CAN_FORK:

        def _execute_child(self, command, *details):
            pipes = details[9:15]  # Both ends for stdin, stdout and stderr, or -1.
            child_ends = pipes[0], pipes[3], pipes[5]
            streams = [number if end == -1 else end for number, end in enumerate(child_ends)]
            self.pid, self._parent = self._fork(make_request(command, self._options), streams)
            self._close_pipe_fds(*pipes)

        def _fork(self, request, streams):
            parent, theirs = multiprocessing.Pipe()
            with theirs, tempfile.TemporaryFile() as file:
                pickle.dump(tuple(request), file)
                file.seek(0)
                descriptors = [file.fileno(), theirs.fileno(), *streams]
                socket.send_fds(_server_for(request.env), [b"."], descriptors)
            return parent.recv(), parent

        def poll(self):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.wait(0)

        def wait(self, timeout=None):
            if self.returncode is None:
                seconds = None if timeout is None else max(timeout, 0)
                if not self._parent.poll(seconds):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._parent:
                    assert self._parent.recv() == "ended"
                    self._parent.send("reap")
                    self.returncode = self._parent.recv()
            return self.returncode


def run(arguments, *, input=None, capture_output=False, timeout=None, check=False, **options):
    """Like `subprocess.run([sys.executable, *arguments], ...)`."""
    if capture_output:
        options.update(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    if input is not None:
        options.update(stdin=subprocess.PIPE)
    with Popen(arguments, **options) as process:
        try:
            output, errors = process.communicate(input, timeout)
        finally:
            process.kill()
    done = subprocess.CompletedProcess(process.args, process.returncode, output, errors)
    if check:
        done.check_returncode()
    return done


def make_request(command, options):
    env = os.environ if options.get("env") is None else options["env"]
    return Request(
        arguments=command[1:],
        cwd=os.path.abspath(options.get("cwd") or "."),
        env={name: os.fspath(value) for name, value in env.items()},
        new_session=options.get("start_new_session", False),
    )


def _server_for(env):
    at_start = frozenset(item for item in env.items() if item[0].startswith(_READ_AT_START))
    if at_start not in _servers:
        ours, theirs = socket.socketpair()
        with theirs:
            env = {name: value for name, value in env.items() if name not in _FOR_THE_CHILD}
            command = [sys.executable, __file__]
            server = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=env)
        atexit.register(server.kill)
        _servers[at_start] = ours
    return _servers[at_start]


def _serve():
    """Import Paddle and fork for each request. Only a child returns, with what it is to run."""
    env_before = dict(os.environ)
    for module in ("zlib", "numpy.random", "paddle"):  # Paddle 2.6's own zlib must come last.
        importlib.import_module(module)
    set_by_paddle = dict(os.environ.items() - env_before.items())
    gc.freeze()  # Collections would make each child copy all of Paddle's heap.
    requests = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(requests, 1, 5)[1]:
        if os.fork() == 0:
            requests.close()
            request_file, test, *streams = descriptors
            with open(request_file, "rb") as file:
                request = Request(*pickle.load(file))
            ready = _fork_and_report(multiprocessing.connection.Connection(test), streams)
            return request._replace(env=request.env | set_by_paddle), streams, ready
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    sys.exit()


def _fork_and_report(test, streams):
    """Return in a new child, with a pipe to close once the test may signal it.

    Its parent stays to report how it ends, which only a parent learns.
    """
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        test.close()
        os.close(reader)
        return writer
    try:
        for descriptor in (writer, *streams):
            os.close(descriptor)
        os.read(reader, 1)
        test.send(pid)
        # As with `subprocess`, a child that has ended keeps its id until the test waits for it.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        test.send("ended")
        test.recv()
        test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def become(request, streams):
    """Give this forked process the surroundings that a new one would have."""
    if request.new_session:
        os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in set(streams) - {0, 1, 2}:
        os.close(descriptor)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.env)
    tempfile.tempdir = None
    # Children that shared a seed could agree on the very state that a test should see restored.
    sys.modules["numpy.random"].seed()
    # The old streams remember whether they could seek. Loggers hold them, so they are set up anew.
    for number, stream in enumerate([sys.stdin, sys.stdout, sys.stderr]):
        raw = io.FileIO(number, "w" if number else "r", closefd=False)
        buffered = io.BufferedWriter(raw) if number else io.BufferedReader(raw)
        encoding, errors = stream.encoding, stream.errors
        stream.__init__(buffered, encoding, errors, line_buffering=number == 2 or raw.isatty())


def _skip_native_exit_handlers():
    """End the process once Python has shut down, with the status that it would have had.

    Paddle 2.6 has a thread, brpc's sampler, that may hold a mutex at the moment of a fork. The
    child inherits it locked, and one of Paddle's exit handlers would wait for it for ever.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # The last handler runs first, and is given the status.


def execute(arguments):
    """Do what `python *arguments` does."""
    if arguments[0] == "-u" or os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    assert first in ("-c", "-m") or not first.startswith("-"), f"{first} needs plain subprocess"
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    folder = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))
    extra = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = [folder, *map(os.path.abspath, extra)]
    if first == "-m":
        sys.argv = ["-m", *rest[1:]]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    _request, _streams, _ready = _serve()
    become(_request, _streams)
    if sys.modules["paddle"].__version__.startswith("2."):
        _skip_native_exit_handlers()
    os.close(_ready)
    sys.modules["forked_python"] = sys.modules["__main__"]
    execute(_request.arguments)
