"""Builds search requests, and reads the query text, the pagination and the source filter from a caller's request."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
lazy from es_acg.storage.metadata import IndexMetadata

# The limit on `from` + `size`, as in an engine's default `index.max_result_window`.
MAX_RESULT_WINDOW = 10_000
# The boost of `predicted_tags` in a text request. The user's text and tags have a boost of 1.
PREDICTED_TAGS_BOOST = 0.3
# The keys of a request that every search for it needs.
CONTEXT_KEYS = ("derived", "pit", "runtime_mappings", "timeout")
MATCH_ALL: Json = {"match_all": {}}
# The keys of a request that compute something over all matches.
SUMMARY_KEYS = {"aggregations", "aggs", "profile", "suggest"}
MATCH_CLAUSES = {"match", "match_phrase", "match_phrase_prefix", "match_bool_prefix"}

# For each compound query, the keys of the subqueries that contribute positively to the score.
_POSITIVE_SUBQUERIES = {
    "bool": ("must", "should"),
    "boosting": ("positive",),
    "dis_max": ("queries",),
    "function_score": ("query",),
    "hybrid": ("queries",),
    "nested": ("query",),
    "pinned": ("organic",),
    "script_score": ("query",),
}
_OPERAND = r'(?:[\w.]+:)?(?:"[^"]*"|\([^()]*\)|[^\s()]+)'
_NEGATION_OR_RANGE = re.compile(rf"(?:(?<![^\s(])[-!]|\bNOT\s+){_OPERAND}|[\w.]+:(?:[\[{{][^\]}}]*[\]}}]|[<>]\S+)")
_QUERY_STRING_SYNTAX = re.compile(r'\b(?:AND|OR)\b|[\w.]+:|[~^][\d.]*|[+|&()"*?\\]')
_MAX_QUERY_STRING_LENGTH = 1000


def build_text_request(text: str | None, metadata: IndexMetadata, excluded_phrases: Sequence[str] = ()) -> Json:
    """Return a request that searches the text, tags and predicted tags of an index.

    Args:
        text: The words to search for. None matches every document.
        metadata: The metadata of the index.
        excluded_phrases: A document that has one of these words or phrases is not a hit.
    """
    fields = [*metadata.fields.text, *filter(None, [metadata.fields.tags]), f"predicted_tags^{PREDICTED_TAGS_BOOST}"]
    options: Json = {"fields": fields}
    if metadata.is_attached:  # A user's own field may be numeric, or not indexed.
        options["lenient"] = True
    query = {"match_all": {}} if text is None else {"multi_match": {"query": text, **options}}
    exclusions = [{"multi_match": {"query": phrase, "type": "phrase", **options}} for phrase in excluded_phrases]
    return {"query": {"bool": {"must": [query], "must_not": exclusions}} if exclusions else query}


def build_page_request(request: Json, start: int, size: int, source_fields: Sequence[str] = ()) -> Json:
    """Return `request` for `size` hits from offset `start`, each with `source_fields` only."""
    return {**request, "from": start, "size": size, "_source": list(source_fields) or False}


def has_summaries(request: Json) -> bool:
    """Return whether `request` computes anything but the total over all of its matches."""
    return not SUMMARY_KEYS.isdisjoint(request)


def remove_summaries(request: Json) -> Json:
    """Return `request` without the parts that `has_summaries` detects."""
    return {key: value for key, value in request.items() if key not in SUMMARY_KEYS}


def build_sample_request(size: int, source_fields: Sequence[str]) -> Json:
    """Return a request for any `size` documents with their `source_fields`, and the exact document count."""
    return {"size": size, "_source": list(source_fields), "track_total_hits": True}


def build_access_check_request() -> Json:
    """Return the cheapest request that fails if the caller may not search the index."""
    return {"size": 0, "track_total_hits": False}


def build_keys_query(keys: Sequence[tuple[str, str]]) -> Json:
    """Return a query for the documents with `keys`, each an index name and a document id."""
    ids_by_index = defaultdict(list)
    for index_name, document_id in keys:
        ids_by_index[index_name].append(document_id)
    if not ids_by_index:
        return {"ids": {"values": []}}
    clauses = [
        {"bool": {"filter": [{"term": {"_index": index_name}}, {"ids": {"values": document_ids}}]}}
        for index_name, document_ids in ids_by_index.items()
    ]
    return clauses[0] if len(clauses) == 1 else {"bool": {"should": clauses}}


def extract_query_text(request: Json, conditions: Json | None = None) -> str:
    """Return the text of the positive full-text clauses of `request`, but not of those that are in `conditions` too.

    Filters and `must_not` clauses are ignored.
    """
    clause_texts = Counter(_find_clause_texts(request.get("query"))) - Counter(_find_clause_texts(conditions))
    texts = [" ".join(text.split()) for text in clause_texts]
    return " ".join(dict.fromkeys(filter(None, texts)))


def _find_clause_texts(query: Any) -> Iterator[str]:
    if isinstance(query, list):
        for clause in query:
            yield from _find_clause_texts(clause)
    if not isinstance(query, dict):
        return
    for clause_type, body in query.items():
        if not isinstance(body, dict):
            continue
        if clause_type in MATCH_CLAUSES:
            yield from (str(value.get("query", "") if isinstance(value, dict) else value) for value in body.values())
        elif clause_type in ("multi_match", "combined_fields"):
            yield str(body.get("query", ""))
        elif clause_type in ("query_string", "simple_query_string"):
            query_string = str(body.get("query", ""))[:_MAX_QUERY_STRING_LENGTH]
            yield _QUERY_STRING_SYNTAX.sub(" ", _NEGATION_OR_RANGE.sub(" ", query_string))
        else:
            yield from _find_clause_texts([body.get(key) for key in _POSITIVE_SUBQUERIES.get(clause_type, ())])


def wrap_in_list(value: Any) -> list[Any]:
    """Return `value` as a list, where the query DSL accepts one item or several. None is an empty list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def parse_integer(value: Any, name: str, minimum: int, maximum: int) -> int:
    """Return `value` of the parameter `name` as an integer from `minimum` to `maximum`. It may be a decimal string."""
    integer = int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 12 else value
    if type(integer) is not int or not minimum <= integer <= maximum:
        raise InvalidRequestError(f"[{name}] must be an integer from {minimum} to {maximum}, not [{str(value)[:40]}].")
    return integer


