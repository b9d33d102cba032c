"""Compares the stored features of documents with those that their fields require, and lists the pending documents."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from es_acg.document import get_field_strings
from es_acg.errors import ItemError, SkipReason
from es_acg.jobs.attach.config import AttachConfig, read_vector_field
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, Projection, Storage, StoredDocument
from es_acg.storage.features import DocumentFeatures, Feature, add_derived_features, get_int8_bytes, pack_vector
from es_acg.utils.iterators import batch_items, prefetch_items
from es_acg.utils.serialization import compute_digest
lazy from es_acg.storage.engine.inline_features import Attachment

READ_BATCH_SIZE = 500

_DERIVED_FEATURES = (Feature.DOCUMENT_ID, Feature.ID_HASH, Feature.WORDS)
# The features that determine whether a document is up to date.
COMPARED_FEATURES = (*_DERIVED_FEATURES, Feature.VECTOR, Feature.ATTACH_FINGERPRINT)


class DesiredState(NamedTuple):
    """The inputs that a document's vector and thumbnail should come from.

    Attributes:
        input_hash: A hash of the model, the name of the vector field and `image_location`.
        fingerprint: `input_hash` and the image file's signature. It is stored once the image has been read.
        image_location: The URL or path of the image to read, if any.
        vector: The packed value of the document's vector field, if the run uses one.
        error: Why the document can have no vector.
    """

    input_hash: str = ""
    fingerprint: str | None = None
    image_location: str | None = None
    vector: bytes | None = None
    error: ItemError | None = None

    def matches_input(self, document: StoredDocument) -> bool:
        """Return whether the stored vector of `document` came from this model and image location."""
        return str(document.features.attach_fingerprint).startswith(f"{self.input_hash}.")

    def needs_image(self, document: StoredDocument) -> bool:
        """Return whether the image must be read to bring `document` up to date."""
        return self.image_location is not None and document.features.attach_fingerprint != self.fingerprint


class PackedImageFeatures(NamedTuple):
    """An image's packed vector, which is None if the run uses a vector field, and its thumbnail."""

    vector: bytes | None
    thumbnail: bytes


def build_desired_state(document: StoredDocument, config: AttachConfig) -> DesiredState | None:
    """Return the desired state of `document` under `config`, or None if `index` or `crawl` wrote its vector."""
    if not config.metadata.is_attached and document.features.vector and not document.features.attach_fingerprint:
        return None
    locations = map(str.strip, get_field_strings(document.fields, config.fields.image))
    location = next(filter(None, locations), None)
    packed_vector = None
    if config.fields.vector:
        try:
            packed_vector = _pack_vector_field(document, config.fields.vector, config)
        except ItemError as error:
            return DesiredState(error=error.with_traceback(None))
        if not config.image_loader.base:  # The image only adds a thumbnail, so reading it requires an image base.
            location = None
    elif location is None:
        return DesiredState(error=ItemError(SkipReason.NO_IMAGE))
    input_hash = compute_digest([config.metadata.model, config.fields.vector, location])[:20]
    file_signature = config.image_loader.get_file_signature(location) if location else ""
    return DesiredState(input_hash, f"{input_hash}.{file_signature}", location, packed_vector)


def compute_feature_changes(
    document: StoredDocument, state: DesiredState, image: PackedImageFeatures | None, config: AttachConfig
) -> dict[Feature, Any]:
    """Return the features to set so that `document` reaches `state`.

    `image` is None if the image was not needed or could not be read. `config` supplies the text fields.
    """
    current = document.features
    derived = add_derived_features(document.document_id, document.fields, DocumentFeatures(), config.metadata)
    desired = {feature: getattr(derived, feature) for feature in _DERIVED_FEATURES}
    if image:
        desired[Feature.ATTACH_FINGERPRINT] = state.fingerprint
        desired[Feature.VECTOR] = image.vector
        desired[Feature.THUMBNAIL] = image.thumbnail
    elif not state.matches_input(document):  # If it matches, a temporarily missing image keeps its vector.
        fingerprint = state.fingerprint if state.image_location is None else f"{state.input_hash}.no-thumbnail"
        desired[Feature.ATTACH_FINGERPRINT] = fingerprint if state.vector else None
        desired[Feature.VECTOR] = desired[Feature.THUMBNAIL] = None
    if state.vector:
        desired[Feature.VECTOR] = current.vector if _are_vectors_close(current.vector, state.vector) else state.vector
    if current.image_hash:  # `index` or `crawl` wrote the thumbnail.
        desired.pop(Feature.THUMBNAIL, None)
    return {feature: value for feature, value in desired.items() if getattr(current, feature) != value}


