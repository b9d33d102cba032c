"""The tagged examples that a model is fitted on, and the array operations that all methods share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from es_acg.linalg import Indices, Mask, Matrix, QuantizedMatrix, normalize_rows

FOLD_COUNT = 10
# The fold of an image that is not an example.
NO_FOLD = -1

_BATCH_SIZE = 4096
_FIXED_POINT_SCALE = 2**11


@dataclass(frozen=True)
class Dataset:
    """Training examples, in cross-validation folds. An example is tagged only from the other folds.

    Attributes:
        quantized_vectors: Shape (example_count, dimensions).
        tags: Shape (example_count, word_count), with 1 where the example has the word.
        folds: Shape (example_count,), with values below `FOLD_COUNT`.
    """

    quantized_vectors: QuantizedMatrix
    tags: csr_array
    folds: Indices

    @classmethod
    def create_with_folds(cls, quantized_vectors: QuantizedMatrix, tags: csr_array) -> Dataset:
        """Assign the rows of `quantized_vectors` and `tags` to folds.

        Each fold is a contiguous range of rows, so a scan in the same order needs one fold's graph at a time.
        """
        example_count = len(quantized_vectors)
        return cls(quantized_vectors, tags, np.arange(example_count) * FOLD_COUNT // max(1, example_count))

    def __len__(self) -> int:
        return len(self.folds)

    def __getitem__(self, rows: Indices | Mask | slice) -> Dataset:
        return Dataset(self.quantized_vectors[rows], self.tags[rows], self.folds[rows])

    def iterate_batches(self) -> Iterator[Dataset]:
        """Yield consecutive subsets, which bounds the memory that `vectors` takes."""
        return (self[start : start + _BATCH_SIZE] for start in range(0, len(self), _BATCH_SIZE))

    def sample_examples(self, max_count: int) -> Dataset:
        """Return at most `max_count` evenly spaced examples."""
        return self[:: max(1, math.ceil(len(self) / max_count))]

    @property
    def vectors(self) -> Matrix:
        """The examples' unit vectors, of shape (example_count, dimensions)."""
        return normalize_to_fixed_point(self.quantized_vectors)

    @property
    def word_frequencies(self) -> Indices:
        """The number of examples that have each word, of shape (word_count,)."""
        return np.bincount(self.tags.indices, minlength=self.tags.shape[1])


def normalize_to_fixed_point(rows: Matrix | QuantizedMatrix) -> Matrix:
    """Scale each of `rows` to unit L2 norm, and round its values to multiples of 2**-11.

    Dot products of such rows are exact in float32, in any order of summation. An image therefore gets identical tags
    and scores in any batch: in a resumed run, in a slice, or alone.
    """
    rounded: Matrix = np.rint(normalize_rows(rows.astype(np.float32)) * _FIXED_POINT_SCALE)
    rounded /= _FIXED_POINT_SCALE
    return rounded


def build_incidence_matrix(rows: Sequence[Sequence[int]], column_count: int) -> csr_array:
    """Return a matrix of shape (len(rows), column_count), with 1 at the column indices that each of `rows` lists."""
    indices = np.fromiter((column for row in rows for column in sorted(row)), np.int32)
    row_offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return csr_array((np.ones(len(indices), np.float32), indices, row_offsets), shape=(len(rows), column_count))


def build_csr_matrix(columns: Indices, values: Matrix, column_count: int) -> csr_array:
    """Return a matrix of `column_count` columns, with `values` at `columns`. Both have the shape (row_count, k)."""
    row_offsets = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
    indices = columns.ravel().astype(np.int32)
    return csr_array((values.ravel(), indices, row_offsets), shape=(len(columns), column_count))


def select_top_k(scores: Matrix, k: int) -> Indices:
    """Return the columns of the `k` highest `scores` in each row, unordered, or all if there are at most `k`.

    Long rows are first reduced to the `k` groups of columns with the highest maxima, which takes about half the time of
    `np.argpartition` alone. This also decides between equal scores, so a change alters the tags of saved models.
    """
    row_count, column_count = scores.shape
    if k >= column_count:
        return np.broadcast_to(np.arange(column_count), scores.shape)
    group_size = math.isqrt(column_count // k)
    if group_size < 4:
        return np.argpartition(scores, -k)[:, -k:]
    # A group has every `group_count`-th column. The columns that are left over are always candidates.
    group_count, leftover_count = divmod(column_count, group_size)
    grouped_count = group_size * group_count
    top_groups = select_top_k(scores[:, :grouped_count].reshape(row_count, group_size, group_count).max(axis=1), k)
    members = (top_groups[:, None] + np.arange(0, grouped_count, group_count)[:, None]).reshape(row_count, -1)
    columns = np.hstack([members, np.broadcast_to(np.arange(grouped_count, column_count), (row_count, leftover_count))])
    return np.take_along_axis(columns, np.argpartition(np.take_along_axis(scores, columns), -k)[:, -k:])
