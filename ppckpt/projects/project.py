"""What the engine needs to know of a project to write and to read its checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ppckpt.errors import ConfigError
from ppckpt.projects.layouts import STATES, checked_name, is_label
from ppckpt.projects.saved import Position, Saved


@dataclass(frozen=True)
class Project:
    """How a project lays out what it saves. The default layout is also PaddleOCR's."""

    states_suffix: str = STATES
    # Layers among the extras whose weights go beside the model's, under their own keys.
    beside_weights: tuple[str, ...] = ()
    # The Layer among the extras that takes `.pdparams`; the model's weights then go to `.pdema`.
    averaged: str | None = None
    path: str = "{name}"  # A checkpoint's prefix inside the run.
    extra_files: tuple[str, ...] = ()  # Keys of EXTRA_FILES.
    epoch_in_optimizer: bool = False
    # These read what the project's own trainer wrote, and return None for another's checkpoint.
    read_position: Callable[[Saved], Position | None] | None = field(default=None, compare=False)
    read_scores: Callable[[Saved], Mapping[Any, Any] | None] | None = field(
        default=None, compare=False
    )
    # The name of the checkpoint that the trainer held to be the best when it saved this one.
    read_best: Callable[[Saved], str | None] | None = field(default=None, compare=False)

    def in_folders(self) -> "Project":
        """The same layout with a folder for each checkpoint, as PaddleX has each suite write it."""
        return replace(self, path="{name}/{name}")

    def place(self, name: str) -> str:
        """The prefix inside the run of the checkpoint with this name."""
        relative_path = self.path.replace("{name}", checked_name(name))
        if not is_label(relative_path):
            raise ConfigError(
                f"{name!r} cannot name a checkpoint's folder. Use a number, 'latest', 'final', or "
                "a name such as 'epoch_3', 'iter_100' or 'best_model'."
            )
        return relative_path
