"""`ppckpt check`: its progress and its report."""

import contextlib
import dataclasses
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from ppckpt.check.diagnosis import describe
from ppckpt.check.driver import Driver, NothingToCheck, Resume
from ppckpt.check.records import Limits, Trace
from ppckpt.cli import run, terminal
from ppckpt.errors import ConfigError

_PLACES = {True: "at an epoch's end", False: "in mid-epoch", None: ""}
_VERDICTS = {
    "exact": "The job resumes exactly.",
    "differs": "The job does not resume exactly.",
    "not_deterministic": (
        "No lost state was found, but the job's kernels are not deterministic: two resumes of one "
        "checkpoint differ by rounding. The restored weights and optimizer, the batches and the "
        "rates are exact, and later weights differ about as those two resumes do. For a verdict on "
        "every bit, set FLAGS_cudnn_deterministic=1 and FLAGS_embedding_deterministic=1 on a GPU, "
        "or OMP_NUM_THREADS=1 on a CPU."
    ),
}


def check(arguments: Namespace) -> bool:
    words, environment = run.prepare(arguments)
    limits = Limits(arguments.at, arguments.steps, arguments.epoch_within, arguments.max_steps)
    try:
        with _signals_as_interrupts():
            resumes = Driver(words, environment, limits, arguments.timeout, _progress).check()
    except NothingToCheck as reason:
        raise ConfigError(f"Nothing to check. {reason}") from None
    report = _report(resumes)
    if arguments.json:
        terminal.print_json(report)
    else:
        _print(report)
    return report["ok"]


@contextlib.contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Let SIGTERM and a closed terminal end the job and remove the scratch, as Ctrl-C does."""
    names = ("SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if is_main_thread and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Callable[[Trace], None]]:
    """Print the title, and on a terminal count the steps below it."""
    from tqdm import tqdm

    terminal.complain(f"{title}.")
    with tqdm(unit=" steps", leave=False, disable=not sys.stderr.isatty(), miniters=0) as counter:

        def show(trace: Trace) -> None:
            updates = trace.updates.get(0)
            counter.update((updates[-1].step if updates else 0) - counter.n)

        yield show


def _report(resumes: list[Resume]) -> dict[str, Any]:
    verdict = "exact"
    if any(resume.difference for resume in resumes):
        verdict = "differs"
    elif not all(resume.is_deterministic for resume in resumes):
        verdict = "not_deterministic"
    return {
        "ok": verdict != "differs",
        "verdict": verdict,
        "difference": _difference(resumes[-1]),
        "resumes": [_summary(resume) for resume in resumes],
        "needs_auto_resume": any(resume.needs_auto_resume for resume in resumes),
        "warnings": list(dict.fromkeys(line for resume in resumes for line in resume.warnings)),
    }


def _job_step(resume: Resume, step: int) -> int:
    """Count a step as the job does, which may have begun from a checkpoint."""
    saved = resume.saved
    return step if saved.job_step is None else saved.job_step + step - saved.step


def _summary(resume: Resume) -> dict[str, Any]:
    return {
        "checkpoint": resume.saved.name,
        "step": _job_step(resume, resume.saved.step),
        "ends_epoch": resume.saved.ends_epoch,
        "steps_compared": resume.steps,
        "crosses_epoch_end": resume.crosses_epoch_end,
        "ok": resume.difference is None,
    }


def _difference(resume: Resume) -> dict[str, Any] | None:
    difference, diagnosis = resume.difference, resume.diagnosis
    if difference is None or diagnosis is None:
        return None
    updates, offset = difference.sides.unbroken, difference.offset
    step = updates[offset].step if offset < len(updates) else updates[-1].step + 1
    return {
        "step": _job_step(resume, step),
        "rank": difference.sides.rank,
        "what": difference.what,
        "names": difference.names,
        "description": describe(difference),
        **dataclasses.asdict(diagnosis),
    }


def _print(report: dict[str, Any]) -> None:
    for warning in report["warnings"]:
        terminal.complain(f"the job was warned: {warning}")
    for resume in report["resumes"]:
        place = ", ".join(filter(None, [f"step {resume['step']}", _PLACES[resume["ends_epoch"]]]))
        outcome = "differs"
        if resume["ok"]:
            outcome = f"{terminal.counted(resume['steps_compared'], 'step')} compared"
            outcome += ", across an epoch's end" if resume["crosses_epoch_end"] else ""
        terminal.say(f"Resumed {resume['checkpoint']} ({place}): {outcome}.")
    terminal.say(_VERDICTS[report["verdict"]])
    if difference := report["difference"]:
        rank = f" on rank {difference['rank']}" if difference["rank"] else ""
        where = f"at step {difference['step']}{rank}"
        terminal.say(f"  First difference: {where}, {difference['description']}.")
        terminal.say(f"  Likely cause: {difference['explanation']}")
        for line in f"Way out: {difference['way_out']}".splitlines():
            terminal.say(f"  {line}")
    if report["needs_auto_resume"]:
        terminal.say(
            "The check made the job resume. To have the same command go on by itself, set "
            "auto_resume, and leave Global.checkpoints unset."
        )
