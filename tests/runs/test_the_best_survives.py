"""The run's best checkpoint is lost neither to retention nor to a save under its name."""

import logging
import os
import pickle

import paddle
import pytest
from stamped import Stamped, stamps

import ppckpt
from ppckpt import Keep
from ppckpt.formats.manifest import dump_checksummed, parse_checksummed
from ppckpt.projects.project import Project

LOSSES = [0.9, 0.2, 0.5, 0.6]


def train(job, run, keep, metric, scores, first=1, name=None, **options):
    with job.checkpointer(run, keep=keep, **options) as checkpointer:
        for step, score in enumerate(scores, first):
            job.save(checkpointer, step, name, metrics=metric and {metric: score})


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        *((name, 2) for name in ["val_loss", "loss", "eval/Loss", "valLoss", "top1_error", "CER"]),
        *((name, 2) for name in ["mae_val", "ppl", "RMSE", "logloss", "cross_entropy", "val_l1"]),
        *((name, 1) for name in ["acc", "mIoU", "terrain_iou", "cancer_auc", "lossless_recall"]),
        *(
            (name, 2)
            for name in ["损失", "验证集损失", "错误率", "top1误差", "验证loss", "avg_cost"]
        ),
        *((name, 1) for name in ["准确率", "验证集精度"]),
    ],
)
def test_with_no_mode_the_name_tells_the_direction_and_the_log_says_it(
    tmp_path, caplog, metric, best
):
    caplog.set_level(logging.INFO, "ppckpt")
    train(Stamped(), tmp_path, Keep(last=1, best=1, metric=metric), metric, LOSSES)
    assert list(stamps(tmp_path).values()) == [best, 4]
    assert ppckpt.open_checkpoint(tmp_path / "best").step == best
    assert caplog.text.count(f"by {metric}: {'lower' if best == 2 else 'higher'} is better") == 1


@pytest.mark.parametrize(("metric", "warnings"), [("gap", 1), ("val_f1", 0), ("top1", 0)])
@pytest.mark.parametrize("best", [0, 1])
def test_a_name_that_tells_no_direction_draws_a_warning(tmp_path, caplog, metric, warnings, best):
    train(Stamped(), tmp_path, Keep(best=best, metric=metric), metric, LOSSES)
    assert caplog.text.count("That is only a default") == warnings


def test_a_config_ranks_a_loss_in_the_same_way(tmp_path):
    job = Stamped()
    config = {"keep_checkpoint_max": 1, "keep_best": 1, "main_indicator": "val_loss"}
    ppckpt.init_model(config | {"save_model_dir": tmp_path}, job.model)
    for step, loss in enumerate(LOSSES, 1):
        ppckpt.save_model(job.model, None, tmp_path, prefix=f"e{step}", metrics={"val_loss": loss})
    assert [c.name for c in ppckpt.list_checkpoints(tmp_path)] == ["e2", "e4"]


@pytest.mark.parametrize(("metric", "mode", "best"), [("gap", "min", 2), ("loss", "max", 1)])
def test_the_run_remembers_a_direction_that_was_given(tmp_path, caplog, metric, mode, best):
    job = Stamped()
    train(job, tmp_path, Keep(1, 1, metric, mode), metric, LOSSES[:3])
    train(job, tmp_path, Keep(1, 1, metric), metric, LOSSES[3:], first=4)
    assert list(stamps(tmp_path).values()) == [best, 4]
    assert not warnings_in(caplog)
    train(job, tmp_path, Keep(1, 1, metric, "max" if mode == "min" else "min"), metric, [0.5], 5)
    assert "it ranked them the other way" in caplog.text


def test_the_last_releases_default_direction_is_not_taken_for_a_choice(tmp_path):
    job = Stamped()
    train(job, tmp_path, Keep(metric="val_loss", mode="max"), "val_loss", LOSSES[:3])
    (tmp_path / ".ppckpt-run.json").unlink()
    for file in tmp_path.glob("*.manifest.json"):
        fields = parse_checksummed(file.read_bytes(), "")
        del fields["checksum"], fields["notes"]["in_ledger"]
        file.write_bytes(dump_checksummed(fields))
    train(job, tmp_path, Keep(1, 1, "val_loss"), "val_loss", [0.6], first=4)
    assert list(stamps(tmp_path).values()) == [2, 4]


