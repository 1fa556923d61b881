"""Training and prediction with a Layer, data-parallel under the launcher."""

import numpy as np
import paddle
from paddle import distributed

from classifier.command_line import Config, list_of_ints, setting
from classifier.networks import build_network
from classifier.optimizer import build_optimizer


class DygraphClassifier:
    shards = None

    def __init__(self, config: Config) -> None:
        self.model = self.inference_model = build_network(config)
        self._parallel = data_parallel(self.model)
        self._image_shape = setting(config, "Global.image_shape", list_of_ints)
        self.optimizer, self.scheduler = build_optimizer(config, self.model.parameters())

    def train_step(self, images: paddle.Tensor, labels: paddle.Tensor) -> float:
        self.model.train()
        loss = paddle.nn.functional.cross_entropy(self._parallel(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    @paddle.no_grad()
    def predict(self, images: paddle.Tensor) -> np.ndarray:
        if self.model.training and distributed.get_world_size() > 1:
            # Each rank has its own batch-norm statistics, and a checkpoint holds rank 0's.
            for parameter in self.model.parameters():
                if parameter.stop_gradient:
                    distributed.broadcast(parameter, src=0)
        self.model.eval()
        return self.model(images).numpy()

    def export(self, prefix: str) -> None:
        self.model.eval()
        image = paddle.static.InputSpec([None, *self._image_shape], name="image")
        paddle.jit.save(self.model, prefix, input_spec=[image])


def data_parallel(layer: paddle.nn.Layer) -> paddle.nn.Layer:
    return paddle.DataParallel(layer) if distributed.get_world_size() > 1 else layer
