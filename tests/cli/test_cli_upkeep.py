import json
import subprocess
from pathlib import Path

import forked_python
import numpy as np
import pytest
from cli.command_line import dump, fail_to_move, files_in, listed, run
from rigs import flip_bit
from runs.stamped import stamp_of, stamps

import ppckpt
from ppckpt.runs.journal import LEDGER

SAVING_JOB = Path(__file__).parents[1] / "runs" / "saving_job.py"


def record(directory):
    return [line.partition(":")[2] for line in (directory / "checkpoint").read_text().split()]


def test_repair_finishes_a_commit_and_clears_staging(run_dir, job, monkeypatch):
    with monkeypatch.context() as patch, job.checkpointer(run_dir) as checkpointer:
        fail_to_move(patch, ".pdparams")
        with pytest.raises(ppckpt.SaveError):
            job.save(checkpointer, 5)
    dump(run_dir / ".ppckpt" / "0123456789abcdef-1" / "step-6.pdparams", {})
    assert "step-5" in listed(run_dir)
    assert len(run("repair", run_dir, "--json").json["actions"]) == 2
    assert (run_dir / "step-5.pdparams").exists()
    assert files_in(run_dir / ".ppckpt") == {}
    assert "nothing to repair" in run("repair", run_dir).out


def test_repair_rebuilds_the_record_and_reports_what_it_cannot_mend(run_dir):
    (run_dir / "checkpoint").write_bytes(b"\0garbage")
    assert "rebuilt the record" in run("repair", run_dir).out
    assert record(run_dir) == ["step-1", "step-2", "step-3", "step-4"]
    (run_dir / "step-1.pdopt").unlink()
    assert "step-1.pdopt is missing" in run("repair", run_dir, status=1).err


@pytest.mark.parametrize("command", [["repair"], ["prune", "--last", "1"]])
def test_upkeep_touches_only_a_run_directory(run_dir, tmp_path, command):
    run(*command, tmp_path / "typo", status=2)
    assert not (tmp_path / "typo").exists()
    assert "one checkpoint" in run(*command, run_dir / "step-1", status=2).err


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("--keep-last 2", [3, 4]),
        ("--last 1 --best 1 --metric acc", [2, 4]),
        ("--keep-best 1 --metric acc --mode min", [1, 4]),
        ("--every 3", [3, 4]),
        ("--keep-hours 0.5", [1, 4]),
        ("--best 2 --metric loss", [3, 4]),
    ],
)
def test_prune_deletes_what_its_dry_run_said(run_dir, rules, kept):
    dump(run_dir / "theirs.pdparams", {"w": np.ones(1)})
    before, names = files_in(run_dir), [f"step-{n}" for n in kept]
    planned = run("prune", run_dir, *rules.split(), "--dry-run", "--json").json
    assert files_in(run_dir) == before
    assert run("prune", run_dir, *rules.split(), "--json").json == {**planned, "dry_run": False}
    assert planned["kept"] == record(run_dir) == names
    assert list(listed(run_dir)) == ["theirs", *names]


@pytest.mark.parametrize(
    "rules", ["", "--best 1", "--best 1 --metric typo", "--last -1", "--hours 0"]
)
def test_prune_without_a_sound_rule_deletes_nothing(run_dir, rules):
    before = files_in(run_dir)
    run("prune", run_dir, *rules.split(), status=2)
    assert files_in(run_dir) == before


def test_prune_keeps_a_sound_checkpoint_when_the_newest_is_damaged(run_dir):
    flip_bit(run_dir / "step-4.pdparams", 5000)
    report = run("prune", run_dir, "--last", 1, "--json", status=1).json
    assert (report["kept"], report["damaged"]) == (["step-3", "step-4"], ["step-4"])


def test_ls_prune_and_best_go_by_the_metric_and_direction_that_the_run_recorded(tmp_path, job):
    with job.checkpointer(tmp_path, keep=ppckpt.Keep(metric="gap", mode="min")) as checkpointer:
        for step, gap in enumerate([5, 1, 9, 4], 1):
            job.save(checkpointer, step, metrics={"acc": step, "gap": gap})
    assert "best (min gap)" in run("ls", tmp_path).out.splitlines()[2]
    assert run("inspect", tmp_path / "best", "--json").json["step"] == 2
    for named in ([], ["--metric", "gap"]):
        report = run("prune", tmp_path, "--keep-best", 1, *named, "-n", "--json").json
        assert report["kept"] == ["step-2", "step-4"]


