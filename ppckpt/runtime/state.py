"""The live job: the objects that the user passed, and an account of all their state."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from ppckpt.errors import ConfigError, some_of
from ppckpt.runtime import programs, rates
from ppckpt.runtime.attributes import take_baselines
from ppckpt.runtime.extras import as_given, flatten_extras
from ppckpt.runtime.live import LiveTensor, ScopeTensor
from ppckpt.runtime.model import (
    Model,
    check_model,
    describe_model,
    is_layer,
    is_program,
    is_training_program,
)
from ppckpt.runtime.optimizers import DygraphOptimizer, Optimizer
from ppckpt.runtime.parallel.placing import Placing
from ppckpt.runtime.parallel.shares import RankSet, Share
from ppckpt.runtime.plain_dicts import Originals, PlainDict
from ppckpt.runtime.ranks import Ranks, current
from ppckpt.runtime.structure import Structure, can_watch
from ppckpt.runtime.wrappers import (
    Wrapped,
    flatten,
    is_optimizer,
    unwrap,
    without_wrappers,
)
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import Shard, TensorKey, check_shard

# These two names are in checkpoints.
UNLISTED = "unlisted weights"  # The extra that holds a Model's `unlisted`.
COPIES = "copies of tied layers"  # The extra for a later pipeline stage's own values of them.


class Job:
    """The model, optimizers, extras and shards that the user passed, checked.

    The user's dicts and lists may change later, so each use looks into them again.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        extras: Mapping[str, Any] | None,
        shards: Mapping[str, Shard] | None,
        ranks: Ranks,
        *,
        is_start: bool = True,
    ) -> None:
        """With `is_start`, training has not begun, so what changes from now on is its doing.

        That goes for the Layers' attributes, and for the `originals` of each plain dict.
        """
        check_model(model)
        _check_arguments(extras, shards)
        self.model = model
        self.optimizer = self._given_optimizer = optimizer
        self._given_extras = {} if extras is None else extras
        self._named_extras: dict[str, Any] = {}  # Also those that left the user's dict since.
        self._objects: list[tuple[object, Any]] = []
        self.shards = dict(shards or {})
        self.replicas: dict[str, RankSet] = {}  # For each key of `shards`, who declares the same.
        self.ranks = ranks
        self._state: State | None = None
        self.originals: dict[str, Originals] = {}
        self._refresh()
        if is_start:
            self._take_originals()
            for _, given in self._objects:
                if is_layer(root := unwrap(given)):
                    take_baselines(root)

    def retake_originals(self) -> None:
        """Count as originals also what was put into the plain dicts since this Job was made."""
        self._refresh()
        self._take_originals()

    def _take_originals(self) -> None:
        for name, extra in self.extras.items():
            if isinstance(extra, PlainDict):
                self.originals[name] = Originals(extra)

    def _refresh(self) -> None:
        """Collect the optimizers and extras, and drop the State if any object is another now."""
        self._named_extras.update(self._given_extras)
        from_model = {}
        if isinstance(self.model, paddle.Model):  # Each `prepare()` replaces these.
            from_model["scaler"] = getattr(self.model, "_scaler", None)
            if self._given_optimizer is None:
                self.optimizer = self.model._optimizer
        extras = dict(flatten_extras(from_model | self._named_extras))
        self.optimizers = flatten(self.optimizer)
        self.extra_optimizers = {name: x for name, x in extras.items() if is_optimizer(x)}
        self.extras = {name: x for name, x in extras.items() if name not in self.extra_optimizers}

        models = self.model if isinstance(self.model, Mapping) else {"": unwrap(self.model)}
        objects: list[tuple[object, Any]] = list(models.items())
        if isinstance(self.optimizer, Mapping):
            objects += self.optimizer.items()
        objects += enumerate(each.optimizer for each in self.optimizers)
        objects += [(name, as_given(extra)) for name, extra in extras.items()]
        if _identities(objects) != _identities(self._objects):
            self._objects, self._state = objects, None

    @property
    def trains(self) -> bool:
        self._refresh()
        return bool(self.optimizers or self.extra_optimizers) or is_training_program(self.model)

    def state(self) -> "State":
        """The job's State, which is walked anew only if its structure has changed."""
        self._refresh()
        if self._state is None or not self._state.is_current():
            self._state = None  # It may hold tensors that the job has dropped.
            self._state = State(self)
        return self._state

    def declared_slices(self) -> dict[str, tuple[int, int]]:
        """The offset and size of each of this rank's `shards`, for `find_replicas`."""
        if not self.shards:
            return {}
        # A job that has no State fails in its save, where the other ranks hear of it.
        with contextlib.suppress(Exception):
            return {
                without_rank(name): (self.shards[name].offset, live.size)
                for name, live in self.state().declared.items()
            }
        return {}

    def find_replicas(self, slices: list[dict[str, Any]]) -> None:
        """Find the ranks that hold the same shards, from all ranks' `declared_slices`, if any."""
        own_slices = slices[self.ranks.rank] if slices else {}
        replicas = {
            name: tuple(rank for rank, theirs in enumerate(slices) if theirs.get(name) == own)
            for name, own in own_slices.items()
        }
        replicas = {name: ranks for name, ranks in replicas.items() if len(ranks) > 1}
        if replicas != self.replicas:
            self.replicas, self._state = replicas, None

    def forget(self) -> None:
        """Drop the cached State, and with it the tensors that it holds."""
        self._state = None


