"""The command, and its report."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import signal
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator

from ppckpt.cli import terminal
from ppckpt.doctor.children import run_child
from ppckpt.doctor.directory import absence_of, scratch_in, try_directory
from ppckpt.doctor.findings import FAILED, WARNING, Finding, failure
from ppckpt.runs import provenance
from ppckpt.storage import Location, locate

_REMOTE_PACKAGES = ("fsspec", "s3fs", "botocore", "ossfs", "bosfs", "gcsfs", "adlfs", "pyarrow")


def doctor(arguments: Namespace) -> bool:
    directory = locate(arguments.path)
    versions = _versions(directory)
    findings: list[Finding] = []
    with _sigterm_as_ctrl_c():
        try:
            absent = absence_of(directory)
            with scratch_in(directory) as scratch:
                findings += absent
                findings += try_directory(scratch)
                findings += _try_devices(scratch.path, versions)
        except OSError as error:
            has_tried_devices = bool(findings)
            findings.append(failure("directory", error))
            if not has_tried_devices:
                findings += _try_devices("", versions)
    _report(directory, versions, findings, as_json=arguments.json)
    return all(finding.status != FAILED for finding in findings)


def _try_devices(scratch: str, versions: dict[str, str]) -> list[Finding]:
    """Try each device, and one checkpoint in `scratch`. After a crash, a new process goes on."""
    if importlib.util.find_spec("paddle") is None:
        return [Finding("devices", WARNING, "Paddle is not installed, so none was tried")]
    findings: list[Finding] = []
    with tempfile.TemporaryDirectory(prefix="ppckpt-") as temporary:
        while True:
            tried = [finding.subject for finding in findings]
            outcome = run_child("device_trial", [temporary, scratch, *tried])
            subject, doing = None, "the start of Paddle"
            for message in outcome.messages:
                versions.update(message.get("versions", {}))
                subject, doing = message.get("subject", subject), message.get("doing", doing)
                if "finding" in message:
                    findings.append(Finding(*message["finding"]))
                    subject, doing = None, "the exit"
            if outcome.crash:
                findings.append(
                    Finding(subject or "Paddle", FAILED, f"in {doing}, {outcome.crash}")
                )
            if subject is None:
                return findings


def _versions(directory: Location) -> dict[str, str]:
    import ppckpt

    versions = {
        "ppckpt": ppckpt.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
    }
    for package in ("numpy", *(_REMOTE_PACKAGES if "://" in directory.path else ())):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _report(
    directory: Location, versions: dict[str, str], findings: list[Finding], *, as_json: bool
) -> None:
    """Print the report without secrets, since it is meant to be pasted into a bug report."""
    secrets = provenance.secrets_in_environment()
    path = provenance.redact(directory.path, secrets)
    findings = [f._replace(detail=provenance.redact(f.detail, secrets)) for f in findings]
    failed = sum(finding.status == FAILED for finding in findings)
    if as_json:
        checks = [finding._asdict() for finding in findings]
        terminal.print_json(
            {"ok": not failed, "path": path, "versions": versions, "checks": checks}
        )
        return
    terminal.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    terminal.say(f"Directory: {path}")
    terminal.say()
    terminal.print_table(findings)
    terminal.say()
    terminal.say(f"{terminal.counted(failed, 'check')} failed." if failed else "No check failed.")


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Let the scratch folders be removed under `timeout` or a scheduler too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
