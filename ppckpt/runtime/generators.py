"""The global random generators of Python, NumPy and Paddle."""

import functools
import logging
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

logger = logging.getLogger("ppckpt")

# A state is (device, seed, offset), and from Paddle 3 on also the CPU engine's position.
_FIELDS_WITHOUT_ENGINE = 3


# The seed of the last step, in a loop that seeds each.
_step_seeds: deque[int] = deque(maxlen=1)


def seed_paddle(seed: int) -> None:
    paddle.seed(seed)
    _step_seeds.append(seed)


def _device_in_use() -> tuple[str, int]:
    kind, _, number = paddle.get_device().partition(":")
    return kind, int(number or 0)


def capture() -> dict[str, Any]:
    """Return the state of each generator, as plain values and arrays."""
    version, words, gauss = random.getstate()
    kind, number = _device_in_use()
    states = {"cpu": paddle.get_rng_state("cpu"), kind: paddle.get_rng_state()}
    # Something else may have seeded Paddle since. Every system's wheel tells this much.
    in_force = paddle.base.core.default_cpu_generator().initial_seed()
    return {
        "steps_are_seeded": in_force in _step_seeds,
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "paddle": {kind: [packed(state) for state in each] for kind, each in states.items()},
        "device": number,
    }


def packed(state: Any) -> tuple[Any, ...]:
    """Return the fields of a Paddle state. The wheels for Windows and macOS give none."""
    fields: Any = getattr(state, "__getstate__", tuple)() or ()
    return tuple(np.frombuffer(bytes(f), np.uint8) if isinstance(f, list) else f for f in fields)


def unpacked(fields: tuple[Any, ...], like: Any) -> Any:
    """Return the saved position as a state for the generator whose present state is `like`."""
    values = (f.tolist() if isinstance(f, np.ndarray) else f for f in fields[1:])
    state = like.__class__.__new__(like.__class__)
    state.__setstate__((like.__getstate__()[0], *values))
    return state


def prepare(saved: dict[str, Any], *, trains: bool) -> Callable[[], None]:
    """Check a captured state, and return the call that puts it in force."""
    version, words, gauss = saved["python"]
    python_state = (version, tuple(words.tolist()), gauss)
    random.Random().setstate(python_state)
    ours = np.random.get_state(legacy=False)["bit_generator"]
    numpy_fits = saved["numpy"]["bit_generator"] == ours
    if not numpy_fits:
        _say_once(f"NumPy's global generator is now {ours}, so its saved state is not restored.")
    kind, number = _device_in_use()
    trains = trains and not saved.get("steps_are_seeded")
    # A job on a GPU draws little or nothing from the CPU's generator.
    cpu = _paddle_states("cpu", 0, saved, warn=trains and kind != "gpu")
    devices = [] if kind == "cpu" else _paddle_states(kind, number, saved, warn=trains)

    def apply() -> None:
        random.setstate(python_state)
        if numpy_fits:
            np.random.set_state(saved["numpy"])
        # Paddle 2.6's `set_rng_state` fails if it is told the device.
        if cpu:
            paddle.base.core.default_cpu_generator().set_state(cpu[0])
        if devices:
            paddle.set_rng_state(devices)

    return apply


def _paddle_states(kind: str, number: int, saved: dict[str, Any], *, warn: bool) -> list[Any]:
    """Return a state for each device of the kind, or none if the saved ones cannot be used."""
    states = paddle.get_rng_state("cpu" if kind == "cpu" else None)
    stored, fields = saved["paddle"].get(kind, []), len(packed(states[number]))
    if not fields:
        cause = "Paddle's wheel for this system cannot restore its generator"
    elif kind == "cpu" and fields == _FIELDS_WITHOUT_ENGINE:
        cause = f"Paddle {paddle.__version__} cannot restore its CPU generator"
    elif not stored or len(stored[0]) != fields:
        cause = f"Paddle's {kind} generator was saved on another version, system or kind of device"
    else:
        return _restored(stored, states, 0 if kind == "cpu" else saved.get("device"), number)
    if warn:
        _say_once(
            f"{cause}. A loop that calls ppckpt.seed_step(seed, step) before each step is exact "
            "all the same; in any other, dropout and the like will differ from an unbroken run."
        )
    return []


def restored_states(stored: list[Any], states: list[Any], saved_device: int | None) -> list[Any]:
    """Return `states`, one for each device, at the stored positions.

    The device in use gets the position of `saved_device`, the one that was in use at the save.
    """
    kind, number = _device_in_use()
    return _restored(stored, states, 0 if kind == "cpu" else saved_device, number)


def _restored(
    stored: list[Any], states: list[Any], saved_device: int | None, device: int
) -> list[Any]:
    if saved_device is None:  # Older checkpoints do not name it. It has drawn the most.
        saved_device = max(range(len(stored)), key=lambda at: (stored[at][2], at == device))
    states = list(map(unpacked, stored, states) if len(stored) == len(states) else states)
    states[device] = unpacked(stored[saved_device], states[device])
    return states


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
