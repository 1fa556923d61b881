"""Tells what a file is from its first bytes."""

import re

from ppckpt.errors import CorruptCheckpointError
from ppckpt.formats.errors import unsupported
from ppckpt.storage import File

_HEAD_BYTES = 512
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(dp?\d*\n|\}[q(]|ccollections\nOrderedDict\n")
_LEGACY_TORCH = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_SAFETENSORS = re.compile(rb".{4}\0{4}\{", re.DOTALL)

_FETCH = "The download failed: fetch the file again from its direct link."
_UNPACK = "Unpack it, and give the path of the weights inside."
_CONVERT = "Convert it to safetensors."
# What stands where weights should be after a failed download or copy.
_FAILURES = (
    (rb"\Z", "empty (0 bytes), so it is damaged", "Copy it again, or use another checkpoint."),
    (
        rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the weights",
        "Run `git lfs pull` in its repository.",
    ),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|script|meta)", "an HTML page", _FETCH),
    (rb"\s*<(\?xml|Error)", "an XML page, such as a server's error", _FETCH),
    (
        rb"\s*\{\s*\"",
        "JSON text, not weights",
        "Give the path of the weights, or fetch them again.",
    ),
    (rb"\0+\Z", "damaged: it starts with nothing but zeros", "Use another copy or checkpoint."),
)
_UNSUPPORTED = (
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"PK\x03\x04.{26}[ -~]{1,200}?\.npy", "a NumPy .npz archive", _CONVERT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (
        rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04\x22M\x18",
        "a compressed archive",
        _UNPACK,
    ),
    (rb"[^\0].{99}[0-7 ]{6}[0-7 \0]{42}[0-7 ]{6}", "a tar archive", _UNPACK),  # Before POSIX.
    (
        _LEGACY_TORCH,
        "in the legacy format of PyTorch before 1.6",
        "Load it with PyTorch and save it again with torch.save.",
    ),
    (rb"\x93NUMPY", "a single NumPy array, not named weights", "Save a state dict instead."),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"GGUF", "a GGUF file", _CONVERT),
    (rb".{4}TFL3", "a TensorFlow Lite model", _CONVERT),
    (
        rb"\x08[\x03-\x10](\x12.[ -~]{2}|\x3a)",
        "an ONNX model",
        "Use the weights that it came from.",
    ),
    (
        rb"\n.{1,5}\x08\x00\x10\xff{9}\x01",
        "a Paddle program, which holds no weights",
        "Give the path of the .pdparams or .pdiparams that belongs to it.",
    ),
)


def head(file: File, size: int = _HEAD_BYTES) -> bytes:
    return file.read(0, min(size, file.size))


def is_safetensors(file: File) -> bool:
    return _SAFETENSORS.match(head(file, 9)) is not None


def is_paddle_pickle(file: File) -> bool:
    """Whether the file starts as a pickle does, and not as one of PyTorch's legacy files."""
    start = head(file, 32)
    # The length of a safetensors header can spell the start of a pickle.
    if _SAFETENSORS.match(start) or re.match(_LEGACY_TORCH, start, re.DOTALL):
        return False
    return _PICKLE.match(start) is not None


def unreadable(file: File) -> CorruptCheckpointError:
    """The error for a file that no reader recognised."""
    start = head(file)
    for pattern, kind, advice in _UNSUPPORTED:
        if re.match(pattern, start, re.DOTALL):
            return unsupported(file.name, f"it is {kind}", advice)
    for pattern, kind, advice in _FAILURES:
        if re.match(pattern, start, re.DOTALL):
            return CorruptCheckpointError(f"{file.name} is {kind}. {advice}")
    return CorruptCheckpointError(
        f"{file.name} is damaged, or is not a checkpoint: it starts with {start[:16]!r}. Give a "
        "Paddle checkpoint or export, a safetensors file or a PyTorch .pth."
    )
