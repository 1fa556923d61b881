"""Copies checkpoints byte for byte, between any two storages, while a job may be writing them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ppckpt.cli.export import SAFETENSORS, same_place
from ppckpt.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    ReplacedError,
    some_of,
)
from ppckpt.formats.checksums import WatchedFile
from ppckpt.formats.contents import Contents
from ppckpt.projects import layouts
from ppckpt.projects.trainer_folders import walk
from ppckpt.runs import commit, copying, inference, lookup, train_results
from ppckpt.runs.checkpoint import readable, writing
from ppckpt.runs.entry import Entry
from ppckpt.runs.files import (
    is_checkpoint,
    is_trainer_checkpoint,
    open_prefix,
)
from ppckpt.runs.history import new_run_id
from ppckpt.runs.progress import Progress, silent
from ppckpt.runs.run import Run, list_run
from ppckpt.runs.survey import check, run_directory
from ppckpt.storage import Location
from ppckpt.tensors import CHUNK_BYTES

_EXPORT_SUFFIXES = (".pdiparams", ".pdiparams.info", *layouts.PROGRAMS)
_RECORDS = (layouts.RECORD, "checkpoint_latest")


@dataclass
class Copied:
    paths: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # Why each of the others was left out.
    unchanged: list[str] = field(default_factory=list)  # The names that the target had already.


@dataclass(frozen=True)
class Copier:
    force: bool = False
    allow: Collection[str] = ()
    progress: Progress = silent

    def copy(self, source: Location, target: Location, *, into: bool = False) -> Copied:
        """Copy a run into the directory `target`, or one checkpoint to that prefix or file.

        One checkpoint keeps its name if `into` is set, or if `target` is a directory.
        """
        with readable(target):
            into = into or target.is_dir()
        if run := run_directory(source, self.allow):
            with readable(run):
                alone = _only_checkpoint(run) if run == source else None
            return self._copy_folder(alone, target, into) if alone else self._copy_run(run, target)
        found, is_run_member = lookup.read_contents(
            source, lambda c: (c.prefix, c.is_run_member), self.allow
        )
        if not is_run_member:
            # A hub's folder holds more than the one file that stands for it.
            return self._copy_foreign(source if found.parent == source else found, target, into)
        if not into and target.name.endswith(SAFETENSORS):
            raise ConfigError(f"cp keeps the format. To write {target}, use ppckpt convert.")
        if into and not (is_trainer_checkpoint(found) and _names_a_checkpoint(target)):
            return self._copy_one(found, target, layouts.checked_name(found.name))
        name = layouts.checked_name(layouts.without_suffix(target.name))
        return self._copy_one(found, target.parent, name)

    def _copy_folder(self, prefix: Location, target: Location, into: bool) -> Copied:
        """A checkpoint that has a folder of its own, whose name may be all that tells its step."""
        name = prefix.name
        if not _names_a_checkpoint(target):
            target = target / prefix.parent.name if into else target
        elif name == prefix.parent.name:  # PaddleX names the files as it does their folder.
            name = target.name
        directory, path = layouts.places_of(target / name)[-1]
        return self._copy_one(prefix, directory, path)

    def _copy_one(self, prefix: Location, directory: Location, path: str) -> Copied:
        _refuse_input(prefix, directory / path)
        with copying.changing(directory) as change:
            self._stage(prefix, path, change)
        return Copied([(directory / path).path])

    def _copy_run(self, source: Location, target: Location) -> Copied:
        _refuse_input(source, target)

        def attempt() -> Copied:
            run = list_run(source)
            with copying.changing(target) as change:
                staged = self._stage_all(run, change)
                present = {*staged.paths, *staged.unchanged}
                change.adopt([entry for entry in run.own if entry.relative_path in present])
                if any(not entry.manifest for entry in run.entries):
                    _copy_records(source, target)
            if not present and not staged.damaged:
                raise ReplacedError.of(source)
            left_out = [e.relative_path for e in run.entries if e.relative_path not in present]
            with writing(target):
                train_results.copy_other_files(source, target, left_out, replace=self.force)
            copied = set(staged.paths)
            paths = [e.relative_path for e in run.entries if e.relative_path in copied]
            return replace(staged, paths=[(target / path).path for path in paths])

        return lookup.until_settled(source, attempt)

    def _stage_all(self, run: Run, change: commit.Change) -> Copied:
        """Stage each checkpoint that the target lacks. The result has paths inside the run."""
        # Ours go newest first, before a job has pruned them all. The others keep the order of
        # their files' times.
        ours = [entry for entry in reversed(run.entries) if entry.manifest]
        theirs = [entry for entry in run.entries if not entry.manifest]
        copied = Copied()
        for entry in (*ours, *theirs):
            path = entry.relative_path
            try:
                if self.force or not _is_there_already(entry, change):
                    replaces = _updates_a_backup(entry, change)
                    self._stage(entry.prefix, path, change, replaces=replaces)
                    copied.paths.append(path)
                else:
                    copied.unchanged.append(path)
            except CorruptCheckpointError as error:
                copied.damaged.append(str(error))
            except CheckpointNotFoundError:
                if is_checkpoint(entry.prefix):  # Otherwise a writer has pruned it.
                    raise
        return copied

    def _stage(
        self, source: Location, path: str, change: commit.Change, *, replaces: bool = False
    ) -> None:
        """With `replaces`, what has the name at the target may go even without `force`."""
        target = change.directory / path

        def stage(contents: Contents) -> None:
            files = contents.files()
            if not files:
                raise ConfigError(f"{contents.path} is not in Paddle's format. Copy it on its own.")
            if not replaces:
                taken = (*files, layouts.WEIGHTS, *layouts.OWN_FILES)
                self._refuse_existing([layouts.file_of(target, suffix) for suffix in taken])
            copying.stage_files(contents, path, change, self.progress)
            if not contents.manifest:
                self._check_copy(change.staging / path, source)
            copying.remove_replaced(contents, path, change)
            with writing(target):
                if contents.manifest:
                    change.add_copy(path, contents.manifest, source, files)
                else:
                    change.add_files(path, files)

        lookup.read_contents(source, stage, self.allow)

    def _copy_foreign(self, source: Location, target: Location, into: bool) -> Copied:
        """Another program's file, export or folder, which is no checkpoint of a run."""
        with readable(source):
            if source.is_dir():
                directory, main = target, ""
                files = {name: source / name for name, _ in walk(source) if not _is_hidden(name)}
            else:
                directory = target if into else target.parent
                files = _with_side_files(source, source.name if into else target.name)
                main = next(iter(files))
        _refuse_input(source, directory / main)
        replaces = self._refuse_existing([directory / name for name in files])

        def stage(staging: Location) -> None:
            for name, location in files.items():
                with readable(location):
                    file = WatchedFile(location.open())
                with self.progress(f"Copying {name}", file.size) as advance:
                    copying.copy_file(file, staging / name, advance)
            self._check_copy(staging / main if main else staging, source)

        if replaces and len(files) > 1:  # Only a journal can change several files as one.
            with copying.changing(directory) as change:
                stage(change.staging)
                change.add_files(f"copy-{change.save_id}", [f"./{name}" for name in files])
        else:
            staging, storage = directory / f".ppckpt-copy-{new_run_id()}", directory.storage
            with writing(directory):
                try:
                    stage(staging)
                    for name in reversed(files):
                        storage.make_dirs((directory / name).parent.path)
                        storage.move((staging / name).path, (directory / name).path)
                        storage.sync_dir((directory / name).parent.path)
                finally:
                    storage.remove_tree(staging.path)
        return Copied([(directory / main if main else directory).path])

    def _check_copy(self, copy: Location, source: Location) -> None:
        lookup.read_contents(source, lambda c: check(c, False), self.allow)
        try:
            lookup.read_contents(copy, lambda c: check(c, True, self.progress), self.allow)
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            raise CorruptCheckpointError(
                f"A copy of {source} does not open, so none was made: it is damaged, is being "
                f"written, or needs the rest of its folder. {error}"
            ) from error

    def _refuse_existing(self, files: list[Location]) -> bool:
        """Returns whether any is there, which only `force` allows."""
        with readable(files[0].parent):
            existing = [file for file in dict.fromkeys(files) if file.stat()]
        if existing and not self.force:
            raise ConfigError(
                f"{some_of(existing, 3)} exists already. Choose another place, or pass --force "
                "to replace it."
            )
        return bool(existing)


