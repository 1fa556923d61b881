"""`ppckpt run`: a command, with the hooks for known trainers in force in it and in its children."""

import os
from argparse import REMAINDER, ArgumentParser, Namespace
from typing import Any, NoReturn

from ppckpt.config import values
from ppckpt.config.keys import KEYS
from ppckpt.errors import ConfigError

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "hooks", "startup")
_FLAGS = {name: key for name, key in KEYS.items() if key.flag}


def add_arguments(command: ArgumentParser) -> None:
    command.set_defaults(handler="run:run", json=False)
    command.add_argument(
        "--restarts",
        metavar="N",
        default="0",
        help="after a crash, start the command again from its checkpoint, at most N times",
    )
    add_command_arguments(command)


def add_command_arguments(command: ArgumentParser) -> None:
    """Add the keys and the command, which `ppckpt check` takes too."""
    command.epilog = "A flag outranks the same key in the trainer's config."
    for name, key in _FLAGS.items():
        spellings = f"--{name.replace('_', '-')}", f"--{name}"
        if _is_switch(name):
            command.add_argument(*spellings, action="store_true", default=None, help=key.flag)
        else:
            command.add_argument(*spellings, metavar="N", help=key.flag)
    command.add_argument(
        "-o",
        dest="keys",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any other key of Global, such as keep_best=2",
    )
    command.add_argument(
        "words", nargs=REMAINDER, metavar="COMMAND...", help="such as python tools/train.py -c ..."
    )


def run(arguments: Namespace) -> NoReturn:
    from ppckpt.cli.command import end_by_signal
    from ppckpt.cli.supervisor import supervise

    if not arguments.restarts.isdecimal():
        raise ConfigError(f"--restarts takes a whole number from 0, not {arguments.restarts!r}.")
    words, environment = prepare(arguments)
    has_keys = bool(arguments.keys or _flags_given(arguments))
    try:
        status = supervise(words, environment, int(arguments.restarts), has_keys)
    except OSError as error:
        raise cannot_run(words[0], error) from None
    if status < 0:
        end_by_signal(-status)
    raise SystemExit(status)


def prepare(arguments: Namespace) -> tuple[list[str], dict[str, str]]:
    """Check the call, and return the command with an environment that hooks its trainers."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise ConfigError("Name a command, as in: ppckpt run python tools/train.py -c config.yml")
    if words[0].lower() in ("true", "false") and any(map(_is_switch, _flags_given(arguments))):
        raise ConfigError(f"A flag such as --auto-resume takes no value. Leave {words[0]} out.")
    _put_keys_in_force(arguments)
    path = os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))
    return words, {**os.environ, "PYTHONPATH": path, "PPCKPT_RUN": "1"}


def cannot_run(program: str, error: OSError) -> ConfigError:
    if "=" in program:
        way_out = "Put -o before each key, and environment variables before ppckpt run."
    elif " " in program and not os.path.exists(program):
        way_out = "Give the command without quotes round it."
    elif program.endswith(".py"):
        way_out = "Put python before a script."
    else:
        way_out = "Check its name."
    return ConfigError(f"Cannot run {program}: {error.strerror}. {way_out}")


def _is_switch(name: str) -> bool:
    return _FLAGS[name].read is values.flag


def _flags_given(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name in _FLAGS if (value := getattr(arguments, name))}


def _put_keys_in_force(arguments: Namespace) -> None:
    """They are checked here, so that a slip costs no trainer's start."""
    given = _flags_given(arguments)
    if not (given or arguments.keys):
        return  # Without importing YAML.
    from ppckpt.config import flags
    from ppckpt.config.overrides import apply_override

    for pair in arguments.keys:
        apply_override({"Global": given}, f"Global.{pair.removeprefix('Global.')}")
    flags.put_in_force(given)
