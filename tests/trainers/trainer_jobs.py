"""Runs `train_language_model.py` in children that are forked once the library is imported."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import types
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import forked_python
import ranks_launcher

import ppckpt

LIBRARY = os.getenv("PPCKPT_TRAINER_LIBRARY", "")
IS_FORMERS = LIBRARY == "paddleformers"
IS_NLP_2 = LIBRARY == "paddlenlp" and version(LIBRARY).startswith("2.")
SCRIPT = str(Path(__file__).with_name("train_language_model.py"))


@dataclass
class Done:
    status: int
    log: str
    results: list  # Of each rank that got to the end.

    @property
    def result(self):
        assert self.status == 0, self.log[-5000:]
        return self.results[0]


def import_library():
    for module in ("trainer", "peft", "transformers.llama.modeling"):
        importlib.import_module(f"{LIBRARY}.{module}")
    importlib.import_module(f"{LIBRARY}.trainer").Trainer  # noqa: B018  It is imported lazily.
    importlib.import_module("ppckpt.hooks.paddlenlp")
    shims = importlib.import_module("ranks.cpu_shims")
    shims.groups()
    shims.distributed_checkpoint()
    if IS_FORMERS:
        _fit_formers_to_this_machine()
    gc.freeze()


def _fit_formers_to_this_machine():
    import paddle

    # Where gradients accumulate, the Trainer calls this, and on the CPU it raises.
    paddle.device.synchronize = lambda device=None: None
    # The SFT trainer's package would import the whole command line, with its audio libraries.
    package = types.ModuleType("paddleformers.cli.train.sft")
    package.__path__ = [str(Path(sys.modules[LIBRARY].__file__).parent / "cli/train/sft")]
    sys.modules[package.__name__] = package


def words(options):
    return [SCRIPT, LIBRARY, json.dumps(options)]


def run(folder, options, *, ranks=1, hooked=True, **keys):
    """Run the script in a folder, with the hooks in force as `ppckpt run` would put them."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in (*folder.glob("result-*.json"), *folder.glob("log/*")):
        old.unlink()
    command, environment = words(options), dict(os.environ)
    if ranks > 1:
        launcher = ["shared", f"--nproc_per_node={ranks}", "--host=127.0.0.1", "--log_dir=log"]
        command = [ranks_launcher.__file__, *launcher, *command]
        environment |= ranks_launcher.GLOO
    request = forked_python.Request(command, str(folder), environment, new_session=True)
    log = folder / "job.log"
    child = multiprocessing.get_context("fork").Process(
        target=_be_the_job, args=(request, log, keys if hooked else None)
    )
    child.start()
    child.join(180)
    child.terminate()
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("result-*.json"))]
    logs = [log, *sorted(folder.glob("log/workerlog.*"))[1:]]
    return Done(child.exitcode, "".join(file.read_text() for file in logs), results)


def _be_the_job(request, log, keys):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
    forked_python.become(request, [os.open(os.devnull, os.O_RDONLY), output, output])
    importlib.import_module(f"{LIBRARY}.utils.log").logger.handler.stream = sys.stderr
    # Importing the library has made Paddle remember that there is one rank.
    sys.modules["paddle.distributed.parallel"]._global_parallel_env = None
    if keys is not None:
        ppckpt.hook_trainers(**keys)
    forked_python.execute(request.arguments)
