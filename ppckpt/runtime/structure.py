"""Tells whether a job's structure has changed, at much less cost than walking the job again."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import paddle

from ppckpt.runtime import programs
from ppckpt.runtime.live import LiveTensor, ScopeTensor, is_on_host
from ppckpt.runtime.optimizers import DygraphOptimizer, Optimizer
from ppckpt.runtime.wrappers import parameters_of

_LAYER_TABLES = operator.itemgetter("_parameters", "_buffers", "_sub_layers", "_state_dict_hooks")
_TRANSIENT_BUFFERS = operator.itemgetter("_non_persistable_buffer_names_set")
_TENSOR_FORM = operator.attrgetter("name", "shape", "strides", "dtype", "stop_gradient")

_chain = itertools.chain.from_iterable


def can_watch(tensors: Iterable[LiveTensor]) -> bool:
    """Whether a `Structure` would notice every change to these tensors."""
    for live in tensors:
        if type(live) is not LiveTensor:
            continue
        # A step may replace the local part of an auto-parallel tensor.
        if live.outer is not live.tensor:
            return False
        if not (live.tensor.is_dense() and live.tensor._is_initialized()):
            return False
    return True


class Structure:
    """The layers, tensors and slots of a job as they are now, without their values."""

    def __init__(
        self,
        layers: list[Any],
        tensors: list[LiveTensor],
        optimizers: list[Optimizer],
        program: Any,
    ) -> None:
        self._layers = list(map(vars, layers))
        self._tensors = [live.tensor for live in tensors if type(live) is LiveTensor]
        # A device's tensors are found again at each save, so they may move.
        self._on_host = list(filter(is_on_host, self._tensors))
        self._variables = [live.name for live in tensors if type(live) is ScopeTensor]
        self._optimizers = [each for each in optimizers if isinstance(each, DygraphOptimizer)]
        self._program = program
        # The objects are kept, so that no new one can get the id of one of them.
        self._signature, self._objects = self._observe()

    def is_unchanged(self) -> bool:
        """Whether no layer, tensor or slot has appeared, gone, moved or changed its form."""
        signature, _ = self._observe()
        return signature == self._signature

    def _observe(self) -> tuple[list[Any], list[Any]]:
        """Values to compare, and the objects whose ids are among them.

        Every save runs this, so its loops are left to `map` and `chain`.
        """
        tables = list(filter(None, _chain(map(_LAYER_TABLES, self._layers))))
        parameters: list[Any] = []
        for optimizer in self._optimizers:
            tables += [*optimizer.tables(), optimizer.real._accumulators_holder]
            parameters += parameters_of(optimizer.real)
        objects = [*_chain(map(dict.values, tables)), *parameters]
        signature = [
            list(_chain(tables)),
            list(map(id, objects)),
            sum(map(len, self._layers)),  # The number of attributes.
            list(map(tuple, map(_TRANSIENT_BUFFERS, self._layers))),
            list(map(_TENSOR_FORM, self._tensors)),
            [tensor.data_ptr() for tensor in self._on_host],
        ]
        if self._variables:
            scope = paddle.static.global_scope()
            signature.append([_variable_form(scope.find_var(name)) for name in self._variables])
            if self._program is not None:
                signature.append(programs.variables(self._program))
        return signature, objects


def _variable_form(variable: Any) -> tuple[Any, ...] | None:
    tensor = variable.get_tensor() if variable else None
    if tensor is None or not tensor._is_initialized():
        return None
    return tensor._ptr(), tensor.shape(), tensor._dtype()
