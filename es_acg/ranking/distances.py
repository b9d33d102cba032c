"""Distances between candidates. They are computed for selected columns, so that no caller needs the full matrix."""

from collections.abc import Callable

import numpy as np
lazy from scipy.sparse import csr_array

from es_acg.linalg import Indices, Matrix
from es_acg.ranking.terms import TermMatrix

# Takes candidate rows, and returns every candidate's distance to each of them, of shape (candidate_count, len(rows)).
type DistanceFunction = Callable[[Indices], Matrix]

# Work of quadratic cost uses only this many top candidates, the core. The others are scored relative to the core.
MAX_CORE_SIZE = 1000


def build_manhattan_distance(points: Matrix) -> DistanceFunction:
    """Return the L1 distance between the rows of `points`. On a graph's diffused points, it is the ACG distance."""
    coordinates = np.ascontiguousarray(points.T)

    # SciPy's cdist is slightly faster, but importing it would add 0.3 s to the first search.
    def compute_distances(rows: Indices) -> Matrix:
        distances = np.zeros((len(rows), len(points)), np.float32)
        differences = np.empty_like(distances)
        for values in coordinates:
            np.subtract(values, values[rows, None], out=differences)
            distances += np.abs(differences, out=differences)
        return distances.T

    return compute_distances


def build_visual_distance(vectors: Matrix) -> DistanceFunction:
    """Return the Euclidean distance between the rows of `vectors`."""
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    return lambda rows: _compute_euclidean_distances(vectors @ vectors[rows].T, squared_norms, rows)


def build_text_distance(terms: TermMatrix) -> DistanceFunction:
    """Return the Euclidean distance between the normalized tf-idf vectors of the documents in `terms`.

    Documents without text are as far apart as documents that share no term.
    """
    weights = np.log(1 + terms.row_count / terms.document_frequencies)[terms.token_terms].astype(np.float32)
    tf_idf = csr_array((weights, (terms.token_rows, terms.token_terms)), shape=(terms.row_count, len(terms.term_ids)))
    tf_idf = (tf_idf / (np.sqrt(tf_idf.power(2).sum(axis=1))[:, None] + 1e-9)).tocsr()
    squared_norms = np.ones(terms.row_count, np.float32)
    return lambda rows: _compute_euclidean_distances((tf_idf @ tf_idf[rows].T).toarray(), squared_norms, rows)


def average_distances(first: DistanceFunction, second: DistanceFunction) -> DistanceFunction:
    """Return the mean of the distances `first` and `second`."""
    return lambda rows: (first(rows) + second(rows)) / 2


def compute_gaussian_kernel(distances: Matrix, relative_bandwidth: float) -> Matrix:
    """Apply a Gaussian kernel to `distances`, with a bandwidth of `relative_bandwidth` times their mean."""
    exponents = np.square(distances / np.float32(relative_bandwidth * distances.mean() + 1e-3))
    # The cap keeps every value above zero, so that any row can be normalized.
    kernel: Matrix = np.exp(-np.minimum(exponents, 30, out=exponents))
    return kernel


def _compute_euclidean_distances(products: Matrix, squared_norms: Matrix, rows: Indices) -> Matrix:
    squared_distances = squared_norms[:, None] + squared_norms[rows] - 2 * products
    squared_distances[squared_distances < 1e-5] = 0  # The rounding error between duplicates.
    squared_distances[rows, np.arange(len(rows))] = 0
    distances: Matrix = np.sqrt(squared_distances)
    return distances
