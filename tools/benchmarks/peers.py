"""One workload, saved and loaded by ppckpt, by its peers and by the bare machine."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ppckpt
from benchmarks import timing
from benchmarks.timing import Results, Setup, Trial, emptied, make_durable

Use = Callable[[Path], object]
RAW, SAVE_MODEL, CHECKPOINTER = "Raw write", "ppckpt save_model", "ppckpt Checkpointer.save"


def compare(setup: Setup) -> Results:
    from benchmarks.workloads import WORKLOADS

    job = WORKLOADS[setup.section]()
    arrays = [array for part in job.arrays().values() for array in part.values()]
    flat = np.concatenate([array.reshape(-1).view("uint8") for array in arrays])
    torch = _torch_peer(setup.torch_python, [array.shape for array in arrays])
    del arrays

    def save_model(folder: Path) -> None:
        ppckpt.save_model(job.model, job.optimizer, folder)

    # A training job makes one Checkpointer, which keeps its plan from one save to the next.
    in_use = job.checkpointer(setup.folder / CHECKPOINTER)

    def raw(folder: Path) -> None:
        (folder / "new").write_bytes(flat.data)
        make_durable(folder)
        if (folder / "latest").exists():
            os.replace(folder / "new", folder / "latest")
            make_durable(folder)

    def paddles(folder: Path) -> None:
        job.paddle_save(folder / "latest")
        make_durable(folder)

    def init_model(folder: Path) -> None:
        ppckpt.init_model({"checkpoints": str(folder / "latest")}, job.model, job.optimizer)

    savers: dict[str, Use] = {
        RAW: raw,
        SAVE_MODEL: save_model,
        CHECKPOINTER: lambda folder: in_use.save("latest", step=1),
        "Paddle": paddles,
        "safetensors": job.safetensors_save,
    }
    # Each with the saver whose files it reads.
    loaders: dict[str, tuple[Use, str]] = {
        "Raw read, one thread": (timing.read_through, RAW),
        "ppckpt init_model, verified": (init_model, SAVE_MODEL),
        "ppckpt init_model, Paddle's files": (init_model, "Paddle"),
        "Paddle": (lambda folder: job.paddle_load(folder / "latest"), "Paddle"),
        "safetensors": (job.safetensors_load, "safetensors"),
    }
    if torch:
        savers["PyTorch DCP"] = partial(torch, "save")
        loaders["PyTorch DCP"] = (partial(torch, "load"), "PyTorch DCP")
    saves = {
        f"save: {name}": Trial(
            partial(save, setup.folder / name), partial(emptied, setup.folder / name)
        )
        for name, save in savers.items()
    }
    (emptied(setup.folder / f"over-{RAW}") / "latest").touch()
    for name in (RAW, SAVE_MODEL):
        saves[f"overwrite: {name}"] = Trial(partial(savers[name], setup.folder / f"over-{name}"))
    results = {"state, MB": [flat.nbytes / 1e6], **timing.interleaved(saves, setup.rounds)}
    for cache, prepare in (("warm", timing.read_through), ("cold", timing.drop_from_cache)):
        loads = {
            f"load {cache}: {name}": Trial(
                partial(load, setup.folder / files), partial(prepare, setup.folder / files)
            )
            for name, (load, files) in loaders.items()
        }
        if cache == "warm":
            loads["load warm: One memcpy"] = Trial(partial(np.copyto, flat.copy(), flat))
        results |= timing.interleaved(loads, setup.rounds)
    return results | _stall(job, flat, setup) | _memory(job, setup) | _commands(setup)


def _stall(job: Any, flat: Any, setup: Setup) -> Results:
    copy, theirs = flat.copy(), setup.folder / "Paddle"
    with (
        job.checkpointer(setup.folder / "first") as first,
        job.checkpointer(setup.folder / "later") as later,
    ):
        start = partial(later.save_async, "latest", step=1)
        trials = {
            "stall: One memcpy": Trial(partial(np.copyto, copy, flat)),
            "stall: ppckpt save_async, first call": Trial(
                partial(first.save_async, "latest", step=1), after=first.close
            ),
            "stall: ppckpt save_async, later calls": Trial(start, after=later.wait),
            "stall: ppckpt save_async, after a save": Trial(
                start, partial(later.save, "latest", step=1), later.wait
            ),
            "stall: Paddle, without fsync": Trial(
                partial(job.paddle_save, theirs / "latest"), partial(emptied, theirs)
            ),
        }
        return timing.interleaved(trials, setup.rounds)


def _memory(job: Any, setup: Setup) -> Results:
    theirs = setup.folder / "Paddle/latest"
    with job.checkpointer(setup.folder / "later") as checkpointer:
        actions = {
            "ppckpt save": partial(checkpointer.save, "latest", step=1),
            "ppckpt restore": checkpointer.restore,
            "ppckpt restore of Paddle's files": partial(checkpointer.restore, theirs),
            "ppckpt save_async": lambda: checkpointer.save_async("latest", step=1).result(),
            "Paddle save": partial(job.paddle_save, theirs),
            "Paddle load": partial(job.paddle_load, theirs),
        }
        return {
            f"memory: {name}, MB": [timing.extra_memory_mb(act)] for name, act in actions.items()
        }


def _commands(setup: Setup) -> Results:
    run_folder = str(setup.folder / SAVE_MODEL)
    commands = {
        "command: ppckpt --help": ["-m", "ppckpt", "--help"],
        "command: ppckpt ls": ["-m", "ppckpt", "ls", run_folder],
        "command: ppckpt inspect": ["-m", "ppckpt", "inspect", run_folder],
        "command: import numpy": ["-c", "import numpy"],
    }
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    trials = {
        name: Trial(partial(run, [sys.executable, *words])) for name, words in commands.items()
    }
    return timing.interleaved(trials, setup.rounds)


def _torch_peer(python: str, shapes: list[Any]) -> Callable[[str, Path], None] | None:
    if subprocess.run([python, "-c", "import torch"], capture_output=True).returncode:
        print(f"{python} has no PyTorch, so that peer is left out.", file=sys.stderr)
        return None
    command = [python, str(Path(__file__).with_name("torch_peer.py"))]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(message: Any) -> None:
        print(json.dumps(message), file=peer.stdin, flush=True)
        if not (peer.stdout and peer.stdout.readline()):
            raise RuntimeError("The PyTorch peer ended.")

    send(shapes)
    return lambda action, folder: send([action, str(folder)])
