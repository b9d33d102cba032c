"""Retrieval on an attached index, and on several indexes."""

import pytest

import es_acg
from es_acg.errors import InvalidRequestError
from tests.search.catalog import ROWS, VECTORS, create_catalog_index, select_ids
from tests.support.engines import parametrize_engines
from tests.support.samples import get_hit_ids

pytestmark = parametrize_engines("es9", "os3")


def test_search_on_attached_index_falls_back_to_text_and_applies_exact_filters(engine):
    index_name = engine.create_index_name()
    for row, vector in zip(ROWS[:24], VECTORS, strict=False):
        brand = "Acme" if row["price"] < 12 else "Acme Kids"
        engine.send_request("PUT", f"{index_name}/_doc/{row['id']}", row | {"brand": brand, "v": vector.tolist()})
    engine.send_request("POST", f"{index_name}/_refresh")
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        es_acg.attach(index, vector_field="v", text_fields=["title"])
        reranker = es_acg.Reranker(index)
        page = reranker.search("car", like="p12")
        assert (page.hits[0]["_id"], page.response["acg"]["retrieval"]) == ("p12", "text")
        assert "attached" in page.response["acg"]["retrieval_reason"]
        for filters, expected_ids in ("brand=Acme", ["p4"]), ("price=12", ["p12"]), ("taken_at<=2024-05-03", ["p20"]):
            assert get_hit_ids(reranker.search("car", filter=filters).hits) == expected_ids
        with pytest.raises(InvalidRequestError, match="attached"):
            reranker.search("car", retrieval="vector")


def test_hybrid_search_on_two_indexes_with_same_ids_returns_both_documents(engine, tmp_path):
    with create_catalog_index(engine.kind, tmp_path) as first, create_catalog_index(engine.kind, tmp_path) as second:
        alias_name = f"{first.name}-both"
        engine.send_request("PUT", f"{first.name},{second.name}/_alias/{alias_name}")
        with es_acg.open_index(f"{engine.url}/{alias_name}") as alias:
            page = es_acg.Reranker(alias).search("car", size=200)
    expected_keys = [(index.name, hit_id) for index in (first, second) for hit_id in select_ids(subject="car")]
    assert sorted((hit["_index"], hit["_id"]) for hit in page.hits) == sorted(expected_keys)
    assert page.total == len(expected_keys)
