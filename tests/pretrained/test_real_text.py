"""What a text recogniser gains from keeping its head when its dictionary changes.

`.ci/pytorch` runs it. With `pytest -s`, it prints the table of docs/labels.md.
"""

import os
import random

import numpy as np
import paddle
import pytest
from paddle import nn
from PIL import Image, ImageDraw, ImageFont

import ppckpt

OLD = "0123456789abcdefghkmnprstuvwxyz"
NEW = "AE" + OLD[:1:-1]  # Two characters come, two go, and the rest change their places.
LENGTH, BATCH = 4, 32
STEPS = (0, 10, 30, 100, 300)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("PPCKPT_REAL_MODELS"), reason=".ci/pytorch runs it"),
]


class Recognizer(nn.Layer):
    def __init__(self, characters):
        super().__init__()
        self.labels = ["<blank>", *characters]
        self.features = nn.Sequential(
            *(nn.Conv2D(1, 16, 5, 2, 2), nn.BatchNorm2D(16), nn.ReLU()),
            *(nn.Conv2D(16, 64, (8, 7), (1, 2), (0, 3)), nn.BatchNorm2D(64), nn.ReLU()),
        )
        self.head = nn.Linear(64, len(self.labels))

    def forward(self, images):
        return self.head(self.features(images).squeeze(2).transpose([2, 0, 1]))


def draw(characters, count, seed):
    """Return words of random characters, and their images with shifts and noise."""
    rng, font = random.Random(seed), ImageFont.load_default(12)
    words, images = [], []
    for _ in range(count):
        words.append("".join(rng.choices(characters, k=LENGTH)))
        image = Image.new("L", (48, 16))
        start, top = rng.randint(1, 5), rng.randint(-1, 1)
        for place, character in enumerate(words[-1]):
            ImageDraw.Draw(image).text((start + 10 * place, top), character, 255, font)
        images.append(np.asarray(image, "float32")[None] / 255)
    noise = np.random.default_rng(seed).normal(0, 0.1, np.shape(images))
    return words, (images + noise).astype("float32")


def train(model, words, images, rate):
    """Take a step for each `next`."""
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    targets = np.int32([list(map(model.labels.index, word)) for word in words])
    rng = np.random.default_rng(0)
    while True:
        model.train()
        batch = rng.integers(len(words), size=BATCH)
        logits = model(paddle.to_tensor(images[batch]))
        lengths = (paddle.full([BATCH], length, "int64") for length in (len(logits), LENGTH))
        nn.functional.ctc_loss(logits, paddle.to_tensor(targets[batch]), *lengths).backward()
        optimizer.step()
        optimizer.clear_grad()
        yield


def accuracy(model, words, images):
    model.eval()
    right = 0
    for word, path in zip(words, model(paddle.to_tensor(images)).argmax(2).numpy().T):
        kept = (path != 0) & (path != np.append(0, path[:-1]))
        right += "".join(model.labels[index] for index in path[kept]) == word
    return right / len(words)


def test_a_kept_head_reads_at_once_and_stays_ahead(tmp_path):
    paddle.seed(0)
    original = Recognizer(OLD)
    for _ in zip(range(500), train(original, *draw(OLD, 2000, 0), 1e-2)):
        pass
    with ppckpt.Checkpointer(tmp_path, original, labels=original.labels) as checkpointer:
        checkpointer.save(step=500)
    training, held_out, scores = draw(NEW, 1000, 1), draw(NEW, 500, 2), {}
    for way in ("fresh head", "moved rows"):
        paddle.seed(1)
        model = Recognizer(NEW)
        options = {"ignore": "^head"} if way == "fresh head" else {"labels": model.labels}
        ppckpt.load_pretrained(model, tmp_path, strict=True, **options)
        steps, scores[way] = train(model, *training, 1e-3), []
        for step in range(STEPS[-1] + 1):
            if step in STEPS:
                scores[way].append(accuracy(model, *held_out))
            next(steps)
        print(way, *(f"{step}: {score:.1%}" for step, score in zip(STEPS, scores[way])), sep="  ")
    fresh, moved = scores.values()
    assert fresh[0] < 0.01 and moved[0] > 0.6
    assert all(ours > theirs for ours, theirs in zip(moved[:-1], fresh))
    assert moved[-1] > moved[0]
