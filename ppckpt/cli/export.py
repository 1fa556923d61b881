"""Writes weights alone, to one file or to a model hub's folder. No file appears half written."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ppckpt.errors import ConfigError, some_of
from ppckpt.formats.contents import Contents, Weights
from ppckpt.formats.foreign.pytorch_writer import write_torch
from ppckpt.formats.foreign.safetensors import write_safetensors
from ppckpt.formats.paddle_pickle import state_dict_layout
from ppckpt.formats.pickles.encoder import encode
from ppckpt.formats.pickles.indexed import write_indexed
from ppckpt.projects import layouts
from ppckpt.runs.checkpoint import writing
from ppckpt.runs.history import new_run_id
from ppckpt.runs.progress import CountedOutput, Progress, silent, verify_in_steps
from ppckpt.storage import Location, Writable, locate
from ppckpt.tensors import Tensor
from ppckpt.weights.hub_config import CONFIG

logger = logging.getLogger("ppckpt")

SAFETENSORS = ".safetensors"
TORCH_SUFFIXES = (".pth", ".pt", ".bin")
DEFAULT_SHARD_BYTES = 5 * 10**9

_LONE_FILE = f"model{SAFETENSORS}"
_INDEX = f"{_LONE_FILE}.index.json"
_FOLDERS_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Such as `.onnx` and `.h5`, but not the end of `Qwen2.5` or `model.v2`.
_FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z]+\d?$", re.IGNORECASE)

Fill = Callable[[Writable], object]


def same_place(one: Location, other: Location) -> bool:
    return _canonical(one) == _canonical(other)


def _canonical(location: Location) -> str:
    return location.storage.canonical(location.path).rstrip("/")


def names_a_folder(target: Location) -> bool:
    return not target.name.endswith((layouts.WEIGHTS, SAFETENSORS, *TORCH_SUFFIXES))


def check_suffix(target: Location, *, to_torch: bool) -> None:
    if to_torch and target.name.endswith(layouts.WEIGHTS):
        raise ConfigError(
            f"PyTorch cannot read {target}. Name a {SAFETENSORS}, a .pth or a folder."
        )
    if to_torch and names_a_folder(target) and _FILE_SUFFIX.search(target.name):
        with writing(target):
            if not target.is_dir():
                raise ConfigError(
                    f"{target} is named like a file, in a format that ppckpt does not write. Name "
                    f"a {SAFETENSORS} or a .pth. For a folder of that name, make the folder first."
                )
    if not to_torch and not target.name.endswith((layouts.WEIGHTS, SAFETENSORS)):
        raise ConfigError(
            f"{target} must end in {layouts.WEIGHTS} or {SAFETENSORS}. For a .pth or a Hugging "
            "Face folder, pass --to torch."
        )


def check_target(target: Location, sources: Iterable[Contents], *, force: bool) -> None:
    """Raise `ConfigError` unless weights may be written there."""
    with writing(target):
        if names_a_folder(target):
            _check_folder(target, sources, force=force)
        else:
            _check_file(target, sources, force=force)


def _check_file(target: Location, sources: Iterable[Contents], *, force: bool) -> None:
    entry = target.stat()
    if entry and any(_belongs_to(target, source) for source in sources):
        raise ConfigError(f"{target} is an input, which is never overwritten. Name a new file.")
    split = layouts.split_suffix(target.name)
    if split and (target.parent / split[0] + layouts.MANIFEST).is_file():
        raise ConfigError(
            f"{target} belongs to the checkpoint {split[0]}, whose other files would no "
            "longer match it. Name a new file."
        )
    if entry and entry.is_dir:
        raise ConfigError(f"{target} is a directory. Name a file.")
    if entry and not force:
        raise ConfigError(
            f"{target} exists already. Name a new file, or pass --force to replace it."
        )


def _check_folder(folder: Location, sources: Iterable[Contents], *, force: bool) -> None:
    if folder.is_file():
        raise ConfigError(f"{folder} is a file. Name a folder, a {SAFETENSORS} or a .pth.")
    for source in sources:
        place = locate(source.path)
        if same_place(folder, place) or same_place(folder, place.parent):
            raise ConfigError(f"{folder} holds an input, which is never overwritten. Name another.")
    present = [name for name in folder.list_dir() if name == CONFIG or _is_weights(name)]
    if present and not force:
        raise ConfigError(
            f"{folder} already has {some_of(sorted(present), 3)}. Name a new folder, or pass "
            "--force to replace them."
        )


def _is_weights(name: str) -> bool:
    return _FOLDERS_WEIGHTS.fullmatch(name) is not None


def _belongs_to(file: Location, contents: Contents) -> bool:
    if files := contents.files():
        return any(same_place(file, other) for other in files.values())
    source = locate(contents.path)
    # A model hub's index names files beside it.
    folder = source.parent if source.name.endswith(".index.json") else source
    return same_place(file, source) or same_place(file.parent, folder)


def export(weights: Weights, target: Location, progress: Progress = silent) -> None:
    """Verify the tensors, and stream them in the format that the target's suffix names."""
    verify_in_steps(weights.tensors.values(), "the weights", progress)
    _publish(target.parent, {target.name: _filler(weights, target, progress)})


