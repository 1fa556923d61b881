"""Small models, and ways to save and compare them."""

import contextlib

import numpy as np
import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self, classes=3):
        super().__init__()
        self.conv = nn.Conv2D(1, 4, 1)
        self.norm = nn.BatchNorm2D(4)
        self.square = nn.Linear(4, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.square(self.norm(self.conv(x)).mean([2, 3])))


def holding(**layers):
    return nn.Sequential(*layers.items())


def randomized(model):
    """Biases and statistics start equal in all models, and would hide a weight that is skipped."""
    for tensor in model.state_dict().values():
        tensor.set_value(paddle.rand(tensor.shape).astype(tensor.dtype))
    return model


def values(model):
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def saved(state, path):
    paddle.save(state.state_dict() if isinstance(state, nn.Layer) else state, str(path))
    return path


class StaticNet:
    """`Net` in a Program that trains it, for use inside `static_mode`."""

    def __init__(self, classes=3):
        self.program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(self.program, startup):
            layer = Net(classes)
            loss = layer(paddle.static.data("x", [None, 1, 2, 2])).mean()
            paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.1, 5)).minimize(loss)
        self.names = {key: variable.name for key, variable in layer.state_dict().items()}
        self.executor = paddle.static.Executor(paddle.CPUPlace())
        self.executor.run(startup)
        self.executor.run(self.program, {"x": np.random.rand(2, 1, 2, 2).astype("float32")}, [loss])

    def values(self):
        scope = paddle.static.global_scope()
        return {
            key: np.array(scope.find_var(name).get_tensor()) for key, name in self.names.items()
        }


@contextlib.contextmanager
def static_mode():
    paddle.enable_static()
    try:
        with paddle.static.scope_guard(paddle.static.Scope()):
            yield
    finally:
        paddle.disable_static()
