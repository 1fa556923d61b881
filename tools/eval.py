"""Score Global.checkpoints, Global.pretrained_model, or else the run's best_accuracy."""

import logging

from classifier.command_line import Config, run
from classifier.data import build_loader
from classifier.job import evaluate, load_trained_classifier


def score(config: Config) -> None:
    classifier = load_trained_classifier(config)
    for name, value in evaluate(classifier, build_loader(config, "Eval")).items():
        logging.getLogger("eval").info("%s: %s", name, value)


if __name__ == "__main__":
    run(score)
