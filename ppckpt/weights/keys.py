"""Pairs a model's keys with a file's, which may differ from them by one prefix."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ppckpt.errors import MismatchError, some_of

_MAX_PREFIX_PARTS = 16


class Prefix(NamedTuple):
    """The one prefix, such as `module.`, by which a file's keys and a model's differ."""

    text: str
    in_file: bool  # Otherwise the model has it.

    def stored_key(self, wanted: str) -> str | None:
        if self.in_file:
            return self.text + wanted
        return wanted.removeprefix(self.text) if wanted.startswith(self.text) else None

    def __str__(self) -> str:
        if self.in_file:
            return f"The prefix {self.text!r} was removed from the file's keys."
        return f"The prefix {self.text!r} was added to the file's keys."


class AmbiguousPrefixError(MismatchError):
    """Several prefixes fit about equally well."""

    prefixes: list[Prefix]


def find_prefix(stored: Collection[str], wanted: Collection[str], source: str) -> Prefix | None:
    """Return the prefix that matches more keys than match as they are, if there is one."""
    direct = sum(key in stored for key in wanted)
    if direct == min(len(stored), len(wanted)):
        return None
    fits = Counter(Prefix(text, True) for text in _prefixes(stored, wanted))
    fits.update(Prefix(text, False) for text in _prefixes(wanted, stored))
    ranked = sorted(fits, key=lambda prefix: (-fits[prefix], len(prefix.text)))
    if not ranked or fits[ranked[0]] <= direct:
        return None
    best, *others = ranked

    def is_close(prefix: Prefix) -> bool:
        if prefix.text.startswith(best.text):  # A block deep inside repeats some outer names.
            return fits[prefix] == fits[best]
        return 2 * fits[prefix] >= fits[best]

    if close := list(filter(is_close, others)):
        raise _ambiguous([best, *close], source)
    return best


def expected_keys(
    names: Mapping[str, str], stored: Collection[str], prefix: Prefix | None
) -> dict[str, str]:
    """Return the key under which the file has, or would have, each of the model's weights.

    `names` maps the model's keys to their spelling in the file, without the prefix.
    """
    if prefix is None:
        return dict(names)
    prefixed = {key: prefix.stored_key(name) for key, name in names.items()}
    taken = set(prefixed.values())
    expected = {}
    for key, name in names.items():
        stands_outside = prefixed[key] not in stored and name in stored
        if name not in taken and (stands_outside or prefixed[key] is None):
            expected[key] = name
        elif (moved := prefixed[key]) is not None:
            expected[key] = moved
    return expected


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Iterator[str]:
    """Yield a prefix once for each key of `longer` that is in `shorter` without it."""
    for key in longer:
        end = 0
        for _ in range(_MAX_PREFIX_PARTS):
            end = key.find(".", end) + 1
            if not end:
                break
            if key[end:] in shorter:
                yield key[:end]


def _ambiguous(prefixes: list[Prefix], source: str) -> AmbiguousPrefixError:
    choices = [
        f"rename={{r'^{re.escape(prefix.text)}': ''}}"
        if prefix.in_file
        else f"into={prefix.text[:-1]!r}  (or rename={{'^': {prefix.text!r}}})"
        for prefix in prefixes
    ]
    listed = some_of(choices, separator="\n  ")
    error = AmbiguousPrefixError(
        f"{source} fits this model under several prefixes: "
        f"{some_of(repr(prefix.text) for prefix in prefixes)}. Choose one:\n  {listed}\n"
        "In a config, these are Global.rename_params and Global.pretrained_into."
    )
    error.prefixes = prefixes
    return error
