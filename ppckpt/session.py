"""The engine under every entry point: it starts or resumes a job, saves it and prunes its run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ppckpt import run_events
from ppckpt.concurrency import collector_paused, signals_deferred
from ppckpt.config import Settings
from ppckpt.data.sampler import warn_of_unsaved_samplers
from ppckpt.errors import CheckpointError, ConfigError, SaveError
from ppckpt.load import start
from ppckpt.projects.project import Project
from ppckpt.runs import provenance
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.history import History, new_run_id
from ppckpt.runs.retention import Keep
from ppckpt.runtime import agreement, ranks
from ppckpt.runtime.audit import Audit
from ppckpt.runtime.recording import record_of
from ppckpt.runtime.state import Job
from ppckpt.save.background import Background
from ppckpt.save.capture import Capture
from ppckpt.save.draft import Draft
from ppckpt.save.mirror import Mirror, mirror_of
from ppckpt.save.snapshot import Snapshot
from ppckpt.save.space import SpaceCheck
from ppckpt.save.writer import Writer, failed_save
from ppckpt.storage import Location, PathLike, locate
from ppckpt.weights.labels import read_labels

Names = str | Sequence[str] | None

logger = logging.getLogger("ppckpt")

_this_thread = threading.local()


class Session:
    """One job's dealings with one directory. Its options never change, and its calls take turns.

    Between `release` and the next save it does not refer to the job, so it may outlive the model.

    Args:
        directory: The run. It is None for a job that has named none, and so can only start.
        settings: The options for saves.
        keep: The retention, if it is not the one that `settings` give.
        project: How the files are laid out.
        history: What the job already knows of the directory.
        audit: The checks of the model, which remember what they have warned of.
    """

    def __init__(
        self,
        directory: Location | None,
        settings: Settings,
        *,
        keep: Keep | None = None,
        project: Project | None = None,
        history: History | None = None,
        audit: Audit | None = None,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.keep = keep or keep_of(settings)
        self.project = project or Project()
        self.history = history or History()
        self.audit = audit or Audit()
        self.has_saved = False
        self._has_started = False
        self._labels = read_labels(settings.labels)
        self._mirror = self._open_mirror()
        self._mutexes: dict[int, threading.Lock] = {}
        self._space = SpaceCheck(directory, self.keep, shares_frozen=settings.save_frozen == "once")
        self._background = Background()
        self._snapshot = Snapshot()
        self._capture: Capture | None = None
        # From the first save until `release`:
        self._writer: Writer | None = None
        self._save_ids: Iterator[str] | None = None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            # It must not hide an earlier error. An exit is no error.
            if error is None or isinstance(error, SystemExit):
                raise
            logger.error("%s", failure)

    def start(
        self,
        job: Job,
        source: Settings,
        *,
        drop_in: bool = False,
        alone: bool = False,
        warns_if_finished: bool = True,
    ) -> Checkpoint | None:
        """Resume, or else load pretrained weights, as `source` says. Returns what it resumed.

        With `drop_in`, the caller is another project's code, which has no `fresh_state` key. With
        `alone`, no other rank takes part. A loop that knows the position better than the epoch
        tells it turns `warns_if_finished` off.
        """
        if source.save_model_dir and run_events.is_restart_of(str(self.directory)):
            source = dataclasses.replace(source, checkpoints=None, auto_resume=True)
        with self._exclusive():
            if not (self._has_started or self.has_saved):  # A later start is a rollback.
                job.retake_originals()
            self._has_started = True
            if self.settings.mirror_dir:
                self._consult_mirror(job, source)
            resumed = start.start(
                job, source, self.directory, self.history, drop_in=drop_in, alone=alone
            )
            self._space.at_start(job)
        if resumed and job.trains and job.ranks.rank == 0:
            changed = provenance.log_changes(resumed.run_facts.get("made_by"), self._made_by)
            start.warn_of_unused_weights(source, resumed, changed)
            if warns_if_finished:
                start.warn_if_finished(source, resumed)
        return resumed.checkpoint if resumed else None

    def resume_from(self, job: Job, path: PathLike, *, drop_in: bool = False) -> Checkpoint:
        """Resume a checkpoint that the caller has chosen, such as an older one of this run."""
        named: Any = path if isinstance(path, str) and path else locate(path)
        source = dataclasses.replace(
            self.settings, checkpoints=named, auto_resume=False, save_model_dir=None
        )
        checkpoint = self.start(job, source, drop_in=drop_in)
        assert checkpoint is not None  # A path that means no checkpoint has raised.
        return checkpoint

    def check_shared(self, job: Job) -> None:
        """Raise unless all of the job's ranks see the same directory."""
        if self.directory:
            agreement.check_shared(self.directory, job.ranks, self.settings.rank_timeout)

    def save(
        self,
        job: Job,
        name: Names = None,
        *,
        step: int | None,
        metrics: Mapping[str, float] | None = None,
        states: Mapping[str, Any] | None = None,
        main_indicator: str | None = None,
    ) -> Checkpoint:
        """Save under each name, and return the first one's checkpoint once all are durable.

        The run records `main_indicator` as the metric that ranks, unless `keep` names one.
        """
        if self.settings.async_save and not self.has_saved:
            self.audit.warn(
                "Global.async_save has no effect on save and save_model, which return once the "
                "checkpoint is durable. Call Checkpointer.save_async."
            )
        with self._exclusive():
            header = _header(name, step, metrics, states, main_indicator, self.project)
            write = self._prepare_save(job, header, states, in_background=False)
            return write()

    def save_async(
        self,
        job: Job,
        name: Names = None,
        *,
        step: int | None,
        metrics: Mapping[str, float] | None = None,
        states: Mapping[str, Any] | None = None,
        main_indicator: str | None = None,
    ) -> Future[Checkpoint]:
        """Take a snapshot, and write it in the background."""
        with self._exclusive():
            header = _header(name, step, metrics, states, main_indicator, self.project)
            write = self._prepare_save(job, header, states, in_background=True)
            return self._background.start(write)

    def claim(self) -> object:
        """Keep other jobs out of the directory for as long as the result lives, past `release`.

        Only rank 0 may call it, after a save.
        """
        assert self._writer is not None
        return self._writer.take_lock().claim()

    def wait(self) -> None:
        """Block until the background save is durable, and raise its failure."""
        self._background.wait()

    def wait_for_mirror(self) -> None:
        """Block until the mirror, if any, has the last checkpoint. Raises if it takes too long."""
        if self._mirror:
            self._mirror.wait()

    def close(self) -> None:
        """Release the directory, and wait for the mirror."""
        try:
            self.release()
        except CheckpointError:
            with contextlib.suppress(SaveError):  # The save's failure is the one to report.
                self.wait_for_mirror()
            raise
        self.wait_for_mirror()

    def release(self) -> None:
        """Wait, then give up the directory's lock, the cached plan and the snapshot's memory."""
        if getattr(_this_thread, "is_busy", False):  # A finalizer, inside a save that needs them.
            return
        try:
            self.wait()
        finally:
            with signals_deferred(), self._mutex():
                if self._background.is_idle:  # After an interrupt, the save is still in flight.
                    self._drop_resources()

    @functools.cached_property
    def _made_by(self) -> str:
        return provenance.describe(self.settings.config, ranks.current().world_size)

    def _drop_resources(self) -> None:
        if self._writer:
            self._writer.release()
        self._writer = self._save_ids = self._capture = None
        self._snapshot = Snapshot()

    def _open_mirror(self) -> Mirror | None:
        settings = self.settings
        if not (self.directory and settings.mirror_dir) or ranks.current().rank:
            return None
        target = locate(settings.mirror_dir)
        return mirror_of(self.directory, target, self.keep, settings.mirror_timeout)

    def _consult_mirror(self, job: Job, source: Settings) -> None:
        """Let rank 0 fetch from the mirror before any rank looks for the newest checkpoint."""
        mirror = self._mirror
        if source.auto_resume and not source.checkpoints:
            timeout = self.settings.rank_timeout
            agreement.together(job.ranks, mirror.fetch if mirror else tuple, timeout=timeout)
        elif mirror and job.trains:
            mirror.note_start(is_fresh=not source.checkpoints)

    def _mutex(self) -> threading.Lock:
        """Each process has its own, since a fork may come while another thread holds the lock."""
        return self._mutexes.setdefault(os.getpid(), threading.Lock())

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keep every other save and load out of this block, be it a thread's or a signal's."""
        if getattr(_this_thread, "is_busy", False):
            raise SaveError(
                "A save or a restore cannot begin inside another. Nothing was lost; make this call "
                "after that one has returned."
            )
        while True:
            # Wait outside the mutex: Ctrl-C may end this wait, and a save's callback may save.
            self.wait()
            with signals_deferred(), self._mutex(), collector_paused():
                if self._background.is_idle:
                    try:
                        _this_thread.is_busy = True
                        yield
                    finally:
                        _this_thread.is_busy = False
                    return

    def _prepare_save(
        self, job: Job, header: Draft, states: Mapping[str, Any] | None, *, in_background: bool
    ) -> Callable[[], Checkpoint]:
        """Do all that needs the live job, and return the call that writes."""
        started = time.perf_counter()
        writer = self._writer_for(job)
        if job.ranks.world_size > 1:
            # Exchange shard declarations first, so that replicas can split the writing.
            self._meet_ranks(job, writer)
        try:
            draft, await_copies = self._take_draft(job, header, states or {}, in_background)
        except Exception as error:
            if job.ranks.world_size > 1:
                # Report it as any failed write, so that no other rank waits for this one.
                draft, await_copies = dataclasses.replace(header, failure=error), lambda: None
            elif isinstance(error, SaveError | MemoryError | RecursionError):
                raise failed_save(writer.directory / header.names[0], error) from error
            else:
                raise
        save_id = next(self._meet_ranks(job, writer))
        self.has_saved, writer_rank = True, job.ranks.rank

        def write() -> Checkpoint:
            await_copies()
            checkpoint = writer.write(draft, save_id, started)
            self._space.after_save(checkpoint, writer_rank)
            run_events.report("saved", run=writer.directory.path, step=draft.step)
            if self._mirror:
                self._mirror.request()
            return checkpoint

        return write

    def _take_draft(
        self, job: Job, header: Draft, states: Mapping[str, Any], in_background: bool
    ) -> tuple[Draft, Callable[[], None]]:
        """Lay the job out as files. Also returns a call that waits for a device's copies."""
        settings, state = self.settings, job.state()
        if self._capture is None or self._capture.state is not state:
            if in_background or self._save_ids:  # A lone save would gain nothing by it.
                state.remember()
            as_list = isinstance(job.optimizer, list | tuple | Mapping)
            self._capture = Capture(state, self.project, self.audit, as_list)
        facts = {"epoch_num": settings.epoch_num, "made_by": self._made_by}
        within_device = in_background and settings.snapshot == "device"
        draft = self._capture.draft(
            header,
            states,
            facts,
            check_finite=settings.check_finite,
            may_wait_for_device=not within_device,
            weights_record=record_of(state, self._labels),
        )
        if job.trains:
            warn_of_unsaved_samplers()
        if settings.save_frozen == "once":
            draft = dataclasses.replace(draft, frozen=self._capture.frozen)
        return self._snapshot.take(draft, with_host=in_background, within_device=within_device)

    def _writer_for(self, job: Job) -> Writer:
        assert self.directory is not None
        if self._writer is None:
            self._writer = Writer(
                self.directory,
                self.keep,
                history=self.history,
                rank=job.ranks.rank,
                world_size=job.ranks.world_size,
                timeout=self.settings.rank_timeout,
                stopped=job.ranks.stopped,
            )
        return self._writer

    def _meet_ranks(self, job: Job, writer: Writer) -> Iterator[str]:
        """Before the first save, lock the directory and agree on the ids of the saves to come."""

        def report() -> tuple[str | None, object]:
            if job.ranks.rank:
                return None, job.declared_slices()
            writer.take_lock()
            return new_run_id(), job.declared_slices()

        def join(reports: list[Any]) -> tuple[str, list[Any]]:
            declared = [slices for _, slices in reports]
            return reports[0][0], declared if any(declared) else []

        if self._save_ids is None:
            timeout = self.settings.rank_timeout
            _, (run_id, slices) = agreement.together(
                job.ranks, report, lambda own: own, timeout, join
            )
            job.find_replicas(slices)
            self._save_ids = (f"{run_id}-{number}" for number in itertools.count(1))
        return self._save_ids


