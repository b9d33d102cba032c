"""Anchor selection for the window graph: words and phrases whose images are visually coherent."""

import unicodedata
from itertools import pairwise

import numpy as np

from es_acg.linalg import Indices, Mask, Matrix, Vector
from es_acg.ranking.coherence import compute_coherence
from es_acg.ranking.graph.concept_graph import Anchor
from es_acg.ranking.terms import TermMatrix

_MAX_ELIGIBLE_TERMS = 300
# In a window of fewer candidates than this, an anchor needs a document frequency of 2. Otherwise it needs 3.
_SMALL_WINDOW_SIZE = 30
# This many terms that occur in exactly the same candidates are boilerplate, such as a footer.
_MIN_BOILERPLATE_TERMS = 6
# The first words of a text are never boilerplate, because they are usually its title.
_TITLE_WORD_COUNT = 4
# The weight of a candidate with a pseudo-relevance of 0.
_MIN_FEEDBACK_WEIGHT = 0.2
# The minimum of coherence times document frequency. For a random group it is 0, with a deviation of about 0.3.
_MIN_SUPPORT = 0.45
# Two terms are one anchor if the Jaccard index of their candidates exceeds this.
_DUPLICATE_JACCARD_INDEX = 0.6
# Two terms form a phrase if they are adjacent in at least this fraction of one term's occurrences.
_MIN_COLLOCATION_FRACTION = 0.6
_MAX_PHRASE_WORDS = 3
_MAX_PHRASE_CJK_BIGRAMS = 7


class AnchorSelector:
    """Selects anchor concepts. The constructor does the work that depends only on the candidates' text.

    Args:
        terms: The candidates' text.
        query: The query text.
        query_term_ids: The query's terms, which are never anchors.
        non_visual_terms: Stems that are never anchors.
    """

    def __init__(
        self, terms: TermMatrix, query: str, query_term_ids: list[int], non_visual_terms: frozenset[str]
    ) -> None:
        min_frequency = 2 if terms.row_count < _SMALL_WINDOW_SIZE else 3
        is_eligible = (terms.document_frequencies >= min_frequency) & ~_find_boilerplate_terms(terms)
        is_eligible[query_term_ids + terms.get_term_ids(non_visual_terms)] = False
        self._terms = terms
        self._term_ids = terms.get_top_terms(_MAX_ELIGIBLE_TERMS, is_eligible)
        self._membership = terms.build_incidence_matrix(self._term_ids)
        self._phrase_detector = _PhraseDetector(terms, self._term_ids, query, query_term_ids)

    def select_anchors(
        self, reduced_vectors: Matrix, pseudo_relevance: Vector, max_count: int
    ) -> tuple[list[Anchor], Matrix]:
        """Return the anchors, best first, and their membership matrix of shape (candidate_count, anchor_count).

        Args:
            reduced_vectors: From `reduce_dimensions`.
            pseudo_relevance: Weights each candidate in the coherence of its terms.
            max_count: The maximum number of anchors.
        """
        weights = _MIN_FEEDBACK_WEIGHT + (1 - _MIN_FEEDBACK_WEIGHT) * pseudo_relevance.astype(np.float32)
        coherence, weight_sums = compute_coherence(self._membership, reduced_vectors, weights)
        columns = np.argsort(-np.round(np.sqrt(np.maximum(coherence, 0)) * weight_sums, 3), kind="stable")
        support = coherence * self._terms.document_frequencies[self._term_ids]
        columns = columns[support[columns] >= _MIN_SUPPORT][: 3 * max_count]

        anchors = self._build_distinct_anchors(columns, max_count)
        membership = self._terms.match_term_groups([anchor.term_ids for anchor in anchors])
        matched_columns = np.flatnonzero(membership.any(axis=0))
        return [anchors[column] for column in matched_columns], membership[:, matched_columns].astype(np.float32)

    def _build_distinct_anchors(self, columns: Indices, max_count: int) -> list[Anchor]:
        """Expand the terms at `columns` to phrases. Skip numbers, single letters, and duplicates of earlier terms."""
        membership = self._membership[:, columns]
        intersections = membership.T @ membership
        unions = np.add.outer(intersections.diagonal(), intersections.diagonal()) - intersections
        are_duplicates = intersections > _DUPLICATE_JACCARD_INDEX * unions
        is_redundant = np.zeros(len(columns), bool)
        anchors: dict[str, Anchor] = {}
        for position, term_id in enumerate(self._term_ids[columns].tolist()):
            if len(anchors) == max_count:
                break
            if is_redundant[position]:
                continue
            anchor = self._phrase_detector.build_anchor(term_id)
            if _is_informative(anchor.word):
                anchors.setdefault(anchor.word, anchor)
                is_redundant |= are_duplicates[position]
        return list(anchors.values())


