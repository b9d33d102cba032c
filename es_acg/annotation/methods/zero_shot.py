"""Zero-shot tagging, by the similarity of an image's embedding to the text embeddings of the words."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np

from es_acg.annotation.dataset import normalize_to_fixed_point, select_top_k
from es_acg.annotation.selection import CandidateGenerator, TagCandidates, concatenate_candidates
from es_acg.linalg import Matrix, QuantizedMatrix

# The minimum score of a word, relative to the image's best word.
ZERO_SHOT_THRESHOLD = 0.1
# An image whose cosine to its best word is lower gets no tag.
ZERO_SHOT_OUTLIER_THRESHOLD = 0.05

# A pseudo-count that shrinks the mean of a small vocabulary toward zero.
_MEAN_SHRINKAGE_COUNT = 20
_MAX_SCORES_PER_BATCH = 2**22


@dataclass(frozen=True)
class WordEmbeddings:
    """The text encoder's embeddings of a vocabulary.

    Attributes:
        quantized_vectors: Shape (word_count, dimensions).
        logit_scale: The factor that turns the encoder's text-image cosines into softmax logits.
    """

    quantized_vectors: QuantizedMatrix
    logit_scale: float


class ZeroShotTagger(CandidateGenerator):
    """Scores each word of `embeddings` by its softmax probability, divided by that of the image's best word.

    The word vectors are centered first. Without that, `labrador` leaves no probability for `dog`.
    """

    def __init__(self, embeddings: WordEmbeddings) -> None:
        self._word_vectors = normalize_to_fixed_point(embeddings.quantized_vectors)
        mean = self._word_vectors.sum(axis=0) / (len(self._word_vectors) + _MEAN_SHRINKAGE_COUNT)
        centered = self._word_vectors - mean
        self._centered_vectors = normalize_to_fixed_point(centered)
        self._logit_scale = embeddings.logit_scale * np.median(np.linalg.norm(centered, axis=1))

    @override
    def generate_candidates(self, vectors: Matrix, min_count: int) -> TagCandidates:
        batches = np.array_split(vectors, math.ceil(len(vectors) * len(self._word_vectors) / _MAX_SCORES_PER_BATCH))
        return concatenate_candidates([self._generate_batch(batch, min_count) for batch in batches])

    def _generate_batch(self, vectors: Matrix, min_count: int) -> TagCandidates:
        cosines = vectors @ self._centered_vectors.T
        words = np.sort(select_top_k(cosines, min_count))
        scores = np.exp(self._logit_scale * (np.take_along_axis(cosines, words) - cosines.max(axis=1, keepdims=True)))
        similarities = np.vecdot(vectors, self._word_vectors[cosines.argmax(axis=1)])
        return TagCandidates(words, np.ones(words.shape, bool), scores[..., None], np.c_[similarities, similarities])
