"""Opens one source of pretrained weights: a path, a download or a state dict."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppckpt.errors import ConfigError, CorruptCheckpointError, MismatchError
from ppckpt.formats.contents import Contents, ParsedContents, Weights, framework_of
from ppckpt.load.request import Request
from ppckpt.runs.lookup import read_contents
from ppckpt.runtime.live import LiveTensor, is_paddle_tensor
from ppckpt.storage import download, locate
from ppckpt.tensors import CHUNK_BYTES, ArrayTensor

T = TypeVar("T")


class OpenSource(NamedTuple):
    name: str  # For messages.
    contents: Contents
    weights: Weights  # The model's, or those of the extra that was asked for.


def read_source(request: Request, use: Callable[[OpenSource], T], allow: Collection[str]) -> T:
    """Call `use` on the request's weights, again if a writer replaces them meanwhile."""
    if isinstance(request.path, Mapping):
        contents = ParsedContents("the state dict", 0, _copy_state_dict(request.path))
        return use(_checked(OpenSource(contents.path, contents, contents.weights)))
    url = str(request.path) if download.is_url(request.path) else None

    def opened(contents: Contents) -> T:
        if request.sha256 and not url:
            _check_sha256(contents.path, request.sha256)
        weights = contents.extra_weights(request.extra) if request.extra else contents.weights
        name = download.without_secrets(url) if url else contents.path
        return use(_checked(OpenSource(name, contents, weights)))

    path = download.fetch(url, request.sha256) if url else request.path
    return read_contents(path, opened, allow)


def _checked(source: OpenSource) -> OpenSource:
    if source.weights.tensors:
        return source
    what = "is a valid file, but holds no tensors"
    if source.contents.optimizer():
        what = "holds an optimizer's state, and no weights"
    raise MismatchError(f"{source.name} {what}. Use other weights.")


def _copy_state_dict(values: Mapping[str, Any], prefix: str = "") -> Weights:
    """Copy the values, since they may be the model's own."""
    weights = Weights({})
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            inner = _copy_state_dict(value, f"{key}.")
            weights.tensors |= inner.tensors
            weights.names |= inner.names
            if inner.tensors:
                weights.framework = inner.framework
        elif is_paddle_tensor(value):
            tensor = LiveTensor(value).source()
            weights.tensors[key] = ArrayTensor(tensor.copy(), tensor.dtype)
            weights.names[key] = value.name
        elif type(value).__module__.startswith("torch"):
            weights.tensors[key] = _from_torch_tensor(value)
            weights.framework = "torch"
        elif hasattr(value, "__array__"):
            array = np.array(value)
            is_bfloat16 = array.dtype == "uint16"  # As Paddle hands it out.
            weights.tensors[key] = ArrayTensor(array, "bfloat16" if is_bfloat16 else None)
    weights.by_variable = not weights.names
    if weights.by_variable and weights.framework == "paddle":  # Bare arrays may be anyone's.
        weights.framework = framework_of(weights.tensors) or "unknown"
    return weights


def _from_torch_tensor(value: Any) -> ArrayTensor:
    value = value.detach().cpu()
    if "bfloat16" in str(value.dtype):
        value = value.float()
    return ArrayTensor(value.numpy())


def _check_sha256(path: str, expected: str) -> None:
    file = locate(path).open_if_present() or (locate(path) + ".pdparams").open_if_present()
    if file is None:
        raise ConfigError(f"{path} is not one file, so it has no SHA-256. Leave sha256 out.")
    hasher = hashlib.sha256()
    for offset in range(0, file.size, CHUNK_BYTES):
        hasher.update(file.read(offset, min(CHUNK_BYTES, file.size - offset)))
    if hasher.hexdigest() != expected:
        raise CorruptCheckpointError(
            f"{file.name} has the SHA-256 {hasher.hexdigest()}, not {expected}. Check the "
            "checksum, or copy the file again."
        )
