"""Compares the steps after a checkpoint in the unbroken run with those after a resume."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from ppckpt.check.records import Digests, Saved, Trace, Update
from ppckpt.check.variables import GENERATOR, WEIGHTS

# Where kernels are not deterministic, a difference is measured in units of one update's size.
_MANY_TIMES_THE_NOISE = 50
_VISIBLE_AT_ONCE, _VISIBLE_LATER = 0.001, 0.1  # Rounding errors grow from step to step.
_TOO_LARGE_FOR_ROUNDING = 0.1
_TOO_LARGE_BESIDE_A_GENERATOR = 0.01  # Where a generator is known to differ between the resumes.


@dataclass
class Continuations:
    """One rank's updates after a checkpoint, in each process that went on from it."""

    rank: int
    first: Update  # Of the whole unbroken run, which shows the state of a fresh start.
    earlier: list[Update]  # The unbroken run's, up to the checkpoint.
    unbroken: list[Update]
    resumed: list[Update]
    again: list[Update] = field(default_factory=list)  # After a second resume.


@dataclass
class Difference:
    """The first thing that differs, and where."""

    what: str  # docs/check.md lists the words.
    offset: int  # The update's place in the continuations.
    sides: Continuations
    names: list[str] = field(default_factory=list)
    is_at_resume: bool = False  # It differed before the first update.
    is_random: bool = False  # The two resumes differ too, and by more than rounding.


def continuations(saved: Saved, unbroken: Trace, *resumes: Trace) -> list[Continuations]:
    found = []
    for rank, updates in sorted(unbroken.updates.items()):
        earlier, later = updates[: saved.updates], updates[saved.updates :]
        resumed = [trace.updates.get(rank, []) for trace in resumes]
        found.append(Continuations(rank, updates[0], earlier, later, *resumed))
    return found


def first_difference(ranks: list[Continuations]) -> Difference | None:
    """Find the first update whose result differs in any bit, on any rank."""
    return _earliest([_first_in_result(sides) or _lost_copy(sides) for sides in ranks])


def resumes_agree(ranks: list[Continuations]) -> bool:
    pairs = (pair for sides in ranks for pair in zip(sides.resumed, sides.again))
    return not any(_results_differ(*pair) for pair in pairs)


def first_difference_beyond_noise(ranks: list[Continuations]) -> Difference | None:
    """Find the first difference that rounding cannot explain, in a job whose resumes differ."""
    return _earliest([_first_beyond_noise(sides) for sides in ranks])


def difference_in_course(sides: Continuations, resumed: Trace) -> Difference | None:
    """Find a resumed job that counts its steps otherwise, fails, or ends elsewhere."""
    for offset, (a, b) in enumerate(zip(sides.unbroken, sides.resumed)):
        # Before the first update, the two have saved at different times.
        if offset and (names := differing(a.saves, b.saves)):
            return Difference("position", offset, sides, names)
    common = min(len(sides.unbroken), len(sides.resumed))
    if resumed.status or resumed.timed_out:
        return Difference("failure", common, sides)
    if len(sides.resumed) != len(sides.unbroken):
        return Difference("length", common, sides)
    return None


def differing(first: Digests, second: Digests) -> list[str]:
    return [key for key, value in first.items() if second.get(key, value) != value]


def trains(updates: list[Update]) -> bool:
    """Say whether the updates change a weight. If not, equal weights prove nothing."""
    return any(differing(update.weights_before, update.weights) for update in updates)


def _earliest(differences: list[Difference | None]) -> Difference | None:
    # One rank's fault reaches the others' weights in the same step, so its own signs come first.
    return min(
        filter(None, differences),
        key=lambda each: (each.offset, each.what == "weights" and not each.is_at_resume),
        default=None,
    )


def _results_differ(a: Update, b: Update) -> bool:
    """Only results decide. What went into the model may have been an evaluation's batch."""
    tensors = (a.weights, b.weights), (a.optimizer, b.optimizer), (a.extras, b.extras)
    return _rates_differ(a, b) or any(differing(*pair) for pair in tensors)


