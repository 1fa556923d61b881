"""Starts real ranks under paddle.distributed.launch, with gloo on loopback."""

import os
import subprocess
import sys


def launch(script_and_args, ranks, log_dir, **popen_arguments):
    environment = {
        **popen_arguments.pop("env", os.environ),
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-m",
        "paddle.distributed.launch",
        f"--nproc_per_node={ranks}",
        "--host=127.0.0.1",
        f"--log_dir={log_dir}",
        *map(str, script_and_args),
    ]
    return subprocess.Popen(command, env=environment, **popen_arguments)
