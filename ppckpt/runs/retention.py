"""Which checkpoints may be deleted, and which must not be replaced: pure functions of a listing."""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ppckpt.errors import ConfigError
from ppckpt.runs import inference, order
from ppckpt.runs.entry import Entry, Ranking

# Takes a checkpoint, and whether it is wanted as one of the best.
IsSound = Callable[[Entry, bool], bool]


@dataclass(frozen=True)
class Keep:
    """A checkpoint stays if any rule keeps it. With no rule at all, every checkpoint stays.

    Only names with a number rotate, and `step-N` apart from `iter_epoch_N`. The newest checkpoint,
    names such as `latest`, copies and other programs' files always stay, and a damaged checkpoint
    takes no sound one's place.

    Attributes:
        last: Keep this many of the newest.
        best: Keep this many with the best `metric`. NaN never ranks, and ties go to the older.
        metric: A key of the `metrics` that are passed to each save. `RUN/best` goes by it too.
        mode: "max" if higher is better, "min" if lower is. By default, what the run has recorded,
            or else "min" for a loss or an error and "max" for any other metric.
        every: Keep those whose step is a multiple of this.
        hours: Keep the first, and then each that is this many hours after the last so kept.
    """

    last: int | None = None
    best: int = 0
    metric: str | None = None
    mode: str | None = None
    every: int | None = None
    hours: float | None = None

    def __post_init__(self) -> None:
        if self.last is not None:
            _check_count("last", self.last, least=0)
        _check_count("best", self.best, least=0)
        if self.every is not None:
            _check_count("every", self.every, least=1)
        is_number = isinstance(self.hours, numbers.Real) and not isinstance(self.hours, bool)
        if self.hours is not None and not (is_number and 0 < self.hours < math.inf):
            raise ConfigError(f"Keep's hours must be a number above 0: {self.hours!r}.")
        if self.mode not in ("max", "min", None):
            raise ConfigError(f"Keep's mode must be 'max' or 'min', not {self.mode!r}.")
        if self.best and not isinstance(self.metric, str):
            raise ConfigError(
                "To keep the best checkpoints, name the metric that ranks them: "
                "Keep(metric=...) or Global.main_indicator."
            )


def _check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"Keep's {name} must be a whole number from {least}: {value!r}.")


def has_rules(keep: Keep) -> bool:
    return bool(keep.best) or has_rules_by_age(keep)


def has_rules_by_age(keep: Keep) -> bool:
    """Whether any rule can judge a checkpoint that has no score."""
    return keep.last is not None or bool(keep.every or keep.hours)


def expired(
    ordered: Sequence[Entry], keep: Keep, is_sound: IsSound, *, foreign: bool = False
) -> list[Entry]:
    """The checkpoints, given oldest first, that no rule keeps.

    They are all on the newest one's branch. With `foreign`, the rules also apply to each other
    branch, and to other programs' checkpoints. `is_sound` is asked only if something is to go, and
    only about those that would stay in its place.
    """
    if not has_rules(keep) and not any(entry.notes.set_aside for entry in ordered):
        return []
    branches = _branches(ordered, foreign)
    by = order.ranking(ordered, keep.metric, keep.mode)
    unkept: set[str] = set()
    for branch in branches if foreign else branches[-1:]:
        if _unkept(branch, keep, by, lambda *_: True):
            unkept |= _unkept(branch, keep, by, is_sound)
    if foreign and (declared := order.declared_best(ordered)):
        unkept.discard(declared.relative_path)
    return [entry for entry in ordered if entry.relative_path in unkept]


def lack_of_scores(own: Sequence[Entry], keep: Keep, *, deletes: bool) -> str | None:
    """A warning, if `keep.best` cannot do its work after the newest of these saves."""
    newest = own[-1]
    if keep.metric in newest.metrics:
        return None
    rule = f"The best checkpoints are ranked by {keep.metric!r}"
    if newest.metrics:
        return f"{rule}, and this save has only {', '.join(newest.metrics)}."
    if not has_rules_by_age(keep) and newest.series:
        return (
            f"{rule}, and this save has no metrics. Nothing is deleted for lack of a score: pass "
            "metrics, or say how many to keep with Keep(last=...) or Global.keep_checkpoint_max."
        )
    if deletes and not any(keep.metric in entry.metrics for entry in own):
        return f"{rule}, and no save has had that metric so far, so none is kept as the best."
    return None


def best_to_set_aside(
    replaced: Sequence[Entry],
    new: Entry,
    staying: Sequence[Entry],
    keep: Keep,
    by: Ranking | None,
    job_builds_on: Callable[[Entry], bool],
    is_sound: IsSound,
) -> list[Entry]:
    """Those of the checkpoints that a `new` save replaces which must survive it.

    They are the run's best by score. Where no score can tell, a checkpoint that is named best
    survives unless the job knows of it, and so has itself judged the new one to be better.
    """
    found = []
    for old in replaced:
        ranking = by or (order.sole_ranking([old, new]) if old.is_named_best else None)
        if ranking and order.ranked([old], *ranking):
            best = _best_saves([*staying, *replaced], keep, ranking, is_sound)
            if any(old is entry for entry in best):
                found.append(old)
        elif old.is_named_best and not job_builds_on(old) and is_sound(old, True):
            found.append(old)
    return found


