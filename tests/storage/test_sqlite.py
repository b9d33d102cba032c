"""What is specific to the embedded index: its file, and its subset of the query DSL."""

import sqlite3
from contextlib import closing, suppress
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from es_acg import open_index
from es_acg.errors import IndexNotFoundError, InvalidInputError, InvalidRequestError
from es_acg.storage.base import IndexAction, WriteStatus
from es_acg.storage.factory import open_storage
from tests.support.samples import create_populated_index, generate_dataset, get_hit_ids

DOG_QUERY = {"match": {"tags": "dog"}}
CLAUSE_TYPES = ["bool", "must", "filter", "must_not", "match", "multi_match", "term", "terms", "range"]
CLAUSE_TYPES += ["should", "constant_score", "exists", "ids", "match_all", "match_none"]
DSL_KEYS = [*CLAUSE_TYPES, "values", "query", "fields", "tags", "price", "gte", "value", "boost", "field", "_id"]
DSL_KEYS += ["minimum_should_match", "_index", "type"]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["dog", "tags^2"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(DSL_KEYS), children, max_size=2),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with create_populated_index("embedded", tmp_path_factory.mktemp("embedded")) as target, open_index(target) as index:
        yield index.storage


@pytest.mark.parametrize(
    ("clauses", "is_expected"),
    [
        ({"filter": {"term": {"shop": "north"}}}, lambda row: row["shop"] == "north"),
        ({"filter": [{"terms": {"price": [0, "6", 12.0]}}]}, lambda row: row["price"] in (0, 6, 12)),
        ({"filter": {"range": {"price": {"gte": 90, "lt": "300"}}}}, lambda row: 90 <= row["price"] < 300),
        ({"must_not": {"term": {"tags.keyword": {"value": "husky"}}}}, lambda row: "husky" not in row["tags"]),
        ({"filter": {"ids": {"values": ["p0", "p6"]}}}, lambda row: row["id"] in ("p0", "p6")),
        ({"filter": {"term": {"absent": 1}}}, lambda row: False),
    ],
)
def test_search_with_filter_returns_the_matching_rows(storage, clauses, is_expected):
    hits = storage.search({"query": {"bool": {"must": DOG_QUERY, **clauses}}, "size": 600})["hits"]
    rows, _ = generate_dataset()
    assert set(get_hit_ids(hits["hits"])) == {row["id"] for row in rows if "dog" in row["tags"] and is_expected(row)}
    assert hits["total"]["value"] == len(hits["hits"])


@pytest.mark.parametrize(
    ("body", "is_expected"),
    [
        ({"query": {"match_all": {}}}, lambda tags: True),
        ({"query": {"match": {"tags": {"query": "dog husky", "operator": "AND"}}}}, lambda tags: "husky" in tags),
        ({"query": {"multi_match": {"query": "oak", "fields": ["ta*^2"], "boost": 3}}}, lambda tags: "oak" in tags),
        ({"query": {"multi_match": {"query": "oak", "type": "most_fields"}}}, lambda tags: "oak" in tags),
        ({"query": DOG_QUERY, "post_filter": {"term": {"tags": "puppy"}}}, lambda tags: "puppy" in tags),
        ({"query": DOG_QUERY, "min_score": 0.01}, lambda tags: "dog" in tags),
        ({"query": DOG_QUERY, "min_score": 1000}, lambda tags: False),
    ],
)
def test_search_with_supported_option_returns_the_matching_rows(storage, body, is_expected):
    hits = storage.search({**body, "size": 600})["hits"]["hits"]
    assert set(get_hit_ids(hits)) == {row["id"] for row in generate_dataset()[0] if is_expected(row["tags"])}


@pytest.mark.parametrize(
    ("source_filter", "expected_fields"),
    [
        (False, set()),
        ("s*", {"shop", "subject"}),
        (["kind", "price"], {"kind", "price"}),
        ({"includes": ["s*"], "excludes": "shop"}, {"subject"}),
    ],
)
def test_search_with_source_filter_returns_the_selected_fields(storage, source_filter, expected_fields):
    hit = storage.search({"query": DOG_QUERY, "_source": source_filter})["hits"]["hits"][0]
    assert set(hit.get("_source", ())) == expected_fields


@pytest.mark.parametrize(
    ("body", "expected_name"),
    [
        ({"query": {"fuzzy": {"tags": "dog"}}}, "fuzzy"),
        ({"query": {"bool": {"should": [{"bool": {"must_not": {"prefix": {"tags": "d"}}}}]}}}, "prefix"),
        ({"query": {"bool": {"should": [DOG_QUERY], "minimum_should_match": "50%"}}}, "minimum_should_match"),
        ({"query": {"bool": {"must": [DOG_QUERY] * 65}}}, "64 full-text clauses"),
        ({"query": {"bool": {"should": [{"match_all": {}}] * 1024}}}, "1024 clauses"),
        ({"query": reduce(lambda query, _: {"bool": {"must": query}}, range(2000), DOG_QUERY)}, "levels of nesting"),
        ({"query": {"match": {"tags": {"query": "dog", "fuzziness": 1}}}}, "fuzziness"),
        ({"query": {"multi_match": {"query": "dog " * 1025, "type": "phrase"}}}, "1025 terms in a phrase"),
        ({"query": DOG_QUERY, "aggs": {}}, "aggs"),
    ],
)
def test_search_with_unsupported_clause_names_it(storage, body, expected_name):
    with pytest.raises(InvalidRequestError, match=expected_name):
        storage.search(body)


@settings(max_examples=300)
@given(st.sampled_from(CLAUSE_TYPES), st.sampled_from(DSL_KEYS), JSON_VALUES, JSON_VALUES)
def test_search_with_fuzzed_request_raises_only_invalid_request_error(storage, clause_type, key, value, option):
    for body in (
        {"query": {clause_type: {key: value}}},
        {"query": DOG_QUERY, "_source": option},
        {"query": DOG_QUERY, "min_score": option},
    ):
        with suppress(InvalidRequestError):
            assert len(storage.search(body)["hits"]["hits"]) <= 10


def test_write_documents_with_unserializable_value_is_rejected(storage):
    (result,) = storage.write_documents([IndexAction("new", {"value": object()}, None)])
    assert result.status is WriteStatus.REJECTED
    assert not storage.get_documents(["new"])


def test_search_on_a_missing_index_creates_no_file(tmp_path):
    with pytest.raises(IndexNotFoundError, match="es-acg index"):
        open_storage(tmp_path / "typo.db").search({})
    assert not list(tmp_path.iterdir())


def test_add_to_another_programs_file_leaves_it_unchanged(tmp_path):
    (tmp_path / "notes.db").write_text("not a database, but someone's notes\n" * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    for path in tmp_path / "notes.db", tmp_path / "shop.db":
        original_bytes = path.read_bytes()
        with pytest.raises(InvalidInputError, match="not an es-acg index"):
            open_index(path).add([{"title": "dog"}])
        assert path.read_bytes() == original_bytes
