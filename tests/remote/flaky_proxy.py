"""Stands between a client and the test server on loopback, and spoils chosen requests."""

import contextlib
import http.client
import http.server
import threading
from typing import NamedTuple

FAULTS = ("503", "500", "drop the request", "drop the answer", "cut the answer")


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class FlakyProxy(http.server.ThreadingHTTPServer):
    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream = server_port
        self.fault = lambda request: None
        self.requests = []
        self.bytes_downloaded = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        with contextlib.suppress(ConnectionError, http.client.HTTPException):
            return self._relay()
        self.close_connection = True

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "drop the request":
            raise ConnectionError
        if fault and fault.isdecimal():
            return self._answer(int(fault), [("Content-Length", "0")], b"")
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, request.headers)
            answer = upstream.getresponse()
            data = answer.read()
        if fault == "drop the answer":
            raise ConnectionError
        headers = [item for item in answer.getheaders() if item[0] != "Transfer-Encoding"]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(data))))
        self.server.bytes_downloaded += len(data)
        self._answer(answer.status, headers, data[: len(data) // 2] if fault else data)
        if fault:
            raise ConnectionError

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)
