"""A document's features, and their codec: the stored `acg` object, the SQLite columns and the export row.

docs/format.md describes each stored key.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from es_acg.document import Json, get_field_strings, get_field_values
from es_acg.errors import ItemError, SkipReason
from es_acg.linalg import MAX_DIMENSIONS, Matrix, Vector
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.serialization import compute_digest, decode_base64, encode_base64

# The field that holds the features, in a stored document and in an export row.
FEATURES_FIELD = "acg"
# The key of an engine's searchable copy of the vector. It is derived on every write, and never read.
SEARCH_VECTOR_KEY = "search_vector"
# The exclusive upper bound of `hash_document_id`.
ID_HASH_LIMIT = 2**48
# A packed vector starts with its scale, as a little-endian float32.
_SCALE_BYTES = 4


class Feature(StrEnum):
    """The name of an attribute of `DocumentFeatures`, for partial reads and updates."""

    DOCUMENT_ID = auto()
    ID_HASH = auto()
    WORDS = auto()
    SNIPPET_WORDS = auto()
    VECTOR = auto()
    THUMBNAIL = auto()
    IMAGE_HASH = auto()
    INPUT_DIGEST = auto()
    ATTACH_FINGERPRINT = auto()
    ORIGINS = auto()
    SITES = auto()
    PAGES = auto()
    USER_VALUE_HASHES = auto()
    SNIPPETS = auto()
    TAG_SCORES = auto()
    ANNOTATION_PROVENANCE = auto()


ALL_FEATURES = tuple(Feature)
# Each feature's key in the stored object. The keys are part of format 1, and never change.
STORED_KEYS: dict[str, str] = {
    Feature.DOCUMENT_ID: "id",
    Feature.ID_HASH: "slot",
    Feature.WORDS: "words",
    Feature.SNIPPET_WORDS: "snippet_words",
    Feature.VECTOR: "vector",
    Feature.THUMBNAIL: "thumbnail",
    Feature.IMAGE_HASH: "picture",
    Feature.INPUT_DIGEST: "digest",
    Feature.ATTACH_FINGERPRINT: "attached",
    Feature.ORIGINS: "origins",
    Feature.SITES: "sites",
    Feature.PAGES: "pages",
    Feature.USER_VALUE_HASHES: "given",
    Feature.SNIPPETS: "snippets",
    Feature.TAG_SCORES: "tag_scores",
    Feature.ANNOTATION_PROVENANCE: "annotated",
}
# The keys whose values are bytes: base64 in JSON, and a BLOB column of the same name in SQLite.
BINARY_KEYS = ("vector", "words", "snippet_words", "thumbnail")
# The keys that an export row has beside the model. The others can be derived again.
_EXPORTED_KEYS = ("vector", "thumbnail", "picture", "pages", "given", "snippets", "sites", "tag_scores", "annotated")
_ATTRIBUTE_NAMES = {key: str(feature) for feature, key in STORED_KEYS.items()}

type FeatureChanges = Mapping[Feature, Any]


class DocumentFeatures(msgspec.Struct, frozen=True, omit_defaults=True, rename=STORED_KEYS):
    """What es-acg stores for a document beside the user's fields. `msgspec.structs.replace` makes a changed copy.

    An attribute is None if its key is absent or null, or was not read.

    Attributes:
        document_id: A copy of the document's id, which an engine reads more quickly than `_id`.
        id_hash: The result of `hash_document_id`.
        words: The UTF-8 token string of the user's text and tags.
        snippet_words: The UTF-8 token string of the snippets.
        vector: The embedding, as `pack_vector` returns it.
        thumbnail: A JPEG or WebP image.
        image_hash: The digest of the image's bytes.
        input_digest: The result of `compute_input_digest`, for the source row.
        attach_fingerprint: From `attach`: a hash of the model and the image's location, then the file's state.
        origins: The files and directories that the document was read from.
        sites: The hosts of the document's pages.
        pages: The text and snippets of each crawled page that shows the image.
        user_value_hashes: Hashes of the user's own values and lines of text that a crawled page has too.
        snippets: The passages that `es-acg snippets` added.
        tag_scores: The score of each predicted tag.
        annotation_provenance: From `annotate`: hashes of its inputs and of the tags that it wrote.
        unparsed: The stored entries that no attribute holds: unknown keys, nulls and invalid base64. They are
            written back unchanged.
    """

    document_id: str | None = None
    id_hash: int | None = None
    words: bytes | None = None
    snippet_words: bytes | None = None
    vector: bytes | None = None
    thumbnail: bytes | None = None
    image_hash: str | None = None
    input_digest: str | None = None
    attach_fingerprint: str | None = None
    origins: list[str] | None = None
    sites: list[str] | None = None
    pages: list[Json] | None = None
    user_value_hashes: list[str] | None = None
    snippets: list[Json] | None = None
    tag_scores: list[float] | None = None
    annotation_provenance: str | None = None
    unparsed: Json = {}

    def merge_values(self, other: DocumentFeatures) -> Self:
        """Return a copy in which each feature that `other` has replaces this one's."""
        values = {name: value for name, value in asdict(other).items() if value is not None}
        values["unparsed"] = self.unparsed
        return replace(self, **values)

    def drop_empty_values(self) -> Self:
        """Return a copy that stores no null and no empty list."""
        empty_lists = {name: None for name, value in asdict(self).items() if value == []}
        unparsed = {key: value for key, value in self.unparsed.items() if value not in (None, [])}
        return replace(self, **empty_lists, unparsed=unparsed)


