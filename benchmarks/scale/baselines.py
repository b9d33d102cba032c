"""Lower bounds: the time that the store itself takes to write, read and update the same documents, without es-acg."""

import sqlite3
import time
from collections.abc import Callable
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.service import create_temporary_index
from es_acg.storage.base import DocumentFilter
from es_acg.storage.engine.index import EngineIndex
from es_acg.storage.engine.vector_field import encode_search_vector
from es_acg.storage.features import FEATURES_FIELD, SEARCH_VECTOR_KEY, encode_binary_values, encode_features
from es_acg.utils.serialization import decode_base64, decode_json, encode_json

SAMPLE_SIZE = 20_000


class Baselines(NamedTuple):
    """Seconds per document."""

    write: float
    read: float
    update: float


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_baselines(storage, directory: Path) -> Baselines:
    sources = [
        {**document.fields, FEATURES_FIELD: encode_binary_values(encode_features(document.features))}
        for document in islice(storage.scan_documents(DocumentFilter()), SAMPLE_SIZE)
    ]
    if storage.engine_url:
        durations = _measure_engine(storage, sources)
    else:
        durations = _measure_sqlite(directory / "baseline.db", sources)
    return Baselines(*(duration / len(sources) for duration in durations))


def _measure_sqlite(path: Path, sources: list[dict]) -> list[float]:
    path.unlink(missing_ok=True)
    connection = sqlite3.connect(path)
    connection.execute("CREATE TABLE documents (id TEXT UNIQUE, source BLOB, predicted TEXT)")
    connection.execute("CREATE VIRTUAL TABLE words USING fts5(text, tokenize=porter)")

    def write_documents():
        with connection:
            rows = ((source["id"], encode_json(source)) for source in sources)
            connection.executemany("INSERT INTO documents (id, source) VALUES (?, ?)", rows)
            connection.executemany("INSERT INTO words VALUES (?)", ([source["text"]] for source in sources))

    def read_documents():
        return [encode_json(decode_json(source)) for (source,) in connection.execute("SELECT source FROM documents")]

    def update_documents():
        with connection:
            rows = ([source["id"]] for source in sources)
            connection.executemany("UPDATE documents SET predicted = 'a b' WHERE id = ?", rows)
            connection.executemany("INSERT INTO words VALUES (?)", [["a b"]] * len(sources))

    return [measure_seconds(write_documents), measure_seconds(read_documents), measure_seconds(update_documents)]


def _measure_engine(storage, sources: list[dict]) -> list[float]:
    client = storage.connection.client
    metadata = storage.get_metadata()
    if (vector_index := metadata.vector_indexes[storage.name]).has_field:
        for features in (source[FEATURES_FIELD] for source in sources):
            features[SEARCH_VECTOR_KEY] = encode_search_vector(vector_index, decode_base64(features["vector"]))
    with create_temporary_index(storage.engine_url) as index_name:
        EngineIndex(storage.connection, index_name).create_index(metadata)

        def send_bulk_requests(action, build_body):
            for batch in batched(sources, 1000, strict=False):
                pairs = [({action: {"_id": source["id"]}}, build_body(source)) for source in batch]
                lines = [encode_json(line) for pair in pairs for line in pair]
                assert not client.bulk(index=index_name, operations=lines, filter_path="errors")["errors"]
            client.indices.refresh(index=index_name)

        def read_documents():
            cursor = {}
            while hits := client.search(index=index_name, size=1000, sort="_doc", **cursor)["hits"]["hits"]:
                cursor = {"search_after": hits[-1]["sort"]}

        return [
            measure_seconds(lambda: send_bulk_requests("index", lambda source: source)),
            measure_seconds(read_documents),
            measure_seconds(lambda: send_bulk_requests("update", lambda _: {"doc": {"predicted_tags": ["a", "b"]}})),
        ]
