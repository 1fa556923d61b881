"""Measure ppckpt beside Paddle, safetensors, PyTorch and the machine's own limits.

    python tools/benchmark.py                     # everything: half an hour, and 10 GB of disk
    python tools/benchmark.py resnet50 --rounds 3

docs/performance.md gives the method. It needs Linux and `pip install safetensors`.
"""

import argparse
import json
import multiprocessing
import pkgutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.timing import Results, Setup

# By name, since a section may have to set Paddle up before anything imports it.
SECTIONS = {
    "resnet50": "peers:compare",
    "resnet50-static": "peers:compare",
    "linear": "peers:compare",
    "small": "peers:compare",
    "first-calls": "first_calls:measure",
    "device": "devices:measure",
    "frozen": "options:frozen",
    "names": "options:names",
    "mirror": "mirror:measure",
    "hooks": "hooks:measure",
    "loop": "loop:measure",
    "overlap": "loop:overlap",
    "directory": "growth:with_checkpoints",
    "thousands": "growth:with_thousands",
    "reshard": "shards:reshard",
    "ranks": "many_ranks:many_ranks",
}


def measure(setup: Setup) -> Results:
    return pkgutil.resolve_name(f"benchmarks.{SECTIONS[setup.section]}")(setup)


def run(section: str, args: argparse.Namespace) -> Results:
    """Each section gets a new process, so that none inherits another's heap."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as folder,
        ProcessPoolExecutor(1, context) as pool,
    ):
        setup = Setup(section, Path(folder).resolve(), args.rounds, args.torch_python)
        return pool.submit(measure, setup).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each (default: 7)")
    parser.add_argument("--dir", type=Path, default="output", help="where to write (./output)")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw the main comparison into this PNG")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    args.dir.mkdir(parents=True, exist_ok=True)
    results = {}
    for section in args.sections or SECTIONS:
        results[section] = run(section, args)
        print(report.table(section, results[section]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        report.chart(results, args.chart)


if __name__ == "__main__":
    main()
