"""What a project's record may look at to tell a checkpoint's position and scores."""

import contextlib
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppckpt.formats.contents import Contents
from ppckpt.projects import layouts
from ppckpt.storage import Location
from ppckpt.tensors import Tensor


class Position(NamedTuple):
    """How many epochs and steps were finished. None stands for unknown."""

    epoch: int | None = None
    step: int | None = None

    def or_else(self, other: "Position") -> "Position":
        """This position, with what it lacks taken from `other`."""
        return Position(whole_number(self.epoch, other.epoch), whole_number(self.step, other.step))


@dataclass(frozen=True)
class Saved:
    """A checkpoint whose position and scores no manifest gives."""

    prefix: Location
    states: Mapping[str, Any]
    # None where the files must not be read: they are damaged, are ppckpt's, or are yet to come.
    contents: Contents | None = None

    @property
    def stated(self) -> Position:
        """The position in the states, under the keys that most trainers use."""
        epoch, step = self.states.get("epoch"), self.states.get("global_step")
        return Position(whole_number(epoch), whole_number(step))

    @property
    def named(self) -> Position:
        """The position in a name such as `epoch_7` or `iter_100`."""
        return Position(*layouts.counted_in(self.prefix.name))

    @property
    def folder_named(self) -> Position:
        """The position in the name of the checkpoint's folder."""
        return Position(*layouts.counted_in(self.prefix.parent.name))


def whole_number(*values: Any) -> int | None:
    """The first of the values that is an integer."""
    return next((int(value) for value in values if isinstance(value, numbers.Integral)), None)


def as_scores(values: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are single numbers, be they Python's, NumPy's or a tensor's."""
    scores = {}
    for key, value in values.items():
        if isinstance(value, Tensor) and value.size == 1:
            value = value.read()
        if getattr(value, "size", None) == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            with contextlib.suppress(OverflowError):
                scores[str(key)] = float(value)
    return scores
