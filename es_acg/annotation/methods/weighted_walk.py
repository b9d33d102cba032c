"""The default method: random walks over images and words, with a weighted restart distribution.

The paper's walk leaves the query image by three edges of equal weight. These walks restart at many neighbors, each with
its own weight. `calibration` combines their visit counts with the word's frequency and the text encoder's scores.
"""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy.sparse import eye_array

from es_acg.annotation.dataset import Dataset, build_csr_matrix, normalize_to_fixed_point, select_top_k
from es_acg.annotation.methods.zero_shot import WordEmbeddings
from es_acg.annotation.neighbors import NeighborIndex
from es_acg.annotation.options import ModelOptions
from es_acg.annotation.selection import CandidateGenerator, TagCandidates, concatenate_candidates
from es_acg.annotation.solvers import build_transition_matrix, compute_expected_visits, prune_entries
from es_acg.linalg import Indices, Matrix, PcaModel, Vector

# The features of a candidate. A saved calibrator depends on their order.
VISUAL_FEATURE_NAMES = (
    "ridge_visits",
    "log_vote_visits",
    "nearest_similarity",
    "centroid_similarity",
    "log_frequency",
    "word_coherence",
)
# The features of a model that has a text encoder.
FEATURE_NAMES = (*VISUAL_FEATURE_NAMES, "text_similarity", "text_log_probability", "text_z_score", "text_reliability")

_WHITENED_DIMENSIONS = 256
_WHITENING_SHRINKAGE = 3
_VOTE_LOGIT_SCALE = 10
_KERNEL_GAMMA = 2
_RIDGE_PENALTY = 0.3
_MIN_EXPECTED_VISITS = 0.02
_BATCH_SIZE = 256


@dataclass(frozen=True)
class WhiteningTransform:
    """Soft PCA whitening. It attenuates the directions that all images share, which do not predict tags.

    Attributes:
        components: Shape (component_count, dimensions), rounded by `normalize_to_fixed_point`.
        projected_mean: Shape (component_count,).
        scales: Shape (component_count,).
    """

    components: Matrix
    projected_mean: Vector
    scales: Vector

    @classmethod
    def fit(cls, vectors: Matrix) -> WhiteningTransform:
        """Fit to `vectors`, of shape (sample_count, dimensions)."""
        pca = PcaModel.fit(vectors.astype(np.float64), _WHITENED_DIMENSIONS)
        components = normalize_to_fixed_point(pca.components)
        scales = pca.regularize_variances(_WHITENING_SHRINKAGE) ** -0.5
        return cls(components, (components @ pca.mean).astype(np.float32), scales.astype(np.float32))

    def transform_vectors(self, vectors: Matrix) -> Matrix:
        """Return `vectors` in the whitened space, with unit norm."""
        return normalize_to_fixed_point((vectors @ self.components.T - self.projected_mean) * self.scales)


