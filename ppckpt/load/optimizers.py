"""Fits each SavedOptimizer to the job's optimizer, by the keys of their parameters."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ppckpt.errors import MismatchError, some_of
from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.saved_optimizer import (
    LOOP_STATE,
    LiveNames,
    NotAnOptimizerError,
    SavedOptimizer,
    read_optimizers,
    trainable_on_any_rank,
)
from ppckpt.load.plan import FINE_TUNE, Misfit, Plan, check_loaded, fitted, read_state
from ppckpt.load.rates import RESTART, plan_bare_rate, plan_rate
from ppckpt.load.request import ResumeOptions
from ppckpt.load.split_models import Completion
from ppckpt.projects import layouts
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.optimizers import DygraphOptimizer, Optimizer, Slot
from ppckpt.runtime.parallel.sharding import FUSED_BUFFER
from ppckpt.runtime.rates import Rate
from ppckpt.runtime.state import State, display_key, parameter_key
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import TensorKey
from ppckpt.tensors.trees import leaves, materialize

_IF_FROZEN = (
    "If layers were frozen or unfrozen on purpose, name them in Global.fresh_state (or "
    f"fresh_state=), and their optimizer state starts afresh. {FINE_TUNE}"
)


@dataclass
class MatchedWeights:
    """How the job's tensors were paired with the saved ones. Optimizers and extras follow it."""

    saved: Weights
    completion: Completion
    # For each of the job's tensors, the key by which the saved optimizer state knows it.
    keys: dict[TensorKey, str] = field(default_factory=dict)
    fresh: set[TensorKey] = field(default_factory=set)  # Those that are not restored.
    elsewhere: set[str] = field(default_factory=set)  # Saved keys that have no tensor here.
    layers: set[str] = field(default_factory=set)  # The Layers among the extras that were found.

    def new_names(self, state: State) -> dict[str, str]:
        """Map each weight's Paddle name in the file to its name in the job."""
        old_names = self.saved.names
        return {
            old_names[saved_key]: state.tensors[key].name
            for key, saved_key in self.keys.items()
            if saved_key in old_names
        }


def plan_optimizers(
    state: State, contents: Contents, matched: MatchedWeights, plan: Plan, options: ResumeOptions
) -> None:
    """Add every optimizer's slots, other entries and rate to the plan, or raise MismatchError."""
    keys = [_parameter_keys(state, optimizer, matched) for optimizer in state.optimizers]
    saved = _read_all(state, contents, matched.saved, keys, plan, options)
    for index in saved:
        _follow_ties(state, matched, saved[index], keys[index])
    planners = [
        _OptimizerPlanner(state, index, keys[index], saved[index], matched, plan, options)
        for index in sorted(saved)
    ]
    for planner in planners:
        planner.plan(functools.partial(trainable_on_any_rank, contents))
    plan.raise_problems("this optimizer")
    for planner in planners:
        planner.report_unmatched()
    plan.raise_problems("this optimizer", _IF_FROZEN)
    _plan_rates(state, saved, plan, options)


def _parameter_keys(state: State, optimizer: Optimizer, matched: MatchedWeights) -> dict[str, str]:
    """Map each parameter's Paddle name to the key by which the checkpoint knows it."""

    def saved_key(key: TensorKey) -> str:
        return without_rank(matched.keys.get(key) or parameter_key(key))

    return state.parameter_keys(optimizer, saved_key)


def _follow_ties(
    state: State, matched: MatchedWeights, saved: SavedOptimizer, keys: dict[str, str]
) -> None:
    """A tied parameter's slots may be stored under any one of its keys."""
    stored_keys, variables = matched.completion.stored_keys, matched.saved.names
    tied_across_stages = set(state.tied_keys().values())
    for key, live in state.model.weights.items():
        if live.name in keys and key in stored_keys and stored_keys[key] in saved.slots:
            keys[live.name] = stored_keys[key]
        if live.name not in keys or keys[live.name] in saved.slots:
            continue
        candidates = [without_rank(matched.keys.get(("weights", key), key))]
        if key in tied_across_stages and key in variables:  # Its other keys are on other stages.
            candidates += [other for other in variables if variables[other] == variables[key]]
        keys[live.name] = next(filter(saved.slots.__contains__, candidates), keys[live.name])


