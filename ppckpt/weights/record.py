"""What a file of weights records about them, so that they can be used without their model."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.errors import parsing
from ppckpt.tensors import Tensor
from ppckpt.weights.origins import Origin

T = TypeVar("T")

IN_RANK_FILE = "weights record"  # Each stage of a pipeline records its own weights there.


class LoraLayer(NamedTuple):
    scale: float | None  # Alpha over the rank, if the layer tells it.
    is_merged: bool  # The layer had added its update to its base weight already.


@dataclass
class Record:
    """The dicts go by the weights' keys."""

    kinds: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)  # In PyTorch weights.
    lora: dict[str, LoraLayer] = field(default_factory=dict)  # By the key of `lora_A`.
    labels: tuple[str, ...] | None = None
    config: str | None = None  # The config.json beside those PyTorch weights.

    def encode(self) -> dict[str, str]:
        """Return each part as a text, which a save copies and a resume skips at no cost."""
        keys_by_kind = defaultdict(list)
        for key, kind in self.kinds.items():
            keys_by_kind[kind].append(key)
        parts = vars(self) | {"kinds": keys_by_kind}
        return {
            name: json.dumps(part, separators=(",", ":")) for name, part in parts.items() if part
        }

    @classmethod
    def decode(cls, encoded: Mapping[str, Any], path: str) -> "Record":
        def part(name: str) -> Any:
            return json.loads(encoded.get(name, "{}"))

        with parsing(path, "its record of the layers"):
            return cls(
                {key: kind for kind, keys in part("kinds").items() for key in keys},
                {key: Origin.from_json(fields) for key, fields in part("origins").items()},
                {key: LoraLayer(*fields) for key, fields in part("lora").items()},
                recorded_labels(encoded, path),
                part("config") or None,
            )

    def renamed(self, new_keys: Mapping[str, str]) -> "Record":
        """Return the record of the weights in `new_keys` only, under those keys."""

        def moved(part: Mapping[str, T]) -> dict[str, T]:
            return {new_keys[key]: value for key, value in part.items() if key in new_keys}

        return Record(
            moved(self.kinds), moved(self.origins), moved(self.lora), self.labels, self.config
        )


class Described(NamedTuple):
    """A file's weights together with their record."""

    path: str
    weights: Weights
    record: Record

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Described":
        return self._replace(weights=replace(self.weights, tensors=tensors))

    def renamed(self, new_keys: Mapping[str, str]) -> "Described":
        """Return the weights in `new_keys` only, under those keys."""
        old = self.weights
        weights = replace(
            old,
            tensors={new: old.tensors[key] for key, new in new_keys.items()},
            names={new_keys[key]: name for key, name in old.names.items() if key in new_keys},
            use_order=[new_keys[key] for key in old.use_order or () if key in new_keys] or None,
        )
        return Described(self.path, weights, self.record.renamed(new_keys))


def describe(contents: Contents, weights: Weights) -> Described:
    return Described(contents.path, weights, read_record(contents, weights))


def recorded_labels(encoded: Mapping[str, Any], path: str) -> tuple[str, ...] | None:
    with parsing(path, "its record of the labels"):
        return tuple(map(str, json.loads(encoded.get("labels", "[]")))) or None


def read_record(
    contents: Contents, weights: Weights, keys: Collection[str] | None = None
) -> Record:
    """Return the record of a checkpoint's weights. It covers `keys` at least, or all of them."""
    record = Record.decode(weights.record, contents.path)
    if not weights.record or contents.manifest is None:
        return record
    asked = {0}
    for entry in contents.manifest.sharded:
        key = entry.key[-1]
        is_matrix = entry.key[0] == "weights" and len(entry.shape) == 2
        if not is_matrix or key in record.kinds or (keys is not None and key not in keys):
            continue
        if entry.ranks and (rank := entry.ranks[0]) not in asked:
            asked.add(rank)
            stage = Record.decode(contents.rank_state(rank).get(IN_RANK_FILE, {}), contents.path)
            record.kinds |= stage.kinds
            record.origins |= stage.origins
            record.lora |= stage.lora
    return record
