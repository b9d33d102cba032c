"""The entry point of ranking: the selected ranker's scores, adjusted by the options and the order constraints."""

import numpy as np

from es_acg.linalg import Vector, normalize_rows
from es_acg.ranking.concept_boost import boost_concept
from es_acg.ranking.constraints import constrain_scores
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.features import CandidateFeatures, extract_candidate_features
from es_acg.ranking.graph.svm import AnchorHits, select_anchor_hits_in_window
from es_acg.ranking.initial_scores import ScoreWeights
from es_acg.ranking.normalization import compute_text_order_scores, compute_z_scores, map_to_unit_interval, sum_parts
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.rankers.base import RANKERS, uses_paper_graph
from es_acg.ranking.text_match import compute_exact_match_priorities
from es_acg.ranking.types import QueryVectors, Ranking, RankingInput, ScoreParts

DEFAULT_WEIGHTS = ScoreWeights()
_NO_QUERY_VECTORS = QueryVectors()


def needs_graph(inputs: RankingInput, options: RankingOptions) -> bool:
    """Return whether ranking `inputs` with `options` builds a concept graph, and so needs the candidates' features."""
    is_steered = options.concept is not None or inputs.like_row is not None
    return len(inputs.candidates) > 1 and (RANKERS[options.ranker].needs_graph or is_steered)


def has_order_constraints(inputs: RankingInput, options: RankingOptions) -> bool:
    """Return whether ranking `inputs` with `options` preserves exact matches, pins and demotions."""
    return options.ranker == "default" and inputs.like_row is None


def rank_candidates(
    inputs: RankingInput,
    options: RankingOptions,
    query_vectors: QueryVectors = _NO_QUERY_VECTORS,
    features: CandidateFeatures | None = None,
    anchor_hits: AnchorHits | None = None,
    weights: ScoreWeights = DEFAULT_WEIGHTS,
) -> Ranking:
    """Score the candidates of a query.

    Args:
        inputs: The query and its candidates.
        options: The caller's options.
        query_vectors: The embeddings of the prompts from `prompts.build_prompts`, and of the example image.
        features: The result of `extract_candidate_features(inputs)`, if the caller has it already.
        anchor_hits: Only for the paper's graph: the second-round hits of each term from `select_anchor_terms`. If it
            is None, each term's hits are taken from the candidates.
        weights: The weights of the default ranker's score parts.

    Raises:
        InvalidRequestError: `options` need a text encoder, and `query_vectors` lack its embeddings.
    """
    if len(inputs.candidates) < 2:
        return Ranking(np.ones(len(inputs.candidates)))
    has_graph = needs_graph(inputs, options)
    if has_graph and uses_paper_graph(options) and anchor_hits is None:
        features = features or extract_candidate_features(inputs)
        anchor_hits = select_anchor_hits_in_window(inputs.candidates, features, options.anchors)
    context = ScoringContext(inputs, options, query_vectors, features, anchor_hits, weights)

    parts = _compute_relevance_parts(context)
    if inputs.like_row is not None:
        parts["like"][inputs.like_row] += np.ptp(sum_parts(parts)) + 1
    if has_order_constraints(inputs, options):
        parts = _add_constraint_parts(parts, context)
    scores = _compute_final_scores(parts, options.text_weight)
    if not has_graph:
        return Ranking(scores, parts=parts)
    graph = context.graph
    concepts = graph.build_concepts(context.initial_scores.pseudo_relevance)
    return Ranking(scores, concepts, graph.select_edges(), parts, graph.projections)


def _compute_relevance_parts(context: ScoringContext) -> ScoreParts:
    """Return the ranker's parts, combined with the concept and the example image of `context`."""
    inputs = context.inputs
    concept = context.options.concept
    example = context.query_vectors.example
    parts = RANKERS[context.options.ranker].ranker.score_candidates(context)
    if concept is not None:
        parts = boost_concept(concept, parts, context)

    if example is not None:
        if concept is None and not inputs.query.strip():
            parts = {name: values for name, values in parts.items() if name == "excluded"}
        cosines = normalize_rows(np.asarray(inputs.candidates.vectors, np.float32)) @ normalize_rows(example)
        return parts | {"image" if inputs.like_row is None else "like": compute_z_scores(cosines)}
    if inputs.like_row is not None:
        proximity = compute_z_scores(-context.distance(np.array([inputs.like_row]))[:, 0])
        return (parts if concept else {}) | {"like": proximity}
    return parts


def _add_constraint_parts(parts: ScoreParts, context: ScoringContext) -> ScoreParts:
    """Return `parts` plus those that put exact matches first, and that preserve the engine's pins and demotions."""
    candidates = context.inputs.candidates
    priorities = compute_exact_match_priorities(context.inputs)
    if priorities.any() and context.options.concept is None and context.query_vectors.example is None:
        parts = parts | {"exact match": (np.ptp(sum_parts(parts)) + 1) * priorities}
    if candidates.text_scores is not None:
        scores = sum_parts(parts)
        corrections = constrain_scores(scores, candidates.text_scores, candidates.is_text_hit) - scores
        if corrections.any():
            parts = parts | {"engine score": corrections}
    return parts


def _compute_final_scores(parts: ScoreParts, text_weight: float) -> Vector:
    # Rounding makes duplicates tie, although a matrix product's rounding error depends on the row.
    scores = map_to_unit_interval(np.round(sum_parts(parts), 4))
    return (1 - text_weight) * scores + text_weight * compute_text_order_scores(len(scores))
