"""Finds the elements of a page that display an image, and the URLs of each image."""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from es_acg.crawlers.extractors.dom import Element, FlatDom
from es_acg.net.urls import normalize_url

MIN_SHORT_SIDE_PIXELS = 50
MIN_LONG_SIDE_PIXELS = 65

_IMAGE_EXTENSION = re.compile(r"\.(?:jpe?g|jfif|png|gif|webp|avif|hei[cf]|tiff?|bmp)(?:$|[?&#])", re.IGNORECASE)
_NON_RASTER_EXTENSION = re.compile(r"\.(?:svg|ico|mp4|webm|js|css|html?)(?:$|\?)", re.IGNORECASE)
_WIKI_FILE_PAGE = re.compile(r"[/=][^/=:]{1,30}(?::|%3A)[^/]*$")
_PLACEHOLDER_PATH = re.compile(
    r"(?:place-?holder|spacer|lazy[-_]?load|\b1x1\.(?:gif|png))[^/]*$"
    r"|/(?:ajax-|img-)?(?:blank|pixel|loading|loader|spinner|trans|transparent|clear|empty|lazy)\.\w+$"
    r"|/(?:gr[ae]y|dot|white|px|1px)\.gif$",
    re.IGNORECASE,
)
_LOGO_PATH = re.compile(r"[/_-](?:logo|favicon|sprites?)(?:[-_@]\w{1,12})?\.(?:png|gif|webp)$", re.IGNORECASE)
_ICON_CLASS = re.compile(r"(?:^|[\s_-])(?:logo|icon|avatar|gravatar|emoji|smiley|sprite|badge)(?:\s|$)")

_LAZY_SRCSET_ATTRIBUTES = ("data-srcset", "data-lazy-srcset", "data-original-set", "data-lazyload-srcset")
_LAZY_SRC_ATTRIBUTES = (
    "data-src", "data-lazy-src", "data-original", "data-lazy", "data-lazyload", "data-echo", "original",
)  # fmt: skip
_URL_ATTRIBUTE_NAME = re.compile(r"src|source|orig|lazy|url|image|img|file|full|large|poster")
_QUOTED_URL = re.compile(r'"((?:https?:)?/[^"{}]+)"')
_BACKGROUND_URL = re.compile(r"""background(?:-image)?\s*:[^;(]{0,80}url\(\s*["']?([^"')]+)""")
_NON_DESKTOP_MEDIA = re.compile(r"max-width:\s*\d{1,3}px|max-width:\s*[1-5]?\d(\.\d+)?r?em|print|dark|portrait")
_UNSUPPORTED_MEDIA_TYPES = ("image/svg+xml", "image/jxl", "image/jp2", "image/vnd.ms-photo")
_SIZE_ATTRIBUTE = re.compile(r"(\d{1,9})(?:px)?", re.ASCII)
_SIZE_STYLE = re.compile(r"(?:^|;)\s*(?:width|height)\s*:\s*(\d{1,9})px")

_SRCSET_WHITESPACE = " \t\n\f\r"
_SRCSET_URL = re.compile(r"[ \t\n\f\r,]*([^ \t\n\f\r]*)")
_SRCSET_DESCRIPTORS = re.compile(r"(?:[^,(]+|\([^)]*\)?)*+")
_INTEGER = r"0*[1-9]\d{0,8}"
_SRCSET_SIZE = re.compile(
    rf"({_INTEGER})w(?:\s+{_INTEGER}h)?|{_INTEGER}h\s+({_INTEGER})w|((?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?)x",
    re.ASCII,
)

# The `source` elements of each `picture` element.
type _SourcesByParent = dict[Element | None, list[Element]]


class SrcsetCandidate(NamedTuple):
    """A URL in a `srcset` attribute, with its width in pixels (0 if unspecified) and its pixel density."""

    url: str
    width: int = 0
    density: float = 1.0


@dataclass
class ImageElement:
    """An element that displays an image.

    Attributes:
        element: The element.
        urls: Every URL that the markup gives for the image, best first.
        fallback_url: The URL to fetch if the first returns no image.
        is_indirect: Whether the first URL comes from a lazy-loading attribute, a `source` element or a link. The
            element's size attributes then describe a placeholder or a thumbnail.
        duplicates: Other elements that display the same image, such as a `noscript` copy.
    """

    element: Element
    urls: list[str]
    fallback_url: str | None = None
    is_indirect: bool = False
    duplicates: list[Element] = field(default_factory=list)


def is_too_small(width: int, height: int) -> bool:
    """Return whether an image of `width` by `height` pixels is too small to index."""
    return min(width, height) < MIN_SHORT_SIDE_PIXELS or max(width, height) < MIN_LONG_SIDE_PIXELS


def is_image_url(url: str) -> bool:
    """Return whether `url` names an image file. A wiki page such as `/wiki/File:Panda.jpg` is not one."""
    return bool(_IMAGE_EXTENSION.search(url)) and not _WIKI_FILE_PAGE.search(url, 8)


