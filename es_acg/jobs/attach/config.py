"""Resolves the options of an `attach` run against the metadata that the index recorded in earlier runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from es_acg.analysis import normalize_language_codes
from es_acg.document import Json, get_field_values
from es_acg.encoders.base import DEFAULT_MODEL
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.images.loader import ImageLoader
from es_acg.linalg import Vector
from es_acg.storage.base import Storage
from es_acg.storage.metadata import FieldMapping, IndexMetadata, ensure_index, register_embedding_model
lazy from es_acg.storage.engine.inline_features import Attachment

# The metadata of a user's index before its first run.
_INITIAL_METADATA = IndexMetadata(fields=FieldMapping(image=None, text=(), tags=None), is_attached=True)
# The number of documents in which field names and vector dimensions are checked.
_SAMPLE_SIZE = 200


@dataclass
class AttachConfig:
    """The resolved options of a run.

    Attributes:
        metadata: The index's metadata, with the model of this run.
        fields: The fields that hold image locations and vectors. An index that es-acg created does not record them.
        image_loader: Reads the images that `fields.image_base` allows.
        dimensions: The dimensions that a vector in `fields.vector` must have. If None, the first vector sets them.
    """

    metadata: IndexMetadata
    fields: FieldMapping
    image_loader: ImageLoader
    dimensions: int | None

    @property
    def field_paths(self) -> list[str]:
        """The paths of all the user's fields that the run reads."""
        paths = [self.fields.image, self.fields.vector, *self.metadata.fields.text_and_tags]
        return list(dict.fromkeys(filter(None, paths)))


def resolve_config(
    storage: Storage,
    attachment: Attachment | None,
    requested_fields: FieldMapping,
    model: str | None,
    languages: Sequence[str] | None,
) -> AttachConfig:
    """Validate the options of a run. An empty or None option keeps its recorded value. No document is written.

    Args:
        storage: The index.
        attachment: Its mappings, or None if es-acg created it.
        requested_fields: The field options and the image base.
        model: The `model` option.
        languages: The `languages` option.

    Raises:
        InvalidInputError: A required field is not set, or a field or the image base does not exist.
        IndexMismatchError: The mapping does not allow updates, or the index has vectors from another model.
    """
    recorded = (attachment.recorded_metadata or _INITIAL_METADATA) if attachment else storage.get_metadata()
    fields = replace(recorded.fields, **{name: value for name, value in asdict(requested_fields).items() if value})
    if not (fields.image or fields.vector):
        raise InvalidInputError(
            f"Index {storage.name} records no image field. Set image_field (--image-field) to the field with each "
            "image's URL or path, or vector_field (--vector-field) to the field with its vector."
        )
    if not fields.text_and_tags:
        raise InvalidInputError(
            f"Index {storage.name} records no text field. Set text_fields (--text-field) to at least one field that "
            "describes each image."
        )
    image_loader = ImageLoader(fields.image_base, storage.engine_url)
    fields = replace(fields, image_base=image_loader.base)
    if model is None and fields.vector == recorded.fields.vector:
        model = recorded.model
    metadata = replace(recorded, model=model or (None if fields.vector else DEFAULT_MODEL))
    dimensions = None
    if attachment:
        attachment.validate_mappings()
        metadata = replace(metadata, fields=fields, languages=normalize_language_codes(languages) or recorded.languages)
        dimensions = _validate_fields(attachment, fields)
    else:
        _validate_searchable_fields(storage.name, requested_fields, recorded.fields.text_and_tags)
        ensure_index(storage, languages)
    if recorded.dimensions:
        register_embedding_model(storage, metadata.model, dimensions)  # Only validates, as the index has vectors.
    return AttachConfig(metadata, fields, image_loader, recorded.dimensions or dimensions)


def read_vector_field(fields: Json, path: str) -> Vector:
    """Return the first vector at the dotted `path` of a document's `fields`.

    Raises:
        ItemError: There is no value, or it is not a list of finite numbers with a nonzero norm.
    """
    value = next(_iter_vector_values(fields, path), None)
    if value is None:
        raise ItemError(SkipReason.NO_VECTOR)
    with suppress(TypeError, ValueError, OverflowError):
        vector = np.array(value, dtype=np.float64)
        if vector.ndim == 1 and 0 < np.abs(vector).max() < np.inf:
            return vector
    raise ItemError(SkipReason.INVALID_VECTOR, f"{path} must be a list of finite numbers, not all zero")


def _iter_vector_values(node: Any, path: str) -> Iterator[Any]:
    """Yield the values at `path` like `get_field_values`, but without flattening a list of numbers."""
    if isinstance(node, list) and (path or not node or isinstance(node[0], list)):
        for item in node:
            yield from _iter_vector_values(item, path)
    elif not path and node is not None:
        yield node
    elif isinstance(node, dict):
        for key, value in node.items():
            if f"{path}.".startswith(f"{key}."):
                yield from _iter_vector_values(value, path[len(key) + 1 :])


def _validate_fields(attachment: Attachment, fields: FieldMapping) -> int | None:
    """Validate `fields` on a sample. Return its most common vector dimensions, so that no outlier decides them."""
    paths = [path for path in (fields.image, fields.vector, *fields.text_and_tags) if path]
    sample = attachment.sample_fields(paths, _SAMPLE_SIZE)
    for path in paths:
        attachment.validate_field(path, bool(get_field_values(sample, path)) if sample else None)
    dimension_counts: Counter[int] = Counter()
    if fields.vector:
        for document_fields in sample:
            with suppress(ItemError):
                dimension_counts[len(read_vector_field(document_fields, fields.vector))] += 1
    return max(dimension_counts, key=dimension_counts.__getitem__, default=None)


def _validate_searchable_fields(index_name: str, requested_fields: FieldMapping, searchable_paths: list[str]) -> None:
    for path in requested_fields.text_and_tags:
        if path and path not in searchable_paths:
            raise InvalidInputError(
                f"Field {path!r} in text_fields (--text-field) or tags_field (--tags-field) is not searchable: es-acg "
                f"created {index_name}, and searches only {', '.join(searchable_paths)}. Rename the field to one of "
                "those in the source, and run `es-acg index` again."
            )