def hash_document_id(document_id: str) -> int:
    """Return a 48-bit hash of `document_id`. Scans run in the order of this hash, and a slice is a range of it."""
    return int.from_bytes(hashlib.sha256(document_id.encode()).digest()[:6])


def add_derived_features(
    document_id: str, fields: Json, features: DocumentFeatures, metadata: IndexMetadata
) -> DocumentFeatures:
    """Return `features` with the id, its hash, the words of `fields` and the words of its own snippets set."""
    snippets = [*get_field_values(features.pages, "snippets"), *get_field_values(features.snippets, "text")]
    texts = get_field_strings(fields, *metadata.fields.text_and_tags)
    return replace(
        features,
        document_id=document_id,
        id_hash=hash_document_id(document_id),
        words=metadata.analyzer.build_token_string(texts).encode(),
        snippet_words=metadata.analyzer.build_token_string(snippets).encode() or None,
    )


def pack_vector(vector: Vector) -> bytes:
    """Quantize the direction of `vector` to a float32 scale and one signed byte for each dimension.

    Raises:
        ItemError: `vector` has no direction, or too many dimensions.
    """
    values = np.asarray(vector, dtype=np.float32)
    peak = np.abs(values).max(initial=0)
    if values.ndim != 1 or not 0 < peak < np.inf:
        raise ItemError(SkipReason.INVALID_VECTOR, "expected one row of finite numbers, not all zero")
    if len(values) > MAX_DIMENSIONS:
        raise ItemError(SkipReason.TOO_MANY_DIMENSIONS, f"{len(values):,} dimensions; the limit is {MAX_DIMENSIONS:,}")
    scaled: Vector = values / peak * np.float32(127)
    return struct.pack("<f", float(scaled @ scaled) ** -0.5) + np.rint(scaled).astype(np.int8).tobytes()


def get_vector_dimensions(packed_vector: bytes | None) -> int | None:
    """Return the number of dimensions of `packed_vector`, or None if there is no vector."""
    return len(packed_vector) - _SCALE_BYTES if packed_vector else None


def is_valid_vector(packed_vector: bytes, dimensions: int | None) -> bool:
    """Return whether `packed_vector` has `dimensions`, and a direction."""
    return get_vector_dimensions(packed_vector) == dimensions and any(get_int8_bytes(packed_vector))


def build_packed_dtype(dimensions: int) -> np.dtype[np.void]:
    """Return the record type of a packed vector with `dimensions`."""
    return np.dtype([("scale", "<f4"), ("values", "i1", (dimensions,))])


