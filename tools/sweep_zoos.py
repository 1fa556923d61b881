"""Shrinks the suites' own configs onto drawn data, and gives each to `ppckpt check`.

    export PPCKPT_PADDLEOCR=~/PaddleOCR PPCKPT_PADDLESEG=~/PaddleSeg
    python tools/sweep_zoos.py sweep --only PaddleOCR PaddleSeg

Each result is appended to results.jsonl in the folder, and a second call goes on from there.
docs/zoos.md has the details.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from zoos import config_files, drawing, forking, shrinking

from ppckpt.cli.main import main as ppckpt_main

Result = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One config of the list. zoos/configs.yml explains the fields."""

    suite: str
    config: str
    divisor: float | None = None
    workers: int = 0
    changes: dict[str, Any] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.config}"

    @property
    def variable(self) -> str:
        """The environment variable that names the suite's checkout."""
        return f"PPCKPT_{self.suite.upper()}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, help="for the data, the shrunken configs and the results")
    add("--list", type=Path, default=Path(__file__).parent / "zoos/configs.yml", help="the configs")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="those whose names hold a TEXT")
    add("--retry", action="store_true", help="check those that were not exact again")
    add("--epoch-end", action="store_true", help="also resume from the first epoch's end")
    add("--fork", action="store_true", help="import Paddle once, and fork the jobs (Linux)")
    return parser.parse_args()


def read_entries(path: Path, only: list[str]) -> list[Entry]:
    listed = yaml.safe_load(path.read_text(encoding="utf-8"))
    entries = [
        Entry(suite, config, **(options or {}))
        for suite, configs in listed.items()
        for config, options in configs.items()
    ]
    # The order of `only` comes first, so that it can say what is most urgent.
    chosen = {entry.name: entry for text in only for entry in entries if text in entry.name}
    if not chosen:
        sys.exit(f"No config in {path} has any of these in its name: {', '.join(only)}")
    for entry in chosen.values():
        if not os.path.isdir(os.getenv(entry.variable, "")):
            sys.exit(f"Set {entry.variable} to a checkout, or leave it out with --only.")
    return list(chosen.values())


def read_results(path: Path) -> dict[str, Result]:
    """Return the latest result of each config."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def shrink(entry: Entry, checkout: Path, folder: Path) -> list[str]:
    """Write the shrunken config, and return the command that trains it."""
    suite = shrinking.SUITES[entry.suite]
    config = config_files.read(checkout / suite.configs / entry.config)
    output = folder / Path(entry.config).stem
    setup = shrinking.Setup(folder / "data", output, entry.workers, entry.divisor)
    arguments = suite.shrink(config, setup)
    for key, value in entry.changes.items():
        config_files.change(config, key, value)
    shrunken = folder / "configs" / entry.name
    shrunken.parent.mkdir(parents=True, exist_ok=True)
    config_files.write(config, shrunken)
    script = str(checkout / "tools/train.py")
    return [sys.executable, script, "--config", str(shrunken), *arguments, *entry.arguments]


def check(entry: Entry, folder: Path, *, epoch_end: bool) -> Result:
    """Return the report of `ppckpt check`. Its verdict is `did_not_train` if it had none."""
    checkout = Path(os.environ[entry.variable]).resolve()
    command = shrink(entry, checkout, folder)
    # Most epochs have three steps, so the two steps that are compared lie in different epochs.
    options = ["--at=2", "--steps=2", f"--epoch-within={3 if epoch_end else 0}"]
    options += ["--json", "--check-finite", "--timeout=600"]
    paths = [*filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)), str(checkout)]
    printed, previous_folder = io.StringIO(), Path.cwd()
    with (
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, paths))),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        os.chdir(checkout)  # The configs name dictionaries by relative paths.
        try:
            status = ppckpt_main(["check", *options, *command])
        finally:
            os.chdir(previous_folder)
    if status > 2:  # Ctrl-C or a signal.
        sys.exit(status)
    return {"verdict": "did_not_train"} | json.loads(printed.getvalue())


def describe(result: Result) -> str:
    line = f"{result['verdict']:<14}{result['name']}"
    if difference := result.get("difference"):
        return f"{line}: {difference['description']}. {difference['explanation']}"
    if error := result.get("error"):
        return f"{line}: {error.splitlines()[-1]}"
    return line


def main() -> int:
    arguments = parse_arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # With more, sums depend on the threads' timing.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask a server for its newest version.
    entries = read_entries(arguments.list, arguments.only)
    folder = arguments.folder.resolve()
    if not (folder / "data/coco.json").exists():  # It is written last.
        drawing.draw_data(folder / "data")
    results_file = folder / "results.jsonl"
    results = read_results(results_file)
    with forking.forked_jobs() if arguments.fork else contextlib.nullcontext():
        for entry in entries:
            asked = {"entry": asdict(entry), "epoch_end": arguments.epoch_end}
            result = results.get(entry.name, {})
            is_current = result.get("asked") == asked
            if not is_current or (arguments.retry and result["verdict"] != "exact"):
                started = time.monotonic()
                result = {"name": entry.name, "asked": asked}
                result |= check(entry, folder, epoch_end=arguments.epoch_end)
                result["seconds"] = round(time.monotonic() - started)
                with results_file.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)
                results[entry.name] = result
            print(describe(result), flush=True)
    verdicts = Counter(results[entry.name]["verdict"] for entry in entries)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 0 if verdicts.keys() == {"exact"} else 1


if __name__ == "__main__":
    sys.exit(main())
