import numpy as np
import pytest

from es_acg.annotation.dataset import select_top_k


@pytest.mark.parametrize(("column_count", "k"), [(3, 5), (40, 5), (256, 16), (1003, 3), (5000, 16)])
def test_select_top_k_with_tied_scores_matches_full_sort_in_any_batch(column_count, k):
    scores = np.random.default_rng(0).integers(200, size=(20, column_count)).astype(np.float32)
    columns = select_top_k(scores, k)
    assert np.diff(np.sort(columns)).all()
    np.testing.assert_array_equal(np.sort(np.take_along_axis(scores, columns)), np.sort(scores)[:, -k:])
    np.testing.assert_array_equal(columns[7:8], select_top_k(scores[7:8], k))
