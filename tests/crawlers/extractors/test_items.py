import json

import pytest

from es_acg.crawlers.extractors.items import ImageReference

COMPLETE_REFERENCE = ImageReference(
    "http://example.org/a.jpg",
    "http://example.org/small.jpg",
    title="Zoo",
    alt="A panda",
    caption="At lunch",
    text="It eats bamboo.",
    license="CC BY",
    snippets=("At lunch", "It eats bamboo."),
)


def test_to_stored_fields_uses_format_1_keys_in_order():
    assert list(COMPLETE_REFERENCE.to_stored_fields()) == ["title", "alt", "caption", "text", "licence", "snippets"]
    assert ImageReference("http://example.org/a.jpg", alt="A panda").to_stored_fields() == {"alt": "A panda"}


@pytest.mark.parametrize("reference", [COMPLETE_REFERENCE, ImageReference("http://example.org/a.jpg")])
def test_from_json_restores_serialized_reference(reference):
    assert ImageReference.from_json(json.loads(json.dumps(reference.to_json()))) == reference


def test_fill_missing_fields_keeps_own_urls_and_text():
    filled = ImageReference("http://example.org/b.jpg", alt="A tiger").fill_missing_fields(COMPLETE_REFERENCE)
    assert (filled.url, filled.fallback_url) == ("http://example.org/b.jpg", None)
    assert filled.to_stored_fields() == {**COMPLETE_REFERENCE.to_stored_fields(), "alt": "A tiger"}
