"""People and jobs do all that they can to one run directory. After each move, three rules hold:

- A folder that holds anything like a checkpoint is never a fresh start.
- Nothing newer, better or foreign is deleted or passed over in silence.
- The best score on disk never gets worse, unless the user deletes it.

PPCKPT_MACHINE_RUNS=3000 makes it a long search, and PPCKPT_MACHINE_SEED another one.
"""

import contextlib
import io
import itertools
import json
import logging
import math
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import paddle
import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from rigs import flip_bit
from simulated_disk import Crash
from stamped import Stamped, stamp_of

import ppckpt
from ppckpt import CheckpointError, Keep, SaveError, sessions
from ppckpt.cli import main
from ppckpt.projects.project import Project
from ppckpt.runs.files import read_manifest
from ppckpt.runs.journal import LEDGER
from ppckpt.storage import locate
from ppckpt.storage.local import LocalStorage

# How many of the last and of the best to keep, and whether the job says the metric's direction.
KEEPS = st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 1]), st.booleans())
# The name of "gap" does not tell that lower is better, so each job has to say it.
METRICS = st.sampled_from([("val_loss", "min"), ("acc", "max"), ("gap", "min")])
NAMES = st.sampled_from(["step-{}"] * 4 + ["iter_epoch_{}", "latest", "best_accuracy"])
COPY_NAMES = st.sampled_from(["best_copy", "final", "ckpt-1", "ckpt-2", "step-999"])
PICK = st.integers(0, 20)
JOBS = st.sampled_from("AAAB")


@dataclass(eq=False)
class Saved:
    """What the test knows of one name in the directory."""

    step: int
    loss: float  # Its score, turned so that lower is better.
    order: int
    is_copy: bool = False
    harm: str | None = None
    rolled_back: bool = False
    frozen_file: str | None = None

    @property
    def is_sound(self):
        return self.harm in (None, "lose manifest")

    @property
    def is_own(self):
        return not self.is_copy and not (self.harm or "").startswith("lose manifest")


@dataclass
class Job:
    checkpointer: ppckpt.Checkpointer
    keep: Keep
    step: int = 0
    known: list = field(default_factory=list)  # What was there when it resumed, and its own saves.
    saves: list = field(default_factory=list)  # Since another job last wrote.
    warned_of: list = field(default_factory=list)  # What it was told that it may replace.
    is_a_stranger: bool = False  # It resumed from another run, and has not saved yet.


class Functions:
    """`save_model`, in the place of a Checkpointer."""

    def __init__(self, stamped, run):
        self.arguments = (stamped.model, stamped.optimizer, run)

    def save(self, name, *, step, states, metrics):
        ppckpt.save_model(*self.arguments, prefix=name, global_step=step, metrics=metrics, **states)

    def wait(self):
        pass

    def close(self):
        pass


def is_set_aside(name):
    return re.match(r"best\d*-step-", name) is not None


def series(name):
    return re.sub(r"\d+", "", name) if re.search(r"\d", name) and not is_set_aside(name) else None


@contextlib.contextmanager
def crashing_at(operation):
    count = itertools.count(1)

    def failing(real):
        def call(*arguments):
            if operation and next(count) >= operation:
                raise Crash
            return real(*arguments)

        return call

    names = ("write", "replace", "move", "remove", "remove_tree")
    changes = {name: failing(getattr(LocalStorage, name)) for name in names}
    with mock.patch.multiple(LocalStorage, **changes), contextlib.suppress(Crash):
        yield


