"""Stores that differ from Amazon's, gateways that are no store at all, and settings."""

import itertools
import re
import socket
import ssl
import threading

import fsspec.config
import pytest
from remote import stores
from remote.flaky_proxy import Answer, FlakyProxy, refusal
from remote.s3_server import KEY, SECRET, environment, key_of
from runs.stamped import Stamped, stamps
from werkzeug.serving import make_ssl_devcert

import ppckpt
from ppckpt.storage import locate
from ppckpt.storage.remote import retries
from ppckpt.storage.remote import s3 as remote_s3

WIDE = 1200  # The weights then take two parts.


def assert_a_run_works(url, job):
    with job.checkpointer(url, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, 1, "latest")
        job.save(checkpointer, 2)
    job.stamp(0)
    with job.checkpointer(url) as checkpointer:
        assert checkpointer.restore().step == job.held() == 2
        job.save(checkpointer, 3, "latest")
    assert stamps(url) == {"step-2": 2, "latest": 3}


@pytest.mark.parametrize(
    "store",
    [
        stores.bare_etags,
        stores.no_etag_matches,
        stores.ignores_conditions,
        stores.refuses_conditions,
    ],
)
def test_a_run_works_whatever_a_store_makes_of_conditions(s3, proxy, job, store):
    proxy.fault = lambda request: store(proxy, request)
    assert_a_run_works(s3, job)


def test_a_store_that_wants_bare_etags_still_settles_a_race(s3, s3_server, proxy, job):
    def let_a_rival_in_first(request):
        if request.method == "PUT" and '"' not in request.headers.get("If-Match", '"'):
            s3_server.put(f"{key_of(s3)}/.ppckpt/writer.lock", b'{"host": "far", "pid": 7}')
        return stores.bare_etags(proxy, request)

    proxy.fault = let_a_rival_in_first
    with pytest.raises(ppckpt.SaveError, match="on far"):
        job.save(job.checkpointer(s3), 1)


@pytest.mark.parametrize("store", [stores.no_part_copies, stores.no_large_copies])
def test_large_files_move_on_a_store_that_copies_no_parts(s3, s3_server, proxy, monkeypatch, store):
    monkeypatch.setattr(remote_s3, "COPY_PART_BYTES", 5 << 20)
    proxy.fault, job = lambda request: store(proxy, request), Stamped(WIDE)
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1)
    assert (proxy.bytes_downloaded < 1 << 20) == (store is stores.no_part_copies)
    assert stamps(s3) == {"step-1": 1}
    assert (
        s3_server.unfinished_uploads(key_of(s3)) == s3_server.keys(f"{key_of(s3)}/.ppckpt/") == []
    )


def test_uploads_over_https_carry_only_the_checksum_that_all_stores_take(
    s3, s3_server, monkeypatch, tmp_path
):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*make_ssl_devcert(str(tmp_path / "proxy"), "localhost"))
    fsspec.config.conf["s3"] = {"client_kwargs": {"verify": str(tmp_path / "proxy.crt")}}
    with FlakyProxy(s3_server.port, tls) as proxy:
        for name, value in environment(proxy.endpoint.replace("127.0.0.1", "localhost")).items():
            monkeypatch.setenv(name, value)
        proxy.fault = lambda r: (
            stores.no_chunked_uploads(proxy, r) or stores.needs_a_checksum(proxy, r)
        )
        job = Stamped(WIDE)
        with job.checkpointer(s3) as checkpointer:
            job.save(checkpointer, 1)
        assert stamps(s3) == {"step-1": 1}


def test_a_listing_without_a_continuation_token_goes_on_by_marker(
    s3_with_markers, s3_server, proxy
):
    names = {f"{n:02} 模型" for n in range(14)}
    for name in names:
        s3_server.put(f"{key_of(s3_with_markers)}/{name}{'/x' * (name < '07')}", b"")
    listing = locate(s3_with_markers).list_dir()
    assert {name: entry.is_dir for name, entry in listing.items()} == {n: n < "07" for n in names}
    assert any("marker=" in request.path for request in proxy.requests)


