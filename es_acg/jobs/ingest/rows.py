"""The identity of an input row (its document id and hashes), and how a row is merged into a stored document."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from es_acg.document import TEXT_FIELDS, Document, Json
from es_acg.errors import ItemError
from es_acg.images.loader import read_image_bytes
from es_acg.net.urls import get_host, is_url
from es_acg.storage.base import StoredDocument
from es_acg.storage.features import (
    FEATURES_FIELD,
    DocumentFeatures,
    compute_input_digest,
    decode_export_row,
    get_exported_model,
    pack_vector,
)
from es_acg.utils.serialization import compute_digest, encode_base64

_DOWNLOAD_THREAD_COUNT = 8
_MAX_PENDING_ROWS = 2 * _DOWNLOAD_THREAD_COUNT


class InputRow(NamedTuple):
    """A validated document with its identity.

    Attributes:
        name: The row's name in log messages.
        document_id: The row's `id`, or else a hash of its image.
        has_explicit_id: Whether `document_id` came with the row.
        fields: The user's fields, including `id`.
        exported_features: The features in a row from `export`, without the vector.
        vector: The packed vector that came with the row, if any.
        image_hash: The digest of the image file, if it was read or exported.
        input_digest: The digest of all the above inputs. If the stored one is equal, the row is unchanged.
        image_bytes: The image file, if it was read.
    """

    name: str
    document_id: str
    has_explicit_id: bool
    fields: Json
    exported_features: DocumentFeatures
    vector: bytes | None
    image_hash: str | None
    input_digest: str
    image_bytes: bytes | None


type _RowResult = InputRow | ItemError


def load_rows(documents: Iterable[Document], model_name: str | None) -> Iterator[tuple[Document, _RowResult]]:
    """Yield each of `documents` with its row or its error, in order. Images at URLs are downloaded concurrently.

    The images are read before the embedding pipeline, because the default document id is a hash of the file.
    An exported vector is reused only if its model is `model_name`.
    """
    pending: deque[tuple[Document, Future[_RowResult] | _RowResult]] = deque()

    def pop_oldest() -> tuple[Document, _RowResult]:
        document, result = pending.popleft()
        return document, result.result() if isinstance(result, Future) else result

    with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT, "es-acg-download") as executor:
        for document in documents:
            if document.vector is None and document.location and is_url(document.location):
                pending.append((document, executor.submit(_load_row, document, model_name)))
            else:
                pending.append((document, _load_row(document, model_name)))
            while pending and (len(pending) > _MAX_PENDING_ROWS or not isinstance(pending[0][1], Future)):
                yield pop_oldest()
        while pending:
            yield pop_oldest()


def _load_row(document: Document, model_name: str | None) -> _RowResult:
    fields = dict(document.fields)
    is_exported = fields.pop(FEATURES_FIELD, None)
    image_bytes = None
    try:
        exported_features, vector = decode_export_row(document.fields)
        if document.vector is not None:
            vector = pack_vector(document.vector)
        elif get_exported_model(document.fields) != model_name:
            vector = None
    except ItemError as error:
        return error
    if document.location and not (vector and is_url(document.location)):
        try:
            image_bytes = read_image_bytes(document.location)
        except ItemError as error:
            if not (vector or is_exported):
                return error
    image_hash = exported_features.image_hash if image_bytes is None else compute_digest(image_bytes)
    if document.vector is None and exported_features.image_hash not in (None, image_hash):
        # The image file has changed since the export.
        exported_features = replace(_drop_image_features(exported_features), image_hash=None)
        vector = None
    document_id = (
        fields.get("id") or image_hash or compute_digest(fields.get("image") or encode_base64(vector or b"") or fields)
    )
    has_explicit_id = "id" in fields
    fields["id"] = document_id
    input_digest = compute_input_digest(fields, vector, image_hash, exported_features)
    name = document.name or document_id
    return InputRow(
        name, document_id, has_explicit_id, fields, exported_features, vector, image_hash, input_digest, image_bytes
    )


def is_same_image(row: InputRow, features: DocumentFeatures) -> bool:
    """Return whether the stored `features` that were computed from an image are valid for the image of `row`."""
    if row.vector is not None and row.vector != features.vector:
        return False
    return row.image_hash == features.image_hash or (row.image_hash is None and row.vector is not None)


def apply_row(row: InputRow, stored: StoredDocument, origin: str | None) -> tuple[Json, DocumentFeatures]:
    """Return the fields and features of `stored` after `row` from the source `origin` has replaced its fields.

    What other sources and jobs have contributed to the same image is preserved.
    """
    fields = dict(row.fields)
    features = stored.features
    origins = set(features.origins or ())
    if features.pages or (not row.has_explicit_id and origins - {origin}):
        fields = merge_fields(fields, stored.fields, append_text=False)
    if not is_same_image(row, features):
        features = _drop_image_features(features)
    elif features.annotation_provenance and "predicted_tags" in stored.fields:
        fields.setdefault("predicted_tags", stored.fields["predicted_tags"])
    if "predicted_tags" in row.fields and row.fields["predicted_tags"] != stored.fields.get("predicted_tags"):
        features = replace(features, tag_scores=None, annotation_provenance=None)
    features = features.merge_values(row.exported_features)
    sites = set(features.sites or ()) if features.pages else set()
    sites.add(get_host(fields.get("page_url")) or get_host(fields.get("image")))
    return fields, replace(
        features,
        image_hash=row.image_hash or features.image_hash,
        vector=row.vector or features.vector,
        input_digest=row.input_digest,
        origins=sorted(filter(None, {*origins, origin})),
        sites=sorted(filter(None, sites)),
    )


def merge_fields(primary: Json, secondary: Json, *, append_text: bool = True) -> Json:
    """Merge two sets of fields for one image. Tags are combined, and otherwise `primary` overrides `secondary`.

    With `append_text`, the lines of text that only `secondary` has are appended to `text`.
    """
    fields = {key: value for key, value in secondary.items() if key != "predicted_tags"} | primary
    tags = [*primary.get("tags", ()), *secondary.get("tags", ())]
    if tags:
        fields["tags"] = list(dict.fromkeys(tags))
    if append_text:
        for key in TEXT_FIELDS:
            existing_lines = {line for field in TEXT_FIELDS for line in fields.get(field, "").splitlines()}
            new_lines = [line for line in secondary.get(key, "").splitlines() if line not in existing_lines]
            if new_lines:
                fields["text"] = "\n".join(filter(None, [fields.get("text"), *new_lines]))
    return fields


def _drop_image_features(features: DocumentFeatures) -> DocumentFeatures:
    """Return `features` without those that are invalid once the image changes."""
    return replace(
        features, vector=None, thumbnail=None, tag_scores=None, annotation_provenance=None, attach_fingerprint=None
    )
