"""Separates a request's conditions from its text clauses, and builds the requests that include vector hits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from es_acg.document import Json
from es_acg.storage.base import HitKey
from es_acg.storage.metadata import FieldMapping
from es_acg.storage.query_dsl import (
    CONTEXT_KEYS,
    MATCH_ALL,
    MATCH_CLAUSES,
    build_keys_query,
    extract_query_text,
    wrap_in_list,
)
from es_acg.utils.serialization import encode_json

# The keys of a request that select or order hits in a way that a vector search cannot reproduce.
_UNSUPPORTED_KEYS = ("knn", "min_score", "rescore", "indices_boost", "terminate_after")
# The queries that retrieve a limited number of hits themselves.
_RETRIEVAL_CLAUSES = ("hybrid", "knn", "neural", "semantic")
_QUERY_STRING_CLAUSES = ("query_string", "simple_query_string")
# A field, a range or a negation in a query string.
_CONDITION_SYNTAX = re.compile(r"[:!<>\[\]{}]|(?<!\w)-|\bNOT\b")
_KEYWORD_SUBFIELDS = ("keyword", "raw")


class InseparableQueryError(Exception):
    """The conditions of a request cannot be separated from its text. `feature` names the cause."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"The request has {feature}, so its conditions cannot be separated from its text.")


@dataclass(frozen=True)
class QueryConditions:
    """What a request requires of a vector hit.

    Attributes:
        query: The request's query with `match_all` for each text clause, and without the documents that it demotes by
            a filter.
        has_text: Whether the request has a text clause.
        factor_query: Scores a hit with the factor by which the request's boosts and score functions scale its text
            score. None if that is the same for all documents.
    """

    query: Json
    has_text: bool = False
    factor_query: Json | None = None


_TEXT_ONLY = QueryConditions(MATCH_ALL, has_text=True)


def extract_conditions(request: Json, fields: FieldMapping) -> QueryConditions:
    """Return the conditions of `request`. A full-text clause is one too, unless it searches the text in `fields`.

    Raises:
        InseparableQueryError: A vector hit could violate a condition or a demotion of `request`.
    """
    for key in _UNSUPPORTED_KEYS:
        if request.get(key):
            raise InseparableQueryError("an engine rescorer" if key == "rescore" else f"[{key}]")
    query = request.get("query", MATCH_ALL)
    if b'"inner_hits":' in encode_json(query):  # An engine rejects two copies of a clause with inner hits.
        raise InseparableQueryError("[inner_hits]")
    return _split_query(query, [*fields.text_and_tags, "predicted_tags"])


def build_vector_request(request: Json, conditions: QueryConditions) -> Json:
    """Return the argument of `Searcher.search_vectors` for `request`, which has `conditions`."""
    body = {key: request[key] for key in (*CONTEXT_KEYS, "post_filter", "collapse") if key in request}
    return body if conditions.query == MATCH_ALL else {**body, "query": conditions.query}


def build_widened_request(
    request: Json,
    conditions: QueryConditions,
    keys: Sequence[HitKey],
    *,
    has_text_hits: bool,
    unfiltered_keys: Sequence[HitKey] = (),
) -> Json:
    """Return `request` with vector hits. A text match keeps its score and highlights, and any other hit scores 0.

    Args:
        request: The caller's request.
        conditions: Its conditions, which each vector hit must still meet.
        keys: The vector hits.
        has_text_hits: Whether the request's own hits are included.
        unfiltered_keys: The vector hits of `request` without its `post_filter`. The aggregations count those that
            the `post_filter` removes, as they do for text hits.
    """
    query = request.get("query", MATCH_ALL)
    keys_query = build_keys_query(keys)
    if unfiltered_keys:
        removed = {"bool": {"filter": [build_keys_query(unfiltered_keys)], "must_not": [request["post_filter"]]}}
        keys_query = {"bool": {"should": [keys_query, removed]}}
    filters = [conditions.query, keys_query]
    if not has_text_hits:
        return {**request, "query": {"bool": {"should": [query], "filter": filters, "minimum_should_match": 0}}}
    if not keys and not unfiltered_keys:
        return request
    return {**request, "query": {"bool": {"should": [query, {"bool": {"filter": filters}}], "minimum_should_match": 1}}}


def build_scoring_request(request: Json, keys: Sequence[HitKey], query: Json | None = None) -> Json:
    """Return a request that scores the documents with `keys` by `query`, or else by the query of `request`."""
    clauses = {"must": [query or request.get("query", MATCH_ALL)], "filter": [build_keys_query(keys)]}
    return _build_lookup_request(request, {"bool": clauses})


def build_rank_request(request: Json, min_score: float) -> Json:
    """Return a request for only the order of the hits of `request` that have `min_score` or more."""
    body = {key: request[key] for key in (*CONTEXT_KEYS, "query", "post_filter", "collapse") if key in request}
    return {**body, "min_score": min_score, "track_total_hits": False}


def build_document_request(request: Json, document_id: str) -> Json:
    """Return a request for the document with `document_id`, regardless of the conditions of `request`."""
    return _build_lookup_request(request, {"ids": {"values": [document_id]}})


def _build_lookup_request(request: Json, query: Json) -> Json:
    return {key: request[key] for key in CONTEXT_KEYS if key in request} | {"query": query, "track_total_hits": False}


