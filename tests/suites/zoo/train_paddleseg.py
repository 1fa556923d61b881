"""Stands for PaddleSeg's tools/train.py, which its wheel lacks. It evaluates nothing."""

import argparse

import paddle
from paddleseg.core import train
from paddleseg.cvlibs import Config, SegBuilder

parser = argparse.ArgumentParser()
for name in ("--config", "--device", "--save_dir", "--num_workers"):
    parser.add_argument(name)
arguments = parser.parse_args()
paddle.set_device(arguments.device)
config = Config(arguments.config)
builder = SegBuilder(config)
train(
    builder.model,
    builder.train_dataset,
    optimizer=builder.optimizer,
    losses=builder.loss,
    save_dir=arguments.save_dir,
    iters=config.iters,
    batch_size=config.batch_size,
    num_workers=int(arguments.num_workers),
    use_ema=True,
)
