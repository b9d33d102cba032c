"""Upgrades an embedded index from format 1, by copying its vectors to blocks in many short transactions.

A writer of format 1, which may be an earlier release, does not update the blocks. Until the last transaction, triggers
therefore delete the block of each vector that is written, and that block is copied again.
"""

import sqlite3
from dataclasses import replace
from itertools import batched

from es_acg.report import Outcome, Report
from es_acg.storage.metadata import FORMAT_VERSION
from es_acg.storage.sqlite.database import SqliteDatabase
from es_acg.storage.sqlite.vectors import BLOCK_SIZE, VECTOR_SCHEMA, copy_vectors, find_missing_blocks

_BLOCKS_PER_TRANSACTION = 64
# By the name of each trigger, its event and the row that it refers to.
_TRIGGERS = {
    "upgrade_insert": ("INSERT", "new"),
    "upgrade_update": ("UPDATE OF vector", "new"),
    "upgrade_delete": ("DELETE", "old"),
}


def upgrade_database(database: SqliteDatabase, report: Report) -> None:
    """Upgrade `database` unless it is current, and count the copied vectors in `report`."""
    with database.begin_transaction() as connection:  # A current index may be read-only.
        if database.read_metadata(connection).format_version == FORMAT_VERSION:
            return
    with database.begin_transaction(write=True) as connection:
        if database.read_metadata(connection).format_version == FORMAT_VERSION:  # Another upgrade has just finished.
            return
        _prepare_schema(connection)
        block_numbers = find_missing_blocks(connection)
    for batch in batched(block_numbers, _BLOCKS_PER_TRANSACTION, strict=False):
        with database.begin_transaction(write=True) as connection:
            copied_count = copy_vectors(connection, batch, database.read_metadata(connection).dimensions)
        report.done[Outcome.UPGRADED] += copied_count
    with database.begin_transaction(write=True) as connection:
        metadata = database.read_metadata(connection)
        copied_count = copy_vectors(connection, find_missing_blocks(connection), metadata.dimensions)
        for name in _TRIGGERS:
            connection.execute(f"DROP TRIGGER IF EXISTS {name}")
        database.write_metadata(connection, replace(metadata, format_version=FORMAT_VERSION))
    report.done[Outcome.UPGRADED] += copied_count


def count_pending_vectors(database: SqliteDatabase) -> int:
    """Return the number of vectors that `upgrade_database` has yet to copy in `database`."""
    with database.begin_transaction() as connection:
        if database.read_metadata(connection).format_version == FORMAT_VERSION:
            return 0
        sql = "SELECT count(*) FROM documents WHERE vector NOT NULL"
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'vector_block_revisions'").fetchone():
            sql += f" AND number / {BLOCK_SIZE} NOT IN (SELECT number FROM vector_block_revisions)"
        return int(connection.execute(sql).fetchone()[0])


def _prepare_schema(connection: sqlite3.Connection) -> None:
    for statement in VECTOR_SCHEMA:
        connection.execute(statement)
    for name, (event, row) in _TRIGGERS.items():
        connection.execute(f"""CREATE TRIGGER IF NOT EXISTS {name} AFTER {event} ON documents BEGIN
            DELETE FROM vector_blocks WHERE number = {row}.number / {BLOCK_SIZE};
            DELETE FROM vector_block_revisions WHERE number = {row}.number / {BLOCK_SIZE}; END""")
