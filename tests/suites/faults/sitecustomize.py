"""Stops a trainer from inside, at the moment that STOP names. It is a user's sitecustomize too.

STOP is "SIGTERM step 3", for this process's third step, or "SIGKILL save latest.pdparams", for the
moment before that file is put in place. Each step appends a byte to the file STEPS.
"""

import os
import signal
import sys
import time

import psutil
import wrapt
from cpu_scaler import on_a_gpu

STOP = os.getenv("STOP", "").split()
LEADS = os.getenv("PADDLE_TRAINER_ID", "0") == "0"
steps = 0


def stop():
    if STOP[0] == "SIGTERM-to-run":  # To `ppckpt run` alone, which is above this process.
        above = psutil.Process().parents()
        next(each for each in above if each.cmdline()[1:4] == ["-m", "ppckpt", "run"]).terminate()
        time.sleep(1)
    elif STOP[0] == "SIGTERM" and "PADDLE_TRAINER_ID" not in os.environ:
        os.killpg(0, signal.SIGTERM)  # As a scheduler does: the loader's workers get it too.
    else:
        os.kill(os.getpid(), getattr(signal, STOP[0]))


def on_step(*arguments):
    global steps
    steps += 1
    if LEADS:
        with open(os.environ["STEPS"], "a") as file:
            file.write(".")
    # On several ranks only the last is stopped, and the others must follow.
    last = int(os.getenv("PADDLE_TRAINER_ID", 0)) == int(os.getenv("PADDLE_TRAINERS_NUM", 1)) - 1
    if STOP[1:] == ["step", str(steps)] and last:
        stop()


def on_event(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(STOP[2]):
        stop()


@wrapt.when_imported("paddle")
def count_steps(paddle):
    backward, run = paddle.Tensor.backward, paddle.static.Executor.run

    def counted_backward(*args, **kwargs):
        on_step()
        return backward(*args, **kwargs)

    def counted_run(*args, **kwargs):
        if "feed" in kwargs and sys._getframe(1).f_locals.get("mode") == "train":
            on_step()
        return run(*args, **kwargs)

    paddle.Tensor.backward, paddle.static.Executor.run = counted_backward, counted_run
    paddle.amp.grad_scaler._dygraph_tracer = on_a_gpu
    paddle.distributed.ParallelEnv._device_id = 0  # CPU ranks lack it, and PaddleClas reads it.
    if "PPCKPT_RUN" not in os.environ:  # Unaided, the static trainer needs CUDA.
        paddle.device.cuda.max_memory_reserved = paddle.device.cuda.max_memory_allocated = int


if STOP[1:2] == ["save"]:
    sys.addaudithook(on_event)


@wrapt.when_imported("ppdet.engine.trainer")
def score_by_weights(module):
    """With BEST naming a file of weights, those score 0.9 and any others 0.1."""
    if "BEST" not in os.environ:
        return
    evaluate, best = module.Trainer._eval_with_loader, module.paddle.load(os.environ["BEST"])

    def evaluate_weights(trainer, loader):
        weights = trainer.model.state_dict()
        score = 0.9 if all((best[key] == weights[key]).all() for key in best) else 0.1
        trainer._metrics[0].get_results = lambda: {"bbox": [score]}
        evaluate(trainer, loader)

    module.Trainer._eval_with_loader = evaluate_weights
