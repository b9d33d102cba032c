"""The embedded index: storage in one SQLite file, with no server."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np

from es_acg.document import Json, get_field_values
from es_acg.report import Report
from es_acg.storage.base import (
    DeleteAction,
    DocumentFilter,
    IndexAction,
    Projection,
    Slice,
    Storage,
    StoredDocument,
    UpdateAction,
    WriteAction,
    WriteResult,
    WriteStatus,
)
from es_acg.storage.features import BINARY_KEYS, encode_changes, encode_features, hash_document_id
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.query_dsl import filter_source
from es_acg.storage.sqlite.clauses import MATCH_ALL, Clause
from es_acg.storage.sqlite.evaluator import Matches, QueryEvaluator
from es_acg.storage.sqlite.fulltext import FulltextWriter
from es_acg.storage.sqlite.query import parse_query
from es_acg.storage.sqlite.search import SqliteSearcher
from es_acg.storage.sqlite.upgrade import count_pending_vectors, upgrade_database
from es_acg.storage.sqlite.vectors import VectorBlockWriter, rebuild_blocks
from es_acg.utils.iterators import batch_items
from es_acg.utils.serialization import decode_json, encode_json

_SCAN_PAGE_SIZE = 1000
_MAX_TRANSACTION_ACTIONS = 2000
_HAS_VECTOR_CONDITIONS = {None: "", True: "AND vector NOT NULL", False: "AND vector IS NULL"}


class SqliteIndex(SqliteSearcher, Storage):
    """The embedded index at `path`."""

    @property
    @override
    def location(self) -> str:
        return str(self.database.path.resolve())

    @property
    @override
    def engine_url(self) -> None:
        return None

    @override
    def create_index(self, metadata: IndexMetadata) -> None:
        self.database.create_schema(metadata)

    @override
    def save_metadata(self, metadata: IndexMetadata) -> None:
        with self.database.begin_transaction(write=True) as connection:
            previous = self.database.read_metadata(connection)
            self.database.write_metadata(connection, replace(metadata, format_version=previous.format_version))
            if previous.format_version > 1 and metadata.dimensions != previous.dimensions:
                rebuild_blocks(connection, metadata.dimensions)

    @override
    def upgrade_format(self, report: Report) -> None:
        upgrade_database(self.database, report)

    @override
    def count_unsearchable_vectors(self) -> int:
        return count_pending_vectors(self.database)

    @override
    def prepare_predicted_tags(self) -> None:
        """Do nothing: every embedded index has the field."""

    @override
    def load_attachment(self) -> None:
        """Return None: es-acg creates every embedded index."""

    @override
    def get_documents(
        self, document_ids: Sequence[str], projection: Projection | None = None
    ) -> dict[str, StoredDocument]:
        self.get_metadata()  # Raises if the index is in a newer format.
        paths = projection.source_paths if projection else None
        rows = self._select_by_id(_list_columns(paths), document_ids)
        return {row[0]: _build_document(row, _decode_source(row), paths) for row in rows}

    @override
    def reload_documents(
        self, documents: Sequence[StoredDocument], projection: Projection | None = None
    ) -> list[StoredDocument | None]:
        document_ids = [document.document_id for document in documents]
        return list(map(self.get_documents(document_ids, projection).get, document_ids))

    @override
    def scan_documents(
        self, document_filter: DocumentFilter, projection: Projection | None = None
    ) -> Iterator[StoredDocument]:
        query = MATCH_ALL if document_filter.query is None else parse_query(document_filter.query, self.name)
        analyzer = self.get_metadata().analyzer
        lookup_cache: dict[Clause, Matches] = {}
        paths = projection.source_paths if projection else None
        sql = f"""SELECT id, {_list_columns(paths)} FROM documents
            WHERE (slot, id) > (?, ?) AND slot < ? {_HAS_VECTOR_CONDITIONS[document_filter.has_vector]}
            ORDER BY slot, id LIMIT {_SCAN_PAGE_SIZE}"""
        id_hashes = document_filter.slice.id_hashes
        last_key = id_hashes.start, ""
        while True:
            with self.database.begin_transaction() as connection:
                rows = connection.execute(sql, (*last_key, id_hashes.stop)).fetchall()
                sources = {row[1]: _decode_source(row) for row in rows}
                evaluator = QueryEvaluator(connection, analyzer, lookup_cache, sources)
                matching_row_ids = set(evaluator.find_matches(query, np.array(sorted(sources), np.int64))[0].tolist())
            for row in rows:
                if row[1] in matching_row_ids and _passes_document_filter(sources[row[1]], document_filter):
                    yield _build_document(row, sources[row[1]], paths)
            if len(rows) < _SCAN_PAGE_SIZE:
                return
            last_document_id = rows[-1][0]
            last_key = hash_document_id(last_document_id), last_document_id

    @override
    def count_documents(self, document_filter: DocumentFilter) -> int:
        if document_filter != DocumentFilter(slice=document_filter.slice):
            return sum(1 for _ in self.scan_documents(document_filter, Projection()))
        sql = "SELECT count(*) FROM documents"
        if document_filter.slice != Slice():
            id_hashes = document_filter.slice.id_hashes
            sql += f" WHERE slot >= {id_hashes.start} AND slot < {id_hashes.stop}"
        with self.database.begin_transaction() as connection:
            return int(connection.execute(sql).fetchone()[0])

    @override
    def write_documents(self, actions: Iterable[WriteAction]) -> Iterator[WriteResult]:
        for batch in batch_items(actions, _MAX_TRANSACTION_ACTIONS):
            with self.database.begin_transaction(write=True) as connection:
                metadata = self.database.read_metadata(connection)
                fulltext_writer = FulltextWriter(connection, metadata.analyzer)
                vector_writer = VectorBlockWriter(connection, metadata.dimensions)
                results = [_apply_action(connection, fulltext_writer, vector_writer, action) for action in batch]
                fulltext_writer.save_document_counts()
                if metadata.format_version > 1:
                    vector_writer.save_blocks()
            yield from results

    @override
    def write_features(self, updates: Iterable[UpdateAction]) -> Iterator[WriteResult]:
        return self.write_documents(updates)

    @override
    def refresh_index(self) -> None:
        """Do nothing: every write is visible when its result is yielded."""

    @override
    def close(self) -> None:
        self.database.close()
        self.vector_scanner.clear_cache()


def _list_columns(paths: list[str] | None) -> str:
    """Return the columns that follow `id` in a row. A BLOB that is not among the source `paths` is not read."""
    blobs = [key if paths is None or "acg" in paths or f"acg.{key}" in paths else "NULL" for key in BINARY_KEYS]
    return ", ".join(["number", "revision", "source", "acg", *blobs])


def _decode_source(row: Sequence[Any]) -> Json:
    """Return the `row` in the shape of an engine's `_source`, but with bytes in place of base64."""
    _, _, _, fields_json, features_json, *blobs = row
    binary_values = {key: blob for key, blob in zip(BINARY_KEYS, blobs, strict=True) if blob is not None}
    return {**decode_json(fields_json), "acg": decode_json(features_json) | binary_values}


