"""tools/sweep_zoos.py on the wheels. They ship no configs, so the sample's are in zoo/."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["paddleocr", "ppdet", "paddleseg"])),
        reason="the suites' wheels are not installed",
    ),
]

SAMPLE, ROOT = Path(__file__).parent / "zoo", Path(__file__).parents[2]
LISTED = {
    "PaddleOCR": {"recognizer.yml": {"workers": 2}},
    "PaddleSeg": {"segmenter.yml": None, "loses_state.yml": None},
    "PaddleDetection": {"yolox.yml": None},
}
# The sweep has to fail this: nothing saves the generator that scales a weight.
LOSES_STATE = """
import random, sys
import paddle

generator, step = random.Random(0), paddle.optimizer.Momentum.step

def noisy_step(optimizer):
    weight = optimizer._parameter_list[0]
    weight.set_value(weight.numpy() * (1 + generator.random()))
    step(optimizer)

if sys.argv[2].endswith("loses_state.yml"):
    paddle.optimizer.Momentum.step = noisy_step
"""


@pytest.fixture
def checkouts(tmp_path):
    """Lay each wheel out as a checkout, and return the variables that name them."""
    for suite in LISTED:
        shutil.copytree(SAMPLE, tmp_path / suite / "configs")
    ocr = Path(importlib.util.find_spec("paddleocr").origin).parent
    for name in ("tools", "ppocr"):
        shutil.copytree(ocr / name, tmp_path / "PaddleOCR" / name)
    (tmp_path / "PaddleOCR/ppocr/modeling").mkdir()
    for name in ("modeling/architectures", "losses", "optimizer", "metrics"):
        shutil.copy(SAMPLE.parent / "ocr_parts.py", tmp_path / f"PaddleOCR/ppocr/{name}.py")
    for suite in ("PaddleDetection", "PaddleSeg"):
        (tmp_path / suite / "tools").mkdir()
        shutil.copy(SAMPLE / f"train_{suite.lower()}.py", tmp_path / suite / "tools/train.py")
    trainer = tmp_path / "PaddleSeg/tools/train.py"
    trainer.write_text(LOSES_STATE + trainer.read_text())
    shutil.copy(SAMPLE / "segmenter.yml", tmp_path / "PaddleSeg/configs/loses_state.yml")
    return {f"PPCKPT_{suite.upper()}": str(tmp_path / suite) for suite in LISTED}


def sweep(folder, checkouts, *options):
    (folder / "list.yml").write_text(yaml.safe_dump(LISTED, sort_keys=False))
    done = subprocess.run(
        [sys.executable, ROOT / "tools/sweep_zoos.py", "sweep", "--list=list.yml", *options],
        cwd=folder,
        env={**os.environ, **checkouts, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    results = folder / "sweep/results.jsonl"
    assert results.exists(), done.stderr
    return done.returncode, [json.loads(line) for line in results.read_text().splitlines()]


def test_the_sample_is_judged_rightly_and_a_second_sweep_repeats_nothing(tmp_path, checkouts):
    status, results = sweep(tmp_path, checkouts, "--fork")
    assert [each["verdict"] for each in results] == ["exact", "exact", "differs", "exact"], results
    assert [each["resumes"][0]["steps_compared"] for each in results] == [2] * 4
    assert status == 1
    assert sweep(tmp_path, checkouts, "--only", "yolox", "PaddleOCR") == (0, results)
