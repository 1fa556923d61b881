"""Leads `save_model` to the Session that `init_model` began, since no object links the two calls.

Sessions are kept by Layer and directory, for as long as the Layer lives.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from ppckpt.config import Settings
from ppckpt.processes import at_fork
from ppckpt.projects.project import Project
from ppckpt.runs.entry import Entry
from ppckpt.runs.history import History
from ppckpt.runs.retention import Keep, has_rules
from ppckpt.runtime.audit import Audit
from ppckpt.runtime.model import check_model
from ppckpt.runtime.plain_dicts import Originals
from ppckpt.runtime.wrappers import unwrap
from ppckpt.session import Session, keep_of
from ppckpt.storage import Location, locate
from ppckpt.tensors.pieces import Shard

# A job may save each epoch into a directory of its own, and each one holds a lock file open.
_UNNAMED_DIRECTORIES_KEPT = 4


@dataclasses.dataclass
class Binding:
    """A Session in the table, and what the job was started with."""

    session: Session
    is_named: bool = False  # By a config. Otherwise the job merely saved there.
    shards: Mapping[str, Shard] | None = None
    extras: frozenset[str] = frozenset()  # Only their names, since they may refer to the model.
    claim: object = None  # While this lives, other jobs cannot write to the directory.
    turn: threading.RLock = dataclasses.field(default_factory=threading.RLock)


@dataclasses.dataclass
class _OfOneLayer:
    audit: Audit
    # The latest last. Under None is a start that named no directory, until the next save.
    bindings: dict[Location | None, Binding] = dataclasses.field(default_factory=dict)
    originals: dict[str, Originals] = dataclasses.field(default_factory=dict)


_table: weakref.WeakKeyDictionary[Any, _OfOneLayer] = weakref.WeakKeyDictionary()
_guard = threading.RLock()


def _after_fork() -> None:
    global _guard
    _guard = threading.RLock()
    for row in _table.values():
        for binding in row.bindings.values():
            binding.turn = threading.RLock()


at_fork(after_in_child=_after_fork)


def new_session(
    model: Any,
    settings: Settings,
    *,
    directory: Location | None = None,
    keep: Keep | None = None,
    project: Project | None = None,
) -> Session:
    """A Session for its caller to hold. It goes on from an `init_model` for the same directory."""
    directory = directory or _directory_of(settings)
    with _guard:
        rows = _rows(model)
        binding = _bindings(rows).get(directory) if directory else None
    history = binding.session.history if binding and not binding.session.history.is_empty else None
    audit = rows[0].audit
    return Session(directory, settings, keep=keep, project=project, history=history, audit=audit)


def session_for_start(model: Any, settings: Settings) -> Session:
    """A Session whose options are this call's, on top of those of the job's earlier starts."""
    directory = _directory_of(settings)
    with _guard:
        rows = _rows(model)
        bindings = _bindings(rows)
    options = Settings()
    for earlier in (bindings.get(directory), bindings.get(None)):
        if earlier:
            options = options.updated_by(earlier.session.settings)
    same = bindings.get(directory)
    history = same.session.history if same else None
    return _session(directory, options.updated_by(settings), history, rows[0].audit)


def remember(
    model: Any,
    session: Session,
    shards: Mapping[str, Shard] | None = None,
    extras: frozenset[str] = frozenset(),
) -> None:
    """Make later calls of `save_model` for this model follow a Session that has started it."""
    with _guard:
        rows = _rows(model)
        bindings = _bindings(rows)
        earlier = bindings.get(session.directory) or _latest_named(bindings)
        binding = Binding(session, is_named=True, shards=shards, extras=extras)
        if earlier:
            binding.shards = shards or earlier.shards
            if session.directory in (None, earlier.session.directory):
                binding.extras = extras or earlier.extras
            if earlier.session.directory == session.directory:
                binding.claim, binding.turn = earlier.claim, earlier.turn
        _store(rows, binding)


def remember_settings(
    model: Any, settings: Settings, shards: Mapping[str, Shard] | None = None
) -> None:
    """As `remember`, for a job that was started through a Session that its caller holds."""
    remember(model, session_for_start(model, settings), shards)


def was_started(model: Any) -> bool:
    with _guard:
        return _latest_named(_bindings(_rows(model))) is not None


def resumed_by(model: Any) -> Entry | None:
    """The checkpoint that an earlier `init_model` has resumed into this model, if any."""
    with _guard:
        bindings = _bindings(_rows(model)).values()
    return next(filter(None, (binding.session.history.resumed for binding in bindings)), None)


def shards_of(model: Any) -> Mapping[str, Shard] | None:
    with _guard:
        latest = _latest_named(_bindings(_rows(model)))
    return latest.shards if latest else None


def originals_of(model: Any) -> dict[str, Originals]:
    """What the plain dicts among the extras held at `init_model`, which adds to this table."""
    with _guard:
        return _rows(model)[0].originals


def binding_for_save(
    model: Any, directory: Location, keep: Keep | None, project: Project
) -> Binding:
    """Find or make the Session for a directory. A `keep` outranks the config's retention."""
    with _guard:
        rows = _rows(model)
        bindings = _bindings(rows)
        binding = bindings.get(directory) or _new_binding(directory, bindings, rows[0].audit)
        if unbound := bindings.get(None):
            binding = _bound(binding, unbound)
        session = binding.session
        if (keep or session.keep, project) != (session.keep, session.project):
            binding.session = _changed(session, session.settings, keep or session.keep, project)
        _store(rows, binding)
        return binding


