"""`ppckpt run` puts this folder on PYTHONPATH, so every Python under the command starts here.

A process that imports no trainer must not pay for ppckpt or wrapt, so this file only watches.
"""

import os
import sys

_SUITES = {"ppocr", "ppcls", "ppdet", "paddleseg", "paddlex", "paddlenlp", "paddleformers"}


class _Watcher:
    """An import finder that finds nothing."""

    def __init__(self) -> None:
        self._waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._waiting and name.rpartition(".")[2] in _SUITES:
            self._waiting = False
            try:
                from ppckpt.hooks.install import hook_trainers
            except ImportError as error:
                # Training on would leave the user without the checkpoints that they count on.
                sys.exit(f"ppckpt run: {error}. Install ppckpt for {sys.executable}.")
            hook_trainers()
        elif name == "paddle":
            try:
                from ppckpt.hooks.install import hook_paddle
            except ImportError:
                return
            hook_paddle()


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _Watcher())
_run_the_hidden_sitecustomize()
if "PPCKPT_CHECK" in os.environ:  # Under `ppckpt check`.
    try:
        from ppckpt.check.startup import install
    except ImportError:
        pass  # A Python without ppckpt has no job to check.
    else:
        install()
