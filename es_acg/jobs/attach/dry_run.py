"""`attach --dry-run`: counts the documents that a run would write, and estimates its duration from a sample."""

import time
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import override

from es_acg.jobs.attach.config import AttachConfig
from es_acg.jobs.attach.planner import PendingDocuments
from es_acg.jobs.attach.worker import AttachWorker
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, Projection, Storage, StoredDocument
from es_acg.storage.features import Feature
lazy from es_acg.storage.engine.inline_features import Attachment

_IMAGE_SAMPLE_SIZE = 24
_UNDO_SAMPLE_SIZE = 1000
# The approximate duration of an update, as a multiple of the time to read the whole document.
_WRITE_COST_FACTOR = 3
_VERSION_NOTE = (
    "Each update increments the document's _version. A writer that uses external versions must increase them by "
    "more than 1, as timestamps do, or its next write is rejected."
)


@dataclass
class DryRunReport(Report):
    """The result of a dry run.

    Attributes:
        seconds: The estimated duration of the real run.
        notes: Warnings about its effects, and about errors in the sample.
    """

    seconds: float = 0
    notes: list[str] = field(default_factory=list)

    @override
    def __str__(self) -> str:
        if self.seconds >= 2 * 3600:
            duration = f"{self.seconds / 3600:,.0f} hours"
        elif self.seconds >= 2 * 60:
            duration = f"{self.seconds / 60:.0f} minutes"
        else:
            duration = f"{max(self.seconds, 2):.0f} seconds"
        return "\n".join([f"{super().__str__()}. That takes about {duration}.", *self.notes])


def estimate_attach(
    storage: Storage,
    attachment: Attachment | None,
    config: AttachConfig,
    pending: PendingDocuments,
    max_rate: float | None,
    report: DryRunReport,
) -> None:
    """Add to `report` the counts, the duration and the notes for processing `pending`.

    Args:
        storage: The index.
        attachment: Its mappings, or None if es-acg created it.
        config: The options of the run.
        pending: The documents that the run would write.
        max_rate: The run's limit, in documents a second.
        report: Has the counts and the duration of the scan that found `pending`.
    """
    report.done[Outcome.WOULD_ATTACH] += pending.new.document_count
    report.done[Outcome.WOULD_UPDATE if attachment else Outcome.WOULD_ATTACH] += pending.stale.document_count
    if attachment and attachment.unprepared_indexes:
        report.notes.append(
            f"The mapping of {', '.join(attachment.unprepared_indexes)} gains the field acg permanently."
        )
    if pending.document_count:
        seconds_per_document = _time_sample(storage, config, next(chain(pending.new, pending.stale)), report)
        report.seconds += _estimate_seconds(pending.document_count, seconds_per_document, max_rate)
        if attachment:
            report.notes.append(_VERSION_NOTE)


def estimate_detach(
    storage: Storage, attachment: Attachment | None, document_filter: DocumentFilter, max_rate: float | None
) -> DryRunReport:
    """Return the estimate for restoring the documents of `storage` that match `document_filter`, at `max_rate`.

    `attachment` is None if es-acg created the index. Only the documents whose vector `attach` wrote then count.
    """
    start_time = time.monotonic()
    sample = list(islice(storage.scan_documents(document_filter), _UNDO_SAMPLE_SIZE))
    seconds_per_read = (time.monotonic() - start_time) / max(1, len(sample))
    if attachment:
        document_count = storage.count_documents(document_filter)
    else:
        documents = storage.scan_documents(document_filter, Projection(features=[Feature.ATTACH_FINGERPRINT]))
        document_count = sum(1 for document in documents if document.features.attach_fingerprint)
    report = DryRunReport(
        seconds=_estimate_seconds(document_count, (1 + _WRITE_COST_FACTOR) * seconds_per_read, max_rate),
        notes=[_VERSION_NOTE] if document_count else [],
    )
    report.done[Outcome.WOULD_RESTORE] = document_count
    return report


def _estimate_seconds(document_count: int, seconds_per_document: float, max_rate: float | None) -> float:
    return document_count * max(seconds_per_document, 1 / max_rate if max_rate else 0)


def _time_sample(storage: Storage, config: AttachConfig, batch: list[StoredDocument], report: DryRunReport) -> float:
    """Return the seconds per document on a sample of `batch`. Add the model's load time and any errors to `report`."""
    start_time = time.monotonic()
    storage.reload_documents(batch)
    seconds_per_write = _WRITE_COST_FACTOR * (time.monotonic() - start_time) / len(batch)

    sample = batch if config.fields.vector and not config.fields.image_base else batch[: _IMAGE_SAMPLE_SIZE + 1]
    worker = AttachWorker(storage, config, max_rate=None)
    start_time = time.monotonic()
    tasks = list(worker.prepare_tasks([sample[:1]], Report()))  # The first document loads the model.
    loaded_time = time.monotonic()
    report.seconds += loaded_time - start_time
    tasks += worker.prepare_tasks([sample[1:]], Report())
    if errors := [task.error for task in tasks if task.error]:
        report.notes.append(f"In a sample of {len(tasks)}, {len(errors)} could not be used. The first: {errors[0]}.")
    return seconds_per_write + (time.monotonic() - loaded_time) / max(1, len(sample) - 1)
