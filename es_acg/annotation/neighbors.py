"""Euclidean k-nearest-neighbor search: exact for small collections, and by an inverted file (IVF) for large ones."""

import math

import numpy as np

from es_acg.annotation.dataset import build_csr_matrix, normalize_to_fixed_point, select_top_k
from es_acg.linalg import Indices, Matrix

MAX_EXACT_SEARCH_SIZE = 15_000
# The recall that the probe count is tuned for, with a sample of the indexed vectors as queries.
TARGET_RECALL = 0.975
# Bounds the work for one query. Photographs need under half as many probes. Pure noise would need every list.
MAX_PROBE_COUNT = 128

_MEAN_CLUSTER_SIZE = 200
# Inverted lists are padded to one size, so that the scores of a batch of queries form one array.
_LIST_SIZE = 128
_MAX_SCORES_PER_BATCH = 2**24


class NeighborIndex:
    """A k-nearest-neighbor index. A query's result does not depend on the other queries in its batch.

    Args:
        vectors: Shape (vector_count, dimensions).
        k: The number of neighbors that a search returns, if there are so many vectors.
        max_exact_size: The largest `vector_count` for which no inverted file is built.

    Attributes:
        probe_count: The number of inverted lists that a query scans (nprobe), or 0 if the search is exact.
    """

    def __init__(self, vectors: Matrix, k: int, max_exact_size: int = MAX_EXACT_SEARCH_SIZE) -> None:
        self._k = min(k, len(vectors))
        self._vectors = np.asarray(vectors, np.float32)
        # The nearest vector v to a query q maximizes q·v - |v|²/2.
        self._half_squared_norms = np.einsum("ij,ij->i", self._vectors, self._vectors) / 2
        self.probe_count = 0
        if len(vectors) > max_exact_size:
            self._build_inverted_file()

    def find_neighbors(self, queries: Matrix) -> Indices:
        """Return the indices of the neighbors of `queries`, nearest first, in the shape (query_count, k)."""
        queries = np.asarray(queries, np.float32)
        search_batch = self._search_inverted_lists if self.probe_count else self._search_exhaustively
        batch_size = max(1, _MAX_SCORES_PER_BATCH // (self.probe_count * _LIST_SIZE or 8 * len(self._vectors)))
        starts = range(0, len(queries), batch_size)
        return np.concatenate([search_batch(queries[start : start + batch_size]) for start in starts])

    def _search_exhaustively(self, queries: Matrix) -> Indices:
        scores = queries @ self._vectors.T
        scores -= self._half_squared_norms
        return _rank_top_k(scores, self._k)

    def _build_inverted_file(self) -> None:
        """Partition the vectors into inverted lists, and set `probe_count` so that it reaches `TARGET_RECALL`."""
        list_ids = _build_inverted_lists(_assign_clusters(self._vectors))
        is_occupied = list_ids >= 0
        self._list_ids = list_ids
        self._list_vectors = self._vectors[list_ids] * is_occupied[..., None]
        self._list_half_squared_norms = np.where(is_occupied, self._half_squared_norms[list_ids], np.inf)
        self._centroids = normalize_to_fixed_point(self._list_vectors.sum(axis=1))

        queries = self._vectors[np.linspace(0, len(self._vectors) - 1, 512).astype(int)]
        # A query's first neighbor is the query itself.
        true_neighbors = self.find_neighbors(queries)[:, min(1, self._k - 1) :]
        vector_lists = np.empty(len(self._vectors), int)
        vector_lists[list_ids[is_occupied]] = np.nonzero(is_occupied)[0]
        list_ranks = np.argsort(np.argsort(-queries @ self._centroids.T))
        neighbor_list_ranks = np.take_along_axis(list_ranks, vector_lists[true_neighbors])
        probes_for_recall = int(np.quantile(neighbor_list_ranks, TARGET_RECALL)) + 1
        # Even the shortest lists must hold k vectors between them.
        probes_for_k = int(np.searchsorted(np.cumsum(np.sort(is_occupied.sum(axis=1))), self._k)) + 1
        probe_count = max(min(probes_for_recall, MAX_PROBE_COUNT), probes_for_k)
        if probe_count < len(list_ids) / 2:
            self.probe_count = probe_count

    def _search_inverted_lists(self, queries: Matrix) -> Indices:
        probed_lists = np.sort(select_top_k(queries @ self._centroids.T, self.probe_count))
        # Group the probes by list, so that each list takes one matrix product.
        probe_order = np.argsort(probed_lists, axis=None, kind="stable")
        offsets = np.searchsorted(probed_lists.ravel()[probe_order], np.arange(len(self._list_ids) + 1))
        scores = np.empty((probed_lists.size, _LIST_SIZE), np.float32)
        for list_index in np.flatnonzero(np.diff(offsets)):
            probes = probe_order[offsets[list_index] : offsets[list_index + 1]]
            dot_products = queries[probes // self.probe_count] @ self._list_vectors[list_index].T
            scores[probes] = dot_products - self._list_half_squared_norms[list_index]
        best_probes, positions = np.divmod(_rank_top_k(scores.reshape(len(queries), -1), self._k), _LIST_SIZE)
        neighbors: Indices = self._list_ids[np.take_along_axis(probed_lists, best_probes), positions]
        return neighbors


class StandardizedNeighborIndex:
    """A k-nearest-neighbor index over features that are scaled to zero mean and unit variance in each dimension.

    Args:
        vectors: Shape (vector_count, dimensions).
        k: The number of neighbors.

    Attributes:
        knn_graph: Shape (vector_count, k), each vector's neighbors among the other vectors.
    """

    def __init__(self, vectors: Matrix, k: int) -> None:
        self._mean = vectors.mean(axis=0)
        self._std = vectors.std(axis=0)
        self._std[self._std == 0] = 1
        standardized = self._standardize_vectors(vectors)
        self.knn_graph = _build_knn_graph(standardized, k)
        self._index = NeighborIndex(standardized, k)

    def find_neighbors(self, queries: Matrix) -> Indices:
        """Return the indices of the neighbors of `queries`, nearest first, in the shape (query_count, k)."""
        return self._index.find_neighbors(self._standardize_vectors(queries))

    def _standardize_vectors(self, vectors: Matrix) -> Matrix:
        standardized: Matrix = (vectors - self._mean) / self._std
        return standardized


def _build_knn_graph(vectors: Matrix, k: int) -> Indices:
    neighbors = NeighborIndex(vectors, k + 1).find_neighbors(vectors)
    is_self = neighbors == np.arange(len(vectors))[:, None]
    return np.take_along_axis(neighbors, np.argsort(is_self, kind="stable"))[:, :-1]


def _rank_top_k(scores: Matrix, k: int) -> Indices:
    columns = select_top_k(scores, k)
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns)))


