"""Models whose optimizers have taken a step, and how Paddle and safetensors save and load each."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from safetensors.numpy import load_file, save_file

import ppckpt
from benchmarks.timing import make_durable


class Dygraph:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        self.parts = {"pdparams": model, "pdopt": optimizer} if optimizer else {"pdparams": model}
        if optimizer:
            paddle.add_n([p.sum() for p in model.parameters() if not p.stop_gradient]).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

    def checkpointer(self, folder: Path, **options: Any) -> ppckpt.Checkpointer:
        return ppckpt.Checkpointer(folder, self.model, self.optimizer, **options)

    def arrays(self) -> dict[str, dict[str, Any]]:
        return {
            suffix: {key: tensor.numpy() for key, tensor in part.state_dict().items()}
            for suffix, part in self.parts.items()
        }

    def set_arrays(self, suffix: str, arrays: dict[str, Any]) -> None:
        place = paddle.CPUPlace()
        for key, tensor in self.parts[suffix].state_dict().items():
            tensor.get_tensor().set(arrays[key], place)

    def paddle_save(self, prefix: Path) -> None:
        for suffix, part in self.parts.items():
            paddle.save(part.state_dict(), f"{prefix}.{suffix}")

    def paddle_load(self, prefix: Path) -> None:
        for suffix, part in self.parts.items():
            part.set_state_dict(paddle.load(f"{prefix}.{suffix}"))

    def safetensors_save(self, folder: Path) -> None:
        for suffix, part in self.arrays().items():
            save_file(part, folder / suffix)
        make_durable(folder)

    def safetensors_load(self, folder: Path) -> None:
        for file in folder.iterdir():
            self.set_arrays(file.name, load_file(file))


class StaticResNet(Dygraph):
    def __init__(self) -> None:
        paddle.enable_static()
        self.model, self.executor = paddle.static.default_main_program(), paddle.static.Executor()
        self.optimizer = paddle.optimizer.Momentum(0.01)
        loss = paddle.vision.resnet50()(paddle.static.data("x", [2, 3, 32, 32])).mean()
        self.optimizer.minimize(loss)
        self.executor.run(paddle.static.default_startup_program())
        self.executor.run(self.model, {"x": np.random.rand(2, 3, 32, 32).astype("float32")})
        scope = paddle.static.global_scope()
        names = [variable.name for variable in self.model.list_vars() if variable.persistable]
        self.tensors = {name: scope.find_var(name).get_tensor() for name in names}

    def arrays(self) -> dict[str, dict[str, Any]]:
        return {"all": {name: np.array(tensor) for name, tensor in self.tensors.items()}}

    def set_arrays(self, suffix: str, arrays: dict[str, Any]) -> None:
        for name, array in arrays.items():
            self.tensors[name].set(array, paddle.CPUPlace())

    def paddle_save(self, prefix: Path) -> None:
        paddle.static.save(self.model, str(prefix))

    def paddle_load(self, prefix: Path) -> None:
        paddle.static.load(self.model, str(prefix))


def resnet50() -> Dygraph:
    model = paddle.vision.resnet50()
    return Dygraph(model, paddle.optimizer.Momentum(0.001, parameters=model.parameters()))


def linear() -> Dygraph:
    model = paddle.nn.Sequential(*(paddle.nn.Linear(2048, 2048) for _ in range(24)))
    return Dygraph(model, paddle.optimizer.AdamW(parameters=model.parameters()))


def mostly_frozen() -> Dygraph:
    model = paddle.nn.Sequential(*(paddle.nn.Linear(1600, 1600) for _ in range(100)))
    for parameter in model.parameters()[:-2]:
        parameter.stop_gradient = True
    return Dygraph(model, paddle.optimizer.SGD(parameters=model.parameters()))


def small(tensors: int = 10_000) -> Dygraph:
    layers = (paddle.nn.Linear(16, 16) for _ in range(tensors // 2))
    return Dygraph(paddle.nn.Sequential(*layers), None)


WORKLOADS = {
    "resnet50": resnet50,
    "resnet50-static": StaticResNet,
    "linear": linear,
    "small": small,
}
