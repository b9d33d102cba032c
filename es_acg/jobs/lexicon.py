"""Extraction of terms from a document's tags or text, and a vocabulary built from the terms of many documents."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from es_acg.analysis import PHRASE_BOUNDARY
from es_acg.annotation.dataset import build_incidence_matrix
from es_acg.document import Json, get_field_strings
from es_acg.sources.validation import parse_tags
from es_acg.storage.metadata import IndexMetadata

# A vocabulary that is built from documents keeps this many of the most frequent words.
MAX_LEARNED_WORDS = 5000
MAX_WORD_CHARACTERS = 100

_MAX_TERMS_PER_DOCUMENT = 100
_MAX_TEXT_CHARACTERS = 2000
# Function words and caption boilerplate that the analyzer's stop list lacks.
_EXTRA_STOP_WORD_TEXT = """about above after again against all along also among any around because been before behind
    being below beside between both but can could did does down during each few had has have her here hers him his how
    just like many may more most near next not now off one onto other our out over own same she should since some such
    than them then there they those through too under until upon very via what when where which while who whose why will
    within without would you your image images photo photos photograph picture pictures courtesy credit copyright jpg
    jpeg png http https www com click shown shows showing"""
_EXTRA_STOP_WORDS = frozenset(_EXTRA_STOP_WORD_TEXT.split())

# Pairs of a normalized key, which all spellings of a word share, and the word's surface form.
type TermList = list[tuple[str, str]]


def extract_tag_terms(fields: Json, metadata: IndexMetadata) -> TermList:
    """Return the tags in `fields`, keyed by their case-folded form. `metadata` names the tags field."""
    tags = get_field_strings(fields, metadata.fields.tags)
    if metadata.is_attached and len(tags) == 1:  # The user's own field may hold `beach, sunset` as one string.
        tags = parse_tags(tags[0])
    words = [" ".join(tag.split()) for tag in tags]
    return [(word.casefold(), word) for word in words if word]


def extract_text_terms(fields: Json, field_names: Sequence[str], metadata: IndexMetadata) -> TermList:
    """Return the content words in the `field_names` of `fields`, keyed by their stem in the languages of `metadata`."""
    text = "\n".join(get_field_strings(fields, *field_names))[:_MAX_TEXT_CHARACTERS]
    words = list(filter(_is_content_word, metadata.analyzer.tokenize(text)))
    return list(zip(metadata.analyzer.stem_words(words), words, strict=True))


def _is_content_word(token: str) -> bool:
    if token == PHRASE_BOUNDARY or token in _EXTRA_STOP_WORDS or any(map(str.isdigit, token)):
        return False
    return len(token) > 2 or not token.isascii()


class Lexicon:
    """Accumulates the terms of documents, to build a vocabulary and a document-term matrix."""

    def __init__(self) -> None:
        self._term_ids: dict[str, int] = {}
        self._spelling_counts: Counter[tuple[str, str]] = Counter()
        self._document_term_ids: list[array[int]] = []

    def add_document(self, terms: TermList) -> None:
        """Add the `terms` of one document."""
        valid_terms = [(key, word) for key, word in terms if len(word) <= MAX_WORD_CHARACTERS]
        spellings = dict(valid_terms[:_MAX_TERMS_PER_DOCUMENT])
        self._spelling_counts.update(spellings.items())
        term_ids = [self._term_ids.setdefault(key, len(self._term_ids)) for key in spellings]
        self._document_term_ids.append(array("i", term_ids))

    def build_vocabulary(
        self, min_document_count: int, max_document_count: float = math.inf, allowed_words: Sequence[str] | None = None
    ) -> tuple[list[str], csr_array]:
        """Return the words in their most frequent spelling, and a binary matrix of shape (document_count, word_count).

        Args:
            min_document_count: The minimum document frequency of a word.
            max_document_count: The maximum document frequency of a word.
            allowed_words: If set, only these words are kept. Case is ignored.
        """
        matrix = build_incidence_matrix(self._document_term_ids, len(self._term_ids))
        frequencies = np.bincount(matrix.indices, minlength=len(self._term_ids)).tolist()
        spellings = {key: word for (key, word), _ in reversed(self._spelling_counts.most_common())}
        ranked_keys = sorted(
            (-frequencies[term_id], key)
            for key, term_id in self._term_ids.items()
            if min_document_count <= frequencies[term_id] <= max_document_count
        )
        keys = [key for _, key in ranked_keys]
        if allowed_words is not None:
            folded_words = set(map(str.casefold, allowed_words))
            keys = [key for key in keys if spellings[key].casefold() in folded_words]
        keys = sorted(keys[:MAX_LEARNED_WORDS])
        return [spellings[key] for key in keys], matrix[:, [self._term_ids[key] for key in keys]].sorted_indices()
