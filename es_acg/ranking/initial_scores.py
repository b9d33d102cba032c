"""The scores that precede the concept graph: text-image similarity, term matches and pseudo-relevance feedback."""

from dataclasses import dataclass

import numpy as np

from es_acg.linalg import Mask, Matrix, Vector
from es_acg.ranking.coherence import sample_rows_evenly
from es_acg.ranking.collection_stats import CollectionStatistics, WhitenedSimilarity
from es_acg.ranking.features import CandidateFeatures
from es_acg.ranking.normalization import compute_text_order_scores, compute_z_scores, sum_parts
from es_acg.ranking.text_match import (
    COVERAGE_EXPONENT,
    ENGINE_SCORE_WEIGHT,
    compute_text_scores,
    estimate_text_reliability,
)
from es_acg.ranking.types import QueryVectors, RankingInput, ScoreParts

# The weight of a prompt's score at an encoder confidence of 0.
MIN_PROMPT_WEIGHT = 0.1

_TEXT_ORDER_WEIGHT = 0.15
# The candidates' mean similarity at which their visual coherence reaches 1.
_FULL_COHERENCE_SIMILARITY = 0.1
# Divided by the number of candidates, about how far sampling noise can lower their mean similarity.
_SIMILARITY_NOISE = 3
# With this many candidates, their similarity to each other gets half of its full weight.
_HALF_WEIGHT_CANDIDATE_COUNT = 30
_DENSITY_SAMPLE_SIZE = 128
# Feedback comes from this many top candidates, weighted by the softmax of their scores at this temperature.
_FEEDBACK_COUNT = 100
_FEEDBACK_TEMPERATURE = 2
# Feedback expands the query, so its weight falls from 1 to 0 between these numbers of query terms.
_FEEDBACK_TERM_COUNTS = (2, 5)


@dataclass(frozen=True)
class ScoreWeights:
    """The weights of the default ranker's score parts, relative to 1 for the `query` part.

    `benchmarks.ranking.weights` measures the effect of each.
    """

    hits: float = 0.5
    graph: float = 0.1
    anchors: float = 0.8
    words: float = 2.0
    excluded: float = 1.5


@dataclass(frozen=True, eq=False)
class InitialScores:
    """The candidates' scores without the concept graph.

    Attributes:
        parts: The score parts, each with a mean of 0.
        pseudo_relevance: Shape (candidate_count,), in [0, 1]: each candidate's estimated relevance, relative to the
            other candidates.
    """

    parts: ScoreParts
    pseudo_relevance: Vector


