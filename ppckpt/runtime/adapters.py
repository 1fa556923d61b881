"""Other projects' objects, in the forms that the engine takes."""

from collections.abc import Mapping
from typing import Any

import paddle

from ppckpt.runtime import rates
from ppckpt.runtime.devices import write_into
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import is_program
from ppckpt.runtime.optimizers import DygraphOptimizer
from ppckpt.runtime.wrappers import flatten, unwrap


class TensorView(paddle.nn.Layer):  # type: ignore[misc]
    """A model made of tensors that belong to others. Loading into it changes theirs."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        super().__init__()
        self._viewed = dict(tensors)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return dict(self._viewed)


def trains(optimizer: Any, tensor: Any) -> bool:
    """Whether the tensor is among the optimizer's parameters."""
    return any(tensor.name in DygraphOptimizer(each).parameters for each in flatten(optimizer))


def schedulers_of(optimizer: Any, model: Any = None) -> list[Any]:
    """The schedulers of an optimizer argument, and of the model if that is a Program."""
    found = [each.optimizer._learning_rate for each in flatten(optimizer)]
    if model is not None and is_program(model):
        found.append(getattr(unwrap(model), "lr_scheduler", None))
    return list(filter(rates.is_scheduler, found))


def set_velocity(optimizer: Any, parameter: Any, velocity: Any) -> bool:
    """Give a parameter its momentum. False if the optimizer keeps other state for it."""
    for each in flatten(optimizer):
        adapter = DygraphOptimizer(each)
        slots = adapter.expected([parameter.name])
        if slots.keys() - {(parameter.name, "velocity")}:
            return False
        for slot in slots.values():
            live = slot.live or slot.allocate()
            write_into([(LiveTensor(velocity.astype(slot.dtype)).source(), live)])
            adapter.install([] if slot.live else [(parameter.name, slot, live)])
    return True
