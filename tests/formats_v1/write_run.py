"""Writes a tiny run, and the weights that it has two steps later: write_run.py MODE DIRECTORY

The folders beside this file came from it on Paddle 3.3.1, and `sharded` from the `save` scenario of
tests/ranks/sharded_job.py on 3 ranks. They stand for what users have stored: never rewrite them.
"""

import sys

import numpy as np
import paddle
from rigs import Rig

import ppckpt

STATES = {"epoch": 1, "global_step": 3, "best_model_dict": {"acc": np.float32(0.5)}}


def build(mode):
    rig = Rig(mode, rate=paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, T_mult=2))
    return rig, {"sampler": ppckpt.ResumableBatchSampler(range(10), 2)}


if __name__ == "__main__":
    mode, directory = sys.argv[1:]
    rig, extras = build(mode)
    with ppckpt.Checkpointer(directory, *rig.train(0, 1, 2).parts, extras=extras) as checkpointer:
        checkpointer.save(step=3, metrics={"acc": 0.5}, states=STATES)
    np.savez(f"{directory}/saved.npz", **rig.weights())
    np.savez(f"{directory}/later.npz", **rig.train(3, 4).weights())