def compute_initial_scores(
    inputs: RankingInput, features: CandidateFeatures, query_vectors: QueryVectors, weights: ScoreWeights
) -> InitialScores:
    """Score the candidates by text-image similarity, text matches and pseudo-relevance feedback.

    The text-image score is weighted by the encoder confidence, in [0, 1]. As that falls to 0, the weight moves to the
    similarity among the text hits, and to the text order.

    Args:
        inputs: The query, its candidates and the collection statistics.
        features: The candidates' features.
        query_vectors: The embeddings of the query.
        weights: The weights of the score parts.
    """
    candidate_count = len(features.vectors)
    is_text_hit = inputs.candidates.is_text_hit
    parts: ScoreParts = {}
    confidence = 0.0
    query_scores: Vector = np.zeros(candidate_count)
    if query_vectors.text is not None:
        prompt_scores = features.query_normalizer.score_prompt(query_vectors.text)
        # The encoder is the only evidence for a vector-only hit.
        confidence = max(prompt_scores.encoder_confidence, 1 - float(is_text_hit.mean()))
        query_scores = max(confidence, MIN_PROMPT_WEIGHT) * prompt_scores.collection_z_scores
        parts["query"] = query_scores

    term_coverage, engine_scores = compute_text_scores(inputs, features.terms)
    text_weight = weights.words * estimate_text_reliability(term_coverage, query_scores, features.image_similarity)
    parts["words"] = text_weight * term_coverage**COVERAGE_EXPONENT
    # It is scaled like the `query` part, so that it does not outweigh the feedback if the confidence is low.
    parts["text order"] = text_weight * ENGINE_SCORE_WEIGHT * max(confidence, MIN_PROMPT_WEIGHT) * engine_scores

    sample_weight = candidate_count / (candidate_count + _HALF_WEIGHT_CANDIDATE_COUNT)
    centrality_weight = 0.0
    centrality_scores: Vector = np.zeros(candidate_count)
    if confidence < 1 and is_text_hit.any():
        centrality, visual_coherence = _compute_centrality(features, is_text_hit, inputs.statistics)
        centrality_weight = (1 - confidence) * sample_weight * visual_coherence
        text_order_weight = (1 - confidence - centrality_weight) * _TEXT_ORDER_WEIGHT
        text_order_scores = compute_text_order_scores(candidate_count) * is_text_hit
        parts["text order"] += text_order_weight * compute_z_scores(text_order_scores)
        centrality_scores = centrality_weight * compute_z_scores(centrality)

    if len(query_vectors.excluded):
        exclusions = [features.query_normalizer.score_prompt(vector) for vector in query_vectors.excluded]
        z_scores = [exclusion.collection_z_scores for exclusion in exclusions]
        parts["excluded"] = -weights.excluded * np.max([np.zeros(candidate_count), *z_scores], axis=0)

    scores = sum_parts(parts) + centrality_scores
    pseudo_relevance = (1 + np.tanh(1.5 * compute_z_scores(scores))) / 2
    brevity = float(np.interp(len(inputs.analyzer.extract_terms(inputs.query)), _FEEDBACK_TERM_COUNTS, (1, 0)))
    feedback_weight = weights.hits * confidence * sample_weight * brevity
    parts["hits"] = feedback_weight * _compute_top_feedback(scores, features.image_similarity)
    if centrality_weight:
        similarity = features.image_similarity.compute_group_similarity(pseudo_relevance)
        parts["hits"] += centrality_weight * compute_z_scores(similarity)

    # A common scale keeps the final scores away from the ends of their range.
    scale = max(float(sum_parts(parts).std()), 1)
    return InitialScores({name: (values - values.mean()) / scale for name, values in parts.items()}, pseudo_relevance)


def _compute_top_feedback(scores: Vector, similarity: WhitenedSimilarity) -> Vector:
    """Return each candidate's `similarity` to those with the top `scores`."""
    threshold = np.sort(scores)[-min(_FEEDBACK_COUNT, len(scores))]
    weights: Vector = np.exp((scores - scores.max()) / _FEEDBACK_TEMPERATURE) * (scores >= threshold)
    return similarity.compute_group_similarity(weights)


def _compute_centrality(
    features: CandidateFeatures, is_text_hit: Mask, statistics: CollectionStatistics | None
) -> tuple[Vector, float]:
    """Return how typical each candidate is of the text hits, and their visual coherence, in [0, 1]."""
    text_hit_count = int(is_text_hit.sum())
    if statistics:
        similarity = features.image_similarity.compute_group_similarity(is_text_hit.astype(np.float32))
        mean_similarity = similarity[is_text_hit].mean() + _SIMILARITY_NOISE / text_hit_count
        visual_coherence = float(np.clip(mean_similarity / _FULL_COHERENCE_SIMILARITY, 0, 1))
        # Hits that make up most of the collection's sample cannot be contrasted with it.
        if visual_coherence == 1 or 2 * text_hit_count < statistics.sample_size:
            return similarity, visual_coherence
    return _estimate_density(features.vectors), 1


def _estimate_density(vectors: Matrix) -> Vector:
    """Return each row's mean cosine to the nearest eighth of a sample of the other rows of `vectors`."""
    sample_rows = sample_rows_evenly(len(vectors), _DENSITY_SAMPLE_SIZE)
    cosines = vectors @ vectors[sample_rows].T
    cosines[sample_rows, np.arange(len(sample_rows))] = -1
    density: Vector = np.sort(cosines, axis=1)[:, -max(len(sample_rows) // 8, 1) :].mean(axis=1)
    return density
