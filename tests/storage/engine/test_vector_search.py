"""The searchable vector field: aliases, a user's own writes, engines that cannot search it, and upgrades."""

import json

import numpy as np
import pytest

import es_acg
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.errors import IndexUnavailableError
from es_acg.storage.base import UpdateAction
from es_acg.storage.features import Feature, pack_vector
from es_acg.storage.metadata import IndexMetadata
from tests.support.engines import parametrize_engines
from tests.support.products import get_report_counts
from tests.support.proxies import Proxy
from tests.support.samples import add_rows, generate_dataset, search_vector_ids

ROWS, VECTORS = generate_dataset(12)
ALL_IDS = {row["id"] for row in ROWS}


@pytest.fixture
def create_index(engine, monkeypatch):
    """A function that creates an index with documents. One in format 1 has the settings of the first release."""

    def create_with(rows=ROWS, vectors=VECTORS, format_version=2):
        index = es_acg.open_index(f"{engine.url}/{engine.create_index_name()}")
        if format_version == 1:
            with monkeypatch.context() as patch:
                patch.setattr("es_acg.storage.engine.index.VECTOR_SETTINGS_ALTERNATIVES", [{}])
                index.storage.create_index(IndexMetadata(format_version=1))
        add_rows(index, rows, vectors)
        return index

    return create_with


def open_alias(engine, *indexes, **options):
    name = f"{indexes[0].name}-alias"
    engine.send_request("PUT", f"{','.join(index.name for index in indexes)}/_alias/{name}", options)
    return es_acg.open_index(f"{engine.url}/{name}")


def get_searchable_ids(index):
    return set(search_vector_ids(index, VECTORS[0], 100))


def test_filtered_alias_returns_its_own_nearest_documents_from_every_index(engine, create_index, monkeypatch):
    monkeypatch.setattr("es_acg.storage.engine.vector_field._MIN_QUEUE_LENGTH", 20)
    rows, vectors = generate_dataset(300)
    # Hidden documents fill the first index's nearest 20, and its visible ones are nearer than those of the second.
    vectors[:100] = vectors[0] + 0.01 * vectors[:100]
    vectors[100:105] = vectors[0] + 0.3 * vectors[100:105]
    first, second = create_index(rows[:200], vectors[:200]), create_index(rows[200:], vectors[200:])
    for indexes in [first], [first, second]:
        alias = open_alias(engine, *indexes, filter={"range": {"price": {"gte": 100}}})
        assert set(search_vector_ids(alias, vectors[0], 5)) == {f"p{price}" for price in range(100, 105)}


@parametrize_engines("es9", "os3")
def test_recall_of_text_queries_reaches_95_percent_of_an_exact_scan(engine, create_index, data_directory):
    vectors = np.load(data_directory / "flickr/vectors.npy").astype(np.float32)
    queries = [line.split("\t")[1] for line in (data_directory / "flickr/queries.tsv").read_text().splitlines()]
    probes = get_text_encoder(DEFAULT_MODEL).encode_texts([f"a photo of {query}." for query in queries])
    index = create_index([{"id": str(row), "percentile": row % 100} for row in range(len(vectors))], vectors)
    for percent in 100, 1:
        rows = np.flatnonzero(np.arange(len(vectors)) % 100 < percent)
        condition = {"range": {"percentile": {"lt": percent}}}
        for searched, request in (index, {"query": condition}), (open_alias(engine, index, filter=condition), {}):
            recalls = []
            for probe in probes:
                expected_rows = rows[np.argsort(-(vectors @ probe)[rows])[:100]]
                found_rows = [int(document_id) for document_id in search_vector_ids(searched, probe, 100, **request)]
                recalls.append(np.isin(expected_rows, found_rows).mean())
            assert np.mean(recalls) >= 0.95


def test_alias_with_an_index_without_vectors_searches_the_others(engine, create_index):
    text_index = create_index([{"id": "text", "title": "dog"}], [None])
    assert get_searchable_ids(open_alias(engine, text_index, create_index())) == ALL_IDS


