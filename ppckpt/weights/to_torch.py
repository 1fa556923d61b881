"""Gives Paddle weights the names and the layout that they have in PyTorch."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppckpt.errors import MismatchError, some_of
from ppckpt.tensors import Shape, Tensor
from ppckpt.tensors.casts import as_numbers
from ppckpt.weights import kinds
from ppckpt.weights.attention import find_projections
from ppckpt.weights.keys import AmbiguousPrefixError, expected_keys, find_prefix
from ppckpt.weights.origins import Origin, send_back
from ppckpt.weights.record import Described
from ppckpt.weights.torch_layout import TorchLayout, is_square

_COUNTER = "num_batches_tracked"  # Paddle has none, and PyTorch loads a BatchNorm without it.
_COMPARED_ROWS = 256


@dataclass
class Options:
    pattern: Mapping[str, Tensor] | None = None  # PyTorch weights of the same model.
    pattern_path: str = ""
    transpose: Sequence[re.Pattern[str]] = ()  # For the matrices of which nothing else tells.
    qkv_groups: int | None = None


@dataclass
class Converted:
    tensors: dict[str, Tensor]
    resized: list[str] = field(default_factory=list)  # The original had another shape.
    warnings: list[str] = field(default_factory=list)


def to_torch(model: Described, options: Options) -> Converted:
    """Go by the recorded origins first, then by the pattern, and then by the recorded kinds."""
    return _Converter(model, options).convert()


class _Converter:
    def __init__(self, model: Described, options: Options) -> None:
        self._path, self._weights, self._record = model
        self._options = options
        self._tensors = model.weights.tensors
        self._origins: dict[str, Origin] = {}
        self._unknown: list[str] = []  # Matrices whose layout nothing tells.
        self._warnings: list[str] = []

    def convert(self) -> Converted:
        pattern = self._options.pattern
        for key, origin in self._record.origins.items():
            is_in_pattern = pattern is None or all(name in pattern for name in origin.keys)
            if key in self._tensors and is_in_pattern:
                self._origins[key] = origin
        if pattern is not None:
            self._follow_pattern(pattern)
        self._name_the_rest()
        self._report_unknown()
        origins = self._without_repeats()
        result = Converted(send_back(origins, self._tensors), warnings=self._warnings)
        if pattern is None:
            result.resized = [each.keys[0] for each in origins.values() if each.was_resized]
        else:
            self._compare_with_pattern(result, pattern)
        return result

    def _remaining(self) -> list[str]:
        return [key for key in self._tensors if key not in self._origins]

    def _follow_pattern(self, pattern: Mapping[str, Tensor]) -> None:
        used = {name for origin in self._origins.values() for name in origin.keys}
        spare = {name: name for name in pattern if name not in used}
        layout, missing = TorchLayout(pattern), {}
        for key, name in self._names_in(spare).items():
            if spare.pop(name, None):
                self._origins[key] = self._origin_in_pattern(key, name, layout)
            else:
                missing[name] = key, self._tensors[key].shape
        projections = find_projections(
            missing, spare, pattern, layout.has_outputs_first, self._options.qkv_groups
        )
        self._origins |= projections.origins
        if projections.order_unknown:
            raise MismatchError(projections.advice("--qkv-groups"))
        self._warnings += layout.warnings()
        if not self._origins:
            raise MismatchError(
                f"No key of {self._path} is in {self._options.pattern_path}.\n"
                f"  the source has   {some_of(map(repr, self._tensors), 4)}\n"
                f"  the pattern has  {some_of(map(repr, pattern), 4)}\n"
                "Give the source the pattern's keys with --rename."
            )

    def _names_in(self, pattern_keys: Mapping[str, str]) -> dict[str, str]:
        """Return the name under which the pattern has, or would have, each remaining weight."""
        keys = dict.fromkeys(self._remaining())
        scales = {key: kinds.SCALE for key in keys if key.endswith((".scale", "._weight"))}
        spelt = kinds.spell_as_torch(keys, scales | self._record.kinds, pattern_keys)
        try:
            prefix = find_prefix(pattern_keys, set(spelt.values()), self._path)
        except AmbiguousPrefixError as error:
            raise MismatchError(
                f"{self._path} fits {self._options.pattern_path} under several prefixes: "
                f"{some_of(repr(prefix.text) for prefix in error.prefixes)}. Choose one with "
                "--select or --rename."
            ) from None
        return expected_keys(spelt, pattern_keys, prefix)

    def _origin_in_pattern(self, key: str, name: str, layout: TorchLayout) -> Origin:
        tensor, original = self._tensors[key], layout.tensors[name]
        kind = self._record.kinds.get(key)
        if kinds.is_known(kind):
            return layout.origin_of(key, kind, tensor.shape, name)
        if len(tensor.shape) != len(original.shape):  # As the gain of a normalised weight is.
            return Origin((name,), shape=original.shape if original.size == tensor.size else None)
        if len(tensor.shape) != 2:
            return Origin((name,))
        is_transposed = _is_transposed_by_shape(tensor.shape, original.shape)
        if is_transposed is None and tensor.shape == original.shape:
            is_transposed = _is_transposed_by_values(tensor, original)
        if is_transposed is None and layout.bias_of(name) is not None:
            is_transposed = layout.has_outputs_first(name)
        if is_transposed is None:
            is_transposed = self._is_transposed_by_request(key)
        return Origin((name,), is_transposed)

    def _name_the_rest(self) -> None:
        """Give each weight that has no original the name that its layer would have in PyTorch."""
        has_originals = bool(self._origins)
        variables = self._weights.names
        # A recurrent layer has each weight under PyTorch's name, and again under its cell's.
        placed = {
            name for key, name in variables.items() if key in self._origins or ".cell" not in key
        }
        new_keys = []
        for key in self._remaining():
            kind = self._record.kinds.get(key)
            if kind is None and key.endswith("._weight") and len(self._tensors[key].shape) == 1:
                kind = kinds.SCALE  # PReLU's.
            is_second_key = ".cell" in key and variables.get(key) in placed
            if kind != kinds.CELL and not is_second_key:
                self._origins[key] = self._origin_by_kind(key, kind)
                new_keys.append(key)
        if has_originals and new_keys:
            self._warnings.append(
                f"These have no original in PyTorch, and keep their names: {some_of(new_keys)}. "
                "Use --rename to name them, or --exclude to leave them out."
            )

    def _origin_by_kind(self, key: str, kind: str | None) -> Origin:
        name, tensor = kinds.torch_key(key, kind), self._tensors[key]
        if (axis := kinds.gain_axis(kind)) is not None:
            direction = self._tensors.get(key.removesuffix("_g") + "_v", tensor)
            shape = tuple(tensor.size if n == axis else 1 for n in range(len(direction.shape)))
            return Origin((name,), shape=shape if axis >= 0 else ())
        if len(tensor.shape) == 2 and not kinds.is_known(kind):
            return Origin((name,), self._is_transposed_by_request(key))
        return Origin((name,), kind == kinds.LINEAR)

    def _is_transposed_by_request(self, key: str) -> bool:
        if not self._options.transpose:
            self._unknown.append(key)
        return any(pattern.search(key) for pattern in self._options.transpose)

    def _report_unknown(self) -> None:
        recorded = self._record.kinds
        if unrecorded := [key for key in self._unknown if key not in recorded]:
            way_out = "Name PyTorch weights of this model with --like, or the Linear layers'"
            if self._options.pattern is not None:
                way_out = "The pattern does not settle it. Name the Linear layers'"
            raise MismatchError(
                f"{self._path} does not record which of these matrices belong to Linear layers, "
                f"which PyTorch transposes: {some_of(unrecorded, 8)}. {way_out} weights with "
                "--transpose."
            )
        if self._unknown:
            layers = (f"{key} ({kinds.layer_class(recorded[key])})" for key in self._unknown)
            self._warnings.append(
                "These matrices belong to layers of an unknown kind, and were not transposed: "
                f"{some_of(layers)}. If such a layer computes `x @ weight` where PyTorch has a "
                "Linear, name its weight with --transpose."
            )

    def _without_repeats(self) -> dict[str, Origin]:
        """Return the origins in the weights' order, with a tied weight under one key only."""
        first_keys: dict[Origin, str] = {}
        origins = {}
        for key in self._tensors:
            if (origin := self._origins.get(key)) is None:
                continue
            first = first_keys.setdefault(origin, key)
            if first == key or not _is_equal(self._tensors[first], self._tensors[key]):
                origins[key] = origin
        return origins

    def _compare_with_pattern(self, result: Converted, pattern: Mapping[str, Tensor]) -> None:
        for name, tensor in result.tensors.items():
            if name in pattern and tensor.shape != pattern[name].shape:
                result.resized.append(name)
        absent = [name for name in pattern if name not in result.tensors]
        if absent := [name for name in absent if not name.endswith(_COUNTER)]:
            result.warnings.append(
                f"{self._options.pattern_path} has {len(absent)} tensors that {self._path} lacks, "
                f"and they are not written: {some_of(absent)}."
            )


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.read().tobytes() == other.read().tobytes()


def _is_transposed_by_shape(shape: Shape, original: Shape) -> bool | None:
    """Tell it by the axes that agree. With a new head or vocabulary, only one does."""
    if shape == original and not is_square(shape):
        return False
    straight = sum(ours == theirs for ours, theirs in zip(shape, original))
    turned = sum(ours == theirs for ours, theirs in zip(shape[::-1], original))
    return None if straight == turned else turned > straight


def _is_transposed_by_values(tensor: Tensor, original: Tensor) -> bool | None:
    """Tell it for a square matrix that was fine-tuned from the original, and still resembles it."""
    ours, theirs = (
        as_numbers(each.read(), each.dtype)[:_COMPARED_ROWS, :_COMPARED_ROWS].astype(np.float64)
        for each in (tensor, original)
    )
    # Only this part of a matrix differs from its transpose, and it does so by its sign.
    ours, theirs = ours - ours.T, theirs - theirs.T
    norms = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
    if not 0 < norms < math.inf:
        return None
    likeness = float((ours * theirs).sum()) / norms
    # Unrelated matrices reach 1 / sqrt(pairs) by chance.
    pairs = len(ours) * (len(ours) - 1) // 2
    return likeness < 0 if abs(likeness) > 5 / math.sqrt(pairs) else None
