"""Each of two ranks saves half of a weight's columns, and gets them back."""

import sys
import zlib  # noqa: F401  Paddle 2.6 crashes zlib unless zlib is loaded first.

import numpy as np
import paddle

import ppckpt

paddle.distributed.init_parallel_env()
first = 3 * paddle.distributed.get_rank()
mine = np.arange(24, dtype="float32").reshape(4, 6)[:, first : first + 3]
model = paddle.nn.Linear(4, 3, bias_attr=False)
shards = {"weight": ppckpt.Shard(1, first, 6)}
with ppckpt.Checkpointer(sys.argv[1], model, shards=shards, keep=ppckpt.Keep(last=1)) as saver:
    assert saver.restore() is None
    for step, save in ((1, saver.save), (2, saver.save_async)):
        model.weight.set_value(mine + step)
        save(step=step)
    model.weight.set_value(mine * 0)
    assert saver.restore().step == 2
    assert (model.weight.numpy() == mine + 2).all()
