"""Draws a few images, and labels them in the format of each suite's tasks."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

IMAGES = 6
CLASSES = 3
_SIDE = 128

Box = tuple[int, int, int, int]  # Left, top, right and bottom.


def draw_data(folder: Path) -> None:
    """Write images with two dark boxes each, their masks, lines of text, and the label files."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(IMAGES):
        _draw_boxes(folder, index)
        _draw_text(folder, index)
    lines_by_file: dict[str, Callable[[int], str]] = {
        "classes.txt": lambda i: f"{i}.png {i % CLASSES}",
        "identities.txt": lambda i: f"{i}.png {i % CLASSES} {i}",
        "masks.txt": lambda i: f"{i}.png mask{i}.png",
        "ocr_rec.txt": lambda i: f"text{i}.png\t{_text(i)}",
        "ocr_cls.txt": lambda i: f"text{i}.png\t{i % 2 * 180}",
        "ocr_det.txt": lambda i: f"{i}.png\t{json.dumps(_text_regions(i))}",
        "ocr_table.txt": lambda i: json.dumps(_table(i)),
    }
    for name, line in lines_by_file.items():
        (folder / name).write_text("".join(f"{line(index)}\n" for index in range(IMAGES)))
    (folder / "coco.json").write_text(json.dumps(_coco()))


def _boxes(index: int) -> list[Box]:
    return [(8 + index, 12, 88 + 3 * index, 52), (30, 68 + index, 116 - 2 * index, 116)]


def _corners(box: Box) -> list[list[int]]:
    left, top, right, bottom = box
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def _text(index: int) -> str:
    return f"ab{index * 37}"


def _noise(seed: int, height: int, width: int) -> Any:
    return np.random.RandomState(seed).randint(150, 255, (height, width, 3), np.uint8)


def _draw_boxes(folder: Path, index: int) -> None:
    image, mask = _noise(index, _SIDE, _SIDE), np.zeros((_SIDE, _SIDE), np.uint8)
    for label, (left, top, right, bottom) in enumerate(_boxes(index), start=1):
        image[top:bottom, left:right] //= 2 * label
        mask[top:bottom, left:right] = label
    Image.fromarray(image).save(folder / f"{index}.png")
    Image.fromarray(mask).save(folder / f"mask{index}.png")


def _draw_text(folder: Path, index: int) -> None:
    image = Image.fromarray(_noise(index, 32, 64))
    ImageDraw.Draw(image).text((4, 10), _text(index), fill="black")
    image.save(folder / f"text{index}.png")


def _text_regions(index: int) -> list[dict[str, Any]]:
    return [{"transcription": _text(index), "points": _corners(box)} for box in _boxes(index)]


def _table(index: int) -> dict[str, Any]:
    row = ["<tr>", "<td>", "</td>", "</tr>"]
    cells = [{"tokens": list(_text(index)), "bbox": box} for box in _boxes(index)]
    structure = {"tokens": ["<tbody>", *row * len(cells), "</tbody>"]}
    return {"filename": f"{index}.png", "html": {"structure": structure, "cells": cells}}


def _coco() -> dict[str, Any]:
    images, objects = [], list[dict[str, Any]]()
    for index in range(IMAGES):
        images.append({"id": index, "file_name": f"{index}.png", "height": _SIDE, "width": _SIDE})
        for category, box in enumerate(_boxes(index), start=1):
            left, top, right, bottom = box
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": index,
                    "category_id": category,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "segmentation": [[value for corner in _corners(box) for value in corner]],
                    "iscrowd": 0,
                }
            )
    categories = [{"id": number, "name": f"box{number}"} for number in range(1, CLASSES + 1)]
    return {"images": images, "annotations": objects, "categories": categories}
