"""Runs one command, and turns whatever ends it into a message and an exit status."""

import contextlib
import importlib
import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from ppckpt.cli import terminal
from ppckpt.cli.parser import build_parser
from ppckpt.concurrency import collector_paused
from ppckpt.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from ppckpt.processes import BROKEN_PIPE_STATUS, is_broken_pipe

FAILED, WRONG_CALL = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if all is fine, 1 for damage or a failure, and 2 for a wrong call."""
    terminal.prepare_streams()
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        terminal.complain("Interrupted.")
        return 128 + signal.SIGINT
    except OSError as error:
        terminal.discard_output(sys.stdout)
        if is_broken_pipe(error):
            return BROKEN_PIPE_STATUS
        terminal.complain(f"The report cannot be written: {error}.")
        return FAILED


def _run(words: Sequence[str]) -> int:
    try:
        arguments = build_parser(words).parse_args(words)
    except SystemExit as ended:
        return int(ended.code or 0)
    try:
        # Each command loads only its own modules, so that it starts at once.
        module, function = arguments.handler.split(":")
        with collector_paused():
            command = getattr(importlib.import_module(module), function)
        with _warnings_shown():
            is_fine = command(arguments)
        return 0 if is_fine else FAILED
    except (ConfigError, CheckpointNotFoundError) as error:
        return _report_error(arguments, str(error), WRONG_CALL)
    except CheckpointError as error:
        return _report_error(arguments, str(error), FAILED)
    except Exception as error:
        if sys.flags.dev_mode or is_broken_pipe(error):
            raise
        return _report_error(arguments, f"{type(error).__name__}: {error}", FAILED)


def _report_error(arguments: Namespace, message: str, status: int) -> int:
    terminal.complain(message)
    if arguments.json:
        terminal.print_json({"ok": False, "error": message})
    return status


class _WarningPrinter(logging.Handler):
    """Prints each warning once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            terminal.complain(f"warning: {message}")


@contextlib.contextmanager
def _warnings_shown() -> Iterator[None]:
    """Print ppckpt's warnings through the terminal's filter, since they quote names from files."""
    logger = logging.getLogger("ppckpt")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_WarningPrinter()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before
