"""Finds the weights that have one row for each label."""

from collections.abc import Iterable, Mapping

from ppckpt.errors import some_of
from ppckpt.projects import label_heads
from ppckpt.runtime.layer_kinds import kinds_of
from ppckpt.runtime.model import Model
from ppckpt.tensors import Shape, Tensor
from ppckpt.weights import kinds
from ppckpt.weights.labels import Rows


def rows_of_known_heads(model: Model) -> dict[str, Rows]:
    """Return the rows of the heads whose special tokens are known, by the model's keys."""
    described = label_heads.rows_in(model.layers)
    return {key: rows for key, rows in described.items() if key in model.weights}


def rows_by_shape(
    model: Model, stored: Mapping[str, Tensor], old_count: int, new_count: int
) -> tuple[dict[str, Rows], list[str]]:
    """Return the rows of any other model, by its keys, and warnings about what is unsure."""
    if old_count == new_count:
        return _rows_of_same_count(model, stored, new_count)
    rows = {}
    for key, tensor in stored.items():
        shape = model.weights[key].whole_shape
        lengths = list(zip(tensor.shape, shape))
        if len(tensor.shape) == len(shape) and lengths.count((old_count, new_count)) == 1:
            rows[key] = Rows(lengths.index((old_count, new_count)))
    return rows, []


def last_matrix(model: Model) -> str:
    """Return the key of the last weight with several axes, which most models have as their head."""
    keys = (key for key, live in reversed(model.weights.items()) if len(live.whole_shape) > 1)
    return next(keys, "")


def _rows_of_same_count(
    model: Model, stored: Mapping[str, Tensor], count: int
) -> tuple[dict[str, Rows], list[str]]:
    """No shape has changed, so look for the layers that put out, or look up, so many values."""
    shapes = {key: live.whole_shape for key, live in model.weights.items()}
    kind_of = kinds_of(model)
    last = last_matrix(model)
    rows, warnings = {}, []
    for key, shape in shapes.items():
        axis = _label_axis(shape, kind_of.get(key), count, is_last=key == last)
        if axis is not None:
            rows[key] = Rows(axis)
    others = [key for key in rows if key != last]
    if others and _is_hidden_size(count, shapes, kind_of, rows):
        rows = {last: rows[last]} if last in rows else {}
        warnings.append(
            f"The model has {count} labels, and hidden layers as wide. Only its last layer, "
            f"{_layer_of(last)}, was taken for the head, and not {some_of(others, 3)}."
        )
    unknown = (key for key in kind_of if key not in rows and not kinds.is_known(kind_of[key]))
    if rows and (left := [key for key in unknown if count in shapes[key]]):
        warnings.append(
            "These may have a row for each label too, but their layers are of an unknown kind, "
            f"so they were loaded as they are: {some_of(left, 3)}."
        )
    heads = set(map(_layer_of, rows))
    for key, shape in shapes.items():
        if shape == (count,) and _layer_of(key) in heads:
            rows[key] = Rows(0)
    fitting = (key for key in rows if key in stored and stored[key].shape == shapes[key])
    return {key: rows[key] for key in fitting}, warnings


def _is_hidden_size(
    count: int, shapes: Mapping[str, Shape], kind_of: kinds.Kinds, candidates: Iterable[str]
) -> bool:
    """Whether a Linear takes so many values in, or a layer that is no candidate has so many."""
    layers = set(map(_layer_of, candidates))
    return any(
        (shape == (count,) and _layer_of(key) not in layers)
        or (kind_of.get(key) == kinds.LINEAR and shape[0] == count)
        for key, shape in shapes.items()
    )


def _label_axis(shape: Shape, kind: str | None, count: int, *, is_last: bool) -> int | None:
    if len(shape) > 2:  # A convolution, which is a head only at the very end.
        return 0 if is_last and shape[0] == count else None
    if len(shape) < 2 or kind == kinds.PLAIN:
        return None
    axes = {kinds.LINEAR: [1], kinds.EMBEDDING: [0]}.get(kind or "", [1, 0])
    if len(axes) > 1 and not is_last:  # Of an unknown layer, only its place suggests a head.
        return None
    return next((axis for axis in axes if shape[axis] == count), None)


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]
