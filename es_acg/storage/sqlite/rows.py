"""Reads many rows of the table `documents` in one statement."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from es_acg.document import Json
from es_acg.linalg import Indices
from es_acg.utils.serialization import decode_json, encode_json


def select_by_id(connection: sqlite3.Connection, columns: str, document_ids: Sequence[str]) -> Iterator[Any]:
    """Return `columns` of each of `document_ids` that exists, in no order."""
    sql = f"SELECT {columns} FROM documents WHERE id IN (SELECT value FROM json_each(?))"
    return connection.execute(sql, (encode_json(document_ids).decode(),))


def select_by_row_id(connection: sqlite3.Connection, columns: str, row_ids: Indices) -> Iterator[Any]:
    """Return `columns` in the order of `row_ids`. SQLite keeps the left side of a CROSS JOIN as the outer loop."""
    qualified_columns = ", ".join(f"documents.{column}" for column in columns.split(", "))
    sql = f"SELECT {qualified_columns} FROM json_each(?) AS row_ids CROSS JOIN documents ON number = row_ids.value"
    return connection.execute(sql, (encode_json(row_ids.tolist()).decode(),))


def read_sources(connection: sqlite3.Connection, row_ids: Indices) -> Iterator[Json]:
    """Return the user's fields of each of `row_ids`, in order."""
    return (decode_json(source) for (source,) in select_by_row_id(connection, "source", row_ids))
