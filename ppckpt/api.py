"""The functions that most programs call, in PaddleOCR's manner."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ppckpt.concurrency import collector_paused
from ppckpt.config import Settings
from ppckpt.errors import some_of
from ppckpt.load.report import LoadReport
from ppckpt.load.request import Pattern, Source, one_or_several, requests
from ppckpt.projects.project import Project
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.position import describe_states
from ppckpt.runs.retention import Keep
from ppckpt.storage import PathLike, locate
from ppckpt.tensors.pieces import Shard
from ppckpt.training import SaveSchedule

if TYPE_CHECKING:
    from ppckpt.runtime.state import Job
    from ppckpt.sessions import Binding


def init_model(
    config: Mapping[str, Any],
    model: Any,
    optimizer: Any = None,
    *,
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
) -> dict[str, Any]:
    """Resume, or else load pretrained weights, as the config's `Global` section says.

    Returns the saved `best_model_dict` with `start_epoch` and `global_step`, or `{}` if it did
    not resume.
    """
    from ppckpt.load.start import progress

    settings = Settings.from_config(config)
    checkpoint = start_with_session(settings, model, optimizer, extras=extras, shards=shards)
    return progress(checkpoint) if checkpoint else {}


@collector_paused()  # Until its plan is freed, which the collector would otherwise go through.
def start_with_session(
    settings: Settings,
    model: Any,
    optimizer: Any,
    *,
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
    drop_in: bool = False,
) -> Checkpoint | None:
    """Do what `init_model` does, and return the checkpoint that was resumed, if any."""
    from ppckpt import sessions
    from ppckpt.runtime import ranks
    from ppckpt.runtime.state import Job

    job = Job(model, optimizer, extras, shards, ranks.current())
    session = sessions.session_for_start(model, settings)
    if job.shards or settings.auto_resume:
        session.check_shared(job)
    # One rank may evaluate on its own. Ranks that train, or hold shards, decide together.
    alone = not (job.trains or job.shards or settings.auto_resume)
    resumed_earlier = sessions.resumed_by(model)
    checkpoint = session.start(job, settings, drop_in=drop_in, alone=alone)
    if resumed_earlier and settings.pretrained_model and checkpoint is None:
        session.audit.warn(
            "Pretrained weights have been loaded over those that were resumed from "
            f"{resumed_earlier.prefix}. To go on with that run, put pretrained_model into the "
            "first init_model's config, where it is used only if there is nothing to resume."
        )
    # A drop-in module chooses the extras itself, for the start and for each save.
    given = {} if drop_in or extras is None else extras
    names = frozenset(name for name, extra in given.items() if extra is not None)
    sessions.remember(model, session, job.shards, names)
    sessions.originals_of(model).update(job.originals)
    return checkpoint


def save_model(
    model: Any,
    optimizer: Any,
    model_path: PathLike,
    *,
    prefix: str = "latest",
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
    **states: Any,
) -> Checkpoint:
    """Save `model_path/prefix.*` atomically and durably, with `states` in `.states`.

    It follows the `Global` keys that `init_model` was given for this model.
    Call it on rank 0, or on every rank: the others then write nothing. If a parallel engine splits
    the state, or shards were given here or to `init_model`, every rank must call it.
    """
    return save_with_session(
        model, optimizer, model_path, [prefix], states, extras=extras, shards=shards
    )


@collector_paused()
def save_with_session(
    model: Any,
    optimizer: Any,
    directory: PathLike,
    prefixes: list[str],
    states: Mapping[str, Any],
    *,
    extras: Mapping[str, Any] | None = None,
    shards: Mapping[str, Shard] | None = None,
    keep: Keep | None = None,
    project: Project | None = None,
) -> Checkpoint:
    """Do what `save_model` does, under several names and in any project's layout."""
    from ppckpt import sessions
    from ppckpt.runtime import ranks

    location, project = locate(directory), project or Project()
    described = describe_states(location / project.place(prefixes[0]), states)
    job = _job_to_save(model, optimizer, extras, shards or sessions.shards_of(model))
    rank = ranks.current().rank
    if rank and job.ranks is ranks.ALONE:
        return Checkpoint(described)
    job.originals.update(sessions.originals_of(model))
    binding = sessions.binding_for_save(model, location, keep, project)
    _warn_of_unused_options(binding, job, extras or {})
    step = described.step if described.step is None or described.step >= 0 else None
    with binding.turn:
        session = binding.session
        try:
            session.check_shared(job)
            saved = session.save(job, prefixes, step=step, metrics=described.metrics, states=states)
            if rank == 0:
                binding.claim = session.claim()
        finally:
            session.release()
    return saved


