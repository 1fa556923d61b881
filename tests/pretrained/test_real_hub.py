"""`hf://` names, through the real `huggingface_hub` and a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy

import ppckpt

A, B = ({key: np.ones(2, "float32")} for key in "ab")
FILES = {
    "me/lone/resolve/v2/model.safetensors": safetensors.numpy.save(A),
    "me/lone/resolve/v2/pytorch_model.bin": b"never needed",
    "me/parts/resolve/main/model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    ).encode(),
    "me/parts/resolve/main/1.safetensors": safetensors.numpy.save(A),
    "me/parts/resolve/main/2.safetensors": safetensors.numpy.save(B),
    "me/parts/resolve/main/config.json": b'{"model_type": "parts"}',
    "me/empty/resolve/main/README.md": b"nothing",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.lstrip("/")
        body = FILES.get(path)
        self.send_response(404 if body is None else 200)
        if body is None:
            has_model = any(name.startswith(path.partition("/resolve")[0]) for name in FILES)
            self.send_header("X-Error-Code", "EntryNotFound" if has_model else "RepoNotFound")
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def convert(tmp_path):
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def call(*arguments):
            command = [sys.executable, "-m", "ppckpt", "convert", *arguments]
            return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

        call.fetched = server.fetched = []
        yield call
        server.shutdown()


@pytest.mark.slow
def test_a_revision_gives_one_format_and_shards_come_with_their_config(convert, tmp_path):
    assert convert("hf://me/lone@v2", "lone.safetensors").returncode == 0
    assert "model.safetensors" in convert.fetched and "pytorch_model.bin" not in convert.fetched
    assert convert("hf://me/parts", "out", "--to", "torch").returncode == 0
    assert list(ppckpt.open_checkpoint(tmp_path / "out").weights()) == ["a", "b"]
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"model_type": "parts"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"), [("hf://me/absent", "has no model"), ("hf://me/empty", "No weights of")]
)
def test_a_model_that_is_not_there_is_named(convert, name, cause):
    done = convert(name, "w.safetensors")
    assert done.returncode == 2 and cause in done.stderr and name in done.stderr


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ppckpt.ConfigError, match=r"ppckpt\[hub\]"):
        ppckpt.open_checkpoint("hf://me/model")
