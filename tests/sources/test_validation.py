import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from es_acg.errors import ItemError, SkipReason
from es_acg.sources.validation import build_document
from es_acg.utils.serialization import decode_json, encode_json

BASE_DIRECTORY = Path("/photos")


def validate_row(row):
    return build_document(row, BASE_DIRECTORY, "row").fields


def build_nested_list(depth):
    return [build_nested_list(depth - 1)] if depth else 1


def test_build_document_normalizes_standard_columns_and_keeps_others():
    row = {"ID": 7, " Image ": "a.jpg", "Page URL": "u", "TITLE": 1984, "Price": 0, "Extra": {"A": [False, " b"]}}
    document = build_document(row, BASE_DIRECTORY, "shop.csv:2")
    standard_fields = {"id": "7", "image": "a.jpg", "page_url": "u", "title": "1984"}
    assert document.fields == standard_fields | {"Price": 0, "Extra": {"A": [False, " b"]}}
    assert document.name == "shop.csv:2"


def test_build_document_drops_empty_cells():
    row = {"id": "", "title": "  ", "alt": None, "tags": [], "caption": float("nan"), "price": np.nan, "text": []}
    assert validate_row(row | {"n": 0}) == {"n": 0}


@pytest.mark.parametrize(("value", "expected"), [(0, "0"), (7.0, "7"), (np.int64(7), "7"), (10**30, "1" + "0" * 30)])
def test_build_document_with_numeric_id_converts_it_to_string(value, expected):
    assert validate_row({"id": value}) == {"id": expected}


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1e15, "1000000000000000.0"), (1e16, "1e+16"), (-2.5e30, "-2.5e+30"), (1e-5, "0.00001"), (1e-7, "1e-7")],
)
def test_build_document_with_float_in_text_field_uses_stable_spelling(value, expected):
    assert validate_row({"title": value, "tags": [value]}) == {"title": expected, "tags": [expected]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("dog, red panda,", ["dog", "red panda"]),
        ("dog|cat", ["dog", "cat"]),
        ("Paris, France; dog", ["Paris, France", "dog"]),
        ("dog\r\ncat", ["dog", "cat"]),
        ('["a;b", "c"]', ["a;b", "c"]),
        ("['dog', \"dog's\"]", ["dog", "dog's"]),
        ("[draft], dog", ["[draft]", "dog"]),
        (["a, b", 2024, None, " "], ["a, b", "2024"]),
        (np.array(["a", "b"]), ["a", "b"]),
        (2024, ["2024"]),
    ],
)
def test_build_document_parses_tags_into_list(value, expected):
    assert validate_row({"tags": value, "predicted_tags": value}) == {"tags": expected, "predicted_tags": expected}


@pytest.mark.parametrize(
    ("image", "expected_location"),
    [
        ("a/b.jpg", "/photos/a/b.jpg"),
        (".\\a\\b.jpg ", "/photos/a/b.jpg"),
        ("../b.jpg", "/b.jpg"),
        ("/other/b.jpg", "/other/b.jpg"),
        ("~/b.jpg", str(Path.home() / "b.jpg")),
        ("file:///other/my%20dog.jpg", "/other/my dog.jpg"),
        ("HTTPS://example.org/A.jpg?x=1", "https://example.org/A.jpg?x=1"),
    ],
)
def test_build_document_keeps_image_field_and_resolves_location(image, expected_location):
    document = build_document({"image": image}, BASE_DIRECTORY, "row")
    assert (document.fields["image"], document.location) == (image, expected_location)


def test_build_document_converts_values_to_storable_types():
    row = {
        "title": "cut \ud83d",
        "text": ["one", "two"],
        "big": 2**64,
        "list": (np.float32(0.5), float("inf"), Decimal("1.5")),
        "day": datetime.date(2024, 1, 31),
        "image": Path("a.jpg"),
        "acg": {"vector": "AAAA"},
    }
    assert validate_row(row) == {
        "title": "cut \ufffd",
        "text": "one\ntwo",
        "big": "18446744073709551616",
        "list": [0.5, None, 1.5],
        "day": "2024-01-31",
        "image": "a.jpg",
        "acg": {"vector": "AAAA"},
    }


@pytest.mark.parametrize(
    ("row", "expected_reason"),
    [
        ({"id": "é" * 257}, SkipReason.ID_TOO_LONG),
        ({"id": ["a"]}, SkipReason.INVALID_ID),
        ({"image": ["a.jpg", "b.jpg"]}, SkipReason.INVALID_IMAGE_LOCATION),
        ({"image": "a\0.jpg"}, SkipReason.INVALID_IMAGE_LOCATION),
        ({"tags": [{"name": "dog"}]}, SkipReason.INVALID_TAGS),
        ({"acg": "yes"}, SkipReason.ACG_NOT_OBJECT),
        ({"title": "a", "Title": "b"}, SkipReason.DUPLICATE_COLUMN),
        ({"x": build_nested_list(17)}, SkipReason.ROW_TOO_DEEP),
        ({"x": b"bytes"}, SkipReason.UNSERIALIZABLE_VALUE),
        ({"text": "x" * 8_000_001}, SkipReason.ROW_TOO_LARGE),
        (["a.jpg"], SkipReason.ROW_NOT_OBJECT),
    ],
)
def test_build_document_with_invalid_row_raises_with_reason(row, expected_reason):
    with pytest.raises(ItemError) as error_info:
        validate_row(row)
    assert error_info.value.reason is expected_reason


TEXTS = st.text(st.characters(), max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["id", "image", "title", "tags"]) | TEXTS, JSON_VALUES, max_size=4))
def test_build_document_after_json_round_trip_is_idempotent(row):
    try:
        fields = validate_row(row)
    except ItemError:
        return
    assert validate_row(decode_json(encode_json(fields))) == fields
