"""A photo site of `flickr` images, which a separate process serves from memory."""

import html
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

lazy from aiohttp import web

from benchmarks import get_data_directory, read_rows

IMAGES_PER_PAGE = 25

# A response's body and content type.
type Resource = tuple[bytes, str]


def read_image_rows(image_count: int) -> list[dict]:
    """Return the first `image_count` rows of the `flickr` collection."""
    return read_rows("flickr/images.jsonl")[:image_count]


@contextmanager
def serve_site(image_count: int) -> Iterator[str]:
    """Serve a site with the first `image_count` images, and yield its URL."""
    command = [sys.executable, "-m", __name__, str(image_count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def _render_page(content: str) -> Resource:
    menu = '<nav><a href="/">Home</a> Sky People Animals Night</nav>'
    footer = "<footer>Flowers, trees and water for everyone</footer>"
    return f"<!doctype html><title>Archive</title>{menu}<main>{content}</main>{footer}".encode(), "text/html"


def _build_resources(image_count: int) -> dict[str, Resource]:
    images = {}
    figures = []
    for row in read_image_rows(image_count):
        path = f"/{row['image']}"
        images[path] = (get_data_directory() / "flickr" / row["image"]).read_bytes(), "image/jpeg"
        caption = html.escape(", ".join(row["tags"]))
        figures.append(f'<figure><img src="{path}"><figcaption>{caption}</figcaption></figure>')
    albums = {
        f"/albums/{offset}.html": _render_page("".join(figures[offset : offset + IMAGES_PER_PAGE]))
        for offset in range(0, image_count, IMAGES_PER_PAGE)
    }
    home_page = _render_page("".join(f'<a href="{path}">Album</a>' for path in albums))
    return {**images, **albums, "/": home_page}


def main() -> None:
    resources = _build_resources(int(sys.argv[1]))

    async def handle_request(request: web.Request) -> web.Response:
        if request.path not in resources:
            return web.Response(status=404)
        body, content_type = resources[request.path]
        charset = "utf-8" if content_type == "text/html" else None
        return web.Response(body=body, content_type=content_type, charset=charset)

    application = web.Application()
    application.router.add_get("/{path:.*}", handle_request)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    web.run_app(application, sock=listener, print=None, access_log=None)


if __name__ == "__main__":
    main()
