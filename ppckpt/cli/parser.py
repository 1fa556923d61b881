"""The commands and their arguments."""

import functools
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection
from typing import NoReturn

import ppckpt
from ppckpt.cli.terminal import plain

_PATH = "a checkpoint's prefix or file, a run directory, a URL or another program's weights"
_SUMMARIES = {
    "ls": "list the checkpoints of a run, or of each run in a folder",
    "inspect": "show a summary, the states and the tensors",
    "verify": "check every byte of a checkpoint, or of a whole run",
    "diff": "compare two checkpoints' weights, or all of their state",
    "repair": "finish a commit, clear staging, rebuild the record",
    "prune": "delete what no rule keeps",
    "rm": "delete checkpoints, with all of their files",
    "cp": "copy a checkpoint or a run, even while a job is writing it",
    "convert": "write the weights alone, for Paddle or for PyTorch",
    "average": "average the weights of checkpoints",
    "doctor": "try each device, and a directory or URL, and report",
    "run": "run an unedited trainer so that it survives any kill",
    "check": "measure whether a command's job resumes exactly",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


def build_parser(words: Collection[str] | None = None) -> ArgumentParser:
    """Build the parser. Given the words to parse, it spares the arguments of other commands."""
    parser = _Parser(
        prog="ppckpt",
        description="Look at, check, tidy and convert checkpoints. Needs no Paddle.",
        epilog="Exit status: 0 fine, 1 damage or a difference, 2 a wrong call.",
    )
    parser.add_argument("--version", action="version", version=f"ppckpt {ppckpt.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _SUMMARIES.items():
        is_wanted = words is None or name in words
        command = commands.add_parser(name, help=summary, description=summary, add_help=is_wanted)
        if is_wanted:
            handler, add_arguments = _COMMANDS[name]
            add_arguments(command)
            command.set_defaults(handler=handler)
    return parser


def _json_argument(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="report as JSON")


def _reading_arguments(command: ArgumentParser) -> None:
    _json_argument(command)
    command.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CLASS",
        help="a class that a pickle you trust may build, such as argparse.Namespace",
    )


def _ls_arguments(ls: ArgumentParser) -> None:
    _reading_arguments(ls)
    ls.add_argument("path", metavar="DIR", help=_PATH)
    _ranking_arguments(ls)
    ls.add_argument("--verify", action="store_true", help="read all data to look for damage")


def _inspect_arguments(inspect: ArgumentParser) -> None:
    _reading_arguments(inspect)
    inspect.add_argument("path", metavar="PATH", help=_PATH)
    inspect.add_argument("--stats", action="store_true", help="read the data: ranges and NaNs")
    inspect.add_argument("-s", "--summary", action="store_true", help="print only the summary")


def _verify_arguments(verify: ArgumentParser) -> None:
    _reading_arguments(verify)
    verify.add_argument("path", metavar="PATH", help=_PATH)


def _diff_arguments(diff: ArgumentParser) -> None:
    _reading_arguments(diff)
    diff.add_argument("a", metavar="A", help=_PATH)
    diff.add_argument("b", metavar="B", help="likewise")
    diff.add_argument(
        "--atol",
        type=_number_from_zero,
        default=0.0,
        help="the largest difference that counts as none",
    )
    diff.add_argument(
        "--extra", metavar="NAME", help="take this extra, such as ema, in place of the weights"
    )
    diff.add_argument(
        "--all", action="store_true", help="also compare the optimizer and all other state"
    )


def _repair_arguments(repair: ArgumentParser) -> None:
    _json_argument(repair)
    repair.add_argument("path", metavar="DIR", help="a run directory")


def _rm_arguments(rm: ArgumentParser) -> None:
    _json_argument(rm)
    rm.add_argument(
        "paths", metavar="PATH", nargs="+", help="a checkpoint's prefix, file or folder"
    )
    rm.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")


def _cp_arguments(cp: ArgumentParser) -> None:
    _reading_arguments(cp)
    cp.add_argument("source", metavar="SRC", help=_PATH)
    cp.add_argument("target", metavar="DST", help="a directory, or a new name for one checkpoint")
    cp.add_argument("-f", "--force", action="store_true", help="replace what has the same name")


def _convert_arguments(convert: ArgumentParser) -> None:
    from ppckpt.cli.convert_arguments import add_convert_arguments

    _reading_arguments(convert)
    add_convert_arguments(convert)


def _average_arguments(average: ArgumentParser) -> None:
    from ppckpt.cli.convert_arguments import add_average_arguments

    _reading_arguments(average)
    add_average_arguments(average)


def _doctor_arguments(doctor: ArgumentParser) -> None:
    _json_argument(doctor)
    doctor.add_argument(
        "path", metavar="DIR", nargs="?", default=".", help="where you would save (default: here)"
    )


def _run_arguments(command: ArgumentParser) -> None:
    from ppckpt.cli import run

    run.add_arguments(command)


def _check_arguments(check: ArgumentParser) -> None:
    from ppckpt.cli import run

    _json_argument(check)
    for flag, default, least, summary in (
        ("--at", 3, 1, "save the first checkpoint after N steps"),
        ("--steps", 5, 1, "compare N steps after a checkpoint"),
        ("--epoch-within", 30, 0, "also cross an epoch's end that is at most N steps further"),
        ("--max-steps", 1000, 1, "wait N steps for a job that saves when it likes"),
    ):
        check.add_argument(
            flag,
            type=functools.partial(_whole_number, least=least),
            default=default,
            metavar="N",
            help=f"{summary} (default: {default})",
        )
    check.add_argument(
        "--timeout",
        type=_number_from_zero,
        metavar="SECONDS",
        help="the most for each start of the job",
    )
    run.add_command_arguments(check)
    check.epilog = "Exit status: 0 it resumes exactly, 1 it does not, 2 nothing to check."


def _prune_arguments(prune: ArgumentParser) -> None:
    _json_argument(prune)
    prune.add_argument("path", metavar="DIR", help="a run directory")
    for rule, default, summary in (
        ("last", None, "keep the N newest"),
        ("best", 0, "keep the N best"),
        ("every", None, "keep those whose step is a multiple of N"),
    ):
        flags = f"--keep-{rule}", f"--{rule}"
        prune.add_argument(*flags, dest=rule, type=int, default=default, metavar="N", help=summary)
    prune.add_argument(
        "--keep-hours",
        "--hours",
        dest="hours",
        type=float,
        metavar="H",
        help="keep one every H hours",
    )
    _ranking_arguments(prune)
    prune.add_argument(
        "--foreign", action="store_true", help="also delete what other programs or jobs saved"
    )
    prune.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")


def _ranking_arguments(command: ArgumentParser) -> None:
    command.add_argument("--metric", help="the metric that tells the best (default: the run's own)")
    command.add_argument("--mode", choices=("max", "min"), help="whether more or less is better")


def _number_from_zero(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number from 0")


def _whole_number(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


# The function that runs each command, and the one that adds its arguments.
_COMMANDS = {
    "ls": ("ppckpt.cli.ls:ls", _ls_arguments),
    "inspect": ("ppckpt.cli.inspect:inspect", _inspect_arguments),
    "verify": ("ppckpt.cli.ls:verify", _verify_arguments),
    "diff": ("ppckpt.cli.diff:diff", _diff_arguments),
    "repair": ("ppckpt.cli.upkeep:repair", _repair_arguments),
    "prune": ("ppckpt.cli.upkeep:prune", _prune_arguments),
    "rm": ("ppckpt.cli.upkeep:rm", _rm_arguments),
    "cp": ("ppckpt.cli.upkeep:cp", _cp_arguments),
    "convert": ("ppckpt.cli.convert:convert", _convert_arguments),
    "average": ("ppckpt.cli.convert:average", _average_arguments),
    "doctor": ("ppckpt.doctor.command:doctor", _doctor_arguments),
    "run": ("ppckpt.cli.run:run", _run_arguments),
    "check": ("ppckpt.check.command:check", _check_arguments),
}
