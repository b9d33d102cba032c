"""Sitemap parsing: XML with the image extension, sitemap indexes and plain text, each optionally gzipped."""

import gzip
import io
import zlib
from dataclasses import dataclass, field
from itertools import islice

from lxml import etree

from es_acg.crawlers.extractors.items import ImageReference, normalize_whitespace
from es_acg.errors import ItemError, SkipReason, format_exception
from es_acg.net.urls import normalize_url

# The limits that the sitemap protocol specifies.
MAX_SITEMAP_BYTES = 52_428_800
MAX_SITEMAP_ENTRIES = 50_000
MAX_IMAGES_PER_PAGE = 1000

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass
class Sitemap:
    """The contents of a sitemap.

    Attributes:
        pages: The images that it lists for each page URL.
        sitemap_urls: The other sitemaps that it lists.
    """

    pages: dict[str, list[ImageReference]] = field(default_factory=dict)
    sitemap_urls: list[str] = field(default_factory=list)


def is_sitemap(body: bytes) -> bool:
    """Return whether `body` starts like a gzipped or XML sitemap."""
    return body.startswith(_GZIP_MAGIC) or b"<urlset" in body[:1000] or b"<sitemapindex" in body[:1000]


def parse_sitemap(body: bytes, url: str) -> Sitemap:
    """Parse the sitemap `body`, and resolve its relative URLs against `url`.

    Raises:
        ItemError: `body` cannot be parsed, or exceeds `MAX_SITEMAP_BYTES` after decompression.
    """
    try:
        if body.startswith(_GZIP_MAGIC):
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_SITEMAP_BYTES + 1)
        if len(body) > MAX_SITEMAP_BYTES:
            raise ItemError(SkipReason.RESPONSE_TOO_LARGE, f"over {MAX_SITEMAP_BYTES:,} bytes")
        body = body.lstrip(b"\xef\xbb\xbf \t\r\n")
        if body.startswith(b"http"):
            lines = body.decode(errors="replace").split(maxsplit=MAX_SITEMAP_ENTRIES)[:MAX_SITEMAP_ENTRIES]
            return Sitemap({page_url: [] for page_url in map(normalize_url, lines) if page_url})
        return _parse_xml_sitemap(body, url)
    except (OSError, EOFError, zlib.error, etree.LxmlError) as error:
        raise ItemError(SkipReason.INVALID_SITEMAP, format_exception(error)) from error


def _parse_xml_sitemap(body: bytes, base_url: str) -> Sitemap:
    sitemap = Sitemap()
    entries = etree.iterparse(io.BytesIO(body), tag=("{*}url", "{*}sitemap"), resolve_entities=False, recover=True)
    for _, entry in islice(entries, MAX_SITEMAP_ENTRIES):
        if url := _parse_location(entry, base_url):
            if entry.tag.endswith("sitemap"):
                sitemap.sitemap_urls.append(url)
            else:
                images = [_parse_image(image, base_url) for image in entry.findall("{*}image")[:MAX_IMAGES_PER_PAGE]]
                sitemap.pages.setdefault(url, []).extend(filter(None, images))
        entry.clear()
    return sitemap


def _parse_location(entry: etree.Element, base_url: str) -> str | None:
    location = _get_child_text(entry, "loc")
    return normalize_url(location, base_url) if location else None


def _parse_image(image: etree.Element, base_url: str) -> ImageReference | None:
    url = _parse_location(image, base_url)
    if not url:
        return None
    return ImageReference(
        url,
        title=_get_child_text(image, "title"),
        caption=_get_child_text(image, "caption"),
        license=_get_child_text(image, "license"),
    )


def _get_child_text(element: etree.Element, name: str) -> str:
    return normalize_whitespace(element.findtext("{*}" + name))
