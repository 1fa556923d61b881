import originals
import paddle
import pytest
from rigs import Rig, assert_same, flip_bit

import ppckpt
from ppckpt.compat.deepspeech import load_parameters, save_parameters

LINE = "model_checkpoint_path:"


@pytest.fixture
def weights(tmp_path):
    """Of a run that the original wrote, by step."""
    rig, by_step = Rig(), {}
    for step in (0, 5, 10):
        originals.deepspeech(rig.train(step), tmp_path, step)
        by_step[step] = rig.weights()
    return by_step


def test_the_files_and_the_record_are_the_originals(tmp_path, weights):
    rig = Rig().train(0)
    save_parameters(tmp_path, 20, *rig.parts)
    save_parameters(checkpoint_dir=tmp_path, iteration=15, model=rig.model, optimizer=rig.optimizer)
    lines = (tmp_path / "checkpoint").read_text().splitlines()
    assert lines == [f"{LINE}step-{step}" for step in (0, 5, 10, 20, 15)]
    assert_same(paddle.load(f"{tmp_path}/step-15.pdparams", return_numpy=True), rig.weights())
    assert paddle.load(f"{tmp_path}/step-15.pdopt").keys() == rig.optimizer.state_dict().keys()
    assert load_parameters(*Rig().parts, tmp_path) == 15


def test_step_zero_is_loaded(tmp_path):
    rig, resumed = Rig().train(0), Rig()
    save_parameters(tmp_path, 0, *rig.parts)
    assert load_parameters(*resumed.parts, checkpoint_dir=tmp_path) == 0
    assert_same(resumed.train(1).weights(), rig.train(1).weights())


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    "file, record, step",
    [
        ("checkpoint", f"{LINE}step-10\n{LINE}step-0\n", 0),
        ("checkpoint", f"{LINE} step-5", 5),
        ("checkpoint", f"{LINE}step-5\n\n", 5),
        ("checkpoint", f"{LINE}step-5\nmodel_checkp", 5),
        ("checkpoint", f"{LINE}step-5\n{LINE}ste", 5),
        ("checkpoint", "", 10),
        ("checkpoint_latest", "10\n5\n", 5),
    ],
)
def test_every_spelling_of_the_record_is_read(tmp_path, weights, file, record, step, trains):
    (tmp_path / "checkpoint").unlink()
    (tmp_path / file).write_text(record)
    rig = Rig()
    assert load_parameters(rig.model, rig.optimizer if trains else None, tmp_path) == step
    assert_same(rig.weights(), weights[step])


@pytest.mark.parametrize("trains", [True, False])
def test_no_checkpoint_is_iteration_zero(tmp_path, trains):
    rig = Rig()
    (tmp_path / "checkpoint").touch()
    for folder in (tmp_path, tmp_path / "new"):
        assert load_parameters(rig.model, rig.optimizer if trains else None, folder) == 0


def test_the_path_outranks_the_directory_and_one_is_needed(tmp_path, weights):
    rig = Rig()
    assert load_parameters(*rig.parts, tmp_path, tmp_path / "step-5") == 5
    with pytest.raises(ValueError, match="checkpoint_dir or checkpoint_path"):
        load_parameters(*rig.parts)


def test_a_missing_optimizer_file_is_an_error(tmp_path, weights):
    (tmp_path / "step-5.pdopt").unlink()
    with pytest.raises(ppckpt.MismatchError, match="pdopt"):
        load_parameters(*Rig().parts, checkpoint_path=tmp_path / "step-5")


@pytest.mark.parametrize("name, iteration", [("final", 0), ("avg-best", 0), ("7", 7)])
def test_any_name_loads(tmp_path, name, iteration):
    rig, loaded = Rig(), Rig()
    paddle.save(rig.model.state_dict(), f"{tmp_path}/{name}.pdparams")
    assert load_parameters(loaded.model, checkpoint_path=tmp_path / name) == iteration
    assert_same(loaded.weights(), rig.weights())


def test_a_resume_falls_back_past_damage(tmp_path):
    rig = Rig()
    for step in (1, 2):
        save_parameters(tmp_path, step, *rig.train(step).parts)
    flip_bit(tmp_path / "step-2.pdparams", 300)
    assert load_parameters(*Rig().parts, tmp_path) == 1


@pytest.mark.parametrize("iteration", [-1, 1.5, "final"])
def test_an_iteration_that_is_no_count_is_refused(tmp_path, iteration):
    with pytest.raises(ppckpt.ConfigError, match="iteration"):
        save_parameters(tmp_path, iteration, *Rig().parts)
