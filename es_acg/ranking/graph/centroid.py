"""The window graph: it is built from the candidates alone, and projects them by cosine to the anchors' centroids."""

import numpy as np

from es_acg.linalg import Matrix, Vector
from es_acg.ranking.features import CandidateFeatures
from es_acg.ranking.graph.concept_graph import ConceptGraph, compute_correlation

_LOGIT_SCALE = 6
# The cosine of the "no concept" class in the softmax. An image that is less similar to every centroid shows none.
_NO_CONCEPT_COSINE = 0.5


def build_window_graph(features: CandidateFeatures, pseudo_relevance: Vector, max_anchor_count: int) -> ConceptGraph:
    """Build a graph of up to `max_anchor_count` concepts from `features`, weighted by `pseudo_relevance`."""
    reduced_vectors = features.reduced_vectors
    anchors, membership = features.anchor_selector.select_anchors(reduced_vectors, pseudo_relevance, max_anchor_count)
    correlation = compute_correlation(membership, features.passage_terms)
    return ConceptGraph(anchors, membership, correlation, _project_onto_centroids(reduced_vectors, membership))


def _project_onto_centroids(reduced_vectors: Matrix, membership: Matrix) -> Matrix:
    """Return the softmax of each candidate's cosines to the anchors' centroids, leaving the candidate itself out."""
    member_sums = membership.T @ reduced_vectors
    products = reduced_vectors @ member_sums.T
    squared_norms = np.square(member_sums).sum(axis=1) + membership * (1 - 2 * products)
    cosines = np.clip((products - membership) / np.sqrt(np.maximum(squared_norms, 1e-2)), -1, 1)
    odds = np.exp(_LOGIT_SCALE * (cosines - _NO_CONCEPT_COSINE))
    projections: Matrix = odds / (1 + odds.sum(axis=1, keepdims=True))
    return projections
