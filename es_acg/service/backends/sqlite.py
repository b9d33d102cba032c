"""The backend that emulates an engine on an embedded index."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import override

from aiohttp import web

from es_acg.document import Json
from es_acg.errors import IndexNotFoundError, InvalidRequestError
from es_acg.service.backends.base import Backend, RequestContext
from es_acg.service.protocol import DEFAULT_RESPONSE_HEADERS, Headers
from es_acg.storage.base import SearchableIndex, Storage
from es_acg.storage.sqlite.query import build_unsupported_error
from es_acg.utils.serialization import encode_json

# URL parameters that are accepted, and have no effect on an embedded index.
_IGNORED_PARAMETERS = {
    "allow_no_indices", "allow_partial_search_results", "error_trace", "expand_wildcards", "human",
    "ignore_unavailable", "preference", "request_cache", "search_type", "timeout", "typed_keys",
}  # fmt: skip
# The Elasticsearch version that `GET /` reports.
_EMULATED_VERSION = "8.0.0"


@dataclass(frozen=True)
class _SqliteContext:
    searcher: SearchableIndex
    response_headers: Headers

    def send_search(self, body: Json) -> Json:
        return self.searcher.search(body)


class SqliteBackend(Backend):
    """Serves searches on `storage`, an embedded index, and the requests with which a client checks its connection."""

    is_proxy = False

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.default_index_name = storage.name

    @override
    def create_context(self, headers: Headers, index_name: str, parameters: Mapping[str, str]) -> RequestContext:
        name = self.default_index_name
        if not any(pattern in ("_all", name) or fnmatchcase(name, pattern) for pattern in index_name.split(",")):
            raise IndexNotFoundError(f"no such index [{index_name}]. This service has [{name}].")
        if unsupported_names := parameters.keys() - _IGNORED_PARAMETERS:
            raise build_unsupported_error(f"the parameter [{min(unsupported_names)}]")
        return _SqliteContext(self._storage, DEFAULT_RESPONSE_HEADERS)

    @override
    async def forward_request(self, request: web.Request, raw_body: bytes | None = None) -> web.StreamResponse:
        name = self.default_index_name
        if request.path == "/" and request.method in ("GET", "HEAD"):
            cluster_info = {"name": "es-acg", "cluster_name": name, "version": {"number": _EMULATED_VERSION}}
            return web.Response(body=encode_json(cluster_info), headers=DEFAULT_RESPONSE_HEADERS)
        if request.method == "HEAD":
            return web.Response(status=200 if request.path == f"/{name}" else 404, headers=DEFAULT_RESPONSE_HEADERS)
        raise InvalidRequestError(
            f"An embedded index supports only _search and _msearch, not [{request.method} {request.path[:200]}]. "
            "Modify it with the es-acg command."
        )

    @override
    async def check_health(self) -> None:
        await asyncio.to_thread(self._storage.get_metadata)

    @override
    async def close(self) -> None:
        self._storage.close()
