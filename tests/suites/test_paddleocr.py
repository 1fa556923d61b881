"""PaddleOCR's own tools/train.py, from its wheel or from the checkout in PPCKPT_PADDLEOCR."""

import json
import re
import shutil

import ocr_average
import pytest
import yaml
from remote.conftest import s3, s3_server  # noqa: F401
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
)

import ppckpt

SOURCE = source_of("PPCKPT_PADDLEOCR", "paddleocr")
pytestmark = pytest.mark.slow

DECODE = {"DecodeImage": {"img_mode": "BGR", "channel_first": False}}
LABELS = {"CTCLabelEncode": None}
RESIZE = {"RecResizeImg": {"image_shape": [3, 32, 64]}}
KEEP = {"KeepKeys": {"keep_keys": ["image", "label", "length"]}}
BACKBONE = {"name": "MobileNetV3", "scale": 0.35, "model_name": "small"}
CRNN = {
    "model_type": "rec",
    "algorithm": "CRNN",
    "Backbone": {**BACKBONE, "small_stride": [1, 2, 2, 2]},
    "Neck": {"name": "SequenceEncoder", "encoder_type": "fc", "hidden_size": 8},
    "Head": {"name": "CTCHead"},
}
RESUMING = ["Global.auto_resume=true", "Global.save_batch_step=2"]


def section(labels, transforms, name="SimpleDataSet", workers=0, shuffle=False):
    dataset = {"name": name, "data_dir": ".", "label_file_list": [labels], "transforms": transforms}
    loader = {"batch_size_per_card": 4, "drop_last": False, "use_shared_memory": False}
    return {"dataset": dataset, "loader": {**loader, "num_workers": workers, "shuffle": shuffle}}


def plain_config():
    """Three epochs of four steps, shuffled, with nothing else drawn at random."""
    return {
        "Global": {
            "use_gpu": False,
            "epoch_num": 3,
            "log_smooth_window": 5,
            "print_batch_step": 1,
            "save_epoch_step": 1,
            "eval_batch_step": [0, 5],
            "max_text_length": 4,
            "character_dict_path": "digits.txt",
            "use_space_char": False,
            "pdx_model_name": "tiny",
        },
        "Optimizer": {"name": "Adam", "lr": {"name": "Cosine", "learning_rate": 0.01}},
        "Architecture": CRNN,
        "Loss": {"name": "CTCLoss"},
        "PostProcess": {"name": "CTCLabelDecode"},
        "Metric": {"name": "RecMetric", "main_indicator": "acc"},
        "Train": section("rec.txt", [DECODE, LABELS, RESIZE, KEEP], shuffle=True),
        "Eval": section("rec_eval.txt", [DECODE, LABELS, RESIZE, KEEP]),
    }


def multi_scale_config():
    transforms = [DECODE, {"RecAug": None}, LABELS, KEEP]
    train = section("rec.txt", transforms, "MultiScaleDataSet", workers=2, shuffle=True)
    scales = {"scales": [[64, 32], [48, 32]], "first_bs": 4, "divided_factor": [8, 16]}
    return plain_config() | {"Train": {**train, "sampler": {"name": "MultiScaleSampler", **scales}}}


def distillation_config():
    """Half of the labels are drawn anew in each epoch, so the trainer rebuilds its loader."""
    config, pair = plain_config(), {"model_name_list": ["Student", "Teacher"], "key": "head_out"}
    student = {**CRNN, "freeze_params": False, "return_all_feats": True}
    models = {"Teacher": student, "Student": json.loads(json.dumps(student))}
    mutual = {"act": "softmax", "model_name_pairs": [["Student", "Teacher"]], "key": "head_out"}
    losses = [
        {"DistillationCTCLoss": {"weight": 1.0, **pair}},
        {"DistillationDMLLoss": {"weight": 1.0, **mutual}},
    ]
    config["Train"] = section("rec_twice.txt", [DECODE, {"RecAug": None}, LABELS, RESIZE, KEEP])
    config["Train"]["dataset"]["ratio_list"] = [0.5]
    return config | {
        "Architecture": {
            "model_type": "rec",
            "name": "DistillationModel",
            "algorithm": "Distillation",
            "Models": models,
        },
        "Loss": {"name": "CombinedLoss", "loss_config_list": losses},
        "PostProcess": {
            "name": "DistillationCTCLabelDecode",
            "model_name": ["Student", "Teacher"],
            "key": "head_out",
        },
        "Metric": {
            "name": "DistillationMetric",
            "base_metric_name": "RecMetric",
            "main_indicator": "acc",
            "key": "Student",
        },
    }


