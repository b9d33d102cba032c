"""The scorers of the paper's methods, against dense implementations of their definitions."""

import numpy as np
import pytest

from es_acg.annotation.methods.rwr import FirstPassageScorer, RwrScorer
from es_acg.annotation.solvers import build_transition_matrix
from tests.annotation.graphs import generate_graph


def run_power_iteration(graph, neighbors, restart_probability):
    """Insert a query image's features and then the image itself, and iterate the paper's equation 1."""
    adjacency = np.pad(graph.adjacency.toarray(), (0, len(neighbors) + 1))
    for feature_node, linked_nodes in enumerate(neighbors, graph.adjacency.shape[0]):
        adjacency[feature_node, [*linked_nodes, -1]] = adjacency[[*linked_nodes, -1], feature_node] = 1
    transition = adjacency / adjacency.sum(axis=1, keepdims=True)
    start = distribution = np.eye(len(adjacency))[-1]
    for _ in range(400):
        distribution = (1 - restart_probability) * distribution @ transition + restart_probability * start
    return distribution


@pytest.mark.parametrize("restart_probability", [0.1, 0.65, 0.95])
@pytest.mark.parametrize(("features_per_image", "has_word_edges"), [(1, False), (1, True), (4, True)])
def test_rwr_scorer_matches_power_iteration(restart_probability, features_per_image, has_word_edges):
    graph, neighbors = generate_graph(1, features_per_image, has_word_edges)
    distributions = [run_power_iteration(graph, query_neighbors, restart_probability) for query_neighbors in neighbors]
    expected = np.array(distributions)[:, graph.word_nodes]
    exact_scores = RwrScorer(graph, restart_probability, tolerance=1e-12).score_words(neighbors)
    default_scores = RwrScorer(graph, restart_probability).score_words(neighbors)
    np.testing.assert_allclose(exact_scores, expected, rtol=1e-7, atol=1e-14)
    np.testing.assert_allclose(default_scores, expected, rtol=1e-3, atol=1e-4 * expected.max())


def test_first_passage_scorer_returns_steps_saved_against_stationary_start():
    graph, neighbors = generate_graph(2)
    transition = build_transition_matrix(graph.adjacency).toarray()
    node_count = len(transition)
    scores = FirstPassageScorer(graph, 1e-10).score_words(neighbors)
    for word_index, word_node in enumerate(graph.word_nodes):
        is_transient = np.arange(node_count) != word_node
        system = np.eye(node_count - 1) - transition[is_transient][:, is_transient]
        passage_times = np.zeros(node_count)
        passage_times[is_transient] = np.linalg.solve(system, np.ones(node_count - 1))
        expected = np.average(passage_times, weights=graph.degrees) - passage_times[neighbors[:, 0]].mean(axis=1)
        np.testing.assert_allclose(scores[:, word_index], expected, atol=1e-5)
