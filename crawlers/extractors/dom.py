"""A flat view of an HTML document: its elements and text blocks in document order, built without recursion."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bs4.element import NavigableString, Tag

HEADING_TAGS = frozenset(["h1", "h2", "h3", "h4", "h5", "h6"])

_INLINE_TAGS = frozenset(
    """a abbr b bdi bdo big br cite code data del dfn em font i ins kbd label mark nobr q rb ruby s samp small span
    strike strong sub sup time tt u var wbr""".split()  # noqa: SIM905
)
# The children of these elements are not traversed.
_OPAQUE_TAGS = frozenset(
    ["script", "style", "svg", "template", "select", "textarea", "iframe", "title", "rt", "rp", "math"]
)
_SECTION_TAGS = frozenset(["article", "main", "figure", "section"])
_NAVIGATION_ROLES = frozenset(["navigation", "banner", "contentinfo", "menu", "menubar", "search"])
_NAVIGATION_CLASS = re.compile(
    r"(?:^|\s)(?:(?:site|page|main|top|global)[-_]?)?(?:nav|navbar|navigation|footer)(?:\s|$)"
)
_BOILERPLATE_CLASS = re.compile(
    r"(?:^|[\s_-])(?:menu|nav|footer|sidebar|breadcrumbs?|pagination|pager|cookies?|share|sharing|social|comments"
    r"|advert|advertisement|newsletter|masthead)(?:\s|$)|^header$"
)
_CAPTION_CLASS = re.compile(r"caption|gallerytext|legende|cutline|bildunterschrift")
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none")
_MAX_TEXT_BLOCKS = 50


@dataclass(eq=False, slots=True)
class Element:
    """An HTML element, its position in a `FlatDom`, and the state that it inherits from its ancestors.

    Attributes:
        tag: The parsed tag.
        name: The tag name.
        class_and_id: The `class` and `id` attributes, in lower case.
        parent: The parent element, or None for the root.
        index: The index in `FlatDom.elements`.
        last_descendant_index: The index of its last descendant, or its own if it has none.
        block_start: The index of its first block in `FlatDom.blocks`.
        block_end: The index after its last block.
        boilerplate_index: The index of the enclosing menu, footer, sidebar or hidden element; 0 in the main content.
        in_navigation: Whether it is in the site's navigation, header or footer.
        in_section: Whether it is in an `article`, `main`, `figure` or `section` element.
        in_noscript: Whether it is in a `noscript` element.
        link: The nearest enclosing link, which may be the element itself. So may `figure` and `caption`.
        figure: The nearest enclosing `figure` element.
        caption: The nearest enclosing caption element within that figure.
    """

    tag: Tag
    name: str = ""
    class_and_id: str = ""
    parent: Element | None = None
    index: int = 0
    last_descendant_index: int = 0
    block_start: int = 0
    block_end: int = 0
    boilerplate_index: int = 0
    in_navigation: bool = False
    in_section: bool = False
    in_noscript: bool = False
    link: Element | None = None
    figure: Element | None = None
    caption: Element | None = None

    def get_attribute(self, name: str) -> str:
        """Return the stripped value of the attribute `name`, or "" if it is missing."""
        return str(self.tag.attrs.get(name, "")).strip()

    def contains_element(self, other: Element) -> bool:
        """Return whether `other` is this element or one of its descendants."""
        return self.index <= other.index <= self.last_descendant_index

    def iter_ancestors(self) -> Iterator[Element]:
        """Yield the ancestors, from the parent to the root."""
        element = self.parent
        while element:
            yield element
            element = element.parent


class TextBlock(NamedTuple):
    """A run of inline text, the element that contains it, and whether all of its words are in links."""

    text: str
    container: Element
    is_link_only: bool


class FlatDom:
    """The `elements` and text `blocks` under the tag `root`, both in document order."""

    def __init__(self, root: Tag) -> None:
        self.elements = [Element(root)]
        self.blocks: list[TextBlock] = []
        self._text_fragments: list[str] = []
        self._has_unlinked_text = False
        stack = [(self.elements[0], iter(root.contents), True)]
        while stack:
            element, children, is_block = stack[-1]
            child = next(children, None)
            if child is None:
                if is_block:
                    self._flush_block(element)
                element.last_descendant_index = len(self.elements) - 1
                element.block_end = len(self.blocks)
                stack.pop()
            elif isinstance(child, Tag):
                child_element, is_block = self._add_element(child, element)
                stack.append((child_element, iter(() if child.name in _OPAQUE_TAGS else child.contents), is_block))
            elif type(child) is NavigableString and element.name not in ("noscript", "button", "video"):
                self._text_fragments.append(child)
                self._has_unlinked_text |= element.link is None and any(map(str.isalnum, child))

    def get_text(self, element: Element) -> str:
        """Return the text of the first 50 blocks of `element`."""
        block_end = min(element.block_end, element.block_start + _MAX_TEXT_BLOCKS)
        return " ".join(block.text for block in self.blocks[element.block_start : block_end])

    def _add_element(self, tag: Tag, parent: Element) -> tuple[Element, bool]:
        """Append an element for `tag`. Return it, and whether it starts a new text block."""
        element = Element(
            tag=tag,
            name=tag.name,
            class_and_id=f"{tag.attrs.get('class', '')} {tag.attrs.get('id', '')}".strip().lower(),
            parent=parent,
            index=len(self.elements),
            boilerplate_index=parent.boilerplate_index,
            in_navigation=parent.in_navigation,
            in_section=parent.in_section,
            in_noscript=parent.in_noscript,
            link=parent.link,
            figure=parent.figure,
            caption=parent.caption,
        )
        _classify_element(element)
        is_block = (
            tag.name not in _INLINE_TAGS
            or element.boilerplate_index != parent.boilerplate_index
            or element.caption is not parent.caption
        )
        if is_block:
            self._flush_block(parent)
        elif tag.name == "br" or (tag.name in ("span", "a") and isinstance(tag.previous_sibling, Tag)):
            self._text_fragments.append(" ")
        element.block_start = len(self.blocks)
        self.elements.append(element)
        return element, is_block

    def _flush_block(self, container: Element) -> None:
        if self._text_fragments and (text := " ".join("".join(self._text_fragments).split())):
            self.blocks.append(TextBlock(text, container, is_link_only=not self._has_unlinked_text))
        self._text_fragments = []
        self._has_unlinked_text = False


def _classify_element(element: Element) -> None:
    """Update the state that `element` inherited, from its own tag name and attributes."""
    name = element.name
    attributes = element.tag.attrs
    if name in ("html", "body"):
        return
    role = attributes.get("role")
    if name == "main" or role == "main":  # Overrides a misleading class on a wrapper, and an unclosed menu.
        element.boilerplate_index = 0
        element.in_navigation = False
    elif name == "nav" or role in _NAVIGATION_ROLES or (not element.in_section and _is_site_navigation(element)):
        element.boilerplate_index = element.index
        element.in_navigation = True
    elif name in ("aside", "footer", "dialog") or _has_boilerplate_attributes(element):
        element.boilerplate_index = element.index
    element.in_section |= name in _SECTION_TAGS
    element.in_noscript |= name == "noscript"
    if name == "a" and "href" in attributes:
        element.link = element
    elif name == "figure":
        element.figure = element
        element.caption = None
    if (
        name == "figcaption"
        or _CAPTION_CLASS.search(element.class_and_id)
        or "caption" in attributes.get("itemprop", "")
    ):
        element.caption = element


def _is_site_navigation(element: Element) -> bool:
    return element.name in ("header", "footer") or bool(_NAVIGATION_CLASS.search(element.class_and_id))


def _has_boilerplate_attributes(element: Element) -> bool:
    attributes = element.tag.attrs
    return bool(attributes) and bool(
        _BOILERPLATE_CLASS.search(element.class_and_id)
        or "hidden" in attributes
        or attributes.get("rel") in ("next", "prev")
        or attributes.get("role") in ("complementary", "dialog")
        or _HIDDEN_STYLE.search(element.get_attribute("style"))
    )