def detection_config():
    start = [DECODE, {"DetLabelEncode": None}]
    end = [{"NormalizeImage": {"order": "hwc"}}, {"ToCHWImage": None}]
    maps = ["image", "threshold_map", "threshold_mask", "shrink_map", "shrink_mask"]
    augment = [
        {"IaaAugment": None},
        {"EastRandomCropData": {"size": [64, 64], "max_tries": 5, "keep_ratio": True}},
        {"MakeBorderMap": None},
        {"MakeShrinkMap": {"min_text_size": 4}},
    ]
    resize = {"DetResizeForTest": {"image_shape": [64, 64]}}
    kept = {"KeepKeys": {"keep_keys": ["image", "shape", "polys", "ignore_tags"]}}
    config = plain_config() | {
        "Architecture": {
            "model_type": "det",
            "algorithm": "DB",
            "Backbone": BACKBONE,
            "Neck": {"name": "DBFPN", "out_channels": 16},
            "Head": {"name": "DBHead"},
        },
        "Loss": {"name": "DBLoss"},
        "PostProcess": {"name": "DBPostProcess"},
        "Metric": {"name": "DetMetric", "main_indicator": "hmean"},
        "Train": section(
            "det.txt", [*start, *augment, *end, {"KeepKeys": {"keep_keys": maps}}], workers=2
        ),
        "Eval": section("det_eval.txt", [*start, resize, *end, kept]),
    }
    config["Eval"]["loader"]["batch_size_per_card"] = 1
    return config


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ocr")
    words, boxes = [], []
    for index in range(16):
        draw(folder / f"w{index}.png", (32, 64), index, text=str(index * 37))
        words.append(f"w{index}.png\t{index * 37}\n")
        left, top, right, bottom = 8 + index, 20, 50 + index, 44
        draw(folder / f"p{index}.png", (80, 80), index, [(left, top, right, bottom)])
        points = [[left, top], [right, top], [right, bottom], [left, bottom]]
        boxes.append(f"p{index}.png\t{json.dumps([{'transcription': 'a', 'points': points}])}\n")
    lists = {"rec": words, "rec_twice": words * 2, "rec_eval": words[:4], "det": boxes}
    for name, lines in {**lists, "det_eval": boxes[:2], "digits": "\n".join("0123456789")}.items():
        (folder / f"{name}.txt").write_text("".join(lines))
    for config in (plain_config, multi_scale_config, distillation_config, detection_config):
        (folder / f"{config.__name__[:-7]}.yml").write_text(yaml.safe_dump(config()))
    copy_source(folder / "source")
    return folder


def copy_source(folder):
    for part in ("tools", "ppocr"):
        shutil.copytree(SOURCE / part, folder / part)
    # Without this module, 2.10.0 logs before it has opened train.log, and then never opens it.
    (folder / "encryption.py").write_text("def is_encryption_needed(): return False")
    if not (folder / "ppocr/modeling").exists():
        (folder / "ppocr/modeling").mkdir()
        for name in ("modeling/architectures", "losses", "optimizer", "metrics"):
            shutil.copy(HERE / "ocr_parts.py", folder / f"ppocr/{name}.py")


def tool(data, config, run, *options, name="train", source=None, **how):
    source = source or data / "source"
    script, options = source / "tools" / f"{name}.py", [f"Global.save_model_dir={run}", *options]
    return python(script, "-c", f"{config}.yml", "-o", *options, cwd=data, **how)


@pytest.fixture(scope="module")
def stock(data):
    """What the trainer writes without ppckpt, in PaddleX's mode."""
    tool(data, "plain", "stock", "Global.uniform_output_enabled=true", hooks=False)
    return data / "stock"


@pytest.fixture(scope="module")
def multi_scale(data):
    ended = tool(data, "multi_scale", "multi_scale")
    assert ended.steps == 12
    return data / "multi_scale"


