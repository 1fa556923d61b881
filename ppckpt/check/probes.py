"""Wraps the functions of Paddle that make a training step, and records each step.

A probe only reads. It draws no random number, and keeps no tensor past the update.
"""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import paddle

from ppckpt.check.recorder import Recorder
from ppckpt.check.records import Update
from ppckpt.processes import at_fork

if TYPE_CHECKING:
    from ppckpt.check.readings import Forward, Subject


class Probes(threading.local):
    """The wrappers round Paddle's functions. Each thread collects its own forward passes."""

    def __init__(self, recorder: Recorder, jobs: list[Any]) -> None:
        self._recorder = recorder
        self._jobs = jobs  # Those that ppckpt was asked to start, whose models give the names.
        self._depth = 0  # Of Layers that call Layers.
        self._is_paused = False
        self._forward: Forward | None = None

    def install(self) -> None:
        _wrap(paddle.nn.Layer, "__call__", self._call_layer)
        self._watch_optimizers(paddle.optimizer.Optimizer)
        paddle.optimizer.Optimizer.__init_subclass__ = classmethod(
            lambda kind, **options: self._watch_optimizers(kind)
        )
        _wrap(paddle.static.Executor, "run", self._run_program)
        _wrap(paddle.io.DataLoader, "__iter__", self._begin_epoch)
        at_fork(after_in_child=lambda: setattr(self, "_is_paused", True))  # A loader's worker.

    def _watch_optimizers(self, kind: Any) -> None:
        """Wrap a class and those below it. Some, such as AdamW, never call their base's code."""
        for name in vars(kind).keys() & {"step", "minimize"}:
            _wrap(kind, name, self._step_optimizer)
        for subclass in kind.__subclasses__():
            self._watch_optimizers(subclass)

    def _begin_epoch(self, begin: Any, loader: Any) -> Any:
        if not self._is_paused and paddle.is_grad_enabled():
            is_stream = isinstance(loader.dataset, paddle.io.IterableDataset)
            with contextlib.suppress(TypeError):  # A sampler need not have a length either.
                self._recorder.on_epoch(None if is_stream else len(loader))
        return begin(loader)

    def _call_layer(self, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or not (paddle.in_dynamic_mode() and paddle.is_grad_enabled()):
            return call(layer, *args, **kwargs)
        if self._depth == 0:
            with self._probing():
                self._forward = self._forward or self._begin_forward()
                self._forward.add_inputs(layer, [args, kwargs])
        self._depth += 1
        try:
            result = call(layer, *args, **kwargs)
        finally:
            self._depth -= 1
        if self._forward and self._forward.is_detailed:
            with self._probing():
                self._forward.outputs[layer] = _readings().digest_of_data(result)
        return result

    def _step_optimizer(self, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or not paddle.in_dynamic_mode():
            return step(optimizer, *args, **kwargs)
        with self._probing():
            forward = self._forward or self._begin_forward()
            subject = _readings().DygraphSubject(optimizer, self._jobs)
        with self._recording(optimizer, subject, forward):
            return step(optimizer, *args, **kwargs)

    def _run_program(
        self, run: Any, executor: Any, program: Any = None, feed: Any = None, *args: Any, **kw: Any
    ) -> Any:
        real = None if self._is_paused else _readings().training_program(program)
        if real is None:
            return run(executor, program, feed, *args, **kw)
        scope = kw.get("scope") or paddle.static.global_scope()
        with self._probing():
            forward, subject = self._begin_forward(), _readings().StaticSubject(real, scope)
            forward.batch, forward.passes = _readings().digest_of_data(feed), 1
        with self._recording(real, subject, forward):
            return run(executor, program, feed, *args, **kw)

    @contextlib.contextmanager
    def _recording(self, owner: Any, subject: "Subject", forward: "Forward") -> Iterator[None]:
        """Record the update that the block makes."""
        update = Update(batch=forward.batch, passes=forward.passes)
        with self._probing():
            self._recorder.before_update()
            if is_detailed := self._recorder.wants_details:
                update.weights_before, update.sample_before = subject.trained_weights()
                update.optimizer_before = subject.slots()
                forward.explain(update, subject.layer_names)
        self._is_paused = True  # One optimizer may call another.
        try:
            yield
        finally:
            self._is_paused, self._forward = False, None
        with self._probing():
            update.rate = subject.rates()
            if is_detailed:
                update.weights, update.sample = subject.trained_weights()
                update.weights |= subject.other_weights()
                update.optimizer, update.extras = subject.slots(), _readings().extras(self._jobs)
            self._recorder.after_update(id(owner), update)

    @contextlib.contextmanager
    def _probing(self) -> Iterator[None]:
        """A probe's own failure must not pass for the job's, nor be swallowed by it."""
        self._is_paused = True
        try:
            yield
        except Exception:
            self._recorder.note("probe_error", traceback.format_exc())
            self._recorder.halt()
        finally:
            self._is_paused = False

    def _begin_forward(self) -> "Forward":
        return _readings().Forward(self._jobs, is_detailed=self._recorder.wants_details)


def _readings() -> Any:
    """Import it at first use: the `import paddle` that installs the probes may be the runtime's."""
    from ppckpt.check import readings

    return readings


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = vars(kind)[name]
    if not callable(original) or getattr(original, "is_probed", False):
        return

    @functools.wraps(original)
    def probed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(probed)["is_probed"] = True
    setattr(kind, name, probed)
