"""Decides which of a PyTorch file's tensors are laid out otherwise than in Paddle."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

from ppckpt.errors import some_of
from ppckpt.tensors import Shape, Tensor
from ppckpt.weights import kinds
from ppckpt.weights.origins import Origin


class TorchLayout:
    """The layout of one file, and an account of what had to be assumed about it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self._conv1d: list[str] = []
        self._undecided: list[str] = []
        self._unknown: list[str] = []

    def origin_of(self, key: str, kind: str | None, shape: Shape, stored_key: str) -> Origin:
        """Return how the model's weight of this kind and shape is made from a stored tensor."""
        stored = self.tensors[stored_key].shape
        if (axis := kinds.gain_axis(kind)) is not None:
            # PyTorch keeps the other axes, with length 1. It fits only along the same axis.
            size = math.prod(stored)
            is_along_axis = size == 1 or (axis < len(stored) and stored[axis] == size)
            fits = size == math.prod(shape) and is_along_axis
            return Origin((stored_key,), shape=stored if fits else None)
        if kind == kinds.LINEAR:
            return Origin((stored_key,), self.has_outputs_first(stored_key))
        if len(shape) != 2 or kinds.is_known(kind):
            return Origin((stored_key,))
        if stored == shape and is_square(shape):
            self._unknown.append(f"{key} ({kinds.layer_class(kind)})")
        return Origin((stored_key,), stored != shape and stored[::-1] == shape)

    def has_outputs_first(self, key: str) -> bool:
        """Whether a linear layer's matrix is stored as that of PyTorch's `Linear` is.

        Transformers' `Conv1D`, as in GPT-2, is a linear layer that has its inputs first. The
        length of its bias gives it away. A square one goes with the nearest that are not square.
        """
        if len(self.tensors[key].shape) != 2:
            return False
        if not self._votes or self.bias_of(key) is None:
            return True
        votes = next(self._votes[place] for place in _places(key) if place in self._votes)
        if len(votes) > 1:
            self._undecided.append(key)
        elif False in votes:
            self._conv1d.append(key)
        return True in votes

    def bias_of(self, key: str) -> Tensor | None:
        if not key.endswith("weight"):
            return None
        bias = self.tensors.get(key.removesuffix("weight") + "bias")
        return bias if bias is not None and len(bias.shape) == 1 else None

    @functools.cached_property
    def _votes(self) -> dict[str, set[bool]]:
        """For each layer, whether the matrices in it that tell have their outputs first.

        Empty if all of the file's do.
        """
        votes = defaultdict(set)
        for key, tensor in self.tensors.items():
            bias = self.bias_of(key) if len(tensor.shape) == 2 else None
            if bias is not None and tensor.shape.count(bias.size) == 1:
                for place in _places(key):
                    votes[place].add(tensor.shape[0] == bias.size)
        return dict(votes) if False in votes.get("", ()) else {}

    def notes(self) -> list[str]:
        if not self._conv1d:
            return []
        return [
            "Their biases show that these matrices have their inputs first, as Transformers' "
            f"Conv1D and Paddle's Linear do: {some_of(dict.fromkeys(self._conv1d), 3)}."
        ]

    def warnings(self) -> list[str]:
        warnings = []
        if self._undecided:
            warnings.append(
                "The file mixes Linear and Conv1D layers, and these square matrices were taken "
                f"to be a Linear's: {some_of(self._undecided)}. Transpose any that is not."
            )
        if self._unknown:
            warnings.append(
                "These square matrices belong to layers of an unknown kind, and were not "
                f"transposed: {some_of(self._unknown)}. If such a layer computes `x @ weight` "
                "where PyTorch has a Linear, derive it from nn.Linear, or transpose its weight."
            )
        return warnings


def is_square(shape: Shape) -> bool:
    """Whether it is a matrix that a transposition changes, and whose shape does not show it."""
    return len(shape) == 2 and shape[0] == shape[1] > 1


def _places(key: str) -> list[str]:
    """Return the key and the layers round it, the innermost first. The whole model is ""."""
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
