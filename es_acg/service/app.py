"""The aiohttp application: its backend, routes and error handling."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.errors import EsAcgError, RerankSkippedError
from es_acg.service.backends.base import Backend
from es_acg.service.backends.engine import EngineBackend
from es_acg.service.backends.sqlite import SqliteBackend
from es_acg.service.config import ServiceConfig
from es_acg.service.executor import SearchExecutor
from es_acg.service.metrics import ServiceMetrics
from es_acg.service.protocol import MAX_BODY_BYTES, HttpError, convert_to_http_error
from es_acg.service.routes.search import add_search_routes
from es_acg.service.ui.routes import add_page_routes
from es_acg.storage.engine.client import parse_index_url
from es_acg.storage.factory import is_engine_url, open_storage

logger = logging.getLogger(__name__)


async def create_app(config: ServiceConfig) -> web.Application:
    """Open the backend of `config`, load its text encoder, and return the application of one worker."""
    backend = _create_backend(config.target)
    metrics = ServiceMetrics()
    executor = SearchExecutor(config, metrics)
    await asyncio.to_thread(_warm_up_encoder, backend)

    @web.middleware
    async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response = await handler(request)
        except (EsAcgError, HttpError) as error:
            http_error = convert_to_http_error(error)
            response = web.Response(status=http_error.status, body=http_error.body, headers=http_error.headers)
        metrics.requests.labels(response.status).inc()
        return response

    async def handle_health(_: web.Request) -> web.Response:
        try:
            await backend.check_health()
        except (EsAcgError, HttpError) as error:
            reason = convert_to_http_error(error).to_json()["error"]["reason"]
            return web.json_response({"status": "unavailable", "reason": reason}, status=503)
        return web.json_response({"status": "ok"})

    async def handle_metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=metrics.render_text(), headers=headers)

    async def close_resources(_: web.Application) -> None:
        executor.close()
        await backend.close()

    app = web.Application(middlewares=[handle_errors], client_max_size=MAX_BODY_BYTES + 1)
    app.router.add_get("/_acg/health", handle_health)
    app.router.add_get("/_acg/metrics", handle_metrics)
    add_page_routes(app, backend, executor)
    add_search_routes(app, backend, executor)
    app.router.add_route("*", r"/{path:[\s\S]*}", backend.forward_request)
    app.on_cleanup.append(close_resources)
    return app


def _create_backend(target: str) -> Backend:
    if not is_engine_url(target):
        storage = open_storage(target)
        storage.get_metadata()  # A missing or damaged file fails at startup.
        return SqliteBackend(storage)
    url = target.rstrip("/")
    if url.count("/") == 2:  # The URL has no path, so it names the whole cluster.
        url += "/_all"
    return EngineBackend(*parse_index_url(url))


def _warm_up_encoder(backend: Backend) -> None:
    """Load the text encoder of the default index of `backend`, so that the first search meets its time budget."""
    model_name: str | None = DEFAULT_MODEL
    with suppress(RerankSkippedError, HttpError):  # The engine may not be running yet.
        model_name = backend.create_context({}, backend.default_index_name, {}).searcher.get_metadata().model
    try:
        if encoder := get_text_encoder(model_name):
            encoder.warm_up()
    except EsAcgError as error:
        logger.warning("Searches will be answered in text order until the model can be loaded: %s", error)
