"""Keeps Paddle 2.6 from breaking zlib, which NumPy 2 needs in order to import `numpy.random`.

Paddle's library exports an older zlib. If it is the first to load the system's, the two call into
each other, and the next decompression crashes the process.
"""

import contextlib
import os
import re
import sys
import zlib  # If Paddle is still to come, this is all that it takes.

_PADDLE_LIBRARY = "paddle.base.libpaddle"
_MFD_CLOEXEC = 1


def repair() -> None:
    """If the damage is done, give `zlib` a second copy of its library, bound to itself."""
    order = list(sys.modules)
    if (
        _PADDLE_LIBRARY not in order
        or order.index("zlib") < order.index(_PADDLE_LIBRARY)
        or not getattr(sys.modules["paddle"], "__version__", "").startswith("2.")
    ):
        return
    import ctypes
    import importlib.machinery
    import importlib.util
    from pathlib import Path

    # A Python with zlib built in, or a system without /proc, has no such clash.
    with contextlib.suppress(OSError, AttributeError, IndexError):
        library = re.findall(r"/\S*/libz\.so\S*", Path("/proc/self/maps").read_text())[0]
        module = _second_copy(zlib.__file__)
        ctypes.CDLL(_second_copy(library), ctypes.RTLD_GLOBAL)
        loader = importlib.machinery.ExtensionFileLoader("zlib", module)
        sound = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec("zlib", loader, origin=module)
        )
        loader.exec_module(sound)
        vars(zlib).update({k: v for k, v in vars(sound).items() if not k.startswith("__")})


def _second_copy(path: str) -> str:
    """The loader knows a library by its file, so a copy in memory loads anew."""
    import ctypes

    # Many of conda's Pythons lack `os.memfd_create`, though the system has the call.
    fd = ctypes.CDLL(None).memfd_create(os.fsencode(os.path.basename(path)), _MFD_CLOEXEC)
    copy = f"/proc/self/fd/{fd}"
    with open(path, "rb") as source, open(copy, "wb") as target:
        target.write(source.read())
    return copy


repair()
