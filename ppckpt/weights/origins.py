"""How a weight is made from another file's tensors, and how those are made from it again."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppckpt.errors import MismatchError
from ppckpt.tensors import Array, ComputedTensor, Shape, Tensor, reshaped


class Fusion(NamedTuple):
    """Attention's Q, K and V, side by side on the last axis of one tensor in Paddle's layout."""

    widths: tuple[int, ...]  # Of Q, K and V.
    groups: int  # The axis has this many equal groups, each with its share of Q, then K, then V.
    part: int | None  # Which of the three the model's weight is. None if the model's is the fused.


class Origin(NamedTuple):
    keys: tuple[str, ...]  # In the file: one, or Q, K and V, or those of a tied weight.
    is_transposed: bool = False
    shape: Shape | None = None  # In the file, if it differs by axes of length 1.
    fusion: Fusion | None = None
    was_resized: bool = False  # The weight has another shape, as a new head does.

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Origin":
        keys, is_transposed, shape, fusion, was_resized = fields
        return cls(
            tuple(keys),
            is_transposed,
            None if shape is None else tuple(shape),
            fusion and Fusion(tuple(fusion[0]), *fusion[1:]),
            was_resized,
        )


def bring_in(origin: Origin, stored: Mapping[str, Tensor], shape: Shape) -> Tensor:
    """Make the weight of this shape from the file's tensors. Nothing is read yet."""
    if origin.fusion is None:
        tensor = stored[origin.keys[0]]
        if origin.shape is not None:
            return reshaped(tensor, shape)
        return transposed(tensor) if origin.is_transposed else tensor
    tensors = [stored[key] for key in origin.keys]
    if origin.is_transposed:
        tensors = list(map(transposed, tensors))
    if origin.fusion.part is None:
        return _fuse(tensors, origin.fusion)
    return _split(tensors[0], origin.fusion)[origin.fusion.part]


def send_back(origins: Mapping[str, Origin], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make the file's tensors from the weights: the inverse of `bring_in`."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key, origin in origins.items():
        groups[origin.keys].append(key)
    result: dict[str, Tensor] = {}
    makers: dict[str, str] = {}
    for names, keys in groups.items():
        origin = origins[keys[0]]
        for name, tensor in zip(names, _originals(keys, origins, weights)):
            if makers.setdefault(name, keys[0]) != keys[0]:
                raise _collision([makers[name], keys[0]], name)
            result[name] = transposed(tensor) if origin.is_transposed else tensor
    return result


def _originals(
    keys: list[str], origins: Mapping[str, Origin], weights: Mapping[str, Tensor]
) -> list[Tensor]:
    """Return a tensor for each key of the origin that these weights share."""
    origin, weight = origins[keys[0]], weights[keys[0]]
    if origin.fusion and origin.fusion.part is not None:
        return [_fuse(_parts_in_order(keys, origins, weights), origin.fusion)]
    if len(keys) > 1:
        raise _collision(keys, origin.keys[0])
    if origin.fusion:
        _check_width(keys[0], weight, sum(origin.fusion.widths))
        return _split(weight, origin.fusion)
    return [weight if origin.shape is None else reshaped(weight, origin.shape)] * len(origin.keys)


def _parts_in_order(
    keys: list[str], origins: Mapping[str, Origin], weights: Mapping[str, Tensor]
) -> list[Tensor]:
    name, parts = origins[keys[0]].keys[0], {}
    for key in keys:
        fusion = origins[key].fusion
        if fusion is None or fusion.part is None or fusion.part in parts:
            raise _collision(keys, name)
        _check_width(key, weights[key], fusion.widths[fusion.part])
        parts[fusion.part] = weights[key]
    if len(parts) < 3 or len({(part.dtype, part.shape[:-1]) for part in parts.values()}) > 1:
        raise MismatchError(
            f"{name} is made of a Q, a K and a V of one type, and there is only "
            f"{', '.join(f'{key} {weights[key]!r}' for key in keys)}. Keep all three, or none."
        )
    return [parts[index] for index in range(3)]


def _check_width(key: str, weight: Tensor, width: int) -> None:
    if weight.shape[-1:] != (width,):
        raise MismatchError(
            f"{key} is {weight!r}, and had {width} outputs when it came from PyTorch. Name "
            "PyTorch weights of the present shapes with --like."
        )


def _collision(keys: list[str], name: str) -> MismatchError:
    return MismatchError(
        f"{keys[0]} and {keys[-1]} would both be written as {name}. Keep one of their models "
        "with --select or --exclude."
    )


def transposed(tensor: Tensor) -> Tensor:
    if len(tensor.shape) != 2:
        return tensor
    return ComputedTensor(tensor.dtype, tensor.shape[::-1], lambda: tensor.values().T, [tensor])


def _by_group(values: Array, groups: int) -> Array:
    return values.reshape(*values.shape[:-1], groups, values.shape[-1] // groups)


def _fuse(parts: Sequence[Tensor], fusion: Fusion) -> Tensor:
    shape = (*parts[0].shape[:-1], sum(fusion.widths))

    def compute() -> Array:
        grouped = [_by_group(part.values(), fusion.groups) for part in parts]
        return np.concatenate(grouped, -1).reshape(shape)

    return ComputedTensor(parts[0].dtype, shape, compute, parts)


def _split(fused: Tensor, fusion: Fusion) -> list[Tensor]:
    def part(index: int) -> Tensor:
        start, width = sum(fusion.widths[:index]), fusion.widths[index]
        columns = slice(start // fusion.groups, (start + width) // fusion.groups)
        shape = (*fused.shape[:-1], width)

        def compute() -> Array:
            return _by_group(fused.values(), fusion.groups)[..., columns].reshape(shape)

        return ComputedTensor(fused.dtype, shape, compute, [fused])

    return [part(index) for index in range(3)]