def _rates_differ(a: Update, b: Update) -> bool:
    return repr(a.rate) != repr(b.rate)  # So that NaN equals NaN.


def _first_in_result(sides: Continuations) -> Difference | None:
    for offset, pair in enumerate(zip(sides.unbroken, sides.resumed)):
        if _results_differ(*pair):
            return next(_differences_at(sides, offset))
    return None


def _differences_at(sides: Continuations, offset: int) -> Iterator[Difference]:
    """Yield what differs in one update, in the order in which a step uses it."""
    a, b = sides.unbroken[offset], sides.resumed[offset]
    if _is_first_of_its_optimizer(sides, offset):
        if names := differing(a.weights_before, b.weights_before):
            yield Difference("weights", offset, sides, names, is_at_resume=True)
        missing = [key for key in a.optimizer_before if key not in b.optimizer_before]
        if names := differing(a.optimizer_before, b.optimizer_before) + missing:
            yield Difference("optimizer", offset, sides, names, is_at_resume=True)
    if a.batch != b.batch:
        yield Difference("batch", offset, sides)
    if _rates_differ(a, b):
        yield Difference("rate", offset, sides)
    for what in ("weights", "optimizer", "extras"):
        if names := differing(getattr(a, what), getattr(b, what)):
            yield Difference(what, offset, sides, names)


def _is_first_of_its_optimizer(sides: Continuations, offset: int) -> bool:
    trained = sides.unbroken[offset].weights_before.keys()
    return all(trained.isdisjoint(update.weights_before) for update in sides.unbroken[:offset])


def _lost_copy(sides: Continuations) -> Difference | None:
    """Find weights outside the model that follow training, as an EMA does, and never agree."""
    pairs = list(zip(sides.unbroken, sides.resumed))
    if sides.rank or not pairs:  # Other ranks' copies have their own BatchNorm statistics.
        return None
    names = []
    for name, value in sides.unbroken[0].variables.items():
        values = [(a.variables.get(name), b.variables.get(name)) for a, b in pairs]
        changes = len({ours for ours, _ in values}) > 1
        if value.startswith(WEIGHTS) and changes and all(a and b and a != b for a, b in values):
            names.append(name)
    return Difference("copy", 0, sides, names) if names else None


def _first_beyond_noise(sides: Continuations) -> Difference | None:
    resumes_have_agreed = True
    for offset, (a, b, again) in enumerate(zip(sides.unbroken, sides.resumed, sides.again)):
        gap, noise = _distance(a, b, unit=a), _distance(b, again, unit=a)
        if difference := next(_differences_at(sides, offset), None):
            visible = _VISIBLE_LATER if offset else _VISIBLE_AT_ONCE
            is_lost = (
                difference.is_at_resume
                or (difference.what == "batch" and gap > _VISIBLE_AT_ONCE)
                or (difference.what == "rate" and not _rates_differ(b, again))
                or (resumes_have_agreed and b.outside_weights != again.outside_weights)
                or gap > max(visible, _MANY_TIMES_THE_NOISE * noise)
            )
            difference.is_random = resumes_have_agreed and noise > _rounding_limit(b, again)
            if is_lost or difference.is_random:
                return difference
        resumes_have_agreed = resumes_have_agreed and not _results_differ(b, again)
    return None


def _rounding_limit(a: Update, b: Update) -> float:
    ours, theirs = (each.variables | each.attributes for each in (a, b))
    own_generator = any(ours[name].startswith(GENERATOR) for name in differing(ours, theirs))
    if own_generator or differing(a.generators, b.generators):
        return _TOO_LARGE_BESIDE_A_GENERATOR
    return _TOO_LARGE_FOR_ROUNDING


def _distance(a: Update, b: Update, unit: Update) -> float:
    """Measure how far apart two updates leave the weights, as a share of the size of `unit`.

    It takes the median, since Adam turns rounding into whole steps where a gradient should be 0.
    """
    shares = [
        abs((x - y) / (after - before))
        for x, y, before, after in zip(a.sample, b.sample, unit.sample_before, unit.sample)
        if after != before
    ]
    return statistics.median([share for share in shares if math.isfinite(share)] or [0.0])
