"""Runs `ppckpt check` in this process, on jobs that are forked with Paddle already imported."""

import functools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import forked_python
import ranks_launcher
from cli.command_line import run

from ppckpt.check import process

JOBS = Path(__file__).with_name("jobs.py")
_START_JOB = Path(__file__).with_name("start_job.py")


def _start_forked(words, environment, output, ranks=1):
    arguments = [_START_JOB, *words[1:]]
    options = {"env": environment, "start_new_session": True}
    options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    if ranks == 1:
        return forked_python.Popen(arguments, **options)
    return ranks_launcher.launch(arguments, ranks, "log", **options)


def check(*arguments, status, flags=("--json",), ranks=1):
    start = functools.partial(_start_forked, ranks=ranks)
    with mock.patch.object(process, "_start", start if forked_python.CAN_FORK else process._start):
        result = run("check", *flags, sys.executable, JOBS, *arguments, status=status)
    return result.json if "--json" in flags else result
