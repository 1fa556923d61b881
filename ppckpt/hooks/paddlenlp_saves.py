"""Lets a Trainer write its `checkpoint-N` into a staging folder, and commits that."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

from ppckpt import run_events
from ppckpt.concurrency import run_jobs
from ppckpt.config import Settings
from ppckpt.errors import ConfigError
from ppckpt.formats.pickles.encoder import encode
from ppckpt.formats.pickles.indexed import PickleFile, write_indexed
from ppckpt.load.plan import read_state
from ppckpt.projects.folder_manifest import Checksums
from ppckpt.projects.saved import as_scores
from ppckpt.projects.trainer_folders import walk
from ppckpt.runs import commit, copying, trainer_replicas
from ppckpt.runs.checkpoint import writing
from ppckpt.runs.trainer_run import TrainerRun, seal
from ppckpt.runtime import agreement, ranks, trainers
from ppckpt.runtime.live import plain_value
from ppckpt.save.mirror import Mirror, mirror_of
from ppckpt.save.optimizers import with_tagged_tensors
from ppckpt.session import keep_of
from ppckpt.storage import Location, locate

logger = logging.getLogger("ppckpt")

T = TypeVar("T")

_RANK_STATE = ".ppckpt-rank{}.pkl"
_ABSENT = object()


@contextlib.contextmanager
def attributes_replaced(owner: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """For a while, give other values to those of these attributes that the owner has."""
    own = {name: vars(owner).get(name, _ABSENT) for name in values if hasattr(owner, name)}
    vars(owner).update({name: values[name] for name in own})
    try:
        yield
    finally:
        for name, value in own.items():
            if value is _ABSENT:  # Its class has it.
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


class Saves(contextlib.ExitStack):
    """The checkpoints of one call of `train`. Every rank must make each call."""

    def __init__(self, trainer: Any, module: ModuleType, settings: Settings) -> None:
        super().__init__()
        self.ranks = ranks.current()
        self.directory = locate(os.path.abspath(trainer.args.output_dir))
        self._trainer, self._module = trainer, module
        self._timeout = settings.rank_timeout
        self._mirror: Mirror | None = None  # Only rank 0 has it.
        keep = keep_of(settings)

        def open_run() -> None:
            self._run = TrainerRun(self.directory, keep)
            self.callback(self._run.close)
            if settings.mirror_dir:
                target, limit = locate(settings.mirror_dir), settings.mirror_timeout
                self._mirror = mirror_of(self.directory, target, keep, limit, trainer_replicas)

        self._on_rank0(open_run)
        if settings.mirror_dir:
            self.push(functools.partial(self._wait_if_stopping, settings.mirror_timeout))
        agreement.check_shared(self.directory, self.ranks, self._timeout)
        if self._without_async_saves():
            logger.warning(
                "A checkpoint is committed only when it is whole, so training now waits for the "
                "Trainer's asynchronous saves."
            )

    def choose(self, path: str | None, auto_resume: bool) -> str | None:
        """Return the verified folder to resume from, or None for a fresh start."""

        def choose() -> str | None:
            given = locate(path) if path else None
            if self._fetch_from_mirror(given, auto_resume):
                folder = self._run.choose(None, auto_resume=True)
            else:
                folder = self._run.choose(given, auto_resume)
            return folder.path if folder else None

        return self._on_rank0(choose)

    def find_best(self, candidates: list[Location], score: Any) -> str | None:
        """Return the first of these folders that is sound, and was the best with this score."""
        return self._on_rank0(lambda: self._run.find_best(candidates, score))

    def rank_state_in(self, folder: Location) -> Any:
        """Return what this rank saved, or for a rank that is new, what rank 0 did."""
        own = (folder / _RANK_STATE.format(self.ranks.rank)).open_if_present()
        return read_state(PickleFile(own or (folder / _RANK_STATE.format(0)).open()).value)

    def save(
        self,
        step: int,
        write: Callable[[], None],
        metrics: Mapping[str, Any],
        position: Mapping[str, Any],
        rank_state: Any,
    ) -> str:
        """Commit the folder that the Trainer's `write` makes, and return its name."""
        name = f"checkpoint-{step}"
        with contextlib.ExitStack() as transaction:
            changes: list[commit.Change] = []

            def begin() -> str:
                changes.append(transaction.enter_context(copying.changing(self.directory)))
                return changes[0].staging.path

            staging = locate(self._on_rank0(begin))
            self._on_all(lambda: self._stage(write, staging, name, rank_state))
            files = self._seal(staging)

            def finish() -> None:
                self._add(changes[0], name, files, as_scores(metrics), position)
                transaction.close()
                self._run.note_committed(name)
                run_events.report("saved", run=self.directory.path, step=step)
                logger.info("Committed %s, with checksums.", self.directory / name)
                if self._mirror:
                    self._mirror.request()

            self._on_rank0(finish)
        return name

    def _fetch_from_mirror(self, given: Location | None, auto_resume: bool) -> bool:
        """Fetch a newer folder if the job means to resume the newest, and say if there was one."""
        if self._mirror is None:
            return False
        if self._run.is_highest_step(given) if given else auto_resume:
            return self._mirror.fetch()
        if given:
            self._mirror.note_start(is_fresh=False)
        elif self._mirror.holds_a_run():  # A folder's name is its step, so none can be set aside.
            raise ConfigError(
                f"This job would start from scratch, and replace the run in its mirror "
                f"{self._mirror.target}. To go on with that run, use --auto-resume. For a new one, "
                "name another mirror_dir."
            )
        return False

    def _wait_if_stopping(self, limit: float, kind: object, error: object, trace: object) -> None:
        """After a signal all ranks wait for the mirror, or the launcher would kill rank 0.

        Otherwise rank 0 waits as it exits, so a mirror that is down costs the script no last step.
        """

        def wait() -> None:
            if self._mirror:
                self._mirror.wait()

        if isinstance(error, SystemExit):
            agreement.together(self.ranks, wait, timeout=limit + self._timeout)

    def _stage(self, write: Callable[[], None], staging: Location, name: str, state: Any) -> None:
        trainer, folder = self._trainer, staging / name
        final_path = os.path.join(trainer.args.output_dir, name)
        options = {
            "output_dir": staging.path,
            "output_signal_dir": staging.path,
            "save_total_limit": None,
            **self._without_async_saves(),
        }
        with writing(self.directory / name):
            folder.storage.make_dirs(folder.path)
            try:
                with attributes_replaced(trainer.args, options):
                    write()
            finally:
                is_best = trainer.state.best_model_checkpoint == os.path.join(staging.path, name)
                if is_best:
                    trainer.state.best_model_checkpoint = final_path
            if trainer.args.should_save:
                self._write_without_staging_path(folder, is_best)
            encoded = encode(with_tagged_tensors(state), "The callbacks", convert=plain_value)
            file = folder / _RANK_STATE.format(self.ranks.rank)
            file.storage.write(file.path, lambda out: write_indexed(out, encoded, staging.name))

    def _without_async_saves(self) -> dict[str, Any]:
        """Return the arguments with which the Trainer's save is over when it returns."""
        args, changed = self._trainer.args, dict[str, Any]()
        if getattr(args, "use_async_save", False):
            changed["use_async_save"] = False
        options = getattr(args, "unified_checkpoint_config", None) or ()
        if "async_save" in options:
            options = options.replace(",", " ").split() if isinstance(options, str) else options
            changed["unified_checkpoint_config"] = [o for o in options if o != "async_save"]
        return changed

    def _write_without_staging_path(self, folder: Location, is_best: bool) -> None:
        """Write the two files again in which the Trainer has stored where it was saving."""
        state = self._trainer.state
        arguments_file = folder / self._module.TRAINING_ARGS_NAME
        if arguments_file.is_file():
            trainers.save(self._trainer.args, arguments_file.path)
        state_file = folder / self._module.TRAINER_STATE_NAME
        if is_best and state_file.is_file():
            save_state = state.save_to_json if state_file.name.endswith(".json") else state.save
            save_state(state_file.path)

    def _seal(self, staging: Location) -> dict[str, Checksums]:
        """Sync and hash every staged file. The ranks share that work."""
        paths = self._on_rank0(lambda: [path for path, _ in walk(staging)])
        own: dict[str, Checksums] = {}

        def seal_one(path: str) -> None:
            own[path] = seal(staging / path)

        def seal_share() -> dict[str, Checksums]:
            share = paths[self.ranks.rank :: self.ranks.world_size]
            with writing(self.directory):
                run_jobs([functools.partial(seal_one, path) for path in share])
            return own

        sealed = {path: pair for share in self._on_all(seal_share) for path, pair in share.items()}
        return {path: Checksums(*sealed[path]) for path in paths}

    def _add(
        self,
        change: commit.Change,
        name: str,
        staged: Mapping[str, Checksums],
        scores: Mapping[str, float],
        position: Mapping[str, Any],
    ) -> None:
        start = f"{name}/"
        files = {p.removeprefix(start): sums for p, sums in staged.items() if p.startswith(start)}
        # A subclass may have written more into what it took for its output_dir.
        if others := [f"./{path}" for path in staged if not path.startswith(start)]:
            change.add_files(f"beside-{change.save_id}", others)
        best = self._trainer.state.best_model_checkpoint
        self._run.add_folder(change, name, files, scores, position, best and os.path.basename(best))

    def _on_all(self, step: Callable[[], T]) -> list[T]:
        return agreement.together(self.ranks, step, lambda result: result, self._timeout)[1]

    def _on_rank0(self, step: Callable[[], T]) -> T:
        results: list[Any] = self._on_all(lambda: step() if self.ranks.rank == 0 else None)
        return results[0]
