"""The visual coherence of groups of images, measured in a low-dimensional space."""

import numpy as np

from es_acg.linalg import Indices, Matrix, Vector, normalize_rows

_REDUCED_DIMENSIONS = 32
_REDUCTION_SAMPLE_SIZE = 256


def sample_rows_evenly(row_count: int, max_count: int) -> Indices:
    """Return up to `max_count` evenly spaced indices below `row_count`."""
    sample_size = min(row_count, max_count)
    return np.arange(sample_size) * row_count // max(sample_size, 1)


def reduce_dimensions(vectors: Matrix) -> Matrix:
    """Project `vectors` onto up to 32 directions of high variance, and normalize the rows.

    It takes one step of subspace iteration on a sample of the rows, so the cost is linear in both axes of `vectors`.
    """
    sample = vectors[:: 1 + len(vectors) // _REDUCTION_SAMPLE_SIZE]
    sample = sample - sample.mean(axis=0)
    basis = (sample @ sample[sample_rows_evenly(len(sample), _REDUCED_DIMENSIONS)].T).T @ sample
    eigenvalues, eigenvectors = np.linalg.eigh((basis @ basis.T).astype(np.float64))
    is_nonzero = eigenvalues > max(eigenvalues[-1] * 1e-6, 1e-12)
    orthonormalization = (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).astype(np.float32)
    coordinates = vectors @ basis.T
    return normalize_rows((coordinates - coordinates.mean(axis=0)) @ orthonormalization)


def compute_coherence(membership: Matrix, reduced_vectors: Matrix, weights: Vector) -> tuple[Vector, Vector]:
    """Return each group's coherence, and the sum of its members' weights.

    The coherence is the weighted mean cosine between two distinct members. It is near 0 for a random group.

    Args:
        membership: Shape (image_count, group_count), 1 where the image is in the group and otherwise 0.
        reduced_vectors: From `reduce_dimensions`.
        weights: Shape (image_count,).
    """
    sums = membership.T @ (np.column_stack([np.ones_like(weights), weights, reduced_vectors]) * weights[:, None])
    weight_sums = sums[:, 0]
    self_products = sums[:, 1]
    pair_products = np.square(sums[:, 2:]).sum(axis=1) - self_products
    return pair_products / np.maximum(np.square(weight_sums) - self_products, 1e-9), weight_sums
