from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import PredefinedSplit
from sklearn.svm import SVC

from es_acg.analysis import get_analyzer
from es_acg.ranking.features import extract_candidate_features
from es_acg.ranking.graph.svm import (
    couple_probabilities,
    fit_sigmoids,
    predict_class_probabilities,
    select_anchor_terms,
)
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.scoring import rank_candidates
from es_acg.ranking.types import RankingInput
from tests.ranking.synthetic import PANDA_GROUPS, generate_candidates

pytestmark = pytest.mark.filterwarnings("error")


def generate_classes(class_sizes, seed=0):
    """Return overlapping samples, their labels, and vectors to classify."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    samples = random.normal(size=(len(class_sizes), 8))[labels] + random.normal(size=(len(labels), 8))
    return samples, labels, 1.5 * random.normal(size=(150, 8))


def couple_by_optimizer(pair_probabilities, class_count):
    """Minimize the objective of Wu, Lin and Weng's second method numerically, for one row."""

    def compute_loss(probabilities):
        pairs = zip(combinations(range(class_count), 2), pair_probabilities, strict=True)
        return sum(((1 - value) * probabilities[i] - value * probabilities[j]) ** 2 for (i, j), value in pairs)

    sum_to_one = {"type": "eq", "fun": lambda probabilities: probabilities.sum() - 1}
    return minimize(compute_loss, np.ones(class_count) / class_count, constraints=sum_to_one, tol=1e-14).x


def test_select_anchor_terms_matches_algorithm_1():
    random = np.random.default_rng(0)

    def generate_text(_):
        return " ".join(["panda", *(f"w{word_id}" for word_id in random.zipf(1.3, 8) % 40)])

    candidates, _ = generate_candidates([(None, 60, generate_text)])
    features = extract_candidate_features(RankingInput("panda", candidates, get_analyzer()))
    expected_votes = Counter()
    for row, distances in enumerate(cdist(candidates.vectors, candidates.vectors)):
        neighbors = [neighbor for neighbor in np.argsort(distances) if neighbor != row][:15]
        counts = Counter(word for neighbor in neighbors for word in candidates.token_strings[neighbor].split())
        del counts["panda"]
        top_words = sorted(counts, key=lambda word: (-counts[word], features.terms.term_ids[word]))[:3]
        for position, word in enumerate(top_words):
            expected_votes[word] += 3 - position
    terms = select_anchor_terms(features, 25)
    assert [expected_votes[term.word] for term in terms] == sorted(expected_votes.values(), reverse=True)[:25]
    assert len(terms) > 3


def test_select_anchor_terms_with_many_anchors_bounds_total_sample_count():
    candidates, _ = generate_candidates([(f"s{group}", 16, f"word{group}") for group in range(50)])
    features = extract_candidate_features(RankingInput("any", candidates, get_analyzer()))
    assert {term.max_hit_count for term in select_anchor_terms(features, 25)} == {300}
    assert {term.max_hit_count for term in select_anchor_terms(features, 50)} == {150}


def test_paper_graph_trains_on_second_round_hits_and_drops_terms_without_any():
    candidates, subjects = generate_candidates(PANDA_GROUPS)
    inputs = RankingInput("panda", candidates, get_analyzer())
    anchor_hits = {}
    for term in select_anchor_terms(extract_candidate_features(inputs), 25):
        hits, _ = generate_candidates([("bear" if term.word == "suv" else "car", 20, term.word)])
        anchor_hits[term] = hits.select_rows(np.arange(0 if term.word == "road" else 20))
    ranking = rank_candidates(inputs, RankingOptions("kernel-topn"), anchor_hits=anchor_hits)
    words = [concept.word for concept in ranking.concepts]
    assert sorted(words) == ["bamboo", "giant", "kungfu", "suv"]
    assert ranking.projections.sum(axis=1) == pytest.approx(1)
    assert set(ranking.projections[subjects == "bear"].argmax(axis=1)) == {words.index("suv")}


@pytest.mark.parametrize("class_sizes", [(40, 25), (40, 25, 60, 15)])
def test_predict_class_probabilities_matches_separately_calibrated_pairs(class_sizes):
    samples, labels, vectors = generate_classes(class_sizes)
    scale = np.sqrt(samples.var(axis=0).sum())
    folds = np.arange(len(labels)) % 5
    pair_probabilities = []
    for pair in combinations(range(len(class_sizes)), 2):
        is_in_pair = np.isin(labels, pair)
        classifier = CalibratedClassifierCV(SVC(kernel="linear"), cv=PredefinedSplit(folds[is_in_pair]), ensemble=False)
        classifier.fit(samples[is_in_pair] / scale, labels[is_in_pair])
        pair_probabilities.append(classifier.predict_proba(vectors / scale)[:, 0])
    expected = [couple_by_optimizer(row, len(class_sizes)) for row in np.transpose(pair_probabilities)]
    assert predict_class_probabilities(samples, labels, vectors) == pytest.approx(np.array(expected), abs=0.01)


@pytest.mark.parametrize("class_sizes", [(1, 1), (1, 300), (1,) * 30, (1, 2) * 15, (2,) * 30])
@pytest.mark.parametrize("sample_scale", [1, 0], ids=["distinct", "identical"])
def test_predict_class_probabilities_with_tiny_classes_returns_distributions(class_sizes, sample_scale):
    samples, labels, vectors = generate_classes(class_sizes)
    probabilities = predict_class_probabilities(sample_scale * samples, labels, vectors)
    assert probabilities.shape == (len(vectors), len(class_sizes))
    assert (probabilities >= 0).all()
    assert probabilities.sum(axis=1) == pytest.approx(1)


def test_predict_class_probabilities_leaves_global_random_state_unchanged():
    state = np.random.get_state(legacy=False)["state"]
    predict_class_probabilities(*generate_classes((10, 10)))
    np.testing.assert_equal(np.random.get_state(legacy=False)["state"], state)


@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 300), st.floats(0, 3), st.floats(0.01, 2))
def test_fit_sigmoids_matches_numerical_optimum(seed, positive_count, negative_count, margin, noise):
    is_positive = np.arange(positive_count + negative_count) < positive_count
    decisions = np.random.default_rng(seed).normal(np.where(is_positive, margin, -margin), noise)
    targets = np.where(is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))

    def compute_loss(parameters):
        logits = parameters[0] * decisions + parameters[1]
        return (np.logaddexp(0, logits) - targets * logits).sum() + 5e-5 * parameters @ parameters

    expected_slope, expected_intercept = minimize(compute_loss, np.zeros(2), tol=1e-9).x
    slopes, intercepts = fit_sigmoids(np.zeros(len(decisions), int), decisions, is_positive)
    expected = expit(expected_slope * decisions + expected_intercept)
    assert expit(slopes * decisions + intercepts) == pytest.approx(expected, abs=1e-3)


def test_couple_probabilities_with_consistent_pairs_recovers_distribution():
    expected = np.random.default_rng(0).dirichlet(np.ones(6), 10)
    pairs = [expected[:, i] / (expected[:, i] + expected[:, j]) for i, j in combinations(range(6), 2)]
    assert couple_probabilities(np.transpose(pairs), 6) == pytest.approx(expected)
