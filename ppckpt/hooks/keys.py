"""Which `Global` keys hold in another project's trainer."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from ppckpt import run_events
from ppckpt.config import flags
from ppckpt.config.keys import KEYS, SPELLINGS, near_miss
from ppckpt.config.settings import read_known_keys
from ppckpt.errors import ConfigError
from ppckpt.hooks.folders import run_directory
from ppckpt.load.labels import has_other_labels
from ppckpt.runs.run import list_run
from ppckpt.storage import locate

logger = logging.getLogger("ppckpt")

# With none of these, a trainer loads its pretrained weights itself.
_LOADING_KEYS = tuple(name for name, key in KEYS.items() if key.for_pretrained)
_PRETRAINED_KEYS = (*_LOADING_KEYS, "pretrained_model")
# Each trainer has its own way to say these.
_TRAINERS_OWN = ("save_model_dir", "save_epoch_step", "epoch_num", "use_visualdl", "seed")


def our_keys(section: Mapping[str, Any], theirs: Collection[str] = ()) -> dict[str, Any]:
    """Return our keys among a trainer's, with the flags of `ppckpt run` over them."""
    section = {key: value for key, value in section.items() if key not in theirs}
    found = {SPELLINGS[key]: value for key, value in read_known_keys(section).items()}
    for key, value in section.items():
        # `Settings` warns of a misspelt key, once the trainer's log is open.
        if isinstance(value, int | float | str) and near_miss(key, SPELLINGS):
            found[key] = value
    found |= flags.keys_in_force()
    return {key: value for key, value in found.items() if value is not None}


def warn_of_misplaced(config: Mapping[str, Any]) -> None:
    """Warn of our keys at the top level, where `-o key=value` without `Global.` puts them."""
    for key in sorted(config.keys() & SPELLINGS.keys()):
        logger.warning("The config key %r has no effect there. Move it to Global.%s.", key, key)


def supported(keys: Mapping[str, Any], trainer: str) -> dict[str, Any]:
    """Leave out, with a warning, the keys that this trainer cannot take from ppckpt."""
    unsupported = {*_TRAINERS_OWN, *_PRETRAINED_KEYS}
    for key in keys:
        if key in unsupported and keys[key]:
            logger.warning("%s has no effect in %s. Use the trainer's own setting.", key, trainer)
    return {key: value for key, value in keys.items() if key not in unsupported}


def ranked_by(metric: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that rank saves as the trainers do, unless `keys` name another metric."""
    if keys.get("main_indicator", metric) != metric:
        return {}
    return {"main_indicator": metric, "main_indicator_mode": "max"}


def loads_pretrained(keys: Mapping[str, Any]) -> bool:
    """Say whether the pretrained weights need ppckpt's load, and not the trainer's own."""
    given = keys.get("pretrained_model") or ()
    paths = [path for path in ([given] if isinstance(given, str) else given) if path]
    return (
        any(map(keys.get, _LOADING_KEYS))
        or any(path.startswith("hf://") for path in paths)
        or any(has_other_labels(path, keys.get("labels")) for path in paths)
    )


def only_pretrained(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: keys[key] for key in (*_PRETRAINED_KEYS, "labels") if key in keys}


def for_evaluation(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the keys that move labels' rows, since no training would fill the new ones."""
    return {key: value for key, value in keys.items() if key not in ("labels", "pretrained_labels")}


def without_pretrained(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys for the loop of a trainer that has loaded its pretrained weights."""
    return {key: value for key, value in keys.items() if key not in _PRETRAINED_KEYS}


def after_restart(keys: Mapping[str, Any], folder: Any) -> dict[str, Any]:
    """Return keys that go on from the run's newest save, if `--restarts` has started it again."""
    if run_events.is_restart_of(locate(run_directory(folder)).path):
        return {**keys, "checkpoints": None, "auto_resume": True}
    return dict(keys)


def will_resume(keys: Mapping[str, Any], folder: Any) -> bool:
    keys = after_restart(keys, folder)
    return bool(keys.get("checkpoints") or newest_to_resume(keys, folder))


def newest_to_resume(keys: Mapping[str, Any], folder: Any) -> str | None:
    if keys.get("checkpoints") or not keys.get("auto_resume"):
        return None
    found = list_run(locate(run_directory(folder))).entries
    return str(found[-1].prefix) if found else None


def say_hooks_are_off(trainer: str, why: str, keys: Mapping[str, Any], folder: Any = None) -> None:
    """Warn that a trainer runs as it does without ppckpt.

    With a `folder`, refuse to train from scratch over a run that was meant to go on.
    """
    run_events.report("hooked")
    if folder is not None and (newest := newest_to_resume(keys, folder)):
        raise ConfigError(
            f"auto_resume cannot go on from {newest}, because {why}. Resume with {trainer}'s own "
            "option, or use a version that docs/switching.md lists."
        )
    logger.warning(
        "ppckpt is off for %s, because %s. The trainer saves and loads as it does without ppckpt: "
        "no checksums, no timed or background saves, no retention and no resume in mid-epoch.%s",
        trainer,
        why,
        f" Its files stay in {folder}." if folder and "://" in run_directory(folder) else "",
    )
