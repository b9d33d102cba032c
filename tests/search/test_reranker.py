import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import es_acg
from es_acg.errors import InvalidInputError, InvalidRequestError
from es_acg.ranking.options import GRAPH_NAMES
from tests.ranking.synthetic import generate_candidates
from tests.support.engines import ENGINE_KINDS
from tests.support.samples import add_rows, generate_dataset, get_hit_ids

DOG_BODY = {"query": {"match": {"tags": "dog"}}}


@pytest.fixture(scope="module")
def reranker(populated_target):
    with es_acg.open_index(populated_target) as index:
        yield es_acg.Reranker(index)


def search_ids(reranker, query, **arguments):
    return get_hit_ids(reranker.search(query, **arguments).hits)


def count_dogs(page):
    return sum(hit["_source"]["subject"] == "dog" for hit in page.hits)


def test_search_with_mistagged_images_demotes_them(reranker):
    page = reranker.search("dog", size=90)
    assert count_dogs(reranker.search("dog", size=90, ranker="text")) < 85
    assert count_dogs(page) >= 88
    assert page.response["acg"]["status"] == "rescored"
    assert {"puppy", "husky"} <= {concept["word"] for concept in page.concepts}


def test_search_scores_decrease_and_exceed_lowest_text_score_of_window(reranker):
    body = DOG_BODY | {"size": 200}
    text_hits = reranker.index.storage.search(body)["hits"]["hits"]
    page = reranker.search(body, window=50)
    scores = [hit["_score"] for hit in page.hits]
    min_text_score = text_hits[49]["_score"]
    assert scores == sorted(scores, reverse=True)
    assert min_text_score < scores[49] <= scores[0] <= min_text_score + 1
    assert page.hits[50:] == text_hits[50:]
    assert [text_hits[rank - 1]["_id"] for rank in page.response["acg"]["text_ranks"]] == get_hit_ids(page.hits)


def test_search_with_page_beyond_window_reports_text_ranks(reranker):
    assert reranker.search("dog", window=5, start=8, size=3).response["acg"]["text_ranks"] == [9, 10, 11]


@settings(max_examples=6)
@given(window=st.integers(1, 200), size=st.integers(17, 70))
def test_search_pages_concatenate_to_full_result(reranker, window, size):
    expected_ids = search_ids(reranker, "dog", size=600, window=window)
    uncached_reranker = es_acg.Reranker(reranker.index, cache_bytes=0)
    paged_ids = []
    for start in range(0, len(expected_ids) + 1, size):
        paged_ids += search_ids(uncached_reranker, "dog", size=size, start=start, window=window)
    assert paged_ids == expected_ids
    rows, _ = generate_dataset()
    assert sorted(expected_ids) == sorted(row["id"] for row in rows if "dog" in row["tags"])


def test_search_with_full_text_weight_returns_text_order(reranker):
    assert search_ids(reranker, "dog", size=50, text_weight=1) == search_ids(reranker, "dog", size=50, ranker="text")


