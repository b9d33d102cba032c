"""Real web servers on loopback, with routes that a test defines."""

import io
import random
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from zlib import crc32

from PIL import Image


def generate_image(seed, size=(160, 120), image_format="JPEG"):
    """Return an encoded image that is unique to `seed`."""
    cells = Image.frombytes("RGB", (4, 3), random.Random(seed).randbytes(36))
    buffer = io.BytesIO()
    cells.resize(size, Image.Resampling.BICUBIC).save(buffer, image_format)
    return buffer.getvalue()


def create_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1, and return its path and that of its key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(f"{request} {options}".split(), cwd=directory, check=True, capture_output=True)
    return directory / "certificate.pem", directory / "key.pem"


class Response(NamedTuple):
    status: int = 200
    headers: dict = {}  # noqa: RUF012
    body: bytes | str = b""


class Request(NamedTuple):
    path: str
    headers: dict
    time: float


def build_redirect(target, status=302):
    return Response(status, {"Location": target})


def build_endless_route(chunk, interval=0.0, head=b"HTTP/1.1 200 OK\r\nContent-Type: image/jpeg\r\n\r\n"):
    def write_response(handler):
        handler.wfile.write(head)
        while not handler.server.is_closing:
            handler.wfile.write(chunk)
            time.sleep(interval)

    return write_response


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server
        site.requests.append(Request(self.path, dict(self.headers), time.monotonic()))
        response = site.routes.get(self.path, site.default_route)
        if callable(response) and (response := response(self)) is None:
            self.close_connection = True
            return
        status, headers, body = response if isinstance(response, Response) else Response(body=response)
        content_type = "text/html; charset=utf-8" if isinstance(body, str) else "image/jpeg"
        body = body.encode() if isinstance(body, str) else body
        etag = f'"{crc32(repr(headers).encode() + body)}"'
        if status == 200 and self.headers["If-None-Match"] == etag:
            status, body = 304, b""
        site.statuses.append(status)
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(body), "ETag": etag, **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Website(ThreadingHTTPServer):
    """`routes` maps a path to HTML, image bytes, a `Response`, or a function of the handler that returns one."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1", tls=None):
        super().__init__((host, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.routes, self.default_route = {}, Response(404)
        self.requests, self.statuses = [], []
        self.is_closing = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def paths(self):
        return [request.path for request in self.requests]

    def add_page(self, path, *names, links=(), head=""):
        """Add a page with a captioned image for each name, such as `/panda.jpg` for `panda`."""
        figures = [
            f'<figure><img src="/{name}.jpg"><figcaption>{name} on {path}</figcaption></figure>' for name in names
        ]
        self.routes[path] = "".join([head, *figures, *(f'<a href="{link}">more</a>' for link in links)])
        for name in names:
            self.routes.setdefault(f"/{name}.jpg", generate_image(name))

    def server_close(self):
        self.is_closing = True
        self.shutdown()
        super().server_close()
