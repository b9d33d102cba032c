"""Candidate retrieval, hit fetching and feature loading on an engine whose documents hold their own features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, override

from es_acg.document import Json, get_field_values
from es_acg.errors import InvalidRequestError
from es_acg.linalg import Vector
from es_acg.storage.base import Candidates, FeatureBatch, HitKey, SearchableIndex
from es_acg.storage.engine.vector_field import build_vector_query, convert_score_to_cosine, may_be_truncated
from es_acg.storage.metadata import IndexMetadata, VectorIndex
from es_acg.storage.query_dsl import CONTEXT_KEYS, MATCH_ALL, build_keys_query, remove_summaries
from es_acg.utils.serialization import compute_digest, decode_base64, encode_json

# The keys of a request that only select what each hit contains.
_HIT_CONTENT_KEYS = {
    "_source", "docvalue_fields", "explain", "fields", "highlight", "script_fields", "stored_fields", "version",
}  # fmt: skip
_RANKING_FEATURE_FIELDS = ["acg.vector", "acg.words", "acg.snippet_words"]


class EngineSearcher(SearchableIndex):
    """Searches an engine index under one caller's credentials.

    Args:
        name: The name of the index or alias.
        send_search: Takes the body and the `preference` of one `_search`, and returns the response.
        get_metadata: Returns the index's metadata.
    """

    def __init__(
        self, name: str, send_search: Callable[[Json, str], Json], get_metadata: Callable[[], IndexMetadata]
    ) -> None:
        self._name = name
        self._send_search = send_search
        self._get_metadata = get_metadata

    @property
    @override
    def name(self) -> str:
        return self._name

    @override
    def get_metadata(self) -> IndexMetadata:
        return self._get_metadata()

    @override
    def search(self, request: Json) -> Json:
        response = self._run_search(request, _exclude_features(request))
        _strip_features(response)
        return response

    @override
    def search_candidates(
        self,
        request: Json,
        size: int,
        *,
        prefetch_features: bool = False,
        required_phrase: str | None = None,
        exact_ids: bool = False,
    ) -> Candidates:
        body = {key: value for key, value in request.items() if key not in _HIT_CONTENT_KEYS}
        if required_phrase is not None:
            fields = self.get_metadata().fields.text_and_tags
            phrase_query = {"query": required_phrase, "type": "phrase", "fields": fields, "lenient": True}
            body = _add_post_filter(body, {"multi_match": phrase_query})
        return self._retrieve_candidates(request, body, size, prefetch_features, exact_ids)

    @override
    def get_vector_search_blocker(self) -> str | None:
        metadata = self.get_metadata()
        blocker = metadata.get_vector_search_blocker()
        if not blocker and not metadata.vector_indexes:  # A job was interrupted while it created the index.
            return "The index has no searchable vector field. Run `es-acg upgrade`."
        return blocker

    @override
    def search_vectors(
        self, request: Json, vector: Vector, size: int, *, prefetch_features: bool = False, exact_ids: bool = False
    ) -> Candidates:
        if blocker := self.get_vector_search_blocker():
            raise InvalidRequestError(blocker)
        filters = [request[key] for key in ("query", "post_filter") if request.get(key, MATCH_ALL) != MATCH_ALL]

        def search_with(vector_index: VectorIndex) -> Candidates:
            body = {key: value for key, value in request.items() if key in CONTEXT_KEYS}
            body |= {"query": build_vector_query(vector_index, vector, size, filters), "track_total_hits": True}
            candidates = self._retrieve_candidates(request, body, size, prefetch_features, exact_ids)
            cosines = [convert_score_to_cosine(vector_index, score) for score in candidates.scores]
            return replace(candidates, scores=cosines)

        vector_indexes = set(self.get_metadata().vector_indexes.values())
        if vector_indexes == {VectorIndex.ELASTICSEARCH_HNSW}:
            return search_with(VectorIndex.ELASTICSEARCH_HNSW)
        if vector_indexes == {VectorIndex.OPENSEARCH_HNSW}:
            candidates = search_with(VectorIndex.OPENSEARCH_HNSW)
            if not may_be_truncated(candidates, size):
                return candidates
        return search_with(VectorIndex.OPENSEARCH_EXACT)

    @override
    def fetch_hits(self, request: Json, keys: Sequence[HitKey]) -> dict[HitKey, Json]:
        body = _add_post_filter(request, build_keys_query(keys))
        body |= {"from": 0, "size": max(request.get("size", 0), len(keys))}
        hits = self._run_search(request, _exclude_features(body))["hits"]["hits"]
        _strip_features(hits)
        return {(hit["_index"], hit["_id"]): hit for hit in hits}

    @override
    def load_features(self, candidates: Candidates) -> FeatureBatch:
        doc_values = candidates.prefetched_features
        if doc_values is None:
            keys = candidates.keys
            body = {"query": build_keys_query(keys), "size": len(keys), "docvalue_fields": _RANKING_FEATURE_FIELDS}
            hits = self._run_search(body, {**body, "_source": False})["hits"]["hits"]
            doc_values_by_key = {(hit["_index"], hit["_id"]): hit.get("fields", {}) for hit in hits}
            doc_values = [doc_values_by_key.get(key, {}) for key in keys]
        rows = [
            [decode_base64(values[name][0]) if name in values else None for name in _RANKING_FEATURE_FIELDS]
            for values in doc_values
        ]
        return FeatureBatch.from_rows(rows, self.get_metadata().dimensions)

    @override
    def load_thumbnails(self, document_ids: Sequence[str]) -> dict[str, bytes]:
        query = {"ids": {"values": list(document_ids)}}
        body = {"query": query, "size": len(document_ids), "_source": ["acg.thumbnail"]}
        return {
            hit["_id"]: decode_base64(thumbnail)
            for hit in self._run_search(body, body)["hits"]["hits"]
            for thumbnail in get_field_values(hit, "_source.acg.thumbnail")
        }

    def _retrieve_candidates(
        self, request: Json, body: Json, size: int, prefetch_features: bool, exact_ids: bool
    ) -> Candidates:
        """Return the top `size` hits of `body`, which was built from `request`, reading doc values only."""
        field_names = ["acg.id", *_RANKING_FEATURE_FIELDS] if prefetch_features else ["acg.id"]
        collapse_field = next(iter(get_field_values(request, "collapse.field")), None)
        if collapse_field and "collapse" not in body:  # A collapsed hit has the value anyway.
            field_names.append(collapse_field)
        body = body | {"from": 0, "size": size, "seq_no_primary_term": True, "_source": False}
        response, hits = self._search_with_ids(request, body | {"docvalue_fields": field_names}, exact_ids)
        doc_values = [hit.get("fields", {}) for hit in hits]
        return Candidates(
            response=response,
            keys=[(hit["_index"], hit["_id"]) for hit in hits],
            scores=[hit["_score"] for hit in hits],
            # Field-level security may hide the features, and then the caller must not share another's cached ranking.
            versions=[
                (hit.get("_seq_no"), hit.get("_primary_term"), "acg.id" in hit.get("fields", {})) for hit in hits
            ],
            prefetched_features=doc_values if prefetch_features else None,
            collapse_values=[values.get(collapse_field, [None])[0] for values in doc_values]
            if collapse_field
            else None,
        )

    def _search_with_ids(self, request: Json, body: Json, exact_ids: bool) -> tuple[Json, list[Json]]:
        """Return the response to `body` without its hits, and the hits, each with an `_id`.

        Reading `_id` opens each hit's stored fields, which costs more than the rest of the search. So the doc-value
        copy is read first, and the search is repeated with `exact_ids` if a copy is missing or occurs twice.
        """
        # An engine cannot return inner hits without stored fields.
        exact_ids = exact_ids or b'"inner_hits"' in encode_json([body.get("query"), body.get("knn")])
        response = self._run_search(request, body if exact_ids else {**body, "stored_fields": "_none_"})
        hits = response["hits"].pop("hits")
        _strip_features(response)
        if not exact_ids:
            for hit in hits:
                hit["_id"] = hit.get("fields", {}).get("acg.id", [None])[0]
            if len({(hit["_index"], hit["_id"]) for hit in hits if hit["_id"] is not None}) < len(hits):
                return self._search_with_ids(request, body, exact_ids=True)
        return response, hits

    def _run_search(self, request: Json, body: Json) -> Json:
        """Send `body`. All searches for one `request` go to the same shard copies, which break ties the same way."""
        preference = compute_digest([request.get(key) for key in ("query", "knn", "post_filter")])
        return self._send_search(body, preference)


def _exclude_features(body: Json) -> Json:
    returns_whole_source = body.get("_source", True) is True and "stored_fields" not in body
    return {**body, "_source": {"excludes": ["acg"]}} if returns_whole_source else body


def _add_post_filter(request: Json, condition: Json) -> Json:
    """Return a request for the hits of `request` that meet `condition`, with the same scores and no summaries."""
    body = remove_summaries(request)
    filters = [request["post_filter"], condition] if "post_filter" in request else [condition]
    return {**body, "post_filter": {"bool": {"filter": filters}}, "track_total_hits": False}


def _strip_features(node: Any) -> None:
    """Remove the features from every hit below `node`, including those of `top_hits` aggregations."""
    if isinstance(node, list):
        for item in node:
            _strip_features(item)
    elif isinstance(node, dict):
        if "_index" in node and "_score" in node:
            node.get("_source", {}).pop("acg", None)
            for values in node.get("fields", {}), node.get("ignored_field_values", {}):
                for name in [name for name in values if name.startswith("acg.")]:
                    del values[name]
            _strip_features(node.get("inner_hits"))
        else:
            for value in node.values():
                _strip_features(value)
