"""`convert` and `average`: they read weights, change them, and write them alone."""

import re
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from ppckpt.cli import export, terminal
from ppckpt.cli.average import MeanTensor
from ppckpt.cli.sources import Source, read_together
from ppckpt.errors import ConfigError, MismatchError, some_of
from ppckpt.formats.contents import Contents, Weights
from ppckpt.runs import lookup
from ppckpt.runs.checkpoint import readable
from ppckpt.runs.entry import Entry
from ppckpt.runs.order import is_ahead
from ppckpt.runs.run import list_run
from ppckpt.runs.survey import run_directory
from ppckpt.storage import Location, PathLike, locate
from ppckpt.tensors import Tensor
from ppckpt.tensors.casts import is_float
from ppckpt.weights import hub_config, lora, to_torch
from ppckpt.weights.labels import describe_difference
from ppckpt.weights.record import Described, Record, describe

# Makes the weights to write from the sources and, if there is one, the base model.
Combine = Callable[[list[Source], Source | None, Namespace], Described]

# Each option that does nothing without another.
_NEEDS = {
    "--like": "--to",
    "--transpose": "--to",
    "--config": "--to",
    "--shard-size": "--to",
    "--qkv-groups": "--like",
    "--base": "--merge-lora",
    "--lora-scale": "--merge-lora",
}


def convert(arguments: Namespace) -> bool:
    return _write([arguments.source], _convert_one, arguments)


def average(arguments: Namespace) -> bool:
    paths = arguments.sources if arguments.last is None else _newest(arguments)
    return _write(paths, _average_all, arguments)


def _newest(arguments: Namespace) -> list[Location]:
    """Return a run's last saves, oldest first. One with several names counts once."""
    count = arguments.last
    path, *others = arguments.sources
    run = None if others else run_directory(lookup.fetch(path), arguments.allow)
    if run is None or count < 1:
        raise ConfigError("--last takes a number from 1 and one run, as in: average RUN --last 5.")
    points: dict[object, Entry] = {}
    with readable(run):
        for item in list_run(run).newest_first():
            # A best checkpoint is picked for its score, and repeats or lies between the others.
            if not item.is_copy and not item.is_named_best:
                points.setdefault(_point_of(item), item)
    if len(points) < count:
        raise ConfigError(
            f"{run} has only {terminal.counted(len(points), 'checkpoint')} to average "
            f"({some_of(item.relative_path for item in points.values())}). Give a smaller --last."
        )
    chosen = list(reversed(list(points.values())[:count]))
    *earlier, newest = chosen
    if ahead := [item.relative_path for item in earlier if is_ahead(item, newest)]:
        terminal.complain(
            f"warning: the run was rolled back to before {some_of(ahead)}, which is averaged all "
            "the same. To leave that out, name each checkpoint."
        )
    return [item.prefix for item in chosen]


def _point_of(item: Entry) -> object:
    """Return what two names of one save have in common, or else the name."""
    if item.step:
        return item.step
    if item.step is None and item.epoch is None:
        return item.relative_path
    return item.step, item.epoch


def _write(paths: Sequence[PathLike], combine: Combine, arguments: Namespace) -> bool:
    target = locate(arguments.target)
    _check_options(arguments, target)
    pattern = _open(arguments.like, arguments)
    base = _open(getattr(arguments, "base", None), arguments)

    def write(sources: list[Source]) -> dict[str, Any]:
        inputs = [source.contents for source in (pattern, base, *sources) if source]
        export.check_target(target, inputs, force=arguments.force)
        model, resized = combine(sources, base, arguments), list[str]()
        if pattern is not None:  # The pattern gives the final names, and the keys must meet them.
            model, resized = _to_torch(_rename(model, arguments), pattern, arguments)
        elif arguments.to:
            model, resized = _to_torch(model, None, arguments)
            model = _rename(model, arguments)
        else:
            model = _rename(model, arguments)
        weights = replace(model.weights, record={} if arguments.to else model.record.encode())
        if export.names_a_folder(target):
            config = _choose_config(model.record, pattern, inputs, resized, arguments)
            shard_bytes = arguments.shard_size or export.DEFAULT_SHARD_BYTES
            export.export_folder(weights, target, config, shard_bytes, terminal.progress_bar)
        else:
            export.export(weights, target, terminal.progress_bar)
        return {
            "ok": True,
            "path": target.path,
            "sources": [source.path for source in sources],
            "tensors": len(weights.tensors),
            "bytes": sum(tensor.nbytes for tensor in weights.tensors.values()),
        }

    report = read_together(paths, write, arguments)
    if arguments.json:
        terminal.print_json(report)
    else:
        terminal.say(
            f"Wrote {terminal.counted(report['tensors'], 'tensor')} "
            f"({terminal.size_text(report['bytes'])}) to {target}, from "
            f"{some_of(report['sources'])}."
        )
    return True