def test_recognition_survives_each_kind_of_kill(data, multi_scale, tmp_path):
    def train(**how):
        more = ["Global.async_save=true", "Global.keep_checkpoint_max=1"]
        return tool(data, "multi_scale", tmp_path, *RESUMING, *more, **how)

    first = train(stop="SIGTERM step 3", status=PREEMPTED)
    assert first.steps == 3
    train(stop="SIGKILL step 4", status=KILLED)
    train(stop="SIGKILL save step-10.pdparams", status=KILLED)
    last = train()

    assert last.steps in (2, 4)
    assert_same_weights(multi_scale / "latest.pdparams", tmp_path / "latest.pdparams")
    assert_same_weights(multi_scale / "latest.pdopt", tmp_path / "latest.pdopt")
    kept = {file.stem for file in tmp_path.glob("*.pdparams")}
    assert kept == {"best_accuracy", "iter_epoch_3", "latest", "step-12"}
    states, unbroken = load(tmp_path / "latest.states"), load(multi_scale / "latest.states")
    assert states["best_model_dict"] | {"fps": 0} == unbroken["best_model_dict"] | {"fps": 0}
    assert (states["epoch"], states["global_step"]) == (3, 12)
    log = (tmp_path / "train.log").read_text()
    assert log.count("ppckpt is in force for PaddleOCR") == 4
    assert "a save every 2 steps" in log and "Resumed from" in log


@pytest.mark.parametrize("config", ["detection", "distillation"])
def test_other_kinds_of_model_resume_exactly(data, config, tmp_path):
    tool(data, config, tmp_path / "unbroken")
    tool(data, config, tmp_path / "run", *RESUMING, stop="SIGKILL step 8", status=KILLED)
    assert tool(data, config, tmp_path / "run", *RESUMING).steps == 6
    assert_same_weights(tmp_path / "unbroken/latest.pdparams", tmp_path / "run/latest.pdparams")


def test_the_amp_scaler_goes_on_where_it_was(data, tmp_path):
    """The scale starts so high that the first steps overflow, and are skipped until it falls."""
    amp = ["use_amp=true", "amp_level=O1", "use_dynamic_loss_scaling=true", "scale_loss=3.0e+38"]
    amp = [f"Global.{option}" for option in amp]
    tool(data, "plain", tmp_path / "unbroken", *amp)
    tool(data, "plain", tmp_path / "run", *amp, *RESUMING, stop="SIGKILL step 8", status=KILLED)
    tool(data, "plain", tmp_path / "run", *amp, *RESUMING)
    assert_same_weights(tmp_path / "unbroken/latest.pdparams", tmp_path / "run/latest.pdparams")
    run, unbroken = (ppckpt.open_checkpoint(tmp_path / n).extras() for n in ("run", "unbroken"))
    assert run["scaler"]["scale"] == unbroken["scaler"]["scale"] < 2e38


def test_paddlex_mode_has_the_trainers_own_weights_and_files(data, stock, tmp_path):
    options = ["Global.uniform_output_enabled=true", "Global.auto_resume=true"]
    tool(data, "plain", tmp_path, *options, stop="SIGKILL step 8", status=KILLED)
    assert tool(data, "plain", tmp_path, *options).steps == 7  # From best_accuracy, at step 5.

    assert files_in(stock) <= files_in(tmp_path)
    for name in ("latest/latest", "best_accuracy/best_accuracy", "best_accuracy/best_model/model"):
        assert_same_weights(stock / f"{name}.pdparams", tmp_path / f"{name}.pdparams")
    assert (tmp_path / "train_result.json").read_text() == (stock / "train_result.json").read_text()
    name = "iter_epoch_2/iter_epoch_2"
    assert load(tmp_path / f"{name}.states").keys() == load(stock / f"{name}.states").keys()


def test_the_trainer_and_its_tools_read_the_result_without_ppckpt(data, multi_scale, tmp_path):
    def alone(name, checkpoint, *options):
        path = f"Global.checkpoints={multi_scale / checkpoint}"
        return tool(data, "multi_scale", tmp_path, path, *options, name=name, hooks=False)

    assert alone("train", "iter_epoch_2").steps == 4
    assert "metric eval" in alone("eval", "best_accuracy").log
    alone("export_model", "latest", f"Global.save_inference_dir={tmp_path}/inference")
    assert (tmp_path / "inference/inference.pdiparams").exists()


def test_the_trainers_own_best_accuracy_is_not_taken_for_a_finished_epoch(data, stock, tmp_path):
    best = stock / "best_accuracy/best_accuracy"
    ended = tool(data, "plain", tmp_path, f"Global.checkpoints={best}")
    assert ended.steps == 12 - load(f"{best}.states")["global_step"] > 0
    assert_same_weights(stock / "latest/latest.pdparams", tmp_path / "latest.pdparams")


