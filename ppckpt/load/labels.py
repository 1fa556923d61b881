"""Keeps what was learnt of each label when a model's dictionary or label list has changed."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ppckpt.errors import CheckpointError, MismatchError, some_of
from ppckpt.load.label_rows import last_matrix, rows_by_shape, rows_of_known_heads
from ppckpt.load.request import Request
from ppckpt.load.source import OpenSource
from ppckpt.runs.lookup import read_contents
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.storage import PathLike
from ppckpt.tensors import Tensor, resized
from ppckpt.tensors.casts import cast, is_float
from ppckpt.weights.labels import (
    GivenLabels,
    Labels,
    Rows,
    describe_difference,
    move_rows,
    old_places,
    read_labels,
    without_final_blanks,
)
from ppckpt.weights.record import recorded_labels

logger = logging.getLogger("ppckpt")

_BLANK = "<blank>"


class _Move(NamedTuple):
    rows: Rows
    places: list[int | None]  # Where each of the model's labels was among the file's.


@dataclass
class Relabelling:
    moves: dict[LiveTensor, _Move] = field(default_factory=dict)
    new_labels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def apply(self, stored: Tensor, live: LiveTensor, key: str) -> Tensor:
        """Return the stored rows in their new places. New labels keep the model's values."""
        fresh = live.share.in_whole(live.source()) if live.share else live.source()
        return move_rows(cast(stored, live.dtype, key), fresh.copy(), *self.moves[live])

    def fresh_values(self, live: LiveTensor) -> int:
        """Return how many of a tensor's values belong to new labels."""
        rows, places = self.moves[live]
        return live.size * places.count(None) // live.whole_shape[rows.axis]


def plan_relabelling(
    source: OpenSource, model: Model, stored: Mapping[str, Tensor], request: Request
) -> Relabelling:
    """Decide which rows move where. `stored` has the file's tensors by the model's keys."""
    new = request.labels
    if new is None:
        return Relabelling()
    old = request.pretrained_labels or recorded_labels(source.weights.record, source.name)
    if old is None:
        return _without_old_labels(model, stored)
    if known := rows_of_known_heads(model):
        return _relabel_known_heads(source.name, model, known, stored, old, request)
    return _relabel_by_shape(model, stored, without_final_blanks(old), without_final_blanks(new))


def _relabel_by_shape(
    model: Model, stored: Mapping[str, Tensor], old: Labels, new: Labels
) -> Relabelling:
    if old == new:
        return Relabelling()
    for lists in _possible_rows(old, new):
        rows, warnings = rows_by_shape(model, stored, *map(len, lists))
        if not rows:
            continue
        result = _relabel(model, stored, dict.fromkeys(rows, lists), rows)
        result.warnings += warnings
        if lists[1] != new:
            result.warnings.append(
                f"{some_of(rows, 2)} has one row more than the dictionary, and the first was "
                "taken to be CTC's blank. If it is not, list the special token in both lists."
            )
        return result
    if last_matrix(model) not in stored:  # The head was ignored, or the file has none.
        return Relabelling()
    warning = (
        f"The labels have changed ({describe_difference(old, new)}), but no head has "
        f"{len(old)} rows in the file and {len(new)} in the model, so no rows were moved. Each "
        "list needs an entry for every row, special tokens included."
    )
    return Relabelling(warnings=[warning])


def _possible_rows(old: Labels, new: Labels) -> Iterator[tuple[Labels, Labels]]:
    """Yield what the rows of the file's head and of the model's may stand for."""
    yield old, new
    is_dictionary = 2 * sum(len(label) == 1 for label in new) > len(new)
    if is_dictionary:
        yield (_BLANK, *old), (_BLANK, *new)
        yield (_BLANK, *old, " "), (_BLANK, *new)


def _without_old_labels(model: Model, stored: Mapping[str, Tensor]) -> Relabelling:
    """Point to the way of keeping a head that is about to be skipped."""
    if all(tensor.shape == model.weights[key].whole_shape for key, tensor in stored.items()):
        return Relabelling()
    return Relabelling(
        notes=[
            "The file does not record its labels. To keep what its head has learnt, name them "
            "in pretrained_labels (Global.pretrained_labels)."
        ]
    )


