"""The entry point of `attach`, and its undo. The job writes only features, and leaves the user's fields unchanged."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from es_acg.document import Json
from es_acg.encoders.registry import check_model_runtime
from es_acg.errors import InvalidInputError
from es_acg.jobs.attach.config import resolve_config
from es_acg.jobs.attach.dry_run import DryRunReport, estimate_attach, estimate_detach
from es_acg.jobs.attach.follow import IndexFollower
from es_acg.jobs.attach.planner import find_pending_documents
from es_acg.jobs.attach.worker import WRITE_BATCH_SIZE, AttachWorker
from es_acg.jobs.provenance import remove_predicted_tags
from es_acg.jobs.statistics import fit_collection_statistics
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, IndexAction, IndexHandle, Slice, Storage, StoredDocument
from es_acg.storage.metadata import FieldMapping, IndexMetadata
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.iterators import batch_items, limit_rate, prefetch_items
lazy from es_acg.storage.engine.inline_features import Attachment

logger = logging.getLogger(__name__)


def attach(  # noqa: PLR0913
    index: IndexHandle,
    *,
    image_field: str | None = None,
    text_fields: str | Sequence[str] = (),
    tags_field: str | None = None,
    vector_field: str | None = None,
    model: str | None = None,
    image_base: str | os.PathLike[str] | None = None,
    languages: Sequence[str] | None = None,
    query: Json | None = None,
    slice: Slice | tuple[int, int] = (1, 1),  # noqa: A002
    max_rate: float | None = None,
    follow: bool | threading.Event = False,
    dry_run: bool = False,
    undo: bool = False,
    report: Report | None = None,
) -> Report:
    """Add features to the documents of an existing index, in place. Only new and changed documents are written.

    A field is a name or a dotted path. A field, `model`, `image_base` or `languages` that is omitted keeps the value
    that the index recorded in an earlier run.

    Args:
        index: The result of `open_index`.
        image_field: The field with each image's URL or path.
        text_fields: The fields that describe the image.
        tags_field: The field with the user's tags.
        vector_field: The field with a precomputed embedding. If it is set, no image is embedded.
        model: The model to embed with, or the model that produced `vector_field`.
        image_base: The directory or URL that relative image locations are resolved against. No file or private host
            outside it is read.
        languages: The ISO 639-1 codes of the text.
        query: A query DSL clause that selects the documents.
        slice: (I, N) selects partition I, from 1, of N partitions of the document ids.
        max_rate: The maximum number of documents to process in a second.
        follow: Keep processing new writes, forever or until this event is set.
        dry_run: Write nothing. The report that is returned also has `seconds` and `notes`.
        undo: Remove what `attach` wrote.
        report: A report to update as the job runs.

    Raises:
        InvalidInputError: An option is missing or invalid.
        IndexMismatchError: The mapping does not allow updates, or the index has vectors from another model.
    """
    storage = index.storage
    document_filter = DocumentFilter(query=query, slice=Slice.parse(slice))
    if follow and (undo or dry_run):
        raise InvalidInputError(f"follow cannot be combined with dry_run or undo (got {dry_run=}, {undo=}). Omit one.")
    report = report or Report()
    attachment = storage.load_attachment()
    if undo:
        storage.refresh_index()
        if dry_run:
            return estimate_detach(storage, attachment, document_filter, max_rate)
        _detach_documents(storage, attachment, document_filter, max_rate, report)
        return report

    requested_fields = FieldMapping(
        image=image_field,
        text=(text_fields,) if isinstance(text_fields, str) else tuple(dict.fromkeys(text_fields)),
        tags=tags_field,
        vector=vector_field,
        image_base=None if image_base is None else os.fspath(image_base),
    )
    config = resolve_config(storage, attachment, requested_fields, model, languages)
    worker = AttachWorker(storage, config, max_rate)
    start_time = time.monotonic()
    storage.refresh_index()
    with find_pending_documents(storage, attachment, document_filter, config, report) as pending:
        if dry_run:
            report = DryRunReport(report.done, report.skipped, seconds=time.monotonic() - start_time)
            estimate_attach(storage, attachment, config, pending, max_rate, report)
            return report
        if config.metadata.model and not (config.fields.vector or config.metadata.dimensions):
            check_model_runtime(config.metadata.model)  # A model that cannot run must fail before the mapping changes.
        _prepare_index(storage, config.metadata)
        report.total = report.processed_count + pending.document_count
        worker.process_documents(pending.new, report, is_new=True)
        worker.process_documents(pending.stale, report, is_new=False)
    worker.update_metadata()

    if follow:
        logger.info("%s: %s. Following its writes.", storage.name, report)
        report.total = None
        stop_event = follow if isinstance(follow, threading.Event) else threading.Event()
        IndexFollower(worker, document_filter).follow_index(stop_event, report)
    return report


def _prepare_index(storage: Storage, metadata: IndexMetadata) -> None:
    """Add the features' mapping, and record the fields and languages of `metadata`."""
    attachment = storage.load_attachment()  # Loaded again, because the mappings may have changed during the scan.
    if attachment:
        attachment.validate_mappings()
        attachment.prepare_mappings(metadata)
    recorded = storage.get_metadata()
    updated = replace(recorded, fields=metadata.fields, languages=metadata.languages)
    if updated != recorded:
        storage.save_metadata(updated)


def _detach_documents(
    storage: Storage,
    attachment: Attachment | None,
    document_filter: DocumentFilter,
    max_rate: float | None,
    report: Report,
) -> None:
    """Restore each document that matches `document_filter` to what its owner last wrote."""

    def plan_action(document: StoredDocument | None) -> tuple[IndexAction, str] | None:
        if document is None:
            return None
        if attachment and document.has_features:
            # Only the features tell predicted tags from the owner's own, so those tags are removed with them.
            return IndexAction(document.document_id, remove_predicted_tags(document), None, document), Outcome.RESTORED
        if not attachment and document.features.attach_fingerprint:
            features = msgspec.structs.replace(document.features, attach_fingerprint=None, vector=None)
            if not features.image_hash:  # Otherwise `index` or `crawl` wrote the thumbnail.
                features = msgspec.structs.replace(features, thumbnail=None)
            return IndexAction(document.document_id, document.fields, features, document), Outcome.RESTORED
        return None

    report.total = storage.count_documents(document_filter) if attachment else None
    updates = (
        DocumentUpdate(document.document_id, document, plan_action, name=document.document_id)
        for document in storage.scan_documents(document_filter)
    )
    batches = batch_items(limit_rate(updates, max_rate), WRITE_BATCH_SIZE)
    for batch in batches if max_rate else prefetch_items(batches):
        apply_updates(storage, batch, report)
    storage.refresh_index()
    latest_attachment = storage.load_attachment()
    if latest_attachment is None or (not latest_attachment.remove_metadata() and latest_attachment.recorded_metadata):
        fit_collection_statistics(storage)  # The index still has metadata, and its documents have changed.
