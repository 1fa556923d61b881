"""Expert parallelism: each rank of a group has some of a layer's experts.

PaddleNLP's and PaddleFormers' layers list all experts, with None for those of other ranks. Paddle's
own `MoELayer` lists only this rank's. A checkpoint has each expert under its number among all.
"""

from typing import Any

from ppckpt.runtime.parallel.shares import RankSet, is_a, peers_across
from ppckpt.runtime.ranks import current

_LIST = "experts"


def _group_of(layer: Any) -> Any:
    """The ranks among which the layer's experts are spread. None if they are not."""
    experts = layer._sub_layers.get(_LIST)
    if experts is None:
        return None
    if is_a(layer, "MoELayer"):
        group = layer.group
    elif any(expert is None for expert in experts._sub_layers.values()):
        group = getattr(layer, "moe_group", None)
    else:
        return None
    return group if getattr(group, "nranks", 1) > 1 else None


def _first_number(layer: Any) -> int:
    """What is added to an expert's index in the layer's list to give its number among all."""
    group = _group_of(layer)
    if group is None or not is_a(layer, "MoELayer"):
        return 0
    return group.ranks.index(current().rank) * len(layer.experts)


def renumbered(layer: Any, sublayers: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A Layer's sub-layers by name, with its experts under their numbers among all."""
    first = _first_number(layer) if _LIST in layer._sub_layers else 0
    if not first:
        return sublayers
    found = []
    for name, child in sublayers:
        if name == _LIST:
            found += [(f"{name}.{first + index}", expert) for index, expert in enumerate(child)]
        else:
            found.append((name, child))
    return found


class Experts:
    """This rank's experts of one layer.

    Attributes:
        prefix: What their keys begin with, before the number.
        replicas: The ranks that have the same experts.
        is_renumbered: Whether the layer's own numbers for them are not those among all.
    """

    def __init__(self, layer_prefix: str, layer: Any) -> None:
        group, listed = _group_of(layer), list(layer.experts._sub_layers.values())
        self.prefix = f"{layer_prefix}{_LIST}."
        self.replicas: RankSet = peers_across(group.ranks)
        self.is_renumbered = is_a(layer, "MoELayer")
        self._first = _first_number(layer)
        self._count = len(listed) * (group.nranks if self.is_renumbered else 1)
        self._own = {self._first + at for at, expert in enumerate(listed) if expert is not None}

    def is_on_another(self, key: str) -> bool:
        """Whether a stored key is that of an expert on another rank."""
        number, _ = self._split(key)
        return number is not None and number < self._count and number not in self._own

    def local_key(self, key: str) -> str | None:
        """The key that `state_dict()` has for a tensor of one of these experts."""
        number, rest = self._split(key)
        return None if number is None else f"{self.prefix}{number - self._first}.{rest}"

    def _split(self, key: str) -> tuple[int | None, str]:
        number, _, rest = key.removeprefix(self.prefix).partition(".")
        return int(number) if key.startswith(self.prefix) and number.isdecimal() else None, rest


def find(layers: list[tuple[str, Any]]) -> list[Experts]:
    """The experts of each Layer that spreads them over several ranks."""
    return [Experts(prefix, layer) for prefix, layer in layers if _group_of(layer)]
