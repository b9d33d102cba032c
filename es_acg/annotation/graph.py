"""The graph of features, images and words (Stathopoulos, Urban and Jose 2008, sections 2 and 3)."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import block_array, csr_array

from es_acg.annotation.dataset import build_csr_matrix, select_top_k
from es_acg.linalg import Indices, Matrix, Vector, normalize_rows


@dataclass(frozen=True)
class ImageGraph:
    """An undirected, unweighted graph.

    Attributes:
        adjacency: Symmetric and binary. The feature nodes come first, then the image nodes, then the word nodes.
        feature_count: The number of feature nodes.
        word_count: The number of word nodes.
    """

    adjacency: csr_array
    feature_count: int
    word_count: int

    @property
    def degrees(self) -> Vector:
        """The degree of each node. An isolated node has degree 1, which avoids division by zero."""
        degrees: Vector = np.maximum(np.diff(self.adjacency.indptr), 1.0)
        return degrees

    @property
    def word_nodes(self) -> Indices:
        """The node index of each word."""
        return np.arange(self.adjacency.shape[0] - self.word_count, self.adjacency.shape[0])


def build_image_graph(
    knn_graph: Indices, feature_images: Indices, tags: csr_array, word_edges: csr_array | None
) -> ImageGraph:
    """Link each feature to its neighbors and its image, and each image to its words.

    Args:
        knn_graph: Shape (feature_count, k), the nearest neighbors of each feature.
        feature_images: Shape (feature_count,), the image that each feature belongs to.
        tags: Binary, of shape (image_count, word_count).
        word_edges: Binary, of shape (word_count, word_count). None links no words.
    """
    feature_count = len(knn_graph)
    image_count, word_count = tags.shape
    feature_edges = build_csr_matrix(knn_graph, np.ones(knn_graph.shape), feature_count)
    image_edges = build_csr_matrix(feature_images[:, None], np.ones(feature_count), image_count)
    if word_edges is None:
        word_edges = csr_array((word_count, word_count))
    directed = block_array(
        [[feature_edges, image_edges, None], [None, None, tags], [None, None, word_edges]], format="csr"
    )
    return ImageGraph(csr_array((directed + directed.T) > 0, dtype=np.float64), feature_count, word_count)


@dataclass(frozen=True)
class WordCooccurrence:
    """The co-occurrence of words in text, for the normalized Google distance (NGD).

    Attributes:
        occurrences: Shape (document_count, word_count), with 1 where a search for the word matches the document.
        folds: Shape (document_count,), the cross-validation fold of each document.
        external_pairs: Shape (pair_count, 2), the word pairs for which an external corpus has hit counts.
        external_distances: Shape (pair_count,), the NGD of those pairs in that corpus.
    """

    occurrences: csr_array
    folds: Indices
    external_pairs: Indices
    external_distances: Vector

    def compute_distances(self, held_out_fold: int | None) -> Matrix:
        """Return the NGD of all word pairs, without the documents of `held_out_fold`.

        An external distance takes precedence over the one in the documents.
        """
        occurrences = self.occurrences[self.folds != held_out_fold]
        joint_counts = (occurrences.T @ occurrences).toarray()
        counts = joint_counts.diagonal()
        distances = compute_ngd(counts[:, None], counts, joint_counts, occurrences.shape[0])
        first_words, second_words = self.external_pairs.T
        distances[first_words, second_words] = distances[second_words, first_words] = self.external_distances
        return distances


def compute_ngd(first_counts: Matrix, second_counts: Matrix, joint_counts: Matrix, corpus_size: float) -> Matrix:
    """Return the normalized Google distance of Cilibrasi and Vitanyi, which the paper's equation 2 misprints.

    Args:
        first_counts: The hit counts of the first word of each pair.
        second_counts: The hit counts of the second word.
        joint_counts: The hit counts of both words together. Where it is 0, the distance is infinite.
        corpus_size: The number of documents in the corpus.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        numerator = np.log(np.maximum(first_counts, second_counts) / joint_counts)
        distances = numerator / np.maximum(np.log(corpus_size / np.minimum(first_counts, second_counts)), 1e-6)
    return np.where(joint_counts > 0, distances, np.inf)


def compute_ala_similarity(tags: csr_array) -> Matrix:
    """Return the similarity of all word pairs in `tags` by automatic local analysis (equation 3).

    It is the cosine between two words' rows of Jaccard coefficients.
    """
    joint_counts = (tags.T @ tags).toarray()
    counts = joint_counts.diagonal()
    profiles = normalize_rows(joint_counts / np.maximum(counts[:, None] + counts - joint_counts, 1))
    return profiles @ profiles.T


def build_word_edges(similarity: Matrix, k: int) -> csr_array:
    """Link each word to the `k` other words with the highest `similarity`, where that is positive."""
    off_diagonal = similarity.copy()
    np.fill_diagonal(off_diagonal, 0)
    neighbors = select_top_k(off_diagonal, k)
    is_positive = np.take_along_axis(off_diagonal, neighbors) > 0
    return build_csr_matrix(neighbors, is_positive.astype(np.float32), len(similarity))
