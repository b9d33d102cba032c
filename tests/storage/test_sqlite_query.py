"""The embedded index's compound queries and filters, against a real engine with the same documents."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from es_acg import open_index
from es_acg.storage.base import DocumentFilter
from es_acg.storage.query_dsl import build_keys_query
from es_acg.storage.query_filters import add_filters
from es_acg.storage.sqlite import evaluator
from tests.support.engines import Engine
from tests.support.samples import add_rows, generate_dataset, get_hit_ids

DOG_QUERY = {"match": {"tags": "dog"}}
SHOP_FILTER = {"term": {"shop": "north"}}
LEAVES = [
    DOG_QUERY,
    SHOP_FILTER,
    {"multi_match": {"query": "husky cat", "fields": ["tags", "title"]}},
    {"multi_match": {"query": "dog husky", "type": "phrase", "fields": ["tags", "title"]}},
    {"multi_match": {"query": "the", "fields": ["title"]}},
    {"terms": {"tags.keyword": ["puppy", "oak"]}},
    {"range": {"price": {"gte": "20", "lt": 70.5}}},
    {"ids": {"values": ["p0", "p1", "p6", "p77", "absent"]}},
    {"ids": {"values": []}},
    {"term": {"_id": "p6"}},
    {"term": {"_index": "another"}},
    {"exists": {"field": "in_stock"}},
    {"match_all": {}},
    {"match_none": {}},
]


def build_compound_strategy(children):
    occurrences = dict.fromkeys(["must", "filter", "must_not"], st.lists(children, max_size=2))
    should = {"should": st.lists(children, min_size=1, max_size=3), "minimum_should_match": st.integers(0, 2)}
    return st.one_of(
        st.fixed_dictionaries({"bool": st.fixed_dictionaries({}, optional=occurrences | {"should": should["should"]})}),
        st.fixed_dictionaries({"bool": st.fixed_dictionaries(should, optional=occurrences)}),
        children.map(lambda child: {"constant_score": {"filter": child}}),
    )


def add_documents(index):
    rows, vectors = generate_dataset(120)
    for position, row in enumerate(rows):
        row["title"] = f"{row['subject']} {row['kind']}" if position % 5 else f"{row['kind']} {row['subject']}"
        row["taken_at"] = f"2020-{position % 12 + 1:02}-15T10:00:00"
        row["weight"] = position / 4
        if position % 3:
            row["in_stock"] = position % 2 == 0
    add_rows(index, rows, vectors)
    return index.storage


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with open_index(tmp_path_factory.mktemp("embedded") / "photos.db") as index:
        yield add_documents(index)


@pytest.fixture(scope="module")
def reference():
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        Engine("es9").activate(monkeypatch) as engine,
        open_index(f"{engine.url}/{engine.create_index_name()}") as index,
    ):
        yield add_documents(index)


def search_scores(storage, query):
    hits = storage.search({"query": query, "size": 200, "_source": False})["hits"]["hits"]
    return {hit["_id"]: hit["_score"] for hit in hits}


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(LEAVES), build_compound_strategy, max_leaves=8))
def test_compound_query_matches_the_same_documents_as_an_engine(embedded, reference, query):
    expected_ids = search_scores(reference, query).keys()
    assert search_scores(embedded, query).keys() == expected_ids
    assert {document.document_id for document in embedded.scan_documents(DocumentFilter(query))} == expected_ids


@pytest.mark.parametrize(
    "expression",
    [
        *("price=7", "price=7.0", "price>=100", "price<=9", "weight=1.25", "weight>=9.5"),
        *("in_stock=true", "in_stock=false", "tags=puppy", "shop=north", "title=Dog husky"),
        *("taken_at>=2020-11", "taken_at<=2020-02-15", "taken_at=2020-03-15T10:00:00"),
    ],
)
def test_filter_expression_matches_the_same_documents_as_an_engine(embedded, reference, expression):
    query = add_filters({}, [expression], embedded.get_metadata())["query"]
    scores = search_scores(embedded, query)
    assert 0 < len(scores) < 120
    assert scores == search_scores(reference, query)


def test_constant_scores_are_summed_and_boosted_as_on_an_engine(embedded, reference):
    should = [
        {"constant_score": {"filter": DOG_QUERY, "boost": 4}},
        {"bool": {"filter": SHOP_FILTER}},
        {"bool": {"must": {"range": {"price": {"lt": 30}}}, "boost": 2}},
        {"ids": {"values": ["p0", "p100"]}},
    ]
    query = {"bool": {"should": should, "boost": 3}}
    assert search_scores(embedded, query) == search_scores(reference, query)


def test_union_keeps_the_text_scores_and_parses_only_the_sources_of_the_ids(embedded, monkeypatch):
    keys = [(embedded.name, f"p{position}") for position in range(10)]
    added_scores = search_scores(embedded, {"bool": {"filter": [SHOP_FILTER, build_keys_query(keys)]}})
    expected_scores = dict.fromkeys(added_scores, 0) | search_scores(embedded, DOG_QUERY)
    parsed_row_ids, read_sources = [], evaluator.read_sources

    def record_row_ids(connection, row_ids):
        parsed_row_ids.extend(row_ids)
        return read_sources(connection, row_ids)

    monkeypatch.setattr(evaluator, "read_sources", record_row_ids)
    conditions = {"bool": {"must": {"match_all": {}}, "filter": SHOP_FILTER}}
    query = {"bool": {"should": [DOG_QUERY, {"bool": {"filter": [conditions, build_keys_query(keys)]}}]}}
    assert search_scores(embedded, query) == expected_scores
    assert 0 in expected_scores.values()
    assert len(parsed_row_ids) == len(keys)


def test_fetch_hits_omits_a_document_that_fails_a_condition(embedded):
    request = {"query": {"bool": {"must": DOG_QUERY, "must_not": {"match": {"tags": "husky"}}}}}
    request["post_filter"] = SHOP_FILTER
    keys = [(embedded.name, document_id) for document_id in [*search_scores(embedded, DOG_QUERY), "absent"]]
    expected_ids = get_hit_ids(embedded.search({**request, "size": 200})["hits"]["hits"])
    assert sorted(get_hit_ids(embedded.fetch_hits(request, keys).values())) == sorted(expected_ids)
