"""Converts the filters `FIELD=VALUE`, `FIELD>=VALUE` and `FIELD<=VALUE` to query DSL."""

import re
from collections.abc import Sequence

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
from es_acg.storage.metadata import IndexMetadata

_FILTER = re.compile(r"(?P<field>[^=<>!*]+)(?P<operator>[<>]?=)(?P<value>.+)", re.DOTALL)
_MONTH_OR_DAY = re.compile(r"\d{4}-\d\d(-\d\d)?")


def add_filters(request: Json, filters: Sequence[str], metadata: IndexMetadata) -> Json:
    """Return `request` for the hits that pass all `filters`, on the index with `metadata`.

    Raises:
        InvalidRequestError: A filter is malformed.
    """
    if not filters:
        return request
    if "knn" in request:
        raise InvalidRequestError("filter cannot be combined with a top-level [knn]. Put the filter in [knn].")
    clauses = [_parse_filter(expression, metadata) for expression in filters]
    return {**request, "query": {"bool": {"must": [request.get("query", {"match_all": {}})], "filter": clauses}}}


def _parse_filter(expression: str, metadata: IndexMetadata) -> Json:
    match = _FILTER.fullmatch(expression.strip()) if isinstance(expression, str) else None
    if not match:
        raise InvalidRequestError(f"Invalid filter {expression!r:.60}. Use FIELD=VALUE, FIELD>=VALUE or FIELD<=VALUE.")
    field, value = match["field"].strip(), match["value"].strip()
    if match["operator"] == "=":
        return _build_equality_clause(field, value, metadata)
    if match["operator"] == ">=":
        return {"range": {field: {"gte": value}}}
    if _MONTH_OR_DAY.fullmatch(value) and not metadata.is_attached:
        value += "~"  # Dates are compared as strings there, and this sorts after every time in that month or day.
    return {"range": {field: {"lte": value}}}


def _build_equality_clause(field: str, value: str, metadata: IndexMetadata) -> Json:
    """Match the whole `value` of `field`. An analyzed field without a keyword subfield matches it as a phrase."""
    keyword_field = f"{field}.keyword"
    phrase: Json = {"multi_match": {"query": value, "type": "phrase", "fields": [field]}}
    if metadata.is_attached:  # The mapping is unknown. On a field that is not analyzed, a phrase is an exact match.
        without_keyword = {"bool": {"filter": [phrase], "must_not": [{"exists": {"field": keyword_field}}]}}
        return {"bool": {"should": [{"term": {keyword_field: value}}, without_keyword]}}
    if field in metadata.fields.text:
        return phrase
    return {"term": {keyword_field if field in (metadata.fields.tags, "predicted_tags") else field: value}}
