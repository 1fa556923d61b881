"""All that a program can rely on: signatures, attributes, flags and config keys."""

import argparse
import dataclasses
import importlib
import inspect

import ppckpt
from ppckpt.cli import parser
from ppckpt.config import keys

COMPAT = [
    "deepspeech",
    "fastreid",
    "hapi",
    "insightface",
    "nvidia",
    "paddleclas",
    "paddleclas_static",
    "paddleocr",
]


def describe():
    found = {"config keys": dict(keys.SPELLINGS), "signatures": {}, "classes": {}, "flags": {}}
    for module in (ppckpt, *(importlib.import_module(f"ppckpt.compat.{n}") for n in COMPAT)):
        for name in module.__all__:
            _add(found, f"{module.__name__}.{name}", getattr(module, name))
    (commands,) = (
        a for a in parser.build_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    for command, own in commands.choices.items():
        flags = [flag for action in own._actions for flag in action.option_strings]
        found["flags"][command] = sorted(flags)
    return found


def _add(found, name, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:]]
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = [n for n in vars(value) if not n.startswith("_")]
        found["classes"][name] = sorted({*bases, *members, *(field.name for field in fields)})
        for member in members:
            if callable(getattr(value, member)):
                _add(found, f"{name}.{member}", getattr(value, member))
        if issubclass(value, Exception) or value is ppckpt.Checkpoint:  # Users never build these.
            return
    parameters = inspect.signature(value).parameters.values()
    found["signatures"][name] = [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}")
        for p in parameters
        if not p.name.startswith("_")
    ]
