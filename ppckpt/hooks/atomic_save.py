"""Makes `paddle.save` atomic and durable in every process under `ppckpt run`.

Paddle writes over the old file, so a kill in a save leaves neither the old one nor the new.
"""

import contextlib
import functools
import os
import shutil
import uuid
from types import ModuleType
from typing import Any

from ppckpt import run_events


def hook_io(module: ModuleType) -> None:
    """Replace `save` where it is defined, before Paddle's other modules import it by name."""
    plain_save = module.save

    @functools.wraps(plain_save)
    def save(obj: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not _can_be_replaced(path):
            plain_save(obj, path, *args, **kwargs)
            return
        target = os.path.realpath(path)  # A link stays a link.
        temporary = os.path.join(os.path.dirname(target), f".ppckpt-{uuid.uuid4().hex}.tmp")
        run_events.report("writing", file=temporary)
        try:
            plain_save(obj, temporary, *args, **kwargs)
            _put_in_place(temporary, target)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        run_events.report("wrote", file=temporary)

    vars(module)["save"] = save


def _can_be_replaced(path: Any) -> bool:
    """False for a buffer, a device or a pipe, and for a path that Paddle will refuse."""
    if not isinstance(path, str) or not os.path.basename(path):
        return False
    if not os.path.exists(path):
        return True
    folder = os.path.dirname(os.path.realpath(path))
    return os.path.isfile(path) and os.access(path, os.W_OK) and os.access(folder, os.W_OK)


def _put_in_place(temporary: str, target: str) -> None:
    from ppckpt.storage.system import calls

    with open(temporary, "ab") as file:
        calls.sync(file.fileno())
    with contextlib.suppress(OSError):  # There may be no old file, or no modes on this disk.
        shutil.copymode(target, temporary)
    os.replace(temporary, target)
    calls.sync_dir(os.path.dirname(target))