def _job_to_save(
    model: Any, optimizer: Any, extras: Mapping[str, Any] | None, shards: Mapping[str, Shard] | None
) -> Job:
    """All ranks save together if the state is split between them. Otherwise rank 0 saves alone."""
    from ppckpt.runtime import ranks
    from ppckpt.runtime.state import Job

    job = Job(model, optimizer, extras, shards, ranks.current(), is_start=False)
    if job.ranks.world_size == 1 or shards or job.state().is_sharded:
        return job
    return Job(model, optimizer, extras, None, ranks.ALONE, is_start=False)


def _warn_of_unused_options(binding: Binding, job: Job, extras: Mapping[str, Any]) -> None:
    settings, warn = binding.session.settings, binding.session.audit.warn
    if settings.keep_best and not settings.main_indicator:
        warn("Global.keep_best needs Global.main_indicator, so nothing is pruned.")
    if (settings.save_batch_step or settings.save_seconds) and not SaveSchedule._is_used:
        warn(
            "Global.save_batch_step and Global.save_seconds have no effect on save_model, which "
            "saves when it is called. Ask SaveSchedule.from_config(config) when that is."
        )
    if job.trains and (left_out := sorted(binding.extras.difference(extras))):
        warn(
            f"init_model was given {some_of(left_out)}, which save_model was not, so a resume "
            "will lack it. Pass both calls the same extras."
        )


def load_pretrained(
    model: Any,
    path: Source | Sequence[Source],
    *,
    ignore: Pattern | Iterable[Pattern] | None = (),
    rename: Mapping[str, str] | None = None,
    strict: bool = False,
    into: str | Sequence[str | None] | None = None,
    by_name: bool | Sequence[bool | None] | None = None,
    framework: str | Sequence[str | None] | None = None,
    sha256: str | Sequence[str | None] | None = None,
    allow: Collection[str] = (),
    shards: Mapping[str, Shard] | None = None,
    extra: str | Sequence[str | None] | None = None,
    labels: PathLike | Iterable[str] | None = None,
    pretrained_labels: PathLike | Iterable[str] | None = None,
    qkv_groups: int | None = None,
) -> LoadReport:
    """Load whatever fits into a Layer or a static Program, and log one summary.

    If anything is raised, the model is as it was. A source from which nothing fits is an error.

    Args:
        path: A file, prefix, folder, URL, "hf://OWNER/NAME" or state dict, or a list of them in
            which later ones win.
            `into`, `by_name`, `framework`, `sha256` and `extra` take one value, or one for each.
        ignore: Regular expressions, searched in keys, for weights to leave as they are.
        rename: Regular expressions and their replacements, applied in order to the file's keys.
        strict: Make a missing, unexpected or mismatched tensor an error.
        into: The sub-layer that the source is for, such as "backbone".
        by_name: Whether to match by Paddle's variable names. By default, only if nothing else can.
        framework: "torch" or "paddle", for a file that does not say which wrote it.
        sha256: The checksum that the file must have.
        allow: Classes that a pickle may name, as "module.Class". They are imported and run.
        shards: The weights of which this rank holds a slice.
        extra: Take the weights of this extra of the checkpoint, such as "ema".
        labels: The model's dictionary or label list, as a file or a list. If the source was
            trained with other labels, each label's rows move to their new place.
        pretrained_labels: The source's labels, if it does not record them.
        qkv_groups: How a fused weight orders Q, K and V: 1 for all of Q first, or else the number
            of key heads. It is needed only if the report asks for it.
    """
    from ppckpt.load import pretrained
    from ppckpt.runtime import ranks
    from ppckpt.runtime.state import Job

    asked = requests(
        path,
        ignore=ignore,
        rename=rename,
        into=into,
        by_name=by_name,
        sha256=sha256,
        framework=framework,
        extra=extra,
        labels=labels,
        pretrained_labels=pretrained_labels,
        qkv_groups=qkv_groups,
    )
    state = Job(model, None, None, shards, ranks.current(), is_start=False).state()
    return pretrained.load(state, asked, one_or_several(allow), strict=strict)


def declare_fused(layer: Any, parts: int | Sequence[int], *, axis: int = -1) -> None:
    """Say that each tensor-parallel rank holds its slice of several projections side by side.

    Call it on every rank before the first save or load, with any degree of parallelism.

    Args:
        layer: A Layer, whose `weight` and `bias` are meant, or one parameter.
        parts: The number of equal parts, or their widths. Only the proportions count.
        axis: The weight's axis along which the parts lie.
    """
    from ppckpt.runtime.parallel import fused

    fused.declare_fused(layer, parts, axis=axis)
