"""The redo journal, and the `checkpoint` record that it keeps up to date.

Writing the journal is the commit; until it is removed, it outranks the files in the run. After a
crash at any point, our readers see the whole old checkpoint or the whole new one. And whenever
`P.pdparams` exists, all of `P.*` are from one save, which is what other programs rely on.
"""

import contextlib
import errno
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ppckpt.errors import CorruptCheckpointError
from ppckpt.formats.manifest import SAVE_ID, dump_checksummed, parse_checksummed
from ppckpt.projects import folder_manifest, layouts
from ppckpt.runs.fan_out import map_files
from ppckpt.storage import Location
from ppckpt.text import decode

LEDGER = ".ppckpt-run.json"  # If a commit has staged one, it moves in with the checkpoints.

_VERSION = 1
_RECORD_KEY = "model_checkpoint_path"
_LATER_RECORD = "checkpoint_latest"
_MAX_RECORD_BYTES = 16 << 20


@dataclass(frozen=True)
class Journal:
    save_id: str
    # By a checkpoint's path in the run, the staged suffixes to move in. With none, it is deleted.
    staged: dict[str, list[str]]
    obsolete: dict[str, list[str]]
    record: list[str] | None  # The record's new lines, if they change.


class Pending(NamedTuple):
    """A checkpoint that a journal is changing."""

    staged: Location  # Its prefix in the staging folder.
    suffixes: list[str]  # Empty if it is deleted.


def _journal_file(directory: Location) -> Location:
    return layouts.work_folder(directory) / "journal.json"


def _dump(journal: Journal) -> bytes:
    return dump_checksummed({"version": _VERSION, **vars(journal)})


def read_journal(directory: Location) -> Journal | None:
    location = _journal_file(directory)
    data = location.read_small()
    if data is None:
        return None
    try:
        fields = parse_checksummed(data, location.path)
        journal = Journal(fields["save_id"], fields["staged"], fields["obsolete"], fields["record"])
        changes = [*journal.staged.items(), *journal.obsolete.items()]
        if not (
            SAVE_ID.fullmatch(journal.save_id)
            and all(layouts.is_label(n) and all(map(layouts.is_suffix, s)) for n, s in changes)
            and all(map(layouts.is_plain_name, journal.record or ()))
        ):
            raise ValueError("it points outside its directory")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(
            f"{location} is damaged, so an interrupted commit cannot be finished. Remove it; "
            "`ppckpt verify` then shows which checkpoints are whole."
        ) from error
    is_empty = not journal.staged and journal.record is None
    return None if is_empty or _has_lost_its_save(directory, journal) else journal


def _has_lost_its_save(directory: Location, journal: Journal) -> bool:
    """Someone removed the staging folder, or an object store wrote the journal late."""
    staging = layouts.staging_folder(directory, journal.save_id)
    manifests = (n + layouts.MANIFEST for n, s in journal.staged.items() if layouts.MANIFEST in s)
    return any(
        not (staging / manifest).is_file()  # In this order, which is the way that it moves.
        and journal.save_id.encode() not in ((directory / manifest).read_small() or b"")
        for manifest in manifests
    )


def pending_in(folder: Location) -> dict[str, Pending]:
    """What the folder's own journal is changing, or that of the run around it, by path."""
    found: dict[str, Pending] = {}

    def add(run: Location, start: str) -> None:
        if journal := read_journal(run):
            staging = layouts.staging_folder(run, journal.save_id)
            for checkpoint, suffixes in journal.staged.items():
                if checkpoint.startswith(start):
                    found[checkpoint.removeprefix(start)] = Pending(staging / checkpoint, suffixes)

    add(folder, "")
    if layouts.is_checkpoint_folder(folder.name):
        with contextlib.suppress(PermissionError):  # Then it is somebody else's folder.
            add(folder.parent, f"{folder.name}/")
    return found


