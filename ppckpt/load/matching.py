"""Decides which stored tensor belongs to which weight. It reads no values and changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ppckpt.errors import ConfigError, MismatchError, some_of
from ppckpt.formats.contents import Weights
from ppckpt.load.request import Request
from ppckpt.load.variables import is_bookkeeping, match_variables
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.runtime.wrappers import without_wrappers
from ppckpt.tensors.generated_names import is_rate_variable
from ppckpt.weights.keys import expected_keys, find_prefix
from ppckpt.weights.kinds import Kinds, spell_as_torch


@dataclass
class Match:
    scope: list[str] = field(default_factory=list)  # The model's keys that the source is for.
    pairs: dict[str, str] = field(default_factory=dict)  # From the model's key to the file's.
    ignored: list[str] = field(default_factory=list)  # Keys of either side.
    unexpected: list[str] = field(default_factory=list)  # The file's keys.
    # For each of the model's keys that found no tensor, the name that was looked for.
    sought: dict[str, str] = field(default_factory=dict)
    by_variable: bool = False
    seen: list[str] = field(default_factory=list)  # Every name that a pattern could have met.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def match(
    weights: Weights, model: Model, request: Request, source: str, torch_kinds: Kinds | None = None
) -> Match:
    """Pair a file's tensors with a model's weights. With `torch_kinds`, the file is PyTorch's."""
    if request.exact and not model.by_variable and weights.tensors.keys() == model.weights.keys():
        return Match(pairs={key: key for key in model.weights})
    return _Matcher(weights, model, request, source).match(torch_kinds)


class _Matcher:
    """Here a name is a key of the file after the request's renames."""

    def __init__(self, weights: Weights, model: Model, request: Request, source: str) -> None:
        self._weights, self._model, self._request, self._source = weights, model, request, source
        self._scope = _weights_under(model, request.into)
        self._stored = _rename(weights, request, source)  # From each name to the file's key.
        if request.exact:
            self._stored = _as_this_job_spells(self._stored, weights, self._scope)
        self._match = Match(scope=list(self._scope))

    def match(self, torch_kinds: Kinds | None) -> Match:
        request, result = self._request, self._match
        result.by_variable = self._model.by_variable if request.by_name is None else request.by_name
        names = {} if result.by_variable else self._pair_by_key(torch_kinds)
        if not names and request.by_name is None and self._weights.by_variable:
            result.by_variable = True
        if result.by_variable:
            result.sought = {}
            names = match_variables(
                self._stored, self._weights, self._scope, self._model, request, result.warnings
            )
        self._sort_weights(names)
        self._sort_spare_tensors(names)
        if request.ignore or request.rename:
            result.seen = [*self._scope, *self._stored, *self._weights.tensors]
            result.seen += map(self._variable_name, self._scope)
        return result

    def _pair_by_key(self, torch_kinds: Kinds | None) -> dict[str, str]:
        """Return the name for each of the model's keys that has one."""
        request, stored = self._request, self._stored
        if request.exact:
            return {key: key for key in self._scope if key in stored}
        spelt = {key: key for key in self._scope}
        if torch_kinds is not None:
            spelt = spell_as_torch(self._scope, torch_kinds, stored)
        if request.into and self._is_file_of_sub_layer():
            spelt = {key: name.removeprefix(request.into) for key, name in spelt.items()}
        prefix = find_prefix(
            {name for name in stored if not request.ignores(name)},
            {name for key, name in spelt.items() if not request.ignores(key)},
            self._source,
        )
        if prefix is not None:
            self._match.notes.append(str(prefix))
        expected = expected_keys(spelt, stored, prefix)
        self._match.sought = {key: name for key, name in expected.items() if name not in stored}
        return {key: name for key, name in expected.items() if name in stored}

    def _is_file_of_sub_layer(self) -> bool:
        """Whether the file is of the layer `into` alone, and not of a whole model that has it."""
        whole = sum(key in self._stored for key in self._scope)
        alone = sum(key.removeprefix(self._request.into) in self._stored for key in self._scope)
        return alone >= whole

    def _variable_name(self, key: str) -> str:
        """Return the weight's variable name where a pattern may mean that, or else its key."""
        live = self._scope[key]
        is_static = type(live) is not LiveTensor
        return live.name if self._match.by_variable or is_static else key

    def _sort_weights(self, names: Mapping[str, str]) -> None:
        """Note each of the model's weights as ignored or as paired."""
        for key in self._scope:
            if self._request.ignores(key, self._variable_name(key), names.get(key, key)):
                self._match.ignored.append(key)
                self._match.sought.pop(key, None)
            elif key in names:
                self._match.pairs[key] = self._stored[names[key]]

    def _sort_spare_tensors(self, names: Mapping[str, str]) -> None:
        """Note each stored weight that the model has no place for as ignored or as unexpected."""
        taken, variables = set(names.values()), self._weights.names
        # A tied weight is stored under each of its keys, and a variable needs only one of them.
        taken_variables = set()
        if self._match.by_variable:
            taken_variables = {variables.get(self._stored[name]) for name in taken}
        is_no_weight = is_rate_variable if self._request.exact else is_bookkeeping
        for name, key in self._stored.items():
            if name in taken or variables.get(key, "") in taken_variables or is_no_weight(name):
                continue
            if self._request.ignores(name):
                self._match.ignored.append(key)
            else:
                self._match.unexpected.append(key)


def _weights_under(model: Model, into: str) -> dict[str, LiveTensor]:
    scope = {key: live for key, live in model.weights.items() if key.startswith(into)}
    if into and not scope:
        present = dict.fromkeys(key.partition(".")[0] for key in model.weights)
        advice = (
            "A static Program has none." if model.by_variable else f"It has {some_of(present, 10)}."
        )
        raise ConfigError(f"The model has no sub-layer {into[:-1]!r} with weights. {advice}")
    return scope


def _rename(weights: Weights, request: Request, source: str) -> dict[str, str]:
    """Return the file's keys by their new names."""
    stored: dict[str, str] = {}
    for key in weights.tensors:
        new = request.renamed(key)
        if stored.setdefault(new, key) != key:
            raise MismatchError(
                f"rename turns both {stored[new]!r} and {key!r} of {source} into {new!r}. "
                "Make its patterns narrower."
            )
    return stored


def _as_this_job_spells(
    stored: dict[str, str], weights: Weights, scope: Mapping[str, LiveTensor]
) -> dict[str, str]:
    """Allow for the two ways in which a resumed job's keys may differ from its checkpoint's."""
    # A file may nest its only model under a name, which a job with a dict of models gives too.
    prefix = f"{weights.model_name}."
    if weights.model_name and all(key.startswith(prefix) for key in scope):
        stored = {prefix + name: key for name, key in stored.items()}
    # Another program may have saved the model inside Fleet's wrappers.
    unwrapped = {}
    for name in stored.keys() - scope.keys():
        bare = without_wrappers(name)
        if bare in scope and bare not in stored:
            unwrapped[name] = bare
    return {unwrapped.get(name, name): key for name, key in stored.items()}
