"""Exact vector search in SQLite, on a copy of the packed vectors that is stored in blocks.

Block `n` has a fixed-size record for each row id from `n * BLOCK_SIZE`: the packed vector, or zeros if there is none.
A write changes its record in place, and a search reads whole blocks.
"""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from es_acg.linalg import Indices, QuantizedMatrix, Vector
from es_acg.storage.features import build_packed_dtype, get_vector_dimensions

# As float32, a block of 768 dimensions fits in a CPU's L2 cache. The size is part of the stored format.
BLOCK_SIZE = 128
# The blocks beyond this size are read from the file for every query.
MAX_CACHE_BYTES = 2**30
# A revision is a random number that changes with every write to its block. A counter could repeat in a file that has
# replaced another. The revisions have their own table, because an UPDATE rewrites a row's BLOB.
VECTOR_SCHEMA = [
    "CREATE TABLE IF NOT EXISTS vector_blocks (number INTEGER PRIMARY KEY, records BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS vector_block_revisions (number INTEGER PRIMARY KEY, revision INTEGER NOT NULL)",
]

_TABLES = ("vector_blocks", "vector_block_revisions")


class VectorBlockWriter:
    """Updates the blocks within the transaction of `connection`. A vector without `dimensions` counts as missing."""

    def __init__(self, connection: sqlite3.Connection, dimensions: int | None) -> None:
        self._connection = connection
        self._dimensions = dimensions
        self._empty_record = bytes(build_packed_dtype(dimensions or 1).itemsize)
        self._pending_records: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # By block, then by offset.

    def set_vector(self, row_id: int, packed_vector: bytes | None) -> None:
        """Buffer `packed_vector` as the vector of the document `row_id`. None removes its vector."""
        if not packed_vector or get_vector_dimensions(packed_vector) != self._dimensions:
            packed_vector = self._empty_record
        block_number, position = divmod(row_id, BLOCK_SIZE)
        self._pending_records[block_number][position * len(packed_vector)] = packed_vector

    def save_blocks(self) -> None:
        """Write the buffered vectors. Call it once, before the transaction commits."""
        for block_number, records in self._pending_records.items():
            if self._connection.execute("SELECT 1 FROM vector_blocks WHERE number = ?", (block_number,)).fetchone():
                self._update_block(block_number, records)
            elif any(record != self._empty_record for record in records.values()):
                block_bytes = BLOCK_SIZE * len(self._empty_record)
                self._connection.execute(
                    "INSERT INTO vector_blocks VALUES (?, zeroblob(?))", (block_number, block_bytes)
                )
                self._update_block(block_number, records)

    def _update_block(self, block_number: int, records: dict[int, bytes]) -> None:
        written_records = set()
        with self._connection.blobopen("vector_blocks", "records", block_number) as blob:
            for offset, record in records.items():
                blob.seek(offset)
                if blob.read(len(record)) != record:
                    blob.seek(offset)
                    blob.write(record)
                    written_records.add(record)
            blob.seek(0)
            is_empty = self._empty_record in written_records and blob.read() == bytes(len(blob))
        if is_empty:
            for table in _TABLES:
                self._connection.execute(f"DELETE FROM {table} WHERE number = ?", (block_number,))
        elif written_records:
            self._connection.execute("REPLACE INTO vector_block_revisions VALUES (?, random())", (block_number,))


class _Block(NamedTuple):
    """The documents of one block that have a vector."""

    row_ids: Indices
    scales: Vector
    values: QuantizedMatrix


