"""PaddleClas label lists: on each line, an image's path and its class number."""

import json
import os
import re
from pathlib import Path

import ppckpt

_LINE = re.compile(r'"?(?P<image>.+?)"?\s*[\s,;]\s*"?(?P<label>\d{1,9})"?')


def read_label_list(
    path: str | Path, image_root: str | Path, class_num: int
) -> list[tuple[Path, int]]:
    """Return (image path, label) pairs. Every line is checked now, not hours into the run."""
    path, image_root = Path(path).expanduser(), Path(image_root).expanduser()
    samples = []
    for number, line in enumerate(_read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        match = _LINE.fullmatch(line.strip())
        if not match:
            raise ppckpt.ConfigError(f"{place}: {line[:80]!r} is not like 'cats/001.jpg 0'.")
        # By way of bytes, so that names beyond ASCII are found under any locale.
        name = os.fsdecode(match["image"].replace("\\", "/").encode())
        image, label = image_root / name, int(match["label"])
        if not image.is_file():
            raise ppckpt.ConfigError(f"{place}: there is no image {image}. Check image_root.")
        if label >= class_num:
            raise ppckpt.ConfigError(
                f"{place}: the label is {label}, but Arch.class_num allows 0 to {class_num - 1}."
            )
        samples.append((image, label))
    if not samples:
        raise ppckpt.ConfigError(f"{path} lists no images.")
    return samples


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM.
    except OSError as error:
        raise ppckpt.ConfigError(f"Cannot read the label list {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ppckpt.ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None
