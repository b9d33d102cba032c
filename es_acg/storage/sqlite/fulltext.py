"""Full-text search in SQLite: one FTS5 table of stems for each field, scored with Lucene's BM25."""

import math
import sqlite3
from collections import Counter

import numpy as np

from es_acg.analysis import Analyzer
from es_acg.document import Json, get_field_strings
from es_acg.errors import InvalidRequestError
from es_acg.linalg import Indices, Vector
from es_acg.storage.sqlite.clauses import SEARCHABLE_FIELDS, MatchClause
from es_acg.storage.sqlite.rows import read_sources

MAX_QUERY_TERMS = 1024
# `field_sizes` has the number of documents that have each field, for the inverse document frequency.
FULLTEXT_SCHEMA = [
    "CREATE TABLE field_sizes (field TEXT PRIMARY KEY, documents INTEGER NOT NULL)",
    *(f"CREATE VIRTUAL TABLE stems_{field} USING fts5(stems, tokenize=ascii)" for field in SEARCHABLE_FIELDS),
    *(f"INSERT INTO field_sizes VALUES ('{field}', 0)" for field in SEARCHABLE_FIELDS),
]


class FulltextWriter:
    """Updates the FTS5 tables with the stems from `analyzer`, within the transaction of `connection`."""

    def __init__(self, connection: sqlite3.Connection, analyzer: Analyzer) -> None:
        self._connection = connection
        self._analyzer = analyzer
        self._document_count_changes: Counter[str] = Counter()

    def update_document(self, row_id: int, old_fields: Json, new_fields: Json) -> None:
        """Reindex each searchable field of the document `row_id` that differs between `old_fields` and `new_fields`."""
        for field in SEARCHABLE_FIELDS:
            if old_fields.get(field) == new_fields.get(field):
                continue
            if field in old_fields:
                cursor = self._connection.execute(f"DELETE FROM stems_{field} WHERE rowid = ?", (row_id,))
                self._document_count_changes[field] -= cursor.rowcount
            text = " | ".join(get_field_strings(new_fields, field))
            if terms := self._analyzer.extract_terms(text, cjk_unigrams=True):
                sql = f"INSERT INTO stems_{field} (rowid, stems) VALUES (?, ?)"
                self._connection.execute(sql, (row_id, " ".join(terms)))
                self._document_count_changes[field] += 1

    def save_document_counts(self) -> None:
        """Write the fields' document counts. Call it once, before the transaction commits."""
        self._connection.executemany(
            "UPDATE field_sizes SET documents = documents + ? WHERE field = ?",
            [(change, field) for field, change in self._document_count_changes.items()],
        )


def score_documents(connection: sqlite3.Connection, analyzer: Analyzer, match: MatchClause) -> tuple[Indices, Vector]:
    """Return the ascending row ids of the documents that satisfy `match`, and their BM25 scores.

    `analyzer` must be that of the index that `connection` reads.
    """
    terms = analyzer.extract_terms(match.text)
    term_counts = Counter(terms)
    term_count, unit = (len(terms), "terms in a phrase") if match.is_phrase else (len(term_counts), "distinct terms")
    if term_count > MAX_QUERY_TERMS:
        raise InvalidRequestError(f"The query has {term_count} {unit}, and the limit is {MAX_QUERY_TERMS}. Shorten it.")
    phrase = " ".join(terms) if match.is_phrase and len(terms) > 1 else None
    if phrase:
        term_counts = Counter([phrase])
    document_counts = dict(connection.execute("SELECT field, documents FROM field_sizes"))
    min_matched_terms = len(term_counts) if match.requires_all_terms else 1
    field_row_ids: list[Indices] = [np.empty(0, np.int64)]
    field_scores: list[Vector] = [np.empty(0)]
    for field, boost in match.field_boosts.items():
        if not (document_counts[field] and term_counts):
            continue
        postings = [_read_postings(connection, field, document_counts[field], term) for term in term_counts]
        row_ids, positions, matched_term_counts = np.unique(
            np.concatenate([term_row_ids for term_row_ids, _ in postings]), return_inverse=True, return_counts=True
        )
        term_scores = [scores * count for (_, scores), count in zip(postings, term_counts.values(), strict=True)]
        is_match = matched_term_counts >= min_matched_terms
        if phrase:
            sources = read_sources(connection, row_ids)
            is_match &= np.fromiter((_is_in_one_value(analyzer, phrase, source, field) for source in sources), bool)
        field_row_ids.append(row_ids[is_match])
        field_scores.append(boost * np.bincount(positions, np.concatenate(term_scores))[is_match])
    row_ids, positions = np.unique(np.concatenate(field_row_ids), return_inverse=True)
    scores = np.concatenate(field_scores)
    best_field_scores = np.zeros(len(row_ids))
    np.maximum.at(best_field_scores, positions, scores)
    return row_ids, best_field_scores + match.tie_breaker * (np.bincount(positions, scores) - best_field_scores)


def find_phrase_matches(connection: sqlite3.Connection, analyzer: Analyzer, phrase: str) -> list[int]:
    """Return the row ids of the documents whose text or tags contain `phrase`. The rest is as in `score_documents`."""
    fields = [field for field in SEARCHABLE_FIELDS if field != "predicted_tags"]
    sql = " UNION ".join(f"SELECT rowid FROM stems_{field}(:phrase)" for field in fields)
    fts_phrase = _quote_phrase(" ".join(analyzer.extract_terms(phrase)))
    return [row_id for (row_id,) in connection.execute(sql, {"phrase": fts_phrase})]


def _read_postings(
    connection: sqlite3.Connection, field: str, document_count: int, term: str
) -> tuple[Indices, Vector]:
    cursor = connection.execute(f"SELECT rowid, bm25(stems_{field}) FROM stems_{field}(?)", (_quote_phrase(term),))
    postings = np.fromiter(cursor, dtype=[("row_id", np.int64), ("bm25", np.float64)])
    # FTS5's idf drops to 1e-6 for a term that half of the documents have. Divide it out, and use Lucene's.
    odds = (document_count - len(postings) + 0.5) / (len(postings) + 0.5)
    fts5_idf = math.log(odds) if odds > 1 else 1e-6
    return postings["row_id"], postings["bm25"] * (-math.log1p(odds) / fts5_idf)


def _is_in_one_value(analyzer: Analyzer, phrase: str, source: Json, field: str) -> bool:
    """Check an FTS5 match of the stems in `phrase`, which may span two values of `field`, such as two tags."""
    values = get_field_strings(source, field)
    return len(values) == 1 or any(f" {phrase} " in f" {' '.join(analyzer.extract_terms(text))} " for text in values)


def _quote_phrase(phrase: str) -> str:
    return '"' + phrase.replace('"', '""') + '"'
