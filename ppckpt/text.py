"""Turns bytes, and counts of them, into text."""

import json


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    return data.decode(json.detect_encoding(data), "replace")


def size_text(size: float) -> str:
    if size < 999.95:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"
