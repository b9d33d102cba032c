"""`attach` on an index that no other writer changes during the run."""

import json
from copy import deepcopy

import numpy as np
import pytest
import requests

import es_acg
from es_acg.errors import IndexMismatchError, InvalidInputError
from es_acg.linalg import normalize_rows
from es_acg.storage.features import unpack_vectors
from es_acg.utils.serialization import decode_base64
from tests.support.engines import parametrize_engines
from tests.support.products import (
    EDGE_CASE_VALUES,
    MAPPINGS,
    VECTOR_FLAGS,
    VECTOR_OPTIONS,
    ProductIndex,
    attach_index,
    generate_products,
    get_report_counts,
    to_canonical_json,
)
from tests.support.service import run_service


def compute_cosine(acg_object, values):
    stored_vector = unpack_vectors([decode_base64(acg_object["vector"])], len(values))[0]
    return normalize_rows(stored_vector) @ normalize_rows(np.array(values))


def get_ids_in_store(documents, store):
    return {document_id for document_id, document in documents.items() if document["store"] == store}


def test_attach_adds_only_acg_and_undo_removes_it(engine):
    documents = generate_products(40)
    documents["p1"]["extra"] = EDGE_CASE_VALUES
    products = ProductIndex(engine, documents, number_of_shards=2)
    original_mappings = products.get_mappings()

    assert get_report_counts(products.attach(**VECTOR_OPTIONS)) == {"attached": 40}
    assert to_canonical_json(products.get_owner_sources()) == to_canonical_json(documents)
    acg_objects = products.get_acg_objects()
    for document_id, document in documents.items():
        assert compute_cosine(acg_objects[document_id], document["media"]["embedding"]) > 0.999
    mappings = products.get_mappings()
    del mappings["properties"]["acg"], mappings["_meta"]["acg"]
    assert mappings == original_mappings

    assert get_report_counts(products.attach(undo=True)) == {"restored": 40}
    assert to_canonical_json(products.get_sources()) == to_canonical_json(documents)
    assert all(hit["_routing"] == hit["_source"]["store"] for hit in products.get_hits().values())
    assert products.get_mappings()["_meta"] == MAPPINGS["_meta"]
    assert get_report_counts(products.attach(undo=True)) == {}


@parametrize_engines("es9")
def test_attach_second_run_writes_only_new_changed_or_replaced_documents(engine):
    documents = {document_id: {**document, "store": "north"} for document_id, document in generate_products(30).items()}
    products = ProductIndex(engine, documents)
    products.attach(**VECTOR_OPTIONS)
    products.put_documents({"p1": documents["p1"], "new": documents["p2"], "clone": products.get_sources()["p5"]})
    products.update_document("p3", {"product": {"name": "striped zebra"}})
    products.update_document("p4", {"media": {"embedding": [1.0] * 16}})
    products.update_document("p6", {"stock": 0})
    previous_versions = products.get_versions()

    assert get_report_counts(products.attach()) == {"attached": 2, "updated": 3, "unchanged": 27}
    written_ids = {document_id for document_id, _ in products.get_versions().items() - previous_versions.items()}
    assert written_ids == {"p1", "new", "clone", "p3", "p4"}
    acg_objects = products.get_acg_objects()
    assert decode_base64(acg_objects["p3"]["words"]).endswith(b"striped zebra")
    assert compute_cosine(acg_objects["p4"], np.ones(16)) > 0.999
    assert acg_objects["clone"]["id"] == "clone"


