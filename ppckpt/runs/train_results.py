"""Keeps true the file in which the suites list a run's models for PaddleX.

Under "models" it has "best", and "last_1" to "last_5" with the newest first. Each names its files
by their paths in the run, or is empty.
"""

import json
from collections.abc import Collection
from typing import Any

from ppckpt.projects import layouts
from ppckpt.projects.trainer_folders import walk
from ppckpt.storage import Location

FILE_NAMES = ("train_result.json", "train_results.json")


def drop_missing(run: Location) -> None:
    """Take deleted checkpoints out of the list, and any that it has twice."""
    for name in FILE_NAMES:
        file = run / name
        results = _read(file)
        if results is None:
            continue
        models = _without_missing(results["models"], run)
        if models != results["models"]:
            file.storage.replace(file.path, json.dumps(results | {"models": models}).encode())


def copy_other_files(
    source: Location, target: Location, left_out: Collection[str], *, replace: bool
) -> None:
    """Give the copy of a PaddleX run what is no part of a checkpoint: its config, labels, exports.

    `left_out` has the paths of the checkpoints that were not copied.
    """
    if not any((source / name).is_file() for name in FILE_NAMES):
        return
    skipped_folders = {path.partition("/")[0] for path in left_out}
    for path, _ in walk(source):
        parts = path.split("/")
        if parts[0] in skipped_folders or any(part.startswith(".") for part in parts):
            continue
        copy = target / path
        may_replace = replace and layouts.split_suffix(parts[-1]) is None
        if copy.is_file() and not may_replace:
            continue
        if (file := (source / path).open_if_present()) is not None:
            copy.storage.make_dirs(copy.parent.path)
            copy.storage.replace(copy.path, bytes(file.read(0, file.size)))
    drop_missing(target)


def _read(file: Location) -> dict[str, Any] | None:
    """Return None if there is no such file, or it has another form."""
    try:
        results = json.loads(file.read_small() or b"")
    except ValueError:
        return None
    models = results.get("models") if isinstance(results, dict) else None
    is_known = isinstance(models, dict) and all(isinstance(each, dict) for each in models.values())
    return results if is_known else None


def _without_missing(models: dict[str, Any], run: Location) -> dict[str, Any]:
    present: dict[str, Any] = {
        name: model if _is_present(model, run) else {} for name, model in models.items()
    }
    places = [name for name in models if name.startswith("last_")]
    newest_first: dict[str, Any] = {}
    for name in places:
        if present[name]:
            newest_first.setdefault(str(present[name].get("pdparams", name)), present[name])
    remaining = iter(newest_first.values())
    return present | {name: next(remaining, {}) for name in places}


def _is_present(model: dict[str, Any], run: Location) -> bool:
    """A trainer lists a checkpoint before it is committed, but after it has made its folder."""
    weights = model.get("pdparams")
    if not isinstance(weights, str):
        return True
    file = run / weights.replace("\\", "/")
    has_own_folder = file.parent != run and file.parent.is_dir()
    return file.is_file() or (has_own_folder and any(walk(file.parent)))