@pytest.mark.parametrize(
    ("keep", "metric", "kept", "warning"),
    [
        (Keep(best=2, metric="acc"), None, [1, 2, 3, 4], "Nothing is deleted for lack of a score"),
        (Keep(last=1, best=2, metric="acc"), None, [4], "no save has had that metric"),
        (Keep(last=1, best=2, metric="acc"), "accuracy", [1, 2, 3, 4], "has only accuracy"),
    ],
)
def test_nothing_is_deleted_for_lack_of_a_score(tmp_path, caplog, keep, metric, kept, warning):
    train(Stamped(), tmp_path, keep, metric, LOSSES)
    assert list(stamps(tmp_path).values()) == kept
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize("layout", [Project(), Project().in_folders()])
@pytest.mark.parametrize("name", ["step-3", "best_model", "latest"])
@pytest.mark.parametrize("keep", [Keep(last=2, best=1, metric="acc"), Keep(metric="acc")])
def test_after_a_rollback_a_worse_save_sets_the_best_aside(tmp_path, caplog, keep, name, layout):
    job = Stamped().add_frozen_weight()
    with job.checkpointer(tmp_path, keep=keep, save_frozen="once", _layout=layout) as checkpointer:
        first = job.save(checkpointer, 1, metrics={"acc": 0.5})
        job.save(checkpointer, 3, name, metrics={"acc": 0.9})
        checkpointer.restore(first.path)
        job.save(checkpointer, 2, name, metrics={"acc": 0.6})
        assert any("kept as best-step-3" in warning for warning in warnings_in(caplog))
        assert stamps(tmp_path) == {"best-step-3": 3, "step-1": 1, name: 2}
        assert ppckpt.open_checkpoint(tmp_path).name == name
        for step in (4, 5, 6):
            job.save(checkpointer, step, metrics={"acc": 0.7})
        assert not keep.last or "step-4" not in stamps(tmp_path)  # The best is kept once.
        assert checkpointer.restore(tmp_path / "best").step == job.held() == 3
        job.save(checkpointer, 7, metrics={"acc": 0.95})
    assert "best-step-3" not in stamps(tmp_path)


def test_a_name_that_is_saved_again_and_again_leaves_one_best_behind(tmp_path, caplog):
    scores = [0.5, 0.4, 0.7, 0.6, 0.8, 0.1, 0.2]
    train(Stamped(), tmp_path, Keep(metric="acc"), "acc", scores, name="latest")
    assert stamps(tmp_path) == {"best-step-5": 5, "latest": 7}
    assert not warnings_in(caplog)


def test_a_best_that_has_a_second_name_is_not_copied(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path, keep=Keep(metric="acc")) as checkpointer:
        job.save(checkpointer, 1, ["latest", "best_accuracy"], metrics={"acc": 0.9})
        job.save(checkpointer, 2, "latest", metrics={"acc": 0.1})
        job.save(checkpointer, 3, "best_accuracy", metrics={"acc": 0.95})
    assert stamps(tmp_path) == {"latest": 2, "best_accuracy": 3}


def test_a_save_under_two_names_is_one_of_the_two_best(tmp_path):
    job = Stamped()
    with job.checkpointer(tmp_path, keep=Keep(best=2, metric="acc")) as checkpointer:
        job.save(checkpointer, 1, "best_model", metrics={"acc": 0.8})
        job.save(checkpointer, 2, ["latest", "best_model"], metrics={"acc": 0.9})
    assert stamps(tmp_path) == {"best-step-1": 1, "best_model": 2, "latest": 2}


