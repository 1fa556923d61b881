"""The `ppckpt` command."""

from ppckpt.cli.running import main

__all__ = ["main"]
