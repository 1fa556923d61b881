"""An optimizer's state, by parameter and slot name. It uses the optimizer's private API."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any

import paddle

from ppckpt.formats.paddle_pickle import MASTER_WEIGHTS, SCHEDULER
from ppckpt.runtime.hyperparameters import hyperparameters
from ppckpt.runtime.live import LiveTensor, ScopeTensor, is_paddle_tensor, paddle_dtype_name
from ppckpt.runtime.model import Model
from ppckpt.runtime.parallel import auto_parallel
from ppckpt.runtime.parallel.group_sharded import SLICE
from ppckpt.runtime.parallel.shares import Trained, is_a
from ppckpt.runtime.wrappers import Wrapped, overrides, parameters_of
from ppckpt.tensors import Shape, Tensor
from ppckpt.tensors.generated_names import MASTER_SLOT, identify_slots, plain_slots

SlotId = tuple[str, str]  # A parameter's Paddle name ("" for none), and the slot.

_Base = paddle.optimizer.Optimizer


@dataclass(slots=True)
class Slot:
    """A slot that an optimizer has, or would create at its next step."""

    dtype: str
    shape: Shape
    live: LiveTensor | None
    name: str = ""
    table: str = ""  # Of Paddle's tables of slots, the one that it belongs in, and its key there.
    key: str = ""
    fill: float | None = None  # Its first value. A master weight's is its parameter's.
    on_cpu: bool = False
    place: Callable[[Any], Any] | None = None  # Splits a new tensor over a mesh of ranks.

    def allocate(self) -> LiveTensor:
        """Make the slot's tensor. It is left unfilled, since a restore overwrites all of it."""
        tensor = paddle.empty(list(self.shape), self.dtype)
        tensor = tensor.cpu() if self.on_cpu else tensor
        tensor = self.place(tensor) if self.place else tensor
        tensor.name, tensor.persistable = self.name, True
        return LiveTensor(tensor)


class Optimizer:
    """The optimizer variables of a static Program, whichever optimizers made them."""

    name: str | None = None  # Its name in a dict of optimizers.
    extra: str | None = None  # Its name among the extras.
    trained: Mapping[str, Trained] = MappingProxyType({})  # By parameter, if it is sharded.
    elsewhere: Set[str] = frozenset()  # The parameters whose slots only other ranks have.
    splits_slots = False

    def __init__(self, model: Model, optimizers: list[Wrapped]) -> None:
        self._optimizers = [each.optimizer for each in optimizers]
        self.kind = "+".join(type(each).__name__ for each in self._optimizers) or None
        self._variables = identify_slots(model.optimizer_variables, model.weights)
        self.parameters = list(dict.fromkeys(name for name, _ in self._variables.values()))
        self.trainable = self.parameters

    @functools.cached_property
    def slots(self) -> dict[SlotId, LiveTensor]:
        """Every slot that has a value."""
        return {slot: ScopeTensor(name, False) for name, slot in self._variables.items()}

    def expected(self, parameters: Iterable[str]) -> dict[SlotId, Slot]:
        """The slots that these parameters need. The optimizer does not change."""
        return {slot: Slot(live.dtype, live.shape, live) for slot, live in self.slots.items()}

    def having_slots(self) -> set[str]:
        """The names of the parameters that have slots already."""
        return set(self.parameters)

    def abandoned_names(self) -> set[str]:
        """The names that still have slots, though no step will use those again."""
        return set()

    def own_state(self) -> dict[Any, Any]:
        """What a `state_dict()` of its own holds beyond the slots and the rate."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Its hyperparameters, but for the rate."""
        return {k: v for each in self._optimizers for k, v in hyperparameters(each).items()}


