"""Selects the vector hits that join a window, and converts a window to the ranker's input."""

from dataclasses import replace
from itertools import compress

import numpy as np

from es_acg.document import Json
from es_acg.linalg import Indices
from es_acg.ranking.constraints import MIN_SCORE_RATIO
from es_acg.ranking.types import CandidateSet, QueryVectors, RankingInput
from es_acg.ranking.vector_retrieval import select_relevant_candidates
from es_acg.search.cache import get_collection_statistics
from es_acg.search.request import SearchRequest
from es_acg.search.window import VectorSelection, Window
from es_acg.storage.base import FeatureBatch, HitKey, Searcher
from es_acg.storage.query_conditions import build_scoring_request
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW

# The quantile of the neighbors' score factors that counts as neither promoted nor demoted. It disregards a few pins.
_NEUTRAL_FACTOR_QUANTILE = 0.9


def find_additional_hits(
    searcher: Searcher, request: SearchRequest, window: Window, neighbor_batch: FeatureBatch, exact_ids: bool
) -> VectorSelection:
    """Return the neighbors of `window` that are not among its text hits, and that `request` does not demote.

    The text matches come first, in text order, and then the others, nearest first. It makes no search unless the text
    hits are incomplete, or the request has boosts or score functions.

    Args:
        searcher: The index.
        request: The search request.
        window: The text hits and the neighbors.
        neighbor_batch: The features of the neighbors.
        exact_ids: As in `Searcher.search_candidates`.
    """
    text_keys = set(window.text_hits.keys)
    rows = [row for row in np.flatnonzero(neighbor_batch.has_vector) if window.neighbors.keys[row] not in text_keys]
    if not rows:
        return VectorSelection()
    keys = [window.neighbors.keys[row] for row in rows]
    has_other_matches = len(text_keys) >= request.window_size or (text_keys and "collapse" in request.body)
    text_scores = _score_keys(searcher, request, keys, None, exact_ids) if has_other_matches else {}
    selection = VectorSelection(
        hit_rows=np.array(rows),
        is_text_match=np.array([key in text_scores for key in keys]),
        text_scores=np.array([text_scores.get(key, 0.0) for key in keys]),
    )
    conditions = window.plan.conditions
    if conditions and conditions.factor_query:
        factors_by_key = _score_keys(searcher, request, keys, conditions.factor_query, exact_ids)
        factors = np.array([factors_by_key.get(key, 0.0) for key in keys])
        neutral_factor = np.quantile(factors, _NEUTRAL_FACTOR_QUANTILE, method="lower")
        is_example = np.array([document_id == request.like_id for _, document_id in keys])
        selection = selection.select_entries((factors * MIN_SCORE_RATIO > neutral_factor) | is_example)
    return selection.select_entries(np.argsort(-selection.text_scores, kind="stable"))


def add_vector_hits(
    request: SearchRequest,
    window: Window,
    text_batch: FeatureBatch,
    neighbor_batch: FeatureBatch,
    query_vectors: QueryVectors,
) -> tuple[Window, FeatureBatch]:
    """Drop the unrelated hits from `window.selection`, and return the window and the features at its positions.

    Args:
        request: The search request.
        window: The window, with the result of `find_additional_hits`.
        text_batch: The features of its text hits.
        neighbor_batch: The features of its neighbors.
        query_vectors: The embeddings of the request.
    """
    if len(window.selection.hit_rows):
        uncollapsed = replace(window, neighbors=replace(window.neighbors, collapse_values=None))
        batch = _append_features(text_batch, neighbor_batch, window.selection.hit_rows)
        inputs = build_ranking_input(request, uncollapsed, batch)
        is_relevant = select_relevant_candidates(inputs, query_vectors)
        if inputs.like_row is not None:
            is_relevant[inputs.like_row] = True
        window = replace(window, selection=window.selection.select_entries(is_relevant[len(text_batch.vectors) :]))
    return window, _append_features(text_batch, neighbor_batch, window.additions.hit_rows)


def apply_score_factors(
    searcher: Searcher, request: SearchRequest, window: Window, positions: Indices, exact_ids: bool
) -> Indices:
    """Return `positions` with the text hits that `request` pins first, and those that it demotes last.

    A vector-only hit has no engine score to compare with, so this compares the factors of the request's boosts and
    score functions. The other arguments are as in `find_additional_hits`.
    """
    factor_query = window.plan.conditions and window.plan.conditions.factor_query
    text_hit_count = len(window.text_hits.keys)
    if not factor_query or text_hit_count in (0, len(window.keys)):
        return positions
    factors_by_key = _score_keys(searcher, request, window.keys, factor_query, exact_ids)
    factors = np.array([factors_by_key.get(key, 0.0) for key in window.keys])
    neutral_factor = np.median(factors[text_hit_count:])
    tiers = (factors * MIN_SCORE_RATIO <= neutral_factor).astype(int) - (factors >= MIN_SCORE_RATIO * neutral_factor)
    tiers[text_hit_count:] = 0
    reordered: Indices = positions[np.argsort(tiers[positions], kind="stable")]
    return reordered


def build_ranking_input(request: SearchRequest, window: Window, batch: FeatureBatch) -> RankingInput:
    """Return the ranker's input for `request`. `batch` has the features at the positions of `window`."""
    like_row = None
    if request.like_id is not None:
        document_ids = [document_id for _, document_id in compress(window.keys, batch.has_vector)]
        like_row = document_ids.index(request.like_id) if request.like_id in document_ids else None
    text_hit_count = int(batch.has_vector[: len(window.text_hits.keys)].sum())
    text_scores = window.text_scores[batch.has_vector]
    candidates = CandidateSet(batch.vectors, batch.words, batch.snippet_words, text_scores, text_hit_count)
    metadata = window.plan.metadata
    statistics = get_collection_statistics(metadata)
    return RankingInput(request.query_text, candidates, metadata.analyzer, statistics, metadata.model, like_row)


def _score_keys(
    searcher: Searcher, request: SearchRequest, keys: list[HitKey], query: Json | None, exact_ids: bool
) -> dict[HitKey, float]:
    """Return the score of each of `keys` that matches `query`, or else the query of `request`."""
    body = build_scoring_request(request.body, keys, query)
    hits = searcher.search_candidates(body, min(len(keys), MAX_RESULT_WINDOW), exact_ids=exact_ids)
    return dict(zip(hits.keys, hits.scores, strict=True))


def _append_features(batch: FeatureBatch, neighbor_batch: FeatureBatch, neighbor_rows: Indices) -> FeatureBatch:
    """Return `batch`, followed by the features of the neighbors at `neighbor_rows`, which all have vectors."""
    if not len(neighbor_rows):
        return batch
    rows = (np.cumsum(neighbor_batch.has_vector) - 1)[neighbor_rows].tolist()
    # One copy instead of two, as this array has several megabytes. Only a mode other than `raise` avoids a buffer.
    vectors = np.empty((len(batch.vectors) + len(rows), neighbor_batch.vectors.shape[1]), np.float32)
    vectors[: len(batch.vectors)] = batch.vectors
    np.take(neighbor_batch.vectors, rows, axis=0, out=vectors[len(batch.vectors) :], mode="clip")
    return FeatureBatch(
        has_vector=np.concatenate([batch.has_vector, np.ones(len(rows), bool)]),
        vectors=vectors,
        words=batch.words + [neighbor_batch.words[row] for row in rows],
        snippet_words=batch.snippet_words + [neighbor_batch.snippet_words[row] for row in rows],
    )
