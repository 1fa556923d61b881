"""Runs the real tools, at a size that takes seconds."""

import re
import subprocess
from pathlib import Path

import forked_python
import numpy as np

import ppckpt

ROOT = Path(__file__).parents[2]
STEPS_PER_EPOCH = 22
TINY = [
    "Arch.width=4",
    "Global.epoch_num=2",
    "Global.print_batch_step=1",
    "DataLoader.Train.sampler.batch_size=64",
]
WORKERS = "DataLoader.Train.loader.num_workers=2"


def arguments(tool, config, directory, *overrides):
    overrides = [*TINY, f"Global.save_model_dir={directory}", *overrides]
    return [f"{ROOT}/tools/{tool}.py", "-c", f"{ROOT / 'configs' / config}.yml", "-o", *overrides]


def start(*call, **popen_arguments):
    return forked_python.Popen(
        ["-u", *arguments(*call)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen_arguments,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run(*call, status=0):
    return finish(start(*call), status)


def steps_in(output):
    return [int(step) for step in re.findall(r"step (\d+), loss", output)]


def read_until_step(process, step):
    output = ""
    for line in process.stdout:
        output += line
        if any(done >= step for done in steps_in(line)):
            return output
    raise AssertionError(f"The trainer ended before step {step}:\n{output}")


def assert_same_run(directory, reference):
    ours, theirs = (ppckpt.open_checkpoint(run / "latest") for run in (directory, reference))
    assert ours.states() == theirs.states()
    assert any("velocity" in key for key in ours.optimizer())
    for part in ("weights", "optimizer", "extras"):
        assert bits(getattr(ours, part)()) == bits(getattr(theirs, part)()), part


def bits(state):
    if isinstance(state, dict):
        return {key: bits(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state
