"""Training and prediction with static Programs."""

import numpy as np
import paddle

import ppckpt
from classifier.command_line import Config, list_of_ints, setting
from classifier.networks import build_network
from classifier.optimizer import build_optimizer


class StaticClassifier:
    shards = None

    def __init__(self, config: Config) -> None:
        if paddle.distributed.get_world_size() > 1:
            raise ppckpt.ConfigError("For several ranks, set Global.mode to dygraph.")
        paddle.enable_static()
        shape = [None, *setting(config, "Global.image_shape", list_of_ints)]

        # Each guard starts the generated names afresh, so the two programs share their weights.
        self.model, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(self.model, startup), paddle.utils.unique_name.guard():
            logits = build_network(config)(paddle.static.data("image", shape))
            labels = paddle.static.data("label", [None, 1], "int64")
            self._loss = paddle.nn.functional.cross_entropy(logits, labels)
            self.optimizer, self.scheduler = build_optimizer(config)
            self.optimizer.minimize(self._loss)

        self.inference_model = inference = paddle.static.Program()
        unused = paddle.static.Program()
        with paddle.static.program_guard(inference, unused), paddle.utils.unique_name.guard():
            network = build_network(config)
            network.eval()
            self._image = paddle.static.data("image", shape)
            self._logits = network(self._image)

        self._executor = paddle.static.Executor()
        self._executor.run(startup)

    def train_step(self, images: paddle.Tensor, labels: paddle.Tensor) -> float:
        feed = {"image": images, "label": labels}
        return self._executor.run(self.model, feed, [self._loss])[0].item()

    def predict(self, images: paddle.Tensor) -> np.ndarray:
        return self._executor.run(self.inference_model, {"image": images}, [self._logits])[0]

    def export(self, prefix: str) -> None:
        paddle.static.save_inference_model(
            prefix, [self._image], [self._logits], self._executor, program=self.inference_model
        )
