"""The `_search` and `_msearch` endpoints. A request without an `acg` clause is forwarded to the engine unchanged."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from es_acg.document import Json
from es_acg.errors import EsAcgError, InvalidRequestError
from es_acg.search.request import has_acg_clause
from es_acg.service.backends.base import Backend
from es_acg.service.executor import SearchExecutor
from es_acg.service.protocol import (
    DEFAULT_RESPONSE_HEADERS,
    Headers,
    HttpError,
    convert_to_http_error,
    encode_response,
    merge_query_parameters,
    parse_json_object,
    read_request_body,
)

MAX_MSEARCH_ITEMS = 100
# The number of items of one `_msearch` that run at once.
_MSEARCH_CONCURRENCY = 4
# Only a longer response is compressed.
_GZIP_THRESHOLD_BYTES = 2048


def add_search_routes(app: web.Application, backend: Backend, executor: SearchExecutor) -> None:
    """Add `_search` and `_msearch` to `app`. They search `backend`, in the threads of `executor`."""
    handlers = _SearchHandlers(backend, executor)
    for endpoint, handler in ("_search", handlers.handle_search), ("_msearch", handlers.handle_msearch):
        for path in f"/{endpoint}", f"/{endpoint}/", f"/{{index:[^/]+}}/{endpoint}", f"/{{index:[^/]+}}/{endpoint}/":
            app.router.add_get(path, handler, allow_head=False)
            app.router.add_post(path, handler)


@dataclass(frozen=True)
class _SearchHandlers:
    backend: Backend
    executor: SearchExecutor

    async def handle_search(self, request: web.Request) -> web.StreamResponse:
        raw_body, data = await read_request_body(request)
        data = data or request.query.get("source", "").encode()
        body = {} if self._can_forward_unparsed(data) else parse_json_object(data)
        if self.backend.is_proxy and not has_acg_clause(body):
            return await self.backend.forward_request(request, raw_body)
        index_name = request.match_info.get("index", "_all")
        response, headers = await self._run_search(request.headers, index_name, request.query, body)
        return _build_response(request, response, headers)

    async def handle_msearch(self, request: web.Request) -> web.StreamResponse:
        start_time = time.monotonic()
        raw_body, data = await read_request_body(request)
        if self._can_forward_unparsed(data) or (self.backend.is_proxy and not _has_acg_item(data)):
            return await self.backend.forward_request(request, raw_body)
        semaphore = asyncio.Semaphore(_MSEARCH_CONCURRENCY)
        headers: Headers = DEFAULT_RESPONSE_HEADERS

        async def run_item(item_header: Json, body: Json) -> Json | HttpError:
            nonlocal headers
            parameters = {**request.query, **{name: _format_parameter(value) for name, value in item_header.items()}}
            index_name = parameters.pop("indices", request.match_info.get("index", "_all"))
            index_name = parameters.pop("index", index_name)
            try:
                async with semaphore:
                    response, headers = await self._run_search(request.headers, index_name, parameters, body)
            except (EsAcgError, HttpError) as error:
                return convert_to_http_error(error)
            return {**response, "status": 200}

        results = await asyncio.gather(*(run_item(*item) for item in _parse_msearch_items(data)))
        for result in results:
            # Rejected credentials and an unreachable engine fail the whole request.
            if isinstance(result, HttpError) and result.status in (401, 502):
                raise result
        responses = [result.to_json() if isinstance(result, HttpError) else result for result in results]
        took_ms = round((time.monotonic() - start_time) * 1000)
        return _build_response(request, {"took": took_ms, "responses": responses}, headers)

    async def _run_search(
        self, request_headers: Headers, index_name: str, parameters: Mapping[str, str], body: Json
    ) -> tuple[Json, Headers]:
        """Run one search with the credentials in `request_headers`. Return the response and its headers."""
        body, remaining_parameters = merge_query_parameters(body, parameters)
        context = self.backend.create_context(request_headers, index_name, remaining_parameters)
        if has_acg_clause(body):
            response = await self.executor.execute_search(context.searcher, body)
        else:
            response = await self.executor.run_in_thread(context.send_search, body)
        return response, context.response_headers

    def _can_forward_unparsed(self, data: bytes) -> bool:
        """Return whether a substring test rules out an `acg` clause in `data`. It is much faster than parsing."""
        return self.backend.is_proxy and not (b'"rescore"' in data and b'"acg"' in data)


def _has_acg_item(data: bytes) -> bool:
    """Return whether a line of the `_msearch` body `data` has an `acg` clause."""
    return any(b'"acg"' in line and has_acg_clause(parse_json_object(line)) for line in data.split(b"\n"))


def _parse_msearch_items(data: bytes) -> list[tuple[Json, Json]]:
    """Return the header and the body of each search in `data`. An empty line is an empty header."""
    lines = data.rstrip().split(b"\n", 2 * MAX_MSEARCH_ITEMS)
    if len(lines) > 2 * MAX_MSEARCH_ITEMS:
        raise InvalidRequestError(f"An _msearch may have at most {MAX_MSEARCH_ITEMS} searches. Send it in batches.")
    if len(lines) % 2:
        raise InvalidRequestError("An _msearch needs a header line and a body line for each search.")
    objects = [parse_json_object(line) for line in lines]
    return list(zip(objects[::2], objects[1::2], strict=True))


def _format_parameter(value: Any) -> str:
    """Return `value`, from the header line of an `_msearch` item, as a URL parameter."""
    if isinstance(value, list):
        return ",".join(map(_format_parameter, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _build_response(request: web.Request, content: Json, headers: Headers) -> web.Response:
    body = encode_response(content, request.query)
    response = web.Response(body=body, headers=headers)
    if len(body) > _GZIP_THRESHOLD_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
        response.enable_compression(web.ContentCoding.gzip)
    return response
