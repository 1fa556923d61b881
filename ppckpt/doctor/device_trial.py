"""In a child process: saves and restores a small job on each device, through the public API.

It announces each trial before it begins, so that the parent knows which one crashed.
"""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from ppckpt.checkpointer import Checkpointer
from ppckpt.data.seeds import seed_step
from ppckpt.doctor.children import child_arguments, send
from ppckpt.doctor.findings import FAILED, OK, WARNING, attempt
from ppckpt.errors import CheckpointError

_WIDTH = 256
_SAVES = {"a plain save": None, "a host snapshot": "host", "a device snapshot": "device"}


class _Job:
    """A model and its optimizer on the current device, after one step."""

    def __init__(self) -> None:
        self.model = paddle.nn.Linear(_WIDTH, _WIDTH)
        self.optimizer = paddle.optimizer.Adam(0.1, parameters=self.model.parameters())
        self.step()

    def step(self) -> None:
        seed_step(0, 0)  # Where Paddle cannot restore its generator, a restore would else warn.
        self.model(paddle.ones([2, _WIDTH])).square().mean().backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def tensors(self) -> list[Any]:
        return [*self.model.parameters(), *self.optimizer.state_dict().values()]


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _restores_exactly(directory: str, snapshot: str | None) -> bool:
    """Save with a step just before and one just after, which a missing wait would show."""
    job = _Job()
    with Checkpointer(
        directory, job.model, job.optimizer, snapshot=snapshot or "host", all_ranks=False
    ) as checkpointer:
        checkpointer.save(step=1)
        job.step()
        # Copies on the device wait for the step without making the host wait.
        with paddle.no_grad():
            expected = [tensor.clone() for tensor in job.tensors()]
        (checkpointer.save_async if snapshot else checkpointer.save)(step=2)
        job.step()
        checkpointer.wait()
        checkpointer.restore()
    restored = job.tensors()
    return len(restored) == len(expected) and all(
        np.array_equal(a.numpy(), b.numpy()) for a, b in zip(restored, expected)
    )


def _try_saves(device: str, directory: str, saves: Mapping[str, str | None]) -> tuple[str, str]:
    warnings, logger = _Warnings(), logging.getLogger("ppckpt")
    logger.handlers, started = [warnings], time.perf_counter()
    send({"doing": "a training step"})
    paddle.set_device(device)
    _Job()
    for number, (name, snapshot) in enumerate(saves.items()):
        send({"doing": f"{name} and its restore"})
        try:
            if not _restores_exactly(f"{directory}/{number}", snapshot):
                return FAILED, f"after {name}, the restore gave other values"
        except CheckpointError as error:
            return FAILED, f"in {name} and its restore: {error}"
    what = "a save and both snapshots were" if len(saves) > 1 else "a save was"
    detail = f"{what} restored exactly ({time.perf_counter() - started:.1f} s)"
    return (WARNING, f"{detail}. {warnings.messages[0]}") if warnings.messages else (OK, detail)


def _devices() -> list[str]:
    found = ["cpu"]
    if paddle.is_compiled_with_cuda():  # Also true for ROCm.
        found += [f"gpu:{n}" for n in range(paddle.device.cuda.device_count())]
    if paddle.is_compiled_with_xpu():
        found += [f"xpu:{n}" for n in range(paddle.base.core.get_xpu_device_count())]
    for kind in paddle.device.get_all_custom_device_type() or ():
        found += [f"{kind}:{n}" for n in range(paddle.base.core.get_custom_device_count(kind))]
    return found


def _versions() -> dict[str, str]:
    versions = {"Paddle": paddle.__version__}
    if paddle.is_compiled_with_cuda():
        versions |= {"CUDA": paddle.version.cuda(), "cuDNN": paddle.version.cudnn()}
        numbers = range(paddle.device.cuda.device_count())
        names = {paddle.device.cuda.get_device_name(number) for number in numbers}
        versions["GPU"] = ", ".join(sorted(names)) or "none found"
    return versions


def _main(temporary: str, scratch: str, *already_tried: str) -> None:
    """Devices save to a temporary folder, so that a slow or broken directory is not their fault."""
    trials: dict[str, Callable[[], tuple[str, str]]] = {}
    if scratch:
        plain = {"a plain save": None}
        trials["checkpoint"] = functools.partial(_try_saves, "cpu", f"{scratch}/run", plain)
    for number, device in enumerate(_devices()):
        trials[device] = functools.partial(_try_saves, device, f"{temporary}/{number}", _SAVES)
    send({"versions": _versions()})
    for subject, trial in trials.items():
        if subject not in already_tried:
            send({"subject": subject})
            send({"finding": attempt(subject, trial)})


if __name__ == "__main__":
    _main(*child_arguments())
