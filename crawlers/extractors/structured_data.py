"""Extraction of images and licenses from machine-readable markup: Open Graph, JSON-LD and `rel=license`."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from es_acg.crawlers.extractors.dom import Element
from es_acg.crawlers.extractors.items import ImageReference, normalize_whitespace
from es_acg.document import Json
from es_acg.net.urls import normalize_url

# In order of preference.
_OPEN_GRAPH_IMAGE_PROPERTIES = ("og:image", "og:image:url", "og:image:secure_url")
# The images under these JSON-LD properties show the publisher, and not the subject of the page.
_PUBLISHER_PROPERTIES = frozenset(["logo", "publisher", "author", "creator", "brand", "provider", "sourceOrganization"])
_LICENSE_URL = re.compile(r"https?://(?:www\.)?creativecommons\.org/(?:licenses|publicdomain)/\w")

# A JSON-LD value, and the node whose `image` property it is, if any.
type _ValueWithSubject = tuple[Any, Json | None]


def extract_open_graph_images(meta_tags: list[tuple[str, str]], base_url: str) -> Iterator[ImageReference]:
    """Yield the Open Graph images of a page, or else its Twitter card images.

    Args:
        meta_tags: The name and content of each `meta` element, in document order.
        base_url: The URL that relative URLs are resolved against.
    """
    first_contents = dict(reversed(meta_tags))
    description = normalize_whitespace(first_contents.get("og:description") or first_contents.get("description"))
    image_property = next((name for name in _OPEN_GRAPH_IMAGE_PROPERTIES if name in first_contents), "twitter:image")
    for index, (name, content) in enumerate(meta_tags):
        if name == image_property and content and (url := normalize_url(content, base_url)):
            alt = ""
            for next_name, next_content in meta_tags[index + 1 : index + 10]:
                if next_name == image_property:
                    break
                if next_name.endswith(":image:alt"):
                    alt = next_content
            yield ImageReference(url, alt=normalize_whitespace(alt), text=description)


def extract_json_ld_images(scripts: list[Element], base_url: str) -> Iterator[ImageReference]:
    """Yield the images in the JSON-LD elements among `scripts`, resolved against `base_url`. Skip invalid JSON."""
    for script in scripts:
        if not script.get_attribute("type").lower().startswith("application/ld+json"):
            continue
        # Pages often leave line breaks inside strings, which JSON forbids.
        text = " ".join(script.tag.get_text().split())
        with suppress(msgspec.DecodeError, RecursionError):
            # Unlike `decode_json`, this rejects lone surrogates, which SQLite cannot store.
            queue: list[_ValueWithSubject] = [(msgspec.json.decode(text), None)]
            for value, subject in queue:
                if isinstance(value, list):
                    queue += [(item, subject) for item in value]
                elif isinstance(value, dict):
                    if subject is not None or _has_type(value, "ImageObject"):
                        yield from _parse_image_object(value, subject or {}, base_url)
                    queue += _list_child_values(value)
                elif subject is not None:
                    yield from _parse_image_object({"url": value}, subject, base_url)


def extract_license(element: Element, base_url: str) -> str | None:
    """Return the license that a link or `meta` `element` declares, if any. A URL is resolved against `base_url`."""
    names = f"{element.get_attribute('rel')} {element.get_attribute('itemprop')} {element.get_attribute('name')}"
    is_license = any(name.rpartition(".")[2] == "license" for name in names.lower().split())
    href = element.get_attribute("href")
    if href and (is_license or _LICENSE_URL.match(href)):
        return normalize_url(href, base_url)
    return normalize_whitespace(element.get_attribute("content")) if is_license else None


def _has_type(node: Json, type_name: str) -> bool:
    types = node.get("@type")
    return any(str(node_type).endswith(type_name) for node_type in (types if isinstance(types, list) else [types]))


def _list_child_values(node: Json) -> list[_ValueWithSubject]:
    if _has_type(node, "ImageObject") or _has_type(node, "Organization"):
        return []
    return [
        (value, node if key == "image" else None) for key, value in node.items() if key not in _PUBLISHER_PROPERTIES
    ]


def _parse_image_object(image: Json, subject: Json, base_url: str) -> Iterator[ImageReference]:
    raw_url = normalize_whitespace(image.get("contentUrl") or image.get("url"))
    if raw_url and (url := normalize_url(raw_url, base_url)):
        image_license = image.get("license") or subject.get("license")
        if isinstance(image_license, dict):
            image_license = image_license.get("url") or image_license.get("@id")
        yield ImageReference(
            url,
            title=_unescape_text(image.get("name") or subject.get("name") or subject.get("headline")),
            caption=_unescape_text(image.get("caption")),
            text=_unescape_text(image.get("description") or subject.get("description")),
            license=normalize_whitespace(image_license),
        )


def _unescape_text(value: object) -> str:
    return normalize_whitespace(html.unescape(normalize_whitespace(value)))
