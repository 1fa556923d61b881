"""train.py, eval.py and export_model.py, run as a user runs them."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image
from trainer_runs import ROOT, STEPS_PER_EPOCH, WORKERS, run, steps_in

import ppckpt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A static run, whose weights both modes then load."""
    directory = tmp_path_factory.mktemp("trained")
    output = run("train", "resnet_static", directory, "Global.save_batch_step=30", "Arch.width=8")
    assert re.search(r"epoch 1/2, step 1, loss .* ETA \d", output)
    return directory


def held_out_digits():
    rows = np.loadtxt(ROOT / "tools/classifier/digits/digits.csv.gz", "float32", delimiter=",")[::5]
    return rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64].astype(int)


def test_a_run_writes_every_kind_of_checkpoint_with_its_states(trained):
    saved = {checkpoint.name: checkpoint for checkpoint in ppckpt.list_checkpoints(trained)}
    assert set(saved) == {"latest", "best_accuracy", "iter_epoch_1", "iter_epoch_2", "step-30"}
    middle, last = saved["step-30"].states(), saved["latest"].states()
    assert (middle["epoch"], middle["global_step"]) == (1, 30)
    assert (last["epoch"], last["global_step"]) == (2, 2 * STEPS_PER_EPOCH)
    assert last["best_model_dict"]["acc"] == saved["best_accuracy"].metrics["acc"] > 0.3
    assert (trained / "checkpoint").read_text().split()[-1] == "model_checkpoint_path:step-30"


def test_eval_reproduces_the_saved_best_metric(trained):
    best = ppckpt.open_checkpoint(trained / "best_accuracy").metrics
    output = run("eval", "resnet_static", trained, "Arch.width=8")
    assert f"acc: {best['acc']}\n" in output and f"loss: {best['loss']}\n" in output
    assert "not restored" not in output


@pytest.mark.parametrize("config", ["resnet_static", "resnet_dygraph"])
def test_paddle_inference_gives_the_trained_outputs(trained, config, tmp_path):
    from paddle import inference

    run("export_model", config, trained, "Arch.width=8", f"Global.save_inference_dir={tmp_path}")
    (program,) = [*tmp_path.glob("*.json"), *tmp_path.glob("*.pdmodel")]
    options = inference.Config(str(program), str(tmp_path / "inference.pdiparams"))
    predictor = inference.create_predictor(options)
    images, labels = held_out_digits()
    predictor.get_input_handle("image").copy_from_cpu(images)
    predictor.run()
    logits = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    best = ppckpt.open_checkpoint(trained / "best_accuracy").metrics
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    assert np.mean(logits.argmax(axis=1) == labels) == best["acc"]
    assert losses.mean() == pytest.approx(best["loss"], abs=1e-5)


@pytest.mark.parametrize("tool", ["eval", "export_model"])
def test_a_head_of_another_size_is_an_error_outside_training(trained, tool, tmp_path):
    source = f"Global.pretrained_model={trained}/best_accuracy"
    output = run(tool, "resnet_finetune", tmp_path, "Arch.width=8", source, status=1)
    assert "MismatchError" in output and "Traceback" not in output
    assert not list(tmp_path.iterdir())


def test_fine_tuning_keeps_the_backbone_and_reports_the_head(trained, tmp_path):
    source = f"Global.pretrained_model={trained}/best_accuracy"
    frozen = "Optimizer.lr.learning_rate=0", "Optimizer.lr.warmup_epoch=0", "Global.epoch_num=1"
    output = run("train", "resnet_finetune", tmp_path, "Arch.width=8", source, *frozen)
    assert "fc.weight" in output and "[32, 10]" in output and "[32, 2]" in output
    before = ppckpt.open_checkpoint(trained / "best_accuracy").weights()
    after = ppckpt.open_checkpoint(tmp_path / "latest").weights()
    np.testing.assert_array_equal(after["conv1.weight"], before["conv2d_0.w_0"])


