"""Finds attention's Q, K and V where one side has them in one tensor and the other in three."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ppckpt.errors import some_of
from ppckpt.tensors import Shape, Tensor
from ppckpt.weights.origins import Fusion, Origin

# Each stands before `weight` or `bias`.
_SEPARATE = (
    ("q_proj.", "k_proj.", "v_proj."),
    ("q_proj_", "k_proj_", "v_proj_"),
    ("query.", "key.", "value."),
    ("q.", "k.", "v."),
    ("q_lin.", "k_lin.", "v_lin."),
    ("to_q.", "to_k.", "to_v."),
    ("wq.", "wk.", "wv."),
    ("linear_q.", "linear_k.", "linear_v."),
)
# All of Q, then K, then V: PyTorch's MultiheadAttention, GPT-2 and the vision transformers.
_FUSED_IN_ONE_GROUP = ("in_proj_", "in_proj.", "c_attn.", "qkv.", "to_qkv.")
# Some models go head by head under these names, and some do not. No shape tells which.
_FUSED_IN_ANY_ORDER = ("qkv_proj.", "query_key_value.", "Wqkv.", "wqkv.", "W_pack.")


class _Group(NamedTuple):
    fused: str
    separate: tuple[str, ...]
    order_is_known: bool


@dataclass
class Projections:
    origins: dict[str, Origin] = field(default_factory=dict)  # By the model's keys.
    order_unknown: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        fusions = [origin.fusion for origin in self.origins.values() if origin.fusion]
        if not fusions:
            return []
        groups = fusions[0].groups
        order = "all of Q, then K, then V" if groups == 1 else f"{groups} groups of Q, K and V"
        return [f"Split or fused as {order}: {some_of(self.origins, 3)}."]

    def advice(self, option: str) -> str:
        """Say what to do about `order_unknown`."""
        return (
            f"Models differ in how {some_of(self.order_unknown, 2)} holds Q, K and V, so it was "
            f"not matched. Set {option} to 1 if it has all of Q first, or to the number of key "
            "heads if it goes head by head."
        )


def find_projections(
    missing: Mapping[str, tuple[str, Shape]],
    spare: Mapping[str, str],
    stored: Mapping[str, Tensor],
    is_transposed: Callable[[str], bool],
    groups: int | None,
) -> Projections:
    """Pair the weights that found no tensor with the tensors that found no weight.

    Args:
        missing: For the key that the file would have, the model's key and shape.
        spare: For each of the file's unused keys after renaming, its key in `stored`.
        is_transposed: Tells whether a linear layer's tensor in `stored` has its outputs first.
        groups: Into how many groups of Q, K and V a fused tensor falls, if the user said so.
    """
    found = Projections()

    def shape_in_paddle(name: str) -> Shape:
        shape = stored[spare[name]].shape
        return shape[::-1] if is_transposed(spare[name]) else shape

    def fitting_widths(group: _Group, fused: Shape, parts: list[Shape]) -> tuple[int, ...] | None:
        if len(fused) not in (1, 2) or any(len(part) != len(fused) for part in parts):
            return None
        widths = tuple(part[-1] for part in parts)
        if sum(widths) != fused[-1] or any(part[:-1] != fused[:-1] for part in parts):
            return None
        if not (groups or group.order_is_known):
            found.order_unknown.append(group.fused)
            return None
        return None if any(width % (groups or 1) for width in widths) else widths

    for group in _groups(spare, missing):  # The file has them fused.
        keys, shapes = zip(*(missing[name] for name in group.separate))
        if widths := fitting_widths(group, shape_in_paddle(group.fused), list(shapes)):
            stored_key = spare[group.fused]
            for part, key in enumerate(keys):
                fusion = Fusion(widths, groups or 1, part)
                found.origins[key] = Origin((stored_key,), is_transposed(stored_key), None, fusion)

    for group in _groups(missing, spare):  # The model has them fused.
        key, shape = missing[group.fused]
        stored_keys = tuple(spare[name] for name in group.separate)
        forms = {(stored[each].dtype, is_transposed(each)) for each in stored_keys}
        widths = fitting_widths(group, shape, list(map(shape_in_paddle, group.separate)))
        if widths and len(forms) == 1:
            fusion = Fusion(widths, groups or 1, None)
            found.origins[key] = Origin(stored_keys, is_transposed(stored_keys[0]), None, fusion)
    return found


def _groups(fused_keys: Collection[str], separate_keys: Collection[str]) -> Iterator[_Group]:
    """Yield each fused key for which the other side has all three parts in the same layer."""
    for key in fused_keys:
        ending = "weight" if key.endswith("weight") else "bias"
        for fused in (*_FUSED_IN_ONE_GROUP, *_FUSED_IN_ANY_ORDER):
            if not f".{key}".endswith(f".{fused}{ending}"):
                continue
            layer = key.removesuffix(fused + ending)
            for names in _SEPARATE:
                separate = tuple(layer + name + ending for name in names)
                if all(name in separate_keys for name in separate):
                    yield _Group(key, separate, fused in _FUSED_IN_ONE_GROUP)
