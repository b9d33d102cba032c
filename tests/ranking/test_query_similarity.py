import numpy as np
import pytest

from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.ranking.collection_stats import ReferencePca
from es_acg.ranking.query_similarity import QueryScoreNormalizer, load_bundled_reference_pca, load_reference_subjects


def test_score_prompt_returns_z_score_among_reference_prompts():
    vectors = np.random.default_rng(0).standard_normal((210, 20)) + 1
    reference_vectors, image_vectors, (prompt_vector,) = np.split(vectors, [200, 209])
    reference_scores = image_vectors @ reference_vectors.T
    expected = (image_vectors @ prompt_vector - reference_scores.mean(axis=1)) / reference_scores.std(axis=1)
    normalizer = QueryScoreNormalizer(image_vectors, ReferencePca.fit(reference_vectors, 20), None)
    assert normalizer.score_prompt(prompt_vector).scores == pytest.approx(expected)


def test_bundled_references_exist_only_for_default_model():
    assert "airplane" in load_reference_subjects()
    assert load_bundled_reference_pca(DEFAULT_MODEL).components.shape == (48, 768)
    assert load_bundled_reference_pca(DEFAULT_MODEL).random_text_direction.shape == (768,)
    assert load_bundled_reference_pca("another/model") is None
