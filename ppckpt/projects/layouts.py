"""The names of the files in a run, and where each project keeps things, as data.

A checkpoint is a prefix, such as `run/latest` or `run/iter_10/model`, and a suffix for each of its
files. `file_of` joins the two.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

from ppckpt.errors import ConfigError
from ppckpt.formats.manifest import MEMBER_SUFFIX
from ppckpt.storage import Location, name_fault

WEIGHTS = ".pdparams"
OPTIMIZER = ".pdopt"
STATES = ".states"
CLAS_STATES = ".pdstates"
STATES_FILES = (STATES, CLAS_STATES)
# PaddleClas and PaddleDetection keep the trained weights here when `.pdparams` holds their average.
TRAINED_WEIGHTS = ".pdema"
MANIFEST = ".manifest.json"
FROZEN = ".pdfrozen"  # The run's frozen weights, which its checkpoints share.
RECORD = "checkpoint"
WORK_FOLDER = ".ppckpt"

# Files that hold one extra each, and that extra's name. `{}` stands for the checkpoint's name.
EXTRA_FILES = {
    ".pdscaler": "scaler",
    ".pdeqn": "equation",
    ".pdagg": "aggregator",
    "_ema.pdparams": "ema",
    "ema_{}.pdparams": "ema",
}
# With one of these, a name is a checkpoint of its own, as PaddleScience's `best_model_ema` can be.
OWN_FILES = (MANIFEST, OPTIMIZER, STATES, CLAS_STATES)
SEG_EMA_STATES = "ema_model.pdstates"  # The scores of PaddleSeg's EMA, beside `model.pdparams`.
STUDENT = "_student.pdparams"
PROGRAMS = (".pdmodel", ".json")
SCORES_FILE = ".info.json"  # PaddleX repeats the position and the scores here.
# What the suites put into a checkpoint's own folder after a save. Retention takes these along.
SUITE_FILES = re.compile(
    r"\.info\.json|\.pdstates|\.pdema|\./(config\.yaml|inference\w*/.+|[^/]+\.(info\.json|pdstates))"
    r"|\./((model|prune|quant)\.yml|eval_details\.json|\.success)"
)
EPOCH_IN_OPTIMIZER = "last_epoch"

STEP_NAME = re.compile(r"step-(\d{1,18})")
FINAL_NAMES = ("final", "model_final")
_COUNTED_NAME = re.compile(r".*(epoch|step|iter|checkpoint|ckpt)[-_]?(\d{1,18})")
_MAX_EPOCH_DIGITS = 5  # A longer number is a date.
_MAX_NAME_BYTES = 200


def rank_suffix(rank: int) -> str:
    return f".pdrank{rank}"


def is_rank_suffix(suffix: str) -> bool:
    return suffix.startswith(".pdrank")


def frozen_file(digest: str) -> str:
    return f"frozen-{digest}{FROZEN}"


def is_frozen_file(name: str) -> bool:
    return name.endswith(FROZEN) and re.fullmatch(r"frozen-[0-9a-f]{16}\.\w+", name) is not None


def work_folder(directory: Location) -> Location:
    return directory / WORK_FOLDER


def staging_folder(directory: Location, save_id: str) -> Location:
    return work_folder(directory) / save_id


def file_name(name: str, suffix: str) -> str:
    """The name of a checkpoint's file with this suffix.

    The suffix `./x` stands for a file `x` beside a checkpoint that has its own folder, and `/x` for
    one inside a checkpoint that is a folder.
    """
    if suffix.startswith("./"):
        return suffix[2:]
    return suffix.replace("{}", name) if suffix in EXTRA_FILES and "{}" in suffix else name + suffix


def file_of(prefix: Location, suffix: str) -> Location:
    return prefix.parent / file_name(prefix.name, suffix)


def split_suffix(file_name: str) -> tuple[str, str] | None:
    """A checkpoint's name and the suffix, if the file can only be a part of that checkpoint."""
    cut = -len(MANIFEST) if file_name.endswith(MANIFEST) else file_name.rfind(".")
    name, suffix = file_name[:cut], file_name[cut:]
    return (name, suffix) if name and (is_core_suffix(suffix) or suffix in EXTRA_FILES) else None


