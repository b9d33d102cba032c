"""The backend that proxies an engine. Forwarded requests and the service's own searches share one connection pool."""

import asyncio
import ssl
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import Any, NamedTuple, override
from urllib.parse import quote, urlencode
from weakref import WeakSet

import aiohttp
from aiohttp import web
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from es_acg.document import Json
from es_acg.errors import EsAcgError, RerankSkippedError, format_exception
from es_acg.service.backends.base import Backend, RequestContext
from es_acg.service.protocol import MAX_HEADER_BYTES, Headers, HttpError, build_http_error, strip_hop_by_hop_headers
from es_acg.storage.engine.client import METADATA_QUERY, build_auth_headers, create_tls_context
from es_acg.storage.engine.search import EngineSearcher
from es_acg.storage.metadata import IndexMetadata, MetadataCache, parse_mapping_metadata
from es_acg.utils.serialization import decode_json, encode_json

_CONNECT_TIMEOUT_SECONDS = 5
_HEALTH_TIMEOUT_SECONDS = 5
# The limit on each of the service's own requests. A forwarded request has none.
_REQUEST_TIMEOUT_SECONDS = 300
# A firewall may drop an idle connection silently, and a request on it would then hang.
_IDLE_TIMEOUT_SECONDS = 15
# A forwarded response of up to this size is sent in one write, although an engine sends even a short one in chunks.
_BUFFER_BYTES = 2**20


class EngineResponse(NamedTuple):
    """A complete HTTP response, without hop-by-hop headers."""

    status: int
    headers: CIMultiDict[str]
    body: bytes


class _StrictConnector(aiohttp.TCPConnector):
    """A connection pool that treats a connection that received data while it was idle as closed by the engine.

    aiohttp would return that data as the next request's response, and that request's response to a later caller.
    """

    @override
    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        if connection.protocol and connection.protocol.should_close:
            connection.close()
            raise aiohttp.ServerDisconnectedError
        return connection