def test_credentials_for_the_runs_folder_alone_are_enough(s3, proxy, job):
    url = f"{s3}/team/run"
    proxy.fault = lambda request: stores.only_inside(key_of(url))(proxy, request)
    config = {"save_model_dir": url, "auto_resume": True}
    assert ppckpt.init_model(config, job.model) == {}
    with job.checkpointer(url) as checkpointer:
        job.save(checkpointer, 3, "latest")
        assert checkpointer.restore(url).step == 3
    assert ppckpt.open_checkpoint(url).step == ppckpt.open_checkpoint(f"{url}/latest").step == 3
    for elsewhere in (f"{url}-other", f"{url}.other"):
        with pytest.raises(ppckpt.CheckpointError, match="bucket's policy"):
            job.checkpointer(elsewhere).restore()
        with pytest.raises(ppckpt.CheckpointError, match="bucket's policy"):
            ppckpt.open_checkpoint(f"{elsewhere}/latest.pdparams")


def test_a_file_of_the_run_that_is_denied_is_not_taken_for_missing(s3, proxy, job):
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1)
        job.save(checkpointer, 2)
    denied = refusal(403, "AccessDenied")
    proxy.fault = lambda request: denied if request.path.endswith("/step-2.pdopt") else None
    with pytest.raises(ppckpt.CheckpointError, match="bucket's policy"):
        job.checkpointer(s3).restore()


@pytest.mark.parametrize(
    ("store", "setting"),
    [
        (
            stores.needs_the_sources_key,
            {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32},
        ),
        (stores.needs_each_parts_checksum, {"ChecksumAlgorithm": "SHA256"}),
    ],
)
def test_a_setting_reaches_copies_and_parts(s3, proxy, store, setting):
    fsspec.config.conf["s3"] = {"s3_additional_kwargs": setting}
    proxy.fault = lambda request: store(proxy, request)
    source, target, data = locate(s3) / "x", locate(s3) / "y", bytes(6 << 20)
    source.storage.write(source.path, lambda output: output.write(data))
    source.storage.move(source.path, target.path)
    source.storage.replace(source.path, b"small")
    assert (source.read_small(), target.read_small()) == (b"small", data)


@pytest.mark.parametrize(
    "code", ["SecondLevelDomainForbidden", "PathStyleDomainForbidden", "VirtualHostDomainRequired"]
)
def test_a_store_that_needs_the_bucket_in_the_host_name_names_the_setting(
    s3, proxy, job, monkeypatch, code
):
    def store(request):
        if not request.headers["Host"].startswith("runs."):
            return refusal(403, code)
        path = f"/runs{request.path}".replace("/runs/?", "/runs?")
        return proxy.forward(request.altered(path, Host=f"127.0.0.1:{proxy.upstream}"))

    proxy.fault, resolve = store, socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: resolve("127.0.0.1", *a, **k))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint.replace("127.0.0.1", "localhost"))
    for use in (job.checkpointer(s3).restore, lambda: job.save(job.checkpointer(s3), 1)):
        with pytest.raises(ppckpt.CheckpointError, match="FSSPEC_S3_CONFIG_KWARGS") as raised:
            use()
    setting = re.search(r"\{.*\}", str(raised.value))[0]
    fsspec.config.set_conf_env(fsspec.config.conf, {"FSSPEC_S3_CONFIG_KWARGS": setting})
    file = locate(s3) / "x"
    file.storage.replace(file.path, b"1")
    assert (file.read_small(), list(file.parent.list_dir())) == (b"1", ["x"])


FILE_HEADERS = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
PAGES = {
    "html": Answer(200, {"Content-Type": "text/html"}, b"<!DOCTYPE html><p>Please log in<br>"),
    "xhtml": Answer(200, {}, b"<html><body>Please log in</body></html>"),
    "static": Answer(200, {"Content-Type": "text/html", **FILE_HEADERS}, b"<html></html>"),
    "empty": Answer(200, {}),
    "lost": Answer(404, {"Content-Type": "text/html"}, b"<html><h1>Not Found</h1></html>"),
}


@pytest.mark.parametrize("page", PAGES)
def test_a_gateways_page_is_neither_an_empty_run_nor_damage_nor_a_save(
    s3, proxy, job, impatient, page
):
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 2)
        for part in ("/", "list-type", "journal", "step-2.manifest", "step-2.pdopt"):
            proxy.fault = lambda request, part=part: PAGES[page] if part in request.path else None
            with pytest.raises(ppckpt.CheckpointError) as raised:
                job.checkpointer(s3).restore()
            assert type(raised.value) is ppckpt.CheckpointError
        for part in (".draft", "/step-3.pdopt"):
            proxy.fault = lambda r, part=part: (
                PAGES[page] if r.method == "PUT" and part in r.path else None
            )
            with pytest.raises(ppckpt.SaveError):
                job.save(checkpointer, 3)
        proxy.fault = lambda request: None
    assert stamps(s3) == {"step-2": 2}