def _check_options(arguments: Namespace, target: Location) -> None:
    def is_given(flag: str) -> bool:
        value = getattr(arguments, flag.removeprefix("--").replace("-", "_"), None)
        return value is not None and value is not False and value != []

    for flag, needed in _NEEDS.items():
        if is_given(flag) and not is_given(needed):
            raise ConfigError(f"{flag} has no effect without {needed}. Add that, or leave it out.")
    export.check_suffix(target, to_torch=is_given("--to"))
    if (is_given("--config") or is_given("--shard-size")) and not export.names_a_folder(target):
        raise ConfigError(f"--config and --shard-size are for a folder, and {target} is a file.")


def _open(path: str | None, arguments: Namespace) -> Source | None:
    """Open a pattern or a base model, to which --extra does not apply."""
    if path is None:
        return None
    return lookup.read_contents(path, lambda found: Source(found, found.weights), arguments.allow)


def _convert_one(sources: list[Source], base: Source | None, arguments: Namespace) -> Described:
    model = describe(*sources[0])
    if arguments.merge_lora:
        folder = hub_config.folder_of(sources[0].contents)
        base_model = describe(*base) if base else None
        model = lora.merge_lora(model, base_model, folder, arguments.lora_scale, arguments.dtype)
    elif arguments.to and lora.has_lora(model.weights.tensors):
        _warn(f"{model.path} has LoRA's tensors. To add them to their weights, pass --merge-lora.")
    model = _select(model, arguments)
    tensors = dict(model.weights.tensors)
    for key, tensor in tensors.items():
        if (dtype := _dtype_for(tensor, arguments)) != tensor.dtype:
            # The mean of one tensor is a cast that reads it once, in small blocks.
            tensors[key] = MeanTensor([tensor], dtype, key)
    return model.with_tensors(tensors)


def _average_all(sources: list[Source], base: Source | None, arguments: Namespace) -> Described:
    if {"paddle", "torch"} <= {source.weights.framework for source in sources}:
        raise MismatchError(
            f"{some_of(source.path for source in sources)} mix PyTorch's layout with Paddle's, "
            "which transposes it. Load the PyTorch weights into the model, and save them first."
        )
    models = [_select(describe(*source), arguments) for source in sources]
    last = models[-1]
    for model in models:
        _check_is_same_model(model, last)
    # Integers count or index things, so the last source's are kept as they are.
    tensors = dict(last.weights.tensors)
    for key, tensor in tensors.items():
        if is_float(tensor.dtype) or tensor.dtype.startswith("complex"):
            terms = [model.weights.tensors[key] for model in models]
            tensors[key] = MeanTensor(terms, _dtype_for(tensor, arguments), key)
    return last.with_tensors(tensors)


def _check_is_same_model(model: Described, last: Described) -> None:
    tensors, others = model.weights.tensors, last.weights.tensors
    faults = [f"{key} is in only one" for key in sorted(tensors.keys() ^ others.keys())]
    faults += [
        f"{key} is {tensor!r} and {others[key]!r}"
        for key, tensor in tensors.items()
        if key in others and not _can_be_averaged(tensor, others[key])
    ]
    if faults:
        raise MismatchError(
            f"{model.path} and {last.path} are not of one model: {some_of(faults)}. "
            "Leave those out with --exclude."
        )
    labels = model.record.labels, last.record.labels
    if labels[0] and labels[1] and (difference := describe_difference(labels[0], labels[1])):
        _warn(f"{model.path} and {last.path} were trained with different labels: {difference}.")