class EngineHttpClient:
    """An HTTP client that stores no cookie and follows no redirect. Create it on the event loop.

    Args:
        engine_url: The engine's URL, with any path prefix.
        tls_context: Verifies the engine's certificate, if `engine_url` is an HTTPS URL.
        idle_timeout_seconds: How long an unused connection stays in the pool.
    """

    def __init__(
        self, engine_url: str, tls_context: ssl.SSLContext | None, idle_timeout_seconds: float = _IDLE_TIMEOUT_SECONDS
    ) -> None:
        self._engine_url = engine_url
        self._encoded_url = str(URL(engine_url))
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._futures: WeakSet[Future[EngineResponse]] = WeakSet()
        self._is_closed = False
        self._session = aiohttp.ClientSession(
            connector=_StrictConnector(limit=0, ssl=tls_context or True, keepalive_timeout=idle_timeout_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),  # A cookie jar would send one caller's session with the next request.
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
            read_bufsize=_BUFFER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def open_response(self, method: str, path: str, headers: Headers, body: Any = None) -> aiohttp.ClientResponse:
        """Send `method` to the URL-encoded `path` with `headers` and `body`. Return the response before its body."""
        url = URL(self._encoded_url + path, encoded=True)
        return await self._session.request(method, url, headers=headers, data=body, allow_redirects=False)

    def send_request(self, method: str, path: str, headers: Headers, body: bytes | None = None) -> EngineResponse:
        """Send an idempotent request from another thread, and wait for the whole response.

        `method`, `path`, `headers` and `body` are as for `open_response`.

        Raises:
            HttpError: With status 502, if there is no complete response, or the client is closed first.
        """
        with self.translate_errors():
            with self._lock:
                if self._is_closed:
                    raise CancelledError
                future = asyncio.run_coroutine_threadsafe(self._fetch_response(method, path, headers, body), self._loop)
                self._futures.add(future)
            return future.result()

    async def _fetch_response(self, *request: Any) -> EngineResponse:
        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
            try:
                response = await self.open_response(*request)
            except aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError:
                response = await self.open_response(*request)  # The engine may have just closed a pooled connection.
            async with response:
                return EngineResponse(
                    response.status, strip_hop_by_hop_headers(response.headers), await response.read()
                )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a failed request in the block into an `HttpError` with status 502."""
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, CancelledError) as error:
            # The message of any other error may quote the request's URL, or bytes that the engine sent.
            cause = format_exception(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            reason = (
                f"es-acg got no response from the engine at {self._engine_url} ({cause}). Check that it is running."
            )
            raise build_http_error(502, "bad_gateway_exception", reason) from None

    async def close(self) -> None:
        """Close the connections, and abort the calls of `send_request`, whose threads would keep the process alive."""
        with self._lock:
            self._is_closed = True
        for future in self._futures:
            future.cancel()
        await self._session.close()


class EngineBackend(Backend):
    """Proxies the engine at `engine_url`, with `index_name` as the search page's index. Create it on the event loop."""

    is_proxy = True

    def __init__(self, engine_url: str, index_name: str) -> None:
        self.default_index_name = index_name
        self._auth_headers = build_auth_headers()
        self._metadata_cache = MetadataCache()
        self.client = EngineHttpClient(engine_url, create_tls_context(engine_url))

    @override
    def create_context(self, headers: Headers, index_name: str, parameters: Mapping[str, str]) -> RequestContext:
        return _EngineContext(self, _build_search_headers(headers), index_name, parameters)

    def get_metadata(self, index_name: str, caller_headers: Headers) -> IndexMetadata:
        """Return the metadata of `index_name`, read with the service's credentials, or else with `caller_headers`.

        Raises:
            RerankSkippedError: The mapping cannot be read, or has no usable metadata.
        """

        def load_metadata() -> IndexMetadata:
            path = f"/{_quote_index_name(index_name)}/_mapping?{METADATA_QUERY}"
            response = self.client.send_request("GET", path, self._auth_headers or caller_headers)
            if response.status != 200:
                raise RerankSkippedError(
                    f"the engine responded with status {response.status} when es-acg read the mapping: "
                    "check the service's credentials"
                )
            try:
                return parse_mapping_metadata(index_name, decode_json(response.body))
            except EsAcgError as error:
                raise RerankSkippedError(str(error), coverage=0) from None

        return self._metadata_cache.get_metadata(index_name, load_metadata)

    @override
    async def forward_request(self, request: web.Request, raw_body: bytes | None = None) -> web.StreamResponse:
        body = request.content if raw_body is None and request.body_exists else raw_body or None
        with self.client.translate_errors():
            engine_response = await self.client.open_response(
                request.method, request.rel_url.raw_path_qs, strip_hop_by_hop_headers(request.headers), body
            )
        async with engine_response:
            headers = strip_hop_by_hop_headers(engine_response.headers)
            stream = engine_response.content
            buffer = b""
            if request.method != "HEAD" and engine_response.content_type != "text/event-stream":
                with self.client.translate_errors():
                    while len(buffer) < _BUFFER_BYTES and not stream.at_eof():
                        buffer += await stream.readany()
                if stream.at_eof():
                    return web.Response(status=engine_response.status, headers=headers, body=buffer)
            response = web.StreamResponse(status=engine_response.status, headers=headers)
            await response.prepare(request)
            try:
                await response.write(buffer)
                async for chunk in stream.iter_any():
                    await response.write(chunk)
            except aiohttp.ClientError, ConnectionError:
                if request.transport:  # A clean close would make the truncated response look complete.
                    request.transport.abort()
            return response

    @override
    async def check_health(self) -> None:
        with self.client.translate_errors():
            async with (
                asyncio.timeout(_HEALTH_TIMEOUT_SECONDS),
                await self.client.open_response("GET", "/_cluster/health?local=true", {}) as response,
            ):
                if response.status >= 500:  # A 401 is healthy, because each search has its caller's credentials.
                    reason = f"The engine responded with status {response.status}."
                    raise build_http_error(502, "bad_gateway_exception", reason)

    @override
    async def close(self) -> None:
        await self.client.close()


class _EngineContext:
    """Sends every search of one request to `index_name` with the caller's `headers` and URL `parameters`."""

    def __init__(
        self, backend: EngineBackend, headers: Headers, index_name: str, parameters: Mapping[str, str]
    ) -> None:
        self._client = backend.client
        self._headers = headers
        self._parameters = parameters
        self._search_path = "/_search" if index_name == "_all" else f"/{_quote_index_name(index_name)}/_search"
        self.response_headers: Headers = {}
        self.searcher = EngineSearcher(index_name, self.send_search, lambda: backend.get_metadata(index_name, headers))

    def send_search(self, body: Json, preference: str | None = None) -> Json:
        parameters = self._parameters
        if preference and "pit" not in body:  # A point in time determines its own shard copies.
            parameters = {"preference": preference, **parameters}
        path = f"{self._search_path}?{urlencode(parameters)}"
        response = self._client.send_request("POST", path, self._headers, encode_json(body))
        response.headers.popall("Content-Length", None)
        if response.status != 200:
            raise HttpError(response.status, response.body, response.headers)
        self.response_headers = response.headers
        content: Json = decode_json(response.body)
        return content


def _build_search_headers(caller_headers: Headers) -> Headers:
    """Adapt `caller_headers` to uncompressed JSON in both directions. A `compatible-with` media type is preserved."""
    headers = strip_hop_by_hop_headers(caller_headers)
    for name in "Accept-Encoding", "Content-Encoding", "Content-Length":
        headers.popall(name, None)
    media_type = headers.get("Accept", "").replace("x-ndjson", "json")
    if "+json" not in media_type or "," in media_type:
        media_type = "application/json"
    headers["Accept"] = headers["Content-Type"] = media_type
    return headers


def _quote_index_name(index_name: str) -> str:
    return quote(index_name, safe=",*:")
