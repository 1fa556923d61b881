"""Completes stored weights with what a model that can be split knows of itself.

A pipeline stores a tied weight under one of its keys. And older releases recorded less of fused
weights and of experts than the model can tell.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from ppckpt.formats.contents import Contents, Weights
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.runtime.parallel import shares
from ppckpt.runtime.ranks import current
from ppckpt.tensors import Tensor, sliced
from ppckpt.tensors.pieces import StoredPieces


@dataclass
class Completion:
    """Makes a checkpoint's tensors mean to `model` what they meant to the job that saved them.

    Attributes:
        stored_keys: For each of the model's keys that was added, the key that the file has.
    """

    contents: Contents
    model: Model
    stored_keys: dict[str, str] = field(default_factory=dict)

    def weights(self, stored: Weights) -> Weights:
        """The stored weights, with each that the model has under the model's key."""
        tensors, names = dict(stored.tensors), dict(stored.names)
        has_pieces = bool(self.contents.manifest and self.contents.manifest.sharded)
        if not (has_pieces or self.model.stages):
            return stored
        paired = {live: key for key, live in self.model.weights.items() if key in tensors}
        for key, live in self.model.weights.items():
            source = self._stored_expert(key, stored) or key
            if source not in stored.tensors:
                source = paired.get(live) or self._first_use(live, stored) or ""
            if source in stored.tensors:
                tensors[key] = self.tensor(stored.tensors[source], live)
                if source != key:
                    self.stored_keys[key] = source
                    names[key] = stored.names.get(source, source)
        return replace(stored, tensors=tensors, names=names)

    def tensor(self, stored: Tensor, weight: LiveTensor) -> Tensor:
        """A stored weight, or one of its slots, as the whole tensor that the model means."""
        if not isinstance(stored, StoredPieces) or stored.interleaving:
            return stored
        if stored.fixed_layout:
            return _own_part(stored, weight) or stored
        layout = self._saved_layout()
        degree = layout.get("tensor", 1)
        is_declared = weight.share is not None and weight.share.is_declared
        if degree == 1 or layout.get("knows fused") or is_declared:
            return stored
        if stored.shape != weight.whole_shape or _is_never_split(weight):
            return stored
        interleaving = self.model.fused.interleaving(weight.outer, stored.shape, degree)
        if interleaving and stored.is_cut_on(interleaving.axis):
            return stored.interleaved_as(interleaving)
        return stored

    def _saved_layout(self) -> dict[str, Any]:
        return self.contents.rank_state(0).get("layout", {})

    def _stored_expert(self, key: str, stored: Weights) -> str | None:
        """Older releases stored the ranks' experts end to end, under each rank's own number."""
        for experts in self.model.experts:
            local_key = experts.local_key(key)
            if local_key and getattr(stored.tensors.get(local_key), "fixed_layout", None):
                return local_key
        return None

    def _first_use(self, live: LiveTensor, stored: Weights) -> str | None:
        """The key under which the first stage that uses a tied weight has it."""
        for stage in self.model.stages:
            if (tie := stage.tied.get(id(live.outer))) is None:
                continue
            if recorded := self._saved_layout().get("tied", {}).get(tie):
                return recorded
            # Other files do not say. It is the only weight of that layer with this shape.
            keys = stage.keys_of_first_use(tie, stored.tensors)
            fitting = [key for key in keys if stored.tensors[key].shape == live.whole_shape]
            return fitting[0] if len(fitting) == 1 else None
        return None


def _is_never_split(weight: LiveTensor) -> bool:
    """Whether this job has tensor parallelism, and keeps the weight whole all the same."""
    return shares.degrees()["tensor"] > 1 and not getattr(weight.outer, "is_distributed", False)


def _own_part(stored: StoredPieces, weight: LiveTensor) -> Tensor | None:
    """This rank's values, where an older release took a whole tensor for one rank's part of one."""
    shape, count = weight.whole_shape, len(shares.everyone()) // shares.degrees()["pipeline"]
    if not shape or stored.shape != (count * shape[0], *shape[1:]):
        return None
    own = stored.written_by(current().rank)
    if not own:
        return None
    return sliced(stored.as_stored(), 0, min(region.offset[0] for region in own), shape[0])
