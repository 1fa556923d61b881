"""Agreement among the ranks of a job, on the main thread.

Each rank keeps one connection to rank 0, whose port it learns from Paddle's store.
Collectives would time out after 30 s under gloo, and do not run in static mode on the CPU. The
store itself takes 40 ms for each request, and cannot tell that a rank has died.
"""

import contextlib
import functools
import json
import logging
import operator
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from ppckpt.concurrency import RANK_TIMEOUT, poll
from ppckpt.errors import CheckpointError, some_of
from ppckpt.processes import at_fork
from ppckpt.runtime import rendezvous

logger = logging.getLogger("ppckpt")

_LENGTH = struct.Struct("<Q")
# A ticket is a secret and rank 0's port in one number, which the store holds as a counter.
_GREETING = struct.Struct("<QQ")  # The ticket and the rank.
_GREETING_SECONDS = 10.0
_PATIENCE_SECONDS = 60.0  # Until rank 0 first says whom it is waiting for.
_PORTS = 1 << 16
# A host that loses power closes nothing. With these, the kernel gives up on it in two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


class Ranks:
    """This rank's link to the others. Every rank must make the same calls in the same order."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self._peers: dict[int, socket.socket] = {}
        self._attempts = 0
        self._in_use = threading.RLock()
        self._gone: set[int] = set()
        if world_size > 1:  # A loader's workers must not keep a dead rank's connection open.
            at_fork(after_in_child=self._forget_peers)

    def gather(self, value: Any, timeout: float = RANK_TIMEOUT) -> list[Any]:
        """Every rank's value, which must be plain JSON."""
        return self.combine(value, list, timeout)

    def union(self, flags: int) -> int:
        """The bitwise OR of every rank's flags."""
        return self.combine(flags, functools.partial(functools.reduce, operator.or_))

    def combine(
        self, value: Any, join: Callable[[list[Any]], Any], timeout: float = RANK_TIMEOUT
    ) -> Any:
        """What `join` makes, on rank 0, of every rank's value. All of it must be plain JSON."""
        if self.world_size == 1:
            return join([value])
        with self._in_use:
            return self._exchange(value, join, timeout)

    def stopped(self) -> set[int]:
        """The ranks whose connection has ended. It never waits, and any thread may call it."""
        if self._in_use.acquire(blocking=False):  # Otherwise `combine` is at work, and will notice.
            try:
                self._gone |= {rank for rank, peer in self._peers.items() if _has_ended(peer)}
            finally:
                self._in_use.release()
        return set(self._gone)

    def _exchange(self, value: Any, join: Callable[[list[Any]], Any], timeout: float) -> Any:
        message, deadline = json.dumps(value).encode(), time.monotonic() + timeout
        try:
            if self.rank:
                reply = self._exchange_as_follower(message, deadline)
            else:
                reply = self._exchange_as_leader(message, join, deadline)
        except BaseException as error:
            if isinstance(error, _AbsentError) and not isinstance(error.__cause__, TimeoutError):
                self._gone.update(error.args[0])
            cause = _explanation(error, self.rank, timeout)
            self._disconnect(cause or f"Rank 0 was stopped by {error!r}.")
            if cause is None:
                raise
            raise CheckpointError(cause) from error
        if "error" in reply:
            self._disconnect(reply["error"])
            raise CheckpointError(reply["error"])
        return reply["value"]

    def _exchange_as_follower(self, message: bytes, deadline: float) -> Any:
        try:
            if not self._peers:
                self._connect(deadline)
            _send(self._peers[0], message, deadline)
            return json.loads(_receive(self._peers[0], deadline))
        except OSError as error:
            raise _AbsentError([0]) from error

    def _exchange_as_leader(
        self, message: bytes, join: Callable[[list[Any]], Any], deadline: float
    ) -> Any:
        if not self._peers:
            self._accept(deadline)
        values = [json.loads(message)]
        for rank in range(1, self.world_size):
            try:
                values.append(json.loads(_receive(self._peers[rank], deadline)))
            except OSError as error:
                raise _AbsentError([rank]) from error
        reply = {"value": join(values)}
        self._send_to_all(reply, deadline)
        return reply

    def _send_to_all(self, reply: dict[str, Any], deadline: float) -> None:
        message = json.dumps(reply).encode()
        for peer in self._peers.values():
            with contextlib.suppress(OSError):  # The next call reports a rank that has gone.
                _send(peer, message, deadline)

    def _disconnect(self, cause: str) -> None:
        """Half a message may be under way, so a later call starts over with new connections."""
        if not self.rank:
            self._send_to_all({"error": cause}, time.monotonic())
        self._forget_peers()

    def _forget_peers(self) -> None:
        for peer in self._peers.values():
            peer.close()
        self._peers = {}

    def _connect(self, deadline: float) -> None:
        def ticket_from_store() -> int | None:
            with contextlib.suppress(OSError):  # Rank 0 may not have started the store yet.
                return rendezvous.add(self._ticket_key(), 0, _seconds_left(deadline)) or None
            return None

        ticket = poll(ticket_from_store, _seconds_left(deadline))
        if ticket is None:
            raise TimeoutError
        self._attempts += 1
        address = rendezvous.store_address()[0], ticket % _PORTS
        peer = socket.create_connection(address, _seconds_left(deadline))
        self._add_peer(0, peer)
        peer.sendall(_GREETING.pack(ticket, self.rank))

    def _ticket_key(self) -> str:
        return f"ppckpt/ticket-{self._attempts}"

    def _accept(self, deadline: float) -> None:
        rendezvous.allow_connections(self.world_size)
        # It listens no more widely than the store does, and only until the ranks have arrived.
        host = "127.0.0.1" if rendezvous.store_address()[0] in ("127.0.0.1", "localhost") else ""
        with rendezvous.store(), socket.create_server((host, 0), backlog=self.world_size) as server:
            ticket = secrets.randbits(46) * _PORTS + server.getsockname()[1]
            rendezvous.publish(self._ticket_key(), ticket, _seconds_left(deadline))
            self._attempts += 1
            self._admit_all(server, ticket, deadline)

    def _admit_all(self, server: socket.socket, ticket: int, deadline: float) -> None:
        missing, patience = set(range(1, self.world_size)), _PATIENCE_SECONDS
        while missing:
            try:
                server.settimeout(min(_seconds_left(deadline), patience))
                peer = server.accept()[0]
            except TimeoutError as error:
                if time.monotonic() >= deadline:
                    raise _AbsentError(sorted(missing)) from error
                logger.warning(
                    "Rank 0 is still waiting for rank %s. Every rank must make this call.",
                    some_of(sorted(missing)),
                )
                patience *= 4
                continue
            shown_ticket = rank = None
            with contextlib.suppress(OSError):
                soon = time.monotonic() + _GREETING_SECONDS
                shown_ticket, rank = _GREETING.unpack(_read(peer, _GREETING.size, soon))
            if shown_ticket == ticket and rank in missing:
                missing.remove(rank)
                self._add_peer(rank, peer)
            else:
                peer.close()

    def _add_peer(self, rank: int, peer: socket.socket) -> None:
        self._peers[rank] = peer
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._gone.discard(rank)