class DygraphOptimizer(Optimizer):
    """One real optimizer in dygraph mode, inside whatever wraps it.

    Attributes:
        real: Paddle's optimizer itself.
        tensors: Its parameters, by their Paddle names.
        is_custom: Its class is not one of Paddle's.
        takes_loop_state: It counts or searches outside its slots, as LookAhead and LBFGS do.
    """

    def __init__(self, wrapped: Wrapped, trained: Mapping[str, Trained] | None = None) -> None:
        self.real = real = wrapped.optimizer
        self.kind = type(real).__name__
        self._optimizers = [real]
        # Its `state_dict()` and `set_state_dict()` speak for the whole chain of wrappers.
        self._outer = next(filter(_has_own_state_dict, (*wrapped.wrappers, real)), None)
        self.has_own_state_dict = self._outer is not None
        self.takes_loop_state = isinstance(getattr(real, "state", None), dict) or hasattr(
            real, "_global_step_var"
        )
        self.is_custom = not type(real).__module__.startswith("paddle.")
        auto_wrappers = (each for each in wrapped.wrappers if is_a(each, "_ShardOptimizer"))
        self.auto_wrapper = next(auto_wrappers, None)  # Auto parallel's, if it has one.
        self.splits_slots = trained is not None or auto_parallel.splits_slots(self.auto_wrapper)
        if trained is None:
            self.tensors = {parameter.name: parameter for parameter in parameters_of(real)}
            self.elsewhere = auto_parallel.off_this_rank(self.tensors)
        else:
            self.trained = trained
            self.tensors = {name: each.parameter for name, each in trained.items()}
            self.elsewhere = {name for name, each in trained.items() if each.stepped is None}
        self.parameters = list(self.tensors)
        self.trainable = [name for name, p in self.tensors.items() if not p.stop_gradient]

    @functools.cached_property
    def slots(self) -> dict[SlotId, LiveTensor]:
        """Every slot that has a value, also those that `set_state_dict` left waiting."""
        real, slots = self.real, {}
        owners = {}  # The parameter's name for each master weight's, under which its slots are.
        for name, master in self._masters().items():
            owners[master.name] = name
            slots[name, MASTER_SLOT] = LiveTensor(master)
        for table, plain in self.table_names().items():
            for name, tensor in real._accumulators[table].items():
                slots[owners.get(name, name), plain] = live = LiveTensor(tensor)
                if not live.name.startswith(name):  # A step replaced it with an unnamed result.
                    live.name = f"{name}_{table}_0"
        if real._accumulators_holder:
            for slot, live in self._waiting_slots({x.name for x in slots.values()}).items():
                slots.setdefault(slot, live)
        if self.trained:
            for live in slots.values():
                live.name = live.name.removeprefix(SLICE)
            slots = {(name.removeprefix(SLICE), s): live for (name, s), live in slots.items()}
        return {slot: live for slot, live in slots.items() if slot[0] not in self.elsewhere}

    def _waiting_slots(self, existing: set[str]) -> dict[SlotId, LiveTensor]:
        """What `set_state_dict` holds until a step creates the slots."""
        # Paddle keeps there too what it has already copied into slots, and what a `state_dict()`
        # of the optimizer's own adds.
        waiting = {
            name: value
            for name, value in self.real._accumulators_holder.items()
            if name not in existing and hasattr(value, "shape")
        }
        names = waiting.keys() - self.own_state().keys() if waiting else set()
        slots = {}
        for name, slot in identify_slots(names, self.tensors).items():
            value = waiting[name]
            slots[slot] = LiveTensor(value if is_paddle_tensor(value) else paddle.to_tensor(value))
            slots[slot].name = name
        return slots

    def _stepped(self, names: Iterable[str]) -> list[Any]:
        """The tensors that the optimizer steps on this rank. A sharded one may step slices."""
        if not self.trained:
            return [self.tensors[name] for name in names if name not in self.elsewhere]
        return [make() for name in names if (make := self.trained[name].stepped)]

    def table_names(self, tables: Iterable[str] | None = None) -> dict[str, str]:
        """The slot's name for each of Paddle's tables, whatever the optimizer was named."""
        tables = self.real._accumulators if tables is None else tables
        prefix = f"{self.real._name}_" if self.real._name else ""
        plain = plain_slots({table.removeprefix(prefix) for table in tables})
        return {table: plain[table.removeprefix(prefix)] for table in tables}

    def having_slots(self) -> set[str]:
        return {name.removeprefix(SLICE) for table in self.tables() for name in table}

    def abandoned_names(self) -> set[str]:
        """On Paddle 2, `weight.data = other` renames the parameter, which leaves its slots."""
        steps_by_name = self.real._append_optimize_op.__module__.startswith("paddle.")
        if self.trained or not steps_by_name:
            return set()
        return {name for name, _ in self.slots} - self.tensors.keys() - {""}

    def tables(self) -> list[dict[str, Any]]:
        """Paddle's tables of master weights and of slots, each by the parameter's name."""
        return [self._masters(), *self.real._accumulators.values()]

    def expected(self, parameters: Iterable[str]) -> dict[SlotId, Slot]:
        probe = _Probe(self)
        probe.optimizer._create_accumulators(_block(), self._stepped(parameters))
        names = self.table_names({*probe.optimizer._accumulators, *self.real._accumulators})
        return {(owner, names.get(slot.table, MASTER_SLOT)): slot for owner, slot in probe.found}

    def late_slot(self, parameter: str, table: str, like: Tensor) -> Slot:
        """A slot that a subclass makes during a step, and not in `_create_accumulators`."""
        (stepped,) = self._stepped([parameter])
        shape = like.shape if like.size == 1 or not self.trained else stepped.shape
        return self.describe_slot(table, stepped.name, table, like.dtype, shape)

    def describe_slot(self, table: str, key: str, suffix: str, dtype: Any, shape: Any) -> Slot:
        """The slot under `key` in one of Paddle's tables. The master weights' table is named ""."""
        slots = self.real._accumulators.get(table, {}) if table else self._masters()
        tensor = slots.get(key)
        if tensor is None:
            dtype = dtype if isinstance(dtype, str) else paddle_dtype_name(dtype)
            return Slot(dtype, tuple(shape), None, f"{key}_{suffix}_0", table, key)
        live = LiveTensor(tensor)
        return Slot(live.dtype, tuple(tensor.shape), live, live.name, table, key)

    def install(self, new: list[tuple[str, Slot, LiveTensor]]) -> None:
        """Hand over new slots, each with its parameter's name and its filled tensor."""
        real = self.real
        real._accumulators_holder = {}
        # `_add_accumulator` calls this. Without it, Paddle 3.0.0's AdamW fails at its next step.
        if new and hasattr(real, "need_refuse"):
            real.need_refuse()
        if self.is_custom and new:  # It may keep what it makes, or set it up only once.
            real.helper = real.helper or paddle.base.layer_helper.LayerHelper(self.kind)
            owners = dict.fromkeys(name for name, _, _ in new)
            real._create_accumulators(_block(), self._stepped(owners))
        masters: dict[str, str] = {}
        for _, slot, live in new:
            table = real._accumulators[slot.table] if slot.table else real._master_weights
            # A master weight that the optimizer made just now has a name of its own.
            made = table.setdefault(masters.get(slot.key, slot.key), live.outer)
            if made is not live.outer:
                made.copy_(live.outer, True)
            if not slot.table:
                masters[slot.name] = real._master_weights[slot.key].name

    def reset(self, slots: Iterable[Slot]) -> None:
        """Give the slots that exist their first values. Master weights have none of their own."""
        for slot in slots:
            if slot.live and slot.fill is not None:
                slot.live.tensor.fill_(slot.fill)

    def freeze_pruned(self, names: Iterable[str]) -> None:
        """Freeze again the weights that ASP masks. Its step had left them frozen at the save."""
        masks = self.own_state()
        for name in names:
            if f"{name}.asp_mask" in masks:
                self.tensors[name].stop_gradient = True

    def _masters(self) -> dict[str, Any]:
        return getattr(self.real, "_master_weights", {})

    def loop_state(self) -> dict[str, Any]:
        """What LBFGS and LookAhead keep outside slots."""
        if isinstance(getattr(self.real, "state", None), dict):
            return {"state": dict(self.real.state)}
        if getattr(self.real, "_global_step_var", None) is not None:
            return {"state": {"step": self.real._global_step_var}}
        return {}

    def set_loop_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `loop_state` gave under its one key."""
        if isinstance(getattr(self.real, "state", None), dict):
            self.real.state = defaultdict(dict, state)
        elif hasattr(self.real, "_global_step_var"):
            self.real._global_step_var = state.get("step")

    def own_state(self) -> dict[Any, Any]:
        """What a `state_dict()` of its own holds beyond the slots and the rate, as ASP's masks."""
        if self._outer is None:
            return {}
        tables = [*self.tables(), self.real._accumulators_holder]
        slot_ids = {id(tensor) for table in tables for tensor in table.values()}
        usual_keys = {tensor.name for table in self.tables() for tensor in table.values()}
        usual_keys |= {SCHEDULER, MASTER_WEIGHTS, *self.loop_state()}
        return _without_slots(self._outer.state_dict(), usual_keys, slot_ids)

    def own_loader(self) -> Callable[[dict[Any, Any]], None] | None:
        """The call that takes `own_state` back, if the optimizer has one."""
        outer, real = self._outer, self.real
        if outer is None or not overrides(outer, "set_state_dict", _Base):
            return None

        def load(saved: dict[Any, Any]) -> None:
            waiting = real._accumulators_holder
            try:
                outer.set_state_dict(_merged(outer.state_dict(), saved))
            finally:
                real._accumulators_holder = waiting

        return load