def is_placeholder_url(url: str) -> bool:
    """Return whether `url` names a placeholder, a spacer or a file that is not a raster image."""
    path = url.partition("?")[0]
    return bool(_NON_RASTER_EXTENSION.search(url) or _PLACEHOLDER_PATH.search(path[-200:]))


def is_logo_url(url: str) -> bool:
    """Return whether `url` names a logo, a favicon or a sprite sheet."""
    return bool(_LOGO_PATH.search(url.partition("?")[0]))


def parse_srcset(srcset: str) -> list[SrcsetCandidate]:
    """Return the valid candidates of `srcset`, by the HTML standard: a URL ends at whitespace, and may have commas."""
    candidates = []
    position = 0
    while (url_match := _SRCSET_URL.match(srcset, position)) and (url := url_match[1]):
        position = url_match.end()
        descriptors = ""
        if not url.endswith(",") and (descriptors_match := _SRCSET_DESCRIPTORS.match(srcset, position)):
            position = descriptors_match.end()
            descriptors = descriptors_match[0].strip(_SRCSET_WHITESPACE)
        if not descriptors:
            candidates.append(SrcsetCandidate(url.rstrip(",")))
        elif size := _SRCSET_SIZE.fullmatch(descriptors):
            width = int((size[1] or size[2] or "0")[-9:])  # Only leading zeros precede the last 9 digits.
            candidates.append(SrcsetCandidate(url, width, float(size[3] or 1)))
    return candidates


def find_image_elements(dom: FlatDom, base_url: str) -> tuple[list[ImageElement], set[str]]:
    """Return the images of `dom` in document order, and the URLs of its icons, logos and tracking pixels.

    Relative URLs are resolved against `base_url`.
    """
    images: list[ImageElement] = []
    icon_urls: set[str] = set()
    sources: _SourcesByParent = {}
    captioned_figures = {element.figure for element in dom.elements if element.name == "figcaption" and element.figure}
    for element in dom.elements:
        if element.name == "source" and (picture_element := _find_picture_element(element)):
            sources.setdefault(picture_element, []).append(element)
        elif image := _parse_image_element(element, sources, base_url):
            if _is_icon(image, captioned_figures):
                icon_urls.update(image.urls)
            elif images and _is_duplicate(images[-1], image):
                images[-1] = _merge_duplicates(images[-1], image)
            else:
                images.append(image)
    icon_urls.update(url for image in images if _is_tracking_pixel(image) for url in image.urls)
    return [image for image in images if not _is_tracking_pixel(image)], icon_urls


def _parse_image_element(element: Element, sources: _SourcesByParent, base_url: str) -> ImageElement | None:
    if element.name in ("img", "amp-img"):
        source_elements = sources.pop(_find_picture_element(element), []) if sources else []
        source_urls = _resolve_urls([url for source in source_elements for url in _read_source_urls(source)], base_url)
        srcset = element.get_attribute("srcset")
        eager_urls = _resolve_urls(_sort_urls_by_size(srcset, element.get_attribute("src")), base_url)
        lazy_urls = _resolve_urls(_read_lazy_urls(element), base_url)
        if not lazy_urls and (not eager_urls or ("lazy" in element.class_and_id and not srcset)):
            lazy_urls = _resolve_urls(_guess_lazy_urls(element), base_url)
        element_urls = lazy_urls or eager_urls or _resolve_urls(_read_background_urls(element), base_url)
    elif element.name in ("div", "span", "figure", "a", "li", "picture", "video") and element.tag.attrs:
        source_urls = []
        eager_urls = []
        element_urls = lazy_urls = _resolve_urls(_read_container_urls(element), base_url)
    else:
        return None
    urls = source_urls + element_urls
    if not urls:
        return None

    link_url = element.link and normalize_url(element.link.get_attribute("href"), base_url)
    is_indirect = bool(lazy_urls or source_urls)
    if link_url and is_image_url(link_url):  # A thumbnail that links to its original.
        fallback_url = urls[0]
        urls.insert(0, link_url)
        is_indirect = True
    elif source_urls and element_urls:
        fallback_url = element_urls[0]
    else:
        fallback_url = urls[-1]
    urls = list(dict.fromkeys(urls + eager_urls))
    return ImageElement(element, urls, fallback_url if fallback_url != urls[0] else None, is_indirect)


def _resolve_urls(raw_urls: list[str], base_url: str) -> list[str]:
    """Normalize the first 20 of `raw_urls`, and drop templates, placeholders and invalid URLs."""
    urls = [normalize_url(raw_url, base_url) for raw_url in raw_urls[:20] if raw_url and "{" not in raw_url]
    return [url for url in urls if url and not is_placeholder_url(url)]


def _sort_urls_by_size(srcset: str, src: str) -> list[str]:
    """Return the URLs in the `srcset` and `src` attributes, largest first."""
    if not srcset:
        return [src] if src else []
    candidates = [*parse_srcset(srcset), SrcsetCandidate(src)]
    candidates.sort(key=lambda candidate: (-candidate.width, -candidate.density))
    return [candidate.url for candidate in candidates]


def _get_first_attribute(element: Element, names: tuple[str, ...]) -> str:
    return next((element.get_attribute(name) for name in names if element.tag.attrs.get(name)), "")