@parametrize_engines("es9")
def test_commands_on_attached_index_work_and_preserve_owner_fields(engine, run_cli, tmp_path):
    documents = generate_products(300)
    products = ProductIndex(engine, documents)
    assert run_cli("attach", "--index", products.url, *VECTOR_FLAGS).stdout == f"{products.name}: 300 attached.\n"

    dog_ids = {document_id for document_id in documents if int(document_id[1:]) % 6 == 0}
    response = json.loads(run_cli("search", "dog", "--index", products.url, "--json").stdout)
    assert response["acg"]["status"] == "rescored"
    assert all(hit["_id"] in dog_ids and hit["_source"] == documents[hit["_id"]] for hit in response["hits"]["hits"])
    with run_service(products.url) as service:
        body = {"query": {"match": {"product.name": "dog"}}, "rescore": {"acg": {}}}
        response = requests.post(
            f"{service.url}/{products.name}/_search", json=body, auth=engine.auth, timeout=30
        ).json()
    assert response["acg"]["status"] == "rescored"
    assert {hit["_id"] for hit in response["hits"]["hits"]} <= dog_ids

    (tmp_path / "rows.jsonl").write_text('{"id": "p1", "image": "a.jpg"}\n')
    with es_acg.open_index(products.url) as index:
        assert {row["id"]: row["product"] for row in es_acg.export(index)} == {
            document_id: document["product"] for document_id, document in documents.items()
        }
        with pytest.raises(IndexMismatchError, match="attached index"):
            index.add(es_acg.read_documents(tmp_path / "rows.jsonl"), prune=True)
        assert "attached index" in run_cli("delete", "--site", "shop.test", "--index", products.url, exit_code=1).stderr
        assert products.get_owner_sources() == documents
        assert es_acg.annotate(index, top=1).done["annotated"] == 60
        assert products.get_sources()["p0"]["predicted_tags"] == ["dog"]
        assert get_report_counts(es_acg.attach(index)) == {"unchanged": 300}
        es_acg.delete(index, ["p7"])
        es_acg.attach(index, undo=True)
    del documents["p7"]
    assert products.get_sources() == documents


@parametrize_engines("os3")
def test_attach_with_query_or_slice_writes_each_document_once(engine):
    documents = generate_products(60)
    products = ProductIndex(engine, documents)
    north_ids = get_ids_in_store(documents, "north")
    products.attach(**VECTOR_OPTIONS, query={"term": {"store": "north"}})
    assert set(products.get_acg_objects()) == north_ids

    reports = [products.attach(slice=(part, 3)) for part in (1, 2, 3)]
    assert all(report.done["attached"] for report in reports)
    assert sum(report.done["unchanged"] for report in reports) == len(north_ids)
    assert set(products.get_versions().values()) == {2}

    products.attach(undo=True, query={"term": {"store": "south"}})
    assert set(products.get_acg_objects()) == north_ids
    assert "acg" in products.get_mappings()["_meta"]


@parametrize_engines("es9")
def test_attach_through_alias_keeps_documents_with_same_id_separate(engine):
    documents = generate_products(20)
    reversed_documents = dict(zip(documents, reversed(documents.values()), strict=True))
    indexes = ProductIndex(engine, documents), ProductIndex(engine, reversed_documents)
    alias = f"{indexes[0].name}-all"
    actions = [{"add": {"index": index.name, "alias": alias}} for index in indexes]
    engine.send_request("POST", "_aliases", {"actions": actions})

    assert get_report_counts(attach_index(f"{engine.url}/{alias}", **VECTOR_OPTIONS)) == {"attached": 40}
    first_objects, second_objects = (index.get_acg_objects() for index in indexes)
    assert first_objects["p0"]["vector"] == second_objects["p19"]["vector"] != second_objects["p0"]["vector"]
    attach_index(f"{engine.url}/{alias}", undo=True)
    assert [index.get_sources() for index in indexes] == [documents, reversed_documents]


@parametrize_engines("es9")
def test_undo_through_filtered_alias_leaves_other_tenants_attached(engine):
    documents = generate_products(20)
    products = ProductIndex(engine, documents)
    products.attach(**VECTOR_OPTIONS)
    engine.send_request(
        "PUT", f"{products.name}/_alias/{products.name}-south", {"filter": {"term": {"store": "south"}}}
    )
    attach_index(f"{products.url}-south", undo=True)
    assert set(products.get_acg_objects()) == get_ids_in_store(documents, "north")
    assert "acg" in products.get_mappings()["_meta"]


