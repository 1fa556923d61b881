"""Decides which stored tensor belongs to which weight. It reads no values and changes nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ppckpt.errors import ConfigError, MismatchError, some_of
from ppckpt.formats.contents import Weights
from ppckpt.naming import match_generated
from ppckpt.pretrained.prefixes import find_prefix
from ppckpt.pretrained.request import Request
from ppckpt.pretrained.target import Target, Wanted

# Training state that static files and PyTorch keep among the weights.
_BOOKKEEPING = re.compile(
    r"learning_rate_\d+|@LR_DECAY_COUNTER@|(.*\.)?num_batches_tracked"
    r"|.+_(velocity|moment[12]?|beta[12]_pow_acc|momentum|mean_square|mean_grad|inf_norm)_\d+"
)
_GENERATED = re.compile(r".*_\d+(\.[wb]_\d+)?")
_EXPORT_SUFFIX = re.compile(r"(_deepcopy_\d+)+$")
_DB_HEAD_WORDS = re.compile("binarize|thresh")


@dataclass
class Match:
    scope: list[str]  # The model's keys that the source was meant for.
    pairs: dict[str, str]  # From the model's key to the file's.
    ignored: list[str]
    unexpected: list[str]
    by_variable: bool
    seen: list[str]  # Every name that a pattern could have met.
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # Notes that deserve a warning.


def match(weights: Weights, target: Target, request: Request, source: str) -> Match:
    scope = _scope(target, request.into)
    stored = _renamed(weights, request, source)
    notes: list[str] = []
    doubts: list[str] = []
    by_variable = target.by_variable if request.by_name is None else request.by_name
    if not by_variable:
        found = _by_key(stored, scope, request, source, notes)
        by_variable = not found and request.by_name is None and weights.by_variable
    if by_variable:
        found = _by_variable(stored, weights.names, scope, doubts)

    def is_ignored(key: str) -> bool:
        variable = scope[key].variable if by_variable else key
        return request.ignores(key, variable, found.get(key, key))

    ignored = [key for key in scope if is_ignored(key)]
    pairs = {key: stored[name] for key, name in found.items() if not is_ignored(key)}
    used = {weights.names.get(stored[name]) for name in found.values()} if by_variable else set()
    taken = set(found.values())
    # A tied weight is stored under each of its keys, and a variable needs only one of them.
    left = [
        name
        for name in stored
        if name not in taken and weights.names.get(stored[name], "") not in used
    ]
    left = [name for name in left if not _BOOKKEEPING.fullmatch(name)]
    ignored += [stored[name] for name in left if request.ignores(name)]
    unexpected = [stored[name] for name in left if not request.ignores(name)]
    seen = [*scope, *stored, *weights.tensors]
    seen += [wanted.variable for wanted in scope.values() if by_variable]
    return Match(list(scope), pairs, ignored, unexpected, by_variable, seen, notes, doubts)


def _scope(target: Target, into: str) -> dict[str, Wanted]:
    scope = {key: wanted for key, wanted in target.weights.items() if key.startswith(into)}
    if into and not scope:
        present = dict.fromkeys(key.partition(".")[0] for key in target.weights)
        advice = (
            "A static Program has none."
            if target.by_variable
            else f"It has {some_of(present, 10)}."
        )
        raise ConfigError(f"The model has no sub-layer {into[:-1]!r} with weights. {advice}")
    return scope


def _renamed(weights: Weights, request: Request, source: str) -> dict[str, str]:
    """From each new key to the file's."""
    stored: dict[str, str] = {}
    for key in weights.tensors:
        new = request.renamed(key)
        if stored.setdefault(new, key) != key:
            raise MismatchError(
                f"rename turns both {stored[new]!r} and {key!r} of {source} into {new!r}. "
                "Make its patterns narrower."
            )
    return stored


def _by_key(
    stored: Mapping[str, str],
    scope: Mapping[str, Wanted],
    request: Request,
    source: str,
    notes: list[str],
) -> dict[str, str]:
    # The file is either of the sub-layer, or of a whole model that has it too.
    cut = len(request.into)
    if sum(key in stored for key in scope) > sum(key[cut:] in stored for key in scope):
        cut = 0
    last_parts = {name.rpartition(".")[2] for name in stored}
    names = {}
    for key, wanted in scope.items():
        respelt = request.framework == "torch" and key.rpartition(".")[2] not in last_parts
        names[key] = (wanted.torch_key if respelt else key)[cut:]
    prefix = find_prefix(
        {name for name in stored if not request.ignores(name)},
        {name for key, name in names.items() if not request.ignores(key)},
        source,
    )
    found = {}
    if prefix is not None:
        notes.append(str(prefix))
        for key, name in names.items():
            if (moved := prefix.stored_key(name)) is not None and moved in stored:
                found[key] = moved
    free = stored.keys() - found.values()
    return {key: name for key, name in names.items() if name in free} | found


def _by_variable(
    stored: Mapping[str, str],
    variables: Mapping[str, str],
    scope: Mapping[str, Wanted],
    doubts: list[str],
) -> dict[str, str]:
    by_variable: dict[str, str] = {}
    for name, key in stored.items():
        # A key that the user renamed is meant as it stands.
        by_variable.setdefault(variables.get(key, key) if name == key else name, name)
    names = {}
    for key, wanted in scope.items():
        # PaddleOCR's DB head has words in its names that its static ancestor lacked.
        plain = _DB_HEAD_WORDS.sub("", wanted.variable)
        use_plain = wanted.variable not in by_variable and plain in by_variable
        names[key] = plain if use_plain else wanted.variable
    if not by_variable.keys() >= set(names.values()):
        by_variable = _without_copy_marks(by_variable)
        bare = {
            name: bare for bare, name in _without_copy_marks({n: n for n in names.values()}).items()
        }
        names = {key: bare[name] for key, name in names.items()}
    distinct = dict.fromkeys(names.values())
    offered = [name for name in by_variable if name in distinct or not _BOOKKEEPING.fullmatch(name)]
    matched = match_generated(offered, list(distinct))
    if generated := [name for name in matched if _GENERATED.fullmatch(name)]:
        shifted = sum(matched[name] != name for name in generated)
        doubts.append(
            f"Only generated names, such as {generated[0]}, were there to match {len(generated)} "
            f"tensors by{f', {shifted} of them with shifted counters' if shifted else ''}. That "
            "is right only if both models build their layers in the same order."
        )
    return {key: by_variable[matched[name]] for key, name in names.items() if name in matched}


def _without_copy_marks(names: Mapping[str, str]) -> dict[str, str]:
    """A deep copy, which exporters make, appends to each name. Drop that if names stay distinct."""
    bare = {_EXPORT_SUFFIX.sub("", name): value for name, value in names.items()}
    return bare if len(bare) == len(names) else dict(names)
