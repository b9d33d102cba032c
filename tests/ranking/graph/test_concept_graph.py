from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from es_acg.ranking.distances import build_manhattan_distance
from es_acg.ranking.graph.concept_graph import (
    ConceptGraph,
    compute_correlation,
    diffuse_projections,
    extract_passage_terms,
)
from es_acg.ranking.options import GRAPH_NAMES
from tests.ranking.synthetic import PANDA_GROUPS, build_term_matrix, compute_ranking, generate_candidates


def compute_acg_distances(projections, correlation, damping=0.5):
    points = ConceptGraph([], projections, correlation, projections).compute_diffused_points(damping)
    return build_manhattan_distance(points)(np.arange(len(points)))


def generate_graph(seed, concept_count):
    random = np.random.default_rng(seed)
    projections = random.dirichlet(np.ones(concept_count + 1) / 3, 20)[:, :-1]
    return projections, cosine_similarity(random.random((concept_count, 5)) ** 4)


def test_acg_distance_between_correlated_concepts_is_smaller():
    correlation = np.array([[1, 0.8, 0.1], [0.8, 1, 0.1], [0.1, 0.1, 1]])
    distances = compute_acg_distances(np.eye(3), correlation)
    assert distances[0, 1] < distances[0, 2]


def test_diffuse_projections_matches_series_of_equation_1():
    projections, correlation = generate_graph(0, 6)
    transition = correlation @ np.diag(1 / correlation.sum(axis=0))
    expected = sum(0.7**step * np.linalg.matrix_power(transition, step) @ projections.T for step in range(100))
    assert diffuse_projections(projections, correlation, 0.7) == pytest.approx(expected.T)


def test_acg_distance_matches_equation_2():
    projections, correlation = generate_graph(1, 6)
    projections /= projections.sum(axis=1, keepdims=True)
    transition = correlation / correlation.sum(axis=0)
    difference = np.linalg.solve(np.eye(6) - 0.5 * transition, projections[3] - projections[8])
    assert compute_acg_distances(projections, correlation)[3, 8] == pytest.approx(np.abs(difference).sum(), abs=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 30), st.floats(0, 0.95))
def test_acg_distance_on_random_graph_is_a_metric(seed, concept_count, damping):
    distances = compute_acg_distances(*generate_graph(seed, concept_count), damping)
    assert (distances == distances.T).all()
    assert (distances.diagonal() == 0).all()
    assert (distances[:, None, :] <= distances[:, :, None] + distances[None] + 1e-4).all()


def test_compute_correlation_matches_cosine_of_tf_idf_vectors():
    passages = build_term_matrix(["bamboo zoo", "bamboo china", "zoo china", "road china", "road"])
    term_counts = np.array([[2, 1, 1, 0], [0, 1, 1, 0], [0, 0, 1, 2]])
    expected = cosine_similarity(term_counts * np.log(5 / np.array([2, 2, 3, 2])))
    membership = np.eye(3)[[0, 0, 1, 2, 2]]
    assert compute_correlation(membership, extract_passage_terms(passages, 100)) == pytest.approx(expected)


@pytest.mark.parametrize("graph", GRAPH_NAMES)
def test_edges_with_snippets_use_them_instead_of_the_text(graph):
    candidates, subjects = generate_candidates([("bear", 30, "giant"), ("film", 30, "kungfu"), ("car", 30, "suv")])
    snippets = ["engine wheels" if subject == "car" else "bamboo china" for subject in subjects]
    assert not compute_ranking("panda", candidates, graph=graph).edges
    [edge] = compute_ranking("panda", replace(candidates, snippets=snippets), graph=graph).edges
    assert {edge.source, edge.target} == {"giant", "kungfu"}


def test_projections_of_image_unlike_every_anchor_sum_to_less_than_half():
    candidates, subjects = generate_candidates([*PANDA_GROUPS, (None, 30, "panda")])
    projection_sums = compute_ranking("panda", candidates).projections.sum(axis=1)
    assert np.median(projection_sums[np.equal(subjects, None)]) < 0.5 < projection_sums[subjects == "car"].min()
