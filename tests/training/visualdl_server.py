"""Reads curves back through a real VisualDL server, on loopback and with telemetry off."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request


@contextlib.contextmanager
def served_curves(*directories):
    """Yield, for each directory, a function from a tag to its (step, value) points."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [os.path.join(os.path.dirname(sys.executable), "visualdl"), "--logdir", *directories]
    command += ["--host", "127.0.0.1", "--port", str(port), "--disable-telemetry"]
    command += ["--language", "en", "--component_tabs", "scalar"]
    server = subprocess.Popen(command, env={**os.environ, "no_proxy": "*"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **query):
        url = f"http://127.0.0.1:{port}/app/api/{route}?{urllib.parse.urlencode(query)}"
        with direct.open(url, timeout=120) as response:
            return json.load(response)["data"]

    def curve(directory, tag):
        return [(step, value) for _, step, value in get("scalar/list", run=directory, tag=tag)]

    try:
        for _ in range(600):
            assert server.poll() is None, "VisualDL did not start"
            with contextlib.suppress(OSError):
                get("runs")
                break
            time.sleep(0.2)
        get("scalar/tags")
        yield [functools.partial(curve, directory) for directory in directories]
    finally:
        server.kill()
        server.wait()
