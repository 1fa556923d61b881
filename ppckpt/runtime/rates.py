"""Learning rates, be they schedulers or plain numbers.

Paddle's `state_dict()` leaves out a scheduler's settings and, for some, part of its position. So
every plain attribute is recorded too.
"""

import copy
import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle.optimizer import lr as schedulers

from ppckpt.runtime.live import LiveTensor, is_paddle_tensor
from ppckpt.runtime.model import Model

Description = dict[str, Any]

_NOT_STATE = {"keys", "verbose", "_var_name"}
_RESTART_POSITION = {"T_cur", "T_i"}


@dataclass
class Rate:
    """A learning rate: either a `scheduler`, or a constant `value` and the call that sets it."""

    scheduler: Any = None
    value: float | None = None
    set_value: Callable[[float], object] | None = None

    def describe(self) -> Description:
        if self.scheduler is None:
            return {"kind": "a constant rate", "value": self.value}
        return {**describe(self.scheduler), "state": self.scheduler.state_dict()}


def is_scheduler(value: Any) -> bool:
    return isinstance(value, schedulers.LRScheduler)


def optimizer_rate(optimizer: Any) -> Rate:
    rate = optimizer._learning_rate
    if is_scheduler(rate):
        return Rate(rate)
    return Rate(None, float(rate), optimizer.set_lr)


def program_rates(program: Any, model: Model) -> list[Rate]:
    """One Rate for each of a Program's rate variables."""
    scheduler = getattr(program, "lr_scheduler", None)
    rates = []
    for name, variable in model.rates.items():
        if scheduler is not None and scheduler._var_name == name:
            rates.append(Rate(scheduler))
        else:
            rates.append(_variable_rate(variable))
    return rates


def _variable_rate(variable: LiveTensor) -> Rate:
    values = variable.source().copy()

    def set_value(value: float) -> None:
        variable.assign(np.full_like(values, value))

    return Rate(None, float(values.item()), set_value)


def _inner(scheduler: Any) -> Iterator[tuple[str, Any]]:
    """The schedulers directly inside this one, as LinearWarmup holds one, by attribute."""
    for name, value in vars(scheduler).items():
        if is_scheduler(value):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{i}]", v) for i, v in enumerate(value) if is_scheduler(v))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)


def describe(scheduler: Any) -> Description:
    """A scheduler's kind and plain attributes, and the same for those inside it."""
    inner = {name: describe(value) for name, value in _inner(scheduler)}
    kinds = ", ".join(description["kind"] for description in inner.values())
    attributes = {
        name: value.item() if is_paddle_tensor(value) and value.size == 1 else value
        for name, value in vars(scheduler).items()
        if name not in _NOT_STATE
    }
    return {
        "kind": type(scheduler).__name__ + (f"({kinds})" if kinds else ""),
        "attributes": {name: value for name, value in attributes.items() if _is_plain(value)},
        "inner": inner,
    }


def edits(scheduler: Any, saved: Description) -> list[str]:
    """A phrase for each setting that differs from the saved one."""
    position = {*scheduler.state_dict(), *_RESTART_POSITION}
    now = describe(scheduler)["attributes"]
    found = [
        f"{'learning_rate' if name == 'base_lr' else name} was {value} and is now {now[name]}"
        for name, value in saved["attributes"].items()
        if name in now and name not in position and now[name] != value
    ]
    for name, inner in _inner(scheduler):
        found += edits(inner, saved["inner"][name])
    return found


def restore(scheduler: Any, saved: Description) -> None:
    """Take the saved settings and position."""
    if "state" in saved:
        _set_state(scheduler, saved["state"])
    vars(scheduler).update({k: v for k, v in saved["attributes"].items() if k in vars(scheduler)})
    for name, inner in _inner(scheduler):
        restore(inner, saved["inner"][name])


def move_to(scheduler: Any, state: dict[str, Any], old_base: float | None = None) -> None:
    """Keep the scheduler's own settings, and take only the saved position."""
    if isinstance(scheduler, schedulers.OneCycleLR):  # It raises past its end.
        state = {**state, "last_epoch": min(state["last_epoch"], scheduler.total_steps)}
    if isinstance(scheduler, schedulers.ReduceOnPlateau):
        scheduler.set_state_dict(state)
        scheduler.last_lr *= scheduler.base_lr / old_base if old_base else 1
    elif all(map(_can_jump, _family(scheduler))):
        scheduler.step(state["last_epoch"])
        _find_restart(scheduler)
    else:
        if scheduler.last_epoch > state["last_epoch"]:
            scheduler.step(0)
        for _ in range(state["last_epoch"] - scheduler.last_epoch):
            scheduler.step()


