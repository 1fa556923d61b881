"""The real trainer under paddle.distributed.launch."""

import contextlib
import importlib.metadata
import re
import subprocess
import time

import numpy as np
import psutil
import pytest
from ranks_launcher import launch
from trainer_runs import ROOT, WORKERS, arguments, assert_same_run, run, steps_in

import ppckpt

pytestmark = pytest.mark.slow

TWO_RANKS = "DataLoader.Train.sampler.batch_size=32", "Global.save_batch_step=0"


class Job:
    def __init__(self, ranks, log_dir, *call, fleet=False):
        self._log_dir = log_dir
        command = [*[ROOT / "tests/training/with_fleet.py"] * fleet, *arguments("train", *call)]
        self.launcher = launch(command, ranks, log_dir, stdout=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(psutil.NoSuchProcess):
            for rank in self.ranks() if self.launcher.poll() is None else []:
                rank.kill()
        self.launcher.kill()
        self.launcher.wait()

    def ranks(self):
        return psutil.Process(self.launcher.pid).children()

    def output(self):
        logs = sorted(self._log_dir.glob("workerlog.*"))
        return "".join(log.read_text(errors="replace") for log in logs)

    def wait_for_step(self, step):
        for _ in range(30_000):
            if step in steps_in(self.output()):
                return
            assert self.launcher.poll() is None, self.output()
            time.sleep(0.02)
        raise AssertionError(self.output())

    def kill_a_rank_after(self, step):
        self.wait_for_step(step)
        self.ranks()[-1].kill()
        assert self.launcher.wait(timeout=600) != 0

    def finish(self):
        assert self.launcher.wait(timeout=600) == 0, self.output()
        return self.output()


@pytest.fixture(scope="module")
def data_parallel(tmp_path_factory):
    """An unbroken dygraph run on two ranks."""
    folder = tmp_path_factory.mktemp("data_parallel")
    with Job(2, folder / "log", "resnet_dygraph", folder / "run", *TWO_RANKS) as job:
        job.finish()
    return folder / "run"


def killed_and_resumed_under_fleet(folder, config, *overrides):
    call = config, folder / "run", *TWO_RANKS, *overrides, "Global.save_batch_step=4"
    with Job(2, folder / "killed", *call, fleet=True) as job:
        job.kill_a_rank_after(6)
    killed_at = ppckpt.list_checkpoints(folder / "run")[-1].step
    with Job(2, folder / "resumed", *call, fleet=True) as job:
        output = job.finish()
    assert steps_in(output)[0] == killed_at + 1
    best = ppckpt.open_checkpoint(folder / "run/best_accuracy").metrics
    assert f"acc: {best['acc']}\n" in run("eval", *call)
    return output


def test_the_static_graph_resumes_exactly_in_fleets_collective_mode(tmp_path):
    amp = "AMP.scale_loss=128.0", "AMP.use_dynamic_loss_scaling=true"
    # As a user's CPUs run it, without stand-ins: the two ways of averaging must agree too.
    with Job(2, tmp_path / "log", "resnet_static", tmp_path / "unbroken", *TWO_RANKS, *amp) as job:
        job.finish()
    assert "Fleet made the step" in killed_and_resumed_under_fleet(tmp_path, "resnet_static", *amp)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_sharded_optimizer_resumes_to_the_bits_of_a_whole_one(tmp_path, data_parallel):
    assert "sharding" in killed_and_resumed_under_fleet(tmp_path, "resnet_sharded")
    unbroken = data_parallel
    # Paddle 2's sharded step also sends round batch-norm statistics, which changes them.
    if importlib.metadata.version("paddlepaddle").startswith("2."):
        unbroken = tmp_path / "unbroken"
        with Job(2, tmp_path / "log", "resnet_sharded", unbroken, *TWO_RANKS, fleet=True) as job:
            job.finish()
    assert_same_run(tmp_path / "run", unbroken)


def test_two_ranks_stop_on_one_step_at_sigterm_and_resume_exactly(tmp_path, data_parallel):
    call = ("resnet_dygraph", tmp_path / "run", *TWO_RANKS, WORKERS, "Global.async_save=true")
    with Job(2, tmp_path / "log1", *call) as job:
        job.wait_for_step(3)
        job.launcher.terminate()
        job.launcher.wait(timeout=600)
        stops = re.findall(r"Stopping after step (\d+)", job.output())
        assert len(stops) == 2 and stops[0] == stops[1], job.output()
    assert ppckpt.list_checkpoints(tmp_path / "run")[-1].name == f"step-{stops[0]}"

    with Job(2, tmp_path / "log2", *call) as job:
        assert steps_in(job.finish())[0] == int(stops[0]) + 1
    assert_same_run(tmp_path / "run", data_parallel)


def test_partial_fc_is_killed_on_three_ranks_and_goes_on_learning_on_two(tmp_path):
    call = ("partial_fc", tmp_path / "run", "Arch.width=8", "Global.save_batch_step=5")
    call += ("DataLoader.Train.sampler.batch_size=16", "Global.epoch_num=4")
    with Job(3, tmp_path / "log0", *call) as job:
        job.kill_a_rank_after(66)
        before = losses_in(job.output())
    killed_at = ppckpt.list_checkpoints(tmp_path / "run")[-1].step
    score_before = ppckpt.open_checkpoint(tmp_path / "run/latest").metrics

    with Job(2, tmp_path / "log1", *call) as job:
        output = job.finish()
    assert steps_in(output)[0] == killed_at + 1
    # Class centres that were lost or shuffled would send the loss back to where it began.
    assert np.mean(losses_in(output)[:5]) < 0.7 * np.mean(before[:5])
    best = ppckpt.open_checkpoint(tmp_path / "run/best_accuracy")
    assert best.metrics["acc"] > score_before["acc"]
    assert best.weights()["centres"].shape == (32, 10)
    assert f"acc: {best.metrics['acc']}\n" in run("eval", *call)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+, loss ([\d.]+)", output)]
