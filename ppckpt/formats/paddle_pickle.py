"""How `paddle.save` and `paddle.static.save` lay tensors out inside a pickle."""

import math
from collections.abc import Mapping
from typing import Any

from ppckpt.errors import MismatchError
from ppckpt.formats.contents import Weights, framework_of
from ppckpt.formats.pickles.allowed import checked_shape
from ppckpt.formats.pickles.indexed import PickleFile
from ppckpt.formats.pickles.limits import MAX_KEY_CHARS
from ppckpt.storage import File
from ppckpt.tensors import FileTensor, Tensor, concatenated, reshaped

NAME_TABLE = "StructuredToParameterName@@"
SCHEDULER = "LR_Scheduler"
MASTER_WEIGHTS = "master_weights"
# In an extra's state, `(TENSOR_TAG, array)` comes back as a Paddle tensor, not as an array.
TENSOR_TAG = "paddle.Tensor"
_NESTED = (Tensor, dict)
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_FRAMEWORKS = ("paddle", "torch", "unknown")


def is_named_tensor(value: Any) -> bool:
    """Whether this is `(name, array)`, as Paddle stores a tensor outside a flat state dict."""
    return (
        type(value) is tuple
        and len(value) == 2
        and isinstance(value[0], str)
        and isinstance(value[1], Tensor)
    )


def is_tagged(value: Any) -> bool:
    return is_named_tensor(value) and value[0] == TENSOR_TAG


def state_dict_layout(tensors: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """What `paddle.save` writes for a flat state dict."""
    return {**tensors, NAME_TABLE: dict(names)}


def without_layout(value: Any, file: File) -> Any:
    """The value as `paddle.load` presents it: split tensors joined, names dropped."""
    if isinstance(value, dict):
        return {
            key: item if type(item) is FileTensor else without_layout(item, file)
            for key, item in _with_slices_joined(value, file).items()
            if key != NAME_TABLE
        }
    if is_named_tensor(value):
        return value[1]
    if type(value) in (list, tuple):
        return type(value)(without_layout(item, file) for item in value)
    return value


def read_weights(pickle: PickleFile, part: dict[Any, Any] | None = None) -> Weights:
    """The tensors of a pickle, or of the `part` of it that holds the weights."""
    value, file = pickle.value if part is None else part, pickle.file
    if is_named_tensor(value):
        return Weights({value[0]: value[1]}, {value[0]: value[0]}, by_variable=True)
    if not isinstance(value, dict):
        kind = "single array" if isinstance(value, Tensor) else type(value).__name__
        raise MismatchError(
            f"{file.name} holds a {kind}, not named weights. Save a state dict instead."
        )
    weights = Weights({}, use_order=pickle.meta.get("use_order"))
    collect(value, weights, file)
    if not pickle.fingerprint:
        weights.tensors = {key: as_paddle_means(item) for key, item in weights.tensors.items()}
    # Without names, the keys are either variable names or someone's own; loaders try both.
    weights.by_variable = not weights.names and NAME_TABLE not in value
    if pickle.meta.get("framework") in _FRAMEWORKS:
        weights.framework = pickle.meta["framework"]
    elif pickle.fingerprint and value.get(NAME_TABLE) == {}:  # Converted by ppckpt 1.0.
        weights.framework = framework_of(weights.tensors) or "paddle"
    if isinstance(pickle.meta.get("record"), dict):
        weights.record = pickle.meta["record"]
    return weights


def as_paddle_means(tensor: Tensor) -> Tensor:
    """Mark a uint16 tensor as bfloat16, which is what that type means in Paddle's files."""
    if tensor.dtype == "uint16":
        tensor.dtype = "bfloat16"
    return tensor


def collect(value: dict[Any, Any], weights: Weights, file: File, prefix: str = "") -> None:
    """Add the tensors of nested dicts to `weights`, under dotted keys."""
    table = value.get(NAME_TABLE)
    table = table if isinstance(table, dict) else {}
    if not prefix and _is_flat(value, table):
        weights.tensors.update(value)
        weights.tensors.pop(NAME_TABLE, None)
        weights.names.update(table)
        return
    for key, item in _with_slices_joined(value, file).items():
        name = table.get(key)
        if is_named_tensor(item):
            name, item = item
        if not isinstance(item, _NESTED) or key == NAME_TABLE:
            continue
        path = f"{prefix}{key}"
        if len(path) > MAX_KEY_CHARS:
            raise file.damaged(f"a key has more than {MAX_KEY_CHARS:,} characters")
        if isinstance(item, dict):
            collect(item, weights, file, f"{path}.")
        elif weights.tensors.setdefault(path, item) is not item:
            raise file.damaged(f"two tensors have the key {path!r}")
        elif isinstance(name, str):
            weights.names[path] = name


def _is_flat(value: dict[Any, Any], table: dict[Any, Any]) -> bool:
    """Whether it is a plain state dict, which needs no look at each of its thousands of items."""
    kinds = list(map(type, value.values()))
    return (
        kinds.count(FileTensor) == len(value) - (NAME_TABLE in value)
        and type(value.get(NAME_TABLE, table)) is dict
        and set(map(type, value)) | set(map(type, table.values())) == {str}
        and max(map(len, value), default=0) <= MAX_KEY_CHARS
        and table.keys() <= value.keys()
    )


def _with_slices_joined(value: dict[Any, Any], file: File) -> dict[Any, Any]:
    """Join the flat slices into which Paddle splits a tensor of over 1 GiB below protocol 4."""
    if _SPLIT_TABLE not in value:
        return value
    value = dict(value)
    try:
        for key, info in value.pop(_SPLIT_TABLE).items():
            parts = [value.pop(name) for name in info["slices"]]
            shape = checked_shape(info["OriginShape"])
            flat = concatenated(parts, 0)
            if flat.shape != (math.prod(shape),) or any(
                (part.dtype, len(part.shape)) != (flat.dtype, 1) for part in parts
            ):
                raise ValueError("the slices do not add up")
            value[key] = reshaped(flat, shape)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise file.damaged("the slices of a large tensor do not fit together") from error
    return value