def _pack_vector_field(document: StoredDocument, path: str, config: AttachConfig) -> bytes:
    vector = read_vector_field(document.fields, path)
    config.dimensions = config.dimensions or len(vector)
    if len(vector) != config.dimensions:
        raise ItemError(SkipReason.DIMENSION_MISMATCH, f"{path} has {len(vector)} dimensions, not {config.dimensions}")
    return pack_vector(vector / np.abs(vector).max())  # Scaled first, so that no value overflows float32.


def _are_vectors_close(stored_vector: bytes | None, new_vector: bytes) -> bool:
    """Allow for the rounding errors of an engine that stores vectors outside `_source`."""
    if stored_vector is None or len(stored_vector) != len(new_vector) or stored_vector == new_vector:
        return stored_vector == new_vector
    stored_values = np.frombuffer(get_int8_bytes(stored_vector), np.int8).astype(int)
    return bool(np.abs(stored_values - np.frombuffer(get_int8_bytes(new_vector), np.int8)).sum() <= 2)


class DocumentSpool:
    """The ids and versions of documents, buffered in the temporary `file`. Iteration yields them in batches."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.document_count = self._batch_count = 0

    def write_documents(self, documents: Iterable[StoredDocument]) -> None:
        """Replace the contents with `documents`."""
        self._file.seek(0)
        self.document_count = self._batch_count = 0
        for batch in batch_items(((document.document_id, document.version) for document in documents), READ_BATCH_SIZE):
            pickle.dump(batch, self._file)
            self.document_count += len(batch)
            self._batch_count += 1

    def __iter__(self) -> Iterator[list[StoredDocument]]:
        self._file.seek(0)
        for _ in range(self._batch_count):
            yield [StoredDocument(document_id, version) for document_id, version in pickle.load(self._file)]


class PendingDocuments(NamedTuple):
    """The documents that a search finds without features (`new`), and those whose features are outdated (`stale`)."""

    new: DocumentSpool
    stale: DocumentSpool

    @property
    def document_count(self) -> int:
        """The number of new and stale documents."""
        return self.new.document_count + self.stale.document_count


@contextmanager
def find_pending_documents(
    storage: Storage,
    attachment: Attachment | None,
    document_filter: DocumentFilter,
    config: AttachConfig,
    report: Report,
    full_scan: bool = True,
) -> Iterator[PendingDocuments]:
    """Yield the documents that need work. They are spooled to disk, so that no scroll stays open during embedding.

    Args:
        storage: The index.
        attachment: Its mappings, or None if es-acg created it, in which case no document is new.
        document_filter: The documents to consider.
        config: The options of the run.
        report: Counts the documents that need no work.
        full_scan: Whether to compare every document to find the stale ones. Finding only new ones is cheap.
    """
    with tempfile.TemporaryFile() as new_file, tempfile.TemporaryFile() as stale_file:
        pending = PendingDocuments(DocumentSpool(new_file), DocumentSpool(stale_file))
        if full_scan:  # This runs first, so that a document that loses its features meanwhile is listed as new.
            pending.stale.write_documents(_scan_stale_documents(storage, document_filter, config, report))
        if attachment:
            attachment.scan_unprocessed_documents(document_filter, pending.new.write_documents)
        yield pending


def _scan_stale_documents(
    storage: Storage, document_filter: DocumentFilter, config: AttachConfig, report: Report
) -> Iterator[StoredDocument]:
    documents = storage.scan_documents(document_filter, Projection(config.field_paths, COMPARED_FEATURES))
    for batch in prefetch_items(batch_items(documents, 2 * READ_BATCH_SIZE)):
        for document in batch:
            state = build_desired_state(document, config)
            if state and (state.needs_image(document) or compute_feature_changes(document, state, None, config)):
                yield document
            elif state and state.error:
                report.skipped[state.error.label] += 1
            else:
                report.done[Outcome.UNCHANGED] += 1
