"""The caches of the search pipeline, and their keys.

An order is cached under the query and under the text hits and vector hits that the caller's own searches returned.
So no caller is served an order that another caller's permissions produced, nor one whose documents have changed.
"""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache, cached

from es_acg.linalg import Matrix, Vector
from es_acg.ranking.collection_stats import CollectionStatistics
from es_acg.search.request import SearchRequest
from es_acg.search.response import WindowOrder
from es_acg.search.window import VectorSelection
from es_acg.storage.base import Candidates
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.serialization import compute_digest

DEFAULT_CACHE_BYTES = 64 * 2**20

# The approximate size of the Python objects of one entry, and of one concept or edge in an order.
_ENTRY_OVERHEAD_BYTES = 600
# The keys of a request body that determine which hits its window has.
_RETRIEVAL_KEYS = ("query", "knn", "post_filter", "collapse", "rescore")


class ByteBoundedCache[K: Hashable, V]:
    """A thread-safe LRU cache of at most `max_bytes`. `get_size` returns the size of a value, in bytes."""

    def __init__(self, max_bytes: int, get_size: Callable[[V], int]) -> None:
        self._entries: LRUCache[K, V] = LRUCache(max_bytes, lambda value: get_size(value) + _ENTRY_OVERHEAD_BYTES)
        self._lock = threading.Lock()

    def get_value(self, key: K) -> V | None:
        """Return the value of `key`, or None if it is not cached."""
        with self._lock:
            return self._entries.get(key)

    def set_value(self, key: K, value: V) -> None:
        """Cache `value` under `key`, unless it is larger than the whole cache."""
        with self._lock, suppress(ValueError):
            self._entries[key] = value


class RankedQuery(NamedTuple):
    """A query that has a cached order. `probe` is the vector of its vector search, if it has one."""

    probe: Vector | None


class CachedOrder(NamedTuple):
    """The `selection` of vector hits that joined a window, and the `order` of that window."""

    selection: VectorSelection
    order: WindowOrder


class SearchCache:
    """The caches that the requests of one process share, of `max_bytes` in total. A value of 0 disables them.

    Attributes:
        orders: The order for each pair of a query key and a window key.
        ranked_queries: The query keys that have an order for any window. Only these are worth a cache check, which
            costs a search.
        embeddings: The embeddings for each digest of a model name and either prompts or an image file.
    """

    def __init__(self, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.orders = ByteBoundedCache[tuple[str, str], CachedOrder](max_bytes * 7 // 8, _estimate_order_bytes)
        self.ranked_queries = ByteBoundedCache[str, RankedQuery](
            max_bytes // 16, lambda query: 0 if query.probe is None else query.probe.nbytes
        )
        self.embeddings = ByteBoundedCache[str, Matrix](max_bytes // 16, lambda vectors: vectors.nbytes)


def compute_query_key(
    index_name: str, metadata: IndexMetadata, request: SearchRequest, retrieval_mode: str, like_vector: Vector | None
) -> str:
    """Hash what the order depends on besides the hits.

    Args:
        index_name: The name of the index or alias.
        metadata: Its metadata.
        request: The request, whose page is ignored.
        retrieval_mode: The retrieval that is used.
        like_vector: The vector of the document that the request's `like` names, as the caller has read it.
    """
    collection = [index_name, metadata.model, metadata.fitted.get("background_sample")]
    retrieval = [request.retrieval, retrieval_mode, *(request.body.get(key) for key in _RETRIEVAL_KEYS)]
    ranking = [request.window_size, request.query_text, request.negative_texts, repr(request.options), request.like_id]
    example = request.image if like_vector is None else like_vector.tobytes()
    return compute_digest([collection, retrieval, ranking, compute_digest(example)])


def compute_window_key(*hit_lists: Candidates) -> str:
    """Hash the ids, scores and versions in `hit_lists`."""
    return compute_digest([[hits.keys, hits.scores, hits.versions, hits.collapse_values] for hits in hit_lists])


def get_collection_statistics(metadata: IndexMetadata) -> CollectionStatistics | None:
    """Return the statistics in `metadata`, if any have been fitted. Each fit is deserialized once."""
    return _deserialize_statistics(metadata) if metadata.fitted.get("background") else None


@cached(LRUCache(32), key=lambda metadata: metadata.fitted["background_sample"], lock=threading.Lock())
def _deserialize_statistics(metadata: IndexMetadata) -> CollectionStatistics:
    return CollectionStatistics.from_json(metadata.fitted["background"])


def _estimate_order_bytes(entry: CachedOrder) -> int:
    selection, order = entry
    ranking = order.ranking
    # Four arrays, the score parts and the projections have up to 8 bytes for each hit and column.
    column_count = 4 + len(ranking.parts) + len(ranking.concepts)
    object_count = len(ranking.concepts) + len(ranking.edges)
    value_count = column_count * len(order.positions) + 4 * len(selection.hit_rows)
    return 8 * value_count + object_count * _ENTRY_OVERHEAD_BYTES
