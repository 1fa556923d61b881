"""`ppckpt diff`: compares two checkpoints' weights, or all of their state."""

import re
from argparse import Namespace
from typing import Any

from ppckpt.cli import terminal
from ppckpt.cli.average import largest_difference
from ppckpt.cli.sources import Source, made_by, read_together, split_state
from ppckpt.errors import ConfigError
from ppckpt.formats.contents import Contents
from ppckpt.runs import provenance
from ppckpt.runs.position import describe
from ppckpt.runs.progress import verify_in_steps
from ppckpt.tensors import Tensor

_KINDS_OF_DIFFERENCE = ("only_in_a", "only_in_b", "shapes", "dtypes", "values", "settings")
# These are the same or not, and the size of their difference means nothing.
_RANDOM_STATE = re.compile(r"(generators|tracker): |other ranks: \d+\.(generators|tracker)\b")


def diff(arguments: Namespace) -> bool:
    if arguments.all and arguments.extra:
        raise ConfigError("--all compares every extra. Leave --extra out, or --all.")
    report = read_together(
        [arguments.a, arguments.b],
        lambda sources: _report(sources[0], sources[1], arguments),
        arguments,
    )
    if arguments.json:
        terminal.print_json(report)
    else:
        _print(report, arguments)
    return report["ok"]


def _report(first: Source, second: Source, arguments: Namespace) -> dict[str, Any]:
    tensors = [dict(source.weights.tensors) for source in (first, second)]
    settings: list[dict[str, Any]] = [{}, {}]
    parts = {f"extra {arguments.extra}" if arguments.extra else "weights": None}
    if arguments.all:
        for side, source in enumerate((first, second)):
            for part, state in _other_parts(source.contents).items():
                parts[part] = None
                more_tensors, more_settings = split_state(state)
                tensors[side] |= {f"{part}: {key}": each for key, each in more_tensors.items()}
                settings[side] |= {f"{part}: {key}": each for key, each in more_settings.items()}
    a, b = (tensors[side] | settings[side] for side in (0, 1))
    report = {
        "a": first.path,
        "b": second.path,
        "parts": list(parts),
        "only_in_a": [key for key in a if key not in b],
        "only_in_b": [key for key in b if key not in a],
        **_compare_tensors(tensors[0], tensors[1], arguments.atol),
        "settings": _compare_settings(a, b),
    }
    if arguments.all:
        jobs = [made_by(source.contents) for source in (first, second)]
        report["made_by"] = provenance.changed_values(*jobs) if all(jobs) else {}
    return {"ok": not any(report[kind] for kind in _KINDS_OF_DIFFERENCE), **report}


def _other_parts(contents: Contents) -> dict[str, Any]:
    """Return, by name, all that a checkpoint holds beside its weights."""
    contents.pin()
    entry, trained = describe(contents), contents.trained_weights()
    position = {"step": entry.step, "epoch": entry.epoch}
    parts = {
        "trained weights": trained and trained.tensors,
        "optimizer": contents.optimizer(),
        "extras": contents.extras(),
        "states": contents.portable_states(),
        "position": {key: count for key, count in position.items() if count is not None},
        "metrics": entry.metrics,
    }
    for rank in range(contents.manifest.world_size if contents.manifest else 0):
        own = contents.rank_state(rank)
        if rank == 0:
            parts |= {part: own.get(part) for part in ("rates", "generators", "tracker")}
        else:
            by_rank = parts.setdefault("other ranks", {})
            by_rank[rank] = {part: own.get(part) for part in ("extras", "generators", "tracker")}
    return {part: state for part, state in parts.items() if state}


def _compare_tensors(a: dict[str, Tensor], b: dict[str, Tensor], atol: float) -> dict[str, Any]:
    shared = [key for key in a if key in b]
    same_shape = [key for key in shared if a[key].shape == b[key].shape]
    to_read = [side[key] for side in (a, b) for key in same_shape]
    verify_in_steps(to_read, "the tensors", terminal.progress_bar)
    with terminal.progress_bar("Comparing", sum(a[key].nbytes for key in same_shape)) as advance:
        gaps = {key: largest_difference(a[key], b[key], advance) for key in same_shape}
    measurable = [gap for key, gap in gaps.items() if not _RANDOM_STATE.match(key)]
    other_dtype = [key for key in shared if a[key].dtype != b[key].dtype]
    return {
        "shapes": {key: [a[key].shape, b[key].shape] for key in shared if key not in gaps},
        "dtypes": {key: [a[key].dtype, b[key].dtype] for key in other_dtype},
        "values": {key: gap for key, gap in gaps.items() if gap > atol},
        "compared": len(gaps),
        "largest_difference": max(measurable, default=0.0),
    }


def _compare_settings(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    """Compare the values that are no tensors, on one side at least. NaN equals NaN."""
    found = {}
    for key in (key for key in a if key in b):
        pair = ["a tensor" if isinstance(each, Tensor) else each for each in (a[key], b[key])]
        if pair[0] != pair[1] and repr(pair[0]) != repr(pair[1]):
            found[key] = pair
    return found


def _print(report: dict[str, Any], arguments: Namespace) -> None:
    values, brief = report["values"], terminal.brief_json
    rows = [
        *([key, f"only in {report['a']}"] for key in report["only_in_a"]),
        *([key, f"only in {report['b']}"] for key in report["only_in_b"]),
        *([key, f"shape {list(a)} and {list(b)}"] for key, (a, b) in report["shapes"].items()),
        *([key, f"dtype {a} and {b}"] for key, (a, b) in report["dtypes"].items()),
        *([key, f"differs by up to {gap:.6g}"] for key, gap in values.items()),
        *([key, f"{brief(a)} and {brief(b)}"] for key, (a, b) in report["settings"].items()),
    ]
    terminal.print_table(rows)
    subject = "checkpoints" if arguments.all else "weights"
    largest = [key for key, gap in values.items() if gap == report["largest_difference"]]
    where = f", in {largest[0]}" if largest else ""
    terminal.say(
        f"The {subject} {'are the same' if report['ok'] else 'differ'}: "
        f"{terminal.counted(report['compared'], 'tensor')} compared, largest difference "
        f"{report['largest_difference']:.6g}{where}."
    )
    if arguments.all:
        terminal.say(f"Compared: {', '.join(report['parts'])}.")
    else:
        terminal.say(
            f"Only the {report['parts'][0]} {'was' if arguments.extra else 'were'} compared. "
            "--all compares the optimizer, the position and all other state too."
        )
    if changes := report.get("made_by"):
        terminal.say("The jobs that saved them differ, which does not count:")
        terminal.print_table([[f"  {key}", f"{a} and {b}"] for key, (a, b) in changes.items()])
