"""Reads optimizer state into one form, whichever program wrote it.

Our own files record whose each slot is. Other programs' files have only Paddle's generated names,
such as `linear_3.w_0_moment1_0`, and all that is inferred from those is inferred here.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.paddle_pickle import MASTER_WEIGHTS, SCHEDULER
from ppckpt.tensors import Tensor
from ppckpt.tensors.generated_names import (
    MASTER_SLOT,
    identify_slots,
    is_rate_variable,
    match_generated,
    with_new_names,
    without_rank,
)

LOOP_STATE = "state"  # The entry for what LBFGS and LookAhead keep outside slots.

_PARAMETER_NAME = re.compile(r".*?\.[wb]_\d+")


class NotAnOptimizerError(ValueError):
    """The file holds something else where an optimizer's state belongs."""


@dataclass(frozen=True)
class LiveNames:
    """The names that one of the job's optimizers uses, against which a file's are read."""

    name: str | None = None  # Its name in a dict of optimizers.
    keys: Mapping[str, str] = field(default_factory=dict)  # For each parameter's Paddle name.
    outside_model: Collection[str] = ()  # The parameters that a file's name table cannot list.
    own_entries: Collection[Any] = ()  # What its `state_dict()` holds beyond slots and the rate.


@dataclass
class SavedOptimizer:
    """One optimizer's stored state. A parameter is known by its key, such as `head.weight`."""

    # By the parameter's key and then by slot. The key is "" for slots of no parameter.
    slots: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    # All that is neither a slot nor the rate, under the job's names for the parameters.
    entries: dict[Any, Any] = field(default_factory=dict)
    scheduler_state: Any = None
    rate_variables: list[Tensor] = field(default_factory=list)  # A static Program's last rates.

    # Only our own files record the rest.
    is_recorded: bool = False
    name: str | None = None
    kind: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    trainable: set[str] = field(default_factory=set)
    tables: dict[str, str] = field(default_factory=dict)  # Where a subclass keeps each slot.
    rates: list[dict[str, Any]] | None = None  # One, or as many as a Program has.
    entry_is_tensor: list[bool] | None = None  # For each array in `entries`: was it Paddle's?


def read_optimizers(
    contents: Contents, weights: Weights, extra: str | None, live: Sequence[LiveNames]
) -> list[SavedOptimizer] | None:
    """The checkpoint's optimizers, or those of one extra, in the order of `live`.

    The result is None if it has none, and may be longer or shorter than `live`.
    """
    value = contents.extras().get(extra) if extra else contents.optimizer()
    if value is None:
        return None
    states = _as_list(value, [names.name for names in live])
    if extra:
        records = contents.rank_state(0).get("optimizers", {}).get(extra)
    else:
        records = contents.described_optimizers()
    found = []
    for index, state in enumerate(states):
        names = live[index] if index < len(live) else LiveNames()
        if records:
            found.append(_from_record(state, records[index], weights, names))
        else:
            found.append(_from_generated_names(state, weights, names))
    if not extra:
        _add_rates_and_shards(found, contents)
    return found


def trainable_on_any_rank(contents: Contents, index: int) -> set[str]:
    """The keys that an optimizer trained. In a pipeline, rank 0 records only its own stage's."""
    if not (contents.manifest and "trainable" in contents.rank_state(0)):
        return set()
    ranks = range(contents.manifest.world_size)
    return {key for rank in ranks for key in contents.rank_state(rank)["trainable"][index]}


def _as_list(value: Any, names: list[str | None]) -> list[dict[Any, Any]]:
    """A file holds one optimizer's state, a list of them, or a dict of them by name."""
    if isinstance(value, list | tuple):
        states = list(value)
    elif isinstance(value, dict) and value.keys() == set(names):
        states = [value[name] for name in names]
    elif isinstance(value, dict) and _is_dict_of_states(value):
        states = list(value.values())
    else:
        states = [value]
    if not all(isinstance(state, dict) for state in states):
        raise NotAnOptimizerError
    return states


