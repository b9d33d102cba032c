from dataclasses import replace

import numpy as np
import pytest

from es_acg.analysis import get_analyzer
from es_acg.linalg import normalize_rows
from es_acg.ranking.collection_stats import ReferencePca
from es_acg.ranking.types import QueryVectors, RankingInput
from es_acg.ranking.vector_retrieval import build_probe_vector, select_relevant_candidates
from tests.ranking.synthetic import (
    compute_ranking,
    embed_query,
    embed_subject,
    fit_noise_statistics,
    generate_candidates,
    sort_rows,
)

REFERENCE_PCA = replace(
    ReferencePca.fit(np.array([embed_subject(f"subject {index}") for index in range(400)]), 96),
    random_text_direction=embed_subject("random text"),
)
STATISTICS = replace(fit_noise_statistics(), reference_pca=REFERENCE_PCA)


def select_subjects(query, query_subject, statistics=STATISTICS):
    """Return the subjects of the vector-only hits that pass the gate, in a collection of 20 images."""
    candidates, subjects = generate_candidates([("dog", 3, ""), ("random text", 2, ""), ("car", 15, "")])
    candidates = replace(candidates, token_strings=["1984 | 2", *[""] * 19], text_hit_count=1)
    inputs = RankingInput(query, candidates, get_analyzer(), statistics)
    is_kept = select_relevant_candidates(inputs, embed_query(query_subject))
    assert is_kept[0]
    return set(subjects[1:][is_kept[1:]])


@pytest.mark.parametrize("statistics", [STATISTICS, fit_noise_statistics(), None])
def test_gate_with_any_statistics_keeps_only_the_subject(statistics):
    assert select_subjects("dog", "dog", statistics) == {"dog"}


@pytest.mark.parametrize(
    ("query", "subject"), [("volcano", "volcano"), ("xqzv", "random text"), ("1984.2", "dog"), ("ZX99812", "dog")]
)
def test_gate_with_absent_subject_or_identifier_keeps_no_vector_hit(query, subject):
    assert select_subjects(query, subject) == set()


def test_probe_vector_is_none_for_random_text_and_without_embeddings():
    assert build_probe_vector(embed_query("random text"), STATISTICS, None) is None
    assert build_probe_vector(QueryVectors(), STATISTICS, None) is None


def test_probe_vector_includes_text_concept_and_example():
    query_vectors = embed_query("dog", concept=embed_subject("toy"), example=embed_subject("car"))
    probe = build_probe_vector(query_vectors, STATISTICS, None)
    assert min(probe @ embed_subject(subject) for subject in ("dog", "toy", "car")) > 0.4


def test_example_alone_is_the_probe_and_orders_by_cosine():
    candidates, _ = generate_candidates([("dog", 30, "dog"), ("car", 30, "car")])
    query_vectors = QueryVectors(example=3 * candidates.vectors[7])
    assert build_probe_vector(query_vectors, STATISTICS, None) == pytest.approx(candidates.vectors[7], abs=1e-6)
    ranking = compute_ranking("", replace(candidates, text_hit_count=0), query_vectors=query_vectors)
    assert (np.diff(candidates.vectors[sort_rows(ranking)] @ candidates.vectors[7]) < 1e-4).all()


@pytest.mark.parametrize(("option", "expected_rows"), [("excluded", range(10, 40)), ("example", range(10))])
def test_excluded_phrase_lowers_and_example_raises_its_images(option, expected_rows):
    candidates, _ = generate_candidates([("beach", 40, "")])
    people = embed_subject("people")
    vectors = normalize_rows(candidates.vectors + 0.7 * np.outer(np.arange(40) < 10, people))
    query_vectors = embed_query("beach", **{option: [people] if option == "excluded" else people})
    candidates = replace(candidates, vectors=vectors, text_hit_count=0)
    ranking = compute_ranking("beach", candidates, statistics=STATISTICS, query_vectors=query_vectors)
    assert set(sort_rows(ranking)[: len(expected_rows) // 2]) <= set(expected_rows)
