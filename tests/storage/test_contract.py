"""What every `Storage` must do, in SQLite and on each engine."""

from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from es_acg.errors import IndexMismatchError, IndexNotFoundError, InvalidRequestError, SkipReason
from es_acg.report import Report
from es_acg.storage.base import DeleteAction, DocumentFilter, IndexAction, Projection, Slice, UpdateAction, WriteStatus
from es_acg.storage.factory import open_storage
from es_acg.storage.features import (
    ALL_FEATURES,
    DocumentFeatures,
    Feature,
    add_derived_features,
    hash_document_id,
    pack_vector,
)
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.updates import DocumentUpdate, apply_updates
from tests.support.engines import INDEX_KINDS

pytestmark = pytest.mark.parametrize("index_target", INDEX_KINDS, indirect=True)

METADATA = IndexMetadata(model="some/model", dimensions=3)
DOG_REQUEST = {"query": {"match": {"title": "dog"}}}
NO_FEATURES = DocumentFeatures()


@pytest.fixture
def storage(index_target):
    with closing(open_storage(index_target)) as storage:
        storage.create_index(METADATA)
        yield storage


def build_index_action(document_id, previous=None, features=NO_FEATURES, **fields):
    fields = {"id": document_id, **fields}
    return IndexAction(document_id, fields, add_derived_features(document_id, fields, features, METADATA), previous)


def build_vector_features(*values):
    return DocumentFeatures(vector=pack_vector(np.array(values)))


def write_actions(storage, *actions):
    statuses = {id(result.action): result.status for result in storage.write_documents(actions)}
    storage.refresh_index()
    return [statuses[id(action)] for action in actions]


def get_document(storage, document_id, projection=None):
    return storage.get_documents([document_id], projection)[document_id]


def scan_ids(storage, document_filter):
    return [document.document_id for document in storage.scan_documents(document_filter, Projection())]


def get_candidate_ids(candidates):
    return [document_id for _, document_id in candidates.keys]


def test_metadata_persists_and_a_second_create_keeps_it(index_target):
    with closing(open_storage(index_target)) as storage:
        with pytest.raises(IndexNotFoundError):
            storage.get_metadata()
        storage.create_index(IndexMetadata(languages=("de", "fr")))
        storage.create_index(METADATA)
        assert storage.get_metadata() == IndexMetadata(languages=("de", "fr"))
        expected = replace(storage.get_metadata(), model="a/b", dimensions=7, fitted={"custom": [1, None]})
        storage.save_metadata(expected)
    with closing(open_storage(index_target)) as storage:
        assert storage.get_metadata() == expected


def test_get_metadata_in_a_newer_format_raises(storage, index_target, monkeypatch):
    monkeypatch.setattr("es_acg.storage.metadata.FORMAT_VERSION", 1)
    with closing(open_storage(index_target)) as reopened, pytest.raises(IndexMismatchError, match=r"format 2.*Upgrade"):
        reopened.get_metadata()


def test_location_identifies_a_managed_index(storage, index_target):
    assert storage.location == index_target
    assert storage.engine_url == (index_target.rpartition("/")[0] if "://" in index_target else None)
    assert storage.load_attachment() is None


def test_get_documents_returns_what_was_written(storage):
    vector = pack_vector(np.array([1, 2, 3]))
    features = DocumentFeatures(vector=vector, thumbnail=b"webp", pages=[{"url": "u"}], unparsed={"future": [1]})
    document_id = "a/b é?#"
    action = build_index_action(document_id, None, features, title="熊猫", tags=["x"], price=1.5, shop={"name": "N"})
    assert write_actions(storage, action) == [WriteStatus.SUCCEEDED]
    assert list(storage.get_documents([document_id, "absent"])) == [document_id]
    for projection, expected_fields, expected_features in [
        (None, action.fields, action.features),
        (Projection(), {}, NO_FEATURES),
        (Projection(["shop.name"], ALL_FEATURES), {"shop": {"name": "N"}}, action.features),
        (Projection(["title"], [Feature.VECTOR]), {"title": "熊猫"}, DocumentFeatures(vector=vector)),
    ]:
        document = get_document(storage, document_id, projection)
        assert (document.fields, document.features) == (expected_fields, expected_features)
        assert list(storage.scan_documents(DocumentFilter(), projection)) == [document]
    assert storage.load_thumbnails([document_id, "absent"]) == {document_id: b"webp"}


