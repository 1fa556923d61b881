"""What one of the doctor's trials found."""

from collections.abc import Callable
from typing import NamedTuple

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    subject: str
    status: str
    detail: str


def attempt(subject: str, trial: Callable[[], tuple[str, str]]) -> Finding:
    """Run a trial that gives a status and a detail. Whatever it raises is its finding."""
    try:
        return Finding(subject, *trial())
    except Exception as error:
        return failure(subject, error)


def failure(subject: str, error: Exception) -> Finding:
    return Finding(subject, FAILED, " ".join(f"{type(error).__name__}: {error}".split())[:600])
