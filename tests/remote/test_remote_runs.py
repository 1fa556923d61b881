import pickle
from pathlib import Path

import numpy as np
import pytest
from cli.command_line import listed, run
from ranks_launcher import launch
from remote.conftest import left_in_work_folder
from remote.s3_server import key_of
from rigs import MODES, Rig, assert_same
from runs import test_trainer_mirror as trainer_mirror
from runs.stamped import stamp_of, stamps
from training import trainer_runs

import ppckpt
from ppckpt.storage import locate


@pytest.mark.parametrize("mode", MODES)
def test_auto_resume_goes_on_exactly(url, mode):
    config = {"Global": {"save_model_dir": url, "auto_resume": True}}
    first = Rig(mode)
    assert ppckpt.init_model(config, *first.parts) == {}
    for epoch in (1, 2):
        ppckpt.save_model(*first.train(epoch).parts, url, epoch=epoch, global_step=epoch)
    expected = first.train(3).weights()
    second = Rig(mode)
    assert ppckpt.init_model(config, *second.parts) == {"start_epoch": 3, "global_step": 2}
    assert_same(second.train(3).weights(), expected)


def test_retention_and_the_record_hold(url, job):
    keep = ppckpt.Keep(last=1, best=1, metric="acc")
    with job.checkpointer(url, keep=keep) as checkpointer:
        for step, acc in enumerate([0.1, 0.9, 0.5, 0.6], 1):
            job.save(checkpointer, step, metrics={"acc": acc}, background=step % 2)
    assert stamps(url) == {"step-2": 2, "step-4": 4}
    folder = locate(url)
    assert (folder / "checkpoint").read_small().split()[-1] == b"model_checkpoint_path:step-4"
    assert not left_in_work_folder(url)
    assert pickle.loads((folder / "step-4.pdparams").read_small())["weight"][0, 0] == 4


def test_resume_falls_back_past_a_damaged_object(url, job):
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 1)
        job.save(checkpointer, 2)
        spoilt = locate(url) / "step-2.pdopt"
        data = spoilt.read_small()
        spoilt.storage.replace(spoilt.path, data[:999] + b"!" + data[1000:])
        assert checkpointer.restore().step == job.held() == 1


def test_a_handle_never_shows_a_later_save(url, job):
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 1, "latest")
        handle = ppckpt.open_checkpoint(url)
        job.save(checkpointer, 2, "latest")
    with pytest.raises(ppckpt.CheckpointNotFoundError, match="replaced"):
        handle.weights()


def test_every_command_works_there(url, job, tmp_path):
    with job.checkpointer(tmp_path / "run") as checkpointer:
        for step in (1, 2, 3):
            job.save(checkpointer, step)
    run("cp", tmp_path / "run", url)
    assert list(listed(url)) == ["step-1", "step-2", "step-3"]
    run("verify", url)
    assert run("inspect", url, "--stats", "--json").json["tensors"][0]["max"] == 3
    run("average", f"{url}/step-1", url, "-o", f"{url}-out/mean.pdparams")
    run("convert", f"{url}-out/mean.pdparams", f"{url}-out/mean.safetensors")
    run("convert", url, f"{url}-out/mean.safetensors", status=2)
    run("cp", f"{url}-out/mean.safetensors", tmp_path)
    run("diff", tmp_path / "mean.safetensors", f"{url}/step-2")
    run("prune", url, "--last", 2)
    assert "nothing to repair" in run("repair", url).out
    run("cp", url, f"{url}/", status=2)
    run("cp", url, tmp_path / "back")
    assert stamps(tmp_path / "back") == {"step-2": 2, "step-3": 3}
    assert "step-2" in run("inspect", f"{url}/step-22", status=2).err


def test_a_job_goes_on_from_its_mirror_on_a_fresh_machine(url, job, tmp_path):
    with job.checkpointer(tmp_path / "lost", mirror=url) as checkpointer:
        job.save(checkpointer, 1, "latest")
    job.stamp(0)
    with job.checkpointer(tmp_path / "fresh", mirror=url) as checkpointer:
        assert checkpointer.restore().step == job.held() == 1
        job.save(checkpointer, 2, "latest")
    assert stamps(url) == {"latest": 2}


def test_a_trainers_folders_go_through_the_mirror_too(url, tmp_path):
    with trainer_mirror.job(tmp_path / "lost", url) as (trainer, mirror):
        mirror.timeout = 60
        for step in (1, 2):
            trainer_mirror.save(trainer, step, value=step)
            trainer_mirror.catch_up(mirror)
    assert [name for name in locate(url).list_dir() if name != ".ppckpt"] == ["checkpoint-2"]
    with trainer_mirror.job(tmp_path / "fresh", url) as (trainer, mirror):
        assert trainer_mirror.resume(trainer, mirror) == (2, 2)


def test_a_run_can_be_a_whole_bucket(s3, s3_server, proxy, job):
    bucket = key_of(s3)
    s3_server.client.create_bucket(Bucket=bucket)
    with job.checkpointer(f"s3://{bucket}/") as checkpointer:
        assert checkpointer.restore() is None
        job.save(checkpointer, 1)
    assert stamp_of(ppckpt.open_checkpoint(f"s3://{bucket}")) == 1
    assert {request.path.split("?")[0].split("/")[1] for request in proxy.requests} == {bucket}


def test_real_ranks_save_and_resume_shards(s3, tmp_path):
    with launch([Path(__file__).with_name("sharded_job.py"), s3], 2, tmp_path / "log") as ranks:
        assert ranks.wait() == 0, (tmp_path / "log" / "workerlog.0").read_text()
    whole = {"weight": np.arange(24, dtype="float32").reshape(4, 6) + 2}
    assert list(listed(s3)) == ["step-2"]
    run("cp", f"{s3}/step-2", tmp_path / "copy" / "final")
    run("convert", s3, tmp_path / "joined.pdparams")
    for path in (s3, tmp_path / "copy", tmp_path / "joined.pdparams"):
        assert_same(ppckpt.open_checkpoint(path).weights(), whole)


def test_the_trainer_is_killed_and_goes_on_exactly(s3, tmp_path):
    settings = ["Global.save_batch_step=5", "Global.async_save=true"]
    with trainer_runs.start("train", "resnet_static", s3, *settings) as first:
        trainer_runs.read_until_step(first, 17)
        first.kill()
    output = trainer_runs.run("train", "resnet_static", s3, *settings)
    assert trainer_runs.steps_in(output)[0] > 10
    run("cp", s3, tmp_path / "copy")
    trainer_runs.run("train", "resnet_static", tmp_path / "unbroken")
    trainer_runs.assert_same_run(tmp_path / "copy", tmp_path / "unbroken")
