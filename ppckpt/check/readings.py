"""Reads a live job for the probes: digests of its batch, its tensors and its plain state."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
import xxhash

from ppckpt.check import variables
from ppckpt.check.records import Digests, Update
from ppckpt.loop_base import BaseLoop
from ppckpt.runtime import generators
from ppckpt.runtime.live import LiveTensor, ScopeTensor, is_paddle_tensor
from ppckpt.runtime.model import Model, describe_model, is_program
from ppckpt.runtime.optimizers import DygraphOptimizer
from ppckpt.runtime.wrappers import flatten, unwrap
from ppckpt.tensors import pieces_of, whole
from ppckpt.tensors.casts import as_numbers

Layer, Optimizer = paddle.nn.Layer, paddle.optimizer.Optimizer

with paddle.utils.unique_name.guard():  # The job's first Layer must get its usual name.
    _LAYER_ATTRIBUTES = frozenset(vars(Layer())) - {"training"}
_SAMPLED_VALUES = 8192
_MAX_VARIABLE_SIZE = 4096


class Forward:
    """What the job has computed since the last update, and the state that it began from."""

    def __init__(self, jobs: list[Any], *, is_detailed: bool) -> None:
        self.batch: str | None = None
        self.passes = 0
        self.outputs: dict[Any, str | None] = {}
        self.is_detailed = is_detailed
        self._first_layer: Any = None
        self._generators: Digests = {}
        self._attributes: Digests = {}
        self._variables: Digests = {}
        if is_detailed:
            models = _models(jobs)
            self._generators = _global_generators()
            describe = functools.partial(_describe_paddle_object, models)
            self._attributes = variables.describe_all(_attributes_of(models), describe)
            self._variables = variables.describe_all(variables.variables_on_stack(), describe)

    def add_inputs(self, layer: Any, inputs: Any) -> None:
        """The batch is the last input of the first Layer: an evaluation may come before it."""
        if self._first_layer in (None, layer) and (batch := digest_of_data(inputs)):
            self._first_layer, self.batch = layer, batch
            self.passes += 1

    def explain(self, update: Update, layer_names: Mapping[int, str]) -> None:
        now = _global_generators()
        update.generators = {k: state for k, state in self._generators.items() if state != now[k]}
        update.attributes, update.variables = self._attributes, self._variables
        outside = [layer for layer in self.outputs if id(layer) not in layer_names]
        update.outside_weights = digest_of_data(
            [layer.parameters(include_sublayers=False) for layer in outside]
        )
        for layer, output in self.outputs.items():
            kind, path = type(layer).__name__, layer_names.get(id(layer))
            if output:
                update.outputs[f"{path} ({kind})" if path else kind] = output


class Subject(ABC):
    """The tensors that an update changes."""

    trained: dict[str, LiveTensor]
    others: dict[str, LiveTensor]
    layer_names: Mapping[int, str] = {}

    def trained_weights(self) -> tuple[Digests, list[float]]:
        """Return their digests, and a sample of their values."""
        count = max(_SAMPLED_VALUES // max(len(self.trained), 1), 4)
        sample = [value for live in self.trained.values() for value in _sample(live, count)]
        return _digests(self.trained), sample

    def other_weights(self) -> Digests:
        return _digests(self.others)

    @abstractmethod
    def slots(self) -> Digests: ...

    @abstractmethod
    def rates(self) -> list[float]: ...


class DygraphSubject(Subject):
    def __init__(self, optimizer: Any, jobs: list[Any]) -> None:
        models = _models(jobs)
        self._optimizers = flatten(optimizer)
        self._rates = [float(each.optimizer.get_lr()) for each in self._optimizers]
        self.layer_names = {id(layer): at[:-1] for model in models for at, layer in model.layers}
        weights = {key: live for model in models for key, live in model.weights.items()}
        # Paddle's generated names may shift in a process that resumes, so none is recorded.
        self._keys = {live.name: key for key, live in reversed(weights.items())}
        self.trained = {}
        for each in map(DygraphOptimizer, self._optimizers):
            for position, name in enumerate(each.trainable):
                key = self._keys.setdefault(name, f"parameter {position} of {each.kind}")
                if is_paddle_tensor(each.tensors[name]):
                    self.trained[key] = LiveTensor(each.tensors[name])
        self.others = {key: live for key, live in weights.items() if key not in self.trained}

    def slots(self) -> Digests:
        found = {}
        for each in map(DygraphOptimizer, self._optimizers):
            for (name, slot), live in each.slots.items():
                found[f"{slot} of {self._keys.get(name, each.kind)}"] = live
        return _digests(found)

    def trained_weights(self) -> tuple[Digests, list[float]]:
        # An update may move a tensor's memory.
        self.trained = {key: LiveTensor(live.outer) for key, live in self.trained.items()}
        return super().trained_weights()

    def rates(self) -> list[float]:
        return self._rates


class StaticSubject(Subject):
    def __init__(self, program: Any, scope: Any) -> None:
        self._program, self._scope = program, scope
        self.others = {}

    def _model(self) -> Model:
        with paddle.static.scope_guard(self._scope):
            return describe_model(self._program)

    def trained_weights(self) -> tuple[Digests, list[float]]:
        self.trained = self._model().weights
        return super().trained_weights()

    def slots(self) -> Digests:
        names = self._model().optimizer_variables
        with paddle.static.scope_guard(self._scope):
            return _digests({name: ScopeTensor(name, False) for name in names})

    def rates(self) -> list[float]:
        """A scheduler's rate reaches its variable only as the Program runs."""
        if scheduler := getattr(self._program, "lr_scheduler", None):
            return [float(scheduler.last_lr)]
        return [value for live in self._model().rates.values() for value in _sample(live, 1)]


