"""Fits saved learning rates and schedules to the job's, and says which value is in force."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ppckpt.load.plan import FINE_TUNE, Plan
from ppckpt.load.request import ResumeOptions
from ppckpt.runtime import rates
from ppckpt.runtime.rates import Description, Rate

RESTART = (
    "To start the new schedule from its beginning, set Global.lr_on_resume to restart "
    f"(lr_on_resume='restart'). {FINE_TUNE}"
)
_NEW_IN_FORCE = "The new values are in force, from the saved position on."
_SAVED_IN_FORCE = (
    "The saved values are in force; to take the new ones, set Global.lr_on_resume to config "
    "(lr_on_resume='config')."
)


@dataclass
class ScheduleEdit:
    """A scheduler whose settings or code differ from those that it was saved with."""

    scheduler: Any
    as_built: Any  # A copy from before the restore.
    saved_rate: float
    saved_position: int
    only_base_rate: bool  # Nothing but `learning_rate` differs.
    warning: str


_held_edits: contextvars.ContextVar[list[ScheduleEdit] | None] = contextvars.ContextVar(
    "held_edits", default=None
)


@contextlib.contextmanager
def edits_held() -> Iterator[list[ScheduleEdit]]:
    """Collect the edited schedules of a resume, in place of warning of them.

    A loop uses this, because only it can tell an edit from a change in the length of an epoch.
    """
    edits: list[ScheduleEdit] = []
    token = _held_edits.set(edits)
    try:
        yield edits
    finally:
        _held_edits.reset(token)


def plan_rate(rate: Rate, saved: Description, plan: Plan, options: ResumeOptions) -> None:
    """Plan a rate from the description that ppckpt saved of it."""
    if options.lr_on_resume == "restart":
        return
    if "kind" not in saved:  # Another program saved this scheduler as an extra.
        plan_bare_rate(rate, saved, None, plan, options)
    elif saved["kind"] != rate.describe()["kind"]:
        plan.problems.append(f"{_kind(saved)} in the file, {_kind(rate.describe())} here")
    elif rate.scheduler is None:
        _plan_constant(rate, saved["value"], plan, options)
    else:
        _plan_scheduler(rate.scheduler, saved, plan, options)


def plan_bare_rate(
    rate: Rate, state: Any, value: float | None, plan: Plan, options: ResumeOptions
) -> None:
    """Plan a rate from what other programs save: a scheduler's `state_dict()`, or a last value."""
    scheduler, kind = rate.scheduler, _kind(rate.describe())
    if state is None and scheduler is None:
        if value is not None:
            _plan_constant(rate, value, plan, options)
    elif state is None and value is not None:  # From `paddle.static.save`.
        plan.warnings.append(
            f"{plan.path} holds its last rate, {value:g}, but not its scheduler's position. "
            f"{kind} goes on from step {scheduler.last_epoch}, at {scheduler():g}; build it with "
            "the right last_epoch."
        )
    elif scheduler is None or not rates.fits(scheduler, state):
        plan.problems.append(f"{_guess_kind(state)} in the file, {kind} here")
    else:
        _plan_bare_scheduler(scheduler, state, plan)


def _plan_constant(rate: Rate, saved: float, plan: Plan, options: ResumeOptions) -> None:
    assert rate.value is not None and rate.set_value is not None
    if not rates.same_rate(saved, rate.value):
        edit = f"learning_rate was {saved:g} and is now {rate.value:g}"
        plan.warnings.append(_edited_settings([edit], plan, options))
        if options.lr_on_resume == "config":
            return
    if saved != rate.value:
        plan.actions.append(functools.partial(rate.set_value, saved))


def _plan_scheduler(scheduler: Any, saved: Description, plan: Plan, options: ResumeOptions) -> None:
    state = saved["state"]
    edits = rates.edits(scheduler, saved)
    if edits:
        only_base_rate = all(edit.startswith("learning_rate was ") for edit in edits)
        _report_edit(scheduler, state, _edited_settings(edits, plan, options), plan, only_base_rate)
    if edits and options.lr_on_resume == "config":
        old_base = saved["attributes"].get("base_lr")
        plan.actions.append(functools.partial(rates.move_to, scheduler, state, old_base))
        return
    plan.actions.append(functools.partial(rates.restore, scheduler, saved))
    now = rates.rate_from_code(scheduler, lambda trial: rates.restore(trial, saved))
    if now is not None and not rates.same_rate(now, state.get("last_lr", now)):
        _report_other_rate(scheduler, state, now, "function", plan)
        plan.actions.append(functools.partial(setattr, scheduler, "last_lr", now))


def _plan_bare_scheduler(scheduler: Any, state: dict[str, Any], plan: Plan) -> None:
    now = rates.rate_at(scheduler, state)
    if now is None or rates.same_rate(now, state.get("last_lr", now)):
        plan.actions.append(functools.partial(rates.restore_bare, scheduler, state))
    else:
        _report_other_rate(scheduler, state, now, "settings", plan)
        plan.actions.append(functools.partial(rates.move_to, scheduler, state))


def _edited_settings(edits: list[str], plan: Plan, options: ResumeOptions) -> str:
    in_force = _NEW_IN_FORCE if options.lr_on_resume == "config" else _SAVED_IN_FORCE
    return f"The learning rate was edited since {plan.path}: {'; '.join(edits)}. {in_force}"


def _report_other_rate(
    scheduler: Any, state: dict[str, Any], now: float, not_saved: str, plan: Plan
) -> None:
    warning = (
        f"The learning rate was edited since {plan.path}: it was {state['last_lr']:g}, and "
        f"{rates.describe(scheduler)['kind']} now gives {now:g} at that step. The new values are "
        f"in force, because the file does not hold the old schedule's {not_saved}."
    )
    _report_edit(scheduler, state, warning, plan, only_base_rate=False)


def _report_edit(
    scheduler: Any, state: dict[str, Any], warning: str, plan: Plan, only_base_rate: bool
) -> None:
    held = _held_edits.get()
    if held is None or not state.keys() >= {"last_lr", "last_epoch"}:
        plan.warnings.append(warning)
        return
    as_built = rates.copy_scheduler(scheduler)
    edit = ScheduleEdit(
        scheduler, as_built, state["last_lr"], state["last_epoch"], only_base_rate, warning
    )
    plan.actions.append(functools.partial(held.append, edit))


def _kind(description: Description) -> str:
    value = description.get("value")
    return description["kind"] if value is None else f"a constant float rate of {value:g}"


def _guess_kind(state: Any) -> str:
    """For a message only: a bare `state_dict()` does not name its class."""
    if not isinstance(state, dict):
        return "a constant float rate"
    if "LinearWarmup_LR" in state:
        return "LinearWarmup"
    if "num_bad_epochs" in state:
        return "ReduceOnPlateau"
    return "a plain scheduler (StepDecay, CosineAnnealingDecay or the like)"
