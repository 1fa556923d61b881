"""How `ppckpt run` looks after its command: signals, leftovers, restarts and `paddle.save`."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import ppckpt
from ppckpt.processes import is_running

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")]

PYTHON = sys.executable
# It reports as ppckpt's loops do, and takes a while to save.
TRAINER = """
    import os, signal, sys, time
    from ppckpt import run_events
    signal.pthread_sigmask(signal.SIG_BLOCK, [2, 15])
    run_events.report("catches_signals")
    print(os.getpid(), flush=True)
    number = signal.sigwait([2, 15])
    time.sleep(0.3)
    print("saved for", int(number), "with", len(signal.sigpending()), "more", flush=True)
    run_events.report("stopped")
    sys.exit(75)
"""
# As PaddleX does, it passes on neither signals nor the status.
PARENT = "import subprocess, sys; subprocess.run([sys.executable, 'trainer.py'], check=True)"
SLEEPER = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words, **scripts):
        for name, text in scripts.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        path = [Path(ppckpt.__file__).parent.parent, Path(__file__).parent, *sys.path]
        job = subprocess.Popen(
            [PYTHON, "-m", "ppckpt", "run", *words],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(job)
        return job

    yield start
    for job in started:
        job.kill()
        job.communicate()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("send", [os.kill, getattr(os, "killpg", None)])
def test_a_signal_reaches_a_trainer_once_at_any_depth(start, tmp_path, number, send):
    script = f"{PYTHON} parent.py; touch next_line"
    job = start("sh", "-c", script, parent=PARENT, trainer=TRAINER)
    trainer = int(job.stdout.readline())
    send(job.pid, number)
    output, _ = job.communicate(timeout=120)
    assert (job.returncode, output) == (75, f"saved for {int(number)} with 0 more\n")
    assert not is_running(trainer) and not (tmp_path / "next_line").exists()


def test_a_trainer_whose_parent_is_killed_saves_and_stops(start):
    job = start(PYTHON, "parent.py", parent=PARENT, trainer=TRAINER)
    psutil.Process(int(job.stdout.readline())).parent().kill()
    assert "saved for 15" in job.communicate(timeout=120)[0] and job.returncode == 75


def test_a_script_with_a_handler_of_its_own_gets_the_signal_below_a_shell(start):
    unhooked = TRAINER.replace("run_events.report", "str")
    job = start("sh", "-c", f"{PYTHON} trainer.py; true", trainer=unhooked)
    job.stdout.readline()
    job.terminate()
    assert job.communicate(timeout=120)[0] == "saved for 15 with 0 more\n"
    assert job.returncode == -signal.SIGTERM


@pytest.mark.parametrize("end", ["exit", "kill", "kill the group"])
def test_nothing_outlives_the_command(start, end):
    job = start("sh", "-c", f"{PYTHON} sleeper.py & read line; exit 3", sleeper=SLEEPER)
    sleeper = int(job.stdout.readline())
    if end == "exit":
        job.communicate("\n", timeout=120)
        assert job.returncode == 3 and not is_running(sleeper)
    else:
        (os.kill if end == "kill" else os.killpg)(job.pid, signal.SIGKILL)
        eventually(lambda: not is_running(sleeper))


def test_ctrl_z_stops_the_command_until_it_is_continued(start):
    job = start("sh", "-c", "echo $$; read line")
    command = psutil.Process(int(job.stdout.readline()))
    job.send_signal(signal.SIGTSTP)
    for process in (command, psutil.Process(job.pid)):
        eventually(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    job.send_signal(signal.SIGCONT)
    job.communicate("\n", timeout=120)
    assert job.returncode == 0


def test_restarts_go_on_from_the_checkpoint_to_the_same_weights(start, tmp_path):
    script = """
        import os
        from test_compat_hapi import Kill, fit
        kills = [] if os.path.exists("run") else [Kill("on_train_batch_end", 7, 9)]
        resumed = fit("run", *kills, save_batch_step=2, verbose=1)
        assert resumed == fit("unbroken")
    """
    job = start("--restarts", "3", PYTHON, "job.py", job=script)
    output, errors = job.communicate(timeout=300)
    assert job.returncode == 0, errors
    assert "signal 9. Starting it again (restart 1 of 3)" in errors and "No trainer" not in errors
    assert "Going on after step 6" in output + errors


@pytest.mark.parametrize(
    ("step", "status", "starts", "message"),
    [
        ("5", 3, 2, "saved nothing new since its restart"),
        ("os.getpid()", 3, 4, "all 3 restarts are used up"),
        ("os.getpid()", 75, 1, ""),
    ],
)
def test_restarts_end(start, step, status, starts, message):
    script = f"""
        import os, sys
        from ppckpt import run_events
        run_events.report("saved", run="run", step={step})
        print("started")
        sys.exit({status})
    """
    job = start("--restarts=3", PYTHON, "job.py", job=script)
    output, errors = job.communicate(timeout=120)
    assert (job.returncode, output.count("started")) == (status, starts) and message in errors


def test_without_a_trainer_it_says_so_and_paddle_save_is_atomic(start, tmp_path):
    script = """
        import io, os, paddle
        class Kill:
            def __reduce__(self):
                os.kill(os.getpid(), 9)
        paddle.save({"step": 1}, "out/latest.pdparams")
        os.symlink("latest.pdparams", "out/link")
        os.chmod("out/latest.pdparams", 0o640)
        paddle.save({"step": 2}, "out/link")
        paddle.save({"step": 3}, buffer := io.BytesIO())
        assert buffer.getvalue()
        paddle.save({"step": 4, "kill": Kill()}, "out/latest.pdparams")
    """
    job = start(PYTHON, "job.py", job=script)
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == -signal.SIGKILL and errors.count("No trainer was hooked") == 1
    file = tmp_path / "out/latest.pdparams"
    assert pickle.loads(file.read_bytes())["step"] == 2 and file.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(file.parent)) == ["latest.pdparams", "link"]


def test_flags_without_a_trainer_draw_a_warning(start):
    assert "No trainer was hooked" in start("--auto-resume", "sh", "-c", "exit").communicate()[1]
