"""The arguments of `convert` and `average`. The parser imports this, so it must stay light."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_SHORT_FLOATS = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SOURCE = "a checkpoint's prefix or file, a run directory, a URL or another program's weights"
_TARGET = "a new .pdparams or .safetensors file; with --to torch, also a .pth file or a folder"
_UNITS = {"": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}


def add_convert_arguments(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SRC", help=_SOURCE)
    command.add_argument("target", metavar="DST", help=_TARGET)
    _add_output_arguments(command)
    lora = command.add_argument_group("LoRA")
    lora.add_argument("--merge-lora", action="store_true", help="add each update to its weight")
    lora.add_argument("--base", metavar="PATH", help="the base weights, if SRC lacks them")
    lora.add_argument(
        "--lora-scale",
        type=_finite_number,
        metavar="X",
        help="alpha over the rank, if SRC does not tell it",
    )


def add_average_arguments(command: ArgumentParser) -> None:
    command.add_argument("sources", metavar="SRC", nargs="+", help=_SOURCE)
    command.add_argument(
        "-o", "--output", dest="target", metavar="DST", required=True, help=_TARGET
    )
    command.add_argument(
        "--last", type=int, metavar="N", help="average the N newest checkpoints of the run SRC"
    )
    _add_output_arguments(command)


def _add_output_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "--extra", metavar="NAME", help="take this extra, such as ema, in place of the weights"
    )
    command.add_argument(
        "--dtype",
        "--cast",
        type=lambda name: _SHORT_FLOATS.get(name, name),
        choices=_FLOATS,
        help="cast the floating-point tensors",
    )
    for flag, summary in (("--select", "keep only"), ("--exclude", "leave out")):
        command.add_argument(
            flag,
            action="append",
            default=[],
            type=_pattern,
            metavar="REGEX",
            help=f"{summary} the keys that match; may be repeated",
        )
    command.add_argument(
        "--rename",
        action="append",
        default=[],
        type=_renaming,
        metavar="REGEX=NEW",
        help="change the selected keys as re.sub does; may be repeated",
    )
    command.add_argument("-f", "--force", action="store_true", help="replace DST if it exists")
    _add_torch_arguments(command)


def _add_torch_arguments(command: ArgumentParser) -> None:
    torch = command.add_argument_group("PyTorch")
    torch.add_argument("--to", choices=("torch",), help="write PyTorch's names and layout")
    torch.add_argument(
        "--like", metavar="PATH", help="PyTorch weights of the same model, as a pattern"
    )
    torch.add_argument(
        "--transpose",
        action="append",
        default=[],
        type=_pattern,
        metavar="REGEX",
        help="of the matrices of an unknown kind, transpose these and no others; may be repeated",
    )
    torch.add_argument(
        "--qkv-groups",
        type=_positive_integer,
        metavar="N",
        help="with --like, a fused weight has N groups of Q, K and V: 1, or the key heads",
    )
    torch.add_argument("--config", metavar="FILE", help="the config.json for a folder")
    torch.add_argument(
        "--shard-size",
        type=_size,
        metavar="SIZE",
        help="the largest file in a folder (default: 5GB)",
    )


def _finite_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number")


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _size(text: str) -> int:
    parts = re.fullmatch(r"(\d+\.?\d*) ?([kmg]b)?", text.lower())
    size = int(float(parts[1]) * _UNITS[parts[2] or ""]) if parts else 0
    if size < 1:
        raise ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 5GB")
    return size


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _renaming(text: str) -> tuple[re.Pattern[str], str]:
    old, equals, new = text.rpartition("=")
    if not equals:
        raise ArgumentTypeError(f"write REGEX=NEW, such as '^backbone\\.=', not {text!r}")
    pattern = _pattern(old)
    try:
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise ArgumentTypeError(f"{new!r} is not a replacement: {error}") from None
    return pattern, new
