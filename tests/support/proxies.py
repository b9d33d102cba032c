"""A fault-injecting proxy on loopback, in front of a real engine."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

DROP_CONNECTION = object()


@dataclass
class ProxiedRequest:
    method: str
    path: str
    headers: dict
    body: bytes
    proxy: Proxy

    @property
    def endpoint(self):
        return self.path.partition("?")[0].rpartition("/")[2]

    def forward(self, body=None):
        """Return the engine's status and response body."""
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        response = self.proxy.pool.request(
            self.method, self.proxy.engine_url + self.path, body or self.body, headers=headers
        )
        return response.status, response.data

    def forward_json(self, body=None):
        return json.loads(self.forward(body)[1])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def proxy_request(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(
            request := ProxiedRequest(self.command, self.path, dict(self.headers), body, self.server)
        )
        if (response := self.server.fault(request) or request.forward()) is DROP_CONNECTION:
            self.close_connection = True
            return
        status, data = response
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(data, str) else "application/json")
        data = json.dumps(data) if isinstance(data, dict) else data
        data = data.encode() if isinstance(data, str) else data
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = proxy_request  # noqa: N815

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Proxy(ThreadingHTTPServer):
    """`fault(request)` returns a status and a body, or `DROP_CONNECTION`, or None to forward the request."""

    def __init__(self, engine, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.engine_url, self.url = engine.url, f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.pool = urllib3.PoolManager(maxsize=8)
        self.requests, self.fault = [], lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def inject_fault(self, endpoint, fault, times=1):
        """Apply `fault` to the next `times` requests to `endpoint`."""
        remaining = iter(range(times))
        self.fault = lambda request: (
            fault(request) if request.endpoint == endpoint and next(remaining, None) is not None else None
        )

    def server_close(self):
        self.shutdown()
        self.pool.clear()
        super().server_close()


def drop_response(request):
    request.forward()
    return DROP_CONNECTION