def test_rm_deletes_sound_and_damaged_checkpoints_and_never_a_run(run_dir):
    before = files_in(run_dir)
    run("rm", run_dir, status=2)
    run("rm", run_dir / "step-1", run_dir / "typo", status=2)
    assert files_in(run_dir) == before
    (run_dir / "step-2.manifest.json").write_text("{")
    run("rm", run_dir / "step-4.pdopt", run_dir / "step-2")
    assert {name.partition(".")[0] for name in files_in(run_dir).keys() - {LEDGER}} == {
        "checkpoint",
        "step-1",
        "step-3",
    }
    assert record(run_dir) == ["step-1", "step-3"]


def test_a_copy_is_neither_the_newest_nor_rotated(run_dir):
    run("cp", run_dir / "step-1", run_dir / "backup")
    run("cp", run_dir / "step-2", run_dir / "step-99")
    rows = listed(run_dir)
    assert [name for name in rows if rows[name]["newest"]] == ["step-4"]
    run("prune", run_dir, "--keep-last", 1)
    assert stamps(run_dir) == {"backup": 1, "step-99": 2, "step-4": 4}


def test_cp_takes_a_hubs_folder_whole_and_replaces_it_as_one(tmp_path, monkeypatch):
    def hub(folder, value):
        homes = {key: f"model_state-0000{key}-of-00002.pdparams" for key in "12"}
        for key, name in homes.items():
            dump(folder / name, {key: np.full(2, value)})
        (folder / "model_state.pdparams.index.json").write_text(json.dumps({"weight_map": homes}))
        (folder / "config.json").write_text(str(value))
        return folder

    run("cp", hub(tmp_path / "old", 1), tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(tmp_path / "old")
    with monkeypatch.context() as patch:
        fail_to_move(patch, "2-of-00002.pdparams")
        run("cp", hub(tmp_path / "new", 2), tmp_path / "copy", "--force", status=1)
    run("repair", tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(tmp_path / "new")
    assert ppckpt.open_checkpoint(tmp_path / "copy").weights().keys() == {"1", "2"}


def test_cp_copies_a_run_byte_for_byte_and_in_commit_order(run_dir, job, tmp_path):
    with job.checkpointer(run_dir) as checkpointer:
        job.save(checkpointer, 2)  # A rollback.
    run("cp", run_dir, tmp_path / "copy")
    original, copy = files_in(run_dir), files_in(tmp_path / "copy")
    assert original.keys() == copy.keys()
    assert all(copy[name] == original[name] for name in copy if "manifest" not in name)
    assert list(stamps(tmp_path / "copy").values()) == [1, 3, 4, 2]


def test_cp_of_one_checkpoint_renames_it_or_puts_it_into_a_directory(run_dir, tmp_path):
    run("cp", run_dir / "step-1", f"{tmp_path}/kept/")
    run("cp", run_dir / "step-2.pdopt", tmp_path / "kept")
    run("cp", run_dir / "step-3", tmp_path / "kept" / "final.pdparams")
    run("cp", run_dir / "step-3", run_dir / "best_model")
    assert stamps(tmp_path / "kept") == {"step-1": 1, "step-2": 2, "final": 3}
    assert stamps(run_dir)["best_model"] == 3


def test_cp_overwrites_only_when_forced_and_never_its_input(run_dir):
    before = files_in(run_dir)
    assert "--force" in run("cp", run_dir / "step-1", run_dir / "step-2", status=2).err
    run("cp", run_dir / "step-1", run_dir, "--force", status=2)
    run("cp", run_dir, run_dir, "--force", status=2)
    assert files_in(run_dir) == before
    run("cp", run_dir / "step-1", run_dir / "step-2", "--force")
    assert stamps(run_dir)["step-2"] == 1


def test_cp_leaves_damage_behind_and_says_so(run_dir, tmp_path):
    flip_bit(run_dir / "step-3.pdopt", 5000)
    assert "step-3.pdopt" in run("cp", run_dir, tmp_path / "copy", status=1).err
    assert list(stamps(tmp_path / "copy")) == ["step-1", "step-2", "step-4"]
    run("cp", run_dir / "step-3", tmp_path / "one" / "x", status=1)
    assert files_in(tmp_path / "one") == {}


@pytest.mark.parametrize(("fails_at", "survivor"), [("journal.json", 1), (".pdparams", 2)])
def test_a_cp_that_is_cut_short_leaves_one_whole_save(run_dir, monkeypatch, fails_at, survivor):
    fail_to_move(monkeypatch, fails_at)
    run("cp", run_dir / "step-2", run_dir / "step-1", "--force", status=1)
    assert stamps(run_dir)["step-1"] == survivor


def test_cp_takes_other_programs_runs_and_files(run_dir, tmp_path):
    for name in ("step-9", "step-2"):
        for suffix in (".pdparams", ".pdopt", ".pdmodel"):
            dump(tmp_path / "old" / f"{name}{suffix}", {"w": np.ones(2)})
    (tmp_path / "old" / "checkpoint").write_bytes(b"model_checkpoint_path:step-2\n")
    run("cp", tmp_path / "old", tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(tmp_path / "old")
    run("cp", tmp_path / "old" / "step-9", run_dir / "step-1", "--force")
    assert {p.suffix for p in run_dir.glob("step-1.*")} == {".pdmodel", ".pdopt", ".pdparams"}
    assert "convert" in run("cp", run_dir / "step-2", tmp_path / "a.safetensors", status=2).err
    run("convert", run_dir, tmp_path / "a.safetensors")
    run("cp", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == (tmp_path / "a.safetensors").read_bytes()
    run("cp", tmp_path / "a.safetensors", tmp_path / "b.safetensors", status=2)


@pytest.mark.slow
def test_readers_are_consistent_beside_a_writing_job_and_writers_are_refused(tmp_path):
    source = tmp_path / "run"
    command = [SAVING_JOB, "save_forever", source]
    with forked_python.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for round_ in range(4):
                run("cp", source / "latest", tmp_path / "one" / f"n{round_}")
                assert stamp_of(ppckpt.open_checkpoint(tmp_path / "one" / f"n{round_}")) > 0
                run("cp", source, tmp_path / f"all{round_}")
                assert "latest" in stamps(tmp_path / f"all{round_}")
                run("verify", source)
                assert "latest" in listed(source)
            assert "Another job" in run("repair", source, status=1).err
            assert "Another job" in run("prune", source, "--last", 1, status=1).err
            assert "Another job" in run("rm", source / "latest", status=1).err
            run("prune", source, "--last", 1, "--dry-run")
        finally:
            writer.kill()


def test_prune_does_not_count_another_programs_half_saved_checkpoint(tmp_path):
    for name in ("0.pdparams", "0.pdopt", "1.pdparams", "1.pdopt", "2.pdparams"):
        dump(tmp_path / name, {"w": np.ones(2)})
    run("prune", tmp_path, "--keep-last", "1", "--foreign")
    assert list(listed(tmp_path)) == ["1", "2"]


def test_files_of_ones_own_in_a_checkpoints_folder_stay(tmp_path):
    for step in (1, 2, 3):
        for name in ("model.pdparams", "eval/results.pkl"):
            dump(tmp_path / f"iter_{step}" / name, {"w": np.ones(2)})
    run("prune", tmp_path, "--keep-last", "2", "--foreign")
    run("rm", tmp_path / "iter_2")
    assert list(listed(tmp_path)) == ["iter_3/model"]
    assert len(list(tmp_path.glob("*/eval/results.pkl"))) == 3


@pytest.mark.parametrize("alias", ["checkpoint", "best"])
def test_rm_refuses_a_path_that_only_stands_for_a_checkpoint(tmp_path, job, alias):
    with job.checkpointer(tmp_path, keep=ppckpt.Keep(metric="acc")) as checkpointer:
        job.save(checkpointer, 1, metrics={"acc": 1})
    assert "only stands for" in run("rm", tmp_path / alias, status=2).err
    assert stamps(tmp_path) == {"step-1": 1}


def test_verify_names_the_runs_inside_a_run(run_dir):
    assert not run("verify", run_dir).err
    run("cp", run_dir / "step-1", run_dir.parent / "release")
    assert "also holds the run run," in run("verify", run_dir.parent).err


def test_average_warns_of_steps_from_before_a_rollback(run_dir, job, tmp_path):
    assert "rolled" not in run("average", run_dir, "--last", "2", "-o", tmp_path / "a.pdparams").err
    with job.checkpointer(run_dir) as checkpointer:
        checkpointer.restore(run_dir / "step-1")
        job.save(checkpointer, 2)
    assert "rolled" in run("average", run_dir, "--last", "2", "-o", tmp_path / "b.pdparams").err


def test_a_url_that_pathlib_has_mangled_is_no_local_folder(run_dir, monkeypatch):
    monkeypatch.chdir(run_dir)
    assert "s3://runs/a" in run("cp", run_dir, Path("s3://runs") / "a", status=2).err


def test_an_export_that_hides_its_run_is_said(run_dir, tmp_path):
    run("convert", run_dir, tmp_path / "run.pdparams")
    for command in (["verify", run_dir], ["cp", run_dir, tmp_path / "backup"]):
        assert "not the run in the folder" in run(*command).err
    assert not run("verify", tmp_path / "run.pdparams").err