def _can_be_averaged(one: Tensor, other: Tensor) -> bool:
    are_floats = is_float(one.dtype) and is_float(other.dtype)
    return one.shape == other.shape and (are_floats or one.dtype == other.dtype)


def _dtype_for(tensor: Tensor, arguments: Namespace) -> str:
    return arguments.dtype if arguments.dtype and is_float(tensor.dtype) else tensor.dtype


def _select(model: Described, arguments: Namespace) -> Described:
    keys = model.weights.tensors
    for pattern in arguments.select:
        if not any(map(pattern.search, keys)):
            raise ConfigError(
                f"--select {pattern.pattern} matches no key of {model.path}, which has: "
                f"{some_of(keys)}."
            )
    selected = [key for key in keys if not arguments.select or _matches(arguments.select, key)]
    selected = [key for key in selected if not _matches(arguments.exclude, key)]
    if not selected:
        raise ConfigError(f"No tensor of {model.path} is left to write. Exclude fewer.")
    return model.renamed({key: key for key in selected})


def _matches(patterns: Collection[re.Pattern[str]], key: str) -> bool:
    return any(pattern.search(key) for pattern in patterns)


def _rename(model: Described, arguments: Namespace) -> Described:
    new_keys = {key: key for key in model.weights.tensors}
    for pattern, replacement in arguments.rename:
        if not any(map(pattern.search, new_keys.values())):
            _warn(f"--rename {pattern.pattern} matches no key.")
        new_keys = {key: pattern.sub(replacement, new) for key, new in new_keys.items()}
    old_keys: dict[str, str] = {}
    for key, new in new_keys.items():
        if old_keys.setdefault(new, key) != key:
            raise ConfigError(
                f"--rename turns both {old_keys[new]} and {key} into {new}. Make it narrower."
            )
    return model.renamed(new_keys)


def _to_torch(
    model: Described, pattern: Source | None, arguments: Namespace
) -> tuple[Described, list[str]]:
    """Return the model in PyTorch's form, and the keys whose originals had another shape."""
    if model.weights.framework == "torch":
        if pattern is not None:
            raise ConfigError(f"{model.path} holds PyTorch weights already. Leave --like out.")
        return model, []
    options = to_torch.Options(transpose=arguments.transpose, qkv_groups=arguments.qkv_groups)
    if pattern is not None:
        if pattern.weights.framework == "paddle":
            raise ConfigError(f"--like needs PyTorch's weights, and {pattern.path} has Paddle's.")
        options.pattern, options.pattern_path = pattern.weights.tensors, pattern.path
    converted = to_torch.to_torch(model, options)
    for warning in converted.warnings:
        _warn(warning)
    weights = Weights(converted.tensors, framework="torch")
    return Described(model.path, weights, Record(config=model.record.config)), converted.resized


def _choose_config(
    record: Record,
    pattern: Source | None,
    inputs: list[Contents],
    resized: list[str],
    arguments: Namespace,
) -> str | None:
    """Return the folder's config: the given one, the pattern's, the recorded, or a source's."""
    if arguments.config is not None:
        return hub_config.read_config(locate(arguments.config))
    candidates = [pattern and hub_config.config_beside(pattern.contents), record.config]
    config = next(filter(None, [*candidates, *map(hub_config.config_beside, inputs)]), None)
    if config is None:
        _warn("No config.json is known, and from_pretrained needs one. Name it with --config.")
    elif resized:
        _warn(
            f"config.json is the original model's, in which {some_of(resized, 3)} had another "
            "shape or other labels. Edit it, or name the right one with --config."
        )
    return config


def _warn(message: str) -> None:
    terminal.complain(f"warning: {message}")
