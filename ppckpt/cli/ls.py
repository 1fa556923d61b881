"""`ppckpt ls` and `ppckpt verify`: list checkpoints, and say which are damaged."""

import time
from argparse import Namespace
from typing import Any

from ppckpt.cli import terminal
from ppckpt.errors import CheckpointNotFoundError, ConfigError, some_of
from ppckpt.runs import lookup, order
from ppckpt.runs.checkpoint import readable
from ppckpt.runs.files import is_checkpoint, is_trainer_checkpoint
from ppckpt.runs.run import list_run
from ppckpt.runs.survey import Finding, survey
from ppckpt.storage import Location

_MAX_DEPTH = 3  # As in output/experiment/model/checkpoints.


def ls(arguments: Namespace) -> bool:
    location = lookup.fetch(arguments.path)
    try:
        runs = _survey(location, arguments, thorough=arguments.verify)
    except CheckpointNotFoundError:
        if not location.is_dir():
            raise
        runs = {}
    all_findings = [finding for findings in runs.values() for finding in findings]
    _check_metric(arguments.metric, all_findings)
    rows, rules = [], {}
    for run, findings in runs.items():
        best, rules[run.path] = _best(findings, arguments.metric, arguments.mode)
        for finding in findings:
            marks = {"newest": finding is findings[-1], "best": finding is best}
            rows.append({**_row(finding, location), "run": run.path, **marks})
    is_fine = not any(finding.damage for finding in all_findings)
    if arguments.json:
        distinct_rules = set(rules.values())
        terminal.print_json(
            {
                "ok": is_fine,
                "path": location.path,
                "best_by": distinct_rules.pop() if len(distinct_rules) == 1 else None,
                "runs": [{"path": path, "best_by": rule} for path, rule in rules.items()],
                "checkpoints": rows,
            }
        )
    elif rows:
        header = ["NAME", "STEP", "EPOCH", "METRICS", "SIZE", "AGE", ""]
        table = [header, *(_cells(row, rules[row["run"]]) for row in rows)]
        terminal.print_table(table, right=(1, 2, 4, 5))
        report_damage(all_findings)
    else:
        _say_that_it_has_no_run(location)
    return is_fine


def _check_metric(metric: str | None, findings: list[Finding]) -> None:
    known = _metrics(findings)
    if metric is not None and metric not in known:
        raise ConfigError(
            f"No checkpoint has the metric {metric!r}. They have: {some_of(known, 12) or 'none'}."
        )


def _say_that_it_has_no_run(folder: Location) -> None:
    with readable(folder):
        similar = some_of(lookup.traces(folder))
    if similar:
        terminal.say(f"{folder} holds no run, but has {similar}. Give the path of one.")
    else:
        terminal.say(f"{folder} holds no checkpoint.")


def verify(arguments: Namespace) -> bool:
    location = lookup.fetch(arguments.path)
    runs = _survey(location, arguments, thorough=True)
    rows = [_row(finding, location) for findings in runs.values() for finding in findings]
    is_fine = not any(row["error"] for row in rows)
    if arguments.json:
        terminal.print_json({"ok": is_fine, "path": location.path, "checkpoints": rows})
    else:
        terminal.print_table([[row["name"], _verdict(row)] for row in rows])
    return is_fine


def report_damage(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.damage:
            terminal.complain(finding.damage)


def _survey(
    location: Location, arguments: Namespace, *, thorough: bool
) -> dict[Location, list[Finding]]:
    """Examine the checkpoints at a path or in the runs below it, and return them by run."""
    with readable(location):
        is_folder = not is_checkpoint(location) and location.is_dir()
        runs = _runs(location) if is_folder and not is_trainer_checkpoint(location) else []
    progress = terminal.progress_bar
    return {
        run: survey(run, thorough=thorough, allow=arguments.allow, progress=progress)
        for run in runs or [location]
    }


def _runs(folder: Location, depth: int = 0) -> list[Location]:
    """Find the runs at a folder and below it."""
    try:
        entries, listing = list_run(folder).found, folder.list_dir()
    except PermissionError:
        if not depth:
            raise
        terminal.complain(f"warning: {folder} cannot be read, and is left out.")
        return []
    runs = [folder] if entries else []
    checkpoint_names = {entry.folder or entry.name for entry in entries}
    others = sorted(name for name in listing.keys() - checkpoint_names if not name.startswith("."))
    subfolders = [name for name in others if listing[name].is_dir]
    # Loose weights, such as an export, may lie beside the runs.
    is_a_run = any(entry.manifest or entry.folder for entry in entries)
    if is_a_run:
        if inner := [name for name in subfolders if lookup.holds_checkpoints(folder / name)]:
            terminal.complain(
                f"warning: {folder} also holds the run {some_of(inner)}, which is left out. Give "
                "its own path."
            )
    elif depth < _MAX_DEPTH:
        for name in subfolders:
            runs += _runs(folder / name, depth + 1)
    return runs


def _metrics(findings: list[Finding]) -> list[str]:
    """List the metrics' names, those of the newest checkpoint first."""
    names = (name for finding in reversed(findings) for name in finding.listed.metrics)
    return list(dict.fromkeys(names))


def _best(
    findings: list[Finding], metric: str | None, mode: str | None
) -> tuple[Finding | None, str | None]:
    """Return the best sound checkpoint, and the rule that chose it."""
    entries = [finding.listed for finding in findings]
    sound = [finding.listed for finding in findings if not finding.damage]
    ranking = order.ranking(entries, metric, mode)
    if not ranking and not order.best_first(sound, None):
        # A guess, which only this report makes: `prune` asks for the metric.
        ranking = order.ranking(entries, next(iter(_metrics(findings)), None), mode)
    candidates = order.best_first(sound, ranking)
    if not candidates:
        return None, None
    best = next(finding for finding in findings if finding.listed is candidates[0])
    if ranking and order.ranked(candidates, *ranking):
        return best, f"{ranking.mode} {ranking.metric}"
    return best, "name"


def _row(finding: Finding, within: Location) -> dict[str, Any]:
    entry = finding.listed
    inside = entry.prefix.path.startswith(f"{within}/")
    return {
        "name": entry.prefix.path.removeprefix(f"{within}/") if inside else entry.name,
        "path": entry.prefix.path,
        "step": entry.step,
        "epoch": entry.epoch,
        "metrics": entry.metrics,
        "size": finding.size,
        "age": max(time.time() - entry.modified, 0.0) if entry.modified else None,
        "checksums": finding.has_checksums,
        "copy": entry.is_copy,
        "damaged": finding.damage is not None and not finding.unsupported,
        "unsupported": finding.unsupported,
        "error": finding.damage,
    }


def _cells(row: dict[str, Any], rule: str | None) -> list[str]:
    best = "best" if rule == "name" else f"best ({rule})"
    marks = [mark for mark in ("newest", "best", "copy", "damaged", "unsupported") if row[mark]]
    return [
        row["name"],
        *("-" if row[count] is None else str(row[count]) for count in ("step", "epoch")),
        terminal.metrics_text(row["metrics"]) or "-",
        "-" if row["size"] is None else terminal.size_text(row["size"]),
        "-" if row["age"] is None else terminal.age_text(row["age"]),
        ", ".join(best if mark == "best" else mark for mark in marks),
    ]


def _verdict(row: dict[str, Any]) -> str:
    if row["error"]:
        return f"{'damaged' if row['damaged'] else 'not checked'}: {row['error']}"
    return "ok" if row["checksums"] else "ok (well formed; ppckpt's checksums do not cover it)"