def _copy_records(source: Location, target: Location) -> None:
    """Other programs' checkpoints may have nothing else that gives their order."""
    for name in _RECORDS:
        if (record := (source / name).read_small()) and not (target / name).stat():
            target.storage.replace((target / name).path, record)


def _names_a_checkpoint(folder: Location) -> bool:
    """Whether it has a name such as `iter_100`, and is no run that happens to be called so."""
    with readable(folder):
        is_a_run = layouts.work_folder(folder).is_dir()
    return layouts.is_checkpoint_folder(folder.name) and not is_a_run


def _only_checkpoint(folder: Location) -> Location | None:
    """The prefix, if the folder is one checkpoint of its parent."""
    prefixes = [i.prefix for i in list_run(folder).found] if _names_a_checkpoint(folder) else []
    is_alone = len(prefixes) == 1 and prefixes[0].parent == folder and is_checkpoint(prefixes[0])
    return prefixes[0] if is_alone else None


def _is_there_already(entry: Entry, change: commit.Change) -> bool:
    """Whether an earlier `cp` has put this very checkpoint into the target, and it is whole."""
    old = change.before.get(entry.relative_path)
    if old is None or old.damage or entry.damage:
        return False
    if entry.manifest and not entry.overwritten:
        return old.digest == entry.digest and change.is_sound(old)
    files = open_prefix(entry.prefix).files()
    return bool(files) and all(
        _has_same_bytes(file, layouts.file_of(old.prefix, suffix)) for suffix, file in files.items()
    )