def keep_of(settings: Settings) -> Keep:
    return Keep(
        last=settings.keep_checkpoint_max,
        best=settings.keep_best,
        metric=settings.main_indicator,
        mode=settings.main_indicator_mode,
        every=settings.keep_every,
        hours=settings.keep_hours,
    )


def _header(
    name: Names, step: Any, metrics: Any, states: Any, main_indicator: str | None, project: Project
) -> Draft:
    """Check the arguments of a save, and return a draft that has them and no files yet."""
    if step is not None or name is None:
        step = _checked_step(step)
    if name is None:
        name = f"step-{step}"
    names: list[Any] = list(name) if isinstance(name, list | tuple) and name else [name]
    paths = list(dict.fromkeys(map(project.place, names)))
    if not isinstance(states, Mapping | None):
        raise ConfigError(f"states must be a dict, not a {type(states).__name__}.")
    epoch = (states or {}).get("epoch")
    epoch = int(epoch) if isinstance(epoch, numbers.Integral) else None
    return Draft(paths, step, _checked_metrics(metrics), epoch=epoch, main_indicator=main_indicator)


def _checked_step(step: Any) -> int:
    is_whole = isinstance(step, numbers.Integral) and not isinstance(step, bool)
    if not is_whole or not 0 <= int(step) < 10**18:
        raise ConfigError(f"step must be a whole number from 0, not {step!r}.")
    return int(step)


def _checked_metrics(metrics: Any) -> dict[str, float]:
    try:
        return {str(key): _number(value) for key, value in (metrics or {}).items()}
    except (TypeError, ValueError, AttributeError, AssertionError):
        raise ConfigError(
            f"metrics must map names to single numbers, not {metrics!r}. Pass other values as "
            "states."
        ) from None


def _number(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError(value)
    return float(value.item() if hasattr(value, "item") else value)
