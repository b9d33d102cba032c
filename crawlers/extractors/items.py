"""The image reference that the extractors produce, and its serialization."""

from dataclasses import dataclass, replace

from es_acg.document import Json

MAX_FIELD_CHARACTERS = 2000

# The stored key of each text attribute. Indexes and frontier files contain these keys, so they never change.
_STORED_KEYS = {
    "title": "title",
    "alt": "alt",
    "caption": "caption",
    "text": "text",
    "license": "licence",
    "snippets": "snippets",
}


@dataclass(frozen=True)
class ImageReference:
    """The URL of an image, and the text that one page or sitemap associates with it.

    Attributes:
        url: The URL of the largest available rendition.
        fallback_url: The URL to fetch if `url` returns no image, such as the thumbnail of an original.
        title: The `title` attribute and the page title, on one line each.
        alt: The alternative text.
        caption: The caption.
        text: The text that surrounds the image.
        license: The URL or name of the license.
        snippets: The caption and the nearest passages, from which annotation learns word co-occurrence.
    """

    url: str
    fallback_url: str | None = None
    title: str = ""
    alt: str = ""
    caption: str = ""
    text: str = ""
    license: str = ""
    snippets: tuple[str, ...] = ()

    def to_stored_fields(self) -> Json:
        """Return the non-empty text attributes, under the keys that an index stores for each page."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items() if getattr(self, name)}

    def to_json(self) -> Json:
        """Return the URLs and the stored fields as a JSON object."""
        return {"image": self.url, "fallback": self.fallback_url, **self.to_stored_fields()}

    @classmethod
    def from_json(cls, value: Json) -> ImageReference:
        """Build a reference from `value`, a result of `to_json`."""
        fields = {name: value[key] for name, key in _STORED_KEYS.items() if key in value}
        fields["snippets"] = tuple(fields.get("snippets", ()))
        return cls(value["image"], value["fallback"], **fields)

    def fill_missing_fields(self, other: ImageReference) -> ImageReference:
        """Return a copy whose empty text attributes are taken from `other`."""
        return replace(self, **{name: getattr(self, name) or getattr(other, name) for name in _STORED_KEYS})


def normalize_whitespace(value: object) -> str:
    """Truncate `value` to `MAX_FIELD_CHARACTERS` and collapse its whitespace. Any type but `str` gives ""."""
    return " ".join(value[:MAX_FIELD_CHARACTERS].split()) if isinstance(value, str) else ""
