"""`ppckpt inspect`: shows what one checkpoint holds, and what made it."""

import shlex
import time
from argparse import Namespace
from collections import Counter
from typing import Any

from ppckpt.cli import terminal
from ppckpt.cli.average import statistics
from ppckpt.cli.sources import as_json, made_by, split_state
from ppckpt.errors import some_of
from ppckpt.formats.contents import Contents
from ppckpt.projects import layouts
from ppckpt.runs import lookup, provenance
from ppckpt.runs.position import describe
from ppckpt.runs.progress import verify_in_steps
from ppckpt.tensors import Tensor

_STATISTICS = ("min", "max", "mean", "nan", "inf")


def inspect(arguments: Namespace) -> bool:
    report = lookup.read_contents(
        arguments.path, lambda contents: _report(contents, arguments.stats), arguments.allow
    )
    if arguments.json:
        terminal.print_json(report)
    else:
        _print_summary(report)
        if not arguments.summary:
            _print_details(report, _STATISTICS if arguments.stats else ())
    return True


def _report(contents: Contents, with_statistics: bool) -> dict[str, Any]:
    contents.pin()
    entry, weights = describe(contents), contents.weights
    slots, settings = split_state(contents.optimizer() or {})
    extras = {name: split_state(state) for name, state in contents.extras().items()}
    listed: list[tuple[dict[str, Any], Tensor]] = []  # Each row of the report, with its tensor.

    def list_rows(tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
        rows = [_row(key, tensor) for key, tensor in tensors.items()]
        listed.extend(zip(rows, tensors.values()))
        return rows

    report = {
        "ok": True,
        "path": contents.path,
        "step": entry.step,
        "epoch": entry.epoch,
        "metrics": entry.metrics,
        "size": contents.size,
        "saved": entry.manifest.created if entry.manifest else None,
        "ranks": entry.manifest.world_size if entry.manifest else None,
        "made_by": made_by(contents),
        "framework": weights.framework,
        "files": _file_sizes(contents),
        "tensors": list_rows(weights.tensors),
        "optimizer": list_rows(slots),
        "extras": {
            name: {"tensors": list_rows(tensors), "totals": _totals(tensors), "settings": rest}
            for name, (tensors, rest) in extras.items()
        },
        "totals": {"weights": _totals(weights.tensors), "optimizer": _totals(slots)},
        "optimizer_settings": settings,
        "states": as_json(contents.states()),
    }
    if with_statistics:
        _add_statistics(listed, entry.name)
    return report


def _add_statistics(listed: list[tuple[dict[str, Any], Tensor]], name: str) -> None:
    tensors = [tensor for _, tensor in listed]
    verify_in_steps(tensors, name, terminal.progress_bar)
    with terminal.progress_bar("Measuring", sum(tensor.nbytes for tensor in tensors)) as advance:
        for row, tensor in listed:
            row.update(statistics(tensor, advance))


def _file_sizes(contents: Contents) -> dict[str, int | None]:
    """Return each file's size, or None if it is missing. Some formats do not list their files."""
    files = list(contents.files().values())
    if contents.manifest:
        files.append(contents.prefix + layouts.MANIFEST)
    sizes = {}
    for file in files:
        status = file.stat()
        sizes[file.path.removeprefix(f"{contents.prefix.parent}/")] = status and status.size
    return sizes


def _row(name: str, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "bytes": tensor.nbytes,
    }


def _totals(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        "tensors": len(tensors),
        "values": sum(tensor.size for tensor in tensors.values()),
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "dtypes": dict(Counter(tensor.dtype for tensor in tensors.values())),
    }


def _print_summary(report: dict[str, Any]) -> None:
    totals, saved = report["totals"], report["saved"]
    has_optimizer = report["optimizer"] or report["optimizer_settings"]
    extras = [
        f"{name} ({_totals_text(extra['totals'])})" if extra["tensors"] else name
        for name, extra in report["extras"].items()
    ]
    facts = {
        "step": report["step"],
        "epoch": report["epoch"],
        "metrics": terminal.metrics_text(report["metrics"]) or None,
        "saved": saved and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(saved)),
        "size": terminal.size_text(report["size"]),
        "ranks": report["ranks"] if report["ranks"] != 1 else None,
        "layout": "PyTorch's" if report["framework"] == "torch" else None,
        "weights": _totals_text(totals["weights"]) if report["tensors"] else "none",
        "optimizer": _totals_text(totals["optimizer"]) if has_optimizer else "no state",
        "extras": some_of(extras, 12) or None,
        "states": some_of(report["states"], 12) or None,
        **_origin(report["made_by"] or {}),
    }
    terminal.say(report["path"])
    known = {name: fact for name, fact in facts.items() if fact is not None}
    terminal.print_table([[f"  {name}", str(fact)] for name, fact in known.items()])


def _origin(job: dict[str, Any]) -> dict[str, str | None]:
    versions = [f"{name} {version}" for name, version in job.get("versions", {}).items() if version]
    return {
        "command": shlex.join(job.get("command", [])) or None,
        "versions": ", ".join(versions) or None,
        "git commit": job.get("git_commit"),
    }


def _totals_text(totals: dict[str, Any]) -> str:
    parts = [
        terminal.counted(totals["tensors"], "tensor"),
        terminal.counted(totals["values"], "value"),
        terminal.size_text(totals["bytes"]),
        *totals["dtypes"],
    ]
    return ", ".join(parts)


def _print_details(report: dict[str, Any], columns: tuple[str, ...]) -> None:
    files = [
        [f"  {name}", "missing" if size is None else terminal.size_text(size)]
        for name, size in report["files"].items()
    ]
    if files:
        _print_title("Files")
        terminal.print_table(files, right=[1])
    config = (report["made_by"] or {}).get("config") or {}
    sections = {
        "Config": (provenance.flattened(config), []),
        "States": (report["states"], []),
        "Weights": ({}, report["tensors"]),
        "Optimizer": (report["optimizer_settings"], report["optimizer"]),
        **{f"Extra {name}": (e["settings"], e["tensors"]) for name, e in report["extras"].items()},
    }
    header = ["  NAME", "SHAPE", "DTYPE", "SIZE", *map(str.upper, columns)]
    for title, (values, rows) in sections.items():
        if values or rows:
            _print_title(title)
            terminal.print_table(
                [[f"  {key}", terminal.brief_json(value)] for key, value in values.items()]
            )
        if rows:
            table = [header, *(_cells(row, columns) for row in rows)]
            terminal.print_table(table, right=range(3, len(header)))


def _print_title(title: str) -> None:
    terminal.say()
    terminal.say(f"{title}:")


def _cells(row: dict[str, Any], columns: tuple[str, ...]) -> list[str]:
    return [
        f"  {row['name']}",
        str(row["shape"]),
        row["dtype"],
        terminal.size_text(row["bytes"]),
        *(_number_text(row[column]) for column in columns),
    ]


def _number_text(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:.6g}" if isinstance(number, float) else str(number)
