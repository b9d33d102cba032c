from dataclasses import replace

import numpy as np
import pytest

from es_acg.analysis import get_analyzer
from es_acg.linalg import PcaModel
from es_acg.ranking.collection_stats import CollectionStatistics, ReferencePca
from tests.ranking.synthetic import (
    DIMENSIONS,
    DOG_GROUPS,
    DOG_SIGNALS,
    build_candidates,
    compute_ranking,
    embed_query,
    embed_subject,
    fit_noise_statistics,
    generate_candidates,
    get_top_subjects,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

parametrize_missing_signals = pytest.mark.parametrize(
    "missing_signals", [(), ("statistics",), ("query_vectors",), ("statistics", "query_vectors")], ids=str
)


@parametrize_missing_signals
@pytest.mark.parametrize("text", ["dog, puppy", ""])
def test_default_ranker_with_identical_images_keeps_text_order(missing_signals, text):
    candidates = build_candidates(np.tile(embed_subject("dog"), (37, 1)), [text] * 37)
    ranking = compute_ranking("dog", candidates, **DOG_SIGNALS | dict.fromkeys(missing_signals))
    assert (np.diff(ranking.scores) <= 0).all()


@parametrize_missing_signals
@pytest.mark.parametrize("has_text", [True, False])
def test_default_ranker_with_any_signals_ranks_subject_first(missing_signals, has_text):
    candidates, subjects = generate_candidates(DOG_GROUPS)
    if not has_text:
        candidates = replace(candidates, token_strings=[""] * len(candidates))
    ranking = compute_ranking("dog", candidates, **DOG_SIGNALS | dict.fromkeys(missing_signals))
    assert get_top_subjects(ranking, subjects, 55) == {"dog"}


def test_default_ranker_with_mostly_irrelevant_candidates_follows_text_encoder():
    candidates, subjects = generate_candidates([("dog", 20, "dog"), ("sausage", 80, "dog")])
    assert get_top_subjects(compute_ranking("dog", candidates, **DOG_SIGNALS), subjects, 20) == {"dog"}


def test_default_ranker_with_word_unknown_to_encoder_follows_feedback():
    candidates, subjects = generate_candidates(DOG_GROUPS)
    reference_vectors = np.array([embed_subject(f"subject {position}") for position in range(400)])
    statistics = replace(fit_noise_statistics(), reference_pca=ReferencePca.fit(reference_vectors, DIMENSIONS))
    ranking = compute_ranking("rex", candidates, statistics=statistics, query_vectors=embed_query("rex"))
    assert get_top_subjects(ranking, subjects, 55) == {"dog"}


def test_default_ranker_with_incoherent_candidates_and_no_encoder_follows_text_order():
    candidates, _ = generate_candidates([(None, 600, "lot")])
    ranking = compute_ranking("lot", candidates, statistics=fit_noise_statistics(5000))
    assert np.corrcoef(ranking.scores, -np.arange(600))[0, 1] > 0.6


def test_default_ranker_with_whole_collection_as_candidates_ranks_subject_first():
    candidates, subjects = generate_candidates(DOG_GROUPS)
    statistics = CollectionStatistics.fit(candidates.vectors, candidates.token_strings, get_analyzer())
    assert get_top_subjects(compute_ranking("dog", candidates, statistics=statistics), subjects, 55) == {"dog"}


def test_default_ranker_with_similar_images_prefers_those_with_all_query_terms():
    candidates, _ = generate_candidates([("dog", 10, "dog, rex"), ("dog", 60, "dog")])
    scores = compute_ranking("rex dog", candidates, **DOG_SIGNALS).scores
    has_all_terms = np.array(candidates.token_strings) == "dog | rex"
    assert np.median(scores[has_all_terms]) > np.quantile(scores[~has_all_terms], 0.9)


@pytest.mark.parametrize("dimensions", [2, 384, 1536])
def test_default_ranker_with_any_dimensions_prefers_subject(dimensions):
    candidates, subjects = generate_candidates(DOG_GROUPS, dimensions=dimensions)
    image_pca = PcaModel(np.zeros(dimensions), np.eye(dimensions)[:1], np.ones(1) / dimensions, 1)
    scores = compute_ranking("dog", candidates, statistics=CollectionStatistics(400, image_pca)).scores
    assert scores[subjects == "dog"].mean() > scores[subjects != "dog"].mean()
