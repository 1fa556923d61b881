"""A job moves between machines that share a mirror, and is killed at any moment. After each move:

- Every checkpoint on each machine and in the mirror is sound.
- A start resumes the last save that either its own disk or the mirror has.
- The mirror's best score never gets worse, and once it has caught up, it has the run's best.
"""

import itertools
import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from stamped import Stamped, stamp_of
from test_state_machine import NAMES, crashing_at, search

import ppckpt
from ppckpt import Keep
from ppckpt.save.mirror import Mirror

MACHINES = st.sampled_from("AAB")
MOMENTS = st.sampled_from([0, 0, 0]) | st.integers(1, 60)


class TwoTiers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.mirror, self.best_in_mirror = self.top / "mirror", math.inf
        self.steps = itertools.count(1)  # Each save has a higher step than all before it.

    def teardown(self):
        shutil.rmtree(self.top, ignore_errors=True)

    def losses(self, directory):
        return {c.step: c.metrics["loss"] for c in ppckpt.list_checkpoints(directory)}

    @initialize(last=st.integers(1, 2), save_frozen=st.sampled_from(["always", "once"]))
    def begin(self, last, save_frozen):
        self.options = {"keep": Keep(last, 1, "loss"), "save_frozen": save_frozen}

    @rule(
        machine=MACHINES,
        saves=st.lists(st.tuples(NAMES, st.integers(0, 9), st.booleans()), max_size=4),
        killed_at=MOMENTS,
    )
    def run_a_job(self, machine, saves, killed_at):
        job, run = Stamped().add_frozen_weight(), self.top / machine
        newest = max([*self.losses(run), *self.losses(self.mirror)], default=None)
        checkpointer = job.checkpointer(run, mirror=self.mirror, **self.options)
        with crashing_at(killed_at):
            resumed = checkpointer.restore()
            assert (resumed and job.held()) == newest
            for name, loss, mirror_keeps_up in saves:
                step = next(self.steps)
                job.save(checkpointer, step, name.format(step), metrics={"loss": loss})
                if mirror_keeps_up:
                    checkpointer._session.wait_for_mirror()
            checkpointer.close()
            here, there = self.losses(run), self.losses(self.mirror)
            assert max(here, default=None) == max(there, default=None)
            assert min(there.values(), default=0) <= min(here.values(), default=0)
        checkpointer._session.release()
        mirror = checkpointer._session._mirror
        mirror._caught_up_with = mirror._requests  # A killed job waits for nothing.

    @rule(machine=MACHINES)
    def lose_a_machine(self, machine):
        shutil.rmtree(self.top / machine, ignore_errors=True)

    @invariant()
    def all_is_sound_and_the_mirror_keeps_its_best(self):
        for directory in (self.top / "A", self.top / "B", self.mirror):
            for checkpoint in ppckpt.list_checkpoints(directory):
                assert stamp_of(checkpoint) == checkpoint.step
        best = min(self.losses(self.mirror).values(), default=math.inf)
        assert best <= self.best_in_mirror
        self.best_in_mirror = best


@pytest.mark.slow
def test_a_job_can_move_between_machines_and_be_killed_at_any_moment(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # Power cuts have their own tests.
    # With no thread, the mirror copies while it is waited for, so a kill hits a known moment.
    monkeypatch.setattr(Mirror, "_start_thread", lambda mirror: None)
    monkeypatch.setattr("ppckpt.save.mirror._POLL_SECONDS", 0)
    search(TwoTiers, runs=15, moves=10)
