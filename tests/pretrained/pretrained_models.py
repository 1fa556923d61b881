"""Small models, and ways to save and compare them."""

import contextlib

import numpy as np
import paddle
from paddle import nn

SEPARATE = {"q_proj": 8, "k_proj": 4, "v_proj": 4}


class Net(nn.Layer):
    def __init__(self, classes=3):
        super().__init__()
        self.conv = nn.Conv2D(1, 4, 1)
        self.norm = nn.BatchNorm2D(4)
        self.square = nn.Linear(4, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.square(self.norm(self.conv(x)).mean([2, 3])))


class Matmul(nn.Layer):
    """A linear layer that is not derived from Paddle's."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = self.create_parameter([inputs, outputs])

    def forward(self, x):
        return x @ self.weight


class Attention(nn.Layer):
    """The projections of four query heads and two key heads, apart or fused under a name."""

    def __init__(self, fused=None, groups=1):
        super().__init__()
        self.fused, self.groups = fused, groups
        for name, width in {fused: 16}.items() if fused else SEPARATE.items():
            self.add_sublayer(name, nn.Linear(8, width))
        self.out = nn.Linear(16, 2)
        randomized(self)

    def forward(self, x):
        if self.fused:
            by_group = getattr(self, self.fused)(x).reshape([len(x), self.groups, -1])
            widths = [width // self.groups for width in SEPARATE.values()]
            parts = [part.flatten(1) for part in paddle.split(by_group, widths, 2)]
        else:
            parts = [getattr(self, name)(x) for name in SEPARATE]
        return self.out(paddle.concat(parts, 1)) / 100


class LoraLinear(nn.Linear):
    """With the attributes of PaddleNLP's LoRALinear."""

    def __init__(self, linear, rank=2, alpha=3):
        super().__init__(*linear.weight.shape)
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_A = self.create_parameter([linear.weight.shape[0], rank])
        self.lora_B = self.create_parameter([rank, linear.weight.shape[1]])
        self.scaling, self.merged = alpha / rank, False

    def forward(self, x):
        update = 0 if self.merged else x @ self.lora_A @ self.lora_B * self.scaling
        return super().forward(x) + update


def random_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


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
