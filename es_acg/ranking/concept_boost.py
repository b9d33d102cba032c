"""The `concept` option, which narrows a query to one of its senses."""

import numpy as np

from es_acg.errors import InvalidRequestError
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.initial_scores import MIN_PROMPT_WEIGHT
from es_acg.ranking.normalization import compute_z_scores, sum_parts
from es_acg.ranking.types import ScoreParts

# The weight that the ranker's own score keeps.
_RELEVANCE_WEIGHT = 0.25
_WORD_MATCH_WEIGHT = 0.5
# With this many candidates that have the concept's word, the similarity to them gets half of its full weight.
_HALF_WEIGHT_MEMBER_COUNT = 5


def boost_concept(concept: str, ranker_parts: ScoreParts, context: ScoringContext) -> ScoreParts:
    """Return score parts that favor the images of `concept`, including those whose text lacks the word.

    The visual part is the similarity to the candidates that have the word, minus the similarity to all candidates.

    Args:
        concept: A word or phrase.
        ranker_parts: The ranker's own parts, which become the one part `relevance`.
        context: Its query vectors include that of `concept`, if there is a text encoder.

    Raises:
        InvalidRequestError: No candidate has the word, and there is no text encoder.
    """
    features = context.features
    concept_vector = context.query_vectors.concept
    membership = features.terms.match_stems(context.inputs.analyzer.extract_terms(concept)).astype(np.float64)
    if concept_vector is None and not membership.any():
        raise InvalidRequestError(
            f"No hit has the word {concept!r}, and these vectors have no text encoder. "
            "Set concept to one of the query's concepts."
        )
    parts: ScoreParts = {
        "relevance": _RELEVANCE_WEIGHT * compute_z_scores(sum_parts(ranker_parts)),
        "concept word": _WORD_MATCH_WEIGHT * membership,
    }
    if concept_vector is not None:
        concept_scores = features.query_normalizer.score_prompt(concept_vector)
        prompt_weight = max(concept_scores.encoder_confidence, MIN_PROMPT_WEIGHT) if membership.any() else 1
        parts["concept"] = prompt_weight * compute_z_scores(concept_scores.scores)
        membership = membership * (1 + np.tanh(parts["concept"])) / 2
    if membership.any():
        member_similarity = features.image_similarity.compute_group_similarity(membership)
        mean_similarity = features.image_similarity.compute_group_similarity(np.ones(len(membership)))
        visual_weight = membership.sum() / (membership.sum() + _HALF_WEIGHT_MEMBER_COUNT)
        parts["concept pictures"] = visual_weight * compute_z_scores(member_similarity - mean_similarity)
    return parts
