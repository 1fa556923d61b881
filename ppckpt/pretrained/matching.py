"""Decides which stored tensor belongs to which weight. It reads no values and changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ppckpt.errors import ConfigError, MismatchError, some_of
from ppckpt.formats.contents import Weights
from ppckpt.pretrained.prefixes import find_prefix
from ppckpt.pretrained.request import Request
from ppckpt.pretrained.target import Target, Wanted
from ppckpt.pretrained.variables import is_bookkeeping, match_variables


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
        found = match_variables(stored, weights, scope, target.use_order, request, doubts)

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
    left = [name for name in left if not is_bookkeeping(name)]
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
