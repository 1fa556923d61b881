"""fast-reid's per-rank file names and pointers, as checkpoints that all ranks share."""

import re

from ppckpt.projects import layouts
from ppckpt.runs.files import is_checkpoint
from ppckpt.runs.run import list_run
from ppckpt.storage import Location, PathLike, locate

_RANK_MARK = re.compile(r"(?:_rank_\d+|(?<=^softmax_weight)_\d{2,3})?(?:\.pth)?$")
_RANK_NUMBER = re.compile(r"(?:(?<=_rank_)|(?<=^softmax_weight_))\d+(?=\.pth$)")
_POINTER = re.compile(r"last_weight_\d+")
_TAG = "last_weight"


def shared_name(name: str) -> str:
    """`softmax_weight_0001_rank_02.pth` is `softmax_weight_0001`."""
    return _RANK_MARK.sub("", name, count=1)


def shared_location(path: PathLike) -> Location:
    """Return the checkpoint that all ranks saved for a per-rank name, or else the path itself."""
    location = locate(path)
    shared = location.parent / shared_name(location.name)
    return shared if not location.is_dir() and is_checkpoint(shared) else location


def first_ranks_file(location: Location) -> Location:
    """Return rank 0's `.pth`. Any rank's opens all, but the ranks must name the same one."""
    return location.parent / _RANK_NUMBER.sub("00", location.name)


def is_pytorch(location: Location) -> bool:
    if location.is_dir():
        return not list_run(location).entries
    return location.name.endswith(".pth")


def write_tag(directory: Location, name: str) -> None:
    """Make a checkpoint the one to resume from.

    The tag also holds the id of the newest save, so the next save ends it without a second write.
    """
    text = f"{name}\n{_newest_save(directory)}\n"
    directory.storage.replace((directory / _TAG).path, text.encode())


def read_tag(directory: Location) -> Location | None:
    """Return the tagged checkpoint, unless there has been a save since."""
    name, _, newest = _text(directory / _TAG).partition("\n")
    in_force = layouts.is_plain_name(name) and newest == _newest_save(directory)
    return directory / name if in_force else None


def read_pointers(directory: Location, rank: int) -> Location | None:
    """Return the file that fast-reid's pointers name, or the directory if they disagree."""
    pointers = sorted(filter(_POINTER.fullmatch, directory.list_dir()))
    files = {pointer: _text(directory / pointer) for pointer in pointers}
    if not files:
        return None
    file = files.get(f"last_weight_{rank:02d}", files[pointers[0]])
    agree = len(set(map(shared_name, files.values()))) == 1
    return directory / file if agree and layouts.is_plain_name(file) else directory


def _newest_save(directory: Location) -> str:
    ids = [item.manifest.save_id for item in list_run(directory).entries if item.manifest]
    return ids[-1] if ids else ""


def _text(file: Location) -> str:
    return (file.read_small() or b"").decode(errors="replace").strip()
