import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import eye_array

from es_acg.annotation.solvers import build_transition_matrix, compute_expected_visits, solve_laplacian_system
from tests.annotation.graphs import generate_graph


@given(st.integers(0, 1000), st.floats(0.05, 0.95), st.integers(1, 3), st.booleans())
def test_both_solvers_return_distributions_that_sum_to_one(
    seed, restart_probability, features_per_image, has_word_edges
):
    graph, _ = generate_graph(seed, features_per_image, has_word_edges, image_count=12)
    damping = 1 - restart_probability
    solution = restart_probability * solve_laplacian_system(graph, damping, np.diag(graph.degrees), 1e-10)
    assert solution.min() > -1e-9
    np.testing.assert_allclose(solution.sum(axis=1), 1, atol=1e-7)

    starts = eye_array(graph.adjacency.shape[0], format="csr")
    visits = compute_expected_visits(damping * build_transition_matrix(graph.adjacency), starts, 1e-7)
    np.testing.assert_allclose(restart_probability * visits.sum(axis=1), 1, atol=1e-3)