class RunDirectory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.run = self.top / "run"
        self.stamped, self.counter = Stamped().add_frozen_weight(), itertools.count(1)
        self.saved, self.foreign, self.jobs, self.log = {}, {}, {}, []
        self.unfinished, self.best = False, math.inf
        self.handler = logging.Handler(logging.WARNING)
        self.handler.emit = lambda record: self.log.append(record.getMessage())
        logging.getLogger("ppckpt").addHandler(self.handler)

    def teardown(self):
        logging.getLogger("ppckpt").removeHandler(self.handler)
        self.close_jobs()
        shutil.rmtree(self.top, ignore_errors=True)  # On Windows, a reader may still hold a file.

    def close_jobs(self, but=None):
        """Only one process can hold the directory, so the jobs take turns."""
        for job in self.jobs.values():
            if job is not but:
                job.checkpointer.close()

    def prefix(self, name):
        return self.run / self.layout.place(name)

    def files(self, name):
        found = self.prefix(name).parent.glob(f"{name}.*")
        return [file for file in found if file.name not in self.foreign]

    def pick(self, number, wanted=lambda saved: True):
        names = [name for name, saved in self.saved.items() if wanted(saved)]
        return names[number % len(names)] if names else None

    def command(self, *arguments):
        self.close_jobs()
        out = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
            status = main([*map(str, arguments), "--json"])
        return status, json.loads(out.getvalue() or "{}")

    def checkpointer(self, keep):
        options = {"_layout": self.layout, "save_frozen": self.save_frozen}
        return self.stamped.checkpointer(self.run, keep=keep, **options)

    def keep(self, last, best, says_mode):
        return Keep(
            last, best, self.metric, self.mode if says_mode or self.metric == "gap" else None
        )

    def score(self, loss):
        return loss if self.mode == "min" else -loss

    def best_loss(self):
        own = (saved.loss for saved in self.saved.values() if saved.is_own and saved.is_sound)
        return min(own, default=math.inf)

    def user_may_have_deleted_the_best(self):
        self.best = self.best_loss()

    def new_job(self, who, keep):
        if who in self.jobs:
            self.jobs.pop(who).checkpointer.close()
        self.log.clear()
        sessions._table.clear()  # The jobs share a model, but no process.
        return Job(self.checkpointer(self.keep(*keep)), self.keep(*keep))

    @initialize(
        in_folders=st.booleans(),
        save_frozen=st.sampled_from(["always", "once"]),
        keep=KEEPS,
        metric=METRICS,
    )
    def begin(self, in_folders, save_frozen, keep, metric):
        self.metric, self.mode = metric
        self.save_frozen = save_frozen
        self.layout = Project().in_folders() if in_folders else Project()
        self.run.mkdir()
        self.restart("A", keep)

    @rule(who=JOBS, keep=KEEPS)
    def restart(self, who, keep):
        job = self.new_job(who, keep)
        own = {name: s for name, s in self.saved.items() if s.is_own and s.is_sound}
        try:
            resumed = job.checkpointer.restore()
        except CheckpointError:
            assert not own and (self.saved or self.foreign)
            return
        self.jobs[who], job.known = job, list(self.saved.values())
        if resumed is None:
            assert not self.saved and not [name for name in self.foreign if ".pd" in name]
            return
        job.step = self.stamped.held()
        assert job.step == resumed.step or (resumed.step is None and self.log)
        if own:
            assert resumed.name == max(own, key=lambda name: own[name].order)
        taken = self.saved.get(resumed.name)
        for name, other in self.saved.items():
            is_newer = taken is None or (other.order > taken.order and other.step != taken.step)
            is_further = other.step > job.step and not other.rolled_back and other.is_sound
            if (is_newer and other.step > job.step) or (is_further and not other.is_copy):
                assert self.log, f"{name} was passed over in silence"

    @rule(who=JOBS, keep=KEEPS)
    def start_afresh(self, who, keep):
        job = self.jobs[who] = self.new_job(who, keep)
        config = {"save_model_dir": self.run}
        assert ppckpt.init_model(config, self.stamped.model, self.stamped.optimizer) == {}
        assert self.log or not self.saved
        job.checkpointer = self.checkpointer(job.keep)
        job.warned_of = list(self.saved.values())

    def another_run(self, steps, loss, start_from=None):
        """Save these steps in a new directory, which may begin as a copy, and return the last."""
        self.close_jobs()
        run, other = self.top / f"other-{next(self.counter)}x", Stamped()
        if start_from:
            shutil.copytree(start_from, run)
        with other.add_frozen_weight().checkpointer(run, _layout=self.layout) as checkpointer:
            for step in steps:
                metrics = {self.metric: self.score(loss), "order": 0}
                saved = other.save(checkpointer, step, metrics=metrics)
        return Path(saved.path)

    @rule(who=JOBS, keep=KEEPS, step=st.sampled_from([1, 500]))
    def resume_from_elsewhere(self, who, keep, step):
        source = self.another_run([step], 0)
        job = self.jobs[who] = self.new_job(who, keep)
        job.checkpointer.restore(source)
        job.step, job.warned_of, job.is_a_stranger = step, list(self.saved.values()), True

    @rule(step=st.sampled_from([3, 900]), loss=st.integers(0, 9), is_fork=st.booleans())
    def copy_in(self, step, loss, is_fork):
        """From another run, or from a fork of this one that has gone on."""
        self.finish()
        name = f"step-{step}"
        if name in self.saved or not self.has_ledger() or (is_fork and step < 900):
            return
        source = self.another_run([step], loss, self.run if is_fork else None)
        self.prefix(name).parent.mkdir(exist_ok=True)
        for file in source.parent.glob(f"{name}.*"):
            shutil.copy(file, self.prefix(name).parent)
        self.saved[name] = Saved(step, loss, 0, is_copy=True)

    def has_ledger(self):
        return (self.run / LEDGER).exists()

    @rule(who=JOBS, keep=KEEPS, names=st.lists(NAMES, max_size=3), loss=st.integers(0, 9))
    def train_through_functions(self, who, keep, names, loss):
        """A job on `save_model`, which calls `init_model` again only for pretrained weights."""
        own = [saved for saved in self.saved.values() if saved.is_own and saved.is_sound]
        if not own or self.layout != Project():
            return
        self.close_jobs()
        job, stamped = self.new_job(who, keep), self.stamped
        rules = {"keep_checkpoint_max": job.keep.last, "keep_best": job.keep.best}
        rules |= {"main_indicator": self.metric, "main_indicator_mode": job.keep.mode}
        config = {"save_model_dir": self.run, "auto_resume": True, "save_frozen": self.save_frozen}
        ppckpt.init_model(config | rules, stamped.model, stamped.optimizer)
        job.step, job.known = stamped.held(), list(self.saved.values())
        weights = self.top / "weights.pdparams"
        paddle.save(stamped.model.state_dict(), str(weights))
        ppckpt.init_model({"pretrained_model": weights}, stamped.model)
        self.jobs[who], job.checkpointer = job, Functions(stamped, self.run)
        self.train(who, names, 1, loss, False)
        self.jobs.pop(who)
        sessions._table.clear()

    @rule(who=JOBS, loss=st.integers(0, 9))
    def save_from_two_threads(self, who, loss):
        if job := self.jobs.get(who):
            self.save(who, "latest", 1, loss, False, 0)
            if self.saved.get("latest") in job.saves[-1:]:
                latest = self.saved["latest"]
                metrics = {self.metric: self.score(loss), "order": latest.order}
                options = {"step": job.step, "metrics": metrics, "states": {"stamp": job.step}}
                with ThreadPoolExecutor(2) as threads:
                    save = job.checkpointer.save_async
                    for saving in [threads.submit(save, "latest", **options) for _ in range(2)]:
                        saving.result().result()
                job.checkpointer.wait()

    @rule(who=JOBS, number=PICK, loss=st.integers(0, 9))
    def save_under_an_old_name(self, who, number, loss):
        name = self.pick(number, lambda saved: not saved.is_copy)
        if name and not is_set_aside(name):
            self.save(who, name, 1, loss, False, 0)

    @rule(who=JOBS, keep=KEEPS, number=PICK)
    def roll_back(self, who, keep, number):
        if name := self.pick(number, lambda saved: saved.is_sound):
            job = self.jobs[who] = self.new_job(who, keep)
            job.checkpointer.restore(self.prefix(name))
            job.step = self.stamped.held()
            assert job.step == self.saved[name].step
            job.known = list(self.saved.values())
            for saved in job.known:
                saved.rolled_back = True

    @rule(
        who=JOBS,
        names=st.lists(NAMES, min_size=1, max_size=4),
        stride=st.sampled_from([1, 1, 7]),
        loss=st.integers(0, 9),
        background=st.booleans(),
    )
    def train(self, who, names, stride, loss, background):
        for name in names:
            self.save(who, name, stride, (loss := (7 * loss + 3) % 10), background, 0)

    @rule(who=JOBS, name=NAMES, loss=st.integers(0, 9), at=st.integers(1, 40))
    def crash_in_a_save(self, who, name, loss, at):
        self.save(who, name, 1, loss, False, at)
        if who in self.jobs:
            self.jobs.pop(who).checkpointer.close()
        self.unfinished = True

    def finish(self):
        """People mend a run before they change its files by hand."""
        if self.unfinished:
            self.command("repair", self.run)
            self.unfinished = False

    def save(self, who, name, stride, loss, background, crash_at):
        job = self.jobs.get(who)
        if job is None:
            return
        self.close_jobs(but=job)
        job.step += stride
        name, new = name.format(job.step), Saved(job.step, loss, next(self.counter))
        before, returned = dict(self.saved), False
        self.log.clear()
        with crashing_at(crash_at):
            try:
                metrics = {self.metric: self.score(loss), "order": new.order}
                options = {"metrics": metrics, "background": background}
                self.stamped.save(job.checkpointer, job.step, name, **options)
                job.checkpointer.wait()
                returned = True
            except SaveError as error:
                assert "another has meanwhile saved" in str(error)
                assert any(s not in job.known and s.step > job.step for s in before.values())
        listed = {c.name: c for c in ppckpt.list_checkpoints(self.run)}
        if name not in listed or listed[name].metrics.get("order") != new.order:
            assert not returned
            assert before.keys() <= listed.keys()
            return
        if job.is_a_stranger and any(s.is_own and not s.harm for s in before.values()):
            assert self.log, "another job's checkpoints were passed over in silence"
        job.is_a_stranger = False
        if any("did not resume from" in line for line in self.log):
            job.warned_of += before.values()
        new.frozen_file = self.frozen_file_of(name)
        old = before.pop(name, None)
        for set_aside in listed.keys() - before.keys() - {name, "epoch_50"}:
            assert is_set_aside(set_aside) and old.is_sound
            before[set_aside], old.order = old, -new.order  # It is never the newest.
        if old and old.is_own and old.is_sound and old.step > new.step:
            assert old in job.known + job.warned_of, "a stale job overwrote later progress"
        self.saved = {n: s for n, s in before.items() if n in listed} | {name: new}
        job.known.append(new)
        job.saves.append(new)
        for other in self.jobs.values():
            other.saves = other.saves if other is job else []
        gone = {n: s for n, s in before.items() if n not in listed}
        self.check_retention(gone, job.keep)
        for deleted, saved in gone.items():
            is_progress = saved.is_sound and not saved.rolled_back and not is_set_aside(deleted)
            assert not (is_progress and saved.step > new.step), f"{deleted} was further on"
            if series(deleted) and series(deleted) == series(name):
                assert saved in job.known, f"{deleted} was another job's"
        mine = [n for n, s in self.saved.items() if s in job.saves and not s.harm]
        for kind in filter(None, map(series, mine)):
            assert sum(series(n) == kind for n in mine) <= job.keep.last + job.keep.best

    def frozen_file_of(self, name):
        manifest = read_manifest(locate(self.prefix(name)))
        return manifest.frozen and f"frozen-{manifest.frozen.digest}.pdfrozen"

    def check_retention(self, gone, keep):
        sound = {n: s for n, s in self.saved.items() if s.is_sound and s.is_own and series(n)}
        if gone and not keep.best:
            self.user_may_have_deleted_the_best()
        for name, saved in gone.items():
            if is_set_aside(name):  # It goes when it is no longer the best.
                continue
            assert saved.is_own and series(name), f"{name} is not retention's to delete"
            if saved.is_sound:
                newer = [
                    n for n in sound if series(n) == series(name) and sound[n].order > saved.order
                ]
                assert len(newer) >= keep.last, f"{name} gave way to a damaged checkpoint"
                assert not keep.best or self.best_loss() <= saved.loss

    @precondition(lambda self: self.saved)
    @rule(keep=KEEPS)
    def prune(self, keep):
        keep = self.keep(*keep)
        rules = ["--keep-last", keep.last, *(["--keep-best", 1] * keep.best)]
        before = self.saved
        self.command("prune", self.run, *rules)
        left = {checkpoint.name for checkpoint in ppckpt.list_checkpoints(self.run)}
        self.saved = {name: saved for name, saved in before.items() if name in left}
        self.check_retention({n: s for n, s in before.items() if n not in left}, keep)

    @rule(number=PICK, how=st.sampled_from(["cp", "copy", "rename"]), to=COPY_NAMES)
    def copy(self, number, how, to):
        self.finish()
        name = self.pick(number, lambda saved: not saved.harm)
        if name is None or to in self.saved:
            return
        if how == "cp":
            assert self.command("cp", self.prefix(name), self.prefix(to))[0] == 0
        else:
            self.prefix(to).parent.mkdir(exist_ok=True)
            for file in self.files(name):
                act = shutil.copy if how == "copy" else shutil.move
                act(file, f"{self.prefix(to)}{file.name.removeprefix(name)}")
        self.saved[to] = replace(self.saved[name], is_copy=True)
        if how == "rename":
            del self.saved[name]
            self.user_may_have_deleted_the_best()

    @rule(number=PICK, harm=st.sampled_from(["flip", "cut", "lose", "manifest", "lose manifest"]))
    def damage(self, number, harm):
        self.finish()
        if name := self.pick(number, lambda saved: not saved.harm):
            self.saved[name].harm, prefix = harm, self.prefix(name)
            if harm == "lose manifest" and self.saved[name].frozen_file:
                self.saved[name].harm = "lose manifest and frozen weights"
            if harm in ("flip", "manifest"):
                flip_bit(Path(f"{prefix}{'.pdopt' if harm == 'flip' else '.manifest.json'}"), 40)
            elif harm == "cut":
                os.truncate(f"{prefix}.pdparams", 50)
            else:
                os.remove(f"{prefix}{'.pdparams' if harm == 'lose' else '.manifest.json'}")
            self.user_may_have_deleted_the_best()

    @rule(number=PICK)
    def cut_the_frozen_weights(self, number):
        self.finish()
        if name := self.pick(number, lambda saved: saved.frozen_file and not saved.harm):
            shared = self.saved[name].frozen_file
            os.truncate(self.run / shared, 30)
            for saved in self.saved.values():
                if saved.frozen_file == shared:
                    saved.harm = saved.harm or "frozen"
            self.user_may_have_deleted_the_best()

    @rule(number=PICK)
    def remove(self, number):
        if name := self.pick(number):
            assert self.command("rm", self.prefix(name))[0] == 0
            del self.saved[name]
            assert not self.files(name)
            self.user_may_have_deleted_the_best()

    @rule(name=st.sampled_from(["checkpoint", "train.log", "step-2.notes", "epoch_50.pdparams"]))
    def add_a_file(self, name):
        if name.endswith(".pdparams"):
            paddle.save(self.stamped.model.state_dict(), str(self.run / name))
        else:
            (self.run / name).write_text("my own notes\n")
        self.foreign[name] = (self.run / name).read_bytes()

    @rule(is_fork=st.booleans())
    def move_the_run(self, is_fork):
        self.close_jobs()
        self.jobs.clear()
        target = self.top / f"run-{next(self.counter)}x"
        if is_fork:
            self.run = shutil.copytree(self.run, target, copy_function=shutil.copy)
        else:
            self.run = self.run.rename(target)

    @precondition(lambda self: any(s.is_own and s.is_sound for s in self.saved.values()))
    @rule()
    def ask_for_the_best(self):
        best = ppckpt.open_checkpoint(self.run / "best")
        assert best.metrics[self.metric] == self.score(self.best_loss())
        rows = self.command("ls", self.run, "--verify")[1]["checkpoints"]
        assert [row["path"] for row in rows if row["best"]] == [best.path]

    @invariant()
    def the_best_score_never_gets_worse(self):
        assert self.best_loss() <= self.best
        self.best = self.best_loss()

    @invariant()
    def nothing_else_has_changed(self):
        listed = {c.name: c for c in ppckpt.list_checkpoints(self.run)}
        assert listed.keys() - {"epoch_50"} == self.saved.keys()
        for name, saved in self.saved.items():
            assert saved.harm or stamp_of(listed[name]) == saved.step
        for name, content in self.foreign.items():
            assert (self.run / name).read_bytes() == content


def search(machine, *, runs, moves):
    runs = int(os.environ.get("PPCKPT_MACHINE_RUNS", runs))
    seeded = seed(int(os.environ.get("PPCKPT_MACHINE_SEED", "0")))(machine)
    options = {"phases": [Phase.generate], "report_multiple_bugs": False, "derandomize": False}
    run_state_machine_as_test(
        seeded, settings=settings(max_examples=runs, stateful_step_count=moves, **options)
    )


@pytest.mark.slow
def test_a_run_directory_never_surprises_its_owner(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # Power cuts have their own tests.
    search(RunDirectory, runs=60, moves=30)
