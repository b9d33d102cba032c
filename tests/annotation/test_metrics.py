import pytest
from scipy.sparse import csr_array

from es_acg.annotation.metrics import compute_tagging_metrics


def test_compute_tagging_metrics_matches_worked_example():
    predicted = csr_array([[1, 1, 0, 0], [1, 0, 0, 1]])
    expected = csr_array([[1, 0, 1, 0], [0, 0, 0, 1]])
    metrics = compute_tagging_metrics(predicted, expected)
    assert metrics.accuracy == (1 / 2 + 1) / 2
    assert metrics.normalized_score == pytest.approx((1 / 2 - 1 / 2 + 1 - 1 / 3) / 2)
    assert (metrics.precision, metrics.recall) == pytest.approx(((1 / 2 + 0 + 1) / 3, 2 / 3))
    assert (metrics.recalled_word_count, metrics.micro_precision) == (2, 0.5)