def _is_dict_of_states(value: dict[Any, Any]) -> bool:
    """Whether each value is empty, as SGD's state is, or holds a schedule or slots."""

    def is_state(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        return not item or SCHEDULER in item or bool(_parameters_named_in(map(str, item)))

    has_own_entries = not value.keys().isdisjoint((SCHEDULER, MASTER_WEIGHTS, LOOP_STATE))
    return bool(value) and not has_own_entries and all(map(is_state, value.values()))


def _from_record(
    state: dict[Any, Any], record: dict[str, Any], weights: Weights, live: LiveNames
) -> SavedOptimizer:
    own = record.get("own", {})
    own_keys = {LOOP_STATE, *own.get("keys", ())}
    entries = {key: item for key, item in state.items() if str(key) in own_keys}
    keys = {name: without_rank(key) for name, key in record.get("parameters", {}).items()}
    saved = SavedOptimizer(
        entries=with_new_names(entries, _new_names(keys, live)),
        scheduler_state=state.get(SCHEDULER),
        is_recorded=True,
        name=record.get("name"),
        kind=record.get("kind"),
        settings=record.get("settings", {}),
        trainable=set(map(without_rank, record.get("trainable", ()))),
        tables=record.get("tables", {}),
        rates=[record["rate"]] if "rate" in record else None,
        entry_is_tensor=own.get("tensors"),
    )
    tensors, masters = _tensors_in(state), state.get(MASTER_WEIGHTS, {})
    without_parameter = {}
    for name, (key, slot) in record["slots"].items():
        if key:
            saved.slots[without_rank(key)][slot] = tensors.get(name) or masters[name]
        else:
            without_parameter[name] = tensors[name]
    if without_parameter:
        _add_slots(saved, without_parameter, _name_table(weights))
    return saved


def _from_generated_names(
    state: dict[Any, Any], weights: Weights, live: LiveNames
) -> SavedOptimizer:
    tensors = _tensors_in(state)
    keys = _name_table(weights)
    keys = _keys_beyond_table(tensors, keys, weights, live) | keys
    saved = SavedOptimizer(scheduler_state=state.get(SCHEDULER))

    variables = weights.tensors | tensors
    rate_names = sorted(filter(is_rate_variable, variables), key=lambda name: (len(name), name))
    saved.rate_variables = [variables[name] for name in rate_names]

    new_names = _new_names(keys, live)
    slots, entries = {}, {}
    for name, item in state.items():
        if name in (SCHEDULER, MASTER_WEIGHTS) or name in rate_names:
            continue
        if isinstance(item, Tensor) and not _is_own_entry(name, new_names, live):
            slots[str(name)] = item
        else:
            entries[name] = item
    saved.entries = with_new_names(entries, new_names)
    _add_slots(saved, slots, keys)
    for parameter, tensor in state.get(MASTER_WEIGHTS, {}).items():
        saved.slots[keys.get(parameter, parameter)][MASTER_SLOT] = tensor
    return saved


def _is_own_entry(name: Any, new_names: dict[str, str], live: LiveNames) -> bool:
    if not live.own_entries:
        return False
    (new_name,) = with_new_names({name: None}, new_names)
    return new_name in live.own_entries


def _tensors_in(state: dict[Any, Any]) -> dict[str, Tensor]:
    return {str(name): item for name, item in state.items() if isinstance(item, Tensor)}


def _name_table(weights: Weights) -> dict[str, str]:
    """The key for each Paddle name in the file. A tied weight has the first of its keys."""
    return {weights.names.get(key, key): without_rank(key) for key in reversed(weights.tensors)}


def _keys_beyond_table(
    tensors: dict[str, Tensor], table: dict[str, str], weights: Weights, live: LiveNames
) -> dict[str, str]:
    """Pair the parameters that the name table lacks with the job's, in the order of creation."""
    has_table = bool(weights.names) or weights.by_variable
    wanted = live.outside_model if has_table else [name for name in live.keys if name]
    if not wanted:
        return {}
    stored = _parameters_named_in(tensors) - table.keys()
    pairs = match_generated(stored, wanted)
    same_names = {name: live.keys[name] for name in wanted if name not in pairs}
    return same_names | {old_name: live.keys[name] for name, old_name in pairs.items()}


def _parameters_named_in(slot_names: Iterable[str]) -> set[str]:
    return {found[0] for found in map(_PARAMETER_NAME.match, slot_names) if found}


def _new_names(saved_keys: dict[str, str], live: LiveNames) -> dict[str, str]:
    """Map each parameter's Paddle name in the file to its name in the job."""
    if not saved_keys:
        return {}
    names = {key: name for name, key in live.keys.items() if name}
    return {old_name: names[key] for old_name, key in saved_keys.items() if key in names}


def _add_slots(saved: SavedOptimizer, tensors: dict[str, Tensor], keys: dict[str, str]) -> None:
    for name, (parameter, slot) in identify_slots(tensors, keys).items():
        saved.slots[keys.get(parameter, "")][slot] = tensors[name]


def _add_rates_and_shards(optimizers: list[SavedOptimizer], contents: Contents) -> None:
    """Add what our own checkpoints keep in the ranks' files."""
    rates = contents.rank_state(0).get("rates")
    if rates is not None:
        for index, saved in enumerate(optimizers):
            saved.rates = rates if len(optimizers) == 1 else [rates[index]]
    for entry, tensor in contents.sharded("optimizer"):
        _, index, key, slot = entry.key
        optimizers[index].slots[key][slot] = tensor