def test_alias_of_mixed_formats_is_blocked_until_upgraded_with_its_hidden_documents(engine, create_index):
    current, old = create_index(ROWS[:6], VECTORS[:6]), create_index(ROWS[6:], VECTORS[6:], format_version=1)
    alias = open_alias(engine, current, old, filter={"range": {"price": {"lt": 8}}})
    alias.storage.save_metadata(alias.storage.get_metadata())
    assert [es_acg.get_status(es_acg.open_index(index.storage.location)).format for index in (current, old)] == [2, 1]
    assert "es-acg upgrade" in alias.storage.get_vector_search_blocker()
    es_acg.upgrade(alias)
    assert get_searchable_ids(es_acg.open_index(old.storage.location)) == {row["id"] for row in ROWS[6:]}
    assert get_searchable_ids(alias) == {f"p{price}" for price in range(8)}


def test_search_vectors_reads_collapse_values_without_collapsing(create_index):
    index = create_index([*ROWS[:11], {"id": "p11"}])
    expected_shops = {row["id"]: row["shop"] for row in ROWS[:11]} | {"p11": None}
    request = {"collapse": {"field": "shop"}}
    candidates = index.storage.search_vectors(request, VECTORS[0], 12)
    assert dict(zip((key[1] for key in candidates.keys), candidates.collapse_values, strict=True)) == expected_shops
    assert sorted(index.storage.search_candidates(request, 12).collapse_values, key=str) == [None, "north", "south"]


def test_search_vector_is_in_no_hit_and_no_export(create_index):
    index = create_index()
    requests = [
        {"query": {"query_string": {"query": "dog"}}, "highlight": {"fields": {"*": {}}}},
        {"_source": ["*"], "fields": ["*"]},
        {"collapse": {"field": "shop", "inner_hits": {"name": "group"}}},
        {"aggs": {"best": {"top_hits": {}}}},
    ]
    for request in requests:
        response = index.storage.search(request)
        assert response["hits"]["hits"]
        assert "search_vector" not in json.dumps(response)
    assert "search_vector" not in json.dumps(list(es_acg.export(index)))


@pytest.mark.parametrize("format_version", [1, 2])
def test_users_own_writes_keep_the_vector_searchable_or_upgrade_repairs_it(engine, create_index, format_version):
    index = create_index(format_version=format_version)
    es_acg.upgrade(index)
    engine.send_request("POST", f"{index.name}/_update/p0", {"doc": {"title": "edited"}})
    source = engine.send_request("GET", f"{index.name}/_doc/p1")["_source"]
    engine.send_request("PUT", f"{index.name}/_doc/p1?refresh", source)
    # An index that Elasticsearch 9 created with its default settings omits the field from a plain GET.
    lost_ids = {"p1"} if (engine.kind, format_version) == ("es9", 1) else set()
    assert get_searchable_ids(index) == ALL_IDS - lost_ids
    assert es_acg.get_status(index).pending == es_acg.upgrade(index).done["upgraded"] == len(lost_ids)
    assert get_searchable_ids(index) == ALL_IDS


def test_vectors_over_the_dimension_limit_are_indexed_with_a_blocker(engine, create_index):
    dimensions = 4097 if engine.kind.startswith("es") else 16_001
    index = create_index(*generate_dataset(3, dimensions))
    status = es_acg.get_status(index)
    assert (status.with_vectors, status.next_command) == (3, None)
    assert f"{dimensions:,} dimensions" in status.vector_search_blocker
    assert get_report_counts(es_acg.upgrade(index)) == {}


def reject_knn_requests(request):
    """Respond as OpenSearch 3.5 does without the k-NN plugin."""
    if b'"index.knn"' in request.body:
        reason = "unknown setting [index.knn] please check that any required plugins are installed"
        return 400, {"error": {"type": "settings_exception", "reason": reason}}
    if b'"knn_vector"' in request.body:
        reason = "No handler for type [knn_vector] declared on field [search_vector]"
        return 400, {"error": {"type": "mapper_parsing_exception", "reason": reason}}
    return None


@parametrize_engines("os3", "os2")
def test_opensearch_without_the_plugin_is_blocked_until_it_is_installed_and_upgraded(engine):
    with Proxy(engine) as proxy, es_acg.open_index(f"{proxy.url}/{engine.create_index_name()}") as index:
        proxy.fault = reject_knn_requests
        assert get_report_counts(add_rows(index, ROWS, VECTORS)) == {"added": 12}
        assert get_report_counts(es_acg.upgrade(index)) == {}
        assert "lacks the k-NN plugin" in index.storage.get_vector_search_blocker()
        assert es_acg.Reranker(index).search("dog").response["acg"]["status"] == "rescored"
        proxy.fault = lambda request: None
        es_acg.upgrade(index)
        assert get_searchable_ids(index) == ALL_IDS


