"""Parses an HTML page into its image references, links and robots directives."""

import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bs4 import BeautifulSoup, UnusualUsageWarning
from w3lib.encoding import html_to_unicode

from es_acg.crawlers.extractors.context import ContextExtractor, ImageContext
from es_acg.crawlers.extractors.dom import Element, FlatDom
from es_acg.crawlers.extractors.images import (
    ImageElement,
    find_image_elements,
    is_image_url,
    is_logo_url,
    is_placeholder_url,
)
from es_acg.crawlers.extractors.items import ImageReference, normalize_whitespace
from es_acg.crawlers.extractors.structured_data import (
    extract_json_ld_images,
    extract_license,
    extract_open_graph_images,
)
from es_acg.crawlers.robots import parse_directives
from es_acg.errors import ItemError, SkipReason
from es_acg.net import ROBOT_NAME
from es_acg.net.urls import normalize_url

MAX_PAGE_BYTES = 20_000_000
MAX_TAG_COUNT = 400_000

_NON_HTML_EXTENSION = re.compile(
    r"\.(?:pdf|zip|gz|tgz|bz2|xz|7z|rar|tar|exe|dmg|iso|mp[34]|m4[av]|mov|avi|mkv|webm|ogg|wav|css|js|svg|ico|docx?"
    r"|xlsx?|pptx?|woff2?)$",
    re.IGNORECASE,
)
_RENDITION_SUFFIX = re.compile(r"(?:-\d+x\d+|-scaled)?\.(?:jpe?g|png|gif|webp|avif)(?:\?.*)?$", re.IGNORECASE)
_META_REFRESH_URL = re.compile(r"""\d+\s*[;,]\s*(?:url\s*=\s*)?["']?([^"']+)""", re.IGNORECASE)

type _ElementsByTag = dict[str, list[Element]]


@dataclass(frozen=True)
class ParsedPage:
    """What the crawler uses of one HTML page.

    Attributes:
        images: The images in document order, followed by those that only metadata or a sitemap names.
        links: The URLs of linked pages, except those marked `nofollow`.
        robots_directives: The directives of its `meta` elements that apply to this crawler, such as `noindex`.
        icon_count: The number of URLs that were skipped as icons, logos or tracking pixels.
    """

    images: list[ImageReference]
    links: list[str]
    robots_directives: frozenset[str]
    icon_count: int


def parse_page(
    body: bytes, url: str, content_type: str | None = None, sitemap_images: Sequence[ImageReference] = ()
) -> ParsedPage:
    """Parse an HTML page. The crawler calls this in a single-threaded worker process.

    Args:
        body: The response body.
        url: The normalized URL of the page.
        content_type: The `Content-Type` header, which may declare the character encoding.
        sitemap_images: The images that a sitemap lists for this page.

    Raises:
        ItemError: `body` has more than `MAX_TAG_COUNT` tags.
    """
    if body.count(b"<") > MAX_TAG_COUNT:
        raise ItemError(SkipReason.RESPONSE_TOO_LARGE, f"over {MAX_TAG_COUNT:,} tags")
    markup = html_to_unicode(content_type, body)[1].replace("\0", "")
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):  # Markup that resembles XML or a URL.
        dom = FlatDom(BeautifulSoup(markup, "lxml", multi_valued_attributes=None))
    elements: _ElementsByTag = defaultdict(list)
    for element in dom.elements:
        elements[element.name].append(element)
    base_urls = (
        normalize_url(base.get_attribute("href"), url) for base in elements["base"] if "href" in base.tag.attrs
    )
    base_url = next(base_urls, None) or url
    meta_tags = [
        ((meta.get_attribute("property") or meta.get_attribute("name")).lower(), meta.get_attribute("content"))
        for meta in elements["meta"]
    ]

    images, icon_urls = find_image_elements(dom, base_url)
    extractor = ContextExtractor(dom, [image.element for image in images])
    contexts = [extractor.extract_context(index) for index in range(len(images))]
    image_licenses, page_license = _extract_licenses(elements, contexts, base_url)
    references = list(map(_build_reference, images, contexts, image_licenses, strict=True))
    declared_images = [
        *extract_json_ld_images(elements["script"], base_url),
        *sitemap_images,
        *extract_open_graph_images(meta_tags, base_url),
    ]
    _merge_declared_images(references, images, (image for image in declared_images if image.url not in icon_urls))

    links = _extract_links(elements, base_url)
    title = normalize_whitespace(elements["title"][0].tag.get_text() if elements["title"] else "")
    title = title or normalize_whitespace(dict(meta_tags).get("og:title"))
    return ParsedPage(
        images=[_add_page_fields(image, title, page_license) for image in references or _extract_linked_images(links)],
        links=[link for link in links if not is_image_url(link) and not _NON_HTML_EXTENSION.search(link)],
        robots_directives=parse_directives(content for name, content in meta_tags if name in ("robots", ROBOT_NAME)),
        icon_count=len(icon_urls),
    )