@parametrize_engines("es9", "es8")
def test_attach_with_dense_vector_field_reads_and_preserves_it(engine):
    mappings = deepcopy(MAPPINGS)
    mappings["properties"]["media"]["properties"]["embedding"] = {"type": "dense_vector", "dims": 16}
    documents = generate_products(30)
    products = ProductIndex(engine, documents, mappings)

    assert get_report_counts(products.attach(**VECTOR_OPTIONS)) == {"attached": 30}
    assert get_report_counts(products.attach()) == {"unchanged": 30}
    with es_acg.open_index(products.url) as index:
        assert [len(row["media"]["embedding"]) for row in es_acg.export(index)] == [16] * 30
        assert len(index.storage.get_documents(["p3"])["p3"].fields["media"]["embedding"]) == 16
    products.attach(undo=True)
    sources = products.get_sources()
    for document_id, document in documents.items():
        assert sources[document_id]["media"]["embedding"] == pytest.approx(document["media"]["embedding"], rel=1e-6)
    knn_request = {"knn": {"field": "media.embedding", "query_vector": documents["p3"]["media"]["embedding"], "k": 1}}
    assert engine.send_request("POST", f"{products.name}/_search", knn_request)["hits"]["hits"][0]["_id"] == "p3"


@parametrize_engines("os3")
@pytest.mark.parametrize("setting", ["default_pipeline", "final_pipeline"])
def test_attach_and_undo_do_not_rerun_ingest_pipeline(engine, setting):
    pipeline = engine.create_index_name()
    processors = [{"script": {"source": "ctx.stock += 1000"}}]
    engine.send_request("PUT", f"_ingest/pipeline/{pipeline}", {"processors": processors})
    extra = {**EDGE_CASE_VALUES, "big": 2**63 - 1}  # A pipeline rejects larger integers.
    products = ProductIndex(engine, {"p0": {**generate_products(1)["p0"], "extra": extra}}, **{setting: pipeline})
    try:
        original_sources = products.get_sources()
        products.attach(**VECTOR_OPTIONS)
        assert get_report_counts(products.attach(undo=True)) == {"restored": 1}
        assert to_canonical_json(products.get_sources()) == to_canonical_json(original_sources)
    finally:
        engine.send_request("DELETE", products.name)
        engine.send_request("DELETE", f"_ingest/pipeline/{pipeline}")


@parametrize_engines("es9")
def test_attach_with_invalid_documents_counts_them_and_attaches_the_rest(engine):
    mappings = {"dynamic": False, "properties": {"name": {"type": "text"}}}
    documents = {
        "too_few_dimensions": {"name": "a", "media": {"v": [1, 2]}},
        "nested_object": {"name": "b", "media": {"v": [1, 2, 3]}},
        "dotted_key": {"name": ["c", None, 7], "media.v": [1, 2, 3]},
        "object_list": {"media": [{"alt": "none"}, {"v": [1e300, 2e300, 3e300]}, {"v": [3, 2, 1]}]},
        "zero_vector": {"media": {"v": [0, 0, 0]}},
        "string_vector": {"media": {"v": "one two three"}},
        "no_vector": {"name": "d"},
        "foreign_acg": {"media": {"v": [1, 2, 3]}, "acg": {"owner_key": True}},
    }
    products = ProductIndex(engine, documents, mappings)
    expected_skips = {
        "vector of another width": 1,
        "unusable vector": 2,
        "no vector": 1,
        "has a field of its own named acg": 1,
    }

    report = products.attach(vector_field="media.v", text_fields="name")
    assert get_report_counts(report) == {"attached": 3, **expected_skips}
    acg_objects = products.get_acg_objects()
    assert (
        len({acg_objects[document_id]["vector"] for document_id in ("nested_object", "dotted_key", "object_list")}) == 1
    )
    versions = products.get_versions()
    assert get_report_counts(products.attach()) == {"unchanged": 3, **expected_skips}
    assert products.get_versions() == versions
    products.attach(undo=True)
    assert products.get_sources() == documents


@parametrize_engines("es9")
@pytest.mark.parametrize(("is_acg_mapped", "expected_outcome"), [(False, "attached"), (True, "unchanged")])
def test_attach_on_copy_of_attached_index_makes_its_features_searchable(engine, is_acg_mapped, expected_outcome):
    products = ProductIndex(engine, generate_products(30))
    products.attach(**VECTOR_OPTIONS)
    mappings = {**products.get_mappings(), "_meta": {}} if is_acg_mapped else {**MAPPINGS, "dynamic": False}
    copy = ProductIndex(engine, products.get_sources(), mappings)

    assert get_report_counts(copy.attach(**VECTOR_OPTIONS)) == {expected_outcome: 30}
    with es_acg.open_index(copy.url) as index:
        candidates = index.storage.search_candidates({"query": {"match_all": {}}}, 30)
        assert index.storage.load_features(candidates).has_vector.tolist() == [True] * 30


