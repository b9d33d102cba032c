"""Precomputed embeddings, from an array or a .npy file with one row for each row of a source."""

import os
from pathlib import Path
from tokenize import TokenError

import numpy as np

from es_acg.errors import InvalidInputError, format_exception
from es_acg.linalg import MAX_DIMENSIONS, Matrix, Vector
from es_acg.sources.files import build_read_error, format_path


def open_vectors(vectors: str | os.PathLike[str] | np.ndarray, row_count: int) -> Matrix:
    """Return `vectors` as a matrix of shape (row_count, dimensions). A file is memory-mapped.

    Raises:
        InvalidInputError: `vectors` is unreadable, is not numeric, or has another shape.
    """
    if isinstance(vectors, str | os.PathLike):
        name = format_path(vectors)
        matrix = _map_npy_file(Path(vectors).expanduser())
    else:
        name = "vectors"
        matrix = np.asarray(vectors)
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu" or (row_count and not matrix.shape[1]):
        raise InvalidInputError(
            f"{name} has dtype {matrix.dtype} and shape {matrix.shape}. Pass numbers of shape (rows, dimensions)."
        )
    if len(matrix) != row_count:
        raise InvalidInputError(
            f"{name} has {len(matrix):,} rows, but the source has {row_count:,}. Pass one vector for each row."
        )
    if matrix.shape[1] > MAX_DIMENSIONS:
        raise InvalidInputError(
            f"{name} has {matrix.shape[1]:,} dimensions, but the limit is {MAX_DIMENSIONS:,}. Pool the features."
        )
    return matrix


def read_vector(matrix: Matrix, row_index: int) -> Vector | None:
    """Return a float32 copy of row `row_index` of `matrix`, or None if it is all zeros or is not finite."""
    with np.errstate(over="ignore"):
        vector = matrix[row_index].astype(np.float32)
    return vector if 0 < np.abs(vector).max() < np.inf else None


def _map_npy_file(path: Path) -> Matrix:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise build_read_error(path, error) from None
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError) as error:
        raise InvalidInputError(
            f"{format_path(path)} is not a complete .npy file of numbers ({format_exception(error)}). Pickled objects "
            "and .npz are not supported. Write it with numpy.save(path, numpy.stack(vectors))."
        ) from None
