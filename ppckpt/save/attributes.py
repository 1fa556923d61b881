"""Collects the plain attributes that training has changed, and warns of those it cannot store."""

from typing import Any

from ppckpt.errors import some_of
from ppckpt.runtime.attributes import Change, Changes, baseline_of
from ppckpt.runtime.audit import Audit
from ppckpt.runtime.extras import as_given
from ppckpt.runtime.live import is_paddle_tensor
from ppckpt.runtime.state import State
from ppckpt.save.optimizers import with_tagged_tensors
from ppckpt.tensors.trees import leaves


class AttributesCapture:
    """The attributes' part of a `Capture`."""

    def __init__(self, state: State, checks: Audit) -> None:
        self._state, self._audit = state, checks
        fingerprints: dict[int, Any] = {}
        self._layers = [
            (prefix, layer, baseline_of(layer, fingerprints))
            for prefix, layer in state.layers_by_prefix().items()
        ]
        for _, _, baseline in self._layers:
            baseline.is_in_use = True
        self._saved_ids: set[int] | None = None

    def changes(self) -> dict[str, dict[str, Change]]:
        """The changes to store, by the Layer's prefix and then by the attribute's name."""
        stored = {}
        fingerprints: dict[int, Any] = {}
        for prefix, layer, baseline in self._layers:
            found = baseline.changes(layer, fingerprints)
            if found and (changes := self._to_store(prefix, layer, found)):
                stored[prefix] = with_tagged_tensors(changes)
                if baseline.is_late:
                    self._warn_of_late_start(prefix, changes)
        return stored

    def _warn_of_late_start(self, prefix: str, changes: dict[str, Change]) -> None:
        for name in changes:
            self._audit.warn(
                f"{prefix}{name} changes, and is saved from now on. The first checkpoint with its "
                "Layer lacks it, since ppckpt had not met that Layer before. Call init_model "
                "before training."
            )

    def _to_store(self, prefix: str, layer: Any, found: Changes) -> dict[str, Change]:
        changes = {
            name: change
            for name, change in found.stored.items()
            if not self._is_saved_anyway(change.get("value"))
        }
        lost = [name for name, value in found.lost.items() if not self._is_saved_anyway(value)]
        # What Paddle's own Layers build as they run, they build again after a resume.
        if not lost or type(layer).__module__.startswith("paddle."):
            return changes
        for name in lost:
            self._audit.warn(
                f"{prefix}{name} changes, and is not saved: only numbers, strings, and small "
                "arrays and containers of them are. If training depends on it, use "
                "register_buffer, or pass it through `extras`."
            )
        if not (changes and found.has_new_cache):
            return changes
        # A Layer that got back `cached_length` without its cache would not build that again.
        self._audit.warn(
            f"{some_of([prefix + name for name in changes])} is not saved either, since it may "
            "describe a tensor that is not."
        )
        return {}

    def _is_saved_anyway(self, value: Any) -> bool:
        """Whether it only refers to the job's tensors, optimizers and extras."""
        if self._saved_ids is None:
            state = self._state
            self._saved_ids = {
                *(id(live.outer) for live in state.tensors.values()),
                *(id(as_given(extra)) for extra in state.extras.values()),
                *(id(each.optimizer) for each in state.wrapped),
            }
        if id(value) in self._saved_ids:
            return True
        items = [leaf for _, leaf in leaves(value)]
        return bool(items) and all(is_paddle_tensor(x) and id(x) in self._saved_ids for x in items)