def _has_same_bytes(original: Location, copy: Location) -> bool:
    one, other = original.open(), copy.open_if_present()
    if other is None or one.size != other.size:
        return False
    spans = ((at, min(CHUNK_BYTES, one.size - at)) for at in range(0, one.size, CHUNK_BYTES))
    return all(one.read(*span) == other.read(*span) for span in spans)


def _updates_a_backup(entry: Entry, change: commit.Change) -> bool:
    """Whether the target has, under this name, only a copy of this save or of an earlier one."""
    old = change.before.get(entry.relative_path)
    if old is None or not (old.manifest and entry.manifest):
        return False
    was_saved_there = old.notes.home == inference.home_of(change.directory)
    is_earlier = old.sequence <= entry.sequence and old.modified <= entry.modified
    is_of_this_run = old.digest == entry.digest or old.notes.run == entry.notes.run != ""
    return is_of_this_run and is_earlier and not was_saved_there


def _refuse_input(source: Location, target: Location) -> None:
    if same_place(source, target):
        raise ConfigError(f"{target} is what is being copied. Choose another place.")


def _is_hidden(path: str) -> bool:
    """Whether it lies in a folder such as `.git`."""
    return any(folder.startswith(".") for folder in path.split("/")[:-1])


def _with_side_files(source: Location, name: str) -> dict[str, Location]:
    """Each file by its new name, the weights first. An export keeps its names in the program."""
    if not source.name.endswith(_EXPORT_SUFFIXES[0]):
        return {name: source}
    old, new = (n.removesuffix(_EXPORT_SUFFIXES[0]) for n in (source.name, name))
    files = {new + suffix: source.parent / old + suffix for suffix in _EXPORT_SUFFIXES}
    return {name: location for name, location in files.items() if location.is_file()}
