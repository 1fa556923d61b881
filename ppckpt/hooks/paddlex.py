"""PaddleX: it starts a suite's trainer as a child, and passes on no key that it does not know."""

from types import ModuleType
from typing import Any

from ppckpt.config import flags
from ppckpt.config.keys import SPELLINGS
from ppckpt.hooks import patching


def hook_config(module: ModuleType) -> None:
    patching.wrap(module, "get_config", _get_config)


def _get_config(get_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Hand our keys in PaddleX's `Global` to the trainer, as the flags of `ppckpt run` are."""
    config = get_config(*args, **kwargs)
    section = config.get("Global") or {}
    if section.get("mode") == "train":
        ours = {key: value for key, value in section.items() if key in SPELLINGS}
        flags.put_in_force(ours | flags.keys_in_force())
    return config
