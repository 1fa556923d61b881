"""What the three tools share: `-c` and `-o`, logging, and errors without a traceback."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import ppckpt

Config = dict[str, Any]


def run(main: Callable[[Config], None]) -> None:
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__)
    parser.add_argument("-c", "--config", required=True, help="a YAML file, as in configs/")
    parser.add_argument(
        "-o",
        "--opt",
        "--override",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="overrides, such as Global.epoch_num=3",
    )
    arguments = parser.parse_args()
    logging.basicConfig(
        stream=sys.stdout,
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
        level=logging.INFO if os.environ.get("PADDLE_TRAINER_ID", "0") == "0" else logging.WARNING,
        force=True,
    )
    try:
        main(ppckpt.load_config(arguments.config, arguments.opt))
    except ppckpt.CheckpointError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ppckpt.ConfigError) else 1)


def setting(
    config: Config, dotted_key: str, kind: Callable[[Any], Any] = str, default: Any = None
) -> Any:
    """Return a value such as `Arch.class_num` as a `kind`. With no default, it must be there."""
    value = config
    for key in dotted_key.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if value is None and default is None:
        raise ppckpt.ConfigError(f"The config needs {dotted_key}. See the examples in configs/.")
    try:
        return default if value is None else kind(value)
    except (TypeError, ValueError):
        expected = kind.__name__.replace("_", " ")
        raise ppckpt.ConfigError(f"{dotted_key} is {value!r}; expected {expected}.") from None


def list_of_ints(value: object) -> list[int]:
    if not isinstance(value, list):
        raise TypeError
    return [int(item) for item in value]


def choose(options: Mapping[str, Any], config: Config, dotted_key: str) -> Any:
    """Return the option that the config names."""
    name = setting(config, dotted_key)
    if name not in options:
        raise ppckpt.ConfigError(f"{dotted_key} is {name!r}, not one of {', '.join(options)}.")
    return options[name]
