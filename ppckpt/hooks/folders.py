"""The files that a trainer writes beside its checkpoints: its log, its exports and its copies.

A trainer can write only to a local folder. For a remote run it gets one in the cache, and what it
writes there is uploaded with each save.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ppckpt.cli.export import export
from ppckpt.errors import SaveError
from ppckpt.formats.contents import Contents
from ppckpt.projects import layouts
from ppckpt.runs import train_results
from ppckpt.runs.lookup import read_contents
from ppckpt.runtime import ranks, trainers
from ppckpt.storage import locate
from ppckpt.weights.record import Record


def _cache() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "ppckpt" / "runs"


def local_folder(directory: Any, log: str | None = None) -> Any:
    """Return the folder to give a trainer in the place of a URL. It starts with the old `log`."""
    if not isinstance(directory, str) or "://" not in directory:
        return directory
    folder = _cache() / quote(directory.strip().rstrip("/"), safe="")
    folder.mkdir(parents=True, exist_ok=True)
    if log and ranks.current().rank == 0 and (file := (locate(directory) / log).open_if_present()):
        local = folder / log
        if not local.exists() or local.stat().st_size < file.size:
            local.parent.mkdir(exist_ok=True)
            local.write_bytes(file.read(0, file.size))
    return str(folder)


def run_directory(folder: Any) -> str:
    """Return the URL for a folder in the cache, and for any other its absolute path."""
    path = Path(folder)
    if not path.is_relative_to(_cache()):
        return str(path.absolute())
    url, *inside = path.relative_to(_cache()).parts
    return "/".join([unquote(url), *inside])


class Folder:
    """The local folder that a trainer writes to.

    Attributes:
        path: The folder.
        run: Where its checkpoints go: the same folder, or a URL.
    """

    def __init__(self, local: Any) -> None:
        self.path = Path(local).absolute()
        self.run = run_directory(local)
        self._waiting = self.path / ".copies"
        self._is_remote = self.path.is_relative_to(_cache())
        # What an earlier job left has been uploaded, and retention may have removed it since.
        versions = self._versions().items()
        self._uploaded = {file: version for file, version in versions if file.parent != self.path}

    def holds(self, path: Any) -> bool:
        is_path = isinstance(path, str | os.PathLike)
        return is_path and Path(path).absolute().is_relative_to(self.path)

    def prepare_copy(self, path: Any, value: Any, step: int, labels: Sequence[str] | None) -> str:
        """Write a file aside, until its checkpoint is committed. Returns a name for `publish`."""
        name = quote(f"{step}/{Path(path).absolute().relative_to(self.path).as_posix()}", safe="")
        try:
            trainers.save(value, str(self._waiting / name))
            with open(self._waiting / name, "ab") as file:
                os.fsync(file.fileno())
            if labels and name.endswith(layouts.WEIGHTS) and _is_state_dict(value):
                _record_labels(self._waiting / name, labels)
            Path(path).parent.mkdir(parents=True, exist_ok=True)  # The trainer counts on it.
        except OSError as error:
            self.drop_copies([name])
            raise SaveError(
                f"{path} was not saved: {error}. The earlier checkpoints are whole. Check the "
                "free space and the permissions."
            ) from error
        return name

    def publish(self, names: list[str]) -> None:
        """Put prepared copies in their places, and upload what is new in a remote run."""
        for source in self._waiting.glob("*"):
            if source.name in names:
                target = self.path / unquote(source.name).partition("/")[2]
                if target.suffix == layouts.WEIGHTS:
                    # An earlier release gave a copy a manifest, which would call this one damaged.
                    target.with_suffix(layouts.MANIFEST).unlink(missing_ok=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
        self._upload()

    def drop_copies(self, names: list[str] | None = None) -> None:
        """Delete these prepared copies, or all."""
        for file in self._waiting.glob("*"):
            if names is None or file.name in names:
                file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Others may still wait in it.
            self._waiting.rmdir()

    def results(self) -> dict[str, bytes]:
        """Return the contents of PaddleX's list of models, which a trainer deletes as it starts."""
        files = (self.path / name for name in train_results.FILE_NAMES)
        return {file.name: file.read_bytes() for file in files if file.exists()}

    def restore_results(self, results: dict[str, bytes]) -> None:
        for name in results.keys() & train_results.FILE_NAMES:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(results[name])

    def update_results(self) -> None:
        """Take out of PaddleX's list what retention has deleted."""
        train_results.drop_missing(locate(self.path))

    def _upload(self) -> None:
        for file, version in self._versions().items():
            if self._uploaded.get(file) != version:
                target = locate(self.run) / file.relative_to(self.path).as_posix()
                target.storage.make_dirs(target.parent.path)
                target.storage.replace(target.path, file.read_bytes())
                self._uploaded[file] = version

    def _versions(self) -> dict[Path, tuple[int, int]]:
        """Return the time and the size of each file that a remote run should have."""
        if not self._is_remote:
            return {}
        versions = {}
        for file in self.path.rglob("*"):
            if file.is_file() and file.parent != self._waiting:
                status = file.stat()
                versions[file] = status.st_mtime_ns, status.st_size
        return versions


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and all(hasattr(item, "shape") for item in value.values())


def _record_labels(file: Path, labels: Sequence[str]) -> None:
    """Write a file of weights again with its labels, which a fine-tune from it needs."""

    def write(found: Contents) -> None:
        record = Record(labels=tuple(labels)).encode()
        export(replace(found.weights, record=record), locate(file))

    read_contents(file, write)