class _Probe:
    """A copy of an optimizer, in which creating a slot only records it."""

    def __init__(self, described: DygraphOptimizer) -> None:
        self.found: list[tuple[str, Slot]] = []  # Each with its parameter's name.
        self._described = described
        self._owners: dict[str, str] = {}  # The parameter's name for each master weight's.
        self.optimizer = optimizer = copy.copy(described.real)
        if described.is_custom:  # Its code may add to containers of its own.
            for name, value in vars(optimizer).items():
                if isinstance(value, dict | list | set):
                    vars(optimizer)[name] = copy.copy(value)
        optimizer._accumulators, optimizer._master_weights = defaultdict(dict), {}
        # Paddle's versions spell this differently.
        optimizer._already_create_accumulator = optimizer._already_create_accumulater = set()
        optimizer._add_accumulator = self._add_accumulator
        optimizer._create_master_weight = self._create_master_weight

    def _create_master_weight(self, parameter: Any) -> Any:
        name = parameter.name
        slot = self._described.describe_slot("", name, "fp32_master", "float32", parameter.shape)
        self._owners[slot.name] = name
        master = self._record(self.optimizer._master_weights, name, slot)
        if not self._described.is_custom:
            master.dtype = paddle.float32
        return master

    def _add_accumulator(
        self,
        name: str,
        param: Any,
        dtype: Any = None,
        fill_value: float = 0.0,
        shape: Any = None,
        type: Any = None,
        device: Any = None,
    ) -> Any:
        table = f"{self.optimizer._name}_{name}" if self.optimizer._name else name
        dtype = param.dtype if dtype is None else dtype
        shape = param.shape if shape is None else shape
        slot = self._described.describe_slot(table, param.name, table, dtype, shape)
        slot.fill, slot.on_cpu = fill_value, device == "cpu"
        owner = self._owners.get(param.name, param.name)
        return self._record(self.optimizer._accumulators[table], owner, slot)

    def _record(self, table: dict[str, Any], owner: str, slot: Slot) -> Any:
        described = self._described
        self.found.append((owner.removeprefix(SLICE), slot))
        parameter = described.tensors.get(owner)
        if parameter is not None and parameter.is_dist():
            slot.place = functools.partial(
                auto_parallel.as_placed, described.auto_wrapper, slot.table, parameter
            )
        if described.is_custom:  # Its code may compute with the result.
            table[slot.key] = slot.allocate().outer
        else:
            table[slot.key] = SimpleNamespace(name=slot.name, shape=slot.shape, dtype=slot.dtype)
        return table[slot.key]


def _without_slots(state: Mapping[Any, Any], keys: set[Any], slot_ids: set[int]) -> dict[Any, Any]:
    """Leave out these keys and tensors at any depth, and the dicts that held nothing else."""
    rest = {}
    for key, value in state.items():
        if key in keys or (hasattr(value, "shape") and id(value) in slot_ids):
            continue
        if isinstance(value, dict):
            inner = _without_slots(value, keys, slot_ids)
            if inner or not value:
                rest[key] = inner
        else:
            rest[key] = value
    return rest


def _merged(state: Any, saved: Any) -> Any:
    """`state` with the values of `saved`, at any depth."""
    if not (isinstance(state, dict) and isinstance(saved, dict)):
        return saved
    return {**state, **{key: _merged(state.get(key), item) for key, item in saved.items()}}


def _has_own_state_dict(value: Any) -> bool:
    method = getattr(value, "state_dict", None)
    # Fleet's wrappers only pass on or gather the slots.
    is_fleets = getattr(method, "__module__", "").startswith("paddle.distributed")
    return method is not None and overrides(value, "state_dict", _Base) and not is_fleets


def _block() -> Any:
    return paddle.base.framework.default_main_program().global_block()
