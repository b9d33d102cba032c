"""The properties that every registered ranker must have."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from es_acg.analysis import get_analyzer
from es_acg.errors import InvalidRequestError
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.options import DISTANCE_NAMES, GRAPH_NAMES, RankingOptions
from es_acg.ranking.rankers.base import RANKERS, PromptStyle
from es_acg.ranking.scoring import DEFAULT_WEIGHTS
from es_acg.ranking.types import RankingInput
from tests.ranking.synthetic import (
    DIMENSIONS,
    DOG_GROUPS,
    DOG_SIGNALS,
    JAGUAR_GROUPS,
    build_candidates,
    compute_ranking,
    embed_query,
    embed_subject,
    generate_candidates,
    get_top_subjects,
    sort_rows,
)

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("ranker", RANKERS)]

TEXTS = ["", "dog", "dog, puppy", "golden retriever on a beach", "一只大熊猫在吃竹子", "2008 | 🐼 ||", "Ünï AND -x*"]


@given(
    images=st.lists(st.tuples(st.integers(0, 5), st.sampled_from(TEXTS)), max_size=40),
    query=st.sampled_from(TEXTS),
    distance=st.sampled_from(DISTANCE_NAMES),
    graph=st.sampled_from(GRAPH_NAMES),
    has_statistics=st.booleans(),
)
def test_ranker_on_any_window_returns_repeatable_scores_in_unit_interval(
    ranker, images, query, distance, graph, has_statistics
):
    vectors = np.array([embed_subject(str(subject)) for subject, _ in images]).reshape(-1, DIMENSIONS)
    candidates = build_candidates(vectors, [text for _, text in images])
    arguments = DOG_SIGNALS | {"ranker": ranker, "distance": distance, "graph": graph}
    if not has_statistics:
        arguments["statistics"] = None
    scores = compute_ranking(query, candidates, **arguments).scores
    assert scores.shape == (len(images),)
    assert ((scores > 0) & (scores <= 1)).all()
    assert scores.tolist() == compute_ranking(query, candidates, **arguments).scores.tolist()


def test_ranker_uses_graph_only_if_spec_declares_it(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    inputs = RankingInput("dog", candidates, get_analyzer())
    context = ScoringContext(inputs, RankingOptions(ranker), DOG_SIGNALS["query_vectors"], None, None, DEFAULT_WEIGHTS)
    parts = RANKERS[ranker].ranker.score_candidates(context)
    assert {values.shape for values in parts.values()} == {(len(candidates),)}
    assert ("graph" in vars(context)) == RANKERS[ranker].needs_graph


def test_ranker_without_text_encoder_fails_only_if_it_needs_label_prompt(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    if RANKERS[ranker].prompt_style is PromptStyle.LABEL:
        with pytest.raises(InvalidRequestError, match=f"{ranker} needs a text encoder"):
            compute_ranking("dog", candidates, ranker=ranker)
    else:
        assert np.ptp(compute_ranking("dog", candidates, ranker=ranker).scores) > 0


def test_ranker_with_scaled_vectors_returns_same_scores(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    scaled = replace(candidates, vectors=candidates.vectors * np.arange(1, len(candidates) + 1)[:, None])
    expected = compute_ranking("dog", candidates, ranker=ranker, **DOG_SIGNALS).scores
    assert compute_ranking("dog", scaled, ranker=ranker, **DOG_SIGNALS).scores == pytest.approx(expected, abs=1e-3)


def test_ranker_does_not_modify_its_input(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    expected = candidates.vectors.copy()
    compute_ranking("dog", candidates, ranker=ranker, concept="puppy", like_row=3, **DOG_SIGNALS)
    assert (candidates.vectors == expected).all()


def test_ranker_with_full_text_weight_returns_text_order(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    ranking = compute_ranking("dog", candidates, ranker=ranker, text_weight=1, **DOG_SIGNALS)
    assert sort_rows(ranking).tolist() == list(range(len(candidates)))


@pytest.mark.parametrize("text_hit_count", [0, 1, 30])
def test_ranker_with_vector_only_hits_returns_scores_in_unit_interval(ranker, text_hit_count):
    candidates, _ = generate_candidates(DOG_GROUPS)
    text_scores = np.maximum(text_hit_count - np.arange(len(candidates)), 0.0)
    candidates = replace(candidates, text_scores=text_scores, text_hit_count=text_hit_count)
    scores = compute_ranking("dog", candidates, ranker=ranker, **DOG_SIGNALS).scores
    assert ((scores > 0) & (scores <= 1)).all()


def test_ranker_with_like_ranks_that_candidate_first(ranker):
    candidates, _ = generate_candidates(DOG_GROUPS)
    assert compute_ranking("dog", candidates, ranker=ranker, like_row=90, **DOG_SIGNALS).scores.argmax() == 90


def test_ranker_with_concept_ranks_its_images_first(ranker):
    candidates, subjects = generate_candidates(JAGUAR_GROUPS)
    query_vectors = embed_query("cat", concept=embed_subject("car"))
    ranking = compute_ranking("jaguar", candidates, ranker=ranker, concept="sports car", query_vectors=query_vectors)
    assert get_top_subjects(ranking, subjects, 25) == {"car"}
