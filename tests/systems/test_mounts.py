"""Network and bucket mounts, played by a real FUSE mount."""

import contextlib
import errno
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from runs.stamped import Stamped, stamp_of, stamps

import ppckpt
from ppckpt.concurrency import poll
from ppckpt.runtime.agreement import check_shared
from ppckpt.storage import locate, system

pytestmark = pytest.mark.slow

CHANGES = ["mkdir", "rmdir", "unlink", "rename"]
CALLS = ["getattr", "readdir", "create", "open", "read", "write", "flush", "fsync", "fsyncdir"]


@contextlib.contextmanager
def mounted(tmp_path_factory, *options):
    if not (
        os.access("/dev/fuse", os.W_OK)
        and shutil.which("fusermount3")
        and importlib.util.find_spec("mfusepy")
    ):
        pytest.skip("a FUSE mount needs /dev/fuse, fuse3 and mfusepy")
    folder, point = tmp_path_factory.mktemp("disk"), tmp_path_factory.mktemp("mount")
    script = Path(__file__).with_name("faulty_mount.py")
    with subprocess.Popen([sys.executable, script, folder, point, *options]) as server:
        try:
            poll(lambda: point.is_mount() or server.poll(), 60)
            if not point.is_mount():
                pytest.skip("this system does not let us mount")
            yield SimpleNamespace(
                point=point,
                folder=folder,
                plan=lambda **plan: os.setxattr(point, "user.plan", json.dumps(plan).encode()),
                faults=lambda: int(os.getxattr(point, "user.plan")),
            )
        finally:
            subprocess.run(["fusermount3", "-uz", point], check=False)
            server.kill()


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    with mounted(tmp_path_factory) as mount:
        yield mount


@pytest.fixture
def run(mount, tmp_path):
    yield mount.point / tmp_path.name
    mount.plan()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(system, "time", SimpleNamespace(sleep=asked.append))
    return asked


def save(job, run, step):
    with job.checkpointer(run, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, step, ["latest", f"step-{step}"])


def names_in(run):
    return {path.name.split(".")[0] for path in run.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize(
    ("call", "late"), [(call, False) for call in CALLS + CHANGES] + [(c, True) for c in CHANGES]
)
def test_a_fault_that_passes_costs_nothing_on_any_call(mount, run, call, late):
    job, step = Stamped(), 1
    save(job, run, step)
    for nth in range(1, int(os.environ.get("PPCKPT_FAULTS", "2")) + 1):
        for code in (errno.EIO, errno.ESTALE):
            step += 1
            mount.plan(call=call, nth=nth, errno=code, late=late)
            save(job, run, step)
            assert mount.faults() or nth > 1
            job.stamp(-1)
            mount.plan(call=call, nth=nth, errno=code, late=late)
            assert job.checkpointer(run).restore().step == job.held() == step
            assert stamps(mount.folder / run.name) == {"latest": step, f"step-{step}": step}
    assert names_in(mount.folder / run.name) == {"checkpoint", "latest", f"step-{step}"}


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
def test_a_fault_that_stays_fails_the_save_soon_and_loses_nothing(mount, run, call, pauses):
    job = Stamped()
    save(job, run, 1)
    mount.plan(call=call, errno=errno.EIO)
    with pytest.raises(ppckpt.SaveError, match=f"was not saved.*Input/output error.*{run.name}"):
        save(job, run, 2)
    assert pauses[0] < pauses[1] and sum(pauses) < 10
    mount.plan()
    assert stamps(run) == {"latest": 1, "step-1": 1}


@pytest.mark.parametrize("call", ["read", "open", "getattr", "readdir"])
def test_a_mount_that_stays_stale_is_neither_damage_nor_a_fresh_start(mount, run, call):
    job = Stamped()
    save(job, run, 1)
    mount.plan(call=call, errno=errno.ESTALE)
    with pytest.raises(ppckpt.CheckpointError, match="Stale file handle") as raised:
        job.checkpointer(run).restore()
    assert not isinstance(raised.value, ppckpt.CorruptCheckpointError)


def test_a_handle_that_went_stale_is_opened_again(mount, run):
    save(Stamped(), run, 1)
    early = ppckpt.open_checkpoint(run / "latest")
    mount.plan(forget=True)
    assert stamp_of(early) == 1 and mount.faults()


def test_a_stale_handle_never_reads_the_file_that_took_its_name(mount, run):
    job = Stamped()
    save(job, run, 1)
    early = ppckpt.open_checkpoint(run / "latest")
    save(job, mount.folder / run.name, 2)  # As another client of the server would.
    mount.plan(forget=True)
    with pytest.raises(ppckpt.CheckpointNotFoundError, match="was replaced"):
        stamp_of(early)


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EPERM, errno.ENOTSUP])
def test_a_mount_that_replaces_no_file_works(mount, run, code):
    job = Stamped()
    mount.plan(call="rename", onto_a_file=True, errno=code)
    save(job, run, 1)
    reader = ppckpt.open_checkpoint(run / "latest")
    for step in (2, 3):
        save(job, run, step)
    assert mount.faults() and stamps(run) == {"latest": 3, "step-3": 3}
    assert stamp_of(reader) == 1
    assert names_in(run) == {"checkpoint", "latest", "step-3"}
    assert (run / "checkpoint").read_text() == "model_checkpoint_path:step-3\n"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.ENOTSUP])
def test_a_mount_without_rename_is_refused_before_anything_is_written(mount, run, code):
    job = Stamped()
    save(job, mount.folder / run.name, 1)
    before = sorted(run.rglob("*"))
    mount.plan(call="rename", errno=code)
    with pytest.raises(ppckpt.SaveError, match="cannot rename.*s3://bucket"):
        save(job, run, 2)
    assert sorted(run.rglob("*")) == before
    assert stamps(run) == {"latest": 1, "step-1": 1}


def test_a_rank_sees_a_run_whose_absence_its_host_has_cached(tmp_path_factory):
    with mounted(tmp_path_factory, "negative_timeout=600") as mount:
        run = mount.point / "job" / "run"
        assert not run.exists()
        (mount.folder / "job/run/.ppckpt").mkdir(parents=True)  # Rank 0, on another host.
        (mount.folder / "job/run/.ppckpt/probe").touch()
        assert not run.exists()
        from_rank_0 = ["probe", True]
        ranks = SimpleNamespace(
            rank=1, world_size=2, combine=lambda value, join, _: join([from_rank_0.pop(0), value])
        )
        check_shared(locate(run), ranks)
        assert (run / ".ppckpt/probe").exists()
