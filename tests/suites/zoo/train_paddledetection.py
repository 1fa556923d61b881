"""Stands for PaddleDetection's tools/train.py, which its wheel lacks. It evaluates nothing."""

import paddle
from ppdet.core.workspace import load_config
from ppdet.engine import Trainer
from ppdet.utils.cli import ArgsParser

paddle.set_device("cpu")
Trainer(load_config(ArgsParser().parse_args().config), mode="train").train()
