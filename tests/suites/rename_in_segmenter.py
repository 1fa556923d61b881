"""Trains for three steps with each of the contract's variables renamed in PaddleSeg's `train`.

The argument is a folder, which gets a run for each name.
"""

import inspect
import runpy
import sys
import time
import types
from pathlib import Path

import paddleseg.core
from test_contracts import renamed

from ppckpt.hooks.paddleseg import TRAIN, hook_train

folder, script = Path(sys.argv[1]), str(Path(__file__).with_name("train_segmenter.py"))
real = inspect.unwrap(paddleseg.core.train)
time.sleep = lambda seconds: None  # The trainer ends with a pause.
for name in (*TRAIN.variables.split(), *TRAIN.optional, "evaluate"):
    if name not in (*real.__code__.co_varnames, *real.__code__.co_names):
        continue
    module = types.ModuleType("renamed")
    vars(module).update(real.__globals__, another_name=real.__globals__.get(name), __package__="")
    exec(compile(renamed(inspect.getsource(real), name), "train.py", "exec"), vars(module))
    hook_train(module)
    paddleseg.core.train = module.train
    sys.argv = [script, str(folder / name), "plain", '{"iters": 3}']
    runpy.run_path(script)
