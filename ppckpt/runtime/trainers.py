"""What the hooks for other projects' trainers need from Paddle."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

Model: Any = paddle.Model
callbacks: Any = paddle.callbacks
in_dynamic_mode = paddle.in_dynamic_mode
save = paddle.save


def assign(tensors: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Copy into each tensor the value under its key."""
    for key, tensor in tensors.items():
        paddle.assign(values[key].detach().astype(tensor.dtype), tensor)


def cloned(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tensor.detach().clone() for key, tensor in weights.items()}


@contextlib.contextmanager
def with_weights(model: Any, weights: Mapping[str, Any]) -> Iterator[None]:
    """Give a model other weights for a while."""
    own = cloned(model.state_dict())
    model.set_state_dict(dict(weights))
    try:
        yield
    finally:
        model.set_state_dict(own)


def is_state_dict_of(model: Any, value: Any) -> bool:
    """Say whether a value holds the model's own parameters, or AMP's casts of them."""
    return isinstance(value, Mapping) and all(
        key in value and (value[key] is own or value[key].dtype != own.dtype)
        for key, own in model.named_parameters()
    )


def sample_of_weights(model: Any) -> bytes:
    """Return the values of the last trained parameter, to tell whether the weights were swapped."""
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    return trained[-1].numpy().tobytes() if trained else b""


def advance_sampler(loader: Any, passes: int) -> bool:
    """Shuffle as if a loader had made so many passes. False for a sampler that is not Paddle's."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is not paddle.io.DistributedBatchSampler:
        return False
    sampler.set_epoch(sampler.epoch + passes)
    return True


def scaler_of(model: Any) -> Any:
    """Return a `paddle.Model`'s scaler. It is made now, as the first step is too late."""
    adapter = model._adapter
    if adapter._amp_level != "O0" and getattr(model, "_scaler", None) is None:
        model._scaler = paddle.amp.GradScaler(**adapter._amp_configs)
    return getattr(model, "_scaler", None)


class RankStatistics:
    """This rank's batch norm statistics, which count when every rank evaluates its share."""

    def __init__(self, *layers: Any) -> None:
        self._tensors = [
            tensor
            for layer in layers
            if layer is not None
            for key, tensor in layer.named_parameters()
            if key.rpartition(".")[2] in ("_mean", "_variance")
        ]

    def state_dict(self) -> list[Any]:
        return [tensor.numpy() for tensor in self._tensors]

    def set_state_dict(self, state: list[Any]) -> None:
        if [list(each.shape) for each in state] == [list(each.shape) for each in self._tensors]:
            for tensor, values in zip(self._tensors, state):
                tensor.set_value(np.array(values))


class Freezing:
    """The parameters that training has frozen or unfrozen. All others follow the code."""

    def __init__(self, *layers: Any) -> None:
        self._parameters = {
            f"{index}.{key}": parameter
            for index, layer in enumerate(layers)
            for key, parameter in layer.named_parameters()
        }
        self._as_built = {key: each.stop_gradient for key, each in self._parameters.items()}

    def state_dict(self) -> dict[str, bool]:
        return {
            key: parameter.stop_gradient
            for key, parameter in self._parameters.items()
            if parameter.stop_gradient != self._as_built[key]
        }

    def set_state_dict(self, state: Mapping[str, bool]) -> None:
        for key, parameter in self._parameters.items():
            is_frozen = state.get(key, self._as_built[key])
            if parameter.stop_gradient != is_frozen:
                parameter.stop_gradient = is_frozen


class RunningAverage:
    """The EMA of PaddleDetection, whose `state_dict` is a dict of tensors that it replaces."""

    def __init__(self, ema: Any) -> None:
        self.ema = ema

    def state_dict(self) -> dict[str, Any]:
        names = ("state_dict", "step", "epoch", "_decay")
        return {name: copy.copy(value) for name, value in vars(self.ema).items() if name in names}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        ema = self.ema
        # For a key in the black list, the EMA holds the model's own tensor.
        own = {key: ema.state_dict[key] for key in ema.ema_black_list if key in ema.state_dict}
        vars(ema).update(state, state_dict=dict(state["state_dict"]) | own)
