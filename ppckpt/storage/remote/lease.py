"""A lock where no kernel ends it: a file that its holder keeps rewriting.

No two clocks are compared. A lease is free when it stops changing while another job watches it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import posixpath
import secrets
import socket
import threading
import time
from typing import TYPE_CHECKING, Any

from ppckpt.processes import is_running
from ppckpt.storage.base import Lock, LockHeldError
from ppckpt.storage.remote.threads import answers_within
from ppckpt.text import decode

if TYPE_CHECKING:
    from ppckpt.storage.remote.base import RemoteStorage

logger = logging.getLogger("ppckpt")

BEAT_SECONDS = 2.0
WATCH_SECONDS = 8.0
# Clients wait a minute or more for an answer, by when the lease would be lost.
ANSWER_SECONDS = 2.0
_RELEASED = {"released": True}
_UNKNOWN: dict[str, Any] = {}  # The lease is unreadable, or between two versions.
# All leases of this process count as ours: a late write of an earlier one may land on a later one.
_PROCESS = secrets.token_hex(8)


class Lease(Lock):
    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self._path = storage, path
        self._machine = {"host": socket.gethostname(), "pid_space": _pid_space()}
        self._us = {**self._machine, "pid": os.getpid(), "process": _PROCESS}
        self._token, self._beats = secrets.token_hex(8), itertools.count()
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._holder = _UNKNOWN
        self._unchanged_since = self._looked_at = time.monotonic()
        self._is_lost = False
        self._take(self._await_end())
        # A forked loader worker has no such thread, so it neither renews nor ends the lease.
        self._heart = threading.Thread(target=self._beat, name="ppckpt-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting; `check` renews it.
            self._heart.start()

    def check(self) -> None:
        """Renew the lease. It stays lost until `take_back`, as our staged files may be gone."""
        with self._renewing, answers_within(ANSWER_SECONDS):
            self._look()
            self._check_holder()
            if not self._write():  # The change may be our own, with its answer lost.
                self._look()
                self._check_holder()

    def take_back(self) -> None:
        with self._renewing:
            if not self._is_lost:
                with contextlib.suppress(LockHeldError), answers_within(ANSWER_SECONDS):
                    self._look()
                    self._check_holder()
                    return
            holder = self._look()
            has_run_out = self._looked_at - self._unchanged_since >= WATCH_SECONDS
            if holder == _RELEASED or has_run_out or self._is_dead(holder):
                self._take(holder)
                logger.warning(
                    "This job had lost the lease %s, and has taken it back. Another job may have "
                    "saved there meanwhile.",
                    self._path,
                )

    def release(self) -> None:
        self._released.set()
        current = threading.current_thread()
        if self._heart.ident is None:
            self._beat()
        # The garbage collector may call this on a thread that the heart is waiting for.
        elif current is not self._heart and current.name != "fsspecIO":
            self._heart.join(60)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # An outage hides the lease from others too. Once it is lost, this only watches it.
            with contextlib.suppress(LockHeldError, OSError):
                self.check()
        with contextlib.suppress(OSError), self._renewing:  # After a failure, the lease runs out.
            if self._look().get("token") == self._token:
                self._storage.withdraw(self._path, json.dumps(_RELEASED).encode())

    def _take(self, last_holder: dict[str, Any]) -> None:
        self._write()
        self._look()  # Without conditional writes, this settles most races.
        self._is_lost = False
        self._check_holder()
        if last_holder != _RELEASED:
            # A writer died here. Its last copies may be on their way, and must find no source.
            self._storage.clear_drafts(posixpath.dirname(self._path))

    def _await_end(self) -> dict[str, Any]:
        """Returns the last holder, once it is known to have ended."""
        first, deadline = self._look(), time.monotonic() + WATCH_SECONDS
        is_last = False
        while not (is_last or self._holder == _RELEASED or self._is_dead(first)):
            time.sleep(BEAT_SECONDS / 8)
            is_last = time.monotonic() >= deadline
            if self._look() not in (first, _RELEASED, _UNKNOWN):
                raise LockHeldError(self._holder.get("host"), self._holder.get("pid"))
        return self._holder

    def _is_dead(self, holder: dict[str, Any]) -> bool:
        pid = holder.get("pid")
        if type(pid) is not int or not (
            0 < pid < 1 << 31 and self._machine.items() <= holder.items()
        ):
            return False
        # A process takes a lock only once, so its own id is from a release that failed.
        return pid == os.getpid() or not is_running(pid)

    def _look(self) -> dict[str, Any]:
        """Read the lease, and return its holder."""
        started = time.monotonic()
        try:
            data, _, self._version = self._storage.tail(self._path, 4096)
            holder = dict(json.loads(decode(data)))
        except FileNotFoundError:
            self._version = None
            holder = _UNKNOWN if self._storage.is_being_replaced(self._path) else _RELEASED
        except (ValueError, TypeError, RecursionError):
            holder = _UNKNOWN
        if holder != self._holder:
            self._unchanged_since = time.monotonic()
        self._holder, self._looked_at = holder, started
        return holder

    def _write(self) -> bool:
        content = json.dumps({**self._us, "token": self._token, "beat": next(self._beats)})
        return self._storage.replace_if(self._path, content.encode(), self._version)

    def _check_holder(self) -> None:
        self._is_lost |= not self._us.items() <= self._holder.items()
        if self._is_lost:
            raise LockHeldError(self._holder.get("host"), self._holder.get("pid"))


def _pid_space() -> str:
    """Containers can share a host name, and each has process ids of its own."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return f"{decode(boot.read()).strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
