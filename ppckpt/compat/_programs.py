"""What the two static-graph projects share: a folder for each epoch, and `re.match` patterns."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ppckpt import api
from ppckpt.api import load_pretrained
from ppckpt.compat import _calls
from ppckpt.load.request import Pattern, one_or_several
from ppckpt.projects import layouts
from ppckpt.storage import PathLike, locate

_FLAGS_AND_REST = re.compile(r"((?:\(\?[aimsux]+\))*)(.*)", re.DOTALL)


def load_weights(
    program: Any,
    path: PathLike | Sequence[PathLike],
    ignore_params: Pattern | Iterable[Pattern] | None = None,
) -> None:
    with _calls.missing_as_value_error():
        load_pretrained(program, path, ignore=map(_anchored, one_or_several(ignore_params)))


def save_epoch(program: Any, model_path: PathLike, epoch_id: int | str, prefix: str) -> None:
    folder = layouts.checked_name(str(epoch_id))  # PaddleClas also passes "best_model".
    states = {"epoch": int(folder)} if folder.isdecimal() else {}
    api.save_with_session(program, None, locate(model_path) / folder, [prefix], states)


def _anchored(pattern: Any) -> Any:
    """Return a pattern that is found only where `re.match` would find it."""
    if isinstance(pattern, re.Pattern):
        return re.compile(_anchored(pattern.pattern), pattern.flags)
    parts = _FLAGS_AND_REST.fullmatch(pattern) if isinstance(pattern, str) else None
    return f"{parts[1]}^(?:{parts[2]})" if parts else pattern
