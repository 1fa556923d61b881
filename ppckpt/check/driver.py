"""Runs a command unbroken, resumes it from its checkpoints, and judges the resumes."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ppckpt.check import compare, process
from ppckpt.check.compare import Difference
from ppckpt.check.diagnosis import Diagnosis, diagnose
from ppckpt.check.records import Limits, Plan, Saved, Trace

_KEYS_VARIABLE = "PPCKPT_KEYS"  # As `config.flags` reads it.

# Takes what is being run, and gives the function that is told of its progress.
Progress = Callable[[str], contextlib.AbstractContextManager[Callable[[Trace], None]]]


class NothingToCheck(Exception):
    """The command gave no checkpoint with steps after it."""


@dataclass
class Resume:
    """The result of resuming one checkpoint."""

    saved: Saved
    steps: int  # How many the unbroken run made after it.
    crosses_epoch_end: bool
    needs_auto_resume: bool
    is_deterministic: bool = True
    difference: Difference | None = None
    diagnosis: Diagnosis | None = None
    warnings: list[str] = field(default_factory=list)


class Driver:
    """One check of one command."""

    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        limits: Limits,
        timeout: float | None,
        progress: Progress,
    ) -> None:
        self._words, self._environment, self._limits = words, environment, limits
        self._timeout, self._progress = timeout, progress
        self._created: set[Path] = set()
        self._runs: set[Path] = set()

    def check(self) -> list[Resume]:
        """Return the resumes that were tried. If one differs, it is the last."""
        with self._scratch_folder() as scratch:
            self._plan = Plan(scratch, "unbroken", os.getpid(), self._limits)
            self._plan.files.mkdir()
            self._unbroken = self._run(self._plan, "Running the job to a checkpoint and past it")
            if reason := _why_nothing_to_check(self._unbroken, self._limits):
                raise NothingToCheck(reason)
            resumes = []
            for saved in self._unbroken.checkpoints:
                resumes.append(self._try(saved))
                if resumes[-1].difference:
                    break
            return resumes

    def _try(self, saved: Saved) -> Resume:
        unbroken, resumed = self._unbroken, self._resume(saved, "Resuming")
        last_step, length = unbroken.updates[0][-1].step, unbroken.epoch_length
        result = Resume(
            saved,
            steps=last_step - saved.step,
            crosses_epoch_end=bool(length and (last_step - 1) // length > saved.step // length),
            needs_auto_resume=unbroken.needs_auto_resume,
            warnings=list(dict.fromkeys(unbroken.warnings + resumed.warnings)),
        )
        ranks = compare.continuations(saved, unbroken, resumed)
        difference = compare.first_difference(ranks)
        # What differs before any arithmetic needs no second resume to rule the kernels out.
        if difference and not (difference.is_at_resume or difference.what == "copy"):
            again = self._resume(saved, "Telling lost state from noise: resuming once more")
            ranks = compare.continuations(saved, unbroken, resumed, again)
            if compare.resumes_agree(ranks):
                difference = compare.first_difference(ranks)
            else:
                difference = compare.first_difference_beyond_noise(ranks)
                result.is_deterministic = False
        result.difference = difference or compare.difference_in_course(ranks[0], resumed)
        if result.difference:
            result.diagnosis = diagnose(result.difference, resumed)
        return result

    def _resume(self, saved: Saved, title: str) -> Trace:
        shutil.rmtree(self._plan.files)
        shutil.copytree(self._plan.snapshot(saved.updates), self._plan.files, symlinks=True)
        updates = len(self._unbroken.updates[0]) - saved.updates
        if not self._unbroken.is_complete:
            updates += 1  # The job has finished, and the resumed one must not train on.
        plan = dataclasses.replace(
            self._plan,
            name=f"resume-{len(os.listdir(self._plan.scratch))}",
            updates=updates,
            saved_in=saved.directory,
            forced_step=self._unbroken.forced_step,
        )
        return self._run(plan, f"{title} from {saved.name}")

    def _run(self, plan: Plan, title: str) -> Trace:
        environment = dict(self._environment)
        if plan.resumes:  # The hooks prepare a trainer for a resume before its Session begins.
            keys = json.loads(environment.get(_KEYS_VARIABLE, "{}"))
            environment[_KEYS_VARIABLE] = json.dumps(keys | {"auto_resume": True})
        with self._progress(title) as show:

            def on_progress(trace: Trace) -> None:
                self._created.update(map(Path, trace.created))
                self._runs.update(map(Path, trace.claimed))
                show(trace)

            trace = process.run_once(self._words, environment, plan, self._timeout, on_progress)
        if trace.probe_error:
            raise NothingToCheck(f"ppckpt cannot follow this job's steps:\n{trace.probe_error}")
        return trace

    @contextlib.contextmanager
    def _scratch_folder(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(
            prefix="ppckpt-check-", ignore_cleanup_errors=True
        ) as path:
            try:
                yield os.path.realpath(path)
            finally:
                _remove_new_runs(self._created, self._runs)


def _remove_new_runs(created: set[Path], runs: set[Path]) -> None:
    """Remove the run directories that the job made before it named them to ppckpt."""
    for folder in sorted(created, reverse=True):
        if folder in runs and not (folder / ".ppckpt").exists():  # Or a real job is in it now.
            shutil.rmtree(folder, ignore_errors=True)
        elif any(folder in run.parents for run in runs):
            with contextlib.suppress(OSError):  # It holds other files too.
                folder.rmdir()


def _why_nothing_to_check(trace: Trace, limits: Limits) -> str | None:
    updates = trace.updates.get(0, [])
    steps = updates[-1].step if updates else 0
    if trace.timed_out:
        return f"The command ran out of time after {steps} steps. Raise --timeout."
    if trace.status:
        return (
            f"The command failed with status {trace.status}, after {steps} steps. Its output ends "
            f"with:\n{trace.log}"
        )
    if not updates:
        return "The command ended without a training step of a Paddle optimizer."
    if trace.checkpoints:
        if compare.trains(updates[trace.checkpoints[0].updates :]):
            return None
        return "No weight changed after the checkpoint. Is the rate 0, or are the weights NaN?"
    if not (trace.has_started or trace.has_saved):
        return (
            f"The job made {steps} steps without using ppckpt. Give it a ppckpt.Loop, a "
            "Checkpointer or save_model. In the place of paddle.Model, use "
            "ppckpt.compat.hapi.Model."
        )
    if trace.is_complete:
        return (
            f"The job saved no checkpoint in {limits.max_steps} steps. Make it save sooner, or "
            "raise --max-steps."
        )
    return f"The job ended after {steps} steps, with no step after a checkpoint. Let it run longer."