class State:
    """Each real tensor of a job, under a key that does not depend on generated names.

    A tensor knows its whole shape, this rank's share of it, and which ranks write that.

    Attributes:
        layers: The extras that are Layers. They are written in place, as the model is.
        extras: The extras that load themselves.
        originals: What each plain dict among them held at the job's start, if that is known.
        models: The model under "", and the user's `layers`.
        owners: The key for each tensor's Paddle name. A tied weight has the first of its keys.
        declared: The tensors that `shards` names.
        copies: For each key under `COPIES`, the tensor under the tied layer's usual key.
    """

    def __init__(self, job: Job) -> None:
        self.ranks = job.ranks
        self.program = unwrap(job.model) if is_program(job.model) else None
        self.model = describe_model(job.model)
        self.layers, self.extras = _layers_and_others(job.extras)
        self.originals = job.originals
        self.models = {"": self.model, **self.layers}
        for name, model in self.models.items():
            if model.unlisted:
                self.layers[f"{name} {UNLISTED}".strip()] = Model(model.unlisted)
        self.tensors = self._tensors_by_key()
        self.shards = list(job.shards)
        self.declared = self._find_declared(job)
        given = [*job.optimizers, *flatten(job.extra_optimizers)]
        self._placing = self._place(job, given)
        self.owners = {live.name: key for key, live in reversed(self.tensors.items())}
        self.copies = self._add_copies()
        self.wrapped = list(map(self._placing.outermost, given))
        self.optimizers = self._describe_optimizers(job)
        self.splits_weights = self._placing.splits_weights
        self.splits_slots = any(each.splits_slots for each in self.optimizers)
        self.is_sharded = bool(job.shards or self.splits_weights or self.splits_slots)
        self.trains = bool(self.wrapped or self.model.rates)
        self._structure: Structure | None = None

    def _tensors_by_key(self) -> dict[TensorKey, LiveTensor]:
        tensors: dict[TensorKey, LiveTensor] = {
            ("weights", key): live for key, live in self.model.weights.items()
        }
        for name, layer in self.layers.items():
            tensors |= {("extras", name, key): live for key, live in layer.weights.items()}
        return tensors

    def layers_by_prefix(self) -> dict[str, Any]:
        """Each Layer of the model and of the extras, once. An extra's prefixes start `name:`."""
        found: dict[int, tuple[str, Any]] = {}
        for name, model in self.models.items():
            for prefix, layer in model.layers:
                if id(layer) not in found:
                    found[id(layer)] = f"{name}:{prefix}" if name else prefix, layer
        return dict(found.values())

    def frozen_keys(self) -> list[str]:
        """The model's weights that no optimizer changes."""
        if self.program is not None:
            return programs.variables(self.program).frozen
        trained = {name for optimizer in self.optimizers for name in optimizer.trainable}
        return [
            key
            for key, live in self.model.weights.items()
            if getattr(live.tensor, "stop_gradient", False)
            or (trained and live.name not in trained)
        ]

    def rates(self) -> list[rates.Rate]:
        """One for each dygraph optimizer, or for each of a Program's rate variables."""
        if self.program is not None:
            return rates.program_rates(self.program, self.model)
        return [rates.optimizer_rate(each.optimizer) for each in self.wrapped]

    def _find_declared(self, job: Job) -> dict[str, LiveTensor]:
        if not job.shards:
            return {}
        keys = {display_key(key): key for key in reversed(self.tensors)}
        found = {}
        for name, shard in job.shards.items():
            if key := keys.get(name) or keys.get(without_wrappers(name)):
                found[name] = self.tensors[key]
                check_shard(shard, found[name].shape, name)
            # Paddle 2 has no empty parameters, so a rank with an empty shard may have no tensor.
            elif self.ranks.world_size == 1:
                raise ConfigError(
                    f"shards names {name!r}, which the model lacks. Its keys are: {some_of(keys)}."
                )
        return found

    def _place(self, job: Job, optimizers: list[Wrapped]) -> Placing:
        alone = (current().rank,)
        declared = {
            live: (job.shards[name], job.replicas.get(without_rank(name), alone))
            for name, live in self.declared.items()
        }
        return Placing(list(self.models.values()), optimizers, declared)

    def _add_copies(self) -> dict[TensorKey, LiveTensor]:
        """Give a later pipeline stage's own values of a tied layer a key of their own."""
        found = {}
        for live, (index, share) in self._placing.copies.items():
            key = ("extras", COPIES, f"{display_key(self.owners[live.name])}@{index}")
            own_values = copy.copy(live)
            own_values.share = share
            self.tensors[key] = own_values
            self.owners[live.name] = key
            found[key] = live
        return found

    def is_elsewhere(self, key: str, model: Model | None = None) -> bool:
        """Whether a stored weight that this rank's model lacks is one that other ranks load."""
        model, key = model or self.model, without_rank(key)
        if model is self.model and any(without_rank(name) == key for name in self.shards):
            return True
        # A `state_dict()` of the user's own may give any names, which tell nothing of the stage.
        if not model.is_plain:
            return model.is_partial
        is_on_another_stage = any(stage.is_on_another(key) for stage in model.stages)
        return is_on_another_stage or any(each.is_on_another(key) for each in model.experts)

    def tied_keys(self) -> dict[str, str]:
        """For each weight that Fleet keeps equal across pipeline stages, this stage's key."""
        ties = {key: name for stage in self.model.stages for key, name in stage.ties.items()}
        weights = self.model.weights.items() if ties else ()
        return {ties[id(live.outer)]: key for key, live in weights if id(live.outer) in ties}

    def parameter_keys(
        self, optimizer: Optimizer, key_in_file: Callable[[TensorKey], str]
    ) -> dict[str, str]:
        """Map each parameter's Paddle name to the key that its slots have in a checkpoint.

        A parameter that no Layer holds is known by its position in the optimizer.
        """
        keys = {}
        for position, name in enumerate(optimizer.parameters):
            keys[name] = key_in_file(self.owners[name]) if name in self.owners else f"#{position}"
        keys |= {name: each.buffer.key for name, each in optimizer.trained.items() if each.buffer}
        return keys | {"": ""}

    def slot_share(
        self, optimizer: Optimizer, name: str, slot: str, live: LiveTensor
    ) -> Share | None:
        """This rank's part of a slot of the parameter `name`. None if all ranks hold it whole."""
        if not (self.is_sharded or optimizer.splits_slots):
            return live.share
        if isinstance(optimizer, DygraphOptimizer):
            parameter = optimizer.tensors.get(name)
        else:
            parameter = self.tensors[self.owners[name]].outer if name in self.owners else None
        return self._placing.slot_share(parameter, optimizer.trained.get(name), slot, live)

    def attached_optimizers(self) -> list[Optimizer]:
        """The optimizers that a wrapper of the model holds, and that the user did not pass."""
        given = {id(each.optimizer) for each in self.wrapped}
        others = (x for x in self._placing.attached_optimizers() if id(x.optimizer) not in given)
        return list(map(self._dygraph_optimizer, others))

    def _dygraph_optimizer(self, given: Wrapped) -> Optimizer:
        wrapped = self._placing.outermost(given)
        return DygraphOptimizer(wrapped, self._placing.trained(wrapped))

    def _describe_optimizers(self, job: Job) -> list[Optimizer]:
        if self.program is not None:
            model = self.model
            has_state = self.wrapped or model.rates or model.optimizer_variables
            return [Optimizer(model, job.optimizers)] if has_state else []
        if self.wrapped and any(type(t) is ScopeTensor for t in self.tensors.values()):
            raise ConfigError("In static mode, pass the Program as the model, not the Layer.")
        by_name: Any = job.optimizer
        if not isinstance(by_name, Mapping):
            by_name = {None: by_name}
        found = []
        for name, optimizer in self._dygraph_optimizers(by_name):
            optimizer.name = name
            found.append(optimizer)
        for name, optimizer in self._dygraph_optimizers(job.extra_optimizers):
            optimizer.extra = name
            found.append(optimizer)
        return found

    def _dygraph_optimizers(self, by_name: Mapping[Any, Any]) -> list[tuple[str | None, Optimizer]]:
        return [
            (None if name is None else str(name), self._dygraph_optimizer(wrapped))
            for name in sorted(by_name, key=str)
            for wrapped in flatten(by_name[name])
        ]

    def remember(self) -> None:
        """Note the job's structure, so that `is_current` can let this State be used again."""
        models = self.models.values()
        # A `state_dict()` of the user's own may give something else at each call.
        if self._placing.moves_weights or not all(model.is_plain for model in models):
            return
        slots = [live for each in self.optimizers for live in each.slots.values()]
        tensors = list(dict.fromkeys([*self.tensors.values(), *slots, *self.model.rates.values()]))
        if can_watch(tensors):
            layers = [layer for model in models for _, layer in model.layers]
            self._structure = Structure(layers, tensors, self.optimizers, self.program)

    def is_current(self) -> bool:
        """Whether this State is known to describe the job still."""
        return self._structure is not None and self._structure.is_unchanged()