class _PhraseDetector:
    """Expands any of `term_ids` to the phrase in which it usually occurs, such as `golden retriever`."""

    def __init__(self, terms: TermMatrix, term_ids: Indices, query: str, query_term_ids: list[int]) -> None:
        self._terms = terms
        self._query = query
        self._query_term_ids = query_term_ids

        term_count = len(terms.term_ids)
        is_selected = np.zeros(term_count, bool)
        is_selected[term_ids] = True
        positions = np.flatnonzero(terms.precedes_adjacent)
        left_terms = terms.token_terms[positions]
        right_terms = terms.token_terms[positions + 1]
        bigram_keys = (left_terms * term_count + right_terms)[is_selected[left_terms] | is_selected[right_terms]]
        bigram_keys, bigram_counts = np.unique(bigram_keys, return_counts=True)
        left_terms, right_terms = np.divmod(bigram_keys, term_count)
        min_counts = np.maximum(_MIN_COLLOCATION_FRACTION * np.bincount(terms.token_terms), 2)

        def map_collocations(source_terms: Indices, target_terms: Indices) -> dict[int, int]:
            is_frequent = bigram_counts >= min_counts[source_terms]
            return dict(zip(source_terms[is_frequent].tolist(), target_terms[is_frequent].tolist(), strict=True))

        self._successors = map_collocations(left_terms, right_terms)
        self._predecessors = map_collocations(right_terms, left_terms)

    def build_anchor(self, term_id: int) -> Anchor:
        """Return the anchor for the phrase around `term_id`, or for the term alone if the phrase is too long."""
        preceding_ids = self._extend_phrase(term_id, self._predecessors)[1:]
        phrase_ids = preceding_ids[::-1] + self._extend_phrase(term_id, self._successors)
        is_cjk = _is_cjk_bigram(self._terms.get_surface_form(phrase_ids[0]))
        if len(phrase_ids) > (_MAX_PHRASE_CJK_BIGRAMS if is_cjk else _MAX_PHRASE_WORDS):
            phrase_ids = [term_id]

        words = [self._terms.get_surface_form(phrase_id) for phrase_id in phrase_ids]
        phrase = words[0]
        for previous_word, word in pairwise(words):
            phrase += word[1:] if _bigrams_overlap(previous_word, word) else f" {word}"
        if self._query.lower() in phrase and _is_cjk_bigram(words[0]):
            label = phrase
        elif self._predecessors.get(phrase_ids[0]) in self._query_term_ids:
            label = f"{self._query} {phrase}"
        else:
            label = f"{phrase} {self._query}"
        return Anchor(phrase, label.strip(), phrase_ids)

    def _extend_phrase(self, term_id: int, neighbors: dict[int, int]) -> list[int]:
        """Follow `neighbors` from `term_id`. Unless bigrams overlap, stop before a query term or after a CJK bigram."""
        phrase_ids = [term_id]
        while (next_id := neighbors.get(phrase_ids[-1])) is not None and next_id not in phrase_ids:
            last_word = self._terms.get_surface_form(phrase_ids[-1])
            next_word = self._terms.get_surface_form(next_id)
            if neighbors is self._predecessors:
                overlaps = _bigrams_overlap(next_word, last_word)
            else:
                overlaps = _bigrams_overlap(last_word, next_word)
            if not overlaps and (next_id in self._query_term_ids or _is_cjk_bigram(last_word)):
                break
            phrase_ids.append(next_id)
        return phrase_ids


def _find_boilerplate_terms(terms: TermMatrix) -> Mask:
    """Return a mask over `terms` of those in passages that several candidates repeat, except terms in a title."""
    rows, term_ids = terms.postings
    # Terms that occur in the same candidates get the same sum of pseudo-random row hashes.
    row_hashes = np.sin(np.arange(1, terms.row_count + 1) ** 2)
    signatures = np.bincount(term_ids, row_hashes[rows], len(terms.term_ids))
    _, groups, group_sizes = np.unique(signatures, return_inverse=True, return_counts=True)
    is_boilerplate: Mask = group_sizes[groups] >= _MIN_BOILERPLATE_TERMS
    shifted_rows = np.r_[np.full(_TITLE_WORD_COUNT, -1), terms.token_rows][: len(terms.token_rows)]
    is_boilerplate[terms.token_terms[terms.token_rows != shifted_rows]] = False
    return is_boilerplate


def _is_informative(phrase: str) -> bool:
    return not phrase.replace(" ", "").isdecimal() and (len(phrase) > 1 or not phrase.isascii())


def _is_cjk_bigram(word: str) -> bool:
    """Return whether `word` is one of the overlapping character bigrams that the analyzer makes of CJK text."""
    return len(word) == 2 and unicodedata.east_asian_width(word[0]) == "W"


def _bigrams_overlap(left: str, right: str) -> bool:
    return _is_cjk_bigram(left) and _is_cjk_bigram(right) and left[1] == right[0]
