"""A run behind a link to a disk that is not mounted is neither empty nor new."""

import sys

import pytest
from cli.command_line import run as command
from runs.stamped import Stamped, stamps

import ppckpt

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")


@pytest.mark.parametrize("inside", ["", "experiment/run"])
def test_a_run_on_a_disk_that_is_not_mounted_is_an_error(tmp_path, inside):
    disk, run, job = tmp_path / "disk", tmp_path / "output" / inside, Stamped()
    (disk / "runs").mkdir(parents=True)
    (tmp_path / "output").symlink_to(disk / "runs")
    with job.checkpointer(run) as checkpointer:
        job.save(checkpointer, 1)
    disk.rename(tmp_path / "unmounted")
    message = "output is a link to .*disk/runs, which is not there"
    for use in (
        lambda: ppckpt.init_model({"save_model_dir": str(run), "auto_resume": True}, job.model),
        lambda: job.checkpointer(run).restore(),
        lambda: ppckpt.list_checkpoints(run),
    ):
        with pytest.raises(ppckpt.CheckpointError, match=message) as raised:
            use()
        assert not isinstance(raised.value, ppckpt.CheckpointNotFoundError)
    with pytest.raises(ppckpt.SaveError, match=message):
        job.save(job.checkpointer(run), 2)
    assert "which is not there" in command("ls", run, status=1).err
    assert not disk.exists()
    (tmp_path / "unmounted").rename(disk)
    assert stamps(run) == {"step-1": 1}


def test_a_broken_link_inside_a_run_does_no_harm(tmp_path):
    job = Stamped()
    (tmp_path / "best_model").symlink_to("pruned")
    with job.checkpointer(tmp_path) as checkpointer:
        job.save(checkpointer, 1)
        assert checkpointer.restore().step == 1
    assert stamps(tmp_path) == {"step-1": 1}
