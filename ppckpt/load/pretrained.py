"""Fine-tuning: the one kind of load that may skip weights, and that reports each one it skips."""

import functools
import logging
from collections.abc import Collection, Mapping, Sequence

from ppckpt.config import Settings
from ppckpt.errors import MismatchError, some_of
from ppckpt.load.offer import Offer, make_offer
from ppckpt.load.plan import Plan
from ppckpt.load.report import LoadReport, gaps
from ppckpt.load.request import Request, requests
from ppckpt.load.source import read_source
from ppckpt.runtime.model import Model
from ppckpt.runtime.state import State

logger = logging.getLogger("ppckpt")


def load_configured(state: State, settings: Settings) -> LoadReport:
    """Load `Global.pretrained_model`, with the options that the config gives for it."""
    asked = requests(
        settings.pretrained_model,
        ignore=settings.ignore_params,
        rename=settings.rename_params,
        into=settings.pretrained_into or None,
        by_name=settings.load_static_weights or None,
        sha256=settings.pretrained_sha256 or None,
        framework=settings.pretrained_framework or None,
        extra=settings.pretrained_extra,
        labels=settings.labels,
        pretrained_labels=settings.pretrained_labels,
        qkv_groups=settings.pretrained_qkv_groups,
    )
    return load(state, asked, settings.allow_classes, strict=settings.pretrained_strict)


def load(state: State, asked: list[Request], allow: Collection[str], *, strict: bool) -> LoadReport:
    """Open the sources, check everything, and only then write into the model."""
    offers = []
    for request in asked:
        build = functools.partial(make_offer, state=state, request=request)
        offer = read_source(request, build, allow)
        unexpected = offer.match.unexpected
        offer.match.unexpected = [key for key in unexpected if not state.is_elsewhere(key)]
        offers.append(offer)
    report = _summarize(offers, state.model)
    warnings = [warning for offer in offers for warning in offer.match.warnings]
    idle_patterns = _idle_patterns(asked[0], offers)
    report.notes += idle_patterns
    if strict and gaps(report):
        lines = "\n  ".join(gaps(report) + warnings)
        raise MismatchError(
            f"{', '.join(report.sources)} does not fit this model exactly.\n  {lines}\n"
            "Use the weights of this architecture, list these keys in ignore "
            "(Global.ignore_params), or load without strict."
        )
    _combined_plan(offers, state).apply()
    is_doubtful = gaps(report) or warnings or idle_patterns
    logger.log(logging.WARNING if is_doubtful else logging.INFO, "%s", report)
    return report


def _combined_plan(offers: Sequence[Offer], state: State) -> Plan:
    """Join the sources' plans. Later sources override earlier ones."""
    plan = Plan(", ".join(offer.plan.path for offer in offers))
    for offer in offers:
        plan.copies.update(offer.plan.copies)
        plan.actions += offer.plan.actions
    for optimizer in (*state.optimizers, *state.attached_optimizers()):
        plan.add_masters(state, optimizer, {live.name for live in plan.copies})
    plan.add_loaders(state.model)
    return plan


def _idle_patterns(request: Request, offers: Sequence[Offer]) -> list[str]:
    """Name each pattern that meets no key, which is most likely a slip."""
    seen = [name for offer in offers for name in offer.match.seen]
    patterns = [("ignore", pattern) for pattern in request.ignore]
    # Later renames see what the earlier ones made, so only the first can be judged.
    patterns += [("rename", pattern) for pattern, _ in request.rename[:1]]
    return [
        f"The {argument} pattern {pattern.pattern!r} matches no key."
        for argument, pattern in patterns
        if not any(map(pattern.search, seen))
    ]


def _summarize(offers: Sequence[Offer], model: Model) -> LoadReport:
    report = LoadReport([offer.plan.path for offer in offers])
    givers: dict[str, Offer] = {}  # For each of the model's keys, the last source that has it.
    for offer in offers:
        givers.update(dict.fromkeys(offer.taken, offer))
        for key in offer.taken:
            report.mismatched.pop(key, None)
        report.mismatched.update(offer.mismatched)
        report.unexpected += offer.match.unexpected
        report.new_labels += offer.new_labels
        source = f"{offer.plan.path}: " if len(offers) > 1 else ""
        report.notes += [source + note for note in offer.match.notes + offer.match.warnings]
    report.new_labels = list(dict.fromkeys(report.new_labels))
    _add_changes(report, givers)
    _add_coverage(report, offers, givers, model)
    return report


def _add_changes(report: LoadReport, givers: dict[str, Offer]) -> None:
    """Fill in what happened to the weights on their way in."""
    for key, offer in givers.items():
        if offer.match.pairs[key] != key:
            report.renamed[key] = offer.match.pairs[key]
        if key in offer.cast:
            report.cast[key] = offer.cast[key]
        if key in offer.transposed:
            report.transposed.append(key)
        if key in offer.relabelled:
            report.relabelled.append(key)


def _add_coverage(
    report: LoadReport, offers: Sequence[Offer], given: Mapping[str, Offer], model: Model
) -> None:
    """Fill in what was loaded, ignored or missing. A tied weight is loaded if any key of it is."""
    weights = model.weights
    filled = {weights[key] for key in given}
    report.loaded = [key for key, live in weights.items() if live in filled]
    loaded = set(report.loaded)
    ignored = dict.fromkeys(key for offer in offers for key in offer.match.ignored)
    report.ignored = [key for key in ignored if key not in loaded]
    if tied := [key for key in ignored if key in loaded and key not in given]:
        report.notes.append(f"Ignored, but tied to a weight that was loaded: {some_of(tied)}.")
    scope = {key for offer in offers for key in offer.match.scope}
    absent = scope - loaded - ignored.keys() - report.mismatched.keys()
    report.missing = [key for key in weights if key in absent]
    sizes = {live: live.size for live in weights.values() if live.is_parameter}
    total = sum(sizes.values())
    fresh = {weights[key]: offer.relabelled.get(key, 0) for key, offer in given.items()}
    taken = sum(sizes[live] - fresh[live] for live in filled if live in sizes)
    report.share = taken / total if total else 1.0
