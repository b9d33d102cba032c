import pytest

from es_acg.errors import InvalidRequestError
from es_acg.search.plain_text import build_plain_text_body, split_exclusions
from es_acg.search.request import parse_search_request
from es_acg.storage.metadata import IndexMetadata


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("beach -people", ("beach", ["people"])),
        ('-"two  words" beach -dog -dog', ("beach", ["two words", "dog"])),
        ("beach -t-shirt -Möwe", ("beach", ["t-shirt", "Möwe"])),
    ],
)
def test_split_exclusions_returns_text_and_phrases(text, expected):
    assert split_exclusions(text) == expected


@pytest.mark.parametrize("text", ["t-shirt", "-5 degrees", "-", "black - white", "--help", 'a -"b', "x-"])
def test_split_exclusions_without_exclusion_returns_text_unchanged(text):
    assert split_exclusions(text) == (text, [])


def test_build_plain_text_body_passes_exclusions_to_ranker_and_not_as_query_text():
    request = parse_search_request(build_plain_text_body("beach -people", IndexMetadata(), filters=["title=dawn"]))
    assert (request.query_text, request.negative_texts, request.retrieval) == ("beach", ["people"], "hybrid")


@pytest.mark.parametrize("expression", ["shop", "=north", "shop=", "price>5", "shop!=north", "*=north", 5])
def test_build_plain_text_body_with_malformed_filter_names_it(expression):
    with pytest.raises(InvalidRequestError, match=r"Invalid filter .* FIELD=VALUE"):
        build_plain_text_body("dog", IndexMetadata(), filters=[expression])


def test_build_plain_text_body_without_criteria_raises():
    with pytest.raises(InvalidRequestError, match="nothing to search by"):
        build_plain_text_body(None, IndexMetadata(), options={"like": None})
