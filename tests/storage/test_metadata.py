"""The stored form of index metadata, its cache, and the checks on languages and models."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from es_acg.errors import IndexMismatchError, IndexNotFoundError
from es_acg.storage.factory import open_storage
from es_acg.storage.metadata import (
    IndexMetadata,
    MetadataCache,
    ensure_index,
    parse_mapping_metadata,
    register_embedding_model,
)
from es_acg.utils.serialization import encode_json


@pytest.fixture
def storage(tmp_path):
    with closing(open_storage(tmp_path / "photos.db")) as storage:
        ensure_index(storage, ["de"])
        yield storage


def build_mapping_response(*records):
    return {f"index-{n}": {"mappings": {"_meta": {"acg": record.to_json()}}} for n, record in enumerate(records)}


def test_to_json_matches_format_2():
    assert encode_json(IndexMetadata().to_json()) == (
        b'{"format":2,"model":null,"dimensions":null,"languages":["en"],"fields":{"image":"image",'
        b'"text":["title","alt","caption","text"],"tags":"tags","vector":null,"image_base":null},'
        b'"attached":false,"fitted":{}}'
    )


def test_to_json_of_an_attached_index_stays_in_format_1():
    assert IndexMetadata(is_attached=True).to_json()["format"] == 1


def test_parse_mapping_metadata_prefers_an_index_with_vectors():
    with_vectors = IndexMetadata("a/b", 3)
    assert parse_mapping_metadata("alias", build_mapping_response(IndexMetadata(), with_vectors)) == with_vectors


def test_parse_mapping_metadata_with_two_models_or_no_metadata_raises():
    with pytest.raises(IndexMismatchError, match="different models"):
        parse_mapping_metadata("alias", build_mapping_response(IndexMetadata("a/b", 3), IndexMetadata("c/d", 3)))
    with pytest.raises(IndexNotFoundError, match="has not prepared"):
        parse_mapping_metadata("alias", {"index": {"mappings": {}}})


def test_metadata_cache_loads_once_until_cleared_and_does_not_cache_errors():
    cache = MetadataCache()
    load_metadata = Mock(side_effect=[IndexNotFoundError(), IndexMetadata("first"), IndexMetadata("second")])
    with pytest.raises(IndexNotFoundError):
        cache.get_metadata("photos", load_metadata)
    assert [cache.get_metadata("photos", load_metadata).model for _ in range(2)] == ["first", "first"]
    cache.clear()
    assert cache.get_metadata("photos", load_metadata).model == "second"


def test_ensure_index_with_other_languages_raises(storage):
    assert ensure_index(storage).languages == ("de",)
    with pytest.raises(IndexMismatchError, match=r"languages=\['fr'\].*analyzed as de"):
        ensure_index(storage, ["fr"])


def test_register_embedding_model_fixes_the_model_with_the_first_vector(storage):
    register_embedding_model(storage, "a/b", None)
    assert register_embedding_model(storage, "c/d", 3) == IndexMetadata("c/d", 3, ("de",))
    with pytest.raises(IndexMismatchError, match=r"model='a/b'.*from c/d"):
        register_embedding_model(storage, "a/b", 3)
    with pytest.raises(IndexMismatchError, match="3 dimensions, not 4"):
        register_embedding_model(storage, "c/d", 4)
