"""`repair`, `prune`, `rm` and `cp`."""

import os
from argparse import Namespace
from typing import Any

from ppckpt.cli import terminal
from ppckpt.cli.cp import Copier
from ppckpt.cli.ls import report_damage
from ppckpt.errors import ConfigError
from ppckpt.projects import layouts
from ppckpt.runs import lookup, order, train_results, upkeep
from ppckpt.runs.checkpoint import readable
from ppckpt.runs.entry import Entry
from ppckpt.runs.retention import Keep, expired
from ppckpt.runs.run import list_run
from ppckpt.runs.survey import examine
from ppckpt.storage import Location, locate


def repair(arguments: Namespace) -> bool:
    directory = upkeep.existing_run(locate(arguments.path))
    actions = upkeep.repair(directory)
    findings = (examine(item, False) for item in list_run(directory).entries)
    damaged = [
        finding for finding in findings if finding and finding.damage and not finding.unsupported
    ]
    if arguments.json:
        names = [finding.listed.relative_path for finding in damaged]
        terminal.print_json(
            {"ok": not damaged, "path": directory.path, "actions": actions, "damaged": names}
        )
    else:
        for action in actions or ["nothing to repair"]:
            terminal.say(f"{directory}: {action}.")
    report_damage(damaged)
    return not damaged


def prune(arguments: Namespace) -> bool:
    directory = upkeep.existing_run(locate(arguments.path))
    with readable(directory):
        found = list_run(directory).entries
    keep = _keep(arguments, directory, found)
    deleted, kept, damaged = upkeep.prune(
        directory,
        keep,
        dry_run=arguments.dry_run,
        progress=terminal.progress_bar,
        foreign=arguments.foreign,
    )
    if not arguments.dry_run:
        train_results.drop_missing(directory)
    facts = {
        "ok": not damaged,
        "path": directory.path,
        "kept": [item.relative_path for item in kept],
        "damaged": [finding.listed.relative_path for finding in damaged],
    }
    _report_deleted({item.relative_path: item for item in deleted}, arguments, facts)
    if not arguments.json:
        terminal.say(f"That leaves {terminal.counted(len(found) - len(deleted), 'checkpoint')}.")
    own, every = (expired(found, keep, lambda *_: True, foreign=wider) for wider in (False, True))
    if not arguments.foreign and (spared := len(every) - len(own)):
        terminal.complain(
            f"No rule keeps {terminal.counted(spared, 'checkpoint')} that other programs or jobs "
            "saved. Only --foreign deletes those."
        )
    report_damage(damaged)
    return not damaged


def _keep(arguments: Namespace, directory: Location, found: list[Entry]) -> Keep:
    last, best, every, hours = arguments.last, arguments.best, arguments.every, arguments.hours
    if not best and (last, every, hours) == (None, None, None):
        raise ConfigError(
            "Say what to keep, with --keep-last, --keep-best, --keep-every or --keep-hours."
        )
    if not best:
        if arguments.metric is not None:
            raise ConfigError("--metric goes with --keep-best, as in --keep-best 1 --metric acc.")
        return Keep(last, every=every, hours=hours)
    by = order.ranking(found, arguments.metric, arguments.mode)
    if by is None:
        raise ConfigError(
            f"{directory} has recorded no metric to rank by. Name one, as in --keep-best 1 "
            "--metric acc."
        )
    return Keep(last, best, by.metric, by.mode, every, hours)


def rm(arguments: Namespace) -> bool:
    deleted = upkeep.remove([locate(path) for path in arguments.paths], dry_run=arguments.dry_run)
    if not arguments.dry_run:
        for run in {layouts.places_of(entry.prefix)[-1][0] for entry in deleted}:
            train_results.drop_missing(run)
    _report_deleted({item.prefix.path: item for item in deleted}, arguments, {"ok": True})
    return True


def _report_deleted(deleted: dict[str, Entry], arguments: Namespace, facts: dict[str, Any]) -> None:
    freed = sum(item.size or 0 for item in deleted.values())
    if arguments.json:
        terminal.print_json(
            {**facts, "dry_run": arguments.dry_run, "deleted": list(deleted), "bytes": freed}
        )
        return
    verb = "Would delete" if arguments.dry_run else "Deleted"
    for name in deleted:
        terminal.say(f"{verb} {name}")
    count = terminal.counted(len(deleted), "checkpoint")
    terminal.say(f"{verb} {count} ({terminal.size_text(freed)}).")


def cp(arguments: Namespace) -> bool:
    target = locate(arguments.target)
    copier = Copier(arguments.force, arguments.allow, terminal.progress_bar)
    copied = copier.copy(
        lookup.fetch(arguments.source), target, into=arguments.target.endswith(("/", os.sep))
    )
    if arguments.json:
        terminal.print_json(
            {"ok": not copied.damaged, "copied": copied.paths, "errors": copied.damaged}
        )
    else:
        for path in copied.paths:
            terminal.say(f"Copied to {path}")
        if copied.unchanged:
            terminal.say(
                f"{target} had {terminal.counted(len(copied.unchanged), 'checkpoint')} already."
            )
    for damage in copied.damaged:
        terminal.complain(f"Not copied: {damage}")
    return not copied.damaged
