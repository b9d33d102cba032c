"""The methods of Stathopoulos, Urban and Jose (2008): random walk with restart (RWR), and first-passage times."""

import math
from typing import override

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import connected_components

from es_acg.annotation.dataset import Dataset, build_csr_matrix, normalize_to_fixed_point, select_top_k
from es_acg.annotation.graph import ImageGraph, build_image_graph
from es_acg.annotation.neighbors import StandardizedNeighborIndex
from es_acg.annotation.options import DEFAULT_RESTART_PROBABILITY, ModelOptions
from es_acg.annotation.selection import CandidateGenerator, TagCandidates
from es_acg.annotation.solvers import (
    build_feature_word_table,
    build_transition_matrix,
    compute_expected_visits,
    solve_laplacian_system,
)
from es_acg.linalg import Indices, Matrix

_DEFAULT_TOLERANCE = 1e-5
# Each image takes a linear system of k² entries.
_MAX_SYSTEM_ENTRIES_PER_BATCH = 2**21


class RwrScorer:
    """The random walk with restart of equation 1, solved once for all query images.

    With degrees D, adjacency A, start vector s and c = 1 - restart_probability, the stationary distribution is
    x = restart_probability s (D - cA)^-1 D. A query image changes D - cA only at the feature nodes that it links to, so
    the inverse G for the graph without it is updated by the Woodbury identity. That needs only the entries of G from
    features to words, and between nearby features.

    Args:
        graph: The graph of the examples.
        restart_probability: In (0, 1).
        tolerance: The truncation threshold for the entries of G between features.
    """

    def __init__(self, graph: ImageGraph, restart_probability: float, tolerance: float = _DEFAULT_TOLERANCE) -> None:
        self._restart_probability = restart_probability
        self._damping = 1 - restart_probability
        degrees = graph.degrees

        def compute_word_columns(word_nodes: Indices) -> Matrix:
            right_hand_side = (np.arange(len(degrees))[:, None] == word_nodes) * degrees[word_nodes]
            return solve_laplacian_system(graph, self._damping, right_hand_side, tolerance / 100)

        self._word_table = build_feature_word_table(graph, compute_word_columns)
        starts = eye_array(graph.feature_count, len(degrees), format="csr")
        visits = compute_expected_visits(self._damping * build_transition_matrix(graph.adjacency), starts, tolerance)
        self._feature_inverse = (visits @ diags_array(1 / degrees))[:, : graph.feature_count].sorted_indices()

    def score_words(self, neighbors: Indices) -> Matrix:
        """Return the stationary probability of each word, in the shape (image_count, word_count).

        Args:
            neighbors: Shape (image_count, features_per_image, k), the nearest feature nodes to each query feature.
        """
        image_count, features_per_image, k = neighbors.shape
        inflow, system_update = self._eliminate_query_nodes(features_per_image, k)
        linked_nodes = neighbors.reshape(image_count, -1)
        rows, columns = np.broadcast_arrays(linked_nodes[:, :, None], linked_nodes[:, None, :])
        inverse_blocks = self._feature_inverse[rows.ravel(), columns.ravel()].reshape(rows.shape)
        weights = np.linalg.solve(np.eye(len(inflow)) + system_update @ inverse_blocks, inflow)
        return _sum_table_rows(self._word_table, linked_nodes, weights)

    def _eliminate_query_nodes(self, features_per_image: int, k: int) -> tuple[Matrix, Matrix]:
        """Take the Schur complement of a query's own nodes.

        Return their inflow to each linked feature node, and the update to D - cA at those nodes.
        """
        query_block = np.diag([features_per_image] + [k + 1.0] * features_per_image)
        query_block[0, 1:] = query_block[1:, 0] = -self._damping
        edges = self._damping * np.eye(features_per_image + 1)[:, 1:].repeat(k, axis=1)
        transfer = np.linalg.solve(query_block, edges)
        return self._restart_probability * transfer[0], np.eye(features_per_image * k) - edges.T @ transfer


