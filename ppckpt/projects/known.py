"""One record for each outside project, and what the records tell of a checkpoint."""

import contextlib
from collections.abc import Mapping

from ppckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from ppckpt.projects import positions
from ppckpt.projects.layouts import CLAS_STATES, checked_name
from ppckpt.projects.project import Project
from ppckpt.projects.saved import Position, Saved, as_scores

PADDLE_OCR = Project(read_scores=positions.ocr_scores)
PADDLE_CLAS = Project(
    CLAS_STATES,
    beside_weights=("loss",),
    averaged="ema",
    read_scores=positions.top_level_scores,
)
PADDLE_DETECTION = Project(
    averaged="ema", epoch_in_optimizer=True, read_position=positions.detection_position
)
PADDLE_SEG = Project(
    path="{name}/model",
    extra_files=("ema_{}.pdparams",),
    read_position=positions.folder_position,
    read_scores=positions.top_level_scores,
)
PADDLE_SCIENCE = Project(
    CLAS_STATES,
    extra_files=(".pdscaler", ".pdeqn", ".pdagg", "_ema.pdparams"),
    read_scores=positions.top_level_scores,
)
PADDLE_MODEL = Project(extra_files=(".pdscaler",), read_position=positions.fit_position)

# ppckpt reads these projects' checkpoints, and does not write them.
PADDLEX_2 = Project(
    path="{name}/model",
    read_position=positions.model_yml_position,
    read_scores=positions.model_yml_scores,
)
PADDLE_GAN = Project(read_position=positions.gan_position)
PADDLE_SPEECH = Project(read_position=positions.speech_position)
TRAINER = Project(
    read_position=positions.trainer_position,
    read_scores=positions.trainer_scores,
    read_best=positions.trainer_best,
)
LIGHTNING = Project(
    read_position=positions.lightning_position, read_scores=positions.lightning_scores
)


def static_trainer(prefix: str) -> Project:
    """A static-graph trainer, which writes `EPOCH/prefix.pdparams`."""
    path = f"{{name}}/{checked_name(prefix)}"
    return Project(path=path, read_position=positions.static_position)


# The first that recognises a checkpoint describes it, so those that go by its path come last.
_ALL = (
    LIGHTNING,
    TRAINER,
    PADDLE_GAN,
    PADDLE_SPEECH,
    PADDLEX_2,
    PADDLE_OCR,
    PADDLE_CLAS,
    PADDLE_SCIENCE,
    PADDLE_DETECTION,
    PADDLE_MODEL,
    static_trainer("ppcls"),
    PADDLE_SEG,
)
_UNREADABLE = (CorruptCheckpointError, CheckpointNotFoundError)  # It shows when it is used.


def position_of(saved: Saved) -> Position:
    """The position as the checkpoint's project keeps it, or else as its states and name give it."""
    for project in _ALL:
        with contextlib.suppress(*_UNREADABLE):
            if project.read_position and (position := project.read_position(saved)):
                return position
    return saved.stated.or_else(saved.named)


def declared_best_of(saved: Saved) -> str | None:
    """The name of the run's best checkpoint, if this one's trainer stored that."""
    names = (project.read_best(saved) for project in _ALL if project.read_best)
    return next(filter(None, names), None)


def scores_of(saved: Saved) -> dict[str, float]:
    """The checkpoint's own scores: `metrics` among its states, or else its project's."""
    if isinstance(metrics := saved.states.get("metrics"), Mapping):
        return as_scores(metrics)
    for project in _ALL:
        with contextlib.suppress(*_UNREADABLE):
            if project.read_scores and (scores := project.read_scores(saved)) is not None:
                return as_scores(scores)
    return {}
