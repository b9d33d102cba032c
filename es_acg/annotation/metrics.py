"""Annotation quality metrics (Stathopoulos, Urban and Jose 2008, section 4)."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from es_acg.linalg import Vector


@dataclass(frozen=True)
class TaggingMetrics:
    """The quality of the predicted tags on a test set.

    Attributes:
        accuracy: The fraction of an image's true tags that were predicted, averaged over the images.
        normalized_score: That fraction, minus the fraction of the other words that were predicted.
        precision: The macro average over the words that occur in the ground truth.
        recall: The macro average over the same words.
        f1: The harmonic mean of `precision` and `recall`.
        recalled_word_count: The number of words with at least one true positive.
        micro_precision: The fraction of all predicted tags that are correct.
    """

    accuracy: float
    normalized_score: float
    precision: float
    recall: float
    f1: float
    recalled_word_count: int
    micro_precision: float


def compute_image_scores(predicted: csr_array, expected: csr_array) -> tuple[Vector, Vector]:
    """Return each image's accuracy and normalized score.

    `predicted` and `expected` are binary matrices of shape (image_count, word_count).
    """
    true_positives = (predicted * expected).sum(axis=1)
    false_positives = predicted.sum(axis=1) - true_positives
    support = expected.sum(axis=1)
    accuracy = true_positives / np.maximum(support, 1)
    return accuracy, accuracy - false_positives / np.maximum(expected.shape[1] - support, 1)


def compute_tagging_metrics(predicted: csr_array, expected: csr_array) -> TaggingMetrics:
    """Score `predicted` against `expected`. Both are binary matrices of shape (image_count, word_count)."""
    accuracy, normalized_score = compute_image_scores(predicted, expected)
    true_positives = (predicted * expected).sum(axis=0)
    predicted_counts = predicted.sum(axis=0)
    support = expected.sum(axis=0)
    has_support = support > 0
    precision = float((true_positives / np.maximum(predicted_counts, 1))[has_support].mean())
    recall = float((true_positives[has_support] / support[has_support]).mean())
    return TaggingMetrics(
        accuracy=float(accuracy.mean()),
        normalized_score=float(normalized_score.mean()),
        precision=precision,
        recall=recall,
        f1=2 * precision * recall / (precision + recall) if precision else 0.0,
        recalled_word_count=int(np.count_nonzero(true_positives)),
        micro_precision=float(true_positives.sum() / max(predicted_counts.sum(), 1)),
    )
