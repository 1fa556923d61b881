"""`Loop`, which makes a training loop of one's own stop at any moment and resume exactly."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

from ppckpt.data.arguments import whole_number
from ppckpt.errors import ConfigError
from ppckpt.runs.checkpoint import Checkpoint
from ppckpt.storage import PathLike
from ppckpt.tensors.pieces import Shard

if TYPE_CHECKING:
    from ppckpt.own_loop import OwnLoop

logger = logging.getLogger("ppckpt")

Batch = TypeVar("Batch")


class Loop:
    """Owns a run's position, seeds, saves, signals, best score and VisualDL log.

        with ppckpt.Loop(config, model, optimizer) as loop:  # Resumes, if there is a run.
            for epoch in loop.epochs(10):
                for x, y in loop.batches(loader):
                    ...
                loop.score({"acc": evaluate()})

    It follows the config's `Global` keys, of which `auto_resume` and `check_finite` are on unless
    the config turns them off. The other arguments are `Checkpointer`'s. Under the launcher, every
    rank makes the same calls.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        model: Any,
        optimizer: Any = None,
        *,
        extras: Mapping[str, Any] | None = None,
        shards: Mapping[str, Shard] | None = None,
    ) -> None:
        from ppckpt.own_loop import OwnLoop  # It imports Paddle.

        self._run = OwnLoop(config, model, optimizer, extras, shards)
        self._is_open = self._was_entered = False
        self._in_epochs = False  # Whether `epochs` has yielded an epoch that has not ended.
        self._in_step = False  # Whether `batches` has yielded a batch whose step has not ended.
        self._pass_is_over = False
        self._has_batches = False  # Whether the program has called `batches`.
        self._resumed_with_no_batch = False  # In this epoch, since the checkpoint had them all.
        self._rolled_back = False  # The code that followed `roll_back` has still to be undone.

    def __enter__(self) -> Loop:
        if self._was_entered:
            raise ConfigError("A Loop is entered once. To resume again, make another.")
        self._was_entered = True
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._run).begin()
            on_failure.pop_all()
        self._is_open = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        if error is not None:
            if self._resumed_with_no_batch and isinstance(error, NameError | ZeroDivisionError):
                logger.error(
                    "This job resumed after its epoch's last batch, so the loop over batches had "
                    "none left. The code after that loop must not rely on a variable that only "
                    "its body sets. Give that a value before the loop, and start the job again."
                )
            self._run.__exit__(kind, error, traceback)
            return
        with self._run:
            self._save_what_is_left()
            # A signal in the last step would otherwise end the process, with no status to act on.
            self._run.stop_if_signalled()

    @property
    def step(self) -> int:
        """How many batches have been trained on over all epochs, the present one included."""
        return self._run.step

    @property
    def best(self) -> dict[str, float]:
        """The scores of `best_accuracy`, with `best_epoch`. It is empty until there is one."""
        return dict(self._run.best.scores)

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """Yield the epochs that are left of `count`, or of `Global.epoch_num`, counted from 1.

        The end of each saves `latest`, and `best_accuracy` and `iter_epoch_N` if they are due.
        """
        run = self._open_run("epochs")
        if count is None and run.settings.epoch_num is None:
            raise ConfigError("Pass epochs() the number of epochs, or set Global.epoch_num.")
        count = run.settings.epoch_num if count is None else count
        return self._epochs(whole_number("count", count, least=0))

    def batches(self, loader: Iterable[Batch], *, steps: int | None = None) -> Iterator[Batch]:
        """Yield the batches that are left of this epoch. Between two, it saves if that is due.

        Outside `epochs`, each call is an epoch. With `steps`, it goes through the loader as often
        as it takes to reach that step, and then saves `latest`.
        """
        self._open_run("batches")
        self._has_batches = True
        if steps is None:
            return self._one_pass(loader)
        if self._in_epochs:
            raise ConfigError("batches(steps=...) takes the place of epochs(). Use one of them.")
        return self._until_step(loader, whole_number("steps", steps, least=0))

    def score(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Report an evaluation. The end of this step or epoch then saves `latest`, and the best.

        `Global.main_indicator` names the metric that ranks. Rank 0's scores count.
        """
        run = self._open_run("score")
        if not self._rolled_back:
            run.score(metrics)

    def log(self, scalars: Mapping[str, SupportsFloat]) -> None:
        """Add a point at this step to each named VisualDL curve, if `Global.use_visualdl` is on."""
        run = self._open_run("log")
        if not self._rolled_back:
            run.curves.add(run.step, scalars)

    def roll_back(self, checkpoint: PathLike | None = None, *, skip: int = 0) -> Checkpoint:
        """Return to the last checkpoint, or the one named, and leave out the next `skip` batches.

        The loops go on from there, and what the rest of this step changes is undone. The decision
        is saved as `latest`, so a restart keeps it.
        """
        run = self._open_run("roll_back")
        restored = run.roll_back(checkpoint, whole_number("skip", skip, least=0))
        self._rolled_back = True
        return restored

    def _open_run(self, method: str) -> OwnLoop:
        if not self._is_open:
            raise ConfigError(f"Call {method}() inside `with ppckpt.Loop(...) as loop:`.")
        return self._run

    def _epochs(self, count: int) -> Iterator[int]:
        run = self._run
        self._end_what_was_left()
        run.warn_if_finished(run.epoch >= count, f"epoch {run.epoch} of {count}")
        try:
            while run.epoch < count:
                self._in_epochs = True
                run.begin_epoch()
                yield run.epoch + 1
                if not self._has_batches:
                    run.warn(
                        "This epoch did not take its batches from the Loop, so no step was "
                        "counted, and nothing can be saved in mid-epoch. Write `for batch in "
                        "loop.batches(loader)`."
                    )
                if self._rolled_back:
                    self._undo_since_rollback()
                else:
                    self._finish_epoch(may_stop=run.epoch + 1 < count)
        finally:
            self._in_epochs = False

    def _one_pass(self, loader: Any) -> Iterator[Any]:
        if not self._in_epochs:
            self._end_what_was_left()
            if self._run.epoch:
                self._run.warn(
                    "The program counts the epochs itself, and the Loop cannot shorten that count: "
                    "after a resume, `for epoch in range(N)` trains N epochs more. Write `for "
                    "epoch in loop.epochs(N)`, or `loop.batches(loader, steps=N)`."
                )
        elif self._rolled_back:
            return
        elif self._pass_is_over:
            raise ConfigError(
                "batches() has already gone through this epoch's data. It is for the training "
                "loader only: loop over an evaluation's loader directly."
            )
        elif self._in_step:
            self._end_step()
        yield from self._steps(loader)

    def _until_step(self, loader: Any, last_step: int) -> Iterator[Any]:
        run = self._run
        self._end_what_was_left()
        run.warn_if_finished(run.step >= last_step, f"step {run.step} of {last_step}")
        first_step = run.step
        while run.step < last_step:
            yield from self._steps(loader, last_step)
            if self._pass_is_over:
                if not run.batch:
                    raise ConfigError("The loader gives no batch. Lower its batch size.")
                self._pass_is_over = False
                run.end_epoch(run.epoch + 1)
        run.save_latest(has_trained=run.step > first_step)

    def _steps(self, loader: Any, last_step: int | None = None) -> Iterator[Any]:
        """Yield the rest of a pass. After a rollback, go on from there if the epoch allows it."""
        run = self._run
        while True:
            epoch, first_step, was_begun = run.epoch, run.step, bool(run.batch)
            with contextlib.closing(run.pass_over(loader, self._in_epochs)) as steps:
                for batch in steps:
                    self._in_step = True
                    yield batch
                    if run.rollback_has_failed:
                        raise ConfigError(
                            "The loop cannot go on, because roll_back failed after it had stopped "
                            "the loader. Roll back to another checkpoint, or start the job again."
                        )
                    self._in_step = False
                    if self._rolled_back:
                        break
                    if run.step == last_step:
                        run.end_step()
                        return
                else:
                    self._pass_is_over = True
                    self._resumed_with_no_batch = was_begun and run.step == first_step
                    return
            if self._in_epochs and not run.can_go_on_in(epoch):
                return
            self._undo_since_rollback()
            if last_step is not None and run.step >= last_step:
                return

    def _end_step(self) -> None:
        """End a step that a `break` has left."""
        self._in_step = False
        self._run.stop_loading()
        self._run.end_step()

    def _finish_epoch(self, *, may_stop: bool) -> None:
        self._run.finish_epoch(after_break=self._in_step, may_stop=may_stop)
        self._in_step = self._pass_is_over = self._resumed_with_no_batch = False

    def _undo_since_rollback(self) -> None:
        self._run.return_to_last_checkpoint()
        self._rolled_back = self._in_step = self._pass_is_over = False

    def _end_what_was_left(self) -> None:
        """End the step or the epoch that an earlier loop was left in."""
        if self._rolled_back:
            self._undo_since_rollback()
        elif self._pass_is_over:
            self._finish_epoch(may_stop=True)
        elif self._in_step:
            self._end_step()

    def _save_what_is_left(self) -> None:
        run = self._run
        if self._rolled_back:
            return
        if self._pass_is_over:
            self._finish_epoch(may_stop=False)
        elif self._in_step and run.batch_is_untrained():
            logger.warning(
                "The loop was left in step %d before the optimizer had its batch, so nothing is "
                "saved since the last checkpoint. Break after the step, or use batches(steps=...).",
                run.step,
            )
        else:
            run.stop_loading()
            run.save_latest(has_trained=self._in_step, after_break=self._in_step)
