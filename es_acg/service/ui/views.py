"""The JSON views that the search page renders. Every search has the caller's credentials, and no image is opened."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from es_acg.document import Json, get_field_strings
from es_acg.encoders.registry import get_text_encoder
from es_acg.errors import IndexNotFoundError, InvalidRequestError, RerankSkippedError
from es_acg.search.pipeline import NEIGHBOR_FACTOR
from es_acg.search.plain_text import build_plain_text_body
from es_acg.search.request import DEFAULT_WINDOW_SIZE, MAX_QUERY_TEXT_LENGTH, parse_search_request
from es_acg.service.executor import SearchExecutor
from es_acg.storage.base import HitKey, SearchableIndex
from es_acg.storage.metadata import FieldMapping, IndexMetadata
from es_acg.storage.query_dsl import (
    MAX_RESULT_WINDOW,
    build_access_check_request,
    build_page_request,
    build_sample_request,
    build_text_request,
    parse_integer,
)
from es_acg.utils.serialization import encode_base64

# The number of hits in a grid. It is divisible by each column count: 2, 3, 4 and 6.
PAGE_SIZE = 24
MAX_PAGE = MAX_RESULT_WINDOW // PAGE_SIZE
# The URL parameters that become options of the `acg` clause.
_CLAUSE_PARAMETERS = ("ranker", "distance", "concept", "like")
# The keys of the response's `acg` that the results view has.
_SUMMARY_KEYS = ("status", "reason", "retrieval", "retrieval_reason", "concepts", "edges")
_MAX_LABEL_LENGTH = 200
_MAX_TEXT_LENGTH = 5000
_MAX_TAG_COUNT = 200


@dataclass(frozen=True)
class PageState:
    """The URL parameters of the search page.

    Attributes:
        query: The query text. Without one, the page shows an overview of the index.
        clause_options: The options of the `acg` clause.
        window_size: The number of text hits to re-rank.
        page: The page number, from 1.
        open_document_id: The hit that the image dialog shows.
        index_name: The index to search, if it is not the default.
    """

    query: str = ""
    clause_options: Json = field(default_factory=dict)
    window_size: int = DEFAULT_WINDOW_SIZE
    page: int = 1
    open_document_id: str = ""
    index_name: str = ""

    @property
    def ranks(self) -> range:
        """The ranks on this page, from 1."""
        return range((self.page - 1) * PAGE_SIZE + 1, self.page * PAGE_SIZE + 1)


def parse_page_state(parameters: Mapping[str, str]) -> PageState:
    """Validate the URL `parameters` of the page. An empty value counts as absent."""
    values = {name: value for name, value in parameters.items() if value}
    query = " ".join(values.get("q", "").split())
    if len(query) > MAX_QUERY_TEXT_LENGTH:
        raise InvalidRequestError(f"A query may have at most {MAX_QUERY_TEXT_LENGTH} characters. Use fewer words.")
    return PageState(
        query=query,
        clause_options={name: values[name] for name in _CLAUSE_PARAMETERS if name in values},
        window_size=parse_integer(values.get("window", DEFAULT_WINDOW_SIZE), "window", 1, MAX_RESULT_WINDOW),
        page=parse_integer(values.get("page", 1), "page", 1, MAX_PAGE),
        open_document_id=values.get("open", ""),
        index_name=values.get("index", ""),
    )


class RankedHit(NamedTuple):
    """A hit's `key`, its `rank` after re-ranking, and its `text_rank` before, or None for a vector-only hit."""

    key: HitKey
    rank: int
    text_rank: int | None

    def to_json(self) -> Json:
        """Return the two ranks, as a view has them."""
        return {"rank": self.rank, "text_rank": self.text_rank}


