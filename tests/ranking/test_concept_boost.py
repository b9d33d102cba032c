import numpy as np
import pytest

from es_acg.encoders.registry import get_model_spec
from es_acg.errors import InvalidRequestError
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.prompts import build_prompts
from tests.ranking.synthetic import (
    JAGUAR_GROUPS,
    compute_ranking,
    embed_subject,
    fit_noise_statistics,
    generate_candidates,
    get_top_subjects,
)


@pytest.mark.parametrize("ranker", ["default", "text", "kernel-topn"])
def test_concept_without_encoder_promotes_similar_images_that_lack_the_word(ranker):
    candidates, subjects = generate_candidates(JAGUAR_GROUPS)
    statistics = fit_noise_statistics()
    ranking = compute_ranking("jaguar", candidates, statistics=statistics, concept="Sports Car", ranker=ranker)
    assert get_top_subjects(ranking, subjects, 25) == {"car"}


@pytest.mark.parametrize("query", ["jaguar", ""])
def test_concept_that_no_candidate_has_is_matched_by_text_encoder(query):
    candidates, subjects = generate_candidates(JAGUAR_GROUPS)
    prompts = build_prompts(get_model_spec(None), query, RankingOptions(concept="vehicle"))
    embeddings = np.array([embed_subject("car" if "vehicle" in prompt else "cat") for prompt in prompts.texts])
    ranking = compute_ranking(query, candidates, query_vectors=prompts.build_vectors(embeddings), concept="vehicle")
    assert get_top_subjects(ranking, subjects, 25) == {"car"}


@pytest.mark.parametrize("concept", ["vehicle", "the"])
def test_concept_that_no_candidate_has_without_encoder_is_rejected(concept):
    candidates, _ = generate_candidates(JAGUAR_GROUPS)
    with pytest.raises(InvalidRequestError, match=f"No hit has the word '{concept}'"):
        compute_ranking("jaguar", candidates, concept=concept)
