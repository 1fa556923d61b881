"""In place of fast-reid's PartialFC checkpointers, for a port to Paddle."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

from ppckpt import api
from ppckpt.api import load_pretrained
from ppckpt.compat import _calls, _fastreid_names, _ranks
from ppckpt.errors import CheckpointError, ConfigError, MismatchError, some_of
from ppckpt.projects import layouts
from ppckpt.runs.lookup import list_checkpoints, open_checkpoint
from ppckpt.storage import Location, PathLike, locate
from ppckpt.tensors.pieces import Shard

__all__ = ["PfcCheckpointer", "PfcPeriodicCheckpointer"]

# PartialFC's optimizer trains this, which is all of `weight` or each step's sample of it.
_SUB_WEIGHT = "sub_weight"


class PfcCheckpointer:
    """Saves `model.weight` and `model.weight_mom`, split by class, and the checkpointables.

    Every rank makes the same calls. The split comes from the model's `num_classes` and
    `class_start` if it has them, and otherwise from each rank's number of rows.
    """

    def __init__(
        self, model: Any, save_dir: PathLike, *, save_to_disk: bool = True, **checkpointables: Any
    ) -> None:
        from ppckpt.runtime.wrappers import unwrap

        self.model = unwrap(model)
        if not (hasattr(self.model, "weight") and hasattr(self.model, "weight_mom")):
            raise ConfigError(
                f"The model is a {type(self.model).__name__} without both weight and weight_mom. "
                "Pass the PartialFC head."
            )
        self.save_dir = save_dir
        self.save_to_disk = save_to_disk
        self.checkpointables = checkpointables
        self._saved_model: Any = None  # While it lives, the directory stays locked.

    def save(self, name: str, **kwargs: Any) -> None:
        """Save all ranks' classes under `name` without its rank. `load` returns `kwargs`."""
        from ppckpt.runtime import ranks

        # No checkpoint is whole without every rank's classes, so if one rank saves, all do.
        if not any(ranks.current().gather(bool(self.save_to_disk))):
            return
        if not self.save_dir:
            _calls.log.warning("%s is not saved, because save_dir is empty.", name)
            return
        _ranks.check_may_save(self._own_rank())
        model, shards = self._model_and_shards(with_sub_weight=True)
        optimizers, extras = self._optimizers_and_extras()
        shared = [_fastreid_names.shared_name(name)]
        api.save_with_session(
            model, optimizers, self.save_dir, shared, kwargs, extras=extras, shards=shards
        )
        self._saved_model = model

    def load(self, path: PathLike | None) -> dict[str, Any]:
        """Resume from a checkpoint, a `.pth` of any rank or a directory. No path loads nothing."""
        if not path:
            return {}
        _ranks.check_may_resume(self._own_rank())
        location = _fastreid_names.shared_location(path)
        if _fastreid_names.is_pytorch(location):
            return self._load_pytorch(location)
        model, shards = self._model_and_shards(with_sub_weight=True)
        return _calls.resume(location, model, *self._optimizers_and_extras(), shards).states()

    def resume_or_load(self, path: PathLike | None, *, resume: bool = True) -> dict[str, Any]:
        """Resume from `save_dir` if it has a checkpoint, or else load only the model at `path`."""
        if resume and (newest := self._newest()):
            return self.load(newest)
        if not path:
            return {}
        location = _fastreid_names.first_ranks_file(_fastreid_names.shared_location(path))
        model, shards = self._model_and_shards(with_sub_weight=False)
        ignore = [f"^{_SUB_WEIGHT}$"] if _SUB_WEIGHT in _calls.stored_dtypes(location) else []
        load_pretrained(model, location, strict=True, ignore=ignore, shards=shards)
        self._copy_to_sub_weight()
        return self._without_checkpointables(open_checkpoint(location).states())

    def has_checkpoint(self) -> bool:
        return self._newest() is not None

    def get_checkpoint_file(self) -> str:
        """A path for `load` to the checkpoint that a resume tries first, or "" if there is none."""
        newest = self._newest()
        if newest is None:
            return ""
        if _fastreid_names.is_pytorch(newest):
            return newest.path
        prefix = list_checkpoints(newest)[-1].path if newest.is_dir() else newest.path
        return prefix + layouts.WEIGHTS

    def tag_last_checkpoint(self, basename: str) -> None:
        """Make a checkpoint in `save_dir` the one to resume from, until the next save."""
        from ppckpt.runtime import ranks
        from ppckpt.runtime.agreement import together

        directory, group = locate(self.save_dir), ranks.current()
        prefix = layouts.without_suffix(basename)
        location = _fastreid_names.shared_location(directory / layouts.checked_name(prefix))
        with _calls.missing_as_value_error():
            open_checkpoint(location)

        def write_tag() -> None:
            if group.rank == 0:
                _fastreid_names.write_tag(directory, location.name)

        together(group, write_tag)

    def _newest(self) -> Location | None:
        """Return what to resume from. For our saves that is the directory, to pass over damage."""
        if not self.save_dir:
            return None
        directory = locate(self.save_dir)
        if tagged := _fastreid_names.read_tag(directory):
            return tagged
        if list_checkpoints(directory):
            return directory
        return _fastreid_names.read_pointers(directory, self._own_rank().rank)

    def _own_rank(self) -> _ranks.Rank:
        rank, world_size = _ranks.this_process()
        return _ranks.checked_rank(
            getattr(self.model, "rank", rank), getattr(self.model, "world_size", world_size)
        )

    def _model_and_shards(self, *, with_sub_weight: bool) -> tuple[Any, dict[str, Shard]]:
        from ppckpt.runtime.adapters import TensorView

        tensors = {"weight": self.model.weight, "momentum": self.model.weight_mom}
        if with_sub_weight and (trained := self._whole_sub_weight()) is not None:
            tensors[_SUB_WEIGHT] = trained
        shard, rows = self._shard(), self.model.weight.shape[0]
        is_whole = rows == shard.global_size and self._own_rank().world_size == 1
        return TensorView(tensors), {} if is_whole else dict.fromkeys(tensors, shard)

    def _shard(self) -> Shard:
        from ppckpt.runtime import ranks

        given, rows = self._own_rank(), self.model.weight.shape[0]
        classes = getattr(self.model, "num_classes", None)
        start = getattr(self.model, "class_start", None)
        if classes is not None and start is not None:
            return Shard(0, start, classes)
        if given == _ranks.this_process():
            counts = ranks.current().gather(rows)
        elif classes is None:
            raise ConfigError(
                f"The model is {given} and this process is {_ranks.this_process()}, so its "
                "classes are unknown. Give the model num_classes and class_start."
            )
        else:  # The first ranks each take one of the classes that are left over.
            share, spare = divmod(classes, given.world_size)
            counts = [share + (rank < spare) for rank in range(given.world_size)]
        if counts[given.rank] != rows or classes not in (None, sum(counts)):
            raise ConfigError(
                f"model.weight has {rows} rows on {given}, which is no share of {classes} classes. "
                "Check the model's num_classes, rank and world_size."
            )
        return Shard(0, sum(counts[: given.rank]), sum(counts))

    def _whole_sub_weight(self) -> Any:
        """Return `sub_weight`, if it is a tensor of its own with all of this rank's classes."""
        trained, weight = getattr(self.model, _SUB_WEIGHT, None), self.model.weight
        is_whole = trained is not None and trained is not weight and trained.shape == weight.shape
        return trained if is_whole else None

    def _copy_to_sub_weight(self) -> None:
        if (trained := self._whole_sub_weight()) is not None:
            trained.set_value(self.model.weight.numpy())

    def _optimizers_and_extras(self) -> tuple[list[Any] | None, dict[str, Any]]:
        from ppckpt.runtime import adapters, wrappers

        optimizers, extras = [], {}
        for name, item in sorted(self.checkpointables.items()):
            if not wrappers.is_optimizer(item):
                extras[name] = item
            elif self._trains_a_sample(item):  # Each step fills its state anew from `weight_mom`.
                extras[name] = next(iter(adapters.schedulers_of(item)), None)
            else:
                optimizers.append(item)
        return optimizers or None, extras

    def _trains_a_sample(self, optimizer: Any) -> bool:
        from ppckpt.runtime.adapters import trains

        trained = getattr(self.model, _SUB_WEIGHT, None)
        is_sample = trained is not None and trained.shape != self.model.weight.shape
        return is_sample and not trains(optimizer, self.model.weight)

    def _load_pytorch(self, location: Location) -> dict[str, Any]:
        model, shards = self._model_and_shards(with_sub_weight=False)
        first = _fastreid_names.first_ranks_file(location)
        states = _calls.resume(first, model, shards=shards).states()
        if location != first:
            with contextlib.suppress(CheckpointError):  # The saved run may have had fewer ranks.
                states = open_checkpoint(location).states()
        self._copy_to_sub_weight()
        self._take_pytorch_states(states, location)
        return self._without_checkpointables(states)

    def _take_pytorch_states(self, states: Mapping[str, Any], location: Location) -> None:
        fresh = []
        for name, item in self.checkpointables.items():
            try:
                if item is not None and not self._take_pytorch_state(item, states.get(name)):
                    fresh.append(name)
            except Exception as error:
                raise MismatchError(
                    f"The classes of {location} are loaded, but {name} raised {error!r} at its "
                    "state. Leave that checkpointable out to resume without it."
                ) from error
        if fresh:
            _calls.log.warning(
                "%s holds no state that fits %s, which starts afresh.", location, some_of(fresh)
            )

    def _take_pytorch_state(self, item: Any, state: Any) -> bool:
        """Paddle's optimizers take the momentum, and its schedulers the position."""
        from ppckpt.runtime import adapters, rates, wrappers
        from ppckpt.runtime.plain_dicts import loader_of

        if wrappers.is_optimizer(item):
            for weight in (self.model.weight, self._whole_sub_weight()):
                if weight is not None and adapters.trains(item, weight):
                    return adapters.set_velocity(item, weight, self.model.weight_mom)
            return self._trains_a_sample(item)
        if state is None:
            return False
        if not rates.is_scheduler(item):
            loader_of(item)(state)
        elif isinstance(state, dict) and isinstance(state.get("last_epoch"), numbers.Integral):
            rates.move_to(item, {"last_epoch": state["last_epoch"]})
        else:
            return False
        return True

    def _without_checkpointables(self, states: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in states.items() if key not in self.checkpointables}


class PfcPeriodicCheckpointer:
    """Saves `softmax_weight_<epoch>` every `period` epochs, and `softmax_weight` in the last."""

    def __init__(self, checkpointer: PfcCheckpointer, period: int, max_epoch: int) -> None:
        if period < 1:
            raise ConfigError(f"period must be a number of epochs from 1, not {period!r}.")
        self.checkpointer = checkpointer
        self.period = int(period)
        self.max_epoch = max_epoch

    def step(self, epoch: int, **kwargs: Any) -> None:
        """Call this on every rank at the end of each epoch, counted from 0."""
        if self.max_epoch is not None and epoch >= self.max_epoch - 1:
            self.checkpointer.save("softmax_weight", epoch=epoch, **kwargs)
        elif (epoch + 1) % self.period == 0:
            self.checkpointer.save(f"softmax_weight_{epoch:04d}", epoch=epoch, **kwargs)