def test_a_finished_run_says_so_and_trains_no_further(trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "moved")
    output = run("train", "resnet_static", directory, "Arch.width=8")
    assert "finished" in output and not steps_in(output)


@pytest.mark.parametrize(("indicator", "mode"), [("acc", "max"), ("loss", "min")])
def test_a_worse_epoch_after_a_resume_leaves_the_best_alone(trained, tmp_path, indicator, mode):
    directory = shutil.copytree(trained, tmp_path / "run")
    best = ppckpt.open_checkpoint(directory / "best_accuracy")
    ranking = f"Global.main_indicator={indicator}", f"Global.main_indicator_mode={mode}"
    harmful = "Optimizer.weight_decay=30", "Global.epoch_num=3"
    run("train", "resnet_static", directory, "Arch.width=8", *ranking, *harmful)
    latest = ppckpt.open_checkpoint(directory / "latest")
    assert latest.metrics["acc"] < best.metrics["acc"]
    assert ppckpt.open_checkpoint(directory / "best_accuracy").step == best.step
    assert latest.states()["best_model_dict"] == best.states()["best_model_dict"]


DIVERGING = "Optimizer.lr.learning_rate=1e30", "Global.epoch_num=1"


def test_nan_never_becomes_the_best(tmp_path):
    ranking = "Global.main_indicator=loss", "Global.main_indicator_mode=min"
    run("train", "resnet_dygraph", tmp_path, *DIVERGING, *ranking, "Global.check_finite=false")
    assert {saved.name for saved in ppckpt.list_checkpoints(tmp_path)} == {"latest", "iter_epoch_1"}
    assert np.isnan(ppckpt.open_checkpoint(tmp_path / "latest").metrics["loss"])


def test_a_diverged_run_stops_and_commits_nothing(tmp_path):
    output = run("train", "resnet_static", tmp_path, *DIVERGING, "Global.async_save=true", status=1)
    assert "SaveError" in output and "Traceback" not in output
    assert ppckpt.list_checkpoints(tmp_path) == []


def test_a_misspelt_key_stops_the_trainer_before_it_writes(tmp_path):
    output = run("train", "resnet_static", tmp_path, "Global.pretrained_modle=x", status=2)
    assert "Global.pretrained_model" in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "mode"), [("ResNet18", "dygraph"), ("ResNet50", "static")])
def test_a_label_list_of_own_images_trains(tmp_path, name, mode):
    noise = np.random.default_rng(0).integers(256, size=(4, 40, 50, 3), dtype="uint8")
    files = {"a.jpg": "RGB", "b c.png": "RGBA", "图.png": "L", "d.gif": "P"}
    for pixels, (file, colours) in zip(noise, files.items()):
        Image.fromarray(pixels).convert(colours).save(tmp_path / file)
    lines = [f"{file} {number % 2}\n" for number, file in enumerate(files)]
    (tmp_path / "list.txt").write_text("".join(lines), encoding="utf-8")
    overrides = [f"Arch.name={name}", f"Global.mode={mode}", "Arch.class_num=2", WORKERS]
    overrides += ["Global.image_shape=[3,32,32]", "Global.epoch_num=1"]
    overrides += ["Optimizer.lr.learning_rate=1e-5", "DataLoader.Train.sampler.batch_size=4"]
    for split in ("Train", "Eval"):
        overrides.append(f"DataLoader.{split}.dataset.image_root={tmp_path}")
        overrides.append(f"DataLoader.{split}.dataset.cls_label_path={tmp_path}/list.txt")
    run("train", "resnet_label_list", tmp_path / "run", *overrides)
    latest = ppckpt.open_checkpoint(tmp_path / "run/latest")
    head = (512 if name == "ResNet18" else 2048, 2)
    assert latest.step == 1 and head in [weight.shape for weight in latest.weights().values()]
    shutil.rmtree(tmp_path / "run")
