"""Lays out an optimizer's state as Paddle does, with a record of whose each slot is.

`formats/saved_optimizer.py` reads that record.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppckpt.errors import SaveError
from ppckpt.formats.paddle_pickle import MASTER_WEIGHTS, SCHEDULER, TENSOR_TAG, state_dict_layout
from ppckpt.formats.pickles.encoder import Encoded, encode
from ppckpt.runtime.live import LiveTensor, is_paddle_tensor, plain_value
from ppckpt.runtime.optimizers import DygraphOptimizer
from ppckpt.runtime.rates import Rate
from ppckpt.runtime.state import State
from ppckpt.save.draft import with_entries
from ppckpt.save.own_pieces import OwnPieces
from ppckpt.tensors import Tensor
from ppckpt.tensors.generated_names import MASTER_SLOT
from ppckpt.tensors.pieces import TensorKey
from ppckpt.tensors.trees import leaves, map_leaves


class OptimizerCapture:
    """One optimizer's part of a `Capture`. Its slots are laid out and encoded only once.

    Attributes:
        trainable: The keys of the parameters that it trains.
        must_be_finite: For each slot that `check_finite` looks at, the parts that this rank writes.
    """

    def __init__(
        self, state: State, index: int, pieces: OwnPieces, key_in_file: Callable[[TensorKey], str]
    ) -> None:
        self.optimizer = optimizer = state.optimizers[index]
        self._state, self._index, self._pieces = state, index, pieces
        self.must_be_finite: list[tuple[TensorKey, list[Tensor]]] = []
        # The whole slots as `paddle.save` nests them, and the parameter and slot for each name.
        self._slots: dict[str, Any] = {}
        self._meanings: dict[str, tuple[str, str]] = {}
        self._encoded: dict[bool, Encoded] = {}

        keys = state.parameter_keys(optimizer, key_in_file)
        abandoned = optimizer.abandoned_names() - state.owners.keys()
        for (parameter, slot), live in optimizer.slots.items():
            if parameter not in abandoned:
                self._add_slot(parameter, keys.get(parameter, parameter), slot, live)
        self.trainable = [keys[name] for name in optimizer.trainable]
        self._record = self._fixed_record(keys)

    def _add_slot(self, parameter: str, key: str, slot: str, live: LiveTensor) -> None:
        state, optimizer = self._state, self.optimizer
        share = state.slot_share(optimizer, parameter, slot, live)
        if share and optimizer.extra:
            raise SaveError(
                f"extras[{optimizer.extra!r}] trains the sharded {key}. Pass it in `optimizer`, "
                "which takes a list or a dict"
            )
        full_key = ("optimizer", self._index, key, slot)
        is_master = slot == MASTER_SLOT and not state.model.by_variable
        name = parameter if is_master else live.name
        written: list[Tensor] = []
        if share:
            written = self._pieces.add(full_key, name, live, share, live.source())
        elif state.ranks.rank == 0:
            written = [live.source()]
            table = self._slots.setdefault(MASTER_WEIGHTS, {}) if is_master else self._slots
            while name in table:
                name = f"{name}@{key}"  # Layers that were built apart can share a name.
            table[name] = (TENSOR_TAG if optimizer.extra else live.name, live.source())
            self._meanings[name] = (key, slot)
        # Under AMP, gradients that are being merged may overflow, and that step is skipped.
        if parameter and "GRAD" not in slot:
            self.must_be_finite.append((full_key, written))

    def _fixed_record(self, keys: dict[str, str]) -> dict[str, Any]:
        optimizer = self.optimizer
        record: dict[str, Any] = {
            "kind": optimizer.kind,
            "slots": self._meanings,
            "trainable": self.trainable,
        }
        if optimizer.name is not None:
            record["name"] = optimizer.name
        if isinstance(optimizer, DygraphOptimizer):
            if optimizer.is_custom:
                record["tables"] = {slot: table for table, slot in optimizer.table_names().items()}
            if optimizer.has_own_state_dict:
                record["parameters"] = keys
        return record

    def for_program(self) -> tuple[Encoded, dict[str, Any]]:
        """The variables as `paddle.static.save` writes them, and their record."""
        if not self._encoded:
            rates = {name: live.source() for name, live in self._state.model.rates.items()}
            self._encoded[True] = encode(self._unnamed_slots() | rates, "optimizer")
        return self._encoded[True], self._record | {"settings": self.optimizer.settings()}

    def for_file(
        self, rate: Rate, more_entries: dict[str, Any], *, in_list: bool
    ) -> tuple[Encoded, dict[str, Any]]:
        """The state as `paddle.save` writes it, and its record."""
        entries, record = self._entries_and_record()
        # With a name table, `paddle.load` looks for tensors only at the top level.
        is_flat = not (in_list or entries or MASTER_WEIGHTS in self._slots)
        if is_flat not in self._encoded:
            slots = self._slots
            if is_flat:
                slots = state_dict_layout(self._unnamed_slots(), {name: name for name in slots})
            self._encoded[is_flat] = encode(slots, "optimizer")
        entries |= _scheduler_entry(rate) | more_entries
        varying = encode(entries, "optimizer", convert=plain_value)
        return with_entries(self._encoded[is_flat], varying), record

    def for_extra(self, rate: Rate) -> tuple[dict[Any, Any], dict[str, Any]]:
        """The state as an extra holds it, and its record."""
        entries, record = self._entries_and_record()
        return self._slots | entries | _scheduler_entry(rate), record | {"rate": rate.describe()}

    def _entries_and_record(self) -> tuple[dict[Any, Any], dict[str, Any]]:
        """What the optimizer keeps outside its slots, and the record for this save."""
        optimizer = self.optimizer
        assert isinstance(optimizer, DygraphOptimizer)
        own = optimizer.own_state()
        arrays = [x for _, x in leaves(own) if is_paddle_tensor(x) or isinstance(x, np.ndarray)]
        record = self._record | {
            "settings": optimizer.settings(),
            "own": {"keys": list(map(str, own)), "tensors": list(map(is_paddle_tensor, arrays))},
        }
        return with_tagged_tensors(own | optimizer.loop_state()), record

    def _unnamed_slots(self) -> dict[str, Tensor]:
        return {name: source for name, (_, source) in self._slots.items()}


def with_tagged_tensors(value: Any) -> Any:
    """Mark each Paddle tensor in a tree, so that it comes back as one and not as an array."""
    return map_leaves(value, lambda leaf: (TENSOR_TAG, leaf) if is_paddle_tensor(leaf) else leaf)


def _scheduler_entry(rate: Rate) -> dict[str, Any]:
    return {} if rate.scheduler is None else {SCHEDULER: rate.scheduler.state_dict()}