def test_a_raised_epoch_num_takes_the_new_schedule(data, multi_scale, tmp_path):
    options = [f"Global.checkpoints={multi_scale}", "Global.epoch_num=4"]
    assert tool(data, "multi_scale", tmp_path, *options).steps == 4
    assert load(tmp_path / "latest.pdopt")["LR_Scheduler"]["last_lr"] == pytest.approx(0, abs=1e-9)
    assert "epoch_num was 3" in (tmp_path / "train.log").read_text()


def test_check_finite_keeps_diverged_weights_out_and_slips_draw_warnings(data, tmp_path):
    options = ["Global.check_finite=true", "Optimizer.lr.learning_rate=1.0e+38"]
    slips = ["Global.auto_resum=true", "save_seconds=5"]
    log = tool(data, "plain", tmp_path, *options, *slips, status=1).log
    assert "NaN or infinite" in log
    assert "Did you mean 'auto_resume'" in log and "Move it to Global.save_seconds" in log
    assert not list(tmp_path.rglob("*.pdparams"))


def test_two_ranks_stop_together_and_resume_exactly(data, tmp_path):
    def train(run, *options, **how):
        small = ["Train.sampler.first_bs=2", "Global.epoch_num=2"]
        return tool(data, "multi_scale", tmp_path / run, *small, *options, ranks=2, **how)

    train("unbroken")
    train("run", *RESUMING, stop="SIGTERM step 3", status=PREEMPTED)
    last = train("run", *RESUMING)
    assert last.steps == 5 and "rank(s)" not in last.log
    assert_same_weights(tmp_path / "unbroken/latest.pdparams", tmp_path / "run/latest.pdparams")


def test_a_remote_run_gets_the_checkpoints_and_the_log(data, multi_scale, s3, tmp_path):  # noqa: F811
    import fsspec

    tool(data, "multi_scale", s3, *RESUMING, stop="SIGTERM step 7", status=PREEMPTED)
    assert tool(data, "multi_scale", s3, *RESUMING).steps == 5  # With another, empty cache.
    run = tmp_path / "run"
    fsspec.filesystem("s3", skip_instance_cache=True).get(s3, str(run), recursive=True)
    assert_same_weights(multi_scale / "latest.pdparams", run / "latest.pdparams")
    assert (run / "train.log").read_text().count("ppckpt is in force") == 2
    assert (run / "best_model/model.pdparams").exists()
    assert not (data / "s3:").exists()


def edited(folder, file, old, new):
    copy_source(folder)
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return folder


@pytest.mark.parametrize("file", ["tools/train.py", "tools/program.py"])
def test_one_changed_import_gives_all_that_the_command_does(data, multi_scale, file, tmp_path):
    source = edited(tmp_path, file, "ppocr.utils.save_load", "ppckpt.compat.paddleocr")
    run, how = tmp_path / "run", {"source": source, "hooks": False}
    tool(data, "multi_scale", run, *RESUMING, stop="SIGTERM step 7", status=PREEMPTED, **how)
    assert tool(data, "multi_scale", run, *RESUMING, **how).steps == 5
    assert_same_weights(multi_scale / "latest.pdparams", run / "latest.pdparams")


def test_a_changed_loop_loses_the_step_saves_and_says_so(data, stock, tmp_path):
    loop = "for idx, batch in enumerate(train_dataloader):"
    changed = "for idx, batch in zip(range(99), train_dataloader):"
    source = edited(tmp_path, "tools/program.py", loop, changed)
    run, options = tmp_path / "run", [*RESUMING, "Global.eval_batch_step=[0,99]"]
    tool(data, "plain", run, *options, source=source, stop="SIGKILL step 7", status=KILLED)
    ended = tool(data, "plain", run, *options, source=source)
    assert "are off: train() in" in ended.log and "`for idx in enumerate`" in ended.log
    assert ended.steps == 8
    assert ppckpt.open_checkpoint(run).states()["global_step"] == 12


def test_an_unknown_trainer_is_left_to_itself_with_a_warning(data, tmp_path):
    source = edited(tmp_path, "tools/program.py", " best_model_dict[", " best[")
    program = source / "tools/program.py"
    program.write_text(re.sub(r"\bbest_model_dict\b(?!=)", "best", program.read_text()))
    run = tmp_path / "run"
    tool(data, "plain", run, *RESUMING, source=source, stop="SIGKILL step 7", status=KILLED)
    ended = tool(data, "plain", run, *RESUMING, source=source)
    assert "ppckpt is off for PaddleOCR" in ended.log and "has no best_model_dict" in ended.log
    assert ended.steps == 8


