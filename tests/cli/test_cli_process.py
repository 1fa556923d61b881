import contextlib
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
from cli.command_line import dump, run

import ppckpt

COMMAND = [sys.executable, "-m", "ppckpt"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no such names or signals")


@pytest.fixture
def many_tensors(tmp_path):
    """Its report is larger than a pipe holds."""
    return dump(tmp_path / "w.pdparams", {f"w{n:060}": np.ones(1) for n in range(5000)})


@pytest.mark.slow
def test_inspect_loads_neither_paddle_nor_anything_else_that_is_slow(run_dir):
    command = [sys.executable, "-X", "importtime", "-m", "ppckpt", "inspect", run_dir]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"paddle", "tqdm", "fsspec", "filelock", "ml_dtypes", "psutil"}
    assert "weight" in done.stdout


@pytest.mark.parametrize("call", ["", "frobnicate", "ls", "diff a", "average a", "ls . --nope"])
def test_a_wrong_call_exits_with_2(call):
    assert "usage:" in run(*call.split(), status=2).err


def test_version_and_help():
    assert run("--version").out == f"ppckpt {ppckpt.__version__}\n"
    assert "--dry-run" in run("prune", "--help").out


def test_an_error_is_json_too(tmp_path):
    report = run("inspect", tmp_path / "typo", "--json", status=2).json
    assert report["ok"] is False
    assert "typo" in report["error"]


@posix_only
def test_names_from_files_stay_plain_text(tmp_path, job):
    name = "a\x1b[2J\x9b\r\u202e\x07b"
    with job.checkpointer(tmp_path) as checkpointer:
        checkpointer.save(step=1, metrics={name: 1.0}, states={name: name})
    theirs = dump(tmp_path / f"{name}.pdparams", {name + "\n": np.ones(1), "权重": np.ones(1)})
    (tmp_path / f"{name}2.pdparams").write_bytes(b"\x80\x04c" + name.encode() + b"\nx\n.")
    results = [
        run("ls", tmp_path, status=1),
        run("ls", tmp_path, "--json", status=1),
        run("verify", tmp_path, status=1),
        run("inspect", tmp_path),
        run("inspect", theirs),
        run("inspect", tmp_path / "typo", status=2),
        run("diff", tmp_path, theirs, status=1),
    ]
    for result in results:
        assert (result.out + result.err).replace("\n", "").isprintable()
        assert "[2J" in result.out + result.err
    assert "权重" in results[4].out


@pytest.mark.slow
def test_a_gbk_console_gets_chinese_names_and_escapes_for_the_rest(tmp_path):
    path = dump(tmp_path / "w.pdparams", {"权重": np.ones(1), "\U0001f600": np.ones(1)})
    gbk = {**os.environ, "PYTHONIOENCODING": "gbk"}
    done = subprocess.run([*COMMAND, "inspect", path], capture_output=True, check=True, env=gbk)
    assert "权重".encode("gbk") in done.stdout
    assert rb"\U0001f600" in done.stdout


@pytest.mark.slow
def test_run_passes_its_command_on_untouched():
    words = ["--json", "-h", "--", "-o", "a b"]
    script = "import sys; print(sys.argv[1:]); sys.exit(7)"
    command = [*COMMAND, "run", sys.executable, "-c", script, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.strip(), done.returncode) == (str(words), 7)


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(many_tensors):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "inspect", many_tensors], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
@pytest.mark.slow
def test_ctrl_c_gives_no_traceback(many_tensors):
    with subprocess.Popen(
        [*COMMAND, "inspect", many_tensors],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell makes its background jobs ignore the signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"ppckpt: Interrupted.\n", 130)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path):
    termios, fcntl, pty = map(pytest.importorskip, ("termios", "fcntl", "pty"))
    source = dump(tmp_path / "a.pdparams", {"w": np.ones(3 << 20)})
    assert run("convert", source, tmp_path / "b.pdparams").err == ""
    screen, terminal = pty.openpty()
    shown = b""
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen([*COMMAND, "convert", source, tmp_path / "c.pdparams"], stderr=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as output:
            while data := output.read(4096):
                shown += data
    assert b"Writing c.pdparams" in shown


def with_streams(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_change_neither_the_work_nor_the_status(tmp_path, closed):
    source = dump(tmp_path / "a.pdparams", {"w": np.ones(3)})
    for status, *arguments in [
        (0, "ls", tmp_path),
        (0, "convert", source, tmp_path / "b.pdparams"),
        (2, "inspect", tmp_path / "typo"),
        (7, "run", sys.executable, "-c", "raise SystemExit(7)"),
    ]:
        done = with_streams(closed, *arguments)
        assert done.returncode == status
        assert "Traceback" not in done.stderr
        assert "ppckpt: " not in done.stdout  # An error is no part of the report.
    run("diff", source, tmp_path / "b.pdparams")


@posix_only
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="This system has no /dev/full")
@pytest.mark.slow
def test_a_full_stream_gives_one_message_and_the_right_status(tmp_path):
    done = with_streams(">/dev/full", "ls", tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "No space left" in done.stderr
    assert with_streams("2>/dev/full", "inspect", tmp_path / "typo").returncode == 2


@pytest.mark.slow
def test_ls_imports_neither_numpy_nor_the_config(run_dir):
    command = [sys.executable, "-X", "importtime", "-m", "ppckpt", "ls", run_dir]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ppckpt.runs.survey" in imported
    assert not any(name.startswith(("numpy", "ppckpt.config")) for name in imported)
    assert "step-4" in done.stdout