def display_key(key: TensorKey) -> str:
    """A tensor's name in messages, in `shards` and in `fresh_state`."""
    return ".".join(key[1:])


def parameter_key(key: TensorKey) -> str:
    """How the optimizer's state refers to a tensor of the model, or of a Layer among the extras."""
    if key[0] == "weights" or key[1] == UNLISTED:
        return key[-1]
    return f"{key[1].removesuffix(' ' + UNLISTED)}:{key[2]}"


def _check_arguments(extras: Any, shards: Any) -> None:
    if not isinstance(extras, Mapping | None):
        raise ConfigError("extras must map names to objects, as in extras={'ema': ema}.")
    if shards is None:
        return
    if not (isinstance(shards, Mapping) and all(isinstance(x, Shard) for x in shards.values())):
        raise ConfigError("shards must map keys to Shards, as in {'head.weight': Shard(1, 0, 10)}.")


def _identities(objects: list[tuple[object, Any]]) -> list[tuple[object, int]]:
    return [(name, id(value)) for name, value in objects]


def _layers_and_others(extras: dict[str, Any]) -> tuple[dict[str, Model], dict[str, Any]]:
    """A Layer with a `set_state_dict` of its own counts among the others."""
    layers, others = {}, {}
    for name, extra in extras.items():
        layer = describe_model(extra) if is_layer(extra) else None
        if layer and not layer.loaders:
            layers[name] = layer
        else:
            others[name] = extra
    return layers, others
