"""Which checkpoint is the newest, and which is the best: pure functions of what is on disk."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ppckpt.projects import layouts
from ppckpt.runs.entry import Entry, Ranking

# Each name in a run's `checkpoint` record, and its line's number.
Record = Mapping[str, int]

_WORD = re.compile(
    r"(?<![A-Za-z])[FfLlRr][12](?!\d)|IoU|[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
    r"|[\u4e00-\u9fff]+"  # A run of Chinese characters counts as one word.
)
_BETTER_WHEN_LOW = re.compile(
    r"\w*(loss|losses|error|errors|perplexity|entropy|distance|cost)"
    r"|err|wer|cer|eer|ppl|nll|bpc|mae|mape|mse|rmse|nme|epe|fid|lpips|ce|bce|kl|l[12]"
    r"|\w*(损失|错|误|困惑度|熵|距离)\w*"
)
_BETTER_WHEN_HIGH = re.compile(
    r"\w*(acc|accuracy|iou|auc|score|precision|recall)"
    r"|ap|ar|map|f1|r2|hmean|top|dice|kappa|psnr|ssim|bleu|rouge|reward|dis"
    r"|\w*(准确|正确|精确|精度|召回|得分|交并比)\w*"
)


def lead(entry: Entry, other: Entry) -> int | None:
    """Positive if `entry` is further on in training, and None if the two cannot be compared."""
    if entry.step is not None and other.step is not None:
        return entry.step - other.step
    if entry.epoch is not None and other.epoch is not None:
        return entry.epoch - other.epoch
    return None


def is_ahead(entry: Entry, other: Entry) -> bool:
    return (lead(entry, other) or 0) > 0


def in_order(own: Sequence[Entry], others: Sequence[Entry], record: Record) -> list[Entry]:
    """All of a run, oldest first: copies, then other programs' checkpoints, then the run's `own`.

    Checkpoints of which nothing says how new they are come before all these.
    """
    own = list(own)
    for entry in sorted((e for e in others if e.damage), key=lambda e: e.modified):
        # Its place is lost. When in doubt take it for the newer one, so that a resume reports it.
        place = len(own)
        while place and _is_later(own[place - 1], entry):
            place -= 1
        own.insert(place, entry)
    copies = sorted(
        (entry for entry in others if entry.is_copy),
        key=lambda entry: (entry.sequence, entry.modified, entry.relative_path),
    )
    foreign = [entry for entry in others if not entry.is_copy and not entry.damage]
    last_epoch = max((entry.epoch or 0 for entry in foreign), default=0)
    foreign.sort(key=lambda entry: _foreign_place(entry, record, last_epoch))
    placed = [entry for entry in foreign if has_a_place(entry, record)]
    unplaced = [entry for entry in foreign if not has_a_place(entry, record)]
    return [*unplaced, *copies, *placed, *own]


def _is_later(entry: Entry, damaged: Entry) -> bool:
    gap = lead(entry, damaged)
    return entry.modified > damaged.modified + 1 if gap is None else gap > 0


def _foreign_place(entry: Entry, record: Record, last_epoch: int) -> tuple[Any, ...]:
    """The sort key of another program's checkpoint, with the most telling sign first."""
    in_numbered_folder = entry.folder.isdecimal() and entry.folder != entry.name
    is_final = entry.name in layouts.FINAL_NAMES and entry.epoch in (None, last_epoch)
    return (
        record.get(entry.relative_path, -1),
        int(entry.folder) if in_numbered_folder else -1,
        entry.sequence,
        is_final,
        "latest" in (entry.name, entry.folder),
        -1 if entry.epoch is None else entry.epoch,
        -1 if entry.step is None else entry.step,
        int(entry.name) if entry.name.isdecimal() else -1,
        not entry.is_named_best,  # The best one may lack the optimizer.
        entry.modified,
        entry.relative_path,
    )


def has_a_place(entry: Entry, record: Record) -> bool:
    """Whether anything says how new the checkpoint is."""
    if entry.manifest or entry.damage or entry.position or entry.relative_path in record:
        return True
    name = entry.folder or entry.name
    return name in ("latest", *layouts.FINAL_NAMES) or name.isdecimal()


