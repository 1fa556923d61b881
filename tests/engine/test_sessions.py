"""What `save_model` takes from `init_model`, and calls that come from several threads."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import ppckpt
from ppckpt import Checkpointer, SaveError, init_model, save_model


def linear():
    return paddle.nn.Linear(2, 2)


def names(directory):
    return [checkpoint.name for checkpoint in ppckpt.list_checkpoints(directory)]


def save_steps(model, directory, *steps):
    for step in steps:
        save_model(model, None, directory, prefix=f"step-{step}")


def assert_nan_is_refused(model, layer, directory):
    layer.bias.set_value(np.full(2, np.nan, "float32"))
    with pytest.raises(SaveError, match="NaN"):
        save_model(model, None, directory)


@pytest.mark.parametrize("first_names_it", [True, False])
@pytest.mark.parametrize("second_names_it", [True, False])
@pytest.mark.parametrize("saves_between", [True, False])
def test_a_start_for_pretrained_weights_leaves_the_options(
    tmp_path, first_names_it, second_names_it, saves_between
):
    model, run = linear(), tmp_path / "run"
    weights = save_model(linear(), None, tmp_path / "base").path
    options = {"check_finite": True, "keep_checkpoint_max": 1}
    init_model(options | {"save_model_dir": run if first_names_it else None}, model)
    if saves_between:
        save_steps(model, run, 0)
    init_model(
        {"pretrained_model": weights, "save_model_dir": run if second_names_it else None}, model
    )
    save_steps(model, run, 1, 2)
    assert names(run) == ["step-2"]
    assert_nan_is_refused(model, model, run)
    assert_nan_is_refused(model, model, tmp_path / "exports")


def test_pretrained_weights_over_resumed_ones_draw_a_warning(tmp_path, caplog):
    weights = save_model(linear(), None, tmp_path / "base").path
    for is_restart in (False, True):
        model = linear()
        init_model({"save_model_dir": tmp_path / "run", "auto_resume": True}, model)
        init_model({"pretrained_model": weights}, model)
        save_steps(model, tmp_path / "run", 1)
        assert ("loaded over those that were resumed" in caplog.text) == is_restart


def test_a_later_start_changes_the_keys_that_it_sets(tmp_path):
    model = linear()
    init_model({"save_model_dir": tmp_path, "check_finite": True, "keep_checkpoint_max": 1}, model)
    init_model({"save_model_dir": tmp_path, "keep_checkpoint_max": 2}, model)
    save_steps(model, tmp_path, 1, 2, 3)
    assert names(tmp_path) == ["step-2", "step-3"]
    assert_nan_is_refused(model, model, tmp_path)


def test_each_directory_has_its_own_options(tmp_path):
    model = linear()
    for count in (1, 2):
        init_model({"save_model_dir": tmp_path / f"{count}x", "keep_checkpoint_max": count}, model)
    for count in (1, 2):
        save_steps(model, tmp_path / f"{count}x", 1, 2, 3)
        assert len(names(tmp_path / f"{count}x")) == count


@pytest.mark.parametrize("saved", ["generator", "critic", "both"])
def test_the_options_follow_each_layer_of_a_dict(tmp_path, saved):
    layers = {"generator": linear(), "critic": linear()}
    init_model({"save_model_dir": tmp_path, "check_finite": True, "keep_checkpoint_max": 1}, layers)
    model = layers.get(saved, layers)
    save_steps(model, tmp_path, 1, 2)
    assert names(tmp_path) == ["step-2"]
    assert_nan_is_refused(model, layers.get(saved, layers["generator"]), tmp_path)


def test_retention_with_no_directory_binds_to_that_of_the_first_save(tmp_path, caplog):
    model = linear()
    init_model({"keep_checkpoint_max": 1}, model)
    for step in (1, 2, 3):
        save_steps(model, tmp_path / "run", step)
        for other in "abcdef":
            save_steps(model, tmp_path / f"exports-{other}", step)
    assert names(tmp_path / "run") == ["step-3"]
    assert names(tmp_path / "exports-a") == ["step-1", "step-2", "step-3"]
    assert "so nothing is pruned in" in caplog.text


@pytest.mark.parametrize(
    ("key", "said"),
    [({"keep_checkpoint_max": 1}, "retention"), ({"save_frozen": "once"}, "frozen")],
)
def test_a_folder_for_each_epoch_is_out_of_the_runs_reach_and_that_is_said(
    tmp_path, caplog, key, said
):
    model = linear()
    init_model({"save_model_dir": tmp_path, **key}, model)
    save_model(model, None, tmp_path / "best_model")
    assert not caplog.records
    for epoch in (1, 2):
        save_model(model, None, tmp_path / f"epoch_{epoch}")
    assert caplog.text.count(f"{said} cannot reach from one to the next") == 1


def test_a_finished_run_is_said_by_what_it_recorded(tmp_path, caplog):
    config = {"save_model_dir": tmp_path, "auto_resume": True}
    for fold_config in (config | {"epoch_num": 2}, config):
        model = linear()
        optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        init_model(fold_config, model, optimizer)
        save_model(model, optimizer, tmp_path, epoch=2)
    assert caplog.text.count("nothing will be trained") == 1


def test_the_table_keeps_neither_the_model_nor_its_optimizer_alive(tmp_path):
    model = linear()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    init_model({"save_model_dir": tmp_path}, model, optimizer)
    for _ in range(3):
        save_model(model, optimizer, tmp_path)
    references = [weakref.ref(model), weakref.ref(optimizer)]
    del optimizer
    gc.collect()
    assert references[1]() is None
    del model
    gc.collect()
    assert references[0]() is None


class PerThread(threading.local):
    """An extra whose state is what the saving thread last put there."""

    def state_dict(self):
        return {"values": np.full(100_000, self.step, "float32")}

    def set_state_dict(self, state):
        raise AssertionError("It is only saved.")


@pytest.mark.parametrize("how", ["save_async", "save", "save_model"])
def test_saves_from_several_threads_take_turns(tmp_path, how):
    model, extra = linear(), PerThread()
    checkpointer = Checkpointer(tmp_path, model, extras={"own": extra})

    def save(step):
        extra.step = step
        if how == "save_model":
            save_model(model, None, tmp_path, prefix=f"step-{step}", extras={"own": extra})
        else:
            getattr(checkpointer, how)(step=step)

    with checkpointer, ThreadPoolExecutor(3) as threads:
        list(threads.map(save, range(18)))
    saved = ppckpt.list_checkpoints(tmp_path)
    assert sorted(checkpoint.step for checkpoint in saved) == list(range(18))
    for checkpoint in saved:
        assert set(checkpoint.extras()["own"]["values"].tolist()) == {checkpoint.step}


def test_a_background_saves_callback_may_save_while_the_loop_does(tmp_path):
    with Checkpointer(tmp_path, linear()) as checkpointer:
        for step in range(5):
            saving = checkpointer.save_async(step=step)
            saving.add_done_callback(lambda _, step=step: checkpointer.save(f"e{step}", step=step))
    assert len(names(tmp_path)) == 10


def test_submodules_are_attributes_of_the_package_as_in_the_first_release():
    code = "import ppckpt; ppckpt.errors.SaveError, ppckpt.config, ppckpt.api.init_model"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(ppckpt, "no_such_module")