class FirstPassageScorer:
    """Scores a word by its mean first-passage time from a stationary start, minus that from the image's neighbors.

    The time itself is dominated by the word's degree, and would give all images the same few words. The difference
    orders the words by their own first-passage times to those neighbors. In a disconnected graph, a start in the word's
    component also saves one step for each link outside the component, so that unreachable words rank last.

    Args:
        graph: The graph of the examples.
        tolerance: The relative residual of the linear solver.
    """

    def __init__(self, graph: ImageGraph, tolerance: float = 1e-4) -> None:
        _, components = connected_components(graph.adjacency, directed=False)
        nodes = np.arange(len(components))[:, None]
        degrees = graph.degrees[:, None]

        def compute_time_savings(word_nodes: Indices) -> Matrix:
            is_reachable = components[:, None] == components[word_nodes]
            volumes = (is_reachable * degrees).sum(axis=0)
            stationary = is_reachable * degrees / volumes
            potentials = solve_laplacian_system(graph, 1, (nodes == word_nodes) - stationary, tolerance)
            savings_in_component = volumes * (potentials - (stationary * potentials).sum(axis=0))
            savings: Matrix = is_reachable * (savings_in_component + degrees.sum() - volumes)
            return savings

        self._word_table = build_feature_word_table(graph, compute_time_savings)

    def score_words(self, neighbors: Indices) -> Matrix:
        """Return the steps saved, in the shape (image_count, word_count). `neighbors` is as for `RwrScorer`."""
        linked_nodes = neighbors.reshape(len(neighbors), -1)
        return _sum_table_rows(self._word_table, linked_nodes, np.full(linked_nodes.shape, 1 / linked_nodes.shape[1]))


class RwrTagger(CandidateGenerator):
    """Runs one of the paper's methods on a graph with one feature node for each image.

    Args:
        dataset: The examples.
        options: Selects the scorer, and gives its parameters.
        word_edges: The links between words, or None.
    """

    def __init__(self, dataset: Dataset, options: ModelOptions, word_edges: csr_array | None) -> None:
        self._quantized_vectors = dataset.quantized_vectors
        self._is_seen = dataset.word_frequencies > 0
        self._neighbor_index = StandardizedNeighborIndex(dataset.vectors, options.effective_neighbor_count)
        graph = build_image_graph(self._neighbor_index.knn_graph, np.arange(len(dataset)), dataset.tags, word_edges)
        self._scorer: FirstPassageScorer | RwrScorer
        if options.method == "first-passage":
            self._scorer = FirstPassageScorer(graph)
        else:
            # With a fixed tolerance, a longer walk would make the inverse between features dense.
            tolerance = _DEFAULT_TOLERANCE * DEFAULT_RESTART_PROBABILITY / options.restart_probability
            self._scorer = RwrScorer(graph, options.restart_probability, tolerance)

    @override
    def generate_candidates(self, vectors: Matrix, min_count: int) -> TagCandidates:
        neighbors = self._neighbor_index.find_neighbors(vectors)
        batch_count = math.ceil(neighbors.size * neighbors.shape[1] / _MAX_SYSTEM_ENTRIES_PER_BATCH)
        batches = np.array_split(neighbors[:, None], batch_count)
        scores = np.concatenate([self._scorer.score_words(batch) for batch in batches])
        words = select_top_k(np.where(self._is_seen, scores, -np.inf), min_count)
        features = np.take_along_axis(scores, words)[..., None]
        similarities = np.vecdot(vectors, normalize_to_fixed_point(self._quantized_vectors[neighbors[:, 0]]))
        return TagCandidates(words, self._is_seen[words], features, np.c_[similarities, similarities])


def _sum_table_rows(table: csr_array, rows: Indices, weights: Matrix) -> Matrix:
    sums: Matrix = (build_csr_matrix(rows, weights, table.shape[0]) @ table).toarray()
    return sums
