"""The state of a Trainer's callbacks, which its own checkpoints leave out."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ppckpt.errors import some_of
from ppckpt.runtime.discovery import ChangingAttributes
from ppckpt.runtime.plain_dicts import loader_of
from ppckpt.tensors.trees import leaves

logger = logging.getLogger("ppckpt")

_EARLY_STOPPING = "EarlyStoppingCallback"


class Callbacks:
    """The user's callbacks and early stopping. The library's others only report."""

    def __init__(self, callbacks: Iterable[Any], library: str, model: Any) -> None:
        self._weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._early_stopping = []
        self._parts: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in callbacks:
            kind = type(callback)
            stops_early = any(base.__name__ == _EARLY_STOPPING for base in kind.__mro__)
            if stops_early:
                self._early_stopping.append(callback)
            if stops_early or not kind.__module__.startswith(f"{library}."):
                counts[kind.__name__] += 1
                saves_itself = hasattr(callback, "state_dict") and loader_of(callback)
                part = callback if saves_itself else ChangingAttributes(callback)
                self._parts[f"{kind.__name__} {counts[kind.__name__]}"] = part

    @property
    def have_stopped_early(self) -> bool:
        """Whether early stopping has ended the run, with the patience that it has now."""
        return any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in self._early_stopping
        )

    def state_dict(self) -> dict[str, Any]:
        states = {name: self._state_of(part) for name, part in self._parts.items()}
        return {name: state for name, state in states.items() if state}

    def set_state_dict(self, states: Mapping[str, Any]) -> None:
        if gone := [name.rpartition(" ")[0] for name in states if name not in self._parts]:
            logger.warning("The checkpoint has state for %s, which this job lacks.", some_of(gone))
        for name in states.keys() & self._parts.keys():
            loader_of(self._parts[name])(states[name])

    def _state_of(self, part: Any) -> Any:
        state = part.state_dict()
        if not isinstance(part, ChangingAttributes):
            return state
        # An attribute that refers to the model's own tensors must go on doing so.
        return {
            name: value
            for name, value in state.items()
            if not any(id(leaf) in self._weights for _, leaf in leaves(value))
        }
