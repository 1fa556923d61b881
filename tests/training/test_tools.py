"""The tools, run as a user runs them."""

import re
import shutil

import numpy as np
import paddle
import pytest
import yaml
from PIL import Image
from safetensors.numpy import save_file
from trainer_runs import ROOT, STEPS_PER_EPOCH, WORKERS, run, steps_in

import ppckpt

pytestmark = pytest.mark.slow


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

    for number, pixels in enumerate(images[:3, 0]):
        Image.fromarray((pixels * 255).round().astype("uint8")).save(tmp_path / f"{number}.png")
    output = run("infer", config, trained, f"Global.save_inference_dir={tmp_path}", str(tmp_path))
    guesses = np.array(re.findall(r"\d\.png: class (\d) \(([\d.]+)\)", output), float)
    scores = np.exp(logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1))
    assert guesses == pytest.approx(np.c_[logits.argmax(axis=1), scores][:3], abs=0.02)


def test_eval_takes_pretrained_weights_only_if_nothing_was_trained_or_they_are_named(
    trained, tmp_path
):
    config = ppckpt.load_config(ROOT / "configs/resnet_static.yml")
    config["Global"]["pretrained_model"] = f"{trained}/iter_epoch_1"
    (tmp_path / "tuning.yml").write_text(yaml.safe_dump(config))

    def used(directory, *overrides):
        output = run("eval", tmp_path / "tuning", directory, "Arch.width=8", *overrides)
        return float(re.search(r"loss: (\S+)", output)[1])

    base, best = (ppckpt.open_checkpoint(trained / n) for n in ("iter_epoch_1", "best_accuracy"))
    assert used(trained) == best.metrics["loss"] != base.metrics["loss"]
    assert used(tmp_path / "none") == base.metrics["loss"]
    assert used(trained, f"Global.pretrained_model={base.path}") == base.metrics["loss"]
    without_best = shutil.ignore_patterns("best_accuracy.*")
    early = shutil.copytree(trained, tmp_path / "early", ignore=without_best)
    assert used(early) == ppckpt.open_checkpoint(trained / "latest").metrics["loss"]


def test_weights_that_were_saved_in_float16_are_scored_in_float32(trained, tmp_path):
    best = ppckpt.open_checkpoint(trained / "best_accuracy")
    halves = {key: weight.astype("float16") for key, weight in best.weights().items()}
    paddle.save(halves, str(tmp_path / "best_accuracy.pdparams"))
    loss = re.search(r"loss: (\S+)", run("eval", "resnet_static", tmp_path, "Arch.width=8"))[1]
    assert float(loss) == pytest.approx(best.metrics["loss"], rel=0.01)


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


@pytest.mark.parametrize(
    ("tool", "config", "override", "status", "message"),
    [
        ("train", "resnet_static", "AMP.level=01", 2, "not O1 or O2"),
        ("train", "partial_fc", "AMP.use_amp=true", 2, "no AMP"),
        ("train", "resnet_static", "Optimizer.sharding=true", 2, "dygraph"),
        ("infer", "resnet_static", "missing.png", 2, "missing.png is not an image"),
        ("infer", "resnet_static", f"Infer.infer_imgs={ROOT}/docs", 1, "export_model.py"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(
    tmp_path, tool, config, override, status, message
):
    output = run(tool, config, tmp_path, override, status=status)
    assert message in output and "Traceback" not in output


@pytest.fixture
def own_images(tmp_path):
    """Overrides for one step of the label-list config, on images of every kind."""
    noise = np.random.default_rng(0).integers(256, size=(4, 40, 50, 3), dtype="uint8")
    files = {"a.jpg": "RGB", "b c.png": "RGBA", "图.png": "L", "d.gif": "P"}
    for pixels, (file, colours) in zip(noise, files.items()):
        Image.fromarray(pixels).convert(colours).save(tmp_path / file)
    lines = [f"{file} {number % 2}\n" for number, file in enumerate(files)]
    (tmp_path / "list.txt").write_text("".join(lines), encoding="utf-8")
    overrides = ["Arch.class_num=2", "Global.image_shape=[3,32,32]", "Global.epoch_num=1"]
    overrides += ["Optimizer.lr.learning_rate=0", "Optimizer.lr.warmup_epoch=0"]
    for split in ("Train", "Eval"):
        overrides.append(f"DataLoader.{split}.dataset.image_root={tmp_path}")
        overrides.append(f"DataLoader.{split}.dataset.cls_label_path={tmp_path}/list.txt")
        overrides.append(f"DataLoader.{split}.sampler.batch_size=4")
        overrides.append(f"DataLoader.{split}.loader.num_workers=0")
    yield overrides
    shutil.rmtree(tmp_path)


def test_resnet_50_trains_on_a_label_list_of_own_images(tmp_path, own_images):
    network = "Arch.name=ResNet50", "Global.mode=dygraph"
    run("train", "resnet_label_list", tmp_path / "run", *own_images, *network, WORKERS)
    latest = ppckpt.open_checkpoint(tmp_path / "run/latest")
    assert latest.step == 1 and latest.weights()["fc.weight"].shape == (2048, 2)


def test_the_static_resnet_goes_from_pytorch_weights_to_inference(tmp_path, own_images):
    torch_weights = {}
    paddle.seed(0)
    for key, value in paddle.vision.models.resnet18(num_classes=3).state_dict().items():
        key = key.replace("_mean", "running_mean").replace("_variance", "running_var")
        torch_weights[key] = value.numpy().T.copy() if key == "fc.weight" else value.numpy()
    save_file(torch_weights, tmp_path / "model.safetensors", {"format": "pt"})
    call = "resnet_label_list", tmp_path / "run", *own_images
    output = run("train", *call, f"Global.pretrained_model={tmp_path}/model.safetensors")
    assert "Loaded 100 tensors" in output and "mismatched (2)" in output
    best = ppckpt.open_checkpoint(tmp_path / "run/best_accuracy")
    last_convolution = torch_weights["layer4.1.conv2.weight"]
    np.testing.assert_array_equal(best.weights()["conv2d_19.w_0"], last_convolution)

    run("export_model", *call)
    output = run("infer", *call, str(tmp_path))
    labels = {"a.jpg": 0, "b c.png": 1, "图.png": 0, "d.gif": 1}
    scores = [re.search(rf"{f}:.*class {n} \(([\d.e-]+)", output)[1] for f, n in labels.items()]
    loss = -np.log(np.array(scores, float)).mean()
    assert loss == pytest.approx(best.metrics["loss"], rel=0.02)


@pytest.mark.parametrize("workers", ["DataLoader.Train.loader.num_workers=0", WORKERS])
def test_an_image_that_cannot_be_read_stops_the_trainer(tmp_path, own_images, workers):
    (tmp_path / "a.jpg").write_bytes(b"<html>")
    call = "resnet_label_list", tmp_path / "run", *own_images, "Arch.name=NarrowResNet", workers
    assert re.search("ConfigError: Cannot read the image .*a.jpg", run("train", *call, status=2))