@dataclass(frozen=True)
class ViewBuilder:
    """Builds the views of the page `state` from `searcher`, whose blocking calls run in the threads of `executor`."""

    searcher: SearchableIndex
    executor: SearchExecutor
    state: PageState

    async def check_access(self) -> None:
        """Raise the engine's `HttpError` if the caller may not search the index."""
        await self.executor.run_in_thread(self.searcher.search, build_access_check_request())

    async def build_results(self) -> Json:
        """Return one page of hits in both orders, or an overview of the index if there is no query."""
        metadata = await self._get_metadata()
        if not self.state.query:
            return await self.executor.run_in_thread(self._build_overview, metadata)
        response, ranked_hits = await self._rank_window(metadata)
        return await self.executor.run_in_thread(self._build_comparison, metadata, response, ranked_hits)

    async def build_image_details(self) -> Json:
        """Return the fields, the thumbnail and the score explanation of the hit `state.open_document_id`."""
        metadata = await self._get_metadata()
        document_id = self.state.open_document_id
        response, ranked_hits = await self._rank_window(metadata)
        ranked_hit = next((hit for hit in ranked_hits if hit.key[1] == document_id), None)
        if not ranked_hit:
            raise InvalidRequestError("That image is no longer among the hits of this search.")
        explain_response = await self._execute_search(metadata, ranked_hit.rank - 1, 1, explain=True)
        explanations = {hit["_id"]: hit.get("_explanation") for hit in explain_response["hits"]["hits"]}
        hits = await self.executor.run_in_thread(self._fetch_hits, metadata, [ranked_hit.key])
        if ranked_hit.key not in hits:
            raise InvalidRequestError("That image has just been changed or deleted.")
        view = _build_details(hits[ranked_hit.key], metadata.fields) | ranked_hit.to_json()
        view["explanation"] = explanations.get(document_id)
        view["is_rescored"] = response["acg"]["status"] == "rescored"
        return await self.executor.run_in_thread(self._add_thumbnails, view, [document_id])

    async def _get_metadata(self) -> IndexMetadata:
        try:
            return await self.executor.run_in_thread(self.searcher.get_metadata)
        except RerankSkippedError as error:
            await self.check_access()  # The engine's 401, 403 or 404 is more specific.
            raise IndexNotFoundError(str(error)) from None

    def _build_body(self, metadata: IndexMetadata, explain: bool = False) -> Json:
        options = self.state.clause_options | {"explain": explain}
        return build_plain_text_body(self.state.query, metadata, window_size=self.state.window_size, options=options)

    async def _execute_search(self, metadata: IndexMetadata, start: int, size: int, explain: bool = False) -> Json:
        body = build_page_request(self._build_body(metadata, explain), start, size)
        return await self.executor.execute_search(self.searcher, body)

    async def _rank_window(self, metadata: IndexMetadata) -> tuple[Json, list[RankedHit]]:
        """Rank the whole window without its documents, because a hit on this page may have moved to any rank."""
        window_size = self.state.window_size
        size = max(window_size, self.state.ranks[-1]) + NEIGHBOR_FACTOR * window_size
        response = await self._execute_search(metadata, 0, min(size, MAX_RESULT_WINDOW))
        keys = [(hit["_index"], hit["_id"]) for hit in response["hits"]["hits"]]
        ranks = range(1, len(keys) + 1)
        text_ranks = response["acg"].get("text_ranks", ranks)
        return response, list(map(RankedHit, keys, ranks, text_ranks, strict=True))

    def _build_overview(self, metadata: IndexMetadata) -> Json:
        fields = metadata.fields
        result = self.searcher.search(build_sample_request(PAGE_SIZE, _list_source_fields(fields)))["hits"]
        samples = [
            _build_card(hit, fields) | {"suggested_query": _suggest_query(hit, fields)} for hit in result["hits"]
        ]
        document_ids = [hit["_id"] for hit in result["hits"]]
        view = {"total": result["total"], "samples": samples}
        view["can_search_by_meaning"] = bool(
            not self.searcher.get_vector_search_blocker() and get_text_encoder(metadata.model)
        )
        return self._add_thumbnails(view, document_ids)

    def _build_comparison(self, metadata: IndexMetadata, response: Json, ranked_hits: list[RankedHit]) -> Json:
        page_ranks = self.state.ranks
        text_total, before = self._search_text_page(metadata, ranked_hits)
        after = [hit for hit in ranked_hits if hit.rank in page_ranks]
        hits = self._fetch_hits(metadata, list({hit.key for hit in before + after}))
        cards = {key: _build_card(hit, metadata.fields) for key, hit in hits.items()}
        summary = response["acg"]
        total = response["hits"]["total"]
        view = {key: summary.get(key) for key in _SUMMARY_KEYS}
        for name, column in ("before", before), ("after", after):
            view[name] = [cards[hit.key] | hit.to_json() for hit in column if hit.key in cards]
        window_ranks = (hit.rank for hit in ranked_hits if (hit.text_rank or 0) <= self.state.window_size)
        view |= {
            "total": total,
            "text_total": text_total,
            "vector_only_count": sum(hit.text_rank is None for hit in ranked_hits),
            "window": self.state.window_size,
            "is_past_window": page_ranks[0] > max(window_ranks, default=0),
            "page": self.state.page,
            "last_page": min(math.ceil(total["value"] / PAGE_SIZE), MAX_PAGE),
        }
        document_ids = [document_id for _, document_id in hits]
        document_ids += [concept["example"] for concept in summary["concepts"]]
        if like_id := self.state.clause_options.get("like"):
            document_ids.append(like_id)
        return self._add_thumbnails(view, document_ids)

    def _search_text_page(self, metadata: IndexMetadata, ranked_hits: list[RankedHit]) -> tuple[Json, list[RankedHit]]:
        """Return the total of the text hits, and this page of them in text order, with their ranks in `ranked_hits`."""
        request = parse_search_request(self._build_body(metadata)).body
        result = self.searcher.search(build_page_request(request, self.state.ranks[0] - 1, PAGE_SIZE))["hits"]
        rank_by_key = {hit.key: hit.rank for hit in ranked_hits}
        keys = ((hit["_index"], hit["_id"]) for hit in result["hits"])
        text_ranks = zip(keys, self.state.ranks, strict=False)
        hits = [RankedHit(key, rank_by_key[key], text_rank) for key, text_rank in text_ranks if key in rank_by_key]
        return result["total"], hits

    def _fetch_hits(self, metadata: IndexMetadata, keys: list[HitKey]) -> dict[HitKey, Json]:
        if not keys:
            return {}
        request = build_text_request(None, metadata)  # A vector-only hit does not match the query text.
        return self.searcher.fetch_hits(build_page_request(request, 0, 0, _list_source_fields(metadata.fields)), keys)

    def _add_thumbnails(self, view: Json, document_ids: Iterable[str]) -> Json:
        """Return `view` with the name of the index, and the stored thumbnails of `document_ids`."""
        thumbnails = self.searcher.load_thumbnails(sorted(set(document_ids)))
        encoded_thumbnails = {document_id: encode_base64(data) for document_id, data in thumbnails.items()}
        return view | {"index": self.searcher.name, "thumbnails": encoded_thumbnails}


