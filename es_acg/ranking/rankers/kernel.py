"""The rankers that use only a distance and the text order. docs/ranking.md gives each formulation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import lsq_linear

from es_acg.linalg import Matrix, Vector
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.distances import MAX_CORE_SIZE, DistanceFunction, compute_gaussian_kernel
from es_acg.ranking.normalization import compute_text_order_scores, compute_z_scores
from es_acg.ranking.types import ScoreParts

# Takes a kernel from `build_core_kernel`, and returns a score for each candidate.
type KernelScorer = Callable[[Matrix], Vector]

_KERNEL_BANDWIDTH = 0.7
# The probability that the random walk follows an edge instead of restarting.
_WALK_PROBABILITY = 0.8
_CONFIDENT_SAMPLE_COUNT = 25
_BVLS_RANK_PENALTY = 0.5
_CLUSTER_COUNT = 20
# The weight of the text order's pairwise preferences in Bayesian re-ranking.
_PREFERENCE_WEIGHT = 0.01


@dataclass(frozen=True)
class KernelRanker:
    """A `Ranker` that applies `compute_scores` to the Gaussian kernel of the selected distance."""

    compute_scores: KernelScorer

    def score_candidates(self, context: ScoringContext) -> ScoreParts:
        """Return one score part for the candidates in `context`, named after the ranker."""
        kernel = build_core_kernel(context.distance, len(context.inputs.candidates))
        return {context.options.ranker: compute_z_scores(self.compute_scores(kernel))}


def build_core_kernel(distance: DistanceFunction, candidate_count: int) -> Matrix:
    """Return the kernel of `distance` from each candidate to the top ones, of shape (`candidate_count`, core_size)."""
    return compute_gaussian_kernel(distance(np.arange(min(candidate_count, MAX_CORE_SIZE))), _KERNEL_BANDWIDTH)


def score_random_walk(kernel: Matrix) -> Vector:
    """Solve x = a P'x + (1 - a) v, a walk on `kernel` that restarts in text order (Hsu, Kennedy and Chang 2007)."""
    core_size = kernel.shape[1]
    restart = (1 - _WALK_PROBABILITY) * compute_text_order_scores(len(kernel))
    transition = _WALK_PROBABILITY * kernel / kernel[:core_size].sum(axis=0)
    core_scores = np.linalg.solve(np.eye(core_size) - transition[:core_size], restart[:core_size])
    scores: Vector = transition @ core_scores + restart
    return scores


def score_kernel_top_n(kernel: Matrix) -> Vector:
    """Sum `kernel` over the top candidates, which are the confident samples (Morioka and Wang 2011)."""
    scores: Vector = kernel[:, :_CONFIDENT_SAMPLE_COUNT].sum(axis=1)
    return scores


def score_kernel_bvls(kernel: Matrix) -> Vector:
    """Sum `kernel` over a few top candidates whose columns reconstruct the total density (Morioka and Wang 2011)."""
    core_size = kernel.shape[1]
    density = kernel[:core_size].sum(axis=1, dtype=np.float64)
    basis = kernel[:, : 4 * _CONFIDENT_SAMPLE_COUNT].astype(np.float64)
    relative_ranks = np.arange(1, basis.shape[1] + 1) / basis.shape[1]
    penalty = _BVLS_RANK_PENALTY * np.linalg.norm(density) * relative_ranks / _CONFIDENT_SAMPLE_COUNT
    solution = lsq_linear(np.vstack([basis[:core_size], penalty]), np.append(density, 0), bounds=(0, 1), method="bvls")
    scores: Vector = basis @ solution.x
    return scores


def score_information_bottleneck(kernel: Matrix) -> Vector:
    """Rank clusters by relevance, and their members by density in `kernel` (Hsu, Kennedy and Chang 2006).

    The clusters retain as much information as possible about pseudo-labels that are taken from the text order.
    """
    core_size = kernel.shape[1]
    pseudo_labels = compute_text_order_scores(core_size) > 0.5
    row_sums = kernel.sum(axis=1)
    relevance = np.clip(kernel @ pseudo_labels / (row_sums + row_sums.mean()), 1e-6, 1 - 1e-6).round(6)
    centroids = np.unique(np.quantile(relevance, (np.arange(_CLUSTER_COUNT) + 0.5) / _CLUSTER_COUNT))
    for _ in range(10):
        log_likelihoods = np.outer(relevance, np.log(centroids)) + np.outer(1 - relevance, np.log1p(-centroids))
        clusters = np.unique(log_likelihoods.argmax(axis=1), return_inverse=True)[1]
        centroids = np.bincount(clusters, relevance) / np.bincount(clusters)
    is_same_cluster = clusters[:, None] == clusters[:core_size]
    density: Vector = (kernel * is_same_cluster).sum(axis=1) / np.maximum(is_same_cluster.sum(axis=1), 1)
    return clusters + 0.9 * density


def score_bayesian(kernel: Matrix) -> Vector:
    """Find scores that are smooth over `kernel` and preserve the gaps of the text order (Tian et al. 2010)."""
    core_size = kernel.shape[1]
    rank_gaps = np.subtract.outer(np.arange(core_size), np.arange(core_size)).T
    preferences = np.divide(1, rank_gaps, out=np.zeros((core_size, core_size)), where=rank_gaps != 0)
    degree_roots = np.sqrt(kernel[:core_size].sum(axis=1, dtype=np.float64))
    kernel_laplacian = np.eye(core_size) - kernel[:core_size] / np.outer(degree_roots, degree_roots)
    preference_laplacian = np.diag(np.square(preferences).sum(axis=1)) - np.square(preferences)
    # The score of the last candidate in the core is fixed at zero.
    system = (kernel_laplacian + _PREFERENCE_WEIGHT * preference_laplacian)[:-1, :-1]
    core_scores = np.append(np.linalg.solve(system, preferences.sum(axis=1)[:-1]), 0)
    return np.concatenate([core_scores, kernel[core_size:] @ core_scores / kernel[core_size:].sum(axis=1)])