def parse_pagination(request: Json) -> tuple[int, int]:
    """Return the validated `from` and `size` of `request`."""
    start = parse_integer(request.get("from", 0), "from", 0, MAX_RESULT_WINDOW)
    size = parse_integer(request.get("size", 10), "size", 0, MAX_RESULT_WINDOW)
    if start + size > MAX_RESULT_WINDOW:
        raise InvalidRequestError(
            f"[from] + [size] must be at most {MAX_RESULT_WINDOW}, not [{start + size}]. Narrow the query instead."
        )
    return start, size


def filter_source(source: Json, source_filter: Any) -> Json | None:
    """Apply `source_filter` to `source`. It is a request's `_source`: a boolean, patterns, or includes and excludes."""
    if isinstance(source_filter, bool):
        return source if source_filter else None
    options = source_filter if isinstance(source_filter, dict) else {"includes": source_filter}
    includes = _parse_patterns(options.get("includes", options.get("include", [])))
    excludes = _parse_patterns(options.get("excludes", options.get("exclude", [])))
    filtered: Json = _filter_node(source, "", includes, excludes)
    return filtered


def _parse_patterns(value: Any) -> list[str]:
    patterns = value if isinstance(value, list) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidRequestError("[_source] must be true, false, or field names.")
    return patterns


def _filter_node(node: Any, prefix: str, includes: list[str], excludes: list[str]) -> Any:
    if isinstance(node, list):
        items = [_filter_node(item, prefix, includes, excludes) for item in node]
        return [item for item in items if item or not includes]
    if not isinstance(node, dict):
        return None if includes else node
    filtered = {}
    for key, value in node.items():
        path = prefix + key
        if excludes and _matches_any_pattern(path, excludes):
            continue
        if not includes or _matches_any_pattern(path, includes):
            filtered[key] = _filter_node(value, f"{path}.", [], excludes) if excludes else value
        elif isinstance(value, dict | list) and (child := _filter_node(value, f"{path}.", includes, excludes)):
            filtered[key] = child
    return filtered


def _matches_any_pattern(path: str, patterns: list[str]) -> bool:
    return path in patterns or any("*" in pattern and fnmatchcase(path, pattern) for pattern in patterns)