def test_write_documents_on_a_stale_version_conflicts(storage):
    write_actions(storage, build_index_action("a", title="first"), build_index_action("b", title="first"))
    replaced, deleted = get_document(storage, "a"), get_document(storage, "b")
    statuses = write_actions(storage, build_index_action("a", replaced, title="second"), DeleteAction(deleted))
    assert statuses == [WriteStatus.SUCCEEDED] * 2
    stale_actions = [
        build_index_action("a", title="x"),
        build_index_action("a", replaced, title="x"),
        UpdateAction(replaced, {"title": "x"}),
        DeleteAction(replaced),
        UpdateAction(deleted, {"title": "x"}),
    ]
    assert write_actions(storage, *stale_actions) == [WriteStatus.CONFLICT] * 5
    latest = storage.reload_documents([replaced, deleted])
    assert [document and document.fields["title"] for document in latest] == ["second", None]


def test_update_action_changes_only_the_named_fields_and_features(storage):
    write_actions(storage, build_index_action("a", None, DocumentFeatures(origins=["x"]), title="dog", tags=["pet"]))
    before = get_document(storage, "a")
    write_actions(storage, UpdateAction(before, {"predicted_tags": ["terrier"]}, {Feature.ANNOTATION_PROVENANCE: "x"}))
    after = get_document(storage, "a")
    assert after.fields == {**before.fields, "predicted_tags": ["terrier"]}
    assert after.features == msgspec.structs.replace(before.features, annotation_provenance="x")
    assert storage.search({"query": {"match": {"predicted_tags": "terriers"}}})["hits"]["total"]["value"] == 1


def test_write_features_sets_and_clears_features_and_detects_conflicts(storage):
    write_actions(storage, build_index_action("a", None, DocumentFeatures(thumbnail=b"webp"), title="dog"))
    before = get_document(storage, "a")
    update = UpdateAction(before, features={Feature.VECTOR: pack_vector(np.array([0, 1, 0])), Feature.THUMBNAIL: None})
    assert [result.status for result in storage.write_features([update])] == [WriteStatus.SUCCEEDED]
    assert [result.status for result in storage.write_features([update])] == [WriteStatus.CONFLICT]
    storage.refresh_index()
    assert get_document(storage, "a").fields == before.fields
    assert storage.load_thumbnails(["a"]) == {}
    features = storage.load_features(storage.search_candidates(DOG_REQUEST, 10))
    assert features.vectors == pytest.approx(np.array([[0, 1, 0]]))


@pytest.mark.parametrize(("concurrent_edit_count", "is_applied"), [(2, True), (6, False)])
def test_apply_updates_after_a_concurrent_edit_plans_again(storage, concurrent_edit_count, is_applied):
    write_actions(storage, build_index_action("a", price=0))

    def plan_action(document):
        price = document.fields["price"]
        if price < concurrent_edit_count:
            write_actions(storage, UpdateAction(document, {"price": price + 1}))
        return UpdateAction(document, {"price": price * 10}), "updated"

    report = Report()
    apply_updates(storage, [DocumentUpdate("a", get_document(storage, "a"), plan_action, "a")], report)
    assert report.done + report.skipped == {"updated" if is_applied else SkipReason.VERSION_CONFLICT: 1}
    assert get_document(storage, "a").fields["price"] == concurrent_edit_count * (10 if is_applied else 1)


def test_slices_partition_the_documents_in_id_hash_order(storage):
    document_ids = sorted(map(str, range(2300)), key=hash_document_id)
    write_actions(storage, *map(build_index_action, sorted(document_ids)))
    partitions = [DocumentFilter(slice=Slice(part, 3)) for part in (1, 2, 3)]
    assert scan_ids(storage, DocumentFilter()) == document_ids
    assert [document_id for partition in partitions for document_id in scan_ids(storage, partition)] == document_ids
    assert sum(map(storage.count_documents, partitions)) == storage.count_documents(DocumentFilter()) == 2300


