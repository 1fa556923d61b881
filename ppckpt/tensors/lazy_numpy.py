"""NumPy, imported at the first use of one of its names: `ppckpt ls` needs none of them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("__"):  # The import system asks for `__path__`.
            raise AttributeError(name)
        globals()[name] = value = getattr(importlib.import_module("numpy"), name)
        return value
