"""Begins a job as its config says: from a checkpoint, from pretrained weights, or from scratch."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from ppckpt.config import Settings
from ppckpt.errors import CheckpointError, ConfigError, MismatchError, some_of
from ppckpt.load import pretrained
from ppckpt.load.labels import warn_of_other_labels
from ppckpt.load.request import ResumeOptions
from ppckpt.load.resume import Resume, Resumed
from ppckpt.projects import layouts
from ppckpt.runs import lookup
from ppckpt.runs.checkpoint import Checkpoint, readable
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import History
from ppckpt.runs.order import is_ahead
from ppckpt.runs.position import with_position
from ppckpt.runs.run import list_run
from ppckpt.runtime import ranks
from ppckpt.runtime.state import Job
from ppckpt.storage import Location, locate

logger = logging.getLogger("ppckpt")


def start(
    job: Job,
    settings: Settings,
    directory: Location | None,
    history: History,
    *,
    drop_in: bool,
    alone: bool,
) -> Resumed | None:
    """Begin a job, and note in its `history` how. Returns what it resumed, if anything."""
    options = ResumeOptions(
        settings.lr_on_resume, settings.fresh_state, settings.allow_classes, drop_in
    )
    resuming_ranks = ranks.ALONE if alone else job.ranks
    resume = Resume(job, resuming_ranks, options, history, settings.rank_timeout)
    resumed = None
    if settings.checkpoints:
        resumed = resume.from_path(settings.checkpoints, directory)
    elif settings.auto_resume:
        if directory is None:
            raise ConfigError("Global.auto_resume needs Global.save_model_dir. Name the run there.")
        sources = [p if "://" in p else locate(p).path for p in settings.pretrained_model]
        try:
            resumed = resume.from_run(directory, sources)
        except MismatchError as error:
            if not sources:
                raise
            raise MismatchError(
                f"{directory} holds a run, which is resumed in the place of "
                "Global.pretrained_model. To start from those weights, "
                f"{how_to_start_a_new_run(settings)}.\n{error}"
            ) from error
    if resumed:
        if job.ranks.rank == 0 and job.trains:
            _warn_of_newer(settings, resumed.checkpoint, directory)
            _warn_of_edited_length(settings, resumed)
        if job.ranks.rank == 0 and settings.labels:
            warn_of_other_labels(resumed.checkpoint.path, settings.labels)
        return resumed
    if settings.pretrained_model:
        pretrained.load_configured(job.state(), settings)
    if job.ranks.rank == 0 and not settings.auto_resume:
        if job.trains:
            history.on_fresh_start(_found_in(directory, history) if directory else None)
        if directory and (job.trains or not settings.pretrained_model):
            _warn_of_used_directory(directory, job.trains)
    return None


def how_to_start_a_new_run(settings: Settings) -> str:
    """Return the advice. It names the mirror too, since an empty directory resumes from that."""
    mirror = " and another Global.mirror_dir" if settings.mirror_dir else ""
    return f"name another Global.save_model_dir{mirror}"


def how_to_train_another_model(settings: Settings) -> str:
    """Return the same advice for a trainer whose directory may not be `Global.save_model_dir`."""
    mirror = ", and a mirror of its own" if settings.mirror_dir else ""
    return f"To train another model, such as the next fold, give it a directory of its own{mirror}."


def warn_of_unused_weights(settings: Settings, resumed: Resumed, changed_keys: list[str]) -> None:
    """Warn if the job names other pretrained weights than the job that it resumes did."""
    keys = {key.removeprefix("Global.") for key in changed_keys}
    is_edited = keys & {"pretrained_model", "pretrain_weights"}
    if is_edited and settings.pretrained_model and not settings.checkpoints:
        logger.warning(
            "Global.pretrained_model has changed, and is not loaded: this job goes on with %s, "
            "and its saves will replace that run's. To start from those weights, stop it, and %s.",
            resumed.checkpoint.path,
            how_to_start_a_new_run(settings),
        )


def progress(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `init_model` returns: the best scores so far, and where training goes on."""
    states = checkpoint.states()
    best = states.get("best_model_dict")
    if not isinstance(best, Mapping):  # PaddleClas keeps its best score at the top level.
        best = {"metric": states["metric"]} if "metric" in states else {}
    step = states.get("global_step", checkpoint.step)
    return {**best, "start_epoch": (checkpoint.epoch or 0) + 1, "global_step": step or 0}


def _found_in(directory: Location, history: History) -> list[Entry] | None:
    with contextlib.suppress(CheckpointError), readable(directory):
        return list_run(directory, history.manifests).found
    return None


def _newest_in(run: Location) -> Entry | None:
    with contextlib.suppress(CheckpointError), readable(run):
        newest = list_run(run).newest()
        return newest and with_position(newest)
    return None


def _warn_of_used_directory(run: Location, trains: bool) -> None:
    if newest := _newest_in(run):
        logger.warning(
            "Starting from scratch, but %s already holds a run (its newest checkpoint is %s), "
            "which saves will overwrite. To go on with it, set Global.auto_resume to true.",
            run,
            newest.relative_path,
        )
    elif trains:
        with contextlib.suppress(CheckpointError), readable(run):
            if files := lookup.traces(run):
                logger.warning(
                    "Starting from scratch, but %s already holds what look like checkpoints: %s.",
                    run,
                    some_of(files, 3),
                )


def _warn_of_newer(settings: Settings, checkpoint: Checkpoint, run: Location | None) -> None:
    """Warn if `Global.checkpoints`, perhaps left over from the first start, undoes progress."""
    if not (settings.checkpoints and settings.save_model_dir and run):
        return
    taken = Entry(locate(checkpoint.path), 0.0, step=checkpoint.step, epoch=checkpoint.epoch)
    is_own = any(place == run for place, _ in layouts.places_of(taken.prefix))
    newest = _newest_in(run) if is_own or settings.auto_resume else None
    if newest and is_ahead(newest, taken):
        logger.warning(
            "Global.checkpoints resumes %s at %s, and passes over the newer %s at %s. To go on "
            "from the newest, unset it and leave the choice to Global.auto_resume.",
            checkpoint.path,
            taken.position,
            newest.prefix,
            newest.position,
        )


def _warn_of_edited_length(settings: Settings, resumed: Resumed) -> None:
    checkpoint, saved = resumed.checkpoint, resumed.run_facts.get("epoch_num")
    planned = settings.epoch_num
    if planned is not None and saved not in (None, planned):
        logger.warning(
            "Global.epoch_num was %s when %s was saved. The new value, %s, is in force.",
            saved,
            checkpoint.path,
            planned,
        )


def warn_if_finished(settings: Settings, resumed: Resumed) -> None:
    """Warn if no epoch is left, by the config or else by what the job's own run has recorded."""
    checkpoint, planned = resumed.checkpoint, settings.epoch_num
    if planned is None and not settings.checkpoints:
        planned = resumed.run_facts.get("epoch_num")
    if planned is not None and (checkpoint.epoch or 0) >= planned:
        logger.warning(
            "This run has already finished, so nothing will be trained: %s is at epoch %s of %s. "
            "To train on, raise Global.epoch_num, or your trainer's own number of epochs. %s",
            checkpoint.path,
            checkpoint.epoch or 0,
            planned,
            how_to_train_another_model(settings),
        )
