"""The SQLite file: its schema, its connection pool, its transactions and its errors."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from es_acg.errors import IndexNotFoundError, IndexUnavailableError, InvalidInputError
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.sqlite.fulltext import FULLTEXT_SCHEMA
from es_acg.storage.sqlite.vectors import VECTOR_SCHEMA
from es_acg.utils.serialization import decode_json, encode_json

_APPLICATION_ID = int.from_bytes(b"eacg")
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = [
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "CREATE TABLE info (json BLOB NOT NULL)",
    # `number` is the row id, and `slot` the id hash. The columns that a search reads come first, so that it never has
    # to skip over a thumbnail or a long text.
    """CREATE TABLE documents (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, slot INTEGER NOT NULL,
        revision INTEGER NOT NULL, vector BLOB, words BLOB, snippet_words BLOB,
        source BLOB NOT NULL, acg BLOB NOT NULL, thumbnail BLOB)""",
    "CREATE INDEX documents_by_slot ON documents (slot, id)",
    *FULLTEXT_SCHEMA,
    *VECTOR_SCHEMA,
]


class SqliteDatabase:
    """The database file at `path`. Threads may share it.

    It uses SQLite's rollback journal, so that an idle index is one file that can be copied or made read-only.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._idle_connections: list[tuple[sqlite3.Connection, int]] = []  # Each with the inode that it opened.
        self._lock = threading.Lock()
        self._parsed_metadata: tuple[bytes, IndexMetadata] | None = None

    def create_schema(self, metadata: IndexMetadata) -> None:
        """Create the file and its tables with `metadata`, unless they exist."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        with self.begin_transaction(write=True, allow_empty=True) as connection:
            if not _has_tables(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute("INSERT INTO info VALUES (?)", (encode_json(metadata.to_json()),))

    def read_metadata(self, connection: sqlite3.Connection) -> IndexMetadata:
        """Read the metadata within the transaction of `connection`. It is parsed again only if it has changed."""
        (data,) = connection.execute("SELECT json FROM info").fetchone()
        if self._parsed_metadata is None or self._parsed_metadata[0] != data:
            self._parsed_metadata = data, IndexMetadata.from_json(decode_json(data), str(self.path))
        return self._parsed_metadata[1]

    def write_metadata(self, connection: sqlite3.Connection, metadata: IndexMetadata) -> None:
        """Replace the stored metadata with `metadata`, within the transaction of `connection`."""
        connection.execute("UPDATE info SET json = ?", (encode_json(metadata.to_json()),))

    @contextmanager
    def begin_transaction(self, *, write: bool = False, allow_empty: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a transaction, which commits if the block succeeds.

        Args:
            write: Take the write lock at once. Other threads and processes wait for it.
            allow_empty: Accept a file that has no tables yet.
        """
        try:
            connection, inode = self._acquire_connection()
            try:
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    self._validate_application_id(connection, allow_empty)
                    yield connection
            finally:
                self._idle_connections.append((connection, inode))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB":
                raise self._build_foreign_file_error() from None
            raise IndexUnavailableError(
                f"Cannot use {self.path}: {error}. "
                "Check its disk space and permissions, and that no other program has locked it."
            ) from error

    def close(self) -> None:
        """Close the idle connections."""
        with self._lock:
            while self._idle_connections:
                self._idle_connections.pop()[0].close()

    def _acquire_connection(self) -> tuple[sqlite3.Connection, int]:
        """Return a connection to the file that is at the path now, which may have replaced an earlier one."""
        try:
            inode = self.path.stat().st_ino
        except FileNotFoundError:
            raise self._build_not_found_error() from None
        with self._lock:
            while self._idle_connections:
                connection, connection_inode = self._idle_connections.pop()
                if connection_inode == inode:
                    return connection, inode
                connection.close()
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        connection = sqlite3.connect(
            uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA cache_size = -32000")
        return connection, inode

    def _validate_application_id(self, connection: sqlite3.Connection, allow_empty: bool) -> None:
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            if _has_tables(connection):
                raise self._build_foreign_file_error()
            if not allow_empty:
                raise self._build_not_found_error()

    def _build_not_found_error(self) -> IndexNotFoundError:
        return IndexNotFoundError(
            f"There is no index at {self.path}. Run `es-acg index` first, or set target (--index) to another index."
        )

    def _build_foreign_file_error(self) -> InvalidInputError:
        return InvalidInputError(f"{self.path} is not an es-acg index. Set target (--index) to another file.")


def _has_tables(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
