"""Sets up each Python that starts under `ppckpt check`."""

import dataclasses
import functools
import inspect
import logging
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import wrapt

from ppckpt.check.recorder import Recorder
from ppckpt.check.records import VARIABLE, Plan
from ppckpt.check.scratch import Scratch
from ppckpt.processes import at_fork


def install() -> None:
    """Turn the job's files aside now, and watch Paddle and ppckpt once the job imports them."""
    plan = Plan.read(os.environ[VARIABLE])

    def register_process() -> None:
        (plan.folder / f"{os.getpid()}.pid").touch()

    register_process()
    at_fork(after_in_child=register_process)
    recorder = Recorder(plan)
    scratch = Scratch(plan, recorder.note)
    scratch.install()
    _Hooks(recorder, scratch).install()


class _Hooks:
    """The wrappers round ppckpt's own functions. Each takes the arguments that wrapt gives."""

    def __init__(self, recorder: Recorder, scratch: Scratch) -> None:
        self._recorder, self._scratch = recorder, scratch
        self._jobs: list[Any] = []  # Those that were started in order to be trained.
        self._directories: set[str] = set()  # Where they were started.

    def install(self) -> None:
        wrappers = {
            "sessions:_directory_of": self._result_in_scratch,
            "sessions:new_session": self._directory_in_scratch,
            "sessions:binding_for_save": self._directory_in_scratch,
            "session:Session.__init__": self._open_session,
            "session:Session.start": self._start,
            "session:Session.save": self._save,
            "session:Session.save_async": self._save_async,
            "training.schedule:SaveSchedule.due_after_step": self._due_after_step,
            "loop_base:BaseLoop.enter": self._enter_epoch,
            "hooks.folders:local_folder": self._trainers_folder,
            "hooks.paddlenlp_saves:Saves.__init__": self._open_saves,
            "hooks.paddlenlp_saves:Saves.choose": self._choose_folder,
            "hooks.paddlenlp_loop:TrainerLoop.epochs": self._start_trainer,
            "hooks.paddlenlp_loop:TrainerLoop.save": self._save_folder,
        }
        for target, wrapper in wrappers.items():
            module, name = target.split(":")
            wrap = functools.partial(wrapt.wrap_function_wrapper, name=name, wrapper=wrapper)
            wrapt.register_post_import_hook(wrap, f"ppckpt.{module}")
        wrapt.register_post_import_hook(self._watch_paddle, "paddle")
        # A handler would take the place of the one that prints for a job with no logging set up.
        logging.getLogger("ppckpt").addFilter(self._note_warning)

    def _watch_paddle(self, paddle: ModuleType) -> None:
        from ppckpt.check.probes import Probes

        Probes(self._recorder, self._jobs).install()

    def _note_warning(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            self._recorder.note("warnings", self._recorder.plan.as_given(record.getMessage()))
        return True

    def _in_scratch(self, location: Any) -> Any:
        from ppckpt.storage import locate

        return location and locate(self._scratch.claim(location))

    def _result_in_scratch(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self._in_scratch(function(*args, **kwargs))

    def _directory_in_scratch(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(function).bind(*args, **kwargs)
        call.arguments["directory"] = self._in_scratch(call.arguments.get("directory"))
        return function(*call.args, **call.kwargs)

    def _open_session(self, init: Any, session: Any, args: Any, kwargs: Any) -> None:
        call = _bound_without_mirror(init, args, kwargs)
        self._directory_in_scratch(init, session, call.args, call.kwargs)

    def _open_saves(self, init: Any, _: Any, args: Any, kwargs: Any) -> None:
        call = _bound_without_mirror(init, args, kwargs)
        init(*call.args, **call.kwargs)

    def _trainers_folder(self, local_folder: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """A hooked trainer gets the stand-in itself, since native code writes its exports."""
        if not isinstance(args[0], str | os.PathLike):
            return local_folder(*args, **kwargs)
        folder = self._scratch.claim(args[0])
        os.makedirs(folder, exist_ok=True)
        return folder

    def _start(self, start: Any, session: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(start).bind(*args, **kwargs)
        job, source = call.arguments["job"], call.arguments["source"]
        if source.checkpoints and (own := self._scratch.own_checkpoint(source.checkpoints)):
            source = dataclasses.replace(source, checkpoints=own)
        if job.trains and not self._recorder.updates:
            source = self._source_of_first_start(source, session.directory)
        call.arguments["source"] = source
        checkpoint = start(*call.args, **call.kwargs)
        if job.trains or source.auto_resume:
            self._jobs[:] = [each for each in self._jobs if each.model is not job.model] + [job]
            self._directories.add(str(session.directory))
            self._recorder.note("has_started")
        if checkpoint:
            self._recorder.note("has_resumed")
        return checkpoint

    def _source_of_first_start(self, source: Any, directory: Any) -> Any:
        """Make a resumed job take the newest checkpoint, whatever its config says."""
        plan = self._recorder.plan
        if source.auto_resume and not source.checkpoints:
            return source
        if not plan.resumes:
            self._recorder.note("needs_auto_resume")
            return source
        if directory and os.path.isdir(directory.path) and os.listdir(directory.path):
            return dataclasses.replace(source, checkpoints=None, auto_resume=True)
        return dataclasses.replace(source, checkpoints=plan.saved_in)

    def _save(self, save: Any, session: Any, args: Any, kwargs: Any) -> Any:
        checkpoint = save(*args, **kwargs)
        self._note_save(session, args[0], checkpoint)
        return checkpoint

    def _save_async(self, save: Any, session: Any, args: Any, kwargs: Any) -> Any:
        saving = save(*args, **kwargs)
        if saving.exception() is None:  # This waits for it.
            self._note_save(session, args[0], saving.result())
        return saving

    def _note_save(self, session: Any, job: Any, checkpoint: Any) -> None:
        directory = session.directory.path
        is_export = not job.trains and self._directories and directory not in self._directories
        if not is_export:
            name = checkpoint.path.removeprefix(f"{directory}/")
            self._recorder.on_save(directory, name, checkpoint.step, checkpoint.epoch)

    def _choose_folder(self, choose: Any, saves: Any, args: Any, kwargs: Any) -> Any:
        """Make a Trainer that resumes take the newest checkpoint, whatever its script passes."""
        path, auto_resume = args
        if self._recorder.plan.resumes:
            return choose(None, True)
        if path or not auto_resume:
            self._recorder.note("needs_auto_resume")
        return choose(path, auto_resume)

    def _start_trainer(self, epochs: Any, loop: Any, args: Any, kwargs: Any) -> Any:
        self._jobs[:] = [SimpleNamespace(model=loop.trainer.model, extras={})]
        self._recorder.note("has_started")
        if loop.resumed:
            self._recorder.note("has_resumed")
        self._recorder.on_epoch(loop.updates_in_epoch, is_certain=True)
        return epochs(*args, **kwargs)

    def _save_folder(self, save: Any, loop: Any, args: Any, kwargs: Any) -> Any:
        name, state = save(*args, **kwargs), loop.trainer.state
        self._recorder.on_save(loop.saves.directory.path, name, state.global_step, int(state.epoch))
        return name

    def _due_after_step(self, due: Any, _: Any, args: Any, kwargs: Any) -> bool:
        is_due = due(*args, **kwargs)
        return self._recorder.forces_save(int(args[0] if args else kwargs["step"])) or is_due

    def _enter_epoch(self, enter: Any, _: Any, args: Any, kwargs: Any) -> Any:
        length = inspect.signature(enter).bind(*args, **kwargs).arguments["length"]
        self._recorder.on_epoch(length, is_certain=True)
        return enter(*args, **kwargs)


def _bound_without_mirror(init: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """The mirror belongs to the user's run, so it is neither read nor written."""
    call = inspect.signature(init).bind(*args, **kwargs)
    call.arguments["settings"] = dataclasses.replace(call.arguments["settings"], mirror_dir=None)
    return call
