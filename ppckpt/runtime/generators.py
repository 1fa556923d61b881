"""The global random generators of Python, NumPy and Paddle."""

import functools
import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

logger = logging.getLogger("ppckpt")

# A state is (device, seed, offset), and from Paddle 3 on also the CPU engine's position.
_FIELDS_WITHOUT_ENGINE = 3


def _devices() -> list[str]:
    return list(dict.fromkeys(["cpu", paddle.get_device()]))


def _kind(device: str) -> str:
    return device.partition(":")[0]


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "paddle": {
            _kind(device): [_packed(state.__getstate__()) for state in paddle.get_rng_state(device)]
            for device in _devices()
        },
    }


def _packed(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(np.array(f, np.uint8) if isinstance(f, list) else f for f in fields)


def prepare(saved: dict[str, Any], *, trains: bool) -> Callable[[], None]:
    """Check a captured state, and return the call that puts it in force."""
    version, words, gauss = saved["python"]
    python_state = (version, tuple(words.tolist()), gauss)
    random.Random().setstate(python_state)
    ours = np.random.get_state(legacy=False)["bit_generator"]
    numpy_fits = saved["numpy"]["bit_generator"] == ours
    if not numpy_fits:
        _say_once(f"NumPy's global generator is now {ours}, so its saved state is not restored.")
    paddle_states = {
        device: _paddle_states(device, saved["paddle"].get(_kind(device), []), trains)
        for device in _devices()
    }

    def apply() -> None:
        random.setstate(python_state)
        if numpy_fits:
            np.random.set_state(saved["numpy"])
        for device, states in paddle_states.items():
            if states:
                paddle.set_rng_state(states, device)

    return apply


def _paddle_states(device: str, saved: list[tuple[Any, ...]], trains: bool) -> list[Any]:
    current = paddle.get_rng_state(device)
    fields = len(current[0].__getstate__())
    cause = None
    if device == "cpu" and fields == _FIELDS_WITHOUT_ENGINE:
        cause = f"Paddle {paddle.__version__} cannot restore its CPU generator"
    elif [len(state) for state in saved] != [fields] * len(current):
        cause = f"Paddle's {_kind(device)} generator was saved on another version or other devices"
    if cause and trains:
        _say_once(
            f"{cause}. A loop that calls ppckpt.seed_step(seed, step) before each step is exact "
            "all the same; in any other, dropout and the like will differ from an unbroken run."
        )
    if cause:
        return []
    states, kind = [], current[0].__class__
    for packed in saved:
        state = kind.__new__(kind)
        state.__setstate__(tuple(f.tolist() if isinstance(f, np.ndarray) else f for f in packed))
        states.append(state)
    return states


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
