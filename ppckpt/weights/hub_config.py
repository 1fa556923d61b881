"""The `config.json` that a model hub keeps beside a model's weights."""

import contextlib
import json

from ppckpt.errors import CheckpointError, ConfigError
from ppckpt.formats.contents import Contents
from ppckpt.storage import Location, locate

CONFIG = "config.json"
_MAX_BYTES = 4 << 20
# Transformers and Paddle's ports of it write the first two, and timm the third.
_MARKS = frozenset({"model_type", "architectures", "architecture"})


def folder_of(contents: Contents) -> Location:
    place = locate(contents.path)
    return place if place.is_dir() else place.parent


def read_config(file: Location) -> str:
    """Return the text of a config that the user named."""
    try:
        text = file.read_small(_MAX_BYTES)
        if text is not None and isinstance(json.loads(text), dict):
            return text.decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} is not a readable JSON config: {error}.") from error
    raise ConfigError(f"{file} is missing, or is no JSON object. Name the model's {CONFIG}.")


def config_beside(contents: Contents) -> str | None:
    """Return the text of the config in the folder of these weights, if there is a sound one."""
    if not contents.size:  # A state dict has no folder.
        return None
    with contextlib.suppress(CheckpointError, OSError, ValueError):
        text = ((folder_of(contents) / CONFIG).read_small(_MAX_BYTES) or b"").decode()
        config = json.loads(text)
        if isinstance(config, dict) and not _MARKS.isdisjoint(config):
            return text
    return None
