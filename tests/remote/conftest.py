import gc
import json
import os
import subprocess
import threading
import uuid
from pathlib import Path

import pytest
from remote import stores
from remote.flaky_proxy import FlakyProxy
from remote.s3_server import S3Server, environment, free_ports
from remote.servers.buckets import BosMock, OssMock
from remote.servers.webhdfs import WebHdfsMock

from ppckpt.runs.journal import read_journal
from ppckpt.storage import locate
from ppckpt.storage.remote import retries

# Each is a fixture's name. `.ci/stores` installs the other stores' clients, and names those.
STORES = os.environ.get("PPCKPT_STORES", "memory s3").split()


def end_leases():
    """`save_model` holds one for as long as its model lives."""
    if any(thread.name == "ppckpt-lease" for thread in threading.enumerate()):
        gc.collect()


def pytest_itemcollected(item):
    if "url" in item.fixturenames:
        item.extra_keyword_matches.add("on_each_store")
    if "s3_server" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


def left_in_work_folder(url):
    """Without conditional deletes, the journal and the lease stay there, marked as finished."""
    work = locate(url) / ".ppckpt"
    left = set(work.list_dir())
    if url.startswith(("oss:", "bos:", "gs:")):
        assert read_journal(work.parent) is None
        assert json.loads((work / "writer.lock").read_small()) == {"released": True}
        left -= {"journal.json", "writer.lock"}
    return left


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of a new run, with this process and its children pointed at the test server."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", os.devnull)
    for name, value in environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        "ppckpt.storage.remote.urls._storages", {}
    )  # They remember what a store can do.
    yield f"s3://runs/{uuid.uuid4().hex}"
    end_leases()


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    with FlakyProxy(s3_server.port) as flaky:
        for name, value in environment(flaky.endpoint).items():
            monkeypatch.setenv(name, value)
        yield flaky
        flaky.fault = lambda request: None
        end_leases()


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def impatient(monkeypatch, no_pauses):
    monkeypatch.setenv("PPCKPT_RETRY_SECONDS", "0")


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def s3_with_markers(s3, proxy):
    """An S3 server that lists as Baidu's does."""
    proxy.fault = lambda request: stores.first_listing_version(proxy, request)
    return s3


@pytest.fixture
def fsspec_settings(monkeypatch):
    """Empty settings, for a store's fixture to fill in."""
    settings = {}
    monkeypatch.setattr("fsspec.config.conf", settings)
    monkeypatch.setattr("ppckpt.storage.remote.urls._storages", {})
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    return settings


@pytest.fixture
def name_node():
    with WebHdfsMock() as server:
        yield server


@pytest.fixture
def webhdfs(name_node, fsspec_settings):
    yield f"webhdfs://test@{name_node.address}/user/test/run"
    end_leases()


@pytest.fixture(scope="session")
def libhdfs(tmp_path_factory):
    """Arrow loads the stand-in once as libhdfs, and once as Java's library."""
    folder = tmp_path_factory.mktemp("libhdfs")
    source = Path(__file__).parent / "servers" / "libhdfs.cc"
    compile_it = ["g++", "-std=c++17", "-shared", "-fPIC", source, "-o", folder / "libhdfs.so"]
    subprocess.run(compile_it, check=True)
    (folder / "lib/server").mkdir(parents=True)
    (folder / "lib/server/libjvm.so").symlink_to(folder / "libhdfs.so")
    return folder


@pytest.fixture
def hdfs(libhdfs, fsspec_settings, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ARROW_LIBHDFS_DIR", str(libhdfs))
    monkeypatch.setenv("JAVA_HOME", str(libhdfs))
    monkeypatch.setenv("CLASSPATH", "hadoop-common")  # Else Arrow runs `hadoop classpath`.
    monkeypatch.setenv("MOCK_HDFS_ROOT", str(tmp_path_factory.mktemp("hdfs")))
    yield "hdfs://test@127.0.0.1:8020/user/test/run"
    end_leases()


@pytest.fixture
def oss_server():
    with OssMock() as server:
        yield server


@pytest.fixture
def oss(oss_server, fsspec_settings, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # Its client keeps notes on large uploads there.
    endpoint = f"http://{oss_server.address}"
    fsspec_settings["oss"] = {"endpoint": endpoint, "key": "dummy", "secret": "dummy"}
    yield "oss://runs/run"
    end_leases()


@pytest.fixture
def bos(fsspec_settings, monkeypatch):
    with BosMock() as server:
        monkeypatch.setenv("BOS_ENDPOINT", f"http://{server.address}")
        monkeypatch.setenv("BCE_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("BCE_SECRET_ACCESS_KEY", "dummy")
        yield "bos://runs/run"
        end_leases()


@pytest.fixture(scope="session")
def gcs_server():
    from gcp_storage_emulator.server import create_server

    (port,) = free_ports(1)
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs") as server:
        yield server, f"http://127.0.0.1:{port}"


@pytest.fixture
def gs(gcs_server, fsspec_settings):
    server, endpoint = gcs_server
    server.wipe(keep_buckets=True)  # Each of its listings walks the whole bucket.
    fsspec_settings["gs"] = {"endpoint_url": endpoint, "token": "anon", "project": "dummy"}
    yield f"gs://runs/{uuid.uuid4().hex}"
    end_leases()


@pytest.fixture(
    params=[pytest.param(s, marks=[pytest.mark.slow] * (s != "memory")) for s in STORES]
)
def url(request):
    """The URL of a new run on each store."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def job():
    from runs.stamped import Stamped

    return Stamped(width=300)