def _read_all(
    state: State,
    contents: Contents,
    weights: Weights,
    keys: list[dict[str, str]],
    plan: Plan,
    options: ResumeOptions,
) -> dict[int, SavedOptimizer]:
    """The saved state by each optimizer's index in the job. An extra may have none."""
    indices_by_extra: dict[str | None, list[int]] = defaultdict(list)
    for index, optimizer in enumerate(state.optimizers):
        indices_by_extra[optimizer.extra].append(index)
    found: dict[int, SavedOptimizer] = {}
    for extra, indices in indices_by_extra.items():
        live = [_live_names(state, state.optimizers[index], keys[index]) for index in indices]
        try:
            saved = read_optimizers(contents, weights, extra, live)
        except NotAnOptimizerError:
            raise MismatchError(f"{plan.path} holds no optimizer's state. {FINE_TUNE}") from None
        if saved is not None:
            _check_count_and_names(saved, live, plan)
            found.update(zip(indices, saved))
        elif not extra:
            raise MismatchError(
                f"{plan.path} has no optimizer state ({layouts.OPTIMIZER}), so training cannot "
                f"resume from it. {FINE_TUNE}"
            )
        else:
            if contents.rank_state(0) and not options.may_start_fresh(extra):
                plan.problems.append(f"{extra}  is not in the file; see Global.fresh_state")
            plan.warnings.append(f"{plan.path} lacks {extra}, which starts afresh.")
    plan.raise_problems("these optimizers")
    return found


def _live_names(state: State, optimizer: Optimizer, keys: dict[str, str]) -> LiveNames:
    outside_model = []
    if optimizer.extra:
        in_model = {name for name, key in state.owners.items() if key[0] == "weights"}
        outside_model = [name for name in optimizer.parameters if name not in in_model]
    return LiveNames(optimizer.name, keys, outside_model, optimizer.own_state().keys())


def _check_count_and_names(saved: list[SavedOptimizer], live: list[LiveNames], plan: Plan) -> None:
    saved_names, names = [each.name for each in saved], [each.name for each in live]
    if len(saved) != len(live):
        plan.problems.append(f"{len(saved)} optimizers in the file, {len(live)} here")
    elif len(live) > 1 and any(saved_names) and saved_names != names:
        here = some_of(names) if any(names) else "a list"
        plan.problems.append(f"the optimizers {some_of(saved_names)} in the file, {here} here")


def _plan_rates(
    state: State, saved: dict[int, SavedOptimizer], plan: Plan, options: ResumeOptions
) -> None:
    rates = state.rates()
    if options.lr_on_resume == "restart":
        if rates:
            plan.warnings.append(
                f"The learning rate of {plan.path} is not restored: lr_on_resume is restart. "
                "Remove that setting once the new schedule has been saved."
            )
        return
    for index, optimizer in saved.items():
        # A Program counts as one optimizer, however many rates it has.
        own_rates = [rates[index]] if state.program is None else rates
        _plan_rates_of(optimizer, own_rates, plan, options)
    plan.raise_problems("this learning rate schedule", RESTART)


def _plan_rates_of(
    saved: SavedOptimizer, rates: list[Rate], plan: Plan, options: ResumeOptions
) -> None:
    if saved.rates is None:
        values = [float(variable.read().item()) for variable in saved.rate_variables]
        for index, rate in enumerate(rates):
            value = values[index] if index < len(values) else None
            plan_bare_rate(rate, materialize(saved.scheduler_state), value, plan, options)
    elif rates and len(saved.rates) != len(rates):
        plan.problems.append(f"{len(saved.rates)} rates in the file, {len(rates)} here")
    else:
        for rate, description in zip(rates, saved.rates):
            plan_rate(rate, materialize(description), plan, options)


