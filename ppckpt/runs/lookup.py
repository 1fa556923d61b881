"""Finds the checkpoint that a path means."""

import collections
import contextlib
import functools
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ppckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    ReplacedError,
    some_of,
)
from ppckpt.formats.contents import Contents, readable
from ppckpt.formats.foreign import is_paddle_pickle, read_foreign
from ppckpt.projects import layouts
from ppckpt.projects.trainer_folders import PREFIXES
from ppckpt.runs import order
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import CheckpointFiles, is_checkpoint, is_trainer_checkpoint, open_prefix
from ppckpt.runs.journal import read_record
from ppckpt.runs.position import describe
from ppckpt.runs.run import ATTEMPTS, ManifestCache, list_run
from ppckpt.storage import Location, PathLike, locate

T = TypeVar("T")

logger = logging.getLogger("ppckpt")

# A pinned checkpoint holds a few files open, so a listing pins only its newest.
_PINNED_IN_LISTING = 8
BEST = "best"
_CHECKPOINT_LIKE = re.compile(
    r"\.(pd(params?|opt|ema|states|scaler|iparams|rank\d+)|distcp|safetensors|ckpt)\b"
    r"|\.(states|pth|pt|pdz|h5|pth\.tar|[wb]_\d+)$|^(__params__|pytorch_model.*\.bin)$"
    r"|^(model|checkpoint|ckpt|weights|latest|best|epoch|step|iter)[-\w]*\.(pkl|npz|bin|tar)$",
    re.IGNORECASE,
)
# A run's directory may also hold a data set.
_MAX_DEPTH_SEARCHED = 4
_MAX_FOLDERS_SEARCHED = 2000


class Candidate(NamedTuple):
    """A checkpoint that a path may mean, in a run or not. It is not opened yet."""

    path: str
    open: Callable[[], Contents]


class Resolved(NamedTuple):
    """What a path means: one checkpoint, or a run's checkpoints to try in turn."""

    candidates: list[Candidate]  # Newest first.
    run: Location | None = None  # If the path named a run, an older checkpoint may stand in.
    listed: Sequence[Entry] | None = None  # What the run held at the time.


def open_checkpoint(path: PathLike, *, allow: Collection[str] = ()) -> Checkpoint:
    """Open a prefix, one of its files, a run (its newest), `RUN/best`, a URL or foreign weights.

    No tensor is read yet. `allow` names classes that a pickle you trust may build.
    """

    def pinned(contents: Contents) -> Checkpoint:
        contents.pin()
        return Checkpoint(describe(contents), contents, allow=allow)

    return read_contents(path, pinned, allow)


def list_checkpoints(directory: PathLike) -> list[Checkpoint]:
    """The checkpoints in a directory, damaged ones too, oldest commit first."""
    location = locate(directory)

    def listed() -> list[Checkpoint]:
        found = list_run(location).entries
        older, newest = found[:-_PINNED_IN_LISTING], found[-_PINNED_IN_LISTING:]
        return [Checkpoint(entry) for entry in older] + [
            _pinned_checkpoint(entry) for entry in newest
        ]

    return until_settled(location, listed)


def _pinned_checkpoint(entry: Entry) -> Checkpoint:
    if entry.manifest is None or entry.manifest.world_size > _PINNED_IN_LISTING:
        return Checkpoint(entry)
    contents = CheckpointFiles(entry.prefix)
    if contents.manifest not in (None, entry.manifest):
        raise ReplacedError.of(entry.prefix)
    contents.pin()
    return Checkpoint(entry, contents)


def read_contents(path: PathLike, use: Callable[[Contents], T], allow: Collection[str] = ()) -> T:
    """Call `use` on what a path means, again if a writer replaces that meanwhile."""
    location = fetch(path)

    def attempt() -> T:
        contents = resolve(location, allow).candidates[0].open()
        with contents.reading():
            return use(contents)

    return until_settled(location, attempt)


def until_settled(location: Location, attempt: Callable[[], T]) -> T:
    """Call `attempt`, and again each time that a writer replaces what it is reading."""
    for _ in range(ATTEMPTS):
        with contextlib.suppress(ReplacedError), readable(location):
            return attempt()
    raise CheckpointError(
        f"{location} is replaced faster than it can be read. Save less often, or read a "
        "checkpoint whose name is not reused."
    )


