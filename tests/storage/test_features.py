"""The codec of the stored `acg` object. The literal values are those that the first release produced."""

import numpy as np
import pytest
from msgspec.structs import replace

from es_acg.errors import ItemError, SkipReason
from es_acg.storage.base import StoredDocument
from es_acg.storage.features import (
    STORED_KEYS,
    DocumentFeatures,
    Feature,
    add_derived_features,
    build_export_row,
    compute_input_digest,
    decode_export_row,
    decode_features,
    encode_binary_values,
    encode_features,
    get_exported_model,
    get_int8_bytes,
    get_vector_dimensions,
    pack_vector,
    unpack_vectors,
)
from es_acg.storage.metadata import IndexMetadata

EXPORTED = {
    "vector": "oGnOO19/AA==",
    "thumbnail": "d2VicA==",
    "picture": "p",
    "pages": [{"url": "u", "snippets": ["Giant pandas"]}],
    "given": ["g"],
    "snippets": [{"text": "Bamboo"}],
    "sites": ["example.org"],
    "tag_scores": [0.5],
    "annotated": "a.b.c",
}
DERIVED = {"id": "a", "slot": 222752054364699, "words": "ZG9n", "snippet_words": "Z2lhbnQgcGFuZGFzIHwgYmFtYm9v"}
STORED = {**EXPORTED, **DERIVED, "digest": "d", "attached": "f.1", "origins": ["/photos"]}
FEATURES = DocumentFeatures(
    document_id="a",
    id_hash=222752054364699,
    words=b"dog",
    snippet_words=b"giant pandas | bamboo",
    vector=pack_vector(np.array([3, 4, 0])),
    thumbnail=b"webp",
    image_hash="p",
    input_digest="d",
    attach_fingerprint="f.1",
    origins=["/photos"],
    sites=["example.org"],
    pages=[{"url": "u", "snippets": ["Giant pandas"]}],
    user_value_hashes=["g"],
    snippets=[{"text": "Bamboo"}],
    tag_scores=[0.5],
    annotation_provenance="a.b.c",
)


def encode_as_json(features):
    return encode_binary_values(encode_features(features))


def test_feature_enum_names_every_attribute_and_stored_key():
    assert [*Feature, "unparsed"] == list(DocumentFeatures.__struct_fields__)
    assert list(STORED_KEYS) == list(Feature)


def test_codec_with_every_feature_matches_format_1():
    assert decode_features(STORED) == FEATURES
    assert encode_as_json(FEATURES) == STORED


def test_codec_with_nulls_unknown_keys_and_invalid_base64_writes_them_back():
    stored = {"slot": 1, "vector": None, "future": {"a": 1}, "thumbnail": "not base64!", "words": [1, 2]}
    features = decode_features(stored)
    assert (features.vector, features.thumbnail, features.words) == (None, None, None)
    assert encode_as_json(features) == stored
    assert encode_as_json(replace(features, thumbnail=b"webp"))["thumbnail"] == "d2VicA=="


def test_drop_empty_values_removes_nulls_and_empty_lists_only():
    features = decode_features({"words": "", "origins": [], "vector": None, "future": 0})
    assert encode_as_json(features.drop_empty_values()) == {"words": "", "future": 0}


def test_merge_values_keeps_features_that_the_other_lacks():
    assert FEATURES.merge_values(DocumentFeatures(sites=["other.org"])) == replace(FEATURES, sites=["other.org"])


def test_add_derived_features_matches_format_1():
    features = add_derived_features("a", {"title": "dog"}, decode_features(EXPORTED), IndexMetadata())
    assert encode_as_json(features) == EXPORTED | DERIVED


def test_packed_vector_keeps_direction_and_dimensions():
    assert get_vector_dimensions(FEATURES.vector) == 3
    assert get_vector_dimensions(None) is None
    assert unpack_vectors([FEATURES.vector], 3) == pytest.approx(np.array([[0.6, 0.8, 0]]), abs=0.01)
    assert get_int8_bytes(FEATURES.vector) == bytes([95, 127, 0])


@pytest.mark.parametrize("vector", [[], [0, 0], [1, np.nan], [1, np.inf], [[1, 2]], np.ones(16_385)])
def test_pack_vector_with_unusable_vector_raises_item_error(vector):
    with pytest.raises(ItemError):
        pack_vector(vector)


def test_export_row_round_trip_keeps_the_input_digest_of_format_1():
    row = build_export_row("a", {"title": "dog"}, FEATURES, "m")
    assert row == {"id": "a", "title": "dog", "acg": {"model": "m", **EXPORTED}}
    assert get_exported_model(row) == "m"
    features, vector = decode_export_row(row)
    digest = compute_input_digest({"id": "a", "title": "dog"}, vector, "p", features)
    assert digest == "4f3f1e4ccc0053e67815d2b506ab5da2"


def test_decode_export_row_without_features_keeps_the_input_digest_of_format_1():
    features, vector = decode_export_row({"id": "a"})
    assert compute_input_digest({"id": "a"}, vector, None, features) == "f4b9e0f20e1b35ce2ee84585eb5830d2"


@pytest.mark.parametrize("key", ["vector", "thumbnail"])
@pytest.mark.parametrize("value", ["not base64!", "é", 7, [1.5]])
def test_decode_export_row_with_invalid_base64_raises_item_error(key, value):
    with pytest.raises(ItemError) as error:
        decode_export_row({"acg": {key: value}})
    assert error.value.reason is SkipReason.ACG_DAMAGED


@pytest.mark.parametrize(
    ("value", "is_foreign"),
    [
        (None, False),
        ({}, False),
        ({"slot": 0}, False),
        ({"annotated": "a.b.c"}, False),
        ("text", True),
        ([], True),
        ({"owner": True}, True),
        ({"vector": [1, 2]}, True),
        ({"id": "the owner's"}, True),
    ],
)
def test_stored_document_detects_a_foreign_acg_field(value, is_foreign):
    assert StoredDocument.from_source("a", None, {"acg": value}).has_foreign_features_field is is_foreign