def test_document_filter_restricts_scan_and_count(storage):
    with_vector = DocumentFeatures(vector=pack_vector(np.ones(3)), origins=["x"])
    write_actions(
        storage,
        build_index_action("a", None, with_vector, tags=["dog"], title="dog"),
        build_index_action("b", None, DocumentFeatures(sites=["example.org"]), predicted_tags=["dog"], tags=[]),
    )
    for document_filter, expected_id in [
        (DocumentFilter(has_vector=True), "a"),
        (DocumentFilter(has_vector=False), "b"),
        (DocumentFilter(has_tags=False), "b"),
        (DocumentFilter(has_predicted_tags=False), "a"),
        (DocumentFilter(origin="x"), "a"),
        (DocumentFilter(site="example.org"), "b"),
        (DocumentFilter(query=DOG_REQUEST["query"]), "a"),
        (DocumentFilter(query={"term": {"acg.sites": "example.org"}}), "b"),
    ]:
        assert scan_ids(storage, document_filter) == [expected_id]
        assert storage.count_documents(document_filter) == 1


def test_candidates_match_a_plain_search_and_load_their_features(storage):
    write_actions(
        storage,
        build_index_action("short", None, build_vector_features(3, 4, 0), title="Dogs", tags=["golden retriever"]),
        build_index_action("no vector", title="dog in snow"),
        build_index_action("wrong dimensions", None, build_vector_features(1, 2), title="dog in deep snow"),
        build_index_action("long", None, build_vector_features(0, 0, 9), title="one dog, two cats, three birds"),
        build_index_action("no match", title="cat"),
    )
    hits = storage.search(DOG_REQUEST)["hits"]["hits"]
    assert [hit["_id"] for hit in hits] == ["short", "no vector", "wrong dimensions", "long"]
    assert all("acg" not in hit["_source"] for hit in hits)
    for prefetch_features in True, False:
        candidates = storage.search_candidates(DOG_REQUEST, 10, prefetch_features=prefetch_features)
        assert candidates.keys == [(hit["_index"], hit["_id"]) for hit in hits]
        assert candidates.scores == pytest.approx([hit["_score"] for hit in hits])
        features = storage.load_features(candidates)
        assert features.has_vector.tolist() == [True, False, False, True]
        assert features.vectors == pytest.approx(np.array([[0.6, 0.8, 0], [0, 0, 1]]), abs=0.01)
        assert (features.words[0], features.snippet_words) == ("golden retriever | dogs", ["", ""])
    assert get_candidate_ids(storage.search_candidates(DOG_REQUEST, 10, required_phrase="golden retrievers")) == [
        "short"
    ]
    key = candidates.keys[1]
    assert storage.fetch_hits({**DOG_REQUEST, "_source": ["title"]}, [key])[key]["_source"] == {"title": "dog in snow"}


def test_load_features_of_a_deleted_candidate_has_no_vector(storage):
    write_actions(storage, build_index_action("a", None, build_vector_features(1, 0, 0), title="dog"))
    candidates = storage.search_candidates(DOG_REQUEST, 10)
    write_actions(storage, DeleteAction(get_document(storage, "a")))
    assert storage.load_features(candidates).has_vector.tolist() == [False]
    assert storage.load_features(storage.search_candidates(DOG_REQUEST, 10)).vectors.shape == (0, 3)


def test_search_candidates_with_cloned_features_returns_the_real_ids(storage):
    original = build_index_action("original", title="dog")
    write_actions(storage, original, replace(original, document_id="clone"))
    assert sorted(get_candidate_ids(storage.search_candidates(DOG_REQUEST, 10))) == ["clone", "original"]
    write_actions(storage, DeleteAction(get_document(storage, "original")))
    assert get_candidate_ids(storage.search_candidates(DOG_REQUEST, 10, exact_ids=True)) == ["clone"]


def test_search_candidates_after_an_update_has_another_version(storage):
    write_actions(storage, build_index_action("a", title="dog"))
    before = storage.search_candidates(DOG_REQUEST, 10)
    write_actions(storage, UpdateAction(get_document(storage, "a"), {"price": 2}))
    after = storage.search_candidates(DOG_REQUEST, 10)
    assert after.keys == before.keys
    assert after.versions != before.versions


