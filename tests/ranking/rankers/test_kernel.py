import numpy as np
import pytest

from es_acg.ranking.options import DISTANCE_NAMES
from es_acg.ranking.rankers.kernel import score_random_walk
from tests.ranking.synthetic import DOG_GROUPS, compute_ranking, generate_candidates, sort_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("distance", DISTANCE_NAMES)
@pytest.mark.parametrize("ranker", ["rwalk", "kernel-topn", "kernel-bvls", "ib"])
def test_kernel_ranker_with_any_distance_promotes_largest_cluster(ranker, distance):
    small_groups = [(f"s{group}", 8, f"dog, word{group}") for group in range(5)]
    candidates, subjects = generate_candidates([("dog", 60, "dog, puppy"), *small_groups])
    rows = sort_rows(compute_ranking("dog", candidates, ranker=ranker, distance=distance))
    assert (subjects[rows[:20]] == "dog").sum() >= 16 > (subjects[:20] == "dog").sum()


def test_bayesian_ranker_improves_on_text_order():
    candidates, subjects = generate_candidates(DOG_GROUPS)
    rows = sort_rows(compute_ranking("dog", candidates, ranker="bayesian", distance="visual"))
    assert (subjects[rows[:50]] == "dog").sum() > (subjects[:50] == "dog").sum()


def test_score_random_walk_matches_power_iteration():
    kernel = np.random.default_rng(0).random((12, 12))
    kernel += kernel.T
    restart = 1 - np.arange(12) / 12
    expected = restart
    for _ in range(200):
        expected = 0.8 * (kernel / kernel.sum(axis=1, keepdims=True)).T @ expected + 0.2 * restart
    assert score_random_walk(kernel) == pytest.approx(expected)
