"""Starts real ranks under paddle.distributed.launch, with gloo on loopback."""

import atexit
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import types
from importlib.metadata import version
from pathlib import Path

import forked_python

GLOO = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo", "OMP_NUM_THREADS": "1"}
_LAUNCHER = ["-m", "paddle.distributed.launch"]
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000


@functools.cache
def private_network():
    """What to put before a command to give it a network of its own, where the system allows that.

    Paddle's store listens on every interface, and jobs that run at once could pick the same port.
    """
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    probe = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True)
    return prefix if probe and probe.returncode == 0 else []


def launch(script_and_args, ranks, log_dir, forked=True, **popen_arguments):
    """Start the launcher. With `forked`, neither it nor a rank has to import Paddle."""
    arguments = list(map(str, script_and_args))
    needs_our_server = any("://" in argument for argument in arguments)
    network = [] if needs_our_server else private_network()
    arguments[:0] = [f"--nproc_per_node={ranks}", "--host=127.0.0.1", f"--log_dir={log_dir}"]
    popen_arguments["env"] = {**popen_arguments.get("env", os.environ), **GLOO}
    # On Paddle 2, ranks must choose protobuf's implementation before they import Paddle.
    if forked and forked_python.CAN_FORK and not version("paddlepaddle").startswith("2."):
        command = [__file__, "private" if network else "shared", *arguments]
        return forked_python.Popen(command, **popen_arguments)
    return subprocess.Popen([*network, sys.executable, *_LAUNCHER, *arguments], **popen_arguments)


def acknowledge_at_once():
    """In a private network, end the delay of 40 ms on each request to Paddle's store."""
    route = "ip route replace table local local 127.0.0.1 dev lo quickack 1"
    subprocess.run(route.split(), check=False)


def _enter_private_network():
    """Do what `private_network()` does, in this process."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare failed")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    acknowledge_at_once()


class _ForkedRank(subprocess.Popen):
    """The launcher's `Popen`: a rank is its child as usual, but does not start Python anew."""

    def __init__(self, command, *, env, stdout, stderr, preexec_fn, shell=False):
        options = {"env": env, "start_new_session": preexec_fn is os.setsid}
        self._request = forked_python.make_request(command, options)
        self._streams = [0, stdout.fileno(), stderr.fileno()]
        super().__init__(command)

    def _execute_child(self, *details):
        sys.stdout.flush()
        self.pid = os.fork()
        self._child_created = True
        if self.pid == 0:
            status = 1
            try:
                status = self._run_rank()
                threading._shutdown()
                atexit._run_exitfuncs()
                sys.stdout.flush()
            finally:
                os._exit(status)  # It must not return into the launcher's code.

    def _run_rank(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGABRT):
            signal.signal(number, signal.SIG_DFL)
        try:
            forked_python.become(self._request, self._streams)
            forked_python.execute(self._request.arguments)
        except SystemExit as ending:
            if isinstance(ending.code, int | None):
                return ending.code or 0
            print(ending.code, file=sys.stderr)
            return 1
        except BaseException:
            traceback.print_exc()
            return 1
        return 0


if __name__ == "__main__":
    from paddle.distributed.launch.utils import process_context

    if sys.argv[1] == "private":
        _enter_private_network()
    process_context.subprocess = types.SimpleNamespace(Popen=_ForkedRank)
    forked_python.execute([*_LAUNCHER, *sys.argv[2:]])