@pytest.fixture(params=[4, 2000], ids=["short queue", "default queue"])
def hnsw_queue_length(request, monkeypatch):
    """With the default queue, OpenSearch finds so few documents by an exact search. A short one makes it use HNSW."""
    monkeypatch.setattr("es_acg.storage.engine.vector_field._MIN_QUEUE_LENGTH", request.param)


def search_vector_ids(storage, vector, size=10, **request):
    return get_candidate_ids(storage.search_vectors(request, np.array(vector), size))


@pytest.mark.usefixtures("hnsw_queue_length")
def test_search_vectors_returns_the_nearest_documents_with_cosines_and_features(storage):
    vectors = {"far": (-1, 0, 0), "near": (2, 1, 0), "same": (5, 0, 0), "orthogonal": (0, 0, 1)}
    actions = [build_index_action(name, features=build_vector_features(*values)) for name, values in vectors.items()]
    write_actions(storage, build_index_action("no vector"), *actions)
    assert storage.get_vector_search_blocker() is None
    assert search_vector_ids(storage, (0.1, 0, 0), size=2) == ["same", "near"]
    for options in {}, {"prefetch_features": True}, {"exact_ids": True}:
        for size in 4, 10_000:
            candidates = storage.search_vectors({}, np.array([0.1, 0, 0]), size, **options)
            assert get_candidate_ids(candidates) == ["same", "near", "orthogonal", "far"]
            assert candidates.scores == pytest.approx([1, 0.894, 0, -1], abs=0.01)
        assert storage.load_features(candidates).vectors[:, 0] == pytest.approx(candidates.scores, abs=0.01)


@pytest.mark.usefixtures("hnsw_queue_length")
def test_search_vectors_applies_query_and_post_filter_before_choosing_the_nearest(storage):
    actions = [
        build_index_action(f"p{price}", features=build_vector_features(1, price / 30, 0), price=price, shop=price % 2)
        for price in range(40)
    ]
    write_actions(storage, *actions)
    query, post_filter = {"range": {"price": {"gte": 30}}}, {"term": {"shop": 1}}
    assert search_vector_ids(storage, (1, 0, 0), 2, query=query) == ["p30", "p31"]
    assert search_vector_ids(storage, (1, 0, 0), 2, query=query, post_filter=post_filter) == ["p31", "p33"]
    assert search_vector_ids(storage, (1, 0, 0), query={"match_none": {}}) == []


@pytest.mark.usefixtures("hnsw_queue_length")
def test_search_vectors_follows_every_kind_of_write(storage):
    names = ["edited", "rewritten", "moved", "cleared", "replaced", "deleted"]
    write_actions(storage, *(build_index_action(name, features=build_vector_features(1, 1, 0)) for name in names))
    write_actions(storage, build_index_action("filled"))
    stored = storage.get_documents([*names, "filled"])
    assert stored["edited"].features.unparsed == {}
    write_actions(
        storage,
        UpdateAction(stored["edited"], {"title": "dog"}, {Feature.IMAGE_HASH: "abc"}),
        build_index_action("rewritten", stored["rewritten"], stored["rewritten"].features),
        UpdateAction(stored["moved"], features={Feature.VECTOR: pack_vector(np.array([1, 0, 0]))}),
        UpdateAction(stored["filled"], features={Feature.VECTOR: pack_vector(np.array([0, 0, 1]))}),
        UpdateAction(stored["cleared"], features={Feature.VECTOR: None}),
        build_index_action("replaced", stored["replaced"]),
        DeleteAction(stored["deleted"]),
    )
    first, *tied, last = search_vector_ids(storage, (1, 0, 0), 4)
    assert len(search_vector_ids(storage, (1, 0, 0))) == 4
    assert (first, set(tied), last) == ("moved", {"edited", "rewritten"}, "filled")
    assert storage.count_unsearchable_vectors() == 0


def test_search_vectors_before_the_dimensions_are_known_raises_the_blocker(index_target):
    with closing(open_storage(index_target)) as storage:
        storage.create_index(IndexMetadata())
        assert "no vectors yet" in storage.get_vector_search_blocker()
        with pytest.raises(InvalidRequestError, match="no vectors yet"):
            search_vector_ids(storage, (1, 0, 0))
        storage.save_metadata(METADATA)
        assert search_vector_ids(storage, (1, 0, 0)) == []
