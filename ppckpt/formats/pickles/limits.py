"""What a pickle may hold. The writer refuses whatever the reader would."""

from typing import Any

from ppckpt.tensors import lazy_numpy as np

MAX_DEPTH = 100
MAX_VALUES = 4_000_000
MAX_CONTAINERS = 2_000_000
MAX_STEPS = 16_000_000
MAX_EXPANSION = 64  # Times the file's size, beyond `FREE_BYTES`.
FREE_BYTES = 64 << 20
MAX_INT_BYTES = 1024
MAX_AXES = 32
MAX_KEY_CHARS = 4096  # Of a weight's key, with those of the dicts around it.
ARRAY_KINDS = "biufcSU"

_KEY_TYPES = (str, int, float, complex, bytes, type(None))
_MAX_KEY_ITEMS = 64


def _is_scalar(item: Any) -> bool:
    if isinstance(item, _KEY_TYPES):  # Without importing NumPy.
        return True
    return isinstance(item, np.generic)


def is_plain_key(key: Any) -> bool:
    """A scalar or a small tuple.

    Hashing a deep or much shared tuple can crash or hang Python, and so can long integers that
    were chosen to collide.
    """
    pending = [key]
    for _ in range(_MAX_KEY_ITEMS):
        item = pending.pop()
        if type(item) in (tuple, frozenset) and len(item) < _MAX_KEY_ITEMS:
            pending.extend(item)
        elif not _is_scalar(item) or (type(item) is int and item.bit_length() > 64):
            return False
        if not pending:
            return True
    return False