def without_suffix(file_name: str) -> str:
    """A checkpoint's name, given that name or the name of one of its files."""
    split = split_suffix(file_name)
    return split[0] if split else file_name


def is_core_suffix(suffix: str) -> bool:
    """Whether it is the suffix of a manifest, or of a file that holds the job's state."""
    return suffix == MANIFEST or MEMBER_SUFFIX.fullmatch(suffix) is not None


def is_suffix(suffix: str) -> bool:
    """Whether `file_of` gives a file that can belong to the checkpoint."""
    if suffix.startswith(("/", "./")):
        return all(map(is_plain_name, suffix.split("/")[1:]))
    return is_core_suffix(suffix) or suffix in (*EXTRA_FILES, *PROGRAMS, STUDENT, SCORES_FILE)


def owners_of(name: str) -> Iterator[str]:
    """The checkpoints of which `name.pdparams` may be a further file."""
    for owner in (
        name.removesuffix("_ema"),
        name.removesuffix("_student"),
        name.removeprefix("ema_"),
    ):
        if owner != name:
            yield owner


def own_files(name: str) -> list[str]:
    """If any of these files exists, `name.pdparams` is a checkpoint of its own."""
    return [name + suffix for suffix in OWN_FILES if name + suffix != SEG_EMA_STATES]


def is_checkpoint_folder(name: str) -> bool:
    """Whether a folder of this name is taken for one checkpoint of its parent, not for a run."""
    named = name in ("latest", *FINAL_NAMES) or name.removeprefix("ema_").startswith("best")
    return named or name.isdecimal() or _COUNTED_NAME.fullmatch(name) is not None


def is_label(path: object) -> bool:
    """Whether this can be a checkpoint's prefix inside a run."""
    *folders, name = path.split("/", 1) if isinstance(path, str) else [""]
    return is_plain_name(name) and all(
        is_plain_name(folder) and is_checkpoint_folder(folder) for folder in folders
    )


def places_of(prefix: Location) -> list[tuple[Location, str]]:
    """Each run that a checkpoint may belong to, with its relative path there."""
    folder = prefix.parent
    places = [(folder, prefix.name)]
    if is_checkpoint_folder(folder.name):
        places.append((folder.parent, f"{folder.name}/{prefix.name}"))
    return places


def counted_in(name: str) -> tuple[int | None, int | None]:
    """The epoch and the step in a name such as `epoch_7` or `iter_100`."""
    match = _COUNTED_NAME.fullmatch(name)
    if match is None:
        return None, None
    return (int(match[2]), None) if match[1] == "epoch" else (None, int(match[2]))


def epoch_number(name: str) -> int | None:
    """The number, if the name is one that can count epochs."""
    return int(name) if name.isdecimal() and len(name) <= _MAX_EPOCH_DIGITS else None


def is_plain_name(name: object) -> bool:
    """Whether a name stays inside its directory."""
    return isinstance(name, str) and name not in ("", ".", "..") and not re.search(r"[/\\\0]", name)


def checked_name(name: str) -> str:
    """Return the name, or raise if a checkpoint cannot have it."""
    if (
        not is_plain_name(name)
        or not name.isprintable()
        or name != name.strip()
        or name.startswith(".")
        or len(name.encode()) > _MAX_NAME_BYTES
        or split_suffix(name)
    ):
        raise ConfigError(
            f"{name!r} cannot name a checkpoint. Use a short file name with no folder and no "
            "suffix, such as 'latest'."
        )
    if fault := name_fault(name):
        raise ConfigError(f"{name!r} cannot name a checkpoint: {fault}. Use another name.")
    return name


def check_distinct(directory: Location, new: Collection[str], present: Iterable[str]) -> None:
    """Refuse a new path that this disk cannot tell from another. `.ppckpt` must exist."""
    folded = {_folded(path): path for path in new}
    for other in (*new, *present):
        path = folded.get(_folded(other), other)
        if path != other and (directory / WORK_FOLDER.upper()).is_dir():
            raise ConfigError(
                f"{path!r} and {other!r} would be the same files in {directory}, whose disk "
                f"ignores case. Write {other!r}, or use another name."
            )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS also ignores how accents are made.
