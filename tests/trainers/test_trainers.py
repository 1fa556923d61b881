"""The real Trainers of PaddleNLP and PaddleFormers. `.ci/trainers` installs and names each."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import trainer_jobs
from trainer_jobs import IS_FORMERS, IS_NLP_2, LIBRARY, run

import ppckpt
from ppckpt.errors import CorruptCheckpointError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LIBRARY, reason="PPCKPT_TRAINER_LIBRARY names no library"),
]

KILLED = -signal.SIGKILL
if IS_FORMERS:
    UNIFIED = {f"{way}_checkpoint_format": "unified_checkpoint" for way in ("save", "load")}
    PICKLE = {f"{way}_checkpoint_format": "sharding_io" for way in ("save", "load")}
    PICKLE |= {"save_to_hf": False, "convert_from_hf": False}
    FORMATS = {"flex": {}, "pickle": PICKLE, "unified": UNIFIED, "lora": {"lora": True, **UNIFIED}}
else:
    UNIFIED = {"unified_checkpoint": True}
    FORMATS = {"pickle": {}, "unified": UNIFIED, "lora": {"lora": True}}
BY_EPOCH = {"evaluation_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 3}
# PaddleFormers cannot load its best from the flex format, with or without ppckpt.
BEST = {"load_best_model_at_end": True, **(UNIFIED if IS_FORMERS else {})}
BEST |= {"evaluation_strategy": "steps", "eval_steps": 2}
BEST |= {"metric_for_best_model": "score", "greater_is_better": False}
STOPS_EARLY = {**BEST, "save_steps": 2, "patience": 2}


@pytest.fixture(scope="module", autouse=True)
def _library():
    trainer_jobs.import_library()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Gives the folder and the result of an unbroken run with some options, made only once."""
    made = {}

    def get(options, ranks=1):
        key = json.dumps([options, ranks], sort_keys=True)
        if key not in made:
            folder = tmp_path_factory.mktemp("unbroken")
            made[key] = folder, run(folder, options, ranks=ranks).result
        return made[key]

    return get


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("output/checkpoint-*"))


def stop(folder, options, step, event="on_step_end", **more):
    done = run(folder, {**options, "signal": [event, step, "SIGTERM"]}, auto_resume=True, **more)
    assert done.status == 75, done.log[-5000:]
    assert step in steps_in(folder)
    return done


def assert_same_run(resumed, whole):
    assert resumed["step"] == whole["step"]
    batches = resumed["batches"]
    assert len(batches) < len(whole["batches"])
    assert batches == whole["batches"][len(whole["batches"]) - len(batches) :]
    assert resumed["losses"] == whole["losses"] != []
    assert resumed["weights"] == whole["weights"]


