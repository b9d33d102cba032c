import numpy as np
from scipy.spatial.distance import cdist

from es_acg.ranking.distances import build_manhattan_distance, build_text_distance, build_visual_distance
from tests.ranking.synthetic import build_term_matrix


def test_vector_distances_match_scipy():
    points = np.random.default_rng(0).random((3000, 7), np.float32)
    rows = np.arange(5, 3000, 40)
    assert np.allclose(build_manhattan_distance(points)(rows), cdist(points, points[rows], "cityblock"), atol=1e-4)
    assert np.allclose(build_visual_distance(points)(rows), cdist(points, points[rows]), atol=1e-3)


def test_text_distance_falls_with_shared_terms_and_is_maximal_without_text():
    distances = build_text_distance(build_term_matrix(["dog beach", "dogs beaches", "dog car", "", ""]))(np.arange(5))
    assert distances[0, 1] == 0 < distances[0, 2] < distances[3, 4] == distances[0, 3]
