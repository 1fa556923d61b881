"""A Python has only the system calls and constants that the headers of its build had."""

import re
from pathlib import Path

import pytest
from runs.stamped import Stamped, stamps

import ppckpt
from ppckpt.storage.system import calls

# What Debian's Python has, and conda-forge's 3.11.9, which is built against glibc 2.12, has not.
ABSENT_FROM_CONDA = re.compile(
    r"(?<!`)\b(?:"
    r"os\.(?:GRND_|MFD_|RWF_|O_PATH|O_TMPFILE|P_PIDFD|SEEK_DATA|SEEK_HOLE|copy_file_range|getrandom"
    r"|memfd_create|pidfd_open)"
    r"|fcntl\.F_(?:OFD_|SEAL_|ADD_SEALS|GET_SEALS|[GS]ETPIPE_SZ)"
    r"|mmap\.MADV_(?:FREE|HUGEPAGE|NOHUGEPAGE)|signal\.pidfd_send_signal"
    r"|time\.CLOCK_(?:BOOTTIME|TAI)|select\.EPOLLEXCLUSIVE|resource\.(?:prlimit|RLIMIT_RTTIME)"
    r")\w*"
)


def test_the_package_uses_no_name_that_condas_builds_lack():
    used = {
        f"{path.name}: {name}"
        for path in Path(ppckpt.__file__).parent.rglob("*.py")
        for name in ABSENT_FROM_CONDA.findall(path.read_text(encoding="utf-8"))
    }
    assert not used


def test_a_python_without_the_locks_constant_saves_and_holds_the_lock(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl", reason="Windows has another lock")
    monkeypatch.delattr(fcntl, "F_OFD_SETLK", raising=False)
    job = Stamped()
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1)
        with open(tmp_path / ".ppckpt/writer.lock", "r+") as other, pytest.raises(BlockingIOError):
            calls.lock(other.fileno())
    assert stamps(tmp_path) == {"step-1": 1}
