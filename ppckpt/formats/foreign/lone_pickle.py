"""One Paddle pickle, whatever its name: weights, an optimizer's state, or a whole checkpoint."""

import functools
import re
from collections.abc import Collection
from typing import Any

from ppckpt.formats.bundle import Bundle, take_apart
from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.foreign.sniffing import is_paddle_pickle
from ppckpt.formats.paddle_pickle import read_weights, without_layout
from ppckpt.formats.pickles.indexed import PickleFile, is_marked
from ppckpt.storage import Location

_GENERATED_NAME = re.compile(r"\.[wb]_\d+$")


def read(location: Location, allow: Collection[str]) -> Contents | None:
    file = location.open() if location.is_file() else None
    if file is None or not (is_paddle_pickle(file) or is_marked(file)):
        return None
    return LonePickle(location.path, PickleFile(file, allow))


class LonePickle(Contents):
    def __init__(self, path: str, pickle: PickleFile) -> None:
        self.path = path
        self.size = pickle.file.size
        self._pickle = pickle

    def read_weights(self) -> Weights:
        if self._bundle is None:
            return read_weights(self._pickle)
        weights = read_weights(self._pickle, self._bundle.weights)
        weights.model_name = self._bundle.model_name
        if weights.by_variable and self._bundle.optimizer is not None:
            # Bare arrays beside an optimizer, as PaddleGAN stores them, mostly have paths for keys.
            weights.by_variable = any(map(_GENERATED_NAME.search, weights.tensors))
        return weights

    def optimizer(self) -> Any:
        return self._as_loaded(self._bundle.optimizer) if self._bundle else None

    def states(self) -> dict[str, Any]:
        return self._as_loaded(self._bundle.states) if self._bundle else {}

    def extras(self) -> dict[str, Any]:
        return self._as_loaded(self._bundle.extras) if self._bundle else {}

    def verify(self) -> None:
        self._pickle.verify()

    @functools.cached_property
    def _bundle(self) -> Bundle | None:
        """None for ppckpt's own files, which hold one thing each, and for what is no dict."""
        if self._pickle.fingerprint or not isinstance(self._pickle.value, dict):
            return None
        return take_apart(self._pickle.value)

    def _as_loaded(self, part: Any) -> Any:
        return without_layout(part, self._pickle.file)