def commit(directory: Location, journal: Journal) -> None:
    """If this raises, the commit may have landed all the same: `read_journal` tells."""
    storage, staging = directory.storage, layouts.staging_folder(directory, journal.save_id)
    if staged := [
        file for checkpoint in journal.staged for file in _files(checkpoint, journal.staged)
    ]:
        for folder in _folders(staged):
            _check_present(_inside(staging, folder), folder, staged)
            storage.sync_dir(_inside(staging, folder).path)
        storage.sync_dir(staging.parent.path)
    storage.replace(_journal_file(directory).path, _dump(journal))
    redo(directory, journal)


def _check_present(location: Location, folder: str, staged: list[str]) -> None:
    """A job that held the lock meanwhile may have cleared the files that are to be committed."""
    present = location.list_dir()
    for file in staged:
        if posixpath.dirname(file) == folder and posixpath.basename(file) not in present:
            raise FileNotFoundError(errno.ENOENT, "A staged file was removed meanwhile", file)


def redo(directory: Location, journal: Journal, *, must_record: bool = True) -> None:
    """Carry out a journal. Safe to repeat from any point."""
    storage, work = directory.storage, layouts.work_folder(directory)
    storage.sync_dir(work.path)  # The journal is durable before any old file is touched.
    _move_in(directory, journal)
    try:
        _write_record(directory, journal.record)
    except OSError as error:
        if not is_out_of_space(error):
            raise
        _delete(directory, journal)  # That may make the room.
        if must_record:
            raise
    else:
        _delete(directory, journal)
    storage.withdraw(_journal_file(directory).path, _dump(Journal(journal.save_id, {}, {}, None)))
    storage.sync_dir(work.path)
    storage.remove_tree(layouts.staging_folder(directory, journal.save_id).path)


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _move_in(directory: Location, journal: Journal) -> None:
    """Weights leave first and arrive last: other readers take them to mean that all is there."""
    storage, staging = directory.storage, layouts.staging_folder(directory, journal.save_id)
    saved = [checkpoint for checkpoint, suffixes in journal.staged.items() if suffixes]
    for checkpoint in saved:
        if f"/{folder_manifest.NAME}" in journal.staged[checkpoint]:
            _move_whole_folder(staging / checkpoint, directory / checkpoint)
    files = [file for checkpoint in saved for file in _files(checkpoint, journal.staged)]
    folders = _folders(files)
    waiting = {posixpath.join(f, name) for f in folders for name in _inside(staging, f).list_dir()}
    last = {checkpoint + layouts.WEIGHTS for checkpoint in saved}
    weights = [file for file in files if file in waiting and file in last]
    others = [file for file in (*files, LEDGER) if file in waiting and file not in last]
    for folder in filter(None, folders):
        storage.make_dirs((directory / folder).path)
    for file in weights if others else ():  # With no others left, these may be the new weights.
        storage.withdraw((directory / file).path)
    _sync(directory, folders)

    def move(file: str) -> None:
        storage.move((staging / file).path, (directory / file).path)

    map_files(directory, move, others)
    _remove(directory, [file for path in saved for file in _files(path, journal.obsolete)])
    _sync(directory, folders)
    for file in weights:
        move(file)
    _sync(directory, folders)  # The new files are in place before anything leans on them.


def _move_whole_folder(staged: Location, target: Location) -> None:
    """A Trainer resumes from any `checkpoint-N` that it sees, so a new one appears in one step."""
    if "://" not in target.path and staged.is_dir() and not target.stat():
        with contextlib.suppress(OSError):  # A bucket mount renames no folder. The files then move.
            staged.storage.move(staged.path, target.path)


