from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from es_acg.ranking.constraints import constrain_order
from tests.ranking.synthetic import DOG_SIGNALS, compute_ranking, generate_candidates, sort_rows


@given(st.lists(st.sampled_from([0, 1e-6, 0.05, 1, 7, 19, 20, 400, 1e9]), max_size=30), st.integers(0, 5), st.randoms())
def test_constrain_order_keeps_every_pair_with_twentyfold_scores(scores, vector_hit_count, random):
    text_scores = np.array(sorted(scores, reverse=True) + [0] * vector_hit_count, float)
    positions = np.array(random.sample(range(len(text_scores)), len(text_scores)), int)
    order = constrain_order(positions, text_scores, len(scores))
    assert sorted(order) == sorted(positions)
    ordered_scores = text_scores[order[order < len(scores)]]
    for rank, score in enumerate(ordered_scores):
        assert not ((ordered_scores[rank:] >= 20 * score) & (ordered_scores[rank:] > 0)).any()


def test_constrain_order_without_conflict_changes_nothing():
    assert constrain_order(np.array([3, 2, 0, 1]), np.array([19.0, 5, 1, 0]), 3).tolist() == [3, 2, 0, 1]


def test_default_ranker_raises_pinned_hit_above_vector_hits_and_lowers_demoted_hit():
    candidates, subjects = generate_candidates([("dog", 40, "dog"), ("car", 20, "dog")])
    pinned_row, demoted_row = np.flatnonzero(subjects == "car")[0], np.flatnonzero(subjects == "dog")[0]
    text_scores = (np.arange(60) < 30).astype(float)
    text_scores[[pinned_row, demoted_row]] = 10_000, 0
    ranking = compute_ranking("dog", replace(candidates, text_scores=text_scores, text_hit_count=30), **DOG_SIGNALS)
    rows = sort_rows(ranking)
    assert rows[0] == pinned_row
    assert rows[rows < 30][-1] == demoted_row
    assert "text score is far above" in ranking.explain_score(pinned_row).summary
