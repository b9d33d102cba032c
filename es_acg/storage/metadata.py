"""Index metadata: its serialization, its cache, and the checks that keep one model and one language set per index."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Self

lazy from cachetools import TTLCache

from es_acg.analysis import DEFAULT_LANGUAGES, Analyzer, get_analyzer, normalize_language_codes
from es_acg.document import TEXT_FIELDS, Json
from es_acg.errors import IndexMismatchError, IndexNotFoundError
lazy from es_acg.storage.base import Storage

FORMAT_VERSION = 2
# The format of an attached index, whose mapping has no searchable vector field.
_ATTACHED_FORMAT_VERSION = 1
# How long a searcher uses the metadata that it has read from an engine.
METADATA_TTL_SECONDS = 2
# The metadata of one index takes up to about a megabyte.
_MAX_CACHED_INDEXES = 32


class VectorIndex(StrEnum):
    """How an engine searches the vectors of an index, or why it cannot. The values are stored, and never change."""

    ELASTICSEARCH_HNSW = auto()
    OPENSEARCH_HNSW = auto()
    OPENSEARCH_EXACT = auto()
    NO_KNN_PLUGIN = auto()
    TOO_MANY_DIMENSIONS = auto()

    @property
    def has_field(self) -> bool:
        """Whether each document has a searchable copy of its vector. An exact search reads the stored vector."""
        return self in (VectorIndex.ELASTICSEARCH_HNSW, VectorIndex.OPENSEARCH_HNSW)


@dataclass(frozen=True)
class FieldMapping:
    """The names of a document's fields. `attach` records the user's own, which may be dotted paths.

    Attributes:
        image: The field with the image's path or URL.
        text: The text fields.
        tags: The field with the user's tags.
        vector: The field with a precomputed embedding.
        image_base: The directory or URL that relative image locations are resolved against.
    """

    image: str | None = "image"
    text: tuple[str, ...] = TEXT_FIELDS
    tags: str | None = "tags"
    vector: str | None = None
    image_base: str | None = None

    @property
    def text_and_tags(self) -> list[str]:
        """The tags field, if there is one, and then the text fields."""
        return [self.tags, *self.text] if self.tags else list(self.text)


@dataclass(frozen=True)
class IndexMetadata:
    """What an index records about itself.

    Attributes:
        model: The embedding model. None if there are no vectors yet, or their model is unknown.
        dimensions: The dimensions of the vectors. None until the first vector is written.
        languages: The analyzer's ISO 639-1 codes.
        fields: The names of a document's fields.
        is_attached: Whether the documents and their mapping are the user's own.
        fitted: What jobs have fitted on the collection, each under its own key, such as `background`.
        format_version: The stored format. For an alias, the oldest among its indexes.
        vector_indexes: On an engine, each concrete index's `VectorIndex`, by name, once its dimensions are known.
    """

    model: str | None = None
    dimensions: int | None = None
    languages: tuple[str, ...] = DEFAULT_LANGUAGES
    fields: FieldMapping = FieldMapping()
    is_attached: bool = False
    fitted: Json = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    vector_indexes: dict[str, VectorIndex] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.is_attached:
            object.__setattr__(self, "format_version", _ATTACHED_FORMAT_VERSION)

    @property
    def analyzer(self) -> Analyzer:
        """The text analyzer for `languages`."""
        return get_analyzer(self.languages)

    def get_vector_search_blocker(self) -> str | None:
        """Return why the index cannot serve vector search, with the remedy, or None if it can."""
        if self.is_attached:
            return "An attached index has no searchable vectors. Use text retrieval, or an index that es-acg creates."
        if self.format_version < FORMAT_VERSION:
            return f"The index is in format {self.format_version}, without searchable vectors. Run `es-acg upgrade`."
        if self.dimensions is None:
            return "The index has no vectors yet. Run `es-acg index` on images."
        if VectorIndex.NO_KNN_PLUGIN in self.vector_indexes.values():
            return "This OpenSearch lacks the k-NN plugin. Install opensearch-knn, and run `es-acg upgrade`."
        if VectorIndex.TOO_MANY_DIMENSIONS in self.vector_indexes.values():
            return f"The engine cannot search vectors of {self.dimensions:,} dimensions. Use a model with fewer."
        return None

    def to_json(self) -> Json:
        """Return the stored form."""
        return {
            "format": self.format_version,
            "model": self.model,
            "dimensions": self.dimensions,
            "languages": self.languages,
            "fields": {
                "image": self.fields.image,
                "text": self.fields.text,
                "tags": self.fields.tags,
                "vector": self.fields.vector,
                "image_base": self.fields.image_base,
            },
            "attached": self.is_attached,
            "fitted": self.fitted,
        }

    @classmethod
    def from_json(cls, stored: Json, index_name: str) -> Self:
        """Parse the `stored` form, which was read from the index `index_name`.

        Raises:
            IndexMismatchError: `stored` is in a newer format.
        """
        if stored["format"] > FORMAT_VERSION:
            raise IndexMismatchError(
                f"Index {index_name} is in format {stored['format']}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade es-acg."
            )
        names = stored["fields"]
        fields = FieldMapping(names["image"], tuple(names["text"]), names["tags"], names["vector"], names["image_base"])
        return cls(
            model=stored["model"],
            dimensions=stored["dimensions"],
            languages=tuple(stored["languages"]),
            fields=fields,
            is_attached=stored["attached"],
            fitted=stored["fitted"],
            format_version=stored["format"],
            vector_indexes={index_name: VectorIndex(stored["vector_index"])} if "vector_index" in stored else {},
        )


class MetadataCache:
    """A thread-safe cache of the metadata of engine indexes. An entry expires after `METADATA_TTL_SECONDS`."""

    def __init__(self) -> None:
        self._entries: TTLCache[str, IndexMetadata] = TTLCache(_MAX_CACHED_INDEXES, METADATA_TTL_SECONDS)
        self._lock = threading.Lock()

    def get_metadata(self, index_name: str, load_metadata: Callable[[], IndexMetadata]) -> IndexMetadata:
        """Return the entry for `index_name`. On a miss, call `load_metadata` and cache its result."""
        with self._lock:
            metadata = self._entries.get(index_name)
        if metadata is None:
            metadata = load_metadata()
            with self._lock:
                self._entries[index_name] = metadata
        return metadata

    def clear(self) -> None:
        """Remove all entries."""
        with self._lock:
            self._entries.clear()


def parse_mapping_metadata(index_name: str, mapping_response: Json) -> IndexMetadata:
    """Return the metadata of the first prepared index in `mapping_response`, an engine's `_mapping` of `index_name`.

    Raises:
        IndexNotFoundError: No index has metadata.
        IndexMismatchError: The indexes have vectors from different models, or one is in a newer format.
    """
    records = []
    for name in sorted(mapping_response):
        meta = mapping_response[name]["mappings"].get("_meta", {})
        if "acg" in meta:
            records.append(IndexMetadata.from_json(meta["acg"], name))
    if not records:
        raise IndexNotFoundError(
            f"es-acg has not prepared index {index_name}. Run `es-acg attach` on it, or index under a new name."
        )
    records = [record for record in records if record.dimensions] or records
    if len({(record.model, record.dimensions) for record in records}) > 1:
        raise IndexMismatchError(
            f"The indexes behind {index_name} have vectors from different models. Use them one at a time."
        )
    return replace(
        records[0],
        format_version=min(record.format_version for record in records),
        vector_indexes={name: kind for record in records for name, kind in record.vector_indexes.items()},
    )


def ensure_index(storage: Storage, languages: Sequence[str] | None = None) -> IndexMetadata:
    """Create the index of `storage` with `languages` unless it exists, and return its metadata.

    Raises:
        IndexMismatchError: The index is attached, so es-acg may not add documents, or it has other languages.
    """
    language_codes = normalize_language_codes(languages)
    storage.create_index(IndexMetadata(languages=language_codes or DEFAULT_LANGUAGES))
    metadata = storage.get_metadata()
    if metadata.is_attached:
        raise IndexMismatchError(
            f"{storage.name} is an attached index. Write to it with your own client, and run `es-acg attach`."
        )
    if language_codes and language_codes != metadata.languages:
        raise IndexMismatchError(
            f"languages={list(language_codes)} does not match index {storage.name}, which is analyzed as "
            f"{', '.join(metadata.languages)}. Omit languages (--language), or use a new index."
        )
    return metadata


def register_embedding_model(storage: Storage, model_name: str | None, dimensions: int | None) -> IndexMetadata:
    """Record `model_name` and `dimensions` in the metadata of `storage` if it has no vectors yet, and return it.

    Call it before writing a vector. `model_name` is None for an unknown model, and `dimensions` if not yet known.

    Raises:
        IndexMismatchError: The index has vectors, and `model_name` or `dimensions` differs from the recorded value.
    """
    metadata = storage.get_metadata()
    if metadata.dimensions is None:
        if (model_name, dimensions) != (metadata.model, None):
            storage.save_metadata(replace(metadata, model=model_name, dimensions=dimensions))
        return storage.get_metadata()
    if model_name != metadata.model:
        if metadata.model:
            conflict = f"from {metadata.model}. Set model (--model) to that name"
        else:
            conflict = "of unknown origin. Pass vectors (--vectors) without model (--model)"
        raise IndexMismatchError(
            f"model={model_name!r} does not match index {storage.name}, which has vectors {conflict}, "
            "or use a new index."
        )
    if dimensions not in (None, metadata.dimensions):
        raise IndexMismatchError(
            f"Index {storage.name} has vectors of {metadata.dimensions} dimensions, not {dimensions}. Use a new index."
        )
    return metadata
