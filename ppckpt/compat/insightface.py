"""In place of `utils.io.Checkpoint` in insightface's arcface_paddle."""

import re
from typing import Any

from ppckpt import api
from ppckpt.api import load_pretrained
from ppckpt.compat import _calls, _ranks
from ppckpt.errors import ConfigError
from ppckpt.runs.lookup import open_checkpoint
from ppckpt.runs.retention import Keep
from ppckpt.storage import PathLike
from ppckpt.tensors.pieces import Shard

__all__ = ["Checkpoint"]

# The backbone's keys stay as they are, so `.pdparams` loads into a bare backbone.
_CLASSIFIER = "dist_fc."
_SPLIT_NAME = re.compile(r"dist@.*@rank@\d+")
_CLASSIFIER_KEY = re.compile(f"^{re.escape(_CLASSIFIER)}|{_SPLIT_NAME.pattern}")


class Checkpoint:
    """Saves `model_save_dir/<epoch>.*`, and loads that or insightface's folder on any ranks.

    `backbone` may also be a static Program, which then holds the classifier and the optimizer.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        embedding_size: int,
        num_classes: int,
        model_save_dir: PathLike = "./",
        checkpoint_dir: PathLike | None = None,
        max_num_last_checkpoint: int = 3,
    ) -> None:
        self._own_rank = _ranks.checked_rank(rank, world_size)
        self.rank, self.world_size = self._own_rank
        self.embedding_size = embedding_size
        self.num_classes = num_classes
        self.model_save_dir = model_save_dir
        self.checkpoint_dir = checkpoint_dir
        self.max_num_last_checkpoint = max_num_last_checkpoint
        self._saved_model: Any = None  # While it lives, the directory stays locked.

    def save(
        self,
        backbone: Any,
        classifier: Any = None,
        optimizer: Any = None,
        epoch: int = 0,
        for_train: bool = True,
    ) -> None:
        """With a classifier, every rank calls this. Without `for_train`, only weights are saved."""
        from ppckpt.runtime.adapters import schedulers_of

        model, shards = self._model_and_shards(backbone, classifier)
        if self.rank and not shards:
            return
        if shards or _ranks.this_process().rank:
            _ranks.check_may_save(self._own_rank)
        meta: dict[str, Any] = {}
        if for_train:
            schedulers = schedulers_of(optimizer, model)
            meta = {
                "pretrain_world_size": self.world_size,
                "embedding_size": self.embedding_size,
                "num_classes": self.num_classes,
                "epoch": epoch,
                "lr_state": schedulers[0].state_dict() if schedulers else {},
            }
        limit = self.max_num_last_checkpoint
        api.save_with_session(
            model,
            optimizer if for_train else None,
            self.model_save_dir,
            [str(epoch)],
            meta,
            shards=shards,
            keep=Keep(last=limit) if limit and limit > 0 else None,
        )
        self._saved_model = model

    def load(
        self,
        backbone: Any,
        classifier: Any = None,
        optimizer: Any = None,
        for_train: bool = True,
        dtype: str | None = None,
    ) -> dict[str, Any]:
        """Load from `checkpoint_dir`. Returns the saved meta, or `{}` without `for_train`.

        Weights that are loaded without an optimizer take the model's types, as `dtype` asks.
        """
        from ppckpt.runtime.model import is_training_program

        path = self.checkpoint_dir
        if not path:
            raise ConfigError("There is nothing to load: give Checkpoint a checkpoint_dir.")
        if dtype not in (None, "float32", "float16"):
            raise ConfigError(f"dtype must be 'float32', 'float16' or None, not {dtype!r}.")
        model, shards = self._model_and_shards(backbone, classifier)
        if for_train and (optimizer is not None or is_training_program(model)):
            _ranks.check_may_resume(self._own_rank)
            return _calls.resume(path, model, optimizer, shards=shards).states()
        is_stored = any(map(_CLASSIFIER_KEY.search, _calls.stored_dtypes(path)))
        is_wanted = any(map(_CLASSIFIER_KEY.search, _shapes(model)))
        ignore = [_CLASSIFIER_KEY] if is_stored and not is_wanted else []
        load_pretrained(model, path, strict=True, ignore=ignore, shards=shards)
        return open_checkpoint(path).states() if for_train else {}

    def _model_and_shards(self, backbone: Any, classifier: Any) -> tuple[Any, dict[str, Shard]]:
        from ppckpt.runtime.adapters import TensorView
        from ppckpt.runtime.model import check_model, describe_model, is_program

        check_model(backbone)
        if is_program(backbone):
            model, split = backbone, list(filter(_SPLIT_NAME.search, _shapes(backbone)))
        else:
            tensors = dict(describe_model(backbone).weights)
            own = {} if classifier is None else describe_model(classifier).weights
            tensors |= {_CLASSIFIER + key: tensor for key, tensor in own.items()}
            tensors = {key: tensor for key, tensor in tensors.items() if "@GRAD" not in tensor.name}
            model = TensorView(tensors)
            split = [key for key, tensor in tensors.items() if _SPLIT_NAME.search(tensor.name)]
            if not split:  # Without insightface's names, a split tensor is one that lacks classes.
                split = [
                    _CLASSIFIER + key
                    for key, tensor in own.items()
                    if tensor.shape and tensor.shape[-1] != self.num_classes
                ]
        shapes = _shapes(model)
        shards = {key: self._shard(key, shapes[key]) for key in split}
        return model, shards if self.world_size > 1 else {}

    def _shard(self, key: str, shape: tuple[int, ...]) -> Shard:
        """Each rank has the rounded-up share of the classes, and the last has the rest."""
        share = (self.num_classes + self.world_size - 1) // self.world_size
        start = min(self.rank * share, self.num_classes)
        end = min(start + share, self.num_classes)
        if shape[-1:] != (end - start,):
            raise ConfigError(
                f"{key} has the shape {list(shape)}, but {self._own_rank} holds {end - start} of "
                f"{self.num_classes} classes. Check num_classes, rank and world_size."
            )
        return Shard(len(shape) - 1, start, self.num_classes)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    from ppckpt.runtime.model import describe_model

    return {key: live.shape for key, live in describe_model(model).weights.items()}