def fetch(path: PathLike) -> Location:
    """The location of a path. An HTTP URL is downloaded first."""
    if isinstance(path, str) and "://" in path:
        from ppckpt.storage import download  # It would slow the start of every command.

        if download.is_url(path):
            path = download.fetch(path)
    return locate(path)


def resolve(location: Location, allow: Collection[str] = (), *, whole: bool = False) -> Resolved:
    """Find what a path means, or raise.

    With `whole`, any file of a checkpoint stands for all of it, as a resume needs.
    """
    if isinstance(allow, str):
        raise ConfigError(f"allow takes a list of class names: write allow=[{allow!r}].")
    if candidate := _checkpoint_named(location, allow, whole):
        return Resolved([candidate])
    if location.name == layouts.RECORD and location.is_file() and read_record(location.parent):
        location = location.parent
    is_dir = location.is_dir()
    if is_dir and is_trainer_checkpoint(location):
        return Resolved([_candidate(location, allow)])
    if is_dir and (run := _resolve_listing(location, allow)).candidates:
        return run
    if (contents := read_foreign(location, allow)) is not None:
        return Resolved([Candidate(contents.path, lambda: contents)])
    # Several trainers put their run one folder below the directory that they were given.
    if is_dir and len(runs := runs_under(location)) == 1:
        return _resolve_listing(runs[0], allow)
    if is_dir and runs:
        raise CheckpointNotFoundError(
            f"{location} holds several runs: {some_of((run.name for run in runs), 12)}. Give the "
            "path of one."
        )
    if location.name == BEST and not is_dir and (best := _best_checkpoint(location.parent, allow)):
        return Resolved([best])
    raise _not_found(location, is_dir)


def _checkpoint_named(location: Location, allow: Collection[str], whole: bool) -> Candidate | None:
    """The checkpoint of which this is the prefix or a file."""
    name, suffix = layouts.split_suffix(location.name) or (location.name, "")
    if name in PREFIXES and is_trainer_checkpoint(location.parent):
        return _candidate(location.parent, allow)
    if is_checkpoint(location):
        if not layouts.is_checkpoint_folder(name) and location.is_dir() and traces(location):
            logger.warning(
                "%s means the files %s.*, and not the run in the folder of that name. For the "
                "folder, end the path with a slash.",
                location,
                location.name,
            )
        return _candidate(location, allow)
    if suffix in layouts.EXTRA_FILES and not whole and location.is_file():
        return None  # It is read on its own.
    if suffix and is_checkpoint(location.parent / name):
        is_asked_for = suffix == layouts.TRAINED_WEIGHTS and not whole
        return _candidate(location.parent / name, allow, suffix if is_asked_for else "")
    is_alone = suffix in (*layouts.STATES_FILES, layouts.OPTIMIZER)
    if is_alone and location.is_file() and is_paddle_pickle(location.open()):
        return _candidate(location.parent / name, allow, suffix)
    return None


def _best_checkpoint(directory: Location, allow: Collection[str]) -> Candidate | None:
    """The run's best sound checkpoint. None if the directory holds no run."""
    found = list_run(directory).entries
    if not found and len(runs := runs_under(directory)) == 1:
        found = list_run(runs[0]).entries
    by, damage = order.ranking(found), None
    for entry in order.best_first(found, by):
        try:
            contents = open_prefix(entry.prefix, allow)
            with contents.reading():
                contents.verify()
        except CorruptCheckpointError as error:
            logger.warning("Passing over a damaged checkpoint in search of the best. %s", error)
            damage = damage or error
        else:
            return Candidate(entry.prefix.path, lambda: contents)  # noqa: B023
    if not found:
        return None
    lack = f"none has the metric {by.metric!r}" if by else "it has recorded no metric to rank by"
    raise damage or CheckpointNotFoundError(
        f"{directory} has no best checkpoint: {lack}, and none is named best. Save with metrics "
        "and Keep(metric=...) or Global.main_indicator, or give the path of one checkpoint."
    )


