"""The default ranker: the initial scores, plus smoothing over the concept graph and votes of the anchor concepts."""

import numpy as np

from es_acg.linalg import Vector
from es_acg.ranking.coherence import sample_rows_evenly
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.distances import DistanceFunction, compute_gaussian_kernel
from es_acg.ranking.graph.concept_graph import ConceptGraph, diffuse_projections
from es_acg.ranking.normalization import sum_parts
from es_acg.ranking.types import ScoreParts

_LANDMARK_COUNT = 32
_KERNEL_BANDWIDTH = 0.5
_MIN_VOTE_WEIGHT = 0.05
# An anchor's mean score is shrunk toward zero, as if it had this many more members with a score of zero.
_PRIOR_MEMBER_COUNT = 3


class DefaultRanker:
    """The `Ranker` that combines text-image similarity, pseudo-relevance feedback and the concept graph."""

    def score_candidates(self, context: ScoringContext) -> ScoreParts:
        """Return the initial score parts of the candidates in `context`, and the parts `graph` and `anchors`."""
        initial = context.initial_scores
        scores = sum_parts(initial.parts)
        anchor_votes = _compute_anchor_votes(scores, initial.pseudo_relevance, context.graph, context.options.damping)
        return initial.parts | {
            "graph": context.weights.graph * _average_neighbor_scores(scores, context.distance),
            "anchors": context.weights.anchors * anchor_votes,
        }


def _average_neighbor_scores(scores: Vector, distance: DistanceFunction) -> Vector:
    """Return the mean of `scores` over each candidate's neighbors. A walk via landmarks keeps the cost linear."""
    landmark_distances = distance(sample_rows_evenly(len(scores), _LANDMARK_COUNT))
    to_landmarks = compute_gaussian_kernel(landmark_distances, _KERNEL_BANDWIDTH).astype(np.float64)
    to_landmarks /= to_landmarks.sum(axis=1, keepdims=True)
    from_landmarks = to_landmarks / (to_landmarks.sum(axis=0) + 1)
    self_weights = np.einsum("ij,ij->i", to_landmarks, from_landmarks)
    averages: Vector = from_landmarks @ (scores @ to_landmarks) - scores * self_weights
    return averages


def _compute_anchor_votes(scores: Vector, pseudo_relevance: Vector, graph: ConceptGraph, damping: float) -> Vector:
    """Return, for each candidate, the weighted `scores` of the other members of its anchors and of related anchors."""
    membership = graph.membership
    weights = np.maximum(pseudo_relevance, _MIN_VOTE_WEIGHT)
    centered_scores = weights * (scores - scores @ weights / weights.sum())
    other_scores = centered_scores @ membership - centered_scores[:, None] * membership
    other_weights = weights @ membership - weights[:, None] * membership
    anchor_means = other_scores / (other_weights + _PRIOR_MEMBER_COUNT)
    affinities = (1 - damping) * diffuse_projections(membership, graph.correlation, damping)
    votes: Vector = (anchor_means * affinities).sum(axis=1) / np.sqrt(membership.sum(axis=1) + 1)
    return votes
