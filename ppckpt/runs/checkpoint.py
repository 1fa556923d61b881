"""The handle on a checkpoint that users get."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ppckpt.errors import ReplacedError, SaveError, some_of
from ppckpt.formats.contents import Contents, readable
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import open_prefix
from ppckpt.runs.position import describe
from ppckpt.storage import Location
from ppckpt.tensors import Array
from ppckpt.tensors.trees import materialize

__all__ = ["Checkpoint", "readable", "resumed", "writing"]

logger = logging.getLogger("ppckpt")


class Checkpoint:
    """One save. It never starts to show a later save of the same name.

    Attributes:
        path: Its files' common prefix, such as `output/run/latest`, made absolute.
        name: The last part of `path`.
        step: The step it was saved at, or None if nothing tells.
        epoch: How many epochs were finished, or None if nothing tells.
        metrics: The scores saved with it.
        size: Its bytes on disk.
        save_seconds: How long the save took, on the result of a save. Otherwise None.
    """

    def __init__(
        self,
        entry: Entry,
        contents: Contents | None = None,
        *,
        allow: Collection[str] = (),
        save_seconds: float | None = None,
    ) -> None:
        self.path = entry.prefix.path
        self.name = entry.name
        self.step = entry.step
        self.metrics = dict(entry.metrics)
        self.save_seconds = save_seconds
        self._entry = entry
        self._pinned = contents
        self._allow = allow
        self._states: dict[str, Any] | None = None

    @functools.cached_property
    def epoch(self) -> int | None:
        entry = self._entry
        # Older manifests lack the epoch, which the states may then hold.
        is_described = entry.epoch is not None or not entry.manifest or self._states is not None
        return entry.epoch if is_described else self._read(describe).epoch

    @property
    def size(self) -> int:
        if self._entry.size is not None:
            return self._entry.size
        return self._read(lambda contents: contents.size)

    def weights(self) -> dict[str, Array]:
        """The weights as verified NumPy arrays, sharded ones whole. bfloat16 comes as uint16."""
        return self._read(lambda contents: materialize(contents.weights.tensors))

    def optimizer(self) -> Any:
        """The optimizer's state as `paddle.load` shows it, in NumPy arrays; None if it has none."""
        return self._read(lambda contents: materialize(contents.optimizer()))

    def states(self) -> dict[str, Any]:
        """The states that were passed to the save."""
        if self._states is not None:
            return materialize(self._states)
        return self._read(lambda contents: materialize(contents.states()))

    def extras(self) -> dict[str, Any]:
        """The state of each extra by its name, such as an EMA's weights, in NumPy arrays."""

        def read(contents: Contents) -> Any:
            if split := contents.split_extras():
                logger.warning(
                    "Of %s in %s, this is only rank 0's part.", some_of(split), self.path
                )
            return materialize(contents.extras())

        return self._read(read)

    def verify(self) -> None:
        """Read every byte, and raise `CorruptCheckpointError` for any damage."""
        if self._pinned and self._pinned.is_run_member:
            # What matters is the files that are there now, unless a writer has moved on.
            with contextlib.suppress(ReplacedError):
                return _verify(self._reopen())
        self._read(_verify)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, step={self.step})"

    def _read(self, use: Callable[[Contents], Any]) -> Any:
        contents = self._pinned or self._reopen()
        with contents.reading():
            return use(contents)

    def _reopen(self) -> Contents:
        with readable(self.path):
            contents = open_prefix(self._entry.prefix, self._allow)
        if contents.manifest and self._entry.manifest not in (None, contents.manifest):
            raise ReplacedError.of(self._entry.prefix)
        return contents


def _verify(contents: Contents) -> None:
    contents.verify()
    contents.check_complete()


@contextlib.contextmanager
def writing(target: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(
            f"{target} cannot be written to: {error}. Check the path, its permissions and the "
            "free space."
        ) from error


def resumed(contents: Contents, states: dict[str, Any], allow: Collection[str]) -> Checkpoint:
    """A handle that keeps its states but no open file, which would keep pruned space in use."""
    pinned = None if contents.is_run_member else contents
    checkpoint = Checkpoint(describe(contents), pinned, allow=allow)
    checkpoint._states = states
    return checkpoint
