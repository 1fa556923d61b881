"""Builds the classifier that a config describes, loads trained weights, and scores it."""

import numpy as np
import paddle
from paddle import distributed

import ppckpt
from classifier.command_line import Config, choose, setting
from classifier.dygraph import DygraphClassifier
from classifier.partial_fc import PartialFCClassifier
from classifier.static import StaticClassifier

MODES = {
    "static": StaticClassifier,
    "dygraph": DygraphClassifier,
    "partial_fc": PartialFCClassifier,
}
Classifier = StaticClassifier | DygraphClassifier
METRICS = ("acc", "loss")


def build_classifier(config: Config) -> Classifier:
    """Return an object with `model`, `optimizer`, `scheduler` and `shards` for ppckpt to save."""
    if distributed.get_world_size() > 1:
        distributed.init_parallel_env()
    paddle.seed(setting(config, "Global.seed", int, 0))
    return choose(MODES, config, "Global.mode")(config)


def load_trained_classifier(config: Config) -> Classifier:
    """Load `checkpoints`, or else `pretrained_model`, or else the run's best. Any gap is fatal."""
    classifier = build_classifier(config)
    settings = {
        **config["Global"],
        **dict.fromkeys(["auto_resume", "save_model_dir", "epoch_num", "ignore_params"]),
        "pretrained_strict": True,
    }
    if not (settings.get("checkpoints") or settings.get("pretrained_model")):
        settings["checkpoints"] = f"{setting(config, 'Global.save_model_dir')}/best_accuracy"
    ppckpt.init_model(settings, classifier.inference_model, shards=classifier.shards)
    return classifier


def evaluate(classifier: Classifier, loader: paddle.io.DataLoader) -> dict[str, float]:
    hits, losses = [], []
    for images, labels in loader:
        logits, labels = classifier.predict(images), np.array(labels).ravel()
        hits.extend(logits.argmax(axis=1) == labels)
        losses.extend(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels])
    metrics = [{"acc": float(np.mean(hits)), "loss": float(np.mean(losses, dtype="float64"))}]
    if distributed.get_world_size() > 1:
        # The ranks must agree to the last bit on whether this is the best epoch.
        own, metrics = metrics[0], []
        distributed.all_gather_object(metrics, own)
    return metrics[0]
