"""Write Global.checkpoints, Global.pretrained_model, or else the run's best, for inference."""

import logging
import os

from classifier.command_line import Config, run, setting
from classifier.job import load_trained_classifier

import ppckpt


def export(config: Config) -> None:
    directory = config["Global"].get("save_inference_dir")
    directory = str(directory or f"{setting(config, 'Global.save_model_dir')}/inference")
    if "://" in directory:
        raise ppckpt.ConfigError(f"Cannot export to {directory}. Set Global.save_inference_dir.")
    prefix = os.path.join(os.path.expanduser(directory), "inference")
    load_trained_classifier(config).export(prefix)
    logging.getLogger("export").info("Wrote %s.* for paddle.inference.", prefix)


if __name__ == "__main__":
    run(export)