def _family(scheduler: Any) -> list[Any]:
    """The scheduler and all that are inside it, at any depth."""
    return [scheduler, *(member for _, inner in _inner(scheduler) for member in _family(inner))]


def _can_jump(scheduler: Any) -> bool:
    """Whether its rate follows from the step alone, and not from the rate before."""
    built_in = type(scheduler).__module__ == schedulers.__name__
    return built_in and not isinstance(scheduler, schedulers.LinearLR | schedulers.ReduceOnPlateau)


def fits(scheduler: Any, state: Any) -> bool:
    """Whether a bare `state_dict()` can be this scheduler's."""

    def same_keys(ours: Any, theirs: Any) -> bool:
        if not isinstance(ours, dict):
            return isinstance(theirs, numbers.Real) or not isinstance(ours, numbers.Real)
        return (
            isinstance(theirs, dict)
            and ours.keys() == theirs.keys()
            and all(same_keys(value, theirs[key]) for key, value in ours.items())
        )

    return same_keys(scheduler.state_dict(), state)


def rate_at(scheduler: Any, state: dict[str, Any]) -> float | None:
    """The rate that the scheduler's settings give at a saved position, if they decide it."""
    if not all(map(_can_jump, _family(scheduler))):
        return rate_from_code(scheduler, lambda trial: restore_bare(trial, state))
    trial = copy_scheduler(scheduler)
    move_to(trial, state)
    return float(trial.last_lr)


def rate_from_code(scheduler: Any, restore_into: Callable[[Any], object]) -> float | None:
    """The rate that the user's function or subclass gives at a saved position.

    A checkpoint cannot hold code, so only this rate can show that it was edited. The result is
    None if no code of the user's is involved, or if the position alone does not decide the rate.
    """
    family = _family(scheduler)
    steps_as_usual = all(each.step.__module__ == schedulers.__name__ for each in family)
    if not (steps_as_usual and any(map(_has_users_code, family))):
        return None
    trial, found = copy_scheduler(scheduler), set()
    try:
        restore_into(trial)
        # A rate that is computed from the one before, or from a count of calls, varies here.
        for previous_rate in (trial.last_lr, 0.0, 2 * trial.last_lr + 1):
            for each in _family(trial):
                each.last_lr = previous_rate
            found.add(float(trial.get_lr()))
    except Exception:  # The user's code need not expect such a call.
        return None
    return found.pop() if len(found) == 1 else None


def _has_users_code(scheduler: Any) -> bool:
    functions = [v for v in vars(scheduler).values() if callable(v) and not is_scheduler(v)]
    return bool(functions) or type(scheduler).__module__ != schedulers.__name__


def copy_scheduler(value: Any) -> Any:
    """Copy a scheduler and those inside it. A deep copy might take a whole model along."""
    if type(value) in (list, tuple):
        return type(value)(map(copy_scheduler, value))
    if not is_scheduler(value):
        return value.copy() if type(value) is dict else value
    trial = copy.copy(value)
    vars(trial).update({name: copy_scheduler(item) for name, item in vars(value).items()})
    trial.verbose = False
    return trial


def restore_bare(scheduler: Any, state: dict[str, Any]) -> None:
    """Take the position in a `state_dict()` that another program saved."""
    _set_state(scheduler, state)
    _find_restart(scheduler)


def _set_state(scheduler: Any, state: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        # LinearWarmup says this of its own state.
        warnings.filterwarnings("ignore", "There are some unused values in state_dict")
        scheduler.set_state_dict(state)


def _find_restart(scheduler: Any) -> None:
    """Work out the current cycle, which CosineAnnealingWarmRestarts does not save."""
    if isinstance(scheduler, schedulers.CosineAnnealingWarmRestarts):
        position, period = scheduler.last_epoch, scheduler.T_0
        while position >= period and scheduler.T_mult > 1:
            position, period = position - period, period * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = position % period, period


def same_rate(first: float, second: float) -> bool:
    # A static graph holds its rate in float32.
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-12)
