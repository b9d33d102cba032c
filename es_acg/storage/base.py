"""The storage interfaces and their data types. Requests and responses have the shape of Elasticsearch's `_search`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol, Self

import numpy as np

from es_acg.document import Json
from es_acg.errors import InvalidInputError
from es_acg.linalg import Mask, Matrix, Vector
from es_acg.report import Report
from es_acg.storage.features import (
    ALL_FEATURES,
    FEATURES_FIELD,
    ID_HASH_LIMIT,
    STORED_KEYS,
    DocumentFeatures,
    Feature,
    FeatureChanges,
    decode_features,
    get_vector_dimensions,
    unpack_vectors,
)
from es_acg.storage.metadata import IndexMetadata
lazy from es_acg.storage.engine.inline_features import Attachment

# A hit's `_index` and `_id`.
type HitKey = tuple[str, str]
# A candidate's packed vector, words and snippet words.
type RankingFeatureRow = Sequence[bytes | None]

_NO_FEATURES = DocumentFeatures()


@dataclass(frozen=True)
class StoredDocument:
    """A document as it was read, or the parts of it that a `Projection` selected.

    Attributes:
        document_id: The document's `_id`.
        version: Opaque. An action on this document fails with a conflict if it has changed since it was read.
        fields: The user's fields.
        features: What es-acg stores for the document.
    """

    document_id: str
    version: Any
    fields: Json = field(default_factory=dict)
    features: DocumentFeatures = _NO_FEATURES

    @classmethod
    def from_source(cls, document_id: str, version: Any, source: Json) -> Self:
        """Split the stored `source` of the document with `document_id` and `version`. It takes over `source`."""
        if not isinstance(source.get(FEATURES_FIELD), dict):
            return cls(document_id, version, source)
        features = decode_features(source.pop(FEATURES_FIELD))
        return cls(document_id, version, source, features)

    @property
    def has_features(self) -> bool:
        """Whether es-acg has written features to the document. It must have been read with all features."""
        return self.features.id_hash is not None or self.features.annotation_provenance is not None

    @property
    def has_foreign_features_field(self) -> bool:
        """Whether the document has an `acg` field of the user's own. It must have been read with all features.

        A mapping that ignores unknown fields allows that. A value that is not an object stays in `fields`.
        """
        return not self.has_features and (self.features != _NO_FEATURES or self.fields.get(FEATURES_FIELD) is not None)


@dataclass(frozen=True)
class Projection:
    """The parts of a document to read. The default reads only its id and version.

    Attributes:
        fields: Top-level names or dotted paths of the user's fields.
        features: The features to read. `ALL_FEATURES` also reads unknown keys.
    """

    fields: Sequence[str] = ()
    features: Sequence[Feature] = ()

    @property
    def source_paths(self) -> list[str]:
        """The dotted paths of these parts in a stored document."""
        if tuple(self.features) == ALL_FEATURES:
            return [*self.fields, FEATURES_FIELD]
        return [*self.fields, *(f"{FEATURES_FIELD}.{STORED_KEYS[feature]}" for feature in self.features)]


@dataclass(frozen=True)
class IndexAction:
    """Write a whole document: a new one, or in place of `previous`. With `features` of None it has no `acg` field."""

    document_id: str
    fields: Json
    features: DocumentFeatures | None
    previous: StoredDocument | None = None


@dataclass(frozen=True)
class UpdateAction:
    """Set the top-level `fields` and the `features` of `previous`, and keep the rest. A feature of None is cleared."""

    previous: StoredDocument
    fields: Json = field(default_factory=dict)
    features: FeatureChanges = field(default_factory=dict)


@dataclass(frozen=True)
class DeleteAction:
    """Delete the document `previous`."""

    previous: StoredDocument


type WriteAction = IndexAction | UpdateAction | DeleteAction


class WriteStatus(Enum):
    """The result of one action. `CONFLICT` means that another writer created, changed or deleted the document first."""

    SUCCEEDED = auto()
    CONFLICT = auto()
    REJECTED = auto()


@dataclass(frozen=True)
class WriteResult:
    """The `status` of one `action`, and the `reason` if it was rejected."""

    action: WriteAction
    status: WriteStatus
    reason: str = ""


@dataclass(frozen=True)
class Slice:
    """Partition `part` (from 1) of `count` equal partitions of the document ids."""

    part: int = 1
    count: int = 1

    @classmethod
    def parse(cls, value: Slice | tuple[int, int]) -> Slice:
        """Validate `value`, a job's `slice` argument."""
        result = value if isinstance(value, Slice) else cls(*value)
        if not 1 <= result.part <= result.count:
            raise InvalidInputError(f"slice={value!r} is invalid. Use (I, N) with I from 1 to N, such as (2, 4).")
        return result

    @property
    def id_hashes(self) -> range:
        """The values of `hash_document_id` that belong to this partition."""
        return range(ID_HASH_LIMIT * (self.part - 1) // self.count, ID_HASH_LIMIT * self.part // self.count)


@dataclass(frozen=True)
class DocumentFilter:
    """The documents to scan or count. Every condition that is not None must hold.

    Attributes:
        query: A query DSL clause.
        slice: A partition of the document ids.
        origin: A value in the feature `origins`.
        site: A value in the feature `sites`.
        has_vector: Whether the document has a vector.
        has_tags: Whether its tags field has a value.
        has_predicted_tags: Whether `predicted_tags` has a value.
    """

    query: Json | None = None
    slice: Slice = Slice()
    origin: str | None = None
    site: str | None = None
    has_vector: bool | None = None
    has_tags: bool | None = None
    has_predicted_tags: bool | None = None


@dataclass(frozen=True)
class Candidates:
    """A request's top hits, in the order of retrieval, without their documents.

    Attributes:
        response: The search response without its hits: total, aggregations and shards.
        keys: Each hit's index and id.
        scores: Each hit's retrieval score.
        versions: For each hit, an opaque JSON value that changes when the document does.
        prefetched_features: Private to the storage that returned the candidates, for its `load_features`.
        collapse_values: If the request has `collapse`, each hit's value of that field, or None if it has none.
    """

    response: Json
    keys: list[HitKey]
    scores: list[float]
    versions: list[Any]
    prefetched_features: list[Any] | None = None
    collapse_values: list[Any] | None = None


@dataclass(frozen=True)
class FeatureBatch:
    """The features that ranking needs, for a list of candidates.

    Attributes:
        has_vector: Shape (candidate_count,). The other attributes have one row for each true value.
        vectors: Shape (vector_count, dimensions), float32 with unit norm.
        words: The token string of the user's text and tags, as `Analyzer.build_token_string` returns it.
        snippet_words: The token string of the snippets.
    """

    has_vector: Mask
    vectors: Matrix
    words: list[str]
    snippet_words: list[str]

    @classmethod
    def from_rows(cls, rows: Sequence[RankingFeatureRow], dimensions: int | None) -> Self:
        """Decode one of `rows` for each candidate. A vector that does not have `dimensions` counts as missing."""
        dimensions = dimensions or 1
        has_vector = [get_vector_dimensions(vector) == dimensions for vector, _, _ in rows]
        valid_rows = [row for row, is_valid in zip(rows, has_vector, strict=True) if is_valid]
        return cls(
            has_vector=np.array(has_vector, dtype=bool),
            vectors=unpack_vectors([vector or b"" for vector, _, _ in valid_rows], dimensions),
            words=[words.decode(errors="replace") if words else "" for _, words, _ in valid_rows],
            snippet_words=[words.decode(errors="replace") if words else "" for _, _, words in valid_rows],
        )


class Searcher(Protocol):
    """Text and vector search on an index, under one caller's credentials."""

    @property
    def name(self) -> str:
        """The name of the index."""

    def get_metadata(self) -> IndexMetadata:
        """Return the index's metadata, which may be a few seconds old.

        Raises:
            IndexNotFoundError: The index does not exist, or es-acg has not prepared it.
        """

    def search(self, request: Json) -> Json:
        """Run `request` unchanged, and return the response without the features in its hits."""

    def search_candidates(
        self,
        request: Json,
        size: int,
        *,
        prefetch_features: bool = False,
        required_phrase: str | None = None,
        exact_ids: bool = False,
    ) -> Candidates:
        """Return the top hits of `request`.

        Args:
            request: A search request. Its pagination is ignored.
            size: The maximum number of candidates.
            prefetch_features: Read the features in the same round trip, so that `load_features` makes none.
            required_phrase: Keep only the hits whose text or tags contain this phrase.
            exact_ids: Read each hit's real id. An engine otherwise reads a quicker copy, which is wrong in a document
                cloned from another. Set it for a retry when `fetch_hits` omits a candidate.
        """

    def get_vector_search_blocker(self) -> str | None:
        """Return why `search_vectors` cannot run on this index, with the remedy, or None if it can."""

    def search_vectors(
        self, request: Json, vector: Vector, size: int, *, prefetch_features: bool = False, exact_ids: bool = False
    ) -> Candidates:
        """Return the documents that are nearest to `vector`, best first. Their scores are cosines.

        Args:
            request: Its `query` and `post_filter` select the documents before the nearest are chosen. Its `collapse`
                only selects the `collapse_values`: several hits may have the same value.
            vector: The query's embedding.
            size: The maximum number of candidates.
            prefetch_features: As in `search_candidates`.
            exact_ids: As in `search_candidates`.

        Raises:
            InvalidRequestError: `get_vector_search_blocker` returns a reason.
        """

    def fetch_hits(self, request: Json, keys: Sequence[HitKey]) -> dict[HitKey, Json]:
        """Return the hits of `request` that have `keys`, without features. One that no longer matches is omitted."""


class FeatureReader(Protocol):
    """Read access to features, under one caller's credentials."""

    def load_features(self, candidates: Candidates) -> FeatureBatch:
        """Return the ranking features of `candidates`, in their order."""

    def load_thumbnails(self, document_ids: Sequence[str]) -> dict[str, bytes]:
        """Return the thumbnail of each of `document_ids` that has one, and that the caller may read."""


class FeatureStore(FeatureReader, Protocol):
    """Read and write access to features."""

    def write_features(self, updates: Iterable[UpdateAction]) -> Iterator[WriteResult]:
        """Apply `updates` that set features only, with the guarantees of `DocumentStore.write_documents`."""


class DocumentStore(Protocol):
    """Batch access to the documents and the metadata of an index. A `projection` of None reads whole documents."""

    def create_index(self, metadata: IndexMetadata) -> None:
        """Create an empty index with `metadata`, unless the index exists."""

    def save_metadata(self, metadata: IndexMetadata) -> None:
        """Replace the index's metadata with `metadata`, except for the format, which only an upgrade changes."""

    def prepare_predicted_tags(self) -> None:
        """Make `predicted_tags` searchable, if the mapping is the user's own and lacks the field."""

    def get_documents(
        self, document_ids: Sequence[str], projection: Projection | None = None
    ) -> dict[str, StoredDocument]:
        """Return the `projection` of the latest state of each of `document_ids` that exists."""

    def reload_documents(
        self, documents: Sequence[StoredDocument], projection: Projection | None = None
    ) -> list[StoredDocument | None]:
        """Return the `projection` of the latest state of each of `documents`, or None for one that was deleted.

        Each is read from the index and routing that it came from, as several documents behind an alias may share an id.
        """

    def scan_documents(
        self, document_filter: DocumentFilter, projection: Projection | None = None
    ) -> Iterator[StoredDocument]:
        """Stream the `projection` of each document that has features and passes `document_filter`.

        The order is that of `hash_document_id`, so any prefix is a uniform sample. It is safe to write during a scan.
        An engine returns the documents as of its last refresh.
        """

    def count_documents(self, document_filter: DocumentFilter) -> int:
        """Return the number of documents that a scan with `document_filter` would yield."""

    def write_documents(self, actions: Iterable[WriteAction]) -> Iterator[WriteResult]:
        """Apply `actions` in bounded batches, with retries. Yield one result for each, in no fixed order."""

    def refresh_index(self) -> None:
        """Make all writes visible to searches and scans."""


class SearchableIndex(Searcher, FeatureReader, Protocol):
    """All that a search needs from an index."""


class Storage(SearchableIndex, FeatureStore, DocumentStore, Protocol):
    """An index that jobs read and write."""

    @property
    def location(self) -> str:
        """The resolved path of the file, or the URL of the index without credentials. No other index has the same."""

    @property
    def engine_url(self) -> str | None:
        """The URL of the engine, or None for an embedded index."""

    def load_attachment(self) -> Attachment | None:
        """Read the current mappings of an index that is the user's own. Return None if es-acg created the index."""

    def upgrade_format(self, report: Report) -> None:
        """Make every stored vector searchable, and then record `FORMAT_VERSION`. es-acg must have created the index.

        It embeds nothing, resumes after an interruption, and is safe beside other writers. It changes nothing in an
        index that is current. `report` counts the documents under `Outcome.UPGRADED`.
        """

    def count_unsearchable_vectors(self) -> int:
        """Return the number of documents whose vectors `upgrade_format` would make searchable."""

    def close(self) -> None:
        """Close the connections that this object opened."""


class IndexHandle(Protocol):
    """An open index, as `es_acg.open_index` returns it."""

    @property
    def name(self) -> str:
        """The name of the index."""

    @property
    def storage(self) -> Storage:
        """The index's storage."""
