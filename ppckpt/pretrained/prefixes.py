"""Finds the one prefix, such as `module.`, by which a file's keys and a model's differ."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ppckpt.errors import MismatchError, some_of

_MAX_PREFIX_PARTS = 16


class Prefix(NamedTuple):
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


def find_prefix(stored: Collection[str], wanted: Collection[str], source: str) -> Prefix | None:
    """The prefix that matches more keys than match as they are. A close rival is an error."""
    direct = sum(key in stored for key in wanted)
    if direct == min(len(stored), len(wanted)):
        return None
    fits = Counter(Prefix(text, True) for text in _prefixes(stored, wanted))
    fits.update(Prefix(text, False) for text in _prefixes(wanted, stored))
    ranked = sorted(fits, key=lambda prefix: (-fits[prefix], len(prefix.text)))
    if not ranked or fits[ranked[0]] <= direct:
        return None
    best = ranked[0]
    # A block deep inside the best prefix repeats some outer names, and is no rival.
    rivals = [
        prefix
        for prefix in ranked[1:]
        if 2 * fits[prefix] >= fits[best]
        and (fits[prefix] == fits[best] or not prefix.text.startswith(best.text))
    ]
    if rivals:
        raise _ambiguous([best, *rivals], source)
    return best


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Iterator[str]:
    for key in longer:
        at = 0
        for _ in range(_MAX_PREFIX_PARTS):
            at = key.find(".", at) + 1
            if not at:
                break
            if key[at:] in shorter:
                yield key[:at]


def _ambiguous(prefixes: list[Prefix], source: str) -> MismatchError:
    choices = [
        f"rename={{r'^{re.escape(prefix.text)}': ''}}"
        if prefix.in_file
        else f"into={prefix.text[:-1]!r}  (or rename={{'^': {prefix.text!r}}})"
        for prefix in prefixes
    ]
    listed = some_of(choices, separator="\n  ")
    return MismatchError(
        f"{source} fits this model under several prefixes: "
        f"{some_of(repr(prefix.text) for prefix in prefixes)}. Choose one:\n  {listed}\n"
        "In a config, these are Global.rename_params and Global.pretrained_into."
    )
