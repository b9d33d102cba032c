"""The rankers that use neither the concept graph nor a distance."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from es_acg.errors import InvalidRequestError
from es_acg.linalg import Matrix, Vector, normalize_rows
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.normalization import compute_ranks, compute_text_order_scores, compute_z_scores
from es_acg.ranking.types import ScoreParts

_RRF_RANK_CONSTANT = 60


@dataclass(frozen=True)
class BaselineRanker:
    """A `Ranker` that standardizes the result of `compute_scores`."""

    compute_scores: Callable[[ScoringContext], Vector]

    def score_candidates(self, context: ScoringContext) -> ScoreParts:
        """Return one score part for the candidates in `context`, named after the ranker."""
        return {context.options.ranker: compute_z_scores(self.compute_scores(context))}


def score_text_order(context: ScoringContext) -> Vector:
    """Score the candidates in `context` by their text rank."""
    return compute_text_order_scores(len(context.inputs.candidates))


def score_zero_shot(context: ScoringContext) -> Vector:
    """Score the candidates in `context` by their cosine to the query's text embedding."""
    if context.query_vectors.label is None:
        raise InvalidRequestError(
            f"The ranker {context.options.ranker} needs a text encoder, and these vectors have none. "
            "Use the default ranker."
        )
    cosines: Vector = np.einsum("ij,j->i", _normalize_candidates(context), context.query_vectors.label)
    return cosines


def score_reciprocal_rank_fusion(context: ScoringContext) -> Vector:
    """Fuse the text ranks and the zero-shot ranks of the candidates in `context`."""
    zero_shot_ranks = compute_ranks(score_zero_shot(context))
    text_ranks = np.arange(len(zero_shot_ranks))
    return 1 / (_RRF_RANK_CONSTANT + 1 + text_ranks) + 1 / (_RRF_RANK_CONSTANT + 1 + zero_shot_ranks)


def score_query_relative(context: ScoringContext) -> Vector:
    """Score the candidates in `context` by features that are more frequent among them than in the collection.

    The method is that of Krapac et al. (2010). A binary feature is a coordinate above the collection's mean, or without
    collection statistics, above the mean of the lower-ranked half of the candidates.
    """
    vectors = _normalize_candidates(context)
    statistics = context.inputs.statistics
    thresholds = statistics.image_pca.mean if statistics else vectors[len(vectors) // 2 :].mean(axis=0)
    has_feature = vectors > thresholds + 1e-6
    feature_rates = (has_feature.sum(axis=0) + 1) / (len(vectors) + 2)
    scores: Vector = has_feature.astype(np.float64) @ np.log(feature_rates / (1 - feature_rates))
    return scores


def _normalize_candidates(context: ScoringContext) -> Matrix:
    return normalize_rows(np.asarray(context.inputs.candidates.vectors, np.float32))
