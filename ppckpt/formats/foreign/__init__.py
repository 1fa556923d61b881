"""Other programs' formats. Each module's `read` opens a path, or returns None if it is not its."""

from ppckpt.formats.foreign.readers import read_foreign
from ppckpt.formats.foreign.sniffing import is_paddle_pickle

__all__ = ["is_paddle_pickle", "read_foreign"]