def _list_source_fields(fields: FieldMapping) -> list[str]:
    return [*fields.text, *filter(None, [fields.tags, fields.image]), "predicted_tags", "page_url", "licence"]


def _build_card(hit: Json, fields: FieldMapping) -> Json:
    """Return what a grid shows of `hit`. The label is its first text, or else its tags, file name or id."""
    source = hit.get("_source", {})
    tag_lists = (", ".join(_get_values(source, path)) for path in (fields.tags, "predicted_tags"))
    file_names = (location.rpartition("/")[2] for location in _get_values(source, fields.image))
    label = next(filter(None, [*_get_texts(source, fields), *tag_lists, *file_names]), hit["_id"])
    return {
        "id": hit["_id"],
        "label": _truncate_text(label, _MAX_LABEL_LENGTH),
        "license": _get_first_value(source, "licence"),
    }


def _build_details(hit: Json, fields: FieldMapping) -> Json:
    """Return what the image dialog shows of `hit`."""
    source = hit.get("_source", {})
    texts = {path: _truncate_text("\n".join(_get_values(source, path))) for path in fields.text}
    return _build_card(hit, fields) | {
        "texts": [{"field": path, "text": text} for path, text in texts.items() if text],
        "tags": _get_tags(source, fields.tags),
        "predicted_tags": _get_tags(source, "predicted_tags"),
        "page_url": _get_first_value(source, "page_url"),
        "image": _get_first_value(source, fields.image),
    }


def _suggest_query(hit: Json, fields: FieldMapping) -> str | None:
    """Return a query of at most three words that matches `hit`, or None if it has no text."""
    source = hit.get("_source", {})
    texts = _get_values(source, fields.tags, "predicted_tags") or _get_texts(source, fields)
    return _truncate_text(" ".join(texts[0].split()[:3]), _MAX_LABEL_LENGTH) if texts else None


def _get_texts(source: Json, fields: FieldMapping) -> list[str]:
    """Return the text values with `alt` and `caption` first, because a crawled title often describes the whole page."""
    return _get_values(source, *sorted(fields.text, key=lambda path: path not in ("alt", "caption")))


def _get_values(source: Json, *paths: str | None) -> list[str]:
    return [value.strip() for value in get_field_strings(source, *paths) if value.strip()]


def _get_first_value(source: Json, path: str | None) -> str | None:
    return next(map(_truncate_text, _get_values(source, path)), None)


def _get_tags(source: Json, path: str | None) -> list[str]:
    return [_truncate_text(tag, _MAX_LABEL_LENGTH) for tag in _get_values(source, path)[:_MAX_TAG_COUNT]]


def _truncate_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
