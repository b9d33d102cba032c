"""Candidate tags, and the decision rule that selects an image's tags from them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from es_acg.linalg import Indices, Mask, Matrix, Vector

# The most tags that the thresholds can select, and the least number of candidates that each scorer contributes.
MAX_THRESHOLDED_TAGS = 16

_CONFIDENT_SCORE = 0.5
# A word's threshold is this fraction of its mean probability on its top-scoring held-out images.
_TAG_THRESHOLD_RATIO = 0.33
# The number of those images, as a fraction of the word's expected frequency.
_TOP_IMAGE_FRACTION = 0.75
# The cosine that unrelated images reach in the whitened space.
_UNRELATED_SIMILARITY = 0.35
# The outlier thresholds are at most these fractions of the median nearest-neighbor similarities.
_MEDIAN_SIMILARITY_RATIOS = (0.8, 0.6)


@dataclass(frozen=True)
class TagCandidates:
    """The words that a method proposes for a batch of images.

    Attributes:
        words: Shape (image_count, candidate_count), indices into the vocabulary.
        is_valid: The same shape. It is false for a duplicate, and for a word that no example has.
        features: Shape (image_count, candidate_count, feature_count). A method that needs no calibration has one
            feature, which is its score.
        nearest_similarities: Shape (image_count, 2), the cosine to the nearest example in the embedding space and in
            the method's own space.
    """

    words: Indices
    is_valid: Mask
    features: Matrix
    nearest_similarities: Matrix


class CandidateGenerator(Protocol):
    """The interface of a tagging method."""

    def generate_candidates(self, vectors: Matrix, min_count: int) -> TagCandidates:
        """Propose at least `min_count` words, if there are so many, for `vectors` from `normalize_to_fixed_point`."""


def concatenate_candidates(batches: list[TagCandidates]) -> TagCandidates:
    """Concatenate `batches` along the image axis."""
    return TagCandidates(
        np.concatenate([batch.words for batch in batches]),
        np.concatenate([batch.is_valid for batch in batches]),
        np.concatenate([batch.features for batch in batches]),
        np.concatenate([batch.nearest_similarities for batch in batches]),
    )


@dataclass(frozen=True)
class TagSelector:
    """Selects the words with a score above 0.5 first, and the others by (score - tag threshold) * rarity weight.

    A frequent word has a low weight, so it only fills the positions for which no rarer word exceeds its threshold.

    Attributes:
        tag_thresholds: Shape (word_count,), the minimum score of each word.
        rarity_weights: Shape (word_count,).
        global_threshold: The minimum score of any word.
        outlier_thresholds: Shape (2,). An image is an outlier if one of its `nearest_similarities` is lower.
    """

    tag_thresholds: Vector
    rarity_weights: Vector
    global_threshold: float
    outlier_thresholds: Vector

    def select_tags(self, candidates: TagCandidates, scores: Matrix, top: int | None) -> tuple[Indices, Matrix]:
        """Return each image's words, in order of decreasing score and padded with -1, and their scores.

        Args:
            candidates: The words to select from.
            scores: Shape (image_count, candidate_count).
            top: The number of words to select. None selects those that reach the thresholds, and none for an outlier.
        """
        thresholds = self.tag_thresholds[candidates.words]
        is_eligible = candidates.is_valid
        if top is None:
            is_inlier = (candidates.nearest_similarities >= self.outlier_thresholds).all(axis=1, keepdims=True)
            is_eligible = is_eligible & is_inlier & (scores >= np.maximum(thresholds, self.global_threshold))
        margins = (scores - thresholds) * self.rarity_weights[candidates.words]
        priorities = np.where(scores > _CONFIDENT_SCORE, 1 + scores, margins)
        priorities[~is_eligible] = -np.inf
        columns = np.argsort(-priorities, kind="stable")[:, : top or MAX_THRESHOLDED_TAGS]
        scores = np.take_along_axis(np.where(is_eligible, scores, -np.inf), columns)
        order = np.argsort(-scores, kind="stable")
        scores = np.take_along_axis(scores, order)
        words = np.take_along_axis(candidates.words, np.take_along_axis(columns, order))
        return np.where(scores > -np.inf, words, -1), scores


def fit_tag_thresholds(words: Indices, probabilities: Vector, expected_counts: Vector) -> Vector:
    """Return a threshold for each word, which is higher for a word that the model predicts with more confidence.

    Args:
        words: The word of each held-out candidate.
        probabilities: The probability of each held-out candidate.
        expected_counts: Shape (word_count,), the expected number of held-out images that have each word.
    """
    order = np.lexsort((-probabilities, words))
    words = words[order]
    top_counts = np.ceil(_TOP_IMAGE_FRACTION * (expected_counts + 1))
    ranks_within_word = np.arange(len(words)) - np.searchsorted(words, words)
    is_top = ranks_within_word < top_counts[words]
    probability_sums = np.bincount(words[is_top], probabilities[order][is_top], len(expected_counts))
    thresholds: Vector = _TAG_THRESHOLD_RATIO * probability_sums / top_counts
    return thresholds


def fit_global_threshold(scores: Vector, labels: Mask, true_tag_count: int) -> float:
    """Return the threshold that maximizes micro-averaged F1, as the midpoint between two consecutive scores.

    Args:
        scores: The score of each held-out candidate.
        labels: Whether each candidate is correct.
        true_tag_count: The number of tags that the held-out images have, including those that are not candidates.
    """
    order = np.argsort(-scores, kind="stable")
    cutoff = np.argmax(np.cumsum(labels[order]) / (np.arange(1, len(order) + 1) + true_tag_count))
    return float(scores[order[cutoff : cutoff + 2]].mean())


def fit_outlier_thresholds(nearest_similarities: Matrix, vectors: Matrix) -> Vector:
    """Return thresholds below the first percentile of `nearest_similarities`, and well below their median.

    If every image has a near duplicate, those would be too high. The thresholds are therefore at most the similarity
    of unrelated images, which is estimated from all pairs of `vectors`.
    """
    pair_similarities = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    upper_bounds = [
        np.quantile(nearest_similarities, 0.01, axis=0),
        np.median(nearest_similarities, axis=0) * _MEDIAN_SIMILARITY_RATIOS,
        np.array([np.quantile(pair_similarities, 0.9), _UNRELATED_SIMILARITY]),
    ]
    thresholds: Vector = np.min(upper_bounds, axis=0)
    return thresholds
