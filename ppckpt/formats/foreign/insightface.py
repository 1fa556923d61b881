"""insightface's arcface_paddle: a folder for each epoch, with one pickle for each tensor."""

import logging
import re
from collections.abc import Collection
from typing import Any

from ppckpt.formats.contents import Contents, ParsedContents, Weights
from ppckpt.formats.errors import parsing
from ppckpt.formats.foreign.parsing import Folder, read_json
from ppckpt.formats.foreign.tiling import joined
from ppckpt.formats.paddle_pickle import SCHEDULER, as_paddle_means, without_layout
from ppckpt.formats.pickles.reader import read_pickle
from ppckpt.storage import Location
from ppckpt.tensors import ArrayTensor, Tensor
from ppckpt.tensors import lazy_numpy as np

logger = logging.getLogger("ppckpt")
_META = "meta.json"
_SHARD = re.compile(r"(dist@.*@rank@)(\d{5})(.*)", re.DOTALL)


def read(location: Location, allow: Collection[str]) -> Contents | None:
    if not location.is_dir():
        return None
    folder = Folder(location)
    chosen = folder if _names(folder, ".pdparam") else _newest_epoch(folder)
    return None if chosen is None else _read_epoch(chosen, allow)


def _names(folder: Folder, suffix: str) -> list[str]:
    return sorted(name.removesuffix(suffix) for name in folder.entries if name.endswith(suffix))


def _newest_epoch(parent: Folder) -> Folder | None:
    numbered = [name for name in parent.entries if name.isdecimal() and parent.entries[name].is_dir]
    folders = [Folder(parent.location / name) for name in sorted(numbered, key=int, reverse=True)]
    folders = [folder for folder in folders if _names(folder, ".pdparam")]
    # meta.json is written last, and only a save for training has it.
    finished = next((folder for folder in folders if _META in folder.entries), None)
    if finished is not None and finished is not folders[0]:
        logger.warning(
            "%s has no %s, so it is unfinished or holds only weights. Using %s.",
            folders[0].location,
            _META,
            finished.location,
        )
    return finished or next(iter(folders), None)


def _read_epoch(folder: Folder, allow: Collection[str]) -> Contents:
    with parsing(folder.location, _META):
        meta = {}
        if _META in folder.entries:
            meta = {**read_json((folder.location / _META).read_small(1 << 20) or b"")}
        for key in ("pretrain_world_size", "num_classes"):
            count = meta.get(key, 0)
            if type(count) is not int and not (count is None and key == "num_classes"):
                raise ValueError(f"{key} in {_META} is {count!r}, not a whole number")
        tensors = _read_tensors(folder, ".pdparam", meta, allow)
        optimizer: dict[str, Any] = _read_tensors(folder, ".pdopt", meta, allow)
    if f"{SCHEDULER}.pdopt" in folder.entries:
        optimizer[SCHEDULER] = _read_value(folder, f"{SCHEDULER}.pdopt", allow)
    elif meta.get("lr_state"):
        optimizer[SCHEDULER] = meta["lr_state"]
    weights = Weights(tensors, {name: name for name in tensors}, by_variable=True)
    return ParsedContents(
        folder.location.path, folder.bytes_opened, weights, optimizer or None, meta
    )


def _read_value(folder: Folder, name: str, allow: Collection[str]) -> Any:
    file = folder.open(name)
    return without_layout(read_pickle(file, allow=allow), file)


def _read_tensors(
    folder: Folder, suffix: str, meta: dict[str, Any], allow: Collection[str]
) -> dict[str, Tensor]:
    def read_tensor(name: str) -> Tensor:
        value = _read_value(folder, name + suffix, allow)
        value = ArrayTensor(np.asarray(value)) if isinstance(value, np.number) else value
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}{suffix} does not hold a tensor")
        return as_paddle_means(value)

    tensors: dict[str, Tensor] = {}
    sharded: dict[tuple[str, str], int] = {}
    for name in _names(folder, suffix):
        if match := _SHARD.fullmatch(name):
            sharded[match[1], match[3]] = int(match[2]) + 1
        elif name != SCHEDULER:
            tensors[name] = read_tensor(name)
    for (start, end), found in sharded.items():
        name = f"{start}00000{end}"
        if "_pow_acc_" in end:  # Adam's step counters are the same on every rank.
            tensors[name] = read_tensor(name)
            continue
        ranks = range(meta.get("pretrain_world_size", found))
        parts = [read_tensor(f"{start}{rank:05d}{end}") for rank in ranks]
        tensors[name] = _join_classes(parts, name, meta.get("num_classes"))
    return tensors


def _join_classes(parts: list[Tensor], name: str, classes: Any) -> Tensor:
    tensor = joined(parts, -1, name)
    counts = [part.shape[-1] for part in parts]
    if classes is not None and sum(counts) != classes:
        raise ValueError(f"the shards of {name!r} hold {sum(counts)} classes, not {classes}")
    if classes is None and (len(set(counts[:-1])) > 1 or counts[-1] > counts[0]):
        raise ValueError(f"the shards of {name!r} are from different runs, and {_META} is missing")
    return tensor
