"""What the mocks of HTTP services share."""

import http.server
import threading
from urllib.parse import parse_qsl, unquote, urlsplit


class HttpMock(http.server.ThreadingHTTPServer):
    """Listens on loopback. A subclass's `answer` gives a status, headers and a body.

    `before(method, path, query)` may wait, or give an answer in the service's place.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.turn = threading.Lock()
        self.before = lambda method, path, query: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # A client may hang up.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        request = self.command, unquote(url.path), dict(parse_qsl(url.query, True))
        answer = self.server.before(*request)
        if answer is None:
            with self.server.turn:
                answer = self.server.answer(*request, self.headers, body)
        status, headers, body = answer
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

    def log_message(self, *arguments):
        pass
