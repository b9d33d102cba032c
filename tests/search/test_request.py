import copy
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from es_acg.errors import InvalidRequestError
from es_acg.ranking.options import DISTANCE_NAMES, GRAPH_NAMES, RankingOptions
from es_acg.ranking.rankers.base import RANKERS
from es_acg.search.request import add_acg_clause, has_acg_clause, parse_ranking_options, parse_search_request

VALID_OPTIONS = {
    "ranker": st.sampled_from(list(RANKERS)),
    "distance": st.sampled_from(DISTANCE_NAMES),
    "graph": st.sampled_from(GRAPH_NAMES),
    "concept": st.text(min_size=1, max_size=200).filter(str.strip),
    "text_weight": st.floats(0, 1) | st.integers(0, 1),
    "anchors": st.integers(1, 200),
    "damping": st.floats(0, 1, exclude_max=True),
}
CLAUSE_KEYS = [*VALID_OPTIONS, "like", "explain", "query_text"]
BODY_KEYS = ["query", "from", "size", "sort", "collapse", "knn", "stored_fields", "explain"]
NESTED_KEYS = st.sampled_from([*CLAUSE_KEYS, "query", "match", "bool", "must", "inner_hits"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(NESTED_KEYS, values, max_size=2),
    max_leaves=5,
)


def parse_clause(clause, **body):
    return parse_search_request({**body, "rescore": {"acg": clause}})


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"match": {"title": {"query": "red panda"}}}, "red panda"),
        ({"bool": {"must": {"match": {"a": "dog"}}, "should": [{"match_phrase": {"b": "dog"}}]}}, "dog"),
        ({"bool": {"must": {"match": {"a": "dog"}}, "filter": {"match": {"site": "shop"}}}}, "dog"),
        ({"bool": {"should": {"match": {"a": "dog"}}, "must_not": {"match": {"a": "hot"}}}}, "dog"),
        ({"function_score": {"query": {"multi_match": {"query": "dog"}}, "functions": []}}, "dog"),
        ({"boosting": {"positive": {"match": {"a": "dog"}}, "negative": {"match": {"a": "hot"}}}}, "dog"),
        ({"query_string": {"query": 'title:"red panda"^2 AND NOT toy -zoo price:[1 TO 5]'}}, "red panda"),
        ({"constant_score": {"filter": {"match": {"a": "dog"}}}}, ""),
    ],
)
def test_parse_request_takes_query_text_from_positive_text_clauses(query, expected):
    assert parse_clause({}, query=query).query_text == expected


def test_parse_request_with_every_field_separates_clause_from_engine_body():
    engine_rescorer = {"query": {"rescore_query": {"match_all": {}}}}
    clause = {"query_text": " red \n panda ", "like": 7, "explain": True, "concept": "cub", "ranker": None}
    body = {"query": {"match": {"tags": "bear"}}, "knn": {"field": "vector"}, "from": 5, "size": 20, "sort": "_score"}
    request = parse_search_request(body | {"rescore": [engine_rescorer, {"window_size": "50", "acg": clause}]})
    assert request.body == {"query": body["query"], "knn": [{"k": 20, "field": "vector"}], "rescore": [engine_rescorer]}
    assert (request.start, request.size, request.window_size) == (5, 20, 50)
    assert (request.query_text, request.like_id, request.explain) == ("red panda", "7", True)
    assert request.options == RankingOptions(concept="cub")


@given(st.fixed_dictionaries({}, optional=VALID_OPTIONS))
def test_parse_request_with_valid_options_keeps_them(options):
    assert parse_clause(options).options == parse_ranking_options(options) == RankingOptions(**options)


@pytest.mark.parametrize("options", [{"damping": np.float64(0.25)}, {"concept": "a\ud800"}, {"ranker": np.str_("rrf")}])
def test_parse_ranking_options_accepts_numpy_scalars_and_lone_surrogates(options):
    assert parse_ranking_options(options) == RankingOptions(**options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ranker", "best"),
        ("ranker", "\ud800"),
        ("ranker", ["text"]),
        ("distance", "cosine"),
        ("graph", "svm"),
        ("graph", ""),
        ("concept", " "),
        ("concept", "x" * 201),
        ("concept", 7),
        ("text_weight", 2),
        ("text_weight", 10**400),
        ("text_weight", float("nan")),
        ("text_weight", True),
        ("anchors", 0),
        ("anchors", 2.0),
        ("anchors", 10**400),
        ("damping", 1),
        ("damping", "0.5"),
        ("query_text", 7),
        ("like", ["p1"]),
        ("explain", "true"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_parse_request_with_invalid_option_names_key_and_value(key, value):
    with pytest.raises(InvalidRequestError) as raised:
        parse_clause({key: value})
    assert f"[{key}] {value!r:.60}" in str(raised.value)


@pytest.mark.parametrize(
    ("rescore", "message"),
    [
        ({"acg": {"rankr": "text"}}, r"\[rankr\].*ranker"),
        ({"acg": {"rankr": None}}, "rankr"),
        ({"acg": {}, "window": 5}, r"\[window\].*window_size"),
        ({"acg": True}, "object"),
        ({"acg": {}, "window_size": 10_001}, "window_size"),
        ([{"acg": {}}, {"query": {}}], "last rescorer"),
    ],
)
def test_parse_request_with_invalid_rescore_names_the_problem(rescore, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_search_request({"rescore": rescore})


@pytest.mark.parametrize(
    "body",
    [{"search_after": [1]}, {"sort": ["price"]}, {"collapse": {"inner_hits": {}}}, {"stored_fields": "_none_"}],
    ids=str,
)
def test_parse_request_with_incompatible_feature_names_it(body):
    with pytest.raises(InvalidRequestError, match=rf"\[{next(iter(body))}.*cannot be used"):
        parse_clause({}, **body)


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        *(({"ranker": name}, name not in ("default", "text", "zero-shot", "rrf")) for name in RANKERS),
        ({"graph": "paper"}, True),
        ({"ranker": "rwalk", "graph": "window"}, True),
    ],
    ids=str,
)
def test_request_is_slow_for_slow_ranker_or_paper_graph(clause, expected):
    assert parse_clause(clause).is_slow == expected


def test_add_acg_clause_merges_options_without_modifying_body():
    body = {"rescore": [{"query": {}}, {"window_size": 5, "acg": {"ranker": "text", "concept": "cub"}}]}
    original_body = copy.deepcopy(body)
    expected = [{"query": {}}, {"window_size": 5, "acg": {"ranker": "rrf", "concept": "cub"}}]
    assert add_acg_clause(body, None, {"ranker": "rrf"})["rescore"] == expected
    assert body == original_body
    assert add_acg_clause({}, 9, {}) == {"rescore": [{"acg": {}, "window_size": 9}]}
    assert has_acg_clause(body)
    assert not has_acg_clause({"rescore": {"query": {}}})


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from(BODY_KEYS), JSON_VALUES, max_size=1),
    st.dictionaries(st.sampled_from(CLAUSE_KEYS), JSON_VALUES, max_size=1),
)
def test_parse_request_with_fuzzed_input_raises_only_invalid_request_error(body, clause):
    with suppress(InvalidRequestError):
        request = parse_clause(clause, **body)
        assert request.start + request.size <= 10_000
        assert "rescore" not in request.body
