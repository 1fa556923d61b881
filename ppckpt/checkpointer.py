"""The public object that holds one job's Session."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any

from ppckpt.concurrency import RANK_TIMEOUT
from ppckpt.config import Settings
from ppckpt.errors import ConfigError
from ppckpt.load.request import one_or_several
from ppckpt.projects.project import Project
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.retention import Keep
from ppckpt.storage import PathLike, locate
from ppckpt.tensors.pieces import Shard

Names = str | Sequence[str] | None


class Checkpointer:
    """Starts or resumes a job, saves its state and prunes its run.

    The directory is locked against other jobs from the first save until `close`. Under
    `paddle.distributed.launch`, every rank creates the Checkpointer and makes the same calls.
    Calls from several threads take turns.

    Args:
        directory: The run directory, or an fsspec URL.
        model: A `paddle.nn.Layer`, a dict of them, a `paddle.Model`, or a `paddle.static.Program`
            whose startup program has run.
        optimizer: One optimizer, a list or a dict.
        extras: By name: dicts, optimizers, and objects with `state_dict()` and `set_state_dict()`
            or `load_state_dict()`.
        keep: Which checkpoints to keep. By default, all.
        shards: For each weight that is split across ranks, this rank's `Shard`.
        check_finite: Refuse to commit parameters or optimizer slots that are NaN or infinite.
        lr_on_resume: "saved" keeps the saved rate and schedule, "config" takes the new settings at
            the saved position, and "restart" starts the new schedule from its beginning.
        fresh_state: Regular expressions for the weights and extras that need not fit a
            checkpoint, or True for all.
        allow: Classes that another program's pickle may build, such as "argparse.Namespace".
        all_ranks: False if only this rank uses the Checkpointer.
        rank_timeout: How many seconds a save waits for the slowest rank.
        snapshot: Where `save_async` takes its copy of a device's tensors: "host" or "device".
        save_frozen: With "once", the checkpoints of a run share one file of its frozen weights.
        labels: The model's dictionary or label list, as a file or a list, for each save to record.
        mirror: A second directory or URL, which follows the run in the background.
        mirror_timeout: How many seconds `close` waits for the mirror to catch up.
    """

    def __init__(
        self,
        directory: PathLike,
        model: Any,
        optimizer: Any = None,
        *,
        extras: Mapping[str, Any] | None = None,
        keep: Keep | None = None,
        shards: Mapping[str, Shard] | None = None,
        check_finite: bool = False,
        lr_on_resume: str = "saved",
        fresh_state: Collection[str] | bool = (),
        allow: Collection[str] = (),
        all_ranks: bool = True,
        rank_timeout: float = RANK_TIMEOUT,
        snapshot: str = "host",
        save_frozen: str = "always",
        labels: PathLike | Sequence[str] | None = None,
        mirror: PathLike | None = None,
        mirror_timeout: float = 600.0,
        _layout: Project | None = None,
    ) -> None:
        from ppckpt import sessions
        from ppckpt.runtime import ranks
        from ppckpt.runtime.state import Job

        if not isinstance(keep, Keep | None):
            raise ConfigError(f"keep must be a Keep, as in keep=Keep(last=3), not {keep!r}.")
        if not isinstance(fresh_state, bool):
            fresh_state = one_or_several(fresh_state or None)
        checked = Settings.from_arguments(
            lr_on_resume=lr_on_resume,
            fresh_state=fresh_state,
            snapshot=snapshot,
            save_frozen=save_frozen,
            mirror_timeout=mirror_timeout,
            **({} if labels is None else {"labels": labels}),
        )
        location = locate(directory)
        settings = dataclasses.replace(
            checked,
            auto_resume=True,
            save_model_dir=location.path,
            check_finite=bool(check_finite),
            allow_classes=tuple(one_or_several(allow)),
            rank_timeout=rank_timeout,
            mirror_dir=None if mirror is None else locate(mirror).path,
        )
        self._job = Job(
            model, optimizer, extras, shards, ranks.current() if all_ranks else ranks.ALONE
        )
        self._session = sessions.new_session(
            model, settings, directory=location, keep=keep, project=_layout
        )
        self._session.check_shared(self._job)

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        model: Any,
        optimizer: Any = None,
        *,
        extras: Mapping[str, Any] | None = None,
        shards: Mapping[str, Shard] | None = None,
    ) -> Checkpointer:
        """Take the directory, the retention and all other options from `Global`."""
        from ppckpt import sessions

        settings = Settings.from_config(config)
        if settings.save_model_dir is None:
            raise ConfigError("Global.save_model_dir is not set. Name a directory for the run.")
        checkpointer = cls(
            settings.save_model_dir,
            model,
            optimizer,
            extras=extras,
            shards=shards,
            rank_timeout=settings.rank_timeout,
        )
        checkpointer._session = sessions.new_session(model, settings)
        return checkpointer

    def start(self) -> dict[str, Any]:
        """Resume, or else load pretrained weights, as `Global` says. This is `init_model`.

        Returns the saved `best_model_dict` with `start_epoch` and `global_step`, or `{}` if it did
        not resume. Without a config, it resumes from the directory's newest sound checkpoint.
        """
        from ppckpt import sessions
        from ppckpt.load.start import progress

        checkpoint = self._session.start(self._job, self._session.settings)
        sessions.remember_settings(self._job.model, self._session.settings, self._job.shards)
        return progress(checkpoint) if checkpoint else {}

    def restore(self, path: PathLike | None = None) -> Checkpoint | None:
        """Resume from `path`, or `Global.checkpoints`, or the directory's newest sound checkpoint.

        Returns None only if nothing was ever committed, and then loads `Global.pretrained_model`.
        If it raises, nothing has changed.
        """
        from ppckpt import sessions

        job, settings = self._job, self._session.settings
        source = dataclasses.replace(settings, auto_resume=True)
        if self._session.has_saved:  # The job has moved on from where its config made it begin.
            source = dataclasses.replace(source, checkpoints=None)
        if sessions.was_started(job.model):  # It has had its pretrained weights.
            source = dataclasses.replace(source, pretrained_model=())
        if path is None:
            checkpoint = self._session.start(job, source)
        else:
            checkpoint = self._session.resume_from(job, path)
        if source.pretrained_model or job.shards:
            sessions.remember_settings(job.model, settings, job.shards)
        return checkpoint

    def save(
        self,
        name: Names = None,
        *,
        step: int | None,
        metrics: Mapping[str, float] | None = None,
        states: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Save atomically and durably, as `step-N` unless `name` is given.

        Several names are committed together, and the first one's checkpoint is returned.
        """
        return self._session.save(self._job, name, step=step, metrics=metrics, states=states)

    def save_async(
        self,
        name: Names = None,
        *,
        step: int | None,
        metrics: Mapping[str, float] | None = None,
        states: Mapping[str, Any] | None = None,
    ) -> Future[Checkpoint]:
        """Like `save`, but blocks only for a snapshot, and for the save before this one.

        A failure is also raised by the next save, `wait` or `close`.
        """
        return self._session.save_async(self._job, name, step=step, metrics=metrics, states=states)

    def wait(self) -> None:
        """Block until the background save is durable, and raise its failure."""
        self._session.wait()

    def close(self) -> None:
        """Wait for the last save and the mirror, and give up the directory and the memory."""
        try:
            self._session.close()
        finally:
            self._job.forget()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._session.__exit__(kind, error, traceback)
        finally:
            self._job.forget()