class _OptimizerPlanner:
    """Plans one optimizer's slots and other entries.

    A `name` is a parameter's Paddle name in the job, and a `key` is what the checkpoint calls it.
    """

    def __init__(
        self,
        state: State,
        index: int,
        keys: dict[str, str],
        saved: SavedOptimizer,
        matched: MatchedWeights,
        plan: Plan,
        options: ResumeOptions,
    ) -> None:
        self._state, self._index, self._optimizer = state, index, state.optimizers[index]
        self._keys, self._saved, self._matched = keys, saved, matched
        self._plan, self._options = plan, options
        self._was_trainable = set(saved.trainable)
        # For `report_unmatched`: parameters with state on one side only, unless excused.
        self._only_in_job: list[str] = []
        self._only_in_file: list[str] = []
        self._excused: list[str] = []
        self._new_slots: list[tuple[str, Slot, LiveTensor]] = []
        self._slots_to_reset: list[Slot] = []
        self._names_without_state: set[str] = set()

    def plan(self, trainable_elsewhere: Callable[[int], set[str]]) -> None:
        """`trainable_elsewhere` opens every rank's file, so it is called only if need be."""
        optimizer, saved = self._optimizer, self._saved
        if problem := self._other_kind() or self._other_fused_buffers():
            self._plan.problems.append(problem)
            return
        expected = self._expected_slots()
        trainable = set(optimizer.trainable)
        if any(self._keys[name] not in saved.slots for name in trainable & expected.keys()):
            self._was_trainable |= trainable_elsewhere(self._index)
        for name, slots in expected.items():
            self._plan_parameter(name, slots, name in trainable)
        if self._state.trains:
            self._note_unused_slots(expected)
        self._warn_of_edits()
        if isinstance(optimizer, DygraphOptimizer):
            self._plan_installation(optimizer)
            self._plan_entries(optimizer)

    def report_unmatched(self) -> None:
        """Report the parameters that have state only in the job, or only in the file."""
        plan, saved = self._plan, self._saved
        if self._excused:
            plan.warnings.append(
                f"As fresh_state allows, the optimizer state of {some_of(self._excused)} is not "
                f"restored from {plan.path}."
            )
        # Another program's file does not tell a frozen layer from one that had no gradient yet.
        may_be_idle = bool(saved.slots) and not saved.is_recorded and not self._only_in_file
        if self._only_in_job and may_be_idle and (self._options.drop_in or self._optimizer.extra):
            plan.warnings.append(
                f"{plan.path} has no optimizer state for {some_of(self._only_in_job)}, as for "
                "layers that never had a gradient. Theirs starts afresh."
            )
            return
        for key in self._only_in_job:
            plan.problems.append(f"{key}  has no optimizer state in the file")
        for key in self._only_in_file:
            plan.problems.append(f"{key}  has state in the file, and is not trained")

    def _other_kind(self) -> str | None:
        saved, here = self._saved.kind, self._optimizer.kind
        return f"{saved} in the file, {here} here" if saved and here and saved != here else None

    def _other_fused_buffers(self) -> str | None:
        """Slots of fused buffers fit only the same buffers, and the others fit none."""
        here = self._fused_layout()
        for key, slots in self._saved.slots.items():
            stored = None
            if key.startswith(FUSED_BUFFER):
                stored = getattr(next(iter(slots.values())), "fixed_layout", None)
            if stored != here:
                usual = "for each parameter"
                return (
                    f"the slots are kept {stored or usual} in the file, and {here or usual} here. "
                    "Fused buffers fit no other layout, so resume on the one that saved them"
                )
        return None

    def _fused_layout(self) -> str | None:
        return next(
            (each.buffer.layout for each in self._optimizer.trained.values() if each.buffer), None
        )

    def _expected_slots(self) -> dict[str, dict[str, Slot]]:
        """The slots that this rank needs, by parameter and then by slot."""
        optimizer, saved = self._optimizer, self._saved
        with_state = {name for name, key in self._keys.items() if key in saved.slots}
        needed = {*optimizer.trainable, *optimizer.having_slots(), *with_state}
        needed -= optimizer.elsewhere
        names = [name for name in optimizer.parameters if name in needed]
        expected: dict[str, dict[str, Slot]] = defaultdict(dict)
        for (name, slot), spec in optimizer.expected(names).items():
            expected[name][slot] = spec
        if saved.tables and isinstance(optimizer, DygraphOptimizer):
            for name in names:
                for slot, tensor in saved.slots.get(self._keys[name], {}).items():
                    if slot in saved.tables and slot not in expected[name]:
                        expected[name][slot] = optimizer.late_slot(name, saved.tables[slot], tensor)
        return expected

    def _plan_parameter(self, name: str, slots: dict[str, Slot], is_trainable: bool) -> None:
        key, owner = self._keys[name], self._state.owners.get(name)
        stored = self._saved.slots.get(key)
        title = display_key(owner) if owner else name or "(the program)"
        if not stored or owner in self._matched.fresh:
            # Paddle makes slots at a parameter's first gradient, so none may have existed yet.
            had_no_gradient = bool(name) and not stored and key in self._was_trainable
            if is_trainable and not had_no_gradient:
                is_excused = self._options.may_start_fresh(title)
                (self._excused if is_excused else self._only_in_job).append(title)
            self._slots_to_reset += slots.values()
            self._names_without_state.add(name)
            return
        if slots.keys() - stored.keys() or (self._state.trains and stored.keys() - slots.keys()):
            self._plan.problems.append(
                f"{title}  has {', '.join(sorted(stored))} in the file, "
                f"and needs {', '.join(sorted(slots))}"
            )
            return
        for slot, spec in slots.items():
            live = spec.live or spec.allocate()
            live.share = self._state.slot_share(self._optimizer, name, slot, live)
            tensor = stored[slot]
            if owner:
                tensor = self._matched.completion.tensor(tensor, self._state.tensors[owner])
            part = fitted(tensor, live, title)
            if isinstance(part, Misfit):
                self._plan.problems.append(
                    f"{title}'s {slot}  {part.in_file} in the file, {part.in_model} in the model"
                )
                continue
            self._plan.copies[live] = part
            if spec.live is None:
                self._new_slots.append((name, spec, live))

    def _note_unused_slots(self, expected: dict[str, dict[str, Slot]]) -> None:
        """Note the saved slots that neither this rank nor another takes."""
        if self._fused_layout():  # The other ranks' buffers are not known here.
            return
        taken = {self._keys[name] for name in (*expected, *self._optimizer.elsewhere)}
        for key in sorted(self._saved.slots.keys() - taken - self._matched.elsewhere):
            slots = some_of(sorted(self._saved.slots[key]))
            if not expected:
                self._plan.problems.append(f"{key}  has {slots} in the file, and needs none")
            elif self._options.may_start_fresh(key):
                self._excused.append(key or slots)
            else:
                self._only_in_file.append(key or slots)

    def _warn_of_edits(self) -> None:
        now = self._optimizer.settings()
        edits = [
            f"{name} was {before} and is now {now[name]}"
            for name, before in self._saved.settings.items()
            if now.get(name, before) != before
        ]
        if edits:
            self._plan.warnings.append(
                f"The optimizer was edited since {self._plan.path}: {some_of(edits, 8, '; ')}. The "
                "new values are in force."
            )

    def _plan_installation(self, optimizer: DygraphOptimizer) -> None:
        """Hand the optimizer its new slots, and reset those that the file lacks."""
        plan, saved, keys = self._plan, self._saved, self._keys
        if self._names_without_state:
            plan.add_masters(self._state, optimizer, self._names_without_state)
        plan.actions.append(functools.partial(optimizer.reset, self._slots_to_reset))
        plan.actions.append(functools.partial(optimizer.install, self._new_slots))
        if saved.is_recorded and optimizer.has_own_state_dict:
            frozen_keys = saved.slots.keys() - self._was_trainable
            frozen = [name for name in optimizer.trainable if keys[name] in frozen_keys]
            plan.actions.append(functools.partial(optimizer.freeze_pruned, frozen))

    def _plan_entries(self, optimizer: DygraphOptimizer) -> None:
        """Plan what the optimizer keeps outside its slots."""
        entries, loop_state = dict(self._saved.entries), {}
        if optimizer.takes_loop_state and isinstance(entries.get(LOOP_STATE), dict):
            loop_state = read_state(entries.pop(LOOP_STATE), lambda: True)
        self._plan.actions.append(functools.partial(optimizer.set_loop_state, loop_state))
        is_tensor = iter(self._saved.entry_is_tensor or ())
        entries = read_state(entries, lambda: next(is_tensor, True))
        self._report_missing_entries(optimizer, entries)
        if entries:
            self._plan_own_load(optimizer, entries)

    def _report_missing_entries(self, optimizer: Optimizer, entries: dict[Any, Any]) -> None:
        plan = self._plan
        missing = [
            str(key)
            for key, value in optimizer.own_state().items()
            if key not in entries and any(leaves(value))
        ]
        if missing:
            if self._must_match(missing):
                plan.problems.append(f"{some_of(missing)}  only in {optimizer.kind}'s state_dict()")
            plan.warnings.append(f"{plan.path} lacks the optimizer's {some_of(missing)}.")

    def _plan_own_load(self, optimizer: DygraphOptimizer, entries: dict[Any, Any]) -> None:
        plan, load = self._plan, optimizer.own_loader()
        if load:

            def load_and_check(value: dict[Any, Any]) -> None:
                load(value)
                if value is entries:  # Not when it is undone.
                    check_loaded(optimizer.own_state(), entries)

            name = f"the set_state_dict of {optimizer.kind}"
            plan.add_own_load(name, optimizer.own_state, load_and_check, entries)
        elif self._must_match(list(map(str, entries))):
            plan.problems.append(f"{some_of(entries)}  only in the file's optimizer")
        else:
            plan.warnings.append(
                f"{optimizer.kind} has no use for {plan.path}'s {some_of(entries)}."
            )

    def _must_match(self, entries: list[str]) -> bool:
        """Only our own files say that they hold all the entries that the optimizer had."""
        lists_entries = self._saved.entry_is_tensor is not None
        return lists_entries and not all(map(self._options.may_start_fresh, entries))
