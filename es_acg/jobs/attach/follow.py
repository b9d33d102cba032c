"""`attach --follow`: polls an index, and processes the documents that other writers add or change."""

import logging
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

from es_acg.errors import IndexNotFoundError, IndexUnavailableError
from es_acg.jobs.attach.planner import DocumentSpool, find_pending_documents
from es_acg.jobs.attach.worker import AttachWorker
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, StoredDocument

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
# How long a document that failed is not retried, unless it changes.
RETRY_INTERVAL_SECONDS = 600

# The interval after a full scan, as a multiple of its duration.
_FULL_SCAN_INTERVAL_FACTOR = 10
# The collection statistics are fitted again when more than this fraction of the documents has been written.
_REFIT_FRACTION = 0.1


class IndexFollower:
    """Passes the new and stale documents that match `document_filter` to `worker`, continuously."""

    def __init__(self, worker: AttachWorker, document_filter: DocumentFilter) -> None:
        self._worker = worker
        self._storage = worker.storage
        self._config = worker.config
        self._document_filter = document_filter
        self._next_full_scan_time = 0.0
        self._document_count = self._writes_since_fit = 0
        self._reset_attempts()

    def follow_index(self, stop_event: threading.Event, report: Report) -> None:
        """Poll until `stop_event` is set, through outages too, and add the counts to `report`."""
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            poll_report = Report()
            try:
                self._poll_index(poll_report)
            except (IndexUnavailableError, IndexNotFoundError) as error:  # A rebuild may delete the index first.
                logger.warning("%s Still following.", error)
                self._reset_attempts()
                stop_event.wait(10 * POLL_INTERVAL_SECONDS)
            finally:
                del poll_report.done[Outcome.UNCHANGED]
                report.done.update(poll_report.done)
                report.skipped.update(poll_report.skipped)
            if poll_report.done or poll_report.skipped:
                logger.info("%s: %s.", self._storage.name, poll_report)

    def _poll_index(self, report: Report) -> None:
        attachment = self._storage.load_attachment()
        if attachment and attachment.unprepared_indexes:  # A new index has joined the alias.
            attachment.validate_mappings()
            metadata = attachment.recorded_metadata or replace(self._config.metadata, dimensions=None, fitted={})
            attachment.prepare_mappings(metadata)
            self._worker.update_metadata()

        start_time = time.monotonic()
        is_retry_due = start_time > self._next_retry_time
        if is_retry_due:
            self._reset_attempts()
        full_scan = start_time > self._next_full_scan_time
        scan_report = Report()
        with find_pending_documents(
            self._storage, attachment, self._document_filter, self._config, scan_report, full_scan
        ) as pending:
            if full_scan:
                end_time = time.monotonic()
                self._next_full_scan_time = end_time + _FULL_SCAN_INTERVAL_FACTOR * (end_time - start_time)
                self._document_count = scan_report.done.total()
            self._worker.process_documents(self._skip_attempted_versions(pending.new), report, is_new=True)
            self._worker.process_documents(self._skip_attempted_versions(pending.stale), report, is_new=False)

        self._writes_since_fit += report.done[Outcome.ATTACHED] + report.done[Outcome.UPDATED]
        if self._writes_since_fit > (0 if is_retry_due else _REFIT_FRACTION * self._document_count):
            self._worker.update_metadata()
            self._writes_since_fit = 0

    def _skip_attempted_versions(self, spool: DocumentSpool) -> Iterator[list[StoredDocument]]:
        for batch in spool:
            yield [
                document
                for document in batch
                if (document.document_id, document.version) not in self._attempted_versions
            ]
            self._attempted_versions.update((document.document_id, document.version) for document in batch)

    def _reset_attempts(self) -> None:
        self._worker.expire_image_errors()
        self._attempted_versions: set[Hashable] = set()
        self._next_retry_time = time.monotonic() + RETRY_INTERVAL_SECONDS
