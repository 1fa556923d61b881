"""The real trainer under paddle.distributed.launch."""

import contextlib
import re
import subprocess
import time

import numpy as np
import psutil
from ranks_launcher import launch
from trainer_runs import WORKERS, arguments, assert_same_run, run, steps_in

import ppckpt


class Job:
    def __init__(self, ranks, log_dir, *call):
        self._log_dir = log_dir
        self.launcher = launch(arguments("train", *call), ranks, log_dir, stdout=subprocess.DEVNULL)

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

    def finish(self):
        assert self.launcher.wait(timeout=600) == 0, self.output()
        return self.output()


def test_two_ranks_stop_on_one_step_at_sigterm_and_resume_exactly(tmp_path):
    overrides = "DataLoader.Train.sampler.batch_size=16", "Global.save_batch_step=0"
    with Job(2, tmp_path / "log0", "resnet_dygraph", tmp_path / "unbroken", *overrides) as job:
        job.finish()

    call = ("resnet_dygraph", tmp_path / "run", *overrides, WORKERS, "Global.async_save=true")
    with Job(2, tmp_path / "log1", *call) as job:
        job.wait_for_step(3)
        job.launcher.terminate()
        job.launcher.wait(timeout=600)
        stops = re.findall(r"Stopping after step (\d+)", job.output())
        assert len(stops) == 2 and stops[0] == stops[1], job.output()
    assert ppckpt.list_checkpoints(tmp_path / "run")[-1].name == f"step-{stops[0]}"

    with Job(2, tmp_path / "log2", *call) as job:
        assert steps_in(job.finish())[0] == int(stops[0]) + 1
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_partial_fc_is_killed_on_three_ranks_and_goes_on_learning_on_two(tmp_path):
    call = ("partial_fc", tmp_path / "run", "Arch.width=8", "Global.save_batch_step=5")
    call += ("DataLoader.Train.sampler.batch_size=16", "Global.epoch_num=4")
    with Job(3, tmp_path / "log0", *call) as job:
        job.wait_for_step(66)
        job.ranks()[-1].kill()
        assert job.launcher.wait(timeout=600) != 0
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
