import pytest

from es_acg.storage.metadata import FieldMapping
from es_acg.storage.query_conditions import InseparableQueryError, extract_conditions

TEXT = {"match": {"title": "car"}}
TERM = {"term": {"shop": "north"}}
MATCH_ALL = {"match_all": {}}


@pytest.mark.parametrize(
    "query",
    [
        TEXT,
        {"match_phrase": {"title.english": "red car"}},
        {"multi_match": {"query": "car", "fields": ["brand", "ti*^2"]}},
        {"query_string": {"query": "red AND (t-shirt OR top)"}},
        {"dis_max": {"queries": [TEXT, TEXT]}},
        {"bool": {"should": [TEXT, TEXT], "minimum_should_match": 2}},
        {"pinned": {"ids": ["a"], "organic": TEXT}},
    ],
)
def test_extract_conditions_with_only_text_matches_all(query):
    conditions = extract_conditions({"query": query}, FieldMapping())
    assert (conditions.query, conditions.has_text) == (MATCH_ALL, True)


@pytest.mark.parametrize(
    "clause",
    [
        TERM,
        {"match": {"brand": "acme"}},
        {"match": {"tags.keyword": "sale"}},
        {"query_string": {"query": "-acme", "default_field": "brand"}},
        {"constant_score": {"filter": TEXT}},
        {"nested": {"path": "offers", "query": TERM}},
        {"plugin_query": {"field": "title"}},
    ],
)
def test_extract_conditions_keeps_other_required_clause(clause):
    conditions = extract_conditions({"query": {"bool": {"must": [TEXT, clause]}}}, FieldMapping())
    assert conditions.query == {"bool": {"must": [MATCH_ALL, clause]}}


def test_extract_conditions_keeps_text_in_filter_and_must_not():
    clauses = {"filter": TEXT, "must_not": [TEXT]}
    conditions = extract_conditions({"query": {"bool": {"must": TEXT, **clauses}}}, FieldMapping())
    assert conditions.query == {"bool": {"must": [MATCH_ALL], **clauses}}


@pytest.mark.parametrize(
    "body",
    [
        *(
            {"query": {"query_string": {"query": text}}}
            for text in ["shop:north", "a -b", "a NOT b", "a!b", "[1 TO 5]"]
        ),
        {"query": {"simple_query_string": {"query": "car +-red"}}},
        {"query": {"nested": {"path": "offers", "query": TEXT}}},
        {"query": {"nested": {"path": "offers", "query": TERM, "inner_hits": {}}}},
        {"query": {"bool": {"should": [TEXT, TERM]}}},
        {"query": {"bool": {"should": [TEXT, {"bool": {"must": TEXT, "filter": TERM}}]}}},
        {"query": {"dis_max": {"queries": [TEXT, TERM]}}},
        {"query": {"function_score": {"query": TEXT, "min_score": 2}}},
        {"query": {"hybrid": {"queries": [TEXT]}}},
        {"query": {"bool": {"must": ["car"]}}},
        {"query": TEXT, "min_score": 1},
        {"query": TEXT, "knn": {"field": "embedding"}},
        {"query": TEXT, "rescore": [{"query": {"rescore_query": TERM}}]},
    ],
)
def test_extract_conditions_with_inseparable_request_raises(body):
    with pytest.raises(InseparableQueryError):
        extract_conditions(body, FieldMapping())
