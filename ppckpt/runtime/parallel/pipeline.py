"""Fleet's pipelines: a rank has only its stage's layers, under their index in the whole."""

from collections.abc import Iterable
from typing import Any

from ppckpt.runtime.parallel.shares import RankSet, is_a

_SHARED_LAYERS = "shared_layers"


def sublayers(layer: Any) -> list[tuple[str, Any]]:
    """A Layer's sub-layers by name. A pipeline's are named as they are without interleaving."""
    if not is_a(layer, "PipelineLayer") or getattr(layer, "use_cudagraph", False):
        return list(layer._sub_layers.items())
    tied, found = set(map(id, layer.shared_layers.values())), []
    for name, child in layer._sub_layers.items():
        if not is_a(child, "PipelineLayerChunk"):
            found.append((name, child))
            continue
        # A chunk is named for its first layer, and counts from there.
        inside = ((index, x) for index, x in child._sub_layers.items() if id(x) not in tied)
        found += [(str(int(name) + int(index)), x) for index, x in inside]
    return found


class Stage:
    """This rank's stage of a PipelineLayer.

    Attributes:
        prefix: What the PipelineLayer's keys begin with.
        ranks: The ranks that have this stage.
        ties: By its id, the name of each tensor that Fleet keeps equal on several stages.
        tied: Those of the `ties` that an earlier stage has, and stores.
        copies: For the other tensors of their layers, the index of the layer that uses them here.
    """

    def __init__(self, prefix: str, layer: Any) -> None:
        self.prefix = prefix
        self.ranks: RankSet = tuple(sorted(layer._topo.get_axis_list("pipe", layer._stage_id)))
        self.ties: dict[int, str] = {}
        self.tied: dict[int, str] = {}
        self.copies: dict[int, int] = {}
        self._layer = layer
        self._uses: dict[str, list[int]] = {}  # The indices at which each shared layer is used.
        for index, description in enumerate(layer._layers_desc):
            if is_a(description, "SharedLayerDesc"):
                self._uses.setdefault(description.layer_name, []).append(index)
        for name, shared in layer.shared_layers.items():
            self._note_shared_layer(name, shared)

    def _note_shared_layer(self, name: str, shared: Any) -> None:
        index = next(filter(self._has, self._uses[name]))
        attributes = self._layer._layers_desc[index].shared_weight_attr
        if isinstance(attributes, str):
            attributes = [attributes]
        ties = {
            id(getattr(shared, attribute)): f"{self.prefix}{name}/{position}"
            for position, attribute in enumerate(attributes)
        }
        self.ties |= ties
        if index == self._uses[name][0]:
            return
        self.tied |= ties
        prefixes = self._own_prefixes()
        if prefixes.get(str(index)) != prefixes.get(str(self._uses[name][0])):
            return  # Its other tensors have keys of their own.
        for tensor in (*shared.parameters(), *shared.buffers()):
            if id(tensor) not in ties:
                self.copies[id(tensor)] = index

    def _own_prefixes(self) -> dict[str, str]:
        """By each layer's index, the prefix that PaddleNLP's and PaddleFormers' classes give it."""
        return getattr(self._layer, "get_sequential_name_prefixes", dict)()

    def keys_of_first_use(self, tie: str, keys: Iterable[str]) -> list[str]:
        """Those of the keys that belong to a tie's first layer, as far as its prefix shows."""
        prefixes = self._own_prefixes()
        name = tie.removeprefix(self.prefix).rpartition("/")[0]
        if (own := prefixes.get(str(self._uses[name][0]))) is None:
            return []
        start = f"{self.prefix}{own}."
        others = [f"{self.prefix}{prefix}." for prefix in prefixes.values() if prefix != own]
        inner = tuple(prefix for prefix in others if prefix.startswith(start))
        return [key for key in keys if key.startswith(start) and not key.startswith(inner)]

    def _has(self, index: int) -> bool:
        layer = self._layer
        if hasattr(layer, "_start_poss"):
            return any(a <= index < b for a, b in zip(layer._start_poss, layer._end_poss))
        return layer._start_pos <= index < layer._end_pos

    def has_later_use(self, index: str) -> bool:
        """Whether the layer of this index is a tied one, on a later stage than its first use."""
        stage_of = self._layer.get_stage_from_index
        return any(
            index == str(use) and stage_of(use) != stage_of(uses[0])
            for uses in self._uses.values()
            for use in uses
        )

    def is_on_another(self, key: str) -> bool:
        """Whether a stored key is another stage's to load, or to find unexpected."""
        if not key.startswith(self.prefix):
            return False
        first, _, rest = key.removeprefix(self.prefix).partition(".")
        if first == _SHARED_LAYERS:
            uses = self._uses.get(rest.partition(".")[0], ())
            return bool(uses) and not any(map(self._has, uses))
        is_index = first.isdecimal() and int(first) < len(self._layer._layers_desc)
        return is_index and not self._has(int(first))
