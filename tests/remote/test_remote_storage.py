import os
import random
import subprocess
import sys
import threading
import tracemalloc

import pytest
from remote import stores
from remote.s3_server import environment, free_ports, key_of

import ppckpt
from ppckpt.errors import ReplacedError
from ppckpt.storage import locate
from ppckpt.storage.remote import s3 as remote_s3

MB = 1 << 20


def noise(size, seed=0):
    """Seeded, since the emulator of Google's store drops a last byte that is a carriage return."""
    return random.Random(seed).randbytes(size)


def write(location, data):
    location.storage.make_dirs(location.parent.path)
    with location.storage.create(location.path) as output:
        output.write(data)
    return location


@pytest.mark.parametrize("size", [0, 1, 300_000, 5 * MB, 10 * MB + 1])
def test_what_was_written_is_moved_and_read_back(url, size):
    data, folder = noise(size), locate(url)
    source, target = write(folder / "a" / "x[1] 模型+%", data), folder / "y*"
    folder.storage.move(source.path, target.path)
    assert source.stat() is None
    assert target.stat().size == folder.list_dir()["y*"].size == size
    file = target.open()
    assert file.read(size // 3, size // 2) == data[size // 3 :][: size // 2]
    assert file.read(0, size) == data
    with pytest.raises(ppckpt.CorruptCheckpointError, match="cut short"):
        file.read_into(size, memoryview(bytearray(1)))


def test_folders_are_listed_and_removed(url):
    folder = locate(url)
    assert (folder.stat(), folder.list_dir(), (folder / "x").open_if_present()) == (None, {}, None)
    for name in ("tree/deep/x", "tree/y", "tree.txt"):
        write(locate(f"{url}/{name}"), b"1")
    assert {n: e.is_dir for n, e in folder.list_dir().items()} == {"tree": True, "tree.txt": False}
    assert (folder / "tree").is_dir()
    assert (folder / "tree").open_if_present() is None
    assert (folder / "tree.txt").list_dir() == {}
    for _ in range(2):
        folder.storage.remove_tree((folder / "tree").path)
        folder.storage.remove((folder / "absent").path)
    assert list(folder.list_dir()) == ["tree.txt"]


def test_a_failed_write_publishes_nothing(url, request):
    old = write(locate(url) / "x", b"old")
    with pytest.raises(KeyboardInterrupt), old.storage.create(old.path) as output:
        output.write(bytes(26 * MB))
        assert old.read_small() == b"old"
        raise KeyboardInterrupt
    assert (old.read_small(), list(old.parent.list_dir())) == (b"old", ["x"])
    if url.startswith("s3"):
        assert request.getfixturevalue("s3_server").unfinished_uploads(key_of(url)) == []


def test_an_open_file_never_shows_another_version(url):
    data = noise(MB)
    location = write(locate(url) / "x", data)
    prepared, unprepared = location.open(), location.open()
    prepared.prepare([(0, MB)])
    write(location, noise(MB, seed=1))
    assert prepared.read(0, MB) == data
    with pytest.raises(ReplacedError):
        unprepared.read(0, 10)


def test_an_open_file_follows_its_own_move_and_no_other(url):
    data, flat = noise(MB), locate(url) / "flat"
    staged = write(locate(url) / "staged", data)
    early, late = staged.open(), staged.open()
    early.may_move_to(flat.path)
    late.may_move_to(flat.path)
    flat.storage.move(staged.path, flat.path)
    assert early.read(0, MB) == data
    write(flat, noise(MB, seed=1))
    with pytest.raises(ReplacedError):
        late.read(0, 10)


def test_a_listing_has_every_page_and_is_never_stale(s3, s3_server, proxy):
    proxy.fault = lambda request: stores.short_pages(proxy, request)
    assert locate(s3).list_dir() == {}
    names = {f"note-{n}" for n in range(10)}
    for name in names:
        s3_server.put(f"{key_of(s3)}/{name}", b"")
    assert locate(s3).list_dir().keys() == names
    assert sum("continuation-token" in request.path for request in proxy.requests) == 3


def test_many_files_are_deleted_several_at_a_time(s3, s3_server, proxy, monkeypatch):
    monkeypatch.setattr("ppckpt.storage.remote.base.DELETES_AT_ONCE", 3)
    for number in range(6):
        s3_server.put(f"{key_of(s3)}/rank{number}", b"")
    together = threading.Barrier(3, timeout=60)

    def wait_for_two_more(request):
        if request.method == "DELETE" and "/rank" in request.path:
            together.wait()

    proxy.fault = wait_for_two_more
    locate(s3).storage.remove_tree(s3)
    assert s3_server.keys(key_of(s3)) == []


def test_a_copy_stays_on_the_server(s3, proxy):
    data, target = noise(MB), locate(s3) / "y"
    source = write(locate(s3) / "x", data)
    target.storage.copy(source.path, target.path)
    assert proxy.bytes_downloaded < 10_000
    assert source.read_small() == target.read_small() == data


def test_an_object_too_large_for_one_copy_is_moved_on_the_server_in_parts(s3, proxy, monkeypatch):
    monkeypatch.setattr(remote_s3, "COPY_PART_BYTES", 5 * MB)
    data, target = noise(11 * MB), locate(s3) / "y"
    target.storage.move(write(locate(s3) / "x", data).path, target.path)
    assert sum("x-amz-copy-source-range" in request.headers for request in proxy.requests) == 3
    assert proxy.bytes_downloaded < 10_000
    assert (target.read_small(), list(locate(s3).list_dir())) == (data, ["y"])


def test_an_upload_takes_bounded_memory(s3):
    location, block = write(locate(s3) / "x", b""), bytes(MB)
    tracemalloc.start()
    try:
        with location.storage.create(location.path) as output:
            for _ in range(120):
                output.write(block)
        assert tracemalloc.get_traced_memory()[1] < 64 * MB
    finally:
        tracemalloc.stop()
    assert location.stat().size == 120 * MB


def test_nothing_is_downloaded_twice_and_small_reads_share_a_request(s3, proxy):
    location = write(locate(s3) / "x", noise(3 * MB))
    proxy.requests.clear()
    proxy.bytes_downloaded = 0
    file = location.open()
    for offset in range(0, 5000, 100):
        file.read(offset, 100)
        file.read(file.size - offset - 100, 100)
    assert len(proxy.requests) == 2
    file.prepare([(MB, 2 * MB)])
    file.read(0, file.size)
    assert proxy.bytes_downloaded == file.size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "absent", "advice"),
    [
        ("s3://runs/x", "s3fs", "pip install 'ppckpt[s3]'"),
        ("s3://runs/x", "fsspec", "pip install 'ppckpt[s3]'"),
        ("gs://runs/x", "gcsfs", "pip install 'ppckpt[remote]' gcsfs"),
    ],
)
def test_a_missing_backend_names_the_extra(path, absent, advice):
    code = f"import sys, ppckpt; sys.modules[{absent!r}] = None; ppckpt.open_checkpoint({path!r})"
    env = {**os.environ, **environment(f"http://127.0.0.1:{free_ports(1)[0]}")}
    error = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "ConfigError" in error.stderr
    assert advice in error.stderr


@pytest.mark.parametrize(
    "path", ["nope://a/b", "http://127.0.0.1/run", "memory://", "memory://a/.."]
)
def test_a_url_that_is_no_storage_is_refused(path):
    with pytest.raises(ppckpt.ConfigError):
        locate(path)
