import numpy as np
import pytest

from es_acg.annotation.dataset import build_incidence_matrix
from es_acg.annotation.graph import build_image_graph, build_word_edges, compute_ala_similarity, compute_ngd
from es_acg.annotation.neighbors import StandardizedNeighborIndex


def test_build_image_graph_links_neighbors_images_and_words():
    knn_graph = StandardizedNeighborIndex(np.array([[0.0], [1], [3], [10]]), 1).knn_graph
    graph = build_image_graph(knn_graph, np.array([0, 0, 1, 1]), build_incidence_matrix([[0], [0, 1]], 2), None)
    edges = {(int(source), int(target)) for source, target in zip(*graph.adjacency.nonzero(), strict=True)}
    expected = {(0, 1), (1, 2), (2, 3), (0, 4), (1, 4), (2, 5), (3, 5), (4, 6), (5, 6), (5, 7)}
    assert edges == expected | {edge[::-1] for edge in expected}


def test_compute_ala_similarity_matches_equation_3():
    similarity = compute_ala_similarity(build_incidence_matrix([[0, 1], [0, 1], [0], [2]], 3))
    first_profile = np.array([1, 2 / 3, 0])
    second_profile = np.array([2 / 3, 1, 0])
    assert similarity[0, 1] == pytest.approx(first_profile @ second_profile / (first_profile @ first_profile))
    assert build_word_edges(similarity, 2).toarray().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_compute_ngd_matches_definition_and_is_infinite_without_joint_hits():
    distances = compute_ngd(np.array([1000, 100, 100]), np.array(100), np.array([10, 100, 0]), 1e6)
    assert distances.tolist() == pytest.approx([(3 - 1) / (6 - 2), 0, np.inf])