def test_objects_that_the_hook_does_not_know_are_saved(data, tmp_path):
    source = tmp_path / "source"
    copy_source(source)
    shutil.copy(HERE / "ocr_average.py", source)
    for file, edits in ocr_average.EDITS.items():
        text = (source / file).read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (source / file).write_text(text)

    def train(run, *options, **how):
        return tool(data, "plain", tmp_path / run, *options, source=source, **how)

    train("stock", hooks=False)
    train("run", *RESUMING, stop="SIGKILL step 6", status=KILLED)  # From best_accuracy, at step 5.
    train("run", *RESUMING, stop="SIGKILL step 6", status=KILLED)
    last = train("run", *RESUMING)

    stock, run = tmp_path / "stock", tmp_path / "run"
    assert last.steps == 2 and files_in(stock) <= files_in(run)
    assert "It also saves wd_scheduler, ema. This version of the trainer was not" in last.log
    assert "exact resume" not in last.log
    for name in ("latest.pdparams", "latest.pdopt", "best_accuracy.pdparams"):
        assert_same_weights(stock / name, run / name)
    theirs, ours = (load(folder / "latest.pdema") for folder in (stock, run))
    assert ours["step"] == 12
    for part in ("train_state", "ema_state"):
        assert all((ours[part][key][1] == value[1]).all() for key, value in theirs[part].items())


def test_export_refuses_another_dictionary_and_warns_of_another_order(data, multi_scale, tmp_path):
    def export(characters, *options, **how):
        (tmp_path / "other.txt").write_text("\n".join(characters))
        options += (f"Global.character_dict_path={tmp_path}/other.txt",)
        options += (f"Global.save_inference_dir={tmp_path}/inference",)
        return tool(data, "plain", tmp_path, *options, name="export_model", **how).log

    checkpoint = f"Global.checkpoints={multi_scale}/latest"
    assert "does not fit this model" in export("0123456789ab", checkpoint, status=1)
    assert not (tmp_path / "inference").exists()
    assert "trained with other labels" in export("9876543210", checkpoint)
    log = export("0123456789", f"pretrained_model={multi_scale}/latest")
    assert "No weights are named" in log and "Move it to Global.pretrained_model" in log


def test_fine_tuning_on_another_dictionary_moves_the_rows(data, multi_scale, tmp_path):
    (tmp_path / "other.txt").write_text("\n".join("x9876543210"))
    options = [f"Global.character_dict_path={tmp_path}/other.txt", "Global.epoch_num=1"]
    options += [f"Global.pretrained_model={multi_scale}/latest", "Optimizer.lr.learning_rate=0.0"]
    tool(data, "plain", tmp_path, *options)
    old, new = (arrays_in(run / "latest.pdparams") for run in (multi_scale, tmp_path))
    (key,) = (key for key in old if old[key].shape == (11,))
    assert list(new[key][2:]) == list(old[key][:0:-1]) and new[key][0] == old[key][0]


def test_a_best_from_the_middle_of_the_only_epoch_is_no_finished_run(data, tmp_path):
    options = ["Global.epoch_num=1", "Global.eval_batch_step=[0,3]"]
    tool(data, "plain", tmp_path, *options, hooks=False)
    ended = tool(data, "plain", tmp_path, *options, f"Global.checkpoints={tmp_path}/best_accuracy")
    assert ended.steps == 1 and "already finished" not in ended.log
    ended = tool(data, "plain", tmp_path, *options, "Global.auto_resume=true")
    assert ended.steps == 0 and "nothing will be trained" in ended.log


def test_twice_the_batch_goes_on_from_the_same_share(data, multi_scale, tmp_path):
    options = [f"Global.checkpoints={multi_scale}/iter_epoch_2"]
    ended = tool(data, "plain", tmp_path, *options, "Train.loader.batch_size_per_card=8")
    assert ended.steps == 2 and "same share" in ended.log
    assert load(tmp_path / "latest.pdopt")["LR_Scheduler"]["last_lr"] == pytest.approx(0, abs=1e-9)


def test_a_fresh_machine_resumes_from_the_mirror(data, multi_scale, tmp_path):
    run, options = tmp_path / "run", [*RESUMING, f"Global.mirror_dir={tmp_path}/mirror"]
    tool(data, "multi_scale", run, *options, stop="SIGTERM step 7", status=PREEMPTED)
    shutil.rmtree(run)
    assert tool(data, "multi_scale", run, *options).steps == 5
    assert_same_weights(multi_scale / "latest.pdparams", run / "latest.pdparams")
