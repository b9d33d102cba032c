"""The vector to search with, and the relevance gate for the hits that only the vector search finds."""

import numpy as np

from es_acg.linalg import Mask, Vector, normalize_rows
from es_acg.ranking.collection_stats import CollectionStatistics, estimate_projection_deviation
from es_acg.ranking.query_similarity import QueryScoreNormalizer, get_reference_pca, is_random_text
from es_acg.ranking.text_match import compute_exact_match_priorities
from es_acg.ranking.types import QueryVectors, RankingInput

# The thresholds apply to `PromptScores.scores`. An image with the confident score shows the query's subject.
# That score increases with the number of images searched, as does the best score that occurs by chance.
_SEARCHED_COUNTS = (30, 1000)
_CONFIDENT_SCORES = (3, 4)
# If this many images show the subject, the query is broad, and hits down to the minimum score are kept.
_BROAD_QUERY_HIT_COUNT = 10
_MIN_SCORE = 1.5
# One word with this many digits is an identifier, even if no document has it.
_MIN_IDENTIFIER_DIGITS = 5


def build_probe_vector(
    query_vectors: QueryVectors, statistics: CollectionStatistics | None, model_name: str | None
) -> Vector | None:
    """Return the unit vector whose nearest neighbors are the query's vector hits, or None if it can have none.

    Args:
        query_vectors: The embeddings of the query. Its text, concept and example get equal weight.
        statistics: The statistics of the collection, if they have been fitted.
        model_name: The embedding model, if it is known.
    """
    reference_pca = get_reference_pca(statistics, model_name)
    example = query_vectors.example
    if example is None and query_vectors.text is not None and is_random_text(query_vectors.text, reference_pca):
        return None
    directions = [
        vector - reference_pca.mean if reference_pca else vector
        for vector in (query_vectors.text, query_vectors.concept)
        if vector is not None and not is_random_text(vector, reference_pca)
    ]
    if example is not None:
        directions.append(normalize_rows(example))
    if not directions:
        return None
    if statistics:
        directions = [vector / estimate_projection_deviation(statistics.image_pca, vector) for vector in directions]
    probe = normalize_rows(np.sum(directions, axis=0, dtype=np.float32))
    return probe if probe.any() else None


def select_relevant_candidates(inputs: RankingInput, query_vectors: QueryVectors) -> Mask:
    """Return a mask of the candidates in `inputs` to keep: the text hits, and the vector-only hits that are relevant.

    The candidates' vectors must have unit norm. A query with an example in `query_vectors` keeps all of them.
    An identifier or random text keeps only text hits.
    """
    candidates = inputs.candidates
    is_text_hit = candidates.is_text_hit
    prompt_vector = query_vectors.concept if query_vectors.text is None else query_vectors.text
    if query_vectors.example is not None or is_text_hit.all():
        return np.ones(len(candidates), bool)
    reference_pca = get_reference_pca(inputs.statistics, inputs.model_name)
    if prompt_vector is None or is_random_text(prompt_vector, reference_pca) or _is_identifier(inputs):
        return is_text_hit

    scores = QueryScoreNormalizer(candidates.vectors, reference_pca, None).score_prompt(prompt_vector).scores
    if reference_pca is None:
        # Cosines have no absolute scale, so an absent subject cannot be detected.
        baseline = prompt_vector @ inputs.statistics.image_pca.mean if inputs.statistics else scores.min()
        threshold = float(min((baseline + scores.max()) / 2, scores.max()))
    else:
        # Neighbors that include dissimilar images are most of the images that were searched.
        searched_count = len(scores) if scores[~is_text_hit].min() < 0 else _SEARCHED_COUNTS[-1]
        threshold = float(np.interp(np.log(searched_count), np.log(_SEARCHED_COUNTS), _CONFIDENT_SCORES))
        if np.count_nonzero(scores >= threshold) >= _BROAD_QUERY_HIT_COUNT:
            threshold = _MIN_SCORE
    is_relevant: Mask = is_text_hit | (scores >= threshold)
    return is_relevant


def _is_identifier(inputs: RankingInput) -> bool:
    digit_count = sum(map(str.isdecimal, inputs.query))
    if not digit_count or len(inputs.query.split()) > 1:
        return False
    return digit_count >= _MIN_IDENTIFIER_DIGITS or bool(compute_exact_match_priorities(inputs).any())
