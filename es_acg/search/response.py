"""The new order of a window, and the search response that is built from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from es_acg.document import Json
from es_acg.errors import RerankSkippedError
from es_acg.linalg import Indices, Mask, Vector
from es_acg.ranking.types import Ranking
from es_acg.search.request import SearchRequest, drop_none_values
from es_acg.search.window import Window


@dataclass(frozen=True)
class WindowOrder:
    """The new order of a window. A position is an index into `Window.keys`. It holds no ids and no documents.

    Attributes:
        positions: For each new rank, the position of its hit.
        scores: For each new rank, the acg score, in (0, 1].
        ranked_positions: The position of each row of `ranking`. These are the hits that have vectors.
        ranking: The ranker's result.
    """

    positions: Indices
    scores: Vector
    ranked_positions: Indices
    ranking: Ranking

    @classmethod
    def from_ranking(cls, ranking: Ranking, has_vector: Mask) -> Self:
        """Sort the hits for which `has_vector` is set by `ranking`, among their own positions.

        Each other hit keeps its position, and gets the score of the hit above it.
        """
        ranked_positions = np.flatnonzero(has_vector)
        sorted_rows = np.argsort(-ranking.scores, kind="stable")
        positions = np.arange(len(has_vector))
        positions[ranked_positions] = ranked_positions[sorted_rows]
        scores = np.ones(len(has_vector))
        scores[ranked_positions] = ranking.scores[sorted_rows]
        return cls(positions, np.minimum.accumulate(scores), ranked_positions, ranking)


@dataclass(frozen=True)
class PageHits:
    """The hits of one page, as the index returned them.

    Attributes:
        window_hits: The hits inside the window, in the new order.
        tail_hits: The hits beyond the window, in text order.
        text_ranks: The rank of each of those hits in text order, from 1. None if only the vector search found it.
    """

    window_hits: list[Json]
    tail_hits: list[Json]
    text_ranks: list[int | None]


def compute_hit_scores(window: Window, order: WindowOrder) -> list[float]:
    """Return the `_score` of each rank of `order`: the lowest score among `window.text_hits`, plus the acg score.

    So the re-ranked hits score higher than those beyond the window.
    """
    scores: list[float] = (order.scores + window.min_text_score).tolist()
    return scores


def build_rescored_response(
    request: SearchRequest, window: Window, order: WindowOrder, page: PageHits, summary_response: Json
) -> Json:
    """Return the engine's response with the page in its new order, and the `acg` summary.

    Args:
        request: The search request.
        window: The window.
        order: The new order of `window`.
        page: The hits of the page.
        summary_response: A response with the total and the aggregations of all hits.
    """
    scores = compute_hit_scores(window, order)
    hits = []
    for rank, (hit, text_rank) in enumerate(zip(page.window_hits, page.text_ranks, strict=False), request.start):
        hits.append({**hit, "_score": scores[rank]})
        if request.explain:
            explanation = _build_explanation(order, rank, text_rank, window.min_text_score, hit.get("_explanation"))
            hits[-1]["_explanation"] = explanation

    max_score = scores[0] if scores and request.size else None
    return {
        **summary_response,
        "hits": {**summary_response["hits"], "max_score": max_score, "hits": hits + page.tail_hits},
        "acg": _build_summary(window, order, page.text_ranks),
    }


def build_skipped_response(request: SearchRequest, response: Json, skipped: RerankSkippedError) -> Json:
    """Return the engine's `response` to `request` in text order, with an `acg` summary of the reason in `skipped`."""
    summary: Json = {"status": "skipped", "reason": str(skipped), "coverage": skipped.coverage}
    retrieval_reason = None if request.retrieval in (None, "text") else str(skipped)
    return {**response, "acg": summary | {"concepts": [], "edges": []} | _describe_retrieval("text", retrieval_reason)}


def _build_summary(window: Window, order: WindowOrder, text_ranks: list[int | None]) -> Json:
    concepts = []
    for concept in order.ranking.concepts:
        _, example_id = window.keys[order.ranked_positions[concept.example]]
        concepts.append({"word": concept.word, "label": concept.label, "count": concept.count, "example": example_id})
    edges = [{"from": edge.source, "to": edge.target, "weight": round(edge.weight, 3)} for edge in order.ranking.edges]
    coverage = round(len(order.ranked_positions) / len(window.keys), 4) if window.keys else 1.0
    summary = {"status": "rescored", "coverage": coverage, "concepts": concepts, "edges": edges}
    return summary | {"text_ranks": text_ranks} | _describe_retrieval(window.plan.mode, window.plan.fallback_reason)


def _describe_retrieval(mode: str, fallback_reason: str | None) -> Json:
    return drop_none_values({"retrieval": mode, "retrieval_reason": fallback_reason})


def _build_explanation(
    order: WindowOrder, rank: int, text_rank: int | None, min_text_score: float, engine_explanation: Json | None
) -> Json:
    """Explain the hit at `rank` in the engine's format. `engine_explanation` becomes the last detail."""
    position = order.positions[rank]
    summary = "It has no vector, so it keeps its place."
    part_nodes = []
    rows = np.flatnonzero(order.ranked_positions == position)
    if len(rows):
        explanation = order.ranking.explain_score(rows[0])
        summary = explanation.summary
        part_nodes = [_build_explanation_node(value, name) for name, value in explanation.parts.items()]
    details = [
        _build_explanation_node(order.scores[rank], "acg score, from:", *part_nodes),
        _build_explanation_node(min_text_score, "the window's lowest text score"),
    ]
    if engine_explanation:
        details.append(engine_explanation)
    origin = f"From rank {text_rank} to {rank + 1}" if text_rank else f"From the vector search to rank {rank + 1}"
    description = f"{origin}. {summary}"
    return _build_explanation_node(min_text_score + order.scores[rank], description, *details)


def _build_explanation_node(value: float, description: str, *details: Json) -> Json:
    return {"value": float(value), "description": description, "details": list(details)}
