"""The input document type, and access to a document's fields by dotted path."""

from dataclasses import dataclass
from typing import Any

lazy from es_acg.linalg import Vector  # Importing NumPy would double the start-up time of a worker process.

type Json = dict[str, Any]
type _OptionalVector = Vector | None  # A dataclass evaluates its annotations, but not the value of an alias.

TEXT_FIELDS = ("title", "alt", "caption", "text")


@dataclass(frozen=True)
class Document:
    """An image and its text, to be added to an index.

    Attributes:
        fields: `id`, `image`, `page_url`, the text fields, `tags`, `predicted_tags` and any other field. All are
            optional. A row from `export` also has `acg`.
        location: The absolute path or the URL of the image.
        vector: A precomputed embedding. If it is given, the image is not embedded.
        name: The name of the document in log messages, such as `photos.csv:12`.
    """

    fields: Json
    location: str | None = None
    vector: _OptionalVector = None
    name: str = ""


def get_field_values(source: Any, path: str | None) -> list[Any]:
    """Return every value at the dotted `path` of `source`.

    Like an engine, it descends through nested objects, dotted keys and lists. A `path` of None has no values.
    """
    if path is None or source is None:
        return []
    if isinstance(source, list):
        return [value for item in source for value in get_field_values(item, path)]
    if not path:
        return [source]
    if not isinstance(source, dict):
        return []
    if "." not in path:
        return get_field_values(source.get(path), "")
    keys = [key for key in source if path == key or path.startswith(key + ".")]
    return [value for key in keys for value in get_field_values(source[key], path[len(key) + 1 :])]


def get_field_strings(source: Json, *paths: str | None) -> list[str]:
    """Return the scalar values at the dotted `paths` of `source`, as strings."""
    values = (value for path in paths for value in get_field_values(source, path))
    return [str(value) for value in values if not isinstance(value, dict)]
