"""Opens checkpoints for the commands that report on their contents or write them anew."""

import contextlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppckpt.formats.contents import Contents, Weights
from ppckpt.runs import lookup, provenance
from ppckpt.storage import PathLike
from ppckpt.tensors import Tensor
from ppckpt.tensors.trees import leaves

T = TypeVar("T")


class Source(NamedTuple):
    contents: Contents
    weights: Weights  # The model's, or those of the extra that `--extra` names.

    @property
    def path(self) -> str:
        return self.contents.path


def read_together(
    paths: Sequence[PathLike], use: Callable[[list[Source]], T], arguments: Namespace
) -> T:
    """Call `use` on what the paths mean, again if a writer replaces one of them meanwhile."""
    locations, extra = [lookup.fetch(path) for path in paths], arguments.extra

    def open_source(contents: Contents) -> Source:
        # This opens the file, which keeps this save readable.
        return Source(contents, contents.extra_weights(extra) if extra else contents.weights)

    def attempt() -> T:
        sources = [lookup.read_contents(place, open_source, arguments.allow) for place in locations]
        with contextlib.ExitStack() as stack:
            for source in sources:
                stack.enter_context(source.contents.reading())
            return use(sources)

    return lookup.until_settled(locations[0], attempt)


def made_by(contents: Contents) -> dict[str, Any] | None:
    """Return what a checkpoint says of the job that saved it, if it says anything."""
    return provenance.read(contents.rank_state(0).get("run", {}).get("made_by"))


def split_state(state: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors of a nested state, and its other values, both under dotted keys."""
    flat = {".".join(map(str, path)): leaf for path, leaf in leaves(state)}
    tensors = {key: leaf for key, leaf in flat.items() if isinstance(leaf, Tensor)}
    return tensors, {key: as_json(leaf) for key, leaf in flat.items() if key not in tensors}


def as_json(value: Any) -> Any:
    """Turn a stored value into JSON's types. Any other object becomes its `repr`."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return [as_json(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, str | int | float | None) else repr(value)
