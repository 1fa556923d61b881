"""A forked child behaves as a new process does, or the tests that use one would prove nothing."""

import os
import signal
import subprocess
import sys
import time

import forked_python
import psutil
import pytest

pytestmark = pytest.mark.slow

REPORT = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path[:2], os.getcwd(), os.environ["WORD"], input())
print("ppckpt" in sys.modules, file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("start", [["-c", REPORT], ["-m", "report"], ["report.py"]], ids=len)
def test_a_child_sees_and_does_what_a_new_process_does(start, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    env = {**os.environ, "WORD": "word", "PYTHONPATH": str(tmp_path / "more")}
    options = {"cwd": tmp_path, "env": env, "input": "typed", "capture_output": True, "text": True}
    forked = forked_python.run([*start, "a b"], **options)
    new = subprocess.run([sys.executable, *start, "a b"], **options)
    assert (forked.returncode, forked.stdout, forked.stderr) == (3, new.stdout, new.stderr)


def test_an_error_is_printed_and_fails_the_child():
    done = forked_python.run(["-c", "1 / 0"], capture_output=True, text=True)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_no_two_children_draw_the_same_numbers():
    code = "import random, numpy, paddle\n"
    code += "print(random.random(), numpy.random.rand(), float(paddle.rand([1], 'float64')[0]))"
    first, second = (forked_python.run(["-c", code], capture_output=True) for _ in range(2))
    pairs = zip(first.stdout.split(), second.stdout.split())
    assert [one != other for one, other in pairs] == [True] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups to signal")
def test_a_child_can_be_waited_for_and_killed_with_its_group():
    code = "import time; print('ready', flush=True); time.sleep(600)"
    with forked_python.Popen(["-c", code], stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdout.readline() == b"ready\n" and child.poll() is None
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.01)
        os.killpg(child.pid, signal.SIGKILL)
        assert child.communicate(timeout=60) == (b"", None)
    assert child.returncode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks its children")
def test_a_child_that_ended_can_be_signalled_until_it_is_waited_for():
    with forked_python.Popen(["-c", "exit(3)"], start_new_session=True) as child:
        process = psutil.Process(child.pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        time.sleep(0.2)  # Time for anybody who would reap it too early.
        os.killpg(child.pid, signal.SIGTERM)
        assert child.wait(60) == 3 and not process.is_running()