def _relabel_known_heads(
    source: str,
    model: Model,
    known: Mapping[str, Rows],
    stored: Mapping[str, Tensor],
    old: Labels,
    request: Request,
) -> Relabelling:
    assert request.labels is not None
    lists, problems = {}, []
    for key, rows in known.items():
        shape = model.weights[key].whole_shape
        if key not in stored or len(stored[key].shape) != len(shape):
            continue
        old_count, new_count = rows.count_in(stored[key].shape), rows.count_in(shape)
        old_here, new_here = _for_count(old, old_count), _for_count(request.labels, new_count)
        if old_here is None:
            problems.append(f"{key} in {source} has {old_count} characters, not {len(old)}")
        elif new_here is None:
            listed = len(request.labels)
            problems.append(f"the model's {key} has {new_count} characters, not {listed}")
        else:
            lists[key] = old_here, new_here
    if problems and request.pretrained_labels:
        raise MismatchError(
            f"A dictionary does not fit its head: {problems[0]}. Give pretrained_labels "
            "(Global.pretrained_labels) the dictionary that these weights were trained with, and "
            "the model its own."
        )
    result = _relabel(model, stored, lists, known)
    if problems and old != request.labels:
        result.warnings.append(
            f"The dictionary has changed, but rows were not moved: {some_of(problems, 2, '; ')}."
        )
    return result


def _for_count(characters: Labels, count: int) -> Labels | None:
    """Return the characters of a head with this many. A dictionary's file omits the space."""
    # PaddleOCR gives an empty line a row, but an editor may have added it since.
    for listed in (characters, without_final_blanks(characters)):
        if count in (len(listed), len(listed) + 1):
            return (*listed, " ")[:count]
    return None


def _relabel(
    model: Model,
    stored: Mapping[str, Tensor],
    lists: Mapping[str, tuple[Labels, Labels]],
    rows: Mapping[str, Rows],
) -> Relabelling:
    """Plan a move for each key of `lists`, which has its old labels and its new."""
    result = Relabelling()
    places_by_lists = {pair: old_places(*pair) for pair in set(lists.values())}
    for key, (old, new) in lists.items():
        if old == new:
            continue
        live, tensor, axis = model.weights[key], stored[key], rows[key].axis
        moved_shape = resized(tensor.shape, axis, live.whole_shape[axis])
        if moved_shape != live.whole_shape or is_float(tensor.dtype) != is_float(live.dtype):
            continue  # It differs in more than its labels, and is reported as mismatched.
        places = places_by_lists[old, new]
        if not result.moves:
            result.new_labels = [label for label, place in zip(new, places) if place is None]
            _describe(result, old, new)
        result.moves[live] = _Move(rows[key], places)
    return result


def _describe(result: Relabelling, old: Labels, new: Labels) -> None:
    kept = len(new) - len(result.new_labels)
    text = f"The file has {len(old)} labels. {kept} of the model's {len(new)} keep their weights."
    if result.new_labels:
        text += f" These start afresh: {some_of(map(repr, result.new_labels))}."
    if kept:
        result.notes.append(text)
    else:
        result.warnings.append(f"{text} The file's are {some_of(map(repr, old))}.")


def has_other_labels(path: PathLike, labels: GivenLabels) -> bool:
    """Whether the weights at `path` record other labels than these."""
    return _difference(path, labels) is not None


def warn_of_other_labels(path: PathLike, labels: GivenLabels) -> None:
    """Warn if weights that are loaded as they stand were trained with other labels."""
    if difference := _difference(path, labels):
        logger.warning(
            "%s was trained with other labels: %s. Its outputs will be given the wrong names. "
            "Use the list that it was trained with, or fine-tune from it as "
            "Global.pretrained_model in a new directory, which moves each label's weights.",
            path,
            difference,
        )


def _difference(path: PathLike, labels: GivenLabels) -> str | None:
    # What cannot be read is for the load itself to report.
    with contextlib.suppress(CheckpointError):
        new = read_labels(labels)
        old = read_contents(path, lambda found: recorded_labels(found.weights.record, found.path))
        if old and new:
            return describe_difference(old, new)
    return None
