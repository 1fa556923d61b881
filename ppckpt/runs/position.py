"""Finds out how far a checkpoint had come, and what it scored."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ppckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from ppckpt.formats.contents import Contents
from ppckpt.formats.pickles.indexed import PickleFile
from ppckpt.projects import known, layouts
from ppckpt.projects.saved import Saved
from ppckpt.runs.entry import Entry, entry_from
from ppckpt.runs.files import open_prefix
from ppckpt.storage import Location


def with_position(entry: Entry) -> Entry:
    """Fill in an entry's step, epoch and metrics from the checkpoint's own files."""
    try:
        if entry.damage:
            described = describe_states(entry.prefix, _read_states_file(entry.prefix))
        else:
            described = describe(open_prefix(entry.prefix))
    except (CorruptCheckpointError, CheckpointNotFoundError):  # It shows when it is used.
        described = entry if entry.manifest else describe_states(entry.prefix, {})
    return replace(
        entry,
        step=described.step,
        epoch=described.epoch,
        metrics=described.metrics,
        declared_best=described.declared_best,
        size=entry.size or described.size,
    )


def describe(contents: Contents) -> Entry:
    """An open checkpoint's position and scores. What nothing tells is None."""
    if contents.manifest is None:
        saved = Saved(contents.prefix, _states_if_sound(contents), contents)
        return replace(_entry_of(saved), size=contents.size)
    entry = entry_from(contents.prefix, contents.manifest)
    if entry.epoch is not None:
        return entry
    states = _states_if_sound(contents)
    if "epoch" not in states and _name_may_mislead(entry):
        return entry
    return replace(entry, epoch=known.position_of(Saved(entry.prefix, states)).epoch)


def describe_states(prefix: Location, states: Mapping[str, Any]) -> Entry:
    """The position and scores that these states and this path give. No file is read."""
    return _entry_of(Saved(prefix, states))


def _entry_of(saved: Saved) -> Entry:
    epoch, step = known.position_of(saved)
    return Entry(
        saved.prefix,
        0.0,
        step=step,
        epoch=epoch,
        metrics=known.scores_of(saved),
        declared_best=known.declared_best_of(saved),
    )


def _name_may_mislead(entry: Entry) -> bool:
    """Whether a number in the name of one of ppckpt's checkpoints may not be its epoch."""
    may_be_the_step = entry.name.isdecimal() and entry.step is not None
    paths_in_runs = [path for _, path in layouts.places_of(entry.prefix)]
    was_renamed = entry.notes.label not in ("", *paths_in_runs)
    return may_be_the_step or was_renamed


def _states_if_sound(contents: Contents) -> Mapping[str, Any]:
    with contextlib.suppress(CorruptCheckpointError):  # The weights may still be of use.
        return contents.states()
    return {}


def _read_states_file(prefix: Location) -> Mapping[str, Any]:
    """The states of a checkpoint whose manifest is damaged."""
    for suffix in layouts.STATES_FILES:
        if file := (prefix + suffix).open_if_present():
            states = PickleFile(file).value
            return states if isinstance(states, dict) else {}
    return {}
