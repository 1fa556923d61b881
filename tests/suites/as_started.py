"""Runs a script in a forked Python as a new one would: after its sitecustomize.

Arguments: "hooks" for that of `ppckpt run` or else "plain", the script, and the script's own.
"""

import os
import sys

import forked_python

import ppckpt

mode, *command = sys.argv[1:]
if mode == "hooks":
    os.environ["PPCKPT_RUN"] = "1"
    sys.path.insert(0, os.path.join(os.path.dirname(ppckpt.__file__), "hooks", "startup"))
sys.modules.pop("sitecustomize", None)
__import__("sitecustomize")
forked_python.execute(command)
