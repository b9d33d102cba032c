import numpy as np
import pytest

from es_acg.annotation.dataset import normalize_to_fixed_point
from es_acg.annotation.neighbors import MAX_PROBE_COUNT, NeighborIndex


@pytest.fixture(scope="module")
def clustered_vectors():
    random = np.random.default_rng(0)
    centroids = random.normal(size=(150, 24))
    return normalize_to_fixed_point(centroids[random.integers(150, size=12_300)] + random.normal(size=(12_300, 24)) / 2)


def test_approximate_search_on_clusters_reaches_95_percent_recall(clustered_vectors):
    queries, vectors = np.split(clustered_vectors, [300])
    index = NeighborIndex(vectors, 32, max_exact_size=1000)
    assert index.probe_count > 0
    true_neighbors = np.argsort(-queries @ vectors.T)[:, :32]
    recalls = [np.isin(*rows).mean() for rows in zip(index.find_neighbors(queries), true_neighbors, strict=True)]
    assert np.mean(recalls) >= 0.95


@pytest.mark.parametrize("max_exact_size", [1000, 100_000])
def test_find_neighbors_with_duplicate_vectors_is_independent_of_batch(clustered_vectors, max_exact_size):
    queries, vectors = np.split(clustered_vectors, [50])
    index = NeighborIndex(np.vstack([vectors[:6000]] * 2), 31, max_exact_size)
    single_results = [index.find_neighbors(query[None])[0] for query in queries]
    np.testing.assert_array_equal(index.find_neighbors(queries), single_results)


def test_approximate_search_on_noise_scans_bounded_number_of_lists():
    vectors = normalize_to_fixed_point(np.random.default_rng(0).normal(size=(60_000, 64)))
    index = NeighborIndex(vectors, 32)
    assert 0 < index.probe_count <= MAX_PROBE_COUNT
    assert (index.find_neighbors(vectors[:100])[:, 0] == np.arange(100)).mean() > 0.95
