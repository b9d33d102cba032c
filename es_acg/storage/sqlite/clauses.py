"""The nodes of a parsed query. Each is hashed by its identity."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from es_acg.document import TEXT_FIELDS, Json

SEARCHABLE_FIELDS = (*TEXT_FIELDS, "tags", "predicted_tags")

type Clause = MatchClause | IdsClause | SourceClause | IntersectionClause | UnionClause


@dataclass(frozen=True, eq=False)
class MatchClause:
    """A `match` or `multi_match` clause.

    Attributes:
        text: The query text.
        field_boosts: The boost of each field to search.
        requires_all_terms: Whether one field must contain every term.
        tie_breaker: The weight of the fields other than the best one.
        is_phrase: Whether one value of a field must contain the terms consecutively.
    """

    text: str
    field_boosts: dict[str, float]
    requires_all_terms: bool = False
    tie_breaker: float = 0
    is_phrase: bool = False


@dataclass(frozen=True, eq=False)
class IdsClause:
    """Matches the documents with `document_ids`, with a score of 0."""

    document_ids: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class SourceClause:
    """Matches the documents whose source satisfies `predicate`, with a score of 0."""

    predicate: Callable[[Json], bool]


@dataclass(frozen=True, eq=False)
class IntersectionClause:
    """Matches the documents that match all of `must` and `filters`, and none of `must_not`.

    The score is `boost` times the sum of `base_score` and the scores of `must`.
    """

    must: tuple[Clause, ...] = ()
    filters: tuple[Clause, ...] = ()
    must_not: tuple[Clause, ...] = ()
    base_score: float = 0
    boost: float = 1


@dataclass(frozen=True, eq=False)
class UnionClause:
    """Matches the documents that match at least `minimum_count` of `should`. The score is the sum of their scores."""

    should: tuple[Clause, ...]
    minimum_count: int


MATCH_ALL = IntersectionClause(base_score=1)
MATCH_NONE = IdsClause(())


def is_indexed(clause: Clause) -> bool:
    """Return whether the full-text index or the id index bounds the matches of `clause`, so that no scan is needed."""
    match clause:
        case IntersectionClause():
            return any(map(is_indexed, clause.must + clause.filters))
        case UnionClause():
            return clause.minimum_count > 0 and all(map(is_indexed, clause.should))
    return not isinstance(clause, SourceClause)


def has_source_clause(clause: Clause) -> bool:
    """Return whether the evaluation of `clause` parses document sources."""
    match clause:
        case IntersectionClause():
            return any(map(has_source_clause, clause.must + clause.filters + clause.must_not))
        case UnionClause():
            return any(map(has_source_clause, clause.should))
    return isinstance(clause, SourceClause)


def drop_scoring_text(clause: Clause) -> Clause:
    """Return `clause` with `MATCH_ALL` in place of each full-text clause that contributes to the score."""
    match clause:
        case IntersectionClause():
            return replace(clause, must=tuple(map(drop_scoring_text, clause.must)))
        case UnionClause():
            return replace(clause, should=tuple(map(drop_scoring_text, clause.should)))
    return MATCH_ALL if isinstance(clause, MatchClause) else clause