def _build_reference(image: ImageElement, context: ImageContext, image_license: str) -> ImageReference:
    def get_first_attribute(*names: str) -> str:
        values = (element.get_attribute(name) for name in names for element in (image.element, *image.duplicates))
        return normalize_whitespace(next(filter(None, values), ""))

    caption = normalize_whitespace(context.caption)
    caption = caption or normalize_whitespace(re.sub(r"<[^<>]*>", " ", get_first_attribute("data-caption")))
    alt = get_first_attribute("alt", "data-alt", "aria-label")
    link = image.element.link
    return ImageReference(
        image.urls[0],
        image.fallback_url,
        title=get_first_attribute("title") or normalize_whitespace(link and link.get_attribute("title")),
        alt=alt,
        caption=caption,
        text=context.text,
        license=image_license,
        snippets=tuple(filter(None, [caption or alt, *context.passages])) if context.passages else (),
    )


def _merge_declared_images(
    references: list[ImageReference], images: list[ImageElement], declared_images: Iterable[ImageReference]
) -> None:
    """Merge `declared_images` into `references`. Metadata often names another rendition of one of `images`."""
    index_by_key = {_get_rendition_key(url): index for index, image in enumerate(images) for url in image.urls}
    for declared_image in declared_images:
        key = _get_rendition_key(declared_image.url)
        if key in index_by_key:
            references[index_by_key[key]] = references[index_by_key[key]].fill_missing_fields(declared_image)
        elif not is_placeholder_url(declared_image.url) and not is_logo_url(declared_image.url):
            index_by_key[key] = len(references)
            references.append(declared_image)


def _get_rendition_key(url: str) -> str:
    """Return what the renditions of one image share: the file name if it is long enough to be unique, or the path."""
    path, has_extension = _RENDITION_SUFFIX.subn("", url)
    file_name = path.rpartition("/")[2]
    return file_name if has_extension and len(file_name) >= 12 and "?" not in path else path


def _extract_licenses(elements: _ElementsByTag, contexts: list[ImageContext], base_url: str) -> tuple[list[str], str]:
    """Return the license in each image's container, and the page's license if the rest of it declares exactly one."""
    container_indexes = [context.container.index for context in contexts]
    image_licenses = [""] * len(contexts)
    page_licenses = set()
    for element in elements["a"] + elements["link"] + elements["meta"]:
        if declared_license := extract_license(element, base_url):
            index = bisect_right(container_indexes, element.index) - 1
            container = contexts[index].container if index >= 0 else None
            if container and container.contains_element(element) and (container.parent or element.figure):
                image_licenses[index] = image_licenses[index] or declared_license
            else:
                page_licenses.add(declared_license)
    return image_licenses, page_licenses.pop() if len(page_licenses) == 1 else ""


def _extract_links(elements: _ElementsByTag, base_url: str) -> dict[str, Element]:
    """Return the element of each link that may be followed, by its normalized URL."""
    links = [
        (element.get_attribute("href") or element.get_attribute("src"), element)
        for element in elements["a"] + elements["area"] + elements["frame"] + elements["iframe"]
        if "nofollow" not in element.get_attribute("rel").lower()
    ]
    for link in elements["link"]:
        if link.get_attribute("rel").lower() in ("next", "prev"):
            links.append((link.get_attribute("href"), link))
    for meta in elements["meta"]:
        is_refresh = meta.get_attribute("http-equiv").lower() == "refresh"
        if is_refresh and (match := _META_REFRESH_URL.match(meta.get_attribute("content"))):
            links.append((match[1], meta))
    return {url: element for href, element in links if href and (url := normalize_url(href, base_url))}


def _extract_linked_images(links: dict[str, Element]) -> list[ImageReference]:
    """Return the images that `links` point to, for a page that displays none, such as a directory listing."""
    return [
        ImageReference(url, text=normalize_whitespace(link.tag.find(string=True, recursive=False)))
        for url, link in links.items()
        if is_image_url(url)
    ]


def _add_page_fields(image: ImageReference, page_title: str, page_license: str) -> ImageReference:
    titles = [page_title] if image.title in page_title else [image.title, page_title]
    return replace(image, title="\n".join(filter(None, titles)), license=image.license or page_license)
