"""Add documents to an index. Only new or changed images are embedded, so a second run completes an interrupted one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

from es_acg.document import Document, Json
from es_acg.encoders.pipeline import ImageFeatures, embed_images
from es_acg.encoders.registry import DEFAULT_MODEL, get_image_encoder
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.jobs.ingest.rows import InputRow, apply_row, is_same_image, load_rows, merge_fields
from es_acg.jobs.statistics import fit_collection_statistics
from es_acg.report import Outcome, Report
from es_acg.sources.reader import DocumentSource
from es_acg.sources.validation import InvalidRow, build_document
from es_acg.storage.base import (
    DeleteAction,
    DocumentFilter,
    IndexAction,
    Projection,
    Storage,
    StoredDocument,
    UpdateAction,
    WriteAction,
)
from es_acg.storage.features import (
    FEATURES_FIELD,
    DocumentFeatures,
    Feature,
    add_derived_features,
    get_exported_model,
    get_vector_dimensions,
    pack_vector,
)
from es_acg.storage.metadata import IndexMetadata, ensure_index, register_embedding_model
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.iterators import batch_items

# This many documents at the start of the input determine whether it has precomputed vectors.
_SAMPLE_SIZE = 100
_READ_BATCH_SIZE = 500
# What is read of a stored document to decide whether its row is unchanged.
_CHANGE_DETECTION_PROJECTION = Projection(features=[Feature.INPUT_DIGEST, Feature.ORIGINS, Feature.VECTOR])

type _Plan = tuple[WriteAction, Outcome] | None
type _ActionPlanner = Callable[[StoredDocument | None], _Plan]

logger = logging.getLogger(__name__)


def ingest_documents(
    storage: Storage,
    documents: Iterable[Document | Mapping[str, Any]],
    *,
    model: str | None = None,
    languages: Sequence[str] | None = None,
    prune: bool = False,
    report: Report | None = None,
) -> Report:
    """Add or update `documents`, and return the counts.

    Args:
        storage: The index, which is created if it does not exist.
        documents: The result of `read_documents`, or any iterable of `Document` objects or mappings.
        model: The model that embeds the images or, if the documents have vectors, the model that computed them.
        languages: The ISO 639-1 codes for the text analysis of a new index.
        prune: Delete the documents that came from this source and are no longer in it.
        report: The report to count in, for a caller that shows progress.

    Raises:
        InvalidInputError: An argument is invalid, or `prune` is set and the source was not read completely.
        IndexMismatchError: The index has another model or other languages, or is attached.
    """
    if isinstance(documents, str | Path | Mapping):
        raise InvalidInputError(
            f"documents is a {type(documents).__name__}. Pass a list of documents, or read_documents(path)."
        )
    source = documents if isinstance(documents, DocumentSource) else None
    if prune and source is None:
        raise InvalidInputError("prune=True needs the source's path. Pass the result of read_documents(path) itself.")
    job = _IngestJob(storage, ensure_index(storage, languages), report or Report(), source.origin if source else None)
    job.report.total = source.count_rows() if source else None
    valid_documents = job.validate_rows(source.read_rows() if source else documents)
    sample = list(islice(valid_documents, _SAMPLE_SIZE))
    if sample:
        job.select_model(sample, model, source.dimensions if source else None)
        job.add_documents(chain(sample, valid_documents))
    if prune:
        job.prune_documents()
    fit_collection_statistics(storage)
    return job.report


def _validate_document(row: Document | Mapping[str, Any], default_name: str) -> Document:
    """Validate a `row` that a program passed, in the same way as a row of a file."""
    document = row if isinstance(row, Document) else Document(cast(Json, row))
    validated = build_document(document.fields, Path.cwd(), document.name or default_name)
    return replace(validated, location=document.location or validated.location, vector=document.vector)


class _ChangedRow(NamedTuple):
    """A new or changed row, and the whole stored document that has its id."""

    row: InputRow
    stored: StoredDocument | None


@dataclass
class _IngestJob:
    """The state of one call of `ingest_documents`.

    Attributes:
        origin: The path of the source, or None if the documents are not from `read_documents`.
        model_name: The model of the vectors, or None if it is unknown.
        should_embed: False if the input has precomputed vectors.
        seen_id_hashes: The `hash` of each document id in the input, which takes less memory than the id.
        duplicate_rows: By document id, the fields of the later rows whose image is identical to an earlier row's.
        skipped_keys: The ids and image locations of rows whose image failed. Their documents are not pruned.
        invalid_row_count: The number of rows that failed validation.
    """

    storage: Storage
    metadata: IndexMetadata
    report: Report
    origin: str | None
    model_name: str | None = None
    should_embed: bool = True
    seen_id_hashes: set[int] = field(default_factory=set)
    duplicate_rows: dict[str, list[Json]] = field(default_factory=dict)
    skipped_keys: set[str] = field(default_factory=set)
    invalid_row_count: int = 0

    def validate_rows(self, rows: Iterable[Document | InvalidRow | Mapping[str, Any]]) -> Iterator[Document]:
        """Yield the valid documents of `rows`, and count the others as skipped."""
        for position, row in enumerate(rows, 1):
            name = row.name if isinstance(row, InvalidRow) else f"document {position}"
            try:
                if isinstance(row, InvalidRow):
                    raise row.error
                # A `DocumentSource` has validated its documents already.
                yield row if self.origin and isinstance(row, Document) else _validate_document(row, name)
            except ItemError as error:
                self.invalid_row_count += 1
                self.report.skip_item(name, error)

    def select_model(self, sample: list[Document], model_name: str | None, dimensions: int | None) -> None:
        """Decide from the `sample` whether to embed. Use `model_name`, or else an export's, or else the index's."""
        self.should_embed = not dimensions and all(document.vector is None for document in sample)
        default_model = (self.metadata.model or DEFAULT_MODEL) if self.should_embed else None
        self.model_name = model_name or get_exported_model(sample[0].fields, default_model)
        if not self.should_embed or any(document.location or FEATURES_FIELD in document.fields for document in sample):
            register_embedding_model(self.storage, self.model_name, dimensions)

    def add_documents(self, documents: Iterable[Document]) -> None:
        """Write the new and changed `documents`. Then merge the text of identical images into the first one's."""
        changed_rows = self._find_changed_rows(self._deduplicate_rows(documents))
        apply_updates(self.storage, self._build_updates(changed_rows), self.report)
        # The duplicates are counted already, so only the failed merges are added to the report.
        self._update_documents(self.duplicate_rows, self._plan_merge, Report(skipped=self.report.skipped))

    def prune_documents(self) -> None:
        """Remove `origin` from the documents that it no longer has, and delete those with no other source."""
        if self.invalid_row_count or not self.seen_id_hashes:
            fit_collection_statistics(self.storage)
            cause = f"{self.invalid_row_count} of its rows are invalid"
            if not self.invalid_row_count:
                cause = "it has no readable image"
            raise InvalidInputError(
                f"Nothing was pruned from {self.origin}, because {cause}. Fix the source, and run the command again."
            )
        self.storage.refresh_index()
        missing_ids = (
            stored.document_id
            for stored in self.storage.scan_documents(DocumentFilter(origin=self.origin), Projection(["image"]))
            if hash(stored.document_id) not in self.seen_id_hashes
            and self.skipped_keys.isdisjoint([stored.document_id, stored.fields.get("image")])
        )
        self._update_documents(missing_ids, self._plan_prune, self.report)

    def _deduplicate_rows(self, documents: Iterable[Document]) -> Iterator[InputRow]:
        for document, row in load_rows(documents, self.model_name):
            if isinstance(row, ItemError):
                self._skip_row(document.name, document.fields, row)
            elif hash(row.document_id) not in self.seen_id_hashes:
                self.seen_id_hashes.add(hash(row.document_id))
                yield row
            elif row.has_explicit_id:
                error = ItemError(SkipReason.DUPLICATE_ID, f"an earlier row also has the id {row.document_id}")
                self.report.skip_item(row.name, error)
            else:
                self.duplicate_rows.setdefault(row.document_id, []).append(row.fields)
                self.report.done[Outcome.DUPLICATE] += 1

    def _find_changed_rows(self, rows: Iterable[InputRow]) -> Iterator[_ChangedRow]:
        for batch in batch_items(rows, 256, lambda row: len(row.image_bytes or b""), 32 * 2**20, max_seconds=1):
            existing = self.storage.get_documents([row.document_id for row in batch], _CHANGE_DETECTION_PROJECTION)
            changed = [row for row in batch if not self._is_unchanged(row, existing.get(row.document_id))]
            self.report.done[Outcome.UNCHANGED] += len(batch) - len(changed)
            stored = self.storage.get_documents([row.document_id for row in changed if row.document_id in existing])
            yield from (_ChangedRow(row, stored.get(row.document_id)) for row in changed)

    def _is_unchanged(self, row: InputRow, stored: StoredDocument | None) -> bool:
        if stored is None or stored.features.input_digest != row.input_digest:
            return False
        lacks_vector = self.should_embed and row.image_bytes is not None and not stored.features.vector
        return not lacks_vector and (self.origin is None or self.origin in (stored.features.origins or ()))

    def _needs_decoding(self, change: _ChangedRow) -> bool:
        """Return whether the row has an image file, and lacks a vector or a thumbnail that can be reused."""
        row, stored = change
        if row.image_bytes is None:
            return False
        reusable = stored.features if stored and is_same_image(row, stored.features) else DocumentFeatures()
        has_vector = row.vector or reusable.vector or not self.should_embed
        return not (has_vector and (reusable.thumbnail or row.exported_features.thumbnail))

    def _build_updates(self, changed_rows: Iterable[_ChangedRow]) -> Iterator[DocumentUpdate]:
        encoder = get_image_encoder(self.model_name) if self.should_embed and self.model_name else None
        results = embed_images(
            changed_rows, encoder, has_image=self._needs_decoding, read_image=lambda item: item.row.image_bytes or b""
        )
        registered_dimensions: set[int | None] = {None}
        for (row, stored), result in results:
            computed = DocumentFeatures()
            if isinstance(result, ImageFeatures):
                vector = pack_vector(result.vector) if row.vector is None and result.vector is not None else None
                computed = DocumentFeatures(vector=vector, thumbnail=result.thumbnail)
            elif result is not None and row.vector is None:
                self._skip_row(row.name, row.fields, result)
                continue
            elif result is not None:
                logger.warning("%s has a vector, but no thumbnail: %s", row.name, result)
            dimensions = get_vector_dimensions(row.vector or computed.vector)
            if dimensions not in registered_dimensions:
                register_embedding_model(self.storage, self.model_name, dimensions)
                registered_dimensions.add(dimensions)
            # The update stays in memory until its batch is written, so it must not hold the image file.
            plan_action = partial(self._plan_write, row._replace(image_bytes=None), computed)
            yield DocumentUpdate(row.document_id, stored, plan_action, row.name)

    def _update_documents(self, document_ids: Iterable[str], plan_action: _ActionPlanner, report: Report) -> None:
        updates = (
            DocumentUpdate(document_id, stored, plan_action, document_id)
            for batch in batch_items(document_ids, _READ_BATCH_SIZE)
            for document_id, stored in self.storage.get_documents(batch).items()
        )
        apply_updates(self.storage, updates, report)

    def _plan_write(self, row: InputRow, computed: DocumentFeatures, stored: StoredDocument | None) -> _Plan:
        fields, features = apply_row(row, stored or StoredDocument(row.document_id, None), self.origin)
        action = self._build_index_action(row.document_id, fields, features.merge_values(computed), stored)
        return action, Outcome.UPDATED if stored else Outcome.ADDED

    def _plan_merge(self, stored: StoredDocument | None) -> _Plan:
        if stored is None:
            return None
        fields = reduce(merge_fields, self.duplicate_rows[stored.document_id], stored.fields)
        if fields == stored.fields:
            return None
        return self._build_index_action(stored.document_id, fields, stored.features, stored), Outcome.UPDATED

    def _plan_prune(self, stored: StoredDocument | None) -> _Plan:
        if stored is None:
            return None
        other_origins = [origin for origin in stored.features.origins or () if origin != self.origin]
        if other_origins or stored.features.pages:
            return UpdateAction(stored, features={Feature.ORIGINS: other_origins}), Outcome.KEPT_FOR_OTHER_SOURCES
        return DeleteAction(stored), Outcome.PRUNED

    def _build_index_action(
        self, document_id: str, fields: Json, features: DocumentFeatures, previous: StoredDocument | None
    ) -> IndexAction:
        features = add_derived_features(document_id, fields, features, self.metadata)
        return IndexAction(document_id, fields, features.drop_empty_values(), previous)

    def _skip_row(self, name: str, fields: Json, error: ItemError) -> None:
        """Count a row as skipped, and protect the document that an earlier run stored for it from pruning."""
        self.skipped_keys.update(filter(None, [fields.get("id"), fields.get("image")]))
        self.report.skip_item(name, error)
