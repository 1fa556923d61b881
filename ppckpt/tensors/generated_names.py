"""Paddle's generated names: `conv2d_17.w_0`, and `conv2d_17.w_0_moment1_0` for its slot."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

MASTER_SLOT = "master_weight"

_COUNTED = re.compile(r"(.+?)_(\d{1,9})(\..*)?", re.DOTALL)
_RANK = re.compile(r"@rank@\d+")
_RANKED_TAIL = re.compile(r"(@rank@\d+\.[wb])(\.[wb])?(_0)?$")
_COMMON_SLOT = re.compile(
    r".+_(velocity|moment[12]?|beta[12]_pow_acc|momentum|mean_square|mean_grad|inf_norm)_\d+"
)
_RATE = re.compile(r"learning_rate_\d+")
_SLOT = re.compile(r"(?:(fp32_master)_\d+(?:_|$))?(.*?)(?:_\d+)?", re.DOTALL)
# Longer names first, so that an optimizer's own name can be cut from the front of a slot's.
_KNOWN_SLOT = re.compile(
    r"(?:^|_)(_avg_squared_grad|_avg_squared_update|momentum_decay_pow|beta[12]_pow_acc|beta[12]_pow"
    r"|learning_rates|moment2_max|mean_square|mu_product|mean_grad|inf_norm|velocity|momentum"
    r"|moment[12]?|prevs|slow|rho|[dym])$"
)


def is_rate_variable(name: str) -> bool:
    return _RATE.fullmatch(name) is not None


def is_slot_variable(name: str) -> bool:
    """Whether it names a common optimizer's slot. Some files keep those among the weights."""
    return _COMMON_SLOT.fullmatch(name) is not None


def without_rank(name: str) -> str:
    """The name with rank 0 in the place of its own rank, which stands for the whole tensor."""
    return _RANK.sub("@rank@00000", name) if "@" in name else name


def _without_counter(name: str) -> str:
    match = _COUNTED.fullmatch(name)
    return match[1] + (match[3] or "") if match else without_rank(name)


def match_generated(stored_names: Iterable[str], wanted_names: Iterable[str]) -> dict[str, str]:
    """Map each wanted name to the stored one that it stands for.

    Where both sides have as many layers of a kind, they pair up in the order of their counters,
    which shift with whatever the process built earlier. Otherwise only equal names match.
    """
    stored = {_canonical(name): name for name in stored_names}
    wanted = list(wanted_names)
    stored_counters, wanted_counters = _counters(stored), _counters(wanted)
    shifted = {
        kind: dict(zip(counters, stored_counters[kind]))
        for kind, counters in wanted_counters.items()
        if len(counters) == len(stored_counters.get(kind, ()))
    }
    matches = {}
    for name in wanted:
        candidate, match = _canonical(name), _COUNTED.fullmatch(name)
        if match and match[1] in shifted:
            candidate = _canonical(f"{match[1]}_{shifted[match[1]][match[2]]}{match[3] or ''}")
        if candidate in stored:
            matches[name] = stored[candidate]
    return matches


def match_by_use(
    stored_order: object,
    stored: Collection[str],
    order: Iterable[str] | None,
    wanted: Collection[str],
) -> dict[str, str]:
    """Map each wanted name to the stored one at the same place in the forward pass.

    The result is empty unless both programs use the same kinds of parameter in the same order.
    """
    if not (order and isinstance(stored_order, list)):
        return {}
    ours = [name for name in order if name in wanted]
    theirs = [n if n in stored else without_rank(n) for n in stored_order if isinstance(n, str)]
    theirs = [name for name in theirs if name in stored and not is_rate_variable(name)]
    is_alike = list(map(_without_counter, ours)) == list(map(_without_counter, theirs))
    return dict(zip(ours, theirs)) if is_alike else {}


def _canonical(name: str) -> str:
    # insightface spells one classifier `.w`, `.w_0` or `.w.w_0`, by version and graph mode.
    return _RANKED_TAIL.sub(r"\1", without_rank(name)) if "@" in name else name


def _counters(names: Iterable[str]) -> dict[str, list[str]]:
    """The counters that each kind of layer has among these names, from the lowest."""
    found = defaultdict(set)
    for name in names:
        if match := _COUNTED.fullmatch(name):
            found[match[1]].add(match[2])
    return {kind: sorted(counters, key=int) for kind, counters in found.items()}


@functools.lru_cache(maxsize=256)
def plain_slot(slot: str) -> str:
    """A slot's name without the name that the user gave to the optimizer."""
    match = _KNOWN_SLOT.search(slot)
    return match[1] if match else slot


def plain_slots(slots: Iterable[str]) -> dict[str, str]:
    """Map each slot's name to its plain one. Of two with one plain name, the second is `slot#1`."""
    plain: dict[str, str] = {}
    for slot in sorted(slots, key=lambda name: (len(name), name)):
        count = sum(plain_slot(other) == plain_slot(slot) for other in plain)
        plain[slot] = plain_slot(slot) + (f"#{count}" if count else "")
    return plain


def with_new_names(tree: Any, new_names: Mapping[str, str]) -> Any:
    """The tree with each parameter's name, at the start of a key, changed to its new one."""
    if type(tree) is list:
        return [with_new_names(item, new_names) for item in tree]
    if not isinstance(tree, dict) or all(old == new for old, new in new_names.items()):
        return tree
    renamed = copy.copy(tree)
    renamed.clear()
    for key, value in tree.items():
        if isinstance(value, dict | list):
            value = with_new_names(value, new_names)
        renamed[with_new_name(key, new_names)] = value
    return renamed


def with_new_name(key: Any, new_names: Mapping[str, str]) -> Any:
    """The key with the parameter's name at its start, if it has one, changed to the new one."""
    old_name = _leading_name(key, new_names, "_.@") if isinstance(key, str) else ""
    return new_names[old_name] + key.removeprefix(old_name) if old_name else key


def _leading_name(text: str, names: Collection[str], separators: str) -> str:
    """The longest of `names` that is all of the text, or its start up to a separator, or ""."""
    end = len(text)
    while end > 0 and text[:end] not in names:
        end = max([text.rfind(separator, 0, end) for separator in separators])
    return text[:end] if end > 0 else ""


def identify_slots(names: Iterable[str], parameters: Collection[str]) -> dict[str, tuple[str, str]]:
    """Map each optimizer variable to its parameter's name and its slot.

    The parameter is "" for a variable that belongs to none, such as a loss scale. When two
    optimizers give a parameter the same slot, the second is `slot#1`.
    """
    identified = {}
    seen: dict[tuple[str, str], int] = defaultdict(int)
    for name in sorted(names, key=lambda name: (len(name), name)):
        parameter = _leading_name(name, parameters, "_@")
        rest = name[len(parameter) + 1 :] if parameter else name
        match = _SLOT.fullmatch(rest)
        assert match is not None  # Every part of the pattern is optional.
        slot = (plain_slot(match[2]) if parameter else match[2]) or MASTER_SLOT
        count = seen[parameter, slot]
        seen[parameter, slot] += 1
        identified[name] = (parameter, f"{slot}#{count}" if count else slot)
    return identified
