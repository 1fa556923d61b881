"""The gradients that a loop has accumulated, and that no optimizer has applied yet."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import MismatchError, some_of
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.wrappers import Wrapped, flatten, parameters_of

logger = logging.getLogger("ppckpt")


class Gradients:
    """Follows the dygraph optimizers of a job. A static Program keeps its sums in variables.

    Gradients alone do not say that they are pending, since many loops clear them only at the start
    of the next step. So the optimizers' steps are noted too.
    """

    def __init__(self, optimizers: Any) -> None:
        self._optimizers = [each for each in flatten(optimizers) if _is_dygraph(each)]
        self._stepped: set[int] = set()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Note the calls of each optimizer's `step` and `minimize` inside this block."""
        with contextlib.ExitStack() as undo:
            for index, each in enumerate(self._optimizers):
                for holder in (each.optimizer, *each.wrappers):
                    for name in ("step", "minimize"):
                        if hasattr(type(holder), name):
                            undo.enter_context(self._noting(index, holder, name))
            yield

    def begin_batch(self) -> None:
        self._stepped.clear()

    @property
    def are_pending(self) -> bool:
        return any(map(_has_gradient, self._parameters(without=self._stepped).values()))

    @property
    def batch_is_untrained(self) -> bool:
        """Whether the optimizers have seen nothing of the batch that was begun last."""
        return bool(self._optimizers) and not self._stepped and not self.are_pending

    def state_dict(self) -> dict[str, Any]:
        pending = self._parameters(without=self._stepped) if self.are_pending else {}
        values = {key: dense_gradient(parameter) for key, parameter in pending.items()}
        lost = [p.name for key, p in pending.items() if values[key] is None and _has_gradient(p)]
        if lost:
            logger.warning(
                "This checkpoint does not hold the sparse or distributed gradients of %s, which "
                "are being accumulated, so a resume from it will differ. Step the optimizer after "
                "an epoch's last batch too.",
                some_of(lost, 3),
            )
        return {
            "pending": {key: value for key, value in values.items() if value is not None},
            "unused": [
                key for key, each in self._trained().items() if dense_gradient(each) is None
            ],
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        pending = state.get("pending", {})
        # An optimizer passes over a parameter only until its first gradient. After that, Paddle
        # leaves zeros there, so momentum and decay act on it in a step that does not use it.
        used = self._trained().keys() - state["unused"] if state else set()
        parameters = self._parameters()
        for key, gradient in pending.items():
            if key not in parameters or list(parameters[key].shape) != list(gradient.shape):
                raise MismatchError(
                    "The checkpoint holds gradients that were being accumulated, and they do not "
                    "fit this optimizer's parameters. Resume with the job as it was."
                )
        self._stepped.clear()
        for key, parameter in parameters.items():
            if not parameter.stop_gradient:
                _set_gradient(parameter, pending.get(key), create=key in used or key in pending)

    @contextlib.contextmanager
    def _noting(self, index: int, holder: Any, name: str) -> Iterator[None]:
        method, own = getattr(holder, name), vars(holder).get(name)  # Sharding sets its own.

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._stepped.add(index)
            return method(*args, **kwargs)

        vars(holder)[name] = call
        try:
            yield
        finally:
            vars(holder).pop(name, None)
            if own is not None:
                vars(holder)[name] = own

    def _trained(self) -> dict[str, Any]:
        """Return the trainable parameters, but not those whose gradients an engine manages."""
        wrapped = {index for index, each in enumerate(self._optimizers) if each.wrappers}
        parameters = self._parameters(without=wrapped)
        return {key: each for key, each in parameters.items() if not each.stop_gradient}

    def _parameters(self, without: Collection[int] = ()) -> dict[str, Any]:
        """Return the parameters of all but these optimizers, by their places."""
        return {
            f"{index}.{place}": parameter
            for index, each in enumerate(self._optimizers)
            if index not in without
            for place, parameter in enumerate(parameters_of(each.optimizer))
        }


def _is_dygraph(each: Wrapped) -> bool:
    parameters = parameters_of(each.optimizer)
    return bool(parameters) and hasattr(parameters[0], "_grad_ivar")


def _gradient_in_any_form(parameter: Any) -> Any:
    gradient = getattr(parameter, "main_grad", None)
    gradient = parameter._grad_ivar() if gradient is None else gradient
    return gradient if gradient is not None and gradient._is_initialized() else None


def dense_gradient(parameter: Any) -> Any:
    """Return its gradient if that is one dense tensor, which a checkpoint can hold."""
    gradient = _gradient_in_any_form(parameter)
    return gradient if gradient is not None and gradient.is_dense() else None


def _has_gradient(parameter: Any) -> bool:
    """Say whether any value of its gradient is other than zero. A sample could miss that."""
    gradient = _gradient_in_any_form(parameter)
    if gradient is None:
        return False
    if gradient.is_selected_rows():
        return bool(gradient.rows())
    if gradient.is_dist():
        gradient = gradient._local_value()
    return gradient.is_dense() and any(map(np.any, LiveTensor(gradient).source().chunks()))


def _set_gradient(parameter: Any, values: Any, *, create: bool) -> None:
    """Write the values, or else zeros. That is in place, since it may be part of a fused buffer."""
    has_main_grad = hasattr(parameter, "main_grad")
    if dense_gradient(parameter) is None and create:
        zeros = paddle.zeros(parameter.shape, "float32" if has_main_grad else parameter.dtype)
        setattr(parameter, "main_grad" if has_main_grad else "grad", zeros)
    if (gradient := dense_gradient(parameter)) is not None:
        with paddle.no_grad():
            if values is None:
                gradient.zero_()
            else:
                gradient.copy_(values, True)
