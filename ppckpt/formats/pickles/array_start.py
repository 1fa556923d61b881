"""A shortcut through the opcodes with which protocol 4 starts each array after a file's first.

They are most of a state dict. Taking them at once leaves the reader as taking them singly would.
"""

import functools
import re
from typing import Any

from ppckpt.formats.pickles.allowed import built_in

RECONSTRUCT: Any = built_in("numpy.core.multiarray._reconstruct")

_LENGTH = re.compile(rb"K.|M..|J...[\0-\x7f]", re.DOTALL)
_ARRAY_START = re.compile(
    rb"h.h(.)K\0\x85\x94h(.)\x87\x94R\x94"  # _reconstruct(ndarray, (0,), b"b")
    rb"\(K\x01((?:%b)\x85|(?:%b){2}\x86|(?:%b){3}\x87|\((?:%b){4,8}t)\x94"  # (1, shape,
    rb"(h.|j....)\x89" % ((_LENGTH.pattern,) * 4),  # dtype, False,
    re.DOTALL,
)


def take(window: bytes, at: int, stack: list[Any], marks: list[int], memo: dict[int, Any]) -> int:
    """Where the array's data comes next, or 0 if these opcodes are anything else."""
    match = _ARRAY_START.match(window, at)
    if match is None:
        return 0
    arguments = (memo[match[1][0]], (0,), memo[match[2][0]])
    array, shape = RECONSTRUCT.call(*arguments), _shape(match[3])
    for value in (arguments[1], arguments, array, shape):
        memo[len(memo)] = value
    marks.append(len(stack) + 1)
    stack += (array, 1, shape, memo[int.from_bytes(match[4][1:], "little")], False)
    return match.end()


@functools.lru_cache(maxsize=1024)
def _shape(opcodes: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(length[1:], "little") for length in _LENGTH.findall(opcodes))
