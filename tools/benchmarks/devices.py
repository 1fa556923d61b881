"""Saves and restores on the tests' simulated accelerator, with its link slowed down."""

import os
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.timing import Results, Setup, Trial, interleaved

SIMULATOR = Path(__file__).parents[2] / "tests/device/simulated.py"
LINK_SECONDS = 1.0  # For the whole state.
STEP_SECONDS = 2.0


def measure(setup: Setup) -> Results:
    simulated = runpy.run_path(str(SIMULATOR))
    simulated["build"](setup.folder / "device")
    os.environ["CUSTOM_DEVICE_ROOT"] = str(setup.folder / "device")
    import paddle

    from benchmarks.workloads import Dygraph

    model = paddle.nn.Sequential(*(paddle.nn.Linear(512, 512) for _ in range(32)))
    job, device = (
        Dygraph(model, paddle.optimizer.Adam(parameters=model.parameters())),
        simulated["Device"](),
    )
    tensors = [
        tensor.detach() for part in job.parts.values() for tensor in part.state_dict().values()
    ]
    hosts = [tensor.cpu() for tensor in tensors]
    size = sum(host.numpy().nbytes for host in hosts)
    first, written = model[0].weight, model[0].weight.detach().clone()
    device.link_bytes_per_second = size / LINK_SECONDS
    savers = {
        where: job.checkpointer(setup.folder / where, snapshot=where, check_finite=True)
        for where in ("host", "device")
    }

    def fetch() -> None:
        for host, tensor in zip(hosts, tensors):
            host.copy_(tensor, True)

    def upload() -> None:
        for host, tensor in zip(hosts, tensors):
            tensor.copy_(host, True)

    def stall(where: str) -> None:
        """Up to the end of the next step's first write."""
        savers[where].save_async(["latest", "best", "step-1"], step=1)
        first.copy_(written, False)
        paddle.device.current_stream().synchronize()

    def call_behind_a_step() -> None:
        """Only the call: the step runs on, and the loop is free to queue the next."""
        device.queue_step(STEP_SECONDS)
        savers["device"].save_async(["latest", "best", "step-1"], step=1)

    def behind_a_step(call: Callable[[], None]) -> None:
        device.queue_step(STEP_SECONDS)
        call()

    trials = {
        f"stall: snapshot={w}": Trial(partial(stall, w), after=savers[w].wait) for w in savers
    }
    trials["stall: one blocking copy"] = Trial(fetch)
    trials["behind a step: the call, snapshot=device"] = Trial(
        call_behind_a_step, after=savers["device"].wait
    )
    trials["behind a step: snapshot=host"] = Trial(
        partial(behind_a_step, partial(stall, "host")), after=savers["host"].wait
    )
    trials["behind a step: one blocking copy"] = Trial(partial(behind_a_step, fetch))
    results = {"state, MB": [size / 1e6], **interleaved(trials, setup.rounds)}
    trials = {
        "restore: ppckpt": Trial(savers["host"].restore),
        "restore: one blocking upload": Trial(upload),
    }
    results |= interleaved(trials, setup.rounds)
    before = device.bytes_to_host
    savers["host"].save(["latest", "best", "step-1"], step=1)
    return results | {"over the link in a save, MB": [(device.bytes_to_host - before) / 1e6]}