def resolve_run(
    directory: Location,
    allow: Collection[str],
    cache: ManifestCache | None = None,
    pretrained: Collection[str] = (),
) -> Resolved:
    """Resolve a job's own directory. Only one with nothing like a checkpoint has no candidates.

    The job's `pretrained` weights may lie in it, and are no sign of a run.
    """
    if directory.is_file():
        raise ConfigError(f"{directory} is a file. Name a directory for the run.")
    paths = map(layouts.without_suffix, pretrained)
    inside = [p.removeprefix(f"{directory}/") for p in paths if p.startswith(f"{directory}/")]

    def own_run() -> Resolved:
        run = _resolve_listing(directory, allow, cache)
        has_only_pretrained = all(
            entry.relative_path in inside
            and not (entry.manifest or entry.damage or (entry.prefix + layouts.OPTIMIZER).is_file())
            for entry in run.listed or ()
        )
        return run._replace(candidates=[]) if has_only_pretrained else run

    if (run := own_run()).candidates:
        return run
    remains = [
        name
        for name in traces(directory)
        if not any(f"{layouts.without_suffix(name)}/".startswith(f"{p}/") for p in inside)
    ]
    if not remains or (run := own_run()).candidates:  # A first save may have just landed.
        return run
    if any(layouts.split_suffix(name) and "/" not in name for name in remains):
        raise CorruptCheckpointError(
            f"{directory} holds the remains of a run ({some_of(remains)}), but no weights. "
            "Restore them from a copy, or start afresh in another directory."
        )
    runs = runs_under(directory)
    if len(runs) == 1 and all(name.startswith(f"{runs[0].name}/") for name in remains):
        logger.warning("%s holds no checkpoint itself. Taking the run in %s.", directory, runs[0])
        return _resolve_listing(runs[0], allow)._replace(listed=())
    raise CheckpointError(
        f"{directory} holds what look like checkpoints ({some_of(remains)}), but not as one run "
        "in a known layout, so it is not started afresh. Name a checkpoint in Global.checkpoints, "
        "or give this job another directory."
    )


def runs_under(directory: Location) -> list[Location]:
    """The folders of a directory that are runs."""
    listing = directory.list_dir()
    folders = [name for name in sorted(listing) if name[0] != "." and listing[name].is_dir]
    runs = (directory / name for name in folders if holds_checkpoints(directory / name))
    return [replace(run, is_written_as_folder=True) for run in runs]


def holds_checkpoints(folder: Location) -> bool:
    try:
        return bool(list_run(folder).found)
    except PermissionError:  # Such as `lost+found`.
        return False


def traces(directory: Location) -> list[str]:
    """The files in a directory, and a few folders down, that look like parts of checkpoints."""
    found, folders = [], collections.deque([""])
    for _ in range(_MAX_FOLDERS_SEARCHED):
        if not folders:
            break
        folder = folders.popleft()
        with contextlib.suppress(PermissionError):
            listing = (directory / folder[:-1] if folder else directory).list_dir()
            for name in sorted(name for name in listing if name[0] != "."):
                if _CHECKPOINT_LIKE.search(name):
                    found.append(folder + name)
                elif folder.count("/") < _MAX_DEPTH_SEARCHED and listing[name].is_dir:
                    folders.append(f"{folder}{name}/")
    return found


def _resolve_listing(
    directory: Location, allow: Collection[str], cache: ManifestCache | None = None
) -> Resolved:
    found = list_run(directory, cache).newest_first()
    return Resolved([_candidate(entry.prefix, allow) for entry in found], directory, found)


def _candidate(prefix: Location, allow: Collection[str], named: str = "") -> Candidate:
    return Candidate(prefix.path, functools.partial(open_prefix, prefix, allow, named))


def _not_found(location: Location, is_dir: bool) -> CheckpointNotFoundError:
    location.list_dir()  # It raises for a broken link, which is the better explanation.
    folder = location if is_dir else location.parent
    while not folder.is_dir() and folder.parent != folder and "/" in folder.parent.path:
        folder = folder.parent
    files = [name for name in folder.list_dir() if not name.startswith(".")]
    there = sorted({layouts.without_suffix(name) for name in files})
    wanted = location.path.removeprefix(folder.path).strip("/").partition("/")[0]
    import difflib

    close = difflib.get_close_matches(layouts.without_suffix(wanted), there, 1)
    message = f"There is no checkpoint {'in' if is_dir else 'at'} {location}. "
    message += f"{folder} holds: {some_of(there, 12)}." if there else f"{folder} holds nothing."
    if wanted in there and folder == location.parent:
        return CheckpointNotFoundError(
            f"{message} {wanted}{layouts.WEIGHTS} is missing; copy it too."
        )
    advice = f"Did you mean {close[0]}?" if close else "Check the path."
    return CheckpointNotFoundError(f"{message} {advice}")
