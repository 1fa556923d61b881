"""YAML configs, their command-line overrides, and the typed view of the `Global` section."""

from ppckpt.config.loading import load_config
from ppckpt.config.settings import Settings

__all__ = ["Settings", "load_config"]