def training_program(given: Any) -> Any:
    """Return the Program that an Executor was given, or None if it has no backward pass."""
    program = unwrap(paddle.static.default_main_program() if given is None else given)
    if not is_program(program):
        return None
    operations = list(program.global_block().ops)
    if isinstance(program, paddle.base.framework.Program):
        trains = any(operation._is_backward_op() for operation in operations)
    else:
        trains = any("_grad" in operation.name() for operation in operations)
    return program if trains else None


def extras(jobs: list[Any]) -> Digests:
    """Digest the tensors of the jobs' extras, such as an average of the weights."""
    found: dict[str, LiveTensor] = {}
    for job in jobs:
        for name, extra in job.extras.items():
            # A loop's own state has its metrics, and may need the other ranks to tell it.
            leaves = () if isinstance(extra, BaseLoop) else _leaves(extra.state_dict(), name)
            found |= {key: LiveTensor(leaf) for key, leaf in leaves if is_paddle_tensor(leaf)}
    return _digests(found)


def _models(jobs: list[Any]) -> list[Model]:
    return [describe_model(job.model) for job in jobs if not is_program(job.model)]


def _has_values(live: LiveTensor) -> bool:
    """A sharded engine frees the tensors that belong to other ranks."""
    return bool(live.size and live.tensor._is_initialized())


def _digests(tensors: Mapping[str, LiveTensor]) -> Digests:
    return {key: _digest_of_tensor(live) for key, live in tensors.items() if _has_values(live)}


def _digest_of_tensor(live: LiveTensor) -> str:
    hasher = xxhash.xxh3_64()
    for chunk in live.source().chunks() if _has_values(live) else []:
        hasher.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _sample(live: LiveTensor, count: int) -> list[float]:
    if "float" not in live.dtype or not _has_values(live):
        return []
    box, _ = next(pieces_of(whole(live.shape), count))
    return as_numbers(live.source().copy(box), live.dtype).ravel().tolist()


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}")
    else:
        yield path, value


def digest_of_data(data: Any) -> str | None:
    """Digest the tensors and arrays in a batch or an output. Return None if it has none."""
    digests = []
    for _, leaf in _leaves(data):
        if is_paddle_tensor(leaf):
            digests.append(_digest_of_tensor(LiveTensor(leaf)))
        elif isinstance(leaf, np.ndarray) or type(leaf).__name__ in ("DenseTensor", "Tensor"):
            array = np.asarray(leaf)
            digests.append("" if array.dtype.hasobject else variables.digest(array.tobytes()))
    return variables.digest(" ".join(digests).encode()) if digests else None


def _global_generators() -> Digests:
    states = [*paddle.get_rng_state("cpu"), *paddle.get_rng_state()]
    fields = [np.asarray(field).tolist() for state in states for field in generators.packed(state)]
    return variables.global_generators() | {"Paddle's": variables.digest(repr(fields).encode())}


def _attributes_of(models: list[Model]) -> Iterator[tuple[str, Any]]:
    for model in models:
        for prefix, layer in model.layers:
            path = prefix or f"{type(layer).__name__}."
            for name, value in [*vars(layer).items(), *layer._buffers.items()]:
                if name not in _LAYER_ATTRIBUTES:
                    yield path + name, value


def _describe_paddle_object(models: list[Model], value: Any) -> str | None:
    """For `variables.describe_all`."""
    kind = type(value)
    if is_paddle_tensor(value):
        live = LiveTensor(value)
        if live.is_parameter or live.size > _MAX_VARIABLE_SIZE or not _has_values(live):
            return ""
        return variables.describe_plain(live.source().copy())
    if issubclass(kind, Layer):
        return _describe_other_weights(models, value.parameters())
    if issubclass(kind, dict | list) and _is_copy_of_weights(models, value):
        return _describe_other_weights(models, value.values() if isinstance(value, dict) else value)
    if issubclass(kind, Optimizer):
        return "" if kind.__module__.startswith("paddle.") else None
    is_internal = kind.__module__.startswith(("paddle.base", "paddle.io.dataloader.dataloader_i"))
    return "" if is_internal else None


def _is_copy_of_weights(models: list[Model], container: Any) -> bool:
    """Say whether a container has a tensor for each trained weight, as a moving average does."""
    items = list(dict.values(container)) if isinstance(container, dict) else container
    if not items or not all(map(is_paddle_tensor, items)):
        return False
    weights = [live for model in models for live in model.weights.values()]
    wanted = Counter(live.shape for live in weights if not live.outer.stop_gradient)
    return bool(wanted) and wanted <= Counter(tuple(item.shape) for item in items)


def _describe_other_weights(models: list[Model], tensors: Iterable[Any]) -> str:
    own = {id(live.outer) for model in models for live in model.weights.values()}
    others = digest_of_data([tensor for tensor in tensors if id(tensor) not in own])
    return variables.WEIGHTS + others if others else ""