@parametrize_engines("os3", "os2")
def test_upgrade_of_a_clone_with_index_knn_switches_from_exact_search_to_hnsw(engine, create_index):
    index, clone_name = create_index(format_version=1), engine.create_index_name()
    es_acg.upgrade(index)
    engine.send_request("PUT", f"{index.name}/_block/write")
    settings = {"index.knn": True, "index.blocks.write": None}
    engine.send_request("POST", f"{index.name}/_clone/{clone_name}", {"settings": settings})
    clone = es_acg.open_index(f"{engine.url}/{clone_name}")
    assert get_report_counts(es_acg.upgrade(clone)) == {"upgraded": 12}
    assert clone.storage.get_metadata().vector_indexes == {clone_name: "opensearch_hnsw"}
    assert get_searchable_ids(clone) == ALL_IDS


@parametrize_engines("es9", "es8")
def test_interrupted_upgrade_stays_in_format_1_and_resumes(engine, create_index, monkeypatch):
    monkeypatch.setattr("es_acg.storage.engine.bulk._MAX_BATCH_ACTIONS", 5)
    index = create_index(format_version=1)
    with Proxy(engine) as proxy:
        responses = iter([None, (500, {"error": "the node failed"})])
        proxy.inject_fault("_bulk", lambda request: next(responses), times=2)
        with pytest.raises(IndexUnavailableError):
            es_acg.upgrade(es_acg.open_index(f"{proxy.url}/{index.name}"))
    index.storage.refresh_index()
    status = es_acg.get_status(index)
    assert (status.format, status.pending) == (1, 7)
    assert get_report_counts(es_acg.upgrade(index)) == {"upgraded": 7}
    assert get_searchable_ids(index) == ALL_IDS


@parametrize_engines("es9", "es8")
def test_upgrade_keeps_the_writes_that_conflict_with_it(engine, create_index):
    index = create_index(format_version=1)

    def write_concurrently(request):
        add_rows(index, [ROWS[0], {"id": "new"}], [-VECTORS[0], VECTORS[0]])
        es_acg.delete(index, ["p1"])

    with Proxy(engine) as proxy:
        proxy.inject_fault("_bulk", write_concurrently)
        es_acg.upgrade(es_acg.open_index(f"{proxy.url}/{index.name}"))
    index.storage.refresh_index()
    ranked_ids = search_vector_ids(index, VECTORS[0], 100)
    assert (ranked_ids[0], ranked_ids[-1], set(ranked_ids)) == ("new", "p0", ALL_IDS - {"p1"} | {"new"})


def test_write_that_was_encoded_before_an_upgrade_and_arrives_after_it_is_searchable(engine, create_index):
    index = create_index(format_version=1)

    def upgrade_concurrently(request):
        es_acg.upgrade(index)

    with Proxy(engine) as proxy, es_acg.open_index(f"{proxy.url}/{index.name}") as writer:
        proxy.inject_fault("_bulk", upgrade_concurrently)
        add_rows(writer, [{"id": "new"}], [-VECTORS[0]])
    assert es_acg.get_status(index).format == 2
    assert search_vector_ids(index, -VECTORS[0], 1) == ["new"]


def test_partial_update_with_metadata_from_before_an_upgrade_leaves_no_stale_copy(create_index, monkeypatch):
    monkeypatch.setattr("es_acg.storage.metadata.METADATA_TTL_SECONDS", 600)
    index = create_index(format_version=1)
    writer = es_acg.open_index(index.storage.location).storage
    writer.get_metadata()
    es_acg.upgrade(index)
    action = UpdateAction(writer.get_documents(["p5"])["p5"], features={Feature.VECTOR: pack_vector(-VECTORS[0])})
    list(writer.write_features([action]))
    writer.refresh_index()
    assert index.storage.search_vectors({}, -VECTORS[0], 1).scores == pytest.approx([1], abs=0.001)


def test_upgrade_skips_a_stored_vector_of_other_dimensions(engine, create_index):
    index = create_index(format_version=1)
    stored = index.storage.get_documents(["p5"])["p5"]
    list(index.storage.write_features([UpdateAction(stored, features={Feature.VECTOR: pack_vector(np.ones(3))})]))
    expected_counts = {"upgraded": 11, "unusable vector": 1} if engine.kind.startswith("es") else {}
    assert get_report_counts(es_acg.upgrade(index)) == expected_counts
    assert get_searchable_ids(index) == ALL_IDS - {"p5"}