class VectorScanner:
    """Scores every vector of one index, and caches its blocks between queries. Threads may share it."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], _Block] = {}  # By number and revision.
        self._lock = threading.Lock()

    def score_vectors(self, connection: sqlite3.Connection, probe: Vector) -> tuple[Indices, Vector]:
        """Return the ascending row ids with a vector, and each one's cosine to the float32 unit vector `probe`.

        The result is that of the snapshot of the transaction of `connection`.
        """
        row_ids: list[Indices] = [np.empty(0, np.int64)]
        scores: list[Vector] = [np.empty(0, np.float32)]
        for block in self._load_blocks(connection, len(probe)):
            row_ids.append(block.row_ids)
            # Unlike a matrix product, `vecdot` rounds equal rows equally at any position, so that duplicates tie.
            scores.append(np.vecdot(block.values.astype(np.float32), probe) * block.scales)
        return np.concatenate(row_ids), np.concatenate(scores)

    def clear_cache(self) -> None:
        """Free the cached blocks."""
        with self._lock:
            self._blocks = {}

    def _load_blocks(self, connection: sqlite3.Connection, dimensions: int) -> Iterator[_Block]:
        keys = connection.execute("SELECT number, revision FROM vector_block_revisions ORDER BY number").fetchall()
        cached_keys = keys[: MAX_CACHE_BYTES // (BLOCK_SIZE * dimensions)]
        with self._lock:
            # The stale blocks are freed before their replacements are read.
            self._blocks = blocks = {key: self._blocks[key] for key in cached_keys if key in self._blocks}
            blocks |= {key: _read_block(connection, key[0], dimensions) for key in cached_keys if key not in blocks}
        return (blocks.get(key) or _read_block(connection, key[0], dimensions) for key in keys)


def copy_vectors(connection: sqlite3.Connection, block_numbers: Iterable[int], dimensions: int | None) -> int:
    """Fill the blocks with `block_numbers` from `documents`, and return the number of vectors that were read.

    `connection` and `dimensions` are as in `VectorBlockWriter`.
    """
    sql = "SELECT number, vector FROM documents WHERE number >= ? AND number < ? AND vector NOT NULL"
    vector_count = 0
    for block_number in block_numbers:
        writer = VectorBlockWriter(connection, dimensions)
        for row in connection.execute(sql, (block_number * BLOCK_SIZE, (block_number + 1) * BLOCK_SIZE)):
            writer.set_vector(*row)
            vector_count += 1
        writer.save_blocks()
    return vector_count


def find_missing_blocks(connection: sqlite3.Connection) -> list[int]:
    """Return the numbers of the blocks that `connection` does not see, up to that of the last document."""
    (last_row_id,) = connection.execute("SELECT coalesce(max(number), 0) FROM documents").fetchone()
    existing_numbers = {number for (number,) in connection.execute("SELECT number FROM vector_block_revisions")}
    return [number for number in range(last_row_id // BLOCK_SIZE + 1) if number not in existing_numbers]


def rebuild_blocks(connection: sqlite3.Connection, dimensions: int | None) -> None:
    """Replace all blocks with ones for vectors of `dimensions`, within the transaction of `connection`."""
    for table in _TABLES:
        connection.execute(f"DELETE FROM {table}")
    copy_vectors(connection, find_missing_blocks(connection), dimensions)


def select_top_rows(
    row_ids: Indices, scores: Vector, size: int, filter_rows: Callable[[Indices], Indices]
) -> tuple[Indices, Vector]:
    """Return the `size` best of the ascending `row_ids` that pass a filter, and their `scores`. A lower id wins a tie.

    `filter_rows` returns those of some ascending row ids that pass. It is called on batches in order of decreasing
    score, which double in size, until `size` rows have passed.
    """
    passed = row_ids[:0]
    visited_count, upper_bound = 0, np.inf
    while len(passed) < size and visited_count < len(scores):
        remaining_count = max(len(scores) - max(size, 2 * visited_count), 0)
        lower_bound = np.partition(scores, remaining_count)[remaining_count]
        batch = row_ids[(scores >= lower_bound) & (scores < upper_bound)]
        passed = np.concatenate([passed, filter_rows(batch)])
        visited_count, upper_bound = visited_count + len(batch), lower_bound
    passed_scores = scores[np.searchsorted(row_ids, passed)]
    top_positions = np.lexsort((passed, -passed_scores))[:size]
    return passed[top_positions], passed_scores[top_positions]


def _read_block(connection: sqlite3.Connection, block_number: int, dimensions: int) -> _Block:
    with connection.blobopen("vector_blocks", "records", block_number, readonly=True) as blob:
        records = np.frombuffer(blob.read(), build_packed_dtype(dimensions))
    # A vector of unit norm has a scale of at most 1. An imported one may be damaged.
    positions = np.flatnonzero((records["scale"] > 0) & (records["scale"] <= 1))
    return _Block(block_number * BLOCK_SIZE + positions, records["scale"][positions], records["values"][positions])
