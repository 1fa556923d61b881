"""A mock of Hadoop's WebHDFS REST API, which plays both the name node and the data node."""

import itertools
import json
import posixpath
import time
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from remote.servers.http_mock import HttpMock

_PREFIX = "/webhdfs/v1"
_ids = itertools.count(16385)


@dataclass
class _Node:
    data: bytes | None  # None for a folder.
    id: int = field(default_factory=lambda: next(_ids))
    milliseconds: int = field(default_factory=lambda: time.time_ns() // 1_000_000)


def as_json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def exception(status, name, message):
    return as_json({"RemoteException": {"exception": name, "message": message}}, status)


class WebHdfsMock(HttpMock):
    def __init__(self):
        super().__init__()
        self.nodes = {"/": _Node(None)}

    def answer(self, method, path, query, headers, body):
        path, operation = path.removeprefix(_PREFIX).rstrip("/") or "/", query["op"]
        if (
            operation in ("GETFILESTATUS", "LISTSTATUS", "OPEN", "APPEND")
            and path not in self.nodes
        ):
            return exception(404, "FileNotFoundException", f"File does not exist: {path}")
        if operation in ("CREATE", "APPEND", "OPEN") and "namenoderpcaddress" not in query:
            query = urlencode({**query, "namenoderpcaddress": "mock"})
            return 307, {"Location": f"http://{self.address}{_PREFIX}{quote(path)}?{query}"}, b""
        return getattr(self, f"_{operation.lower()}")(path, query, body)

    def _status(self, path, name=""):
        node = self.nodes[path]
        return {
            "pathSuffix": name,
            "type": "DIRECTORY" if node.data is None else "FILE",
            "length": len(node.data or b""),
            "fileId": node.id,
            "modificationTime": node.milliseconds,
        }

    def _children(self, path):
        return sorted(p for p in self.nodes if p != path and posixpath.dirname(p) == path)

    def _getfilestatus(self, path, query, body):
        return as_json({"FileStatus": self._status(path)})

    def _liststatus(self, path, query, body):
        found = [self._status(child, posixpath.basename(child)) for child in self._children(path)]
        is_folder = self.nodes[path].data is None
        return as_json(
            {"FileStatuses": {"FileStatus": found if is_folder else [self._status(path)]}}
        )

    def _mkdirs(self, path, query, body):
        while path not in self.nodes:
            self.nodes[path], path = _Node(None), posixpath.dirname(path)
        return as_json({"boolean": True})

    def _create(self, path, query, body):
        if path in self.nodes and query.get("overwrite") != "true":
            return exception(403, "FileAlreadyExistsException", path)
        self._mkdirs(posixpath.dirname(path), query, body)
        self.nodes[path] = _Node(body)
        return 201, {}, b""

    def _append(self, path, query, body):
        self.nodes[path] = _Node(self.nodes[path].data + body, self.nodes[path].id)
        return 200, {}, b""

    def _open(self, path, query, body):
        data = self.nodes[path].data[int(query.get("offset", 0)) :]
        return 200, {}, data[: int(query.get("length", len(data)))]

    def _rename(self, path, query, body):
        """A rename that cannot be done is no error. It answers false."""
        target = query["destination"]
        can = path in self.nodes and target not in self.nodes
        if can := can and posixpath.dirname(target) in self.nodes:
            self.nodes[target] = self.nodes.pop(path)
        return as_json({"boolean": can})

    def _delete(self, path, query, body):
        if self._children(path):
            return exception(403, "PathIsNotEmptyDirectoryException", path)
        return as_json({"boolean": self.nodes.pop(path, None) is not None})
