"""Reads training data from an index: the vocabulary, its examples and word co-occurrence. Predictions are not read."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from es_acg.annotation.dataset import NO_FOLD, Dataset, build_incidence_matrix
from es_acg.annotation.graph import WordCooccurrence, compute_ngd
from es_acg.annotation.options import SOURCES
from es_acg.encoders.registry import get_text_encoder
from es_acg.errors import IndexMismatchError, InvalidInputError
from es_acg.jobs.annotate.vocabulary import read_built_in_vocabulary
from es_acg.jobs.lexicon import Lexicon, extract_tag_terms, extract_text_terms
from es_acg.jobs.provenance import PREDICTED_TAGS_FIELD
from es_acg.linalg import Indices, Vector
from es_acg.storage.base import DocumentFilter, Projection, Storage, StoredDocument
from es_acg.storage.features import Feature, get_int8_bytes, get_vector_dimensions, hash_document_id
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.serialization import encode_json

MAX_EXAMPLES = 200_000

# A source is chosen automatically if it has this many examples, or covers this fraction of the index.
_MIN_COUNT_AND_FRACTION_BY_SOURCE = {"tags": (20, 0.05), "text": (200, 0.1)}
# From this many texts on, a word that occurs in only one is dropped.
_MIN_TEXTS_TO_DROP_SINGLETONS = 50
_MAX_TEXT_DOCUMENT_FRACTION = 0.6


@dataclass(frozen=True)
class TrainingSet:
    """A vocabulary and its examples.

    Attributes:
        source: The one of `SOURCES` that the words came from.
        words: The vocabulary.
        dataset: The examples. It is empty if `source` is `vocabulary`.
        id_hashes: The hash of each example's document id, in ascending order.
    """

    source: str
    words: list[str]
    dataset: Dataset
    id_hashes: Indices

    @property
    def dimensions(self) -> int:
        """The dimensions of the embeddings."""
        return int(self.dataset.quantized_vectors.shape[1])

    @cached_property
    def digest(self) -> str:
        """A hash of the contents. It is stored in documents, so its value for a given training set must not change."""
        hasher = hashlib.sha256(encode_json([self.source, self.words]))
        tags = self.dataset.tags
        for array in (self.id_hashes, self.dataset.quantized_vectors, tags.indices, tags.indptr):
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()[:8]

    def find_folds(self, id_hashes: Sequence[int]) -> Indices:
        """Return the fold of each of `id_hashes`, or `NO_FOLD` for a document that is not an example."""
        positions = np.searchsorted(self.id_hashes, id_hashes)
        is_example = np.append(self.id_hashes, -1)[positions] == id_hashes
        return np.where(is_example, np.append(self.dataset.folds, NO_FOLD)[positions], NO_FOLD)

    def __str__(self) -> str:
        if self.source == "vocabulary":
            return f"a vocabulary of {len(self.words):,} words"
        return f"{len(self.words):,} words from the {self.source} of {len(self.dataset):,} images"


def get_int8_vector(document: StoredDocument, dimensions: int) -> bytes | None:
    """Return the int8 values of the vector of `document`, or None if it has no vector of length `dimensions`."""
    vector = document.features.vector
    return get_int8_bytes(vector) if vector and get_vector_dimensions(vector) == dimensions else None


def get_index_dimensions(storage: Storage) -> int:
    """Return the dimensions of the vectors in `storage`.

    Raises:
        IndexMismatchError: The index cannot be annotated.
    """
    metadata = storage.get_metadata()
    if not metadata.dimensions:
        raise IndexMismatchError(f"{storage.name} has no image vectors. Index or crawl its images with a model first.")
    if PREDICTED_TAGS_FIELD in metadata.fields.text_and_tags:
        raise IndexMismatchError(
            f"{storage.name} uses predicted_tags as a text or tags field. Attach it again with other fields."
        )
    return metadata.dimensions


def read_training_set(
    storage: Storage, source: str | None = None, vocabulary: Sequence[str] | None = None
) -> TrainingSet:
    """Read a training set from a uniform sample of at most `MAX_EXAMPLES` documents.

    Args:
        storage: The index.
        source: One of `SOURCES`. None selects the first that has enough examples.
        vocabulary: The words for zero-shot tagging. With tags or text as the source, it restricts their words.
    """
    if source not in (None, *SOURCES):
        raise InvalidInputError(f"Unknown source learn_from={source!r}. Use one of: {', '.join(SOURCES)}.")
    dimensions = get_index_dimensions(storage)
    model_name = storage.get_metadata().model
    has_text_encoder = get_text_encoder(model_name) is not None
    if source is None and vocabulary and has_text_encoder:
        source = "vocabulary"

    if source != "vocabulary":
        storage.refresh_index()
        for candidate_source in [source] if source else list(_MIN_COUNT_AND_FRACTION_BY_SOURCE):
            training_set = _read_examples(storage, candidate_source, dimensions, vocabulary, has_text_encoder)
            example_count = len(training_set.dataset)
            min_count, min_fraction = _MIN_COUNT_AND_FRACTION_BY_SOURCE[candidate_source]
            if example_count and (
                source
                or not has_text_encoder
                or example_count >= min_count
                or example_count >= min_fraction * storage.count_documents(DocumentFilter())
            ):
                return training_set
        if source:
            restriction = " from the vocabulary" if vocabulary else ""
            raise InvalidInputError(
                f"No image in {storage.name} has {source}{restriction} to learn from. Index images that do."
            )

    if not has_text_encoder:
        origin = f"from {model_name}" if model_name else "of unknown origin"
        raise IndexMismatchError(
            f"{storage.name} has vectors {origin}, with no text encoder for zero-shot tagging. "
            "Add tags to some images, or index them again with the default model."
        )
    words = list(vocabulary or read_built_in_vocabulary())
    dataset = Dataset.create_with_folds(np.empty((0, dimensions), np.int8), build_incidence_matrix([], len(words)))
    return TrainingSet("vocabulary", words, dataset, np.empty(0, np.int64))


def _read_examples(
    storage: Storage, source: str, dimensions: int, allowed_words: Sequence[str] | None, has_text_encoder: bool
) -> TrainingSet:
    metadata = storage.get_metadata()
    uses_tags = source == "tags"
    field_names = metadata.fields.text
    if uses_tags:
        field_names = (metadata.fields.tags,) if metadata.fields.tags else ()
    elif has_text_encoder and not metadata.is_attached:
        # A title is often that of a page or a file, and describes the image less well than the text encoder does.
        field_names = ("alt", "caption")

    lexicon = Lexicon()
    vector_bytes = bytearray()
    id_hashes = []
    document_filter = DocumentFilter(has_vector=True, has_tags=uses_tags or None)
    documents = storage.scan_documents(document_filter, Projection(field_names, [Feature.VECTOR]))
    for document in islice(documents, MAX_EXAMPLES):
        if uses_tags:
            terms = extract_tag_terms(document.fields, metadata)
        else:
            terms = extract_text_terms(document.fields, field_names, metadata)
        vector = get_int8_vector(document, dimensions)
        if terms and vector:
            lexicon.add_document(terms)
            vector_bytes += vector
            id_hashes.append(hash_document_id(document.document_id))

    if uses_tags:
        words, tags = lexicon.build_vocabulary(1, allowed_words=allowed_words)
    else:
        min_document_count = 2 if len(id_hashes) >= _MIN_TEXTS_TO_DROP_SINGLETONS else 1
        max_document_count = max(2, _MAX_TEXT_DOCUMENT_FRACTION * len(id_hashes))
        words, tags = lexicon.build_vocabulary(min_document_count, max_document_count, allowed_words)
    has_words = np.diff(tags.indptr) > 0
    vectors = np.frombuffer(vector_bytes, np.int8).reshape(-1, dimensions)
    dataset = Dataset.create_with_folds(vectors[has_words], tags[has_words])
    return TrainingSet(source, words, dataset, np.array(id_hashes, np.int64)[has_words])


def read_cooccurrence(
    storage: Storage, training_set: TrainingSet, excluded_id_hashes: frozenset[int]
) -> WordCooccurrence:
    """Read the word statistics for `rwr-ngd`: matches in the text and snippets, and the hit counts from a wiki.

    Args:
        storage: The index.
        training_set: Gives the words, and the folds of the documents.
        excluded_id_hashes: The documents that must not be counted.
    """
    metadata = storage.get_metadata()
    # A word may be a phrase. It matches a document that has all of its terms.
    words_by_first_term = defaultdict(list)
    for word_index, word in enumerate(training_set.words):
        if terms := metadata.analyzer.extract_terms(word):
            words_by_first_term[terms[0]].append((word_index, set(terms)))

    rows = []
    id_hashes = []
    documents = storage.scan_documents(DocumentFilter(), Projection(features=[Feature.WORDS, Feature.SNIPPET_WORDS]))
    for document in islice(documents, MAX_EXAMPLES):
        id_hash = hash_document_id(document.document_id)
        if id_hash not in excluded_id_hashes:
            text = b" ".join(filter(None, [document.features.words, document.features.snippet_words])).decode()
            document_terms = set(metadata.analyzer.stem_words(text.split()))
            candidates = (entry for term in document_terms for entry in words_by_first_term.get(term, ()))
            rows.append([word_index for word_index, word_terms in candidates if word_terms <= document_terms])
            id_hashes.append(id_hash)
    occurrences = build_incidence_matrix(rows, len(training_set.words))
    pairs, distances = _compute_external_distances(metadata, training_set.words)
    return WordCooccurrence(occurrences, training_set.find_folds(id_hashes), pairs, distances)


def _compute_external_distances(metadata: IndexMetadata, words: list[str]) -> tuple[Indices, Vector]:
    """Return the pairs of `words` for which `es-acg snippets` has stored joint hits, and their distances."""
    hit_counts = metadata.fitted.get("hit_counts") or {"pairs": [], "total": 1}
    index_by_terms = {tuple(metadata.analyzer.extract_terms(word)): index for index, word in enumerate(words)}
    rows = []
    for *pair, joint_count in hit_counts["pairs"]:
        word_indices = [index_by_terms.get(tuple(metadata.analyzer.extract_terms(word))) for word in pair]
        if joint_count and None not in word_indices:
            rows.append([*word_indices, *(hit_counts["words"][word] for word in pair), joint_count])
    table = np.array(rows, np.int64).reshape(-1, 5)
    first_counts, second_counts, joint_counts = table[:, 2:].T.astype(float)
    return table[:, :2], compute_ngd(first_counts, second_counts, joint_counts, hit_counts["total"])
