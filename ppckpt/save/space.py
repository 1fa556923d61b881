"""Warns if the disk cannot hold the checkpoints that the retention will keep."""

import contextlib
import logging
import math
from collections.abc import Iterable

from ppckpt.errors import CheckpointError
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.retention import Keep
from ppckpt.runs.run import list_run
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.optimizers import DygraphOptimizer, Slot
from ppckpt.runtime.state import Job, State
from ppckpt.storage import Location
from ppckpt.tensors import storage_dtype
from ppckpt.text import size_text

logger = logging.getLogger("ppckpt")


class SpaceCheck:
    """Warns at most once: at a job's start, or at its first save, which gives the true size."""

    def __init__(self, directory: Location | None, keep: Keep, *, shares_frozen: bool) -> None:
        self._directory = directory
        self._keep = keep
        self._shares_frozen = shares_frozen
        self._is_done = False

    def at_start(self, job: Job) -> None:
        if job.ranks.rank or not job.trains or self._free_bytes() is None:
            return
        # A job that has no State yet may have one by its first save, which reports any fault.
        with contextlib.suppress(Exception):
            self._check(least_checkpoint_size(job.state(), without_frozen=self._shares_frozen))

    def after_save(self, checkpoint: Checkpoint, rank: int) -> None:
        if rank == 0 and not self._is_done:
            with contextlib.suppress(OSError, CheckpointError):
                self._check(checkpoint.size)
        self._is_done = True

    def _free_bytes(self) -> int | None:
        if self._is_done or self._directory is None:
            return None
        with contextlib.suppress(OSError):
            return self._directory.storage.free_bytes(self._directory.path)
        return None

    def _check(self, size: int) -> None:
        free, kept = self._free_bytes(), kept_count(self._keep)
        needed = (kept + 1) * size  # A save is whole before an older checkpoint goes.
        if free is None or free >= needed:
            return
        assert self._directory is not None
        # Later saves take the place of those that the run has now.
        needed -= min(sum(entry.size or 0 for entry in list_run(self._directory).own), kept * size)
        if free < needed:
            self._is_done = True
            logger.warning(
                "The disk of %s has %s of free space, and this job may need %s more: a checkpoint "
                "takes at least %s, and the disk must hold %d of them while the next is written. "
                "Make room, keep fewer, or save to another disk.",
                self._directory,
                size_text(free),
                size_text(needed),
                size_text(size),
                kept,
            )


def kept_count(keep: Keep) -> int:
    """How many checkpoints the rules can keep, apart from those that grow with a run's length."""
    return max(keep.last or 0, 1) + keep.best


def least_checkpoint_size(state: State, *, without_frozen: bool) -> int:
    """The bytes of this rank's weights and slots, with the slots that the first step will make."""
    frozen = {state.model.weights[key] for key in state.frozen_keys()} if without_frozen else set()
    size = _bytes_of(set(state.tensors.values()) - frozen)
    for optimizer in state.optimizers:
        if isinstance(optimizer, DygraphOptimizer) and optimizer.is_custom:
            size += _bytes_of(optimizer.slots.values())  # Only its own code knows of others.
        else:
            size += _bytes_of(optimizer.expected(optimizer.trainable).values())
    return size


def _bytes_of(tensors: Iterable[LiveTensor | Slot]) -> int:
    return sum(math.prod(t.shape) * storage_dtype(t.dtype).itemsize for t in tensors)
