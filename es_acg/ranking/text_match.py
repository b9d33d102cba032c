"""How well each candidate's text matches the query, and how reliable text is for this query."""

from collections.abc import Sequence

import numpy as np

from es_acg.analysis import PHRASE_BOUNDARY
from es_acg.linalg import Vector
from es_acg.ranking.collection_stats import WhitenedSimilarity
from es_acg.ranking.constraints import MIN_SCORE_RATIO
from es_acg.ranking.normalization import compute_text_order_scores
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import CandidateSet, RankingInput

# A candidate's text score is its term coverage to this power, plus this multiple of its relative engine score.
COVERAGE_EXPONENT = 4
ENGINE_SCORE_WEIGHT = 0.3

# The similarity among the full matches is shrunk to this prior, with this many pseudo-counts.
_PRIOR_SIMILARITY = 5
_PRIOR_MATCH_COUNT = 16
# The reliability decays at this rate with the full matches' mean query score, which is shrunk to 0 by pseudo-counts.
_REDUNDANCY_DECAY = 0.4
_REDUNDANCY_PRIOR_COUNT = 3
# A title or an identifier is shared by at most this fraction of the collection, within these bounds on the count.
_MAX_EXACT_FRACTION = 0.05
_EXACT_COUNT_BOUNDS = (3, 12)
# Among exact matches, the weight of being a title, and of the engine score.
_EXACT_PRIORITY_WEIGHT = 4
# If many titles begin with the query, those that have no other words get this fraction of the best engine score.
_MIN_TITLE_SCORE_FRACTION = 0.98
# The candidates have titles if this fraction of them begin with a phrase of several words.
_MIN_TITLE_PHRASE_FRACTION = 0.2


def compute_engine_scores(candidates: CandidateSet) -> Vector:
    """Return the engine's scores of `candidates` in [0, 1], relative to the best hit that is not pinned.

    If the scores are unknown, they decrease linearly with the text rank.
    """
    is_text_hit = candidates.is_text_hit
    scores = candidates.text_scores
    if scores is None:
        return compute_text_order_scores(len(candidates)) * is_text_hit
    positive_scores = scores[scores > 0]
    if not len(positive_scores):
        return np.zeros(len(scores))
    max_score = positive_scores[positive_scores < MIN_SCORE_RATIO * np.median(positive_scores)].max()
    relative_scores: Vector = np.clip(scores / max_score, 0, 1)
    return relative_scores


def compute_text_scores(inputs: RankingInput, terms: TermMatrix) -> tuple[Vector, Vector]:
    """Return each candidate's term coverage and its relative engine score, both in [0, 1].

    The coverage is the idf-weighted fraction of the query's terms that the candidate has in `terms`. A text hit that
    has none, such as a fuzzy or synonym match, is credited with up to one term, in proportion to its engine score.
    """
    engine_scores = compute_engine_scores(inputs.candidates)
    stems = dict.fromkeys(inputs.analyzer.extract_terms(inputs.query))
    if not stems:
        return np.zeros(terms.row_count), engine_scores
    term_ids = terms.get_term_ids(stems)
    idf = np.log(1 + terms.row_count / terms.document_frequencies[term_ids])
    absent_idf = (len(stems) - len(term_ids)) * np.log(1 + terms.row_count)
    coverage: Vector = terms.build_incidence_matrix(term_ids) @ idf / (idf.sum() + absent_idf)

    is_text_hit = inputs.candidates.is_text_hit
    is_indirect = is_text_hit & (coverage == 0)
    if is_indirect.any():
        direct_scores = engine_scores[is_text_hit & ~is_indirect]
        typical_score = float(np.median(direct_scores)) if len(direct_scores) else 0
        ratios = (engine_scores[is_indirect] + 1e-9) / (typical_score + 1e-9)
        coverage[is_indirect] = np.minimum(ratios, 1) / len(stems)
    return coverage, engine_scores


def estimate_text_reliability(term_coverage: Vector, query_scores: Vector, similarity: WhitenedSimilarity) -> float:
    """Return the weight of text for this query, from the full matches: the candidates that have all of its terms.

    It is high if they are few or visually similar, and low if the text encoder ranks them high without their text.

    Args:
        term_coverage: From `compute_text_scores`.
        query_scores: Each candidate's text-image score, as a z-score over the collection.
        similarity: Compares the candidates with each other.
    """
    is_full_match = term_coverage > 0.999
    match_count = int(is_full_match.sum())
    if not match_count:
        return 1
    similarity_sum = 0.0
    if match_count > 1:
        similarities = similarity.compute_group_similarity(is_full_match.astype(np.float32))
        similarity_sum = max(float(similarities[is_full_match].sum()), 0)
    coherence = (similarity_sum + _PRIOR_MATCH_COUNT * _PRIOR_SIMILARITY) / (match_count + _PRIOR_MATCH_COUNT)
    redundancy = float(query_scores[is_full_match].sum()) / (match_count + _REDUNDANCY_PRIOR_COUNT)
    return coherence * float(np.exp(-_REDUNDANCY_DECAY * np.clip(redundancy, -10, 100)))


def compute_exact_match_priorities(inputs: RankingInput) -> Vector:
    """Return at least 1 for each text hit whose title or identifier is the query of `inputs`, and 0 for the others.

    The stored words do not name their fields. So a match is a whole phrase, between boundaries, that few documents
    have. If many have it, as a tag for example, then only titles count, and of many titles only the best-scored.
    """
    candidates = inputs.candidates
    phrase = _add_boundaries(inputs.analyzer.build_token_string([inputs.query]))
    offsets = np.array([_add_boundaries(tokens).find(phrase) for tokens in candidates.token_strings], int)
    is_match = candidates.is_text_hit & (offsets >= 0) & (phrase != _add_boundaries(""))
    is_title = is_match & (offsets == 0) & _begin_with_titles(candidates.token_strings)
    engine_scores = compute_engine_scores(candidates)
    is_best_title = is_title & (engine_scores >= _MIN_TITLE_SCORE_FRACTION * engine_scores.max(initial=0))

    collection_size = inputs.statistics.sample_size if inputs.statistics else len(candidates)
    max_count = np.clip(_MAX_EXACT_FRACTION * collection_size, *_EXACT_COUNT_BOUNDS)
    has_digit = any(map(str.isdecimal, phrase))
    if not has_digit and len(inputs.query.split()) == 1 and is_match.sum() > _EXACT_COUNT_BOUNDS[0]:
        is_match = is_title  # The other matches are tags.
    rare_masks = (mask for mask in (is_match, is_title, is_best_title) if mask.sum() <= max_count)
    is_exact = next(rare_masks, np.zeros(len(candidates), bool))
    # The engine's score distinguishes a whole title or identifier from a part of one.
    priorities: Vector = is_exact * (1 + _EXACT_PRIORITY_WEIGHT * (is_title + (is_title | has_digit) * engine_scores))
    return priorities


def _begin_with_titles(token_strings: Sequence[str]) -> bool:
    """Return whether `token_strings` begin with titles. Unlike tags, those often begin with two adjacent words."""
    second_tokens = [token for tokens in token_strings for token in tokens.split(maxsplit=2)[1:2]]
    phrase_count = len(second_tokens) - second_tokens.count(PHRASE_BOUNDARY)
    return phrase_count >= _MIN_TITLE_PHRASE_FRACTION * len(token_strings)


def _add_boundaries(token_string: str) -> str:
    return f"{PHRASE_BOUNDARY} {token_string} {PHRASE_BOUNDARY}"
