"""Finds out which weights hold several projections side by side on each tensor-parallel rank.

Only the model knows. PaddleNLP's and PaddleFormers' models have rules for their own converters,
which are asked here, and users call `declare_fused` for a layer of their own.
"""

import copy
import functools
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from ppckpt.errors import ConfigError
from ppckpt.tensors import Shape
from ppckpt.tensors.interleaving import Interleaving, from_runs, of_parts

_DECLARED = "_ppckpt_parts"  # The attribute in which a parameter keeps its declared `_Parts`.
# A rule of PaddleFormers', such as "gate.weight^T, up.weight^T -> up_gate.weight, fused_ffn".
# Its `fused_qkv` is grouped by head, so each rank has a plain slice of that.
_FUSING_STATEMENT = re.compile(r"->\s*([^,\s]+)\s*,\s*(fused_ffn|fused_qkv_old)\b(.*)")

# Takes a weight's whole shape and a degree of tensor parallelism.
Rule = Callable[[Shape, int], Interleaving | None]


@dataclass(frozen=True)
class _Parts:
    """The rule by which each rank has an equal slice of every part."""

    name: str
    proportions: tuple[int, ...]
    axis: int = -1

    def __call__(self, shape: Shape, degree: int) -> Interleaving | None:
        unit, rest = divmod(shape[self.axis], sum(self.proportions))
        widths = [unit * proportion for proportion in self.proportions]
        if rest or any(width % degree for width in widths):
            raise ConfigError(
                f"{self.name}, of shape {list(shape)}, cannot be cut into parts in the proportions "
                f"{list(self.proportions)} on each of {degree} rank(s). Check its declared parts."
            )
        return of_parts(self.axis % len(shape), widths, degree)


