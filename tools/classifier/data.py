"""The datasets that `DataLoader.*.dataset.name` chooses from, and their loaders.

Augmentation draws only from `index.seed`, so it is the same after a resume and in any worker.
"""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from paddle.io import DataLoader, Dataset
from PIL import Image

import ppckpt
from classifier.command_line import Config, choose, list_of_ints, setting
from classifier.label_list import read_label_list

IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_STD = np.float32([0.229, 0.224, 0.225])


class GreyImages(Dataset):
    """Small images in memory. For training, each is shifted by up to one pixel."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, white: int, training: bool) -> None:
        self.images, self.labels, self.white, self.training = images, labels, white, training

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> tuple[np.ndarray, np.ndarray]:
        image = self.images[index].astype("float32") / self.white
        if self.training:
            top, left = np.random.default_rng(index.seed).binomial(2, 0.5, size=2)
            height, width = image.shape
            image = np.pad(image, 1)[top : top + height, left : left + width]
        return image[None], np.int64([self.labels[index]])


class ImageFiles(Dataset):
    """Photographs: a random crop and flip for training, the centre for evaluation."""

    def __init__(
        self, samples: list[tuple[Path, int]], image_shape: list[int], training: bool
    ) -> None:
        self.samples, self.training = samples, training
        self.channels, self.height, self.width = image_shape

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> tuple[np.ndarray, np.ndarray]:
        path, label = self.samples[index]
        share, across, down, flip = 0.875, 0.5, 0.5, False
        if self.training:
            random = np.random.default_rng(index.seed)
            share, flip = random.uniform(0.5, 1), random.random() < 0.5
            across, down = random.random(2)
        try:
            with Image.open(path) as file:
                image = file.convert("RGB" if self.channels == 3 else "L")
        except OSError as error:
            raise OSError(f"Cannot read the image {path}: {error}") from error
        zoom = share * min(image.width / self.width, image.height / self.height)
        width, height = zoom * self.width, zoom * self.height
        left, top = across * (image.width - width), down * (image.height - height)
        box = (left, top, left + width, top + height)
        image = image.resize((self.width, self.height), Image.Resampling.BILINEAR, box)
        pixels = np.atleast_3d(np.asarray(image, "float32"))[:, :: -1 if flip else 1] / 255
        pixels = (pixels - IMAGENET_MEAN[: self.channels]) / IMAGENET_STD[: self.channels]
        return pixels.transpose(2, 0, 1), np.int64([label])


def digits(config: Config, section: str, training: bool) -> Dataset:
    """Every fifth image is held out. With fewer than 10 classes, a digit's is its remainder."""
    rows = np.loadtxt(Path(__file__).parent / "digits/digits.csv.gz", "uint8", delimiter=",")
    rows = rows[(np.arange(len(rows)) % 5 != 0) == training]
    labels = rows[:, 64].astype("int64") % setting(config, "Arch.class_num", int)
    return GreyImages(rows[:, :64].reshape(-1, 8, 8), labels, 16, training)


def fashion_mnist(config: Config, section: str, training: bool) -> Dataset:
    def read(name: str, header_size: int) -> np.ndarray:
        path = Path(setting(config, f"{section}.root"), f"{'train' if training else 't10k'}-{name}")
        if not path.is_file():
            raise ppckpt.ConfigError(f"There is no {path}. Set {section}.root to its folder.")
        return np.frombuffer(gzip.decompress(path.read_bytes()), "uint8", offset=header_size)

    images = read("images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return GreyImages(images, read("labels-idx1-ubyte.gz", 8), 255, training)


def label_list(config: Config, section: str, training: bool) -> Dataset:
    samples = read_label_list(
        setting(config, f"{section}.cls_label_path"),
        setting(config, f"{section}.image_root"),
        setting(config, "Arch.class_num", int),
    )
    return ImageFiles(samples, setting(config, "Global.image_shape", list_of_ints), training)


# ImageNetDataset is what PaddleClas calls any data with a label list.
DATASETS = {"Digits": digits, "FashionMNIST": fashion_mnist, "ImageNetDataset": label_list}


def build_loader(config: Config, split: str) -> DataLoader:
    """Return the loader for "Train" or for "Eval"."""
    section, training = f"DataLoader.{split}", split == "Train"
    build_dataset = choose(DATASETS, config, f"{section}.dataset.name")
    dataset = build_dataset(config, f"{section}.dataset", training)
    batch_size = setting(config, f"{section}.sampler.batch_size", int)
    options = {"num_workers": setting(config, f"{section}.loader.num_workers", int, 0)}
    if not training:
        return DataLoader(dataset, batch_size=batch_size, **options)
    seed = setting(config, "Global.seed", int, 0)
    sampler = ppckpt.ResumableBatchSampler(dataset, batch_size, drop_last=True, seed=seed)
    return DataLoader(dataset, batch_sampler=sampler, **options)
