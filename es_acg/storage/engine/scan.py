"""Reads that are complete or fail. An engine returns status 200 even if shards failed or the search timed out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from es_acg.document import Json
from es_acg.errors import EsAcgError, IndexUnavailableError, InvalidRequestError
from es_acg.storage.base import StoredDocument
from es_acg.storage.engine.client import (
    BATCH_RETRY_DELAYS_SECONDS,
    call_with_retry,
    convert_engine_error,
    describe_engine_error,
)
lazy from es_acg.storage.engine.transport import EngineConnection

# The query that matches the documents that have features.
HAS_FEATURES_QUERY = {"exists": {"field": "acg.slot"}}

_SCROLL_KEEP_ALIVE = "3m"
_INVALID_QUERY_ERRORS = ("query_shard_exception", "illegal_argument_exception", "parsing_exception", "script_exception")
# The errors of a multi-get item that a retry cannot fix, with the status that they have elsewhere.
_PERMANENT_ERROR_STATUS_CODES = {
    "index_not_found_exception": 404,
    "security_exception": 403,
    "index_closed_exception": 400,
}

# A request's `_source`.
type SourceFilter = bool | list[str]


class PartialResultError(IndexUnavailableError):
    """A shard failed, or the search timed out."""


class ScrollInterruptedError(IndexUnavailableError):
    """A scroll lost a page, which it cannot request again. Only a new scroll returns every document."""


class DocumentVersion(NamedTuple):
    """A document's concrete index and routing, and its state when it was read."""

    index_name: str
    routing: str | None
    seq_no: int
    primary_term: int


def build_document_locator(document: StoredDocument) -> Json:
    """Return the keys that identify `document` in a bulk or multi-get request."""
    if document.version is None:
        return {"_id": document.document_id}
    locator = {"_index": document.version.index_name, "_id": document.document_id}
    if document.version.routing is not None:
        locator["routing"] = document.version.routing
    return locator


