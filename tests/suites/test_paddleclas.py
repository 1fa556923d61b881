"""PaddleClas's two trainers, which are in no wheel, from the checkout in PPCKPT_PADDLECLAS."""

import json
import shutil

import pytest
import yaml
from suite_runs import (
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

SOURCE = source_of("PPCKPT_PADDLECLAS")
pytestmark = pytest.mark.slow

DECODE = {"DecodeImage": {"to_rgb": True, "channel_first": False}}
NORMALIZE = {"NormalizeImage": {"scale": "1/255", "order": ""}}
RESUMING = ["Global.auto_resume=True", "Global.save_batch_step=2"]
STATIC = {"name": "ppcls/static/train.py", "env": {"FLAGS_enable_pir_api": "0"}}


def section(labels, augment=(), workers=0, **sampler):
    dataset = {"name": "ImageNetDataset", "image_root": ".", "cls_label_path": labels}
    sampler = {"name": "DistributedBatchSampler", "drop_last": False, "shuffle": True, **sampler}
    return {
        "dataset": {**dataset, "transform_ops": [DECODE, *augment, NORMALIZE]},
        "sampler": {"batch_size": 4, **sampler},
        "loader": {"num_workers": workers, "use_shared_memory": False},
    }


def plain_config():
    """Three epochs of four steps, shuffled, with nothing else drawn at random."""
    return {
        "Global": {
            "checkpoints": None,
            "pretrained_model": None,
            "device": "cpu",
            "seed": 1,
            "save_interval": 1,
            "eval_during_train": True,
            "eval_interval": 1,
            "epochs": 3,
            "print_batch_step": 1,
            "use_visualdl": False,
            "image_shape": [3, 32, 32],
            "is_distributed": False,
        },
        "Arch": {"name": "PPLCNet_x0_25", "class_num": 4, "class_expand": 16, "dropout_prob": 0.0},
        "Loss": {"Train": [{"CELoss": {"weight": 1.0}}], "Eval": [{"CELoss": {"weight": 1.0}}]},
        "Optimizer": {
            "name": "Momentum",
            "momentum": 0.9,
            "lr": {"name": "Cosine", "learning_rate": 0.01},
        },
        "DataLoader": {"Train": section("train.txt"), "Eval": section("eval.txt", shuffle=False)},
        "Metric": {"Eval": [{"TopkAcc": {"topk": [1, 2]}}], "Train": [{"TopkAcc": {"topk": [1]}}]},
        "Infer": {
            "transforms": [{"CropImage": {"size": 32}}],
            "PostProcess": {"name": "Topk", "topk": 1, "class_id_map_file": "classes.txt"},
        },
    }


def random_config():
    config = plain_config()
    augment = [{"RandCropImage": {"size": 32}}, {"RandFlipImage": {"flip_code": 1}}]
    config["Arch"]["dropout_prob"] = 0.3
    config["DataLoader"]["Train"] = section("train.txt", augment, workers=2)
    return config


def hard_config():
    """A random sampler, an EMA, a loss with weights and an optimizer of its own, and gradients
    that add up over epochs that are not passes over the data."""
    config = random_config()
    config["Global"] |= {"update_freq": 2, "iter_per_epoch": 6, "epochs": 2}
    config["EMA"] = {"decay": 0.5}
    config["DataLoader"]["Train"]["sampler"] |= {
        "name": "PKSampler",
        "sample_per_id": 2,
        "drop_last": True,
    }
    center = {"weight": 0.01, "num_classes": 4, "feat_dim": 4, "feature_from": "logits"}
    config["Loss"]["Train"].append({"CenterLoss": center})
    backbone = config["Arch"] | {"class_num": 8}
    head = {"name": "FC", "embedding_size": 8, "class_num": 4}
    config["Arch"] = {"name": "RecModel", "Backbone": backbone, "Head": head}
    by_epoch = {"name": "Step", "learning_rate": 0.01, "step_size": 1, "gamma": 0.5}
    config["Optimizer"] = [
        {"Adam": {"scope": "RecModel", "lr": {**by_epoch, "by_epoch": True}}},
        {"SGD": {"scope": "CenterLoss", "lr": {"name": "Constant", "learning_rate": 0.1}}},
    ]
    return config


def static_config():
    return random_config() | {"Arch": {"name": "SqueezeNet1_1", "class_num": 4}}  # It has dropout.


def plain_static_config():
    return plain_config() | {"Arch": {"name": "MobileNetV1_x0_25", "class_num": 4}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("clas"), []
    for index in range(16):
        draw(folder / f"{index}.png", (32, 32), index, text=str(index % 4))
        lines.append(f"{index}.png {index % 4}\n")
    (folder / "classes.txt").write_text("0 a\n1 b\n2 c\n3 d\n")
    (folder / "train.txt").write_text("".join(lines))
    (folder / "eval.txt").write_text("".join(lines[:8]))
    for config in (plain_config, hard_config, static_config, plain_static_config):
        text = yaml.safe_dump(json.loads(json.dumps(config())))
        (folder / f"{config.__name__[:-7]}.yml").write_text(text)
    return folder


def tool(data, config, run, *options, name="tools/train.py", source=SOURCE, **how):
    words = [word for option in (f"Global.output_dir={run}", *options) for word in ("-o", option)]
    return python(source / name, "-c", f"{config}.yml", *words, cwd=data, **how)


@pytest.fixture(scope="module")
def hard(data):
    assert tool(data, "hard", "hard").steps == 12
    return data / "hard"


@pytest.fixture(scope="module")
def static(data):
    assert tool(data, "static", "static", **STATIC).steps == 12
    return data / "static/SqueezeNet1_1"


def assert_same_result(first, second):
    for name in ("latest", "best_model"):
        assert_same_weights(first / f"{name}.pdparams", second / f"{name}.pdparams")
        assert_same_weights(first / f"{name}.pdema", second / f"{name}.pdema")
        assert load(first / f"{name}.pdstates") == load(second / f"{name}.pdstates")


def test_the_engine_survives_each_kind_of_kill(data, hard, tmp_path):
    def train(**how):
        return tool(data, "hard", tmp_path, *RESUMING, **how)

    assert train(stop="SIGTERM step 3", status=PREEMPTED).steps == 4  # The gradients are applied.
    train(stop="SIGKILL save epoch_1.pdparams", status=KILLED)
    train(stop="SIGKILL step 5", status=KILLED)
    assert train().steps == 2
    assert_same_result(hard, tmp_path)
    assert files_in(hard) <= files_in(tmp_path)
    log = (tmp_path / "train.log").read_text()
    assert "ppckpt is in force for PaddleClas" in log and "[Epoch 2/2][Iter: 5/6]" in log


def test_paddlex_mode_has_the_trainers_own_weights_and_files(data, tmp_path):
    def train(run, *options, **how):
        (tmp_path / run).mkdir(exist_ok=True)
        mode = ["Global.uniform_output_enabled=True", "Global.epochs=2"]
        return tool(data, "plain", tmp_path / run, *mode, *options, **how)

    train("stock", hooks=False)
    train("run", *RESUMING, stop="SIGKILL step 8", status=KILLED)
    assert train("run", *RESUMING).steps == 2
    stock, run = tmp_path / "stock", tmp_path / "run"
    assert files_in(stock) <= files_in(run)
    assert_same_weights(stock / "latest/latest.pdparams", run / "latest/latest.pdparams")
    assert (run / "train_results.json").read_text() == (stock / "train_results.json").read_text()


def test_the_trainer_reads_the_result_without_ppckpt(data, hard, tmp_path):
    checkpoint = f"Global.checkpoints={hard}/epoch_1"
    assert tool(data, "hard", tmp_path, checkpoint, hooks=False).steps == 6


def test_evaluation_loads_the_checkpoint_that_it_is_given(data, hard, tmp_path):
    def score(key, **how):
        path = f"Global.{key}={hard}/best_model"
        log = tool(data, "hard", tmp_path, path, name="tools/eval.py", **how).log
        return log[log.rindex("[Avg]") :].splitlines()[0]

    assert score("checkpoints") == score("pretrained_model", hooks=False)


def test_two_ranks_stop_together_and_resume_exactly(data, tmp_path):
    def train(run, *options, **how):
        return tool(data, "hard", tmp_path / run, *options, ranks=2, **how)

    train("unbroken")
    train("run", *RESUMING, stop="SIGTERM step 8", status=PREEMPTED)
    assert train("run", *RESUMING).steps == 4
    assert_same_result(tmp_path / "unbroken", tmp_path / "run")


def test_the_static_trainer_survives_each_kind_of_kill(data, static, tmp_path):
    def train(**how):
        return tool(data, "static", tmp_path, *RESUMING, **STATIC, **how)

    train(stop="SIGTERM step 3", status=PREEMPTED)
    train(stop="SIGKILL save step-8/ppcls.pdparams", status=KILLED)
    train(stop="SIGKILL step 3", status=KILLED)
    assert train().steps in (2, 4)
    for name in ("2/ppcls.pdparams", "2/ppcls.pdopt", "best_model/ppcls.pdparams"):
        assert_same_weights(static / name, tmp_path / static.name / name)


def test_the_static_trainer_trains_as_it_does_without_ppckpt(data, tmp_path):
    tool(data, "plain_static", tmp_path / "stock", hooks=False, **STATIC)
    checkpoint = f"Global.checkpoints={tmp_path}/stock/MobileNetV1_x0_25/0/ppcls"
    tool(data, "plain_static", tmp_path / "run", **STATIC)
    assert tool(data, "plain_static", tmp_path / "resumed", checkpoint, **STATIC).steps == 8
    for run in ("run", "resumed"):
        weights = "MobileNetV1_x0_25/2/ppcls.pdparams"
        assert_same_weights(tmp_path / "stock" / weights, tmp_path / run / weights)


def edited(folder, file, old, new):
    for part in ("tools", "ppcls"):
        shutil.copytree(SOURCE / part, folder / part, ignore=shutil.ignore_patterns("configs"))
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return folder


def test_one_changed_import_gives_all_that_the_command_does(data, hard, tmp_path):
    old = "from ppcls.utils import save_load, save_predict_result"
    new = "from ppcls.utils import save_predict_result\n"
    new += "from ppckpt.compat import paddleclas as save_load"
    how = {"source": edited(tmp_path, "ppcls/engine/engine.py", old, new), "hooks": False}
    tool(data, "hard", tmp_path / "run", *RESUMING, stop="SIGTERM step 8", status=PREEMPTED, **how)
    assert tool(data, "hard", tmp_path / "run", *RESUMING, **how).steps == 4
    assert_same_result(hard, tmp_path / "run")


def test_one_changed_import_does_so_in_the_static_trainer(data, static, tmp_path):
    change = "ppcls.static.save_load", "ppckpt.compat.paddleclas_static"
    how = {"source": edited(tmp_path, STATIC["name"], *change), "hooks": False, **STATIC}
    run = tmp_path / "run"
    tool(data, "static", run, *RESUMING, stop="SIGTERM step 7", status=PREEMPTED, **how)
    assert tool(data, "static", run, *RESUMING, **how).steps == 5
    assert_same_weights(static / "2/ppcls.pdparams", run / static.name / "2/ppcls.pdparams")


def test_evaluation_takes_the_pretrained_model_as_the_trainer_does(data, hard, tmp_path):
    def evaluate(*options, **how):
        return tool(data, "hard", tmp_path, *options, name="tools/eval.py", **how).log

    def score(*options, **how):
        log = evaluate(*options, **how)
        return log[log.rindex("[Avg]") :].splitlines()[0]

    first, last = f"Global.pretrained_model={hard}/epoch_1", f"Global.checkpoints={hard}/epoch_2"
    assert score(first, last) == score(first, last, hooks=False) != score(last)
    assert "does not fit this model" in evaluate(last, "Arch.Head.class_num=5", status=1)
    assert "No weights are named" in evaluate()


def test_an_ema_that_is_switched_on_starts_from_the_resumed_weights(data, tmp_path):
    options = ["Global.use_visualdl=True", "Global.auto_resume=True"]
    tool(data, "plain", tmp_path, *options, stop="SIGKILL step 7", status=KILLED)
    resumed = arrays_in(tmp_path / "latest.pdparams")
    tool(data, "plain", tmp_path, *options, "EMA.decay=1.0", "Global.fresh_state=ema")
    averaged = arrays_in(tmp_path / "latest.pdparams")
    assert all((averaged[key] == resumed[key]).all() for key in resumed)
    assert steps_in_curve(tmp_path, "train_loss") == list(range(1, 13))
