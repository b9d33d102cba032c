import base64

import numpy as np
import pytest

from es_acg.errors import IndexMismatchError
from es_acg.linalg import PcaModel
from es_acg.ranking.collection_stats import SHRINKAGE, CollectionStatistics, WhitenedSimilarity


def encode_float16(values):
    return base64.b64encode(np.array(values, "<f2").tobytes()).decode()


STORED_PCA = {
    "total_variance": 0.75,
    "mean": encode_float16([0.5, -0.25]),
    "axes": encode_float16([0, 1]),
    "variances": encode_float16([0.5]),
}
STORED_STATISTICS = {"version": 1, "size": 40, **STORED_PCA, "blank": ["canon", "nikon"], "subjects": STORED_PCA}


def test_statistics_round_trip_keeps_stored_form():
    statistics = CollectionStatistics.from_json(STORED_STATISTICS)
    assert statistics.sample_size == 40
    assert statistics.non_visual_terms == {"canon", "nikon"}
    assert statistics.image_pca.mean.tolist() == [0.5, -0.25]
    assert statistics.reference_pca.components.tolist() == [[0, 1]]
    assert statistics.to_json() == STORED_STATISTICS


def test_statistics_of_newer_version_are_rejected():
    with pytest.raises(IndexMismatchError, match=r"version 2.*Upgrade es-acg"):
        CollectionStatistics.from_json(STORED_STATISTICS | {"version": 2})


def test_whitened_similarity_matches_explicit_whitening():
    random = np.random.default_rng(0)
    collection = random.standard_normal((300, 10)) * np.arange(1, 11) ** 2
    weights = random.random(8)
    vectors = random.standard_normal((8, 10)) * 30
    covariance = np.cov(collection.T, bias=True)
    metric = np.linalg.inv(covariance + SHRINKAGE * np.trace(covariance) / 10 * np.eye(10))
    centered = vectors - collection.mean(axis=0)
    other_weights = weights * (1 - np.eye(8))
    expected = (centered @ metric @ centered.T * other_weights).sum(axis=1) / other_weights.sum(axis=1)
    expected /= (centered @ metric @ (collection - collection.mean(axis=0)).T).std(axis=1)
    similarity = WhitenedSimilarity(vectors, PcaModel.fit(collection, 10))
    assert similarity.compute_group_similarity(weights) == pytest.approx(expected, abs=1e-4)


def test_pca_with_high_dimensional_vectors_matches_exact_svd():
    vectors = np.random.default_rng(0).normal(size=(1500, 1200)) / np.sqrt(np.arange(1, 1201))
    pca = PcaModel.fit(vectors.astype(np.float32), 48)
    _, singular_values, components = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    assert pca.variances == pytest.approx(singular_values[:48] ** 2 / 1500, rel=1e-3)
    assert np.linalg.norm(pca.components @ components[:48].T, axis=1).min() > 0.999
