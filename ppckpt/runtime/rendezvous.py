"""Paddle's store on rank 0, through which the other ranks learn where to connect.

Paddle's own client waits for 15 minutes, and nothing can interrupt it, if the store is missing or
another program has its port. So the one request that is needed is made here, with a timeout.
"""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator

import paddle

from ppckpt.errors import ConfigError

_ADD = 0  # The store's command that adds to a counter and returns its value.
_COUNTER = struct.Struct("<q")
_REQUEST_SECONDS = 30.0
_SPARE_FILES = 1024


def store_address() -> tuple[str, int]:
    """The store's host and port, from the variables in which Paddle looks for them."""
    first = os.getenv("PADDLE_MASTER") or os.getenv("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
    host, _, port = first.rpartition(":")
    if not (host and port.isdecimal()):
        raise ConfigError(
            "PADDLE_TRAINERS_NUM says that this job has several ranks, but neither PADDLE_MASTER "
            "nor PADDLE_TRAINER_ENDPOINTS says where rank 0 is. Start it with "
            "paddle.distributed.launch."
        )
    return host, int(port)


def add(key: str, amount: int, timeout: float) -> int:
    """Add to one of the store's counters, and return its value. Raises OSError."""
    name = key.encode()
    with socket.create_connection(store_address(), min(timeout, _REQUEST_SECONDS)) as connection:
        connection.sendall(struct.pack(f"<iQ{len(name)}sq", _ADD, len(name), name, amount))
        with connection.makefile("rb") as replies:
            reply = replies.read(_COUNTER.size)
    if len(reply) < _COUNTER.size:
        raise ConnectionError("it closed the connection")
    return _COUNTER.unpack(reply)[0]


def publish(key: str, value: int, timeout: float) -> None:
    """Set a counter that is still at zero."""
    try:
        if add(key, value, timeout) != value:
            raise ConnectionError("its answer is not that of a store of this job")
    except OSError as error:
        raise _no_store(error) from error


@contextlib.contextmanager
def store() -> Iterator[None]:
    """On rank 0, run a store for the length of the block, unless its address is in use."""
    own = []
    if not _is_listening():
        try:
            own.append(paddle.base.core.TCPStore(*store_address(), True, 0, 10))
        except (ValueError, RuntimeError) as error:
            raise _no_store(str(error).strip().splitlines()[0]) from error
    try:
        yield
    finally:
        own.clear()  # That frees the port, which `init_parallel_env` may need later.


def _is_listening() -> bool:
    try:
        socket.create_connection(store_address(), _REQUEST_SECONDS).close()
    except OSError:
        return False
    return True


def _no_store(cause: object) -> ConfigError:
    host, port = store_address()
    return ConfigError(
        f"Rank 0 cannot use {host}:{port} for Paddle's store, where the ranks meet: {cause}. If "
        "another program has that port, give paddle.distributed.launch a free one with --master "
        "or --start_port."
    )


def allow_connections(count: int) -> None:
    """Raise this process's limit on open files, if it leaves no room for so many connections."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count + _SPARE_FILES  # Paddle's store also keeps one for each rank.
    if 0 <= soft < wanted and count > soft // 4:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        if allowed <= count:
            raise ConfigError(
                f"Rank 0 needs a connection to each of {count} ranks, and may have only {allowed} "
                "open files. Raise the limit with `ulimit -n`."
            )
