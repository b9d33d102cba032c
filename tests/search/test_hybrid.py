"""Hybrid retrieval and vector retrieval through `Reranker`, on every kind of index."""

from collections import Counter

import pytest

import es_acg
from es_acg.errors import InvalidRequestError
from tests.search.catalog import ROWS, create_catalog_index, select_ids
from tests.support.engines import ENGINE_KINDS, INDEX_KINDS, Engine
from tests.support.samples import get_hit_ids

CAR = {"match": {"title": "car"}}
NORTH = {"term": {"shop": "north"}}
SOUTH = {"term": {"shop": "south"}}
CAR_IDS = select_ids(subject="car")
CAR_TEXT_IDS = select_ids(lambda row: "car" in row["title"])
ROWS_BY_ID = {row["id"]: row for row in ROWS}

on_engines = pytest.mark.parametrize("reranker", ENGINE_KINDS, indirect=True)


@pytest.fixture(scope="module", params=INDEX_KINDS)
def reranker(request, tmp_path_factory):
    with create_catalog_index(request.param, tmp_path_factory.mktemp("hybrid")) as index:
        yield es_acg.Reranker(index)


def search_all(reranker, query, **arguments):
    """Return a page with every hit, and their ids, after checking the total."""
    page = reranker.search(query, size=300, **arguments)
    hit_ids = get_hit_ids(page.hits)
    assert page.total == len(hit_ids) == len(set(hit_ids))
    return page, set(hit_ids)


def test_search_with_plain_text_is_hybrid_and_with_body_is_not(reranker):
    page, hit_ids = search_all(reranker, "automobile")
    assert (hit_ids, page.response["acg"]["retrieval"]) == (CAR_IDS, "hybrid")
    assert page.response["acg"]["text_ranks"] == [None] * len(CAR_IDS)
    for query, options in ({"query": CAR}, {}), ("car", {"ranker": "text"}), ("car", {"retrieval": "text"}):
        page, hit_ids = search_all(reranker, query, **options)
        assert (hit_ids, page.response["acg"]["retrieval"]) == (CAR_TEXT_IDS, "text")
        assert "retrieval_reason" not in page.response["acg"]


def test_search_for_absent_subject_has_no_hits(reranker):
    assert search_all(reranker, "zeppelin")[1] == set()


def test_search_with_vector_retrieval_returns_only_vector_hits(reranker):
    page, hit_ids = search_all(reranker, {"query": {"match": {"title": "dog"}}}, retrieval="vector", query_text="car")
    assert (hit_ids, page.response["acg"]["retrieval"]) == (CAR_IDS, "vector")


def test_search_with_concept_alone_retrieves_by_it(reranker):
    assert search_all(reranker, {}, retrieval="vector", concept="automobile")[1] == CAR_IDS


@pytest.mark.parametrize("retrieval", ["hybrid", "vector"])
@pytest.mark.parametrize(
    "body",
    [
        {"query": {"bool": {"must": CAR, "filter": NORTH}}},
        {"query": {"bool": {"must": [CAR, NORTH]}}},
        {"query": {"bool": {"should": [CAR], "must_not": SOUTH}}},
        {"query": {"bool": {"must": {"bool": {"must": CAR, "should": NORTH, "minimum_should_match": 1}}}}},
        {"query": CAR, "post_filter": NORTH},
    ],
    ids=["filter", "must", "must_not", "should", "post_filter"],
)
def test_search_applies_conditions_to_vector_hits(reranker, body, retrieval):
    assert search_all(reranker, body, retrieval=retrieval)[1] == select_ids(subject="car", shop="north")


@on_engines
def test_search_with_match_on_other_field_applies_it_as_condition(reranker):
    body = {"query": {"bool": {"must": [CAR, {"match": {"shop": "north"}}]}}}
    page, hit_ids = search_all(reranker, body, retrieval="hybrid")
    assert hit_ids == select_ids(subject="car", shop="north")
    assert page.hits == search_all(reranker, body, retrieval="hybrid", query_text="car")[0].hits


@on_engines
@pytest.mark.parametrize(("subject", "weight", "expected_rank"), [("tree", 10_000, 0), ("car", 0.0001, -1)])
def test_search_keeps_pin_or_demotion_of_only_text_hit(reranker, subject, weight, expected_rank):
    document_id = min(select_ids(lambda row: subject in row["title"]))
    is_document = {"ids": {"values": [document_id]}}
    others = list(select_ids(lambda row: subject in row["title"]) - {document_id})
    text_query = {"bool": {"must": {"match": {"title": subject}}, "must_not": {"ids": {"values": others}}}}
    query = {"function_score": {"query": text_query, "functions": [{"filter": is_document, "weight": weight}]}}
    page, hit_ids = search_all(reranker, {"query": query}, retrieval="hybrid", query_text="car")
    assert hit_ids >= CAR_IDS - CAR_TEXT_IDS
    assert page.hits[expected_rank]["_id"] == document_id