def _split_query(query: Any, text_fields: Sequence[str]) -> QueryConditions:
    if not isinstance(query, dict) or len(query) != 1 or not isinstance(next(iter(query.values())), dict):
        raise InseparableQueryError("a malformed clause")
    ((clause_type, body),) = query.items()
    if clause_type in _RETRIEVAL_CLAUSES:
        raise InseparableQueryError(f"a [{clause_type}] query")
    if clause_type == "nested" and extract_query_text({"query": query}):
        raise InseparableQueryError("text in [nested]")
    if _is_text_clause(clause_type, body, text_fields):
        if clause_type in _QUERY_STRING_CLAUSES and _CONDITION_SYNTAX.search(str(body.get("query"))):
            raise InseparableQueryError(f"a field, a range or a negation in [{clause_type}]")
        return _TEXT_ONLY
    match clause_type:
        case "bool":
            return _split_bool(body, text_fields)
        case "dis_max" if _are_text_alternatives(body.get("queries"), "dis_max", text_fields):
            return _TEXT_ONLY
        case "pinned":
            organic = _split_query(body.get("organic"), text_fields)
            return replace(organic, factor_query={"pinned": {**body, "organic": organic.factor_query or MATCH_ALL}})
        case "boosting":
            positive = _split_query(body.get("positive"), text_fields)
            factor_query = {"boosting": {**body, "positive": positive.factor_query or MATCH_ALL}}
            return _exclude_documents(replace(positive, factor_query=factor_query), [body.get("negative")])
        case "function_score" | "script_score":
            return _split_score_functions(clause_type, body, text_fields)
    # Any other clause stays a condition, which can only reduce the vector hits.
    return QueryConditions(query)


def _split_bool(body: Json, text_fields: Sequence[str]) -> QueryConditions:
    required = [_split_query(clause, text_fields) for clause in wrap_in_list(body.get("must"))]
    optional: list[QueryConditions] = []
    should = wrap_in_list(body.get("should"))
    if (required or body.get("filter")) and body.get("minimum_should_match") in (None, 0, "0"):
        optional = [_split_query(clause, text_fields) for clause in should]
    elif _are_text_alternatives(should, "should", text_fields):
        required.append(_TEXT_ONLY)
    elif should:
        alternatives = {key: body[key] for key in ("should", "minimum_should_match") if key in body}
        required.append(QueryConditions({"bool": alternatives}, factor_query={"bool": alternatives}))

    # A boost for some documents is a demotion of the others, so it stays in the score.
    boosts = [part.query for part in optional if not part.has_text]
    must = [part.query for part in required] or [MATCH_ALL]
    clauses = {key: body[key] for key in ("filter", "must_not") if body.get(key)}
    if boosts:
        clauses["should"] = boosts
    is_unconditional = not clauses and all(query == MATCH_ALL for query in must)
    factors = [part.factor_query for part in required if part.factor_query]
    return QueryConditions(
        MATCH_ALL if is_unconditional else {"bool": {"must": must, **clauses}},
        has_text=any(part.has_text for part in required + optional),
        factor_query={"bool": {"must": factors or [MATCH_ALL], "should": boosts}} if factors or boosts else None,
    )


def _are_text_alternatives(clauses: Any, parent: str, text_fields: Sequence[str]) -> bool:
    """Return true if the alternative `clauses` of `parent` are all text, and false if none has text."""
    parts = [_split_query(clause, text_fields) for clause in wrap_in_list(clauses)]
    if not any(part.has_text for part in parts):
        return False
    if any(part != _TEXT_ONLY for part in parts):
        raise InseparableQueryError(f"both text and conditions in [{parent}]")
    return True


def _split_score_functions(clause_type: str, body: Json, text_fields: Sequence[str]) -> QueryConditions:
    if "min_score" in body:
        raise InseparableQueryError(f"[min_score] in [{clause_type}]")
    inner = _split_query(body.get("query", MATCH_ALL), text_fields)
    factor_query = {clause_type: {**body, "query": inner.factor_query or MATCH_ALL}}
    conditions = QueryConditions({clause_type: {**body, "query": inner.query}}, inner.has_text, factor_query)
    demotions = [function["filter"] for function in wrap_in_list(body.get("functions")) if _is_demotion(function)]
    # In a sum, a small weight is a small promotion.
    is_product = body.get("boost_mode") != "sum" and body.get("score_mode") != "sum"
    return _exclude_documents(conditions, demotions) if demotions and is_product else conditions


def _is_demotion(function: Any) -> bool:
    """Return whether the score `function` is a filter with a weight under 1."""
    if not isinstance(function, dict) or function.keys() != {"filter", "weight"}:
        return False
    try:
        return float(function["weight"]) < 1
    except TypeError, ValueError:
        raise InseparableQueryError("a malformed [weight]") from None


def _exclude_documents(conditions: QueryConditions, clauses: list[Any]) -> QueryConditions:
    return replace(conditions, query={"bool": {"must": [conditions.query], "must_not": clauses}})


def _is_text_clause(clause_type: str, body: Json, text_fields: Sequence[str]) -> bool:
    """Return whether the clause is a full-text one that searches any of `text_fields`, or an analyzed subfield."""
    if clause_type in MATCH_CLAUSES:
        patterns = list(body)
    elif clause_type in ("multi_match", "combined_fields", *_QUERY_STRING_CLAUSES):
        patterns = wrap_in_list(body.get("fields") or body.get("default_field") or "*")
    else:
        return False
    for pattern in (str(pattern).partition("^")[0] for pattern in patterns):
        parent, _, subfield = pattern.rpartition(".")
        if parent in text_fields and subfield not in _KEYWORD_SUBFIELDS:
            return True
        if any(fnmatchcase(field, pattern) for field in text_fields):
            return True
    return False
