"""The `ppckpt` command."""

from ppckpt.cli.main import main

__all__ = ["main"]