def _best_saves(entries: list[Entry], keep: Keep, by: Ranking, is_sound: IsSound) -> list[Entry]:
    """The best sound checkpoint, or `keep.best` of them. A save under several names counts once."""
    best: dict[str, Entry] = {}
    for entry in order.ranked(entries, *by):
        if len(best) == max(keep.best, 1):
            break
        save = entry.digest or entry.relative_path
        if save not in best and is_sound(entry, True):
            best[save] = entry
    return list(best.values())


def _branches(ordered: Sequence[Entry], foreign: bool) -> list[list[Entry]]:
    """The checkpoints of each line of training, with the newest one's last."""
    branches: dict[str | None, list[Entry]] = {}
    for entry in ordered:
        is_ours = entry.is_committed_here and not entry.overwritten
        if not entry.is_copy and not entry.damage and (is_ours or foreign):
            name = entry.notes.branch if is_ours else None
            branches[name] = branches.pop(name, [])
            branches[name].append(entry)
    return list(branches.values())


def _unkept(branch: list[Entry], keep: Keep, by: Ranking | None, is_sound: IsSound) -> set[str]:
    unkept: set[str] = set()
    if has_rules(keep):
        rotating = _rotating(branch)
        unkept = _paths(rotating)
        unkept -= _paths(_kept_by_score(branch, rotating, keep, by, is_sound))
        unkept -= _paths(_kept_by_age(branch, rotating, keep, is_sound))
    if by:
        staying = [entry for entry in branch if entry.relative_path not in unkept]
        unkept |= _paths(_beaten(staying, keep, by, is_sound))
    return unkept


def _rotating(branch: list[Entry]) -> list[Entry]:
    copies = inference.may_be_copies(branch)
    return [
        entry
        for entry in branch
        if entry.series and not entry.notes.set_aside and entry.relative_path not in copies
    ]


def _kept_by_score(
    branch: list[Entry], rotating: list[Entry], keep: Keep, by: Ranking | None, is_sound: IsSound
) -> Iterator[Entry]:
    if not keep.best or by is None:
        return

    def best_of(entries: list[Entry], by: Ranking) -> list[Entry]:
        return _first_sound(order.ranked(entries, *by), keep.best, lambda e: is_sound(e, True))

    yield from best_of([entry for entry in branch if entry.notes.set_aside] + rotating, by)
    unscored = [entry for entry in rotating if by.metric not in entry.metrics]
    # Those from before the metric was changed cannot be compared with the later ones.
    for earlier in set(map(order.recorded_ranking, unscored)):
        if earlier:
            yield from best_of(unscored, earlier)
    if not has_rules_by_age(keep):
        yield from unscored
    elif not any(by.metric in entry.metrics for entry in branch):
        # The metric's name may be a slip, and the best is then among those with other scores.
        yield from (e for e in unscored if e.metrics and order.recorded_ranking(e) == by)


def _kept_by_age(
    branch: list[Entry], rotating: list[Entry], keep: Keep, is_sound: IsSound
) -> Iterator[Entry]:
    def counts(entry: Entry) -> bool:
        return is_sound(entry, False)

    yield from _first_sound(reversed(branch), 1, counts)
    by_series = defaultdict(list)
    for entry in rotating:
        by_series[entry.series].append(entry)
    for series in by_series.values():
        yield from _first_sound(reversed(series), keep.last or 0, counts)
        if keep.every:
            yield from (e for e in series if e.step is not None and e.step % keep.every == 0)
        if keep.hours:
            yield from _hours_apart(series, keep.hours, counts)


def _hours_apart(
    series: list[Entry], hours: float, counts: Callable[[Entry], bool]
) -> Iterator[Entry]:
    last_kept = -math.inf
    for entry in series:
        if abs(entry.modified - last_kept) >= hours * 3600:  # The clock may have jumped back.
            yield entry
            if counts(entry):
                last_kept = entry.modified


def _beaten(staying: list[Entry], keep: Keep, by: Ranking, is_sound: IsSound) -> list[Entry]:
    """The checkpoints that were set aside as the best by this ranking, and no longer are."""
    set_aside = [e for e in staying if e.notes.set_aside and order.recorded_ranking(e) == by]
    if not set_aside:
        return []
    best = _paths(_best_saves(staying, keep, by, is_sound))
    return [entry for entry in order.ranked(set_aside, *by) if entry.relative_path not in best]


def _first_sound(
    candidates: Iterable[Entry], count: int, is_sound: Callable[[Entry], bool]
) -> list[Entry]:
    """The first `count` sound ones, and the damaged ones on the way, for their owner to look at."""
    found: list[Entry] = []
    for entry in candidates:
        if not count:
            break
        found.append(entry)
        if is_sound(entry):
            count -= 1
    return found


def _paths(entries: Iterable[Entry]) -> set[str]:
    return {entry.relative_path for entry in entries}
