"""The trials of a directory or a URL. They need no Paddle."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator

import psutil

from ppckpt.doctor import lock_trial
from ppckpt.doctor.children import run_child
from ppckpt.doctor.findings import FAILED, OK, WARNING, Finding, attempt
from ppckpt.errors import ConfigError
from ppckpt.storage import Location, Writable, trial
from ppckpt.text import size_text

_BLOCK_BYTES = 1 << 20
_FIRST_SPEED_BLOCKS, _MOST_SPEED_BLOCKS = 8, 256
_SPEED_SECONDS = 1.0
_LITTLE_SPACE_BYTES = 10**9
_IN_MEMORY = ("tmpfs", "ramfs")

Result = tuple[str, str]


@contextlib.contextmanager
def scratch_in(directory: Location) -> Iterator[Location]:
    """A new folder in the directory. It goes afterwards, with any parents that were made for it."""
    if directory.is_file():
        raise ConfigError(f"{directory} is a file. Give the directory where you would save.")
    storage, scratch = directory.storage, directory / f".ppckpt-doctor-{secrets.token_hex(4)}"
    missing = _missing_folders(directory)
    try:
        storage.make_dirs(scratch.path)
        storage.replace((scratch / "first").path, b"")
        yield scratch
    finally:
        storage.remove_tree(scratch.path)
        for folder in missing:
            if folder.is_dir() and not folder.list_dir():
                storage.remove_tree(folder.path)


def _missing_folders(directory: Location) -> list[Location]:
    """The directory and its parents, as far as they do not exist. The deepest comes first."""
    missing = []
    # A URL's first part is its bucket or its host.
    while directory.path.partition("://")[2].count("/") or "://" not in directory.path:
        if directory.parent == directory or directory.stat():
            break
        missing.append(directory)
        directory = directory.parent
    return missing


def absence_of(directory: Location) -> list[Finding]:
    """A warning if even its parent is missing, as when a volume is not mounted."""
    missing = [] if "://" in directory.path else _missing_folders(directory)
    if len(missing) < 2:
        return []
    detail = f"{missing[-1]} does not exist, so this tries the disk of {missing[-1].parent}"
    return [Finding("directory", WARNING, detail)]


def try_directory(scratch: Location) -> Iterator[Finding]:
    yield attempt("renames", lambda: _renames(scratch))
    yield attempt("syncs", lambda: _syncs(scratch))
    yield attempt("locks", lambda: _locks(scratch))
    yield attempt("free space", lambda: _free_space(scratch))
    yield attempt("speed", lambda: _speed(scratch))


def _renames(scratch: Location) -> Result:
    scratch.storage.check_can_commit(scratch.path)
    if fault := trial.find_fault(scratch):
        return FAILED, fault
    return OK, "a file replaces another, and listings and ranged reads are right"


def _syncs(scratch: Location) -> Result:
    started = time.perf_counter()
    scratch.storage.replace((scratch / "small").path, b"x")
    scratch.storage.sync_dir(scratch.path)
    took = f"a small file is written, synced and renamed in {_milliseconds_since(started)} ms"
    kind = _file_system(scratch)
    if kind in _IN_MEMORY or scratch.path.startswith("memory://"):
        return WARNING, f"{kind or 'this'} is in memory, so its checkpoints do not last"
    return OK, f"{took} on {kind}" if kind else took


def _milliseconds_since(started: float) -> str:
    return f"{(time.perf_counter() - started) * 1000:.1f}"


def _file_system(location: Location) -> str | None:
    """The type of the innermost mount that holds a path."""
    if "://" in location.path:
        return None
    path = os.path.normcase(os.path.realpath(location.path))
    kinds = {
        os.path.normcase(os.path.join(mount.mountpoint, "")): mount.fstype
        for mount in psutil.disk_partitions(all=True)
    }
    return kinds.get(max(filter(path.startswith, kinds), key=len, default=""))


def _locks(scratch: Location) -> Result:
    location = scratch / "writer.lock"
    lock = scratch.storage.lock(location.path)
    try:
        outcome = run_child("lock_trial", [location.path])
    finally:
        lock.release()
    if outcome.crash:
        return FAILED, f"a second process could not try the lock: {outcome.crash}"
    return {
        lock_trial.REFUSED: (OK, "a second process on this host is kept out"),
        lock_trial.TAKEN: (WARNING, "a second job that writes here will not be noticed"),
        lock_trial.UNSEEN: (WARNING, "a second process does not see this directory's files"),
    }[outcome.messages[0]]


def _free_space(scratch: Location) -> Result:
    free = scratch.storage.free_bytes(scratch.path)
    if free is None:
        return OK, "the storage does not say"
    return (
        (WARNING, f"only {size_text(free)}")
        if free < _LITTLE_SPACE_BYTES
        else (OK, size_text(free))
    )


def _speed(scratch: Location) -> Result:
    """Time a small file, and then one that takes about a second. A running job needs room too."""
    file, free = scratch / "large", scratch.storage.free_bytes(scratch.path)
    most = (
        _MOST_SPEED_BLOCKS if free is None else min(_MOST_SPEED_BLOCKS, free // 4 // _BLOCK_BYTES)
    )
    blocks = max(min(_FIRST_SPEED_BLOCKS, most), 1)
    write_seconds = _time_write(file, blocks)
    if (more := min(int(blocks * _SPEED_SECONDS / write_seconds), most)) > 2 * blocks:
        scratch.storage.remove(file.path)
        file, blocks = scratch / "larger", more
        write_seconds = _time_write(file, blocks)
    size, started, opened = blocks * _BLOCK_BYTES, time.perf_counter(), file.open()
    opened.prepare([(0, size)])
    opened.copy_to(_Discard())
    read_seconds = time.perf_counter() - started
    scratch.storage.remove(file.path)
    return OK, (
        f"{size_text(size)} written durably at {size_text(size / write_seconds)}/s, and read back "
        f"at {size_text(size / read_seconds)}/s, perhaps from a cache"
    )


def _time_write(file: Location, blocks: int) -> float:
    block = os.urandom(_BLOCK_BYTES)  # Zeros would flatter a disk that compresses.

    def fill(output: Writable) -> None:
        for _ in range(blocks):
            output.write(block)

    started = time.perf_counter()
    file.storage.write(file.path, fill)
    return time.perf_counter() - started


class _Discard:
    def write(self, data: bytes | bytearray | memoryview, /) -> None:
        return
