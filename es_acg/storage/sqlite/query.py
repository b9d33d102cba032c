"""Parses the subset of the query DSL that the embedded index supports."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
from es_acg.storage.query_dsl import parse_integer
from es_acg.storage.sqlite.clauses import (
    MATCH_ALL,
    MATCH_NONE,
    SEARCHABLE_FIELDS,
    Clause,
    IdsClause,
    IntersectionClause,
    MatchClause,
    SourceClause,
    UnionClause,
)
from es_acg.storage.sqlite.predicates import (
    build_field_predicate,
    build_terms_predicate,
    build_unsupported_error,
    combine_predicates,
    format_keyword,
    get_single_entry,
    parse_number,
    parse_range,
    parse_terms,
    validate_options,
)

__all__ = ["build_unsupported_error", "parse_query", "parse_request"]

MAX_NESTING_DEPTH = 20
MAX_CLAUSES = 1024
MAX_FULLTEXT_CLAUSES = 64

_SUPPORTED_KEYS = {"_source", "from", "min_score", "post_filter", "query", "size", "timeout", "track_total_hits"}
_OCCURRENCES = ("must", "filter", "should", "must_not")


def parse_request(request: Json, index_name: str) -> Clause:
    """Return the clause that the hits of `request` match: its `query` and `post_filter`. See `parse_query`."""
    if unsupported_keys := request.keys() - _SUPPORTED_KEYS:
        raise build_unsupported_error(f"[{min(unsupported_keys)}]")
    query = parse_query(request["query"], index_name) if "query" in request else MATCH_ALL
    if "post_filter" not in request:
        return query
    return IntersectionClause(must=(query,), filters=(parse_query(request["post_filter"], index_name),))


def parse_query(query: Any, index_name: str) -> Clause:
    """Parse the query DSL in `query`, for the index `index_name`. A query of conditions only gives a score of 1.

    Raises:
        InvalidRequestError: `query` is malformed, or has an unsupported clause or option.
    """
    clause = _QueryParser(index_name).parse_clause(query, "A query", 0)
    if isinstance(clause, IntersectionClause) and "bool" in query and not clause.must:
        return replace(clause, base_score=1)
    return _add_default_score(clause)


class _QueryParser:
    """Parses one query for the index `index_name`, and limits its size."""

    def __init__(self, index_name: str) -> None:
        self._index_name = index_name
        self._clause_count = 0
        self._fulltext_clause_count = 0

    def parse_clause(self, node: Any, description: str, depth: int) -> Clause:
        """Parse `node`, which is inside `depth` compound clauses. An error names it by `description`."""
        clause_type, body = get_single_entry(node, description)
        self._count_clause(clause_type, depth)
        match clause_type:
            case "bool":
                return self._parse_bool(body, depth + 1)
            case "constant_score":
                options = validate_options(body, clause_type, {"filter", "boost"})
                condition = self.parse_clause(options.get("filter"), "The [filter] of [constant_score]", depth + 1)
                return IntersectionClause(filters=(condition,), base_score=_parse_boost(options.get("boost", 1)))
            case "match" | "multi_match":
                return _parse_match(body) if clause_type == "match" else _parse_multi_match(body)
            case "match_all" | "match_none":
                boost = _parse_boost(validate_options(body, clause_type, {"boost"}).get("boost", 1))
                return IntersectionClause(base_score=boost) if clause_type == "match_all" else MATCH_NONE
        return self._parse_condition(clause_type, body)

    def _count_clause(self, clause_type: str, depth: int) -> None:
        self._clause_count += 1
        self._fulltext_clause_count += clause_type in ("match", "multi_match")
        for count, limit, unit in (
            (depth, MAX_NESTING_DEPTH, "levels of nesting"),
            (self._clause_count, MAX_CLAUSES, "clauses"),
            (self._fulltext_clause_count, MAX_FULLTEXT_CLAUSES, "full-text clauses"),
        ):
            if count > limit:
                raise InvalidRequestError(f"The query has more than {limit} {unit}. Simplify it.")

    def _parse_bool(self, body: Any, depth: int) -> Clause:
        options = validate_options(body, "bool", {*_OCCURRENCES, "minimum_should_match", "boost"})
        must, filters, should, must_not = (
            [self.parse_clause(node, f"A clause of [{name}]", depth) for node in _wrap_in_list(options.get(name, []))]
            for name in _OCCURRENCES
        )
        minimum = parse_integer(options.get("minimum_should_match", 0), "minimum_should_match", 0, MAX_CLAUSES)
        # The conditions in `must` add nothing to the score of a clause that ranks.
        scoring = [clause for clause in must if not _is_condition(clause)]
        base_score = not scoring and bool(must or not (filters or should or must_not))
        filters += filter(_is_condition, must)
        if should or minimum:
            minimum = minimum if must or filters else max(minimum, 1)
            scoring.append(UnionClause(tuple(map(_add_default_score, should)), minimum))
        required = [clause.predicate for clause in filters if isinstance(clause, SourceClause)]
        excluded = [clause.predicate for clause in must_not if isinstance(clause, SourceClause)]
        filters = [clause for clause in filters if not isinstance(clause, SourceClause)]
        must_not = [clause for clause in must_not if not isinstance(clause, SourceClause)]
        if required or excluded:  # As one clause, they parse each source once.
            filters.append(SourceClause(combine_predicates(required, excluded)))
        boost = _parse_boost(options.get("boost", 1))
        return IntersectionClause(tuple(scoring), tuple(filters), tuple(must_not), base_score, boost)

    def _parse_condition(self, clause_type: str, body: Any) -> Clause:
        if clause_type == "ids":
            ids = parse_terms(clause_type, validate_options(body, clause_type, {"values"}).get("values"))
            return IdsClause(tuple(map(format_keyword, ids)))
        if clause_type == "exists":
            field = validate_options(body, clause_type, {"field"}).get("field")
            if not isinstance(field, str) or "*" in field or field in ("_id", "_index"):
                raise build_unsupported_error(f"[exists] on [{field}]")
            return SourceClause(build_field_predicate(field, lambda value: value != {}))
        if clause_type not in ("term", "terms", "range"):
            raise build_unsupported_error(f"[{clause_type}]")
        field, operand = get_single_entry(body, f"[{clause_type}]")
        if clause_type == "range":
            return SourceClause(build_field_predicate("id" if field == "_id" else field, parse_range(operand)))
        terms = parse_terms(clause_type, operand)
        if field == "_id":
            return IdsClause(tuple(map(format_keyword, terms)))
        if field == "_index":
            return MATCH_ALL if self._index_name in terms else MATCH_NONE
        return SourceClause(build_field_predicate(field, build_terms_predicate(terms)))


def _is_condition(clause: Clause) -> bool:
    """Return whether `clause` is a term-level clause, or a `match_all` without a boost."""
    if isinstance(clause, IntersectionClause):
        return not (clause.must or clause.filters or clause.must_not) and clause.base_score * clause.boost == 1
    return isinstance(clause, IdsClause | SourceClause)


def _add_default_score(clause: Clause) -> Clause:
    return IntersectionClause(filters=(clause,), base_score=1) if _is_condition(clause) else clause


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_match(body: Any) -> MatchClause:
    field, value = get_single_entry(body, "[match]")
    options = {"query": value}
    if isinstance(value, dict):
        options = validate_options(value, "match", {"query", "operator", "boost"})
    return _parse_multi_match({**options, "fields": [field]})


def _parse_multi_match(body: Any) -> MatchClause:
    options = validate_options(body, "multi_match", {"query", "fields", "operator", "type", "tie_breaker", "boost"})
    match_type = options.get("type", "best_fields")
    term_operator = str(options.get("operator", "or")).lower()
    if match_type not in ("best_fields", "most_fields", "phrase") or term_operator not in ("and", "or"):
        raise build_unsupported_error(f"[multi_match] of type [{match_type}] with operator [{term_operator}]")
    if not isinstance(options.get("query"), str | int | float):
        raise InvalidRequestError("A [match] or [multi_match] needs the text to search for, under [query].")
    fields = options.get("fields") or ["*"]
    field_boosts: dict[str, float] = {}
    for field in _wrap_in_list(fields):
        pattern, _, boost = str(field).partition("^")
        names = [name for name in SEARCHABLE_FIELDS if fnmatchcase(name, pattern)]
        if not names:
            raise build_unsupported_error(f"a [match] on [{pattern}], which is none of {', '.join(SEARCHABLE_FIELDS)}")
        field_boosts |= dict.fromkeys(names, _parse_boost(boost or 1) * _parse_boost(options.get("boost", 1)))
    tie_breaker = _parse_boost(options.get("tie_breaker", match_type == "most_fields"))
    return MatchClause(str(options["query"]), field_boosts, term_operator == "and", tie_breaker, match_type == "phrase")


def _parse_boost(value: Any) -> float:
    boost = parse_number(value)
    if boost is None or not 0 <= boost <= 1e9:
        raise InvalidRequestError(f"[{value}] is not a valid boost. Use a number from 0 to 1e9.")
    return float(boost)
