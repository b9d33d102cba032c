"""The properties that every `Retriever` must have, on every kind of index."""

import pytest

from es_acg.search.request import parse_search_request
from es_acg.search.retrievers import TextRetriever, VectorRetriever
from es_acg.storage.metadata import FieldMapping
from es_acg.storage.query_conditions import extract_conditions
from tests.support.samples import generate_dataset

QUERY = {"bool": {"must": {"match": {"tags": "dog"}}, "filter": {"term": {"shop": "north"}}}}
REQUEST = parse_search_request({"query": QUERY, "from": 3, "size": 2, "rescore": {"acg": {}}})
ROWS, VECTORS = generate_dataset()


@pytest.fixture(params=[False, True], ids=["stored ids", "exact ids"])
def exact_ids(request):
    return request.param


@pytest.fixture(params=["text", "vector"])
def retriever(request, populated_index, exact_ids):
    if request.param == "text":
        return TextRetriever(populated_index.storage, exact_ids)
    conditions = extract_conditions(REQUEST.body, FieldMapping())
    return VectorRetriever(populated_index.storage, conditions, VECTORS[0], exact_ids)


def retrieve_ids(retriever):
    return {document_id for _, document_id in retriever.retrieve_candidates(REQUEST, 1000).keys}


def test_retriever_returns_top_candidates_up_to_limit_ignoring_pagination(retriever):
    all_candidates = retriever.retrieve_candidates(REQUEST, 1000)
    assert all_candidates.scores == sorted(all_candidates.scores, reverse=True)
    assert retriever.retrieve_candidates(REQUEST, 20).keys == all_candidates.keys[:20]


def test_retriever_applies_filters(retriever):
    required_tags = {"dog"} if isinstance(retriever, TextRetriever) else set()
    expected = {row["id"] for row in ROWS if row["shop"] == "north" and required_tags <= set(row["tags"])}
    assert retrieve_ids(retriever) == expected


def test_text_retriever_applies_required_phrase(populated_index, exact_ids):
    expected = {row["id"] for row in ROWS if row["shop"] == "north" and {"dog", "husky"} <= set(row["tags"])}
    assert retrieve_ids(TextRetriever(populated_index.storage, exact_ids, required_phrase="husky")) == expected


def test_retriever_with_prefetch_gives_features_of_every_candidate(retriever, populated_index):
    candidates = retriever.retrieve_candidates(REQUEST, 20, prefetch_features=True)
    assert populated_index.storage.load_features(candidates).vectors.shape == (20, 32)