@pytest.mark.parametrize(
    ("query", "has_hits"),
    [
        *((query, True) for query in ['"dog', "dog AND", "- dog", "dog*", "dög", "NOT (dog", "tags: dog", "dog\x00"]),
        *((query, False) for query in ["", " ", "*", "-", '""', "AND", "the", "熊猫", "🐕", "\\", "' OR 1=1"]),
        ("x" * 5000, False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_search_with_query_syntax_treats_it_as_text(reranker, query, has_hits):
    assert bool(reranker.search(query).hits) == has_hits


def test_search_with_like_accepts_any_existing_document(reranker):
    assert search_ids(reranker, "dog", like="p6")[0] == "p6"
    assert {hit["_source"]["subject"] for hit in reranker.search("dog", like="p2", size=3).hits} == {"car"}
    with pytest.raises(InvalidRequestError, match="no document with that id"):
        reranker.search("dog", like="absent")


@pytest.mark.parametrize("populated_target", ENGINE_KINDS, indirect=True)
def test_search_with_highlight_source_and_post_filter_applies_them_to_page(reranker):
    body = DOG_BODY | {"highlight": {"fields": {"tags": {}}}, "_source": ["shop"], "from": 5}
    hits = reranker.search(body | {"post_filter": {"term": {"shop": "north"}}}).hits
    assert [(hit["_source"], hit["highlight"]) for hit in hits] == [
        ({"shop": "north"}, {"tags": ["<em>dog</em>"]})
    ] * 10


@pytest.mark.parametrize("populated_target", ENGINE_KINDS, indirect=True)
def test_search_with_engine_rescorer_nests_engine_explanation(reranker):
    rescorer = {"window_size": 15, "query": {"rescore_query": {"match": {"tags": "puppy"}}}}
    hits = reranker.search(DOG_BODY | {"from": 5, "explain": True, "rescore": rescorer}).hits
    assert len(hits) == 10
    for hit in hits:
        acg_node, text_score_node, engine_node = hit["_explanation"]["details"]
        assert hit["_explanation"]["value"] == hit["_score"] == acg_node["value"] + text_score_node["value"]
        assert "tags:dog" in str(engine_node)


def test_order_matches_ids_and_scores_of_search(reranker):
    hits = reranker.search("dog", size=50, window=50).hits
    assert reranker.order("dog", window=50) == [(hit["_id"], hit["_score"]) for hit in hits]


def test_order_without_query_text_returns_text_order(reranker):
    body = {"query": {"term": {"shop": "north"}}}
    hits = reranker.index.storage.search(body)["hits"]["hits"]
    assert reranker.order(body, window=10) == [(hit["_id"], hit["_score"]) for hit in hits]


@pytest.mark.parametrize("index_target", ["embedded", "es9", "os3"], indirect=True)
def test_search_with_degenerate_windows_returns_valid_pages(index_target):
    duplicate_ids = [f"duplicate{position}" for position in range(5)]
    with es_acg.open_index(index_target) as index:
        add_rows(index, [{"id": "single", "title": "unicorn"}], [np.arange(4)])
        add_rows(index, [{"id": document_id, "title": "twin"} for document_id in duplicate_ids], np.ones((5, 4)))
        add_rows(index, [{"id": f"no-text{row}", "predicted_tags": ["quiet"]} for row in range(3)], np.eye(4)[:3])
        index.add([{"id": f"no-vector{row}", "title": "blind"} for row in range(2)])
        reranker = es_acg.Reranker(index)
        empty_page = reranker.search("nothing")
        assert (empty_page.hits, empty_page.total) == ([], 0)
        assert search_ids(reranker, "unicorn") == ["single"]
        assert search_ids(reranker, "twin") == duplicate_ids
        textless_page = reranker.search("quiet")
        assert (len(textless_page.hits), textless_page.concepts) == (3, [])
        skipped_page = reranker.search("blind")
        assert get_hit_ids(skipped_page.hits) == ["no-vector0", "no-vector1"]
        assert (skipped_page.response["acg"]["status"], skipped_page.response["acg"]["coverage"]) == ("skipped", 0)


def test_search_with_hit_without_vector_keeps_its_position(index_target):
    with es_acg.open_index(index_target) as index:
        add_rows(index, *generate_dataset(120))
        index.add([{"id": "no-vector", "tags": ["dog", "two"]}])
        reranker = es_acg.Reranker(index)
        text_ids = search_ids(reranker, "dog", size=100, ranker="text")
        page = reranker.search("dog", size=100)
    assert get_hit_ids(page.hits) != text_ids
    assert get_hit_ids(page.hits).index("no-vector") == text_ids.index("no-vector")
    assert page.response["acg"]["coverage"] == pytest.approx(1 - 1 / page.total, abs=1e-4)


def test_search_after_delete_and_update_matches_uncached_search(index_target):
    rows, vectors = generate_dataset(120)
    with es_acg.open_index(index_target) as index:
        add_rows(index, rows, vectors)
        reranker = es_acg.Reranker(index)
        deleted_id, updated_id = search_ids(reranker, "dog")[:2]
        es_acg.delete(index, [deleted_id])
        add_rows(index, [row for row in rows if row["id"] == updated_id], vectors[2:3])
        hit_ids = search_ids(reranker, "dog")
        assert hit_ids == search_ids(es_acg.Reranker(index, cache_bytes=0), "dog")
    assert len(hit_ids) == 10
    assert not {deleted_id, updated_id} & set(hit_ids)


@pytest.mark.parametrize("graph", GRAPH_NAMES)
def test_search_with_predicted_tags_never_makes_them_concepts(tmp_path, graph):
    candidates, subjects = generate_candidates([("a", 20, "puppy"), ("b", 20, "beach"), (None, 60, "")])
    rows = [
        {"id": str(row), "tags": ["dog", tag], "predicted_tags": [f"guess{subjects[row]}"]}
        for row, tag in enumerate(candidates.token_strings)
    ]
    with es_acg.open_index(tmp_path / "photos.db") as index:
        add_rows(index, rows, candidates.vectors)
        reranker = es_acg.Reranker(index)
        assert reranker.search("guessa").total == 20
        assert {concept["word"] for concept in reranker.search("dog", graph=graph).concepts} == {"puppy", "beach"}


@pytest.mark.parametrize("populated_target", ["embedded"], indirect=True)
def test_search_leaves_blas_threads_and_warning_filters_unchanged(populated_target):
    program = """
import sys, warnings, es_acg, sklearn.svm, threadpoolctl
threadpoolctl.threadpool_limits(2)
filters = list(warnings.filters)
es_acg.Reranker(es_acg.open_index(sys.argv[1])).search("dog", graph="paper")
assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {2}
assert warnings.filters == filters
"""
    subprocess.run([sys.executable, "-c", program, populated_target], check=True)


def test_rerank_with_arrays_demotes_mistagged_rows_and_keeps_row_without_vector():
    rows, vectors = generate_dataset()
    hit_rows = [position for position, row in enumerate(rows) if "dog" in row["tags"]]
    vectors[hit_rows[3]] = np.nan
    tags = [rows[position]["tags"] for position in hit_rows]
    result = es_acg.rerank("dog", vectors[hit_rows], tags, background=vectors)
    assert sorted(result) == list(range(len(hit_rows)))
    assert result.order[3] == 3
    assert sum(rows[hit_rows[row]]["subject"] == "dog" for row in result.order[:90]) >= 87
    assert (np.diff(result.scores[result.order]) <= 0).all()
    assert {concept.word in tags[concept.example] for concept in result.concepts} == {True}
    assert es_acg.rerank("dog", vectors[hit_rows], tags, like=10).order[0] == 10


def test_rerank_without_hits_returns_empty_order():
    assert list(es_acg.rerank("dog", [], [], languages=["en-GB", "DE"])) == []


def test_rerank_with_model_uses_its_text_encoder(fake_model):
    _, vectors = generate_dataset(20)
    assert sorted(es_acg.rerank("dog", vectors, model=fake_model, ranker="zero-shot")) == list(range(20))
    with pytest.raises(InvalidInputError, match=r"text embeddings of test/fake-model .* \(rows, 3\)"):
        es_acg.rerank("dog", np.eye(3), model=fake_model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["dog"]}, "3 vectors and 1 texts"),
        ({"vectors": [[1, 2], [3]]}, "vectors must be rows of numbers"),
        ({"background": np.eye(4)}, r"background must have the shape \(rows, 3\)"),
        ({"like": 3}, "like=3"),
    ],
)
def test_rerank_with_invalid_arrays_names_the_argument(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        es_acg.rerank("dog", **{"vectors": np.eye(3)} | arguments)


@pytest.mark.parametrize("options", [{"rankr": "text"}, {"ranker": "best"}, {"damping": 1}])
@pytest.mark.parametrize("populated_target", ["embedded"], indirect=True)
def test_rerank_and_search_with_invalid_option_raise_same_error(reranker, options):
    message = rf"\[{next(iter(options))}\]"
    with pytest.raises(InvalidRequestError, match=message):
        es_acg.rerank("dog", np.eye(3), **options)
    with pytest.raises(InvalidRequestError, match=message):
        reranker.search("dog", **options)
