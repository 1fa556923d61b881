"""Shrinks a suite's config onto the drawn data, so that a CPU makes a step in about a second.

Sizes, paths and the device change, and downloads and evaluation are turned off. The augmentation,
the sampler, dropout, the loss, the optimizer, the schedule and an EMA stay.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoos.config_files import Config, mappings_in, replace_everywhere
from zoos.drawing import CLASSES

_BATCH = 2
_TEXT_LENGTH = 12
_STRIDE = 32  # Backbones need sizes that are multiples of it.
_SMALLEST_SIDE = 64
_SIZE_KEYS = {
    *("size", "target_size", "crop_size", "img_size", "image_shape", "resize_short", "scales"),
    *("input_dim", "input_h", "input_w", "max_len", "max_size", "short_size"),
}


@dataclass(frozen=True)
class Setup:
    """Where and how one config is to train."""

    data: Path
    output: Path
    workers: int
    divisor: float | None  # Of the images' sides. None leaves it to the suite.


@dataclass(frozen=True)
class Suite:
    package: str
    configs: str  # The folder in a checkout.
    # Changes a config in place, and returns the trainer's arguments other than that config.
    shrink: Callable[[Config, Setup], list[str]]


def _shrink_images(node: Any, divisor: float) -> None:
    """Divide every image size in a part of a config."""

    def divide(size: Any) -> Any:
        if isinstance(size, list):
            return [divide(each) for each in size]
        if not isinstance(size, int) or size <= _SMALLEST_SIDE or divisor == 1:
            return size
        return max(_SMALLEST_SIDE, round(size / divisor / _STRIDE) * _STRIDE)

    for mapping in mappings_in(node):
        mapping.update({key: divide(mapping[key]) for key in _SIZE_KEYS & mapping.keys()})


def _shrink_paddleocr(config: Config, setup: Setup) -> list[str]:
    task = config["Architecture"]["model_type"]
    replace_everywhere(config, {"pretrained": None, "pretrained_model": None})
    config["Global"] |= {
        "use_gpu": False,
        "distributed": False,
        "use_sync_bn": False,
        "eval_batch_step": [0, 1000],
        "save_model_dir": str(setup.output),
    }
    if task == "table":
        replace_everywhere(config, {"max_text_length": _TEXT_LENGTH})
    if task == "rec":
        config["Global"]["character_dict_path"] = "ppocr/utils/en_dict.txt"
    for section in (config["Train"], config["Eval"]):
        section["dataset"] |= {
            "data_dir": str(setup.data),
            "label_file_list": [str(setup.data / f"ocr_{task}.txt")],
            "ratio_list": [1.0],
        }
        if section["dataset"]["name"] == "LMDBDataSet":
            section["dataset"]["name"] = "SimpleDataSet"
        replace_everywhere(section, {"batch_size_per_card": _BATCH, "first_bs": _BATCH})
        section["loader"]["num_workers"] = setup.workers
    _shrink_images(config["Train"], setup.divisor or (3 if task == "rec" else 8))
    return []


def _shrink_paddleclas(config: Config, setup: Setup) -> list[str]:
    replace_everywhere(
        config, {"pretrained": False, "pretrained_list": None, "use_ssld": False, "class_num": 8}
    )
    config["Global"] |= {
        "device": "cpu",
        "output_dir": str(setup.output),
        "pretrained_model": None,
        "eval_during_train": False,
    }
    config.pop("AMP", None)
    train = config["DataLoader"]["Train"]
    labels = "classes.txt"
    if train["dataset"]["name"] in ("VeriWild", "Market1501"):
        train["dataset"]["name"], labels = "VeriWild", "identities.txt"
    train["dataset"] |= {"image_root": str(setup.data), "cls_label_path": str(setup.data / labels)}
    replace_everywhere(train, {"batch_size": _BATCH, "first_bs": _BATCH})
    train["loader"]["num_workers"] = setup.workers
    _shrink_images(train, setup.divisor or 4)
    return []


def _shrink_paddledetection(config: Config, setup: Setup) -> list[str]:
    config |= {
        "use_gpu": False,
        "save_dir": str(setup.output),
        "pretrain_weights": None,
        "worker_num": setup.workers,
        "num_classes": CLASSES,
        "metric": "COCO",
    }
    if config.get("norm_type") == "sync_bn":
        config["norm_type"] = "bn"
    replace_everywhere(config, {"pretrained": None, "num_classes": CLASSES})
    config["TrainDataset"] = {
        "name": "COCODataSet",
        "dataset_dir": str(setup.data),
        "image_dir": ".",
        "anno_path": "coco.json",
        "data_fields": config["TrainDataset"]["data_fields"],
    }
    config["EvalDataset"] = config["TestDataset"] = config["TrainDataset"]
    config["TrainReader"]["batch_size"] = _BATCH
    _shrink_images(config["TrainReader"], setup.divisor or 8)
    return []


def _shrink_paddleseg(config: Config, setup: Setup) -> list[str]:
    replace_everywhere(config, {"pretrained": None, "num_classes": CLASSES, "min_kept": 1000})
    old = config["train_dataset"]
    config["batch_size"] = _BATCH
    config["train_dataset"] = {
        "type": "Dataset",
        "mode": "train",
        "dataset_root": str(setup.data),
        "train_path": str(setup.data / "masks.txt"),
        "num_classes": CLASSES,
        "transforms": old["transforms"],
        "edge": old.get("edge", False),
    }
    _shrink_images(config["train_dataset"], setup.divisor or 16)
    config["val_dataset"] = copy.deepcopy(config["train_dataset"])
    return ["--device=cpu", f"--save_dir={setup.output}", f"--num_workers={setup.workers}"]


SUITES = {
    "PaddleOCR": Suite("paddleocr", "configs", _shrink_paddleocr),
    "PaddleClas": Suite("ppcls", "ppcls/configs", _shrink_paddleclas),
    "PaddleDetection": Suite("ppdet", "configs", _shrink_paddledetection),
    "PaddleSeg": Suite("paddleseg", "configs", _shrink_paddleseg),
}