class DocumentReader:
    """Searches and reads the index or alias `name`, at the URL `path` of `connection`.

    In its methods, `filters` are query clauses that must all match, and `source` is the request's `_source`.
    """

    def __init__(self, connection: EngineConnection, name: str, path: str) -> None:
        self._connection = connection
        self._name = name
        self._path = path
        self.page_size = 1000

    def search(self, body: Json, retry_delays: Sequence[float] = BATCH_RETRY_DELAYS_SECONDS, **parameters: str) -> Json:
        """Return the complete response to the search `body` with `parameters`, retrying after `retry_delays`."""

        def search_once() -> Json:
            path = f"{self._path}/_search"
            response = self._connection.send_request("POST", path, body, retry_delays=retry_delays, **parameters)
            reason = _get_partial_result_reason(response)
            if reason is None:
                return response
            self._clear_scroll(response)
            if reason.startswith(_INVALID_QUERY_ERRORS):
                raise InvalidRequestError(
                    f"Some shards of {self._name} rejected the query ({reason}). Correct the query or the mapping."
                )
            raise PartialResultError(self._describe_partial_result(reason))

        return call_with_retry(search_once, PartialResultError, retry_delays)

    def get_documents(self, locators: Sequence[Json], source: SourceFilter) -> list[StoredDocument | None]:
        """Return the `source` of the document at each of `locators`, or None. The read needs no refresh."""
        parameters: Json = {}
        if source is not True:
            parameters["_source"] = ",".join(source) if source else "false"

        def get_once() -> list[Json]:
            response = self._connection.send_request("POST", f"{self._path}/_mget", {"docs": locators}, **parameters)
            items: list[Json] = response["docs"]
            for item in items:
                if cause := item.get("error"):
                    if cause["type"] in _PERMANENT_ERROR_STATUS_CODES:
                        raise convert_engine_error(_PERMANENT_ERROR_STATUS_CODES[cause["type"]], cause)
                    raise PartialResultError(self._describe_partial_result(describe_engine_error(cause)))
            return items

        return [  # An item without a source has no routing either.
            _parse_hit({"_routing": locator.get("routing"), **item}) if item["found"] else None
            for locator, item in zip(locators, call_with_retry(get_once, PartialResultError), strict=True)
        ]

    def scan_by_id_hash(self, filters: list[Json], source: SourceFilter) -> Iterator[StoredDocument]:
        """Yield the `source` of the documents that match `filters`, in the order of their id hashes."""
        sort = [{"acg.slot": {"unmapped_type": "long"}}, {"acg.id": {"unmapped_type": "keyword"}}]
        body = {**self._build_body(filters, source), "sort": sort, "track_total_hits": False}
        while len(hits := self.search(body)["hits"]["hits"]) == self.page_size:
            # Two indexes or two routings may have the same id. Those hits tie, so they must stay on one page.
            hits = [hit for hit in hits if hit["sort"] != hits[-1]["sort"]] or hits
            yield from map(_parse_hit, hits)
            last_id_hash = hits[-1]["sort"][0]
            body["search_after"] = hits[-1]["sort"]
            body["query"] = {"bool": {"filter": [*filters, {"range": {"acg.slot": {"gte": last_id_hash}}}]}}
        yield from map(_parse_hit, hits)

    def scroll_versions(self, filters: list[Json]) -> Iterator[StoredDocument]:
        """Yield the id and version of the documents that match `filters`, with or without features, in no order.

        Consume it quickly, because the engine keeps a snapshot open meanwhile.

        Raises:
            ScrollInterruptedError: A page was lost.
        """
        response = self.search({**self._build_body(filters, False), "sort": ["_doc"]}, scroll=_SCROLL_KEEP_ALIVE)
        remaining_count = response["hits"]["total"]["value"]
        try:
            while hits := response["hits"]["hits"]:
                yield from map(_parse_hit, hits)
                remaining_count -= len(hits)
                if not remaining_count:
                    break
                response = self._fetch_next_page(response)
        finally:
            self._clear_scroll(response)
        if remaining_count:
            raise ScrollInterruptedError(f"A scroll of {self._name} lost {remaining_count:,} documents. Run again.")

    def sample_documents(self, source: SourceFilter, count: int) -> list[StoredDocument]:
        """Return the `source` of any `count` documents."""
        body = {**self._build_body([], source), "size": count, "track_total_hits": False}
        return [_parse_hit(hit) for hit in self.search(body)["hits"]["hits"]]

    def count_documents(self, filters: list[Json]) -> int:
        """Return the number of documents that match `filters`."""
        body = {"query": {"bool": {"filter": filters}}, "size": 0, "track_total_hits": True}
        return int(self.search(body)["hits"]["total"]["value"])

    def _build_body(self, filters: list[Json], source: SourceFilter) -> Json:
        query = {"bool": {"filter": filters}}
        return {"query": query, "size": self.page_size, "_source": source, "seq_no_primary_term": True}

    def _fetch_next_page(self, previous_response: Json) -> Json:
        body = {"scroll": _SCROLL_KEEP_ALIVE, "scroll_id": previous_response["_scroll_id"]}
        try:
            response = self._connection.send_request("POST", "/_search/scroll", body, retry_delays=())
        except IndexUnavailableError as error:
            raise ScrollInterruptedError(str(error)) from None
        if reason := _get_partial_result_reason(response):
            raise ScrollInterruptedError(self._describe_partial_result(reason))
        return response

    def _clear_scroll(self, response: Json) -> None:
        if "_scroll_id" in response:
            with suppress(EsAcgError):  # The scroll expires anyway.
                body = {"scroll_id": [response["_scroll_id"]]}
                self._connection.send_request("DELETE", "/_search/scroll", body, retry_delays=())

    def _describe_partial_result(self, reason: str) -> str:
        return f"Index {self._name} returned a partial result ({reason}). Run again when it is healthy."


def _parse_hit(hit: Json) -> StoredDocument:
    version = DocumentVersion(hit["_index"], hit.get("_routing"), hit["_seq_no"], hit["_primary_term"])
    return StoredDocument.from_source(hit["_id"], version, hit.get("_source", {}))


def _get_partial_result_reason(response: Json) -> str | None:
    shards = response["_shards"]
    if shards.get("failures"):
        return describe_engine_error(shards["failures"][0]["reason"])
    if shards["successful"] < shards["total"]:
        return "a shard is not available"
    return "the search timed out" if response["timed_out"] else None