def _build_document(row: Sequence[Any], source: Json, paths: list[str] | None) -> StoredDocument:
    if paths is not None:
        source = filter_source(source, paths or False) or {}
    return StoredDocument.from_source(row[0], row[1:3], source)


def _passes_document_filter(source: Json, document_filter: DocumentFilter) -> bool:
    return (
        (document_filter.origin is None or document_filter.origin in get_field_values(source, "acg.origins"))
        and (document_filter.site is None or document_filter.site in get_field_values(source, "acg.sites"))
        and document_filter.has_tags in (None, bool(source.get("tags")))
        and document_filter.has_predicted_tags in (None, bool(source.get("predicted_tags")))
    )


def _apply_action(
    connection: sqlite3.Connection,
    fulltext_writer: FulltextWriter,
    vector_writer: VectorBlockWriter,
    action: WriteAction,
) -> WriteResult:
    document_id = action.document_id if isinstance(action, IndexAction) else action.previous.document_id
    sql = "SELECT number, revision, source, acg FROM documents WHERE id = ?"
    row = connection.execute(sql, (document_id,)).fetchone()
    current_version = row and row[:2]
    if current_version != (action.previous and action.previous.version):
        return WriteResult(action, WriteStatus.CONFLICT)
    row_id = row and row[0]
    old_fields = decode_json(row[2]) if row else {}
    if isinstance(action, DeleteAction):
        connection.execute("DELETE FROM documents WHERE number = ?", (row_id,))
        fulltext_writer.update_document(row_id, old_fields, {})
        vector_writer.set_vector(row_id, None)
        return WriteResult(action, WriteStatus.SUCCEEDED)
    if isinstance(action, IndexAction):
        fields = action.fields
        features = dict.fromkeys(BINARY_KEYS) | (encode_features(action.features) if action.features else {})
    else:
        fields = old_fields | action.fields
        features = decode_json(row[3]) | encode_changes(action.features)
    columns = {key: features.pop(key) for key in BINARY_KEYS if key in features}
    try:
        columns |= {"source": encode_json(fields), "acg": encode_json(features)}
    except (TypeError, ValueError, RecursionError) as error:
        return WriteResult(action, WriteStatus.REJECTED, str(error))
    row_id = _save_row(connection, document_id, row_id, columns)
    fulltext_writer.update_document(row_id, old_fields, fields)
    if "vector" in columns:
        vector_writer.set_vector(row_id, columns["vector"])
    return WriteResult(action, WriteStatus.SUCCEEDED)


def _save_row(connection: sqlite3.Connection, document_id: str, row_id: int | None, columns: dict[str, Any]) -> int:
    """Update `columns` of the row `row_id`, or insert a row if it is None. Return the row's id."""
    if row_id is None:
        sql = f"INSERT INTO documents (id, slot, revision, {', '.join(columns)}) VALUES (?, ?, 1{', ?' * len(columns)})"
        return connection.execute(sql, (document_id, hash_document_id(document_id), *columns.values())).lastrowid or 0
    sql = f"UPDATE documents SET revision = revision + 1, {' = ?, '.join(columns)} = ? WHERE number = ?"
    connection.execute(sql, (*columns.values(), row_id))
    return row_id
