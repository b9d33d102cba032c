"""URL parameters, `filter_path` and headers."""

import json

import pytest
from multidict import CIMultiDict

from es_acg.errors import InvalidRequestError
from es_acg.service.protocol import encode_response, merge_query_parameters, strip_hop_by_hop_headers

RESPONSE = {"took": 1, "hits": {"max_score": None, "hits": [{"_id": "a", "_source": {"x.y": 1, "z": "é\ud800"}}]}}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, {"includes": ["original"]}),
        ({"_source": "false"}, False),
        ({"_source": "a,b"}, {"includes": ["a", "b"]}),
        ({"_source": "a", "_source_excludes": "a.b"}, {"includes": ["a"], "excludes": ["a.b"]}),
        ({"_source": "true", "_source_includes": "b"}, {"includes": ["b"]}),
        ({"_source_excludes": "c"}, {"excludes": ["c"]}),
    ],
)
def test_merge_query_parameters_replaces_source_filter(parameters, expected):
    assert merge_query_parameters({"_source": {"includes": ["original"]}}, parameters) == ({"_source": expected}, {})


def test_merge_query_parameters_returns_only_engine_parameters():
    parameters = {"q": "dog", "df": "tags", "lenient": "", "size": "5", "version": "true", "pretty": "", "routing": "x"}
    body, remaining = merge_query_parameters({"size": 1}, parameters)
    query = {"query_string": {"query": "dog", "default_field": "tags", "lenient": True}}
    assert body == {"query": query, "size": "5", "version": True}
    assert remaining == {"routing": "x"}


@pytest.mark.parametrize(
    ("filter_path", "expected"),
    [
        ("", RESPONSE),
        ("absent", {}),
        ("to*,hits.max_score", {"took": 1, "hits": {"max_score": None}}),
        ("**._id", {"hits": {"hits": [{"_id": "a"}]}}),
        ("hits.hits._source.x.y", {"hits": {"hits": [{"_source": {"x.y": 1}}]}}),
        ("hits.hits,-**._source", {"hits": {"hits": [{"_id": "a"}]}}),
    ],
)
def test_encode_response_applies_filter_path(filter_path, expected):
    assert json.loads(encode_response(RESPONSE, {"filter_path": filter_path})) == expected


def test_encode_response_with_long_filter_path_raises():
    with pytest.raises(InvalidRequestError, match="filter_path"):
        encode_response(RESPONSE, {"filter_path": "a" * 2001})


def test_encode_response_with_pretty_returns_indented_utf8():
    text = encode_response(RESPONSE, {"pretty": ""}).decode()
    assert text.startswith('{\n  "took": 1,')
    assert json.loads(text) == RESPONSE


def test_strip_hop_by_hop_headers_removes_names_listed_in_connection():
    headers = CIMultiDict({"Connection": "close, X-Hop", "x-hop": "1", "Host": "a", "Authorization": "b"})
    assert dict(strip_hop_by_hop_headers(headers)) == {"Authorization": "b"}
