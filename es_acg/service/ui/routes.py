"""The routes of the search page: its HTML, its static files and its JSON endpoints."""

import asyncio
import html
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from es_acg.document import Json
from es_acg.ranking.options import DISTANCE_NAMES
from es_acg.ranking.rankers.base import RANKERS
from es_acg.service.backends.base import Backend
from es_acg.service.executor import SearchExecutor
from es_acg.service.protocol import HttpError, build_http_error
from es_acg.service.ui.views import PageState, ViewBuilder, parse_page_state
from es_acg.utils.serialization import compute_digest, encode_json

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
# How long the HTML waits for the engine to check the browser's credentials.
_ACCESS_CHECK_TIMEOUT_SECONDS = 2


def add_page_routes(app: web.Application, backend: Backend, executor: SearchExecutor) -> None:
    """Add the search page to `app`. It searches `backend`, in the threads of `executor`."""
    handlers = _PageHandlers(backend, executor)
    app.router.add_get("/", handlers.handle_root)
    app.router.add_get("/_acg/page/results", partial(handlers.handle_view, ViewBuilder.build_results))
    app.router.add_get("/_acg/page/image", partial(handlers.handle_view, ViewBuilder.build_image_details))
    app.router.add_get("/_acg/static/{version}/{name}", handlers.handle_static_file)
    app.middlewares.append(_prevent_csrf)


class _PageHandlers:
    def __init__(self, backend: Backend, executor: SearchExecutor) -> None:
        self._backend = backend
        self._executor = executor
        paths = [path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _MEDIA_TYPES]
        self._static_files = {path.name: path.read_text("utf-8") for path in paths}
        self._static_version = compute_digest(self._static_files)[:10]
        self._templates = {name: self._static_files.pop(name) for name in ("index.html", "login.html")}

    async def handle_root(self, request: web.Request) -> web.StreamResponse:
        if "text/html" not in request.headers.get("Accept", ""):
            return await self._backend.forward_request(request)
        # Only a 401 is handled here. The page reports any other failure when it requests its results.
        try:
            if self._backend.is_proxy:
                async with asyncio.timeout(_ACCESS_CHECK_TIMEOUT_SECONDS):
                    await self._create_view_builder(request, PageState()).check_access()
        except (HttpError, TimeoutError) as error:
            if isinstance(error, HttpError) and error.status == 401:
                response = self._render_template("login.html", request, status=401)
                for name, value in error.headers.items():
                    if name.lower() == "www-authenticate":
                        response.headers.add(name, value)
                return response
        return self._render_template("index.html", request)

    async def handle_view(
        self, build_view: Callable[[ViewBuilder], Awaitable[Json]], request: web.Request
    ) -> web.Response:
        view = await build_view(self._create_view_builder(request, parse_page_state(request.query)))
        return web.Response(body=encode_json(view), content_type="application/json", headers=_SECURITY_HEADERS)

    async def handle_static_file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._static_files:
            raise build_http_error(404, "resource_not_found_exception", "The search page has no such file.")
        media_type = _MEDIA_TYPES[Path(name).suffix]
        response = web.Response(text=self._static_files[name], content_type=media_type, headers=_SECURITY_HEADERS)
        if request.match_info["version"] == self._static_version:
            response.headers["Cache-Control"] = "max-age=31536000, immutable"
        return response

    def _create_view_builder(self, request: web.Request, state: PageState) -> ViewBuilder:
        index_name = state.index_name or self._backend.default_index_name
        context = self._backend.create_context(request.headers, index_name, {})
        return ViewBuilder(context.searcher, self._executor, state)

    def _render_template(self, name: str, request: web.Request, status: int = 200) -> web.Response:
        text = self._templates[name].format(
            static_path=f"_acg/static/{self._static_version}",
            # A preload link with the query string starts the search while the scripts load.
            query_string=html.escape(request.raw_path.partition("?")[2]),
            ranker_options=_render_options(RANKERS),
            distance_options=_render_options(DISTANCE_NAMES),
        )
        return web.Response(text=text, status=status, content_type="text/html", headers=_SECURITY_HEADERS)


@web.middleware
async def _prevent_csrf(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Reject a POST from a browser unless it is JSON, which another site cannot send without a CORS preflight.

    A browser that has logged in adds its credentials to a POST from any site, such as one to `/photos/_close`.
    """
    if request.method == "POST" and "Origin" in request.headers and not request.content_type.endswith("json"):
        raise build_http_error(403, "security_exception", "A POST from a browser needs Content-Type: application/json.")
    return await handler(request)


def _render_options(names: Iterable[str]) -> str:
    return "".join(f"<option>{name}</option>" for name in names)