def _assign_clusters(vectors: Matrix) -> Indices:
    """Return the cluster of each of `vectors`, by spherical k-means on a sample."""
    cluster_count = max(1, len(vectors) // _MEAN_CLUSTER_SIZE)
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: 60 * cluster_count]]
    centroids = normalize_to_fixed_point(sample[:cluster_count])
    for _ in range(8):
        clusters = (sample @ centroids.T).argmax(axis=1, keepdims=True)
        membership = build_csr_matrix(clusters, np.ones(clusters.shape, np.float32), cluster_count)
        centroids = normalize_to_fixed_point(membership.T @ sample)
    batches = np.array_split(vectors, math.ceil(len(vectors) / 8192))
    return np.concatenate([(batch @ centroids.T).argmax(axis=1) for batch in batches])


def _build_inverted_lists(clusters: Indices) -> Indices:
    """Split each cluster into the fewest lists. Return vector indices of shape (list_count, `_LIST_SIZE`), or -1."""
    inverted_lists = []
    for members in np.split(np.argsort(clusters, kind="stable"), np.cumsum(np.bincount(clusters))[:-1]):
        if len(members):
            inverted_lists += np.array_split(members, math.ceil(len(members) / _LIST_SIZE))
    return np.array([np.pad(ids, (0, _LIST_SIZE - len(ids)), constant_values=-1) for ids in inverted_lists])
