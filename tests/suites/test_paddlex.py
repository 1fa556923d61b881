"""The real PaddleX, which starts PaddleOCR's trainer as its child."""

import json
import shutil

import psutil
import pytest
import yaml
from suite_runs import HERE, PREEMPTED, assert_same_weights, files_in, python, source_of
from test_paddleocr import copy_source, data, plain_config  # noqa: F401

from ppckpt.cli import main

source_of("PPCKPT_PADDLEX", "paddlex")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(data):  # noqa: F811
    copy_source(data / "plug-ins/PaddleOCR")
    (data / "plug-ins/PaddleOCR/.installed").touch()
    for old, new in {"rec": "train", "rec_eval": "val", "digits": "dict"}.items():
        shutil.copy(data / f"{old}.txt", data / f"{new}.txt")
    (data / "base.yml").write_text(yaml.safe_dump(json.loads(json.dumps(plain_config()))))
    unset = ["batch_size", "learning_rate", "pretrain_weight_path", "resume_path", "log_interval"]
    steps = {"epochs_iters": 3, "eval_interval": 1, "save_interval": 1}
    config = {
        "Global": {"model": "PP-OCRv3_mobile_rec", "mode": "train", "device": "cpu"},
        "Train": {**dict.fromkeys(unset), **steps, "basic_config_path": str(data / "base.yml")},
        "Evaluate": {},
        "Export": {},
    }
    config["Global"]["dataset_dir"] = str(data)
    (data / "paddlex.yml").write_text(yaml.safe_dump(config))
    env = {
        "PLUG_INS": str(data / "plug-ins"),
        "PADDLE_PDX_CACHE_HOME": str(data / "cache"),
        "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True",
    }

    def run(output, *options, **how):
        words = [word for each in (f"Global.output={output}", *options) for word in ("-o", each)]
        script = HERE / "paddlex_main.py"
        return python(script, "-c", "paddlex.yml", *words, cwd=data, env=env, offline=True, **how)

    return run


def listed(run):
    models = json.loads((run / "train_result.json").read_text())["models"]
    assert all((run / model["pdparams"]).exists() for model in models.values() if model)
    return [model["pdparams"].partition("/")[0] for model in models.values() if model]


def test_a_run_stops_resumes_and_stays_true_for_paddlex(train, data, tmp_path):  # noqa: F811
    stock, run, copy = tmp_path / "stock", tmp_path / "run", tmp_path / "copy"
    train(stock, hooks=False)
    assert train(run, stop="SIGTERM-to-run step 6", status=PREEMPTED).steps in (6, 7)
    trainers = psutil.process_iter(["cwd"])
    assert not [each for each in trainers if each.info["cwd"] == str(data / "plug-ins/PaddleOCR")]
    assert train(run, "Global.auto_resume=True").steps in (5, 6)
    assert_same_weights(stock / "latest/latest.pdparams", run / "latest/latest.pdparams")
    assert files_in(stock) <= files_in(run) and listed(run) == listed(stock)

    assert main(["cp", str(run), str(copy)]) == 0
    assert files_in(stock) <= files_in(copy) and listed(copy) == listed(stock)
    assert main(["prune", str(run), "--keep-last", "1"]) == 0
    assert listed(run) == ["iter_epoch_3", "best_accuracy"]