def flip_a_bit(folder):
    """Damage the largest file, where only a checksum can tell."""
    file = max((f for f in folder.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def command(folder, *words):
    words = [sys.executable, "-m", "ppckpt", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_resumes_exactly_after_a_stop_and_a_kill_in_a_save(tmp_path, unbroken, name):
    options = FORMATS[name]
    assert "exact resume in mid-epoch" in stop(tmp_path, options, 9).log
    assert run(tmp_path, {**options, "kill_in_save": 12}, auto_resume=True).status == KILLED
    assert steps_in(tmp_path) == [4, 8, 9]
    assert_same_run(run(tmp_path, options, auto_resume=True).result, unbroken(options)[1])
    assert not list(tmp_path.glob("output/.ppckpt/*/"))


@pytest.mark.parametrize("name", FORMATS)
def test_the_folders_stay_the_trainers_own(tmp_path, name):
    options = {**FORMATS[name], "max_steps": 4}
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    trained = run(ours, options).result
    assert run(plain, options, hooked=False).result

    def files(job):
        found = (job / "output").rglob("*")
        return {path.relative_to(job) for path in found if ".ppckpt" not in str(path)}

    assert files(ours) == files(plain)
    for file in (ours / "output/checkpoint-4").glob("train*"):
        assert b".ppckpt" not in file.read_bytes()
    if name != "flex":  # Without Fleet, only ppckpt's stand-in lets the Trainer load that.
        more = {**options, "max_steps": 6, "resume": "output/checkpoint-4"}
        assert len(run(ours, more, hooked=False).result["batches"]) == 2
        loading = {"load": "output/checkpoint-4", "lora": name == "lora"}
        if IS_FORMERS:
            loading |= {"load_checkpoint_format": "", "convert_from_hf": name != "pickle"}
        assert run(ours, loading, hooked=False).result["weights"] == trained["weights"]


# An epoch has seven batches, so the gradients of its last go into the next epoch's first update.
@pytest.mark.parametrize(
    ("event", "step"),
    [("on_step_end", 3), ("on_evaluate", 3), ("on_step_end", 5), ("on_step_end", 9)],
)
def test_accumulation_resumes_in_an_epoch_and_round_its_end(tmp_path, unbroken, event, step):
    options = {**BY_EPOCH, "gradient_accumulation_steps": 2}
    stop(tmp_path, options, step, event)
    assert_same_run(run(tmp_path, options, auto_resume=True).result, unbroken(options)[1])


@pytest.mark.parametrize("event", ["on_step_end", "on_evaluate"])
def test_an_epoch_ends_once_whenever_the_stop_comes(tmp_path, unbroken, event):
    stop(tmp_path, BY_EPOCH, 7, event)
    assert_same_run(run(tmp_path, BY_EPOCH, auto_resume=True).result, unbroken(BY_EPOCH)[1])


@pytest.mark.parametrize(
    "options",
    [
        {"sft": True},
        {"dataloader_num_workers": 1},
        {"stream": True, "max_steps": 12},
    ],
    ids=["sft", "workers", "stream"],
)
def test_other_trainers_and_loaders_resume(tmp_path, unbroken, options):
    if IS_NLP_2 and "sft" in options:
        pytest.skip("PaddleNLP 2.8 has no SFTTrainer")
    assert ("may differ" in stop(tmp_path, options, 9).log) == ("stream" in options)
    assert_same_run(run(tmp_path, options, auto_resume=True).result, unbroken(options)[1])


def test_retention_keeps_the_best_and_a_moved_run_loads_it(tmp_path, unbroken):
    options = {**BEST, "save_total_limit": 1}
    folder, whole = unbroken(options)
    assert steps_in(folder) == [4, 12]
    assert ppckpt.open_checkpoint(folder / "output/best").metrics["eval_score"] == 0
    # This one stops early, and so must end with the same best weights.
    assert whole["weights"] == unbroken(STOPS_EARLY)[1]["weights"]
    stop(tmp_path, options, 10)  # It evaluates there, and must not take that for a best.
    shutil.move(tmp_path / "output", tmp_path / "moved")
    resumed = run(tmp_path, {**options, "output_dir": "moved"}, auto_resume=True).result
    assert_same_run(resumed, whole)
    assert resumed["best"] == str(tmp_path / "moved/checkpoint-4")


def test_a_mirror_takes_the_run_and_its_best_to_a_fresh_machine(tmp_path, unbroken):
    options, keys = {**BEST, "save_total_limit": 1}, {"mirror_dir": "lasting/output"}
    stop(tmp_path, options, 9, **keys)
    assert steps_in(tmp_path / "lasting") == [4, 9]
    shutil.rmtree(tmp_path / "output")
    assert "would start from scratch" in run(tmp_path, {**options, "resume": "last"}, **keys).log
    resumed = run(tmp_path, options, auto_resume=True, **keys)
    assert_same_run(resumed.result, unbroken(options)[1])
    assert steps_in(tmp_path / "lasting") == [4, 12]
    last = [
        folder / "output/checkpoint-12" for folder in (tmp_path / "lasting", unbroken(options)[0])
    ]
    compared = command(tmp_path, "diff", "--all", *last)
    assert compared.returncode == 0, compared.stdout


def test_a_mirror_that_is_down_fails_the_job_only_at_its_end(tmp_path):
    (tmp_path / "file").touch()
    keys = ["-o", "mirror_dir=file/output", "-o", "mirror_timeout=0.1"]
    done = command(tmp_path, "run", *keys, sys.executable, *trainer_jobs.words({"max_steps": 4}))
    assert (done.returncode, (tmp_path / "result-0.json").exists()) == (1, True)
    assert "did not reach the mirror" in done.stderr


def test_another_runs_folder_is_not_taken_for_the_best(tmp_path):
    stop(tmp_path, BEST, 9)
    shutil.rmtree(tmp_path / "output/checkpoint-4")
    shutil.copytree(tmp_path / "output", tmp_path / "moved")
    assert run(tmp_path, {"max_steps": 4}).result
    resumed = run(tmp_path, {**BEST, "output_dir": "moved"}, auto_resume=True)
    assert "is missing, damaged or replaced" in resumed.log
    assert resumed.result["best"].endswith("moved/checkpoint-12")


def test_early_stopping_keeps_its_count_and_stays_stopped(tmp_path, unbroken):
    options = STOPS_EARLY
    whole = unbroken(options)[1]
    assert whole["step"] == 8
    stop(tmp_path, options, 7)
    assert_same_run(run(tmp_path, options, auto_resume=True).result, whole)
    again = run(tmp_path, options, auto_resume=True)
    assert "stopped early" in again.log
    assert (again.result["batches"], again.result["weights"]) == ([], whole["weights"])


def test_a_finished_run_trains_no_further(tmp_path):
    options = {"max_steps": 4}
    whole = run(tmp_path, options).result
    again = run(tmp_path, {**options, "resume": True})
    assert "already finished" in again.log
    assert (again.result["batches"], again.result["weights"]) == ([], whole["weights"])


def test_a_resume_and_verify_catch_damage(tmp_path, unbroken):
    folder, whole = unbroken({})
    shutil.copytree(folder / "output", tmp_path / "output")
    flip_a_bit(tmp_path / "output/checkpoint-12")
    assert command(tmp_path, "verify", "output").returncode == 1
    refused = run(tmp_path, {"resume": "output/checkpoint-12"})
    assert refused.status == 1
    assert "do not match their checksum" in refused.log
    resumed = run(tmp_path, {"resume": "last"}, auto_resume=True)
    assert "Passing over checkpoint-12" in resumed.log
    assert_same_run(resumed.result, whole)
    assert command(tmp_path, "verify", "output").returncode == 0
    flip_a_bit(tmp_path / "output/checkpoint-4")
    with pytest.raises(CorruptCheckpointError):
        ppckpt.open_checkpoint(tmp_path / "output/checkpoint-4").verify()


def test_it_takes_over_a_run_that_was_killed_without_it(tmp_path):
    assert run(tmp_path, {"kill_in_save": 8}, hooked=False).status == KILLED
    resumed = run(tmp_path, {"save_total_limit": 1}, auto_resume=True)
    assert "Passing over checkpoint-8" in resumed.log
    assert "was saved without ppckpt" in resumed.log
    assert len(resumed.result["batches"]) == 10
    assert steps_in(tmp_path) == [4, 12]


def test_saves_by_time_change_nothing_and_other_keys_draw_a_warning(tmp_path, unbroken):
    keys = {"save_seconds": 1e-6, "keep_checkpoint_max": 2, "check_finite": True}
    done = run(tmp_path, {"subclass": True}, **keys)
    assert done.result["weights"] == unbroken({})[1]["weights"]
    assert steps_in(tmp_path) == [13, 14]
    assert "check_finite has no effect" in done.log
    for written_by_subclass in ("last_step.txt", "checkpoint-14/notes.txt"):
        assert (tmp_path / "output" / written_by_subclass).read_text() == "14"


@pytest.mark.skipif(IS_NLP_2, reason="PaddleNLP 2.8 has no asynchronous saves")
def test_it_waits_for_asynchronous_saves(tmp_path, unbroken):
    options = {**UNIFIED, "unified_checkpoint_config": "async_save"}
    assert "waits for the Trainer's asynchronous saves" in stop(tmp_path, options, 9).log
    assert_same_run(run(tmp_path, options, auto_resume=True).result, unbroken(UNIFIED)[1])


@pytest.mark.skipif(not IS_FORMERS, reason="These are options of PaddleFormers")
def test_a_format_that_cannot_resume_is_refused(tmp_path):
    options = {**FORMATS["pickle"], "save_to_hf": True, "max_steps": 4}
    refused = run(tmp_path, options)
    assert (refused.status, steps_in(tmp_path)) == (1, [])
    assert "Turn save_to_hf off" in refused.log
    assert run(tmp_path, options, hooked=False).result
    assert run(tmp_path, {**options, "resume": "last"}, hooked=False).status == 1


@pytest.mark.parametrize("sharding", ["", "stage1"])
def test_two_ranks_stop_together_and_resume_exactly(tmp_path, unbroken, sharding):
    options = {"samples": 28, "gradient_accumulation_steps": 2, "sharding": sharding}
    if IS_FORMERS:
        options |= {"split_param": False, "max_grad_norm": 0}  # Both need mixed precision.
    keys = {"mirror_dir": "lasting"} if sharding else {}
    stop(tmp_path, options, 3, ranks=2, **keys)
    if keys:
        shutil.rmtree(tmp_path / "output")
    resumed = run(tmp_path, options, ranks=2, auto_resume=True, **keys)
    assert_same_run(resumed.result, unbroken(options, ranks=2)[1])
    assert resumed.results[0]["weights"] == resumed.results[1]["weights"]
    assert resumed.results[0]["batches"] != resumed.results[1]["batches"]


def test_ppckpt_run_hooks_the_trainer_and_check_measures_it(tmp_path):
    job = [sys.executable, *trainer_jobs.words({})]
    checked = command(tmp_path, "check", "-o", "mirror_dir=lasting", *job)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert not (tmp_path / "output").exists()
    assert not (tmp_path / "lasting").exists()


@pytest.mark.skipif(not IS_NLP_2, reason="It takes several starts, so one version does it")
def test_check_finds_state_that_no_checkpoint_has(tmp_path):
    job = [sys.executable, *trainer_jobs.words({"hidden_state": True})]
    checked = command(tmp_path, "check", *job)
    assert checked.returncode == 1, checked.stdout + checked.stderr