def test_search_with_like_in_body_without_retrieval_keeps_every_hit(reranker):
    page, hit_ids = search_all(reranker, {"query": NORTH}, like="p200", window=30)
    assert hit_ids == select_ids(shop="north")
    assert page.hits[0]["_id"] == "p200"
    assert set(get_hit_ids(page.hits[:40])) == select_ids(subject="car", shop="north")


@on_engines
@pytest.mark.parametrize(
    "query",
    [
        {"boosting": {"positive": CAR, "negative": SOUTH, "negative_boost": 0.01}},
        {"function_score": {"query": CAR, "functions": [{"filter": SOUTH, "weight": 0.01}]}},
        {"function_score": {"query": CAR, "functions": [{"filter": NORTH, "weight": 100}]}},
        {"bool": {"must": CAR, "should": {"constant_score": {"filter": NORTH, "boost": 1000}}}},
    ],
    ids=["boosting", "small weight", "large weight", "should"],
)
def test_search_with_demotion_returns_demoted_documents_last_and_only_as_text_hits(reranker, query):
    page, hit_ids = search_all(reranker, {"query": query}, retrieval="hybrid")
    assert hit_ids == CAR_TEXT_IDS | select_ids(subject="car", shop="north")
    shops = [hit["_source"]["shop"] for hit in page.hits if hit["_id"] in CAR_TEXT_IDS]
    assert shops == sorted(shops)


@on_engines
def test_search_with_pinned_document_returns_it_first_and_keeps_vector_hits(reranker):
    pin = {"filter": {"ids": {"values": ["p5"]}}, "weight": 10_000}
    query = {"function_score": {"query": {"match": {"title": "car dog"}}, "functions": [pin]}}
    page, hit_ids = search_all(reranker, {"query": query}, retrieval="hybrid", query_text="car")
    assert page.hits[0]["_id"] == "p5"
    assert hit_ids >= CAR_IDS


@pytest.mark.parametrize(
    ("body", "feature"),
    [({"query": CAR, "min_score": 0.01}, "min_score"), ({"query": {"bool": {"should": [CAR, SOUTH]}}}, "should")],
)
def test_search_with_inseparable_query_falls_back_or_fails(reranker, body, feature):
    page = reranker.search(body, retrieval="hybrid")
    assert page.hits == reranker.search(body).hits
    assert page.response["acg"]["retrieval"] == "text"
    assert feature in page.response["acg"]["retrieval_reason"]
    with pytest.raises(InvalidRequestError, match=feature):
        reranker.search(body, retrieval="vector")


@pytest.mark.parametrize(("window", "size"), [(4, 7), (12, 11), (30, 25), (500, 25)])
def test_search_pages_concatenate_to_union_with_exact_text_ranks(reranker, window, size):
    body = {"query": {"match": {"title": "car dog"}}}
    options = {"retrieval": "hybrid", "query_text": "car", "window": window}
    text_ids = get_hit_ids(reranker.index.storage.search(body | {"size": 300})["hits"]["hits"])
    full_page, hit_ids = search_all(reranker, body, **options)
    assert set(text_ids) < hit_ids <= set(text_ids) | CAR_IDS
    expected_ranks = [text_ids.index(hit["_id"]) + 1 if hit["_id"] in text_ids else None for hit in full_page.hits]
    assert full_page.response["acg"]["text_ranks"] == expected_ranks
    scores = [hit["_score"] for hit in full_page.hits]
    assert scores == sorted(scores, reverse=True)

    for pager in reranker, es_acg.Reranker(reranker.index, cache_bytes=0):
        pages = [pager.search(body, start=start, size=size, **options) for start in range(0, len(hit_ids) + 1, size)]
        assert [hit for page in pages for hit in page.hits] == full_page.hits
        assert [rank for page in pages for rank in page.response["acg"]["text_ranks"]] == expected_ranks
        assert {page.total for page in pages} == {len(hit_ids)}


def test_order_matches_ids_and_scores_of_search(reranker):
    assert reranker.order("car") == [(hit["_id"], hit["_score"]) for hit in search_all(reranker, "car")[0].hits]


