"""Evaluates a parsed query on sorted arrays of row ids."""

import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from es_acg.analysis import Analyzer
from es_acg.document import Json
from es_acg.linalg import Indices, Vector
from es_acg.storage.sqlite.clauses import (
    Clause,
    IdsClause,
    IntersectionClause,
    MatchClause,
    SourceClause,
    UnionClause,
    has_source_clause,
    is_indexed,
)
from es_acg.storage.sqlite.fulltext import score_documents
from es_acg.storage.sqlite.rows import read_sources, select_by_id

# Ascending row ids, and the score of each.
type Matches = tuple[Indices, Vector]


@dataclass(frozen=True)
class QueryEvaluator:
    """Finds the matches of clauses within one transaction.

    Attributes:
        connection: The connection of the transaction.
        analyzer: The index's analyzer.
        lookup_cache: The matches of each full-text and `ids` clause that has been evaluated.
        sources: The source of every row id in the scope, if the caller has read them already.
    """

    connection: sqlite3.Connection
    analyzer: Analyzer
    lookup_cache: dict[Clause, Matches] = field(default_factory=dict)
    sources: Mapping[int, Json] | None = None

    def find_matches(self, clause: Clause, scope: Indices | None = None) -> Matches:
        """Return the matches of `clause` among the ascending row ids in `scope`, or among all documents."""
        if scope is not None and not len(scope):
            return scope, np.zeros(0)
        match clause:
            case IntersectionClause():
                return self._intersect_matches(clause, scope)
            case UnionClause():
                return self._unite_matches(clause, scope)
            case SourceClause():
                row_ids = self._resolve_scope(scope)
                row_ids = row_ids[np.fromiter(map(clause.predicate, self._read_sources(row_ids)), bool)]
                return row_ids, np.zeros(len(row_ids))
        row_ids, scores = self._look_up_matches(clause)
        if scope is None or not len(row_ids):
            return row_ids, scores
        positions = np.searchsorted(row_ids, scope).clip(max=len(row_ids) - 1)
        positions = positions[row_ids[positions] == scope]
        return row_ids[positions], scores[positions]

    def _intersect_matches(self, clause: IntersectionClause, scope: Indices | None) -> Matches:
        """Evaluate the cheapest clause first, and each further clause only on the matches so far."""
        required = sorted(
            clause.must + clause.filters, key=lambda child: (not is_indexed(child), has_source_clause(child))
        )
        scored_matches = []
        for child in required:
            scope, child_scores = self.find_matches(child, scope)
            if child in clause.must:
                scored_matches.append((scope, child_scores))
        row_ids = self._resolve_scope(scope)
        for child in clause.must_not:
            row_ids = np.setdiff1d(row_ids, self.find_matches(child, row_ids)[0], assume_unique=True)
        scores = np.full(len(row_ids), float(clause.base_score))
        for child_row_ids, child_scores in scored_matches:
            scores += child_scores[np.searchsorted(child_row_ids, row_ids)]
        return row_ids, clause.boost * scores

    def _unite_matches(self, clause: UnionClause, scope: Indices | None) -> Matches:
        if not is_indexed(clause):
            scope = self._resolve_scope(scope)
        matches = [self.find_matches(child, scope) for child in clause.should]
        row_ids = np.unique(np.concatenate([child_ids for child_ids, _ in matches])) if scope is None else scope
        scores, match_counts = np.zeros(len(row_ids)), np.zeros(len(row_ids), int)
        for child_row_ids, child_scores in matches:
            positions = np.searchsorted(row_ids, child_row_ids)
            scores[positions] += child_scores
            match_counts[positions] += 1
        is_match = match_counts >= clause.minimum_count
        return row_ids[is_match], scores[is_match]

    def _look_up_matches(self, clause: MatchClause | IdsClause) -> Matches:
        if clause not in self.lookup_cache:
            if isinstance(clause, MatchClause):
                self.lookup_cache[clause] = score_documents(self.connection, self.analyzer, clause)
            else:
                row_ids = _sort_row_ids(select_by_id(self.connection, "number", clause.document_ids))
                self.lookup_cache[clause] = row_ids, np.zeros(len(row_ids))
        return self.lookup_cache[clause]

    def _resolve_scope(self, scope: Indices | None) -> Indices:
        return _sort_row_ids(self.connection.execute("SELECT number FROM documents")) if scope is None else scope

    def _read_sources(self, row_ids: Indices) -> Iterable[Json]:
        if self.sources is None:
            return read_sources(self.connection, row_ids)
        return map(self.sources.__getitem__, row_ids.tolist())


def _sort_row_ids(rows: Iterable[tuple[int]]) -> Indices:
    return np.sort(np.fromiter((row_id for (row_id,) in rows), np.int64))