def _delete(directory: Location, journal: Journal) -> None:
    storage = directory.storage
    deleted = [checkpoint for checkpoint, suffixes in journal.staged.items() if not suffixes]
    files = [file for checkpoint in deleted for file in _files(checkpoint, journal.obsolete)]
    folders = [f for f in _folders(files) if not f or (directory / f).is_dir()]
    weights = {checkpoint + layouts.WEIGHTS for checkpoint in deleted}
    for batch in ([f for f in files if f in weights], [f for f in files if f not in weights]):
        _remove(directory, batch)
        _sync(directory, folders)
    for folder in filter(None, folders):
        if not (directory / folder).list_dir():
            storage.remove_tree((directory / folder).path)


def _remove(directory: Location, files: list[str]) -> None:
    map_files(directory, directory.storage.remove, [(directory / file).path for file in files])


def _files(checkpoint: str, suffixes: Mapping[str, list[str]]) -> Iterator[str]:
    folder, name = posixpath.split(checkpoint)
    return (
        posixpath.join(folder, layouts.file_name(name, s)) for s in suffixes.get(checkpoint, ())
    )


def _folders(files: Iterable[str]) -> list[str]:
    """All folders above these files, each before its parent. The top one is ""."""
    found = set()
    for file in files:
        while file:
            file = posixpath.dirname(file)
            found.add(file)
    return sorted(found, reverse=True)


def _inside(top: Location, folder: str) -> Location:
    return top / folder if folder else top


def _sync(directory: Location, folders: list[str]) -> None:
    for folder in folders:
        directory.storage.sync_dir(_inside(directory, folder).path)


def dump_record(lines: Iterable[str]) -> bytes:
    return "".join(f"{_RECORD_KEY}:{name}\n" for name in lines).encode("utf-8", "surrogateescape")


def _write_record(directory: Location, lines: list[str] | None) -> None:
    if lines is None or own_record(directory) is None:
        return
    if lines:
        directory.storage.replace((directory / layouts.RECORD).path, dump_record(lines))
    else:
        directory.storage.remove((directory / layouts.RECORD).path)
    directory.storage.sync_dir(directory.path)


def own_record(directory: Location) -> bytes | None:
    """The record's bytes, empty if there is none. None if something else has taken its name."""
    location = directory / layouts.RECORD
    entry = location.stat()
    if entry and (entry.is_dir or entry.size > _MAX_RECORD_BYTES):
        return None
    data = (entry and location.read_small()) or b""
    is_ours = all(
        # TensorFlow's file of this name has the same key, and quotes.
        (_RECORD_KEY in line and '"' not in line) or _RECORD_KEY.startswith(line)
        for line in _lines(data)
    )
    rest = data.lstrip(b"\0")
    lost_its_start = rest != data and rest.isascii() and b"\0" not in rest
    return data if is_ours or lost_its_start else None


def read_record(directory: Location) -> list[str]:
    """The names in the record, as any project or editor wrote it. Torn lines are passed over."""
    for location in (directory / layouts.RECORD, directory / _LATER_RECORD):
        file = location.open_if_present()
        if file and file.size <= _MAX_RECORD_BYTES:
            lines = _lines(file.read(0, file.size))
            if found := [name for line in lines if (name := _recorded_name(line, location))]:
                return found
    return []


def _lines(data: bytes) -> list[str]:
    # A power cut can leave a tail of zeros.
    return [line.strip() for line in decode(data).replace("\0", "").splitlines()]


def _recorded_name(line: str, record: Location) -> str | None:
    before, key, value = line.replace("：", ":").rpartition(_RECORD_KEY)
    value = value.strip()
    name = value.removeprefix(":").strip().strip("\"'").replace("\\", "/")
    if before.startswith("#") or not name or not (value[0] == ":" if key else name.isdecimal()):
        return None
    target = posixpath.normpath(name.removeprefix(f"{record.parent}/"))
    if not layouts.is_plain_name(target):
        raise CorruptCheckpointError(
            f"{record} names {name!r}, which is outside its directory. Correct that line, or give "
            "the path of one checkpoint."
        )
    return layouts.without_suffix(target)