@on_engines
@pytest.mark.parametrize("retrieval", ["hybrid", "vector"])
def test_search_with_aggregations_counts_union_regardless_of_post_filter(reranker, retrieval):
    body = {"query": CAR, "aggs": {"shops": {"terms": {"field": "shop"}}}}
    expected_counts = Counter(ROWS_BY_ID[document_id]["shop"] for document_id in CAR_IDS)
    for post_filter, expected_total in ({}, len(CAR_IDS)), ({"post_filter": SOUTH}, expected_counts["south"]):
        page, _ = search_all(reranker, body | post_filter, retrieval=retrieval)
        buckets = page.response["aggregations"]["shops"]["buckets"]
        assert ({bucket["key"]: bucket["doc_count"] for bucket in buckets}, page.total) == (
            expected_counts,
            expected_total,
        )


@on_engines
def test_search_with_highlight_and_explain_covers_both_kinds_of_hit(reranker):
    body = {"query": CAR, "highlight": {"fields": {"title": {}}}, "explain": True}
    page, hit_ids = search_all(reranker, body, retrieval="hybrid")
    assert hit_ids == CAR_IDS
    for hit in page.hits:
        is_text_hit = hit["_id"] in CAR_TEXT_IDS
        assert ("<em>car</em>" in str(hit.get("highlight"))) == is_text_hit
        assert hit["_explanation"]["value"] == pytest.approx(hit["_score"])
        assert hit["_explanation"]["description"].startswith("From rank" if is_text_hit else "From the vector search")


@on_engines
@pytest.mark.parametrize("window", [3, 8, 500])
def test_search_with_collapse_returns_each_group_once_across_pages(reranker, window):
    body = {"query": {"match": {"title": "car dog"}}}
    options = {"retrieval": "hybrid", "query_text": "car", "window": window}
    _, uncollapsed_ids = search_all(reranker, body, **options)
    body |= {"collapse": {"field": "group"}}
    pages = [reranker.search(body, start=start, size=6, **options) for start in range(0, 30, 6)]
    groups = [hit["_source"]["group"] for page in pages for hit in page.hits]
    assert sorted(groups) == sorted({ROWS_BY_ID[document_id]["group"] for document_id in uncollapsed_ids})
    assert {page.total for page in pages} == {len(uncollapsed_ids)}


def test_search_with_like_alone_searches_whole_index(reranker):
    page = reranker.search(like="p200", window=30, size=60)
    assert (page.hits[0]["_id"], page.response["acg"]["retrieval"]) == ("p200", "vector")
    assert set(get_hit_ids(page.hits)) == CAR_IDS
    filtered_page = reranker.search(like="p200", filter="shop=south", size=20)
    assert set(get_hit_ids(filtered_page.hits)) == select_ids(subject="car", shop="south")


@pytest.mark.parametrize(
    ("filters", "condition"),
    [
        (["shop=south"], lambda row: row["shop"] == "south"),
        (["tags=summer sale"], lambda row: row["tags"] == ["summer sale"]),
        (["tags=sale"], lambda _: False),
        (["price=8"], lambda row: row["price"] == 8),
        (["price >= 100", "price<=200"], lambda row: 100 <= row["price"] <= 200),
        (["taken_at>=2024-05-02", "taken_at<=2024-05-03"], lambda row: row["taken_at"][8:10] in ("02", "03")),
        (["title=new"], lambda row: "new" in row["title"]),
        (['shop=south" OR *'], lambda _: False),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_search_with_filter_applies_it_to_plain_text_and_to_body(reranker, filters, condition):
    expected_ids = select_ids(condition, subject="car")
    assert search_all(reranker, "car", filter=filters)[1] == expected_ids
    assert search_all(reranker, {"query": CAR}, filter=filters)[1] == expected_ids & CAR_TEXT_IDS


@pytest.mark.parametrize(
    ("query", "condition"),
    [
        ("car -new", lambda row: "new" not in row["title"]),
        ('-"summer sale" car', lambda row: row["tags"] != ["summer sale"]),
        ('car -"ended sale"', lambda _: True),
    ],
)
def test_search_with_exclusion_removes_text_matches_from_both_kinds_of_hit(reranker, query, condition):
    assert search_all(reranker, query)[1] == select_ids(condition, subject="car")


def test_search_with_exclusion_ranks_images_of_excluded_word_lower(reranker):
    def count_dogs(query):
        return sum(hit["_source"]["subject"] == "dog" for hit in reranker.search(query, size=30).hits)

    assert count_dogs("car dog -hound") == 0 < count_dogs("car dog -automobile")


@on_engines
def test_search_on_filtered_alias_returns_only_its_vector_hits(reranker, request):
    engine = Engine(request.node.callspec.params["reranker"])
    alias_name = f"{reranker.index.name}-south"
    engine.send_request("PUT", f"{reranker.index.name}/_alias/{alias_name}", {"filter": SOUTH})
    with es_acg.open_index(f"{engine.url}/{alias_name}") as alias:
        assert search_all(es_acg.Reranker(alias), "automobile")[1] == select_ids(subject="car", shop="south")
