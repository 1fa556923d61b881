"""A lock where no kernel ends it: an object that its holder keeps rewriting.

No two clocks are compared. A lease is free when it stops changing while a rival watches it.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from typing import Any, NamedTuple

from ppckpt.storage.base import Lock, LockHeldError
from ppckpt.storage.processes import is_running
from ppckpt.storage.remote_objects import Objects

BEAT_SECONDS = 2.0
WATCH_SECONDS = 8.0
_LOOKS_PER_BEAT = 8
_MAX_BYTES = 4096


class _Seen(NamedTuple):
    holder: dict[str, Any]
    version: object


class Lease(Lock):
    def __init__(self, objects: Objects, key: str) -> None:
        self._objects = objects
        self._key = key
        self._holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": _pid_space(),
            "token": secrets.token_hex(8),
        }
        self._beats = itertools.count()
        self._lost_to: dict[str, Any] | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._take()
        # A forked loader worker has no such thread, so it neither renews nor ends the lease.
        self._heart = threading.Thread(target=self._beat, name="ppckpt-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting; `check` renews it.
            self._heart.start()

    def check(self) -> None:
        """Renews the lease. A loss is final, since the winner may have cleared our staged files."""
        with self._renewing:
            while self._lost_to is None:
                seen = self._look()
                if seen is None or not self._is_ours(seen):
                    self._lost_to = seen.holder if seen else {}
                elif self._write(seen):
                    return
            raise _held_by(self._lost_to)

    def release(self) -> None:
        self._released.set()
        current = threading.current_thread()
        if self._heart.ident is None:
            self._give_up()
        # The garbage collector may call this on a thread that the heart is waiting for.
        elif current is not self._heart and current.name != "fsspecIO":
            self._heart.join()

    def _take(self) -> None:
        seen = self._look()
        if seen and not self._has_ended(seen.holder):
            seen = self._watch(seen)
        self._write(seen)
        # This also settles a write whose answer was lost, and most races without conditions.
        seen = self._look()
        if seen is None or not self._is_ours(seen):
            raise _held_by(seen.holder if seen else {})

    def _watch(self, first: _Seen) -> _Seen | None:
        deadline = time.monotonic() + WATCH_SECONDS
        while True:
            is_last = time.monotonic() >= deadline
            seen = self._look()
            if seen and seen.holder != first.holder:
                raise _held_by(seen.holder)
            if seen is None or is_last or self._has_ended(seen.holder):
                return seen
            time.sleep(BEAT_SECONDS / _LOOKS_PER_BEAT)

    def _has_ended(self, holder: dict[str, Any]) -> bool:
        pid = holder.get("pid")
        if type(pid) is not int or not 0 < pid < 1 << 31:
            return False
        if any(holder.get(name) != self._holder[name] for name in ("host", "pid_space")):
            return False
        # A process takes a lock only once, so its own id is from a release that failed.
        return pid == os.getpid() or not is_running(pid)

    def _beat(self) -> None:
        with contextlib.suppress(LockHeldError):
            while not self._released.wait(BEAT_SECONDS):
                with contextlib.suppress(OSError):  # An outage hides the lease from rivals too.
                    self.check()
            self._give_up()

    def _give_up(self) -> None:
        with contextlib.suppress(OSError):  # Then it runs out.
            seen = self._look()
            if seen and self._is_ours(seen):
                self._objects.delete(self._key)

    def _look(self) -> _Seen | None:
        try:
            tail = self._objects.tail(self._key, _MAX_BYTES)
        except FileNotFoundError:
            return None
        try:
            return _Seen(dict(json.loads(tail.data)), tail.version)
        except (ValueError, TypeError, RecursionError):
            return _Seen({}, tail.version)

    def _write(self, seen: _Seen | None) -> bool:
        content = json.dumps({**self._holder, "beat": next(self._beats)}).encode()
        return self._objects.put_if(self._key, content, seen.version if seen else None)

    def _is_ours(self, seen: _Seen) -> bool:
        return seen.holder.get("token") == self._holder["token"]


def _held_by(holder: dict[str, Any]) -> LockHeldError:
    return LockHeldError(holder.get("host"), holder.get("pid"))


def _pid_space() -> str:
    """Containers can share a host name, and each has process ids of its own."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
