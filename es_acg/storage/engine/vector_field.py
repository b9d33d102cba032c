"""The searchable copy of a document's vector: its mapping, its value and its query, for each `VectorIndex`."""

import numpy as np

from es_acg.document import Json
from es_acg.linalg import Vector
from es_acg.storage.base import Candidates
from es_acg.storage.features import FEATURES_FIELD, SEARCH_VECTOR_KEY, get_int8_bytes, pack_vector
from es_acg.storage.metadata import VectorIndex

SEARCH_VECTOR_FIELD = f"{FEATURES_FIELD}.{SEARCH_VECTOR_KEY}"
HAS_SEARCH_VECTOR_QUERY = {"exists": {"field": SEARCH_VECTOR_FIELD}}
# Settings that can only be given at creation. A new index gets the first entry that its engine accepts. They enable
# HNSW on OpenSearch, and keep the vector in `_source`, so that a user's own GET and PUT does not lose it.
VECTOR_SETTINGS_ALTERNATIVES: tuple[Json, ...] = (
    {"index.mapping.exclude_source_vectors": False},
    {"index.knn": True, "index.knn.derived_source.enabled": False},
    {"index.knn": True},
    {},
)

_HNSW_PARAMETERS = {"m": 16, "ef_construction": 100}
# The bounds of the queue length of an HNSW search. The upper one is the limit of both engines.
_MIN_QUEUE_LENGTH = 2000
_MAX_QUEUE_LENGTH = 10_000
# Scores a packed vector as 2 plus its cosine, or as 0 if it is invalid. The k-NN plugin's own script needs a
# `knn_vector` field, and without `index.knn` such a field fails a shard of OpenSearch 2.19.1 on every mapping update.
_COSINE_SCRIPT = """
BytesRef packed = doc['acg.vector'].value;
String query = params.vector;
int dimensions = query.length();
int zero = params.zero;
if (packed.length != dimensions + 4) return 0;
byte[] bytes = packed.bytes;
int start = packed.offset + 4;
long product = 0;
int squares = 0;
for (int i = 0; i < dimensions; i++) {
  int value = bytes[start + i];
  product += value * ((int) query.charAt(i) - zero);
  squares += value * value;
}
return squares == 0 ? 0 : 2 + product / Math.sqrt(squares) / params.norm;
"""


def build_vector_mapping(vector_index: VectorIndex, dimensions: int) -> Json:
    """Return the `properties` of an index that add the field for `vector_index`, with `dimensions`."""
    mapping: Json
    if vector_index is VectorIndex.ELASTICSEARCH_HNSW:
        mapping = {"type": "dense_vector", "element_type": "byte", "dims": dimensions, "similarity": "cosine"}
        mapping |= {"index": True, "index_options": {"type": "hnsw", **_HNSW_PARAMETERS}}
    else:
        method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil", "parameters": _HNSW_PARAMETERS}
        mapping = {"type": "knn_vector", "data_type": "byte", "dimension": dimensions, "method": method}
    return {FEATURES_FIELD: {"dynamic": False, "properties": {SEARCH_VECTOR_KEY: mapping}}}


def encode_search_vector(vector_index: VectorIndex, packed_vector: bytes) -> str | list[int]:
    """Return `packed_vector` in the shortest form that the engine of `vector_index` accepts."""
    values = get_int8_bytes(packed_vector)
    return values.hex() if vector_index is VectorIndex.ELASTICSEARCH_HNSW else np.frombuffer(values, np.int8).tolist()


def build_vector_query(vector_index: VectorIndex, vector: Vector, size: int, filters: list[Json]) -> Json:
    """Return a query on `vector_index` for the `size` documents nearest to `vector`, of those that match `filters`."""
    if vector_index is VectorIndex.OPENSEARCH_EXACT:
        documents = {"bool": {"filter": [{"exists": {"field": "acg.vector"}}, *filters]}}
        return {"script_score": {"query": documents, "script": _build_cosine_script(vector), "min_score": 0.5}}
    query_vector = encode_search_vector(vector_index, pack_vector(vector))
    queue_length = _get_queue_length(size)
    knn_filter = {"filter": {"bool": {"filter": filters}}} if filters else {}
    query: Json
    if vector_index is VectorIndex.ELASTICSEARCH_HNSW:
        knn = {"field": SEARCH_VECTOR_FIELD, "query_vector": query_vector, "num_candidates": queue_length}
        query = {"knn": {**knn, "k": queue_length, **knn_filter}}
    else:
        query = {"knn": {SEARCH_VECTOR_FIELD: {"vector": query_vector, "k": queue_length, **knn_filter}}}
    # Behind an alias, an index without vectors lacks the field. The filter makes it match nothing instead of failing.
    return {"bool": {"must": query, "filter": HAS_SEARCH_VECTOR_QUERY}}


def convert_score_to_cosine(vector_index: VectorIndex, score: float) -> float:
    """Return the cosine of a hit to which a query on `vector_index` gave `score`."""
    return score - 2 if vector_index is VectorIndex.OPENSEARCH_EXACT else 2 * score - 1


def may_be_truncated(candidates: Candidates, size: int) -> bool:
    """Return whether an alias's filter may have cost `candidates`, an OpenSearch HNSW search for `size`, a nearer hit.

    OpenSearch applies that filter to each shard's nearest documents, so the ones that remain may be too few.
    """
    shard_count = candidates.response["_shards"]["total"]
    queue_length = _get_queue_length(size)
    # One shard's remaining documents are its nearest, though the end of the queue has the lowest recall.
    required_count = max(size, queue_length // 2) if shard_count == 1 else shard_count * queue_length
    total = candidates.response["hits"].get("total", 0)  # A caller's URL parameters may omit it, or make it a number.
    return bool((total["value"] if isinstance(total, dict) else total) < required_count)


def _build_cosine_script(vector: Vector) -> Json:
    """Pass `vector` as one character for each dimension, which Painless reads more quickly than a list of numbers."""
    zero = 0x6000  # Every value stays above the control characters and below the surrogates.
    values = np.rint(vector / np.abs(vector).max() * 0x4000).astype(int)
    characters = "".join(map(chr, values + zero))
    return {
        "source": _COSINE_SCRIPT,
        "params": {"vector": characters, "zero": zero, "norm": float(np.linalg.norm(values))},
    }


def _get_queue_length(size: int) -> int:
    return min(max(size, _MIN_QUEUE_LENGTH), _MAX_QUEUE_LENGTH)
