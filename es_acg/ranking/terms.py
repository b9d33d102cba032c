"""A sparse document-term matrix that keeps the token order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np

from es_acg.analysis import PHRASE_BOUNDARY, Analyzer
from es_acg.linalg import Indices, Mask, Matrix

_DOCUMENT_END = "||"


@dataclass(frozen=True, eq=False)
class TermMatrix:
    """The tokens of a set of documents, in reading order. A term is a stem, numbered in order of first occurrence.

    Attributes:
        row_count: The number of documents.
        token_rows: Shape (token_count,), the document of each token.
        token_terms: Shape (token_count,), the term id of each token.
        precedes_adjacent: Shape (token_count,), whether no phrase boundary lies between the token and the next one.
        term_ids: The id of each stem.
        surface_forms: The distinct unstemmed words.
        top_form_indices: Shape (term_count,), the index in `surface_forms` of each term's most frequent form.
        postings: The rows and the term ids of the distinct (document, term) pairs, sorted by row.
        document_frequencies: Shape (term_count,), the number of documents that have each term.
    """

    row_count: int
    token_rows: Indices
    token_terms: Indices
    precedes_adjacent: Mask
    term_ids: dict[str, int]
    surface_forms: list[str]
    top_form_indices: Indices
    postings: tuple[Indices, Indices]
    document_frequencies: Indices

    @classmethod
    def from_token_strings(cls, token_strings: Sequence[str], analyzer: Analyzer) -> Self:
        """Build the matrix of `token_strings`, which come from `analyzer.build_token_string`."""
        tokens = f" {_DOCUMENT_END} ".join([*token_strings, ""]).split()
        # Each word is coded by the position of its first occurrence, and each separator by a negative number.
        code_by_token = {PHRASE_BOUNDARY: -2, _DOCUMENT_END: -1}
        codes = np.fromiter(map(code_by_token.setdefault, tokens, count()), np.intp, len(tokens))
        is_word = codes >= 0
        surface_forms = list(code_by_token)[2:]
        token_forms = (np.cumsum(codes == np.arange(len(tokens))) - 1)[codes[is_word]]

        stems = analyzer.stem_words(surface_forms)
        term_ids = dict(zip(dict.fromkeys(stems), count(), strict=False))
        form_terms = np.fromiter(map(term_ids.__getitem__, stems), np.intp, len(stems))
        sorted_forms = np.lexsort((-np.bincount(token_forms), form_terms))

        token_rows = np.cumsum(codes == -1)[is_word]
        token_terms = form_terms[token_forms]
        posting_keys = np.sort(token_rows * len(term_ids) + token_terms)
        postings = np.divmod(posting_keys[np.diff(posting_keys, prepend=-1) > 0], len(term_ids))
        return cls(
            row_count=len(token_strings),
            token_rows=token_rows,
            token_terms=token_terms,
            precedes_adjacent=np.roll(is_word, -1)[is_word],
            term_ids=term_ids,
            surface_forms=surface_forms,
            top_form_indices=sorted_forms[np.diff(form_terms[sorted_forms], prepend=-1) > 0],
            postings=postings,
            document_frequencies=np.bincount(postings[1]),
        )

    def get_term_ids(self, stems: Iterable[str]) -> list[int]:
        """Return the ids of those `stems` that occur in the documents."""
        return [self.term_ids[stem] for stem in stems if stem in self.term_ids]

    def get_surface_form(self, term_id: int) -> str:
        """Return the most frequent unstemmed form of `term_id`."""
        return self.surface_forms[int(self.top_form_indices[term_id])]

    def get_top_terms(self, max_count: int, is_allowed: Mask) -> Indices:
        """Return up to `max_count` of the term ids for which `is_allowed` is set, by decreasing document frequency."""
        term_ids = np.flatnonzero(is_allowed)
        return term_ids[np.argsort(-self.document_frequencies[term_ids], kind="stable")[:max_count]]

    def build_incidence_matrix(self, term_ids: Indices | Sequence[int]) -> Matrix:
        """Return a matrix of shape (row_count, len(`term_ids`)) that is 1 where the document has the term."""
        # All other terms go to one extra column, which is dropped.
        column_by_term = np.full(len(self.term_ids), len(term_ids))
        column_by_term[term_ids] = np.arange(len(term_ids))
        transposed = np.zeros((len(term_ids) + 1, self.row_count), np.float32)
        transposed.ravel()[column_by_term[self.token_terms] * self.row_count + self.token_rows] = 1
        return transposed[:-1].T

    def match_term_groups(self, groups: Sequence[Sequence[int]]) -> Mask:
        """Return a mask of shape (row_count, len(`groups`)) that is set where the document has all of a group's ids."""
        term_ids = list({term_id for group in groups for term_id in group})
        is_required = np.zeros((len(term_ids), len(groups)), np.float32)
        for column, group in enumerate(groups):
            for term_id in group:
                is_required[term_ids.index(term_id), column] = 1
        matches: Mask = self.build_incidence_matrix(term_ids) @ is_required == is_required.sum(axis=0)
        return matches

    def match_stems(self, stems: Sequence[str]) -> Mask:
        """Return a mask of the documents that have all of `stems`. No document matches an empty sequence."""
        term_ids = self.get_term_ids(stems)
        if 0 < len(term_ids) == len(stems):
            return self.match_term_groups([term_ids])[:, 0]
        return np.zeros(self.row_count, bool)