def export_folder(
    weights: Weights, folder: Location, config: str | None, shard_bytes: int, progress: Progress
) -> None:
    """Write a folder for `from_pretrained`: the config, and one file or shards with an index."""
    verify_in_steps(weights.tensors.values(), "the weights", progress)
    files: dict[str, Fill] = {}
    if config is not None:
        files[CONFIG] = lambda output: output.write(config.encode())
    shards = _split_into_shards(weights.tensors, shard_bytes)
    for name, tensors in shards.items():
        files[name] = _filler(replace(weights, tensors=tensors), folder / name, progress)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.tensors.values())},
            "weight_map": {key: name for name, tensors in shards.items() for key in tensors},
        }
        files[_INDEX] = lambda output: output.write(json.dumps(index, indent=2).encode())
    with writing(folder):
        # The index goes first, so that no reader ever joins old shards with new ones.
        outdated = sorted(filter(_is_weights, folder.list_dir()), key=lambda name: name != _INDEX)
    _publish(folder, files, outdated)


def _split_into_shards(tensors: Mapping[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    """Return each file's tensors by its name. A tensor over the limit gets a file of its own."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {_LONE_FILE: shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}{SAFETENSORS}": shard
        for number, shard in enumerate(shards, 1)
    }


def _publish(folder: Location, files: Mapping[str, Fill], outdated: Iterable[str] = ()) -> None:
    """Write every file under a hidden name, and only then give them their own, in order."""
    storage = folder.storage
    drafts = {name: folder / f".ppckpt-{new_run_id()}.draft" for name in files}
    with writing(folder / next(iter(files)) if len(files) == 1 else folder):
        storage.make_dirs(folder.path)
        try:
            for name, fill in files.items():
                storage.write(drafts[name].path, fill)
            for name in outdated:
                storage.remove((folder / name).path)
            for name, draft in drafts.items():
                storage.move(draft.path, (folder / name).path)
        except BaseException:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    storage.remove(draft.path)
            raise
        storage.sync_dir(folder.path)


def _filler(weights: Weights, target: Location, progress: Progress) -> Fill:
    def fill(file: Writable) -> None:
        total = sum(tensor.nbytes for tensor in weights.tensors.values())
        with progress(f"Writing {target.name}", total) as advance:
            output = CountedOutput(file, advance)
            if target.name.endswith(SAFETENSORS):
                write_safetensors(output, weights.tensors, weights.framework, weights.record)
            elif target.name.endswith(TORCH_SUFFIXES):
                write_torch(output, weights.tensors)
            else:
                _write_pdparams(output, weights, target)

    return fill


def _write_pdparams(output: Writable, weights: Weights, target: Location) -> None:
    if weights.framework == "torch":
        logger.warning(
            "%s keeps PyTorch's names and layout, since only a model tells which weights to "
            "transpose. load_pretrained does that; paddle.load does not.",
            target,
        )
    value = weights.tensors
    if not weights.by_variable:
        value = state_dict_layout(value, weights.names)
    meta: dict[str, object] = {"framework": weights.framework, "use_order": weights.use_order}
    if weights.record:
        meta["record"] = weights.record
    write_indexed(output, encode(value, "weights"), f"{new_run_id()}-0", meta)
