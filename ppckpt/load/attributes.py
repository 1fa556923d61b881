"""Plans the return of the plain attributes that training had changed."""

import functools
from typing import Any

from ppckpt.errors import some_of
from ppckpt.load.plan import Plan, read_state
from ppckpt.runtime.attributes import Change, baseline_of, can_be_set
from ppckpt.runtime.state import State


def plan_attributes(state: State, saved: dict[str, dict[str, Change]] | None, plan: Plan) -> None:
    """`saved` has the changes by Layer and name. It is None if the checkpoint records none."""
    fingerprints: dict[int, Any] = {}
    unused = read_state(saved or {})
    baselines, unsettable = [], []
    for prefix, layer in state.layers_by_prefix().items():
        baseline = baseline_of(layer, fingerprints)
        baselines.append(baseline)
        # In a rollback, what has changed since the save goes back to its baseline.
        if saved is not None and baseline.is_in_use:
            now = baseline.changes(layer, fingerprints)
            if now and not now.has_new_cache:  # They may describe that cache, which stays.
                plan.actions += [functools.partial(baseline.revert, layer, x) for x in now.stored]
        for name, change in unused.pop(prefix, {}).items():
            if can_be_set(layer, name):
                plan.actions.append(functools.partial(baseline.apply, layer, name, change))
            else:
                unsettable.append(prefix + name)

    def mark_in_use() -> None:
        for baseline in baselines:
            baseline.is_in_use, baseline.is_late = True, False

    plan.actions.append(mark_in_use)
    if not state.model.stages:  # Another stage has the other Layers.
        unsettable += [prefix + name for prefix in unused for name in unused[prefix]]
    if unsettable and state.trains:
        plan.warnings.append(
            f"{plan.path} holds the changed attribute {some_of(unsettable)}, which this job has "
            "no place for. It is not restored."
        )
