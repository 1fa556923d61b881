"""Backends that report success and do something else, and WebHDFS, whose rename is one of them."""

import contextlib
import itertools
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from remote.servers.webhdfs import as_json, exception
from runs.stamped import Stamped, stamps

import ppckpt
from ppckpt.storage import locate


class Sound(MemoryFileSystem):
    protocol = "unsound"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unsound://"))


class IgnoresRanges(Sound):
    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path)


class IgnoresOffsets(Sound):
    def cat_file(self, path, start=0, end=None):
        return super().cat_file(path, 0, end - start)


class NeverRenames(Sound):
    def mv(self, source, target):
        return False


class NeverOverwrites(Sound):
    def cp_file(self, source, target):
        if not self.exists(target):
            super().cp_file(source, target)


class ListsLate(Sound):
    def ls(self, path, detail=True):
        return []


class NeverDeletes(Sound):
    def rm_file(self, path):
        return False


def url_on(backend, monkeypatch):
    monkeypatch.setitem(_registry, "unsound", backend)
    return f"unsound://{uuid.uuid4().hex}/run"


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        (IgnoresRanges, "a request for 131,072 bytes gave 400,000"),
        (IgnoresOffsets, "gives other bytes"),
        (NeverRenames, "did not rename"),
        (NeverOverwrites, "did not replace"),
        (ListsLate, "a listing lacks"),
        (NeverDeletes, "just deleted"),
    ],
)
def test_such_a_backend_is_refused_before_a_save_writes(monkeypatch, backend, fault):
    url, job = url_on(backend, monkeypatch), Stamped()
    with pytest.raises(ppckpt.SaveError, match=f"could be lost, because .*{fault}"):
        job.save(job.checkpointer(url), 1)
    left = MemoryFileSystem().find(url.replace("unsound", "memory"))
    assert all(".trial." in name for name in left)
    assert bool(left) == (backend is NeverDeletes)


@pytest.mark.parametrize("backend", [NeverRenames, NeverOverwrites])
def test_a_backend_that_fails_only_after_its_trial_fails_the_save(monkeypatch, backend):
    url, job = url_on(Sound, monkeypatch), Stamped()
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 1)
        with monkeypatch.context() as patch, pytest.raises(ppckpt.SaveError, match="did not re"):
            method = "mv" if backend is NeverRenames else "cp_file"
            patch.setattr(Sound, method, lambda *arguments: False)
            job.save(checkpointer, 2)
    assert stamps(url) == {"step-1": 1}


@pytest.mark.slow
def test_a_webhdfs_rename_whose_answer_is_lost_keeps_the_file(webhdfs, name_node, no_pauses):
    source, target = locate(webhdfs) / "x", locate(webhdfs) / "y"
    source.storage.replace(source.path, b"new")
    source.storage.replace(target.path, b"old")

    def lose_the_answer(method, path, query):
        if query["op"] == "RENAME":
            answer = name_node.answer(method, path, query, {}, b"")
            return (502, {}, b"") if answer == as_json({"boolean": True}) else answer

    name_node.before = lose_the_answer
    source.storage.move(source.path, target.path)
    assert (source.stat(), target.read_small()) == (None, b"new")


@pytest.mark.slow
def test_a_webhdfs_that_stops_after_any_delete_loses_no_save(webhdfs, name_node, impatient):
    """A file is replaced by a delete and a rename, and a job may end between the two."""
    job, refused = Stamped(), exception(403, "AccessControlException", "stopped")
    with job.checkpointer(webhdfs) as checkpointer:
        job.save(checkpointer, 0, "latest")
        saved = dict(name_node.nodes)
        for allowed in itertools.count(1):
            deletes = []

            def stop(method, path, query, deletes=deletes, allowed=allowed):
                if "lock" in path:
                    return None
                if len(deletes) == allowed:
                    return refused
                if method == "DELETE":
                    deletes.append(path)

            with name_node.turn:
                lease = {path: node for path, node in name_node.nodes.items() if "lock" in path}
                name_node.nodes = {p: node for p, node in saved.items() if "lock" not in p} | lease
            name_node.before = stop
            with contextlib.suppress(ppckpt.SaveError):
                job.save(checkpointer, allowed, "latest")
            name_node.before = lambda *request: None
            # The first delete comes after the commit.
            assert stamps(webhdfs) == {"latest": allowed}
            if len(deletes) < allowed:
                break
    assert allowed > 5
