"""The interface between the routes and an engine or an embedded index."""

from collections.abc import Mapping
from typing import Protocol

from aiohttp import web

from es_acg.document import Json
from es_acg.service.protocol import Headers
from es_acg.storage.base import SearchableIndex


class RequestContext(Protocol):
    """One request's access to one index, with that request's credentials. Its calls block, so they run in threads."""

    @property
    def searcher(self) -> SearchableIndex:
        """The index, for the search pipeline."""

    @property
    def response_headers(self) -> Headers:
        """The headers for the response to the caller, once a search has run."""

    def send_search(self, body: Json) -> Json:
        """Run the search `body` unchanged, and return the response."""


class Backend(Protocol):
    """The engine or the embedded index that the service runs on.

    Attributes:
        default_index_name: The index that `--index` names.
        is_proxy: Whether `forward_request` can answer a search without an `acg` clause.
    """

    default_index_name: str
    is_proxy: bool

    def create_context(self, headers: Headers, index_name: str, parameters: Mapping[str, str]) -> RequestContext:
        """Return the context in which a request with `headers` and URL `parameters` searches `index_name`."""

    async def forward_request(self, request: web.Request, raw_body: bytes | None = None) -> web.StreamResponse:
        """Answer a `request` that the service does not handle itself. `raw_body` is its body, if already read."""

    async def check_health(self) -> None:
        """Raise `EsAcgError` or `HttpError` if searches cannot succeed now."""

    async def close(self) -> None:
        """Close the connections to the index."""
