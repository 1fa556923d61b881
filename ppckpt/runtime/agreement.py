"""Steps that all ranks take together: they succeed on all, or raise on all."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from ppckpt import errors
from ppckpt.concurrency import RANK_TIMEOUT, poll
from ppckpt.errors import CheckpointError, ConfigError, ReplacedError, some_of
from ppckpt.projects import layouts
from ppckpt.runs.history import new_run_id
from ppckpt.runtime.ranks import Ranks
from ppckpt.storage import Location

T = TypeVar("T")

_VISIBLE_SECONDS = 10.0  # How long a new file may take to show on another host.
# A rank tells the others of its error by the index in this list.
_KINDS: list[type[CheckpointError]] = [
    ReplacedError,
    errors.CheckpointNotFoundError,
    errors.CorruptCheckpointError,
    errors.MismatchError,
    errors.SaveError,
    errors.ConfigError,
]


def together(
    ranks: Ranks,
    step: Callable[[], T],
    summary: Callable[[T], Any] = lambda _: None,
    timeout: float = RANK_TIMEOUT,
    join: Callable[[list[Any]], Any] = list,
) -> tuple[T, Any]:
    """Run a step on every rank, and raise on all if it fails on one.

    Returns this rank's result, and what `join` makes, on rank 0, of each rank's `summary` of its
    own. Every rank is sent that, so on many ranks it should be smaller than the list of them.
    """

    def judge(reports: list[dict[str, Any]]) -> dict[str, Any]:
        for rank, report in enumerate(reports):
            if "error" in report:
                return report | {"rank": rank}
        return {"joined": join([report["summary"] for report in reports])}

    try:
        result = step()
    except Exception as error:
        kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
        first = ranks.combine({"kind": kind, "error": str(error) or repr(error)}, judge, timeout)
        if first["kind"] == kind:
            raise
        raise _raised_by(first["rank"], first) from error
    verdict = ranks.combine({"summary": summary(result)}, judge, timeout)
    if "error" in verdict:
        raise _raised_by(verdict["rank"], verdict)
    return result, verdict["joined"]


def are_equal(values: list[Any]) -> bool:
    """A `join` that tells whether all ranks have the same summary."""
    return all(value == values[0] for value in values)


def _raised_by(rank: int, report: dict[str, Any]) -> CheckpointError:
    kind = CheckpointError if report["kind"] is None else _KINDS[report["kind"]]
    return kind(f"On rank {rank}: {report['error']}")


def _ranks_that_said_no(answers: list[Any]) -> str:
    return some_of(rank for rank, answer in enumerate(answers) if not answer)


def check_shared(directory: Location, ranks: Ranks, timeout: float = RANK_TIMEOUT) -> None:
    """Raise unless every rank sees a file that rank 0 writes into the directory."""
    if ranks.world_size == 1:
        return
    work = layouts.work_folder(directory)

    def leave_probe() -> str | None:
        probe = f"probe-{new_run_id()}"
        try:
            directory.storage.make_dirs(work.path)
            directory.storage.replace((work / probe).path, b"")
        except OSError:  # It may be there only to be read. A save would report this.
            return None
        return probe

    own_probe = leave_probe() if ranks.rank == 0 else None
    probe = ranks.combine(own_probe, operator.itemgetter(0), timeout)
    if probe is None:
        return
    # NFS remembers for up to a minute that a name was absent, but asks the server for a mkdir.
    with contextlib.suppress(OSError):
        directory.storage.make_dirs(work.path)
    is_seen = poll(lambda: probe in work.list_dir() or None, _VISIBLE_SECONDS)
    blind = ranks.combine(is_seen, _ranks_that_said_no, timeout)
    if ranks.rank == 0:
        with contextlib.suppress(OSError):
            directory.storage.remove((work / probe).path)
    if blind:
        raise ConfigError(
            f"{directory} is not shared between the ranks: rank {blind} cannot see a file that "
            "rank 0 wrote. Use one directory on a shared file system or on object storage."
        )
