"""PaddleClas's static trainer. Its loop is in a script, found as it builds its Program.

The script's `main` is running by then, so no copy can take its place. Its own globals are replaced
instead, until its loop ends.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ppckpt import api
from ppckpt.hooks import keys, patching
from ppckpt.hooks.contract import Contract
from ppckpt.hooks.frames import Variables, trainers_frame
from ppckpt.hooks.loop import Loop
from ppckpt.hooks.paddleclas import in_trainers_log, loop_keys, our_keys
from ppckpt.projects import known
from ppckpt.runs.checkpoint import Checkpoint

_NAME = "PaddleClas's static trainer"

MAIN = Contract(
    variables="train_prog train_dataloader lr_scheduler optimizer best_top1_acc",
    globals="program init_model save_model",
    loops={"epoch_id": range},
    tested="523de10a",
)
RUN = Contract(
    arguments="dataloader epoch mode",
    variables="idx",
    globals="total_step paddle",
    tested="a615d1ed",
)


def hook_program(module: ModuleType) -> None:
    def build(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if patching.arguments_of(original, config, *args, **kwargs).arguments.get("is_train"):
            _hook_script(trainers_frame(), module, config)
        return original(config, *args, **kwargs)

    patching.wrap(module, "build", build)


def _hook_script(main: FrameType, program: Any, config: Any) -> None:
    folder = Path(config["Global"]["output_dir"], config["Arch"]["name"])
    ours = our_keys(config)
    if why := MAIN.unmet(main.f_code) or RUN.unmet(program.run):
        with in_trainers_log():
            keys.say_hooks_are_off(_NAME, why, ours, folder)
        return
    script = main.f_globals
    their_init_model = script["init_model"]
    until_the_end = contextlib.ExitStack()

    def init_model(section: Any, train_prog: Any, exe: Any) -> None:
        """Load only pretrained weights. A resume waits until AMP has cast the parameters."""
        if keys.will_resume(ours, folder):
            return
        if keys.loads_pretrained(ours):
            with in_trainers_log():
                api.init_model(keys.only_pretrained(ours), train_prog)
        else:
            no_resume = {**section, "checkpoints": None, "auto_resume": False}
            their_init_model(no_resume, train_prog, exe)

    def epochs(variables: Variables, count: int) -> Iterator[int]:
        is_tested = MAIN.is_tested(main.f_code) and RUN.is_tested(program.run)
        with until_the_end, in_trainers_log(), _StaticLoop(config, folder, is_tested) as loop:
            loop.resume(variables, program.run, script["save_model"])
            hooked_program = patching.Overlay(program, run=loop.run)
            with _replaced(script, program=hooked_program, save_model=loop.save_model):
                yield from loop.epochs(count)

    builtins = MAIN.loop_builtins(main.f_code, {"epoch_id": epochs})
    until_the_end.enter_context(_replaced(script, init_model=init_model, **builtins))


@contextlib.contextmanager
def _replaced(namespace: dict[str, Any], **values: Any) -> Iterator[None]:
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in values:
            del namespace[name]
        namespace.update(before)


class _StaticLoop(Loop):
    def __init__(self, config: Any, folder: Path, is_tested: bool) -> None:
        uses_dali = config["Global"].get("use_dali")
        super().__init__(
            _NAME,
            loop_keys(config),
            folder,
            known.static_trainer("ppcls"),
            all_ranks=True,
            is_tested=is_tested,
            no_steps="DALI reads its data in its own way" if uses_dali else None,
        )
        self.settings = dataclasses.replace(self.settings, config=config)

    def other_objects(self) -> Mapping[str, Any]:
        return self._variables.others()

    def states(self) -> dict[str, Any]:
        if not self.epoch:
            return {"global_step": self.step}
        return {"global_step": self.step, "epoch": self.epoch - 1}  # The trainer counts from 0.

    def resume(self, variables: Variables, run: Any, save_model: Any) -> None:
        self._variables, self._their_save_model = variables, save_model
        best = self.parts["best"] = variables.only("best_top1_acc")
        no_best_yet = best.state_dict()
        program, loader = variables.get("train_prog"), variables.get("train_dataloader")
        if self.start_trainer(program, None, {}, loader):
            self.commit()  # The saves that the checkpoint still owed.
            if not self.is_same_run:
                best.set_state_dict(no_best_yet)
            in_folder = self.best_in_folder("best_model")
            if in_folder and in_folder.metrics.get("metric", 0) > variables.get("best_top1_acc"):
                best.set_state_dict({"best_top1_acc": in_folder.metrics["metric"]})
        paddle = _with_memory_statistics(RUN.global_of(run, "paddle"))
        self._run = RUN.copy(run, total_step=self.step, paddle=paddle)

    def take_position(self, resumed: Checkpoint, length: int) -> None:
        self.epoch = 0 if resumed.epoch is None else resumed.epoch + 1
        self.step = self.epoch * length
        scheduler = self._variables.get("lr_scheduler")
        if self.step and getattr(scheduler, "last_epoch", None) == 0:  # The file lacks it.
            for _ in range(self.step):
                scheduler.step()
            self.announce(f"The scheduler is moved on to step {self.step}, to fit the epoch.")

    def epochs(self, count: int) -> Iterator[int]:
        self.warn_if_no_epoch_is_left(count, "Global.epochs")
        for epoch in range(self.epoch, count):
            yield epoch
            self.end_epoch(epoch + 1)
            self.commit()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `program.run`, which trains or evaluates for one epoch."""
        call = patching.arguments_of(self._run, *args, **kwargs)
        loader, epoch = call.arguments["dataloader"], call.arguments["epoch"]
        if call.arguments["mode"] != "train":
            accuracy = self._run(*args, **kwargs)
            self.score({"metric": accuracy})
            return accuracy
        if self.by_step:
            if self.enter(epoch, len(loader)) == len(loader):
                return None  # It cannot sum up an epoch of no batches.
            call.arguments["dataloader"] = lambda: self._batches(loader, epoch)
        return self._run(*call.args, **call.kwargs)

    def _batches(self, loader: Any, epoch: int) -> Iterator[Any]:
        RUN.variables_in(trainers_frame()).set_state_dict({"idx": self.batch})
        yield from self.batches(loader, epoch)

    def save_model(self, program: Any, model_path: str, epoch_id: Any, **options: Any) -> None:
        prefix = Path(model_path, str(epoch_id), options.get("prefix", "ppcls"))
        if program is self._variables.get("train_prog") and self.is_in_run(prefix, str(epoch_id)):
            self.ask(str(epoch_id))
        else:
            self._their_save_model(program, model_path, epoch_id, **options)


def _with_memory_statistics(paddle: Any) -> Any:
    """The trainer asks for CUDA's, for its log, which fails in a build without CUDA."""
    if paddle.is_compiled_with_cuda():
        return paddle
    cuda = patching.Overlay(paddle.device.cuda, max_memory_reserved=int, max_memory_allocated=int)
    return patching.Overlay(paddle, device=patching.Overlay(paddle.device, cuda=cuda))
