"""Reads a config file, applies the overrides and checks the result."""

import os
from collections.abc import Iterable
from typing import Any

from ppckpt.config import keys
from ppckpt.config.settings import Settings, global_section, read_known_keys
from ppckpt.errors import ConfigError, some_of


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Read a YAML config and apply overrides such as `"Global.epoch_num=3"`, in order.

    The `Global` keys that ppckpt knows are checked, and come back as plain values of their type.
    """
    # PyYAML is slow to import, and the command line never needs it.
    from ppckpt.config import yaml_reader
    from ppckpt.config.overrides import apply_override

    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"load_config needs the path of a YAML file, not {path!r}.")
    path = os.path.expanduser(os.fsdecode(path).strip())
    config = yaml_reader.read_document(_read_start(path, yaml_reader.MAX_BYTES + 1), path)
    if not isinstance(config, dict):
        raise ConfigError(f"{path} is not a config: it has no sections such as 'Global:'.")
    if config.get("Global", {}) is None:
        config["Global"] = {}
    for override in _flattened(overrides):
        apply_override(config, override)
    try:
        Settings.from_config(config)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if plain_values := read_known_keys(global_section(config)):
        config.get("Global", config).update(plain_values)
    return config


def _read_start(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"Cannot read the config {path}: {cause}.{_neighbours(path)}") from None


def _neighbours(path: str) -> str:
    folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith((".yml", ".yaml")))
    except (OSError, ValueError):
        return ""
    if meant := keys.near_miss(os.path.basename(path), names):
        return f" Did you mean {meant}?"
    return f" {folder} has: {some_of(names)}." if names else ""


def _flattened(overrides: object) -> list[str]:
    """Take whatever argparse made of `-o`: nothing, one text, a list, or a list of lists."""
    if overrides is None:
        return []
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, dict) or not isinstance(overrides, Iterable):
        raise ConfigError(f"Overrides are texts such as 'Global.epoch_num=3', not {overrides!r}.")
    return [override for item in overrides for override in _flattened(item)]
