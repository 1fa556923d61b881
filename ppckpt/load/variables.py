"""Matches by Paddle's variable names, which are all that static files and programs have."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from ppckpt.errors import some_of
from ppckpt.formats.contents import Weights
from ppckpt.formats.foreign.paddleocr_static import older_name
from ppckpt.load.request import Request
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.tensors.generated_names import (
    is_rate_variable,
    is_slot_variable,
    match_by_use,
    match_generated,
)

_COUNTER = re.compile(r"@LR_DECAY_COUNTER@|(.*\.)?num_batches_tracked")
_GENERATED = re.compile(r"(?P<kind>.+?)_(?P<number>\d+)(?P<weight>\.[wb]_\d+)?")
_COPY_MARKS = re.compile(r"(_deepcopy_\d+)+$")


class _Pairing(NamedTuple):
    pairs: dict[str, str]  # From the model's variable to the file's.
    in_file: set[str]  # The variables that took part.
    in_model: set[str]


def is_bookkeeping(name: str) -> bool:
    """Whether it is training state, which static files and PyTorch keep among the weights."""
    return is_rate_variable(name) or is_slot_variable(name) or _COUNTER.fullmatch(name) is not None


def match_variables(
    stored: Mapping[str, str],
    weights: Weights,
    scope: Mapping[str, LiveTensor],
    model: Model,
    request: Request,
    warnings: list[str],
) -> dict[str, str]:
    """Map the model's keys to those of `stored`, which has the file's keys after renaming.

    The order of the forward pass decides where both sides record it, and names decide the rest.
    """
    by_use = match_by_use(weights.use_order, stored, model.use_order, scope)
    if request.exact and _contradicts_names(by_use, stored, scope):
        warnings.append(
            f"The layers of {request.path} were built in another order than this program's. "
            "They are matched by the order in which the forward pass uses them."
        )
    offered, wanted = _remaining_variables(by_use, stored, weights, scope)
    pairing = _pair_by_name(offered, wanted, request)
    if not request.exact:
        warnings += _warnings_about(pairing)
    elif not by_use:
        has_shifted = any(ours != theirs for ours, theirs in pairing.pairs.items())
        if has_shifted or model.by_variable != weights.by_variable:
            warnings.append(
                f"{request.path} is matched by generated names only, which is right if both "
                "models built their layers in the same order."
            )
    pairs = pairing.pairs
    return by_use | {key: offered[pairs[name]] for key, name in wanted.items() if name in pairs}


def _contradicts_names(
    by_use: Mapping[str, str], stored: Mapping[str, str], scope: Mapping[str, LiveTensor]
) -> bool:
    if all(key == name for key, name in by_use.items()):
        return False
    by_name = match_generated(stored, scope)
    return any(by_name.get(key) != name for key, name in by_use.items())


def _remaining_variables(
    paired: Mapping[str, str],
    stored: Mapping[str, str],
    weights: Weights,
    scope: Mapping[str, LiveTensor],
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the file's unpaired keys by variable, and the model's unpaired variables by key."""
    taken = set(paired.values())
    offered: dict[str, str] = {}
    for name, key in stored.items():
        if name not in taken:
            # A key that the user renamed is meant as it stands.
            variable = weights.names.get(key, key) if name == key else name
            offered.setdefault(variable, name)
    wanted = {
        key: _spelling_in(offered, live.name) for key, live in scope.items() if key not in paired
    }
    if not offered.keys() >= set(wanted.values()):
        bare = _without_copy_marks(offered)
        offered = {bare[variable]: name for variable, name in offered.items()}
        bare = _without_copy_marks(wanted.values())
        wanted = {key: bare[variable] for key, variable in wanted.items()}
    return offered, wanted


def _pair_by_name(
    offered: Mapping[str, str], wanted: Mapping[str, str], request: Request
) -> _Pairing:
    in_model = set(wanted.values())
    in_file = {name for name in offered if name in in_model or not is_bookkeeping(name)}
    whole = _Pairing(match_generated(in_file, in_model), in_file, in_model)
    if not request.ignore:
        return whole
    # Shifted counters pair up only between equal numbers of layers, which `ignore` can bring about.
    in_model = {name for key, name in wanted.items() if not request.ignores(key, name)}
    in_file = {name for name in in_file if not request.ignores(name, offered[name])}
    narrowed = _Pairing(match_generated(in_file, in_model), in_file, in_model)
    return narrowed if len(narrowed.pairs) > len(whole.pairs.keys() & in_model) else whole


def _spelling_in(offered: Collection[str], variable: str) -> str:
    older = older_name(variable)
    return older if variable not in offered and older in offered else variable


def _without_copy_marks(names: Iterable[str]) -> dict[str, str]:
    """Drop what an exporter's deep copy appended to each name, if the names stay distinct."""
    bare = {name: _COPY_MARKS.sub("", name) for name in names}
    return bare if len(set(bare.values())) == len(bare) else {name: name for name in bare}


def _warnings_about(pairing: _Pairing) -> Iterator[str]:
    generated = sorted(name for name in pairing.pairs if _GENERATED.fullmatch(name))
    if not generated:
        return
    shifted = sum(pairing.pairs[name] != name for name in generated)
    of_them = f", {shifted} of them with shifted counters" if shifted else ""
    yield (
        f"Only generated names, such as {generated[0]}, were there to match {len(generated)} "
        f"tensors by{of_them}. That is right only if both models build their layers in the same "
        "order."
    )
    in_file, in_model = _layers_by_kind(pairing.in_file), _layers_by_kind(pairing.in_model)
    uneven = [
        f"{len(in_file[kind])} and {len(layers)} of {kind}"
        for kind, layers in sorted(in_model.items())
        if kind in in_file and len(in_file[kind]) != len(layers)
    ]
    if uneven:
        yield (
            f"The file and the model have {some_of(uneven)}, so those match only under equal "
            "names. Build the model first in its process, or ignore the extra layers."
        )


def _layers_by_kind(names: Iterable[str]) -> dict[str, set[str]]:
    """Return the counters of each kind of layer, as {"linear": {"0", "1"}}."""
    layers = defaultdict(set)
    for name in names:
        parts = _GENERATED.fullmatch(name)
        if parts and parts["weight"]:
            layers[parts["kind"]].add(parts["number"])
    return layers
