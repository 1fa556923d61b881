"""PaddleSeg's `train`, from its wheel or from the checkout in PPCKPT_PADDLESEG."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
from suite_runs import (
    HERE,
    KILLED,
    PREEMPTED,
    arrays_in,
    assert_same_weights,
    draw,
    files_in,
    load,
    python,
    source_of,
    steps_in_curve,
)

SOURCE = source_of("PPCKPT_PADDLESEG", "paddleseg")
pytestmark = pytest.mark.slow

RESUMING = ["--auto-resume", "--save-batch-step", "2"]
RESULT = [
    "iter_12/model.pdparams",
    "iter_12/model.pdopt",
    "iter_12/ema_model.pdparams",
    "best_model/model.pdparams",
    "ema_best_model/ema_model.pdparams",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    import cv2

    folder, lines = tmp_path_factory.mktemp("seg"), []
    for index in range(16):
        draw(folder / f"{index}.png", (24, 24), index, [(index, 4, index + 8, 16)])
        mask = np.zeros((24, 24), np.uint8)
        mask[4:16, index : index + 8] = 1
        cv2.imwrite(str(folder / f"{index}_mask.png"), mask)
        lines.append(f"{index}.png {index}_mask.png\n")
    (folder / "train.txt").write_text("".join(lines))
    (folder / "eval.txt").write_text("".join(lines[:4]))
    return folder


def train(data, kind, run, options=None, **how):
    path = [SOURCE] if (SOURCE / "paddleseg").is_dir() else []
    script = HERE / "train_segmenter.py"
    return python(script, run, kind, json.dumps(options or {}), cwd=data, path=path, **how)


def assert_same_result(first, second):
    for name in RESULT:
        assert_same_weights(first / name, second / name)


def best_line(ended):
    return re.findall(r"The model with the best .*", ended.log)[-1]


@pytest.fixture(scope="module")
def stock(data):
    train(data, "plain", "stock", hooks=False)
    return data / "stock"


def test_training_survives_each_kind_of_kill(data, tmp_path):
    def again(**how):
        options = {"keep_checkpoint_max": 2}
        return train(data, "random", tmp_path / "run", options, flags=RESUMING, **how)

    unbroken = train(data, "random", tmp_path / "unbroken")
    assert "ppckpt is in force for PaddleSeg" in again(stop="SIGTERM step 1", status=PREEMPTED).log
    again(stop="SIGKILL step 4", status=KILLED)
    again(stop="SIGKILL save iter_10/model.pdparams", status=KILLED)
    last = again()
    assert last.steps in (2, 3) and best_line(last) == best_line(unbroken)
    assert_same_result(tmp_path / "unbroken", tmp_path / "run")
    assert {path.name for path in tmp_path.glob("run/iter_*")} == {"iter_10", "iter_12"}
    assert again().steps == 0


def test_the_weights_and_files_are_the_trainers_own(data, stock, tmp_path):
    train(data, "plain", tmp_path, flags=["--async-save"])
    assert_same_result(stock, tmp_path)
    assert files_in(stock) <= files_in(tmp_path)
    options = {"resume_model": str(tmp_path / "iter_9")}
    assert train(data, "plain", tmp_path / "alone", options, hooks=False).steps == 3


def test_the_trainers_own_checkpoint_resumes_exactly(data, stock, tmp_path):
    assert train(data, "plain", tmp_path, {"resume_model": str(stock / "iter_6")}).steps == 6
    for name in RESULT[:3]:
        assert_same_weights(stock / name, tmp_path / name)


def test_two_ranks_stop_together_and_resume_exactly(data, tmp_path):
    def both(run, **how):
        return train(data, "random", tmp_path / run, {"batch_size": 2}, ranks=2, **how)

    unbroken = both("unbroken")
    both("run", flags=RESUMING, stop="SIGTERM step 5", status=PREEMPTED)
    last = both("run", flags=RESUMING)
    assert last.steps == 7 and best_line(last) == best_line(unbroken)
    assert_same_result(tmp_path / "unbroken", tmp_path / "run")


def test_the_trainers_own_best_stays_and_a_new_folder_gets_one(data, stock, tmp_path):
    run = shutil.copytree(stock, tmp_path / "run")
    before = {name: (run / name).read_bytes() for name in RESULT[3:]}
    # One more step, which the inverted weights make the worst of all.
    weights = {key: -value for key, value in arrays_in(run / "iter_12/model.pdparams").items()}
    weights = load(run / "iter_12/model.pdparams") | {k: v for k, v in weights.items() if "3." in k}
    for name in ("model", "ema_model"):
        (run / f"iter_12/{name}.pdparams").write_bytes(pickle.dumps(weights))
    assert train(data, "plain", run, {"resume_model": str(run / "iter_12"), "iters": 13}).steps == 1
    assert {name: (run / name).read_bytes() for name in before} == before

    train(data, "plain", tmp_path / "new", {"resume_model": str(run / "iter_13"), "iters": 14})
    assert all((tmp_path / "new" / name).exists() for name in before)


def test_the_average_resumes_from_a_checkpoint_that_has_its_scores_too(data, stock, tmp_path):
    own = shutil.copytree(stock / "iter_6", tmp_path / "iter_6")
    (own / "ema_model.pdstates").write_bytes(pickle.dumps({"mIoU": 0.5, "iter": 6}))
    assert train(data, "plain", tmp_path, flags=["--auto-resume"]).steps == 6
    assert_same_weights(stock / RESULT[2], tmp_path / RESULT[2])


def test_the_best_average_outlives_a_rollback_and_is_replaced_if_it_is_gone(data, tmp_path):
    def go_back(step):
        options = {"resume_model": str(tmp_path / f"iter_{step}"), "iters": step + 1}
        return train(data, "plain", tmp_path, options | {"save_interval": 1})

    train(data, "plain", tmp_path, {"save_interval": 1, "keep_checkpoint_max": 20})
    best = tmp_path / RESULT[4]
    before = best.read_bytes()
    go_back(1)
    assert best.read_bytes() == before
    shutil.rmtree(best.parent)
    assert "ema_best_model is gone" in go_back(12).log and best.exists()


def test_visualdl_shows_one_whole_curve(data, tmp_path):
    options, how = {"use_vdl": True}, {"flags": RESUMING}
    train(data, "plain", tmp_path, options, hooks=False, stop="SIGKILL step 6", status=KILLED)
    train(data, "plain", tmp_path, options, stop="SIGKILL step 5", status=KILLED, **how)
    train(data, "plain", tmp_path, options, **how)
    assert steps_in_curve(tmp_path, "Evaluate/mIoU") == [3, 6, 9, 12]


def test_no_file_is_lost_whichever_variable_is_renamed(data, stock, tmp_path):
    path = [SOURCE] if (SOURCE / "paddleseg").is_dir() else []
    log = python(HERE / "rename_in_segmenter.py", tmp_path, cwd=data, path=[*path, HERE.parent]).log
    runs = list(tmp_path.iterdir())
    assert {"ema_model", "best_mean_iou", "iter", "evaluate"} <= {run.name for run in runs}
    for run in runs:
        assert re.search(f"ppckpt is off for PaddleSeg, because .* has no {run.name}\\.", log)
        assert files_in(run) == {
            name for name in files_in(stock) if not re.match("iter_[169]", name)
        }


def test_evaluation_refuses_another_number_of_classes(stock, tmp_path):
    (tmp_path / "val.py").write_text(
        "import paddle, sys; from paddleseg.utils import utils\n"
        "model = paddle.nn.Sequential(('3', paddle.nn.Conv2D(4, 5, 1)))\n"
        "utils.load_entire_model(model, sys.argv[1])"
    )
    ended = python("val.py", stock / "best_model/model.pdparams", cwd=tmp_path, status=1)
    assert "3.weight is [2, 4, 1, 1] there and [5, 4, 1, 1] in the model" in ended.log


@pytest.mark.skipif(not (SOURCE / "tools/export.py").exists(), reason="No wheel has the export")
def test_the_export_refuses_another_number_of_classes(tmp_path):
    (tmp_path / "save.py").write_text(
        "import paddle, paddleseg\n"
        "for classes in (2, 19):\n"
        "    model = paddleseg.models.FastSCNN(classes)\n"
        "    paddle.save(model.state_dict(), f'{classes}.pdparams')"
    )
    python("save.py", cwd=tmp_path, path=[SOURCE])
    config = SOURCE / "configs/fastscnn/fastscnn_cityscapes_1024x1024_160k.yml"
    export = [SOURCE / "tools/export.py", "--config", config, "--model_path"]
    ended = python(*export, "2.pdparams", cwd=tmp_path, path=[SOURCE], status=1)
    assert "is [2, 128, 1, 1] there and [19, 128, 1, 1] in the model" in ended.log
    assert not (tmp_path / "output").exists()
    python(*export, "19.pdparams", cwd=tmp_path, path=[SOURCE])
    assert list((tmp_path / "output").rglob("model.pdiparams"))
