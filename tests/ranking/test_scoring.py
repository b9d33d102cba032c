import tracemalloc

import numpy as np
import pytest

from es_acg.ranking.options import DISTANCE_NAMES
from tests.ranking.synthetic import (
    DOG_SIGNALS,
    JAGUAR_GROUPS,
    compute_ranking,
    embed_query,
    fit_noise_statistics,
    generate_candidates,
    get_top_subjects,
    sort_rows,
)


@pytest.mark.parametrize("distance", DISTANCE_NAMES)
def test_like_ranks_that_candidate_first_and_its_subject_next(distance):
    candidates, subjects = generate_candidates([("cat", 60, "jungle"), ("car", 25, "car")])
    like_row = np.flatnonzero(subjects == "car")[-1]
    ranking = compute_ranking("jaguar", candidates, like_row=like_row, distance=distance)
    assert ranking.scores.argmax() == like_row
    assert get_top_subjects(ranking, subjects, 25) == {"car"}


def test_like_prefers_correlated_concept_to_uncorrelated_one():
    def add_shared_tag(word):
        return lambda row: f"{word}, {'bamboo' * (row % 2)}"

    groups = [("a", 30, add_shared_tag("giant")), ("b", 30, add_shared_tag("kungfu")), ("c", 30, "suv")]
    candidates, subjects = generate_candidates(groups)
    scores = compute_ranking("panda", candidates, like_row=np.flatnonzero(subjects == "a")[0]).scores
    assert scores[subjects == "b"].min() > scores[subjects == "c"].max()


def test_like_without_any_text_ranks_by_visual_distance():
    candidates, subjects = generate_candidates([("cat", 60, ""), ("car", 25, "")])
    ranking = compute_ranking("", candidates, like_row=np.flatnonzero(subjects == "car")[0])
    assert get_top_subjects(ranking, subjects, 25) == {"car"}


def test_text_weight_interpolates_toward_text_order():
    candidates, _ = generate_candidates(JAGUAR_GROUPS)
    correlations = []
    for text_weight in 0, 0.5, 1:
        scores = compute_ranking("jaguar", candidates, text_weight=text_weight).scores
        correlations.append(np.corrcoef(scores, -np.arange(len(candidates)))[0, 1])
    assert correlations[0] < correlations[1] < correlations[2] == pytest.approx(1)


def test_explain_score_names_main_reason_and_parts_sum_in_rank_order():
    candidates, _ = generate_candidates(JAGUAR_GROUPS)
    ranking = compute_ranking("jaguar", candidates, statistics=fit_noise_statistics(), query_vectors=embed_query("cat"))
    explanations = [ranking.explain_score(row) for row in sort_rows(ranking)]
    assert "matches the query better" in explanations[0].summary
    assert "Closest concepts: jungle" in explanations[0].summary
    assert "matches the query less" in explanations[-1].summary
    assert "Closest concepts: sports cars" in explanations[-1].summary
    assert (np.diff([sum(explanation.parts.values()) for explanation in explanations]) < 0.005).all()


@pytest.mark.parametrize(
    ("arguments", "max_megabytes"), [({}, 100), ({"like_row": 5}, 100), ({"ranker": "rwalk", "graph": "window"}, 250)]
)
def test_ranking_of_largest_window_allocates_no_square_matrix(arguments, max_megabytes):
    small_groups = [(f"s{group}", 160, f"dog, word{group}") for group in range(25)]
    candidates, subjects = generate_candidates([("dog", 6000, "dog"), *small_groups])
    tracemalloc.start()
    try:
        ranking = compute_ranking("dog", candidates, **DOG_SIGNALS, **arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_megabytes * 1e6
    assert len(get_top_subjects(ranking, subjects, 100)) == 1
