"""What the driver tells a job's processes, and what they record for it."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "PPCKPT_CHECK"  # The path of the `Plan`'s file.

Digests = dict[str, str]


@dataclass(frozen=True)
class Limits:
    """How far the unbroken run goes. All are in steps."""

    at: int  # Where it is asked for a checkpoint.
    steps: int  # How many follow the last checkpoint.
    epoch_within: int  # How far past the first checkpoint an epoch's end counts as near.
    max_steps: int  # How long to wait for a job that saves when it likes.


@dataclass(frozen=True)
class Plan:
    """What one start of the command is to do."""

    scratch: str
    name: str  # Of this start's folder in `scratch`.
    driver_pid: int
    limits: Limits
    # The rest is for a resume.
    updates: int | None = None  # How many to record.
    saved_in: str | None = None  # The directory of the checkpoint to resume.
    forced_step: int | None = None  # Where the unbroken run was made to save.

    @property
    def resumes(self) -> bool:
        return self.updates is not None

    @property
    def folder(self) -> Path:
        return Path(self.scratch, self.name)

    @property
    def files(self) -> Path:
        """The folder that stands in for the job's run directories."""
        return Path(self.scratch, "files")

    def snapshot(self, updates: int) -> Path:
        """The copy of `files` that a kill would have left after this many updates."""
        return Path(self.scratch, f"files-at-{updates}")

    def as_given(self, message: str) -> str:
        """Put the job's own paths back into a message."""
        return message.replace(str(self.files), "")

    def write(self) -> Path:
        self.folder.mkdir()
        path = self.folder / "plan.json"
        path.write_text(json.dumps(dataclasses.asdict(self)))
        return path

    @classmethod
    def read(cls, path: str) -> "Plan":
        fields = json.loads(Path(path).read_text())
        return cls(**fields | {"limits": Limits(**fields["limits"])})


@dataclass
class Update:
    """One call of an optimizer, or one run of a training Program."""

    step: int = 0  # The training step in this process, from 1. A step may have several updates.
    batch: str | None = None
    rate: list[float] = field(default_factory=list)
    saves: Digests = field(default_factory=dict)  # The positions saved since the last update.
    # The rest is left out while a job is far from its first checkpoint.
    weights_before: Digests = field(default_factory=dict)
    optimizer_before: Digests = field(default_factory=dict)
    weights: Digests = field(default_factory=dict)
    optimizer: Digests = field(default_factory=dict)
    extras: Digests = field(default_factory=dict)
    # A few values of the trained weights, to tell how large a difference is.
    sample_before: list[float] = field(default_factory=list)
    sample: list[float] = field(default_factory=list)
    # Of the Layers that ran and are no part of the model, such as a loss or a teacher.
    outside_weights: str | None = None
    # These only explain a difference, since they may also differ in a sound job.
    passes: int = 0  # How often the model ran since the last update.
    outputs: Digests = field(default_factory=dict)  # By Layer, in the order in which they ran.
    generators: Digests = field(default_factory=dict)  # The global ones that the step drew from.
    attributes: Digests = field(default_factory=dict)  # The plain ones of the model's Layers.
    variables: Digests = field(default_factory=dict)  # What the training code can reach.


@dataclass
class Saved:
    """A checkpoint of the unbroken run, which is to be resumed."""

    updates: int  # How many came before it.
    step: int  # As `Update.step` counts.
    job_step: int | None  # As the job counts.
    name: str
    directory: str
    ends_epoch: bool | None  # None if the length of an epoch is unknown.


@dataclass
class Trace:
    """All that one start of the command has recorded so far."""

    updates: dict[int, list[Update]] = field(default_factory=dict)  # By rank.
    checkpoints: list[Saved] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    created: list[str] = field(default_factory=list)  # Folders outside the scratch.
    claimed: list[str] = field(default_factory=list)  # The job's run directories.
    world_size: int = 1
    forced_step: int | None = None
    epoch_length: int | None = None
    has_started: bool = False  # Whether the job asked ppckpt to start or resume it.
    has_resumed: bool = False
    needs_auto_resume: bool = False  # Its config would not have made it resume.
    has_saved: bool = False
    is_complete: bool = False  # Rank 0 has recorded all that the plan asks for.
    probe_error: str | None = None
    status: int | None = None  # The command's, if it ended by itself.
    timed_out: bool = False
    log: str = ""  # The end of its output.

    def add(self, rank: int, kind: str, value: Any) -> None:
        if kind == "update":
            self.updates.setdefault(rank, []).append(Update(**value))
        elif kind == "checkpoints":
            self.checkpoints = [Saved(**fields) for fields in value]
        elif kind in ("warnings", "created", "claimed"):
            if value not in getattr(self, kind):
                getattr(self, kind).append(value)
        else:
            setattr(self, kind, value)


def write_event(plan: Plan, rank: int, kind: str, value: Any) -> None:
    """Append to this process's own file. `kind` is "update" or a field of `Trace`."""
    line = json.dumps([rank, kind, value], default=vars)
    with open(plan.folder / f"{os.getpid()}.events", "a", encoding="ascii") as file:
        file.write(line + "\n")


class EventReader:
    """Follows the files of events as they grow."""

    def __init__(self, plan: Plan) -> None:
        self.trace = Trace()
        self._folder = plan.folder
        self._offsets: dict[Path, int] = {}

    def read(self) -> None:
        for path in sorted(self._folder.glob("*.events")):
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break  # It is still being written.
                    self._offsets[path] += len(line)
                    self.trace.add(*json.loads(line))
