"""Assigns the captions and text blocks of a page to its images.

An image's container is the largest element that contains no other image, such as its card in a gallery. The text
between containers is divided by the layout that their parent element follows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple

from es_acg.crawlers.extractors.dom import HEADING_TAGS, Element, FlatDom, TextBlock

MAX_TEXT_CHARACTERS = 500
MAX_PASSAGE_COUNT = 4
MIN_PASSAGE_BYTES = 50

# The number of text blocks, or captions, that are examined on each side of an image.
_SEARCH_RADIUS = 40
# A range with more link-only blocks than this is a menu, and those blocks are ignored.
_MAX_LINK_BLOCKS = 3

# Where the text of each image is, relative to the image.
type _Layout = Literal["before", "after", "around"]


class ImageContext(NamedTuple):
    """The text that belongs to one image.

    Attributes:
        caption: Its caption, or "".
        text: The nearest text blocks in document order, up to `MAX_TEXT_CHARACTERS`.
        passages: The nearest blocks of at least `MIN_PASSAGE_BYTES`, nearest first.
        container: The largest element that contains the image and no other.
    """

    caption: str
    text: str
    passages: list[str]
    container: Element


class ContextExtractor:
    """Extracts the `ImageContext` of each of `images`, which are elements of `dom` in document order."""

    def __init__(self, dom: FlatDom, images: Sequence[Element]) -> None:
        self._elements = dom.elements
        self._blocks = dom.blocks
        self._get_text = dom.get_text
        self._images = images
        self._image_element_indexes = [image.index for image in images]
        self._captions = [
            element for element in dom.elements if element.caption is element and self._is_caption(element)
        ]
        self._caption_element_indexes = [caption.index for caption in self._captions]
        self._get_layout = cache(self._detect_layout)
        self._get_children = cache(self._list_children)

    def extract_context(self, image_index: int) -> ImageContext:
        """Return the context of the image at `image_index` in `images`."""
        image = container = self._images[image_index]
        while container.parent and len(self._find_images_in(container.parent)) == 1:
            container = container.parent
        text_indexes, passage_indexes = self._find_blocks_in_container(image, container)
        if not passage_indexes:
            table_indexes = self._find_blocks_in_next_row(image, container)
            text_indexes = passage_indexes = table_indexes or self._find_blocks_between_images(image_index, container)

        def get_distance(block_index: int) -> float:
            return abs(block_index + 0.75 - image.block_start)  # The preceding block sorts before the following one.

        selected_texts = []
        remaining_characters = MAX_TEXT_CHARACTERS
        for index in sorted(text_indexes, key=get_distance):
            if remaining_characters > 40:
                text = _truncate_text(self._blocks[index].text, remaining_characters)
                selected_texts.append((index, text))
                remaining_characters -= len(text) + 1
        texts = (self._blocks[index].text for index in sorted(passage_indexes, key=get_distance))
        passages = [
            _truncate_text(text, MAX_TEXT_CHARACTERS) for text in texts if len(text.encode()) >= MIN_PASSAGE_BYTES
        ]
        return ImageContext(
            caption=self._find_caption(image, container),
            text=" ".join(text for _, text in sorted(selected_texts)),
            passages=passages[:MAX_PASSAGE_COUNT],
            container=container,
        )

    def _find_images_in(self, element: Element) -> range:
        """Return the indexes in `images` of the images that `element` contains."""
        return range(
            bisect_left(self._image_element_indexes, element.index),
            bisect_right(self._image_element_indexes, element.last_descendant_index),
        )

    def _is_caption(self, element: Element) -> bool:
        """Exclude a wrapper with a class such as `wp-caption`, which contains both an image and its caption."""
        return element.name == "figcaption" or not self._find_images_in(element)

    def _find_caption(self, image: Element, container: Element) -> str:
        figure = image.figure
        for _ in range(3):  # The caption of a gallery's figure applies to nested figures that have none.
            if figure and (text := self._find_caption_in(figure, image, "figcaption")):
                return text
            figure = figure and figure.parent and figure.parent.figure
        for ancestor in islice(image.iter_ancestors(), 5):
            if not container.contains_element(ancestor):
                break
            if text := self._find_caption_in(ancestor, image):
                return text
            if ancestor.block_end - ancestor.block_start > 3:
                return ""
        sibling = self._get_next_element(container)
        if (
            sibling
            and sibling.caption is sibling
            and sibling.parent is container.parent
            and not self._find_images_in(sibling)
        ):
            return self._get_text(sibling)
        return ""

    def _find_caption_in(self, ancestor: Element, image: Element, tag_name: str | None = None) -> str:
        """Return the first caption in `ancestor` after `image`, or else the last one before it."""
        split = bisect_left(self._caption_element_indexes, image.index)
        following = self._captions[split : split + _SEARCH_RADIUS]
        preceding = self._captions[max(0, split - _SEARCH_RADIUS) : split]
        figure = ancestor if tag_name else image.figure
        for caption in following + preceding[::-1]:
            if ancestor.contains_element(caption) and caption.figure is figure and tag_name in (None, caption.name):
                while (
                    not tag_name
                    and caption.parent
                    and (outer := caption.parent.caption)
                    and not self._find_images_in(outer)
                ):
                    caption = outer
                if text := self._get_text(caption):
                    return text
        return ""

    def _get_next_element(self, element: Element) -> Element | None:
        """Return the element that follows the last descendant of `element`."""
        index = element.last_descendant_index + 1
        return self._elements[index] if index < len(self._elements) else None

    def _select_blocks(self, image: Element, start: int, end: int, max_link_blocks: int = 0) -> list[int]:
        """Return the indexes, from `start` to `end`, of the blocks near `image` that may describe it."""
        nearby_indexes = range(
            max(start, image.block_start - _SEARCH_RADIUS), min(end, image.block_start + _SEARCH_RADIUS)
        )
        indexes = [index for index in nearby_indexes if self._can_describe_image(self._blocks[index], image)]
        unlinked_indexes = [index for index in indexes if not self._blocks[index].is_link_only]
        return indexes if len(indexes) - len(unlinked_indexes) <= max_link_blocks else unlinked_indexes

    def _can_describe_image(self, block: TextBlock, image: Element) -> bool:
        element = block.container
        if element.in_navigation or (element.caption and self._is_caption(element.caption)):
            return False
        return not element.boilerplate_index or self._elements[element.boilerplate_index].contains_element(image)

    def _find_blocks_in_container(self, image: Element, container: Element) -> tuple[list[int], list[int]]:
        """Return the blocks of the smallest ancestor of `image` that has any, and all nearby blocks in `container`."""
        outer_indexes = self._select_blocks(image, container.block_start, container.block_end, _MAX_LINK_BLOCKS)
        for ancestor in image.iter_ancestors():
            if not outer_indexes or ancestor is container or not container.contains_element(ancestor):
                break
            if inner_indexes := self._select_blocks(image, ancestor.block_start, ancestor.block_end, _MAX_LINK_BLOCKS):
                return inner_indexes, sorted({*outer_indexes, *inner_indexes})
        return outer_indexes, outer_indexes

    def _find_blocks_in_next_row(self, image: Element, container: Element) -> list[int]:
        """Return the blocks of the table cell below `container`, if a row of text follows its row of images."""
        row = container.parent
        if container.name != "td" or not row:
            return []
        next_row = self._get_next_element(row)
        if not next_row or next_row.name != "tr" or self._find_images_in(next_row):
            return []
        cells = self._get_children(next_row)
        if len(cells) != len(self._get_children(row)):
            return []
        cell = cells[self._find_child_position(row, image)]
        indexes = range(cell.block_start, cell.block_end)[:_SEARCH_RADIUS]
        return [index for index in indexes if self._can_describe_image(self._blocks[index], image)]

    def _find_blocks_between_images(self, image_index: int, container: Element) -> list[int]:
        """Return an image's share of the blocks between its `container` and the adjacent images."""
        parent = container.parent
        if not parent:
            return []
        image = self._images[image_index]
        sibling_indexes = self._find_images_in(parent)
        is_first = image_index == sibling_indexes[0]
        is_last = image_index == sibling_indexes[-1]
        start = parent.block_start if is_first else self._find_child(parent, self._images[image_index - 1]).block_end
        end = parent.block_end if is_last else self._find_child(parent, self._images[image_index + 1]).block_start
        preceding = self._select_blocks(image, start, container.block_start)
        following = self._select_blocks(image, container.block_end, end)
        layout = self._get_layout(parent)
        if not is_last:
            following = following[: self._find_split_position(following, layout, is_first=False)]
        return preceding[self._find_split_position(preceding, layout, is_first) :] + following

    def _list_children(self, parent: Element) -> list[Element]:
        children = []
        index = parent.index + 1
        while index <= parent.last_descendant_index:
            children.append(self._elements[index])
            index = children[-1].last_descendant_index + 1
        return children

    def _find_child_position(self, parent: Element, image: Element) -> int:
        """Return the position, among the children of `parent`, of the child that contains `image`."""
        return bisect_right(self._get_children(parent), image.index, key=lambda child: child.index) - 1

    def _find_child(self, parent: Element, image: Element) -> Element:
        return self._get_children(parent)[self._find_child_position(parent, image)]

    def _detect_layout(self, parent: Element) -> _Layout:
        """Infer the layout of `parent` from the text before its first image and after its last."""
        image_indexes = self._find_images_in(parent)
        first_image = self._images[image_indexes[0]]
        last_image = self._images[image_indexes[-1]]
        if not self._select_blocks(last_image, self._find_child(parent, last_image).block_end, parent.block_end):
            return "before"
        leading = self._select_blocks(
            first_image, parent.block_start, self._find_child(parent, first_image).block_start
        )
        return "after" if all(map(self._is_heading, leading)) else "around"

    def _find_split_position(self, block_indexes: list[int], layout: _Layout, is_first: bool) -> int:
        """Return how many of `block_indexes`, the blocks before an image, do not belong to that image.

        A heading starts the text of the image that follows it. `is_first` means that no image precedes the blocks.
        """
        headings = [position for position, index in enumerate(block_indexes) if self._is_heading(index)]
        if is_first:
            return headings[-1] if headings else 0
        if layout == "before":
            return headings[0] if headings else 0
        if headings and (headings[0] or layout == "around"):
            return headings[0]
        return len(block_indexes) if layout == "after" else (len(block_indexes) + 1) // 2

    def _is_heading(self, block_index: int) -> bool:
        return self._blocks[block_index].container.name in HEADING_TAGS


def _truncate_text(text: str, max_characters: int) -> str:
    """Truncate `text` to `max_characters`, at a space if there is one in the last 40."""
    if len(text) <= max_characters:
        return text
    space_index = text.rfind(" ", max_characters - 40, max_characters + 1)
    return text[: space_index if space_index > 0 else max_characters]