def test_what_was_set_aside_under_one_metric_is_not_judged_by_another(tmp_path):
    job = Stamped()
    for step, metric, scores in (
        (1, "acc", {"acc": 0.9, "f1": 0.1}),
        (2, "acc", {"acc": 0.2, "f1": 0.2}),
        (3, "f1", {"acc": 0.3, "f1": 0.3}),
    ):
        with job.checkpointer(tmp_path, keep=Keep(metric=metric)) as checkpointer:
            job.save(checkpointer, step, "latest", metrics=scores)
    assert stamps(tmp_path) == {"best-step-1": 1, "latest": 3}


def test_the_runner_up_is_set_aside_while_the_best_is_damaged(tmp_path):
    job, keep = Stamped(), Keep(metric="acc")
    train(job, tmp_path, keep, "acc", [0.9])
    train(job, tmp_path, keep, "acc", [0.8], first=2, name="latest")
    os.truncate(tmp_path / "step-1.pdopt", 20)
    train(job, tmp_path, keep, "acc", [0.1], first=3, name="latest")
    assert ppckpt.open_checkpoint(tmp_path / "best").step == 2


@pytest.mark.parametrize("metrics", [None, {"acc": 0.9, "fps": 3.0}])
@pytest.mark.parametrize("how", ["rollback", "afresh", "resume"])
def test_with_no_ranking_only_a_job_that_knew_the_best_may_replace_it(tmp_path, how, metrics):
    first, second = Stamped(), Stamped()
    with first.checkpointer(tmp_path) as checkpointer:
        first.save(checkpointer, 1)
        first.save(checkpointer, 2, "best_model", metrics=metrics)
        first.save(checkpointer, 3, "best_model", metrics=metrics)
    config = {"save_model_dir": tmp_path, "auto_resume": how == "resume"}
    config["checkpoints"] = tmp_path / "step-1" if how == "rollback" else None
    with ppckpt.Checkpointer.from_config(config, second.model, second.optimizer) as checkpointer:
        checkpointer.start()
        second.save(checkpointer, 4, "best_model", metrics=metrics)
        second.save(checkpointer, 5, "best_model", metrics=metrics)
    set_aside = {} if how == "resume" else {"best-step-3": 3}
    assert stamps(tmp_path) == {**set_aside, "step-1": 1, "best_model": 5}


def test_in_a_run_with_no_ranking_the_only_metric_of_its_best_ranks_them(tmp_path):
    train(Stamped(), tmp_path, None, "acc", [0.9, 0.1], name="best_accuracy")
    assert ppckpt.open_checkpoint(tmp_path / "best").name == "best-step-1"


def test_another_programs_better_best_is_set_aside(tmp_path):
    job = Stamped()
    job.stamp(7)
    paddle.save(job.model.state_dict(), f"{tmp_path}/best_accuracy.pdparams")
    states = {"global_step": 7, "best_model_dict": {"acc": 0.9}}
    (tmp_path / "best_accuracy.states").write_bytes(pickle.dumps(states, 2))
    train(job, tmp_path, Keep(metric="acc"), "acc", [0.1], first=8, name="best_accuracy")
    best = ppckpt.open_checkpoint(tmp_path / "best")
    assert (best.name, best.weights()["weight"].max()) == ("best-step-7", 7)


def test_a_best_whose_frozen_weights_are_cut_gives_its_place_to_the_runner_up(tmp_path):
    job, keep = Stamped().add_frozen_weight(), Keep(last=1, best=1, metric="acc")
    with job.checkpointer(tmp_path, keep=keep, save_frozen="once") as checkpointer:
        job.save(checkpointer, 1, metrics={"acc": 0.9})
        (frozen,) = tmp_path.glob("*.pdfrozen")
        os.truncate(frozen, 30)
        for step, score in ((2, 0.8), (3, 0.1), (4, 0.2)):
            job.save(checkpointer, step, metrics={"acc": score})
    assert [c.step for c in ppckpt.list_checkpoints(tmp_path)] == [1, 2, 4]
    assert ppckpt.open_checkpoint(tmp_path / "best").step == 2
