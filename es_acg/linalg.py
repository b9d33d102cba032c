"""Array types, and the linear algebra that ranking, annotation and storage share."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.floating[Any]]
type Matrix = NDArray[np.floating[Any]]
type QuantizedMatrix = NDArray[np.int8]
type Indices = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]

MAX_DIMENSIONS = 16_384
_MAX_EXACT_PCA_DIMENSIONS = 1024


def normalize_rows(rows: Matrix) -> Matrix:
    """Scale each of `rows` to unit L2 norm. A row of zeros is unchanged."""
    norms = np.sqrt(np.vecdot(rows, rows))[..., None]
    normalized: Matrix = rows / np.maximum(norms, 1e-12)
    return normalized


def scale_to_int8_range(rows: Matrix) -> Matrix:
    """Scale each of `rows` so that its largest absolute value is 127. A row of zeros is unchanged."""
    rows = np.asarray(rows, np.float32)
    peaks = np.abs(rows).max(axis=-1, keepdims=True)
    scaled: Matrix = rows / np.where(peaks, peaks, np.float32(1)) * np.float32(127)
    return scaled


def quantize_rows(rows: Matrix) -> QuantizedMatrix:
    """Quantize the direction of each of `rows` to int8, with a symmetric scale for each row."""
    quantized: QuantizedMatrix = np.rint(scale_to_int8_range(rows)).astype(np.int8)
    return quantized


@dataclass(frozen=True, eq=False)
class PcaModel:
    """The mean and the leading principal components of a set of vectors.

    Attributes:
        mean: Shape (dimensions,).
        components: Shape (component_count, dimensions), in order of decreasing variance.
        variances: Shape (component_count,), the variance along each component.
        total_variance: The sum of the variances along all dimensions.
    """

    mean: Vector
    components: Matrix
    variances: Vector
    total_variance: float

    @classmethod
    def fit(cls, vectors: Matrix, component_count: int) -> Self:
        """Fit up to `component_count` components to `vectors`, of shape (sample_count, dimensions)."""
        mean = vectors.mean(axis=0)
        centered = vectors - mean
        variances, components = _compute_principal_components(centered, component_count)
        total_variance = float(np.square(centered).sum(dtype=np.float64)) / len(vectors)
        return cls(mean, components, variances, total_variance)

    def regularize_variances(self, shrinkage: float) -> Vector:
        """Return the variances for soft whitening: each one plus `shrinkage` times the mean variance per dimension."""
        return self.variances + (shrinkage * self.total_variance / len(self.mean) + 1e-9)


def _compute_principal_components(centered: Matrix, component_count: int) -> tuple[Vector, Matrix]:
    """Return the variances and the components, as rows.

    The exact eigendecomposition is cubic in the dimensions, so high-dimensional rows are first reduced by randomized
    subspace iteration (Halko et al. 2011).
    """
    dimensions = centered.shape[1]
    basis: Matrix | None = None
    if dimensions > _MAX_EXACT_PCA_DIMENSIONS:
        basis = np.random.default_rng(0).standard_normal((dimensions, component_count + 128), np.float32)
        for _ in range(4):
            basis = np.linalg.qr(centered.T @ (centered @ basis)).Q
        centered = centered @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered / len(centered))
    if basis is not None:
        eigenvectors = basis @ eigenvectors
    variances = np.maximum(eigenvalues[::-1][:component_count], 0)
    return variances, eigenvectors.T[::-1][:component_count].copy()