class _AbsentError(Exception):
    """Its argument lists the ranks that did not answer, and its cause says why."""


def _explanation(error: BaseException, rank: int, timeout: float) -> str | None:
    if not isinstance(error, _AbsentError):
        return None
    absent = some_of(error.args[0])
    if isinstance(error.__cause__, TimeoutError):
        return (
            f"Rank {rank} waited {timeout:g} s for the other ranks, and did not hear from rank "
            f"{absent}. Make this call on every rank, or pass all_ranks=False to a Checkpointer "
            "that only one rank uses."
        )
    return (
        f"Rank {absent} has stopped, or cannot be reached: {error.__cause__}. Look in its log "
        "for the cause, and start the job again."
    )


def _seconds_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


def _has_ended(peer: socket.socket) -> bool:
    try:
        peer.settimeout(0)
        return not peer.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    except OSError:
        return True


def _send(peer: socket.socket, message: bytes, deadline: float) -> None:
    peer.settimeout(_seconds_left(deadline))
    peer.sendall(_LENGTH.pack(len(message)) + message)


def _receive(peer: socket.socket, deadline: float) -> bytearray:
    return _read(peer, _LENGTH.unpack(_read(peer, _LENGTH.size, deadline))[0], deadline)


def _read(peer: socket.socket, size: int, deadline: float) -> bytearray:
    data = bytearray()
    while len(data) < size:
        peer.settimeout(_seconds_left(deadline))
        if not (part := peer.recv(min(size - len(data), 1 << 20))):
            raise ConnectionError("its connection was closed")
        data += part
    return data


ALONE = Ranks(0, 1)
_current: dict[tuple[int, int], Ranks] = {}


def current() -> Ranks:
    place = int(os.getenv("PADDLE_TRAINER_ID", "0")), int(os.getenv("PADDLE_TRAINERS_NUM", "1"))
    return _current.get(place) or _current.setdefault(place, Ranks(*place))
