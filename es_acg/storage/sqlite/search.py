"""Searches on the embedded index, with responses in the shape of an engine's."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import numpy as np

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
from es_acg.linalg import Indices, Vector, normalize_rows
from es_acg.storage.base import Candidates, FeatureBatch, HitKey, SearchableIndex
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.query_dsl import filter_source, parse_pagination
from es_acg.storage.sqlite.clauses import IdsClause, drop_scoring_text
from es_acg.storage.sqlite.database import SqliteDatabase
from es_acg.storage.sqlite.evaluator import QueryEvaluator
from es_acg.storage.sqlite.fulltext import find_phrase_matches
from es_acg.storage.sqlite.query import parse_request
from es_acg.storage.sqlite.rows import select_by_id, select_by_row_id
from es_acg.storage.sqlite.vectors import VectorScanner, select_top_rows
from es_acg.utils.serialization import decode_json

_RANKING_FEATURE_COLUMNS = "vector, words, snippet_words"


class SqliteSearcher(SearchableIndex):
    """Searches the embedded index at `path`."""

    def __init__(self, path: Path) -> None:
        self.database = SqliteDatabase(path)
        self.vector_scanner = VectorScanner()

    @property
    @override
    def name(self) -> str:
        return self.database.path.stem

    @override
    def get_metadata(self) -> IndexMetadata:
        with self.database.begin_transaction() as connection:
            return self.database.read_metadata(connection)

    @override
    def search(self, request: Json) -> Json:
        start, size = parse_pagination(request)
        with self.database.begin_transaction() as connection:
            response, row_ids, scores = self._find_top_hits(connection, request, start + size)
            rows = select_by_row_id(connection, "id, source", row_ids[start:])
            response["hits"]["hits"] = [
                self._build_hit(request, document_id, source, score)
                for (document_id, source), score in zip(rows, scores[start:], strict=True)
            ]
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
        with self.database.begin_transaction() as connection:
            response, row_ids, scores = self._find_top_hits(connection, request, size, required_phrase)
            return self._read_candidates(connection, response, row_ids, scores, prefetch_features)

    @override
    def get_vector_search_blocker(self) -> str | None:
        return self.get_metadata().get_vector_search_blocker()

    @override
    def search_vectors(
        self, request: Json, vector: Vector, size: int, *, prefetch_features: bool = False, exact_ids: bool = False
    ) -> Candidates:
        start_time = time.monotonic()
        query = parse_request(request, self.name)
        with self.database.begin_transaction() as connection:
            metadata = self.database.read_metadata(connection)
            probe = _normalize_probe(vector, metadata)
            evaluator = QueryEvaluator(connection, metadata.analyzer)
            row_ids, scores = self.vector_scanner.score_vectors(connection, probe)
            row_ids, scores = select_top_rows(
                row_ids, scores, size, lambda rows: evaluator.find_matches(query, rows)[0]
            )
            response = _build_response(request, start_time, len(row_ids), scores)
            return self._read_candidates(connection, response, row_ids, scores.tolist(), prefetch_features)

    @override
    def fetch_hits(self, request: Json, keys: Sequence[HitKey]) -> dict[HitKey, Json]:
        # To check the query text again would cost as much as the search did.
        conditions = drop_scoring_text(parse_request(request, self.name))
        requested_ids = IdsClause(tuple(document_id for _, document_id in keys))
        with self.database.begin_transaction() as connection:
            evaluator = QueryEvaluator(connection, self.database.read_metadata(connection).analyzer)
            row_ids, _ = evaluator.find_matches(conditions, evaluator.find_matches(requested_ids)[0])
            return {
                (self.name, document_id): self._build_hit(request, document_id, source, 0)
                for document_id, source in select_by_row_id(connection, "id, source", row_ids)
            }

    @override
    def load_features(self, candidates: Candidates) -> FeatureBatch:
        rows = candidates.prefetched_features
        if rows is None:
            document_ids = [document_id for _, document_id in candidates.keys]
            rows_by_id = {row[0]: row[1:] for row in self._select_by_id(_RANKING_FEATURE_COLUMNS, document_ids)}
            rows = [rows_by_id.get(document_id, (None, None, None)) for document_id in document_ids]
        return FeatureBatch.from_rows(rows, self.get_metadata().dimensions)

    @override
    def load_thumbnails(self, document_ids: Sequence[str]) -> dict[str, bytes]:
        rows = self._select_by_id("thumbnail", document_ids)
        return {document_id: thumbnail for document_id, thumbnail in rows if thumbnail is not None}

    def _select_by_id(self, columns: str, document_ids: Sequence[str]) -> list[Any]:
        """Return the id and `columns` of each of `document_ids` that exists, in no order."""
        with self.database.begin_transaction() as connection:
            return list(select_by_id(connection, f"id, {columns}", document_ids))

    def _read_candidates(
        self,
        connection: sqlite3.Connection,
        response: Json,
        row_ids: Indices,
        scores: list[float],
        prefetch_features: bool,
    ) -> Candidates:
        columns = f"id, number, revision, {_RANKING_FEATURE_COLUMNS}" if prefetch_features else "id, number, revision"
        rows = list(select_by_row_id(connection, columns, row_ids))
        index_name = self.name
        return Candidates(
            response=response,
            keys=[(index_name, row[0]) for row in rows],
            scores=scores,
            versions=[row[1:3] for row in rows],
            prefetched_features=[row[3:] for row in rows] if prefetch_features else None,
        )

    def _build_hit(self, request: Json, document_id: str, source: bytes, score: float) -> Json:
        hit = {"_index": self.name, "_id": document_id, "_score": score}
        filtered_source = filter_source(decode_json(source), request.get("_source", True))
        return hit if filtered_source is None else {**hit, "_source": filtered_source}

    def _find_top_hits(
        self, connection: sqlite3.Connection, request: Json, size: int, required_phrase: str | None = None
    ) -> tuple[Json, Indices, list[float]]:
        """Return the response without its hits, and the top row ids and scores. The older document wins a tie."""
        start_time = time.monotonic()
        analyzer = self.database.read_metadata(connection).analyzer
        row_ids, scores = QueryEvaluator(connection, analyzer).find_matches(parse_request(request, self.name))
        min_score = request.get("min_score", 0)
        if not isinstance(min_score, int | float):
            raise InvalidRequestError("[min_score] must be a number.")
        is_hit = scores >= min_score
        if required_phrase is not None:
            is_hit &= np.isin(row_ids, find_phrase_matches(connection, analyzer, required_phrase))
        row_ids, scores = row_ids[is_hit], scores[is_hit]
        top_positions = np.argsort(-scores, kind="stable")[:size]
        response = _build_response(request, start_time, len(row_ids), scores[top_positions])
        return response, row_ids[top_positions], scores[top_positions].tolist()


def _normalize_probe(vector: Vector, metadata: IndexMetadata) -> Vector:
    """Return `vector` as a float32 unit vector, if the index with `metadata` can be searched by it."""
    if blocker := metadata.get_vector_search_blocker():
        raise InvalidRequestError(blocker)
    if vector.shape != (metadata.dimensions,) or not 0 < np.abs(vector).max() < np.inf:
        raise InvalidRequestError(
            f"The query vector, of shape {vector.shape}, must be {metadata.dimensions} finite numbers, not all zero."
        )
    return normalize_rows(vector.astype(np.float64)).astype(np.float32)


def _build_response(request: Json, start_time: float, hit_count: int, top_scores: Vector) -> Json:
    """Return the response to `request` without its hits. `start_time` is from `time.monotonic`."""
    hits: Json = {}
    if request.get("track_total_hits") is not False:
        hits["total"] = {"value": hit_count, "relation": "eq"}
    hits["max_score"] = float(top_scores[0]) if len(top_scores) else None
    return {
        "took": round((time.monotonic() - start_time) * 1000),
        "timed_out": False,
        "_shards": {"total": 1, "successful": 1, "skipped": 0, "failed": 0},
        "hits": hits,
    }