def unpack_vectors(packed_vectors: Sequence[bytes], dimensions: int) -> Matrix:
    """Return `packed_vectors` as float32 rows of length `dimensions`, with unit norm up to rounding."""
    records = np.frombuffer(b"".join(packed_vectors), dtype=build_packed_dtype(dimensions))
    vectors: Matrix = records["values"].astype(np.float32)
    vectors *= records["scale"][:, None]
    return vectors


def get_int8_bytes(packed_vector: bytes) -> bytes:
    """Return the int8 values of `packed_vector` as bytes, without its scale."""
    return packed_vector[_SCALE_BYTES:]


def decode_features(stored: Json) -> DocumentFeatures:
    """Parse the `stored` object. A binary value is base64, or the bytes of a SQLite column."""
    values, unparsed = {}, {}
    for key, value in stored.items():
        if value is None or key not in _ATTRIBUTE_NAMES:
            unparsed[key] = value
        elif key not in BINARY_KEYS or isinstance(value, bytes):
            values[_ATTRIBUTE_NAMES[key]] = value
        else:
            try:
                values[_ATTRIBUTE_NAMES[key]] = decode_base64(value)
            except TypeError, ValueError:
                unparsed[key] = value
    unparsed.pop(SEARCH_VECTOR_KEY, None)
    return DocumentFeatures(**values, unparsed=unparsed)


def encode_features(features: DocumentFeatures) -> Json:
    """Return the stored object of `features`. Its binary values stay bytes, for SQLite or `encode_binary_values`."""
    stored: Json = msgspec.to_builtins(features, builtin_types=[bytes])
    unparsed: Json = stored.pop("unparsed", {})
    return unparsed | stored


def encode_changes(changes: FeatureChanges) -> Json:
    """Return the entries of the stored object that `changes` sets."""
    return {STORED_KEYS[feature]: value for feature, value in changes.items()}


def encode_binary_values(stored: Json) -> Json:
    """Return `stored` with its bytes as base64, so that it holds JSON types only."""
    return stored | {key: encode_base64(stored[key]) for key in BINARY_KEYS if isinstance(stored.get(key), bytes)}


def build_export_row(document_id: str, fields: Json, features: DocumentFeatures, model_name: str | None) -> Json:
    """Return a row with `document_id`, `fields`, the `features` that cannot be derived again, and `model_name`."""
    stored = encode_features(features)
    exported = {key: stored[key] for key in _EXPORTED_KEYS if stored.get(key) not in (None, [])}
    return {"id": document_id, **fields, FEATURES_FIELD: {"model": model_name, **encode_binary_values(exported)}}


def get_exported_model(row: Json, default: str | None = None) -> str | None:
    """Return the model name in the export `row`, or `default` if `row` has no entry for it."""
    model_name: str | None = row.get(FEATURES_FIELD, {}).get("model", default)
    return model_name


def decode_export_row(row: Json) -> tuple[DocumentFeatures, bytes | None]:
    """Return the features of `row` without the vector, and the packed vector. Any source row is accepted.

    Raises:
        ItemError: The vector or the thumbnail is not valid base64.
    """
    exported = row.get(FEATURES_FIELD, {})
    features = decode_features({key: exported[key] for key in _EXPORTED_KEYS if key in exported})
    if any(features.unparsed.values()):
        raise ItemError(SkipReason.ACG_DAMAGED, "its vector or thumbnail is not the base64 that export writes")
    return replace(features, vector=None, unparsed={}), features.vector


def compute_input_digest(
    fields: Json, packed_vector: bytes | None, image_hash: str | None, exported_features: DocumentFeatures
) -> str:
    """Hash all the inputs of a source row. The result is stored, so it must never change for given arguments.

    Args:
        fields: The row's fields, without `FEATURES_FIELD`.
        packed_vector: The vector that came with the row, if any.
        image_hash: The digest of the image's bytes, if it is known.
        exported_features: Those from `decode_export_row`.
    """
    encoded_vector = None if packed_vector is None else encode_base64(packed_vector)
    exported = encode_binary_values(encode_features(exported_features))
    return compute_digest([fields, encoded_vector, image_hash, exported])