def _new_binding(
    directory: Location, bindings: Mapping[Location | None, Binding], audit: Audit
) -> Binding:
    """For a directory that no config names. It takes the options of the job's run."""
    runs = [each for place, each in bindings.items() if place and each.is_named]
    if not runs:
        return Binding(Session(directory, Settings(), audit=audit))
    around = [run for run in runs if f"{directory}/".startswith(f"{run.session.directory}/")]
    run = (around or runs)[-1]
    session = run.session
    if around:
        _warn_of_numbered_folder(directory, session)
        keep = session.keep
        inside = directory.path.removeprefix(str(session.directory))
        mirror_dir = (
            session.settings.mirror_dir and session.settings.mirror_dir.rstrip("/") + inside
        )
    else:  # Such as an export, which no rule was meant for.
        keep = Keep(metric=session.keep.metric, mode=session.keep.mode)
        mirror_dir = None
        if has_rules(session.keep):
            audit.warn(
                f"Retention is for {session.directory}, so nothing is pruned in {directory}."
            )
    settings = dataclasses.replace(session.settings, mirror_dir=mirror_dir)
    return Binding(Session(directory, settings, keep=keep, audit=audit), extras=run.extras)


def _warn_of_numbered_folder(directory: Location, run: Session) -> None:
    """A folder for each epoch holds one checkpoint, which has none to rotate or to share with."""
    rules = {"retention": has_rules(run.keep), "save_frozen": run.settings.save_frozen == "once"}
    in_vain = " and ".join(name for name, is_set in rules.items() if is_set)
    if in_vain and any(map(str.isdigit, directory.path.removeprefix(str(run.directory)))):
        run.audit.warn(
            f"Each folder that save_model is given inside {run.directory} is a run of its own, and "
            f"{in_vain} cannot reach from one to the next. Save into {run.directory} itself, and "
            "put the number in the prefix, as in prefix='epoch_3'."
        )


def _bound(binding: Binding, unbound: Binding) -> Binding:
    """Apply a start that named no directory to the directory of the first save after it."""
    session, started = binding.session, unbound.session
    settings = session.settings
    if not binding.is_named:  # The retention of the job's other run stays with that run.
        settings = dataclasses.replace(
            settings, keep_checkpoint_max=None, keep_best=0, keep_every=None, keep_hours=None
        )
    settings = settings.updated_by(started.settings)
    is_first = not binding.is_named and not session.settings.given
    becomes_the_run = is_first or has_rules(started.keep) or bool(started.settings.mirror_dir)
    history = session.history
    if history.is_empty:
        history = started.history.for_another_directory()
    bound = _session(session.directory, settings, history, session.audit)
    if not becomes_the_run:
        bound = _changed(bound, settings, session.keep, session.project)
    return dataclasses.replace(
        binding,
        session=bound,
        is_named=binding.is_named or becomes_the_run,
        shards=unbound.shards,
        extras=unbound.extras,
    )


def _session(
    directory: Location | None, settings: Settings, history: History | None, audit: Audit
) -> Session:
    keep = None
    if settings.keep_best and not settings.main_indicator:  # A trainer may rank by itself.
        keep = Keep()
    return Session(
        directory, settings, keep=keep or keep_of(settings), history=history, audit=audit
    )


def _changed(session: Session, settings: Settings, keep: Keep, project: Project) -> Session:
    """The Session that takes this one's place when a call asks for other options."""
    return Session(
        session.directory,
        settings,
        keep=keep,
        project=project,
        history=session.history,
        audit=session.audit,
    )


def _directory_of(settings: Settings) -> Location | None:
    return locate(settings.save_model_dir) if settings.save_model_dir else None


def _rows(model: Any) -> list[_OfOneLayer]:
    """The table's row for each Layer of a dict, or for the one Layer or Program."""
    check_model(model)
    parts = [model[name] for name in sorted(model)] if isinstance(model, Mapping) else [model]
    return [_table.setdefault(unwrap(part), _OfOneLayer(Audit())) for part in parts]


def _bindings(rows: list[_OfOneLayer]) -> dict[Location | None, Binding]:
    return {place: binding for row in reversed(rows) for place, binding in row.bindings.items()}


def _latest_named(bindings: Mapping[Location | None, Binding]) -> Binding | None:
    return next(
        (binding for binding in reversed(list(bindings.values())) if binding.is_named), None
    )


def _store(rows: list[_OfOneLayer], binding: Binding) -> None:
    directory = binding.session.directory
    for bindings in (row.bindings for row in rows):
        bindings.pop(None, None)
        bindings.pop(directory, None)
        bindings[directory] = binding
        unnamed = [place for place, each in bindings.items() if not each.is_named]
        for place in unnamed[:-_UNNAMED_DIRECTORIES_KEPT]:
            del bindings[place]
