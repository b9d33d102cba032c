from dataclasses import replace

import numpy as np
import pytest

from es_acg.analysis import get_analyzer
from es_acg.ranking.text_match import compute_text_scores
from es_acg.ranking.types import RankingInput
from tests.ranking.synthetic import (
    DOG_SIGNALS,
    build_candidates,
    build_term_matrix,
    compute_ranking,
    generate_candidates,
    get_top_subjects,
)


@pytest.mark.parametrize(
    ("query", "exact_text", "other_text"),
    [
        ("Dog", "Dog. Oil painting", "Sleeping dog. Oil painting"),
        ("Dog", "Dog. Oil painting", "Hunting scene. Oil painting, dog"),
        ("The Dog of Venice", "The Dog of Venice, 1890", "Venice dog, 1890"),
        ("1984.234.1", "Vase, 1984.234.1", "Bowl, 1984.1.234"),
    ],
)
def test_default_ranker_puts_exact_title_or_identifier_first(query, exact_text, other_text):
    candidates, subjects = generate_candidates([("vase", 4, exact_text), ("dog", 80, other_text)])
    assert get_top_subjects(compute_ranking(query, candidates, **DOG_SIGNALS), subjects, 4) == {"vase"}


@pytest.mark.parametrize("other_text", ["park, dog", "park"])
def test_default_ranker_does_not_pin_common_tag(other_text):
    candidates, _ = generate_candidates([("vase", 4, "dog, park"), ("dog", 80, other_text)])
    assert "exact match" not in compute_ranking("dog", candidates, **DOG_SIGNALS).parts


def test_text_hit_without_query_terms_gets_coverage_from_engine_score():
    candidates = build_candidates(np.eye(4), ["sofa", "couch", "settee", "chair"])
    candidates = replace(candidates, text_scores=np.array([4.0, 4, 1, 0]), text_hit_count=3)
    inputs = RankingInput("sofa", candidates, get_analyzer())
    coverage, _ = compute_text_scores(inputs, build_term_matrix(candidates.token_strings))
    assert coverage == pytest.approx([1, 1, 0.25, 0])