@pytest.mark.parametrize("token", ["", "<NextContinuationToken>same</NextContinuationToken>"])
def test_a_listing_that_never_ends_is_an_error(s3, proxy, token):
    page = f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>"
    proxy.fault = lambda request: Answer(200, {}, page.encode())
    with pytest.raises(OSError, match="rest of a listing"):
        locate(s3).list_dir()


def test_retries_back_off_and_end(s3, proxy, monkeypatch):
    class Clock:
        pauses = []  # noqa: RUF012
        sleep = pauses.append

        def monotonic(self):
            return sum(self.pauses)

    monkeypatch.setattr(retries, "time", Clock())
    proxy.fault = lambda request: "503"
    with pytest.raises(ppckpt.CheckpointError, match="keeps failing"):
        ppckpt.list_checkpoints(s3)
    assert 20 <= sum(Clock.pauses) < 23
    assert all(a < b for a, b in itertools.pairwise(Clock.pauses[:5]))
    assert len(proxy.requests) == len(Clock.pauses) + 1 < 20


def test_a_server_that_never_answers_is_given_up(s3, proxy, impatient):
    fsspec.config.conf["s3"] = {"config_kwargs": {"read_timeout": 0.2}}
    done = threading.Event()
    proxy.fault = lambda request: done.wait(600) and "drop the request"
    with pytest.raises(ppckpt.CheckpointError, match="keeps failing"):
        ppckpt.list_checkpoints(s3)
    done.set()


def test_fsspecs_settings_reach_every_request(s3, proxy, job, monkeypatch):
    for name in environment(""):
        if name.startswith(("AWS_ACCESS", "AWS_SECRET")):
            monkeypatch.delenv(name)
    fsspec.config.conf["s3"] = {
        "key": KEY,
        "secret": SECRET,
        "requester_pays": True,
        "s3_additional_kwargs": {"CacheControl": "no-store"},
    }
    with job.checkpointer(s3.replace("s3", "S3A", 1)) as checkpointer:
        job.save(checkpointer, 1)
    assert stamps(s3) == {"step-1": 1}
    assert all(r.headers["x-amz-request-payer"] == "requester" for r in proxy.requests)
    assert all("Cache-Control" in r.headers for r in proxy.requests if r.method == "PUT")


def test_a_profile_gives_the_credentials(s3, job, monkeypatch, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    ppckpt.save_model(job.model, None, s3)
    assert len(ppckpt.list_checkpoints(s3)) == 1


@pytest.mark.parametrize("source", ["profile", "keys"])
def test_s3fss_session_gives_the_credentials(s3, proxy, job, monkeypatch, tmp_path, source):
    from aiobotocore.session import AioSession

    file = tmp_path / "credentials"
    file.write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "not-the-sessions")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    session = AioSession(profile="lab" if source == "profile" else None)
    session.set_config_variable("region", "eu-west-1")
    if source == "keys":
        session.set_credentials(KEY, SECRET)
    fsspec.config.conf["s3"] = {"session": session}
    assert_a_run_works(s3, job)
    signed_by = {request.headers["Authorization"].split("/s3/")[0] for request in proxy.requests}
    assert all(f"={KEY}/" in scope and scope.endswith("/eu-west-1") for scope in signed_by)


def test_a_backend_with_real_folders_works(tmp_path, job):
    assert_a_run_works(f"local://{tmp_path}/run", job)
    assert stamps(tmp_path / "run") == {"step-2": 2, "latest": 3}
    assert not list((tmp_path / "run" / ".ppckpt").iterdir())


def test_a_backend_with_buckets_works_through_fsspecs_plain_methods(s3, job, monkeypatch):
    monkeypatch.setattr("ppckpt.storage.remote.urls._S3_SCHEMES", ())
    with job.checkpointer(s3, keep=ppckpt.Keep(last=1)) as checkpointer:
        for step in (1, 2):
            job.save(checkpointer, step, "latest")
    assert stamps(s3) == {"latest": 2}
    with pytest.raises(ppckpt.CheckpointError, match="bucket no-such-bucket does not exist"):
        job.checkpointer("s3://no-such-bucket/run").restore()