class WeightedWalkTagger(CandidateGenerator):
    """Proposes the words that the walk visits most, that have the nearest centroids, or that the text encoder prefers.

    Args:
        dataset: The examples.
        options: Gives the restart probability and the neighbor count.
        whitening: The space in which images are compared.
        embeddings: The words' text embeddings, or None if the model has no text encoder.
    """

    def __init__(
        self, dataset: Dataset, options: ModelOptions, whitening: WhiteningTransform, embeddings: WordEmbeddings | None
    ) -> None:
        self._dataset = dataset
        self._whitening = whitening
        self._whitened_examples = np.concatenate(
            [whitening.transform_vectors(batch.vectors) for batch in dataset.iterate_batches()]
        )
        self._neighbor_index = NeighborIndex(self._whitened_examples, options.effective_neighbor_count)

        tags = dataset.tags
        frequencies = dataset.word_frequencies
        # From a word to an image and on to a word, without a restart at either step.
        damping = (1 - options.restart_probability) ** 2
        word_transition = prune_entries(damping * build_transition_matrix(tags.T) @ build_transition_matrix(tags), 1e-3)
        word_visits = compute_expected_visits(word_transition, eye_array(len(frequencies), format="csr"), 1e-5)
        self._example_visits = prune_entries(tags @ word_visits, _MIN_EXPECTED_VISITS).astype(np.float32)

        vector_sums = tags.T @ self._whitened_examples
        self._word_centroids = normalize_to_fixed_point(vector_sums)
        self._log_frequencies = np.log(frequencies + 0.5)
        # The mean cosine between two distinct examples of the word.
        pair_counts = np.maximum(frequencies * (frequencies - 1), 1)
        self._word_coherence = ((vector_sums**2).sum(axis=1) - frequencies) / pair_counts
        # Ranks a word that no example has below all others.
        self._unseen_penalties = np.where(frequencies > 0, 0, -1e3).astype(np.float32)
        self._text_scorer = embeddings and _TextScorer(dataset, embeddings)

    @override
    def generate_candidates(self, vectors: Matrix, min_count: int) -> TagCandidates:
        whitened = self._whitening.transform_vectors(vectors)
        neighbors = self._neighbor_index.find_neighbors(whitened)
        batches = (slice(start, start + _BATCH_SIZE) for start in range(0, len(vectors), _BATCH_SIZE))
        return concatenate_candidates(
            [self._generate_batch(vectors[rows], whitened[rows], neighbors[rows], min_count) for rows in batches]
        )

    def _generate_batch(self, vectors: Matrix, whitened: Matrix, neighbors: Indices, min_count: int) -> TagCandidates:
        neighbor_vectors = self._whitened_examples[neighbors]
        similarities = (neighbor_vectors @ whitened[:, :, None])[:, :, 0]
        ridge_visits = self._compute_word_visits(neighbors, _compute_ridge_weights(similarities, neighbor_vectors))
        votes = np.exp(_VOTE_LOGIT_SCALE * similarities)
        vote_visits = self._compute_word_visits(neighbors, votes / votes.sum(axis=1, keepdims=True))
        centroid_similarities = whitened @ self._word_centroids.T + self._unseen_penalties

        score_matrices = [ridge_visits + 1e-3 * centroid_similarities, centroid_similarities]
        if self._text_scorer:
            text_similarities = vectors @ self._text_scorer.word_vectors.T + self._unseen_penalties
            score_matrices.append(text_similarities)
        words = np.sort(np.hstack([select_top_k(scores, min_count) for scores in score_matrices]))
        is_valid = (np.diff(words, prepend=-1) > 0) & (self._unseen_penalties[words] == 0)

        features = [  # In the order of FEATURE_NAMES.
            np.take_along_axis(ridge_visits, words),
            np.log(np.take_along_axis(vote_visits, words) + 0.003),
            np.broadcast_to(similarities[:, :1], words.shape),
            np.take_along_axis(centroid_similarities, words),
            self._log_frequencies[words],
            self._word_coherence[words],
        ]
        if self._text_scorer:
            features += self._text_scorer.compute_features(text_similarities, words)
        nearest_vectors = normalize_to_fixed_point(self._dataset.quantized_vectors[neighbors[:, 0]])
        nearest_similarities = np.c_[np.vecdot(vectors, nearest_vectors), similarities[:, 0]]
        return TagCandidates(words, is_valid, np.stack(features, axis=2, dtype=np.float32), nearest_similarities)

    def _compute_word_visits(self, neighbors: Indices, restart_weights: Matrix) -> Matrix:
        restarts = build_csr_matrix(neighbors, restart_weights, len(self._dataset))
        visits: Matrix = (restarts @ self._example_visits).toarray()
        return visits


class _TextScorer:
    """Computes the text features of candidates. A word is reliable if its own examples have high z-scores."""

    def __init__(self, dataset: Dataset, embeddings: WordEmbeddings) -> None:
        self.word_vectors = normalize_to_fixed_point(embeddings.quantized_vectors)
        self._logit_scale = embeddings.logit_scale
        sample_similarities = dataset.sample_examples(2000).vectors @ self.word_vectors.T
        self._mean = sample_similarities.mean(axis=0)
        self._std = sample_similarities.std(axis=0) + 1e-3
        vector_sums = sum(batch.tags.T @ batch.vectors for batch in dataset.iterate_batches())
        deviation_sums = (vector_sums * self.word_vectors).sum(axis=1) - dataset.word_frequencies * self._mean
        self._reliability = deviation_sums / self._std / (dataset.word_frequencies + 3)

    def compute_features(self, similarities: Matrix, words: Indices) -> list[Matrix]:
        """Return the four text features of `words`, from the images' `similarities` to the whole vocabulary."""
        logits = self._logit_scale * (similarities - similarities.max(axis=1, keepdims=True))
        log_normalizers = np.log(np.exp(np.maximum(logits, -30)).sum(axis=1, keepdims=True))
        log_probabilities = np.take_along_axis(logits, words) - log_normalizers
        word_similarities = np.take_along_axis(similarities, words)
        z_scores = (word_similarities - self._mean[words]) / self._std[words]
        return [word_similarities, log_probabilities, z_scores, self._reliability[words]]


def _compute_ridge_weights(similarities: Matrix, neighbor_vectors: Matrix) -> Matrix:
    """Weight the neighbors by kernel ridge regression. Unlike in the vote, near duplicates share one weight.

    Args:
        similarities: Shape (image_count, k), between each image and its neighbors.
        neighbor_vectors: Shape (image_count, k, dimensions).
    """
    kernel = np.exp(_KERNEL_GAMMA * (neighbor_vectors @ neighbor_vectors.mT - 1))
    kernel += _RIDGE_PENALTY * np.eye(neighbor_vectors.shape[1], dtype=np.float32)
    return np.linalg.solve(kernel, np.exp(_KERNEL_GAMMA * (similarities - 1))[:, :, None])[:, :, 0]