def maybe_newer(ordered: Sequence[Entry]) -> list[Entry]:
    """The checkpoints that come before the newest, though they may hold later progress."""
    newest = ordered[-1]
    return [entry for entry in ordered[:-1] if _may_be_newer(entry, newest)]


def _may_be_newer(entry: Entry, newest: Entry) -> bool:
    if entry.is_committed_here and not entry.overwritten:
        if entry.notes.branch != newest.notes.branch:
            return is_ahead(entry, newest)
        # On one branch, a later step that was committed earlier is one that was rolled back.
        return entry.is_copy and entry.sequence >= newest.sequence and is_ahead(entry, newest)
    if lead(entry, newest) is not None:
        return is_ahead(entry, newest)
    if entry.damage or (newest.is_committed_here and (entry.name == "latest" or entry.was_ours)):
        return True
    return has_a_place(entry, {}) and entry.modified > newest.modified + 1


def mode_by_name(metric: str) -> str:
    """A loss or an error is best when low ("min"), and any other metric when high ("max")."""
    return "min" if _has_word(metric, _BETTER_WHEN_LOW) else "max"


def name_tells_mode(metric: str) -> bool:
    return _has_word(metric, _BETTER_WHEN_LOW) or _has_word(metric, _BETTER_WHEN_HIGH)


def _has_word(metric: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower()) for word in _WORD.findall(metric))


def recorded_ranking(entry: Entry) -> Ranking | None:
    """The metric and the direction by which the run ranked when this checkpoint was saved."""
    by = entry.notes.ranking
    if by and by.mode == "max" and not entry.notes.in_ledger:
        # The release before the ledger wrote "max" whenever no direction was given.
        return Ranking(by.metric, mode_by_name(by.metric))
    return by


def ranking(
    ordered: Sequence[Entry], metric: str | None = None, mode: str | None = None
) -> Ranking | None:
    """What is asked for, completed by what the run recorded, or else by the metric's name."""
    for entry in reversed(ordered):
        by = recorded_ranking(entry)
        if by and metric in (None, by.metric):
            return Ranking(by.metric, mode or by.mode)
    if metric is None:
        return None
    return Ranking(metric, mode or mode_by_name(metric))


def ranked(entries: Sequence[Entry], metric: str, mode: str) -> list[Entry]:
    """Those that have the metric, best first. NaN never ranks, and ties keep their order."""
    scored = [entry for entry in entries if not math.isnan(entry.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda entry: entry.metrics[metric], reverse=mode == "max")


def sole_ranking(entries: Sequence[Entry]) -> Ranking | None:
    """For a run that names no metric: the one that these checkpoints have, if it is only one."""
    metrics = {metric for entry in entries for metric in entry.metrics}
    if len(metrics) != 1 or not all(entry.metrics for entry in entries):
        return None
    (metric,) = metrics
    return Ranking(metric, mode_by_name(metric)) if name_tells_mode(metric) else None


def declared_best(ordered: Sequence[Entry]) -> Entry | None:
    """The checkpoint that another program's trainer last held to be the best, if it is there."""
    name = next((entry.declared_best for entry in reversed(ordered) if entry.declared_best), None)
    return next((entry for entry in ordered if entry.relative_path == name), None)


def best_first(ordered: Sequence[Entry], by: Ranking | None) -> list[Entry]:
    """The candidates for the run's best. Where none has a score, they are those named so."""
    originals = [entry for entry in ordered if not entry.is_copy] or ordered
    # In a tie, the trainer's own choice holds.
    named_first = sorted(originals, key=lambda entry: not entry.is_named_best)
    if by and (scored := ranked(named_first, *by)):
        return scored
    if declared := declared_best(ordered):
        return [declared]
    named = [entry for entry in reversed(ordered) if entry.is_named_best]
    if any(entry.notes.set_aside for entry in named) and (sole := sole_ranking(named)):
        return ranked(named, *sole) or named
    # A folder such as `best_model/model` may hold only the weights of the checkpoint beside it.
    return sorted(named, key=lambda e: (e.is_copy, e.notes.set_aside, bool(e.folder)))