def _read_lazy_urls(element: Element) -> list[str]:
    src = _get_first_attribute(element, _LAZY_SRC_ATTRIBUTES)
    if "{" in src:  # Either a script's JSON configuration, which contains URLs, or a URL template.
        src = next(reversed(_QUOTED_URL.findall(src)), "")
    srcset = _get_first_attribute(element, _LAZY_SRCSET_ATTRIBUTES)
    return _sort_urls_by_size(srcset, src if "/" in src or "." in src else "")


def _guess_lazy_urls(element: Element) -> list[str]:
    """Return the first image URL in a nonstandard attribute. Each lazy-loading script defines its own."""
    values = [
        element.get_attribute(name) for name in element.tag.attrs if name != "src" and _URL_ATTRIBUTE_NAME.search(name)
    ]
    return [value for value in values if _IMAGE_EXTENSION.search(value) and not re.search(r'[\s{"]', value)][:1]


def _read_background_urls(element: Element) -> list[str]:
    return _BACKGROUND_URL.findall(element.get_attribute("style"))


def _read_container_urls(element: Element) -> list[str]:
    """Return the URLs that a script or a style loads into `element`, which is not an `img`."""
    if element.name == "video":
        return _guess_lazy_urls(element)
    urls = [url for url in _read_lazy_urls(element) if _IMAGE_EXTENSION.search(url)]
    if element.figure or element.get_attribute("role") == "img":
        urls += [_get_first_attribute(element, ("data-bg", "data-background-image")), *_read_background_urls(element)]
    return urls


def _read_source_urls(source: Element) -> list[str]:
    if source.get_attribute("type") in _UNSUPPORTED_MEDIA_TYPES or _NON_DESKTOP_MEDIA.search(
        source.get_attribute("media")
    ):
        return []
    return _read_lazy_urls(source) or _sort_urls_by_size(source.get_attribute("srcset"), "")


def _find_picture_element(element: Element) -> Element | None:
    """Return the `picture` element of a `source` or `img`. Older parsers nest each in the preceding `source`."""
    for ancestor in islice(element.iter_ancestors(), 30):
        if ancestor.name != "source":
            return ancestor if ancestor.name == "picture" else None
    return None


def _is_icon(image: ImageElement, captioned_figures: set[Element]) -> bool:
    element = image.element
    size_matches = [_SIZE_ATTRIBUTE.fullmatch(element.get_attribute(name)) for name in ("width", "height")]
    sides = [int(match[1]) for match in size_matches if match]
    sides = sides or [int(side) for side in _SIZE_STYLE.findall(element.get_attribute("style"))]
    if not image.is_indirect and sides and (0 < min(sides) < MIN_SHORT_SIDE_PIXELS or sides == [0, 0]):
        return True
    if element.figure in captioned_figures:
        return False
    return element.in_navigation or bool(_ICON_CLASS.search(element.class_and_id)) or is_logo_url(image.urls[0])


def _is_tracking_pixel(image: ImageElement) -> bool:
    """Detect a counter or an advertisement that declares no size: hidden, undescribed, and without a file extension."""
    element = image.element
    is_hidden = element.in_noscript or element.boilerplate_index == element.index
    is_content = (
        element.get_attribute("alt")
        or element.get_attribute("srcset")
        or element.figure
        or image.duplicates
        or image.is_indirect
    )
    return is_hidden and not is_content and not _IMAGE_EXTENSION.search(image.urls[0])


def _is_duplicate(first: ImageElement, second: ImageElement) -> bool:
    """Return whether two consecutive images are a container and its `img`, or an `img` and its `noscript` copy."""
    if first.element.name != "img" and first.element.contains_element(second.element):
        return not first.duplicates or second.element.in_noscript
    if first.element.block_start != second.element.block_start:
        return False
    if not set(first.urls).isdisjoint(second.urls):
        return True
    if first.element.in_noscript == second.element.in_noscript or first.duplicates:
        return False
    original, noscript_copy = first.element, second.element
    if original.in_noscript:
        original, noscript_copy = noscript_copy, original
    wrapper = noscript_copy.parent and noscript_copy.parent.parent
    if not (wrapper and wrapper.contains_element(original)):
        return False
    alt = original.get_attribute("alt")
    return alt == noscript_copy.get_attribute("alt") or (
        not alt and bool(re.search("lazy|blur|lqip", original.class_and_id))
    )


def _merge_duplicates(first: ImageElement, second: ImageElement) -> ImageElement:
    preferred, other = sorted([first, second], key=lambda image: (not image.is_indirect, not image.element.in_noscript))
    urls = list(dict.fromkeys(preferred.urls + other.urls))[:100]
    fallback_url = preferred.fallback_url or (other.urls[0] if other.element.in_noscript else None)
    element, duplicate = first.element, second.element
    if element.contains_element(duplicate):
        element, duplicate = duplicate, element
    return ImageElement(
        element, urls, fallback_url if fallback_url != urls[0] else None, preferred.is_indirect, [duplicate]
    )
