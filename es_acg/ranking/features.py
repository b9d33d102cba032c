"""The candidates' features that need no text embedding, so that they can be extracted while the text encoder runs."""

from dataclasses import dataclass

import numpy as np

from es_acg.linalg import Matrix, PcaModel, normalize_rows
from es_acg.ranking.coherence import reduce_dimensions
from es_acg.ranking.collection_stats import WhitenedSimilarity
from es_acg.ranking.graph.anchors import AnchorSelector
from es_acg.ranking.graph.concept_graph import PassageTerms, extract_passage_terms
from es_acg.ranking.query_similarity import QueryScoreNormalizer, get_reference_pca
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import RankingInput

_PASSAGE_VOCABULARY_SIZE = 200


@dataclass(frozen=True, eq=False)
class CandidateFeatures:
    """The visual and textual features of a query's candidates.

    Attributes:
        vectors: Shape (candidate_count, dimensions), of unit norm.
        reduced_vectors: `vectors` after `reduce_dimensions`.
        image_similarity: Compares the candidates with each other.
        query_normalizer: Compares the candidates with prompts.
        terms: The candidates' text.
        query_term_ids: The distinct terms of the query that occur in `terms`.
        anchor_selector: Holds the terms that may become anchor concepts.
        passage_terms: The terms of each candidate's snippets, or of its own text if it has none.
    """

    vectors: Matrix
    reduced_vectors: Matrix
    image_similarity: WhitenedSimilarity
    query_normalizer: QueryScoreNormalizer
    terms: TermMatrix
    query_term_ids: list[int]
    anchor_selector: AnchorSelector
    passage_terms: PassageTerms


def extract_candidate_features(inputs: RankingInput) -> CandidateFeatures:
    """Extract the features of `inputs.candidates`, of which there must be at least two."""
    candidates = inputs.candidates
    statistics = inputs.statistics
    vectors = normalize_rows(np.asarray(candidates.vectors, np.float32))
    image_pca = statistics.image_pca if statistics else _fit_isotropic_pca(vectors)
    reference_pca = get_reference_pca(statistics, inputs.model_name)
    non_visual_terms = statistics.non_visual_terms if statistics else frozenset()

    terms = TermMatrix.from_token_strings(candidates.token_strings, inputs.analyzer)
    query_term_ids = terms.get_term_ids(dict.fromkeys(inputs.analyzer.extract_terms(inputs.query)))
    passages = terms
    if any(candidates.snippets):
        passages = TermMatrix.from_token_strings(candidates.get_passages(), inputs.analyzer)
    return CandidateFeatures(
        vectors=vectors,
        reduced_vectors=reduce_dimensions(vectors),
        image_similarity=WhitenedSimilarity(vectors, image_pca),
        query_normalizer=QueryScoreNormalizer(vectors, reference_pca, image_pca if statistics else None),
        terms=terms,
        query_term_ids=query_term_ids,
        anchor_selector=AnchorSelector(terms, inputs.query, query_term_ids, non_visual_terms),
        passage_terms=extract_passage_terms(passages, _PASSAGE_VOCABULARY_SIZE),
    )


def _fit_isotropic_pca(vectors: Matrix) -> PcaModel:
    """Substitute for missing collection statistics: the mean of `vectors`, and equal variance in every direction."""
    mean = vectors.mean(axis=0)
    total_variance = max(1 - float(mean @ mean), 0)
    return PcaModel(mean, np.zeros((1, len(mean)), np.float32), np.zeros(1, np.float32), total_variance)
