"""No field is lost or changed on its way through an engine index."""

import json
from contextlib import closing

import pytest
from elastic_transport import JsonSerializer
from elasticsearch import Elasticsearch
from hypothesis import example, given
from hypothesis import strategies as st

import es_acg
from es_acg.errors import EsAcgError, IndexMismatchError, IndexUnavailableError, InvalidInputError
from es_acg.storage.base import DocumentFilter, IndexAction, UpdateAction, WriteStatus
from es_acg.storage.factory import open_storage
from es_acg.storage.features import DocumentFeatures, add_derived_features
from es_acg.storage.metadata import ensure_index
from es_acg.utils.serialization import decode_json
from tests.support.engines import parametrize_engines
from tests.support.products import (
    EDGE_CASE_VALUES,
    MAPPINGS,
    VECTOR_OPTIONS,
    ProductIndex,
    attach_index,
    generate_products,
    to_canonical_json,
)
from tests.support.samples import add_rows, generate_dataset

JSON_VALUES = st.recursive(
    st.none() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(st.characters()),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=8,
)


class RoundingSerializer(JsonSerializer):
    def json_loads(self, data):
        return json.loads(data, parse_int=lambda digits: int(digits) if len(digits) < 19 else float(digits))


@given(JSON_VALUES)
@example([2**64, -(2**63) - 1, 10**40, "\ud83d"])
def test_decode_json_agrees_with_the_standard_library(value):
    data = json.dumps({"_source": value}, separators=(",", ":")).encode()
    assert to_canonical_json(decode_json(data)) == to_canonical_json(json.loads(data))


@parametrize_engines("es9")
def test_open_index_with_a_users_client_works_and_leaves_it_unchanged(engine):
    documents = {"p0": {**generate_products(1)["p0"], "extra": EDGE_CASE_VALUES}}
    products = ProductIndex(engine, documents)
    serializer = RoundingSerializer()
    with Elasticsearch(engine.url, basic_auth=engine.auth, serializer=serializer) as client:
        with es_acg.open_index(products.name, client=client.options(ignore_status=404)) as index:
            es_acg.attach(index, **VECTOR_OPTIONS)
            hit = es_acg.Reranker(index).search("dog").hits[0]
            assert to_canonical_json(hit["_source"]) == to_canonical_json(documents["p0"])
            es_acg.attach(index, undo=True)
        with es_acg.open_index(engine.create_index_name(), client=client.options(ignore_status=404)) as index:
            assert add_rows(index, *generate_dataset(10)).done["added"] == 10
        assert client.transport.serializers.get_serializer("application/json") is serializer
        assert client.count(index=products.name)["count"] == 1
    assert to_canonical_json(products.get_sources()) == to_canonical_json(documents)


@parametrize_engines("os3")
def test_elasticsearch_client_on_opensearch_raises_with_a_remedy(engine):
    with Elasticsearch(engine.url) as client, pytest.raises(InvalidInputError, match="Pass the index URL"):
        open_storage(ProductIndex(engine).name, client).get_metadata()


@parametrize_engines("os3")
def test_scan_with_duplicate_ids_across_a_page_boundary_returns_both(engine):
    documents = generate_products(12)
    target = f"{engine.url}/{ProductIndex(engine, documents).name},{ProductIndex(engine, documents).name}"
    with es_acg.open_index(target) as index:
        index.storage.reader.page_size = 5
        es_acg.attach(index, **VECTOR_OPTIONS)
        document_ids = [document.document_id for document in index.storage.scan_documents(DocumentFilter())]
    assert sorted(document_ids) == sorted([*documents] * 2)


@pytest.mark.parametrize(
    ("engine", "source_mapping", "settings", "message"),
    [
        ("es9", {"excludes": ["stock", "media.*"]}, {}, r"excludes (media\.\*, stock|stock, media\.\*) from _source"),
        ("os3", {"excludes": ["stock"]}, {}, "excludes stock from _source"),
        ("es9", {"includes": ["product.*"]}, {}, r"keeps only product\.\* in _source"),
        ("es9", {"enabled": False}, {}, "_source disabled"),
        ("es9", {}, {"index.mapping.source.mode": "synthetic"}, "synthetic _source"),
        ("es8", {"mode": "synthetic"}, {}, "synthetic _source"),
        ("os3", {}, {"index.derived_source.enabled": True}, "derived _source"),
    ],
    indirect=["engine"],
)
def test_write_to_an_index_with_incomplete_source_raises(engine, source_mapping, settings, message):
    mappings = {"_source": source_mapping, "properties": {"stock": {"type": "long"}}}
    products = ProductIndex(engine, {"a": {"stock": 1}}, mappings, **settings)
    with es_acg.open_index(products.url) as index:
        with pytest.raises(IndexMismatchError, match=message):
            es_acg.attach(index, **VECTOR_OPTIONS)
        (document,) = index.storage.reader.sample_documents(False, 1)
        for action in UpdateAction(document, {"stock": 2}), IndexAction("a", {}, None, document):
            with pytest.raises(IndexMismatchError, match=message):
                list(index.storage.write_documents([action]))
    assert "acg" not in products.get_mappings()["properties"]


@parametrize_engines("os3")
def test_attach_to_a_data_stream_raises(engine):
    name = engine.create_index_name() + "-stream"
    engine.send_request("PUT", f"_index_template/{name}", {"index_patterns": [name], "data_stream": {}})
    try:
        engine.send_request("PUT", f"_data_stream/{name}")
        with pytest.raises(IndexMismatchError, match=f"{name} is a data stream"):
            attach_index(f"{engine.url}/{name}", **VECTOR_OPTIONS)
    finally:
        engine.send_request("DELETE", f"_data_stream/{name}")
        engine.send_request("DELETE", f"_index_template/{name}")


@parametrize_engines("es9")
def test_attach_to_a_read_only_index_raises_in_a_dry_run(engine):
    products = ProductIndex(engine, generate_products(3))
    engine.send_request("PUT", f"{products.name}/_settings", {"index.blocks.write": True})
    with pytest.raises(IndexUnavailableError, match=r"read-only \(index.blocks.write\)"):
        products.attach(**VECTOR_OPTIONS, dry_run=True)


@parametrize_engines("es9")
def test_add_to_a_users_own_index_changes_nothing(engine):
    documents = generate_products(3)
    products = ProductIndex(engine, documents)
    with es_acg.open_index(products.url) as index, pytest.raises(EsAcgError, match="es-acg attach"):
        add_rows(index, *generate_dataset(3))
    assert products.get_sources() == documents


def test_edge_case_values_survive_create_update_and_replace(engine):
    with closing(open_storage(f"{engine.url}/{engine.create_index_name()}")) as storage:
        features = add_derived_features("a", {}, DocumentFeatures(), ensure_index(storage))
        mapping = {"properties": {"extra": MAPPINGS["properties"]["extra"]}}
        engine.send_request("PUT", f"{storage.name}/_mapping", mapping)
        list(storage.write_documents([IndexAction("a", {"extra": EDGE_CASE_VALUES}, features)]))
        list(storage.write_documents([UpdateAction(storage.get_documents(["a"])["a"], {"title": "updated"})]))
        document = storage.get_documents(["a"])["a"]
        (result,) = storage.write_documents([IndexAction("a", document.fields, document.features, document)])
        assert result.status is WriteStatus.SUCCEEDED
        storage.refresh_index()
        (document,) = storage.scan_documents(DocumentFilter())
    assert to_canonical_json(document.fields) == to_canonical_json({"extra": EDGE_CASE_VALUES, "title": "updated"})