def declare_fused(layer: Any, parts: int | Sequence[int], *, axis: int = -1) -> None:
    """Check the arguments of `ppckpt.declare_fused`, and keep the rule on the parameter."""
    tensor = getattr(layer, "weight", None) if isinstance(layer, paddle.nn.Layer) else layer
    if not isinstance(tensor, paddle.Tensor):
        raise ConfigError(
            f"declare_fused takes a parameter, or a Layer with one, not a {type(layer).__name__}."
        )
    widths: Any = [1] * int(parts) if isinstance(parts, numbers.Integral) else parts
    is_list = isinstance(widths, list | tuple) and len(widths) > 0
    if not (is_list and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in widths)):
        raise ConfigError(f"parts must be a count or a list of widths, not {parts!r}.")
    if not isinstance(axis, int) or not -tensor.ndim <= axis < tensor.ndim:
        raise ConfigError(f"{tensor.name}, of shape {list(tensor.shape)}, has no axis {axis!r}.")
    proportions = tuple(int(width // np.gcd.reduce(widths)) for width in widths)
    rule = _Parts(tensor.name, proportions, axis % tensor.ndim - tensor.ndim)
    rule(tuple(tensor.shape), 1)
    setattr(tensor, _DECLARED, rule)


class FusedWeights:
    """The rules of one model, given its Layers with their prefixes and its tensors by key."""

    def __init__(self, layers: list[tuple[str, Any]], tensors: Mapping[str, Any]) -> None:
        self._keys: dict[int, list[str]] = {}
        self._layer_of: dict[int, Any] = {}
        for key, tensor in tensors.items():
            self._keys.setdefault(id(tensor), []).append(key)
        for prefix, layer in layers:
            for name, tensor in layer._parameters.items():
                self._keys.setdefault(id(tensor), []).append(prefix + name)
                self._layer_of[id(tensor)] = layer
        self._libraries = [_LibraryRules(layer) for _, layer in layers if _has_rules(layer)]
        self._fused_mlps = {
            id(layer.gate_up_fused_proj) for _, layer in layers if _is_fused_mlp(layer)
        }

    @property
    def is_informed(self) -> bool:
        """Whether the model says anything of fused weights, be it that it has none."""
        layers = self._layer_of.values()
        declared = (hasattr(p, _DECLARED) for layer in layers for p in layer._parameters.values())
        return bool(self._libraries) or any(declared)

    def interleaving(self, tensor: Any, shape: Shape, degree: int) -> Interleaving | None:
        """How `degree` ranks interleave a tensor of this whole shape. None for plain slices."""
        if not shape:
            return None
        if rule := self._rule_for(tensor):
            return rule(shape, degree)
        # A bias, or a LoRA matrix, has the columns of its layer's weight.
        layer = self._layer_of.get(id(tensor))
        weight = layer._parameters.get("weight") if layer is not None else None
        if weight is None or weight.shape[-1:] != tensor.shape[-1:]:
            return None
        rule, last = self._rule_for(weight), weight.ndim - 1
        found = rule((*weight.shape[:-1], shape[-1]), degree) if rule else None
        return found._replace(axis=len(shape) - 1) if found and found.axis == last else None

    def _rule_for(self, tensor: Any) -> Rule | None:
        if declared := getattr(tensor, _DECLARED, None):
            return declared
        layer = self._layer_of.get(id(tensor))
        if layer is not None and id(layer) in self._fused_mlps and tensor is layer.weight:
            return _Parts(tensor.name, (1, 1))
        for library in self._libraries:
            for key in self._keys.get(id(tensor), ()) if library.covers(tensor) else ():
                if rule := library.rule_for(key):
                    return rule
        return None


def _has_rules(layer: Any) -> bool:
    methods = ("_get_tensor_parallel_mappings", "_gen_aoa_config")
    return any(getattr(type(layer), name, None) for name in methods) and hasattr(layer, "config")


def _is_fused_mlp(layer: Any) -> bool:
    """PaddleNLP's MLPs say so themselves. The rules of its QWen and Qwen2-MoE leave them out."""
    return bool(vars(layer).get("fuse_attention_ffn")) and "gate_up_fused_proj" in layer._sub_layers


class _LibraryRules:
    """What a model of PaddleNLP's or PaddleFormers' tells of its own weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors = set(map(id, model.parameters()))
        self._splitters: dict[tuple[int, int], Mapping[str, Any]] = {}
        self._probed: dict[tuple[int, Shape, int], Interleaving | None] = {}

    def covers(self, tensor: Any) -> bool:
        return id(tensor) in self._tensors

    def rule_for(self, key: str) -> Rule | None:
        """The rules' keys may lack the model's prefix."""
        names = key.split(".")
        for suffix in (".".join(names[start:]) for start in range(len(names))):
            if suffix in self._splitters_of(0, 2):
                return functools.partial(self._probe, suffix)
            for pattern, proportions in self._fusing_statements:
                if pattern.fullmatch(suffix):
                    return _Parts(key, proportions)
        return None

    @functools.cached_property
    def _fusing_statements(self) -> list[tuple[re.Pattern[str], tuple[int, ...]]]:
        make = getattr(self._model, "_gen_aoa_config", None)
        statements = make(self._model.config)["aoa_statements"] if make else ()
        found = []
        for match in filter(None, map(_FUSING_STATEMENT.search, statements)):
            target, kind, rest = match.groups()
            options = {name: int(value) for name, value in re.findall(r"(\w+)\s*=\s*(\d+)", rest)}
            proportions: tuple[int, ...] = (1, 1)
            if kind == "fused_qkv_old":
                queries, keys = options["num_heads"], options["num_key_value_groups"]
                proportions = (queries, keys, keys)
            pattern = r"\d+".join(map(re.escape, re.split(r"\$\w+|\*", target)))
            found.append((re.compile(pattern), proportions))
        return found

    def _splitters_of(self, rank: int, degree: int) -> Mapping[str, Any]:
        """For each key, the function that cuts this rank's part out of the whole array."""
        if (rank, degree) not in self._splitters:
            make = getattr(type(self._model), "_get_tensor_parallel_mappings", None)
            config = copy.copy(self._model.config)
            config.tensor_parallel_rank = rank
            config.tensor_parallel_degree = config.tensor_model_parallel_size = degree
            try:
                self._splitters[rank, degree] = make(config, is_split=True) if make else {}
            except (NotImplementedError, KeyError):  # It has no rules, or none for this degree.
                self._splitters[rank, degree] = {}
        return self._splitters[rank, degree]

    def _probe(self, key: str, shape: Shape, degree: int) -> Interleaving | None:
        splitters = [self._splitters_of(rank, degree).get(key) for rank in range(degree)]
        if None in splitters or len(shape) > 2:
            return None
        case = id(splitters[0]), shape, degree  # All blocks of a model share their functions.
        if case not in self._probed:
            self._probed[case] = _interleaving_by(splitters, shape)
        return self._probed[case]


def _interleaving_by(splitters: list[Any], shape: Shape) -> Interleaving | None:
    """Have each rank's function cut an array of indices, and see which ones it takes."""
    degree = len(splitters)
    for axis, length in enumerate(shape):
        # Any rule can cut the other axis too, if it has six items for each rank.
        probe_shape = [length if other == axis else 6 * degree for other in range(len(shape))]
        indices = np.indices(probe_shape, np.int32, sparse=True)[axis]
        try:
            parts = [split(np.broadcast_to(indices, probe_shape)) for split in splitters]
        except (AssertionError, ValueError):  # This length cannot be split so.
            continue
        if parts[0].shape[axis] * degree == length:
            lines = [np.moveaxis(part, axis, 0).reshape(length // degree, -1) for part in parts]
            found = from_runs(axis, _runs_in(np.concatenate(lines)[:, 0]))
            return found if found and found.covers(length) else None
    return None


def _runs_in(indices: Any) -> Iterator[tuple[int, int]]:
    for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
        yield int(run[0]), len(run)
