"""PaddleDetection's Trainer, from its wheel or from the checkout in PPCKPT_PADDLEDETECTION."""

import pickle
import shutil

import pytest
from suite_runs import (
    HERE,
    KILLED,
    PREEMPTED,
    assert_same_weights,
    draw,
    files_in,
    load,
    python,
    source_of,
    steps_in_curve,
)

import ppckpt

SOURCE = source_of("PPCKPT_PADDLEDETECTION", "ppdet")
IS_CHECKOUT = (SOURCE / "tools/train.py").exists()
pytestmark = pytest.mark.slow

RESUMING = ["auto_resume=true", "save_batch_step=2"]
AUGMENTED = """[Decode: {}, Mixup: {}, RandomDistort: {}, RandomFlip: {}, GridMask: {upper_iter: 9},
    Resize: {target_size: [64, 64], keep_ratio: false}]
  mixup_epoch: 2"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("det"), []
    for index in range(16):
        box = (4 + index, 10, 36 + index, 36)
        draw(folder / f"{index}.png", (64, 64), index, [box])
        sides = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box))
        (folder / f"{index}.xml").write_text(
            "<annotation><size><width>64</width><height>64</height></size><object><name>box</name>"
            f"<difficult>0</difficult><bndbox>{sides}</bndbox></object></annotation>"
        )
        lines.append(f"{index}.png {index}.xml\n")
    for name, text in {"train": lines, "eval": lines[:4], "labels": "box\n"}.items():
        (folder / f"{name}.txt").write_text("".join(text))
    plain = (HERE / "detector.yml").read_text()
    (folder / "plain.yml").write_text(plain)
    augmented = plain.replace("[Decode: {}]", AUGMENTED).replace("worker_num: 0", "worker_num: 2")
    (folder / "random.yml").write_text(augmented)
    return folder


def train(data, config, run, *options, resume=None, **how):
    own = [SOURCE / "tools/train.py", "--eval", "--enable_ce=true"]
    words = [*(own if IS_CHECKOUT else [HERE / "train_detector.py"]), "-c", f"{config}.yml"]
    words += ["-r", resume] if resume else []
    return python(*words, "-o", f"save_dir={run}", *options, cwd=data, **how)


def inside(run):
    """Until 2.6 the trainer adds the config's name."""
    return next(run.rglob("model_final.pdopt")).parent


def assert_same_result(first, second):
    for name in ("model_final", "best_model", "1"):
        for suffix in (".pdparams", ".pdema", ".pdopt"):
            assert_same_weights(inside(first) / (name + suffix), inside(second) / (name + suffix))


@pytest.fixture(scope="module")
def stock(data):
    train(data, "plain", "stock", hooks=False)
    return data / "stock"


def test_training_survives_each_kind_of_kill(data, tmp_path):
    def again(**how):
        return train(data, "random", tmp_path / "run", *RESUMING, **how)

    train(data, "random", tmp_path / "unbroken")
    assert "ppckpt is in force for PaddleDet" in again(stop="SIGTERM step 3", status=PREEMPTED).log
    again(stop="SIGKILL save /1.pdparams", status=KILLED)
    again(stop="SIGKILL step 3", status=KILLED)
    assert again().steps == 2
    assert_same_result(tmp_path / "unbroken", tmp_path / "run")


def test_the_weights_and_files_are_the_trainers_own(data, stock, tmp_path):
    flags = ["--auto-resume", "--async-save"]
    train(data, "plain", tmp_path, flags=flags, stop="SIGTERM step 6", status=PREEMPTED)
    assert train(data, "plain", tmp_path, flags=flags).steps == 6
    assert_same_result(stock, tmp_path)
    assert files_in(stock) <= files_in(tmp_path)
    assert load(inside(tmp_path) / "1.pdopt")["last_epoch"] == 2
    ended = train(data, "plain", tmp_path / "alone", resume=inside(tmp_path) / "1", hooks=False)
    assert ended.steps == 4


def test_the_trainers_own_checkpoint_resumes(data, stock, tmp_path):
    assert train(data, "plain", tmp_path, resume=inside(stock) / "0").steps == 8
    name = "model_final.pdema"  # The trained weights. The trainer's file lacks the EMA's own.
    assert_same_weights(inside(stock) / name, inside(tmp_path) / name)


def test_two_ranks_stop_together_and_resume_exactly(data, tmp_path):
    def both(run, *options, **how):
        return train(data, "random", tmp_path / run, *options, ranks=2, **how)

    both("unbroken")
    both("run", *RESUMING, stop="SIGTERM step 3", status=PREEMPTED)
    assert both("run", *RESUMING).steps == 3
    assert_same_result(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.skipif(not IS_CHECKOUT, reason="the wheel has no mode for PaddleX")
def test_paddlex_mode_has_the_trainers_own_weights_and_files(data, tmp_path):
    mode = ["uniform_output_enabled=true", "pdx_model_name=tiny", "epoch=2"]
    stock, run = tmp_path / "stock", tmp_path / "run"
    train(data, "plain", stock, *mode, hooks=False)
    train(data, "plain", run, *mode, *RESUMING, stop="SIGKILL step 8", status=KILLED)
    assert train(data, "plain", run, *mode, *RESUMING).steps == 2
    assert files_in(stock) <= files_in(run)
    name = "model_final/model_final.pdparams"
    assert_same_weights(stock / name, run / name)
    assert (run / "train_results.json").read_text() == (stock / "train_results.json").read_text()


def test_the_trainers_own_best_stays_if_the_resumed_run_scores_worse(data, stock, tmp_path):
    """Its score is recorded or found by an evaluation."""
    run = shutil.copytree(stock, tmp_path / "run")
    best = inside(run) / "best_model.pdparams"
    if (states := best.with_suffix(".pdstates")).exists():
        states.write_bytes(pickle.dumps({"metric": 0.9, "epoch": 3}))
    before, how = best.read_bytes(), {"env": {"BEST": str(best)}}
    ended = train(data, "plain", run, "epoch=4", resume=inside(run) / "model_final", **how)
    assert ended.steps == 4 and best.read_bytes() == before

    elsewhere = train(data, "plain", tmp_path / "new", "epoch=5", resume=inside(run), **how)
    assert elsewhere.steps == 4 and (inside(tmp_path / "new") / "best_model.pdparams").exists()


def test_keep_best_and_visualdl_hold_across_a_resume(data, tmp_path):
    options = ["epoch=4", "keep_best=2", "keep_checkpoint_max=1", "auto_resume=true"]
    options += ["use_vdl=true", f"vdl_log_dir={tmp_path}/curves", "save_batch_step=3"]
    train(data, "plain", tmp_path / "run", *options, stop="SIGKILL step 8", status=KILLED)
    train(data, "plain", tmp_path / "run", *options)

    run = inside(tmp_path / "run")
    scored = {each.step for each in ppckpt.list_checkpoints(run) if "metric" in each.metrics}
    assert len(scored) >= 2
    names = {file.stem for file in run.glob("*.pdparams")}
    assert {file.stem for file in run.glob("*.pdstates")} <= names
    assert (run / "best_model.pdstates").exists() == IS_CHECKOUT
    assert steps_in_curve(tmp_path / "curves", "loss") == list(range(16))
    assert steps_in_curve(tmp_path / "curves", "bbox-mAP") == list(range(4))