@parametrize_engines("os3")
def test_dry_run_reports_estimate_and_writes_nothing(engine, run_cli):
    products = ProductIndex(engine, generate_products(60))
    mappings = products.get_mappings()
    output = run_cli("attach", "--index", products.url, *VECTOR_FLAGS, "--dry-run", "--max-rate", 0.1).stdout
    assert output.startswith(f"{products.name}: 60 to attach. That takes about 10 minutes.")
    assert "gains the field acg" in output
    assert "external versions" in output
    assert products.get_mappings() == mappings
    assert set(products.get_versions().values()) == {1}

    products.attach(**VECTOR_OPTIONS)
    report = products.attach(undo=True, dry_run=True, max_rate=0.1)
    assert get_report_counts(report) == {"to restore": 60}
    assert report.seconds == pytest.approx(600)
    assert "external versions" in report.notes[0]
    assert len(products.get_acg_objects()) == 60


@parametrize_engines("os3")
def test_attach_and_undo_with_max_rate_wait_between_documents(engine, rate_limiter_clock):
    products = ProductIndex(engine, generate_products(60))
    assert get_report_counts(products.attach(**VECTOR_OPTIONS, max_rate=100)) == {"attached": 60}
    assert rate_limiter_clock.now == pytest.approx(59 / 100)
    assert get_report_counts(products.attach(undo=True, max_rate=100)) == {"restored": 60}
    assert rate_limiter_clock.now == pytest.approx(2 * 59 / 100)


@parametrize_engines("es9")
def test_attach_with_invalid_options_raises_error_with_remedy(engine):
    products = ProductIndex(engine, generate_products(5))
    mappings = products.get_mappings()
    for options, expected_message in [
        ({"text_fields": ["product.nmae"]}, "Did you mean product.name"),
        ({"text_fields": ["product.name.raw"]}, "Name product.name"),
        ({"text_fields": ["product"]}, "Name product.labels or product.name"),
        ({"text_fields": [], "tags_field": None}, "--text-field"),
        ({"vector_field": None}, "--image-field"),
        ({"image_base": "no-such-directory"}, "is not a directory"),
        ({"query": {"no_such_clause": {}}}, "no_such_clause"),
        ({"languages": ["klingon"]}, "Unknown language"),
        ({"follow": True, "dry_run": True}, "dry_run=True, undo=False"),
    ]:
        with pytest.raises(InvalidInputError, match=expected_message):
            products.attach(**VECTOR_OPTIONS | options)
    assert products.get_mappings() == mappings

    products.attach(**VECTOR_OPTIONS)
    with pytest.raises(IndexMismatchError, match=r"another/model.* of unknown origin"):
        products.attach(model="another/model")
    with pytest.raises(IndexMismatchError, match="field of its own named acg"):
        ProductIndex(engine, {}, {"properties": {"acg": {"type": "keyword"}}}).attach(**VECTOR_OPTIONS)


def test_attach_on_index_created_by_es_acg_adds_missing_vectors(index_target):
    rows = [
        {"id": f"p{position}", "title": f"dog {position}", "embedding": [1.0, position, 2.0]} for position in range(12)
    ]
    options = {"vector_field": "embedding", "text_fields": ["title"]}
    with es_acg.open_index(index_target) as index:
        index.add(rows)
        original_rows = list(es_acg.export(index))
        with pytest.raises(InvalidInputError, match=r"'name' .* is not searchable"):
            es_acg.attach(index, vector_field="embedding", text_fields=["name"])
        assert get_report_counts(es_acg.attach(index, **options, dry_run=True)) == {"to attach": 12}
        assert get_report_counts(es_acg.attach(index, **options)) == {"attached": 12}
        assert get_report_counts(es_acg.attach(index, **options)) == {"unchanged": 12}
        assert es_acg.Reranker(index).search("dog").response["acg"]["coverage"] == 1
        assert get_report_counts(es_acg.attach(index, undo=True, dry_run=True)) == {"to restore": 12}
        assert get_report_counts(es_acg.attach(index, undo=True)) == {"restored": 12}
        assert [{**row, "acg": row["acg"].get("vector")} for row in es_acg.export(index)] == [
            {**row, "acg": None} for row in original_rows
        ]
